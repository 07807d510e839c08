//! Waits for Rust futures without the GIL, and in a way that Ctrl-C can end.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

use pyo3::prelude::*;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

thread_local! {
    /// Wakes this thread. It is kept so that a batch costs no allocation for it.
    static WAKER: Waker = Waker::from(Arc::new(Unpark(thread::current())));
}

/// Polls with the GIL held, as that is quick: a batch that is ready costs no switch of threads.
pub(crate) fn wait<T>(
    py: Python<'_>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> PyResult<T> {
    let waker = WAKER.with(Waker::clone);
    loop {
        // Before polling, so that an exception here cannot lose a batch.
        crate::logging::flush(py)?;
        if let Poll::Ready(value) = poll(&mut Context::from_waker(&waker)) {
            return Ok(value);
        }
        py.detach(|| thread::park_timeout(SIGNAL_INTERVAL));
        py.check_signals()?;
    }
}

pub(crate) fn block_on<T>(
    py: Python<'_>,
    future: impl Future<Output = forebay_plan::Result<T>>,
) -> PyResult<T> {
    crate::logging::start();
    let mut future = std::pin::pin!(future);
    let result = wait(py, |context| future.as_mut().poll(context))?;
    crate::logging::flush(py)?;
    result.map_err(crate::errors::raise)
}
