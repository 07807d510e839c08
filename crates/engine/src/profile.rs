//! How a job's batches are best made. Nothing here changes a byte of them.

use forebay_plan::{Grain, Manifest, Sequence};
use forebay_transforms::Program;

/// From this size on, a local read for each record costs less than holding a window.
const LARGE_RECORD: u64 = 8 << 10;
/// From this size on, a request to an object store is worth making.
const LARGE_REQUEST: u64 = 256 << 10;
/// With this many ranks, reading small local records one by one beats reading everyone's.
const MANY_RANKS: u64 = 16;
/// A part's records should still be in the CPU's cache when its stages reach them.
const PART_BYTES: u64 = 512 << 10;
/// Heavy stages take milliseconds a part, so every thread can help with the batch needed next.
const HEAVY_PART_ROWS: u64 = 8;
/// The records to have in flight beyond the threads' needs, to cover an object store's latency.
const REMOTE_ROWS_PER_THREAD: u64 = 256;
const MAX_REMOTE_BATCHES: u64 = 64;

/// What a window needs for each record and each block, besides their data.
pub(crate) const SLOT_BYTES: u64 = 8;
pub(crate) const BLOCK_BYTES: u64 = 64;

/// How records get from storage into parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// Each part reads exactly its own.
    Records,
    /// Blocks are read once into a window that parts share.
    Windows,
}

/// The sizes that decide how a job's work is cut up and how much of it runs at once.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// How records are read.
    pub reading: Reading,
    /// The most records in a batch.
    pub batch_size: u64,
    /// The mean size of a record as read.
    pub input_row_bytes: u64,
    /// The size of a record as sent, if the pipeline fixes it.
    pub output_row_bytes: Option<u64>,
    /// The memory that one window needs, about.
    pub window_bytes: u64,
    pub(crate) imposed_blocks: bool,
    pub(crate) local: bool,
    pub(crate) part_rows: u64,
}

impl Profile {
    pub(crate) fn new(
        manifest: &Manifest,
        sequence: &Sequence,
        grain: Grain,
        program: &Program,
        ranks: u64,
    ) -> Self {
        let input_row_bytes = (manifest.bytes() / manifest.records().max(1)).max(1);
        let summaries = manifest.shards.iter().map(|shard| &shard.summary);
        let largest_imposed = summaries.filter_map(|summary| {
            Some(summary.blocks.iter().max()? * (summary.bytes / summary.records.max(1)))
        });
        let largest_imposed = largest_imposed.max();
        let local = manifest.resident
            || manifest.shards.iter().all(|shard| forebay_storage::is_local(&shard.file.url));
        let batch_size = sequence.batch_size();
        let own_records = if largest_imposed.is_some() {
            false
        } else if manifest.resident || grain.block == 1 {
            true
        } else if !sequence.is_shuffled() {
            local || batch_size * input_row_bytes >= LARGE_REQUEST
        } else if input_row_bytes >= LARGE_RECORD {
            local || ranks > 1
        } else {
            local && ranks >= MANY_RANKS
        };
        let window_rows = grain.window.min(manifest.records());
        let data_bytes = (window_rows * input_row_bytes).max(largest_imposed.unwrap_or(0));
        // Even a window that holds no data holds its order, which a huge buffer_size makes large.
        let order_bytes = window_rows * SLOT_BYTES + window_rows / grain.block * BLOCK_BYTES;
        let part_rows = match PART_BYTES / input_row_bytes {
            _ if program.is_heavy() => HEAVY_PART_ROWS,
            // A part has costs of its own, which a few large records have to share.
            few @ ..16 => (4 * few).min(16),
            rows => rows,
        };
        Self {
            reading: if own_records { Reading::Records } else { Reading::Windows },
            batch_size,
            input_row_bytes,
            output_row_bytes: program.row_bytes().map(|(sent, _)| sent as u64),
            window_bytes: order_bytes + if own_records { 0 } else { data_bytes },
            imposed_blocks: largest_imposed.is_some(),
            local,
            part_rows: part_rows.clamp(1, batch_size),
        }
    }

    /// How many batches have to be in the making at once to keep `threads` threads busy.
    pub fn concurrency(&self, threads: usize) -> usize {
        let parts = self.batch_size.div_ceil(self.part_rows);
        let mut batches = (threads as u64).div_ceil(parts) + 1;
        if !self.local {
            let rows = REMOTE_ROWS_PER_THREAD * threads as u64;
            batches += rows.div_ceil(self.batch_size).clamp(2, MAX_REMOTE_BATCHES);
        }
        batches as usize
    }

    /// The memory that a record takes while its batch is made, given its size as sent: it exists
    /// in a part and in the batch, and a read from an object store may hold it for a while before.
    pub fn making_bytes(&self, output_row_bytes: u64) -> u64 {
        2 * output_row_bytes + if self.local { 0 } else { self.input_row_bytes }
    }
}
