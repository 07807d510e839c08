//! Gets one stage's measurements: from the store, or else from whoever measures.

use std::sync::{Arc, atomic::AtomicU64};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_compile::MeasuringPlan;
use forebay_formats::{IndexStore, ScanProgress};
use forebay_plan::{
    Error, Job, Result,
    view::{BadRecords, Measured, Measurement, Values},
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OnceCell, Semaphore};

/// The chunks of one stage that are looked up or waited for at a time.
const MAX_PENDING: usize = 256;

/// Whoever measures records: an engine in this process, or the fleet.
#[async_trait]
pub trait Measurer: Send + Sync {
    /// Gets ready to measure for one stage of `job`. This is not called if the store has it all.
    async fn prepare(&self, job: &Job, plan: &Arc<MeasuringPlan>)
    -> Result<Box<dyn ChunkMeasurer>>;

    /// How many chunks it should be given at a time.
    fn concurrency(&self) -> usize;

    /// How far through the chunks it should begin, from 0 to 1. Ranks that begin apart share the work.
    fn starting_point(&self) -> f64 {
        0.0
    }
}

/// Measures for one stage.
#[async_trait]
pub trait ChunkMeasurer: Send + Sync {
    /// A chunk's measurement in its stored form. `progress` rises to the records that it has passed.
    async fn measure(&self, chunk: usize, progress: Arc<AtomicU64>) -> Result<Bytes>;
}

/// What all stages of one job share.
pub(crate) struct Measuring<'a> {
    pub job: &'a Job,
    pub indexes: &'a IndexStore,
    pub measurer: &'a dyn Measurer,
    pub progress: &'a ScanProgress,
    pub tasks: Semaphore,
}

/// The measurements of one stage on one branch.
pub(crate) struct Measurements<'a> {
    measuring: &'a Measuring<'a>,
    pub plan: Arc<MeasuringPlan>,
    /// It has its checksums once each has been visited.
    pub measured: Measured,
    prepared: OnceCell<Box<dyn ChunkMeasurer>>,
}

/// One chunk's measurement, and its stored form if that has to stay in memory.
struct Fetched {
    chunk: usize,
    measurement: Measurement,
    checksum: u64,
    bytes: Bytes,
}

impl<'a> Measurements<'a> {
    pub fn new(measuring: &'a Measuring<'a>, plan: MeasuringPlan) -> Self {
        let (mut measured, job) = (plan.measured(), measuring.job);
        // The values may come from files that only this team may load, with these rights.
        if job.plan.loads_files() && !job.terms.team.is_empty() {
            measured.recipe =
                forebay_plan::digest(&(&measured.recipe, &job.terms.team, &job.terms.allow));
        }
        Self { measuring, measured, plan: Arc::new(plan), prepared: OnceCell::new() }
    }

    /// Calls `visit` with each chunk's values, in any order, and returns the bad records of all.
    pub async fn visit(
        &mut self,
        mut visit: impl FnMut(usize, Values) -> Result<()> + Send,
    ) -> Result<BadRecords> {
        let (chunks, is_resident) = (&self.plan.chunks, self.plan.input.manifest.resident);
        self.measuring.progress.begin_measuring(chunks.records().len());
        let count = chunks.count();
        let first = (self.measuring.measurer.starting_point() * count as f64) as usize;
        let (mut checksums, mut resident, mut bad) = (vec![0; count], Vec::new(), Vec::new());
        let fetches = stream::iter((first..count).chain(0..first)).map(|chunk| self.fetch(chunk));
        let mut fetches = fetches.buffer_unordered(MAX_PENDING);
        while let Some(Fetched { chunk, measurement, checksum, bytes }) = fetches.try_next().await?
        {
            if self.measured.checksums.get(chunk).is_some_and(|&earlier| earlier != checksum) {
                return Err(self.plan.not_repeatable(chunk));
            }
            checksums[chunk] = checksum;
            if is_resident {
                resident.resize(count, Arc::default());
                resident[chunk] = bytes[..].into();
            }
            if measurement.bad.count > 0 {
                bad.push((chunk, measurement.bad));
            }
            visit(chunk, measurement.values)?;
        }
        drop(fetches);
        (self.measured.checksums, self.measured.resident) = (checksums, resident);
        bad.sort_unstable_by_key(|(chunk, _)| *chunk);
        let mut all = BadRecords::default();
        for (_, own) in bad {
            all.add(own);
        }
        Ok(all)
    }

    async fn fetch(&self, chunk: usize) -> Result<Fetched> {
        let Measuring { indexes, progress, tasks, .. } = self.measuring;
        let numbers = self.plan.chunks.numbers(chunk);
        let records = numbers.end - numbers.start;
        let decode = |bytes: Bytes| {
            let (measurement, checksum) = Measurement::decode(&bytes, records)?;
            Some(Fetched { chunk, measurement, checksum, bytes })
        };
        let key_with = |checksum| self.measured.key(&self.plan.chunks, chunk, checksum);
        let known_checksum = self.measured.checksums.get(chunk).copied();
        let key = known_checksum.or(self.measured.is_repeatable.then_some(0)).map(key_with);
        let stored = || async {
            match self.measured.resident.get(chunk) {
                Some(bytes) => decode(Bytes::copy_from_slice(bytes)),
                None => decode(indexes.get(key.as_ref()?).await?),
            }
        };
        if let Some(fetched) = stored().await {
            progress.finish_chunk(records, None);
            return Ok(fetched);
        }
        let _task = tasks.acquire().await;
        let counter = progress.begin_chunk();
        let measure = async {
            // The process that held the lock has probably done the work.
            if let Some(fetched) = stored().await {
                return Ok(fetched);
            }
            let prepare = || self.measuring.measurer.prepare(self.measuring.job, &self.plan);
            let bytes = self
                .prepared
                .get_or_try_init(prepare)
                .await?
                .measure(chunk, Arc::clone(&counter))
                .await?;
            let fetched =
                decode(bytes).ok_or_else(|| Error::internal("a measurement cannot be decoded"))?;
            if !self.plan.input.manifest.resident || self.measured.is_repeatable {
                indexes.put(&key_with(fetched.checksum), fetched.bytes.clone()).await;
            }
            Ok::<_, Error>(fetched)
        };
        let fetched = match &key {
            Some(key) => indexes.exclusively(key, &counter, measure).await?,
            None => measure.await?,
        };
        progress.finish_chunk(records, Some(&counter));
        Ok(fetched)
    }
}
