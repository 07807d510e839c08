//! Where the arrays of a file lie: the details of its index.

use std::ops::Range;

use arrow_schema::{DataType, Field, Fields};
use forebay_plan::Result;
use serde::{Deserialize, Serialize};

use super::{bad_metadata, damaged, damaged_by};
use crate::leaves::Leaf;

#[derive(Serialize, Deserialize)]
pub struct Layout {
    pub schema: StoredSchema,
    /// Those that have rows.
    pub batches: Vec<Batch>,
    pub dictionaries: Vec<Dictionary>,
}

/// The flatbuffer that holds the schema.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredSchema {
    Message(Vec<u8>),
    Footer(Vec<u8>),
}

impl StoredSchema {
    pub fn fields(&self) -> Result<Fields> {
        let schema = match self {
            Self::Message(bytes) => {
                arrow_ipc::root_as_message(bytes).map_err(bad_metadata)?.header_as_schema()
            }
            Self::Footer(bytes) => arrow_ipc::root_as_footer(bytes).map_err(bad_metadata)?.schema(),
        };
        let schema = schema.ok_or_else(|| damaged("it has no schema"))?;
        if schema.endianness() != arrow_ipc::Endianness::Little {
            return Err(damaged("it is big-endian"));
        }
        Ok(arrow_ipc::convert::try_fb_to_schema(schema).map_err(damaged_by)?.fields)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Batch {
    pub records: Range<u64>,
    /// One for each top-level field. It is empty unless the source reads that field.
    pub columns: Vec<Node>,
}

/// The values of a dictionary batch.
#[derive(Serialize, Deserialize)]
pub struct Dictionary {
    pub values: Node,
    /// The earlier dictionary that these values are appended to.
    pub extends: Option<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    Lz4,
    Zstd,
}

/// One array of a batch.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub len: u64,
    /// The start and the end of each buffer in the file. The first is the bitmap of valid values,
    /// and is empty if all are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub buffers: Vec<(u64, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<Node>,
    /// The dictionary that its keys point into.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dictionary: Option<usize>,
    /// About what it takes once decoded, without its children.
    pub bytes: u64,
}

/// The fields of an array's children.
pub fn child_fields(kind: &DataType) -> Vec<&Field> {
    match kind {
        DataType::Struct(members) => members.iter().map(AsRef::as_ref).collect(),
        DataType::Union(members, _) => members.iter().map(|(_, field)| field.as_ref()).collect(),
        DataType::RunEndEncoded(ends, values) => vec![ends, values],
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::Map(item, _) => vec![item],
        _ => Vec::new(),
    }
}

/// A child array that is read, with the names of the struct members that are wanted below it.
pub struct Child<'a> {
    pub field: &'a Field,
    pub node: &'a Node,
    pub members: &'a [String],
}

impl Node {
    /// The children that lead to `members`. With no members, they are all of them.
    pub fn children_towards<'a>(
        &'a self,
        kind: &'a DataType,
        members: &'a [String],
    ) -> Vec<Child<'a>> {
        let mut all = child_fields(kind).into_iter().zip(&self.children);
        match (kind, members) {
            (DataType::Struct(_), [name, members @ ..]) => {
                let named = all.find(|(field, _)| field.name() == name);
                Vec::from_iter(named.map(|(field, node)| Child { field, node, members }))
            }
            _ => all.map(|(field, node)| Child { field, node, members }).collect(),
        }
    }

    /// Calls `visit` with this node and with each that leads to `members`.
    fn walk(&self, kind: &DataType, members: &[String], visit: &mut dyn FnMut(&Node, &DataType)) {
        visit(self, kind);
        for child in self.children_towards(kind, members) {
            child.node.walk(child.field.data_type(), child.members, visit);
        }
    }

    /// About what it takes once decoded, with the children that lead to `members`.
    pub fn decoded_bytes(&self, kind: &DataType, members: &[String]) -> u64 {
        let mut bytes = 0u64;
        self.walk(kind, members, &mut |node, _| bytes = bytes.saturating_add(node.bytes));
        bytes
    }
}

impl Batch {
    pub fn rows(&self) -> u64 {
        self.records.end - self.records.start
    }

    /// The top-level column that holds a leaf.
    pub fn column<'a>(&'a self, fields: &'a Fields, leaf: &Leaf) -> (&'a Field, &'a Node) {
        (&fields[leaf.top], &self.columns[leaf.top])
    }

    pub fn decoded_bytes(&self, fields: &Fields, leaf: &Leaf) -> u64 {
        let (field, node) = self.column(fields, leaf);
        node.decoded_bytes(field.data_type(), &leaf.path[1..])
    }
}

impl Layout {
    /// The parts of the dictionary that ends with number `last`, in order.
    pub fn dictionary_parts(&self, last: Option<usize>) -> Vec<&Node> {
        let (mut parts, mut next) = (Vec::new(), last);
        while let Some(number) = next {
            parts.push(&self.dictionaries[number].values);
            next = self.dictionaries[number].extends;
        }
        parts.reverse();
        parts
    }

    /// Adds the stored buffers that a leaf needs of a batch and of its dictionaries.
    pub fn add_ranges(
        &self,
        fields: &Fields,
        batch: &Batch,
        leaf: &Leaf,
        ranges: &mut Vec<Range<u64>>,
    ) {
        let (field, node) = batch.column(fields, leaf);
        self.add_node_ranges(node, field.data_type(), &leaf.path[1..], ranges);
    }

    fn add_node_ranges(
        &self,
        top: &Node,
        kind: &DataType,
        members: &[String],
        ranges: &mut Vec<Range<u64>>,
    ) {
        top.walk(kind, members, &mut |node, kind| {
            ranges.extend(node.buffers.iter().map(|&(start, end)| start..end));
            if let DataType::Dictionary(_, values) = kind {
                for part in self.dictionary_parts(node.dictionary) {
                    self.add_node_ranges(part, values, &[], ranges);
                }
            }
        });
    }
}
