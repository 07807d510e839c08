//! Reading columns into vectors.

use std::ops::Range;

use forebay_columns::{Column, RowError, Values};
use forebay_plan::DType;
use half::{bf16, f16};

use crate::vector::Vector;

/// Whether a column's type means nothing. A field that a `map` always sets to `None` is strings.
pub(crate) fn is_untyped(column: &Column) -> bool {
    column.dtype() == DType::Str
        && matches!(column.values, Values::Strings(_))
        && (0..column.rows()).all(|row| column.is_null(row))
}

/// A field of the table that is being evaluated.
pub(crate) struct Input<'a> {
    name: &'a str,
    column: &'a Column,
    is_untyped: bool,
}

impl<'a> Input<'a> {
    pub fn new(name: &'a str, column: &'a Column) -> Self {
        Self { name, column, is_untyped: is_untyped(column) }
    }

    /// Whether its rows may be lists or arrays.
    pub fn has_lists(&self) -> bool {
        match &self.column.values {
            Values::Dense(dense) => dense.shape.len() > 1,
            Values::Strings(_) => false,
            Values::Arrays(_) | Values::Ragged(_) => true,
        }
    }

    /// The single value of each row.
    pub fn scalars(&self, rows: Range<usize>) -> Result<Vector<'a>, RowError> {
        if let Values::Arrays(arrays) = &self.column.values {
            let is_array = |&row: &usize| !self.column.is_null(row) && !self.is_scalar(row);
            if let Some(row) = rows.clone().find(is_array) {
                let shape = arrays.shapes.get(row);
                return Err(self.fault(row, &format!("has the shape {shape:?}"), "one value"));
            }
        }
        Ok(if self.is_untyped { Vector::Null } else { flatten(self.column, rows) })
    }

    /// Whether a row of a field that [has lists](Self::has_lists) is missing, or is a lone NaN.
    pub fn is_null(&self, row: usize) -> bool {
        self.column.is_null(row)
            || self.is_scalar(row) && flatten(self.column, row..row + 1).is_null() == [Some(true)]
    }

    /// The length of a row's list, or the first dimension of its array.
    pub fn length(&self, row: usize) -> Result<Option<usize>, RowError> {
        if self.column.is_null(row) {
            return Ok(None);
        }
        if let Values::Ragged(ragged) = &self.column.values {
            return Ok(Some((ragged.offsets[row + 1] - ragged.offsets[row]) as usize));
        }
        match self.column.array(row) {
            Some((_, [first, ..])) => Ok(Some(*first)),
            _ => Err(self.fault(row, "is one value", "a list or an array")),
        }
    }

    /// Every value in a row's list or array.
    pub fn items(&self, row: usize) -> Result<Option<Vector<'a>>, RowError> {
        Ok(self.length(row)?.map(|_| match &self.column.values {
            Values::Arrays(arrays) => numbers(arrays.dtype, arrays.views.get(row)),
            _ => flatten(self.column, row..row + 1),
        }))
    }

    fn is_scalar(&self, row: usize) -> bool {
        self.column.array(row).is_some_and(|(_, shape)| shape.is_empty())
    }

    fn fault(&self, row: usize, found: &str, wanted: &str) -> RowError {
        let name = self.name;
        RowError::new(row, format!("field {name:?} {found}, but the condition needs {wanted}"))
    }
}

/// All values of some rows. Those rows of [`Values::Arrays`] that are not missing must be scalars.
fn flatten(column: &Column, rows: Range<usize>) -> Vector<'_> {
    let mut vector = match &column.values {
        Values::Dense(dense) => {
            let row_bytes = dense.row_bytes();
            numbers(dense.dtype, &dense.data[rows.start * row_bytes..rows.end * row_bytes])
        }
        Values::Arrays(arrays) => {
            let placeholder = &[0; 8][..arrays.dtype.size().unwrap_or(0)];
            let mut bytes = Vec::with_capacity(rows.len() * placeholder.len());
            for row in rows.clone() {
                bytes.extend(if column.is_null(row) { placeholder } else { arrays.views.get(row) });
            }
            numbers(arrays.dtype, &bytes)
        }
        Values::Strings(strings) => Vector::Strings {
            values: rows.clone().map(|row| Some(strings.views.get(row).into())).collect(),
            is_utf8: strings.dtype == DType::Str,
        },
        Values::Ragged(ragged) => {
            let items = ragged.offsets[rows.start] as usize..ragged.offsets[rows.end] as usize;
            return flatten(&ragged.items, items);
        }
    };
    if let Some(nulls) = &column.nulls {
        let nulls = &nulls[rows];
        match &mut vector {
            Vector::Null => {}
            Vector::Booleans(values) => blank(values, nulls, None),
            Vector::Integers(values) => blank(values, nulls, None),
            Vector::Floats { values, .. } => blank(values, nulls, f64::NAN),
            Vector::Strings { values, .. } => blank(values, nulls, None),
        }
    }
    vector
}

/// Puts `null` in the rows that are missing. All rows have the same number of values.
fn blank<T: Clone>(values: &mut [T], nulls: &[bool], null: T) {
    if values.is_empty() {
        return;
    }
    for (row, &is_null) in values.chunks_exact_mut(values.len() / nulls.len()).zip(nulls) {
        if is_null {
            row.fill(null.clone());
        }
    }
}

/// The numbers in `bytes`, which need not be aligned.
fn numbers(dtype: DType, bytes: &[u8]) -> Vector<'static> {
    macro_rules! read {
        ($type:ty) => {
            bytes.as_chunks().0.iter().map(|bytes| <$type>::from_le_bytes(*bytes))
        };
    }
    macro_rules! integers {
        ($type:ty) => {
            Vector::Integers(read!($type).map(|value| Some(value.into())).collect())
        };
    }
    let floats = |values| Vector::Floats { values, dtype: Some(dtype) };
    match dtype {
        DType::Bool => Vector::Booleans(bytes.iter().map(|&byte| Some(byte != 0)).collect()),
        DType::U8 => integers!(u8),
        DType::I8 => integers!(i8),
        DType::U16 => integers!(u16),
        DType::I16 => integers!(i16),
        DType::U32 => integers!(u32),
        DType::I32 => integers!(i32),
        DType::U64 => integers!(u64),
        DType::I64 => integers!(i64),
        DType::F16 => floats(read!(f16).map(f16::to_f64_const).collect()),
        DType::BF16 => floats(read!(bf16).map(bf16::to_f64).collect()),
        DType::F32 => floats(read!(f32).map(f64::from).collect()),
        DType::F64 => floats(read!(f64).collect()),
        DType::Bytes | DType::Str => unreachable!("arrays hold numbers"),
    }
}
