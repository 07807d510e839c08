//! The columns of `from_arrays`.

use std::sync::Arc;

use bytes::Bytes;
use forebay_columns::{Buffer, Column, Dense, Ragged, Shapes, Strings, Table, Views};
use forebay_plan::{DType, Error, Result};
use numpy::PyReadonlyArray1;
use pyo3::{prelude::*, types::PyBytes};

use crate::errors::raise;

/// Rows of this size or more are pointed at. For smaller ones that would double the memory.
const MIN_SHARED_ROW: usize = 256;

/// A column as `forebay._arrays` lays it out.
#[derive(FromPyObject)]
struct Packed {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    /// For strings: the length of each.
    lengths: Vec<usize>,
    /// For a ragged field: the bounds of each row among the items.
    offsets: Option<Vec<i64>>,
}

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Arrays(pub Arc<Table>, Vec<Bytes>);

#[pymethods]
impl Arrays {
    #[new]
    fn new(columns: Vec<Packed>, data: Vec<PyReadonlyArray1<'_, u8>>) -> PyResult<Self> {
        // A copy cannot change under a loader, and gets huge pages, which shuffled reads need.
        let copy =
            |bytes: &PyReadonlyArray1<'_, u8>| Ok(Buffer::copy_of(bytes.as_slice()?).freeze());
        let data: Vec<Bytes> = data.iter().map(copy).collect::<PyResult<_>>()?;
        let columns = columns.into_iter().zip(data.clone());
        let columns =
            columns.map(|(packed, data)| Ok((packed.name.as_str().into(), unpack(packed, data)?)));
        let columns: Vec<(_, Column)> = columns.collect::<Result<_>>().map_err(raise)?;
        let rows = columns.first().map_or(0, |(_, column)| column.rows());
        Ok(Self(Arc::new(Table { rows, columns }), data))
    }

    /// Each column's bytes, for pickling.
    fn data<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyBytes>> {
        self.1.iter().map(|bytes| PyBytes::new(py, bytes)).collect()
    }
}

fn unpack(Packed { name, dtype, shape, lengths, offsets }: Packed, data: Bytes) -> Result<Column> {
    let dtype: DType = dtype.parse()?;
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
