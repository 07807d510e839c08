//! From Arrow's nested types and arrays to flat fields and columns, for Parquet and for Arrow IPC.

mod json;
mod nested;
mod survey;

use std::{collections::HashSet, ops::Range};

use arrow_array::{
    Array, ArrayRef,
    cast::AsArray,
    types::{Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type},
};
use arrow_schema::{DataType, Fields};
use forebay_columns::{Buffer, Column, Dense, Ragged, RowError, Strings, Views};
use forebay_plan::{DType, Error, Field, Result, Shape, human_bytes};

use self::nested::Nested;
pub use self::survey::{InnerLists, survey_lists};
use crate::{
    builder::missing,
    format::{Selected, Wanted, check_record_size},
    index::Index,
    number::{Number, convert, share_long_rows},
    selection::Selection,
};

/// The most that the strings of one batch may take in memory.
pub const MAX_STRING_BYTES: u64 = 16 << 30;

/// What makes one field: a primitive column, or a nested one that is read whole as JSON text.
#[derive(Clone)]
pub struct Leaf {
    /// The position of its top-level column.
    pub top: usize,
    /// The primitive columns that it covers, numbered through the whole file.
    pub stored: Range<usize>,
    pub is_json: bool,
    /// The names of the column and of the struct members that lead here.
    pub path: Vec<String>,
    /// Its dtype and shape, or why it has no tensor form. A column of nulls has no dtype.
    pub form: Result<(Option<DType>, Shape), String>,
    /// The unit, if it counts time.
    pub unit: Option<String>,
    /// How it nests, if its type alone does not make it a tensor.
    pub nested: Option<Nested>,
}

impl Leaf {
    pub fn name(&self) -> String {
        match &self.nested {
            Some(Nested::MapEntry(key)) => format!("{}.{key}", self.path.join(".")),
            _ => self.path.join("."),
        }
    }

    /// The column for `field`, from the array of the leaf's top-level column.
    pub fn column(
        &self,
        top: &ArrayRef,
        field: &Field,
        faults: &mut Vec<RowError>,
    ) -> Result<Column> {
        let members = &self.path[1..];
        if let Some(Nested::MapEntry(key)) = &self.nested {
            return column(&nested::map_entries(top, members, key)?, &[], field, faults);
        } else if !self.is_json {
            return column(top, members, field, faults);
        }
        let mut column = json::column(top, members, &field.name, faults)?;
        convert(&mut column, &field.name, field.dtype, faults);
        Ok(column)
    }
}

/// Given a nested column's name and its primitive columns, tells whether to read it as JSON text.
type IsJson<'a> = &'a dyn Fn(&str, &[Leaf]) -> bool;

/// The leaves of a file's columns, in order.
pub fn of_schema(fields: &Fields, is_json: IsJson) -> Vec<Leaf> {
    let mut leaves = Vec::new();
    for (top, field) in fields.iter().enumerate() {
        add_leaves(field.data_type(), &[field.name().clone()], top, is_json, &mut leaves);
    }
    leaves
}

/// Adds the leaves of a column or a struct's member that lies in no list.
fn add_leaves(kind: &DataType, path: &[String], top: usize, is_json: IsJson, all: &mut Vec<Leaf>) {
    let first = all.last().map_or(0, |leaf| leaf.stored.end);
    let mut primitives = Vec::new();
    collect(kind, path, Ok(Shape::SCALAR), &mut primitives);
    if kind.is_nested() && is_json(&path.join("."), &primitives) {
        let form = json::refusal(kind).map_or(Ok((Some(DType::Str), Shape::SCALAR)), Err);
        let stored = first..first + primitives.len();
        all.push(Leaf {
            top,
            stored,
            is_json: true,
            path: path.to_vec(),
            form,
            unit: None,
            nested: None,
        });
    } else if let DataType::Struct(members) = kind {
        for member in members {
            let path = [path, std::slice::from_ref(member.name())].concat();
            add_leaves(member.data_type(), &path, top, is_json, all);
        }
    } else {
        for (number, leaf) in (first..).zip(primitives) {
            all.push(Leaf { top, stored: number..number + 1, ..leaf });
        }
    }
}

