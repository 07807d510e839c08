//! Makes one job's batches.
//!
//! A batch is cut into parts that fit the CPU's cache. Each part is a task that picks its records,
//! fetches them and runs the per-record stages. The batch's own task then collates the parts.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_task::Task;
use bytes::Bytes;
use forebay_columns::Table;
use forebay_compile::{InputPlan, JobPlan, Selection};
use forebay_memory::{Consumer, Reservation};
use forebay_plan::{Error, ErrorKind, RecordId, Result, Span, Unit};
use forebay_transforms::{Cost, Phase};
use parking_lot::Mutex;

use crate::{
    blocks::value_bytes,
    buckets::Pools,
    collate::{Collator, PlacedPart},
    engine::Engine,
    input::Input,
    meter::Wait,
    peers::{Owners, not_in_job},
    resources::{JobData, JobResources},
    stages::{Part, StageRunner},
    task::{JobContext, TaskContext, catch_panic, yield_now},
    threads::LazyPool,
    view::BranchReader,
};

/// How many records are tried for the fields of a batch whose own were all skipped.
const MAX_SAMPLES: u64 = 1000;
/// A part of a data set should take about this long. A call into Python then costs 1% of it, and
/// slow records still spread over all processes.
const DATASET_PART_TIME: Duration = Duration::from_millis(20);
/// Its most rows until the data set has been timed.
const FIRST_DATASET_PART_ROWS: u64 = 4;

/// A batch to make.
#[derive(Clone, Copy, Debug)]
pub struct BatchRequest {
    /// Its positions.
    pub span: Span,
    /// Whether a trainer needs it next, so that it goes before the job's other batches.
    pub urgent: bool,
    /// Whether to run the closing stages too.
    pub finish: bool,
}

/// A batch, and what it took to make.
#[derive(Debug)]
pub struct BatchOutput {
    /// The records that `skip_errors` left out.
    pub skipped: Vec<Error>,
    /// What the trainer should be told, once, about the job's functions.
    pub warnings: Vec<String>,
    /// Its records.
    pub table: Table,
    /// How many of them each input of the outermost `mix` or `concat` gave, by its place.
    pub input_records: BTreeMap<u32, u64>,
    /// The threads' time that goes with it.
    pub cost: Cost,
    /// From when it was asked for until it was ready.
    pub making: Range<Instant>,
    /// Its room in the engine's memory, if this process made it. Drop this when it is handed on.
    pub reservation: Option<Reservation>,
}

/// A batch that is being made. Dropping this cancels the work.
pub struct BatchTask {
    _task: Task<()>,
}

/// Makes one job's batches.
pub struct BatchExecutor {
    collator: Collator,
    /// One for each of the plan's branches.
    stages: Vec<StageRunner>,
    /// One for each of the plan's inputs.
    inputs: Vec<Input>,
    pools: Option<Pools>,
    resources: Arc<JobResources>,
    context: Arc<JobContext>,
    serving_threads: Arc<LazyPool>,
    advice: Vec<String>,
    batches_started: AtomicU64,
    /// The rows that have been through the stages, if the job has a data set.
    timed_rows: Option<AtomicU64>,
    /// Set once a stage has never given its thread back. The job then gets no more threads.
    stuck: OnceLock<Error>,
}

