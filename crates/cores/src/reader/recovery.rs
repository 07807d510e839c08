//! What a reader does about workers that are lost, late or draining.
//!
//! Nothing here makes a batch again by itself. It returns the batch to `unassigned`, and says when
//! its turn has come. `assignment.rs` then finds it a worker. [`ReaderCore`] tells the whole story.

use std::time::{Duration, Instant};

use forebay_plan::{Error, ErrorKind};
use forebay_proto::v1::read_request;

use super::{
    ReaderCore, no_answer,
    workers::{MIN_LATE_AFTER, SentWant},
};

/// A batch that this many workers were lost with fails the run. Fewer may all have been preempted.
const MAX_LOST_WORKERS: u32 = 4;
/// After this many recent losses, no batch that is newer than the oldest suspect is assigned.
const LOSSES_BEFORE_PAUSE: u32 = 2;
/// The pause after a suspect's second loss and each later one. If all servers are being restarted,
/// the dispatcher goes down meanwhile, and opening the job again resets each suspect's count to one.
const LATER_TRY_DELAY: Duration = Duration::from_secs(1);
/// A job that no worker has served yet fails after this many have refused it.
const MAX_REFUSALS: u32 = 8;
/// A batch is late when the reader has waited this many times as long as other workers take.
const LATE_FACTOR: u32 = 4;
/// When a batch is late if no other worker has delivered one to compare with.
const DEFAULT_LATE_AFTER: Duration = Duration::from_secs(1);
/// A draining worker keeps its wants without credit this long, as they may yet get credit.
const DRAIN_GRACE: Duration = Duration::from_secs(1);
/// A longer gap between ticks means that this process was suspended.
const MAX_TICK_GAP: Duration = Duration::from_secs(2);

impl<B> ReaderCore<B> {
    /// The call to a worker has ended or gone silent, so its batches have to be made elsewhere.
    pub(super) fn recover_from_lost_worker(&mut self, now: Instant, worker_id: u64, error: Error) {
        let Some(worker) = self.workers.get_mut(worker_id) else { return };
        let Some(call) = worker.hang_up(&mut self.outbox) else { return };
        let address = worker.address.clone();
        let is_unexpected = !worker.is_draining() && !call.wants.is_empty();
        if is_unexpected && worker.last_error.is_none() {
            tracing::warn!("lost worker {address} ({error}); its batches will be made again");
        }
        worker.handle_error(now, error.clone());
        self.session.leases.forget_worker(worker_id);

        // Any other kind of error comes from a live worker that will not run the job.
        let has_refused = error.kind() != ErrorKind::Unavailable;
        let may_have_died_of_a_batch = is_unexpected && call.has_loaded_job && !has_refused;
        if may_have_died_of_a_batch {
            self.recent_losses += 1;
        }
        for id in call.wants.into_keys() {
            if may_have_died_of_a_batch {
                self.count_lost_worker(now, id);
            }
            self.unassign(id, worker_id);
        }
        if has_refused && self.is_refused_by_fleet(now) {
            self.fail(error.context(format_args!("worker {address}")));
        }
    }

    /// A worker could not reach something that a batch needs. Another worker may reach it.
    pub(super) fn retry_batch_elsewhere(
        &mut self,
        now: Instant,
        worker_id: u64,
        id: u64,
        error: Error,
    ) {
        if let Some(worker) = self.workers.get_mut(worker_id) {
            worker.revoke(|want| want.id == id, &mut self.outbox);
            worker.handle_error(now, error);
        }
        self.session.leases.forget_worker(worker_id);
        self.unassign(id, worker_id);
    }

    /// A worker has lost a hedged batch by a wide margin, so its other batches move too.
    pub(super) fn abandon_late_worker(&mut self, now: Instant, worker_id: u64) {
        if let Some(worker) = self.workers.get_mut(worker_id) {
            let address = &worker.address;
            tracing::info!("worker {address} is late, so its batches are being made elsewhere");
            if worker.was_abandoned && !worker.is_avoided(now) && !worker.is_unpacking() {
                self.complaints.abandoned.push(worker_id);
            }
            worker.was_abandoned = true;
            worker.avoid(now);
        }
        self.session.leases.forget_worker(worker_id);
        self.take_back(worker_id, |_| true);
    }

