//! Working out the fields of JSON records and their types.

use forebay_plan::{DType, Error, Field, Result, Shape};
use jiter::{Jiter, Peek};

use super::{Failure, MAX_DEPTH, Paths, number};
use crate::{
    index::Index,
    selection::Selection,
    text::{Kinds, mixed_warning},
};

/// The most distinct keys in a shard, at all depths together.
const MAX_KEYS: usize = 4096;

/// What one key has held.
#[derive(Default)]
struct Node {
    /// Whether the value is of no interest.
    opaque: bool,
    /// Whether an object here is wanted whole, as text.
    as_text: bool,
    /// Whether a list here is too, whatever it holds.
    as_json: bool,
    scalars: Kinds,
    objects: bool,
    lists: bool,
    items: Kinds,
    /// The length of the lists inside its lists, where `None` stands for plain items.
    inner_len: Option<Option<usize>>,
    /// Whether its lists have no tensor form.
    irregular: bool,
}

pub struct Survey<'a> {
    selection: &'a Selection,
    paths: Paths,
    nodes: Vec<Node>,
    path: String,
    next: usize,
    record: u64,
}

impl<'a> Survey<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        Self {
            selection,
            paths: Paths::default(),
            nodes: Vec::new(),
            path: String::new(),
            next: 0,
            record: 0,
        }
    }

    /// Takes in a line that is known to be an object.
    pub fn add(&mut self, mut json: Jiter, record: u64) -> Result<()> {
        self.next = 0;
        self.record = record;
        self.path.clear();
        // An error here is reported when the record is read.
        let _ = json.peek().map_err(Failure::from).and_then(|_| self.object(&mut json, 0));
        if self.nodes.len() <= MAX_KEYS {
            return Ok(());
        }
        let last = &self.paths.names[MAX_KEYS];
        let outer = last.rsplit_once('.').map_or(last.as_str(), |(outer, _)| outer);
        Err(Error::data(format!(
            "the records have over {MAX_KEYS} distinct keys; choose fields with columns=, where \
             {outer:?} as \"str\" gives that object as text"
        ))
        .at_record(record))
    }

    fn object(&mut self, json: &mut Jiter, depth: usize) -> Result<(), Failure> {
        let (base, mut key) = (self.path.len(), json.known_object()?);
        while let Some(name) = key {
            self.path.truncate(base);
            self.path.push_str(name);
            let node = self.paths.find(&self.path, &mut self.next).or_else(|| self.add_node());
            let peek = json.peek()?;
            match node.filter(|&node| !self.nodes[node].opaque) {
                None => json.known_skip(peek)?,
                Some(node)
                    if peek == Peek::Object && depth < MAX_DEPTH && !self.nodes[node].as_text =>
                {
                    self.nodes[node].objects = true;
                    self.path.push('.');
                    self.object(json, depth + 1)?;
                }
                Some(node) => self.nodes[node].add(json, peek, self.record)?,
            }
            key = json.next_key()?;
        }
        Ok(())
    }

    fn add_node(&mut self) -> Option<usize> {
        let (path, selection) = (&self.path, self.selection);
        let holds_wanted = selection.names_member_of(path);
        let wanted = holds_wanted || selection.covers(path);
        // Unwanted keys are noted only so that a misspelt name can be answered with the right ones.
        if self.nodes.len() > if wanted { MAX_KEYS } else { MAX_KEYS / 8 } {
            return None;
        }
        let as_text = selection.dtype(path).is_some_and(|dtype| dtype.size().is_none());
        let as_json = selection.wants_json(path);
        self.nodes.push(Node {
            opaque: !wanted,
            as_text: as_json || (as_text && !holds_wanted),
            as_json,
            ..Node::default()
        });
        Some(self.paths.add(path))
    }

    pub fn describe(self, index: &mut Index) {
        for (name, node) in self.paths.names.iter().zip(&self.nodes) {
            let mut given = self.selection.dtype(name);
            // A column of nulls is text too, unless another shard has values for it.
            if node.as_json && node.scalars.dtype().is_none() {
                given = given.or(Some(DType::Str));
            }
            let (dtype, shape) = match (node.scalars.dtype(), node.lists, node.objects) {
                _ if node.opaque => (Some(DType::Str), Shape::SCALAR),
                (None, false, true) if given.is_none() && self.paths.has_member(name) => continue,
                (dtype, false, false) => (dtype, Shape::SCALAR),
                (None, true, false) if node.is_tensor(given) => {
                    (node.items.dtype(), Shape::Ragged(Vec::from_iter(node.inner_len.flatten())))
                }
                (None, false, true) if given.is_none() => (None, Shape::SCALAR),
                // A few values of another kind are bad records if the user has asked for numbers.
                (_, true, _) if given.is_some_and(|dtype| dtype.size().is_some()) => {
                    (given, Shape::Ragged(Vec::from_iter(node.inner_len.flatten())))
                }
                _ => (Some(DType::Str), Shape::SCALAR),
            };
            if dtype.is_none() {
                index.untyped.push(name.clone());
            }
            if given.is_none()
                && let Some(warning) = node.warning(name)
            {
                index.warnings.push(warning);
            }
            if node.scalars.long || node.items.long {
                index.long_integers.push(name.clone());
            }
            index.schema.fields.push(Field::new(
                name,
                given.or(dtype).unwrap_or(DType::F64),
                shape,
            ));
        }
    }
}

