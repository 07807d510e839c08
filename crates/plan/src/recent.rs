//! A small cache for the parts of an order.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

/// The last few results of a pure function.
pub(crate) struct Recent<K, V> {
    capacity: usize,
    entries: Mutex<VecDeque<(K, Arc<V>)>>,
}

impl<K: PartialEq, V> Recent<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, entries: Mutex::default() }
    }

    pub fn get(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut entries = self.entries.lock();
        let found = entries.iter().position(|(known, _)| *known == key);
        let entry = found.and_then(|index| entries.remove(index));
        let (key, value) = entry.unwrap_or_else(|| (key, Arc::new(make())));
        entries.truncate(self.capacity - 1);
        entries.push_front((key, Arc::clone(&value)));
        value
    }
}
