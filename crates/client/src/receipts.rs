//! What the batches from workers tell about the service and the network.

use std::time::{Duration, Instant};

use forebay_columns::Table;
use forebay_engine::BatchOutput;
use forebay_plan::MAX_STAGES;
use forebay_proto::v1;
use forebay_transforms::Cost;
use parking_lot::Mutex;

use crate::feed::Supply;

/// Shared by a reader's calls to all workers.
#[derive(Default)]
pub(crate) struct Receipts(Mutex<ReceiptTotals>);

#[derive(Default)]
struct ReceiptTotals {
    /// How many batches are partly here.
    arriving: usize,
    /// Since when at least one has been.
    since: Option<Instant>,
    /// The length of the earlier such stretches.
    receiving: Duration,
    advice: Vec<String>,
}

/// A batch that is partly here, until this is dropped.
pub(crate) struct ArrivingBatch<'a>(&'a Receipts);

impl Receipts {
    pub fn begin(&self) -> ArrivingBatch<'_> {
        let mut totals = self.0.lock();
        totals.arriving += 1;
        totals.since.get_or_insert_with(Instant::now);
        ArrivingBatch(self)
    }

    pub fn keep_advice(&self, header: &v1::BatchHeader) {
        if !header.advice.is_empty() {
            self.0.lock().advice.clone_from(&header.advice);
        }
    }

    pub fn supply(&self) -> Supply {
        let totals = self.0.lock();
        let receiving = totals.receiving + totals.since.map_or(Duration::ZERO, |at| at.elapsed());
        Supply { receiving, advice: totals.advice.clone(), ..Supply::default() }
    }
}

impl Drop for ArrivingBatch<'_> {
    fn drop(&mut self) {
        let totals = &mut *self.0.0.lock();
        totals.arriving -= 1;
        if totals.arriving == 0
            && let Some(since) = totals.since.take()
        {
            totals.receiving += since.elapsed();
        }
    }
}

/// A batch that has just arrived. Clocks differ, so its making is taken to end now.
pub(crate) fn batch_output(header: &v1::BatchHeader, table: Table) -> BatchOutput {
    let skipped = header.skipped.iter().cloned().map(Into::into).collect();
    let cost = header.cost.as_ref().map(|cost| {
        let stages = cost.stage_nanos.iter().take(2 * MAX_STAGES);
        Cost {
            stages: stages.copied().map(Duration::from_nanos).collect(),
            busy: Duration::from_nanos(cost.busy_nanos),
            stalled: Duration::from_nanos(cost.stalled_nanos),
            threads: cost.threads as usize,
        }
    });
    let now = Instant::now();
    let make_time = Duration::try_from_secs_f64(header.make_seconds).unwrap_or_default();
    let start = now.checked_sub(make_time).unwrap_or(now);
    BatchOutput {
        table,
        skipped,
        warnings: header.warnings.clone(),
        input_records: header.input_records.clone().into_iter().collect(),
        cost: cost.unwrap_or_default(),
        making: start..now,
        reservation: None,
    }
}
