//! The threads and the memory that all jobs of a process share.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use forebay_memory::{MemoryPool, Room};
use forebay_plan::{Error, Result, stages::Function};
use forebay_spill::SpillStats;
use tokio::{runtime::Handle, task::AbortHandle};

use crate::{
    cache::MemoryCaches,
    python::Runner,
    threads::{LazyPool, ThreadPool},
    unpack::{SpillOptions, Unpacker},
};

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
    /// No further batch should be started while those that are not yet handed on take this much.
    pub fn batch_memory(&self) -> u64 {
        forebay_memory::admitted_bytes(self.memory)
    }
}

/// The threads and the memory that all jobs of a process share. Dropping it stops the threads.
pub struct Engine {
    resources: Resources,
    /// The memory that a job's windows are held against when it is admitted.
    pub(crate) admission_memory: u64,
    pub(crate) threads: Arc<ThreadPool>,
    pub(crate) serving_threads: Arc<LazyPool>,
    pub(crate) unpacker: Arc<Unpacker>,
    memory: Arc<MemoryPool>,
    pub(crate) caches: Arc<MemoryCaches>,
    pub(crate) python: OnceLock<Runner>,
    upkeep: AbortHandle,
}

impl Engine {
    /// Starts the threads, and a task on `io` that looks after them.
    ///
    /// It admits the jobs that would fit `admission_memory`, which may be more than it has. What then
    /// does not fit of a window is read record by record, or for imposed blocks, is spilled.
    pub fn new(
        resources: Resources,
        admission_memory: u64,
        spill: SpillOptions,
        io: &Handle,
    ) -> Self {
        let threads = ThreadPool::start(resources.threads);
        let memory = MemoryPool::new(resources.memory);
        let upkeep = keep_up(Arc::clone(&threads), Arc::clone(&memory), resources.stage_timeout);
        Self {
            resources,
            admission_memory,
            threads,
            serving_threads: Arc::new(LazyPool::new(resources.threads)),
            unpacker: Unpacker::new(
                spill,
                resources.threads,
                Arc::clone(&memory),
                admission_memory,
            ),
            caches: Arc::new(MemoryCaches::new(Arc::clone(&memory))),
            memory,
            python: OnceLock::new(),
            upkeep: io.spawn(upkeep).abort_handle(),
        }
    }

    /// Sets a team's weight for when threads are short. Until then it is 1.
    pub fn set_share(&self, team: &str, share: f64) {
        self.threads.set_share(team, share);
    }

    /// Says where its jobs' Python runs. Only the first choice counts.
    pub fn set_python(&self, runner: Runner) {
        let _ = self.python.set(runner);
    }

    /// Where `function` may run. The dispatcher is not trusted to have checked its module.
    pub fn python_for(&self, function: Function) -> Result<&Runner> {
        let module = function.module().unwrap_or(function.name);
        self.python.get().filter(|python| python.allows(module)).ok_or_else(|| {
            Error::access(format!(
                "this process may not run Python from {module}; name it in the worker's \
                 --allow-python"
            ))
        })
    }

    /// What it may use.
    pub fn resources(&self) -> Resources {
        self.resources
    }

    /// The most that its spill folder may hold. If the folder does not work, that is 0 and a warning.
    pub fn spill_budget(&self) -> u64 {
        self.unpacker.spill.budget().inspect_err(|problem| self.unpacker.warn(problem)).unwrap_or(0)
    }

    /// The room that it admits jobs for.
    pub fn room(&self) -> Arc<dyn Room> {
        self.unpacker.clone()
    }

    /// The bytes of its spill folder.
    pub fn spill_stats(&self) -> SpillStats {
        self.unpacker.spill.stats()
    }

    /// The pool that all its jobs reserve their memory in.
    pub fn memory(&self) -> &Arc<MemoryPool> {
        &self.memory
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.upkeep.abort();
        if let Some(python) = self.python.get() {
            python.stop();
        }
        self.threads.stop();
        self.serving_threads.stop();
        self.unpacker.threads.stop();
    }
}

async fn keep_up(threads: Arc<ThreadPool>, memory: Arc<MemoryPool>, stage_timeout: Duration) {
    // Counted in ticks rather than time, so that no task looks stuck after the process was suspended.
    let max_ticks = stage_timeout.div_duration_f64(TICK).ceil() as u64;
    loop {
        tokio::time::sleep(TICK).await;
        threads.replace_stuck_threads(max_ticks);
        memory.handle_tick(Instant::now());
        forebay_columns::trim_pool(false);
    }
}
