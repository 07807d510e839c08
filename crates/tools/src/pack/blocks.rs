//! Which stored records a job covers.

use std::ops::Range;

use forebay_plan::{
    Block, Job, Manifest, Stage,
    stages::{Skip, Take},
};

/// The numbers of the records that `skip` and `take` keep, before any `shuffle`.
pub(super) fn kept_records(job: &Job) -> Range<u64> {
    let mut kept = 0..job.manifest().records();
    for stage in job.plan.stages() {
        match *stage {
            Stage::Skip(Skip { n }) => kept.start = kept.start.saturating_add(n).min(kept.end),
            Stage::Take(Take { n }) => kept.end = kept.start.saturating_add(n).min(kept.end),
            Stage::Shuffle(_) => break,
            _ => {}
        }
    }
    kept
}

/// A block, and the number of its first record in the whole source.
#[derive(Clone)]
pub(super) struct NumberedBlock {
    pub block: Block,
    pub first: u64,
    /// Whether it can only be read from its start.
    pub is_imposed: bool,
}

impl NumberedBlock {
    /// The number after that of its last record.
    pub fn end(&self) -> u64 {
        self.first + self.block.len()
    }

    /// Its records with these numbers, of which it has at least one.
    pub fn within(&self, numbers: &Range<u64>) -> Self {
        let (first, end) = (numbers.start.max(self.first), numbers.end.min(self.end()));
        let start = self.block.records.start + (first - self.first);
        let block = Block { shard: self.block.shard, records: start..start + (end - first) };
        Self { block, first, is_imposed: self.is_imposed }
    }
}

/// The records with these numbers, cut wherever a shard or an imposed block ends.
pub(super) fn blocks_in(manifest: &Manifest, numbers: Range<u64>) -> Vec<NumberedBlock> {
    let (mut blocks, mut first) = (Vec::new(), 0);
    for (shard, summary) in manifest.shards.iter().map(|shard| &shard.summary).enumerate() {
        let is_imposed = !summary.blocks.is_empty();
        let lens = if is_imposed { &summary.blocks[..] } else { &[summary.records] };
        let mut start = 0;
        for len in lens {
            if numbers.start.max(first) < numbers.end.min(first + len) {
                let block = Block { shard, records: start..start + len };
                blocks.push(NumberedBlock { block, first, is_imposed }.within(&numbers));
            }
            start += len;
            first += len;
        }
    }
    blocks
}
