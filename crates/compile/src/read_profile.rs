//! How one input is best read. Nothing here changes a byte of its records.

use forebay_plan::{Manifest, Order, Sequence, Summary};
use forebay_transforms::Program;

use crate::{BranchPlan, ViewPlan};

/// From this size on, a local read for each record costs less than holding a window.
const LARGE_RECORD: u64 = 8 << 10;
/// From this size on, a request to an object store is worth making.
const LARGE_REQUEST: u64 = 256 << 10;
/// With this many ranks, reading small local records one by one beats reading everyone's.
const MANY_RANKS: u64 = 16;
/// Taking a row from the spill folder by itself costs as much as taking this many bytes of a block.
const SPILL_READ_BYTES: u64 = 2048;
/// A row of a block costs this many bytes' worth besides its own.
const ROW_OVERHEAD_BYTES: u64 = 64;
/// Each rank unpacks less data than this for itself, which takes milliseconds.
const MIN_SHARED_BYTES: u64 = 4 << 20;
/// Packed rows are made one by one if that takes at most this many times their tokens.
const CHEAP_ROWS: f64 = 1.25;
/// A part's records should still be in the CPU's cache when its stages reach them.
const PART_BYTES: u64 = 512 << 10;
/// A part whose records stay in their window grows to this many, which still take milliseconds.
const UNCOPIED_PART_ROWS: u64 = 8192;
/// Heavy stages take milliseconds a part, so every thread can help with the batch needed next.
const HEAVY_PART_ROWS: u64 = 8;

/// What a window needs for each record and each block, besides their data.
const SLOT_BYTES: u64 = 4;
const BLOCK_BYTES: u64 = 64;

/// How records get from storage into parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// Each part reads exactly its own.
    Direct,
    /// A window's blocks are read once, by one worker, for all the parts that need them.
    Windows,
}

/// The sizes of a data set that more shards can only raise, so that a few shards bound its needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    records: u64,
    /// The most records in an imposed block.
    longest_block: u64,
    /// The most bytes in an imposed block.
    pub largest_block: u64,
}

impl Extent {
    /// That of all shards.
    pub(crate) fn of(manifest: &Manifest) -> Self {
        let mut extent = Self::default();
        for shard in &manifest.shards {
            extent.add(&shard.summary);
        }
        extent
    }

    /// Takes in one more shard.
    pub fn add(&mut self, summary: &Summary) {
        self.records += summary.records;
        if let Some(&rows) = summary.blocks.iter().max() {
            self.longest_block = self.longest_block.max(rows);
            self.largest_block = self.largest_block.max(rows * (summary.bytes / summary.records));
        }
    }

    /// Whether a window has to hold the order of whole imposed blocks.
    pub fn shuffles_whole_blocks(&self, sequence: &Sequence) -> bool {
        self.longest_block > 0 && sequence.shuffle().is_some_and(|own| own.interleave.is_none())
    }

    /// A lower bound for [`ReadProfile::window_bytes`]. It counts only the order of the records,
    /// since other shards may lower their mean size.
    pub fn least_window_bytes(&self, sequence: &Sequence) -> u64 {
        let buffer_size = sequence.shuffle().and_then(|shuffle| shuffle.buffer_size);
        let mut slots = buffer_size.unwrap_or(0).min(u32::MAX.into());
        if self.shuffles_whole_blocks(sequence) {
            slots = slots.max(self.longest_block);
        }
        slots.min(self.records) * SLOT_BYTES
    }
}

/// How one input is best read.
#[derive(Clone, Copy, Debug)]
pub struct ReadProfile {
    /// How its records are read.
    pub reading: Reading,
    /// Whether imposed blocks are unpacked before a batch needs them.
    pub reads_ahead: bool,
    /// Whether the first stage takes short records from where they lie in their window. It then
    /// works while the CPU loads the next ones, whereas a copy of them would only wait for memory.
    pub leaves_rows_in_window: bool,
    /// The mean size of a record as read.
    pub row_bytes: u64,
    /// The size of all records as read.
    pub total_bytes: u64,
    /// The records in a window, about.
    pub window_rows: u64,
    /// The memory that a window of mean records needs, apart from what can be spilled. It is for
    /// planning: the engine charges the memory pool with real sizes.
    pub window_bytes: u64,
    /// The part of that which holds the order of its records.
    pub order_bytes: u64,
    /// The imposed blocks that one process needs at a time, in memory or in its spill folder.
    pub unpacked_bytes: u64,
    /// The records in a bundle, or without `interleave` in a window, at most about.
    pub bundle_rows: u64,
    /// An embedded loader makes the batches of one of this many ranks. A worker has 1.
    pub ranks: u64,
    /// Whether the ranks on a host gain by unpacking imposed blocks into files that they share.
    pub is_worth_sharing: bool,
    /// Whether some of its records can only be read a whole block at a time. Those of a view's upper
    /// layers never are, as the blocks are unpacked below them.
    pub has_imposed_blocks: bool,
    /// Whether it is all on this machine, so that small reads are cheap.
    pub is_local: bool,
}

