//! Reading and writing columns of arrays a row at a time.

use forebay_columns::{
    Arrays, Buffer, Column, Dense, Ragged, RowError, Shapes, Strings, Table, Values, View, Views,
};
use forebay_plan::{DType, Field, Schema, Shape};

use crate::{MAX_VALUE_BYTES, context::fault};

/// Builds a column of arrays.
pub(crate) struct RowWriter {
    dtype: DType,
    rows: usize,
    out: Output,
}

enum Output {
    /// Allocated at the first row, which tells the shape.
    Stacked(Option<Dense>),
    Apart(Vec<(Buffer, Vec<usize>)>),
}

impl RowWriter {
    /// `uniform` promises that all rows will have one shape.
    pub fn new(dtype: DType, rows: usize, uniform: bool) -> Self {
        let out = if uniform { Output::Stacked(None) } else { Output::Apart(Vec::new()) };
        Self { dtype, rows, out }
    }

    /// The bytes of a row, which the caller must all write. Rows come in order, and may repeat.
    #[inline]
    pub fn next(&mut self, row: usize, shape: &[usize]) -> Result<&mut [u8], String> {
        let len = value_bytes(self.dtype, shape)?;
        Ok(match &mut self.out {
            Output::Stacked(dense) => {
                let all = || Dense::stale(self.dtype, [&[self.rows], shape].concat());
                let dense = dense.get_or_insert_with(all);
                debug_assert_eq!(dense.shape[1..], *shape);
                &mut dense.data[row * len..][..len]
            }
            Output::Apart(rows) => {
                if rows.len() == row {
                    rows.push((Buffer::stale(len), shape.to_vec()));
                }
                &mut rows[row].0
            }
        })
    }

    pub fn finish(self) -> Column {
        match self.out {
            Output::Stacked(dense) => {
                dense.unwrap_or_else(|| Dense::stale(self.dtype, vec![0])).into()
            }
            Output::Apart(rows) => {
                let (mut views, mut shapes) = (Views::default(), Vec::new());
                for (buffer, shape) in rows {
                    views.views.push(View::new(shapes.len() as u32, 0..buffer.len()));
                    views.buffers.push(buffer.freeze());
                    shapes.push(shape);
                }
                Arrays { dtype: self.dtype, shapes: Shapes::Each(shapes), views }.into()
            }
        }
    }
}

/// The bytes in an array, which must be within the limit.
#[inline]
pub(crate) fn value_bytes(dtype: DType, shape: &[usize]) -> Result<usize, String> {
    match shape.iter().fold(dtype.size().unwrap_or(1), |len, &dim| len.saturating_mul(dim)) {
        len @ ..=MAX_VALUE_BYTES => Ok(len),
        _ => Err(format!("{dtype}{shape:?} is over the limit of 1 GiB for one record")),
    }
}

/// Whether a column holds arrays that all have one shape.
pub(crate) fn is_uniform(column: &Column) -> bool {
    match &column.values {
        Values::Dense(_) => true,
        Values::Arrays(arrays) => arrays.common_shape().is_ok(),
        Values::Strings(_) | Values::Ragged(_) => false,
    }
}

/// The first row whose value is missing.
pub(crate) fn first_null(column: &Column) -> Option<usize> {
    column.nulls.as_ref()?.iter().position(|&null| null)
}

/// The first row whose list has a missing item.
pub(crate) fn first_null_item(column: &Column) -> Option<usize> {
    let Values::Ragged(ragged) = &column.values else { return None };
    Some(row_of_item(&ragged.offsets, first_null(&ragged.items)?))
}

/// The bytes of a row that is a list of numbers, or an array with one dimension.
pub(crate) fn list(column: &Column, row: usize) -> Option<&[u8]> {
    let Values::Ragged(ragged) = &column.values else {
        return column.array(row).filter(|(_, shape)| shape.len() == 1).map(|(bytes, _)| bytes);
    };
    let Values::Dense(items) = &ragged.items.values else { return None };
    let size = items.dtype.size().filter(|_| items.shape.len() == 1)?;
    Some(&items.data[ragged.offsets[row] as usize * size..ragged.offsets[row + 1] as usize * size])
}

/// The byte strings of a column in which no value may be missing.
pub(crate) fn into_views(column: Column, field: &str) -> Result<Views, RowError> {
    match (first_null(&column), column.values) {
        (Some(row), _) => Err(missing(row, field)),
        (None, Values::Strings(strings)) => Ok(strings.views),
        (None, _) => Err(fault(0, field, "it does not hold bytes")),
    }
}

/// The error for a missing value that a stage cannot do without.
pub(crate) fn missing(row: usize, field: &str) -> RowError {
    fault(
        row,
        field,
        "the value is missing; add fill_null first, or skip_errors to drop the record",
    )
}

/// A table with no rows. Dimensions that only records could tell are zero.
pub(crate) fn empty_table(schema: &Schema) -> Table {
    let values = |dtype: DType, dims: Vec<usize>| match dtype.size() {
        Some(_) => Column::from(Dense::stale(dtype, [vec![0], dims].concat())),
        None => Strings { dtype, views: Views::default() }.into(),
    };
    let column = |field: &Field| match &field.shape {
        Shape::Array(dims) => values(field.dtype, dims.iter().map(|d| d.unwrap_or(0)).collect()),
        Shape::Unknown => values(field.dtype, Vec::new()),
        Shape::Ragged(item) => {
            Ragged { offsets: vec![0], items: Box::new(values(field.dtype, item.clone())) }.into()
        }
    };
    let columns = schema.fields.iter().map(|field| (field.name.as_str().into(), column(field)));
    Table { rows: 0, columns: columns.collect() }
}

/// The row of a ragged column that holds an item.
pub(crate) fn row_of_item(offsets: &[i64], item: usize) -> usize {
    offsets.partition_point(|&start| start as usize <= item).saturating_sub(1)
}

/// Fills `out`, whose length is a multiple of the pattern's, with copies of the pattern.
pub(crate) fn repeat_into(out: &mut [u8], pattern: &[u8]) {
    if out.is_empty() || pattern.iter().all(|&byte| byte == pattern[0]) {
        return out.fill(pattern.first().copied().unwrap_or(0));
    }
    out[..pattern.len()].copy_from_slice(pattern);
    let mut done = pattern.len();
    while done < out.len() {
        let count = done.min(out.len() - done);
        out.copy_within(..count, done);
        done += count;
    }
}

/// `len` stale bytes of a scratch buffer.
pub(crate) fn reuse(buffer: &mut Buffer, len: usize) -> &mut [u8] {
    buffer.truncate(0);
    buffer.extend_stale(len)
}

/// A table with no rows, with the shapes that another such table remembers.
pub(crate) fn empty_like(schema: &Schema, other: Option<&Table>) -> Table {
    let mut table = empty_table(schema);
    for (name, column) in &mut table.columns {
        let shape = match other.and_then(|other| other.get(name)).map(|other| &other.values) {
            Some(Values::Dense(dense)) => &dense.shape[1..],
            Some(Values::Arrays(Arrays { shapes: Shapes::Same(shape), .. })) => shape,
            _ => continue,
        };
        *column = Dense::stale(column.dtype(), [&[0], shape].concat()).into();
    }
    table
}
