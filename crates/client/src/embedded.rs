//! Feeds a loader from an engine in its own process.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
};

use forebay_compile::{JobPlan, Profile};
use forebay_engine::{
    BatchExecutor, BatchOutput, BatchRequest, BatchTask, Engine, JobData, Resources,
};
use forebay_formats::{LocalScanner, ScanProgress};
use forebay_memory::MemoryPool;
use forebay_plan::{Error, Job, Plan, Result};
use forebay_storage::Storage;
use futures::{future::try_join, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{
    LoaderOptions, Pipeline, Steps,
    feed::{Feed, Opened, Supply},
    local_opener::{LocalOpener, MeasuringEngine},
    local_ranks::Share,
    python,
    runtime::TICK,
};

/// One batch is made while another waits, however little memory there is.
const MIN_DEPTH: usize = 2;

/// A scanner for a process that runs no engine. It has the threads and memory of a default one.
pub fn default_scanner(storage: &Storage) -> LocalScanner {
    let threads = forebay_engine::cpu_quota();
    let pool = MemoryPool::new(forebay_engine::default_memory(threads));
    LocalScanner::new(storage.clone(), threads, pool)
}

struct OpenJob {
    executor: Arc<BatchExecutor>,
    opened: Opened,
}

/// What the loader's thread and the engine's threads both change.
struct Production {
    steps: Steps<BatchOutput>,
    /// `None` while the job is being opened.
    job: Option<Result<OpenJob>>,
    /// The batches in progress, by the id of their step.
    tasks: BTreeMap<u64, BatchTask>,
    arrivals: u64,
    latest_batch_bytes: Option<u64>,
}

struct Shared {
    production: Mutex<Production>,
    scan: ScanProgress,
    resources: Resources,
    waker: Arc<AtomicWaker>,
}

pub(crate) struct Embedded {
    shared: Arc<Shared>,
    storage: Storage,
    shares_python: bool,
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
    ) -> Result<Self> {
        let layout = steps.schedule().layout();
        let spill = options.spill_options(layout)?;
        let Share { threads, memory, undivided_memory } = options.resources();
        // Just short of the loader's own timeout, whose error could not name the record.
        let resources = Resources { threads, memory, stage_timeout: options.timeout.mul_f32(0.9) };
        // A pipeline that runs on one rank must not be refused on several.
        let engine = Arc::new(Engine::new(resources, undivided_memory, spill, io));
        let storage = Storage::new(io.clone());
        let production = Mutex::new(Production {
            steps,
            job: None,
            tasks: BTreeMap::new(),
            arrivals: 0,
            latest_batch_bytes: None,
        });
        let shared = Arc::new(Shared {
            production,
            scan: ScanProgress::default(),
            resources,
            waker: Arc::clone(&waker),
        });
        let feed = Self {
            shared: Arc::clone(&shared),
            storage: storage.clone(),
            shares_python: pipeline.shares_python(),
            _engine: Arc::clone(&engine),
        };

        let scanner = LocalScanner::new(storage.clone(), threads, Arc::clone(engine.memory()))
            .refusing_beyond(engine.room());
        let (pipeline, engine) = (pipeline.clone(), Arc::downgrade(&engine));
        io.spawn(async move {
            let (pipeline, options, storage, scanner) = (&pipeline, &options, &storage, &scanner);
            let opener =
                LocalOpener { pipeline, options, storage, scanner, progress: &shared.scan };
            let opening = async {
                let python = python::start(pipeline, &plan, options, engine.clone(), storage);
                let (mut job, ()) = try_join(opener.index(plan.clone()), python).await?;
                opener.measure(&mut job, MeasuringEngine::OfLoader(engine.clone(), layout)).await?;
                let data = opener.data(&job.plan)?;
                shared.prepare(job, data, options, &engine)
            };
            let job = opening.await;
            shared.production.lock().job = Some(job);
            shared.waker.wake();
        });
        io.spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                waker.wake();
            }
        });
        Ok(feed)
    }
}

