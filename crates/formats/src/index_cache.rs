//! The indexes that a data set has in memory.

use std::sync::Arc;

use forebay_memory::{Consumer, LruMap, MemoryPool, Reservation, Tier};
use forebay_plan::Result;
use tokio::sync::OnceCell;

use crate::index::Index;

/// Each shard's index, loaded when it is needed and kept until the pool needs its room.
pub(crate) struct IndexCache {
    memory: Arc<MemoryPool>,
    by_shard: Arc<LruMap<usize, OnceCell<LoadedIndex>>>,
}

struct LoadedIndex {
    index: Arc<Index>,
    _reservation: Reservation,
}

impl IndexCache {
    pub fn new(memory: &Arc<MemoryPool>) -> Self {
        Self { memory: Arc::clone(memory), by_shard: LruMap::new(memory, Tier::Index, None) }
    }

    /// A shard's index, if it is loaded.
    pub fn get(&self, shard: usize) -> Option<Arc<Index>> {
        let cell = self.by_shard.get_or_insert_with(shard, OnceCell::new);
        cell.get().map(|loaded| Arc::clone(&loaded.index))
    }

    /// A shard's index. Of concurrent callers, only one runs its `load`.
    pub async fn get_or_load(
        &self,
        shard: usize,
        load: impl Future<Output = Result<Index>>,
    ) -> Result<Arc<Index>> {
        let cell = self.by_shard.get_or_insert_with(shard, OnceCell::new);
        let load_and_charge = async || {
            let index = load.await?;
            let _reservation = self.memory.charge(Consumer::Indexes, index.held_bytes() as u64);
            Result::<_>::Ok(LoadedIndex { index: Arc::new(index), _reservation })
        };
        let loaded = cell.get_or_try_init(load_and_charge).await?;
        Ok(Arc::clone(&loaded.index))
    }
}
