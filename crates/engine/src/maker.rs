//! Makes one job's batches.

mod meter;

use std::{
    future::Future,
    ops::Range,
    panic::AssertUnwindSafe,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_task::Task;
use forebay_columns::Table;
use forebay_formats::{Dataset, IndexSource};
use forebay_plan::{Error, Result, Span, human_bytes};
use forebay_storage::Storage;
use forebay_transforms::{Cost, Phase};
use futures::FutureExt;
use parking_lot::Mutex;

pub(crate) use self::meter::{Meter, Wait};
use crate::{
    Engine, JobPlan,
    cache::Cache,
    part::{Part, Progress, Stages, describe_panic, locate},
    pool::{Lane, Pool, Watcher},
    python::Runner,
    records::{Records, Store},
};

/// How many records are tried for the fields of a batch whose own were all skipped.
const MAX_SAMPLES: u64 = 1000;

/// Where a job's records are.
pub enum JobData {
    /// In its shards, whose indexes come from the given source.
    Files(Storage, Arc<dyn IndexSource>),
    /// In this table.
    Memory(Arc<Table>),
}

/// A batch to make.
#[derive(Clone, Copy, Debug)]
pub struct BatchRequest {
    /// Its positions.
    pub span: Span,
    /// Whether a trainer needs it next, so that it goes before the job's other batches.
    pub urgent: bool,
    /// Whether to run the closing stages too.
    pub finish: bool,
}

/// A batch that has been made.
#[derive(Debug)]
pub struct BatchOutput {
    /// Its records.
    pub table: Table,
    /// The records that `skip_errors` left out.
    pub skipped: Vec<Error>,
    /// The threads' time that goes with it.
    pub cost: Cost,
    /// From when it was asked for until it was ready.
    pub making: Range<Instant>,
}

/// A batch in the making. Dropping it cancels the work.
pub struct BatchTask {
    _task: Task<()>,
}

/// Makes one job's batches.
pub struct BatchExecutor {
    plan: Arc<JobPlan>,
    pub(crate) records: Records,
    pub(crate) cache: Option<Cache>,
    python: Option<Runner>,
    pool: Arc<Pool>,
    lane: Arc<Lane>,
    advice: Vec<String>,
    stage_timeout: Duration,
    batches: AtomicU64,
    /// Once a record has cost a thread, the job gets no more.
    wedged: Arc<OnceLock<Error>>,
}

impl BatchExecutor {
    /// Refuses a job whose windows cannot fit the engine's memory.
    pub fn new(engine: &Engine, plan: Arc<JobPlan>, input: JobData) -> Result<Arc<Self>> {
        static JOBS: AtomicU64 = AtomicU64::new(0);
        let (resources, window_bytes) = (engine.resources, plan.profile.window_bytes);
        if window_bytes > resources.window_memory() {
            let remedy = if plan.inputs[0].read.has_imposed_blocks {
                "compressed shards and row groups are read whole, so rewrite them smaller"
            } else {
                "lower shuffle's buffer_size"
            };
            return Err(Error::pipeline(format!(
                "one window of this data takes {}, which needs a memory budget of {} and has {}; \
                 {remedy}, or raise the worker's --memory or the embedded loader's memory",
                human_bytes(window_bytes),
                human_bytes(
                    (window_bytes as f64 / resources.window_memory().max(1) as f64
                        * resources.memory as f64) as u64
                ),
                human_bytes(resources.memory),
            )));
        }
        let python = python_for(engine, &plan)?;
        let cache = match &input {
            JobData::Files(storage, _) => Cache::new(&plan, &engine.caches, storage)?,
            JobData::Memory(_) => {
                Cache::new(&plan, &engine.caches, &Storage::new(engine.io.clone()))?
            }
        };
        let store = match input {
            JobData::Memory(table) => Store::Memory(table),
            JobData::Files(storage, indexes) => {
                let input = &plan.inputs[0];
                let budget = resources.index_memory() as usize;
                Store::Files(Arc::new(Dataset::new(
                    &input.source,
                    Arc::clone(&input.manifest),
                    &input.fields,
                    storage,
                    indexes,
                    budget,
                )?))
            }
        };
        let (job, windows) = (JOBS.fetch_add(1, Relaxed), Arc::clone(&engine.windows));
        let meter = Meter::new(resources.threads);
        Ok(Arc::new(Self {
            records: Records::new(job, Arc::clone(&plan), store, windows, meter),
            cache,
            python,
            advice: plan.advice(resources.threads),
            lane: Lane::new(!plan.profile.is_local),
            plan,
            pool: Arc::clone(&engine.pool),
            stage_timeout: resources.stage_timeout,
            batches: AtomicU64::new(1),
            wedged: Arc::default(),
        }))
    }

    /// The job's plan.
    pub fn plan(&self) -> &Arc<JobPlan> {
        &self.plan
    }

    /// The plan's [advice](JobPlan::advice).
    pub fn advice(&self) -> &[String] {
        &self.advice
    }

    /// The time that threads have spent on this job.
    pub fn busy(&self) -> Duration {
        self.lane.busy()
    }

    /// Starts on a batch. `done` is called once unless the work is cancelled, from another thread.
    pub fn make(
        self: &Arc<Self>,
        request: BatchRequest,
        done: impl FnOnce(Result<BatchOutput>) + Send + 'static,
    ) -> BatchTask {
        let spawner = Spawner {
            pool: Arc::clone(&self.pool),
            lane: Arc::clone(&self.lane),
            // Urgent batches keep their own order, so that the parts of one finish together.
            priority: self.batches.fetch_add(1, Relaxed) | u64::from(!request.urgent) << 63,
            watch: Arc::new(Watch {
                plan: Arc::clone(&self.plan),
                stage_timeout: self.stage_timeout,
                wedged: Arc::clone(&self.wedged),
                done: Arc::new(Mutex::new(Some(Box::new(done)))),
                progress: Progress::new(),
            }),
        };
        let (maker, inner, start) = (Arc::clone(self), spawner.clone(), Instant::now());
        let task = spawner.spawn(async move {
            let made = AssertUnwindSafe(maker.batch(request, start, &inner)).catch_unwind().await;
            inner
                .watch
                .finish(made.unwrap_or_else(|panic| Err(Error::internal(describe_panic(&*panic)))));
        });
        BatchTask { _task: task }
    }

    async fn batch(
        self: Arc<Self>,
        request: BatchRequest,
        asked: Instant,
        spawner: &Spawner,
    ) -> Result<BatchOutput> {
        let (span, profile) = (request.span, &self.plan.profile);
        if span.len() > profile.batch_size || self.plan.inputs[0].order.is_empty() {
            let positions = span.start..span.end;
            return Err(Error::pipeline(format!(
                "positions {positions:?} are no batch of this job"
            )));
        }
        let count = span.len().div_ceil(profile.part_rows);
        let mut parts = Vec::new();
        if count == 0 {
            parts.push(self.empty_part(span, spawner).await?);
        } else if count == 1 {
            parts.push(self.part(span, self.plan.program.error_limit(), spawner).await?);
        } else {
            let bound = |part: u64| span.start + part * span.len() / count;
            let start = |part: u64| {
                let span = Span { start: bound(part), end: bound(part + 1), ..span };
                let (maker, own) = (Arc::clone(&self), spawner.for_part());
                let limit = self.plan.program.error_limit();
                own.clone().spawn(async move { maker.part(span, limit, &own).await })
            };
            for task in (0..count).map(start).collect::<Vec<_>>() {
                parts.push(task.await?);
            }
        }
        if parts.iter().all(|part| part.table.columns.is_empty())
            && self.plan.program.maps().next().is_some()
        {
            parts.insert(0, self.any_fields(span, spawner).await?);
        }
        let stages = self.stages(span.epoch, self.plan.program.error_limit(), spawner);
        let Part { table, skipped, .. } = stages.collate(parts).await?;
        let table = if request.finish { self.plan.program.finish(table)? } else { table };
        let cost = self.records.meter.take(&self.plan.program, &self.lane);
        Ok(BatchOutput { table, skipped, cost, making: asked..Instant::now() })
    }

    pub(crate) fn stages<'a>(
        &'a self,
        epoch: u64,
        limit: Option<u64>,
        spawner: &'a Spawner,
    ) -> Stages<'a> {
        let (plan, python, progress) = (&self.plan, self.python.as_ref(), &spawner.watch.progress);
        Stages { plan, python, timeout: self.stage_timeout, epoch, progress, limit }
    }

    async fn part(
        self: &Arc<Self>,
        span: Span,
        limit: Option<u64>,
        spawner: &Spawner,
    ) -> Result<Part> {
        let stages = self.stages(span.epoch, limit, spawner);
        let sound = || self.wedged.get().cloned().map_or(Ok(()), Err);
        let meter = &self.records.meter;
        if let Some(cache) = &self.cache {
            sound()?;
            return meter.watch(Wait::Part, cache.part(self, span, stages, spawner)).await;
        }
        let (rows, records) = meter.watch(Wait::Part, self.records.fetch(span, spawner)).await?;
        sound()?;
        stages.run(Phase::All, rows, records).await
    }

    /// A batch with no records still has shapes, which only a real record can show.
    async fn empty_part(self: &Arc<Self>, span: Span, spawner: &Spawner) -> Result<Part> {
        let start = span.start.saturating_sub(1);
        let sample = self.part(Span { start, end: start + 1, ..span }, Some(1), spawner).await?;
        Ok(Part { table: Table::gather(&[&sample.table], &[])?, ..Part::default() })
    }

    /// After a `map`, even the fields are unknown until a record has come through.
    async fn any_fields(self: &Arc<Self>, span: Span, spawner: &Spawner) -> Result<Part> {
        let limit = self.plan.program.error_limit().unwrap_or(0);
        for start in (span.end + 1..).take(limit.min(MAX_SAMPLES) as usize + 1) {
            let part = self.empty_part(Span { start, end: start, ..span }, spawner).await?;
            if !part.table.columns.is_empty() {
                return Ok(part);
            }
        }
        Ok(Part::default())
    }
}

