//! Reading blocks of one input's records.

use std::sync::Arc;

use bytes::Bytes;
use forebay_columns::{Arrays, Column, Statistics, Strings, Table, Values};
use forebay_formats::{Dataset, Rows, Slice};
use forebay_memory::Reservation;
use forebay_plan::{Block, Result};
use futures::{FutureExt, future, future::BoxFuture};

use crate::{meter::Wait, task::TaskContext};

/// Where an input's blocks come from.
///
/// The order knows only each shard's number of records. So a view, whose records are chosen or
/// joined from stored ones, is a `BlockReader` around another, under a manifest with its own counts.
pub(crate) trait BlockReader: Send + Sync {
    /// The most memory that reading each block takes.
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>>;

    /// The rows of `blocks` as one table. The caller has reserved the room.
    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>>;
}

impl dyn BlockReader {
    /// The most memory that reading all of `blocks` takes.
    pub async fn read_size(&self, blocks: &[Block], task: &TaskContext) -> Result<u64> {
        let sizes = task.job.meter.measure(Wait::Storage, self.read_sizes(blocks)).await?;
        Ok(sizes.iter().sum())
    }
}

/// A [`BlockReader`] that can also read a large block a slice at a time.
pub(crate) trait SliceReader: BlockReader {
    /// About the bytes that each block's rows take.
    fn decoded_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>>;

    /// As [`Self::decoded_sizes`], for all the stored rows that have to be decoded to get a block.
    fn stored_size<'a>(&'a self, block: &'a Block) -> BoxFuture<'a, Result<u64>> {
        async { Ok(self.decoded_sizes(std::slice::from_ref(block)).await?[0]) }.boxed()
    }

    /// What the file says of the fields in the imposed block that holds `block`, if anything.
    fn statistics<'a>(&'a self, _: &'a Block) -> BoxFuture<'a, Result<Vec<(String, Statistics)>>> {
        future::ok(Vec::new()).boxed()
    }

    /// About the memory that decompressing a shard takes, besides buffers.
    fn decoder_bytes(&self, shard: usize) -> BoxFuture<'_, Result<u64>>;

    /// The rows of a block, from front to back.
    fn slices(self: Arc<Self>, block: Block) -> BoxFuture<'static, Result<SliceStream>>;
}

pub(crate) struct SliceStream {
    /// Each step blocks.
    pub slices: Box<dyn Iterator<Item = Result<Slice>> + Send>,
    /// Whether a [`Slice::StartOver`] may yet take back the slices before it.
    pub may_start_over: bool,
}

impl BlockReader for Dataset {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        Dataset::read_sizes(self, blocks).boxed()
    }

    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>> {
        let reading = task.job.meter.measure(Wait::Storage, Dataset::read(self, blocks));
        async { Rows::concat(reading.await?) }.boxed()
    }
}

impl SliceReader for Dataset {
    fn decoded_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        Dataset::decoded_sizes(self, blocks).boxed()
    }

    fn statistics<'a>(
        &'a self,
        block: &'a Block,
    ) -> BoxFuture<'a, Result<Vec<(String, Statistics)>>> {
        Dataset::statistics(self, block).boxed()
    }

    fn decoder_bytes(&self, shard: usize) -> BoxFuture<'_, Result<u64>> {
        Dataset::decoder_bytes(self, shard).boxed()
    }

    fn slices(self: Arc<Self>, block: Block) -> BoxFuture<'static, Result<SliceStream>> {
        async move {
            let slices = Dataset::slices(&self, block).await?;
            Ok(SliceStream { may_start_over: slices.may_start_over(), slices: Box::new(slices) })
        }
        .boxed()
    }
}

/// Rows that several batches take their records from, with the memory that they are charged as.
pub(crate) struct SharedRows {
    pub rows: Rows,
    _reservation: Arc<Reservation>,
}

impl SharedRows {
    pub fn new(mut rows: Rows, reservation: Reservation) -> Self {
        Self { _reservation: charge_buffers(&mut rows.table, reservation), rows }
    }
}

/// Corrects `reservation` to the real size of `table`, and makes it last as long as the table's
/// buffers, which parts go on pointing into after the table itself is evicted.
pub(crate) fn charge_buffers(table: &mut Table, mut reservation: Reservation) -> Arc<Reservation> {
    reservation.resize(table.held_bytes() as u64);
    let reservation = Arc::new(reservation);
    for (_, column) in &mut table.columns {
        attach(column, &reservation);
    }
    reservation
}

struct ChargedBuffer {
    bytes: Bytes,
    _reservation: Arc<Reservation>,
}

impl AsRef<[u8]> for ChargedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

fn attach(column: &mut Column, reservation: &Arc<Reservation>) {
    match &mut column.values {
        // Dense rows are always copied out.
        Values::Dense(_) => {}
        Values::Arrays(Arrays { views, .. }) | Values::Strings(Strings { views, .. }) => {
            for buffer in &mut views.buffers {
                let bytes = std::mem::take(buffer);
                let _reservation = Arc::clone(reservation);
                *buffer = Bytes::from_owner(ChargedBuffer { bytes, _reservation });
            }
        }
        Values::Ragged(ragged) => attach(&mut ragged.items, reservation),
    }
}

/// The bytes of a table's values, without the rest of any buffer that they point into.
pub(crate) fn value_bytes(table: &Table) -> u64 {
    fn of_column(column: &Column) -> usize {
        match &column.values {
            Values::Dense(dense) => dense.data.capacity(),
            Values::Arrays(Arrays { views, .. }) | Values::Strings(Strings { views, .. }) => {
                views.value_bytes()
            }
            Values::Ragged(ragged) => of_column(&ragged.items),
        }
    }
    table.columns.iter().map(|(_, column)| of_column(column) as u64).sum()
}

#[cfg(test)]
mod tests {
    use forebay_columns::Views;
    use forebay_memory::{Consumer, MemoryPool};
    use forebay_plan::DType;

    use super::*;

    #[test]
    fn shared_rows_stay_charged_while_a_part_points_into_them() {
        let pool = MemoryPool::new(1 << 20);
        let mut table = Table::new(2);
        let views = Views::copy_of([&[7; 5000][..]; 2].into_iter());
        table.set("long", Strings { dtype: DType::Bytes, views });
        let real_size = table.held_bytes() as u64;
        let estimate = pool.charge(Consumer::Windows, 99);
        let shared = SharedRows::new(Rows::valid(table), estimate);

        let part = Table::gather(&[&shared.rows.table], &[(0, 1)]).unwrap();
        drop(shared);
        assert_eq!((pool.used(), value_bytes(&part)), (real_size, 5000));
        drop(part);
        assert_eq!(pool.used(), 0);
    }
}
