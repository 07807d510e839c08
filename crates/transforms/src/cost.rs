//! What batches take to make.

use std::time::Duration;

/// The threads' time that goes with one or more batches. Batches overlap and share their reads, so
/// each is charged with whatever its job has spent since the one before.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// The time in each stage, as in [`Program::times`](crate::Program::times).
    pub stages: Vec<Duration>,
    /// The time at work: in the stages, and reading.
    pub busy: Duration,
    /// The time idle for want of records.
    pub stalled: Duration,
    /// The threads of the process that made the latest batch.
    pub threads: usize,
}

impl Cost {
    /// Adds a later batch's.
    pub fn add(&mut self, other: &Self) {
        self.stages.resize(self.stages.len().max(other.stages.len()), Duration::ZERO);
        for (total, time) in self.stages.iter_mut().zip(&other.stages) {
            *total = total.saturating_add(*time);
        }
        self.busy = self.busy.saturating_add(other.busy);
        self.stalled = self.stalled.saturating_add(other.stalled);
        self.threads = other.threads;
    }
}
