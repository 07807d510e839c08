//! Runs the stages on part of a batch, and pins every fault on a record.

use std::{
    any::Any,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use forebay_columns::{RowError, Table};
use forebay_formats::Rows;
use forebay_plan::{Error, RecordId, Result};
use forebay_transforms::{Context, Fault, Functions, Phase};
use parking_lot::Mutex;

use crate::{
    JobPlan,
    python::{Outcome, Runner},
};

/// Where a part's stages have got to, for naming a record that holds them up.
pub(crate) struct Progress {
    records: Mutex<Vec<RecordId>>,
    row: Arc<AtomicUsize>,
}

impl Progress {
    pub fn new() -> Self {
        Self { records: Mutex::default(), row: Arc::new(usize::MAX.into()) }
    }

    /// The record being worked on, if the stage says or there is only one.
    pub fn record(&self) -> Option<RecordId> {
        match &self.records.lock()[..] {
            [only] => Some(*only),
            records => records.get(self.row.load(Relaxed)).copied(),
        }
    }
}

/// A part that has been through its stages.
#[derive(Default)]
pub(crate) struct Part {
    pub table: Table,
    pub records: Vec<RecordId>,
    pub skipped: Vec<Error>,
}

#[derive(Clone, Copy)]
pub(crate) struct Stages<'a> {
    pub plan: &'a JobPlan,
    /// Where functions run, if the pipeline has any.
    pub python: Option<&'a Runner>,
    pub timeout: Duration,
    pub epoch: u64,
    pub progress: &'a Progress,
    /// How many bad records may be left out. With `None` the first is an error.
    pub limit: Option<u64>,
}

