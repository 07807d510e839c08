//! A row group's statistics, as far as they can be trusted, in the types that are delivered.

use forebay_columns::{Bounds, Buffer, Statistics};
use forebay_plan::{DType, Field, Shape};
use half::f16;
use parquet::{
    basic::{ColumnOrder, SortOrder},
    file::statistics::{Statistics as Stored, ValueStatistics},
};

use super::Footer;
use crate::number::Number;

/// What the footer tells of `field`, which is read from the column `leaf`, in one row group.
pub fn of_chunk(footer: &Footer, group: usize, leaf: usize, field: &Field) -> Option<Statistics> {
    let (stored_dtype, shape) = footer.leaves[leaf].form.as_ref().ok()?;
    if *shape != Shape::SCALAR || field.shape != Shape::SCALAR {
        return None;
    }
    let metadata = footer.metadata.metadata();
    let (dtype, rows) = (field.dtype, metadata.row_group(group).num_rows() as u64);
    let all_missing = Statistics { dtype, rows, nulls: Some(rows), bounds: None };
    let Some(stored_dtype) = *stored_dtype else { return Some(all_missing) };

    let chunk = metadata.row_group(group).column(leaf);
    let stored = chunk.statistics()?;
    // Writers have disagreed on whether a missing struct counts as a null of its members.
    let is_member = footer.leaves[leaf].path.len() > 1;
    let mut nulls = match chunk.column_descr().max_def_level() {
        0 => Some(0),
        _ => stored.null_count_opt().filter(|&nulls| nulls <= rows && !is_member),
    };
    if nulls == Some(rows) {
        return stored.min_bytes_opt().is_none().then_some(all_missing);
    }
    if stored_dtype.is_float() {
        nulls = nulls.zip(stored.nan_count_opt()).map(|(nulls, nans)| nulls + nans);
    }

    let order = metadata.file_metadata().column_order(leaf);
    let bounds = is_ordered(stored, order, stored_dtype).then(|| bounds(stored, stored_dtype));
    let bounds = match bounds.flatten() {
        Some(bounds) => Some(convert(bounds, stored_dtype, dtype)?),
        None if always_fits(stored_dtype, dtype) => None,
        None => return None,
    };
    Some(Statistics { dtype, rows, nulls, bounds })
}

/// Whether the writer found the least and the greatest value in the order that `dtype` has.
fn is_ordered(stored: &Stored, order: ColumnOrder, dtype: DType) -> bool {
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    if stored.is_min_max_deprecated() || order == ColumnOrder::UNDEFINED {
        // Old writers compared everything as signed, even bytes, and were misled by NaN.
        return (is_signed || dtype == DType::Bool) && order != ColumnOrder::UNKNOWN;
    }
    match order.sort_order() {
        SortOrder::SIGNED => is_signed || dtype.is_float(),
        SortOrder::UNSIGNED => !is_signed && !dtype.is_float(),
        SortOrder::TOTAL_ORDER => dtype.is_float(),
        SortOrder::UNDEFINED | SortOrder::INT96_TIMESTAMP => false,
    }
}

/// The bounds of a column whose values are read as they are stored. Decimals, INT96 timestamps and
/// dates that become milliseconds are not, and have none.
fn bounds(stored: &Stored, dtype: DType) -> Option<Bounds> {
    use DType as D;
    let bounds = match (stored, dtype) {
        (Stored::Boolean(values), D::Bool) => integers(values, i128::from),
        (Stored::Int32(values), D::I8 | D::I16 | D::I32) => integers(values, i128::from),
        (Stored::Int32(values), D::U8 | D::U16 | D::U32) => {
            integers(values, |value| value.cast_unsigned().into())
        }
        (Stored::Int64(values), D::I64) => integers(values, i128::from),
        (Stored::Int64(values), D::U64) => integers(values, |value| value.cast_unsigned().into()),
        (Stored::Float(values), D::F32) => {
            Some(Bounds::Floats((*values.min_opt()?).into(), (*values.max_opt()?).into()))
        }
        (Stored::Double(values), D::F64) => {
            Some(Bounds::Floats(*values.min_opt()?, *values.max_opt()?))
        }
        (Stored::FixedLenByteArray(_), D::F16) => {
            let read = |bytes: &[u8]| Some(f16::from_le_bytes(bytes.try_into().ok()?).into());
            Some(Bounds::Floats(read(stored.min_bytes_opt()?)?, read(stored.max_bytes_opt()?)?))
        }
        // A writer that shortens these has to keep them bounds, by rounding the greatest up.
        (Stored::ByteArray(_) | Stored::FixedLenByteArray(_), D::Str | D::Bytes) => {
            Some(Bounds::Bytes(stored.min_bytes_opt()?.into(), stored.max_bytes_opt()?.into()))
        }
        _ => None,
    };
    bounds.filter(|bounds| match bounds {
        // A narrow integer that is out of its range wraps around when it is read.
        Bounds::Integers(least, greatest) => {
            let fits = |value: i128| cast(Number::Int(value), dtype).is_some();
            least <= greatest && fits(*least) && fits(*greatest)
        }
        // This is false for NaN too.
        Bounds::Floats(least, greatest) => least <= greatest,
        Bounds::Bytes(least, greatest) => least <= greatest,
    })
}

fn integers<T: Copy>(values: &ValueStatistics<T>, read: fn(T) -> i128) -> Option<Bounds> {
    Some(Bounds::Integers(read(*values.min_opt()?), read(*values.max_opt()?)))
}

/// Whether no value can become a bad record on its way from one dtype to the other.
fn always_fits(from: DType, to: DType) -> bool {
    from == to || to.is_float() || to == DType::Bytes
}

/// The bounds of the values once they are converted, which keeps their order. `None` if any may not
/// fit, since those are bad records and have to be read to be reported.
fn convert(bounds: Bounds, from: DType, to: DType) -> Option<Bounds> {
    let (least, greatest) = match bounds {
        Bounds::Integers(least, greatest) => (Number::Int(least), Number::Int(greatest)),
        _ if !always_fits(from, to) => return None,
        Bounds::Floats(least, greatest) => (Number::Float(least), Number::Float(greatest)),
        Bounds::Bytes(..) => return Some(bounds),
    };
    match (cast(least, to)?, cast(greatest, to)?) {
        (Number::Int(least), Number::Int(greatest)) => Some(Bounds::Integers(least, greatest)),
        (Number::Float(least), Number::Float(greatest)) => Some(Bounds::Floats(least, greatest)),
        _ => None,
    }
}

/// A number as reading would deliver it in `dtype`, if it fits.
fn cast(number: Number, dtype: DType) -> Option<Number> {
    let mut bytes = Buffer::default();
    number.write(dtype, &mut bytes)?;
    Some(Number::read(dtype, &bytes))
}

#[cfg(test)]
mod tests;
