//! JSON Lines: a record for each line that holds an object.

mod survey;

use std::collections::HashMap;

use forebay_columns::{Buffer, RowError};
use forebay_plan::{Error, Result, Schema, sources::TableOptions, strip_byte_order_mark};
use forebay_storage::Cursor;
use jiter::{Jiter, JiterError, Peek};

use self::survey::Survey;
use crate::{
    Rows,
    builder::{Builder, Scalars, assemble, blank_row},
    format::{Format, Options, Selected, Wanted, has_extension, is_bare_shard},
    index::{Index, Offsets},
    merge::Rules,
    number::Number,
    selection::{Selection, is_member},
    text::{Text, excerpt},
};

/// Objects are taken apart down to this depth, and kept as text below it.
const MAX_DEPTH: usize = 16;

struct Jsonl(Selection);

pub(crate) fn new(options: &TableOptions, json_fields: &[String]) -> Box<dyn Format> {
    Box::new(Jsonl(Selection::new(&options.columns).with_json(json_fields)))
}

/// What is wrong with a record.
struct Failure(String);

impl From<JiterError> for Failure {
    #[cold]
    fn from(error: JiterError) -> Self {
        Self(format!("the line is not valid JSON: {} at byte {}", error.error_type, error.index))
    }
}

/// Keys joined by dots, each with a number.
#[derive(Default)]
struct Paths {
    names: Vec<String>,
    indexes: HashMap<String, usize>,
}

impl Paths {
    fn add(&mut self, path: &str) -> usize {
        *self.indexes.entry(path.to_owned()).or_insert_with(|| {
            self.names.push(path.to_owned());
            self.names.len() - 1
        })
    }

    /// Records nearly always repeat their order of keys, so `next` is tried first, and moved on.
    #[inline]
    fn find(&self, path: &str, next: &mut usize) -> Option<usize> {
        let expected = self.names.get(*next).is_some_and(|name| name == path);
        let index = if expected { *next } else { *self.indexes.get(path)? };
        *next = index + 1;
        Some(index)
    }

    fn has_member(&self, outer: &str) -> bool {
        self.names.iter().any(|name| is_member(name, outer))
    }
}

/// The first line of `bytes` and its length with its end. `whole` says that their end ends a line.
fn first_line(bytes: &[u8], whole: bool) -> Option<(&[u8], usize)> {
    match memchr::memchr2(b'\n', b'\r', bytes) {
        Some(end) => Some((&bytes[..end], end + 1)),
        None if whole && !bytes.is_empty() => Some((bytes, bytes.len())),
        None => None,
    }
}

/// The JSON of a line, unless the line is no record: blank, a comment, a code fence, or a bracket
/// of an array that has one object to a line.
fn content(line: &[u8]) -> Option<&[u8]> {
    // Joining files leaves their byte-order marks behind.
    let line = strip_byte_order_mark(line).trim_ascii();
    match line {
        b"" | b"\x1a" | b"[" | b"]" | [b'/', b'/', ..] | [b'`', b'`', b'`', ..] => None,
        _ => Some(line.strip_suffix(b",").unwrap_or(line)),
    }
}

/// Runs `read` on the object that is all of `line`. Python writes NaN and Infinity, so they pass.
fn with_object(
    line: &[u8],
    read: impl FnOnce(&mut Jiter) -> Result<(), Failure>,
) -> Result<(), Failure> {
    if str::from_utf8(line).is_err() {
        return Err(Failure("the line is not UTF-8; save the file as UTF-8".into()));
    }
    let mut json = Jiter::new(line).with_allow_inf_nan();
    if json.peek()? != Peek::Object {
        return Err(Failure(format!("the line {} is not a JSON object", excerpt(line))));
    }
    read(&mut json)?;
    Ok(json.finish()?)
}

fn number(json: &mut Jiter, peek: Peek) -> Result<Option<Number>, Failure> {
    Ok(str::from_utf8(json.known_number_bytes(peek)?).ok().and_then(Number::parse))
}

