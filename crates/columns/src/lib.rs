//! Tables of columns in pooled buffers: the form of blocks, parts and batches alike.
//!
//! Nothing here allocates per record, except for arrays whose shapes differ. To send or store a
//! table, use its [`layout`], or a [`packet`], which is a layout and the values in one run of bytes.

mod buffer;
mod buffer_pool;
pub mod cell;
mod column;
mod gather;
pub mod layout;
pub mod packet;
mod row_error;
mod share;
mod statistics;
mod table;
mod unify;
mod views;

pub use buffer::Buffer;
pub use buffer_pool::{
    PoolUsage, limit_idle_buffers, limit_pool, pool_usage, release_held, trim_pool,
};
pub use column::{Arrays, Column, Dense, Element, Ragged, Shapes, Strings, Values, common_shape};
pub use row_error::RowError;
pub use share::{share_long_rows, share_rows_of_at_least};
pub use statistics::{Bounds, Statistics};
pub use table::Table;
pub use unify::{missing_number, unify_fields};
pub use views::{View, Views, prefetch};