impl Node {
    fn warning(&self, name: &str) -> Option<String> {
        let forms = [self.scalars.dtype().is_some(), self.lists, self.objects];
        if forms.iter().filter(|&&seen| seen).count() > 1 {
            Some(mixed_warning(name, "lists, objects or single values"))
        } else if self.items.is_mixed() {
            Some(mixed_warning(name, "kinds of value in its lists"))
        } else {
            self.scalars.warning(name)
        }
    }

    fn is_tensor(&self, given: Option<DType>) -> bool {
        let nested = self.inner_len.flatten().is_some();
        let numbers = given.or(self.items.dtype()).is_none_or(|dtype| dtype.size().is_some());
        !self.irregular && !self.items.is_mixed() && (numbers || !nested)
    }

    fn add(&mut self, json: &mut Jiter, peek: Peek, record: u64) -> Result<(), Failure> {
        if peek != Peek::Array || self.as_json {
            return scalar(&mut self.scalars, json, peek, record).map(drop);
        }
        self.lists = true;
        let mut item = json.known_array()?;
        while let Some(peek) = item {
            let mut len = None;
            if peek == Peek::Array {
                let (mut inner, mut count) = (json.known_array()?, 0);
                while let Some(peek) = inner {
                    self.irregular |=
                        !scalar(&mut self.items, json, peek, record)? || peek == Peek::Null;
                    inner = json.array_step()?;
                    count += 1;
                }
                self.irregular |= count == 0;
                len = Some(count.max(1));
            } else {
                self.irregular |= !scalar(&mut self.items, json, peek, record)?;
            }
            self.irregular |= *self.inner_len.get_or_insert(len) != len;
            item = json.array_step()?;
        }
        Ok(())
    }
}

/// Counts a value, and tells whether it was a scalar. Any other counts as text.
fn scalar(kinds: &mut Kinds, json: &mut Jiter, peek: Peek, record: u64) -> Result<bool, Failure> {
    let start = json.current_index();
    if peek.is_num() {
        match number(json, peek)? {
            Some(number) => kinds.number(number),
            None => kinds.text(json.slice_to_current(start), record),
        }
        return Ok(true);
    }
    json.known_skip(peek)?;
    match peek {
        Peek::Null => {}
        Peek::True | Peek::False => kinds.bools += 1,
        _ => kinds.text(json.slice_to_current(start), record),
    }
    Ok(peek != Peek::Array && peek != Peek::Object)
}