/// The fields, numbered as they are wanted, and after them the objects that hold them.
struct Targets {
    paths: Paths,
    holds_fields: Vec<bool>,
}

impl Targets {
    fn new(fields: &[Selected]) -> Self {
        let mut paths = Paths::default();
        for field in fields {
            paths.add(&field.name);
        }
        let outers =
            fields.iter().flat_map(|f| f.name.match_indices('.').map(|(dot, _)| &f.name[..dot]));
        let outers: Vec<_> = outers.map(|outer| paths.add(outer)).collect();
        let mut holds_fields = vec![false; paths.names.len()];
        for outer in outers {
            holds_fields[outer] = true;
        }
        Self { paths, holds_fields }
    }
}

/// Reads records into columns.
struct Reader<'a> {
    targets: &'a Targets,
    builders: Vec<Builder>,
    path: String,
    next: usize,
    row: usize,
}

impl Reader<'_> {
    fn object(&mut self, json: &mut Jiter, depth: usize) -> Result<(), Failure> {
        let (base, mut key) = (self.path.len(), json.known_object()?);
        while let Some(name) = key {
            self.path.truncate(base);
            self.path.push_str(name);
            let index = self.targets.paths.find(&self.path, &mut self.next);
            let (peek, start) = (json.peek()?, json.current_index());
            let enter = peek == Peek::Object
                && depth < MAX_DEPTH
                && index.is_some_and(|index| self.targets.holds_fields[index]);
            if enter {
                self.path.push('.');
                self.object(json, depth + 1)?;
            }
            if let Some(index) = index
                && let Some(builder) = self.builders.get_mut(index)
            {
                // Of two values for one key, the last counts.
                if builder.rows() > self.row {
                    builder.truncate(self.row);
                }
                let fits = if enter {
                    push_text(&mut builder.values, json.slice_to_current(start))
                        .filter(|()| !builder.is_ragged())
                } else {
                    push_row(builder, json, peek)?
                };
                if fits.is_none() {
                    let (name, value) =
                        (&self.targets.paths.names[index], excerpt(json.slice_to_current(start)));
                    let lists = if builder.is_ragged() { "a list of " } else { "" };
                    let dtype = builder.values.dtype;
                    return Err(Failure(format!(
                        "field {name:?} holds {value}, which is not {lists}{dtype}"
                    )));
                } else if peek != Peek::Null {
                    builder.end_row();
                }
            } else if !enter {
                json.known_skip(peek)?;
            }
            key = json.next_key()?;
        }
        Ok(())
    }
}

/// Pushes `text`, or gives `None` if the column is one of numbers.
fn push_text(values: &mut Scalars, text: &[u8]) -> Option<()> {
    if values.dtype.size().is_some() {
        return None;
    }
    values.push_bytes(text);
    Some(())
}

/// Pushes the values of one row, and none for null. `None` means that they do not fit the column.
fn push_row(builder: &mut Builder, json: &mut Jiter, peek: Peek) -> Result<Option<()>, Failure> {
    if peek == Peek::Null {
        return Ok(Some(json.known_null()?));
    } else if !builder.is_ragged() {
        return push_value(&mut builder.values, json, peek);
    } else if peek != Peek::Array {
        return Ok(json.known_skip(peek).map(|()| None)?);
    }
    let (mut item, mut fits) = (json.known_array()?, Some(()));
    while let Some(peek) = item {
        let before = builder.values.len();
        if peek == Peek::Array && !builder.dims.is_empty() {
            let mut inner = json.known_array()?;
            while let Some(peek) = inner {
                fits = fits.and(push_value(&mut builder.values, json, peek)?);
                inner = json.array_step()?;
            }
        } else {
            fits = fits.and(push_value(&mut builder.values, json, peek)?);
        }
        fits = fits.filter(|()| {
            builder.values.len() - before == builder.dims.first().copied().unwrap_or(1)
        });
        item = json.array_step()?;
    }
    Ok(fits)
}

