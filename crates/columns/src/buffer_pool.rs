//! The process-wide pool behind large buffers.
//!
//! A fresh allocation costs a page fault every 4 KiB, which is more than most stages spend on
//! those bytes, so freed buffers wait here for their next use.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    mem::ManuallyDrop,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use rustix::mm::{Advice, madvise};

#[cfg(target_os = "linux")]
const RETURN_PAGES: Advice = Advice::LinuxDontNeed;
#[cfg(not(target_os = "linux"))]
const RETURN_PAGES: Advice = Advice::DontNeed;
/// Smaller buffers come from the allocator, which reuses them well by itself.
const MIN_POOLED_LINES: usize = (8 << 10) / LINE;
/// How long a buffer may wait unused.
const MAX_IDLE: Duration = Duration::from_secs(2);
pub(crate) const LINE: usize = size_of::<Line>();

/// A cache line. This alignment suits SIMD, and lets JAX adopt a buffer without a copy.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; 64]);

pub(crate) type Lines = Box<[Line]>;

/// The bytes of large buffers in this process.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolUsage {
    /// In use.
    pub live: usize,
    /// Waiting for reuse.
    pub idle: usize,
}

/// Keeps the buffers in use and idle within `bytes` together, as far as freeing idle ones can,
/// starting now. If there is nothing to free, it costs one lock and no system call.
pub fn limit_pool(bytes: usize) {
    let evicted = lock().set_limit(bytes);
    free_at_once(evicted);
}

/// Frees idle buffers until at most `bytes` of them are left.
pub fn limit_idle_buffers(bytes: usize) {
    let mut pool = lock();
    if let Some(excess @ 1..) = pool.usage.idle.checked_sub(bytes) {
        let evicted = pool.evict(excess);
        drop(pool);
        free_at_once(evicted);
    }
}

/// The bytes in use and idle now.
pub fn pool_usage() -> PoolUsage {
    lock().usage
}

/// Frees the buffers that have been idle for a while, or with `all` every idle one.
pub fn trim_pool(all: bool) {
    let evicted = lock().evict(if all { usize::MAX } else { 0 });
    drop(evicted);
}

/// Lets the buffer at `address` be freed again, after [`Buffer::hold`](crate::Buffer::hold).
pub fn release_held(address: usize) {
    lock().held.remove(&address);
}

/// Has the pool reuse this buffer but never free it, unless it is too small for the pool.
pub(crate) fn hold(buffer: &Lines) -> bool {
    let is_pooled = buffer.len() >= MIN_POOLED_LINES;
    if is_pooled {
        lock().held.insert(buffer.as_ptr().addr());
    }
    is_pooled
}

/// At least `bytes` bytes with unspecified contents.
pub(crate) fn take(bytes: usize) -> Lines {
    let mut lines = bytes.div_ceil(LINE);
    if lines >= MIN_POOLED_LINES {
        // Eight sizes to each doubling: similar requests share buffers, and waste is under 1/8.
        lines = lines.next_multiple_of(1 << (lines.ilog2() - 3));
        let mut pool = lock();
        if let Some(buffer) = pool.reuse(lines) {
            return buffer;
        }
        let is_over_limit = pool.usage.live + pool.usage.idle + lines * LINE > pool.limit;
        let evicted = pool.make_room(lines);
        drop(pool);
        if is_over_limit {
            free_at_once(evicted);
        }
    }
    bytemuck::zeroed_slice_box(lines)
}

/// Ends the use of a buffer from [`take`].
pub(crate) fn give_back(buffer: Lines) {
    if buffer.len() >= MIN_POOLED_LINES {
        let refused = lock().release(buffer);
        free_at_once(refused);
    }
}

/// Frees buffers when memory is short, and gives their pages back to the system. The allocator would
/// hold on to them for a second or more, while those that replace them are already being filled.
#[allow(unsafe_code)]
fn free_at_once(buffers: impl IntoIterator<Item = Lines>) {
    for mut buffer in buffers {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
        let page = rustix::param::page_size();
        let Some(aligned) = bytes.get_mut(bytes.as_ptr().addr().wrapping_neg() % page..) else {
            continue;
        };
        let len = aligned.len() / page * page;
        // SAFETY: the range is whole pages within a buffer that this function owns. Afterwards they
        // hold zeros or their old bytes, and any bytes are valid lines. A failure only costs memory.
        let _ = unsafe { madvise(aligned.as_mut_ptr().cast(), len, RETURN_PAGES) };
    }
}

