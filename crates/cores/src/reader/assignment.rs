//! Gives each pending batch a worker, and credit when its turn comes.

use std::{ops::Range, time::Instant};

use forebay_plan::Span;

use super::{HeadOfLine, PendingBatch, ReaderCore, workers::KnownWorker};

/// A `Locate` also names this many steps past the pending ones, so that fewer are needed.
const LOCATE_AHEAD: usize = 32;
/// The most pending batches in one `Locate`.
const MAX_LOCATE: usize = 512;

impl<B> ReaderCore<B> {
    /// Brings the wants and the credits in line with the steps. Every event ends with this.
    pub(super) fn advance(&mut self, now: Instant) {
        if self.failure.is_some() {
            return;
        }
        self.drop_needless_local_batches();
        // The workers get as much credit and as much work ahead as if there were no local batches.
        let mut credited = self.steps.credited_in_lots(self.steps.depth());
        if let claimed @ 1.. = self.local.claimed_among(credited.clone()) {
            credited = self.steps.credited_in_lots(self.steps.depth() + claimed);
        }
        let lookahead = self.session.fleet.lookahead as usize
            + self.local.claimed_among(credited.end..self.next_new_id.max(credited.end));
        let mut wanted = self.steps.wanted(credited.end, lookahead);
        // The queue also reaches to the steps that are claimed further ahead.
        wanted.end = wanted.end.min(self.next_new_id.max(credited.end + lookahead as u64));
        self.drop_batches_before(wanted.start);
        self.add_new_batches(wanted);
        self.start_local_batches(now);
        self.grant_credit(now, credited.clone());
        if !self.unassigned.is_empty() || !self.movable.is_empty() {
            self.assign_batches(now, credited.end);
        }
        self.update_head_of_line(now, credited);
    }

    /// Forgets the batches that a seek has left behind, and revokes their wants.
    fn drop_batches_before(&mut self, first_id: u64) {
        if self.finishing.first().is_some_and(|&id| id < first_id) {
            self.finishing = self.finishing.split_off(&first_id);
        }
        if self.pending.first_key_value().is_some_and(|(&id, _)| id < first_id) {
            self.pending = self.pending.split_off(&first_id);
            self.unassigned = self.unassigned.split_off(&first_id);
            for worker in self.workers.iter_mut() {
                worker.revoke(|want| want.id < first_id, &mut self.outbox);
            }
        }
    }

    fn add_new_batches(&mut self, wanted: Range<u64>) {
        for id in self.next_new_id.max(wanted.start)..wanted.end {
            if self.steps.pending(id).is_some() && !self.local.has_claimed(id) {
                self.pending.insert(id, PendingBatch::default());
                self.unassigned.insert(id);
            }
        }
        self.next_new_id = wanted.end;
    }

    /// Gives credit to the batches among `credited` that were assigned without it.
    fn grant_credit(&mut self, now: Instant, credited: Range<u64>) {
        // The earlier ones got their credit here, or get it when they are assigned.
        let start = self.credit_end.clamp(credited.start, credited.end);
        self.credit_end = credited.end;
        for (&id, batch) in self.pending.range(start..credited.end) {
            if let Some(span) = self.steps.pending(id)
                && let Some(&worker_id) = batch.workers.first()
                && let Some(worker) = self.workers.get_mut(worker_id)
            {
                worker.want(now, self.session.want(id, span, true), &mut self.outbox);
            }
        }
    }

