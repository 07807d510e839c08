//! Columns built a value at a time.

use forebay_columns::{Buffer, Column, Dense, Ragged, RowError, Strings, Table, View, Views};
use forebay_plan::{DType, Field, Shape};

use crate::{Rows, format::Selected, number::Number};

/// A buffer of strings grows by at most this much at a time, unless it only doubles.
const MAX_GROWTH_BYTES: usize = 2 << 20;
/// No buffer is copied to save less than this.
const MAX_UNUSED_BYTES: usize = 4 << 10;

/// Numbers or strings, any of which may be missing.
pub(crate) struct Scalars {
    pub dtype: DType,
    data: Buffer,
    views: Vec<View>,
    missing: Vec<usize>,
    len: usize,
    /// How many values there will be, unless they are the items of lists.
    expected: usize,
}

impl Scalars {
    pub fn new(dtype: DType, capacity: usize) -> Self {
        let data = Buffer::with_capacity(capacity * dtype.size().unwrap_or(16));
        let views = Vec::with_capacity(if dtype.size().is_none() { capacity } else { 0 });
        Self { dtype, data, views, missing: Vec::new(), len: 0, expected: capacity }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds a number, if it fits the dtype.
    #[inline]
    pub fn push_number(&mut self, number: Number) -> Option<()> {
        number.write(self.dtype, &mut self.data)?;
        self.len += 1;
        Some(())
    }

    /// Adds the numbers in these little-endian bytes, if they are whole numbers of the dtype.
    pub fn push_raw(&mut self, bytes: &[u8]) -> Option<()> {
        let size = self.dtype.size().filter(|&size| bytes.len().is_multiple_of(size))?;
        if self.dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return None;
        }
        self.data.extend_from_slice(bytes);
        self.len += bytes.len() / size;
        Some(())
    }

    /// Adds a string. The dtype must be one for strings.
    #[inline]
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.views.push(View::new(0, self.data.len()..self.data.len() + bytes.len()));
        self.len += 1;
        if self.data.len() + bytes.len() > self.data.capacity() && self.len < self.expected {
            self.make_room_for_the_rest(bytes.len());
        }
        self.data.extend_from_slice(bytes);
    }

    /// Sizes the buffer by the strings so far, where doubling would copy them many times over.
    #[cold]
    fn make_room_for_the_rest(&mut self, next_bytes: usize) {
        let needed = self.data.len() + next_bytes;
        let likely = needed.div_ceil(self.len).saturating_mul(self.expected);
        // The first strings may be far longer than the others.
        let capacity =
            likely.saturating_add(likely / 16).min(needed + needed.max(MAX_GROWTH_BYTES));
        let mut larger = Buffer::with_capacity(capacity);
        larger.extend_from_slice(&self.data);
        self.data = larger;
    }

    pub fn push_missing(&mut self) {
        self.missing.push(self.len);
        if self.push_number(Number::placeholder(self.dtype)).is_none() {
            self.push_bytes(&[]);
        }
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.views.truncate(len);
        self.missing.truncate(self.missing.partition_point(|&index| index < len));
        let strings = self.views.last().map_or(0, |view| view.range().end);
        self.data.truncate(self.dtype.size().map_or(strings, |size| size * self.len));
    }

    /// A column whose rows have the shape `dims`. A row with any value missing counts as missing.
    pub fn finish(self, dims: &[usize]) -> Column {
        let Self { dtype, mut data, views, missing, len, .. } = self;
        if dtype.size().is_none() {
            if data.capacity() > data.len() + data.len() / 4 + MAX_UNUSED_BYTES {
                data = Buffer::copy_of(&data);
            }
            // A frozen buffer is charged by its length, so that takes in what no view points to.
            data.extend_stale(data.capacity() - data.len());
        }
        let per_row = item_len(dims);
        let nulls = nulls(len / per_row, missing.iter().map(|index| index / per_row));
        let column: Column = match dtype.size() {
            Some(_) => Dense { dtype, shape: [&[len / per_row], dims].concat(), data }.into(),
            None => Strings { dtype, views: Views { buffers: vec![data.freeze()], views } }.into(),
        };
        Column { nulls, ..column }
    }
}

