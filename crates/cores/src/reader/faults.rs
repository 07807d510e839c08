//! What a reader does about a batch that a worker could not make, and about workers that hold it up.
//!
//! A bad record fails alike everywhere. A missing key or mount may be one worker's own, so the batch
//! is tried on the others, and the loop gets the error only if they all meet it. If one of them
//! makes the batch, the dispatcher hears which workers could not, and sets those aside.

use std::time::{Duration, Instant};

use forebay_plan::{Error, ErrorKind};
use forebay_proto::v1::{self, read_request};

use super::{ReaderCore, is_storage_error, workers::KnownWorker};

/// The pause before a batch that met a storage outage is tried again.
const STORAGE_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Python and `load_file` read what no listing has checked, so any error may be one worker's own.
/// But a record may also hang Python, so this many tries have to do.
const HOST_TRIES: usize = 3;
const MAX_ROUNDS: usize = 8;

impl<B> ReaderCore<B> {
    pub(super) fn handle_failed_batch(
        &mut self,
        now: Instant,
        worker_id: u64,
        id: u64,
        error: Error,
    ) {
        let fleet = self.fleet_size();
        let tries = self.tries_for(&error, fleet);
        // The first worker to find a restarted dispatcher does not speak for the fleet.
        let awaits_others = self.tries_for(&error, self.session.expected_workers(now)) > tries;
        let is_outage = error.kind() == ErrorKind::Unavailable || awaits_others;
        let Some(batch) = self.pending.get_mut(&id) else { return };
        batch.faults.insert(worker_id, error.clone());
        batch.failures += 1;
        let counts = |id: &&u64| {
            let is_draining = self.workers.get(**id).is_some_and(KnownWorker::is_draining);
            !is_draining && !self.session.fleet.set_aside.contains(id)
        };
        // Without the dispatcher, the reader may know too few workers to get through them all.
        let is_final = batch.faults.keys().filter(counts).count() >= tries
            || batch.failures >= MAX_ROUNDS * tries;
        if is_outage {
            batch.retry_at = (is_final || fleet <= 1).then(|| now + STORAGE_RETRY_DELAY);
        } else if is_final {
            self.stop_waiting_for(id, Some(worker_id));
            return self.steps.arrive(id, Err(error), 0);
        } else {
            self.progress += 1;
        }
        self.retry_batch_elsewhere(now, worker_id, id, error);
    }

    /// How many workers have to meet an error before it counts as the job's.
    fn tries_for(&self, error: &Error, fleet: usize) -> usize {
        if matches!(error.kind(), ErrorKind::Access | ErrorKind::Unavailable)
            || is_storage_error(error)
        {
            fleet
        } else if self.opened.as_ref().is_some_and(|opened| opened.depends_on_host) {
            fleet.min(HOST_TRIES)
        } else {
            1
        }
    }

    /// Notes who is to blame, now that `worker_id` has delivered this batch.
    pub(super) fn note_complaints(&mut self, now: Instant, worker_id: u64, id: u64) {
        let Some(batch) = self.pending.get(&id) else { return };
        // After an outage that they all met, the worker that delivers is among those that failed.
        if !batch.faults.contains_key(&worker_id) {
            for (&failed_id, error) in &batch.faults {
                self.complaints.faults.insert(failed_id, error.into());
            }
        }
        // A worker's first batch, and one that needs a large block unpacked, are late anywhere.
        let first = batch.workers.first().and_then(|&first_id| self.workers.get(first_id));
        if let Some(first) = first.filter(|own| own.has_delivered() && !own.is_unpacking())
            && let Some(waited) = self.steps.wait_for(now, id)
        {
            *self.complaints.wait_seconds.entry(first.id).or_default() += waited.as_secs_f64();
        }
    }

    pub(super) fn send_complaints(&mut self) {
        let complaints = std::mem::take(&mut self.complaints);
        if complaints != v1::Complaints::default() {
            self.session.send(read_request::Kind::Complaints(complaints), &mut self.outbox);
        }
    }

    /// The workers that a `Locate` asks to pass over.
    pub(super) fn avoided_ids(&self, now: Instant) -> Vec<u64> {
        let mut ids = self.workers.avoided_ids(now);
        // A large fleet takes longer to try than a worker is avoided for.
        if let Some((_, oldest)) = self.pending.first_key_value() {
            ids.extend(oldest.faults.keys());
            ids.sort_unstable();
            ids.dedup();
        }
        ids
    }
}
