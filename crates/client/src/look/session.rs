//! A pipeline's data, opened for the length of one look.

use std::{
    pin::pin,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_compile::JobPlan;
use forebay_engine::JobData;
use forebay_formats::{IndexStore, LocalScanner, ScanProgress, Scanner, is_long_scan};
use forebay_plan::{Error, File, Job, Layout, Plan, Result, Schema, Source};
use forebay_storage::Storage;
use forebay_transforms::Program;

use crate::{
    LoaderOptions, LocalOpener, Pipeline, embedded,
    local_opener::{MeasuringEngine, job_data},
    runtime::Runtime,
};

pub(super) const ONLY_RANK: Layout = Layout { rank: 0, world_size: 1 };

const FIRST_NOTICE: Duration = Duration::from_secs(5);
const LATER_NOTICES: Duration = Duration::from_secs(30);

/// Which of the shards that have no index may be scanned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scans {
    Any,
    OnlyShort,
}

pub(super) struct Session {
    pub pipeline: Pipeline,
    pub plan: JobPlan,
    pub data: JobData,
    pub storage: Storage,
    // Last, so that its users stop first.
    pub runtime: Runtime,
}

impl Session {
    /// Lists, indexes and measures the data of `plan`, which is the pipeline's with absolute paths.
    pub async fn open(pipeline: &Pipeline, plan: Plan, scans: Scans) -> Result<Self> {
        let engine = match scans {
            Scans::Any => MeasuringEngine::OnDemand(Default::default()),
            Scans::OnlyShort => MeasuringEngine::Refused,
        };
        Self::reopen(pipeline, open_job(pipeline, plan, scans, Some(engine)).await?)
    }

    /// The fields of a record, unless a `map` decides them. They need no measuring.
    pub async fn planned_schema(
        pipeline: &Pipeline,
        plan: Plan,
        scans: Scans,
    ) -> Result<Option<Schema>> {
        let job = open_job(pipeline, plan, scans, None).await?;
        let schemas: Vec<_> = job.data.iter().map(|data| &data.manifest.schema).collect();
        let branches = job.plan.branches();
        for (branch, schema) in branches.iter().zip(&schemas) {
            if forebay_transforms::fields_need_measuring(&branch.plan, schema)? {
                return Ok(None);
            }
        }
        let programs = Program::compile_branches(&job.plan, &branches, &schemas)?;
        Ok(Some(programs[0].schema().clone()).filter(|schema| !schema.fields.is_empty()))
    }

    /// Takes up the job of an earlier session, with no IO.
    pub fn reopen(pipeline: &Pipeline, job: Job) -> Result<Self> {
        let runtime = Runtime::new()?;
        let storage = Storage::new(runtime.handle.clone());
        let data = job_data(pipeline, &job.plan, &storage, IndexStore::new(storage.clone(), None)?);
        let plan = JobPlan::new(job, 1)?;
        Ok(Self { pipeline: pipeline.clone(), plan, data, storage, runtime })
    }

    /// The fields of a record, unless a `map` decides them.
    pub fn known_schema(&self) -> Option<&Schema> {
        Some(self.plan.program.schema()).filter(|schema| !schema.fields.is_empty())
    }

    pub fn has_batch_stages(&self) -> bool {
        self.plan.program.has_batch_stages()
    }

    pub fn is_batched(&self) -> bool {
        self.plan.job.plan.sequence().batching().is_some()
    }

    /// The field that tells records from the filler of a short batch.
    pub fn mask(&self) -> Option<String> {
        self.plan.job.plan.sequence().batching()?.mask.clone()
    }

    /// Says what the data has that the records will lack.
    pub fn log_warnings(&self) {
        for warning in self.plan.data_warnings() {
            tracing::warn!("{warning}");
        }
    }
}

/// The job of `plan`. Without an `engine`, it is only indexed.
async fn open_job(
    pipeline: &Pipeline,
    plan: Plan,
    scans: Scans,
    engine: Option<MeasuringEngine>,
) -> Result<Job> {
    let (runtime, pipeline) = (Runtime::new()?, pipeline.clone());
    let storage = Storage::new(runtime.handle.clone());
    let opening = runtime.handle.spawn(async move {
        let scanner = &LimitedScanner { inner: embedded::default_scanner(&storage), scans };
        let (options, progress) = (&LoaderOptions::new(), &ScanProgress::default());
        let opener =
            LocalOpener { pipeline: &pipeline, options, storage: &storage, scanner, progress };
        let opening = async {
            let mut job = opener.index(plan).await?;
            if let Some(engine) = engine {
                opener.measure(&mut job, engine).await?;
            }
            Ok(job)
        };
        with_notices(opening, progress).await
    });
    opening.await.map_err(|error| Error::internal(error.to_string()).caused_by(error))?
}

/// Says now and then what a long opening is waiting for.
async fn with_notices<T>(opening: impl Future<Output = T>, progress: &ScanProgress) -> T {
    let (mut opening, mut patience) = (pin!(opening), FIRST_NOTICE);
    loop {
        if let Ok(opened) = tokio::time::timeout(patience, &mut opening).await {
            return opened;
        }
        tracing::warn!("waiting for {}", progress.counts().waiting_for());
        patience = LATER_NOTICES;
    }
}

struct LimitedScanner {
    inner: LocalScanner,
    scans: Scans,
}

#[async_trait]
impl Scanner for LimitedScanner {
    async fn scan(&self, source: &Source, file: &File, progress: Arc<AtomicU64>) -> Result<Bytes> {
        if self.scans == Scans::OnlyShort && is_long_scan(source, file) {
            return Err(Error::pipeline("it has no index yet, and its first scan may take long"));
        }
        self.inner.scan(source, file, progress).await
    }
}
