//! Nested columns whose type does not make them tensors: maps, and lists of lists.
//!
//! They are read as in JSON Lines. Lists of equally long lists of numbers are ragged, which
//! `survey` finds out, and all others are JSON text.

use arrow_array::{Array, ArrayRef, UInt64Array, cast::AsArray};
use arrow_schema::{DataType, Fields};
use arrow_select::take::take;
use forebay_plan::{DType, Error, Result, Shape};

use super::{Leaf, dtype, json, string_at};
use crate::selection::Selection;

#[derive(Clone)]
pub enum Nested {
    /// A list of lists of numbers. Each inner level has its length, if the type fixes that.
    Lists { dtype: DType, inner: Vec<Option<usize>> },
    /// The values that a map has for this key.
    MapEntry(String),
    /// Anything else, which is always text.
    Other,
}

/// What lies on the way from a top-level column to one of its leaves.
struct Descent<'a> {
    /// The lists, outermost first, each with its length if the type fixes that.
    lists: Vec<Option<usize>>,
    /// The first type that is no struct, list or dictionary, and how many names lead to it.
    end: &'a DataType,
    path_len: usize,
}

fn descend<'a>(fields: &'a Fields, leaf: &Leaf) -> Option<Descent<'a>> {
    let (mut kind, mut lists, mut path_len) = (fields[leaf.top].data_type(), Vec::new(), 1);
    loop {
        kind = match kind {
            DataType::Struct(members) => {
                let (_, member) = members.find(leaf.path.get(path_len)?)?;
                path_len += 1;
                member.data_type()
            }
            DataType::List(item) | DataType::LargeList(item) => {
                lists.push(None);
                item.data_type()
            }
            DataType::FixedSizeList(item, len @ 1..) => {
                lists.push(Some(*len as usize));
                item.data_type()
            }
            DataType::Dictionary(_, values) => values,
            end => return Some(Descent { lists, end, path_len }),
        };
    }
}

/// Whether any value in this type is binary. As JSON text, it could make a record bad.
fn holds_bytes(kind: &DataType) -> bool {
    match kind {
        DataType::Struct(members) => members.iter().any(|member| holds_bytes(member.data_type())),
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => holds_bytes(item.data_type()),
        DataType::Dictionary(_, values) => holds_bytes(values),
        _ => dtype(kind) == Some(DType::Bytes),
    }
}

/// Makes JSON text of the leaves that have no tensor form. Those of one map become one leaf.
pub fn make_readable(fields: &Fields, leaves: Vec<Leaf>, selection: &Selection) -> Vec<Leaf> {
    let mut readable: Vec<Leaf> = Vec::with_capacity(leaves.len());
    for leaf in leaves {
        let descent = descend(fields, &leaf).filter(|descent| {
            leaf.form.is_err() && json::refusal(descent.end).is_none() && !holds_bytes(descent.end)
        });
        // A dtype for a whole struct is meant for its plain members.
        let Some(Descent { lists, end, path_len }) =
            descent.filter(|own| !selection.has_dtype_around(&leaf.path[..own.path_len].join(".")))
        else {
            readable.push(leaf);
            continue;
        };
        let path = leaf.path[..path_len].to_vec();
        if let Some(map) =
            readable.last_mut().filter(|last| last.top == leaf.top && last.path == path)
        {
            map.stored.end = leaf.stored.end;
            continue;
        }
        let nested = match (dtype(end).filter(|dtype| dtype.size().is_some()), &lists[..]) {
            (Some(dtype), [None, inner @ ..]) => Nested::Lists { dtype, inner: inner.to_vec() },
            _ => Nested::Other,
        };
        let form = Ok((Some(DType::Str), Shape::SCALAR));
        readable.push(Leaf { path, form, is_json: true, nested: Some(nested), ..leaf });
    }
    readable
}

