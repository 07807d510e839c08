//! Blocks whose records are shuffled together, and the names of their positions.

use std::ops::Range;

use crate::{Block, Draws, RecordId, Span};

/// Names a window within a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WindowId {
    pub(crate) bundle: BundleId,
    pub(crate) number: u64,
}

/// Names a group within a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct GroupId {
    pub epoch: u64,
    pub repeat: u64,
    pub number: usize,
}

/// Names a bundle within a job. A group that is not interleaved is all one bundle, number 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BundleId {
    pub group: GroupId,
    pub number: usize,
}

/// Consecutive positions that lie in one window.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The window.
    pub window: WindowId,
    /// The positions, counted from the start of the window.
    pub slots: Range<usize>,
    /// The whole run of positions that these are part of, as [`crate::Order::window_around`] has it.
    pub positions: Range<u64>,
}

/// Where a window holds a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    /// The block's index in [`Window::blocks`].
    pub block: u32,
    /// The record's row in that block.
    pub row: u32,
}

/// Blocks whose records are shuffled together.
#[derive(Debug)]
pub struct Window {
    /// The blocks.
    pub blocks: Vec<Block>,
    /// The id of each block's first record.
    firsts: Vec<RecordId>,
    /// How many records come before each block, and then how many there are in all.
    starts: Vec<u64>,
    /// The records in their order, counted through the blocks. `None` if they are not shuffled.
    shuffled: Option<Vec<u32>>,
}

impl Window {
    /// With no `key`, the records stay in the order of the blocks.
    pub(crate) fn new(blocks: Vec<Block>, firsts: Vec<RecordId>, key: Option<u64>) -> Self {
        let (mut starts, mut len) = (vec![0], 0);
        for block in &blocks {
            len += block.len();
            starts.push(len);
        }
        let shuffled = key.map(|key| {
            let mut records: Vec<u32> = (0..len).map(|record| record as u32).collect();
            Draws::new(key).shuffle(&mut records);
            records
        });
        Self { blocks, firsts, starts, shuffled }
    }

    /// Where the records at some of its positions are.
    pub fn slots(&self, positions: Range<usize>) -> Vec<Slot> {
        let mut slots = Vec::new();
        self.append_slots(positions, &mut slots);
        slots
    }

    /// Appends the [slots](Self::slots) of some positions.
    pub fn append_slots(&self, positions: Range<usize>, slots: &mut Vec<Slot>) {
        let slot = |record: u64| {
            let block = self.starts.partition_point(|&start| start <= record) - 1;
            Slot { block: block as u32, row: (record - self.starts[block]) as u32 }
        };
        match &self.shuffled {
            Some(records) => {
                slots.extend(records[positions].iter().map(|&record| slot(record.into())))
            }
            None => slots.extend(positions.map(|position| slot(position as u64))),
        }
    }

    /// The id of a slot's record.
    pub fn record(&self, slot: Slot) -> RecordId {
        let first = self.firsts[slot.block as usize];
        let number = first.number + u64::from(slot.row);
        RecordId { number, stored: number, ..first }
    }

    /// The number of records.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.starts[self.blocks.len()]
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        let per_block = size_of::<Block>() + size_of::<RecordId>() + size_of::<u64>();
        let order = self.shuffled.as_deref().map_or(0, size_of_val);
        self.blocks.len() * per_block + order
    }
}

/// What one worker, its *owner*, reads on behalf of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    /// The window at these positions of an input's order, which are all of its run.
    Window(u32, Span),
    /// The imposed block of an input that begins with the record of this number.
    Block(u32, u64),
}

impl Unit {
    /// The number of the input that it is part of.
    pub fn input(self) -> u32 {
        match self {
            Self::Window(input, _) | Self::Block(input, _) => input,
        }
    }
}
