//! Takes records from a table in memory.

use std::sync::Arc;

use forebay_columns::Table;
use forebay_formats::{Rows, Slice};
use forebay_plan::{Block, Result};
use futures::{FutureExt, future, future::BoxFuture};

use super::RecordSource;
use crate::{
    blocks::{BlockReader, SliceReader, SliceStream},
    picks::Picks,
    stages::Fetched,
    task::TaskContext,
};

/// An input of one shard, whose records are the rows of a table.
pub(crate) struct InMemory {
    table: Arc<Table>,
}

impl InMemory {
    pub fn new(table: Arc<Table>) -> Self {
        Self { table }
    }

    fn gather(&self, numbers: impl Iterator<Item = u64>) -> Result<Rows> {
        let rows: Vec<_> = numbers.map(|number| (0, number as u32)).collect();
        Table::gather(&[&self.table], &rows).map(Rows::valid)
    }
}

impl RecordSource for InMemory {
    fn fetch<'a>(&'a self, picks: Picks, _: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        let rows = self.gather(picks.records.iter().map(|record| record.number));
        future::ready(rows.map(|rows| Fetched::new(rows, picks.records))).boxed()
    }
}

/// A cache folder and a view read it block by block.
impl BlockReader for InMemory {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        let row_bytes = (self.table.held_bytes() / self.table.rows.max(1)) as u64;
        future::ok(blocks.iter().map(|block| block.len() * row_bytes).collect()).boxed()
    }

    fn read<'a>(&'a self, blocks: &'a [Block], _: &'a TaskContext) -> BoxFuture<'a, Result<Rows>> {
        future::ready(self.gather(blocks.iter().flat_map(|block| block.records.clone()))).boxed()
    }
}

impl SliceReader for InMemory {
    fn decoded_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        self.read_sizes(blocks)
    }

    fn decoder_bytes(&self, _: usize) -> BoxFuture<'_, Result<u64>> {
        future::ok(0).boxed()
    }

    fn slices(self: Arc<Self>, block: Block) -> BoxFuture<'static, Result<SliceStream>> {
        let slices = Box::new(std::iter::once(self.gather(block.records).map(Slice::Rows)));
        future::ok(SliceStream { slices, may_start_over: false }).boxed()
    }
}
