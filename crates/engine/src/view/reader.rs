//! Readers of a view's blocks, each around a reader of the records below.

use std::{collections::VecDeque, sync::Arc};

use forebay_columns::{Dense, Statistics};
use forebay_compile::{InputPlan, ViewPlan};
use forebay_formats::{Rows, Slice};
use forebay_plan::{
    Block, Result,
    view::{Layer, Numbering},
};
use futures::{FutureExt, executor::block_on, future::BoxFuture};

use super::{Measurements, sliding::slide};
use crate::{
    blocks::{BlockReader, SliceReader, SliceStream},
    stages::{STORED_NUMBER, StageRunner},
    task::{TaskContext, yield_now},
};

/// Reading past this much of unwanted records costs no more than another read.
const GAP_BYTES: u64 = 2 << 10;
/// One read holds at most about this much of unwanted records.
const UNWANTED_BYTES: u64 = 2 << 20;
/// A stream looks up this many records at a time.
const LOOKAHEAD_RECORDS: u64 = 1 << 14;

/// Some layers of a view: the way from the records above them to those below.
struct Layers {
    above: Arc<Numbering>,
    below: Arc<Numbering>,
    layers: Vec<Arc<Layer>>,
    /// The records below that make one above.
    width: u64,
    measurements: Arc<Measurements>,
    /// Whether an imposed block below has to be read in one go, as it has not been unpacked yet.
    reads_packed: bool,
}

/// One read of the records below.
#[derive(Default)]
struct Cover {
    blocks: Vec<Block>,
    rows: u64,
    /// The row at which each wanted record begins.
    picks: Vec<u32>,
    unwanted_bytes: u64,
}

impl Layers {
    /// Where the records of `blocks` begin, as numbers below.
    async fn numbers_below(&self, blocks: &[Block]) -> Result<Vec<u64>> {
        let numbers = blocks.iter().flat_map(|block| self.above.numbers(block)).collect();
        self.measurements.parents(&self.layers, numbers).await
    }

