//! The indexes in memory, within a budget.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use forebay_plan::Result;
use parking_lot::Mutex;

use crate::index::Index;

type Turn = tokio::sync::Mutex<Option<Arc<Index>>>;

/// The caches in this process. They are its jobs', and share the budget equally.
static CACHES: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct IndexCache {
    state: Mutex<State>,
    budget: usize,
}

#[derive(Default)]
struct State {
    /// By shard, each with the time of its last use.
    loaded: HashMap<usize, (Arc<Index>, u64)>,
    loading: HashMap<usize, Weak<Turn>>,
    bytes: usize,
    clock: u64,
}

impl IndexCache {
    pub fn new(budget: usize) -> Self {
        CACHES.fetch_add(1, Relaxed);
        Self { state: Mutex::default(), budget }
    }

    /// The loaded index of each of `shards`.
    pub fn get(&self, shards: impl Iterator<Item = usize>) -> Vec<Option<Arc<Index>>> {
        let state = &mut *self.state.lock();
        let get = |shard| {
            let (index, used) = state.loaded.get_mut(&shard)?;
            state.clock += 1;
            *used = state.clock;
            Some(index.clone())
        };
        shards.map(get).collect()
    }

    /// A shard's index. Of concurrent callers, only one runs its `load`.
    pub async fn get_or_load(
        &self,
        shard: usize,
        load: impl Future<Output = Result<Index>>,
    ) -> Result<Arc<Index>> {
        let turn = {
            let mut state = self.state.lock();
            if let Some((index, _)) = state.loaded.get(&shard) {
                return Ok(index.clone());
            }
            let turn = state.loading.get(&shard).and_then(Weak::upgrade).unwrap_or_default();
            state.loading.insert(shard, Arc::downgrade(&turn));
            turn
        };
        let mut slot = turn.lock().await;
        if let Some(index) = &*slot {
            return Ok(index.clone());
        }
        let index = slot.insert(Arc::new(load.await?)).clone();
        self.state.lock().insert(shard, index.clone(), self.budget / CACHES.load(Relaxed));
        Ok(index)
    }
}

impl Drop for IndexCache {
    fn drop(&mut self) {
        CACHES.fetch_sub(1, Relaxed);
    }
}

impl State {
    fn insert(&mut self, shard: usize, index: Arc<Index>, budget: usize) {
        self.loading.remove(&shard);
        self.bytes += index.held_bytes();
        if self.bytes > budget {
            // Freeing an eighth at a time keeps the sorting rare.
            let mut by_age: Vec<_> = self.loaded.iter().map(|(key, old)| (old.1, *key)).collect();
            by_age.sort_unstable();
            for (_, old) in by_age {
                if self.bytes > budget - budget / 8 {
                    self.bytes -= self.loaded.remove(&old).map_or(0, |old| old.0.held_bytes());
                }
            }
        }
        self.clock += 1;
        self.loaded.insert(shard, (index, self.clock));
    }
}
