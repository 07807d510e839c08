//! Times a loader's waits: logs what a long one is waiting for, and fails one that has stalled.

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
        Self {
            timeout,
            checked: Instant::now(),
            waited: Duration::ZERO,
            stalled: Duration::ZERO,
            progress: 0,
            next_notice: FIRST_NOTICE,
        }
    }

    /// Call this whenever the wait goes on. An error ends it.
    pub fn check(&mut self, feed: &dyn Feed) -> Result<()> {
        if let Some(error) = feed.failure() {
            return Err(error);
        }
        let now = Instant::now();
        let passed = (now - self.checked).min(MAX_GAP);
        self.checked = now;
        self.waited += passed;
        self.stalled += passed;
        let progress = feed.progress();
        if progress != self.progress {
            self.progress = progress;
            self.stalled = Duration::ZERO;
        }
        if self.stalled > self.timeout {
            let timeout = self.timeout.as_secs_f64();
            let cause = feed.waiting_for();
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
