//! Runs the stages on a part or a batch, and traces every fault to a record.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use forebay_columns::{RowError, Table};
use forebay_compile::{JobPlan, too_many_skipped};
use forebay_formats::Rows;
use forebay_plan::{Error, RecordId, Result};
use forebay_transforms::{Context, Fault, Functions, Phase};

use crate::{
    python::{CallFailure, Runner},
    task::{TaskContext, describe_panic, yield_now},
};

/// Records on their way into the stages.
pub(crate) struct Fetched {
    pub rows: Rows,
    /// Which record each row is.
    pub records: Vec<RecordId>,
    /// The bad records that the stages before a cache have left out already.
    pub skipped: Vec<Error>,
}

impl Fetched {
    pub fn new(rows: Rows, records: Vec<RecordId>) -> Self {
        debug_assert_eq!(rows.table.rows, records.len());
        Self { rows, records, skipped: Vec::new() }
    }
}

/// Records that have been through the stages.
#[derive(Default)]
pub(crate) struct Part {
    pub table: Table,
    /// Which record each row is.
    pub records: Vec<RecordId>,
    /// The bad records that were left out.
    pub skipped: Vec<Error>,
}

/// Why one attempt at some stages gave no table.
struct Failure {
    fault: RowError,
    /// How the call of a Python function failed, if that is what failed.
    call: Option<CallFailure>,
}

/// Runs one job's stages.
#[derive(Clone)]
pub(crate) struct StageRunner {
    pub plan: Arc<JobPlan>,
    /// Where functions run, if the pipeline has any.
    pub python: Option<Runner>,
    pub timeout: Duration,
}

impl StageRunner {
    /// Runs per-record stages. They know nothing of skipping: after a bad record, they run again
    /// without it.
    pub async fn run(
        &self,
        phase: Phase,
        fetched: Fetched,
        epoch: u64,
        task: &TaskContext,
    ) -> Result<Part> {
        let program = &self.plan.program;
        let maps_records = program.maps().any(|map| !map.batched);
        let python = if maps_records { self.python.as_ref() } else { None };
        let may_run_again = program.error_limit().is_some() || python.is_some();
        let Fetched { mut rows, mut records, mut skipped } = fetched;
        let mut has_crashed = false;
        loop {
            if !rows.faults.is_empty() {
                for fault in &rows.faults {
                    self.skip(self.row_error(&records, fault), &mut skipped)?;
                }
                let valid: Vec<_> = rows.valid_rows().map(|row| (0, row as u32)).collect();
                records = valid.iter().map(|&(_, row)| records[row as usize]).collect();
                rows = Rows::valid(Table::gather(&[&rows.table], &valid)?);
            }
            let input =
                if may_run_again { rows.table.clone() } else { std::mem::take(&mut rows.table) };
            let run = |context: &Context, functions: &dyn Functions| {
                #[cfg(debug_assertions)]
                crate::faults::inject(context);
                program.run_with(phase, input, context, functions)
            };
            let failure = match self.attempt(python, &records, epoch, task, run).await? {
                Ok(table) => return Ok(Part { table, records, skipped }),
                Err(failure) => failure,
            };
            // Python may have been killed for no fault of the record's, so a first crash is forgiven.
            if failure.call == Some(CallFailure::Crashed) && !has_crashed {
                has_crashed = true;
                continue;
            }
            if failure.fault.row >= records.len() {
                return Err(Error::internal(failure.fault.message));
            }
            has_crashed = false;
            rows.faults = vec![failure.fault];
        }
    }

    /// Joins parts into a batch, and runs the stages that take batches.
    pub async fn collate(&self, parts: Vec<Part>, epoch: u64, task: &TaskContext) -> Result<Part> {
        let (mut tables, mut batch) = (Vec::new(), Part::default());
        for part in parts {
            tables.push(part.table);
            batch.records.extend(part.records);
            batch.skipped.extend(part.skipped);
        }
        if !self.plan.program.maps_batches() {
            batch.table = self.join(tables, &batch.records)?;
            return Ok(batch);
        }
        forebay_columns::unify_fields(&mut tables);
        for (_, column) in tables.iter_mut().flat_map(|table| &mut table.columns) {
            forebay_columns::share_long_rows(column);
        }
        batch.table = Table::concat(tables)?;
        self.map_batch(batch, epoch, task).await
    }

    fn join(&self, tables: Vec<Table>, records: &[RecordId]) -> Result<Table> {
        self.plan.program.collate(tables).map_err(|fault| self.row_error(records, &fault))
    }

    /// Runs the stages from the first `map` of batches on.
    ///
    /// A function that fails on a batch does not say which record is bad. That is taken to be the
    /// first record on which it fails alone, at the same lines of code.
    async fn map_batch(&self, batch: Part, epoch: u64, task: &TaskContext) -> Result<Part> {
        let Part { table, records, mut skipped } = batch;
        let attempt = async |rows: Vec<u32>| {
            let ids: Vec<_> = rows.iter().map(|&row| records[row as usize]).collect();
            let rows: Vec<_> = rows.iter().map(|&row| (0, row)).collect();
            let batch = self.join(vec![Table::gather(&[&table], &rows)?], &ids)?;
            let run = |context: &Context, functions: &dyn Functions| {
                self.plan.program.map_batch(batch, context, functions)
            };
            self.attempt(self.python.as_ref(), &ids, epoch, task, run).await
        };
        let mut rows = Vec::from_iter(0..table.rows as u32);
        // The rows before this index are known to be valid.
        let mut cleared = 0;
        let mut has_crashed = false;
        loop {
            let failure = match attempt(rows.clone()).await? {
                Ok(table) => return Ok(Part { table, records: Vec::new(), skipped }),
                Err(failure) => failure,
            };
            if failure.call == Some(CallFailure::Crashed) && !has_crashed {
                has_crashed = true;
                continue;
            }
            // Trying each record of a batch that hangs would take the timeout again for each.
            let may_search = failure.call != Some(CallFailure::TimedOut);
            let mut culprit = None;
            while may_search && culprit.is_none() && cleared < rows.len() {
                match attempt(vec![rows[cleared]]).await {
                    Ok(Err(alone)) if alone.frames() == failure.frames() => {
                        culprit = Some(alone.fault);
                    }
                    _ => cleared += 1,
                }
            }
            let Some(fault) = culprit else {
                return Err(self.batch_error(&records, rows.first().copied(), failure.fault));
            };
            let row = rows.remove(cleared) as usize;
            self.skip(self.row_error(&records, &RowError { row, ..fault }), &mut skipped)?;
        }
    }

