//! Arguments between Python's plain types and TOML's.

use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyBool, PyDict, PyFloat, PyInt, PyList},
};
use toml::{Table, Value};

pub(crate) fn to_table(dict: &Bound<'_, PyDict>) -> PyResult<Table> {
    dict.iter().map(|(key, value)| Ok((key.extract()?, to_value(&value)?))).collect()
}

fn to_value(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    Ok(if let Ok(dict) = object.cast::<PyDict>() {
        Value::Table(to_table(dict)?)
    } else if let Ok(list) = object.cast::<PyList>() {
        Value::Array(list.iter().map(|item| to_value(&item)).collect::<PyResult<_>>()?)
    } else if object.is_instance_of::<PyBool>() {
        Value::Boolean(object.extract()?)
    } else if object.is_instance_of::<PyInt>() {
        Value::Integer(object.extract()?)
    } else if object.is_instance_of::<PyFloat>() {
        Value::Float(object.extract()?)
    } else {
        Value::String(object.extract()?)
    })
}

pub(crate) fn from_table<'py>(py: Python<'py>, table: &Table) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    table.iter().try_for_each(|(key, value)| dict.set_item(key, from_value(py, value)?))?;
    Ok(dict)
}

fn from_value<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Table(table) => from_table(py, table)?.into_bound_py_any(py),
        Value::Array(items) => items
            .iter()
            .map(|item| from_value(py, item))
            .collect::<PyResult<Vec<_>>>()?
            .into_bound_py_any(py),
        Value::Boolean(value) => value.into_bound_py_any(py),
        Value::Integer(value) => value.into_bound_py_any(py),
        Value::Float(value) => value.into_bound_py_any(py),
        Value::String(value) => value.into_bound_py_any(py),
        Value::Datetime(value) => value.to_string().into_bound_py_any(py),
    }
}
