//! How finely a data set is shuffled. The defaults depend on the manifest alone, and can never
//! change: they decide the order.

use crate::{Manifest, Sequence, stages::Shuffle};

/// Blocks grow with the data set between these sizes, to spare object stores.
const BLOCK_BYTES: (u64, u64) = (16 << 10, 256 << 10);
const BLOCKS_IN_DATA_SET: u64 = 16_384;
/// Mixing depends on the blocks in a window, so a window has this many while they fit.
const BLOCKS_IN_WINDOW: u64 = 2048;
const MIN_BLOCKS_IN_WINDOW: u64 = 256;
const WINDOW_BYTES: u64 = 128 << 20;
/// Blocks that a file imposes are large, so windows that hold them whole get more room.
const IMPOSED_WINDOW_BYTES: u64 = 256 << 20;
/// Bounds a window's table of slots, which outweighs very small records.
const WINDOW_RECORDS: u64 = 1 << 20;
/// A halved window keeps this many blocks, unless they would be under the least size.
const BLOCKS_IN_HALVED_WINDOW: u64 = 16;

/// The sizes of blocks and windows, in records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShuffleSizes {
    /// The records in a block, except at the end of a shard or of an interleaved block. Without
    /// `interleave`, the blocks that a file imposes stay whole.
    pub block: u64,
    /// The records in a window, about.
    pub window: u64,
}

/// The `interleave` of packed rows whose shuffle has none. They are made a small block at a time,
/// so they always need one: this mixes as many imposed blocks as a window of whole ones would.
pub(crate) fn interleave_for_packed(manifest: &Manifest) -> Option<u64> {
    let blocks: usize = manifest.shards.iter().map(|shard| shard.summary.blocks.len()).sum();
    let mean_bytes = manifest.bytes().checked_div(blocks as u64)?;
    Some((IMPOSED_WINDOW_BYTES / mean_bytes.max(1)).max(1))
}

impl ShuffleSizes {
    pub(crate) fn new(manifest: &Manifest, sequence: &Sequence) -> Self {
        let shuffle = sequence.shuffle;
        let records = manifest.records().max(1);
        let records_in = |bytes: u64| (bytes / (manifest.bytes() / records).max(1)).max(1);
        let block_bytes = match sequence.is_packed {
            // The documents at a block's two ends are tokenised for its neighbours too.
            true => BLOCK_BYTES.1,
            false => (manifest.bytes() / BLOCKS_IN_DATA_SET).clamp(BLOCK_BYTES.0, BLOCK_BYTES.1),
        };
        let window_bytes = match (manifest.has_imposed_blocks(), shuffle) {
            (true, Some(Shuffle { interleave: None, .. })) => IMPOSED_WINDOW_BYTES,
            _ if sequence.is_bucketed => WINDOW_BYTES,
            _ => (block_bytes * BLOCKS_IN_WINDOW).min(WINDOW_BYTES),
        };
        let Shuffle { buffer_size, block_size, .. } = shuffle.unwrap_or_default();
        let window = match (buffer_size, manifest.resident) {
            (Some(size), _) => size.min(u32::MAX.into()),
            (None, true) => WINDOW_RECORDS,
            (None, false) => records_in(window_bytes).min(WINDOW_RECORDS),
        };
        let block = block_size.unwrap_or(match manifest.resident {
            true if records <= window => records,
            true => 1,
            false => records_in(block_bytes).min(window / MIN_BLOCKS_IN_WINDOW).max(1),
        });
        let (mut block, mut window) = (block.min(u32::MAX.into()), window);
        if sequence.halvings > 0 && !manifest.resident {
            window >>= sequence.halvings;
            if block_size.is_none() {
                block =
                    block.min((window / BLOCKS_IN_HALVED_WINDOW).max(records_in(BLOCK_BYTES.0)));
            }
        }
        Self { block, window: window.max(block) }
    }
}