impl Stages<'_> {
    /// Stages know nothing of skipping: after a bad record they run again without it.
    pub async fn run(&self, phase: Phase, rows: Rows, mut records: Vec<RecordId>) -> Result<Part> {
        let Rows { mut table, mut faults } = rows;
        let (mut skipped, mut retried) = (Vec::new(), false);
        let python = self.python.filter(|_| self.plan.program.maps().any(|map| !map.batched));
        loop {
            if !faults.is_empty() {
                faults.sort_by_key(|fault| fault.row);
                for fault in &faults {
                    self.skip(blame(self.plan, &records, fault), &mut skipped)?;
                }
                let is_sound =
                    |row: &usize| faults.binary_search_by_key(row, |fault| fault.row).is_err();
                let sound: Vec<_> =
                    (0..table.rows).filter(is_sound).map(|row| (0, row as u32)).collect();
                table = Table::gather(&[&table], &sound)?;
                records = sound.iter().map(|pick| records[pick.1 as usize]).collect();
                faults.clear();
            }
            let again = self.limit.is_some() || python.is_some();
            let input = if again { table.clone() } else { std::mem::take(&mut table) };
            let run = |context: &Context, functions: &dyn Functions| {
                #[cfg(debug_assertions)]
                crate::faults::inject(context);
                self.plan.program.run_with(phase, input, context, functions)
            };
            match self.attempt(python, &records, run).await? {
                (Ok(table), _) => return Ok(Part { table, records, skipped }),
                // The process may have been killed for no fault of the record's.
                (Err(_), Outcome::Crashed) if !retried => retried = true,
                (Err(fault), _) if fault.row >= records.len() => {
                    return Err(Error::internal(fault.message));
                }
                (Err(fault), _) => (faults, retried) = (vec![fault], false),
            }
        }
    }

    /// Joins parts into a batch, and runs the stages that take batches.
    pub async fn collate(&self, parts: Vec<Part>) -> Result<Part> {
        let (mut tables, mut batch) = (Vec::new(), Part::default());
        for part in parts {
            tables.push(part.table);
            batch.records.extend(part.records);
            batch.skipped.extend(part.skipped);
        }
        if self.plan.program.maps_batches() {
            forebay_transforms::harmonize(&mut tables);
            let columns = tables.iter_mut().flat_map(|table| &mut table.columns);
            columns.for_each(|(_, column)| forebay_transforms::share_rows(column));
            batch.table = Table::concat(tables)?;
            return self.map_batch(batch).await;
        }
        Ok(Part { table: self.join(tables, &batch.records)?, ..batch })
    }

    fn join(&self, tables: Vec<Table>, records: &[RecordId]) -> Result<Table> {
        let table = self.plan.program.collate(tables);
        table.map_err(|fault| blame(self.plan, records, &fault))
    }

    /// A function that fails on a batch does not say which record is bad. That is the first one
    /// on which it fails alone, in the same place.
    async fn map_batch(&self, Part { table, records, mut skipped }: Part) -> Result<Part> {
        let attempt = async |rows: Vec<u32>| {
            let picks: Vec<_> = rows.iter().map(|&row| (0, row)).collect();
            let ids: Vec<_> = rows.iter().map(|&row| records[row as usize]).collect();
            let batch = self.join(vec![Table::gather(&[&table], &picks)?], &ids)?;
            let run = |context: &Context, functions: &dyn Functions| {
                self.plan.program.map_batch(batch, context, functions)
            };
            self.attempt(self.python, &ids, run).await
        };
        let (mut rows, mut tried, mut retried) = (Vec::from_iter(0..table.rows as u32), 0, false);
        loop {
            let (fault, outcome) = match attempt(rows.clone()).await? {
                (Ok(table), _) => return Ok(Part { table, records: Vec::new(), skipped }),
                (Err(_), Outcome::Crashed) if !std::mem::replace(&mut retried, true) => continue,
                (Err(fault), outcome) => (fault, outcome),
            };
            let mut culprit = None;
            while outcome != Outcome::Hung && culprit.is_none() && tried < rows.len() {
                match attempt(vec![rows[tried]]).await {
                    Ok((Err(own), _)) if frames(&own).eq(frames(&fault)) => culprit = Some(own),
                    _ => tried += 1,
                }
            }
            let Some(own) = culprit else {
                let Some(&first) = rows.first() else {
                    let cause = "on a batch whose records were all skipped, which the function \
                                 has to accept";
                    return Err(Error::data(fault.message).context(cause));
                };
                let error = blame(self.plan, &records, &RowError { row: first as usize, ..fault });
                return Err(error.context("in the batch that begins here"));
            };
            let row = rows.remove(tried) as usize;
            self.skip(blame(self.plan, &records, &RowError { row, ..own }), &mut skipped)?;
        }
    }

    fn skip(&self, error: Error, skipped: &mut Vec<Error>) -> Result<()> {
        match self.limit {
            None => return Err(error),
            Some(limit) if skipped.len() as u64 >= limit => {
                return Err(crate::too_many_skipped(&error, limit));
            }
            Some(_) => skipped.push(error),
        }
        Ok(())
    }

    async fn attempt(
        &self,
        python: Option<&Runner>,
        records: &[RecordId],
        run: impl FnOnce(&Context, &dyn Functions) -> Result<Table, Fault>,
    ) -> Result<(Result<Table, RowError>, Outcome)> {
        let lease = match python {
            Some(python) => {
                // Each attempt gets the whole of the stage timeout.
                yield_now().await;
                Some(python.lease(self.timeout, &self.progress.row).await?)
            }
            None => None,
        };
        records.clone_into(&mut self.progress.records.lock());
        let (seed, progress) = (self.plan.job.seed, &*self.progress.row);
        let context = Context { seed, epoch: self.epoch, records, progress };
        let functions = lease.as_ref().map_or(&() as &dyn Functions, |lease| lease);
        let result = match catch_unwind(AssertUnwindSafe(|| run(&context, functions))) {
            Ok(Ok(table)) => Ok(table),
            Ok(Err(Fault::Row(fault))) => Err(fault),
            Ok(Err(Fault::Job(error))) => return Err(error),
            Err(panic) => {
                let row = if records.len() == 1 { 0 } else { progress.load(Relaxed) };
                Err(RowError::new(row, describe_panic(&*panic)))
            }
        };
        Ok((result, lease.map_or(Outcome::Sound, |lease| lease.outcome.get())))
    }
}

/// The places in a Python traceback.
fn frames(fault: &RowError) -> impl Iterator<Item = &str> {
    fault.message.lines().filter(|line| line.starts_with("  File "))
}

/// Hands the thread back to the pool for a moment.
pub(crate) async fn yield_now() {
    let mut yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Names the file and record of a bad row.
pub(crate) fn blame(plan: &JobPlan, records: &[RecordId], fault: &RowError) -> Error {
    let error = Error::data(&fault.message);
    records.get(fault.row).into_iter().fold(error, |error, &record| locate(plan, record, error))
}

pub(crate) fn locate(plan: &JobPlan, record: RecordId, error: Error) -> Error {
    let (shard, number) = plan.inputs[0].order.origin(record);
    error.in_file(&plan.job.manifest.shards[shard].file.url).at_record(number)
}

pub(crate) fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    format!("a stage crashed ({text}); this is a bug in Forebay, so please report it")
}
