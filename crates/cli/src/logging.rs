//! Logs, on standard error.

use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};

/// `FOREBAY_LOG` is a level, or a list such as `forebay=debug,h2=warn`.
pub(crate) fn start() {
    let chosen = std::env::var("FOREBAY_LOG").ok().filter(|filter| !filter.is_empty());
    let default = Targets::new().with_target("forebay", Level::INFO).with_default(Level::WARN);
    let filter = chosen.and_then(|filter| filter.parse().ok()).unwrap_or(default);
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let _ = tracing_subscriber::registry().with(lines.with_filter(filter)).try_init();
}