    /// Assigns the batches whose worker is known, and asks the dispatcher about the others. Those
    /// with an id below `credit_end` get credit.
    fn assign_batches(&mut self, now: Instant, credit_end: u64) {
        let movable_without_lease = self.move_batches_to_new_workers(now);
        let mut without_lease = Vec::new();
        for id in self.assignable_ids(now, credit_end) {
            let Some(span) = self.steps.pending(id) else { continue };
            let worker_id = match self.session.leases.worker_for(span) {
                Some(leased_id) if self.workers.get(leased_id).is_some() => Some(leased_id),
                _ => {
                    // Its lease is asked for even if a fallback worker takes it.
                    without_lease.push(span);
                    self.fallback_worker(now, span)
                }
            };
            if let Some(worker_id) = worker_id
                && self.try_assign(now, id, worker_id, id < credit_end)
            {
                self.unassigned.remove(&id);
            } else if without_lease.len() >= MAX_LOCATE {
                break;
            }
        }
        without_lease.extend(movable_without_lease);
        if !without_lease.is_empty() && self.session.can_locate(now) {
            without_lease.truncate(MAX_LOCATE);
            without_lease.extend(self.steps.beyond().take(LOCATE_AHEAD).map(|(span, _)| span));
            self.session.locate(&without_lease, self.avoided_ids(now), &mut self.outbox);
        }
    }

    /// Unassigns each movable batch whose lease now names a worker that has yet to deliver anything.
    /// Those whose lease is not known stay movable, and are returned.
    fn move_batches_to_new_workers(&mut self, now: Instant) -> Vec<Span> {
        let mut without_lease = Vec::new();
        for id in std::mem::take(&mut self.movable) {
            let Some(span) = self.steps.pending(id) else { continue };
            let Some(batch) = self.pending.get(&id) else { continue };
            let Some(assigned_id) = batch.replaceable_worker() else { continue };
            let Some(leased_id) = self.session.leases.worker_for(span) else {
                self.movable.insert(id);
                without_lease.push(span);
                continue;
            };
            if leased_id != assigned_id
                && let Some(leased) = self.workers.get(leased_id)
                && !leased.has_delivered()
                && !leased.is_avoided(now)
            {
                self.take_back(assigned_id, |want| want.id == id);
            }
        }
        without_lease
    }

    /// Sends a worker the want for a batch. Returns `false` if that has to wait.
    pub(super) fn try_assign(
        &mut self,
        now: Instant,
        id: u64,
        worker_id: u64,
        credit: bool,
    ) -> bool {
        let Some(span) = self.steps.pending(id) else { return false };
        let Some(batch) = self.pending.get_mut(&id) else { return false };
        let job_id = self.session.job_id();
        let Some(worker) = self.workers.connect(now, worker_id, job_id, &mut self.outbox) else {
            return false;
        };
        // If a worker that is already dead or cut off got a suspect, its loss would count against
        // that batch, and a network outage could fail the job.
        if batch.is_suspect() && !worker.was_just_heard(now) {
            worker.ping(now, &mut self.outbox);
            return false;
        }
        debug_assert!(!batch.workers.contains(&worker_id), "batch {id} is assigned twice");
        worker.want(now, self.session.want(id, span, credit), &mut self.outbox);
        batch.workers.push(worker_id);
        true
    }

    /// The worker for a batch while the dispatcher is down or has no workers. A lease is only a
    /// hint, so the healthiest known workers take turns, a split at a time.
    fn fallback_worker(&self, now: Instant, span: Span) -> Option<u64> {
        if self.session.can_give_leases() {
            return None;
        }
        let mut candidates: Vec<&KnownWorker> = (self.workers.iter())
            .filter(|worker| worker.is_callable(now) && !worker.is_draining())
            .collect();
        let best_health = candidates.iter().map(|worker| worker.health(now)).max()?;
        candidates.retain(|worker| worker.health(now) == best_health);
        let split_number = span.start / self.session.leases.latest_split_len();
        Some(candidates[split_number as usize % candidates.len()].id)
    }

    fn update_head_of_line(&mut self, now: Instant, credited: Range<u64>) {
        match self.pending.first_key_value() {
            Some((&id, batch)) if credited.contains(&id) && !batch.workers.is_empty() => {
                if self.head_of_line.is_none_or(|head| head.id != id) {
                    self.head_of_line = Some(HeadOfLine { id, since: now });
                }
            }
            _ => self.head_of_line = None,
        }
    }
}