/// Whether the dtype "str" for the nested column `name` can apply to each of its members. Then it
/// does, and otherwise it asks for JSON text.
fn has_only_string_members(name: &str, members: &[Leaf]) -> bool {
    let readable: Vec<_> = members.iter().filter(|leaf| leaf.form.is_ok()).collect();
    let is_string = |leaf: &&Leaf| match leaf.form {
        Ok((Some(dtype), _)) => dtype.size().is_none(),
        // A column of nulls takes a dtype that is given for its own name.
        _ => leaf.name() == name,
    };
    !readable.is_empty() && readable.iter().all(is_string)
}

/// Puts the fields of a file into its index, and returns the leaves that `selection` reads.
pub fn describe(fields: &Fields, selection: &Selection, index: &mut Index) -> Vec<Leaf> {
    let is_json = |name: &str, members: &[Leaf]| {
        let wants_text =
            selection.dtype(name) == Some(DType::Str) && !selection.names_member_of(name);
        selection.wants_json(name) || (wants_text && !has_only_string_members(name, members))
    };
    let (mut names, mut read) = (HashSet::new(), Vec::new());
    let mut leaves = nested::make_readable(fields, of_schema(fields, &is_json), selection);
    let asked = selection.columns.iter().map(|(name, _)| name.as_str());
    leaves.extend(nested::map_entry_leaves(fields, &leaves, asked));
    for leaf in leaves {
        let name = leaf.name();
        match leaf.form.clone() {
            _ if !names.insert(name.clone()) => {
                index.warnings.push(format!("only the first column named {name:?} is read"));
            }
            Err(reason) => index.schema.left_out.push((name, reason)),
            Ok((dtype, shape)) => {
                if dtype.is_none() {
                    index.untyped.push(name.clone());
                }
                // A struct that is null throughout a shard is a column of nulls there.
                if leaf.path.len() > 1 || leaf.nested.is_some() || dtype.is_none() {
                    index.optional.push(name.clone());
                }
                if leaf.nested.is_some() && leaf.is_json {
                    index.nested.push(name.clone());
                }
                if let Some(unit) = &leaf.unit {
                    index.units.insert(name.clone(), unit.clone());
                }
                if selection.covers(&name) {
                    read.push(leaf);
                }
                let fallback = if selection.wants_json(&name) { DType::Str } else { DType::F64 };
                let dtype = dtype.or(selection.dtype(&name)).unwrap_or(fallback);
                index.schema.fields.push(Field::new(name, dtype, shape));
            }
        }
    }
    read
}

/// The leaf of each wanted field, or `None` for one that is not in this shard.
pub fn of_wanted(fields: &Fields, wanted: &Wanted) -> Result<Vec<Option<Leaf>>> {
    // A nested column makes a single string of its own name only as JSON text.
    let is_text = |field: &&Field| field.dtype == DType::Str && field.shape == Shape::SCALAR;
    let texts: HashSet<&str> =
        wanted.index.schema.fields.iter().filter(is_text).map(|field| &*field.name).collect();
    let leaves = of_schema(fields, &|name, _| texts.contains(name));
    let mut leaves = nested::make_readable(fields, leaves, &Selection::default());
    let plain =
        nested::make_readable(fields, of_schema(fields, &|_, _| false), &Selection::default());
    let wanted_names = wanted.fields.iter().map(|field| &*field.name);
    leaves.extend(nested::map_entry_leaves(fields, &plain, wanted_names));
    let names: Vec<_> = leaves.iter().map(Leaf::name).collect();
    let stored: HashSet<&str> =
        wanted.index.schema.fields.iter().map(|field| &*field.name).collect();
    let mut found = Vec::with_capacity(wanted.fields.len());
    for Selected { field, .. } in wanted.fields {
        if !stored.contains(&*field.name) {
            found.push(None);
            continue;
        }
        let position = names.iter().position(|name| *name == field.name);
        let mut leaf = leaves[position.ok_or_else(|| wanted.mismatch(0))?].clone();
        // Whether lists are a tensor or text has been settled over all the shards.
        if matches!(leaf.nested, Some(Nested::Lists { .. }))
            || matches!(leaf.form, Ok((None, Shape::Ragged(_))))
        {
            leaf.is_json = field.dtype.size().is_none() && field.shape == Shape::SCALAR;
        }
        found.push(Some(leaf));
    }
    Ok(found)
}

