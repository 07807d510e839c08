//! Holding every request back until a server's quota is renewed.

use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::fault::{Fault, header, retry_after};

/// Servers round their times to whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
/// So that a wrong header cannot shut us out for long, the server is asked again after this.
const MAX_PAUSE: Duration = Duration::from_secs(3600);

/// One of a server's quotas.
pub(super) struct RateLimit {
    /// The server's name, as messages give it.
    server: String,
    remedy: &'static str,
    pause: Mutex<Option<Pause>>,
}

struct Pause {
    until: Instant,
    /// Whether any request has had to wait.
    is_felt: bool,
}

impl Pause {
    fn left(&self) -> Option<Duration> {
        self.until.checked_duration_since(Instant::now())
    }
}

impl RateLimit {
    pub fn new(server: impl Into<String>, remedy: &'static str) -> Self {
        Self { server: server.into(), remedy, pause: Mutex::default() }
    }

    /// Fails if no request may be sent now.
    pub fn check(&self) -> Result<(), Fault> {
        let Some(pause) = &mut *self.pause.lock() else { return Ok(()) };
        let Some(left) = pause.left() else { return Ok(()) };
        if !std::mem::replace(&mut pause.is_felt, true) {
            tracing::warn!("waiting for {}", self.describe(left));
        }
        Err(Fault::RateLimited { wait: left, what: self.describe(left) })
    }

    /// Pauses if an answer says that the quota is used up, and tells whether it did.
    pub fn note(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        let asked = retry_after(headers).filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
        let Some(wait) = asked.max(time_to_renewal(headers)) else { return false };
        let until = Instant::now() + wait.min(MAX_PAUSE) + ROUNDING;
        match &mut *self.pause.lock() {
            Some(pause) if pause.left().is_some() => pause.until = pause.until.max(until),
            pause => *pause = Some(Pause { until, is_felt: false }),
        }
        true
    }

    pub fn waiting_for(&self) -> Option<String> {
        self.pause
            .lock()
            .as_ref()
            .filter(|pause| pause.is_felt)?
            .left()
            .map(|left| self.describe(left))
    }

    fn describe(&self, left: Duration) -> String {
        let seconds = left.as_secs_f64().ceil();
        format!("{}'s rate limit, which lifts in {seconds:.0} s; {}", self.server, self.remedy)
    }
}

/// The wait that a header such as `RateLimit: "api";r=0;t=55` asks for: `r` requests remain for
/// the next `t` seconds.
pub(super) fn time_to_renewal(headers: &HeaderMap) -> Option<Duration> {
    let wait = |quota: &str| {
        let number = |name: &str| -> Option<u64> {
            let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
        };
        if number("r")? == 0 { number("t").map(Duration::from_secs) } else { None }
    };
    header(headers, "ratelimit")?.split(',').filter_map(wait).max()
}
