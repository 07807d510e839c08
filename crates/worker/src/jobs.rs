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
use forebay_engine::{BatchExecutor, BatchOutput, BatchRequest, BatchTask, Engine, JobData};
use forebay_plan::{Error, Job, JobId, Result, Span};
use forebay_proto::v1;
use forebay_storage::Storage;
use forebay_telemetry::warn_limited;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::OnceCell};

use crate::{
    dispatcher::Dispatcher,
    measurers::{Measurers, allow_of},
    peers::{JobPeers, PeerLinks},
};

/// How long a job outlives its last use, unless the dispatcher says that it is still being read.
const LINGER: Duration = Duration::from_secs(10);
const MAX_ID_BYTES: usize = 128;
/// Keeps a heartbeat small, whatever a stage puts in its error.
const MAX_ERROR_CHARS: usize = 2000;

/// A job that is ready to run.
pub(crate) struct LoadedJob {
    pub id: JobId,
    pub executor: Arc<BatchExecutor>,
    peers: Arc<JobPeers>,
    /// It counts this job's reads apart.
    pub storage: Storage,
    io: Handle,
    /// The records made since the last heartbeat.
    pub records: AtomicU64,
    /// Those sent since then without being made, as another reader had had their batch.
    pub shared_records: AtomicU64,
    latest_error: Arc<Mutex<Option<Error>>>,
}

impl LoadedJob {
    /// The team whose token opened it, or nothing for the service's own.
    pub fn team(&self) -> &str {
        &self.executor.plan().job.terms.team
    }

    /// Starts on a batch. A job of `pack --service` writes it as a shard, and gives a receipt.
    pub fn start(
        &self,
        request: BatchRequest,
        done: impl FnOnce(Result<BatchOutput>) + Send + 'static,
    ) -> BatchTask {
        let Some(stage) = self.executor.plan().job.plan.shard_writer().cloned() else {
            return self.executor.start(request, done);
        };
        // A reader asks ahead for the next epoch, whose batches must not replace the shards.
        if request.span.epoch > 0 {
            let span = Span { end: request.span.start, ..request.span };
            return self.executor.start(BatchRequest { span, ..request }, done);
        }
        let (plan, storage, io) =
            (Arc::clone(self.executor.plan()), self.storage.clone(), self.io.clone());
        let write = async move |made: Result<BatchOutput>| {
            let made = made?;
            let table =
                forebay_pack::write_shard(plan, stage, request.span, made.table, &storage).await?;
            Ok(BatchOutput { table, ..made })
        };
        self.executor.start(BatchRequest { finish: true, ..request }, move |made| {
            io.spawn(async move { done(write(made).await) });
        })
    }

    /// A number that changes while this worker, or an owner that it waits for, unpacks a block.
    pub fn unpacking_progress(&self) -> u64 {
        self.executor.unpacking_progress() + self.peers.progress()
    }

    /// Logs a batch's failure, and keeps it for the next heartbeat.
    pub fn note_failure(&self, Span { epoch, start, end }: Span, error: &Error) {
        let team = Some(self.team()).filter(|team| !team.is_empty());
        warn_limited!(job_id = %self.id, team, epoch, start, end, error = error.to_string(), "batch failed");
        *self.latest_error.lock() = Some(error.clone());
    }
}

struct Entry {
    job: Arc<OnceCell<Arc<LoadedJob>>>,
    used: Instant,
    /// The job's busy time and the bytes that it had read, as of the last heartbeat.
    reported: Duration,
    reported_bytes: u64,
}

impl Entry {
    /// Whether a call holds the job, or is loading it.
    fn is_in_use(&self) -> bool {
        let is_held = self.job.get().is_some_and(|job| Arc::strong_count(job) > 1);
        is_held || Arc::strong_count(&self.job) > 1
    }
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
    engine: Arc<Engine>,
    pub measurers: Arc<Measurers>,
    pub storage: Storage,
    dispatcher: Arc<Dispatcher>,
    peers: Arc<PeerLinks>,
    entries: Mutex<HashMap<JobId, Entry>>,
    /// Of the jobs that have been dropped. Locked after `entries`.
    past: Mutex<Times>,
    /// Why the latest batch of any job failed, until a heartbeat takes it.
    error: Arc<Mutex<Option<Error>>>,
}

impl Jobs {
    pub fn new(
        engine: Engine,
        storage: Storage,
        dispatcher: Arc<Dispatcher>,
        peers: Arc<PeerLinks>,
    ) -> Self {
        let engine = Arc::new(engine);
        Self {
            measurers: Arc::new(Measurers::new(
                Arc::clone(&engine),
                storage.clone(),
                Arc::clone(&dispatcher),
            )),
            engine,
            storage,
            dispatcher,
            peers,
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
        let entry = || Entry {
            job: Arc::default(),
            used: Instant::now(),
            reported: Duration::ZERO,
            reported_bytes: 0,
        };
        let cell = {
            let mut entries = self.entries.lock();
            let entry = entries.entry(id.clone()).or_insert_with(entry);
            entry.used = Instant::now();
            Arc::clone(&entry.job)
        };
        let fetch = async || {
            let definition = self.dispatcher.job(&id).await?;
            let plan =
                tokio::task::spawn_blocking(move || JobPlan::new(Job::decode(&definition)?, 1));
            let plan = plan
                .await
                .map_err(|error| Error::internal(error.to_string()).caused_by(error))??;
            let peers = JobPeers::start(id.clone(), Arc::clone(&self.peers));
            let storage = self.storage.counted_apart();
            let data = JobData {
                allow: allow_of(&plan.job.terms)?,
                team: plan.job.terms.team.clone(),
                storage: storage.clone(),
                indexes: self.dispatcher.clone(),
                peers: Some(peers.clone()),
                tables: BTreeMap::new(),
            };
            let executor =
                BatchExecutor::new(&self.engine, Arc::new(plan), data).inspect_err(|error| {
                    warn_limited!(job_id = %id, error = error.to_string(), "job refused");
                    *self.error.lock() = Some(error.clone());
                })?;
            Ok(Arc::new(LoadedJob {
                id: id.clone(),
                executor,
                peers,
                storage,
                io: Handle::current(),
                records: AtomicU64::new(0),
                shared_records: AtomicU64::new(0),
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
            let shared_records = job.shared_records.swap(0, Relaxed);
            let bytes_before =
                std::mem::replace(&mut entry.reported_bytes, job.storage.own_stats().bytes);
            let (job_id, bytes_read) = (job.id.to_string(), entry.reported_bytes - bytes_before);
            let load = v1::JobLoad { job_id, records, busy_seconds, shared_records, bytes_read };
            (records + shared_records + bytes_read > 0 || busy_seconds > 0.0).then_some(load)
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

    /// The jobs that are loaded, but that no call uses.
    pub fn idle_ids(&self) -> Vec<String> {
        let entries = self.entries.lock();
        let idle =
            entries.iter().filter(|(_, entry)| entry.job.initialized() && !entry.is_in_use());
        idle.map(|(id, _)| id.to_string()).collect()
    }

    /// Keeps these jobs a while longer. Their trainers may only be pausing, or this worker may own a
    /// block that is yet to be needed.
    pub fn keep(&self, ids: &[String]) {
        let mut entries = self.entries.lock();
        for id in ids {
            if let Some(entry) = entries.get_mut(&JobId::from(id.as_str())) {
                entry.used = Instant::now();
            }
        }
    }

    /// Drops the jobs that have not been used or kept for a while.
    pub fn drop_idle(&self) {
        self.measurers.drop_idle();
        self.entries.lock().retain(|_, entry| {
            if entry.is_in_use() {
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
