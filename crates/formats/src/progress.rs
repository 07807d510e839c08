//! How far the first scan has got, and the measuring after it.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use forebay_plan::{File, human_bytes};
use parking_lot::Mutex;

/// The first scan's progress at one moment. Bytes are counted as they are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanCounts {
    /// The shards that have an index.
    pub shards_indexed: u64,
    /// All shards, or 0 while the files are being listed.
    pub shards: u64,
    /// The bytes of the indexed shards, and those that running scans have got past.
    pub bytes_scanned: u64,
    /// The bytes of all shards.
    pub bytes: u64,
    /// The records that have been measured.
    pub records_measured: u64,
    /// Those that are to be. It grows with each stage that measures, and is 0 before the first.
    pub records_to_measure: u64,
}

impl ScanCounts {
    /// Completes "waiting for ...".
    pub fn waiting_for(&self) -> String {
        match (self.records_to_measure, self.shards) {
            (0, 0) => "the list of files".to_owned(),
            (0, _) => format!("the first scan of the data: {self}"),
            _ => format!("the data to be measured: {self}"),
        }
    }
}

impl fmt::Display for ScanCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.records_to_measure > 0 {
            return write!(f, "{} of {} records", self.records_measured, self.records_to_measure);
        }
        let (scanned, bytes) = (human_bytes(self.bytes_scanned), human_bytes(self.bytes));
        write!(f, "{scanned} of {bytes}, {} of {} shards", self.shards_indexed, self.shards)
    }
}

/// The progress of one opening, which any thread may look at.
#[derive(Default)]
pub struct ScanProgress(Mutex<State>);

#[derive(Default)]
struct State {
    /// Without the running scans.
    counts: ScanCounts,
    /// The bytes that each running scan has got past.
    running: Vec<Arc<AtomicU64>>,
    /// The records that each running measuring task has got past.
    measuring: Vec<Arc<AtomicU64>>,
}

impl ScanProgress {
    /// The figures as they are now.
    pub fn counts(&self) -> ScanCounts {
        let state = self.0.lock();
        let sum =
            |counters: &[Arc<AtomicU64>]| counters.iter().map(|own| own.load(Relaxed)).sum::<u64>();
        ScanCounts {
            bytes_scanned: state.counts.bytes_scanned + sum(&state.running),
            records_measured: state.counts.records_measured + sum(&state.measuring),
            ..state.counts
        }
    }

    /// Adds records that are to be measured.
    pub fn begin_measuring(&self, records: u64) {
        self.0.lock().counts.records_to_measure += records;
    }

    /// The counter for a new measuring task.
    pub fn begin_chunk(&self) -> Arc<AtomicU64> {
        let counter = Arc::default();
        self.0.lock().measuring.push(Arc::clone(&counter));
        counter
    }

    /// Counts a chunk's records as measured, in place of its task's `counter` if it had one.
    pub fn finish_chunk(&self, records: u64, counter: Option<&Arc<AtomicU64>>) {
        let mut state = self.0.lock();
        if let Some(counter) = counter {
            state.measuring.retain(|other| !Arc::ptr_eq(other, counter));
        }
        state.counts.records_measured += records;
    }

    /// Whether any shard is being scanned, or waits for that.
    pub fn is_scanning(&self) -> bool {
        !self.0.lock().running.is_empty()
    }

    pub(crate) fn begin(&self, files: &[File]) {
        let counts = &mut self.0.lock().counts;
        counts.shards += files.len() as u64;
        counts.bytes += files.iter().map(|file| file.size).sum::<u64>();
    }

    /// The counter for a new scan.
    pub(crate) fn begin_scan(&self) -> Arc<AtomicU64> {
        let counter = Arc::default();
        self.0.lock().running.push(Arc::clone(&counter));
        counter
    }

    /// Counts a whole shard, in place of its scan's `counter` if it had one.
    pub(crate) fn finish_shard(&self, file: &File, counter: Option<&Arc<AtomicU64>>) {
        let mut state = self.0.lock();
        if let Some(counter) = counter {
            state.running.retain(|other| !Arc::ptr_eq(other, counter));
        }
        state.counts.shards_indexed += 1;
        state.counts.bytes_scanned += file.size;
    }
}
