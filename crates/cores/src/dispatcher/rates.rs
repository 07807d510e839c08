//! What readers and workers have done in the last few seconds.

use std::collections::VecDeque;

use forebay_compile::Profile;
use forebay_proto::v1;

/// Rates cover this many seconds, which smooths single steps and still follows a change quickly.
const RECENT_SECONDS: f64 = 4.0;
/// A slow reader's rates go further back, until they cover this many batches or seconds.
const MIN_BATCHES: f64 = 8.0;
const MAX_SECONDS: f64 = 30.0;
/// A shorter stretch gives no rates, as it would mostly measure starting up.
const MIN_SECONDS: f64 = 1.5;
/// Bounds the samples kept, however often a peer reports.
const MIN_SAMPLE_SECONDS: f64 = 0.2;
/// A trainer that never pauses would take any amount. So its demand is capped at this many times
/// what it gets, and at what one reader can receive.
const MAX_GROWTH: f64 = 8.0;
const MAX_BYTES_PER_SECOND: f64 = 3e9;

/// Makes a number of seconds from a peer, which may be anything, finite and not negative.
pub fn clamp_seconds(seconds: f64) -> f64 {
    if seconds > 0.0 { seconds.min(1e9) } else { 0.0 }
}

/// The values of `N` counters at one time, or their growth over a stretch of time.
#[derive(Clone, Copy)]
struct Sample<const N: usize> {
    seconds: f64,
    counters: [f64; N],
}

impl<const N: usize> Sample<N> {
    fn growth_since(&self, earlier: &Self) -> Self {
        let growth = |index: usize| (self.counters[index] - earlier.counters[index]).max(0.0);
        Self {
            seconds: (self.seconds - earlier.seconds).max(0.0),
            counters: std::array::from_fn(growth),
        }
    }
}

/// The recent samples of some counters, oldest first.
#[derive(Default)]
struct SlidingWindow<const N: usize> {
    samples: VecDeque<Sample<N>>,
}

impl<const N: usize> SlidingWindow<N> {
    /// Adds a sample, and drops old ones for as long as the growth over the rest `is_enough`.
    fn push(&mut self, sample: Sample<N>, is_enough: impl Fn(Sample<N>) -> bool) {
        if self
            .samples
            .back()
            .is_some_and(|last| sample.seconds - last.seconds < MIN_SAMPLE_SECONDS)
        {
            return;
        }
        self.samples.push_back(sample);
        while self.samples.get(1).is_some_and(|second| is_enough(sample.growth_since(second))) {
            self.samples.pop_front();
        }
    }

    /// How much each counter has grown in a second.
    fn rates(&self) -> Option<[f64; N]> {
        let growth = self.samples.back()?.growth_since(self.samples.front()?);
        if growth.seconds < MIN_SECONDS {
            return None;
        }
        Some(growth.counters.map(|counter| counter / growth.seconds))
    }
}

/// Records that were made, and the thread time that they took.
#[derive(Clone, Copy, Default)]
pub(super) struct WorkDone {
    pub records: f64,
    pub busy_seconds: f64,
}

impl WorkDone {
    /// Keeps the share `memory` of the work so far, and adds the `latest`.
    pub fn fade_and_add(&mut self, memory: f64, latest: Self) {
        self.records = self.records * memory + latest.records;
        self.busy_seconds = self.busy_seconds * memory + latest.busy_seconds;
    }

    /// Records a second on one thread, once there are any.
    pub fn speed(&self) -> Option<f64> {
        (self.records > 0.0).then(|| self.records / self.busy_seconds)
    }

    pub fn seconds_per_record(&self) -> f64 {
        self.busy_seconds / self.records.max(1.0)
    }
}

/// How fast one reader, or several, take records.
#[derive(Clone, Copy, Default)]
pub struct ReadRates {
    /// Records a second.
    pub rate: f64,
    /// The same, if the training loop never had to wait.
    pub demand: f64,
    /// The records a second that the readers make themselves.
    pub local_rate: f64,
    /// The share of its time that the training loop waits.
    pub wait_share: f64,
}

/// Turns a reader's reports into rates, by the reader's own clock.
#[derive(Default)]
pub(super) struct ReaderMeter {
    /// Of the records taken, the seconds waited, and the records made locally.
    window: SlidingWindow<3>,
}

