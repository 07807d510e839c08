//! The native half of a look at a pipeline.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use forebay_client::{FieldSummary, Number};
use forebay_plan::{Error, Field, Result, Shape};
use pyo3::{IntoPyObjectExt, prelude::*, types::PyDict};

use crate::{batch::to_dict, pipeline::Pipeline, wait::block_on};

/// How long a notebook waits for a pipeline's fields before it shows the pipeline without them.
const QUICK_PATIENCE: Duration = Duration::from_secs(2);

/// A field's name and dtype, its dimensions if their number is known, and whether it is ragged.
type FieldParts = (String, &'static str, Option<Vec<Option<usize>>>, bool);

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Look(forebay_client::Look);

#[pymethods]
impl Look {
    #[new]
    fn new(pipeline: &Pipeline) -> Self {
        Self(forebay_client::Look::new(pipeline.pipeline.clone()))
    }

    fn length(&self, py: Python<'_>) -> PyResult<Option<u64>> {
        run(py, self.0.len())
    }

    fn get<'py>(&self, py: Python<'py>, index: i64) -> PyResult<Option<Bound<'py, PyDict>>> {
        run(py, self.0.get(index))?.map(|item| to_dict(py, item)).transpose()
    }

    fn head<'py>(&self, py: Python<'py>, n: usize) -> PyResult<Vec<Bound<'py, PyDict>>> {
        run(py, self.0.head(n))?.into_iter().map(|item| to_dict(py, item)).collect()
    }

    fn schema(&self, py: Python<'_>) -> PyResult<Vec<FieldParts>> {
        Ok(run(py, self.0.schema())?.fields.into_iter().map(field_parts).collect())
    }

    /// As `schema`, but it raises rather than take long.
    fn quick_schema(&self, py: Python<'_>) -> PyResult<Vec<FieldParts>> {
        let (mut schema, started) = (Box::pin(self.0.quick_schema()), Instant::now());
        // This needs no timer, as the wait polls several times a second.
        let in_time = poll_fn(move |context| match schema.as_mut().poll(context) {
            Poll::Pending if started.elapsed() > QUICK_PATIENCE => {
                let problem = format!("finding them takes over {QUICK_PATIENCE:?}");
                Poll::Ready(Err(Error::unavailable(problem)))
            }
            polled => polled,
        });
        Ok(run(py, in_time)?.fields.into_iter().map(field_parts).collect())
    }

    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let fields = PyDict::new(py);
        for summary in run(py, self.0.describe())? {
            fields.set_item(&summary.name, statistics(py, &summary)?)?;
        }
        Ok(fields)
    }
}

/// Polls and drops a look without the GIL. It plans and stops threads as it goes, and those threads
/// may be waiting to call a function.
fn run<T: Send>(py: Python<'_>, look: impl Future<Output = Result<T>> + Send) -> PyResult<T> {
    let mut look = Box::pin(look);
    let polling = poll_fn(|context| {
        let waker = context.waker();
        py.detach(|| look.as_mut().poll(&mut Context::from_waker(waker)))
    });
    let result = block_on(py, polling);
    py.detach(|| {
        drop(look);
        forebay_columns::trim_pool(true);
    });
    result
}

fn field_parts(Field { name, dtype, shape }: Field) -> FieldParts {
    let is_ragged = matches!(shape, Shape::Ragged(_));
    let dims = match shape {
        Shape::Array(dims) => Some(dims),
        Shape::Ragged(item) => Some([None].into_iter().chain(item.into_iter().map(Some)).collect()),
        Shape::Unknown => None,
    };
    (name, dtype.name(), dims, is_ragged)
}

fn statistics<'py>(py: Python<'py>, summary: &FieldSummary) -> PyResult<Bound<'py, PyDict>> {
    let exact = |number| match number {
        Number::Int(value) => value.into_py_any(py),
        Number::Float(value) => value.into_py_any(py),
    };
    let dict = PyDict::new(py);
    dict.set_item("count", summary.count)?;
    dict.set_item("nulls", summary.nulls)?;
    if summary.is_numeric {
        dict.set_item("min", summary.min.map(exact).transpose()?)?;
        dict.set_item("max", summary.max.map(exact).transpose()?)?;
        dict.set_item("mean", summary.mean)?;
        dict.set_item("std", summary.std)?;
    }
    Ok(dict)
}