fn dtype(kind: &DataType) -> Option<DType> {
    use DataType as T;
    Some(match kind {
        T::Boolean => DType::Bool,
        T::Int8 => DType::I8,
        T::Int16 => DType::I16,
        T::Int32 | T::Date32 | T::Time32(_) => DType::I32,
        T::Int64 | T::Date64 | T::Time64(_) | T::Timestamp(..) | T::Duration(_) => DType::I64,
        T::UInt8 => DType::U8,
        T::UInt16 => DType::U16,
        T::UInt32 => DType::U32,
        T::UInt64 => DType::U64,
        T::Float16 => DType::F16,
        T::Float32 => DType::F32,
        T::Float64
        | T::Decimal32(..)
        | T::Decimal64(..)
        | T::Decimal128(..)
        | T::Decimal256(..) => DType::F64,
        T::Utf8 | T::LargeUtf8 | T::Utf8View => DType::Str,
        T::Binary | T::LargeBinary | T::BinaryView | T::FixedSizeBinary(_) => DType::Bytes,
        _ => return None,
    })
}

/// Adds the primitive columns of `kind`, which lies at `path` in lists that so far make `shape`. They
/// are not numbered yet.
fn collect(kind: &DataType, path: &[String], shape: Result<Shape, &str>, leaves: &mut Vec<Leaf>) {
    match kind {
        DataType::Struct(members) => {
            for member in members {
                let path = [path, std::slice::from_ref(member.name())].concat();
                collect(member.data_type(), &path, shape.clone(), leaves);
            }
        }
        DataType::List(item) | DataType::LargeList(item) => {
            let nested = "it holds lists of lists, whose lengths may differ";
            let shape = shape.and_then(|s| {
                if s == Shape::SCALAR { Ok(Shape::Ragged(Vec::new())) } else { Err(nested) }
            });
            collect(item.data_type(), path, shape, leaves);
        }
        DataType::FixedSizeList(item, len @ 1..) => {
            let longer = |mut shape| {
                match &mut shape {
                    Shape::Array(dims) => dims.push(Some(*len as usize)),
                    Shape::Ragged(dims) => dims.push(*len as usize),
                    Shape::Unknown => {}
                }
                shape
            };
            collect(item.data_type(), path, shape.map(longer), leaves);
        }
        DataType::Dictionary(_, values) => collect(values, path, shape, leaves),
        DataType::Map(item, _) => collect(item.data_type(), path, Err("it is a map"), leaves),
        DataType::FixedSizeList(item, _)
        | DataType::ListView(item)
        | DataType::LargeListView(item) => {
            collect(item.data_type(), path, Err("its kind of list is not supported"), leaves);
        }
        _ => {
            let flat =
                |shape: &Shape| *shape == Shape::SCALAR || *shape == Shape::Ragged(Vec::new());
            let form = shape.map_err(str::to_owned).and_then(|shape| match dtype(kind) {
                None if *kind != DataType::Null => Err(format!("its type is {kind}")),
                Some(DType::Str | DType::Bytes) if !flat(&shape) => {
                    Err("it holds arrays of strings".into())
                }
                dtype => Ok((dtype, shape)),
            });
            let unit = match kind {
                DataType::Timestamp(unit, _)
                | DataType::Duration(unit)
                | DataType::Time32(unit)
                | DataType::Time64(unit) => Some(unit.to_string()),
                DataType::Date32 => Some("days".into()),
                DataType::Date64 => Some("ms".into()),
                _ => None,
            };
            leaves.push(Leaf {
                top: 0,
                stored: 0..0,
                is_json: false,
                path: path.to_vec(),
                form,
                unit,
                nested: None,
            });
        }
    }
}

