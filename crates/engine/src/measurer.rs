//! Measures the records that reach one stage, a chunk at a time.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use forebay_compile::{MeasuringPlan, too_many_skipped};
use forebay_condition::Condition;
use forebay_memory::Consumer;
use forebay_plan::{Error, RecordId, Result, stages::Function};
use forebay_transforms::{MeasurementBuilder, Phase};
use futures::{FutureExt, StreamExt, TryStreamExt, channel::mpsc, future::Either, stream};

use crate::{
    Engine, JobData,
    blocks::{BlockReader, SliceReader},
    peers::Owners,
    picks::Picks,
    resources::JobResources,
    source::{Cached, RecordSource},
    stages::{Part, StageRunner},
    task::{TaskContext, catch_panic},
    view::{BranchReader, Scattered},
};

/// The records that one task reads.
const PIECE_BYTES: u64 = 1 << 20;
/// The most tasks for one chunk. More chunks are measured at once than one.
const MAX_PIECES: usize = 8;
/// The records of each chunk of a data set that are measured twice more, under other draws.
const TRIAL_RECORDS: u64 = 32;

/// Measures the records that reach one stage.
pub struct Measurer {
    plan: Arc<MeasuringPlan>,
    resources: Arc<JobResources>,
    reader: Arc<dyn BlockReader>,
    /// The same records behind the branch's cache, if measuring is to fill that.
    cached: Option<Arc<dyn RecordSource>>,
    stages: StageRunner,
    /// A condition that the files' statistics may decide, and what has those.
    shortcut: Option<(Condition, Arc<dyn SliceReader>)>,
}

/// Consecutive records of a chunk.
enum Piece {
    /// The filter is known to keep all of them, or none.
    Decided {
        is_kept: bool,
        records: u64,
    },
    Unread(Range<u64>),
}

impl Measurer {
    /// Refuses a plan whose blocks the engine has no room for, or whose Python it may not run.
    pub fn new(engine: &Engine, plan: Arc<MeasuringPlan>, data: JobData) -> Result<Arc<Self>> {
        let maps = plan.input.branch.program.maps();
        let functions =
            maps.map(|map| Function { name: &map.function, kwargs: &map.kwargs, is_local: false });
        Self::with_resources(&JobResources::new(engine, data, functions)?, plan)
    }

    pub(crate) fn with_resources(
        resources: &Arc<JobResources>,
        plan: Arc<MeasuringPlan>,
    ) -> Result<Arc<Self>> {
        // Each chunk is measured once, so its blocks need no owners.
        let branch = BranchReader::new(resources, &plan.input, &Owners::default())?;
        let (reader, _) = branch.blocks_of(resources, &plan.input, &Owners::default())?;
        let (input, stages) = (&plan.input, resources.stages(&plan.input.branch, 0));
        let mut cached = None;
        if plan.reads_from_cache() {
            let source = Arc::new(Scattered::new(input, &branch.measurements, Arc::clone(&reader)));
            cached = Some(Cached::open(resources, input, source, Arc::clone(&reader), &stages)?);
        }
        Ok(Arc::new(Self {
            reader,
            cached,
            stages,
            shortcut: plan.condition_on_stored_values().map(|condition| (condition, branch.lower)),
            resources: Arc::clone(resources),
            plan,
        }))
    }

    /// A chunk's measurement in its stored form. `progress` rises to the records that it has passed.
    ///
    /// The work runs on the engine's threads. Dropping the future cancels it.
    pub fn measure(
        self: &Arc<Self>,
        chunk: usize,
        progress: Arc<AtomicU64>,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        let (stuck_sender, mut stuck) = mpsc::unbounded::<Option<RecordId>>();
        let on_stuck = Arc::new(move |record| drop(stuck_sender.unbounded_send(record)));
        let (measurer, working) = (Arc::clone(self), Arc::clone(self));
        let task = TaskContext::new(Arc::clone(&self.resources.context), 0, on_stuck);
        let work = task.start(|task| {
            catch_panic(async move { working.measure_chunk(chunk, &progress, &task).await }).boxed()
        });
        async move {
            match futures::future::select(work, stuck.next()).await {
                Either::Left((result, _)) => result,
                Either::Right((None, work)) => work.await,
                Either::Right((Some(record), _)) => {
                    let error = measurer.plan.stage_error(measurer.resources.stuck_error());
                    Err(record.map_or(error.clone(), |own| {
                        measurer.plan.input.branch.record_error(own, error)
                    }))
                }
            }
        }
    }