/// A leaf for each of `names` that is a map's name, a dot and a key. The map has to lie in no
/// list, and to go from strings to single values.
pub fn map_entry_leaves<'a>(
    fields: &Fields,
    leaves: &[Leaf],
    names: impl Iterator<Item = &'a str>,
) -> Vec<Leaf> {
    let nested: Vec<_> = leaves.iter().filter(|leaf| leaf.nested.is_some()).collect();
    let entry_leaf = |map: &Leaf, name: &str| {
        let key = name.strip_prefix(&map.name())?.strip_prefix('.')?;
        let descent = descend(fields, map).filter(|descent| descent.lists.is_empty())?;
        let DataType::Map(entries, _) = descent.end else { return None };
        let DataType::Struct(entry) = entries.data_type() else { return None };
        let [Some(DType::Str), Some(value)] = [0, 1].map(|n| dtype(entry.get(n)?.data_type()))
        else {
            return None;
        };
        let (form, nested) = (Ok((Some(value), Shape::SCALAR)), Nested::MapEntry(key.to_owned()));
        Some(Leaf { form, is_json: false, nested: Some(nested), ..map.clone() })
    };
    names.filter_map(|name| nested.iter().find_map(|map| entry_leaf(map, name))).collect()
}

fn unexpected() -> Error {
    Error::data("a nested column is not laid out as the file says")
}

/// For each row, the value of `key` in the map that `members` lead to. Of several, the last counts.
pub fn map_entries(top: &ArrayRef, members: &[String], key: &str) -> Result<ArrayRef> {
    let (mut array, mut around) = (top, vec![top]);
    for member in members {
        array = array
            .as_struct_opt()
            .and_then(|all| all.column_by_name(member))
            .ok_or_else(unexpected)?;
        around.push(array);
    }
    let maps = array.as_map_opt().ok_or_else(unexpected)?;
    let find = |row: usize| {
        let mut entries = maps.offsets()[row] as usize..maps.offsets()[row + 1] as usize;
        let entry = entries.rfind(|&entry| string_at(maps.keys(), entry) == key.as_bytes())?;
        around.iter().all(|array| array.is_valid(row)).then_some(entry as u64)
    };
    let entries: UInt64Array = (0..maps.len()).map(find).collect();
    take(maps.values(), &entries, None).map_err(|error| unexpected().caused_by(error))
}

/// If this is an array of lists of any lengths: their offsets, from 0, and their items.
pub fn lists(array: &ArrayRef) -> Option<(Vec<i64>, ArrayRef)> {
    let (offsets, items): (Vec<i64>, _) = match array.as_list_opt::<i32>() {
        Some(lists) => {
            (lists.offsets().iter().map(|&offset| offset.into()).collect(), lists.values())
        }
        None => {
            array.as_list_opt::<i64>().map(|lists| (lists.offsets().to_vec(), lists.values()))?
        }
    };
    let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
    let items = items.slice(first as usize, (last - first) as usize);
    Some((offsets.into_iter().map(|offset| offset - first).collect(), items))
}

/// The items of lists that should each have `len` of them. A list that has not gets as many nulls,
/// and is reported with its position and its length.
pub fn even_out(
    offsets: &[i64],
    items: ArrayRef,
    len: usize,
    mut report: impl FnMut(usize, usize),
) -> Result<ArrayRef> {
    let own_len = |ends: &[i64]| (ends[1] - ends[0]) as usize;
    if offsets.windows(2).all(|ends| own_len(ends) == len) {
        return Ok(items);
    }
    let mut picks = UInt64Array::builder(items.len());
    for (position, ends) in offsets.windows(2).enumerate() {
        if own_len(ends) == len {
            picks.extend((ends[0] as u64..ends[1] as u64).map(Some));
        } else {
            report(position, own_len(ends));
            picks.append_nulls(len);
        }
    }
    take(&items, &picks.finish(), None).map_err(|error| unexpected().caused_by(error))
}
