//! From the records of a view to those below, and the reads that cover them.

use std::sync::Arc;

use forebay_formats::Rows;
use forebay_plan::{
    Block, Result, Shard,
    view::{Layer, Numbering},
};

use super::Measurements;

/// Reading past this much of unwanted records costs no more than another read.
const LOCAL_GAP_BYTES: u64 = 2 << 10;
const REMOTE_GAP_BYTES: u64 = 32 << 10;
/// One read holds at most about this much of unwanted records.
const UNWANTED_BYTES: u64 = 2 << 20;

/// Some layers of a view: the way from the records above them to those below.
pub(super) struct Layers {
    pub above: Arc<Numbering>,
    pub below: Arc<Numbering>,
    pub layers: Vec<Arc<Layer>>,
    /// The records below that make one above.
    pub width: u64,
    pub measurements: Arc<Measurements>,
    /// Whether an imposed block below has to be read in one go, as it has not been unpacked yet.
    pub reads_imposed: bool,
}

/// One read of the records below.
#[derive(Default)]
pub(super) struct Cover {
    pub blocks: Vec<Block>,
    rows: u64,
    /// The row at which each wanted record begins.
    pub picks: Vec<u32>,
    unwanted_bytes: u64,
}

impl Layers {
    /// For `layers` on top of the records `below`.
    pub fn new(
        below: &Arc<Numbering>,
        layers: &[Arc<Layer>],
        measurements: &Arc<Measurements>,
    ) -> Self {
        Self {
            above: Arc::clone(layers.last().map_or(below, |last| &last.own)),
            below: Arc::clone(below),
            layers: layers.to_vec(),
            width: layers.first().and_then(|first| first.width).unwrap_or(1),
            measurements: Arc::clone(measurements),
            reads_imposed: false,
        }
    }

    /// Where the records of `blocks` begin, as numbers below.
    pub async fn numbers_below(&self, blocks: &[Block]) -> Result<Vec<u64>> {
        let numbers = blocks.iter().flat_map(|block| self.above.numbers(block)).collect();
        self.measurements.parents(&self.layers, numbers).await
    }

    /// For each block, the least block below that holds all of it.
    pub async fn extents(&self, blocks: &[Block]) -> Result<Vec<Block>> {
        let ends = blocks.iter().map(|block| self.above.numbers(block));
        let ends = ends.flat_map(|numbers| [numbers.start, numbers.end - 1]).collect();
        let ends = self.measurements.parents(&self.layers, ends).await?;
        let extent = |&[first, last]: &[u64; 2]| {
            let (shard, start) = self.below.origin(first);
            Block { shard, records: start..start + (last - first) + self.width }
        };
        Ok(ends.as_chunks().0.iter().map(extent).collect())
    }

    /// Each block's share of the size of its extent.
    pub fn shares(&self, blocks: &[Block], extents: &[Block], sizes: Vec<u64>) -> Vec<u64> {
        let share = |((block, extent), size): ((&Block, &Block), u64)| {
            let wanted = block.len().saturating_mul(self.width).min(extent.len());
            (u128::from(size) * u128::from(wanted) / u128::from(extent.len())) as u64
        };
        blocks.iter().zip(extents).zip(sizes).map(share).collect()
    }

    pub fn is_imposed(&self, shard: usize) -> bool {
        self.reads_imposed && !self.below.manifest.shards[shard].summary.blocks.is_empty()
    }

    /// The reads that cover the records which begin at these numbers below.
    pub fn covers(&self, numbers: &[u64]) -> Vec<Cover> {
        let (manifest, mut covers) = (&self.below.manifest, vec![Cover::default()]);
        let (mut shard, mut shard_numbers, mut row_bytes, mut max_gap) = (0, 0..0, 0, 0);
        for &number in numbers {
            if !shard_numbers.contains(&number) {
                let record;
                (shard, record) = self.below.origin(number);
                let Shard { file, summary } = &manifest.shards[shard];
                shard_numbers = number - record..number - record + summary.records;
                (row_bytes, max_gap) = match (summary.bytes / summary.records).max(1) {
                    _ if self.is_imposed(shard) => (0, u64::MAX),
                    // Rows in memory, or in the spill folder, are taken one by one anyway.
                    bytes if manifest.resident || !summary.blocks.is_empty() => (bytes, 0),
                    bytes if file.is_local() => (bytes, LOCAL_GAP_BYTES / bytes),
                    bytes => (bytes, REMOTE_GAP_BYTES / bytes),
                };
            }
            if covers[covers.len() - 1].unwanted_bytes > UNWANTED_BYTES {
                covers.push(Cover::default());
            }
            let cover = covers.last_mut().expect("there is always one");
            let wanted = number - shard_numbers.start..number - shard_numbers.start + self.width;
            let is_near = |last: &Block| {
                last.shard == shard
                    && last.records.start <= wanted.start
                    && wanted.start.saturating_sub(last.records.end) <= max_gap
            };
            if !cover.blocks.last().is_some_and(is_near) {
                cover.blocks.push(Block { shard, records: wanted.start..wanted.start });
            }
            let last = &mut cover.blocks.last_mut().expect("one is near now").records;
            cover.unwanted_bytes += wanted.start.saturating_sub(last.end) * row_bytes;
            cover.rows += wanted.end.saturating_sub(last.end);
            last.end = last.end.max(wanted.end);
            cover.picks.push((cover.rows - (last.end - wanted.start)) as u32);
        }
        covers
    }
}

/// The rows at `picks`.
pub(super) fn pick(rows: Rows, picks: &[u32]) -> Result<Rows> {
    if picks.iter().copied().eq(0..rows.table.rows as u32) {
        return Ok(rows);
    }
    let mut picked =
        Rows::gather(&[&rows], &picks.iter().map(|&row| (0, row)).collect::<Vec<_>>())?;
    for (_, column) in &mut picked.table.columns {
        column.compact();
    }
    Ok(picked)
}
