//! Fetches the records of a part.

mod cached;
mod chunked;
mod direct;
mod in_memory;
mod read_ahead;
mod windowed;

use forebay_plan::Result;
use futures::future::BoxFuture;

pub(crate) use self::{
    cached::Cached,
    chunked::Chunked,
    direct::Direct,
    in_memory::InMemory,
    read_ahead::{Preparer, ReadAhead},
    windowed::{WindowReader, Windowed},
};
use crate::{picks::Picks, stages::Fetched, task::TaskContext};

/// A way to get the records of one input. All ways give the same bytes.
pub(crate) trait RecordSource: Send + Sync {
    /// The picked records, in order. There is at least one.
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>>;
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{cached::CacheStore, *};
    use crate::{
        cache::MemoryCaches,
        testing::{FakeReader, Harness, numbers, plan, span, table_of},
    };

    /// Every source gives the records of the order, whatever memory it has.
    #[test]
    fn all_sources_conform() {
        let stages = "{ kind = 'shuffle', buffer_size = 24, block_size = 4 }, { kind = 'cache' }";
        for (imposed, memory) in [(false, 1 << 20), (false, 2000), (true, 1 << 20), (true, 2000)] {
            let plan = plan(stages, &[50, 0, 31], imposed);
            let (input, harness) = (&plan.inputs[0], Harness::new(memory));
            let reader = FakeReader::new(input);
            let direct = || Arc::new(Direct::new(Arc::clone(input), reader.clone()));
            let store = CacheStore::Memory(MemoryCaches::new(harness.memory.clone()).open("key"));
            let sources: [Arc<dyn RecordSource>; 4] = [
                direct(),
                harness.input(&reader, None).source,
                Arc::new(InMemory::new(Arc::new(table_of(0..81)))),
                Arc::new(Cached::new(direct(), store, harness.stages(&plan))),
            ];
            for source in &sources {
                for positions in [0..1, 1..40, 30..81, 0..81] {
                    let fetched = harness.fetch(&**source, input, positions.clone()).unwrap();
                    let expected = plan.records(span(positions));
                    assert_eq!(fetched.records, expected);
                    assert!(numbers(&fetched.rows.table).eq(expected.iter().map(|id| id.number)));
                }
            }
        }
    }
}
