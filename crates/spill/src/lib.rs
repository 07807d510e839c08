//! Rows on a local disk, for blocks that are too large for memory.
//!
//! A [`SpillFolder`] has the budget and makes [`SpillFile`]s. A table is appended to a file as
//! [`SpilledSlice`]s, and a [`RowReader`] then takes any rows of any slices. All IO here blocks.
//!
//! Rows are stored one after another and not as columns, so that one read brings a whole record.
//! Workers send each other records in the same [form](rows).

mod file;
mod folder;
mod reader;
pub mod rows;
mod shared;

pub use crate::{
    file::{SpillFile, SpilledSlice},
    folder::{SpillFolder, SpillStats},
    reader::{ReadRows, RowReader},
    shared::Claim,
};
