//! Turns readers' pipelines into jobs, doing the work once for ranks that ask together.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use forebay_cores::dispatcher::{PipelineKey, PlannedJob, RequiredCode};
use forebay_formats::{IndexStore, ScanProgress};
use forebay_open::{Found, Grants, Indexer};
use forebay_plan::{Branch, Error, ErrorKind, ListingMark, Manifest, Plan, Result, ServiceTerms};
use forebay_proto::v1::{self, TaskKind};
use forebay_storage::Storage;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    measuring::FleetMeasurer,
    run_blocking,
    tasks::{FleetScanner, TaskQueue},
    teams::Team,
};

/// The most different pipelines that are opened at once. The readers of others ask again.
const MAX_OPENINGS: usize = 64;

/// A reader's `Open`, parsed.
pub(crate) struct OpenRequest {
    pub message: v1::Open,
    /// In this reader's own spelling.
    pub plan: Plan,
    pub key: PipelineKey,
    pub code: Arc<RequiredCode>,
    /// `None` for the service's own token.
    pub team: Option<Arc<Team>>,
}

impl OpenRequest {
    /// This takes time in proportion to the pipeline's text.
    pub fn parse(message: v1::Open, team: Option<Arc<Team>>) -> Result<Self> {
        let plan = Plan::from_toml(&message.pipeline)?;
        let code = Arc::new(RequiredCode::new(&plan, &message));
        let mut key = PipelineKey::new(&plan, message.seed).with_code(&code);
        if let Some(team) = &team {
            team.check_python(&plan)?;
            key = key.with_team(team.name());
        }
        Ok(Self { message, plan, key, code, team })
    }

    /// Its team's name, or nothing.
    pub fn team_name(&self) -> &str {
        self.team.as_ref().map_or("", |team| team.name())
    }

    /// Whether `job` was opened for the same request, under rights that still hold.
    pub fn may_go_on_with(&self, job: &PlannedJob) -> bool {
        let has_rights =
            |team: &Arc<Team>| team.grants.read.to_prefixes() == job.plan.job.terms.allow;
        job.key == self.key && self.team.as_ref().is_none_or(has_rights)
    }

    /// Requests with the same one lead to the same job, if they come together.
    fn opening_key(&self) -> PipelineKey {
        self.key.with_listing(&self.message.listing)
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
    /// That of the request which began it.
    pub code: Arc<RequiredCode>,
}

impl Opening {
    fn underway(request: &OpenRequest, scan: &Arc<ScanProgress>, task_kind: TaskKind) -> Self {
        let (scan, code) = (Arc::clone(scan), Arc::clone(&request.code));
        Self::Underway(OpeningProgress { scan, task_kind, code })
    }
}

pub(crate) struct Opener {
    storage: Storage,
    grants: Grants,
    indexes: IndexStore,
    tasks: Arc<TaskQueue>,
    underway: Mutex<HashMap<PipelineKey, watch::Sender<Opening>>>,
    /// The job that each key last led to, which serves again if its files are unchanged.
    latest_jobs: Mutex<HashMap<PipelineKey, Weak<PlannedJob>>>,
}

impl Opener {
    pub fn new(
        storage: Storage,
        grants: Grants,
        indexes: IndexStore,
        tasks: Arc<TaskQueue>,
    ) -> Self {
        Self {
            storage,
            grants,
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
        if let Some(sender) = underway.get(&request.opening_key()) {
            return sender.subscribe();
        }
        if underway.len() >= MAX_OPENINGS {
            let busy = format!("it is already opening {MAX_OPENINGS} jobs, its limit");
            let (_, receiver) = watch::channel(Opening::Done(Err(Error::unavailable(busy))));
            return receiver;
        }
        let (sender, receiver) =
            watch::channel(Opening::underway(request, &Arc::default(), TaskKind::Scan));
        underway.insert(request.opening_key(), sender.clone());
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
        let key = request.opening_key();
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
        let OpenRequest { message, plan, key, code, team } = request;
        let grants = team.as_ref().map_or(&self.grants, |team| &team.grants);
        let name_team = |error: Error| match team {
            Some(team) if error.kind() == ErrorKind::Access && error.origin().is_none() => {
                error.context(format_args!("team {} has only its own `allow`", team.name()))
            }
            _ => error,
        };
        forebay_open::check(plan, &[])?;
        let mark = ListingMark::from_text(&message.listing);
        let files = forebay_open::list(plan, &self.storage, grants, mark.as_ref())
            .await
            .map_err(name_team)?;
        let plan = &forebay_open::read_assets(plan, &self.storage, &grants.read)
            .await
            .map_err(name_team)?;
        let latest_job = self.latest_jobs.lock().get(key).and_then(Weak::upgrade);
        if let Some(job) = latest_job
            && request.may_go_on_with(&job)
            && job.plan.job.plan.assets() == plan.assets()
            && job.code.check_agrees_with(code).is_ok()
            && files
                .iter()
                .zip(&job.plan.job.data)
                .all(|(files, data)| files.as_ref().is_none_or(|files| files.gave(&data.manifest)))
        {
            return Ok(job);
        }

        let scan = Arc::default();
        let find = async |(files, branch): (_, Branch)| {
            if let Some(files) = files {
                return Ok(Found::Files(files));
            }
            progress.send_replace(Opening::underway(request, &scan, TaskKind::CountDataset));
            let len = self.tasks.count_dataset(branch.plan.source(), code).await;
            Result::<_>::Ok(Found::Resident(Manifest::of_dataset(
                len.map_err(|error| branch.name_in(error))?,
            )))
        };
        let found = try_join_all(files.into_iter().zip(plan.branches()).map(find)).await?;
        progress.send_replace(Opening::underway(request, &scan, TaskKind::Scan));
        // A reader that opens again may be ahead of the workers that have been running its job.
        let scanner = FleetScanner { queue: &self.tasks, may_refuse: message.job_id.is_empty() };
        let indexer = Indexer {
            storage: &self.storage,
            indexes: &self.indexes,
            scanner: &scanner,
            progress: &scan,
        };
        let mut job = indexer.index(plan.clone(), found, message.seed).await?;
        let allow = grants.read.to_prefixes().filter(|_| plan.loads_files() || team.is_some());
        job.terms =
            ServiceTerms { allow, code: code.trainers_digest(), team: request.team_name().into() };
        let infer = |sample| {
            progress.send_replace(Opening::underway(request, &scan, TaskKind::InferFeatures));
            self.tasks.infer_features(sample)
        };
        forebay_open::fill_in_features(&mut job, infer).await?;
        if !plan.is_plain() {
            progress.send_replace(Opening::underway(request, &scan, TaskKind::Measure));
            let measurer = FleetMeasurer { queue: &self.tasks, code };
            forebay_open::measure(&mut job, &self.indexes, &measurer, &scan).await?;
        }

        let job = Arc::new(PlannedJob::with_code(key.clone(), job, Arc::clone(code))?);
        let mut latest_jobs = self.latest_jobs.lock();
        latest_jobs.retain(|_, job| job.strong_count() > 0);
        latest_jobs.insert(key.clone(), Arc::downgrade(&job));
        Ok(job)
    }
}
