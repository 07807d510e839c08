//! Feeds a loader from an engine in its own process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use forebay_columns::Table;
use forebay_compile::{JobPlan, KERNEL_VERSION};
use forebay_engine::{
    BatchExecutor, BatchOutput, BatchRequest, BatchTask, Engine, JobData, Python, Resources,
};
use forebay_formats::IndexStore;
use forebay_plan::{Error, Job, Plan, Result};
use forebay_storage::{Allow, Storage};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{
    LoaderOptions, Pipeline, Steps,
    feed::{Feed, Opened, Supply},
    runtime::TICK,
};

/// A pipeline's data, opened in this process.
pub(crate) async fn open(
    plan: Plan,
    arrays: Option<Arc<Table>>,
    options: &LoaderOptions,
    storage: &Storage,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<(Job, JobData)> {
    let seed = options.seed;
    if let Some(table) = arrays {
        let manifest = Arc::new(crate::arrays::manifest(&table));
        let job = Job { plan, manifest, seed, kernel_version: KERNEL_VERSION };
        return Ok((job, JobData::Memory(table)));
    }
    let indexes = IndexStore::new(storage.clone(), options.index.as_deref())?;
    let files = forebay_formats::list(storage, plan.source(), &Allow::all()).await?;
    let job = forebay_open::open(plan, files, seed, storage, &indexes, storage, progress).await?;
    Ok((job, JobData::Files(storage.clone(), Arc::new(indexes))))
}

/// Runs the pipeline's functions in the trainer's Python, or else in processes of their own.
fn start_python(
    pipeline: &Pipeline,
    plan: &Plan,
    engine: &Arc<Engine>,
    storage: &Storage,
) -> impl Future<Output = Result<()>> + use<> {
    let mut modules: Vec<_> = plan.python_modules().map(str::to_owned).collect();
    if let Some(host) = &pipeline.host {
        engine.host_python(Arc::clone(&host.0));
        modules.clear();
    }
    let (engine, storage) = (Arc::downgrade(engine), storage.clone());
    async move {
        let Some(engine) = engine.upgrade().filter(|_| !modules.is_empty()) else { return Ok(()) };
        storage.unblock(move || engine.start_python(Python { interpreter: None, modules })).await?
    }
}

struct State {
    steps: Steps<BatchOutput>,
    executor: Option<Result<(Arc<BatchExecutor>, Opened)>>,
    making: BTreeMap<u64, BatchTask>,
    /// Shards indexed, and all shards.
    indexed: (u64, u64),
    arrivals: u64,
    /// The size of the latest batch.
    batch_bytes: Option<u64>,
}

struct Shared {
    state: Mutex<State>,
    resources: Resources,
    waker: Arc<AtomicWaker>,
}

pub(crate) struct Embedded {
    shared: Arc<Shared>,
    storage: Storage,
    _engine: Arc<Engine>,
}

impl Embedded {
    pub fn start(
        pipeline: &Pipeline,
        plan: Plan,
        options: LoaderOptions,
        steps: Steps<BatchOutput>,
        io: &Handle,
        waker: Arc<AtomicWaker>,
    ) -> Self {
        let crate::local_ranks::Share { threads, memory } = options.resources();
        // Just short of the loader's own timeout, whose error could not name the record.
        let resources = Resources { threads, memory, stage_timeout: options.timeout.mul_f32(0.9) };
        let (engine, storage) = (Arc::new(Engine::new(resources, io)), Storage::new(io.clone()));
        let layout = steps.schedule().layout();
        let state = State {
            steps,
            executor: None,
            making: BTreeMap::new(),
            indexed: (0, 0),
            arrivals: 0,
            batch_bytes: None,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), resources, waker });
        let feed = Self {
            shared: Arc::clone(&shared),
            storage: storage.clone(),
            _engine: Arc::clone(&engine),
        };
        let python = start_python(pipeline, &plan, &engine, &storage);
        let arrays = pipeline.arrays.clone();
        let (engine, waker) = (Arc::downgrade(&engine), Arc::clone(&shared.waker));
        io.spawn(async move {
            let progress = |done, total| shared.state.lock().indexed = (done, total);
            let opened = open(plan, arrays, &options, &storage, &progress);
            let executor =
                futures::future::try_join(opened, python).await.and_then(|((job, input), ())| {
                    let plan = Arc::new(JobPlan::new(job, layout.world_size)?);
                    let manifest = &plan.job.manifest;
                    let opened = Opened {
                        identity: plan.identity(),
                        classes: manifest.classes.clone(),
                        warnings: plan.warnings(),
                        error_limit: plan.program.error_limit(),
                    };
                    shared.state.lock().steps.set_schedule(plan.schedule(layout));
                    let engine = engine
                        .upgrade()
                        .ok_or_else(|| Error::unavailable("the loader is closed"))?;
                    Ok((BatchExecutor::new(&engine, plan, input)?, opened))
                });
            shared.state.lock().executor = Some(executor);
            shared.waker.wake();
        });
        io.spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                waker.wake();
            }
        });
        feed
    }
}

