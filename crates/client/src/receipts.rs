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
pub(crate) struct Receipts(Mutex<State>);

#[derive(Default)]
struct State {
    /// The batches that are partly here, and since when any has been.
    arriving: usize,
    since: Option<Instant>,
    receiving: Duration,
    advice: Vec<String>,
}

/// A batch that is partly here, until this is dropped.
pub(crate) struct Arriving<'a>(&'a Receipts);

impl Receipts {
    pub fn begin(&self) -> Arriving<'_> {
        let mut state = self.0.lock();
        state.arriving += 1;
        state.since.get_or_insert_with(Instant::now);
        Arriving(self)
    }

    pub fn keep_advice(&self, header: &v1::BatchHeader) {
        if !header.advice.is_empty() {
            self.0.lock().advice.clone_from(&header.advice);
        }
    }

    pub fn supply(&self) -> Supply {
        let state = self.0.lock();
        let receiving = state.receiving + state.since.map_or(Duration::ZERO, |at| at.elapsed());
        Supply { receiving, advice: state.advice.clone(), ..Supply::default() }
    }
}

impl Drop for Arriving<'_> {
    fn drop(&mut self) {
        let state = &mut *self.0.0.lock();
        state.arriving -= 1;
        if let Some(since) = state.since.take_if(|_| state.arriving == 0) {
            state.receiving += since.elapsed();
        }
    }
}

/// A batch that has just arrived. Clocks differ, so its making is taken to end now.
pub(crate) fn made(header: &v1::BatchHeader, table: Table) -> BatchOutput {
    let skipped = header.skipped.iter().cloned().map(Into::into).collect();
    let cost = header.cost.as_ref().map(|cost| {
        let stages = cost.stage_nanos.iter().take(MAX_STAGES + 1);
        Cost {
            stages: stages.copied().map(Duration::from_nanos).collect(),
            busy: Duration::from_nanos(cost.busy_nanos),
            stalled: Duration::from_nanos(cost.stalled_nanos),
            threads: cost.threads as usize,
        }
    });
    let (now, took) = (Instant::now(), Duration::try_from_secs_f64(header.make_seconds));
    let start = now.checked_sub(took.unwrap_or_default()).unwrap_or(now);
    BatchOutput {
        table,
        skipped,
        cost: cost.unwrap_or_default(),
        making: start..now,
        reservation: None,
    }
}