/// Freeing is slow, so the methods return the buffers to free, for after unlocking.
struct BufferPool {
    /// By size in lines, the most recently freed last: that one may still be in the CPU's cache.
    idle: BTreeMap<usize, Vec<IdleBuffer>>,
    /// The addresses of the buffers that must not be freed, in use or idle.
    held: BTreeSet<usize>,
    usage: PoolUsage,
    limit: usize,
}

struct IdleBuffer {
    buffer: Lines,
    since: Instant,
}

impl BufferPool {
    const fn new() -> Self {
        Self {
            idle: BTreeMap::new(),
            held: BTreeSet::new(),
            usage: PoolUsage { live: 0, idle: 0 },
            limit: usize::MAX,
        }
    }

    fn set_limit(&mut self, bytes: usize) -> Vec<Lines> {
        self.limit = bytes;
        if self.excess() == 0 || self.usage.idle == 0 {
            return Vec::new();
        }
        self.evict(self.excess())
    }

    /// An idle buffer of `lines` lines, or up to a quarter more.
    fn reuse(&mut self, lines: usize) -> Option<Lines> {
        let mut fitting = self.idle.range_mut(lines..=lines + lines / 4);
        let IdleBuffer { buffer, .. } = fitting.find_map(|(_, idle)| idle.pop())?;
        self.usage.idle -= buffer.len() * LINE;
        self.usage.live += buffer.len() * LINE;
        Some(buffer)
    }

    /// Counts a buffer that is about to be allocated.
    fn make_room(&mut self, lines: usize) -> Vec<Lines> {
        self.usage.live += lines * LINE;
        self.evict(self.excess())
    }

    /// Stores a buffer for reuse, or returns it if the pool is over its limit.
    fn release(&mut self, buffer: Lines) -> Option<Lines> {
        let is_over_limit = self.excess() > 0;
        self.usage.live -= buffer.len() * LINE;
        if is_over_limit && !self.held.contains(&buffer.as_ptr().addr()) {
            return Some(buffer);
        }
        self.usage.idle += buffer.len() * LINE;
        let same_size = self.idle.entry(buffer.len()).or_default();
        same_size.push(IdleBuffer { buffer, since: Instant::now() });
        None
    }

    /// The bytes over the limit.
    fn excess(&self) -> usize {
        (self.usage.live + self.usage.idle).saturating_sub(self.limit)
    }

    /// Removes the buffers that have been idle for too long, and at least `bytes` bytes if it can.
    fn evict(&mut self, mut bytes: usize) -> Vec<Lines> {
        let now = Instant::now();
        let mut evicted = Vec::new();
        for (lines, same_size) in &mut self.idle {
            let size = lines * LINE;
            if bytes == 0 && same_size.first().is_none_or(|oldest| now - oldest.since <= MAX_IDLE) {
                continue;
            }
            let goes = |idle: &mut IdleBuffer| {
                let is_due = bytes > 0 || now - idle.since > MAX_IDLE;
                let goes = is_due && !self.held.contains(&idle.buffer.as_ptr().addr());
                if goes {
                    bytes = bytes.saturating_sub(size);
                    self.usage.idle -= size;
                }
                goes
            };
            evicted.extend(same_size.extract_if(.., goes).map(|idle| idle.buffer));
        }
        evicted
    }
}

/// The standard mutex, because a forked child can unlock it. `parking_lot`'s might hand itself to
/// a waiting thread, which the child does not have.
static POOL: Mutex<BufferPool> = Mutex::new(BufferPool::new());

fn lock() -> MutexGuard<'static, BufferPool> {
    register_fork_handlers();
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// The pool's lock, while this thread forks. With no destructor, it is usable even at exit.
    static FORK_GUARD: RefCell<Option<ManuallyDrop<MutexGuard<'static, BufferPool>>>> =
        const { RefCell::new(None) };
}

