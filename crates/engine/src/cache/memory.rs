//! Records kept in memory.
//!
//! A cache in use evicts nothing. Every record comes once an epoch, so a policy that made room for
//! the latest would throw each one out just before its turn.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use forebay_columns::Table;
use forebay_plan::{RecordId, human_bytes};
use parking_lot::{Mutex, RwLock};

use super::Hit;

/// What it takes to find a record, in a hash table that may be half empty.
const RECORD_OVERHEAD: usize = 56;
const COLUMN_OVERHEAD: usize = 256;

/// The memory that all caches of an engine share.
pub(crate) struct Budget {
    bytes: u64,
    used: AtomicU64,
    /// They outlive their jobs, until a running job needs the room. The latest opened is last.
    caches: Mutex<Vec<Arc<Memory>>>,
}

impl Budget {
    pub fn new(bytes: u64) -> Arc<Self> {
        Arc::new(Self { bytes, used: AtomicU64::new(0), caches: Mutex::default() })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// The cache of this key, with whatever other jobs have put there.
    pub(super) fn open(self: &Arc<Self>, key: String) -> Arc<Memory> {
        let mut caches = self.caches.lock();
        let known = caches.extract_if(.., |cache| cache.key == key).next();
        let cache = known.unwrap_or_else(|| {
            Arc::new(Memory { key, budget: Arc::downgrade(self), ..Memory::default() })
        });
        caches.push(Arc::clone(&cache));
        cache
    }

    fn reserve(&self, bytes: u64, limit: u64) -> bool {
        let fits = |used: u64| Some(used + bytes).filter(|&used| used <= limit);
        while self.used.fetch_update(Relaxed, Relaxed, fits).is_err() {
            let is_idle = |cache: &mut Arc<Memory>| Arc::strong_count(cache) == 1;
            let Some(idle) = self.caches.lock().extract_if(.., is_idle).next() else {
                return false;
            };
            self.used.fetch_sub(idle.bytes.load(Relaxed), Relaxed);
        }
        true
    }
}

#[derive(Default)]
pub(crate) struct Memory {
    key: String,
    budget: Weak<Budget>,
    records: RwLock<HashMap<u64, Hit>>,
    bytes: AtomicU64,
    warned: AtomicBool,
}

impl Memory {
    pub(super) fn get(&self, ids: &[RecordId]) -> Vec<Option<Hit>> {
        let records = self.records.read();
        ids.iter().map(|id| records.get(&id.number).cloned()).collect()
    }

    /// Keeps a table of these records, if that leaves no more than `limit` of the budget used.
    pub(super) fn keep(&self, table: &Arc<Table>, ids: &[RecordId], limit: u64) {
        let Some(budget) = self.budget.upgrade() else { return };
        let overhead = ids.len() * RECORD_OVERHEAD + table.columns.len() * COLUMN_OVERHEAD;
        let (bytes, mut records) = ((table.held_bytes() + overhead) as u64, self.records.write());
        if ids.iter().all(|id| records.contains_key(&id.number)) {
            return;
        }
        if budget.reserve(bytes, limit) {
            self.bytes.fetch_add(bytes, Relaxed);
            for (id, row) in ids.iter().zip(0..) {
                records.entry(id.number).or_insert_with(|| (Arc::clone(table), row));
            }
        } else if !self.warned.swap(true, Relaxed) {
            tracing::warn!(
                "cache is full at {} records and {}, so the others are made anew each epoch; give \
                 it a path, or raise the worker's --memory or the embedded loader's memory",
                records.len(),
                human_bytes(self.bytes.load(Relaxed)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use forebay_columns::Dense;

    use super::*;

    #[test]
    fn only_a_cache_that_no_job_uses_gives_up_its_room() {
        let (budget, ids) = (Budget::new(10_000), [RecordId::new(5)]);
        let mut table = Table::new(1);
        table.set("x", Dense::stale(forebay_plan::DType::U8, vec![1, 6000]));
        let table = Arc::new(table);
        let keeps = |cache: &Memory| {
            cache.keep(&table, &ids, 10_000);
            cache.get(&ids)[0].is_some()
        };
        let (first, second) = (budget.open("a".into()), budget.open("b".into()));
        assert!(keeps(&first) && !keeps(&second));
        drop(first);
        assert!(budget.open("a".into()).get(&ids)[0].is_some());
        assert!(keeps(&second));
        assert!(budget.open("a".into()).get(&ids)[0].is_none());
    }
}
