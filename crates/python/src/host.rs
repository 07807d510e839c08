//! Runs an embedded loader's functions in the trainer's interpreter, from the engine's threads.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_engine::{Host, ModuleDigests};
use forebay_plan::{Error, Result};
use pyo3::{buffer::PyBuffer, prelude::*, types::PyByteArray};

/// How long the interpreter's exit waits for the functions that are running.
const EXIT_PATIENCE: Duration = Duration::from_secs(3);

static STOPPED: AtomicBool = AtomicBool::new(false);
static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// A `forebay._hosted.Hosted`.
pub(crate) struct Functions(pub Py<PyAny>);

impl Host for Functions {
    fn answer(&self, request: &[&[u8]], progress: &Arc<AtomicUsize>) -> Result<Bytes> {
        attach(|py| self.call(py, request, progress))
    }

    fn fork(&self, socket: BorrowedFd) -> Result<u32> {
        attach(|py| self.0.call_method1(py, "fork", (socket.as_raw_fd(),))?.extract(py))
    }

    fn digests(&self, modules: Vec<String>) -> Result<ModuleDigests> {
        attach(|py| self.0.call_method1(py, "digests", (modules,))?.extract(py))
    }
}

/// Calls into Python, unless that is shutting down.
fn attach<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    RUNNING.fetch_add(1, SeqCst);
    let call = |py: Python<'_>| call(py).map_err(|error| Error::internal(error.to_string()));
    let result = if STOPPED.load(SeqCst) { None } else { Python::try_attach(call) };
    RUNNING.fetch_sub(1, SeqCst);
    result.unwrap_or_else(|| Err(Error::unavailable("Python is shutting down")))
}

impl Functions {
    fn call(
        &self,
        py: Python<'_>,
        pieces: &[&[u8]],
        progress: &Arc<AtomicUsize>,
    ) -> PyResult<Bytes> {
        let len = pieces.iter().map(|piece| piece.len()).sum();
        let request = PyByteArray::new_with(py, len, |mut rest| {
            Ok(pieces.iter().try_for_each(|piece| std::io::Write::write_all(&mut rest, piece))?)
        })?;
        let answer =
            self.0.call_method1(py, "answer", (request, Progress(Arc::clone(progress))))?;
        let pieces: Vec<PyBuffer<u8>> = answer.extract(py)?;
        let mut answer = Buffer::with_capacity(pieces.iter().map(|piece| piece.len_bytes()).sum());
        for piece in pieces {
            piece.copy_to_slice(py, answer.extend_stale(piece.len_bytes()))?;
        }
        Ok(answer.freeze())
    }
}

/// Called with each row as it is begun. It returns whether to go on.
#[pyclass(frozen, module = "forebay._native")]
struct Progress(Arc<AtomicUsize>);

#[pymethods]
impl Progress {
    fn __call__(&self, row: usize) -> bool {
        self.0.store(row, SeqCst);
        !STOPPED.load(SeqCst)
    }
}

/// Lets no more functions start, and waits for those that have. A thread that took the GIL while
/// the interpreter is torn down could crash it.
#[pyfunction]
pub(crate) fn stop_calls(py: Python<'_>) {
    STOPPED.store(true, SeqCst);
    let deadline = Instant::now() + EXIT_PATIENCE;
    py.detach(|| {
        while RUNNING.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}
