//! Counts of what has been read.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// Totals since a [`Storage`](crate::Storage) was made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Reads of a local file, and requests to a store.
    pub requests: u64,
    /// The bytes that they returned.
    pub bytes: u64,
    /// Requests made again after a fault.
    pub retries: u64,
    /// Answers in which a store asked for fewer requests.
    pub throttles: u64,
    /// Second copies sent of slow requests.
    pub hedges: u64,
    /// Time spent waiting for disks and stores, summed over concurrent callers.
    pub seconds_waited: f64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub requests: AtomicU64,
    pub bytes: AtomicU64,
    pub retries: AtomicU64,
    pub throttles: AtomicU64,
    pub hedges: AtomicU64,
    micros_waited: AtomicU64,
    pub latency_observer: OnceLock<Box<dyn Fn(Duration) + Send + Sync>>,
}

impl Counters {
    pub fn read(&self, requests: usize, bytes: u64) {
        self.requests.fetch_add(requests as u64, Relaxed);
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn waited(&self, since: Instant) {
        self.micros_waited.fetch_add(since.elapsed().as_micros() as u64, Relaxed);
    }

    /// Notes that one request to a store, or one read from a disk, has ended.
    pub fn timed(&self, since: Instant) {
        if let Some(observe) = self.latency_observer.get() {
            observe(since.elapsed());
        }
    }

    pub fn snapshot(&self) -> Stats {
        Stats {
            requests: self.requests.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            retries: self.retries.load(Relaxed),
            throttles: self.throttles.load(Relaxed),
            hedges: self.hedges.load(Relaxed),
            seconds_waited: self.micros_waited.load(Relaxed) as f64 / 1e6,
        }
    }
}
