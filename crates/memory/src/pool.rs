//! The pool, its reservations, and who gives way to whom.

use std::{
    pin::pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Caches and windows stop growing when the pool is this full, so that a batch seldom has to evict
/// what would only be loaded again.
const FILL_PERCENT: u64 = 90;
/// The most that batches may plan to take, and likewise one job's window. This limits what is
/// admitted, so that both fit together, and sets nothing aside.
const ADMISSION_PERCENT: u64 = 45;
/// Caches stop at what batches and indexes leave, so that they are seldom evicted.
const CACHES_PERCENT: u64 = 100 - ADMISSION_PERCENT - INDEXES_PERCENT;
/// Past this share, an index takes the room of older indexes and not of other consumers.
const INDEXES_PERCENT: u64 = 10;
/// Windows stop at what batches leave, so that a batch seldom evicts a window that is in use.
const WINDOWS_PERCENT: u64 = 100 - ADMISSION_PERCENT;
/// A read waits for room this many calls of [`MemoryPool::handle_tick`] at most, so that it does not
/// wait for the whole of another job's window.
const MAX_WAIT_TICKS: u64 = 16;

/// What a pool of `limit` bytes admits of batches, and likewise of one job's window.
pub fn admitted_bytes(limit: u64) -> u64 {
    limit / 100 * ADMISSION_PERCENT
}

/// The smallest pool that [admits](admitted_bytes) `bytes`.
pub fn limit_to_admit(bytes: u64) -> u64 {
    bytes.div_ceil(ADMISSION_PERCENT).saturating_mul(100)
}

/// What memory is reserved for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consumer {
    /// Batches, from when their records are read until they are handed on.
    Batches,
    /// Blocks that several batches share, and the order of their records.
    Windows,
    /// Records that `cache()` keeps for later epochs.
    Caches,
    /// Where the records of shards lie.
    Indexes,
}

impl Consumer {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Batches, Self::Windows, Self::Caches, Self::Indexes];

    /// Its name in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Batches => "batches",
            Self::Windows => "windows",
            Self::Caches => "caches",
            Self::Indexes => "indexes",
        }
    }
}

/// The order in which things are evicted: the cheapest loss first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// The cache of jobs that have all ended.
    EndedCache,
    /// Blocks that no batch has needed lately.
    StaleWindow,
    /// The cache of a running job.
    Cache,
    /// Blocks that batches are being made of, and could also read their records of directly.
    Window,
    /// The order of a window's records. It is small, and only ever expires.
    Order,
    /// An index. It gives way only to other indexes.
    Index,
}

/// What a holder would evict next. The least candidate of all holders goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    /// What kind of thing it is.
    pub tier: Tier,
    /// When it was last used.
    pub last_used: Instant,
}

/// A holder of things that can be made again.
///
/// The pool calls these on the thread of whoever reserves. So a holder must not reserve while it
/// holds a lock that they take.
pub trait Evictable: Send + Sync {
    /// What [`Evictable::evict`] would drop, if anything.
    fn candidate(&self) -> Option<Candidate>;

    /// Drops that, and with it its reservation.
    fn evict(&self);

    /// Drops what has gone unused for too long, though nobody needs the room.
    fn expire(&self, _now: Instant) {}
}

/// A budget of bytes. There are three ways to reserve some:
///
/// | method | for | when the pool is full |
/// | --- | --- | --- |
/// | [`try_reserve`](Self::try_reserve) | what only saves time | evicts lower tiers, or fails |
/// | [`reserve_read`](Self::reserve_read) | a read that a batch needs | waits, then as `charge` |
/// | [`charge`](Self::charge) | what exists already | evicts up to [`Tier::Window`], or passes the limit |
pub struct MemoryPool {
    limit: u64,
    used: AtomicU64,
    used_by: [AtomicU64; Consumer::ALL.len()],
    holders: Mutex<Vec<Weak<dyn Evictable>>>,
    /// The [`ReadPermit`]s that exist.
    permits: AtomicUsize,
    /// Reads wait for room in the order of their arrival. Only the first waits for `released`.
    queue: tokio::sync::Mutex<()>,
    waiting: AtomicUsize,
    released: Notify,
    ticks: AtomicU64,
}

