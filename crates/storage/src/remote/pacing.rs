//! How many requests to have in flight to one endpoint, and when one of them counts as slow.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

const FIRST_LIMIT: f64 = 64.0;
const MIN_LIMIT: f64 = 2.0;
const MAX_LIMIT: usize = 512;
/// What each success adds to the limit while requests are waiting for a slot. The limit then grows
/// by half in each round trip.
const GROWTH: f64 = 0.5;
/// Stores throttle a few requests at any rate. Only a larger share of the latest means overload.
const OVERLOAD_SHARE: f64 = 0.12;
const LATEST_REQUESTS: f64 = 48.0;
/// The share of requests that may be hedged, which is to be sent again while still in flight.
const HEDGE_SHARE: f64 = 0.03;
/// The hedges to start with, and the most that can be saved up. A store that is slow for every
/// request gets them all, so starting with many would fetch much of a small data set twice.
const FIRST_HEDGES: f64 = 3.0;
const MAX_HEDGES: f64 = 32.0;
/// Only successes earn hedges, so when every request has stalled for this long, one is granted.
const QUIET: Duration = Duration::from_secs(1);
pub const MIN_HEDGE_DELAY: Duration = Duration::from_millis(100);
/// The delay while no request of a like size has been timed.
const FIRST_HEDGE_DELAY: Duration = Duration::from_secs(3);

pub(super) struct Pacing {
    slots: Semaphore,
    congestion: Mutex<Congestion>,
}

/// What the requests so far have shown about the endpoint.
struct Congestion {
    limit: f64,
    max_limit: f64,
    /// The slots in existence, free or not. When the limit is cut, those over it are removed as
    /// their requests finish.
    slots: usize,
    last_cut: Option<Instant>,
    /// The share of the latest requests that were throttled.
    throttled: f64,
    answered: bool,
    hedges: f64,
    /// When a request last succeeded, or was hedged.
    active: Instant,
    /// By size class, the smoothed seconds that a request takes and their mean deviation.
    times: [Option<(f64, f64)>; 8],
}

/// The right to have one request in flight.
pub(super) struct Slot<'a> {
    pacing: &'a Pacing,
    pub since: Instant,
}

/// Sizes up to 64 KiB are one class, and each doubling from there is another.
fn size_class(bytes: u64) -> usize {
    ((bytes >> 15).max(1).ilog2() as usize).min(7)
}

impl Pacing {
    pub fn new() -> Self {
        let max_limit = (crate::local::descriptor_limit() / 4).clamp(8, MAX_LIMIT) as f64;
        let limit = FIRST_LIMIT.min(max_limit);
        let congestion = Congestion {
            limit,
            max_limit,
            slots: limit as usize,
            last_cut: None,
            throttled: 0.0,
            answered: false,
            hedges: FIRST_HEDGES,
            active: Instant::now(),
            times: [None; 8],
        };
        Self { slots: Semaphore::new(congestion.slots), congestion: Mutex::new(congestion) }
    }

    pub async fn slot(&self) -> Slot<'_> {
        self.slots.acquire().await.expect("the semaphore is never closed").forget();
        Slot { pacing: self, since: Instant::now() }
    }

    /// Whether any request has succeeded.
    pub fn has_answered(&self) -> bool {
        self.congestion.lock().answered
    }

    /// How long to wait for `bytes` before asking for them a second time.
    pub fn hedge_delay(&self, bytes: u64) -> Duration {
        let slow = |(mean, deviation): (f64, f64)| (mean + 4.0 * deviation).max(3.0 * mean);
        let seconds = self.congestion.lock().times[size_class(bytes)].map(slow);
        seconds.map_or(FIRST_HEDGE_DELAY, Duration::from_secs_f64).max(MIN_HEDGE_DELAY)
    }

    /// Whether a hedge may be sent. None is while the server is asking for less.
    pub fn take_hedge(&self) -> bool {
        let mut congestion = self.congestion.lock();
        let calm = congestion.last_cut.is_none_or(|cut| cut.elapsed() > Duration::from_secs(1));
        let allowed = calm && (congestion.hedges >= 1.0 || congestion.active.elapsed() > QUIET);
        if allowed {
            congestion.hedges = (congestion.hedges - 1.0).max(0.0);
            congestion.active = Instant::now();
        }
        allowed
    }

    pub fn timed(&self, bytes: u64, time: Duration) {
        let (seconds, times) = (time.as_secs_f64(), &mut self.congestion.lock().times);
        let (mean, deviation) = times[size_class(bytes)].get_or_insert((seconds, seconds / 2.0));
        // Uncapped, one stalled request would raise the mean enough to delay the next hedges.
        let seconds = seconds.min(3.0 * *mean);
        *deviation += ((seconds - *mean).abs() - *deviation) / 8.0;
        *mean += (seconds - *mean) / 16.0;
    }
}

