//! The columns of `from_arrays`.

use std::sync::Arc;

use forebay_columns::{
    Buffer, Column, Table,
    layout::{Form, Layout, Nulls, Source, put_together, take_apart},
    share_rows_of_at_least,
};
use forebay_plan::{Error, Result};
use numpy::PyReadonlyArray1;
use pyo3::{prelude::*, pybacked::PyBackedStr, types::PyBytes};

use crate::errors::raise;

/// Rows of this size or more become views. For smaller ones, a view's 16 bytes would be costly.
const MIN_SHARED_ROW: usize = 256;
const MAX_ROW_BYTES: usize = 1 << 30;

/// A column, as `forebay._arrays` describes it.
#[derive(FromPyObject)]
struct Description {
    name: String,
    rows: usize,
    dtype: String,
    /// A [`Form`], in JSON.
    form: PyBackedStr,
}

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Arrays(pub Arc<Table>);

#[pymethods]
impl Arrays {
    #[new]
    fn new(columns: Vec<Description>, data: Vec<PyReadonlyArray1<'_, u8>>) -> PyResult<Self> {
        let mut table = Table::new(columns.first().map_or(0, |column| column.rows));
        for (description, bytes) in columns.iter().zip(&data) {
            let column = copy_column(description, bytes.as_slice()?).map_err(raise)?;
            // Columns that differ in length are refused when the pipeline is checked.
            table.columns.push((description.name.as_str().into(), column));
        }
        Ok(Self(Arc::new(table)))
    }

    /// Each column's bytes, for pickling.
    fn data<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyBytes>>> {
        self.0.columns.iter().map(|(_, column)| value_bytes(py, column)).collect()
    }
}

fn copy_column(description: &Description, bytes: &[u8]) -> Result<Column> {
    let Description { name, rows, dtype, form } = description;
    let mismatch = || Error::pipeline(format!("from_arrays: {name:?} does not match its layout"));
    let dtype = dtype.parse()?;
    let form = Form::from_json(form).ok_or_else(mismatch)?;
    let layout = Layout { dtype, nulls: Nulls::None, form };
    if bytes.len() > MAX_ROW_BYTES && layout.longest_value() > MAX_ROW_BYTES {
        return Err(Error::pipeline(format!(
            "from_arrays: a row of {name:?} is over the limit of 1 GiB"
        )));
    }
    // A copy cannot change under a loader, and gets huge pages, which shuffled reads need.
    let source = Source::Owned(Buffer::copy_of(bytes));
    let mut column = put_together(layout, *rows, source).ok_or_else(mismatch)?;
    if *rows > 0 {
        share_rows_of_at_least(&mut column, MIN_SHARED_ROW);
    }
    Ok(column)
}

fn value_bytes<'py>(py: Python<'py>, column: &Column) -> PyResult<Bound<'py, PyBytes>> {
    let (_, data) = take_apart(column);
    PyBytes::new_with(py, data.runs().map(<[u8]>::len).sum(), |bytes| {
        let mut filled = 0;
        for run in data.runs() {
            bytes[filled..][..run.len()].copy_from_slice(run);
            filled += run.len();
        }
        Ok(())
    })
}
