//! Readers of a view's blocks, each around a reader of the records below.

use std::{collections::VecDeque, sync::Arc};

use forebay_columns::{Dense, Statistics};
use forebay_compile::{InputPlan, ViewPlan};
use forebay_formats::{Rows, Slice};
use forebay_plan::{Block, Result};
use futures::{FutureExt, executor::block_on, future::BoxFuture};

use super::{
    Measurements,
    layers::{Layers, pick},
    sliding::slide,
};
use crate::{
    blocks::{BlockReader, SliceReader, SliceStream},
    stages::{STORED_NUMBER, StageRunner},
    task::{TaskContext, yield_now},
};

/// A stream looks up this many records at a time.
const LOOKAHEAD_RECORDS: u64 = 1 << 14;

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
        let layers = Layers::new(&view.stored, &view.layers[..view.lower_layers()], measurements);
        Self { layers: Layers { reads_imposed: true, ..layers }, stored }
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
            if extents.iter().any(|extent| self.layers.is_imposed(extent.shard)) {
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
        let upper = &input.view.layers[input.view.lower_layers()..];
        let layers = Layers::new(&upper[0].parent, upper, measurements);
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
