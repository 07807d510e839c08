//! The jobs that a worker has fetched from the dispatcher.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use forebay_compile::JobPlan;
use forebay_engine::{BatchExecutor, Engine, JobData};
use forebay_plan::{Error, Job, JobId, Result};
use forebay_proto::v1;
use forebay_storage::Storage;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::registration::Dispatcher;

/// How long a job outlives its last reader. Readers come and go as splits do.
const LINGER: Duration = Duration::from_secs(10);
const MAX_ID_BYTES: usize = 128;
/// Keeps a heartbeat small, whatever a stage puts in its error.
const MAX_ERROR_CHARS: usize = 2000;

/// A job that is ready to run.
pub(crate) struct LoadedJob {
    pub id: JobId,
    pub executor: Arc<BatchExecutor>,
    /// The records made since the last heartbeat.
    pub records: AtomicU64,
    latest_error: Arc<Mutex<Option<Error>>>,
}

impl LoadedJob {
    /// Keeps a batch's failure for the next heartbeat.
    pub fn note_failure(&self, error: &Error) {
        *self.latest_error.lock() = Some(error.clone());
    }
}

struct Entry {
    job: Arc<OnceCell<Arc<LoadedJob>>>,
    used: Instant,
    /// The job's busy time as of the last heartbeat.
    reported: Duration,
}

/// Thread time in seconds, in all and by kind of stage.
#[derive(Clone, Default)]
pub(crate) struct Times {
    pub busy: f64,
    pub stages: BTreeMap<String, f64>,
}

impl Times {
    fn add(&mut self, entry: &Entry) {
        let Some(job) = entry.job.get() else { return };
        self.busy += job.executor.busy().as_secs_f64();
        for (stage, time) in job.executor.plan().program.timings() {
            *self.stages.entry(stage).or_default() += time.as_secs_f64();
        }
    }
}

pub(crate) struct Jobs {
    engine: Engine,
    storage: Storage,
    dispatcher: Arc<Dispatcher>,
    entries: Mutex<HashMap<JobId, Entry>>,
    /// Of the jobs that have been dropped. Locked after `entries`.
    past: Mutex<Times>,
    /// Why the latest batch of any job failed, until a heartbeat takes it.
    error: Arc<Mutex<Option<Error>>>,
}

impl Jobs {
    pub fn new(engine: Engine, storage: Storage, dispatcher: Arc<Dispatcher>) -> Self {
        Self {
            engine,
            storage,
            dispatcher,
            entries: Mutex::default(),
            past: Mutex::default(),
            error: Arc::default(),
        }
    }

    /// The engine that they run on.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// A job, fetched once however many readers ask together.
    pub async fn get(&self, id: &str) -> Result<Arc<LoadedJob>> {
        if id.len() > MAX_ID_BYTES {
            return Err(Error::pipeline("that is no job's id"));
        }
        let id = JobId::from(id);
        let entry =
            || Entry { job: Arc::default(), used: Instant::now(), reported: Duration::ZERO };
        let cell = Arc::clone(&self.entries.lock().entry(id.clone()).or_insert_with(entry).job);
        let fetch = async || {
            let definition = self.dispatcher.job(&id).await?;
            let plan =
                tokio::task::spawn_blocking(move || JobPlan::new(Job::decode(&definition)?, 1));
            let plan = plan
                .await
                .map_err(|error| Error::internal(error.to_string()).caused_by(error))??;
            let data = JobData::Files(self.storage.clone(), self.dispatcher.clone());
            let executor = BatchExecutor::new(&self.engine, Arc::new(plan), data)
                .inspect_err(|error| *self.error.lock() = Some(error.clone()))?;
            Ok(Arc::new(LoadedJob {
                id: id.clone(),
                executor,
                records: AtomicU64::new(0),
                latest_error: Arc::clone(&self.error),
            }))
        };
        cell.get_or_try_init(fetch).await.cloned()
    }

    /// The work done since the last call.
    pub fn take_loads(&self) -> Vec<v1::JobLoad> {
        let load = |entry: &mut Entry| {
            let job = entry.job.get()?;
            let before = std::mem::replace(&mut entry.reported, job.executor.busy());
            let busy_seconds = (entry.reported - before).as_secs_f64();
            let records = job.records.swap(0, Relaxed);
            let load = v1::JobLoad { job_id: job.id.to_string(), records, busy_seconds };
            (records > 0 || busy_seconds > 0.0).then_some(load)
        };
        self.entries.lock().values_mut().filter_map(load).collect()
    }

    /// Why the latest batch failed, or nothing if none has since the last call.
    pub fn take_error(&self) -> String {
        let error = self.error.lock().take();
        error.map(|error| format!("{:.MAX_ERROR_CHARS$}", error.to_string())).unwrap_or_default()
    }

    /// The time spent on all jobs since the worker started.
    pub fn times(&self) -> Times {
        let entries = self.entries.lock();
        let mut times = self.past.lock().clone();
        for entry in entries.values() {
            times.add(entry);
        }
        times
    }

    /// Drops the jobs that no reader has used for a while.
    pub fn drop_idle(&self) {
        self.entries.lock().retain(|_, entry| {
            let reading = entry.job.get().is_some_and(|job| Arc::strong_count(job) > 1);
            if reading || Arc::strong_count(&entry.job) > 1 {
                entry.used = Instant::now();
            }
            let keep = entry.used.elapsed() < LINGER;
            if !keep {
                self.past.lock().add(entry);
            }
            keep
        });
    }
}
