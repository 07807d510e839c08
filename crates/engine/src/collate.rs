//! Joins parts into a batch, and runs the stages that take batches.

use std::sync::Arc;

use forebay_columns::{RowError, Table, share_long_rows};
use forebay_compile::JobPlan;
use forebay_plan::{Error, RecordId, Result};
use forebay_transforms::{Context, Functions};

use crate::{
    python::CallFailure,
    stages::{Part, StageRunner, skip},
    task::TaskContext,
};

/// A part, and where its records go.
#[derive(Default)]
pub(crate) struct PlacedPart {
    pub part: Part,
    /// Each record's place in the batch. Empty if the parts simply follow each other.
    pub rows: Vec<u32>,
}

pub(crate) struct Collator {
    pub plan: Arc<JobPlan>,
    /// The first branch's, whose stages from `batch` on are those of all.
    pub stages: StageRunner,
}

impl Collator {
    pub async fn collate(
        &self,
        parts: Vec<PlacedPart>,
        epoch: u64,
        task: &TaskContext,
    ) -> Result<Part> {
        let (mut tables, mut places, mut batch) = (Vec::new(), Vec::new(), Part::default());
        batch.records.reserve(parts.iter().map(|placed| placed.part.records.len()).sum());
        for PlacedPart { part, rows } in parts {
            tables.push(part.table);
            places.extend(rows);
            batch.records.extend(part.records);
            batch.skipped.extend(part.skipped);
        }
        let has_batch_stages = self.plan.program.has_batch_stages();
        let is_of_python = self.stages.python.is_some() && tables.len() > 1;
        if has_batch_stages || is_of_python || !places.is_empty() || self.plan.branches.len() > 1 {
            self.plan.program.align(&mut tables);
            self.check_fields_agree(&tables, &batch.records)?;
        }
        if has_batch_stages || !places.is_empty() {
            for (_, column) in tables.iter_mut().flat_map(|table| &mut table.columns) {
                share_long_rows(column);
            }
        }
        if !places.is_empty() {
            tables = vec![interleave(&tables, &places)?];
        }
        // Only an error or a function needs to know which record each row is.
        let in_order = || {
            let mut placed: Vec<_> = places.iter().zip(&batch.records).collect();
            placed.sort_unstable_by_key(|(place, _)| *place);
            let placed = placed.into_iter().map(|(_, record)| *record);
            if places.is_empty() { batch.records.clone() } else { placed.collect() }
        };
        if !has_batch_stages {
            let table = self.plan.program.collate(tables);
            let table = table.map_err(|fault| self.row_error(&in_order(), &fault))?;
            return Ok(Part { table, records: Vec::new(), skipped: batch.skipped });
        }
        batch.records = in_order();
        batch.table = Table::concat(tables)?;
        self.run_batch_stages(batch, epoch, task).await
    }

    /// What a `map` returns is known only now. `records` are those of all `tables`.
    fn check_fields_agree(&self, tables: &[Table], records: &[RecordId]) -> Result<()> {
        let fields = |table: &'_ Table| -> Vec<_> {
            table
                .columns
                .iter()
                .map(|(name, column)| format!("{name}: {}", column.dtype()))
                .collect()
        };
        let branch_at = |row: usize| &self.plan.inputs[records[row].input as usize].branch;
        let mut filled = tables.iter().filter(|table| table.rows > 0);
        let Some(first) = filled.next() else { return Ok(()) };
        let mut row = first.rows;
        for table in filled {
            let pairs = || first.columns.iter().zip(&table.columns);
            let agrees = first.columns.len() == table.columns.len()
                && pairs().all(|((a, one), (b, other))| a == b && one.dtype() == other.dtype());
            if !agrees && branch_at(0).number != branch_at(row).number {
                return Err(Error::pipeline(format!(
                    "the inputs' fields disagree: {} gives ({}), but {} gives ({}); have each map \
                     return the same fields and types",
                    branch_at(0).label,
                    fields(first).join(", "),
                    branch_at(row).label,
                    fields(table).join(", "),
                )));
            }
            if !agrees {
                let problem = format!(
                    "its fields are ({}), but those of an earlier record are ({}); return the same \
                     ones for all, each with one type",
                    fields(table).join(", "),
                    fields(first).join(", "),
                );
                return Err(self.row_error(records, &RowError::new(row, problem)));
            }
            row += table.rows;
        }
        Ok(())
    }

    fn join(&self, tables: Vec<Table>, records: &[RecordId]) -> Result<Table> {
        self.plan.program.collate(tables).map_err(|fault| self.row_error(records, &fault))
    }

    /// Runs the stages from the first that takes whole batches on.
    ///
    /// A function that fails on a batch does not say which record is bad. That is taken to be the
    /// first record on which it fails alone, at the same lines of code.
    async fn run_batch_stages(&self, batch: Part, epoch: u64, task: &TaskContext) -> Result<Part> {
        let Part { table, records, mut skipped } = batch;
        let attempt = async |rows: Vec<u32>| {
            let ids: Vec<_> = rows.iter().map(|&row| records[row as usize]).collect();
            let rows: Vec<_> = rows.iter().map(|&row| (0, row)).collect();
            let batch = self.join(vec![Table::gather(&[&table], &rows)?], &ids)?;
            let run = |context: &Context, functions: &dyn Functions| {
                self.plan.program.run_batch_stages(batch, context, functions)
            };
            self.stages.attempt(self.stages.python.as_deref(), &ids, epoch, task, run).await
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
            let error = self.row_error(&records, &RowError { row, ..fault });
            skip(error, self.plan.job.plan.error_limit(), &mut skipped)?;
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

/// The rows of all `tables`, in the order of their `places`.
fn interleave(tables: &[Table], places: &[u32]) -> Result<Table> {
    const GAP: (u32, u32) = (u32::MAX, 0);
    let sources: Vec<_> = tables.iter().filter(|table| table.rows > 0).collect();
    let mut picks = vec![GAP; places.iter().max().map_or(0, |&last| last as usize + 1)];
    let mut places = places.iter();
    for (source, table) in (0..).zip(&sources) {
        for (row, &place) in (0..table.rows as u32).zip(&mut places) {
            picks[place as usize] = (source, row);
        }
    }
    // Skipped records leave gaps.
    picks.retain(|&pick| pick != GAP);
    Table::gather(&sources, &picks)
}
