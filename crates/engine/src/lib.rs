//! Makes any batch of a job, in a worker or in the trainer's own process.
//!
//! A [`BatchExecutor`] cuts a batch into parts. Each part is a task on the CPU pool that reads its records,
//! directly or from a shared window, and runs the per-record stages on them.

mod cache;
#[cfg(debug_assertions)]
mod faults;
mod machine;
mod maker;
mod packet;
mod part;
mod pool;
mod python;
mod records;
mod windows;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::{runtime::Handle, task::AbortHandle};

use forebay_compile::{JobPlan, Reading, too_many_skipped};
pub use machine::{cpu_quota, default_memory};
pub use maker::{BatchExecutor, BatchOutput, BatchRequest, BatchTask, JobData};
pub use python::{Host, Python};

use crate::{cache::Budget, pool::Pool, python::Runner, windows::Windows};

/// How often stuck threads, idle windows and idle buffers are looked for.
const TICK: Duration = Duration::from_millis(250);

/// What an engine may use.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    /// Threads for CPU work.
    pub threads: usize,
    /// Bytes for batches, windows, caches and indexes together.
    pub memory: u64,
    /// How long one task may hold a thread before its job fails.
    pub stage_timeout: Duration,
}

impl Resources {
    /// The share for batches, from when they are started until they are sent.
    pub fn batch_memory(&self) -> u64 {
        self.memory / 100 * 45
    }

    fn window_memory(&self) -> u64 {
        self.memory / 100 * 45
    }

    fn index_memory(&self) -> u64 {
        self.memory / 100 * 10
    }
}

/// The threads and memory that all jobs of a process share. Dropping it stops the threads.
pub struct Engine {
    resources: Resources,
    pool: Arc<Pool>,
    windows: Arc<Windows>,
    upkeep: AbortHandle,
    io: Handle,
    caches: Arc<Budget>,
    python: OnceLock<Runner>,
}

impl Engine {
    /// Starts the threads, and a task on `io` that looks after them.
    pub fn new(resources: Resources, io: &Handle) -> Self {
        let pool = Pool::start(resources.threads);
        let caches = Budget::new(resources.window_memory());
        let windows = Arc::new(Windows::new(Arc::clone(&caches)));
        // Counted in ticks rather than time, so that a process that was suspended blames nobody.
        let patience = resources.stage_timeout.div_duration_f64(TICK).ceil() as u64;
        let upkeep = io.spawn({
            let (pool, windows) = (Arc::clone(&pool), Arc::clone(&windows));
            async move {
                loop {
                    tokio::time::sleep(TICK).await;
                    pool.replace_stuck_threads(patience);
                    windows.drop_idle();
                    forebay_columns::trim_pool(false);
                }
            }
        });
        Self {
            resources,
            pool,
            windows,
            upkeep: upkeep.abort_handle(),
            io: io.clone(),
            caches,
            python: OnceLock::new(),
        }
    }

    /// Lets a worker's jobs run `python`. It fails if that cannot be started.
    pub fn allow_python(&mut self, python: Python) -> forebay_plan::Result<()> {
        self.start_python(python)
    }

    /// Starts a Python process for each thread and waits for its imports, unless `python` names no
    /// module. Only the first choice of a Python counts.
    pub fn start_python(&self, python: Python) -> forebay_plan::Result<()> {
        if !python.modules.is_empty() && self.python.get().is_none() {
            let _ = self.python.set(Runner::start(python, self.resources.threads)?);
        }
        Ok(())
    }

    /// Runs any function in the Python that this process is part of.
    pub fn host_python(&self, host: Arc<dyn Host>) {
        let _ = self.python.set(Runner::Host(host));
    }

    /// What it may use.
    pub fn resources(&self) -> Resources {
        self.resources
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.upkeep.abort();
        self.pool.stop();
    }
}
