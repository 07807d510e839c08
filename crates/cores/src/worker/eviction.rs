//! Which ready or kept batches give way when the budget is short.

use super::{QueueKey, Reader, ReaderId, Scheduler, Status, Urgency};

/// A reader's last ready batch. The greatest is evicted first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Victim {
    lacks_credit: bool,
    reader_bytes: u64,
    reader: ReaderId,
    id: u64,
}

impl<B: Clone> Scheduler<B> {
    /// Evicts ready batches for one of `bytes` bytes. Returns whether that one may start.
    pub(super) fn make_room(&mut self, bytes: u64, urgency: Urgency, claimant: ReaderId) -> bool {
        if bytes > self.budget && urgency != Urgency::Next {
            return false;
        }
        while self.used + bytes > self.budget {
            // Work ahead evicts only to even out the readers' shares, so that two readers never
            // undo each other's work.
            let fair_share = self.readers[&claimant].bytes + 2 * bytes;
            let has_evicted = self.drop_oldest_kept()
                || self.evict(|reader, key| match urgency {
                    Urgency::Next => true,
                    Urgency::Credited => key.lacks_credit,
                    Urgency::AheadOfCredit => {
                        key.lacks_credit && reader.bytes - reader.wanted[&key.id].bytes > fair_share
                    }
                });
            if !has_evicted {
                let is_idle = self.jobs.values().all(|job| job.in_progress == 0);
                return urgency == Urgency::Next && is_idle;
            }
        }
        true
    }

    /// Batches that were started together may all turn out larger than their estimate, as when
    /// large records lie side by side. Those that can wait are made again later.
    pub(super) fn evict_down_to_budget(&mut self) {
        while self.used > self.budget
            && (self.drop_oldest_kept()
                || self.evict(|reader, key| reader.wanted.keys().next() != Some(&key.id)))
        {}
    }

    /// Evicts the last ready batch of the reader that has most, of those that `is_allowed` accepts
    /// for every reader that wants them. Returns whether there was any.
    fn evict(&mut self, is_allowed: impl Fn(&Reader, QueueKey) -> bool) -> bool {
        let allows = |&(reader_id, id): &(ReaderId, u64)| {
            let reader = &self.readers[&reader_id];
            is_allowed(reader, reader.queue_key(id))
        };
        let victims = self.readers.iter().filter_map(|(&reader_id, reader)| {
            let QueueKey { lacks_credit, id } = *reader.ready.last()?;
            let victim = Victim { lacks_credit, reader_bytes: reader.bytes, reader: reader_id, id };
            let key = reader.batch_key(reader.wanted[&id].span);
            self.batches[&key].wants.iter().all(allows).then_some((victim, key))
        });
        let Some((_, key)) = victims.max() else { return false };
        self.set_status(&key, Status::Waiting, 0);
        true
    }

    /// Returns whether there was any.
    pub(super) fn drop_oldest_kept(&mut self) -> bool {
        let Some((_, key)) = self.kept.pop_first() else { return false };
        self.used -= self.batches.remove(&key).map_or(0, |batch| batch.bytes);
        true
    }
}
