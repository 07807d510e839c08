//! A batch as a dict, whose arrays are the very buffers that were filled.

use forebay_columns::{Buffer, Column, Dense, Ragged, Strings, Table, Values};
use forebay_plan::{DType, Error};
use numpy::{Element, IntoPyArray, PyArrayDyn, ndarray::ArrayViewMutD};
use pyo3::{
    prelude::*,
    types::{PyBytes, PyDict, PyList, PyString},
};

use crate::errors::raise;

/// Keeps an array's memory until NumPy lets go, and then returns it to the buffer pool.
#[pyclass(frozen, module = "forebay._native")]
struct Owner {
    buffer: Buffer,
}

/// If `owner` is that of a batch's array: the address and the size of its memory, which from now on
/// is reused for later batches but not freed.
#[pyfunction]
pub(crate) fn hold_buffer(owner: &Bound<'_, PyAny>) -> Option<(usize, usize)> {
    let buffer = &owner.cast::<Owner>().ok()?.get().buffer;
    Some((buffer.hold()?, buffer.capacity()))
}

/// Undoes `hold_buffer`.
#[pyfunction]
pub(crate) fn release_buffer(address: usize) {
    forebay_columns::release_held(address);
}

pub(crate) fn to_dict(py: Python<'_>, table: Table) -> PyResult<Bound<'_, PyDict>> {
    let dict = PyDict::new(py);
    for (name, column) in table.columns {
        dict.set_item(&*name, to_object(py, column)?)?;
    }
    Ok(dict)
}

fn to_object(py: Python<'_>, column: Column) -> PyResult<Bound<'_, PyAny>> {
    if is_unstackable(&column) {
        return to_rows(py, &column);
    }
    let Column { values, nulls } = column;
    match values {
        Values::Dense(dense) => to_array(py, dense),
        Values::Arrays(arrays) => {
            to_array(py, arrays.stack().map_err(|fault| raise(Error::data(fault.message)))?)
        }
        Values::Strings(Strings { dtype, views }) => {
            let item = |(row, value)| match dtype {
                _ if nulls.as_ref().is_some_and(|nulls| nulls[row]) => py.None().into_bound(py),
                DType::Str => PyString::new(py, &String::from_utf8_lossy(value)).into_any(),
                _ => PyBytes::new(py, value).into_any(),
            };
            Ok(PyList::new(py, views.iter().enumerate().map(item))?.into_any())
        }
        Values::Ragged(Ragged { offsets, items }) => py
            .import("forebay._batch")?
            .call_method1("Ragged", (to_object(py, *items)?, offsets.into_pyarray(py))),
    }
}

/// Only records on their way to a `collate_fn` differ in shape, or lack a number that cannot be NaN.
fn is_unstackable(column: &Column) -> bool {
    let lacks_numbers =
        !column.dtype().is_float() && column.nulls.as_ref().is_some_and(|own| own.contains(&true));
    match &column.values {
        Values::Dense(_) => lacks_numbers,
        Values::Arrays(arrays) => lacks_numbers || arrays.common_shape().is_err(),
        Values::Strings(_) | Values::Ragged(_) => false,
    }
}

/// A list with an array or None for each row.
fn to_rows<'py>(py: Python<'py>, column: &Column) -> PyResult<Bound<'py, PyAny>> {
    let rows = PyList::empty(py);
    for row in 0..column.rows() {
        match column.array(row).filter(|_| !column.is_null(row)) {
            Some((bytes, shape)) => {
                let mut array = Dense::stale(column.dtype(), shape.to_vec());
                array.data.copy_from_slice(bytes);
                rows.append(to_array(py, array)?.get_item(())?)?;
            }
            None => rows.append(py.None())?,
        }
    }
    Ok(rows.into_any())
}

pub(crate) fn to_array(py: Python<'_>, dense: Dense) -> PyResult<Bound<'_, PyAny>> {
    match dense.dtype {
        DType::U8 => adopt::<u8>(py, dense),
        DType::I8 => adopt::<i8>(py, dense),
        DType::U16 => adopt::<u16>(py, dense),
        DType::I16 => adopt::<i16>(py, dense),
        DType::U32 => adopt::<u32>(py, dense),
        DType::I32 => adopt::<i32>(py, dense),
        DType::U64 => adopt::<u64>(py, dense),
        DType::I64 => adopt::<i64>(py, dense),
        DType::F16 => adopt::<half::f16>(py, dense),
        DType::F32 => adopt::<f32>(py, dense),
        DType::F64 => adopt::<f64>(py, dense),
        DType::Bool => adopt::<u8>(py, dense)?.call_method1("view", ("bool",)),
        DType::BF16 => {
            py.import("forebay._batch")?.call_method1("bfloat16", (adopt::<u16>(py, dense)?,))
        }
        DType::Bytes | DType::Str => Err(raise(Error::internal("a dense column holds no strings"))),
    }
}

#[allow(unsafe_code)]
fn adopt<T: Element + bytemuck::Pod>(
    py: Python<'_>,
    mut dense: Dense,
) -> PyResult<Bound<'_, PyAny>> {
    let view = ArrayViewMutD::from_shape(dense.shape, dense.data.typed_mut::<T>());
    let raw = view.map_err(|error| raise(Error::internal(error.to_string())))?.raw_view_mut();
    let owner = Bound::new(py, Owner { buffer: dense.data })?.into_any();
    // SAFETY: the shape was checked against the buffer. Its bytes are on the heap, so they stay put
    // when it moves into `owner`, which never touches them and lives as long as the array.
    Ok(unsafe { PyArrayDyn::borrow_from_array(&raw.deref_into_view_mut(), owner) }.into_any())
}
