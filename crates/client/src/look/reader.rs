//! Makes the spans that a look asks for, and no others.

use std::sync::Arc;

use forebay_columns::Table;
use forebay_compile::{JobPlan, Reading};
use forebay_engine::{BatchExecutor, BatchOutput, BatchRequest, Engine, Resources};
use forebay_plan::{Error, Result, Schedule, Span};
use futures::channel::oneshot;

use super::session::{ONLY_RANK, Session};
use crate::{LoaderOptions, local_ranks::Share, python, runtime::Runtime, skipped::SkippedRecords};

/// For more records than this, reading as a loader does is cheaper than a read for each.
const FEW_RECORDS: u64 = 4096;
/// The size of a span when a whole epoch is read. It should fit the CPU's cache.
const SPAN_BYTES: u64 = 512 << 10;
/// Decoding or a function may make records far larger than they are stored.
const HEAVY_SPAN_ROWS: u64 = 16;
/// This many spans in flight cover an object store's latency.
const REMOTE_SPANS: usize = 32;

pub(super) struct Reader {
    executor: Arc<BatchExecutor>,
    concurrency: usize,
    // Last, so that the work stops before the threads that it uses.
    _engine: Arc<Engine>,
    _runtime: Runtime,
}

impl Reader {
    /// For about this many records. If they are few, each is read by itself, and nothing ahead.
    pub async fn of_few_records(mut session: Session, records: u64) -> Result<Self> {
        if records <= FEW_RECORDS {
            for input in session.plan.inputs.iter_mut().filter_map(Arc::get_mut) {
                input.read.reading = Reading::Direct;
                input.read.reads_ahead = false;
            }
        }
        Self::start(session, records).await
    }

    /// For a whole epoch, in [`Self::spans`]. Records come as the stages leave them: unpadded, of
    /// any shapes, and with their missing values. Only stages that take whole batches still get batches.
    pub async fn of_all_records(mut session: Session) -> Result<Self> {
        if !session.has_batch_stages() {
            session.plan = JobPlan::for_statistics(session.plan.job)?;
            let (program, profile) = (&session.plan.program, &mut session.plan.profile);
            let row_bytes = profile.input_row_bytes.max(profile.output_row_bytes.unwrap_or(1));
            let mut rows = (SPAN_BYTES / row_bytes).max(1);
            if program.is_heavy() {
                rows = rows.min(HEAVY_SPAN_ROWS);
            }
            (profile.batch_size, profile.part_rows) = (rows, rows);
        }
        Self::start(session, u64::MAX).await
    }

    async fn start(session: Session, records: u64) -> Result<Self> {
        let options = LoaderOptions::new();
        let Share { threads, memory, undivided_memory } = options.resources();
        let threads = records.clamp(1, threads as u64) as usize;
        let resources = Resources { threads, memory, stage_timeout: options.timeout };
        let spill = options.spill_options(ONLY_RANK)?;
        let Session { runtime, pipeline, plan, data, storage } = session;
        let engine = Arc::new(Engine::new(resources, undivided_memory, spill, &runtime.handle));
        python::start(&pipeline, &plan.job.plan, &options, Arc::downgrade(&engine), &storage)
            .await?;
        let mut concurrency = 2 * threads;
        if !plan.profile.is_local && !plan.program.has_batch_stages() {
            concurrency = concurrency.max(REMOTE_SPANS);
        }
        let executor = BatchExecutor::new(&engine, Arc::new(plan), data)?;
        Ok(Self { executor, concurrency, _engine: engine, _runtime: runtime })
    }

    /// How many spans should be in the making at once.
    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// An empty list of bad records, with the pipeline's limit.
    pub fn skipped_records(&self) -> SkippedRecords {
        SkippedRecords::new(self.executor.plan().job.plan.error_limit().unwrap_or(0))
    }

    /// All positions of the first epoch, in the longest spans that this can make.
    pub fn spans(&self, schedule: Schedule) -> impl Iterator<Item = Span> + Send + use<> {
        let rows = self.executor.plan().profile.batch_size;
        let mut left = 0..0;
        std::iter::from_fn(move || {
            if left.is_empty() {
                left = schedule.stretch_from(left.end)?;
            }
            let span = Span { epoch: 0, start: left.start, end: left.end.min(left.start + rows) };
            left.start = span.end;
            Some(span)
        })
    }

    /// What `digest` makes of a span's records, and those that `skip_errors` left out. It runs on
    /// the engine's threads. Dropping the future cancels the work.
    pub async fn make<T: Send + 'static>(
        &self,
        span: Span,
        digest: impl FnOnce(Table) -> T + Send + 'static,
    ) -> Result<(T, Vec<Error>)> {
        let (sender, receiver) = oneshot::channel();
        let done = move |made: Result<BatchOutput>| {
            let _ = sender.send(made.map(|made| (digest(made.table), made.skipped)));
        };
        let _task = self.executor.start(BatchRequest { span, urgent: false, finish: true }, done);
        receiver.await.map_err(|_| Error::internal("a batch was dropped before it was made"))?
    }
}
