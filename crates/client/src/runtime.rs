//! The IO threads that each loader owns, so that it works under any executor, or none.

use std::time::Duration;

use forebay_plan::{Error, Result};
use tokio::runtime::{Builder, Handle};

/// How often timers are checked, and a waiting loader is woken to check its own.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How long closing waits for a read that cannot be interrupted.
const STOP_PATIENCE: Duration = Duration::from_millis(500);
/// One thread receives about 3 GB/s.
const MAX_THREADS: usize = 4;
const CPUS_PER_THREAD: usize = 4;

/// A runtime that can be dropped anywhere.
pub(crate) struct Runtime {
    runtime: Option<tokio::runtime::Runtime>,
    pub handle: Handle,
}

impl Runtime {
    /// A runtime for a process that shares its CPUs with no other rank.
    pub fn new() -> Result<Self> {
        Self::for_cpus(forebay_engine::cpu_quota())
    }

    pub fn for_cpus(cpus: usize) -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads((cpus / CPUS_PER_THREAD).clamp(1, MAX_THREADS))
            .thread_name("forebay-io")
            .enable_all()
            .build()
            .map_err(|error| {
                Error::unavailable(format!("cannot start the loader's threads: {error}"))
                    .caused_by(error)
            })?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        // Tokio forbids blocking inside another runtime.
        if Handle::try_current().is_ok() {
            runtime.shutdown_background();
        } else {
            runtime.shutdown_timeout(STOP_PATIENCE);
        }
    }
}