    /// The job has been opened again, so the dispatcher was out of reach too. Workers that were
    /// lost meanwhile probably shared its outage. Suspects stay suspects, but start counting anew.
    pub(super) fn discount_losses_in_outage(&mut self) {
        for batch in self.pending.values_mut() {
            batch.lost_workers = batch.lost_workers.min(1);
        }
    }

    pub(super) fn check_recovery_timers(&mut self, now: Instant) {
        // A process that was suspended could not listen, so nobody was silent or late.
        if now - self.last_tick > MAX_TICK_GAP {
            self.session.restart_silence_timer(now);
            self.workers.restart_silence_timers(now);
            self.head_of_line = None;
        }
        self.last_tick = now;

        // Without the dispatcher, the workers known from earlier are the only ones to fall back on.
        let may_forget_workers = self.session.can_give_leases();
        for silent_call in self.workers.handle_tick(now, may_forget_workers, &mut self.outbox) {
            self.handle_call_ended(now, silent_call, no_answer());
        }
        self.take_back_from_draining_workers(now);
        self.hedge_late_batch(now);
        self.hedge_late_local_batch(now);
        self.report_fatal_batch(now);
    }

    /// The unassigned batches that may be assigned now, oldest first. This is what keeps a record
    /// that kills workers from killing them all.
    pub(super) fn assignable_ids(&mut self, now: Instant, credit_end: u64) -> Vec<u64> {
        let oldest_suspect = self.oldest_suspect();
        if oldest_suspect.is_none() {
            self.recent_losses = 0;
        }
        let is_paused = self.recent_losses >= LOSSES_BEFORE_PAUSE;
        let mut assignable = Vec::new();
        for &id in &self.unassigned {
            let batch = &self.pending[&id];
            let is_suspects_turn = oldest_suspect == Some(id) && id < credit_end;
            let has_its_turn = match batch.lost_workers {
                0 => !is_paused || oldest_suspect.is_some_and(|suspect| id < suspect),
                1 => is_suspects_turn,
                // Later tries wait for the dispatcher, whose absence hints at a wider outage.
                2..MAX_LOST_WORKERS => is_suspects_turn && self.session.is_open,
                MAX_LOST_WORKERS.. => false,
            };
            if has_its_turn && !batch.is_delayed(now) {
                assignable.push(id);
            }
        }
        assignable
    }

    /// Revokes a worker's wants that meet `condition`, so that their batches are assigned anew.
    pub(super) fn take_back(&mut self, worker_id: u64, condition: impl Fn(SentWant) -> bool) {
        let Some(worker) = self.workers.get_mut(worker_id) else { return };
        for id in worker.revoke(condition, &mut self.outbox) {
            self.unassign(id, worker_id);
        }
    }

    /// Ends every call for good. Batches that have arrived can still be taken.
    pub(super) fn fail(&mut self, error: Error) {
        self.session.end_call(self.last_tick, error.clone(), &mut self.outbox);
        for worker in self.workers.iter_mut() {
            worker.hang_up(&mut self.outbox);
        }
        self.failure.get_or_insert(error);
    }

    fn unassign(&mut self, id: u64, worker_id: u64) {
        let Some(batch) = self.pending.get_mut(&id) else { return };
        batch.workers.retain(|&assigned_id| assigned_id != worker_id);
        if batch.workers.is_empty() {
            self.unassigned.insert(id);
            self.totals.reassigned += 1;
        }
        // The time that this worker took must not count against the next one.
        if self.head_of_line.is_some_and(|head| head.id == id) {
            self.head_of_line = None;
        }
    }

