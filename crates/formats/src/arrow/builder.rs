//! Making an index from the metadata of a file's batches.

use std::{collections::HashMap, ops::Range, sync::Arc, vec};

use arrow_ipc::{CompressionType, FieldNode, Message, MetadataVersion, RecordBatch};
use arrow_schema::{DataType, Field, Fields, UnionMode};
use forebay_columns::View;
use forebay_plan::{Error, Result};
use forebay_storage::{Cursor, OpenFile};

use super::{
    buffers::{LENGTH_BYTES, Origin, unpacked_len},
    damaged, damaged_by, guarded,
    layout::{Batch, Compression, Dictionary, Layout, Node, StoredSchema, child_fields},
    metadata::read_at,
    read::ArrayReader,
};
use crate::{
    format::{check_block_records, check_block_size},
    index::Index,
    leaves::{self, InnerLists, Leaf},
    selection::Selection,
};

/// The most arrays that are read of a file, in all its batches together. It bounds the index.
const MAX_ARRAYS: u64 = 2_000_000;

pub struct LayoutBuilder {
    fields: Fields,
    /// The leaves that the source reads.
    leaves: Vec<Leaf>,
    /// For each top-level field, whether it holds one of them.
    is_read: Vec<bool>,
    /// The type of each dictionary's values, by its id.
    dictionary_types: HashMap<i64, DataType>,
    dictionaries: HashMap<i64, KnownDictionary>,
    arrays: u64,
    layout: Layout,
    index: Index,
}

/// A dictionary as it stands after the messages so far.
#[derive(Clone, Copy, Default)]
struct KnownDictionary {
    /// The number of its last part in the layout.
    last: Option<usize>,
    len: u64,
    bytes: u64,
}

#[expect(deprecated, reason = "nothing else tells which dictionary a field has")]
fn dictionary_id(field: &Field) -> i64 {
    field.dict_id().unwrap_or_default()
}

fn add_dictionary_types(field: &Field, types: &mut HashMap<i64, DataType>) {
    let mut kind = field.data_type();
    if let DataType::Dictionary(_, values) = kind {
        kind = values;
        types.insert(dictionary_id(field), kind.clone());
    }
    for child in child_fields(kind) {
        add_dictionary_types(child, types);
    }
}

impl LayoutBuilder {
    pub fn new(schema: StoredSchema, selection: &Selection) -> Result<Self> {
        let (fields, mut index) = (schema.fields()?, Index::default());
        let leaves = leaves::describe(&fields, selection, &mut index);
        let (mut is_read, mut dictionary_types) = (vec![false; fields.len()], HashMap::new());
        for leaf in &leaves {
            is_read[leaf.top] = true;
            add_dictionary_types(&fields[leaf.top], &mut dictionary_types);
        }
        Ok(Self {
            fields,
            leaves,
            is_read,
            dictionary_types,
            dictionaries: HashMap::new(),
            arrays: 0,
            layout: Layout { schema, batches: Vec::new(), dictionaries: Vec::new() },
            index,
        })
    }

    pub fn records(&self) -> u64 {
        self.index.summary.records
    }

    pub fn finish(self, file: &OpenFile, selection: &Selection) -> Result<Index> {
        let Self { fields, leaves, layout, mut index, .. } = self;
        let survey =
            |leaf: &Leaf, seen: &mut _| guarded(|| survey(&layout, &fields, file, leaf, seen));
        leaves::survey_lists(&leaves, selection, &mut index, survey)?;
        Ok(index.with_details(&layout))
    }

    /// Takes in a record batch or a dictionary batch, whose buffers lie in `body`.
    pub fn add(&mut self, cursor: &mut Cursor, message: Message, body: Range<u64>) -> Result<()> {
        let record = self.records();
        self.try_add(cursor, message, body).map_err(|error| error.at_record(record))
    }

    fn try_add(&mut self, cursor: &mut Cursor, message: Message, body: Range<u64>) -> Result<()> {
        let dictionary = message.header_as_dictionary_batch();
        let batch = message.header_as_record_batch().or_else(|| dictionary?.data());
        let batch = batch.ok_or_else(|| damaged("a message is no batch"))?;
        let mut arrays = Arrays::new(cursor, batch, message.version(), body)?;
        match dictionary {
            Some(header) => self.add_dictionary(&mut arrays, header.id(), header.isDelta())?,
            None => {
                let rows = u64::try_from(batch.length()).map_err(damaged_by)?;
                self.add_batch(&mut arrays, rows)?;
            }
        }
        self.arrays += arrays.read;
        if self.arrays > MAX_ARRAYS {
            return Err(Error::data(format!(
                "the record batches hold over {MAX_ARRAYS} arrays in all; write fewer, larger \
                 ones, or choose fields with columns="
            )));
        }
        Ok(())
    }