    async fn measure_chunk(
        self: Arc<Self>,
        chunk: usize,
        progress: &AtomicU64,
        task: &TaskContext,
    ) -> Result<Bytes> {
        if chunk >= self.plan.chunks.count() {
            return Err(Error::internal("there is no such chunk to measure"));
        }
        if self.plan.input.source.dataset().is_some() {
            self.check_draws_do_not_count(chunk, task).await?;
        }
        let start = |piece: Piece| {
            let measurer = Arc::clone(&self);
            task.spawn(|task| {
                catch_panic(async move {
                    let part = match &piece {
                        Piece::Decided { .. } => Part::default(),
                        Piece::Unread(numbers) => {
                            measurer.measure_piece(&measurer.stages, numbers.clone(), &task).await?
                        }
                    };
                    Ok((piece, part))
                })
            })
        };
        let is_local = self.plan.input.read.is_local;
        let at_once =
            if is_local { (self.resources.threads + 1).min(MAX_PIECES) } else { MAX_PIECES };
        let mut pieces = stream::iter(self.pieces(chunk).await?).map(start).buffered(at_once);
        let mut builder = MeasurementBuilder::new(self.plan.stage());
        while let Some((piece, part)) = pieces.try_next().await? {
            let records = match piece {
                Piece::Decided { is_kept, records } => {
                    builder.add_decided(is_kept, records);
                    records
                }
                Piece::Unread(numbers) => {
                    let added = builder.add(
                        &part.has_each_row((numbers.end - numbers.start) as usize),
                        &part.table,
                        &part.skipped,
                    );
                    added.map_err(|error| self.plan.stage_error(error))?;
                    numbers.end - numbers.start
                }
            };
            let limit = self.plan.input.branch.plan.error_limit().unwrap_or(0);
            if let Some(last) = part.skipped.last().filter(|_| builder.bad_count() > limit) {
                return Err(too_many_skipped(last, limit));
            }
            progress.fetch_add(records, Relaxed);
        }
        Ok(builder.finish().encode().into())
    }

    /// A data set may augment its records, but not change what is measured of them.
    async fn check_draws_do_not_count(&self, chunk: usize, task: &TaskContext) -> Result<()> {
        let Range { start, end } = self.plan.chunks.numbers(chunk);
        let numbers = start..end.min(start + TRIAL_RECORDS);
        let other = StageRunner { seed: self.stages.seed + 1, ..self.stages.clone() };
        let first = self.measure_piece(&self.stages, numbers.clone(), task).await?;
        if first.table == self.measure_piece(&other, numbers, task).await?.table {
            return Ok(());
        }
        Err(self.plan.stage_error(Error::pipeline(
            "what it goes by is random in the data set, but records are measured only once; go by \
             a field that is the same in every epoch, or move the augmentation into a later map",
        )))
    }

    async fn pieces(&self, chunk: usize) -> Result<Vec<Piece>> {
        let (chunks, mut pieces) = (&self.plan.chunks, Vec::new());
        let most = match self.cached {
            Some(_) => self.plan.input.part_rows(),
            None => (PIECE_BYTES / self.plan.input.read.row_bytes).clamp(1, 1 << 16),
        };
        for cell in chunks.cells(chunk) {
            let mut numbers = chunks.cell_numbers(cell);
            if let Some(is_kept) = self.decide(numbers.clone()).await? {
                pieces.push(Piece::Decided { is_kept, records: numbers.end - numbers.start });
                continue;
            }
            while !numbers.is_empty() {
                if let Some(Piece::Unread(last)) = pieces.last_mut()
                    && last.end - last.start < most
                {
                    last.end = numbers.end.min(last.start + most);
                    numbers.start = last.end;
                } else {
                    pieces.push(Piece::Unread(numbers.start..numbers.start));
                }
            }
        }
        Ok(pieces)
    }

    /// Whether the filter keeps all of a cell's records or none, if their statistics tell.
    async fn decide(&self, numbers: Range<u64>) -> Result<Option<bool>> {
        let shortcut = self.shortcut.as_ref().filter(|_| self.plan.input.read.has_imposed_blocks);
        let Some(((condition, reader), block)) =
            shortcut.zip(self.plan.chunks.records().blocks(numbers).next())
        else {
            return Ok(None);
        };
        let statistics = reader.statistics(&block).await?;
        Ok(condition
            .decide(&|field| Some(statistics.iter().find(|(name, _)| name == field)?.1.clone())))
    }

    async fn measure_piece(
        &self,
        stages: &StageRunner,
        numbers: Range<u64>,
        task: &TaskContext,
    ) -> Result<Part> {
        if let Some(cached) = &self.cached {
            let picks = Picks::of_numbers(self.plan.input.number, numbers.clone());
            let fetched = cached.fetch(picks, task).await?;
            let mut part = stages.run(Phase::AfterCache, fetched, 0, task).await?;
            for record in &mut part.records {
                record.number -= numbers.start;
            }
            return Ok(part);
        }
        let blocks: Vec<_> = self.plan.chunks.records().blocks(numbers.clone()).collect();
        // A batch that waits for this measurement may hold the room that a read would wait for.
        let _reading =
            task.job.memory.charge(Consumer::Windows, self.reader.read_size(&blocks, task).await?);
        let rows = self.reader.read(&blocks, task).await?;
        stages.run_in_parts(Phase::All, &self.plan.input, rows, numbers.start, task).await
    }
}
