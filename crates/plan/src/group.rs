//! How the blocks of a group of shards, or of a bundle, are permuted and cut into windows.
//!
//! The permutation is computed, so a group's memory grows with its shards and not its blocks.

use std::ops::Range;

use crate::{Block, ShuffleSizes, permutation::Permutation};

/// The records of one shard that the pipeline keeps.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub shard: usize,
    pub records: Range<u64>,
    /// Where each imposed block ends. Empty if the shard can be cut anywhere.
    pub ends: Box<[u64]>,
}

impl Member {
    /// A block as a member that can be cut anywhere.
    pub fn plain(block: &Block) -> Self {
        Self { shard: block.shard, records: block.records.clone(), ends: Box::default() }
    }

    pub fn has_imposed_blocks(&self) -> bool {
        !self.ends.is_empty()
    }

    /// Its imposed blocks, or all of it as one block if it has none.
    pub fn whole_blocks(&self) -> impl Iterator<Item = Block> {
        let size = self.len();
        let block = move |number| Block { shard: self.shard, records: self.block(number, size) };
        (0..self.block_count(size)).map(block)
    }

    pub fn len(&self) -> u64 {
        self.records.end - self.records.start
    }

    fn block_count(&self, size: u64) -> u64 {
        if self.ends.is_empty() { self.len().div_ceil(size) } else { self.ends.len() as u64 }
    }

    fn block(&self, number: u64, size: u64) -> Range<u64> {
        if self.ends.is_empty() {
            let start = self.records.start + number * size;
            return start..(start + size).min(self.records.end);
        }
        let before = (number as usize).checked_sub(1);
        before.map_or(self.records.start, |before| self.ends[before])..self.ends[number as usize]
    }
}

/// The windows of one group or bundle.
#[derive(Debug)]
pub(crate) struct Windows {
    /// Each member with the number of its first block.
    members: Vec<(u64, Member)>,
    block_size: u64,
    blocks: u64,
    windows: u64,
    /// From a slot in the shuffled order to a block's number.
    permutation: Permutation,
    /// The slots of the blocks that are not `block_size` long, each with the running sum of the
    /// differences. That makes the position of any slot a binary search.
    irregular: Vec<(u64, i64)>,
}

impl Windows {
    /// With no `key`, blocks stay in source order.
    pub fn new(members: Vec<Member>, sizes: ShuffleSizes, key: Option<u64>) -> Self {
        let (mut blocks, mut records) = (0, 0);
        let number = |member: Member| {
            let first = blocks;
            blocks += member.block_count(sizes.block);
            records += member.len();
            (first, member)
        };
        let members: Vec<_> = members.into_iter().map(number).collect();
        let permutation = Permutation::new(blocks, key);
        let mut irregular = Vec::new();
        for (first, member) in &members {
            let count = member.block_count(sizes.block);
            for number in if member.ends.is_empty() { count - 1 } else { 0 }..count {
                let block = member.block(number, sizes.block);
                let difference = (block.end - block.start) as i64 - sizes.block as i64;
                if difference != 0 {
                    irregular.push((permutation.backward(first + number), difference));
                }
            }
        }
        irregular.sort_unstable();
        let mut sum = 0;
        for (_, difference) in &mut irregular {
            sum += *difference;
            *difference = sum;
        }
        let windows = records.div_ceil(sizes.window).min(blocks);
        Self { members, block_size: sizes.block, blocks, windows, permutation, irregular }
    }

    pub fn count(&self) -> u64 {
        self.windows
    }

    /// The window that holds the members' `position`-th record, and that window's positions.
    pub fn window_at(&self, position: u64) -> (u64, Range<u64>) {
        let (mut low, mut high) = (0, self.windows);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.window_start(middle) <= position { low = middle } else { high = middle }
        }
        (low, self.window_start(low)..self.window_start(low + 1))
    }

    /// A window's blocks, in source order so that neighbours can be read together.
    pub fn blocks(&self, window: u64) -> Vec<Block> {
        let slots = self.first_slot(window)..self.first_slot(window + 1);
        let mut numbers: Vec<_> = slots.map(|slot| self.permutation.forward(slot)).collect();
        numbers.sort_unstable();
        let block = |number| {
            let index = self.members.partition_point(|(first, _)| *first <= number) - 1;
            let (first, member) = &self.members[index];
            Block { shard: member.shard, records: member.block(number - first, self.block_size) }
        };
        numbers.into_iter().map(block).collect()
    }

    /// Blocks are shared out evenly, so that no window is a poorly mixed remainder.
    fn first_slot(&self, window: u64) -> u64 {
        (u128::from(window) * u128::from(self.blocks) / u128::from(self.windows)) as u64
    }

    fn window_start(&self, window: u64) -> u64 {
        let slot = self.first_slot(window);
        let before = self.irregular.partition_point(|(irregular, _)| *irregular < slot);
        let difference = self.irregular[..before].last().map_or(0, |(_, sum)| *sum);
        (slot * self.block_size).wrapping_add_signed(difference)
    }
}
