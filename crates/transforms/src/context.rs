//! What a stage is given when it is pruned and when it runs, and how it reports a fault.

use std::{
    collections::HashSet,
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use forebay_columns::{Column, RowError, Table};
use forebay_plan::{Draws, Plan, RecordId, StageKey};

/// Stands for a row that `batch`'s mask added. As an index it reads -1.
pub(crate) const FILLER: RecordId = RecordId::new(u64::MAX);

/// Which records a table holds.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    /// The job's seed.
    pub seed: u64,
    /// The epoch.
    pub epoch: u64,
    /// One for each row.
    pub records: &'a [RecordId],
    /// Heavy stages store the row that they are at, so that a panic or a hang can be traced to it.
    pub progress: &'a AtomicUsize,
}

impl Context<'_> {
    pub(crate) fn set_row(&self, row: usize) {
        self.progress.store(row, Relaxed);
    }

    pub(crate) fn draws(&self, key: StageKey, row: usize) -> Draws {
        key.draws(self.seed, self.epoch, self.records[row])
    }
}

/// The fields that later stages, or the batch, need.
pub(crate) type Live = HashSet<String>;

/// [`TableOp::prune`], for a stage that makes the field `made` out of `inputs`.
pub(crate) fn prune_made_field<'a>(
    live: &mut Live,
    made: &str,
    inputs: impl IntoIterator<Item = &'a String>,
) -> bool {
    let needed = live.remove(made);
    if needed {
        live.extend(inputs.into_iter().cloned());
    }
    needed
}

/// Which stage of its pipeline some work belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StageRef {
    pub index: usize,
    /// Its index as the user wrote it, which for an input of `mix` or `concat` is another.
    pub number: usize,
    pub kind: &'static str,
    pub key: StageKey,
}

impl StageRef {
    pub fn new(plan: &Plan, index: usize) -> Self {
        let (number, kind) = (plan.place(index).number, plan.stages()[index].kind());
        Self { index, number, kind, key: plan.stage_key(index) }
    }

    /// Puts the stage's name in front of an error.
    #[cold]
    pub fn annotate(&self, error: RowError) -> RowError {
        let message = format!("{} (stage {}): {}", self.kind, self.number + 1, error.message);
        RowError { message, stage: Some(self.number), ..error }
    }
}

/// A fault in one field of one row.
#[cold]
pub(crate) fn fault(row: usize, field: &str, problem: impl Display) -> RowError {
    RowError::new(row, format!("field {field:?}: {problem}"))
}

/// Takes out a column that the type check promised.
pub(crate) fn take_column(table: &mut Table, field: &str) -> Result<Column, RowError> {
    table.remove(field).ok_or_else(|| fault(0, field, "the record lacks it"))
}

/// Charges the time between laps to stages.
pub(crate) struct Stopwatch<'a> {
    nanos: &'a [Arc<AtomicU64>],
    last: Instant,
}

impl<'a> Stopwatch<'a> {
    pub fn start(nanos: &'a [Arc<AtomicU64>]) -> Self {
        Self { nanos, last: Instant::now() }
    }

    pub fn lap(&mut self, stage: usize) {
        self.lap_shared(stage, std::iter::empty());
    }

    /// Gives other stages their shares of the lap, and `stage` the rest.
    pub fn lap_shared(&mut self, stage: usize, shares: impl Iterator<Item = (usize, f64)>) {
        let now = Instant::now();
        let whole = (now - std::mem::replace(&mut self.last, now)).as_nanos() as u64;
        let mut left = whole;
        for (other, share) in shares {
            let nanos = left.min((whole as f64 * share) as u64);
            self.nanos[other].fetch_add(nanos, Relaxed);
            left -= nanos;
        }
        self.nanos[stage].fetch_add(left, Relaxed);
    }
}