/// Makes every fork hold the pool's lock. Otherwise a child could inherit it from a thread that
/// stayed in the parent, and would wait for ever.
#[allow(unsafe_code)]
fn register_fork_handlers() {
    // A `Once` is a lock that a child could inherit too. Without one, racing threads may each
    // register the handlers, so a second call of either must do nothing.
    static REGISTERED: AtomicBool = AtomicBool::new(false);

    extern "C" fn before_fork() {
        FORK_GUARD.with_borrow_mut(|guard| {
            if guard.is_none() {
                let pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
                *guard = Some(ManuallyDrop::new(pool));
            }
        });
    }

    extern "C" fn after_fork() {
        if let Some(guard) = FORK_GUARD.take() {
            drop(ManuallyDrop::into_inner(guard));
        }
    }

    if !REGISTERED.load(Ordering::Acquire) {
        // SAFETY: the handlers are safe functions, and the child's only unlocks a mutex.
        let status =
            unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork)) };
        assert_eq!(status, 0, "no memory to register a fork handler");
        REGISTERED.store(true, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn freeing_a_buffer_spares_its_neighbours() {
        let sizes = (0..200).map(|number| MIN_POOLED_LINES + 7 * number);
        let buffers = sizes.map(|lines| vec![Line([7; 64]); lines].into_boxed_slice());
        let (freed, kept): (Vec<Lines>, Vec<_>) = buffers.partition(|lines| lines.len() % 2 == 0);
        free_at_once(freed);
        assert!(kept.iter().flatten().all(|line| line.0 == [7; 64]));
    }

    const LINES: usize = 1024;
    const BYTES: usize = LINES * LINE;

    /// A pool of its own, with `live` buffers in use and `idle` waiting.
    fn pool_with(live: usize, idle: usize) -> BufferPool {
        let mut pool = BufferPool::new();
        pool.make_room((live + idle) * LINES);
        for _ in 0..idle {
            assert!(pool.release(bytemuck::zeroed_slice_box(LINES)).is_none());
        }
        pool
    }

    #[test]
    fn a_freed_buffer_serves_the_next_request_of_about_its_size() {
        let mut pool = pool_with(0, 1);
        assert!(pool.reuse(LINES + 1).is_none());
        assert!(pool.reuse(LINES / 2).is_none());
        assert_eq!(pool.reuse(LINES - 100).map(|buffer| buffer.len()), Some(LINES));
        assert_eq!((pool.usage.live, pool.usage.idle), (BYTES, 0));
    }

    #[test]
    fn a_lower_limit_frees_idle_buffers_at_once() {
        let mut pool = pool_with(2, 4);
        // No buffer expires, however slowly this test runs.
        for idle in pool.idle.values_mut().flatten() {
            idle.since += Duration::from_secs(3600);
        }
        assert_eq!(pool.set_limit(6 * BYTES).len(), 0);
        assert_eq!(pool.set_limit(4 * BYTES + 1).len(), 2);
        assert_eq!(pool.set_limit(BYTES).len(), 2);
        assert_eq!((pool.usage.live, pool.usage.idle), (2 * BYTES, 0));

        assert!(pool.release(bytemuck::zeroed_slice_box(LINES)).is_some());
        assert!(pool.release(bytemuck::zeroed_slice_box(LINES)).is_none());
        assert_eq!((pool.usage.live, pool.usage.idle), (0, BYTES));
    }

    /// Forks, and tells whether the child found the pool unlocked and could use it.
    #[allow(unsafe_code)]
    fn a_child_can_allocate() -> bool {
        // SAFETY: the child uses only the pool and the allocator, and then exits without unwinding.
        let child = unsafe { libc::fork() };
        assert!(child >= 0, "cannot fork");
        if child == 0 {
            let is_unlocked = POOL.try_lock().is_ok();
            if is_unlocked {
                give_back(take(BYTES));
            }
            // SAFETY: it takes no pointers.
            unsafe { libc::_exit(i32::from(!is_unlocked)) }
        }
        let mut status = -1;
        // SAFETY: `status` outlives the call.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        status == 0
    }

    #[test]
    fn a_fork_never_leaves_the_pool_locked() {
        give_back(take(BYTES));
        let done = AtomicBool::new(false);
        let failures = thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    while !done.load(Ordering::Relaxed) {
                        give_back(take(BYTES));
                    }
                });
            }
            let failures = (0..50).filter(|_| !a_child_can_allocate()).count();
            done.store(true, Ordering::Relaxed);
            failures
        });
        assert_eq!(failures, 0);
    }
}
