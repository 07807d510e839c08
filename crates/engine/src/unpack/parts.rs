//! Reads small parts of imposed blocks, as `interleave` and a cache folder need them.
//!
//! Many windows draw on one imposed block, so here it is the block that has an owner.

use std::{ops::Range, sync::Arc};

use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::{Block, RecordId, Result, Slot, Unit};
use futures::{
    FutureExt,
    future::{BoxFuture, join_all, try_join_all},
};
use tokio::sync::Semaphore;

use super::ImposedBlocks;
use crate::{
    blocks::BlockReader,
    peers::{Owners, not_in_job},
    task::TaskContext,
};

/// A window is asked for all at once. This bounds what its owners hold on the way to one worker.
const MAX_READS: usize = 16;

pub(crate) struct PartReader {
    input: Arc<InputPlan>,
    blocks: Arc<ImposedBlocks>,
    owners: Owners,
    /// Where each imposed block of each shard ends.
    ends: Vec<Box<[u64]>>,
    reads: Semaphore,
}

/// The records that one read takes from one imposed block, or from one plain shard.
struct Request {
    shard: usize,
    imposed: Option<Range<u64>>,
    ranges: Vec<Range<u64>>,
    rows: u32,
}

impl PartReader {
    pub fn new(input: Arc<InputPlan>, blocks: Arc<ImposedBlocks>, owners: Owners) -> Self {
        let mut ends = Vec::with_capacity(input.manifest.shards.len());
        for shard in &input.manifest.shards {
            let mut end = 0;
            let add = |len: &u64| {
                end += len;
                end
            };
            ends.push(shard.summary.blocks.iter().map(add).collect());
        }
        Self { input, blocks, owners, ends, reads: Semaphore::new(MAX_READS) }
    }

    /// The whole imposed block that holds a record of a shard, unless the shard is plain.
    fn block_around(&self, shard: usize, record: u64) -> Option<Block> {
        let ends = &self.ends[shard];
        let index = ends.partition_point(|&end| end <= record);
        let start = index.checked_sub(1).map_or(0, |before| ends[before]);
        Some(Block { shard, records: start..*ends.get(index)? })
    }

    /// The whole imposed blocks of which `take` or `skip` may have left only `parts`.
    pub fn whole_blocks(&self, parts: &[Block]) -> Vec<Block> {
        parts.iter().filter_map(|part| self.block_around(part.shard, part.records.start)).collect()
    }

    /// The whole imposed blocks that hold any record of `extent`.
    pub fn blocks_over(&self, extent: &Block) -> impl Iterator<Item = Block> {
        let from = |record| self.block_around(extent.shard, record);
        std::iter::successors(from(extent.records.start), move |last| from(last.records.end))
            .take_while(|block| block.records.start < extent.records.end)
    }

    /// Has the owners of these whole blocks start to unpack them.
    pub async fn prepare(&self, blocks: &[Block], task: &TaskContext) {
        let prepare = async |block: &Block| {
            if !self
                .owners
                .prepare(Unit::Block(self.input.number, self.input.order.first_number(block)))
                .await
            {
                self.blocks.prepare(std::slice::from_ref(block), &task.job);
            }
        };
        join_all(blocks.iter().map(prepare)).await;
    }

    /// As the owner of the block that begins with record `first`: its records of these numbers. With
    /// no numbers, it starts to unpack the block.
    pub async fn serve(&self, first: u64, records: &[u64], task: &TaskContext) -> Result<Rows> {
        let (shard, start) = self.input.order.origin(RecordId::new(first));
        let block = self.block_around(shard, start).filter(|block| block.records.start == start);
        let blocks = [block.ok_or_else(not_in_job)?];
        if records.is_empty() {
            self.blocks.prepare(&blocks, &task.job);
            return Ok(Rows::default());
        }
        let mut slots = Vec::with_capacity(records.len());
        for number in records {
            let row = number.checked_sub(first).filter(|&row| row < blocks[0].len());
            slots.push(Slot { block: 0, row: row.ok_or_else(not_in_job)? as u32 });
        }
        self.blocks.read(&blocks, &slots, true, task).await
    }

    async fn read_all(&self, blocks: &[Block], task: &TaskContext) -> Result<Rows> {
        let (mut requests, mut picks) = (Vec::<Request>::new(), Vec::new());
        for &Block { shard, ref records } in blocks {
            let mut start = records.start;
            while start < records.end {
                let imposed = self.block_around(shard, start).map(|block| block.records);
                let end = imposed.as_ref().map_or(records.end, |block| block.end.min(records.end));
                let known =
                    requests.iter().position(|own| own.shard == shard && own.imposed == imposed);
                let index = known.unwrap_or_else(|| {
                    requests.push(Request { shard, imposed, ranges: Vec::new(), rows: 0 });
                    requests.len() - 1
                });
                let request = &mut requests[index];
                let rows = request.rows..request.rows + (end - start) as u32;
                request.rows = rows.end;
                request.ranges.push(start..end);
                picks.extend(rows.map(|row| (index as u32, row)));
                start = end;
            }
        }
        let mut answers = try_join_all(requests.iter().map(|own| self.read_one(own, task))).await?;
        if answers.len() == 1 {
            return Ok(answers.remove(0));
        }
        Rows::gather(&answers.iter().collect::<Vec<_>>(), &picks)
    }

    async fn read_one(&self, request: &Request, task: &TaskContext) -> Result<Rows> {
        let (shard, ranges) = (request.shard, request.ranges.iter().cloned());
        let Some(imposed) = request.imposed.clone() else {
            let blocks: Vec<_> = ranges.map(|records| Block { shard, records }).collect();
            return self.blocks.origin.reader.read(&blocks, task).await;
        };
        let rows = ranges.flatten().map(|record| record - imposed.start);
        let blocks = [Block { shard, records: imposed.clone() }];
        let first = self.input.order.first_number(&blocks[0]);
        let permit = self.reads.acquire().await;
        let numbers = rows.clone().map(|row| first + row);
        if let Some(rows) =
            self.owners.fetch(Unit::Block(self.input.number, first), numbers, task).await?
        {
            return Ok(rows);
        }
        drop(permit);
        let slots: Vec<_> = rows.map(|row| Slot { block: 0, row: row as u32 }).collect();
        self.blocks.read(&blocks, &slots, false, task).await
    }
}

impl BlockReader for PartReader {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        async {
            let sizes = self.blocks.origin.reader.decoded_sizes(blocks).await?;
            // As they arrive, and as columns.
            Ok(sizes.into_iter().map(|bytes| 2 * bytes).collect())
        }
        .boxed()
    }

    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>> {
        self.read_all(blocks, task).boxed()
    }
}