impl ReadProfile {
    pub(crate) fn new(branch: &BranchPlan, view: &ViewPlan, order: &Order, ranks: u64) -> Self {
        let (manifest, sequence, sizes) =
            (&view.records().manifest, order.sequence(), order.sizes());
        let total_bytes = manifest.bytes();
        let row_bytes = (total_bytes / manifest.records().max(1)).max(1);
        let Extent { longest_block, largest_block, .. } = Extent::of(manifest);
        let has_imposed_blocks = longest_block > 0;
        let is_local =
            manifest.resident || manifest.shards.iter().all(|shard| shard.file.is_local());
        // Whether a rank is better off taking its own rows from the spill folder than taking all.
        let reads_own_rows =
            ranks > 1 && ranks * (row_bytes + ROW_OVERHEAD_BYTES) >= SPILL_READ_BYTES;
        let facts = ReadFacts { row_bytes, ranks, is_local, has_imposed_blocks, reads_own_rows };
        let is_direct = facts.is_direct(branch, view, order);

        let mut window_rows = sizes.window;
        let rows = sizes.window.min(manifest.records());
        let mut unpacked_bytes = largest_block;
        if has_imposed_blocks && !order.is_interleaved() {
            window_rows = window_rows.max(longest_block);
            unpacked_bytes = unpacked_bytes.max(rows * row_bytes);
        }
        // Even a window that holds no data holds its order, which a huge buffer_size makes large.
        let slots = if sequence.is_shuffled() { window_rows.min(manifest.records()) } else { 0 };
        let order_bytes = slots * SLOT_BYTES + rows / sizes.block * BLOCK_BYTES;
        let holds_no_data = is_direct || (has_imposed_blocks && view.packed().is_none());
        let data_bytes = if holds_no_data { 0 } else { rows * row_bytes };
        // Small rows come out of a row group as quickly as out of a spill file.
        let is_slow_to_unpack = reads_own_rows || !branch.plan.source().format.has_row_groups();
        Self {
            reading: if is_direct { Reading::Direct } else { Reading::Windows },
            reads_ahead: true,
            leaves_rows_in_window: !is_direct
                && !has_imposed_blocks
                && branch.program.reads_scattered_records(),
            row_bytes,
            total_bytes,
            window_rows,
            window_bytes: order_bytes + data_bytes,
            order_bytes,
            unpacked_bytes,
            bundle_rows: order
                .interleave()
                .map_or(window_rows, |blocks| blocks.saturating_mul(longest_block))
                .min(manifest.records()),
            ranks,
            is_worth_sharing: ranks > 1 && is_slow_to_unpack && total_bytes >= MIN_SHARED_BYTES,
            has_imposed_blocks: has_imposed_blocks && !view.has_upper_layers(),
            is_local,
        }
    }
}

/// What the choice of a [`Reading`] goes by, besides the plans.
struct ReadFacts {
    row_bytes: u64,
    ranks: u64,
    is_local: bool,
    has_imposed_blocks: bool,
    reads_own_rows: bool,
}

impl ReadFacts {
    /// Whether [`Reading::Direct`] is the better way. The first case that applies decides.
    fn is_direct(&self, branch: &BranchPlan, view: &ViewPlan, order: &Order) -> bool {
        let Self { row_bytes, ranks, is_local, has_imposed_blocks, reads_own_rows } = *self;
        let is_shuffled = order.sequence().is_shuffled();
        let window_saves_no_reads = view.records().manifest.resident || order.sizes().block == 1;
        if let Some((packed, _)) = view.packed() {
            // A row that is made alone takes whole documents through the stages. A window takes the
            // rows of all ranks, and on a service leaves the work to its owner alone.
            let cost = packed.touched_tokens as f64 / packed.tokens.max(1) as f64;
            let is_near = is_local || has_imposed_blocks;
            let is_cheaper = cost < ranks as f64 || (is_near && cost <= CHEAP_ROWS);
            return is_cheaper || !is_shuffled || window_saves_no_reads;
        }
        if branch.plan.joining_index().is_some() && !slides_within(&branch.program, view) {
            return true;
        }
        if has_imposed_blocks {
            return order.is_interleaved() && reads_own_rows && !view.has_upper_layers();
        }
        if window_saves_no_reads {
            return true;
        }
        if !is_shuffled {
            return is_local || branch.plan.sequence().batch_size() * row_bytes >= LARGE_REQUEST;
        }
        if row_bytes >= LARGE_RECORD {
            return is_local || ranks > 1;
        }
        is_local && ranks >= MANY_RANKS
    }
}

/// Whether sliding windows take about the room of their stored records, so that a shuffle window can
/// hold them. Only numbers are shared among windows, and the stages before may enlarge those.
fn slides_within(program: &Program, view: &ViewPlan) -> bool {
    let stored = &view.stored.manifest;
    let most = 2 * stored.bytes() / stored.records().max(1) + ROW_OVERHEAD_BYTES;
    program.unjoined_row_bytes().is_some_and(|bytes| bytes as u64 <= most)
}

/// The most records in a part.
pub(crate) fn part_rows(read: &ReadProfile, is_heavy: bool) -> u64 {
    match PART_BYTES / read.row_bytes {
        _ if is_heavy => HEAVY_PART_ROWS,
        // A part has costs of its own, which a few large records have to share.
        few @ ..16 => (4 * few).clamp(1, 16),
        // Such records need no room in the cache, and a batch of one part is not copied again.
        rows if read.leaves_rows_in_window => (8 * rows).min(UNCOPIED_PART_ROWS).max(rows),
        rows => rows,
    }
}
