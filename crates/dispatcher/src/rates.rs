//! What readers and workers have done in the last few seconds.

use std::collections::VecDeque;

use forebay_compile::Profile;
use forebay_proto::v1;

/// Rates cover this many seconds, which smooths single steps and still follows a change quickly.
const RECENT: f64 = 4.0;
/// A slow reader's rates go further back, until they cover this many batches or seconds.
const MIN_BATCHES: f64 = 8.0;
const LONGEST: f64 = 30.0;
/// Less than this says more about starting up than about the rate.
const SHORTEST: f64 = 1.5;
/// Bounds the samples kept, however often a peer reports.
const MIN_INTERVAL: f64 = 0.2;
/// A trainer that never pauses would take any amount. Demand is believed up to this many times
/// what it gets, and up to what one reader can receive.
const MAX_GROWTH: f64 = 8.0;
const MAX_BYTES_PER_SECOND: f64 = 3e9;

/// Totals at recent times, each sample with its time in seconds first.
struct Samples<const N: usize>(VecDeque<[f64; N]>);

impl<const N: usize> Default for Samples<N> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<const N: usize> Samples<N> {
    /// Adds a sample, and keeps the fewest that cover a stretch that is `enough`.
    fn push(&mut self, sample: [f64; N], enough: impl Fn([f64; N]) -> bool) {
        if self.0.back().is_some_and(|last| sample[0] - last[0] < MIN_INTERVAL) {
            return;
        }
        self.0.push_back(sample);
        while self.0.get(1).is_some_and(|second| enough(difference(sample, *second))) {
            self.0.pop_front();
        }
    }

    /// How fast each total has grown.
    fn rates(&self) -> Option<[f64; N]> {
        let growth = difference(*self.0.back()?, *self.0.front()?);
        (growth[0] >= SHORTEST).then(|| growth.map(|total| total / growth[0]))
    }
}

fn difference<const N: usize>(later: [f64; N], earlier: [f64; N]) -> [f64; N] {
    std::array::from_fn(|place| (later[place] - earlier[place]).max(0.0))
}

/// A number of seconds from a peer, which may be anything.
pub(crate) fn sane(seconds: f64) -> f64 {
    if seconds > 0.0 { seconds.min(1e9) } else { 0.0 }
}

/// Follows a reader's reports, by the reader's own clock.
#[derive(Default)]
pub(crate) struct Consumption(Samples<3>);

/// How a reader fares.
#[derive(Clone, Copy, Default)]
pub(crate) struct Appetite {
    /// Records a second.
    pub rate: f64,
    /// The same, if it never waited.
    pub demand: f64,
    pub wait_share: f64,
}

impl Consumption {
    pub fn handle_report(&mut self, report: &v1::Report, profile: &Profile) {
        let sample = [sane(report.seconds), report.records as f64, sane(report.wait_seconds)];
        let many = MIN_BATCHES * profile.batch_size as f64;
        self.0.push(sample, |[seconds, records, _]| {
            seconds >= LONGEST || (seconds >= RECENT && records >= many)
        });
    }

    pub fn appetite(&self, profile: &Profile) -> Option<Appetite> {
        let [_, rate, waiting] = self.0.rates()?;
        let wait_share = waiting.min(1.0);
        let row_bytes = profile.output_row_bytes.unwrap_or(profile.input_row_bytes).max(1);
        let demand = rate / (1.0 - wait_share).max(1.0 / MAX_GROWTH);
        let demand = demand.min(MAX_BYTES_PER_SECOND / row_bytes as f64).max(rate);
        Some(Appetite { rate, demand, wait_share })
    }
}

/// Follows a worker's heartbeats.
#[derive(Default)]
pub(crate) struct Production {
    totals: [f64; 5],
    samples: Samples<5>,
}

/// How some threads spend their time. Each figure but `rate` counts threads.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Records a second.
    pub rate: f64,
    pub threads: f64,
    pub busy: f64,
    /// Idle for want of storage.
    pub stalled: f64,
}

impl Usage {
    pub fn busy_share(&self) -> f64 {
        self.busy / self.threads.max(1.0)
    }

    pub fn storage_share(&self) -> f64 {
        self.stalled / self.threads.max(1.0)
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.rate += other.rate;
        self.threads += other.threads;
        self.busy += other.busy;
        self.stalled += other.stalled;
    }
}

impl Production {
    /// `seconds` is the time since the worker registered.
    pub fn handle_heartbeat(&mut self, seconds: f64, heartbeat: &v1::Heartbeat) {
        let [time, records, busy, making, storage] = &mut self.totals;
        *time = seconds;
        for load in &heartbeat.jobs {
            *records += load.records as f64;
            *busy += sane(load.busy_seconds);
        }
        *making += sane(heartbeat.making_seconds);
        *storage += sane(heartbeat.storage_seconds);
        // A little under, or jitter would decide between four heartbeats and five.
        self.samples.push(self.totals, |[seconds, ..]| seconds >= RECENT - 0.5);
    }

    pub fn usage(&self, threads: u32) -> Option<Usage> {
        let ([_, rate, busy, making, reading], threads) =
            (self.samples.rates()?, f64::from(threads));
        let (busy, making) = (busy.min(threads), making.min(1.0));
        // While a batch is in the making and no thread runs, all of them wait for storage. That
        // shows a read that has not ended yet. Otherwise idle threads count as far as reads waited.
        let all_idle = (making - busy) * threads;
        let some_idle = (making * threads - busy).min(reading * threads);
        Some(Usage { rate, threads, busy, stalled: all_idle.max(some_idle).max(0.0) })
    }
}
