//! Runs the per-record stages on a part, and traces every fault to a record.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use forebay_columns::{Dense, RowError, Table, unify_fields};
use forebay_compile::{BranchPlan, InputPlan, too_many_skipped};
use forebay_formats::Rows;
use forebay_plan::{Error, RecordId, Result};
use forebay_transforms::{Context, Fault, Functions, Leg, Phase};

use crate::{
    files::FileLoader,
    python::{BranchPython, CallFailure},
    task::{TaskContext, describe_panic, yield_now},
};

/// The column in which the rows of a view carry their stored numbers. No file can have this name.
pub(crate) const STORED_NUMBER: &str = "\0stored";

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

impl Part {
    /// Whether it has each of the `records` that it was made of.
    pub fn has_each(&self, records: &[RecordId]) -> Vec<bool> {
        let mut own = self.records.iter().peekable();
        records.iter().map(|record| own.next_if(|own| own.is(*record)).is_some()).collect()
    }

    /// For a part from [`StageRunner::run_in_parts`]: whether it has each of this many rows.
    pub fn has_each_row(&self, rows: usize) -> Vec<bool> {
        let mut has_row = vec![false; rows];
        for record in &self.records {
            has_row[record.number as usize] = true;
        }
        has_row
    }

    /// The column [`STORED_NUMBER`] of its records.
    pub fn stored_numbers(&self) -> Dense {
        Dense::copy_of(&self.records.iter().map(|record| record.stored).collect::<Vec<_>>())
    }
}

/// Why one attempt at some stages gave no table.
pub(crate) struct Failure {
    pub fault: RowError,
    /// How the call of a Python function failed, if that is what failed.
    pub call: Option<CallFailure>,
}

/// Runs one branch's stages.
#[derive(Clone)]
pub(crate) struct StageRunner {
    pub branch: Arc<BranchPlan>,
    pub seed: u64,
    /// Its functions and its data set, if it has any.
    pub python: Option<Arc<BranchPython>>,
    pub files: Arc<FileLoader>,
    pub timeout: Duration,
}

impl StageRunner {
    /// Runs per-record stages.
    pub async fn run(
        &self,
        phase: Phase,
        mut fetched: Fetched,
        epoch: u64,
        task: &TaskContext,
    ) -> Result<Part> {
        let is_numbered = take_stored_numbers(&mut fetched.rows.table, &mut fetched.records);
        for leg in self.branch.program.legs(phase) {
            self.run_leg(&leg, &mut fetched, epoch, task).await?;
            if fetched.records.is_empty() {
                fetched.rows.table = self.branch.program.empty_result(phase);
                break;
            }
            if let Some(load) = leg.load {
                let table = std::mem::take(&mut fetched.rows.table);
                let name_row = |row: usize| {
                    let (file, number) = self.branch.origin(fetched.records[row]);
                    format!("for record {number} of {}", forebay_plan::shown_url(&file.url))
                };
                fetched.rows = self.files.load(load, table, task, name_row).await?;
            }
        }
        let Fetched { rows, records, skipped } = fetched;
        let mut part = Part { table: rows.table, records, skipped };
        // The stages after the cache need them too.
        if is_numbered && phase == Phase::BeforeCache {
            part.table.set(STORED_NUMBER, part.stored_numbers());
        }
        Ok(part)
    }