    fn add_dictionary(&mut self, arrays: &mut Arrays, id: i64, is_delta: bool) -> Result<()> {
        let Some(kind) = self.dictionary_types.get(&id) else { return Ok(()) };
        let values = arrays.next(&Field::new("", kind.clone(), true), true, &self.dictionaries)?;
        let before = self.dictionaries.get(&id).copied().filter(|_| is_delta).unwrap_or_default();
        let bytes = before.bytes.saturating_add(values.decoded_bytes(kind, &[]));
        check_block_size("a dictionary", bytes)?;
        let (last, len) = (self.layout.dictionaries.len(), before.len.saturating_add(values.len));
        self.dictionaries.insert(id, KnownDictionary { last: Some(last), len, bytes });
        self.layout.dictionaries.push(Dictionary { values, extends: before.last });
        Ok(())
    }

    fn add_batch(&mut self, arrays: &mut Arrays, rows: u64) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        check_block_records("a record batch", rows)?;
        let mut columns = Vec::with_capacity(self.fields.len());
        for (field, &is_read) in self.fields.iter().zip(&self.is_read) {
            let node = arrays.next(field, is_read, &self.dictionaries)?;
            if node.len != rows {
                return Err(damaged("a column has other rows than its batch"));
            }
            columns.push(if is_read { node } else { Node::default() });
        }
        let summary = &mut self.index.summary;
        let batch = Batch { records: summary.records..summary.records + rows, columns };
        let sizes = self.leaves.iter().map(|leaf| batch.decoded_bytes(&self.fields, leaf));
        let bytes = sizes.fold(0, u64::saturating_add);
        check_block_size("a record batch", bytes)?;
        summary.blocks.push(rows);
        summary.records += rows;
        summary.bytes += bytes;
        self.layout.batches.push(batch);
        Ok(())
    }
}

/// Shows a leaf's rows to `seen`, from the first on, for as long as that wants more.
fn survey(
    layout: &Layout,
    fields: &Fields,
    file: &OpenFile,
    leaf: &Leaf,
    seen: &mut InnerLists,
) -> Result<()> {
    for batch in &layout.batches {
        if !seen.wants_more() {
            break;
        }
        let mut ranges = Vec::new();
        layout.add_ranges(fields, batch, leaf, &mut ranges);
        let origin = Arc::new(Origin::file(file.clone(), &ranges));
        let (field, node) = batch.column(fields, leaf);
        let mut reader =
            ArrayReader::new(layout, field.data_type(), node, &leaf.path[1..], &origin)?;
        // A number takes 8 bytes at most.
        let step = InnerLists::rows_per_step(batch.rows(), batch.decoded_bytes(fields, leaf) / 8);
        let mut start = 0;
        while start < batch.rows() && seen.wants_more() {
            seen.add(leaf, reader.read(start..batch.rows().min(start + step))?);
            start += step;
        }
    }
    Ok(())
}

/// The arrays of one message, which lists them and their buffers parent first.
struct Arrays<'a> {
    cursor: &'a mut Cursor,
    body: Range<u64>,
    nodes: vec::IntoIter<FieldNode>,
    buffers: vec::IntoIter<arrow_ipc::Buffer>,
    /// For each array of string views, the buffers that it has for their bytes.
    view_buffer_counts: vec::IntoIter<i64>,
    compression: Option<Compression>,
    version: MetadataVersion,
    /// How many arrays so far are ones that the source reads.
    read: u64,
}

impl<'a> Arrays<'a> {
    fn new(
        cursor: &'a mut Cursor,
        batch: RecordBatch,
        version: MetadataVersion,
        body: Range<u64>,
    ) -> Result<Self> {
        let compression = match batch.compression().map(|compression| compression.codec()) {
            None => None,
            Some(CompressionType::LZ4_FRAME) => Some(Compression::Lz4),
            Some(CompressionType::ZSTD) => Some(Compression::Zstd),
            Some(_) => return Err(damaged("its compression is unknown")),
        };
        let counts = batch.variadicBufferCounts().into_iter().flatten();
        Ok(Self {
            cursor,
            body,
            nodes: Vec::from_iter(batch.nodes().into_iter().flatten().copied()).into_iter(),
            buffers: Vec::from_iter(batch.buffers().into_iter().flatten().copied()).into_iter(),
            view_buffer_counts: Vec::from_iter(counts).into_iter(),
            compression,
            version,
            read: 0,
        })
    }

