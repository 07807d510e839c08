//! Reads and writes that can be done without, such as those of indexes and caches.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_plan::{ErrorKind, Result};
use futures::future::{Either, select};
use parking_lot::Mutex;

use crate::{Storage, is_local, unavailable};

/// After an outage, or this many refusals in a row, requests to the location pause.
const MAX_REFUSALS: u32 = 8;
/// The pause doubles each time, so that a location that stays down costs ever less.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(600);
/// A write gets more time for its size.
const SLOW_BYTES_PER_SECOND: f64 = 1e6;

/// One folder or bucket, whose requests fail at once for a while after it has been in trouble.
pub struct BestEffort {
    storage: Storage,
    patience: Duration,
    /// Reads and writes are judged apart, since a location may be read-only or full.
    reads: Mutex<Health>,
    writes: Mutex<Health>,
}

#[derive(Default)]
struct Health {
    refusals: u32,
    pause: Duration,
    paused_until: Option<Instant>,
}

impl Health {
    fn is_paused(&self) -> bool {
        self.paused_until > Some(Instant::now())
    }

    fn pause(&mut self) {
        if !self.is_paused() {
            self.pause = (2 * self.pause).clamp(FIRST_PAUSE, MAX_PAUSE);
            self.paused_until = Some(Instant::now() + self.pause);
        }
    }
}

impl BestEffort {
    /// A store that takes longer than `patience` counts as down.
    pub fn new(storage: Storage, patience: Duration) -> Self {
        Self { storage, patience, reads: Mutex::default(), writes: Mutex::default() }
    }

    /// As [`Storage::get`].
    pub async fn get(&self, url: &str) -> Result<Option<Bytes>> {
        self.attempt(&self.reads, url, self.patience, self.storage.get(url)).await
    }

    /// Whether a write would be tried now, and so is worth preparing.
    pub fn takes_writes(&self) -> bool {
        !self.writes.lock().is_paused()
    }

    /// As [`Storage::put`].
    pub async fn put(&self, url: &str, bytes: Bytes) -> Result<()> {
        let sending = Duration::from_secs_f64(bytes.len() as f64 / SLOW_BYTES_PER_SECOND);
        self.attempt(&self.writes, url, self.patience + sending, self.storage.put(url, bytes)).await
    }

    async fn attempt<T>(
        &self,
        health: &Mutex<Health>,
        url: &str,
        patience: Duration,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        if health.lock().is_paused() {
            return Err(unavailable("the location keeps failing").in_file(url));
        }
        let outcome = if is_local(url) {
            request.await
        } else {
            match select(pin!(request), pin!(self.storage.sleep(patience))).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right(_) => Err(unavailable("the store does not answer").in_file(url)),
            }
        };
        match &outcome {
            Ok(_) => *health.lock() = Health::default(),
            Err(error) if error.kind() == ErrorKind::Unavailable && !is_local(url) => {
                health.lock().pause();
                self.writes.lock().pause();
            }
            Err(_) => {
                let mut health = health.lock();
                health.refusals += 1;
                if health.refusals >= MAX_REFUSALS {
                    health.pause();
                }
            }
        }
        outcome
    }
}
