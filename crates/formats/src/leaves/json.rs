//! Nested Arrow values as JSON text.

use std::{io::Write, ops::Range};

use arrow_array::{Array, ArrayRef, GenericListArray, OffsetSizeTrait, cast::AsArray};
use arrow_schema::{DataType, Field};
use forebay_columns::{Buffer, Column, RowError};
use forebay_plan::{DType, Error, Result, human_bytes};
use jiter::Jiter;

use super::{MAX_STRING_BYTES, dtype, numbers, string_at};
use crate::{builder::Scalars, format::MAX_RECORD_BYTES, number::Number};

/// Why values of this type cannot be written as JSON, if they cannot.
pub fn refusal(kind: &DataType) -> Option<String> {
    match kind {
        DataType::Struct(members) => members.iter().find_map(|member| refusal(member.data_type())),
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, 1..)
        | DataType::Map(item, _) => refusal(item.data_type()),
        DataType::Dictionary(_, values) => refusal(values),
        _ if *kind == DataType::Null || dtype(kind).is_some() => None,
        _ => Some(format!("it holds {kind}, which has no form in JSON")),
    }
}

/// The column of JSON text for a top-level array, or for the member of it that `members` lead to.
/// Within lists, that member stands for each of the structs.
pub fn column(
    top: &ArrayRef,
    members: &[String],
    name: &str,
    faults: &mut Vec<RowError>,
) -> Result<Column> {
    let values = Values::new(top, members, false);
    let (mut texts, mut text, mut total) = (Scalars::new(DType::Str, top.len()), Vec::new(), 0);
    for row in 0..top.len() {
        text.clear();
        if values.is_null(row) {
            texts.push_missing();
        } else if let Err(problem) = values.write(row, &mut text) {
            faults.push(RowError::new(row, format!("field {name:?} {problem}")));
            texts.push_missing();
        } else {
            texts.push_bytes(&text);
        }
        total += text.len() as u64;
        if total > MAX_STRING_BYTES {
            let limit = human_bytes(MAX_STRING_BYTES);
            return Err(Error::data(format!(
                "field {name:?} takes over {limit} as JSON in one block; write smaller ones"
            )));
        }
    }
    Ok(texts.finish(&[]))
}

/// An array, taken apart once so that any of its values can be written.
struct Values<'a> {
    array: &'a dyn Array,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Nulls,
    Numbers(DType, Buffer),
    Strings,
    /// Strings that are JSON already.
    Json,
    Lists {
        offsets: Vec<usize>,
        items: Box<Values<'a>>,
    },
    /// Structs of which only one member is wanted.
    Member(Box<Values<'a>>),
    Structs(Vec<(&'a str, Values<'a>)>),
    Maps {
        offsets: Vec<usize>,
        keys: Box<Values<'a>>,
        values: Box<Values<'a>>,
    },
    Dictionary {
        keys: Vec<usize>,
        values: Box<Values<'a>>,
    },
}

/// What is wrong with a value, to follow its field's name.
type Problem = &'static str;

impl<'a> Values<'a> {
    fn of_field(array: &'a ArrayRef, field: &Field, path: &[String]) -> Self {
        Self::new(array, path, field.extension_type_name() == Some("arrow.json"))
    }

