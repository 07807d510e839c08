//! The process-wide pool behind large buffers.
//!
//! A fresh allocation costs a page fault every 4 KiB, which is more than most stages spend on
//! those bytes, so freed buffers wait here for their next use.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use parking_lot::{Mutex, MutexGuard};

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

struct Pool {
    /// By size, the most recently freed last: that one may still be in the CPU's cache.
    idle: BTreeMap<usize, Vec<(Lines, Instant)>>,
    usage: PoolUsage,
    limit: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: BTreeMap::new(),
    usage: PoolUsage { live: 0, idle: 0 },
    limit: usize::MAX,
});

/// Gives up rather than wait for ever, because a forked child may inherit the lock held.
fn lock() -> Option<MutexGuard<'static, Pool>> {
    POOL.try_lock().or_else(|| POOL.try_lock_for(Duration::from_millis(500)))
}

/// Frees idle buffers whenever they would take the total in use and idle past `bytes`.
pub fn limit_pool(bytes: usize) {
    if let Some(mut pool) = lock() {
        pool.limit = bytes;
    }
}

/// The bytes in use and idle now.
pub fn pool_usage() -> PoolUsage {
    lock().map(|pool| pool.usage).unwrap_or_default()
}

/// Frees the buffers that have been idle for a while, or with `all` every idle one.
pub fn trim_pool(all: bool) {
    let _freed = lock().map(|mut pool| pool.trim(all, 0));
}

/// At least `bytes` bytes with unspecified contents.
pub(crate) fn take(bytes: usize) -> Lines {
    let mut lines = bytes.div_ceil(LINE);
    if lines >= MIN_POOLED_LINES {
        // Eight sizes to each doubling: similar requests share buffers, and waste is under 1/8.
        lines = lines.next_multiple_of(1 << (lines.ilog2() - 3));
        if let Some(mut pool) = lock() {
            let mut fitting = pool.idle.range_mut(lines..=lines + lines / 4);
            if let Some((buffer, _)) = fitting.find_map(|(_, idle)| idle.pop()) {
                pool.usage.idle -= buffer.len() * LINE;
                pool.usage.live += buffer.len() * LINE;
                return buffer;
            }
            pool.usage.live += lines * LINE;
            let excess = (pool.usage.live + pool.usage.idle).saturating_sub(pool.limit);
            let _freed = pool.trim(false, excess);
            drop(pool);
        }
    }
    bytemuck::zeroed_slice_box(lines)
}

pub(crate) fn give_back(buffer: Lines) {
    if buffer.len() < MIN_POOLED_LINES {
        return;
    }
    let bytes = buffer.len() * LINE;
    if let Some(mut pool) = lock() {
        pool.usage.live = pool.usage.live.saturating_sub(bytes);
        if pool.usage.live + pool.usage.idle + bytes <= pool.limit {
            pool.usage.idle += bytes;
            pool.idle.entry(buffer.len()).or_default().push((buffer, Instant::now()));
        }
    }
}

impl Pool {
    /// Removes stale buffers, and others up to `excess` bytes, to be freed outside the lock.
    fn trim(&mut self, all: bool, mut excess: usize) -> Vec<Lines> {
        let (now, mut freed) = (Instant::now(), Vec::new());
        for (lines, idle) in &mut self.idle {
            let stale = idle.partition_point(|(_, since)| all || now - *since > MAX_IDLE);
            let count = stale.max(excess.div_ceil(lines * LINE)).min(idle.len());
            excess = excess.saturating_sub(count * lines * LINE);
            self.usage.idle -= count * lines * LINE;
            freed.extend(idle.drain(..count).map(|(buffer, _)| buffer));
        }
        freed
    }
}