impl ReaderMeter {
    pub fn handle_report(&mut self, report: &v1::Report, profile: &Profile) {
        let sample = Sample {
            seconds: clamp_seconds(report.seconds),
            counters: [
                report.records as f64,
                clamp_seconds(report.wait_seconds),
                report.local_records as f64,
            ],
        };
        let min_records = MIN_BATCHES * profile.batch_size as f64;
        self.window.push(sample, |Sample { seconds, counters: [records, ..] }| {
            seconds >= MAX_SECONDS || (seconds >= RECENT_SECONDS && records >= min_records)
        });
    }

    /// `None` until it has reported for long enough.
    pub fn rates(&self, profile: &Profile) -> Option<ReadRates> {
        let [rate, wait_share, local_rate] = self.window.rates()?;
        let wait_share = wait_share.min(1.0);
        let rate_without_waits = rate / (1.0 - wait_share).max(1.0 / MAX_GROWTH);
        let row_bytes = profile.output_row_bytes.unwrap_or(profile.input_row_bytes).max(1);
        let receivable_rate = MAX_BYTES_PER_SECOND / row_bytes as f64;
        let demand = rate_without_waits.min(receivable_rate).max(rate);
        Some(ReadRates { rate, demand, local_rate: local_rate.min(rate), wait_share })
    }
}

/// How the threads of one worker, or of several, spend their time.
#[derive(Clone, Copy, Default)]
pub struct ThreadUsage {
    /// The records that they make in a second.
    pub rate: f64,
    threads: f64,
    busy_threads: f64,
    /// The threads that are idle because they wait for storage.
    stalled_threads: f64,
}

impl ThreadUsage {
    /// The share of the threads that work.
    pub fn busy_share(&self) -> f64 {
        self.busy_threads / self.threads.max(1.0)
    }

    /// The share of the threads that wait for storage.
    pub fn storage_share(&self) -> f64 {
        self.stalled_threads / self.threads.max(1.0)
    }
}

impl std::ops::AddAssign for ThreadUsage {
    fn add_assign(&mut self, other: Self) {
        self.rate += other.rate;
        self.threads += other.threads;
        self.busy_threads += other.busy_threads;
        self.stalled_threads += other.stalled_threads;
    }
}

/// Turns a worker's heartbeats into the usage of its threads.
#[derive(Default)]
pub(super) struct WorkerMeter {
    /// The records made, and the seconds that threads were busy, that any batch was being made, and
    /// that reads waited for storage.
    totals: [f64; 4],
    window: SlidingWindow<4>,
}

impl WorkerMeter {
    /// `seconds` is the time since the worker registered.
    pub fn handle_heartbeat(&mut self, seconds: f64, heartbeat: &v1::Heartbeat) {
        let [records, busy_seconds, making_seconds, storage_seconds] = &mut self.totals;
        for load in &heartbeat.jobs {
            *records += load.records as f64;
            *busy_seconds += clamp_seconds(load.busy_seconds);
        }
        *making_seconds += clamp_seconds(heartbeat.making_seconds);
        *storage_seconds += clamp_seconds(heartbeat.storage_seconds);
        // With exactly four seconds, jitter would decide between four heartbeats and five.
        let is_enough = |growth: Sample<4>| growth.seconds >= RECENT_SECONDS - 0.5;
        self.window.push(Sample { seconds, counters: self.totals }, is_enough);
    }

    /// `None` until it has sent heartbeats for long enough.
    pub fn usage(&self, threads: u32) -> Option<ThreadUsage> {
        let [rate, busy_threads, making_share, waiting_reads] = self.window.rates()?;
        let threads = f64::from(threads);
        let busy_threads = busy_threads.min(threads);
        let making_share = making_share.min(1.0);
        // There are two estimates. While a batch is being made and no thread runs, all threads wait
        // for storage. This one also sees a read that has not ended yet.
        let stalled_together = (making_share - busy_threads) * threads;
        // Threads that are idle while a batch is being made wait for storage, but only as far as
        // reads were waiting.
        let idle_while_making = making_share * threads - busy_threads;
        let stalled_by_reads = idle_while_making.min(waiting_reads * threads);
        let stalled_threads = stalled_together.max(stalled_by_reads).max(0.0);
        Some(ThreadUsage { rate, threads, busy_threads, stalled_threads })
    }
}
