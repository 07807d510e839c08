//! Blocks whose records are shuffled together, and the names of their positions.

use std::ops::Range;

use crate::{Block, RecordId};

/// Names a window within a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WindowId {
    pub(crate) bundle: BundleId,
    pub(crate) number: u64,
}

impl WindowId {
    /// The pass that it belongs to: its epoch and its repeat.
    pub fn pass(&self) -> (u64, u64) {
        (self.bundle.group.epoch, self.bundle.group.repeat)
    }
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
    /// The positions, as indices into [`Window::slots`].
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
    /// The records, in their order.
    pub slots: Vec<Slot>,
    /// The id of each block's first record.
    pub(crate) firsts: Vec<RecordId>,
}

impl Window {
    /// The id of a slot's record.
    pub fn record(&self, slot: Slot) -> RecordId {
        let first = self.firsts[slot.block as usize];
        RecordId { number: first.number + u64::from(slot.row), ..first }
    }

    /// The number of records.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.slots.len() as u64
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        size_of_val(&self.blocks[..]) + size_of_val(&self.slots[..]) + size_of_val(&self.firsts[..])
    }
}
