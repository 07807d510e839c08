//! The leases that a reader has had from the dispatcher.

use std::collections::BTreeMap;

use forebay_plan::{Cursor, Span};
use forebay_proto::v1;

struct CachedLease {
    /// The position after the split's last.
    end: u64,
    worker_id: u64,
}

/// Which worker has which split. Forgetting a lease only costs another `Locate`.
#[derive(Default)]
pub(super) struct LeaseCache {
    by_start: BTreeMap<Cursor, CachedLease>,
    latest_split_len: u64,
}

impl LeaseCache {
    /// Adds a lease, in place of any that start within its split.
    pub fn insert(&mut self, lease: &v1::Lease) {
        let v1::Span { epoch, start, end } = lease.split.unwrap_or_default();
        let split = Cursor { epoch, position: start }..Cursor { epoch, position: end.max(start) };
        while let Some((&replaced, _)) = self.by_start.range(split.clone()).next() {
            self.by_start.remove(&replaced);
        }
        self.by_start.insert(split.start, CachedLease { end, worker_id: lease.worker_id });
        self.latest_split_len = end.saturating_sub(start);
    }

    /// The worker of the split in which a batch starts, if that is known.
    pub fn worker_for(&self, batch: Span) -> Option<u64> {
        let batch_start = Cursor { epoch: batch.epoch, position: batch.start };
        let (split_start, lease) = self.by_start.range(..=batch_start).next_back()?;
        let is_in_split = split_start.epoch == batch.epoch && batch.start < lease.end;
        is_in_split.then_some(lease.worker_id)
    }

    /// The length of the split that was leased last, and at least 1.
    pub fn latest_split_len(&self) -> u64 {
        self.latest_split_len.max(1)
    }

    pub fn forget_worker(&mut self, worker_id: u64) {
        self.by_start.retain(|_, lease| lease.worker_id != worker_id);
    }

    /// Forgets the splits that end before `cursor`.
    pub fn forget_before(&mut self, cursor: Cursor) {
        self.by_start.retain(|start, lease| Cursor { position: lease.end, ..*start } >= cursor);
    }

    pub fn clear(&mut self) {
        self.by_start.clear();
    }
}
