//! Declaring metrics. A name such as `forebay.worker.busy` with the unit `s` is scraped as
//! `forebay_worker_busy_seconds_total`.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use opentelemetry::{
    global,
    metrics::{AsyncInstrument, Histogram, Meter},
};
use parking_lot::Mutex;

pub use opentelemetry::KeyValue as Label;

/// The metrics of one scrape share a snapshot.
const SNAPSHOT_LIFE: Duration = Duration::from_millis(100);
const DURATION_BOUNDS: [f64; 12] =
    [0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 15.0, 60.0];
/// Linux counts a process's time in these, whatever the kernel's own tick.
const TICKS_PER_SECOND: f64 = 100.0;

static REFUSED: AtomicU64 = AtomicU64::new(0);
static OLD_TOKENS: AtomicU64 = AtomicU64::new(0);

fn meter() -> Meter {
    global::meter("forebay")
}

/// A metric's values, each with its labels.
pub type Series = Vec<(f64, Vec<Label>)>;

/// One value with no labels.
pub fn one(value: f64) -> Series {
    vec![(value, Vec::new())]
}

/// Values that differ in one label.
pub fn by<'a>(label: &'static str, values: impl IntoIterator<Item = (&'a str, f64)>) -> Series {
    values
        .into_iter()
        .map(|(name, value)| (value, vec![Label::new(label, name.to_owned())]))
        .collect()
}

/// Declares metrics that are read from a snapshot of type `S`.
pub struct Observer<S>(Arc<dyn Fn() -> Option<Arc<S>> + Send + Sync>);

impl<S: Send + Sync + 'static> Observer<S> {
    /// `take` returns `None` once there is nothing left to observe.
    pub fn new(take: impl Fn() -> Option<S> + Send + Sync + 'static) -> Self {
        let latest = Mutex::new(None::<(Instant, Option<Arc<S>>)>);
        Self(Arc::new(move || {
            let mut latest = latest.lock();
            latest.take_if(|(taken, _)| taken.elapsed() > SNAPSHOT_LIFE);
            latest.get_or_insert_with(|| (Instant::now(), take().map(Arc::new))).1.clone()
        }))
    }

    /// A value that rises and falls.
    pub fn gauge(
        &self,
        name: &'static str,
        unit: &'static str,
        help: &'static str,
        read: fn(&S) -> Series,
    ) {
        let meter = meter();
        let gauge = meter.f64_observable_gauge(name).with_unit(unit).with_description(help);
        gauge.with_callback(self.callback(read)).build();
    }

    /// A total since the process started.
    pub fn counter(
        &self,
        name: &'static str,
        unit: &'static str,
        help: &'static str,
        read: fn(&S) -> Series,
    ) {
        let meter = meter();
        let counter = meter.f64_observable_counter(name).with_unit(unit).with_description(help);
        counter.with_callback(self.callback(read)).build();
    }

    fn callback(&self, read: fn(&S) -> Series) -> impl Fn(&dyn AsyncInstrument<f64>) + use<S> {
        let snapshot = Arc::clone(&self.0);
        move |instrument| {
            for (value, labels) in snapshot().map(|snapshot| read(&snapshot)).unwrap_or_default() {
                instrument.observe(value, &labels);
            }
        }
    }
}

/// A histogram of durations.
pub struct Durations(Histogram<f64>);

impl Durations {
    /// Declares one.
    pub fn new(name: &'static str, help: &'static str) -> Self {
        let meter = meter();
        let histogram = meter.f64_histogram(name).with_unit("s").with_description(help);
        Self(histogram.with_boundaries(DURATION_BOUNDS.into()).build())
    }

    /// Counts one duration.
    pub fn record(&self, duration: Duration) {
        self.0.record(duration.as_secs_f64(), &[]);
    }
}

/// Counts and logs a call that lacked the token, TLS or a certificate.
pub fn note_refusal(peer: Option<SocketAddr>, reason: &str) {
    REFUSED.fetch_add(1, Relaxed);
    crate::warn_limited!(peer = peer.map(tracing::field::display), "refused a call: {reason}");
}

/// Counts a call whose token is not the first in its file.
pub fn count_old_token() {
    OLD_TOKENS.fetch_add(1, Relaxed);
}

/// The metrics that every server has.
pub(crate) fn observe_process() {
    let process = Observer::new(|| Some(()));
    process.gauge("forebay.build.info", "", "Always 1, with the release as a label", |()| {
        by("version", [(env!("CARGO_PKG_VERSION"), 1.0)])
    });
    process.counter(
        "forebay.refused_calls",
        "{call}",
        "Calls that lacked the token, TLS or a certificate",
        |()| one(REFUSED.load(Relaxed) as f64),
    );
    process.counter(
        "forebay.old_token_calls",
        "{call}",
        "Calls with a token that is not the first in its file",
        |()| one(OLD_TOKENS.load(Relaxed) as f64),
    );
    process.counter("forebay.process.cpu", "s", "CPU time of the process", |()| {
        cpu_seconds().map(one).unwrap_or_default()
    });
    process.gauge("forebay.process.resident", "By", "Resident memory of the process", |()| {
        resident_bytes().map(one).unwrap_or_default()
    });
}

fn cpu_seconds() -> Option<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: Option<f64> = user_and_system.map(|ticks| ticks.parse::<f64>().ok()).sum();
    Some(ticks? / TICKS_PER_SECOND)
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}
