//! Trying a request until it succeeds or patience runs out.

use std::{
    hash::{BuildHasher, RandomState},
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use forebay_plan::{ErrorOrigin, Result};

use super::{Endpoint, Fault, pacing::Slot};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MAX_PAUSE: Duration = Duration::from_secs(4);
/// An endpoint that has never answered is more likely mistyped than busy.
const FIRST_PATIENCE: Duration = Duration::from_secs(5);
/// How long a denial that may pass is tried again.
const DENIAL_PATIENCE: Duration = Duration::from_secs(5);
/// The longest that one request waits for quotas to be renewed, which is several of their periods.
const RATE_LIMIT_PATIENCE: Duration = Duration::from_secs(1800);

/// The attempts at one request.
pub(super) struct Tries<'a> {
    endpoint: &'a Endpoint,
    url: &'a str,
    /// The start of the first of the attempts that have failed in a row.
    failing_since: Option<Instant>,
    pause: Duration,
    renewals: u8,
    rate_limited_for: Duration,
}

impl<'a> Tries<'a> {
    pub fn new(endpoint: &'a Endpoint, url: &'a str) -> Self {
        let rate_limited_for = Duration::ZERO;
        Self {
            endpoint,
            url,
            failing_since: None,
            pause: FIRST_PAUSE,
            renewals: 0,
            rate_limited_for,
        }
    }

    pub async fn begin(&self) -> Slot<'a> {
        let slot = self.endpoint.pacing.slot().await;
        self.endpoint.counters.read(1, 0);
        slot
    }

    /// Notes that the latest attempt brought some bytes.
    pub fn progressed(&mut self) {
        self.failing_since = Some(Instant::now());
        self.pause = FIRST_PAUSE;
    }

    /// Waits until the next attempt is due, or gives the error if there is to be none.
    pub async fn failed(&mut self, slot: Slot<'_>, fault: Fault) -> Result<()> {
        let Endpoint { counters, pacing, patience, .. } = self.endpoint;
        let (mut patience, mut asked) = (*patience, None);
        let failing_for = self.failing_since.get_or_insert(slot.since).elapsed();
        if matches!(fault, Fault::Throttled(_)) {
            counters.throttles.fetch_add(1, Relaxed);
            slot.throttled();
        } else {
            drop(slot);
        }
        let denial_left = patience.min(DENIAL_PATIENCE).saturating_sub(failing_for);
        let (reason, cause) = match fault {
            // One renewal may find the region, and a second the credentials.
            Fault::Stale(_) | Fault::Lapsed(_) if self.renewals < 2 => {
                self.renewals += 1;
                return Ok(());
            }
            Fault::Lapsed(_) if pacing.has_answered() && !denial_left.is_zero() => {
                return self.back_off(None, denial_left).await;
            }
            Fault::Refused(_) if !denial_left.is_zero() => {
                return self.back_off(None, denial_left).await;
            }
            Fault::Fatal(error)
            | Fault::Stale(error)
            | Fault::Lapsed(error)
            | Fault::Refused(error) => {
                return Err(error.with_origin(ErrorOrigin::Storage).in_file(self.url));
            }
            Fault::Gone => return Err(crate::replaced(self.url)),
            Fault::RateLimited { wait, what } => return self.wait_for_quota(wait, &what).await,
            Fault::Failing(reason) => (reason, None),
            Fault::Unreachable { reason, cause } => {
                if !pacing.has_answered() {
                    patience = patience.min(FIRST_PATIENCE);
                }
                (reason, cause)
            }
            Fault::Throttled(wait) => {
                asked = wait;
                ("the server keeps asking for fewer requests".into(), None)
            }
        };
        let left = patience.saturating_sub(failing_for);
        if left.is_zero() {
            let message = format!("gave up after {:.0} s: {reason}", failing_for.as_secs_f64());
            let mut error = crate::unavailable(message).in_file(self.url);
            if let Some(cause) = cause {
                error = error.caused_by(cause);
            }
            return Err(error);
        }
        self.back_off(asked, left).await
    }

    /// Pauses for longer each time, and for at least what the server `asked`, but at most for `left`.
    async fn back_off(&mut self, asked: Option<Duration>, left: Duration) -> Result<()> {
        self.endpoint.counters.retries.fetch_add(1, Relaxed);
        tokio::time::sleep(jittered(self.pause).max(asked.unwrap_or_default()).min(left)).await;
        self.pause = (2 * self.pause).min(MAX_PAUSE);
        Ok(())
    }

    /// A wait whose end is known is no sign of a fault, so it does not use up the usual patience.
    async fn wait_for_quota(&mut self, wait: Duration, what: &str) -> Result<()> {
        self.rate_limited_for += wait;
        if self.rate_limited_for > RATE_LIMIT_PATIENCE {
            return Err(crate::unavailable(format!("gave up waiting for {what}")).in_file(self.url));
        }
        self.endpoint.counters.retries.fetch_add(1, Relaxed);
        tokio::time::sleep(wait).await;
        self.failing_since = None;
        Ok(())
    }
}

/// Between half of `pause` and all of it, so that those who failed together do not return together.
pub(super) fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + (RandomState::new().hash_one(()) % 512) as f64 / 1024.0)
}

/// Repeats a request that starts afresh each time.
pub(super) async fn retry<T, F: Future<Output = Result<T, Fault>>>(
    endpoint: &Endpoint,
    url: &str,
    request: impl Fn() -> F,
) -> Result<T> {
    let mut tries = Tries::new(endpoint, url);
    loop {
        let slot = tries.begin().await;
        match request().await {
            Ok(value) => {
                slot.succeeded();
                return Ok(value);
            }
            Err(fault) => tries.failed(slot, fault).await?,
        }
    }
}
