//! Checks the invariants that [`ReaderCore`] lists.

use std::collections::BTreeSet;

use super::ReaderCore;

impl<B> ReaderCore<B> {
    /// It visits every pending batch, so it is for debug builds, and not for every event.
    pub(super) fn assert_invariants(&self) {
        if self.failure.is_some() {
            return;
        }
        let mut awaited_steps = 0;
        for id in self.steps.first_id()..self.next_new_id {
            let is_local_only = self.local.making.contains(&id)
                && !(self.pending.contains_key(&id) || self.finishing.contains(&id));
            if self.steps.pending(id).is_some() && !is_local_only {
                awaited_steps += 1;
                assert!(
                    self.pending.contains_key(&id) != self.finishing.contains(&id),
                    "batch {id} must be either pending or being finished"
                );
            }
        }
        assert_eq!(
            self.pending.len() + self.finishing.len(),
            awaited_steps,
            "a batch is awaited that no step needs"
        );

        let mut without_worker = BTreeSet::new();
        let mut assignments = 0;
        for (&id, batch) in &self.pending {
            assert!(batch.workers.len() <= 2, "batch {id} has the workers {:?}", batch.workers);
            assert!(!batch.is_suspect() || self.recent_losses > 0, "suspect {id} is overlooked");
            if batch.workers.is_empty() {
                without_worker.insert(id);
            }
            if id < self.credit_end && !batch.workers.is_empty() {
                let calls =
                    batch.workers.iter().filter_map(|&own| self.workers.get(own)?.call.as_ref());
                let mut wants = calls.filter_map(|call| call.wants.get(&id));
                assert!(wants.any(|want| want.has_credit), "batch {id} has no credit");
            }
            for &worker_id in &batch.workers {
                assignments += 1;
                let call = self.workers.get(worker_id).and_then(|worker| worker.call.as_ref());
                assert!(
                    call.is_some_and(|call| call.wants.contains_key(&id)),
                    "worker {worker_id} has no want for its batch {id}"
                );
            }
        }
        assert_eq!(without_worker, self.unassigned, "`unassigned` is out of date");

        let calls = self.workers.iter().filter_map(|worker| worker.call.as_ref());
        let wants: usize = calls.map(|call| call.wants.len()).sum();
        assert_eq!(wants, assignments, "a worker has a want for a batch that is not its own");
    }
}