impl MemoryPool {
    /// A pool of `limit` bytes.
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self {
            limit,
            used: AtomicU64::new(0),
            used_by: Default::default(),
            holders: Mutex::default(),
            permits: AtomicUsize::new(0),
            queue: tokio::sync::Mutex::default(),
            waiting: AtomicUsize::new(0),
            released: Notify::new(),
            ticks: AtomicU64::new(0),
        })
    }

    /// Its size in bytes.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The bytes reserved.
    pub fn used(&self) -> u64 {
        self.used.load(SeqCst)
    }

    /// The bytes reserved for one consumer.
    pub fn used_by(&self, consumer: Consumer) -> u64 {
        self.used_by[consumer as usize].load(SeqCst)
    }

    /// Whether caches and windows have no room left to grow in.
    pub fn is_full(&self) -> bool {
        self.used() > self.percent(FILL_PERCENT)
    }

    /// Lets the pool evict from `holder` for as long as that exists.
    pub fn register(&self, holder: Weak<dyn Evictable>) {
        let mut holders = self.holders.lock();
        holders.retain(|holder| holder.strong_count() > 0);
        holders.push(holder);
    }

    /// Drops what has gone unused for too long, and times the waits. Call it four times a second.
    pub fn handle_tick(&self, now: Instant) {
        for holder in self.holders() {
            holder.expire(now);
        }
        self.ticks.fetch_add(1, SeqCst);
        self.wake_waiting_read();
    }

    /// Room for a cache's records or a window's blocks, unless that would crowd out something that
    /// is worth as much.
    pub fn try_reserve(self: &Arc<Self>, consumer: Consumer, bytes: u64) -> Option<Reservation> {
        let (percent, own_tier, highest_tier) = match consumer {
            Consumer::Caches => (CACHES_PERCENT, Tier::EndedCache, Tier::EndedCache),
            _ => (WINDOWS_PERCENT, Tier::StaleWindow, Tier::Cache),
        };
        // The first test spares evicting for what could never fit.
        if bytes > self.percent(percent) || !self.keep_to_share(consumer, bytes, percent, own_tier)
        {
            return None;
        }
        self.make_room(bytes, self.percent(FILL_PERCENT), highest_tier)
            .then(|| self.reservation(consumer, bytes))
    }

    /// Accounts for memory that exists already, or that cannot be done without.
    pub fn charge(self: &Arc<Self>, consumer: Consumer, bytes: u64) -> Reservation {
        if consumer == Consumer::Indexes {
            self.keep_to_share(consumer, bytes, INDEXES_PERCENT, Tier::Index);
        }
        if !self.make_room(bytes, self.limit, Tier::Window) {
            self.used.fetch_add(bytes, SeqCst);
        }
        self.reservation(consumer, bytes)
    }

    /// Waits for room to read `bytes` in. A read of no bytes, whose records are in memory already,
    /// never waits.
    ///
    /// Keep the permit until the records have been used, because later reads wait for that. Once
    /// there is no permit left to wait for, or after some seconds, the first read goes ahead even
    /// without room. So the caller should hold no permit, and nor should a task that waits for it.
    pub async fn reserve_read(self: &Arc<Self>, bytes: u64) -> ReadPermit {
        let try_now = || self.make_room(bytes, self.limit, Tier::Cache);
        if bytes == 0 || (self.waiting.load(SeqCst) == 0 && try_now()) {
            return self.permit(bytes);
        }
        let _waiting = Waiting::new(self);
        let _first_in_queue = self.queue.lock().await;
        let last_tick = self.ticks.load(SeqCst) + MAX_WAIT_TICKS;
        loop {
            let mut released = pin!(self.released.notified());
            released.as_mut().enable();
            if try_now() {
                return self.permit(bytes);
            }
            if self.permits.load(SeqCst) == 0 || self.ticks.load(SeqCst) >= last_tick {
                break;
            }
            released.await;
        }
        // Windows in use are evicted only now, as waiting might have seen them to their end.
        ReadPermit::new(self.charge(Consumer::Batches, bytes))
    }

    /// Evicts from `tier` until a consumer has at most `percent` of the pool, even with `bytes` more.
    /// Returns whether that was possible.
    fn keep_to_share(&self, consumer: Consumer, bytes: u64, percent: u64, tier: Tier) -> bool {
        while self.used_by(consumer) + bytes > self.percent(percent) {
            if !self.evict(|own| own == tier) {
                return false;
            }
        }
        true
    }

    /// Adds `bytes` to the total if that stays within `ceiling`, evicting up to `highest_tier`.
    fn make_room(&self, bytes: u64, ceiling: u64, highest_tier: Tier) -> bool {
        let add_if_fits = |used: u64| used.checked_add(bytes).filter(|&used| used <= ceiling);
        while self.used.fetch_update(SeqCst, SeqCst, add_if_fits).is_err() {
            if !self.evict(|tier| tier <= highest_tier) {
                return false;
            }
        }
        true
    }

    /// Evicts the cheapest loss among the allowed tiers. Returns whether there was any.
    fn evict(&self, is_allowed: impl Fn(Tier) -> bool) -> bool {
        let holders = self.holders();
        let candidates = holders.iter().filter_map(|holder| Some((holder.candidate()?, holder)));
        let allowed = candidates.filter(|(candidate, _)| is_allowed(candidate.tier));
        let Some((_, holder)) = allowed.min_by_key(|(candidate, _)| *candidate) else {
            return false;
        };
        holder.evict();
        true
    }

    fn holders(&self) -> Vec<Arc<dyn Evictable>> {
        self.holders.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn percent(&self, percent: u64) -> u64 {
        self.limit / 100 * percent
    }

    /// The owner of `bytes` that have been added to the total.
    fn reservation(self: &Arc<Self>, consumer: Consumer, bytes: u64) -> Reservation {
        self.used_by[consumer as usize].fetch_add(bytes, SeqCst);
        Reservation { pool: Arc::clone(self), consumer, bytes }
    }

    fn permit(self: &Arc<Self>, bytes: u64) -> ReadPermit {
        ReadPermit::new(self.reservation(Consumer::Batches, bytes))
    }

    fn wake_waiting_read(&self) {
        if self.waiting.load(SeqCst) > 0 {
            self.released.notify_waiters();
        }
    }
}