/// The values in an item of the shape `dims`.
fn item_len(dims: &[usize]) -> usize {
    dims.iter().product::<usize>().max(1)
}

/// A column's `nulls`, given the rows that are missing.
pub(crate) fn nulls(rows: usize, missing: impl IntoIterator<Item = usize>) -> Option<Vec<bool>> {
    let mut nulls = None;
    for row in missing {
        nulls.get_or_insert_with(|| vec![false; rows])[row] = true;
    }
    nulls
}

/// A column of scalars, of arrays of one shape, or of lists.
pub(crate) struct Builder {
    pub values: Scalars,
    /// The shape of a row, or of a list's item.
    pub dims: Vec<usize>,
    /// The offsets, if the rows are lists.
    offsets: Option<Vec<i64>>,
    missing_lists: Vec<usize>,
    rows: usize,
}

impl Builder {
    pub fn new(field: &Field, capacity: usize) -> Self {
        let (dims, offsets) = match &field.shape {
            Shape::Ragged(dims) => (dims.clone(), Some(vec![0])),
            shape => (shape.dims().unwrap_or_default(), None),
        };
        let values = Scalars::new(field.dtype, capacity);
        Self { values, dims, offsets, missing_lists: Vec::new(), rows: 0 }
    }

    pub fn is_ragged(&self) -> bool {
        self.offsets.is_some()
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Makes a row of the values pushed since the last one.
    #[inline]
    pub fn end_row(&mut self) {
        self.rows += 1;
        if let Some(offsets) = &mut self.offsets {
            offsets.push((self.values.len() / item_len(&self.dims)) as i64);
        }
    }

    pub fn push_missing(&mut self) {
        if self.is_ragged() {
            self.missing_lists.push(self.rows);
        } else {
            for _ in 0..item_len(&self.dims) {
                self.values.push_missing();
            }
        }
        self.end_row();
    }

    /// Drops everything after the first `rows` rows, of which there are at least that many.
    pub fn truncate(&mut self, rows: usize) {
        debug_assert!(rows <= self.rows);
        self.rows = rows;
        self.missing_lists.truncate(self.missing_lists.partition_point(|&row| row < rows));
        let mut items = rows;
        if let Some(offsets) = &mut self.offsets {
            offsets.truncate(rows + 1);
            items = offsets[rows] as usize;
        }
        self.values.truncate(items * item_len(&self.dims));
    }

    pub fn finish(self) -> Column {
        let items = self.values.finish(&self.dims);
        let Some(offsets) = self.offsets else { return items };
        let nulls = nulls(self.rows, self.missing_lists);
        Column { nulls, ..Ragged { offsets, items: Box::new(items) }.into() }
    }
}

/// `rows` missing values of a field.
pub(crate) fn missing(field: &Field, rows: usize) -> Column {
    let mut builder = Builder::new(field, rows);
    for _ in 0..rows {
        builder.push_missing();
    }
    builder.finish()
}

/// Gives every builder a placeholder for `row`, replacing whatever it has of that row.
pub(crate) fn blank_row(builders: &mut [Builder], row: usize) {
    for builder in builders {
        builder.truncate(row);
        builder.push_missing();
    }
}

/// Puts a block together. `faults` may be in any order, and each row keeps its first.
pub(crate) fn assemble(
    rows: usize,
    fields: &[Selected],
    columns: impl IntoIterator<Item = Column>,
    mut faults: Vec<RowError>,
) -> Rows {
    faults.sort_by_key(|fault| fault.row);
    faults.dedup_by_key(|fault| fault.row);
    let columns = fields.iter().map(|field| field.name.clone()).zip(columns).collect();
    Rows { table: Table { rows, columns }, faults }
}