    /// Runs `stages` once. The outer error is the job's, and the inner one a record's.
    async fn attempt(
        &self,
        python: Option<&Runner>,
        records: &[RecordId],
        epoch: u64,
        task: &TaskContext,
        stages: impl FnOnce(&Context, &dyn Functions) -> Result<Table, Fault>,
    ) -> Result<Result<Table, Failure>> {
        let mut interpreter = None;
        if let Some(python) = python {
            // The thread pool times each run of a task, so this gives the attempt the whole timeout.
            yield_now().await;
            interpreter = Some(python.borrow_interpreter(self.timeout, &task.row).await?);
        }
        task.set_records(records);
        let context = Context { seed: self.plan.job.seed, epoch, records, progress: &task.row };
        let functions: &dyn Functions = match &interpreter {
            Some(interpreter) => interpreter,
            None => &(),
        };
        let fault = match catch_unwind(AssertUnwindSafe(|| stages(&context, functions))) {
            Ok(Ok(table)) => return Ok(Ok(table)),
            Ok(Err(Fault::Job(error))) => return Err(error),
            Ok(Err(Fault::Row(fault))) => fault,
            Err(panic) => {
                let row = if records.len() == 1 { 0 } else { task.row.load(Relaxed) };
                RowError::new(row, describe_panic(&*panic))
            }
        };
        let call = interpreter.and_then(|interpreter| interpreter.take_failure());
        Ok(Err(Failure { fault, call }))
    }

    /// Adds a bad record to `skipped`, unless the pipeline allows no more of them.
    fn skip(&self, error: Error, skipped: &mut Vec<Error>) -> Result<()> {
        match self.plan.program.error_limit() {
            None => Err(error),
            Some(limit) if skipped.len() as u64 >= limit => Err(too_many_skipped(&error, limit)),
            Some(_) => {
                skipped.push(error);
                Ok(())
            }
        }
    }

    /// Names the file and record of a bad row.
    fn row_error(&self, records: &[RecordId], fault: &RowError) -> Error {
        let error = Error::from(fault.clone());
        match records.get(fault.row) {
            Some(&record) => self.plan.record_error(record, error),
            None => error,
        }
    }

    /// The error for a batch on which a function fails, though it fails on no record alone.
    fn batch_error(&self, records: &[RecordId], first_row: Option<u32>, fault: RowError) -> Error {
        match first_row {
            Some(row) => self
                .row_error(records, &RowError { row: row as usize, ..fault })
                .context("in the batch that begins here"),
            None => self.row_error(&[], &fault).context(
                "on a batch whose records were all skipped, which the function has to accept",
            ),
        }
    }
}

impl Failure {
    /// The lines of Python at which it happened, from the outermost call on.
    fn frames(&self) -> &[String] {
        match &self.call {
            Some(CallFailure::Raised { frames }) => frames,
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;
    use crate::testing::{Harness, plan, table_of};

    /// Casts the records from 250 to 258 of two shards to uint8, which the last three do not fit.
    /// The record 251 is bad in its file.
    fn run(skip_errors: &str) -> Result<Part> {
        let stages =
            format!("{skip_errors} {{ kind = 'cast', field = 'number', dtype = 'uint8' }}");
        let (plan, harness) = (plan(&stages, &[200, 100], false), Harness::new(1 << 20));
        let rows = Rows { table: table_of(250..259), faults: vec![RowError::new(1, "damaged")] };
        let fetched = Fetched::new(rows, (250..259).map(RecordId::new).collect());
        block_on(harness.stages(&plan).run(Phase::All, fetched, 0, &harness.task))
    }

    #[test]
    fn a_bad_record_is_named_by_its_file_and_its_number_there() {
        let error = run("").err().unwrap();
        assert_eq!(error.to_string(), "s3://bucket/1, record 51: damaged");
    }

    #[test]
    fn bad_records_of_the_file_and_of_a_stage_are_skipped() {
        let part = run("{ kind = 'skip_errors' },").unwrap();
        assert_eq!(part.table.values::<u8>("number").unwrap(), [250, 252, 253, 254, 255]);
        assert_eq!(part.records, [250, 252, 253, 254, 255].map(RecordId::new));
        let skipped: Vec<_> = part.skipped.iter().filter_map(Error::record).collect();
        assert_eq!(skipped, [51, 56, 57, 58]);
        assert_eq!([part.skipped[0].stage(), part.skipped[1].stage()], [None, Some(1)]);
    }

    #[test]
    fn the_record_past_the_limit_is_an_error() {
        let error = run("{ kind = 'skip_errors', limit = 2 },").err().unwrap();
        assert_eq!(error.record(), Some(57));
        assert!(error.message().starts_with("more than 2 bad records"), "{error}");
    }
}
