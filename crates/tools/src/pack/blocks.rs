//! Which stored records a job covers.

use std::ops::Range;

use forebay_plan::{
    Block, Job, Manifest, Stage,
    stages::{Skip, Take},
};

/// The numbers of the records that `skip` and `take` keep, before any `shuffle`.
pub(super) fn kept_records(job: &Job) -> Range<u64> {
    let mut kept = 0..job.manifest.records();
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
pub(super) struct NumberedBlock {
    pub block: Block,
    pub first: u64,
}

/// The records with these numbers, cut wherever a shard or an imposed block ends.
pub(super) fn blocks_in(manifest: &Manifest, numbers: Range<u64>) -> Vec<NumberedBlock> {
    let (mut blocks, mut block_start) = (Vec::new(), 0);
    for (shard, summary) in manifest.shards.iter().map(|shard| &shard.summary).enumerate() {
        let (shard_start, whole) = (block_start, [summary.records]);
        let lens = if summary.blocks.is_empty() { &whole[..] } else { &summary.blocks };
        for len in lens {
            let (first, end) = (numbers.start.max(block_start), numbers.end.min(block_start + len));
            if first < end {
                let records = first - shard_start..end - shard_start;
                blocks.push(NumberedBlock { block: Block { shard, records }, first });
            }
            block_start += len;
        }
    }
    blocks
}
