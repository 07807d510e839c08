//! Holding every request back until the hub's quota is renewed.

use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use crate::remote::fault::{Fault, header, retry_after};

/// The hub rounds its times to whole seconds.
const ROUNDING: Duration = Duration::from_secs(1);
/// So that a wrong header cannot shut a server out for long, the hub is asked again after this.
const MAX_PAUSE: Duration = Duration::from_secs(3600);

/// One of the hub's quotas.
#[derive(Default)]
pub(super) struct RateLimit(Mutex<Option<Pause>>);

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
    /// Fails if no request may be sent now.
    pub fn check(&self) -> Result<(), Fault> {
        let Some(pause) = &mut *self.0.lock() else { return Ok(()) };
        let Some(left) = pause.left() else { return Ok(()) };
        if !std::mem::replace(&mut pause.is_felt, true) {
            tracing::warn!("waiting for {}", describe(left));
        }
        Err(Fault::RateLimited { wait: left, what: describe(left) })
    }

    /// Pauses if an answer says that the quota is used up, and tells whether it did.
    pub fn note(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        let asked = retry_after(headers).filter(|_| status == StatusCode::TOO_MANY_REQUESTS);
        let Some(wait) = asked.max(time_to_renewal(headers)) else { return false };
        let until = Instant::now() + wait.min(MAX_PAUSE) + ROUNDING;
        match &mut *self.0.lock() {
            Some(pause) if pause.left().is_some() => pause.until = pause.until.max(until),
            pause => *pause = Some(Pause { until, is_felt: false }),
        }
        true
    }

    pub fn waiting_for(&self) -> Option<String> {
        self.0.lock().as_ref().filter(|pause| pause.is_felt)?.left().map(describe)
    }
}

fn describe(left: Duration) -> String {
    format!(
        "the Hugging Face Hub's rate limit, which lifts in {:.0} s; the limit is higher with \
         HF_TOKEN, and larger files need fewer requests",
        left.as_secs_f64().ceil()
    )
}

/// The wait that a header such as `RateLimit: "api";r=0;t=55` asks for: `r` requests remain for
/// the next `t` seconds.
fn time_to_renewal(headers: &HeaderMap) -> Option<Duration> {
    let wait = |quota: &str| {
        let number = |name: &str| -> Option<u64> {
            let mut pairs = quota.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
        };
        if number("r")? == 0 { number("t").map(Duration::from_secs) } else { None }
    };
    header(headers, "ratelimit")?.split(',').filter_map(wait).max()
}