impl Shared {
    /// Plans an opened job, and gives the steps their schedule.
    fn prepare(
        &self,
        job: Job,
        data: JobData,
        options: &LoaderOptions,
        engine: &Weak<Engine>,
    ) -> Result<OpenJob> {
        let layout = self.production.lock().steps.schedule().layout();
        let plan = Arc::new(match options.finishes_on_device {
            true => JobPlan::for_device(job, layout.world_size)?,
            false => JobPlan::new(job, layout.world_size)?,
        });
        let opened = Opened {
            job_id: None,
            identity: plan.identity(),
            classes: plan.classes().to_vec(),
            warnings: plan.warnings(),
            lookups: plan.program.lookups().to_vec(),
        };
        self.production.lock().steps.set_schedule(plan.schedule(layout));
        let engine = engine.upgrade().ok_or_else(|| Error::unavailable("the loader is closed"))?;
        Ok(OpenJob { executor: BatchExecutor::new(&engine, plan, data)?, opened })
    }

    /// Cancels the batches that are no longer wanted, and starts those that now are.
    fn advance(self: &Arc<Self>, production: &mut Production) {
        let Some(Ok(OpenJob { executor, .. })) = &production.job else { return };
        let depth = self.depth(production, &executor.plan().profile);
        let wanted = production.steps.credited(depth);
        production.tasks.retain(|id, _| wanted.contains(id));
        for id in wanted {
            if let Entry::Vacant(entry) = production.tasks.entry(id)
                && let Some(span) = production.steps.pending(id)
            {
                let shared = Arc::downgrade(self);
                let request = BatchRequest { span, urgent: false, finish: true };
                entry.insert(executor.start(request, move |made| Self::arrive(&shared, id, made)));
            }
        }
    }

    /// How many batches may be in progress or waiting. Unless the user has fixed that, it is enough
    /// for the trainer's pace and for every thread, as far as the memory allows.
    fn depth(&self, production: &Production, profile: &Profile) -> usize {
        let for_trainer = production.steps.depth();
        if production.steps.is_depth_fixed() {
            return for_trainer;
        }
        let planned_bytes = profile.output_row_bytes.map(|row| row * profile.batch_size);
        let Some(bytes) = production.latest_batch_bytes.or(planned_bytes) else {
            return for_trainer;
        };
        let fitting = (self.resources.batch_memory() / bytes.max(1)) as usize;
        // A batch in progress exists twice: as its parts, and joined.
        let for_threads = (profile.concurrency(self.resources.threads) + 1).min(fitting / 2);
        for_trainer.min(fitting).max(for_threads).max(MIN_DEPTH)
    }

    fn arrive(shared: &Weak<Self>, id: u64, made: Result<BatchOutput>) {
        let Some(shared) = shared.upgrade() else { return };
        let bytes = made.as_ref().map_or(0, |made| made.table.held_bytes());
        let mut production = shared.production.lock();
        production.tasks.remove(&id);
        production.steps.arrive(id, made, bytes);
        production.arrivals += 1;
        production.latest_batch_bytes = Some(bytes as u64);
        drop(production);
        shared.waker.wake();
    }
}

impl Feed for Embedded {
    fn opened(&self) -> Option<Opened> {
        match &self.shared.production.lock().job {
            Some(Ok(job)) => Some(job.opened.clone()),
            _ => None,
        }
    }

    fn update(&self, change: &mut dyn FnMut(&mut Steps<BatchOutput>)) {
        let production = &mut *self.shared.production.lock();
        change(&mut production.steps);
        self.shared.advance(production);
    }

    fn failure(&self) -> Option<Error> {
        match &self.shared.production.lock().job {
            Some(Err(error)) => Some(error.clone()),
            _ => None,
        }
    }

    fn progress(&self) -> u64 {
        let production = self.shared.production.lock();
        let making = match &production.job {
            Some(Ok(job)) => job.executor.unpacking_progress() + job.executor.python_progress(),
            _ => 0,
        };
        let scan = self.shared.scan.counts();
        production.arrivals
            + scan.shards_indexed
            + scan.bytes_scanned
            + scan.records_measured
            + making
            + self.storage.stats().bytes
    }

    fn supply(&self) -> Supply {
        match &self.shared.production.lock().job {
            Some(Ok(job)) => Supply {
                advice: job.executor.advice().to_vec(),
                shares_python: self.shares_python,
                ..Supply::default()
            },
            _ => Supply::default(),
        }
    }

    fn waiting_for(&self) -> String {
        if let Some(cause) = self.storage.waiting_for() {
            return cause;
        }
        match &self.shared.production.lock().job {
            Some(_) => "this process's threads to read and make the next batch".into(),
            None => self.shared.scan.counts().waiting_for(),
        }
    }
}
