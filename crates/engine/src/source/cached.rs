//! Serves records as the stages before `cache` left them.
//!
//! Records are found by their number, so the order is as fresh as without a cache. Whatever the
//! cache lacks is fetched from the source underneath, and taken through those stages.

use std::{collections::HashMap, sync::Arc};

use forebay_columns::{Table, unify_fields};
use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::Result;
use forebay_transforms::Phase;
use futures::{FutureExt, future::BoxFuture};

use super::RecordSource;
use crate::{
    blocks::BlockReader,
    cache::{self, FolderCache, Hit, MemoryCacheUser, make_shareable},
    meter::Wait,
    picks::Picks,
    resources::JobResources,
    stages::{Fetched, Part, StageRunner},
    task::TaskContext,
};

/// Where a cache keeps its records.
pub(super) enum CacheStore {
    Memory(MemoryCacheUser),
    Folder(FolderCache),
}

pub(crate) struct Cached {
    inner: Arc<dyn RecordSource>,
    store: CacheStore,
    stages: StageRunner,
}

impl Cached {
    pub(super) fn new(
        inner: Arc<dyn RecordSource>,
        store: CacheStore,
        stages: StageRunner,
    ) -> Self {
        Self { inner, store, stages }
    }

    /// `inner` behind the cache of `input`'s branch. `reader` reads the same records.
    pub fn open(
        resources: &JobResources,
        input: &Arc<InputPlan>,
        inner: Arc<dyn RecordSource>,
        reader: Arc<dyn BlockReader>,
        stages: &StageRunner,
    ) -> Result<Arc<dyn RecordSource>> {
        let Some(((_, cache), key)) =
            input.branch.plan.cache().zip(input.cache_key(cache::VERSION))
        else {
            return Ok(inner);
        };
        let store = match &cache.path {
            None => {
                // The records may hold files that only this team may load, with these rights.
                let loads_files = input.branch.plan.loads_files();
                let prefixes = resources.data.allow.to_prefixes().filter(|_| loads_files);
                let key = forebay_plan::digest(&(key, &resources.data.team, prefixes));
                CacheStore::Memory(resources.caches.open(&key))
            }
            Some(path) => {
                let (storage, memory) = (&resources.data.storage, &resources.context.memory);
                let (input, stages) = (Arc::clone(input), stages.clone());
                CacheStore::Folder(FolderCache::new(
                    path, &key, input, reader, stages, storage, memory,
                )?)
            }
        };
        Ok(Arc::new(Self::new(inner, store, stages.clone())))
    }

    async fn fetch_records(&self, picks: Picks, task: &TaskContext) -> Result<Fetched> {
        let hits = match &self.store {
            CacheStore::Memory(cache) => cache.get(&picks.records),
            CacheStore::Folder(cache) => {
                task.job.meter.measure(Wait::Storage, cache.get(&picks.records, task)).await?
            }
        };
        let mut fresh = Part::default();
        if hits.iter().any(Option::is_none) {
            let missed = picks.filter(|index| hits[index].is_none());
            let fetched = self.inner.fetch(missed, task).await?;
            fresh = self.stages.run(Phase::BeforeCache, fetched, picks.epoch, task).await?;
        }
        let fresh_table = Arc::new(make_shareable(fresh.table));
        if let CacheStore::Memory(cache) = &self.store {
            cache.insert(&fresh_table, &fresh.records);
        }

        // The fresh records are the misses in their order, less those that were skipped.
        let (mut records, mut found) = (Vec::new(), Vec::new());
        let mut fresh_row = 0;
        for (record, hit) in picks.records.into_iter().zip(hits) {
            if let Some(hit) = hit {
                found.push(hit);
            } else if fresh.records.get(fresh_row).is_some_and(|own| own.is(record)) {
                found.push(Hit { table: Arc::clone(&fresh_table), row: fresh_row as u32 });
                fresh_row += 1;
            } else {
                continue;
            }
            records.push(record);
        }
        debug_assert_eq!(fresh_row, fresh.records.len());
        Ok(Fetched { rows: Rows::valid(gather(&found)?), records, skipped: fresh.skipped })
    }
}

impl RecordSource for Cached {
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        self.fetch_records(picks, task).boxed()
    }
}

/// The rows of `hits` as one table.
fn gather(hits: &[Hit]) -> Result<Table> {
    let mut tables = Vec::<&Table>::new();
    let mut indices = HashMap::new();
    let mut rows = Vec::with_capacity(hits.len());
    for neighbours in hits.chunk_by(|a, b| Arc::ptr_eq(&a.table, &b.table)) {
        let table = &neighbours[0].table;
        let index = *indices.entry(Arc::as_ptr(table)).or_insert_with(|| {
            tables.push(table);
            tables.len() as u32 - 1
        });
        rows.extend(neighbours.iter().map(|hit| (index, hit.row)));
    }
    if tables.is_empty() {
        return Ok(Table::default());
    }
    if let Ok(table) = Table::gather(&tables, &rows) {
        return Ok(table);
    }
    // Tables from a `map` may differ in ways that can be settled, but that takes copies.
    let mut tables: Vec<Table> = tables.into_iter().cloned().collect();
    unify_fields(&mut tables);
    Table::gather(&tables.iter().collect::<Vec<_>>(), &rows)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use forebay_plan::Block;

    use super::*;
    use crate::{
        cache::MemoryCaches,
        source::Direct,
        testing::{FakeReader, Harness, numbers, plan},
    };

    #[test]
    fn only_misses_are_read_and_a_bad_record_is_reported_each_time() {
        let plan = plan("{ kind = 'skip_errors' }, { kind = 'cache' }", &[10], false);
        let (input, harness) = (&plan.inputs[0], Harness::new(1 << 20));
        let reader = FakeReader::new(input);
        reader.bad_record.store(3, Relaxed);
        let direct = Arc::new(Direct::new(Arc::clone(input), reader.clone()));
        let store = CacheStore::Memory(MemoryCaches::new(harness.memory.clone()).open("key"));
        let cached = Cached::new(direct, store, harness.stages(&plan));

        harness.fetch(&cached, input, 2..6).unwrap();
        reader.reads.lock().clear();
        let fetched = harness.fetch(&cached, input, 0..8).unwrap();
        assert_eq!(numbers(&fetched.rows.table).collect::<Vec<_>>(), [0, 1, 2, 4, 5, 6, 7]);
        assert_eq!(fetched.skipped.iter().map(|bad| bad.record()).collect::<Vec<_>>(), [Some(3)]);
        assert_eq!(
            *reader.reads.lock(),
            [0..2, 3..4, 6..8].map(|r| Block { shard: 0, records: r })
        );
    }
}
