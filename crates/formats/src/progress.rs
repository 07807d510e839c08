//! How far the first scan has got.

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
}

impl fmt::Display for ScanCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scanned, bytes) = (human_bytes(self.bytes_scanned), human_bytes(self.bytes));
        write!(f, "{scanned} of {bytes}, {} of {} shards", self.shards_indexed, self.shards)
    }
}

/// The progress of one [`manifest`](crate::manifest) call, which any thread may look at.
#[derive(Default)]
pub struct ScanProgress(Mutex<State>);

#[derive(Default)]
struct State {
    /// Without the running scans.
    counts: ScanCounts,
    /// The bytes that each running scan has got past.
    running: Vec<Arc<AtomicU64>>,
}

impl ScanProgress {
    /// The figures as they are now.
    pub fn counts(&self) -> ScanCounts {
        let state = self.0.lock();
        let running: u64 = state.running.iter().map(|bytes| bytes.load(Relaxed)).sum();
        ScanCounts { bytes_scanned: state.counts.bytes_scanned + running, ..state.counts }
    }

    /// Whether any shard is being scanned, or waits for that.
    pub fn is_scanning(&self) -> bool {
        !self.0.lock().running.is_empty()
    }

    pub(crate) fn begin(&self, files: &[File]) {
        let bytes = files.iter().map(|file| file.size).sum();
        self.0.lock().counts =
            ScanCounts { shards: files.len() as u64, bytes, ..ScanCounts::default() };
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
