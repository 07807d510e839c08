//! How a job's batches are best made. Nothing here changes a byte of them.

use forebay_plan::{Manifest, Sequence, ShuffleSizes};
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
const SLOT_BYTES: u64 = 8;
const BLOCK_BYTES: u64 = 64;

/// How records get from storage into parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// Each part reads exactly its own.
    Direct,
    /// Blocks are read once into a window that parts share.
    Windows,
}

/// How one input is best read.
#[derive(Clone, Copy, Debug)]
pub struct ReadProfile {
    /// How its records are read.
    pub reading: Reading,
    /// The mean size of a record as read.
    pub row_bytes: u64,
    /// The records in a window, about.
    pub window_rows: u64,
    /// The memory that a window of mean records needs. It is for planning: the engine charges the
    /// memory pool with real sizes.
    pub window_bytes: u64,
    /// Whether some of its files can only be read a whole block at a time.
    pub has_imposed_blocks: bool,
    /// Whether it is all on this machine, so that small reads are cheap.
    pub is_local: bool,
}

impl ReadProfile {
    pub(crate) fn new(
        manifest: &Manifest,
        sequence: &Sequence,
        sizes: ShuffleSizes,
        ranks: u64,
    ) -> Self {
        let row_bytes = (manifest.bytes() / manifest.records().max(1)).max(1);
        let summaries = manifest.shards.iter().map(|shard| &shard.summary);
        let largest_imposed = summaries.filter_map(|summary| {
            Some(summary.blocks.iter().max()? * (summary.bytes / summary.records.max(1)))
        });
        let largest_imposed = largest_imposed.max();
        let is_local =
            manifest.resident || manifest.shards.iter().all(|shard| shard.file.is_local());
        let is_direct = if largest_imposed.is_some() {
            false
        } else if manifest.resident || sizes.block == 1 {
            true
        } else if !sequence.is_shuffled() {
            is_local || sequence.batch_size() * row_bytes >= LARGE_REQUEST
        } else if row_bytes >= LARGE_RECORD {
            is_local || ranks > 1
        } else {
            is_local && ranks >= MANY_RANKS
        };
        let rows = sizes.window.min(manifest.records());
        let data_bytes = (rows * row_bytes).max(largest_imposed.unwrap_or(0));
        // Even a window that holds no data holds its order, which a huge buffer_size makes large.
        let order_bytes = rows * SLOT_BYTES + rows / sizes.block * BLOCK_BYTES;
        Self {
            reading: if is_direct { Reading::Direct } else { Reading::Windows },
            row_bytes,
            window_rows: sizes.window,
            window_bytes: order_bytes + if is_direct { 0 } else { data_bytes },
            has_imposed_blocks: largest_imposed.is_some(),
            is_local,
        }
    }
}

/// The sizes that decide how a job's work is cut up and how much of it runs at once.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// [`Reading::Windows`] if any input is read so.
    pub reading: Reading,
    /// The most records in a batch.
    pub batch_size: u64,
    /// The mean size of a record as read, in the input where that is largest.
    pub input_row_bytes: u64,
    /// The size of a record as sent, if the pipeline fixes it.
    pub output_row_bytes: Option<u64>,
    /// The records in a window of every input together, about.
    pub window_rows: u64,
    /// The memory that those windows need, about.
    pub window_bytes: u64,
    /// Whether every input is on this machine.
    pub is_local: bool,
    /// The most records in a part.
    pub part_rows: u64,
}

impl Profile {
    pub(crate) fn new(inputs: &[ReadProfile], program: &Program, batch_size: u64) -> Self {
        let input_row_bytes = inputs.iter().map(|input| input.row_bytes).max().unwrap_or(1);
        let part_rows = match PART_BYTES / input_row_bytes {
            _ if program.is_heavy() => HEAVY_PART_ROWS,
            // A part has costs of its own, which a few large records have to share.
            few @ ..16 => (4 * few).min(16),
            rows => rows,
        };
        let has_windows = inputs.iter().any(|input| input.reading == Reading::Windows);
        Self {
            reading: if has_windows { Reading::Windows } else { Reading::Direct },
            batch_size,
            input_row_bytes,
            output_row_bytes: program.row_bytes().map(|(sent, _)| sent as u64),
            window_rows: inputs.iter().map(|input| input.window_rows).sum(),
            window_bytes: inputs.iter().map(|input| input.window_bytes).sum(),
            is_local: inputs.iter().all(|input| input.is_local),
            part_rows: part_rows.clamp(1, batch_size),
        }
    }

    /// How many batches have to be in the making at once to keep `threads` threads busy.
    pub fn concurrency(&self, threads: usize) -> usize {
        let parts = self.batch_size.div_ceil(self.part_rows);
        let mut batches = (threads as u64).div_ceil(parts) + 1;
        if !self.is_local {
            let rows = REMOTE_ROWS_PER_THREAD * threads as u64;
            batches += rows.div_ceil(self.batch_size).clamp(2, MAX_REMOTE_BATCHES);
        }
        batches as usize
    }

    /// The memory that a record takes while its batch is made, given its size as sent: it exists
    /// in a part and in the batch, and a read from an object store may hold it for a while before.
    pub fn making_bytes(&self, output_row_bytes: u64) -> u64 {
        2 * output_row_bytes + if self.is_local { 0 } else { self.input_row_bytes }
    }
}
