//! Tables of columns in pooled buffers: the form of blocks, parts and batches alike.
//!
//! Nothing here allocates per record, except for arrays whose shapes differ.

mod buffer;
mod buffer_pool;
mod column;
mod gather;
mod table;
mod views;

pub use buffer::Buffer;
pub use buffer_pool::{PoolUsage, limit_pool, pool_usage, trim_pool};
pub use column::{Arrays, Column, Dense, Element, Ragged, Shapes, Strings, Values};
pub use table::{RowError, Table};
pub use views::{View, Views, prefetch};