    fn count_lost_worker(&mut self, now: Instant, id: u64) {
        let Some(batch) = self.pending.get_mut(&id) else { return };
        batch.lost_workers += 1;
        batch.retry_at = (batch.lost_workers > 1).then(|| now + LATER_TRY_DELAY);
    }

    fn oldest_suspect(&self) -> Option<u64> {
        // This spares the search while all goes well.
        if self.recent_losses == 0 {
            return None;
        }
        self.pending.iter().find(|(_, batch)| batch.is_suspect()).map(|(&id, _)| id)
    }

    /// Whether so many workers refuse the job that it is at fault, and not just a few of them, such
    /// as one with too little memory.
    fn is_refused_by_fleet(&self, now: Instant) -> bool {
        let refusals = self.workers.iter().filter(|worker| worker.has_refused(now)).count() as u32;
        let was_never_served = self.totals.bytes == 0 && self.finishing.is_empty();
        refusals >= self.session.fleet.workers || (refusals >= MAX_REFUSALS && was_never_served)
    }

    /// A draining worker still sends the batches that have credit. The rest move.
    fn take_back_from_draining_workers(&mut self, now: Instant) {
        let mut overdue_ids = Vec::new();
        for worker in self.workers.iter() {
            if worker.draining_since.is_some_and(|since| now - since > DRAIN_GRACE) {
                overdue_ids.push(worker.id);
            }
        }
        for worker_id in overdue_ids {
            self.take_back(worker_id, |want| !want.has_credit);
        }
    }

    /// If the oldest pending batch is late, asks the worker that was heard from last for it too.
    fn hedge_late_batch(&mut self, now: Instant) {
        let Some(head) = self.head_of_line else { return };
        let Some(batch) = self.pending.get(&head.id) else { return };
        let Some(first_id) = batch.replaceable_worker() else { return };
        // Other workers may be waiting for the same one, as an owner, which makes them look slow too.
        // So one that does not even answer a ping is late however long they take.
        let waited = now - head.since;
        let Some(first) = self.workers.get_mut(first_id) else { return };
        let is_unresponsive = waited > MIN_LATE_AFTER && first.is_silent_for(now, MIN_LATE_AFTER);
        if first.is_silent_for(now, MIN_LATE_AFTER / 2) {
            first.ping(now, &mut self.outbox);
        }
        let others: Vec<_> = (self.workers.iter())
            .filter(|worker| worker.id != first_id && !worker.is_avoided(now))
            .collect();
        let batch_times = others.iter().filter_map(|worker| worker.batch_time).collect();
        let late_after = match median(batch_times) {
            Some(usual_time) => (usual_time * LATE_FACTOR).max(MIN_LATE_AFTER),
            None => DEFAULT_LATE_AFTER,
        };
        if waited <= late_after && !is_unresponsive {
            return;
        }
        let Some(second) = others.iter().max_by_key(|worker| worker.last_heard()) else { return };
        let second_id = second.id;
        // If the silence is part of a wider outage, the batch would count a second lost worker.
        if waited <= late_after && !second.was_just_heard(now) {
            if let Some(second) = self.workers.get_mut(second_id) {
                second.ping(now, &mut self.outbox);
            }
        } else if self.try_assign(now, head.id, second_id, true) {
            self.totals.reassigned += 1;
        }
    }

    /// Tells the dispatcher of a batch that has used up its tries. The dispatcher then fails the
    /// run's readers, by ending their calls with an error that names the records.
    fn report_fatal_batch(&mut self, now: Instant) {
        let mut pending = self.pending.iter();
        let fatal = pending
            .find(|(_, batch)| batch.lost_workers >= MAX_LOST_WORKERS && !batch.is_delayed(now));
        if let Some((&id, _)) = fatal
            && let Some(span) = self.steps.pending(id)
            && self.session.is_open
        {
            self.session.send(read_request::Kind::Blame(span.into()), &mut self.outbox);
        }
    }
}

fn median(mut times: Vec<Duration>) -> Option<Duration> {
    times.sort_unstable();
    times.get(times.len() / 2).copied()
}
