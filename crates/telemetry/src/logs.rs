//! Logs, on standard error.

use std::{
    fmt,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Map, Value};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    fmt::{
        FmtContext, FormatEvent, FormatFields,
        format::Writer,
        time::{FormatTime, SystemTime},
    },
    prelude::*,
    registry::LookupSpan,
};

/// Starts logging, as text or as one JSON object a line. `FOREBAY_LOG` is a level, or a list such
/// as `forebay=debug,h2=warn`.
pub fn start(json: bool) {
    let default = Targets::new().with_target("forebay", Level::INFO).with_default(Level::WARN);
    let chosen = crate::variable("FOREBAY_LOG").and_then(|filter| filter.parse().ok());
    // Below this level the exporters print their settings, which can hold a collector's password.
    let filter = chosen.unwrap_or(default).with_target("opentelemetry", LevelFilter::WARN);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let lines =
        if json { lines.event_format(Json).boxed() } else { lines.with_target(false).boxed() };
    let _ = tracing_subscriber::registry().with(lines.with_filter(filter)).try_init();
}

/// Logs a warning as `tracing::warn!` does, but only a few a minute from one place. The next that
/// is logged has the number of those left out as `suppressed`.
#[macro_export]
macro_rules! warn_limited {
    ($($arguments:tt)*) => {{
        static LIMIT: $crate::logs::RateLimit = $crate::logs::RateLimit::new();
        if let Some(suppressed) = LIMIT.admit(std::time::Instant::now()) {
            tracing::warn!(suppressed = Some(suppressed).filter(|&count| count > 0), $($arguments)*);
        }
    }};
}

/// Admits a burst of lines, and then one at each interval.
#[derive(Default)]
pub struct RateLimit(Mutex<(Option<Instant>, u64)>);

impl RateLimit {
    const BURST: u32 = 10;
    const INTERVAL: Duration = Duration::from_secs(6);

    /// One that has admitted nothing yet.
    pub const fn new() -> Self {
        Self(Mutex::new((None, 0)))
    }

    /// If a line may be logged, gives the number that were refused since the last one.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        let (paid_until, refused) = &mut *self.0.lock();
        let paid = paid_until.map_or(now, |until| until.max(now));
        if paid - now > Self::INTERVAL * (Self::BURST - 1) {
            *refused += 1;
            return None;
        }
        *paid_until = Some(paid + Self::INTERVAL);
        Some(std::mem::take(refused))
    }
}

struct Json;

/// A line's fields, with text and numbers as they are.
struct JsonFields(Map<String, Value>);

impl Visit for JsonFields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().into(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl<S, N> FormatEvent<S, N> for Json
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut fields = JsonFields(Map::new());
        event.record(&mut fields);
        let (mut line, mut time) = (fields.0, String::new());
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        line.insert("timestamp".into(), time.into());
        line.insert("level".into(), event.metadata().level().as_str().into());
        line.insert("target".into(), event.metadata().target().into());
        writeln!(writer, "{}", Value::Object(line))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_then_counted() {
        let (limit, start) = (RateLimit::new(), Instant::now());
        assert_eq!((0..100).filter_map(|_| limit.admit(start)).count(), 10);
        let later = start + RateLimit::INTERVAL;
        assert_eq!([limit.admit(later), limit.admit(later)], [Some(90), None]);
    }
}
