//! Where `cache` keeps records: in memory, or in a folder or bucket.

mod entry;
mod folder;
mod memory;

use std::sync::Arc;

use forebay_columns::Table;

pub(crate) use self::{
    entry::VERSION,
    folder::FolderCache,
    memory::{MemoryCacheUser, MemoryCaches},
};

/// Where a cache holds a record.
#[derive(Clone)]
pub(crate) struct Hit {
    pub table: Arc<Table>,
    pub row: u32,
}

/// The table with nothing but its own values, of which the long ones can be lent without a copy.
pub(crate) fn make_shareable(mut table: Table) -> Table {
    for (_, column) in &mut table.columns {
        column.compact();
        forebay_columns::share_long_rows(column);
    }
    table
}