    /// Of each struct it takes only the next member of `path`, until that runs out.
    fn new(array: &'a ArrayRef, path: &[String], is_json: bool) -> Self {
        let kind = match array.data_type() {
            DataType::List(item) => Self::lists(array.as_list::<i32>(), item, path),
            DataType::LargeList(item) => Self::lists(array.as_list::<i64>(), item, path),
            DataType::FixedSizeList(item, len) => Kind::Lists {
                offsets: (0..=array.len()).map(|row| row * *len as usize).collect(),
                items: Box::new(Self::of_field(array.as_fixed_size_list().values(), item, path)),
            },
            DataType::Struct(fields) if let [name, rest @ ..] = path => match fields.find(name) {
                Some((position, field)) => {
                    let member = array.as_struct().column(position);
                    Kind::Member(Box::new(Self::of_field(member, field, rest)))
                }
                None => Kind::Nulls,
            },
            DataType::Struct(fields) => {
                let mut members = Vec::with_capacity(fields.len());
                for (field, member) in fields.iter().zip(array.as_struct().columns()) {
                    members.push((field.name().as_str(), Self::of_field(member, field, &[])));
                }
                Kind::Structs(members)
            }
            DataType::Map(..) => {
                let maps = array.as_map();
                Kind::Maps {
                    offsets: maps.offsets().iter().map(|&offset| offset as usize).collect(),
                    keys: Box::new(Self::new(maps.keys(), &[], false)),
                    values: Box::new(Self::of_field(maps.values(), maps.entries_fields().1, &[])),
                }
            }
            DataType::Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
                let dictionary = array.as_any_dictionary();
                let values = Box::new(Self::new(dictionary.values(), path, is_json));
                Kind::Dictionary { keys: dictionary.normalized_keys(), values }
            }
            DataType::Dictionary(..) => Kind::Nulls,
            other => match dtype(other) {
                None => Kind::Nulls,
                Some(DType::Str | DType::Bytes) if is_json => Kind::Json,
                Some(DType::Str | DType::Bytes) => Kind::Strings,
                Some(dtype) => Kind::Numbers(dtype, numbers(array, dtype)),
            },
        };
        Self { array: array.as_ref(), kind }
    }

    fn lists<O: OffsetSizeTrait>(
        lists: &'a GenericListArray<O>,
        item: &Field,
        path: &[String],
    ) -> Kind<'a> {
        let offsets = lists.offsets().iter().map(|offset| offset.as_usize()).collect();
        Kind::Lists { offsets, items: Box::new(Self::of_field(lists.values(), item, path)) }
    }

    fn is_null(&self, row: usize) -> bool {
        match &self.kind {
            _ if self.array.is_null(row) => true,
            Kind::Nulls => true,
            Kind::Member(member) => member.is_null(row),
            Kind::Dictionary { keys, values } => values.is_null(keys[row]),
            _ => false,
        }
    }

    fn write(&self, row: usize, out: &mut Vec<u8>) -> Result<(), Problem> {
        if out.len() as u64 > MAX_RECORD_BYTES {
            return Err("takes over 1 GiB as JSON");
        }
        let items_of = |offsets: &[usize]| offsets[row]..offsets[row + 1];
        match &self.kind {
            _ if self.is_null(row) => out.extend(b"null"),
            Kind::Nulls => out.extend(b"null"),
            Kind::Numbers(dtype, data) => write_number(*dtype, data, row, out),
            Kind::Strings => write_string(self.text(row)?, out),
            Kind::Json => {
                let text = self.text(row)?.as_bytes();
                let mut json = Jiter::new(text).with_allow_inf_nan();
                let parsed = json.next_skip().and_then(|()| json.finish());
                parsed.map_err(|_| "has a JSON value that is not valid")?;
                out.extend(text);
            }
            Kind::Lists { offsets, items } => {
                enclose(*b"[]", items_of(offsets), out, |item, out| items.write(item, out))?;
            }
            Kind::Member(member) => member.write(row, out)?,
            Kind::Structs(members) => {
                // A table gives every object the keys of all, so a null stands for an absent key.
                let present = members.iter().filter(|(_, member)| !member.is_null(row));
                enclose(*b"{}", present, out, |(name, member), out| {
                    write_string(name, out);
                    out.push(b':');
                    member.write(row, out)
                })?;
            }
            Kind::Maps { offsets, keys, values } => {
                let entries: Range<usize> = items_of(offsets);
                enclose(*b"{}", entries, out, |entry, out| {
                    keys.write_key(entry, out)?;
                    out.push(b':');
                    values.write(entry, out)
                })?;
            }
            Kind::Dictionary { keys, values } => values.write(keys[row], out)?,
        }
        Ok(())
    }

    /// Writes a value as a string, which is all that JSON takes for a key.
    fn write_key(&self, row: usize, out: &mut Vec<u8>) -> Result<(), Problem> {
        let start = out.len();
        self.write(row, out)?;
        if out[start] != b'"' {
            let text = out.split_off(start);
            write_string(&String::from_utf8_lossy(&text), out);
        }
        Ok(())
    }

    fn text(&self, row: usize) -> Result<&str, Problem> {
        str::from_utf8(string_at(self.array, row)).map_err(
            |_| "holds bytes that are not UTF-8, which JSON cannot; read its members instead",
        )
    }
}

/// Writes `items` between brackets, with commas between them.
fn enclose<T>(
    [open, close]: [u8; 2],
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>) -> Result<(), Problem>,
) -> Result<(), Problem> {
    out.push(open);
    for (position, item) in items.enumerate() {
        if position > 0 {
            out.push(b',');
        }
        write(item, out)?;
    }
    out.push(close);
    Ok(())
}

fn write_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("writing to memory cannot fail");
}

/// Writes a number as Python's `json` does, NaN and the infinities included.
fn write_number(dtype: DType, data: &[u8], row: usize, out: &mut Vec<u8>) {
    let size = dtype.size().unwrap_or(0);
    let written = match Number::read(dtype, &data[row * size..][..size]) {
        Number::Int(int) if dtype == DType::Bool => write!(out, "{}", int != 0),
        Number::Float(f64::INFINITY) => write!(out, "Infinity"),
        Number::Float(f64::NEG_INFINITY) => write!(out, "-Infinity"),
        number => write!(out, "{number}"),
    };
    written.expect("writing to memory cannot fail");
}