impl BatchExecutor {
    /// Refuses a job whose windows or blocks the engine has no room for, or whose Python it may not run.
    pub fn new(engine: &Engine, plan: Arc<JobPlan>, data: JobData) -> Result<Arc<Self>> {
        check_window_fits(&plan, engine.admission_memory)?;
        let resources = JobResources::new(engine, data, plan.job.plan.functions())?;
        let stages: Vec<_> =
            plan.branches.iter().map(|branch| resources.stages(branch, plan.job.seed)).collect();
        let owners = Owners(resources.data.peers.clone());
        let (mut readers, mut inputs) = (BTreeMap::new(), Vec::new());
        for input in &plan.inputs {
            let branch = input.branch.number;
            let reader = match readers.entry(branch) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    entry.insert(BranchReader::new(&resources, input, &owners)?)
                }
            };
            inputs.push(Input::new(&resources, input, reader, &stages[branch])?);
        }
        let pools = plan.sampler.buckets().map(|_| {
            let measurements =
                (0..plan.branches.len()).map(|branch| Some(readers.remove(&branch)?.measurements));
            Pools::new(&plan, measurements.collect(), engine.memory())
        });
        if !plan.profile.is_local {
            resources.context.lane.make_eager();
        }
        Ok(Arc::new(Self {
            advice: plan.advice(resources.threads),
            timed_rows: (!plan.job.plan.datasets().is_empty()).then(AtomicU64::default),
            collator: Collator { plan, stages: stages[0].clone() },
            stages,
            inputs,
            pools,
            context: Arc::clone(&resources.context),
            resources,
            serving_threads: Arc::clone(&engine.serving_threads),
            batches_started: AtomicU64::new(0),
            stuck: OnceLock::new(),
        }))
    }

    /// The job's plan.
    pub fn plan(&self) -> &Arc<JobPlan> {
        &self.collator.plan
    }

    /// The plan's [advice](JobPlan::advice).
    pub fn advice(&self) -> &[String] {
        &self.advice
    }

    /// The time that threads have spent on this job.
    pub fn busy(&self) -> Duration {
        self.context.lane.busy() + self.context.side_lane.busy()
    }

    /// A number that changes while this process is unpacking any block of the job.
    pub fn unpacking_progress(&self) -> u64 {
        self.inputs.iter().map(Input::unpacking_progress).sum()
    }

    /// A number that changes while Python gets on with a batch, if only past a record that hangs.
    pub fn python_progress(&self) -> u64 {
        self.stages.iter().filter_map(|stages| Some(stages.python.as_ref()?.calls())).sum()
    }

    /// As the owner of `unit`, reads its records of these numbers for another worker. With no
    /// numbers, it starts to unpack the unit and does not wait for that.
    ///
    /// The work runs on threads of its own, as stages would keep that worker's threads waiting.
    pub fn serve(
        self: &Arc<Self>,
        unit: Unit,
        records: Vec<u64>,
    ) -> impl Future<Output = Result<Bytes>> + use<> {
        let executor = Arc::clone(self);
        let task = TaskContext::beside_batches(&self.context, self.serving_threads.get(), 0);
        task.start(|task| {
            catch_panic(async move {
                let input = executor.inputs.get(unit.input() as usize).ok_or_else(not_in_job)?;
                let rows = input.serve(unit, &records, &task).await?;
                Ok(forebay_spill::rows::to_message(&rows.table, &rows.faults))
            })
        })
    }

    /// Starts on a batch. `done` is called once, from another thread, unless the work is cancelled.
    pub fn start(
        self: &Arc<Self>,
        request: BatchRequest,
        done: impl FnOnce(Result<BatchOutput>) + Send + 'static,
    ) -> BatchTask {
        self.start_boxed(request, Box::new(done))
    }

    /// It is not generic, so that all the code that makes a batch is compiled once.
    fn start_boxed(
        self: &Arc<Self>,
        request: BatchRequest,
        done: Box<dyn FnOnce(Result<BatchOutput>) + Send>,
    ) -> BatchTask {
        let started = Instant::now();
        // A batch ends with its result or with a stuck task, whichever comes first.
        let done = Mutex::new(Some(done));
        let finish = Arc::new(move |result| {
            let done = done.lock().take();
            if let Some(done) = done {
                done(result);
            }
        });
        let on_stuck = {
            // Weak, as the executor owns tasks that outlive this batch.
            let (executor, finish) = (Arc::downgrade(self), Arc::clone(&finish));
            move |record| {
                if let Some(executor) = executor.upgrade() {
                    finish(Err(executor.give_up(record)));
                }
            }
        };
        // Older batches go first, so that the parts of one finish together. The top bit puts all that
        // are not urgent after all that are.
        let age = self.batches_started.fetch_add(1, Relaxed) + 1;
        let priority = if request.urgent { age } else { age | 1 << 63 };
        let executor = Arc::clone(self);
        let task = TaskContext::new(Arc::clone(&self.context), priority, Arc::new(on_stuck));
        let task = task.start(|task| async move {
            let result = catch_panic(executor.make_batch(request, started, &task)).await;
            task.end_read();
            finish(result);
        });
        BatchTask { _task: task }
    }

    async fn make_batch(
        self: &Arc<Self>,
        request: BatchRequest,
        started: Instant,
        task: &TaskContext,
    ) -> Result<BatchOutput> {
        let (span, program) = (request.span, &self.plan().program);
        if !self.plan().is_batch(span) {
            let positions = span.start..span.end;
            return Err(Error::pipeline(format!(
                "positions {positions:?} are no batch of this job"
            )));
        }
        let (mut parts, parts_memory) = self.make_parts(span, task).await?;
        let has_fields = parts.iter().any(|placed| !placed.part.table.columns.is_empty());
        let programs = || self.plan().branches.iter().map(|branch| &branch.program);
        if !has_fields && programs().any(|program| program.learns_fields_from_records()) {
            let part = self.fields_of_later_record(span, task).await?;
            parts.insert(0, PlacedPart { part, rows: Vec::new() });
        }
        let mut input_records = BTreeMap::new();
        for Part { records, .. } in parts.iter().map(|placed| &placed.part) {
            let input = records.first().map(|record| &self.plan().inputs[record.input as usize]);
            if let Some(outer_input) = input.and_then(|input| input.branch.outer_input) {
                *input_records.entry(outer_input).or_default() += records.len() as u64;
            }
        }
        let Part { mut table, skipped, .. } =
            self.collator.collate(parts, span.epoch, task).await?;
        if request.finish {
            table = program.finish(table)?;
        }
        drop(parts_memory);
        task.end_read();
        let reservation = self.context.memory.charge(Consumer::Batches, table.held_bytes() as u64);
        let mut warnings = self.resources.warnings.all();
        warnings.extend(programs().flat_map(|program| program.warnings()));
        Ok(BatchOutput {
            table,
            skipped,
            warnings,
            input_records,
            cost: self.context.meter.take_cost(program.times(), self.busy()),
            making: started..Instant::now(),
            reservation: Some(reservation),
        })
    }

    /// The parts of a batch, in order, and the memory that they take while they wait for each other.
    async fn make_parts(
        self: &Arc<Self>,
        span: Span,
        task: &TaskContext,
    ) -> Result<(Vec<PlacedPart>, Vec<Reservation>)> {
        let part_rows = self.part_rows();
        let mut selections = self.select(span, part_rows).await?;
        if selections.len() <= 1 {
            let placed = match selections.pop() {
                Some(only) => self.make_part(only, task).await?,
                None => PlacedPart { part: self.empty_part(span, task).await?, rows: Vec::new() },
            };
            return Ok((vec![placed], Vec::new()));
        }
        let mut groups = self.group(selections, part_rows);
        if groups.len() == 1 {
            return self.make_group(groups.remove(0), task).await;
        }
        let start = |group| {
            let executor = Arc::clone(self);
            task.spawn(|task| async move { executor.make_group(group, &task).await })
        };
        let (mut parts, mut reservations) = (Vec::new(), Vec::new());
        for group_task in Vec::from_iter(groups.into_iter().map(start)) {
            let (own_parts, own_reservations) = group_task.await?;
            parts.extend(own_parts);
            reservations.extend(own_reservations);
        }
        Ok((parts, reservations))
    }

    /// Shares selections out among tasks. A mixture's small ones share a task, unless each may have
    /// to wait for a store or another worker.
    fn group(&self, selections: Vec<Selection>, part_rows: u64) -> Vec<Vec<Selection>> {
        let may_wait = !self.plan().profile.is_local || self.resources.data.peers.is_some();
        let (mut groups, mut rows) = (Vec::<Vec<Selection>>::new(), 0);
        for selection in selections {
            let len: u64 = selection.positions.iter().map(|run| run.end - run.start).sum();
            rows += len;
            match groups.last_mut() {
                Some(group) if !may_wait && rows <= part_rows => group.push(selection),
                _ => {
                    groups.push(vec![selection]);
                    rows = len;
                }
            }
        }
        groups
    }

    async fn make_group(
        &self,
        selections: Vec<Selection>,
        task: &TaskContext,
    ) -> Result<(Vec<PlacedPart>, Vec<Reservation>)> {
        let (mut parts, mut reservations) = (Vec::new(), Vec::new());
        for selection in selections {
            let mut placed = self.make_part(selection, task).await?;
            let table = &mut placed.part.table;
            if task.job.memory.is_full() {
                // Otherwise it keeps whole blocks alive while it waits for the other parts.
                for (_, column) in &mut table.columns {
                    column.compact();
                }
            }
            task.end_read();
            reservations.push(task.job.memory.charge(Consumer::Batches, value_bytes(table)));
            parts.push(placed);
        }
        Ok((parts, reservations))
    }

    /// The most records in a part. Those of a data set may take microseconds or seconds, so they go
    /// by the time that the stages have taken so far.
    fn part_rows(&self) -> u64 {
        let most = self.plan().profile.part_rows;
        let rows = match self.timed_rows.as_ref().map(|rows| rows.load(Relaxed)) {
            None => most,
            Some(0) => FIRST_DATASET_PART_ROWS.min(most / self.resources.threads as u64),
            Some(rows) => {
                let time = self.plan().program.times().sum();
                (rows as f64 * DATASET_PART_TIME.div_duration_f64(time)) as u64
            }
        };
        rows.clamp(1, most)
    }

    /// Cuts a batch into parts of nearly equal size. No part has records of two inputs.
    async fn select(&self, span: Span, part_rows: u64) -> Result<Vec<Selection>> {
        let plan = self.plan();
        let Some((pools, buckets)) = self.pools.as_ref().zip(plan.sampler.buckets()) else {
            return Ok(plan.select(span, part_rows));
        };
        Ok(plan.select_at(pools.positions_before(buckets, span).await?.into_iter(), part_rows))
    }

    async fn make_part(&self, selection: Selection, task: &TaskContext) -> Result<PlacedPart> {
        self.check_not_stuck()?;
        // A task that samples several records still holds the room of the one before.
        task.end_read();
        let Selection { input, epoch, positions, mut rows } = selection;
        let Input { picker, source, .. } = &self.inputs[input];
        let stages = &self.stages[self.plan().inputs[input].branch.number];
        let picks = picker.pick(epoch, &positions);
        let may_leave_gaps = !rows.is_empty() && stages.branch.program.error_limit().is_some();
        let picked = may_leave_gaps.then(|| picks.records.clone());
        let fetched = self.context.meter.measure(Wait::Records, source.fetch(picks, task)).await?;
        if self.context.lane.is_eager() && !stages.branch.program.loads_files() {
            // A new task that did not have to wait would otherwise overtake all the older ones.
            yield_now().await;
        }
        self.check_not_stuck()?;
        let phase =
            if stages.branch.plan.cache().is_some() { Phase::AfterCache } else { Phase::All };
        let part = stages.run(phase, fetched, epoch, task).await?;
        if let Some(timed_rows) = &self.timed_rows {
            timed_rows.fetch_add(part.records.len() as u64, Relaxed);
        }
        if let Some(picked) = picked {
            let mut is_valid = part.has_each(&picked).into_iter();
            rows.retain(|_| is_valid.next() == Some(true));
        }
        Ok(PlacedPart { part, rows })
    }

    /// A batch with no records still has shapes, which only a real record can show. This is the one
    /// before the span. If it is bad, the shapes are those that the plan knows.
    async fn empty_part(&self, span: Span, task: &TaskContext) -> Result<Part> {
        let start = span.start.saturating_sub(1);
        let sample = self.select(Span { start, end: start + 1, ..span }, 1).await?.remove(0);
        let table = match self.make_part(sample, task).await {
            Ok(placed) => Table::gather(&[&placed.part.table], &[])?,
            // The record belongs to another batch, which reports it.
            Err(error) if error.kind() == ErrorKind::Data && error.record().is_some() => {
                self.check_not_stuck()?;
                self.plan().program.empty_result(Phase::All)
            }
            Err(error) => return Err(error),
        };
        Ok(Part { table, ..Part::default() })
    }

    /// After a `map`, even the fields are unknown until a record has come through.
    async fn fields_of_later_record(&self, span: Span, task: &TaskContext) -> Result<Part> {
        let samples = self.plan().job.plan.error_limit().unwrap_or(0).min(MAX_SAMPLES) + 1;
        for start in span.end + 1..=span.end + samples {
            let part = self.empty_part(Span { start, end: start, ..span }, task).await?;
            if !part.table.columns.is_empty() {
                return Ok(part);
            }
        }
        Ok(Part::default())
    }

    fn check_not_stuck(&self) -> Result<()> {
        match self.stuck.get() {
            Some(error) => Err(error.clone()),
            None => Ok(()),
        }
    }

    /// Fails the job for a task that has held its thread past the timeout.
    fn give_up(&self, record: Option<RecordId>) -> Error {
        let mut error = self.resources.stuck_error();
        if let Some(record) = record {
            error = self.plan().record_error(record, error);
        }
        tracing::error!("{error}");
        self.stuck.get_or_init(|| error).clone()
    }
}

