//! All values of a column as one run, for stages that change values and keep shapes.

use std::borrow::Cow;

use forebay_columns::{Arrays, Column, Dense, Ragged, Values, Views};

/// The shape of one row's value. A list's first dimension is its length.
pub(crate) fn shape(column: &Column, row: usize) -> Vec<usize> {
    match &column.values {
        Values::Dense(dense) => dense.shape[1..].to_vec(),
        Values::Arrays(arrays) => arrays.shapes.get(row).to_vec(),
        Values::Strings(_) => Vec::new(),
        Values::Ragged(ragged) => {
            let len = (ragged.offsets[row + 1] - ragged.offsets[row]) as usize;
            [vec![len], shape(&ragged.items, 0)].concat()
        }
    }
}

/// The row that holds the value at `index` in the run.
pub(crate) fn row_of(column: &Column, index: usize) -> usize {
    let mut end = 0;
    let is_before = |&row: &usize| {
        end += shape(column, row).iter().product::<usize>();
        end <= index
    };
    (0..column.rows()).take_while(is_before).count()
}

/// The bytes of all numbers.
pub(crate) fn bytes(column: &Column) -> Cow<'_, [u8]> {
    match &column.values {
        Values::Dense(dense) => Cow::Borrowed(&dense.data),
        Values::Arrays(arrays) => Cow::Owned(arrays.views.iter().collect::<Vec<_>>().concat()),
        Values::Strings(_) => Cow::Borrowed(&[]),
        Values::Ragged(ragged) => bytes(&ragged.items),
    }
}

/// A run of numbers, one for each value of `column`, with that column's shapes and missing values.
pub(crate) fn shaped_like(column: &Column, run: Dense) -> Column {
    let values = match &column.values {
        Values::Dense(dense) => Values::Dense(Dense { shape: dense.shape.clone(), ..run }),
        Values::Strings(_) => Values::Dense(run),
        Values::Arrays(Arrays { shapes, views, .. }) => {
            let size = run.dtype.size().unwrap_or(1);
            let lens = (0..views.len()).map(|row| size * shapes.get(row).iter().product::<usize>());
            let views = Views::packed(run.data.freeze(), lens);
            Values::Arrays(Arrays { dtype: run.dtype, shapes: shapes.clone(), views })
        }
        Values::Ragged(Ragged { offsets, items }) => {
            let items = Box::new(shaped_like(items, run));
            Values::Ragged(Ragged { offsets: offsets.clone(), items })
        }
    };
    Column { values, nulls: column.nulls.clone() }
}