impl Slot<'_> {
    pub fn succeeded(self) {
        let mut congestion = self.pacing.congestion.lock();
        congestion.answered = true;
        congestion.active = Instant::now();
        congestion.throttled -= congestion.throttled / LATEST_REQUESTS;
        congestion.hedges = (congestion.hedges + HEDGE_SHARE).min(MAX_HEDGES);
        if self.pacing.slots.available_permits() == 0 && !self.predates_cut(&congestion) {
            congestion.limit = (congestion.limit + GROWTH).min(congestion.max_limit);
        }
    }

    /// Under overload, halves the limit, once for all the requests that were in flight together.
    pub fn throttled(self) {
        let mut congestion = self.pacing.congestion.lock();
        if self.predates_cut(&congestion) {
            return;
        }
        congestion.throttled += (1.0 - congestion.throttled) / LATEST_REQUESTS;
        if congestion.throttled > OVERLOAD_SHARE {
            congestion.throttled = OVERLOAD_SHARE / 2.0;
            congestion.limit = (congestion.limit / 2.0).max(MIN_LIMIT);
            congestion.last_cut = Some(Instant::now());
            congestion.slots -= self
                .pacing
                .slots
                .forget_permits(congestion.slots.saturating_sub(congestion.limit as usize));
        }
    }

    fn predates_cut(&self, congestion: &Congestion) -> bool {
        congestion.last_cut.is_some_and(|cut| self.since <= cut)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let mut congestion = self.pacing.congestion.lock();
        congestion.slots -= 1;
        let free = (congestion.limit as usize).saturating_sub(congestion.slots);
        congestion.slots += free;
        self.pacing.slots.add_permits(free);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn take_all(pacing: &Pacing) -> Vec<Slot<'_>> {
        std::iter::from_fn(|| pacing.slot().now_or_never()).collect()
    }

    #[test]
    fn a_stall_does_not_put_off_later_hedges_but_a_slower_link_does() {
        let pacing = Pacing::new();
        let time = |count, ms| {
            for _ in 0..count {
                pacing.timed(1, Duration::from_millis(ms));
            }
        };
        time(50, 50);
        time(1, 30_000);
        assert!(pacing.hedge_delay(1) < Duration::from_millis(200));
        time(50, 1000);
        assert!(pacing.hedge_delay(1) > Duration::from_secs(1));
    }

    #[test]
    fn stray_throttles_cost_no_concurrency() {
        let pacing = Pacing::new();
        let first = take_all(&pacing).len();
        for number in 0..1000 {
            let slot = pacing.slot().now_or_never().unwrap();
            if number % 25 == 0 { slot.throttled() } else { slot.succeeded() }
        }
        assert_eq!(take_all(&pacing).len(), first);
    }

    #[test]
    fn a_burst_of_throttles_halves_the_limit_once_and_it_grows_back() {
        let pacing = Pacing::new();
        let slots = take_all(&pacing);
        let first = slots.len();
        for slot in slots {
            slot.throttled();
        }
        let mut slots = take_all(&pacing);
        assert_eq!(slots.len(), first / 2);
        assert!(!pacing.take_hedge());
        for _ in 0..2 * first {
            slots.remove(0).succeeded();
            slots.extend(take_all(&pacing));
        }
        assert!(slots.len() >= first);
    }
}