fn check_window_fits(plan: &JobPlan, memory: u64) -> Result<()> {
    let shuffles_whole_blocks =
        |input: &Arc<InputPlan>| input.read.has_imposed_blocks && !input.order.is_interleaved();
    let whole_blocks = plan.inputs.iter().any(shuffles_whole_blocks);
    forebay_memory::check_window(plan.profile.window_bytes, memory, whole_blocks)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::{
        Resources, SpillOptions,
        testing::{IO, no_files, numbers, plan, span, table_of},
    };

    struct Fixture {
        executor: Arc<BatchExecutor>,
        engine: Engine,
    }

    impl Fixture {
        fn new(stages: &str, memory: u64) -> Result<Self> {
            let resources =
                Resources { threads: 2, memory, stage_timeout: Duration::from_secs(60) };
            let engine = Engine::new(resources, memory, SpillOptions::default(), IO.handle());
            let mut plan = Arc::into_inner(plan(stages, &[300], false)).unwrap();
            plan.profile.part_rows = 7;
            let data = JobData { tables: [(0, Arc::new(table_of(0..300)))].into(), ..no_files() };
            Ok(Self { executor: BatchExecutor::new(&engine, Arc::new(plan), data)?, engine })
        }

        fn make(&self, positions: Range<u64>) -> Result<BatchOutput> {
            let (sender, receiver) = mpsc::channel();
            let request = BatchRequest { span: span(positions), urgent: false, finish: true };
            let _task = self.executor.start(request, move |result| sender.send(result).unwrap());
            receiver.recv().unwrap()
        }
    }

    #[test]
    fn parts_join_in_order_and_the_batch_is_charged_until_it_is_handed_on() {
        let fixture = Fixture::new("{ kind = 'shuffle' }, { kind = 'batch', size = 50 }", 1 << 20);
        let fixture = fixture.unwrap();
        let batch = fixture.make(100..150).unwrap();
        let expected = fixture.executor.plan().records(span(100..150));
        assert!(numbers(&batch.table).eq(expected.iter().map(|record| record.number)));

        let charged = || fixture.engine.memory().used_by(Consumer::Batches);
        assert_eq!(charged(), batch.table.held_bytes() as u64);
        drop(batch);
        assert_eq!(charged(), 0);
    }

    #[test]
    fn an_empty_batch_has_its_fields_even_after_a_bad_record() {
        let stages =
            "{ kind = 'cast', field = 'number', dtype = 'uint8' }, { kind = 'batch', size = 4 }";
        let fixture = Fixture::new(stages, 1 << 20).unwrap();
        assert_eq!(fixture.make(299..300).unwrap_err().record(), Some(299));
        for position in [5, 300] {
            let batch = fixture.make(position..position).unwrap();
            assert_eq!(batch.table.values::<u8>("number"), Ok(&[][..]));
        }
    }

    #[test]
    fn a_span_longer_than_a_batch_and_a_window_larger_than_memory_are_refused() {
        let stages = "{ kind = 'shuffle' }, { kind = 'batch', size = 4 }";
        let error = Fixture::new(stages, 1 << 20).unwrap().make(0..5).unwrap_err();
        assert_eq!(error.message(), "positions 0..5 are no batch of this job");
        let error = Fixture::new(stages, 1000).err().unwrap();
        assert!(error.message().contains("lower shuffle's buffer_size"), "{error}");
    }
}