    /// Replaces `fetched` with what a leg makes of it. Stages know nothing of skipping: after a bad
    /// record, they run again without it.
    async fn run_leg(
        &self,
        leg: &Leg<'_>,
        fetched: &mut Fetched,
        epoch: u64,
        task: &TaskContext,
    ) -> Result<()> {
        let program = &self.branch.program;
        let python = self.python.as_deref().filter(|_| leg.calls_python);
        let may_run_again = program.error_limit().is_some() || python.is_some();
        let Fetched { rows, records, skipped } = fetched;
        let mut has_crashed = false;
        loop {
            if !rows.faults.is_empty() {
                for fault in &rows.faults {
                    skip(self.row_error(records, fault), program.error_limit(), skipped)?;
                }
                let valid: Vec<_> = rows.valid_rows().map(|row| (0, row as u32)).collect();
                *records = valid.iter().map(|&(_, row)| records[row as usize]).collect();
                *rows = Rows::valid(Table::gather(&[&rows.table], &valid)?);
            }
            if records.is_empty() {
                return Ok(());
            }
            let input =
                if may_run_again { rows.table.clone() } else { std::mem::take(&mut rows.table) };
            let run = |context: &Context, functions: &dyn Functions| {
                #[cfg(debug_assertions)]
                crate::faults::inject(context);
                program.run_leg(leg, input, context, functions)
            };
            let failure = match self.attempt(python, records, epoch, task, run).await? {
                Ok(table) => {
                    rows.table = table;
                    return Ok(());
                }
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

    /// Takes any number of an input's `rows` through stages that draw nothing, a part at a time. Each
    /// record's `number` is its row, and `first` is the first one's number in the input.
    pub async fn run_in_parts(
        &self,
        phase: Phase,
        input: &InputPlan,
        rows: Rows,
        first: u64,
        task: &TaskContext,
    ) -> Result<Part> {
        let (len, part_rows) = (rows.table.rows as u32, input.part_rows() as u32);
        let record = |row: u32| RecordId {
            input: input.number,
            stored: first + u64::from(row),
            ..RecordId::new(row.into())
        };
        if len <= part_rows {
            return self
                .run(phase, Fetched::new(rows, (0..len).map(record).collect()), 0, task)
                .await;
        }
        let (mut tables, mut all) = (Vec::new(), Part::default());
        for start in (0..len).step_by(part_rows as usize) {
            let own = start..len.min(start + part_rows);
            let mut fetched = Fetched::new(rows.slice(own.clone())?, own.map(record).collect());
            fetched.skipped = all.skipped;
            let part = self.run(phase, fetched, 0, task).await?;
            tables.push(part.table);
            all.records.extend(part.records);
            all.skipped = part.skipped;
            yield_now().await;
        }
        unify_fields(&mut tables);
        Ok(Part { table: Table::concat(tables)?, ..all })
    }

    /// Runs `stages` once. The outer error is the job's, and the inner one a record's.
    pub async fn attempt(
        &self,
        python: Option<&BranchPython>,
        records: &[RecordId],
        epoch: u64,
        task: &TaskContext,
        stages: impl FnOnce(&Context, &dyn Functions) -> Result<Table, Fault>,
    ) -> Result<Result<Table, Failure>> {
        let mut interpreter = None;
        if let Some(python) = python {
            // The thread pool times each run of a task, so this gives the attempt the whole timeout.
            yield_now().await;
            interpreter = Some(python.borrow(self.timeout, &task.row).await?);
        }
        task.set_records(records);
        let context = Context { seed: self.seed, epoch, records, progress: &task.row };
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

    /// Names the file and record of a bad row.
    fn row_error(&self, records: &[RecordId], fault: &RowError) -> Error {
        let error = Error::from(fault.clone());
        match records.get(fault.row) {
            Some(&record) => self.branch.record_error(record, error),
            None => error,
        }
    }
}

/// Adds a bad record to `skipped`, unless the `limit` of `skip_errors` allows no more of them.
pub(crate) fn skip(error: Error, limit: Option<u64>, skipped: &mut Vec<Error>) -> Result<()> {
    match limit {
        None => Err(error),
        Some(limit) if skipped.len() as u64 >= limit => Err(too_many_skipped(&error, limit)),
        Some(_) => {
            skipped.push(error);
            Ok(())
        }
    }
}

/// Moves the stored numbers from a view's rows into their ids. Returns whether there were any.
fn take_stored_numbers(table: &mut Table, records: &mut [RecordId]) -> bool {
    let Some(column) = table.remove(STORED_NUMBER) else { return false };
    for (row, record) in records.iter_mut().enumerate() {
        if let Some((bytes, _)) = column.array(row) {
            record.stored = bytes.try_into().map_or(record.stored, u64::from_le_bytes);
        }
    }
    true
}

impl Failure {
    /// The lines of Python at which it happened, from the outermost call on.
    pub fn frames(&self) -> &[String] {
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
