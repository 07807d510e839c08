//! The columns of `from_arrays`.

use std::sync::Arc;

use bytes::Bytes;
use forebay_columns::{Buffer, Column, Dense, Ragged, Shapes, Strings, Table, Views};
use forebay_plan::{DType, Error, Result};
use pyo3::{prelude::*, pybacked::PyBackedBytes};

use crate::errors::raise;

/// Rows of this size or more stay in the Python object. Smaller ones are copied, since pointing
/// at each would take about as much memory.
const MIN_SHARED_ROW: usize = 256;

/// A column as `forebay._arrays` lays it out.
#[derive(FromPyObject)]
struct Packed {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    data: PyBackedBytes,
    /// For strings: the length of each.
    lengths: Vec<usize>,
    /// For a ragged field: the bounds of each row among the items.
    offsets: Option<Vec<i64>>,
}

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Arrays(pub Arc<Table>);

#[pymethods]
impl Arrays {
    #[new]
    fn new(columns: Vec<Packed>) -> PyResult<Self> {
        let columns =
            columns.into_iter().map(|packed| Ok((packed.name.as_str().into(), unpack(packed)?)));
        let columns: Vec<(_, Column)> = columns.collect::<Result<_>>().map_err(raise)?;
        Ok(Self(Arc::new(Table {
            rows: columns.first().map_or(0, |(_, column)| column.rows()),
            columns,
        })))
    }
}

fn unpack(Packed { name, dtype, shape, data, lengths, offsets }: Packed) -> Result<Column> {
    let (dtype, data): (DType, _) = (dtype.parse()?, Bytes::from_owner(data));
    let row_bytes = data.len() / shape[0].max(1);
    if lengths.iter().copied().max().unwrap_or(row_bytes) > 1 << 30 {
        return Err(Error::pipeline(format!(
            "from_arrays: a row of {name:?} is over the limit of 1 GiB"
        )));
    }
    let column = if dtype.size().is_none() {
        Strings { dtype, views: Views::packed(data, lengths) }.into()
    } else if row_bytes >= MIN_SHARED_ROW && offsets.is_none() {
        let views = Views::packed(data, std::iter::repeat_n(row_bytes, shape[0]));
        forebay_columns::Arrays { dtype, shapes: Shapes::Same(shape[1..].to_vec()), views }.into()
    } else {
        Dense { dtype, shape, data: Buffer::copy_of(&data) }.into()
    };
    Ok(match offsets {
        Some(offsets) => Ragged { offsets, items: Box::new(column) }.into(),
        None => column,
    })
}
