//! The events that drive a reader. Each notes what happened, then calls `advance` to act on it.

use std::time::{Duration, Instant};

use forebay_plan::{Error, ErrorKind, Result, Schedule};
use forebay_proto::v1::{self, fetch_response, read_response};

use super::{
    CallId, ReaderCore, Steps, is_storage_error,
    workers::{KnownWorker, MIN_LATE_AFTER},
};

/// Bounds the time that a worker claims for a batch, so that arithmetic on it cannot overflow.
const MAX_MAKE_SECONDS: f64 = 1e6;

impl<B> ReaderCore<B> {
    /// Lets `change` take a batch or seek, then asks for what the steps now want.
    pub fn update<T>(&mut self, now: Instant, change: impl FnOnce(&mut Steps<B>) -> T) -> T {
        let result = change(&mut self.steps);
        self.advance(now);
        result
    }

    /// The dispatcher has sent a message.
    pub fn handle_dispatcher_message(
        &mut self,
        now: Instant,
        call: CallId,
        message: read_response::Kind,
    ) {
        if self.session.call != Some(call) {
            return;
        }
        self.session.restart_silence_timer(now);
        match message {
            read_response::Kind::Progress(progress) => self.handle_opening_progress(progress),
            read_response::Kind::Opened(opened) => self.handle_opened(now, opened),
            read_response::Kind::Fleet(fleet) => self.handle_fleet(fleet),
            read_response::Kind::Leases(v1::Leases { leases, fleet }) => {
                self.handle_fleet(fleet.unwrap_or_default());
                for lease in &leases {
                    self.workers.add(now, lease.worker_id, &lease.address);
                }
                self.session.handle_leases(now, &leases, &self.workers.avoided_ids(now));
            }
        }
        self.advance(now);
    }

    /// A message of the dispatcher has come with a notice.
    pub fn handle_notice(&mut self, call: CallId, notice: v1::Notice) {
        if self.session.call == Some(call) {
            self.session.handle_notice(notice);
        }
    }

    /// A worker has sent a message that is no part of a batch.
    pub fn handle_worker_message(
        &mut self,
        now: Instant,
        call: CallId,
        message: fetch_response::Kind,
    ) {
        let Some(worker) = self.workers.on_call(call) else { return };
        let worker_id = worker.id;
        worker.handle_sign_of_life(now);
        match message {
            fetch_response::Kind::Ready(_) => worker.handle_ready(),
            fetch_response::Kind::Draining(_) => {
                worker.draining_since = Some(now);
                self.session.leases.forget_worker(worker_id);
            }
            fetch_response::Kind::Failure(v1::BatchFailure { id, failure }) => {
                self.handle_failed_batch(now, worker_id, id, failure.unwrap_or_default().into());
            }
            fetch_response::Kind::Pong(pong) => {
                self.progress += u64::from(worker.handle_pong(pong))
            }
            _ => {}
        }
        self.advance(now);
    }

    /// Part of a batch has arrived.
    pub fn handle_batch_progress(&mut self, now: Instant, call: CallId) {
        if let Some(worker) = self.workers.on_call(call) {
            worker.handle_sign_of_life(now);
            self.progress += 1;
        }
    }

    /// A batch of `bytes` bytes has arrived, and is ready for the training loop.
    pub fn handle_batch(
        &mut self,
        now: Instant,
        call: CallId,
        header: &v1::BatchHeader,
        batch: Result<B>,
        bytes: usize,
    ) {
        let Some(worker_id) = self.record_delivery(now, call, header) else { return };
        self.totals.bytes += bytes as u64;
        if self.stop_waiting_for(header.id, Some(worker_id)) {
            self.steps.arrive(header.id, batch, bytes);
        }
        self.advance(now);
    }

    /// A batch has arrived, but its closing stages have yet to run. From now on it is neither late
    /// nor asked for again, and it goes on using its credit.
    ///
    /// If this returns `true`, run them and call [`Self::handle_batch_finished`]. Otherwise the
    /// batch is a duplicate or no longer wanted, so drop it.
    #[must_use]
    pub fn handle_batch_received(
        &mut self,
        now: Instant,
        call: CallId,
        header: &v1::BatchHeader,
    ) -> bool {
        let Some(worker_id) = self.record_delivery(now, call, header) else { return false };
        let was_pending = self.stop_waiting_for(header.id, Some(worker_id));
        if was_pending {
            self.finishing.insert(header.id);
        }
        self.advance(now);
        was_pending
    }

    /// The closing stages of a received batch have run, and left it with `bytes` bytes.
    pub fn handle_batch_finished(&mut self, now: Instant, id: u64, batch: Result<B>, bytes: usize) {
        self.progress += 1;
        self.totals.bytes += bytes as u64;
        if self.finishing.remove(&id) {
            self.steps.arrive(id, batch, bytes);
        }
        self.advance(now);
    }

    /// A call of either kind has ended with `error`.
    pub fn handle_call_ended(&mut self, now: Instant, call: CallId, error: Error) {
        if self.session.call == Some(call) {
            self.session.end_call(now, error.clone(), &mut self.outbox);
            let is_misrouted = self.opened.is_some() && forebay_proto::is_misrouted(&error);
            if error.kind() != ErrorKind::Unavailable && !is_misrouted {
                self.fail(error);
            }
        } else if let Some(worker) = self.workers.on_call(call) {
            let worker_id = worker.id;
            self.recover_from_lost_worker(now, worker_id, error);
        } else {
            return;
        }
        self.advance(now);
    }

