//! Logs, on standard error.

use std::fmt;

use serde_json::{Map, Value};
use tracing::{Event, Level, Subscriber, field::Field};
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

struct Json;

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
        let (mut line, mut time) = (Map::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            line.insert(field.name().into(), format!("{value:?}").into());
        });
        SystemTime.format_time(&mut Writer::new(&mut time))?;
        line.insert("timestamp".into(), time.into());
        line.insert("level".into(), event.metadata().level().as_str().into());
        line.insert("target".into(), event.metadata().target().into());
        writeln!(writer, "{}", Value::Object(line))
    }
}
