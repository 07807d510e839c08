//! Which batches the trainer's own threads make.
//!
//! Whenever they have room, they *claim* a step that no worker has been asked for, and so work at
//! their own pace. Each time that they keep the loop waiting, they claim further ahead. While
//! no worker answers, they take the oldest pending batches instead, and race the service for them.

use std::{
    collections::BTreeSet,
    ops::Range,
    time::{Duration, Instant},
};

use forebay_plan::Result;

use super::{Action, PendingBatch, ReaderCore, workers::MIN_LATE_AFTER};

/// A worker that has owed an answer for this long counts as down, until it is given up for good.
const DOWN_AFTER: Duration = Duration::from_secs(2);
const MAX_LEAD: u64 = 256;

/// How much the trainer's own threads take on. With the default, they take on nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalLimits {
    /// The batches in the making at once.
    pub making: usize,
    /// The batches that are claimed and that the loop has yet to take, which no credit covers.
    pub claimed: usize,
}

#[derive(Default)]
pub(super) struct LocalWork {
    limits: LocalLimits,
    pub making: BTreeSet<u64>,
    /// The steps that were claimed, and that the loop has yet to get past.
    claimed: BTreeSet<u64>,
    /// How many steps they leave between the workers' last and their own next.
    lead: u64,
    /// The step that the loop needs next, while that is in the making here, and since when.
    holds_up: Option<(u64, Instant)>,
}

impl LocalWork {
    /// How many of these steps need neither a worker nor credit.
    pub fn claimed_among(&self, ids: Range<u64>) -> usize {
        self.claimed.range(ids).count()
    }

    fn claim_further_ahead(&mut self) {
        self.lead = (2 * self.lead + 1).min(MAX_LEAD);
    }

    pub fn has_claimed(&self, id: u64) -> bool {
        self.claimed.contains(&id)
    }
}

impl<B> ReaderCore<B> {
    /// The trainer's threads are ready for the job, or the size of its batches has changed.
    pub fn set_local_limits(&mut self, now: Instant, limits: LocalLimits) {
        self.local.limits = limits;
        self.advance(now);
    }

    /// An [`Action::MakeLocally`] has given a batch of `bytes` bytes.
    ///
    /// After a failure no batch is made locally again. It may be this machine's alone, so the
    /// service is left to find out whether the batch is bad.
    pub fn handle_local_batch(&mut self, now: Instant, id: u64, batch: Result<B>, bytes: usize) {
        if batch.is_err() {
            self.local.limits = LocalLimits::default();
            for id in std::mem::take(&mut self.local.making) {
                self.outbox.push(Action::CancelLocally(id));
                self.local.claimed.remove(&id);
                if id < self.next_new_id {
                    self.ask_service_too(id);
                }
            }
        } else if self.local.making.remove(&id)
            && let Some(span) = self.steps.pending(id)
        {
            if id == self.steps.first_id() && self.local.has_claimed(id) {
                self.local.claim_further_ahead();
            }
            self.progress += 1;
            self.totals.local_records += span.len();
            self.stop_waiting_for(id, None);
            self.finishing.remove(&id);
            self.steps.arrive(id, batch, bytes);
        }
        self.advance(now);
    }

    /// Cancels the local batches that have arrived from a worker, or that a seek has left behind.
    pub(super) fn drop_needless_local_batches(&mut self) {
        let first_id = self.steps.first_id();
        while self.local.claimed.first().is_some_and(|&id| id < first_id) {
            self.local.claimed.pop_first();
        }
        for id in self.local.making.extract_if(.., |&id| self.steps.pending(id).is_none()) {
            self.outbox.push(Action::CancelLocally(id));
        }
    }

    /// Gives the trainer's threads as many batches as they have room for.
    pub(super) fn start_local_batches(&mut self, now: Instant) {
        while self.local.making.len() < self.local.limits.making
            && let Some(id) = self.pending_during_outage(now).or_else(|| self.claim_new_step())
            && let Some(span) = self.steps.pending(id)
        {
            self.local.making.insert(id);
            self.outbox.push(Action::MakeLocally(id, span));
        }
    }

    /// Busy trainers make slow helpers, and must not hold up their own loop for long.
    pub(super) fn hedge_late_local_batch(&mut self, now: Instant) {
        let id = self.steps.first_id();
        match self.local.holds_up {
            _ if !self.local.making.contains(&id) => self.local.holds_up = None,
            Some((late_id, since)) if late_id == id => {
                if now - since > MIN_LATE_AFTER && !self.pending.contains_key(&id) {
                    self.local.claim_further_ahead();
                    self.ask_service_too(id);
                }
            }
            _ => self.local.holds_up = Some((id, now)),
        }
    }

    fn ask_service_too(&mut self, id: u64) {
        let is_awaited = self.pending.contains_key(&id) || self.finishing.contains(&id);
        if !is_awaited && self.steps.pending(id).is_some() {
            self.pending.insert(id, PendingBatch::default());
            self.unassigned.insert(id);
        }
    }

    fn pending_during_outage(&self, now: Instant) -> Option<u64> {
        let mut workers = self.workers.iter();
        if workers.any(|worker| worker.is_serving() && !worker.is_silent_for(now, DOWN_AFTER)) {
            return None;
        }
        self.pending.keys().copied().find(|id| !self.local.making.contains(id))
    }

    fn claim_new_step(&mut self) -> Option<u64> {
        let after_claimed = self.local.claimed.last().map_or(0, |last| last + 1);
        let id = after_claimed.max(self.next_new_id + self.local.lead);
        let has_room = self.local.claimed.len() < self.local.limits.claimed;
        let ahead = (id + 1 - self.next_new_id) as usize;
        if !has_room || !self.steps.wanted(self.next_new_id, ahead).contains(&id) {
            return None;
        }
        self.local.claimed.insert(id);
        Some(id)
    }
}
