//! How `shuffle(interleave=N)` deals a group's imposed blocks into bundles.
//!
//! A bundle is then shuffled as if each of its blocks were a plain shard. Golden tests pin the
//! result: it must never change.

use std::ops::Range;

use crate::{Block, Draws, group::Member};

/// Imposed blocks whose records are mixed with each other, and where an epoch has them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bundle {
    /// Consecutive positions that lie in the bundle.
    pub positions: Range<u64>,
    /// Its imposed blocks in source order, cut to the records that `take` and `skip` keep before
    /// the shuffle. Plain shards are left out.
    pub blocks: Vec<Block>,
}

/// One group's bundles, in the order in which a pass reads them.
pub(crate) struct Bundles {
    /// Each bundle's blocks in source order. A plain shard is one block.
    bundles: Vec<Vec<Block>>,
    /// Where each bundle begins in the group, then the group's length.
    starts: Vec<u64>,
}

impl Bundles {
    pub fn deal(members: &[Member], interleave: u64, key: u64) -> Self {
        let mut draws = Draws::new(key);
        let mut blocks: Vec<Block> = members.iter().flat_map(Member::whole_blocks).collect();
        draws.shuffle(&mut blocks);
        // Dealing in order of rough size gives every bundle its share of the large blocks. The
        // sort is stable, so blocks of about one size stay in their random order.
        blocks.sort_by_key(|block| block.len().ilog2());
        let count = bundle_count(members, interleave) as usize;
        let mut bundles = vec![Vec::new(); count];
        for (index, block) in blocks.into_iter().enumerate() {
            bundles[index % count].push(block);
        }
        // Otherwise the largest block would have the same place in every pass.
        draws.shuffle(&mut bundles);
        let (mut starts, mut end) = (vec![0], 0);
        for bundle in &mut bundles {
            bundle.sort_unstable_by_key(|block| (block.shard, block.records.start));
            end += bundle.iter().map(Block::len).sum::<u64>();
            starts.push(end);
        }
        Self { bundles, starts }
    }

    /// The bundle that holds the group's `position`-th record, and that bundle's positions.
    pub fn bundle_at(&self, position: u64) -> (usize, Range<u64>) {
        let bundle = self.starts.partition_point(|&start| start <= position) - 1;
        (bundle, self.starts[bundle]..self.starts[bundle + 1])
    }

    pub fn count(&self) -> usize {
        self.bundles.len()
    }

    pub fn blocks(&self, bundle: usize) -> &[Block] {
        &self.bundles[bundle]
    }
}

/// How many bundles of about `interleave` blocks the members make. A tie goes to fewer bundles,
/// so each has from 2/3 to 3/2 of `interleave`, unless there are too few blocks for one.
pub(crate) fn bundle_count(members: &[Member], interleave: u64) -> u64 {
    ((effective_blocks(members) + (interleave - 1) / 2) / interleave).max(1)
}

/// The number of equal blocks that would mix as well as the members' blocks do: the inverse of the
/// chance that two random records share a block. Small blocks among large ones count for little,
/// since a batch has few of their records.
pub(crate) fn effective_blocks(members: &[Member]) -> u64 {
    let imposing = members.iter().filter(|member| member.has_imposed_blocks());
    let largest_imposed = imposing.flat_map(Member::whole_blocks).map(|block| block.len()).max();
    let (mut sum, mut sum_of_squares) = (0, 0);
    for block in members.iter().flat_map(Member::whole_blocks) {
        // A huge plain shard would make all the others count for nothing, and so put more of them
        // in a bundle than `interleave` asked room for.
        let len = u128::from(block.len().min(largest_imposed.unwrap_or(u64::MAX)));
        sum += len;
        sum_of_squares += len * len;
    }
    (sum * sum + sum_of_squares / 2).checked_div(sum_of_squares).unwrap_or(0) as u64
}
