//! Imposed blocks of records that hold their own number, read through a whole input.

use std::{
    ops::Range,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use forebay_compile::JobPlan;
use forebay_plan::{ErrorKind, Result, Unit};
use futures::{FutureExt, executor::block_on, future, future::BoxFuture};
use tempfile::TempDir;

use crate::{
    Peers, SpillOptions,
    input::Input,
    testing::{FakeReader, Harness, numbers, plan, span},
};

const BLOCK: u64 = 2000;
const BLOCKS: usize = 6;
const RECORDS: u64 = BLOCK * BLOCKS as u64;
const SHUFFLE: &str = "{ kind = 'shuffle', buffer_size = 2000 }";
const INTERLEAVE: &str = "{ kind = 'shuffle', buffer_size = 500, block_size = 20, interleave = 2 }";
/// Enough for the order of a window, and too little to keep a block.
const LITTLE_MEMORY: u64 = 30_000;

struct Process {
    plan: Arc<JobPlan>,
    input: Input,
    reader: Arc<FakeReader>,
    harness: Harness,
}

impl Process {
    fn new(stages: &str, harness: Harness, peers: Option<Arc<dyn Peers>>) -> Result<Self> {
        let plan = plan(stages, &[BLOCK; BLOCKS], true);
        let reader = FakeReader::new(&plan.inputs[0]);
        Ok(Self { input: harness.try_input(&reader, peers)?, plan, reader, harness })
    }

    fn worker(stages: &str, harness: Harness) -> Self {
        Self::new(stages, harness, Some(Arc::new(OwnedBy(None)))).unwrap()
    }

    fn check(&self, positions: Range<u64>) -> Result<()> {
        let fetched =
            self.harness.fetch(&*self.input.source, &self.reader.input, positions.clone())?;
        let expected = self.plan.records(span(positions));
        assert!(numbers(&fetched.rows.table).eq(expected.iter().map(|record| record.number)));
        Ok(())
    }

    /// Reads up to where the next epoch would be read ahead.
    fn check_most(&self) -> Result<()> {
        (0..RECORDS - 2 * BLOCK).step_by(250).try_for_each(|start| self.check(start..start + 250))
    }

    /// The most times that any block has been unpacked.
    fn most_unpacks(&self) -> usize {
        let reads = self.reader.reads.lock();
        assert!(reads.iter().all(|block| block.len() == BLOCK));
        let count = |shard| reads.iter().filter(|block| block.shard == shard).count();
        (0..BLOCKS).map(count).max().unwrap()
    }
}

/// Peers of which one owns everything. With `None`, that is the process itself.
struct OwnedBy(Option<Arc<Process>>);

impl Peers for OwnedBy {
    fn is_read_here(&self, _: Unit) -> bool {
        self.0.is_none()
    }

    fn ask_owner(
        &self,
        unit: Unit,
        records: Vec<u64>,
    ) -> BoxFuture<'static, Result<Option<Bytes>>> {
        let Some(owner) = self.0.clone() else { return future::ok(None).boxed() };
        async move {
            let rows = owner.input.serve(unit, &records, &owner.harness.task).await?;
            owner.harness.task.end_read();
            Ok(Some(forebay_spill::rows::to_message(&rows.table, &rows.faults)))
        }
        .boxed()
    }
}

fn spill_at(folder: &Path, size: Option<u64>) -> SpillOptions {
    SpillOptions { folder: Some(folder.into()), size, is_shared: false }
}

#[test]
fn each_block_is_unpacked_once_in_memory_or_on_disk() {
    for stages in ["", SHUFFLE, INTERLEAVE] {
        for memory in [1 << 20, LITTLE_MEMORY] {
            let process = Process::new(stages, Harness::new(memory), None).unwrap();
            process.check_most().unwrap();
            let has_spilled = process.harness.engine.spill_stats().written > 0;
            assert_eq!(
                (process.most_unpacks(), has_spilled),
                (1, memory == LITTLE_MEMORY),
                "{stages}"
            );
        }
    }
}