    /// For each block, the least block below that holds all of it.
    async fn extents(&self, blocks: &[Block]) -> Result<Vec<Block>> {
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
    fn shares(&self, blocks: &[Block], extents: &[Block], sizes: Vec<u64>) -> Vec<u64> {
        let share = |((block, extent), size): ((&Block, &Block), u64)| {
            let wanted = block.len().saturating_mul(self.width).min(extent.len());
            (u128::from(size) * u128::from(wanted) / u128::from(extent.len())) as u64
        };
        blocks.iter().zip(extents).zip(sizes).map(share).collect()
    }

    fn is_packed(&self, shard: usize) -> bool {
        self.reads_packed && !self.below.manifest.shards[shard].summary.blocks.is_empty()
    }

    /// The reads that cover the records which begin at these numbers below.
    fn covers(&self, numbers: &[u64]) -> Vec<Cover> {
        let (manifest, mut covers) = (&self.below.manifest, vec![Cover::default()]);
        let (mut shard, mut shard_numbers, mut row_bytes, mut max_gap) = (0, 0..0, 0, 0);
        for &number in numbers {
            if !shard_numbers.contains(&number) {
                let record;
                (shard, record) = self.below.origin(number);
                let summary = &manifest.shards[shard].summary;
                shard_numbers = number - record..number - record + summary.records;
                (row_bytes, max_gap) = match (summary.bytes / summary.records).max(1) {
                    _ if self.is_packed(shard) => (0, u64::MAX),
                    // Rows in memory, or in the spill folder, are taken one by one anyway.
                    bytes if manifest.resident || !summary.blocks.is_empty() => (bytes, 0),
                    bytes => (bytes, GAP_BYTES / bytes),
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
fn pick(rows: Rows, picks: &[u32]) -> Result<Rows> {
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

/// Reads what the lower layers keep of the stored records, and gives each row its stored number.
pub(super) struct LowerReader {
    layers: Layers,
    stored: Arc<dyn SliceReader>,
}

impl LowerReader {
    pub fn new(
        view: &ViewPlan,
        measurements: &Arc<Measurements>,
        stored: Arc<dyn SliceReader>,
    ) -> Self {
        let view = view.prefix(view.lower_layers());
        let layers = Layers {
            above: Arc::clone(view.records()),
            below: view.stored,
            layers: view.layers,
            width: 1,
            measurements: Arc::clone(measurements),
            reads_packed: true,
        };
        Self { layers, stored }
    }

    async fn extent(&self, block: &Block) -> Result<Block> {
        Ok(self.layers.extents(std::slice::from_ref(block)).await?.remove(0))
    }
}

impl BlockReader for LowerReader {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        async {
            let extents = self.layers.extents(blocks).await?;
            let sizes = self.stored.read_sizes(&extents).await?;
            if extents.iter().any(|extent| self.layers.is_packed(extent.shard)) {
                return Ok(sizes);
            }
            Ok(self.layers.shares(blocks, &extents, sizes))
        }
        .boxed()
    }

    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>> {
        async {
            let (numbers, mut parts) = (self.layers.numbers_below(blocks).await?, Vec::new());
            for cover in self.layers.covers(&numbers) {
                if !parts.is_empty() {
                    yield_now().await;
                }
                parts.push(pick(self.stored.read(&cover.blocks, task).await?, &cover.picks)?);
            }
            let mut rows = Rows::concat(parts)?;
            rows.table.set(STORED_NUMBER, Dense::copy_of(&numbers));
            Ok(rows)
        }
        .boxed()
    }
}

impl SliceReader for LowerReader {
    fn decoded_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        async {
            let extents = self.layers.extents(blocks).await?;
            Ok(self.layers.shares(blocks, &extents, self.stored.decoded_sizes(&extents).await?))
        }
        .boxed()
    }

    fn stored_size<'a>(&'a self, block: &'a Block) -> BoxFuture<'a, Result<u64>> {
        async { self.stored.stored_size(&self.extent(block).await?).await }.boxed()
    }

    fn statistics<'a>(
        &'a self,
        block: &'a Block,
    ) -> BoxFuture<'a, Result<Vec<(String, Statistics)>>> {
        async { self.stored.statistics(&self.extent(block).await?).await }.boxed()
    }

    fn decoder_bytes(&self, shard: usize) -> BoxFuture<'_, Result<u64>> {
        async move {
            self.stored
                .decoder_bytes(self.extent(&Block { shard, records: 0..1 }).await?.shard)
                .await
        }
        .boxed()
    }

    fn slices(self: Arc<Self>, block: Block) -> BoxFuture<'static, Result<SliceStream>> {
        async move {
            let extent = self.extent(&block).await?;
            let first_stored = self.layers.below.numbers(&extent).start;
            let SliceStream { slices: stored, may_start_over } =
                Arc::clone(&self.stored).slices(extent).await?;
            let (unlisted, wanted) = (block.clone(), VecDeque::new());
            let slices = KeptSlices {
                reader: self,
                stored,
                block,
                first_stored,
                next_stored: first_stored,
                unlisted,
                wanted,
            };
            Ok(SliceStream { slices: Box::new(slices), may_start_over })
        }
        .boxed()
    }
}

/// What the lower layers keep of a stream of stored slices.
struct KeptSlices {
    reader: Arc<LowerReader>,
    stored: Box<dyn Iterator<Item = Result<Slice>> + Send>,
    block: Block,
    /// The stored numbers with which the stream begins, and its next slice.
    first_stored: u64,
    next_stored: u64,
    /// The stored numbers of the block's next records, and the rest of the block after those.
    wanted: VecDeque<u64>,
    unlisted: Block,
}

impl KeptSlices {
    fn keep(&mut self, rows: Rows) -> Result<Rows> {
        let first = self.next_stored;
        self.next_stored += rows.table.rows as u64;
        while self.unlisted.len() > 0
            && self.wanted.back().is_none_or(|&last| last < self.next_stored)
        {
            let mut next = self.unlisted.clone();
            next.records.end = next.records.end.min(next.records.start + LOOKAHEAD_RECORDS);
            self.unlisted.records.start = next.records.end;
            self.wanted.extend(block_on(self.reader.layers.numbers_below(&[next]))?);
        }
        let count = self.wanted.partition_point(|&number| number < self.next_stored);
        let numbers: Vec<_> = self.wanted.drain(..count).collect();
        let mut kept =
            pick(rows, &numbers.iter().map(|number| (number - first) as u32).collect::<Vec<_>>())?;
        kept.table.set(STORED_NUMBER, Dense::copy_of(&numbers));
        Ok(kept)
    }
}

impl Iterator for KeptSlices {
    type Item = Result<Slice>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let rows = match self.stored.next()? {
                Ok(Slice::Rows(rows)) => self.keep(rows),
                Ok(Slice::StartOver) => {
                    (self.next_stored, self.unlisted) = (self.first_stored, self.block.clone());
                    self.wanted.clear();
                    return Some(Ok(Slice::StartOver));
                }
                Err(error) => Err(error),
            };
            if !rows.as_ref().is_ok_and(|rows| rows.table.rows == 0) {
                return Some(rows.map(Slice::Rows));
            }
        }
    }
}

/// Reads what the upper layers make of the rows that the lower ones keep.
pub(super) struct UpperReader {
    input: Arc<InputPlan>,
    layers: Layers,
    lower: Arc<dyn BlockReader>,
    stages: StageRunner,
}

impl UpperReader {
    pub fn new(
        input: &Arc<InputPlan>,
        measurements: &Arc<Measurements>,
        lower: Arc<dyn BlockReader>,
        stages: StageRunner,
    ) -> Self {
        let upper = input.view.layers[input.view.lower_layers()..].to_vec();
        let layers = Layers {
            above: Arc::clone(input.view.records()),
            below: Arc::clone(&upper[0].parent),
            width: upper[0].width.unwrap_or(1),
            layers: upper,
            measurements: Arc::clone(measurements),
            reads_packed: false,
        };
        Self { input: Arc::clone(input), layers, lower, stages }
    }
}

impl BlockReader for UpperReader {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        async {
            let extents = self.layers.extents(blocks).await?;
            Ok(self.layers.shares(blocks, &extents, self.lower.read_sizes(&extents).await?))
        }
        .boxed()
    }

    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>> {
        async {
            let mut parts = Vec::new();
            for cover in self.layers.covers(&self.layers.numbers_below(blocks).await?) {
                let rows = self.lower.read(&cover.blocks, task).await?;
                parts.push(match self.layers.layers[0].width {
                    Some(width) => {
                        slide(&self.stages, &self.input, rows, &cover.picks, width as usize, task)
                            .await?
                    }
                    None => pick(rows, &cover.picks)?,
                });
            }
            Rows::concat(parts)
        }
        .boxed()
    }
}