/// Counts a waiting read, which may also be cancelled.
struct Waiting<'a>(&'a MemoryPool);

impl<'a> Waiting<'a> {
    fn new(pool: &'a MemoryPool) -> Self {
        pool.waiting.fetch_add(1, SeqCst);
        Self(pool)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, SeqCst);
    }
}

/// Bytes of a pool. Dropping it gives them back.
pub struct Reservation {
    pool: Arc<MemoryPool>,
    consumer: Consumer,
    bytes: u64,
}

impl Reservation {
    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Corrects an estimate to the real size. Growing is as [`MemoryPool::charge`].
    pub fn resize(&mut self, bytes: u64) {
        if bytes > self.bytes {
            let mut more = self.pool.charge(self.consumer, bytes - self.bytes);
            self.bytes += std::mem::take(&mut more.bytes);
        } else if bytes < self.bytes {
            let freed = self.bytes - bytes;
            self.bytes = bytes;
            self.pool.used_by[self.consumer as usize].fetch_sub(freed, SeqCst);
            let used = self.pool.used.fetch_sub(freed, SeqCst);
            debug_assert!(used >= freed, "more bytes were given back than were reserved");
            self.pool.wake_waiting_read();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reservation({} bytes for {})", self.bytes, self.consumer.name())
    }
}

/// Room for a read, and a promise that it is given back soon.
#[derive(Debug)]
pub struct ReadPermit(Reservation);

impl ReadPermit {
    fn new(reservation: Reservation) -> Self {
        reservation.pool.permits.fetch_add(1, SeqCst);
        Self(reservation)
    }
}

impl Drop for ReadPermit {
    fn drop(&mut self) {
        // The bytes first, so that a waiting read never sees no permit and no room.
        self.0.resize(0);
        self.0.pool.permits.fetch_sub(1, SeqCst);
        self.0.pool.wake_waiting_read();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    /// One thing of a fixed tier.
    struct Holder(Tier, Mutex<Option<Reservation>>);

    impl Evictable for Holder {
        fn candidate(&self) -> Option<Candidate> {
            let candidate = Candidate { tier: self.0, last_used: Instant::now() };
            self.1.lock().is_some().then_some(candidate)
        }

        fn evict(&self) {
            self.1.lock().take();
        }
    }

    fn hold(pool: &Arc<MemoryPool>, tier: Tier, consumer: Consumer, bytes: u64) -> Arc<Holder> {
        let holder = Arc::new(Holder(tier, Mutex::new(Some(pool.charge(consumer, bytes)))));
        pool.register(Arc::downgrade(&holder) as _);
        holder
    }

    fn are_held<const N: usize>(holders: [&Arc<Holder>; N]) -> [bool; N] {
        holders.map(|holder| holder.1.lock().is_some())
    }

    #[test]
    fn each_consumer_evicts_only_what_is_worth_less() {
        let pool = MemoryPool::new(1000);
        let window = hold(&pool, Tier::Window, Consumer::Windows, 250);
        let cache = hold(&pool, Tier::Cache, Consumer::Caches, 200);
        let ended = hold(&pool, Tier::EndedCache, Consumer::Caches, 200);
        let all = [&ended, &cache, &window];

        let _more_cache = pool.try_reserve(Consumer::Caches, 200).unwrap();
        assert_eq!(are_held(all), [false, true, true]);
        assert!(pool.try_reserve(Consumer::Caches, 200).is_none());

        let _more_window = pool.try_reserve(Consumer::Windows, 300).unwrap();
        assert_eq!(are_held(all), [false, false, true]);
        assert!(pool.try_reserve(Consumer::Windows, 300).is_none());

        let _batch = pool.charge(Consumer::Batches, 400);
        assert_eq!(are_held(all), [false, false, false]);
        assert_eq!(Consumer::ALL.map(|consumer| pool.used_by(consumer)), [400, 300, 200, 0]);
    }

    #[test]
    fn indexes_past_their_share_evict_indexes_and_spare_caches() {
        let pool = MemoryPool::new(1000);
        let cache = hold(&pool, Tier::Cache, Consumer::Caches, 500);
        let index = hold(&pool, Tier::Index, Consumer::Indexes, 80);
        let _newer = pool.charge(Consumer::Indexes, 80);
        assert_eq!(are_held([&cache, &index]), [true, false]);
    }

    #[test]
    fn reads_wait_in_turn_for_the_permits_before_them() {
        let pool = MemoryPool::new(1000);
        let first = pool.reserve_read(800).now_or_never().unwrap();
        let mut large = pool.reserve_read(800).boxed();
        let mut small = pool.reserve_read(100).boxed();
        assert!((&mut large).now_or_never().is_none());
        assert!((&mut small).now_or_never().is_none(), "it would fit, but came later");
        assert!(pool.reserve_read(0).now_or_never().is_some());

        drop(first);
        let permits = [large, small].map(|read| read.now_or_never().unwrap());
        assert_eq!(pool.used(), 900);
        drop(permits);
        assert_eq!(pool.used(), 0);
    }

    #[test]
    fn one_read_at_a_time_passes_the_limit_when_waiting_cannot_help() {
        let pool = MemoryPool::new(1000);
        let _unsent = pool.charge(Consumer::Batches, 900);
        let first = pool.reserve_read(5000).now_or_never().unwrap();
        let mut second = pool.reserve_read(5000).boxed();
        assert!((&mut second).now_or_never().is_none());
        drop(first);
        assert!(second.now_or_never().is_some());
    }

    #[test]
    fn a_read_does_not_wait_for_ever_on_a_busy_job() {
        let pool = MemoryPool::new(1000);
        let _busy = pool.reserve_read(800).now_or_never().unwrap();
        let mut read = pool.reserve_read(800).boxed();
        for _ in 0..MAX_WAIT_TICKS {
            assert!((&mut read).now_or_never().is_none());
            pool.handle_tick(Instant::now());
        }
        assert!(read.now_or_never().is_some());
    }

    #[test]
    fn a_cancelled_read_holds_up_no_other() {
        let pool = MemoryPool::new(1000);
        let _first = pool.reserve_read(800).now_or_never().unwrap();
        assert!(pool.reserve_read(800).now_or_never().is_none());
        assert!(pool.reserve_read(100).now_or_never().is_some());
    }

    #[test]
    fn a_reservation_follows_the_real_size() {
        let pool = MemoryPool::new(1000);
        let mut block = pool.charge(Consumer::Windows, 300);
        for bytes in [200, 1500, 50] {
            block.resize(bytes);
            assert_eq!((pool.used(), pool.used_by(Consumer::Windows)), (bytes, bytes));
        }
    }
}
