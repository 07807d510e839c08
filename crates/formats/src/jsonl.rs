//! JSON Lines: a record for each line that holds an object, or for each object of an array.

mod framing;
mod surrogates;
mod survey;

use std::collections::HashMap;

use forebay_columns::{Buffer, RowError};
use forebay_plan::{Error, Result, Schema, sources::JsonlOptions};
use forebay_storage::Cursor;
use jiter::{Jiter, JiterError, Peek};

use self::{
    framing::{Framing, Next, Splitter},
    survey::Survey,
};
use crate::{
    Rows,
    builder::{Builder, Scalars, assemble, blank_row},
    foreign::check_is_data,
    format::{Format, Options, Selected, Wanted, has_extension, is_bare_shard},
    index::{Index, Offsets},
    merge::Rules,
    number::Number,
    packing::Encoding,
    selection::{Selection, is_member},
    text::{NAME_THE_ENCODING, Text, excerpt},
};

/// Objects are taken apart down to this depth, and kept as text below it.
const MAX_DEPTH: usize = 16;

struct Jsonl {
    selection: Selection,
    encoding: Option<Encoding>,
}

pub(crate) fn new(
    options: &JsonlOptions,
    json_fields: &[String],
    encoding: Option<Encoding>,
) -> Box<dyn Format> {
    Box::new(Jsonl { selection: Selection::new(&options.columns).with_json(json_fields), encoding })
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

/// Runs `read` on the object that is all of `line`. Python writes NaN and Infinity, so they pass.
fn with_object(
    line: &[u8],
    read: impl FnOnce(&mut Jiter) -> Result<(), Failure>,
) -> Result<(), Failure> {
    if str::from_utf8(line).is_err() {
        return Err(Failure(format!("the line is not UTF-8; {NAME_THE_ENCODING}")));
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
    /// Reads one record into `row`. If it fails, it leaves nothing there.
    fn record(&mut self, text: &[u8], row: usize) -> Result<(), Failure> {
        (self.row, self.next) = (row, 0);
        self.path.clear();
        let outcome = with_object(text, |json| self.object(json, 0));
        if outcome.is_err() {
            self.builders.iter_mut().for_each(|builder| builder.truncate(row));
        }
        outcome
    }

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
        Rules { selection: Some(&self.selection), sparse: true, text: true }
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let mut text = Text::new(cursor, self.encoding)?;
        check_is_data(text.window())?;
        let (framing, mut survey) = (Framing::detect(&mut text)?, Survey::new(&self.selection));
        let (mut offsets, mut bad, mut first_failure) = (Offsets::default(), 0, None);
        let (mut splitter, mut first_mended) = (Splitter::new(framing), None);
        loop {
            let (window, record) = (text.window(), offsets.records());
            let next = splitter.next(window, text.ends_row());
            let (json, len) = match next.map_err(|error| error.at_record(record))? {
                Next::Record(json, len) => (json, len),
                Next::Filler(len) => {
                    text.consume(len);
                    continue;
                }
                Next::Short if text.ended => break,
                Next::Short => {
                    text.extend().map_err(|error| error.at_record(record))?;
                    continue;
                }
            };
            offsets.push(text.position());
            let mended = surrogates::mend(json);
            first_mended = first_mended.or(mended.is_some().then_some(record));
            let json = mended.as_deref().unwrap_or(json);
            // Checking first keeps a damaged line from adding fields or changing their types.
            match with_object(json, |json| Ok(json.next_skip()?)) {
                Ok(()) => survey.add(Jiter::new(json).with_allow_inf_nan(), record)?,
                Err(Failure(message)) => {
                    bad += 1;
                    if record == 0 {
                        first_failure = Some(message);
                    }
                }
            }
            text.consume(len);
        }
        let records = offsets.records();
        if let Some(message) = first_failure.filter(|_| 2 * bad > records) {
            return Err(Error::data(format!(
                "{message}; a record is an object, on a line of its own or in one array, which \
                 jq -c can make of other JSON"
            ))
            .at_record(0));
        }
        let mut index = text.input.index(offsets, text.position(), Schema::default(), options)?;
        if splitter.is_inside_array() {
            options.accept_cut(records)?;
            index.summary.lost_bytes = index.summary.lost_bytes.max(1);
        }
        if framing == Framing::Indented && records == 1 {
            index.warnings.push(
                "the file holds one object, which is read as one record; if the records are a \
                 list inside it, extract them with jq -c '.KEY[]'"
                    .into(),
            );
        }
        if let Some(record) = first_mended {
            index.warnings.push(format!(
                "record {record} holds half a surrogate pair, which is read as U+FFFD, like any \
                 that follow; text was probably cut within an emoji"
            ));
        }
        survey.describe(&mut index);
        Ok(index.with_details(&framing))
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let prepare = || Ok((wanted.index.details()?, Targets::new(wanted.fields)));
        let (framing, targets): &(Framing, _) = wanted.index.prepared(prepare)?;
        let (rows, mut faults) = (wanted.rows(), Vec::new());
        let builders = wanted.fields.iter().map(|field| Builder::new(&field.field, rows)).collect();
        let mut reader = Reader { targets, builders, path: String::new(), next: 0, row: 0 };
        let mut records = framing.records(&buffers[0]).skip(wanted.skipped() as usize);
        for (row, record) in wanted.records.clone().enumerate() {
            let json = records.next().ok_or_else(|| wanted.mismatch(record))?;
            let mut outcome = reader.record(json, row);
            if outcome.is_err()
                && let Some(mended) = surrogates::mend(json)
            {
                outcome = reader.record(&mended, row);
            }
            if let Err(Failure(message)) = outcome {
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
