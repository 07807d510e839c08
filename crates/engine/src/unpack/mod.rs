//! Imposed blocks, unpacked once so that any of their records can be read.
//!
//! A compressed shard or a row group can only be read from its start, and may be larger than memory.
//! So it is unpacked as a stream of *slices*. Each slice stays in memory if the block is small and
//! there is room, and otherwise goes to the spill folder. Records can be read as soon as their slice
//! is there. None of this changes the order.
//!
//! | module | job |
//! | --- | --- |
//! | `parts` | reads small parts of imposed blocks, each from its owner |
//! | `blocks` | one data set's unpacked blocks, and when they are dropped |
//! | `writer` | the task that unpacks a block |
//! | `slices` | an unpacked block's slices, and taking rows of them |
//! | `unpacker` | the threads, the turns and the spill folder that all jobs share |

mod blocks;
mod parts;
mod slices;
#[cfg(test)]
mod tests;
mod unpacker;
mod writer;

pub use self::unpacker::SpillOptions;
pub(crate) use self::{blocks::ImposedBlocks, parts::PartReader, unpacker::Unpacker};
