//! Work that blocks its thread.

use forebay_plan::{Error, Result};

/// Runs `work` away from the threads that send heartbeats.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::internal("a task crashed; see the worker's log").caused_by(error))?
}
