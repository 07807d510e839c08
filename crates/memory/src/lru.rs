//! Values that are loaded once and shared, until the pool needs their room.

use std::{
    collections::{BTreeMap, HashMap},
    hash::Hash,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{Candidate, Evictable, MemoryPool, Tier};

/// A window that no batch has needed for this long gives way to other windows, before caches do.
const STALE_AFTER: Duration = Duration::from_secs(1);

/// A map from which the pool evicts the least recently used value that nobody else holds.
///
/// A value carries its own [`Reservation`](crate::Reservation). It is usually a cell that is filled
/// after it is inserted, as loading and reserving must not happen under the map's lock.
pub struct LruMap<K, V> {
    tier: Tier,
    max_idle: Option<Duration>,
    entries: Mutex<Entries<K, V>>,
}

struct Entries<K, V> {
    by_key: HashMap<K, Entry<V>>,
    /// The keys by [`Entry::use_number`], so the least recently used first.
    by_use: BTreeMap<u64, K>,
    uses: u64,
}

struct Entry<V> {
    value: Arc<V>,
    use_number: u64,
    last_used: Instant,
    /// The records that have been served from it.
    served: u64,
}

impl<K, V> LruMap<K, V>
where
    K: Copy + Eq + Hash + Send + 'static,
    V: Send + Sync + 'static,
{
    /// An empty map, whose values are evicted as `tier`, or when unused for `max_idle`.
    pub fn new(pool: &MemoryPool, tier: Tier, max_idle: Option<Duration>) -> Arc<Self> {
        let entries = Entries { by_key: HashMap::new(), by_use: BTreeMap::new(), uses: 0 };
        let map = Arc::new(Self { tier, max_idle, entries: Mutex::new(entries) });
        pool.register(Arc::downgrade(&map) as _);
        map
    }

    /// The value of `key`, which `make` gives if there is none. It is not evicted while it is held.
    pub fn get_or_insert_with(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let Entries { by_key, by_use, uses } = &mut *self.entries.lock();
        let now = Instant::now();
        let entry = by_key.entry(key).or_insert_with(|| Entry {
            value: Arc::new(make()),
            use_number: u64::MAX,
            last_used: now,
            served: 0,
        });
        entry.last_used = now;
        if entry.use_number != *uses {
            by_use.remove(&entry.use_number);
            *uses += 1;
            entry.use_number = *uses;
            by_use.insert(*uses, key);
        }
        Arc::clone(&entry.value)
    }

    /// Whether `key` has a value. This is no use of it.
    pub fn contains(&self, key: K) -> bool {
        self.entries.lock().by_key.contains_key(&key)
    }

    /// Notes that `count` more of a value's `total` records have been served, and removes it after
    /// the last.
    pub fn mark_served(&self, key: K, count: u64, total: u64) {
        let mut entries = self.entries.lock();
        let Some(entry) = entries.by_key.get_mut(&key) else { return };
        entry.served += count;
        if entry.served >= total {
            let removed = entries.remove(key);
            drop(entries);
            drop(removed);
        }
    }

    /// Removes a value. Whoever holds it keeps it.
    pub fn remove(&self, key: K) {
        let removed = self.entries.lock().remove(key);
        drop(removed);
    }

    /// Evicts values until at most `len` are left, or all that are left are held.
    pub fn shrink_to(&self, len: usize) {
        while self.evict_if(|entries, _| entries.by_key.len() > len) {}
    }

    /// As [`Self::shrink_to`], but spares values that were used within `min_idle`.
    pub fn shrink_idle_to(&self, len: usize, min_idle: Duration) {
        let is_idle = |entry: &Entry<V>| entry.last_used.elapsed() > min_idle;
        while self.evict_if(|entries, entry| entries.by_key.len() > len && is_idle(entry)) {}
    }

    /// Evicts the least recently used value that nobody holds, if it meets `condition`.
    fn evict_if(&self, condition: impl Fn(&Entries<K, V>, &Entry<V>) -> bool) -> bool {
        let mut entries = self.entries.lock();
        let removed = match entries.oldest_unheld() {
            Some((key, entry)) if condition(&entries, entry) => entries.remove(key),
            _ => None,
        };
        // Freeing a value takes time, and may cancel tasks.
        drop(entries);
        removed.is_some()
    }
}

impl<K: Copy + Eq + Hash, V> Entries<K, V> {
    fn oldest_unheld(&self) -> Option<(K, &Entry<V>)> {
        let mut oldest_first = self.by_use.values().map(|key| (*key, &self.by_key[key]));
        oldest_first.find(|(_, entry)| Arc::strong_count(&entry.value) == 1)
    }

    fn remove(&mut self, key: K) -> Option<Entry<V>> {
        let entry = self.by_key.remove(&key)?;
        self.by_use.remove(&entry.use_number);
        debug_assert_eq!(self.by_key.len(), self.by_use.len());
        Some(entry)
    }
}

impl<K, V> Evictable for LruMap<K, V>
where
    K: Copy + Eq + Hash + Send + 'static,
    V: Send + Sync + 'static,
{
    fn candidate(&self) -> Option<Candidate> {
        let last_used = self.entries.lock().oldest_unheld()?.1.last_used;
        let is_stale = self.tier == Tier::Window && last_used.elapsed() > STALE_AFTER;
        Some(Candidate { tier: if is_stale { Tier::StaleWindow } else { self.tier }, last_used })
    }

    fn evict(&self) {
        self.evict_if(|_, _| true);
    }

    fn expire(&self, now: Instant) {
        let Some(max_idle) = self.max_idle else { return };
        while self.evict_if(|_, entry| now.saturating_duration_since(entry.last_used) > max_idle) {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::OnceLock;

    use super::*;
    use crate::{Consumer, Reservation};

    const MAX_IDLE: Duration = Duration::from_secs(3600);

    struct Fixture {
        pool: Arc<MemoryPool>,
        map: Arc<LruMap<char, OnceLock<Reservation>>>,
    }

    impl Fixture {
        /// A pool with room for three values, of which the map has these.
        fn with(keys: &str) -> Self {
            let pool = MemoryPool::new(300);
            let fixture = Self { map: LruMap::new(&pool, Tier::Window, Some(MAX_IDLE)), pool };
            for key in keys.chars() {
                fixture.load(key);
            }
            fixture
        }

        fn load(&self, key: char) -> Arc<OnceLock<Reservation>> {
            let cell = self.map.get_or_insert_with(key, OnceLock::new);
            cell.get_or_init(|| self.pool.charge(Consumer::Windows, 100));
            cell
        }

        fn keys(&self) -> String {
            self.map.entries.lock().by_use.values().collect()
        }
    }

    #[test]
    fn the_least_recently_used_value_that_nobody_holds_gives_way() {
        let fixture = Fixture::with("");
        let _held = fixture.load('a');
        for key in "bcbd".chars() {
            fixture.load(key);
        }
        assert_eq!((fixture.keys().as_str(), fixture.pool.used()), ("abd", 300));
        fixture.map.shrink_to(0);
        assert_eq!((fixture.keys().as_str(), fixture.pool.used()), ("a", 100));
    }

    #[test]
    fn a_value_goes_after_its_last_record() {
        let fixture = Fixture::with("ab");
        fixture.map.mark_served('a', 9, 10);
        assert_eq!(fixture.keys(), "ab");
        fixture.map.mark_served('a', 1, 10);
        assert_eq!((fixture.keys().as_str(), fixture.pool.used()), ("b", 100));
    }

    #[test]
    fn idle_values_expire() {
        let fixture = Fixture::with("ab");
        fixture.pool.handle_tick(Instant::now());
        assert_eq!(fixture.keys(), "ab");
        fixture.pool.handle_tick(Instant::now() + 2 * MAX_IDLE);
        assert_eq!(fixture.pool.used(), 0);
    }
}
