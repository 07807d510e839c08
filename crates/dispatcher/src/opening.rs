//! Turns readers' pipelines into jobs, doing the work once for ranks that ask together.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use forebay_cores::dispatcher::{PipelineKey, PlannedJob};
use forebay_formats::{IndexStore, ScanProgress};
use forebay_open::{Found, Indexer};
use forebay_plan::{Error, Plan, Result};
use forebay_proto::v1::{self, TaskKind};
use forebay_storage::{Allow, Storage};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    measuring::FleetMeasurer,
    run_blocking,
    tasks::{FleetScanner, TaskQueue},
};

/// The most different pipelines that are opened at once. The readers of others ask again.
const MAX_OPENINGS: usize = 64;

/// A reader's `Open`, parsed.
pub(crate) struct OpenRequest {
    pub message: v1::Open,
    /// In this reader's own spelling.
    pub plan: Plan,
    pub key: PipelineKey,
}

impl OpenRequest {
    /// This takes time in proportion to the pipeline's text.
    pub fn parse(message: v1::Open) -> Result<Self> {
        let plan = Plan::from_toml(&message.pipeline)?;
        let key = PipelineKey::new(&plan, message.seed);
        Ok(Self { message, plan, key })
    }
}

/// How far an opening has got.
#[derive(Clone)]
pub(crate) enum Opening {
    Underway(OpeningProgress),
    Done(Result<Arc<PlannedJob>>),
}

#[derive(Clone)]
pub(crate) struct OpeningProgress {
    pub scan: Arc<ScanProgress>,
    /// What it needs of workers now.
    pub task_kind: TaskKind,
}

impl Opening {
    fn underway(scan: &Arc<ScanProgress>, task_kind: TaskKind) -> Self {
        Self::Underway(OpeningProgress { scan: Arc::clone(scan), task_kind })
    }
}

pub(crate) struct Opener {
    storage: Storage,
    allow: Allow,
    indexes: IndexStore,
    tasks: Arc<TaskQueue>,
    underway: Mutex<HashMap<PipelineKey, watch::Sender<Opening>>>,
    /// The job that each key last led to, which serves again if its files are unchanged.
    latest_jobs: Mutex<HashMap<PipelineKey, Weak<PlannedJob>>>,
}

impl Opener {
    pub fn new(storage: Storage, allow: Allow, indexes: IndexStore, tasks: Arc<TaskQueue>) -> Self {
        Self {
            storage,
            allow,
            indexes,
            tasks,
            underway: Mutex::default(),
            latest_jobs: Mutex::default(),
        }
    }

    /// How many openings are under way.
    pub fn underway(&self) -> usize {
        self.underway.lock().len()
    }

    /// Starts or joins an opening. It is abandoned when all its receivers are dropped.
    pub fn open(self: &Arc<Self>, request: &Arc<OpenRequest>) -> watch::Receiver<Opening> {
        let mut underway = self.underway.lock();
        if let Some(sender) = underway.get(&request.key) {
            return sender.subscribe();
        }
        if underway.len() >= MAX_OPENINGS {
            let busy = format!("it is already opening {MAX_OPENINGS} jobs, its limit");
            let (_, receiver) = watch::channel(Opening::Done(Err(Error::unavailable(busy))));
            return receiver;
        }
        let (sender, receiver) = watch::channel(Opening::underway(&Arc::default(), TaskKind::Scan));
        underway.insert(request.key.clone(), sender.clone());
        tokio::spawn(Arc::clone(self).run_opening(Arc::clone(request), sender));
        receiver
    }

    /// Nearly every step of an opening takes time in proportion to the shards, up to a second for a
    /// million. So all of it runs on a thread of its own, where it holds up no heartbeat.
    async fn run_opening(
        self: Arc<Self>,
        request: Arc<OpenRequest>,
        sender: watch::Sender<Opening>,
    ) {
        let key = request.key.clone();
        let opener = Arc::clone(&self);
        let progress = sender.clone();
        let opening = async move {
            tokio::select! {
                result = opener.plan_job(&request, &progress) => result,
                // A reader that joins at this very moment is told to ask again.
                () = progress.closed() => Err(Error::unavailable("the opening was abandoned")),
            }
        };
        let result = run_blocking(|| futures::executor::block_on(opening)).await;
        self.underway.lock().remove(&key);
        sender.send_replace(Opening::Done(result));
    }

    async fn plan_job(
        &self,
        request: &OpenRequest,
        progress: &watch::Sender<Opening>,
    ) -> Result<Arc<PlannedJob>> {
        let OpenRequest { message, plan, key } = request;
        forebay_open::check(plan, &[])?;
        let files = forebay_open::list(plan, &self.storage, &self.allow).await?;
        let plan = &forebay_open::read_assets(plan, &self.storage, &self.allow).await?;
        let latest_job = self.latest_jobs.lock().get(key).and_then(Weak::upgrade);
        if let Some(job) = latest_job
            && job.plan.job.plan.assets() == plan.assets()
            && files.iter().zip(&job.plan.job.data).all(|(files, data)| files.gave(&data.manifest))
        {
            return Ok(job);
        }

        let scan = Arc::default();
        progress.send_replace(Opening::underway(&scan, TaskKind::Scan));
        // A reader that opens again may be ahead of the workers that have been running its job.
        let scanner = FleetScanner { queue: &self.tasks, may_refuse: message.job_id.is_empty() };
        let indexer = Indexer {
            storage: &self.storage,
            indexes: &self.indexes,
            scanner: &scanner,
            progress: &scan,
        };
        let found = files.into_iter().map(Found::Files).collect();
        let mut job = indexer.index(plan.clone(), found, message.seed).await?;
        let infer = |sample| {
            progress.send_replace(Opening::underway(&scan, TaskKind::InferFeatures));
            self.tasks.infer_features(sample)
        };
        forebay_open::fill_in_features(&mut job, infer).await?;
        if !plan.is_plain() {
            progress.send_replace(Opening::underway(&scan, TaskKind::Measure));
            forebay_open::measure(&mut job, &self.indexes, &FleetMeasurer(&self.tasks), &scan)
                .await?;
        }

        let job = Arc::new(PlannedJob::new(key.clone(), job)?);
        let mut latest_jobs = self.latest_jobs.lock();
        latest_jobs.retain(|_, job| job.strong_count() > 0);
        latest_jobs.insert(key.clone(), Arc::downgrade(&job));
        Ok(job)
    }
}
