//! A wait says what it waits for, and ends.

use std::time::{Duration, Instant};

use forebay_plan::{Error, Result};

use crate::feed::Feed;

const FIRST_NOTICE: Duration = Duration::from_secs(5);
const LATER_NOTICES: Duration = Duration::from_secs(30);
/// Checks come several times a second. A longer gap means that the process was suspended, or that
/// the caller gave up on the wait and came back.
const MAX_GAP: Duration = Duration::from_secs(2);

/// One wait, for the job to open or for a batch.
pub(crate) struct Wait {
    timeout: Duration,
    checked: Instant,
    waited: Duration,
    /// How long it has been since `progress` changed.
    stalled: Duration,
    progress: u64,
    next_notice: Duration,
}

impl Wait {
    pub fn new(timeout: Duration) -> Self {
        let (waited, stalled) = Default::default();
        Self {
            timeout,
            checked: Instant::now(),
            waited,
            stalled,
            progress: 0,
            next_notice: FIRST_NOTICE,
        }
    }

    /// Call this whenever the wait goes on. An error ends it.
    pub fn check(&mut self, feed: &dyn Feed) -> Result<()> {
        feed.failure().map_or(Ok(()), Err)?;
        let (now, progress) = (Instant::now(), feed.progress());
        let passed = (now - std::mem::replace(&mut self.checked, now)).min(MAX_GAP);
        self.waited += passed;
        self.stalled += passed;
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.stalled = Duration::ZERO;
        }
        if self.stalled > self.timeout {
            let (timeout, cause) = (self.timeout.as_secs_f64(), feed.waiting_for());
            return Err(Error::unavailable(format!(
                "gave up after {timeout} s of waiting for {cause}"
            )));
        }
        if self.waited >= self.next_notice {
            tracing::warn!(
                "waiting for {} ({} s so far)",
                feed.waiting_for(),
                self.waited.as_secs()
            );
            self.next_notice = self.waited + LATER_NOTICES;
        }
        Ok(())
    }
}
