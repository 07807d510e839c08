//! Runs the per-record stages on part of a batch, and pins every fault on a record.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use forebay_columns::{RowError, Table};
use forebay_formats::Rows;
use forebay_plan::{Error, RecordId, Result};
use forebay_transforms::Context;
use parking_lot::Mutex;

use crate::Plan;

/// Where a part's stages have got to, for naming a record that holds them up.
pub(crate) struct Progress {
    records: Mutex<Vec<RecordId>>,
    row: AtomicUsize,
}

impl Progress {
    pub fn new() -> Self {
        Self { records: Mutex::default(), row: AtomicUsize::new(usize::MAX) }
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
pub(crate) struct Part {
    pub table: Table,
    pub records: Vec<RecordId>,
    pub skipped: Vec<Error>,
}

pub(crate) struct Stages<'a> {
    pub plan: &'a Plan,
    pub epoch: u64,
    pub progress: &'a Progress,
    /// How many bad records may be left out. With `None` the first is an error.
    pub limit: Option<u64>,
}

impl Stages<'_> {
    /// Stages know nothing of skipping: after a bad record they run again without it.
    pub fn run(&self, rows: Rows, mut records: Vec<RecordId>) -> Result<Part> {
        let Rows { mut table, mut faults } = rows;
        let mut skipped = Vec::new();
        loop {
            if !faults.is_empty() {
                faults.sort_by_key(|fault| fault.row);
                skipped.extend(faults.iter().map(|fault| blame(self.plan, &records, fault)));
                let Some(limit) = self.limit else { return Err(skipped.swap_remove(0)) };
                if let Some(error) = skipped.get(limit as usize) {
                    return Err(crate::too_many_skipped(error, limit));
                }
                let is_sound =
                    |row: &usize| faults.binary_search_by_key(row, |fault| fault.row).is_err();
                let sound: Vec<_> =
                    (0..table.rows).filter(is_sound).map(|row| (0, row as u32)).collect();
                table = Table::gather(&[&table], &sound)?;
                records = sound.iter().map(|pick| records[pick.1 as usize]).collect();
            }
            let input =
                if self.limit.is_some() { table.clone() } else { std::mem::take(&mut table) };
            match self.attempt(input, &records) {
                Ok(table) => return Ok(Part { table, records, skipped }),
                Err(fault) if fault.row >= records.len() => {
                    return Err(Error::internal(fault.message));
                }
                Err(fault) => faults = vec![fault],
            }
        }
    }

    fn attempt(&self, table: Table, records: &[RecordId]) -> Result<Table, RowError> {
        records.clone_into(&mut self.progress.records.lock());
        let (seed, progress) = (self.plan.job.seed, &self.progress.row);
        let context = Context { seed, epoch: self.epoch, records, progress };
        let run = || {
            #[cfg(debug_assertions)]
            crate::faults::inject(&context);
            self.plan.program.run(table, &context)
        };
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let row = if records.len() == 1 { 0 } else { progress.load(Relaxed) };
            Err(RowError::new(row, describe_panic(&*panic)))
        })
    }
}

/// Names the file and record of a bad row.
pub(crate) fn blame(plan: &Plan, records: &[RecordId], fault: &RowError) -> Error {
    let error = Error::data(&fault.message);
    records.get(fault.row).into_iter().fold(error, |error, &record| locate(plan, record, error))
}

pub(crate) fn locate(plan: &Plan, record: RecordId, error: Error) -> Error {
    let (shard, number) = plan.order.origin(record);
    error.in_file(&plan.job.manifest.shards[shard].file.url).at_record(number)
}

pub(crate) fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    format!("a stage crashed ({text}); this is a bug in Forebay, so please report it")
}