/// Marks the units that `array` has nulls in, where a unit is `per_unit` of its elements.
fn note_nulls(array: &dyn Array, per_unit: usize, nulls: &mut Option<Vec<bool>>) {
    if let Some(valid) = array.nulls().filter(|valid| valid.null_count() > 0) {
        let nulls = nulls.get_or_insert_with(|| vec![false; array.len() / per_unit]);
        for (index, is_valid) in valid.iter().enumerate() {
            nulls[index / per_unit] |= !is_valid;
        }
    }
}

/// The column for `field`, from a top-level array and the names of the members below it.
fn column(
    top: &ArrayRef,
    members: &[String],
    field: &Field,
    faults: &mut Vec<RowError>,
) -> Result<Column> {
    let (mut array, mut members) = (top.clone(), members.iter());
    // `nulls` are for rows until a list is met, and from there on for its items.
    let (mut nulls, mut dims) = (None, Vec::<usize>::new());
    let mut list: Option<(Vec<i64>, _)> = None;
    let unexpected =
        || Error::data(format!("field {:?} is not laid out as the file says", field.name));
    while array.data_type().is_nested() {
        note_nulls(&array, dims.iter().product(), &mut nulls);
        let (offsets, items) = if let Some(lists) = nested::lists(&array) {
            lists
        } else if let Some(lists) = array.as_fixed_size_list_opt() {
            dims.push(lists.value_length() as usize);
            array = lists.values().clone();
            continue;
        } else {
            let member = array.as_struct_opt().zip(members.next());
            array = member
                .and_then(|(all, name)| all.column_by_name(name))
                .ok_or_else(unexpected)?
                .clone();
            continue;
        };
        let Some((outer_offsets, _)) = &list else {
            array = items;
            list = Some((offsets, nulls.take()));
            continue;
        };
        let Shape::Ragged(item_dims) = &field.shape else { return Err(unexpected()) };
        let len = *item_dims.get(dims.len()).ok_or_else(unexpected)?;
        let per_item: usize = dims.iter().product();
        array = nested::even_out(&offsets, items, len, |inner, own_len| {
            let row = outer_offsets.partition_point(|&end| end as usize <= inner / per_item) - 1;
            faults.push(RowError::new(row, format!(
                "field {:?} holds a list of {own_len} where the others have {len}; to read lists \
                 of any lengths, give it the dtype \"json\" in columns=",
                field.name
            )));
        })?;
        dims.push(len);
    }
    let per_unit: usize = dims.iter().product();
    let items = match (dtype(array.data_type()), &field.shape) {
        (None, Shape::Ragged(dims)) if list.is_some() => {
            missing(&Field::new("", field.dtype, Shape::fixed(dims)), array.len() / per_unit)
        }
        (None, _) => return Ok(missing(field, top.len())),
        (Some(dtype @ (DType::Str | DType::Bytes)), _) => {
            note_nulls(&array, 1, &mut nulls);
            let views = strings(&array, nulls.as_deref())?;
            Column { nulls, ..Strings { dtype, views }.into() }
        }
        (Some(dtype), _) => {
            let (mut data, size) = (numbers(&array, dtype), dtype.size().unwrap_or(0));
            // One null in an array of floats is a NaN, and leaves the rest of the array usable.
            if per_unit == 1 || !dtype.is_float() {
                note_nulls(&array, per_unit, &mut nulls);
            }
            if nulls.is_some() || array.null_count() > 0 {
                let mut blank = Buffer::default();
                Number::placeholder(dtype).write(dtype, &mut blank);
                for (index, value) in data.chunks_exact_mut(size).enumerate() {
                    if array.is_null(index) || nulls.as_ref().is_some_and(|n| n[index / per_unit]) {
                        value.copy_from_slice(&blank);
                    }
                }
            }
            let shape = [&[array.len() / per_unit], &dims[..]].concat();
            Column { nulls, ..Dense { dtype, shape, data }.into() }
        }
    };
    let mut column = match list {
        Some((offsets, nulls)) => {
            Column { nulls, ..Ragged { offsets, items: Box::new(items) }.into() }
        }
        None => items,
    };
    convert(&mut column, &field.name, field.dtype, faults);
    share_long_rows(&mut column);
    Ok(column)
}