    /// The next array, which is of `field`. Its size is worked out only if it `is_read`.
    fn next(
        &mut self,
        field: &Field,
        is_read: bool,
        dictionaries: &HashMap<i64, KnownDictionary>,
    ) -> Result<Node> {
        let kind = field.data_type();
        let stored = self.nodes.next().ok_or_else(|| damaged("a batch lacks a column"))?;
        let len = u64::try_from(stored.length()).map_err(damaged_by)?;
        let mut node = Node { len, compression: self.compression, ..Node::default() };
        for _ in 0..self.buffer_count(kind)? {
            node.buffers.push(self.next_buffer()?);
        }
        if let (Some(validity), 0) = (node.buffers.first_mut(), stored.null_count()) {
            *validity = (0, 0);
        }
        for child in child_fields(kind) {
            node.children.push(self.next(child, is_read, dictionaries)?);
        }
        if !is_read {
            return Ok(node);
        }
        self.read += 1;
        node.bytes = match kind {
            DataType::Dictionary(..) => {
                let known = dictionaries.get(&dictionary_id(field)).copied().unwrap_or_default();
                node.dictionary = known.last;
                len.saturating_mul(known.bytes / known.len.max(1))
            }
            _ => self.decoded_bytes(kind, &node)?,
        };
        Ok(node)
    }

    fn buffer_count(&mut self, kind: &DataType) -> Result<i64> {
        use DataType as T;
        Ok(match kind {
            T::Null | T::RunEndEncoded(..) => 0,
            T::Struct(_) | T::FixedSizeList(..) => 1,
            T::Utf8 | T::LargeUtf8 | T::Binary | T::LargeBinary => 3,
            T::ListView(_) | T::LargeListView(_) => 3,
            T::Utf8View | T::BinaryView => {
                let count = self.view_buffer_counts.next().filter(|&count| count >= 0);
                count.ok_or_else(|| damaged("a batch lacks a buffer"))?.saturating_add(2)
            }
            T::Union(_, mode) => {
                let has_validity = self.version < MetadataVersion::V5;
                1 + i64::from(has_validity) + i64::from(*mode == UnionMode::Dense)
            }
            _ => 2,
        })
    }

    fn next_buffer(&mut self) -> Result<(u64, u64)> {
        let buffer = self.buffers.next().ok_or_else(|| damaged("a batch lacks a buffer"))?;
        // A negative number becomes a huge one, which does not fit either.
        let start = self.body.start.saturating_add(buffer.offset() as u64);
        let end = start.saturating_add(buffer.length() as u64);
        if end > self.body.end {
            return Err(damaged("a buffer does not fit its batch"));
        }
        Ok((start, end))
    }

    /// About what an array takes once decoded, without its children.
    fn decoded_bytes(&mut self, kind: &DataType, node: &Node) -> Result<u64> {
        use DataType as T;
        let (each, string_buffers) = match kind {
            T::Struct(_) | T::FixedSizeList(..) => (0, &[][..]),
            T::Boolean => (1, &[][..]),
            T::FixedSizeBinary(len) => (size_of::<View>() + (*len).max(0) as usize, &[][..]),
            T::Utf8 | T::LargeUtf8 | T::Binary | T::LargeBinary | T::Utf8View | T::BinaryView => {
                (size_of::<View>(), &node.buffers[2..])
            }
            _ => (kind.primitive_width().unwrap_or(8).min(8), &[][..]),
        };
        let mut bytes = node.len.saturating_mul(each as u64);
        for &(start, end) in string_buffers {
            let mut len = end - start;
            if self.compression.is_some() && len >= LENGTH_BYTES {
                let prefix = read_at(self.cursor, start, LENGTH_BYTES)?.unwrap_or_default();
                len = unpacked_len(&prefix).unwrap_or(len - LENGTH_BYTES);
            }
            bytes = bytes.saturating_add(len);
        }
        Ok(bytes)
    }
}