#[inline]
fn push_value(values: &mut Scalars, json: &mut Jiter, peek: Peek) -> Result<Option<()>, Failure> {
    let (start, numeric) = (json.current_index(), values.dtype.size().is_some());
    let number = match peek {
        Peek::Null => {
            values.push_missing();
            return Ok(Some(json.known_null()?));
        }
        // Only a dtype that the user gave makes numbers of strings.
        Peek::String if numeric => match json.known_str()?.trim() {
            "" => {
                values.push_missing();
                return Ok(Some(()));
            }
            text => Number::parse(text),
        },
        Peek::String => return Ok(push_text(values, json.known_str()?.as_bytes())),
        Peek::True | Peek::False if numeric => Some(Number::Int(json.known_bool(peek)?.into())),
        _ if numeric && peek.is_num() => number(json, peek)?,
        _ => {
            json.known_skip(peek)?;
            return Ok(push_text(values, json.slice_to_current(start)));
        }
    };
    Ok(number.and_then(|number| values.push_number(number)))
}

impl Format for Jsonl {
    fn wanted(&self) -> fn(&str) -> bool {
        |name| {
            let companion =
                ["dataset_info.json", "dataset_infos.json", "state.json"].contains(&name);
            let named = has_extension(name, &["jsonl", "ndjson", "json", "jl", "jsonlines"]);
            (named && !companion) || is_bare_shard(name)
        }
    }

    fn rules(&self) -> Rules<'_> {
        Rules { selection: Some(&self.0), sparse: true, text: true }
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let (mut text, mut survey) = (Text::new(cursor)?, Survey::new(&self.0));
        let (mut offsets, mut bad, mut first_failure) = (Offsets::default(), 0, None);
        loop {
            let record = offsets.records();
            let Some((line, len)) = first_line(text.window(), text.ends_row()) else {
                if text.ended {
                    break;
                }
                text.extend().map_err(|error| error.at_record(record))?;
                continue;
            };
            if let Some(line) = content(line) {
                offsets.push(text.position());
                // Checking first keeps a damaged line from adding fields or changing their types.
                match with_object(line, |json| Ok(json.next_skip()?)) {
                    Ok(()) => survey.add(Jiter::new(line).with_allow_inf_nan(), record)?,
                    Err(Failure(message)) => {
                        bad += 1;
                        if record == 0 {
                            first_failure = Some(message);
                        }
                    }
                }
            }
            text.consume(len);
        }
        if let Some(message) = first_failure.filter(|_| 2 * bad > offsets.records()) {
            return Err(Error::data(format!(
                "{message}; JSON Lines has one object on each line, so convert an array or \
                 indented JSON with jq -c '.[]' or jq -c ."
            ))
            .at_record(0));
        }
        let mut index = text.input.index(offsets, text.position(), Schema::default(), options)?;
        survey.describe(&mut index);
        Ok(index)
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let (rows, targets) =
            (wanted.rows(), wanted.index.prepared(|| Ok(Targets::new(wanted.fields)))?);
        let builders = wanted.fields.iter().map(|field| Builder::new(&field.field, rows)).collect();
        let mut reader = Reader { targets, builders, path: String::new(), next: 0, row: 0 };
        let (mut rest, mut faults) = (&buffers[0][..], Vec::new());
        let lines = std::iter::from_fn(|| {
            let (line, len) = first_line(rest, true)?;
            rest = &rest[len..];
            Some(line)
        });
        let mut lines = lines.filter_map(content).skip(wanted.skipped() as usize);
        for (row, record) in wanted.records.clone().enumerate() {
            let line = lines.next().ok_or_else(|| wanted.mismatch(record))?;
            reader.row = row;
            reader.next = 0;
            reader.path.clear();
            if let Err(Failure(message)) = with_object(line, |json| reader.object(json, 0)) {
                blank_row(&mut reader.builders, row);
                faults.push(RowError::new(row, message));
            }
            for builder in &mut reader.builders {
                if builder.rows() == row {
                    builder.push_missing();
                }
            }
        }
        Ok(assemble(rows, wanted.fields, reader.builders.into_iter().map(Builder::finish), faults))
    }
}

#[cfg(test)]
pub(crate) mod tests;
