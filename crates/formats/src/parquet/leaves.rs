//! From Arrow's nested types and arrays to flat fields and columns.

use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef,
    cast::AsArray,
    types::{Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type},
};
use arrow_schema::{DataType, FieldRef};
use forebay_columns::{Buffer, Column, Dense, Ragged, RowError, Strings, Views};
use forebay_plan::{DType, Error, Field, Result, Shape, human_bytes};

use crate::{
    builder::missing,
    format::check_record_size,
    number::{Number, convert, share_long_rows},
};

/// The most that the strings of one batch may take in memory.
const MAX_STRING_BYTES: u64 = 16 << 30;

/// One of the file's primitive columns. They are numbered in this order.
pub struct Leaf {
    /// The names of the column and of the struct members that lead here.
    pub path: Vec<String>,
    /// Its dtype and shape, or why it has no tensor form. A column of nulls has no dtype.
    pub form: Result<(Option<DType>, Shape), String>,
    /// The unit, if it counts time.
    pub unit: Option<String>,
}

/// The same field with its strings read as views, which need no copy and have no 2 GiB limit.
pub fn with_views(field: &FieldRef) -> FieldRef {
    fn convert(kind: &DataType) -> DataType {
        match kind {
            DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
            DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
            DataType::Dictionary(_, values) => convert(values),
            DataType::List(item) => DataType::List(with_views(item)),
            DataType::LargeList(item) => DataType::LargeList(with_views(item)),
            DataType::FixedSizeList(item, len) => DataType::FixedSizeList(with_views(item), *len),
            DataType::Struct(members) => DataType::Struct(members.iter().map(with_views).collect()),
            other => other.clone(),
        }
    }
    Arc::new(field.as_ref().clone().with_data_type(convert(field.data_type())))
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
        T::Utf8View => DType::Str,
        T::BinaryView | T::FixedSizeBinary(_) => DType::Bytes,
        _ => return None,
    })
}

/// Adds the leaves of `kind`, which lies at `path` in lists that so far make `shape`.
pub fn collect(
    kind: &DataType,
    path: &[String],
    shape: Result<Shape, &str>,
    leaves: &mut Vec<Leaf>,
) {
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
            leaves.push(Leaf { path: path.to_vec(), form, unit });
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
pub fn column(
    top: &ArrayRef,
    members: &[String],
    field: &Field,
    faults: &mut Vec<RowError>,
) -> Result<Column> {
    let (mut array, mut members) = (top.clone(), members.iter());
    // `nulls` are for rows until a list is met, and from there on for its items.
    let (mut nulls, mut list, mut dims) = (None, None, Vec::<usize>::new());
    let unexpected =
        || Error::data(format!("field {:?} is not laid out as the footer says", field.name));
    while array.data_type().is_nested() {
        note_nulls(&array, dims.iter().product(), &mut nulls);
        let (offsets, items): (Vec<i64>, _) = if let Some(lists) = array.as_list_opt::<i32>() {
            (lists.offsets().iter().map(|&offset| offset.into()).collect(), lists.values())
        } else if let Some(lists) = array.as_list_opt::<i64>() {
            (lists.offsets().to_vec(), lists.values())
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
        let (first, last) = (offsets[0], offsets[offsets.len() - 1]);
        array = items.slice(first as usize, (last - first) as usize);
        list = Some((offsets.into_iter().map(|offset| offset - first).collect(), nulls.take()));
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

fn strings(array: &ArrayRef, nulls: Option<&[bool]>) -> Result<Views> {
    let (texts, bytes) = (array.as_string_view_opt(), array.as_binary_view_opt());
    let values = (0..array.len()).map(|row| match (texts, bytes) {
        _ if nulls.is_some_and(|nulls| nulls[row]) => &[],
        (Some(texts), _) => texts.value(row).as_bytes(),
        (_, Some(bytes)) => bytes.value(row),
        _ => array.as_fixed_size_binary().value(row),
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
            "a row group's dictionary expands to over {limit}; write smaller ones"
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
