//! Records cached in memory.
//!
//! A cache never evicts its own records for newer ones. Every record comes once an epoch, so that
//! would throw each one out just before its turn. It does give way to batches and windows, and once
//! its jobs have ended, to other caches.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use forebay_columns::Table;
use forebay_memory::{Candidate, Consumer, Evictable, MemoryPool, Reservation, Tier};
use forebay_plan::{RecordId, human_bytes};
use parking_lot::{Mutex, RwLock};

use super::Hit;

/// What it takes to find a record, in a hash table that may be half empty, and to evict it.
const RECORD_OVERHEAD: usize = 64;
const COLUMN_OVERHEAD: usize = 256;

/// An engine's caches, by key. They outlive their jobs, so that a later run finds them filled.
pub(crate) struct MemoryCaches {
    memory: Arc<MemoryPool>,
    by_key: Mutex<HashMap<String, Arc<MemoryCache>>>,
}

impl MemoryCaches {
    pub fn new(memory: Arc<MemoryPool>) -> Self {
        Self { memory, by_key: Mutex::default() }
    }

    /// The cache of this key, with whatever other jobs have put there.
    pub fn open(&self, key: &str) -> MemoryCacheUser {
        let mut by_key = self.by_key.lock();
        by_key.retain(|_, cache| cache.users.load(Relaxed) > 0 || cache.candidate().is_some());
        let cache = by_key.entry(key.to_owned()).or_insert_with(|| {
            let cache = Arc::new(MemoryCache {
                contents: RwLock::default(),
                users: AtomicUsize::new(0),
                opened: Mutex::new(Instant::now()),
                has_warned: AtomicBool::new(false),
            });
            self.memory.register(Arc::downgrade(&cache) as _);
            cache
        });
        cache.users.fetch_add(1, Relaxed);
        *cache.opened.lock() = Instant::now();
        MemoryCacheUser { cache: Arc::clone(cache), memory: Arc::clone(&self.memory) }
    }
}

struct MemoryCache {
    contents: RwLock<Contents>,
    /// The running jobs that use it.
    users: AtomicUsize,
    /// When the latest of them began.
    opened: Mutex<Instant>,
    has_warned: AtomicBool,
}

#[derive(Default)]
struct Contents {
    /// By record number.
    records: HashMap<u64, Hit>,
    /// In the order of their insertion.
    tables: Vec<CachedTable>,
}

/// The records that came in one table, and so can only be freed together.
struct CachedTable {
    numbers: Vec<u64>,
    reservation: Reservation,
}

impl Evictable for MemoryCache {
    fn candidate(&self) -> Option<Candidate> {
        let tier = if self.users.load(Relaxed) > 0 { Tier::Cache } else { Tier::EndedCache };
        let candidate = Candidate { tier, last_used: *self.opened.lock() };
        (!self.contents.read().tables.is_empty()).then_some(candidate)
    }

    fn evict(&self) {
        let Contents { records, tables } = &mut *self.contents.write();
        let Some(newest) = tables.pop() else { return };
        for number in &newest.numbers {
            records.remove(number);
        }
        if records.len() < records.capacity() / 4 {
            records.shrink_to_fit();
        }
    }
}

/// One job's use of a cache.
pub(crate) struct MemoryCacheUser {
    cache: Arc<MemoryCache>,
    memory: Arc<MemoryPool>,
}

impl MemoryCacheUser {
    pub fn get(&self, records: &[RecordId]) -> Vec<Option<Hit>> {
        let contents = self.cache.contents.read();
        records.iter().map(|record| contents.records.get(&record.number).cloned()).collect()
    }

    /// Keeps a table that has a row for each of `records`, if there is room.
    pub fn insert(&self, table: &Arc<Table>, records: &[RecordId]) {
        if records.is_empty() {
            return;
        }
        let overhead = records.len() * RECORD_OVERHEAD + table.columns.len() * COLUMN_OVERHEAD;
        let bytes = (table.held_bytes() + overhead) as u64;
        let Some(reservation) = self.memory.try_reserve(Consumer::Caches, bytes) else {
            return self.warn_full();
        };
        let mut contents = self.cache.contents.write();
        let mut numbers = Vec::with_capacity(records.len());
        for (record, row) in records.iter().zip(0..) {
            // Another job or rank may have made the same record meanwhile.
            contents.records.entry(record.number).or_insert_with(|| {
                numbers.push(record.number);
                Hit { table: Arc::clone(table), row }
            });
        }
        if !numbers.is_empty() {
            contents.tables.push(CachedTable { numbers, reservation });
        }
    }

    fn warn_full(&self) {
        if self.cache.has_warned.swap(true, Relaxed) {
            return;
        }
        let contents = self.cache.contents.read();
        tracing::warn!(
            "cache is full at {} records and {}, so the others are made anew each epoch; give it \
             a path, or raise the worker's --memory or the embedded loader's memory",
            contents.records.len(),
            human_bytes(contents.tables.iter().map(|table| table.reservation.bytes()).sum()),
        );
    }
}

impl Drop for MemoryCacheUser {
    fn drop(&mut self) {
        self.cache.users.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use forebay_columns::Dense;
    use forebay_plan::DType;

    use super::*;

    /// Offers the cache a record that takes a fifth of the pool. Returns whether it was kept.
    fn insert(cache: &MemoryCacheUser, number: u64) -> bool {
        let mut table = Table::new(1);
        table.set("x", Dense::stale(DType::U8, vec![1, 1700]));
        cache.insert(&Arc::new(table), &[RecordId::new(number)]);
        has(cache, number)
    }

    fn has(cache: &MemoryCacheUser, number: u64) -> bool {
        cache.get(&[RecordId::new(number)])[0].is_some()
    }

    #[test]
    fn only_a_cache_that_no_job_uses_gives_way_to_another() {
        let caches = MemoryCaches::new(MemoryPool::new(10_000));
        let (first, second) = (caches.open("a"), caches.open("b"));
        assert!(insert(&first, 0) && insert(&first, 1));
        assert!(!insert(&first, 2) && !insert(&second, 0));
        drop(first);
        assert!(has(&caches.open("a"), 1));
        assert!(insert(&second, 0));
        assert!(has(&caches.open("a"), 0) && !has(&caches.open("a"), 1));
    }

    #[test]
    fn a_cache_in_use_gives_way_to_a_window() {
        let memory = MemoryPool::new(10_000);
        let cache = MemoryCaches::new(Arc::clone(&memory)).open("a");
        assert!(insert(&cache, 0) && insert(&cache, 1));
        let _batch = memory.charge(Consumer::Batches, 2000);
        let window = memory.try_reserve(Consumer::Windows, 4000);
        assert!(window.is_some() && has(&cache, 0) && !has(&cache, 1));
    }
}
