//! Feeds a loader from an engine in its own process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use forebay_engine::{
    Engine, Input, KERNEL_VERSION, Made, Maker, Making, Plan, Python, Request, Resources,
};
use forebay_formats::IndexStore;
use forebay_plan::{Error, Identity, Job, Result, Schedule};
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
    pipeline: Pipeline,
    options: &LoaderOptions,
    storage: &Storage,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<(Job, Input)> {
    let (Pipeline { definition, arrays, .. }, seed) = (pipeline, options.seed);
    if let Some(table) = arrays {
        let manifest = crate::arrays::manifest(&table);
        let job = Job { pipeline: definition, manifest, seed, kernel_version: KERNEL_VERSION };
        return Ok((job, Input::Memory(table)));
    }
    let indexes = IndexStore::new(storage.clone(), options.index.as_deref())?;
    let files = forebay_formats::list(storage, &definition.source, &Allow::all()).await?;
    let job =
        forebay_engine::open(definition, files, seed, storage, &indexes, storage, progress).await?;
    Ok((job, Input::Files(storage.clone(), Arc::new(indexes))))
}

/// Runs the pipeline's functions in the trainer's Python, or else in processes of their own.
fn start_python(
    pipeline: &Pipeline,
    engine: &Arc<Engine>,
    storage: &Storage,
) -> impl Future<Output = Result<()>> + use<> {
    let mut modules = Python::needed(&pipeline.definition);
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
    steps: Steps<Made>,
    maker: Option<Result<(Arc<Maker>, Opened)>>,
    making: BTreeMap<u64, Making>,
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
        pipeline: Pipeline,
        options: LoaderOptions,
        steps: Steps<Made>,
        io: &Handle,
        waker: Arc<AtomicWaker>,
    ) -> Self {
        let threads = options.threads.unwrap_or_else(forebay_engine::cpu_quota);
        let memory = options.memory.unwrap_or_else(|| forebay_engine::default_memory(threads));
        // Just short of the loader's own timeout, whose error could not name the record.
        let resources = Resources { threads, memory, stage_timeout: options.timeout.mul_f32(0.9) };
        let (engine, storage) = (Arc::new(Engine::new(resources, io)), Storage::new(io.clone()));
        let layout = steps.schedule().layout();
        let state = State {
            steps,
            maker: None,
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
        let python = start_python(&pipeline, &engine, &storage);
        let (engine, waker) = (Arc::downgrade(&engine), Arc::clone(&shared.waker));
        io.spawn(async move {
            let progress = |done, total| shared.state.lock().indexed = (done, total);
            let opened = open(pipeline, &options, &storage, &progress);
            let maker =
                futures::future::try_join(opened, python).await.and_then(|((job, input), ())| {
                    let plan = Arc::new(Plan::new(job, layout.world_size)?);
                    let manifest = &plan.job.manifest;
                    let opened = Opened {
                        identity: Identity::new(&plan.sequence, manifest, options.seed),
                        classes: manifest.classes.clone(),
                        warnings: plan.warnings(),
                        error_limit: plan.program.error_limit(),
                    };
                    shared.state.lock().steps.set_schedule(Schedule::new(
                        &plan.sequence,
                        manifest.records(),
                        layout,
                    ));
                    let engine = engine
                        .upgrade()
                        .ok_or_else(|| Error::unavailable("the loader is closed"))?;
                    Ok((Maker::new(&engine, plan, input)?, opened))
                });
            shared.state.lock().maker = Some(maker);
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
        let Some(Ok((maker, _))) = &state.maker else { return };
        let profile = &maker.plan().profile;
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
                    (Arc::downgrade(self), Request { span, urgent: false, finish: true });
                state
                    .making
                    .insert(id, maker.make(request, move |made| Self::arrive(&shared, id, made)));
            }
        }
    }

    fn arrive(shared: &Weak<Self>, id: u64, made: Result<Made>) {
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
        Some(self.shared.state.lock().maker.as_ref()?.as_ref().ok()?.1.clone())
    }

    fn update(&self, change: &mut dyn FnMut(&mut Steps<Made>)) {
        let state = &mut *self.shared.state.lock();
        change(&mut state.steps);
        self.shared.advance(state);
    }

    fn failure(&self) -> Option<Error> {
        self.shared.state.lock().maker.as_ref()?.as_ref().err().cloned()
    }

    fn progress(&self) -> u64 {
        let state = self.shared.state.lock();
        state.arrivals + state.indexed.0 + self.storage.stats().bytes
    }

    fn supply(&self) -> Supply {
        match &self.shared.state.lock().maker {
            Some(Ok((maker, _))) => Supply { advice: maker.advice().to_vec(), ..Supply::default() },
            _ => Supply::default(),
        }
    }

    fn waiting_for(&self) -> String {
        let state = self.shared.state.lock();
        match (&state.maker, state.indexed) {
            (Some(_), _) => "this process's threads to read and make the next batch".into(),
            (None, (_, 0)) => "the list of files".into(),
            (None, (done, total)) => {
                format!("the first scan of the data: {done} of {total} shards are indexed")
            }
        }
    }
}
