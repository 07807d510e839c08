//! Work on the IO runtime that any executor can await.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use forebay_plan::{Error, Result};
use tokio::task::JoinHandle;

/// A spawned task that is aborted when dropped.
pub(crate) struct Task<T>(pub JoinHandle<T>);

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context).map_err(|error| {
            if error.is_cancelled() {
                crate::unavailable("storage has shut down").caused_by(error)
            } else {
                Error::internal(format!("a read failed unexpectedly: {error}")).caused_by(error)
            }
        })
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
