//! Forebay's errors as the exceptions of `forebay._errors`.

use forebay_plan::{Error, ErrorKind};
use pyo3::prelude::*;

pub(crate) fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let class = |name| py.import("forebay._errors")?.getattr(name);
    let name = match error.kind() {
        ErrorKind::Data => {
            return class("DataError")?.call1((error.to_string(), error.path(), error.record()));
        }
        ErrorKind::Pipeline => "PipelineError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::Access => "AccessError",
        ErrorKind::State => "StateError",
        ErrorKind::Cancelled => "CancelledError",
        _ => "ForebayError",
    };
    class(name)?.call1((error.to_string(),))
}

pub(crate) fn raise(error: Error) -> PyErr {
    Python::attach(|py| match exception(py, &error) {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    })
}