#[test]
fn only_the_owner_unpacks_and_a_bad_record_stays_bad() {
    for stages in ["", SHUFFLE, INTERLEAVE] {
        let owner = Arc::new(Process::worker(stages, Harness::new(LITTLE_MEMORY)));
        let bad = owner.plan.records(span(7..8))[0].number;
        owner.reader.bad_record.store(bad, Relaxed);
        let peers = Arc::new(OwnedBy(Some(Arc::clone(&owner))));
        let other = Process::new(stages, Harness::new(1 << 20), Some(peers)).unwrap();
        let fetched = other.harness.fetch(&*other.input.source, &other.reader.input, 0..9).unwrap();
        assert_eq!(fetched.rows.faults.iter().map(|fault| fault.row).collect::<Vec<_>>(), [7]);
        other.check_most().unwrap();
        assert_eq!((owner.most_unpacks(), other.most_unpacks()), (1, 0), "{stages}");
    }
}

#[test]
fn an_owner_refuses_records_that_are_not_in_the_unit() {
    let owner = Process::worker("", Harness::new(1 << 20));
    let first_window = Unit::Window(0, span(owner.plan.inputs[0].order.window_around(0, 0)));
    for (unit, record) in [
        (first_window, RECORDS),
        (Unit::Block(0, 0), BLOCK),
        (Unit::Block(0, 1), 1),
        (Unit::Block(0, u64::MAX), 0),
    ] {
        let outcome = block_on(owner.input.serve(unit, &[record], &owner.harness.task));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Pipeline, "{unit:?}");
    }
}

#[test]
fn ranks_in_different_blocks_unpack_none_twice() {
    let worker = Process::worker(SHUFFLE, Harness::new(LITTLE_MEMORY));
    for offset in (0..BLOCK).step_by(100) {
        for block in 0..4 {
            worker.check(block * BLOCK + offset..block * BLOCK + offset + 100).unwrap();
        }
    }
    assert_eq!(worker.most_unpacks(), 1);
}

#[test]
fn the_next_block_is_unpacked_before_a_batch_needs_it() {
    let worker = Process::worker(SHUFFLE, Harness::new(LITTLE_MEMORY));
    worker.check(0..BLOCK / 2).unwrap();
    let next = worker.plan.inputs[0].order.bundle_around(0, BLOCK).blocks;
    for _ in 0..6000 {
        if worker.reader.reads.lock().contains(&next[0]) {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("only {:?} were read", worker.reader.reads.lock());
}

#[test]
fn a_small_or_useless_spill_folder_costs_only_time_while_blocks_fit_somewhere() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("file"), "").unwrap();
    let small = spill_at(folder.path(), Some(35_000));
    let useless = spill_at(&folder.path().join("file/below"), None);
    for (memory, spill) in [(LITTLE_MEMORY, small), (45_000, useless)] {
        let worker = Process::worker(SHUFFLE, Harness::with_spill(memory, spill));
        worker.check_most().unwrap();
        assert!(worker.harness.engine.spill_stats().used <= 35_000);
    }
}

#[test]
fn blocks_that_fit_nowhere_give_an_error_that_names_the_flags() {
    let folder = TempDir::new().unwrap();
    let harness = |memory, size| Harness::with_spill(memory, spill_at(folder.path(), Some(size)));
    let refused = Process::new("", harness(LITTLE_MEMORY, 1000), None).err().unwrap();
    // One block would fit, so only reading shows that a whole bundle does not.
    let stages = "{ kind = 'shuffle', buffer_size = 500, block_size = 20, interleave = 6 }";
    let failed = Process::worker(stages, harness(LITTLE_MEMORY, 20_000)).check_most().unwrap_err();
    // Here most of a bundle fits, so that its blocks could take turns in every window.
    let nearly = Process::worker(stages, harness(LITTLE_MEMORY, 100_000));
    let thrashed = (0..RECORDS).try_for_each(|start| nearly.check(start..start + 1)).unwrap_err();
    assert!(nearly.reader.reads.lock().len() < 5 * BLOCKS);
    for error in [refused, failed, thrashed] {
        assert!(error.message().contains("--spill-size"), "{error}");
    }
}

#[test]
fn a_block_that_failed_is_unpacked_again() {
    let worker = Process::worker(SHUFFLE, Harness::new(LITTLE_MEMORY));
    worker.reader.is_down.store(true, Relaxed);
    assert_eq!(worker.check(0..1).unwrap_err().kind(), ErrorKind::Unavailable);
    worker.reader.is_down.store(false, Relaxed);
    worker.check(0..1).unwrap();
}
