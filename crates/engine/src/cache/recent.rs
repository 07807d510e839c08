//! The blocks of a cache folder that a job is working through.

use std::{
    collections::{BTreeMap, HashMap},
    panic::AssertUnwindSafe,
    sync::Arc,
};

use async_task::Task;
use forebay_plan::{Error, Result};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::{maker::Spawner, part::describe_panic};

/// What a block is counted as until it has been loaded.
const BLOCK_OVERHEAD: u64 = 1024;

/// A block that is on its way. Dropping the last handle cancels the work.
pub(super) struct Load<T> {
    result: Arc<SetOnce<Result<Arc<T>>>>,
    _task: Task<()>,
}

impl<T> Load<T> {
    pub async fn wait(&self) -> Result<Arc<T>> {
        self.result.wait().await.clone()
    }
}

/// Blocks that are loaded once for all parts, and held until all their records have been served.
/// Over the budget, the oldest go first.
pub(super) struct Recent<T> {
    budget: u64,
    state: Mutex<State<T>>,
}

struct State<T> {
    slots: HashMap<u64, Slot<T>>,
    by_age: BTreeMap<u64, u64>,
    arrivals: u64,
    bytes: u64,
}

struct Slot<T> {
    load: Arc<Load<T>>,
    arrival: u64,
    served: u64,
    bytes: u64,
}

impl<T: Send + Sync + 'static> Recent<T> {
    pub fn new(budget: u64) -> Self {
        let state = State { slots: HashMap::new(), by_age: BTreeMap::new(), arrivals: 0, bytes: 0 };
        Self { budget, state: Mutex::new(state) }
    }

    /// Joins the loading of a block, or starts it as a task of its own.
    pub fn get<F>(
        &self,
        key: u64,
        spawner: &Spawner,
        load: impl FnOnce(Spawner) -> F,
    ) -> Arc<Load<T>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let State { slots, by_age, arrivals, bytes } = &mut *self.state.lock();
        let slot = slots.entry(key).or_insert_with(|| {
            (*arrivals, *bytes) = (*arrivals + 1, *bytes + BLOCK_OVERHEAD);
            by_age.insert(*arrivals, key);
            let (own, result) = (spawner.for_part(), Arc::new(SetOnce::new()));
            let (work, slot) = (AssertUnwindSafe(load(own.clone())), Arc::clone(&result));
            let task = own.spawn(async move {
                let crashed = |panic: Box<_>| Err(Error::internal(describe_panic(&*panic)));
                let _ = slot.set(work.catch_unwind().await.unwrap_or_else(crashed).map(Arc::new));
            });
            let load = Arc::new(Load { result, _task: task });
            Slot { load, arrival: *arrivals, served: 0, bytes: BLOCK_OVERHEAD }
        });
        slot.load.clone()
    }

    /// Notes that `count` of a block's `all` records have been served.
    pub fn served(&self, key: u64, (count, all): (u64, u64), size: impl FnOnce() -> usize) {
        let mut state = self.state.lock();
        let Some(slot) = state.slots.get_mut(&key) else { return };
        let grown = if slot.served == 0 { size() as u64 } else { 0 };
        (slot.served, slot.bytes) = (slot.served + count, slot.bytes + grown);
        let done = slot.served >= all;
        state.bytes += grown;
        let mut dropped = Vec::from_iter(done.then(|| state.remove(key)));
        while state.bytes > self.budget
            && state.slots.len() > 1
            && let Some(&oldest) = state.by_age.values().next()
        {
            dropped.push(state.remove(oldest));
        }
        drop(state);
    }

    pub fn remove(&self, key: u64) {
        let _dropped = self.state.lock().remove(key);
    }
}

impl<T> State<T> {
    fn remove(&mut self, key: u64) -> Option<Slot<T>> {
        let slot = self.slots.remove(&key)?;
        self.by_age.remove(&slot.arrival);
        self.bytes -= slot.bytes;
        Some(slot)
    }
}