/// Where a plan's functions run. The dispatcher is not trusted to have checked their modules.
fn python_for(engine: &Engine, plan: &JobPlan) -> Result<Option<Runner>> {
    let Some(map) = plan.program.maps().next() else { return Ok(None) };
    let allows = |module: &str| engine.python.get().is_some_and(|python| python.allows(module));
    let refused = plan.job.plan.python_modules().find(|module| !allows(module));
    match (engine.python.get(), refused) {
        (Some(python), None) => Ok(Some(python.clone())),
        (_, module) => Err(Error::access(format!(
            "map: this process may not run Python from {}; name it in the worker's --allow-python",
            module.unwrap_or(&map.function)
        ))),
    }
}

type Done = Box<dyn FnOnce(Result<BatchOutput>) + Send>;

/// Ends a batch: with its result, or with an error if one of its tasks never comes back.
struct Watch {
    plan: Arc<JobPlan>,
    stage_timeout: Duration,
    wedged: Arc<OnceLock<Error>>,
    done: Arc<Mutex<Option<Done>>>,
    progress: Progress,
}

impl Watch {
    fn finish(&self, made: Result<BatchOutput>) {
        let done = self.done.lock().take();
        if let Some(done) = done {
            done(made);
        }
    }
}

impl Watcher for Watch {
    fn stuck(&self) {
        let error = Error::data(format!(
            "a stage did not finish in {:?}, so its thread was given up; remove the record, or \
             raise the worker's --stage-timeout or the embedded loader's timeout",
            self.stage_timeout
        ));
        let record = self.progress.record();
        let error = record.into_iter().fold(error, |error, id| locate(&self.plan, id, error));
        tracing::error!("{error}");
        self.finish(Err(self.wedged.get_or_init(|| error).clone()));
    }
}

/// Starts tasks on behalf of one batch.
#[derive(Clone)]
pub(crate) struct Spawner {
    pool: Arc<Pool>,
    lane: Arc<Lane>,
    priority: u64,
    watch: Arc<Watch>,
}

impl Spawner {
    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        self.pool.spawn(&self.lane, self.priority, self.watch.clone(), future)
    }

    /// The same, with a progress marker of its own.
    pub fn for_part(&self) -> Self {
        let Watch { plan, stage_timeout, wedged, done, .. } = &*self.watch;
        let (plan, wedged, done) = (Arc::clone(plan), Arc::clone(wedged), Arc::clone(done));
        let watch =
            Watch { plan, stage_timeout: *stage_timeout, wedged, done, progress: Progress::new() };
        Self { watch: Arc::new(watch), ..self.clone() }
    }
}