/// One value of an array of any type of strings.
fn string_at(array: &dyn Array, row: usize) -> &[u8] {
    match array.data_type() {
        DataType::Utf8 => array.as_string::<i32>().value(row).as_bytes(),
        DataType::LargeUtf8 => array.as_string::<i64>().value(row).as_bytes(),
        DataType::Utf8View => array.as_string_view().value(row).as_bytes(),
        DataType::Binary => array.as_binary::<i32>().value(row),
        DataType::LargeBinary => array.as_binary::<i64>().value(row),
        DataType::BinaryView => array.as_binary_view().value(row),
        _ => array.as_fixed_size_binary().value(row),
    }
}

fn strings(array: &ArrayRef, nulls: Option<&[bool]>) -> Result<Views> {
    // Parquet's strings are views, and looking up their type once for each would slow them down.
    let (texts, bytes) = (array.as_string_view_opt(), array.as_binary_view_opt());
    let values = (0..array.len()).map(|row| match (texts, bytes) {
        _ if nulls.is_some_and(|nulls| nulls[row]) => &[],
        (Some(texts), _) => texts.value(row).as_bytes(),
        (_, Some(bytes)) => bytes.value(row),
        _ => string_at(array.as_ref(), row),
    });
    // A dictionary can make a few bytes in the file stand for very many here.
    let (mut longest, mut total) = (0, 0);
    for value in values.clone() {
        longest = longest.max(value.len() as u64);
        total += value.len() as u64;
    }
    check_record_size(longest)?;
    if total > MAX_STRING_BYTES {
        let limit = human_bytes(MAX_STRING_BYTES);
        return Err(Error::data(format!(
            "a block's dictionary expands to over {limit}; write smaller ones"
        )));
    }
    Ok(Views::copy_of(values))
}

fn numbers(array: &ArrayRef, dtype: DType) -> Buffer {
    let decimals = |scale: i8, digits: &dyn Fn(usize) -> f64| {
        // Parsing gives the nearest power of ten on every platform, which `powi` need not.
        let unit: f64 = format!("1e{scale}").parse().expect("this is a number");
        let mut data = Buffer::stale(8 * array.len());
        for (row, value) in data.typed_mut::<f64>().iter_mut().enumerate() {
            *value = digits(row) / unit;
        }
        data
    };
    match *array.data_type() {
        DataType::Boolean => {
            let mut data = Buffer::stale(array.len());
            for (byte, bit) in data.iter_mut().zip(array.as_boolean().values()) {
                *byte = bit.into();
            }
            data
        }
        DataType::Decimal32(_, scale) => {
            decimals(scale, &|row| array.as_primitive::<Decimal32Type>().value(row).into())
        }
        DataType::Decimal64(_, scale) => {
            decimals(scale, &|row| array.as_primitive::<Decimal64Type>().value(row) as f64)
        }
        DataType::Decimal128(_, scale) => {
            decimals(scale, &|row| array.as_primitive::<Decimal128Type>().value(row) as f64)
        }
        DataType::Decimal256(_, scale) => decimals(scale, &|row| {
            let digits = array.as_primitive::<Decimal256Type>().value(row);
            let (low, high) = digits.to_parts();
            digits
                .to_i128()
                .map_or(high as f64 * (u128::MAX as f64) + low as f64, |small| small as f64)
        }),
        _ => {
            let (data, size) = (array.to_data(), dtype.size().unwrap_or(0));
            Buffer::copy_of(&data.buffers()[0][data.offset() * size..][..data.len() * size])
        }
    }
}