impl Shared {
    /// Cancels the batches that are no longer wanted, and starts those that now are.
    fn advance(self: &Arc<Self>, state: &mut State) {
        let Some(Ok((executor, _))) = &state.executor else { return };
        let profile = &executor.plan().profile;
        let (concurrency, mut depth) =
            (profile.concurrency(self.resources.threads), state.steps.depth());
        if !state.steps.is_depth_fixed() {
            let bytes =
                state.batch_bytes.or(profile.output_row_bytes.map(|row| row * profile.batch_size));
            let room = bytes.map_or(0, |bytes| self.resources.batch_memory() / (2 * bytes).max(1));
            depth = depth.max((concurrency + 1).min(room as usize));
        }
        let wanted = state.steps.credited(depth);
        state.making.retain(|id, _| wanted.contains(id));
        for id in wanted {
            if let Some(span) = state.steps.pending(id).filter(|_| !state.making.contains_key(&id))
            {
                let (shared, request) =
                    (Arc::downgrade(self), BatchRequest { span, urgent: false, finish: true });
                state.making.insert(
                    id,
                    executor.start(request, move |made| Self::arrive(&shared, id, made)),
                );
            }
        }
    }

    fn arrive(shared: &Weak<Self>, id: u64, made: Result<BatchOutput>) {
        let Some(shared) = shared.upgrade() else { return };
        let bytes = made.as_ref().map_or(0, |made| made.table.held_bytes());
        let mut state = shared.state.lock();
        state.making.remove(&id);
        state.steps.arrive(id, made, bytes);
        state.arrivals += 1;
        state.batch_bytes = Some(bytes as u64);
        drop(state);
        shared.waker.wake();
    }
}

impl Feed for Embedded {
    fn opened(&self) -> Option<Opened> {
        Some(self.shared.state.lock().executor.as_ref()?.as_ref().ok()?.1.clone())
    }

    fn update(&self, change: &mut dyn FnMut(&mut Steps<BatchOutput>)) {
        let state = &mut *self.shared.state.lock();
        change(&mut state.steps);
        self.shared.advance(state);
    }

    fn failure(&self) -> Option<Error> {
        self.shared.state.lock().executor.as_ref()?.as_ref().err().cloned()
    }

    fn progress(&self) -> u64 {
        let state = self.shared.state.lock();
        state.arrivals + state.indexed.0 + self.storage.stats().bytes
    }

    fn supply(&self) -> Supply {
        match &self.shared.state.lock().executor {
            Some(Ok((executor, _))) => {
                Supply { advice: executor.advice().to_vec(), ..Supply::default() }
            }
            _ => Supply::default(),
        }
    }

    fn waiting_for(&self) -> String {
        let state = self.shared.state.lock();
        match (&state.executor, state.indexed) {
            (Some(_), _) => "this process's threads to read and make the next batch".into(),
            (None, (_, 0)) => "the list of files".into(),
            (None, (done, total)) => {
                format!("the first scan of the data: {done} of {total} shards are indexed")
            }
        }
    }
}