    /// Checks the timers. Call it about ten times a second.
    pub fn handle_tick(&mut self, now: Instant) {
        if self.failure.is_some() {
            return;
        }
        self.check_recovery_timers(now);
        let report = self.report(now);
        if self.session.handle_tick(now, report, &mut self.outbox) {
            self.send_complaints();
        }
        self.advance(now);
        if cfg!(debug_assertions) {
            self.assert_invariants();
        }
    }

    fn handle_opening_progress(&mut self, progress: v1::Progress) {
        let has_indexed_more = self.session.has_got_further(&progress);
        // Any message shows that the connection works again. Only a scan that gets further shows
        // that storage does.
        let was_storage_down = self.session.last_error.as_ref().is_some_and(is_storage_error);
        if has_indexed_more || !was_storage_down {
            self.session.last_error = None;
        }
        // The counts stand still while scans wait behind another job's, or run on a worker that
        // reports no bytes. That must not look like a stall.
        let is_scanning =
            progress.shards > 0 && progress.workers > 0 && self.session.last_error.is_none();
        if self.opened.is_none() && (has_indexed_more || is_scanning) {
            self.progress += 1;
        }
        self.session.opening_progress = progress;
    }

    fn handle_opened(&mut self, now: Instant, opened: v1::Opened) {
        self.session.handle_opened(now, &opened);
        let layout = self.steps.schedule().layout();
        self.steps.set_schedule(Schedule::new(&self.sequence, opened.records, layout));
        self.opened = Some(opened);
        self.discount_losses_in_outage();
    }

    fn handle_fleet(&mut self, fleet: v1::Fleet) {
        // A starved reader may have many seconds of work queued at its workers. A worker that joins
        // should get some of that now, and not only the batches that come after it.
        let has_worker_joined = fleet.workers > self.session.fleet.workers;
        if has_worker_joined && self.steps.is_starved() {
            self.movable.clear();
            // The oldest stays where it is, as its worker has surely started on it.
            for (&id, batch) in self.pending.iter().skip(1) {
                if !batch.workers.is_empty() {
                    self.movable.insert(id);
                }
            }
        }
        for &worker_id in &fleet.set_aside {
            self.take_back(worker_id, |_| true);
        }
        self.session.handle_fleet(fleet);
    }

    /// Notes that a worker has delivered a batch, and how fast. Returns the worker's id, or `None`
    /// if the call has been hung up.
    fn record_delivery(
        &mut self,
        now: Instant,
        call: CallId,
        header: &v1::BatchHeader,
    ) -> Option<u64> {
        let worker_id = self.workers.on_call(call)?.id;
        self.note_complaints(now, worker_id, header.id);
        let worker = self.workers.get_mut(worker_id)?;
        worker.handle_sign_of_life(now);
        worker.last_error = None;
        self.progress += 1;
        self.totals.skipped += header.skipped.len() as u64;

        let make_seconds = header.make_seconds.min(MAX_MAKE_SECONDS);
        let make_time = Duration::try_from_secs_f64(make_seconds).unwrap_or_default();
        let wait_time = match self.head_of_line {
            Some(head) if head.id == header.id => now - head.since,
            _ => Duration::ZERO,
        };
        match self.pending.get(&header.id).map(|batch| &batch.workers[..]) {
            Some(&[first_id, second_id]) if second_id == worker_id => {
                // The batch was hedged and the second worker won, so the wait was not its fault.
                worker.record_batch_time(make_time);
                // If the second needed half the wait or more, the batch is slow to make anywhere.
                // Otherwise, or if the first is silent, it is the first worker that is slow.
                let is_silent = |first: &KnownWorker| first.is_silent_for(now, MIN_LATE_AFTER);
                if wait_time > 2 * make_time || self.workers.get(first_id).is_some_and(is_silent) {
                    self.abandon_late_worker(now, first_id);
                }
            }
            _ => worker.record_batch_time(make_time.max(wait_time)),
        }
        Some(worker_id)
    }

    /// Notes that a batch has come, from a worker if one is given, and revokes it at any other.
    /// Returns whether the batch was still pending.
    pub(super) fn stop_waiting_for(&mut self, id: u64, answering_id: Option<u64>) -> bool {
        if let Some(worker) = answering_id.and_then(|own| self.workers.get_mut(own)) {
            worker.handle_want_answered(id);
        }
        self.unassigned.remove(&id);
        let Some(batch) = self.pending.remove(&id) else { return false };
        for worker_id in batch.workers {
            if Some(worker_id) != answering_id
                && let Some(other) = self.workers.get_mut(worker_id)
            {
                other.revoke(|want| want.id == id, &mut self.outbox);
            }
        }
        true
    }

    fn report(&self, now: Instant) -> v1::Report {
        let (records, waited) = self.steps.totals(now);
        let cursor = self.steps.cursor();
        v1::Report {
            epoch: cursor.epoch,
            position: cursor.position,
            records,
            wait_seconds: waited.as_secs_f64(),
            buffered: self.steps.buffered() as u32,
            prefetch: self.steps.depth() as u32,
            seconds: (now - self.started).as_secs_f64(),
            ..self.totals
        }
    }
}
