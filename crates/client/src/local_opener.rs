//! Opens a pipeline's data in this process: lists it, indexes it and measures it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, atomic::AtomicU64},
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_compile::MeasuringPlan;
use forebay_engine::{Engine, JobData, Resources};
use forebay_formats::{IndexStore, ScanProgress, Scanner};
use forebay_open::{ChunkMeasurer, Found, Indexer, Measurer};
use forebay_plan::{Error, Job, Layout, Plan, Result, sources::Format};
use forebay_storage::{Allow, Storage};
use tokio::{runtime::Handle, sync::OnceCell};

use crate::{LoaderOptions, Pipeline, arrays, local_ranks::Share, python};

/// What it takes to open a pipeline's data in this process. Its futures have to run on tokio.
#[doc(hidden)]
#[allow(missing_docs)]
pub struct LocalOpener<'a> {
    pub pipeline: &'a Pipeline,
    pub options: &'a LoaderOptions,
    pub storage: &'a Storage,
    pub scanner: &'a dyn Scanner,
    pub progress: &'a ScanProgress,
}

/// The engine that measures.
pub(crate) enum MeasuringEngine {
    /// That of one rank's loader, whose Python has been started.
    OfLoader(Weak<Engine>, Layout),
    /// One that is started if anything has to be measured.
    OnDemand(OnceCell<Arc<Engine>>),
    /// None: whatever has not been measured before is an error.
    Refused,
}

impl LocalOpener<'_> {
    /// The job of `plan`, which is the pipeline's with absolute paths.
    pub async fn open(&self, plan: Plan) -> Result<Job> {
        let mut job = self.index(plan).await?;
        self.measure(&mut job, MeasuringEngine::OnDemand(OnceCell::new())).await?;
        Ok(job)
    }

    /// The first half of [`Self::open`], after which the fields are known.
    pub(crate) async fn index(&self, plan: Plan) -> Result<Job> {
        let Self { storage, scanner, progress, .. } = *self;
        let plan = forebay_open::read_assets(&plan, storage, &Allow::all()).await?;
        let (indexes, data) = (&self.indexes()?, self.data(&plan)?);
        // Without a mark, a branch can be indexed while the next is still being listed.
        let mut listings = match &self.options.listing {
            None => Vec::new(),
            mark => forebay_open::list_files(&plan, storage, &Allow::all(), mark.as_ref()).await?,
        };
        let mut found = Vec::new();
        for (number, branch) in plan.branches().into_iter().enumerate() {
            found.push(match (data.tables.get(&number), branch.plan.source().dataset()) {
                (Some(table), _) => Found::Resident(arrays::manifest(table)),
                (_, Some(dataset)) => {
                    let made = python::dataset_manifest(self.pipeline, number, dataset, storage);
                    Found::Resident(made.await.map_err(|error| branch.name_in(error))?)
                }
                _ => listings
                    .get_mut(number)
                    .and_then(Option::take)
                    .map_or(Found::Unlisted, Found::Files),
            });
        }
        let mut job = Indexer { storage, indexes, scanner, progress }
            .index(plan, found, self.options.seed)
            .await?;
        let data = &data;
        let infer = |sample| async move {
            forebay_open::infer_features(&sample, storage, Arc::clone(&data.indexes)).await
        };
        forebay_open::fill_in_features(&mut job, infer).await?;
        Ok(job)
    }

    /// The second half.
    pub(crate) async fn measure(&self, job: &mut Job, engine: MeasuringEngine) -> Result<()> {
        let measurer = LocalMeasurer { opener: self, data: self.data(&job.plan)?, engine };
        forebay_open::measure(job, &self.indexes()?, &measurer, self.progress).await
    }

    /// Where the records of `plan` are.
    pub(crate) fn data(&self, plan: &Plan) -> Result<JobData> {
        Ok(job_data(self.pipeline, plan, self.storage, self.indexes()?))
    }

    fn indexes(&self) -> Result<IndexStore> {
        IndexStore::new(self.storage.clone(), self.options.index.as_deref())
    }
}

pub(crate) fn job_data(
    pipeline: &Pipeline,
    plan: &Plan,
    storage: &Storage,
    indexes: IndexStore,
) -> JobData {
    let mut tables = BTreeMap::new();
    if !pipeline.arrays.is_empty() {
        let branches = plan.branches().into_iter().enumerate();
        let resident =
            branches.filter(|(_, branch)| matches!(branch.plan.source().format, Format::Arrays(_)));
        tables.extend(resident.map(|(number, _)| number).zip(pipeline.arrays.iter().cloned()));
    }
    JobData {
        storage: storage.clone(),
        allow: Allow::all(),
        team: String::new(),
        indexes: Arc::new(indexes),
        peers: None,
        tables,
    }
}

struct LocalMeasurer<'a> {
    opener: &'a LocalOpener<'a>,
    data: JobData,
    engine: MeasuringEngine,
}

impl LocalMeasurer<'_> {
    async fn start_engine(&self, plan: &Plan) -> Result<Arc<Engine>> {
        let LocalOpener { pipeline, options, storage, .. } = *self.opener;
        let Share { threads, memory, undivided_memory } = options.resources();
        let resources = Resources { threads, memory, stage_timeout: options.timeout };
        let spill = options.spill_options(Layout { rank: 0, world_size: 1 })?;
        let engine = Arc::new(Engine::new(resources, undivided_memory, spill, &Handle::current()));
        python::start(pipeline, plan, options, Arc::downgrade(&engine), storage).await?;
        Ok(engine)
    }
}

#[async_trait]
impl Measurer for LocalMeasurer<'_> {
    async fn prepare(
        &self,
        job: &Job,
        plan: &Arc<MeasuringPlan>,
    ) -> Result<Box<dyn ChunkMeasurer>> {
        let engine = match &self.engine {
            MeasuringEngine::OfLoader(engine, _) => {
                engine.upgrade().ok_or_else(|| Error::unavailable("the loader is closed"))?
            }
            MeasuringEngine::OnDemand(engine) => {
                Arc::clone(engine.get_or_try_init(|| self.start_engine(&job.plan)).await?)
            }
            MeasuringEngine::Refused => {
                return Err(plan.stage_error(Error::pipeline(
                    "the records have yet to be measured, which may take long",
                )));
            }
        };
        Ok(Box::new(OnEngine(forebay_engine::Measurer::new(
            &engine,
            Arc::clone(plan),
            self.data.clone(),
        )?)))
    }

    fn concurrency(&self) -> usize {
        self.opener.options.resources().threads + 1
    }

    fn starting_point(&self) -> f64 {
        match self.engine {
            MeasuringEngine::OfLoader(_, layout) => layout.rank as f64 / layout.world_size as f64,
            _ => 0.0,
        }
    }
}

struct OnEngine(Arc<forebay_engine::Measurer>);

#[async_trait]
impl ChunkMeasurer for OnEngine {
    async fn measure(&self, chunk: usize, progress: Arc<AtomicU64>) -> Result<Bytes> {
        self.0.measure(chunk, progress).await
    }
}
