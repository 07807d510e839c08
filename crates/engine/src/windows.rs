//! The windows that a process holds in memory, within a budget.
//!
//! A window is read at most once for all the parts and ranks that need it at about the same time.
//! It goes when all its records have been served, or when another needs the room.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_task::Task;
use forebay_formats::Rows;
use forebay_plan::{Result, Window};
use futures::future::Shared;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use crate::cache::Budget;

const SLOT_BYTES: u64 = 8;
const BLOCK_BYTES: u64 = 64;

/// The windows of one job that stay in memory between uses: the current one, and the one before
/// for ranks that lag.
const KEPT_PER_JOB: usize = 2;
const MAX_IDLE: Duration = Duration::from_secs(20);
/// The semaphore counts in these units.
const UNIT: u64 = 64 << 10;

/// Neighbouring blocks that are read together, as one table.
pub(crate) type Run = Shared<Task<Result<Arc<Rows>>>>;

/// A window, and as much of its data as has been asked for.
pub(crate) struct Held {
    pub window: Window,
    /// For each block: its run, and its first row there.
    pub places: Vec<(u32, u32)>,
    pub runs: Vec<OnceLock<Run>>,
    bytes: u64,
    room: OnceCell<OwnedSemaphorePermit>,
    served: AtomicUsize,
}

impl Held {
    /// Groups the blocks into runs of at least `run_rows` rows, unless the window is there only
    /// for its order. A row takes `row_bytes`.
    pub fn new(window: Window, run_rows: Option<u64>, row_bytes: u64) -> Self {
        let (mut places, mut runs, mut rows) = (Vec::new(), 0, u64::MAX);
        for block in run_rows.iter().flat_map(|_| &window.blocks) {
            if Some(rows) >= run_rows {
                (runs, rows) = (runs + 1, 0);
            }
            places.push((runs - 1, rows as u32));
            rows += block.records.end - block.records.start;
        }
        // A slot and a view for each row, and the block's own bookkeeping.
        let per_row = SLOT_BYTES + run_rows.map_or(0, |_| row_bytes + 16);
        Self {
            bytes: window.slots.len() as u64 * per_row + window.blocks.len() as u64 * BLOCK_BYTES,
            window,
            places,
            runs: (0..runs).map(|_| OnceLock::new()).collect(),
            room: OnceCell::new(),
            served: AtomicUsize::new(0),
        }
    }
}

struct Kept {
    job: u64,
    held: Arc<Held>,
    since: Instant,
}

pub(crate) struct Windows {
    budget: Arc<Semaphore>,
    units: u32,
    /// Caches live in the same budget.
    caches: Arc<Budget>,
    /// Windows that no part needs right now, the most recently used last.
    kept: Mutex<Vec<Kept>>,
    /// How many windows wait for room. While any does, none is kept.
    waiting: AtomicUsize,
}

impl Windows {
    pub fn new(caches: Arc<Budget>) -> Self {
        let units = (caches.bytes() / UNIT).clamp(1, (u32::MAX >> 4).into()) as u32;
        let budget = Arc::new(Semaphore::new(units as usize));
        Self { budget, units, caches, kept: Mutex::default(), waiting: AtomicUsize::new(0) }
    }

    /// Waits until the window has its room. Callers hold one window at a time, so this cannot
    /// deadlock, and a window larger than the whole budget runs alone.
    pub async fn admit(&self, held: &Held) {
        struct Waiting<'a>(&'a AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        // A window takes its share of what the caches leave.
        let left = self.caches.bytes().saturating_sub(self.caches.used()).max(1);
        let units =
            ((held.bytes as f64 / left as f64).min(1.0) * f64::from(self.units)).ceil() as u32;
        let acquire = async || {
            if let Ok(room) = Arc::clone(&self.budget).try_acquire_many_owned(units) {
                return room;
            }
            self.waiting.fetch_add(1, Relaxed);
            let _waiting = Waiting(&self.waiting);
            self.drop_where(|_| true);
            Arc::clone(&self.budget).acquire_many_owned(units).await.expect("it is never closed")
        };
        held.room.get_or_init(acquire).await;
    }

    /// Notes that `rows` of a window have been served, and keeps it if more may be asked for.
    pub fn release(&self, job: u64, held: Arc<Held>, rows: usize) {
        let mut kept = self.kept.lock();
        let served = held.served.fetch_add(rows, Relaxed) + rows;
        let mut dropped: Vec<_> =
            kept.extract_if(.., |old| Arc::ptr_eq(&old.held, &held)).collect();
        if served < held.window.slots.len() && self.waiting.load(Relaxed) == 0 {
            let mut own = kept.iter().enumerate().rev().filter(|(_, old)| old.job == job);
            if let Some((place, _)) = own.nth(KEPT_PER_JOB - 1) {
                dropped.push(kept.remove(place));
            }
            kept.push(Kept { job, held, since: Instant::now() });
        }
        drop(kept);
    }

    pub fn drop_idle(&self) {
        self.drop_where(|kept| kept.since.elapsed() > MAX_IDLE);
    }

    pub fn drop_job(&self, job: u64) {
        self.drop_where(|kept| kept.job == job);
    }

    fn drop_where(&self, condition: impl Fn(&Kept) -> bool) {
        let dropped: Vec<_> = self.kept.lock().extract_if(.., |kept| condition(kept)).collect();
        drop(dropped);
    }
}
