//! Reads each block of a window once, for all the parts and ranks that need its records.
//!
//! A window is read in chunks of neighbouring blocks, each when a part first needs it. It is dropped
//! when all its records have been served, or when the memory pool needs its room.
//!
//! A chunk that finds no room is not loaded, and parts read their own records of it directly.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_memory::{Consumer, LruMap, MemoryPool, Reservation, Tier};
use forebay_plan::{Block, RecordId, Result, Slot, WindowId};

use super::Direct;
use crate::{
    blocks::{BlockReader, SharedRows},
    meter::Wait,
    picks::{MAX_IDLE_TIME, MAX_IDLE_WINDOWS},
    task::{SharedLoad, TaskContext},
};

/// Local and unpacked blocks are read about this many bytes to a chunk. From an object store, or
/// if its rows have to be packed, each block is a chunk, so that the first batch waits for no more than it needs.
const CHUNK_BYTES: u64 = 1 << 20;

pub(crate) struct Chunked {
    input: Arc<InputPlan>,
    reader: Arc<dyn BlockReader>,
    direct: Direct,
    /// Whether this process reads for one rank, which takes only some of each window's records.
    has_one_rank: bool,
    windows: Arc<LruMap<WindowId, LoadedWindow>>,
}

/// As much of a window's data as has been asked for.
struct LoadedWindow {
    len: u64,
    chunks: Vec<Chunk>,
    /// Where each of the window's blocks lies.
    locations: Vec<BlockLocation>,
}

struct Chunk {
    /// Its range of the window's blocks.
    blocks: Range<usize>,
    load: OnceLock<SharedLoad<SharedRows>>,
}

#[derive(Clone, Copy)]
struct BlockLocation {
    chunk: u32,
    first_row: u32,
}

impl LoadedWindow {
    /// Groups the blocks into chunks of at least `chunk_rows` rows, none of them loaded yet.
    fn new(blocks: &[Block], chunk_rows: u64) -> Self {
        let (mut chunks, mut locations) = (Vec::<Chunk>::new(), Vec::new());
        let mut rows = 0;
        for (index, block) in blocks.iter().enumerate() {
            match chunks.last_mut() {
                Some(chunk) if rows < chunk_rows => chunk.blocks.end += 1,
                _ => {
                    chunks.push(Chunk { blocks: index..index + 1, load: OnceLock::new() });
                    rows = 0;
                }
            }
            locations
                .push(BlockLocation { chunk: chunks.len() as u32 - 1, first_row: rows as u32 });
            rows += block.len();
        }
        Self { len: blocks.iter().map(Block::len).sum(), chunks, locations }
    }

    /// The indices of the chunks that hold `slots`, each once.
    fn chunks_of(&self, slots: &[Slot]) -> Vec<usize> {
        let mut is_listed = vec![false; self.chunks.len()];
        let mut chunks = Vec::new();
        for slot in slots {
            let chunk = self.locations[slot.block as usize].chunk as usize;
            if !is_listed[chunk] {
                is_listed[chunk] = true;
                chunks.push(chunk);
            }
        }
        chunks
    }

    /// Those of the `needed` chunks that nobody has started to load.
    fn unstarted(&self, needed: &[usize]) -> Vec<&Chunk> {
        let chunks = needed.iter().map(|&index| &self.chunks[index]);
        chunks.filter(|chunk| chunk.load.get().is_none()).collect()
    }
}

impl Chunked {
    pub fn new(
        input: Arc<InputPlan>,
        reader: Arc<dyn BlockReader>,
        has_one_rank: bool,
        memory: &MemoryPool,
    ) -> Self {
        let direct = Direct::new(Arc::clone(&input), Arc::clone(&reader));
        let windows = LruMap::new(memory, Tier::Window, Some(MAX_IDLE_TIME));
        Self { input, reader, direct, has_one_rank, windows }
    }

    /// The rows at `slots` of a window's `blocks`. They count as `positions` of the window's.
    pub async fn read(
        &self,
        id: WindowId,
        blocks: &[Block],
        slots: &[Slot],
        positions: u64,
        task: &TaskContext,
    ) -> Result<Rows> {
        let read = self.input.read;
        let is_near =
            (read.is_local || read.has_imposed_blocks) && self.input.view.packed().is_none();
        let chunk_rows = if is_near { CHUNK_BYTES / read.row_bytes } else { 1 };
        let loaded = self.windows.get_or_insert_with(id, || LoadedWindow::new(blocks, chunk_rows));
        let needed = loaded.chunks_of(slots);
        // Even a part that loads nothing takes a permit. While there is one, a read that lacks room
        // waits, rather than evict this window or pass the limit.
        task.begin_read(0).await;
        let unstarted = loaded.unstarted(&needed);
        if !unstarted.is_empty() {
            if self.has_one_rank {
                self.windows.shrink_to(MAX_IDLE_WINDOWS);
            }
            self.start_loading(&unstarted, blocks, task).await?;
        }
        let rows = self.gather(&loaded, &needed, blocks, slots, task).await;
        match &rows {
            Ok(_) => self.windows.mark_served(id, positions, loaded.len),
            // A failed load stays in its window, so a later attempt needs a new one.
            Err(_) => self.windows.remove(id),
        }
        rows
    }

    /// Starts loading those of a window's `chunks` for which there is room.
    async fn start_loading(
        &self,
        chunks: &[&Chunk],
        blocks: &[Block],
        task: &TaskContext,
    ) -> Result<()> {
        let blocks_of = |chunk: &Chunk| &blocks[chunk.blocks.clone()];
        let wanted: Vec<_> = chunks.iter().flat_map(|chunk| blocks_of(chunk)).cloned().collect();
        let sizes = task.job.meter.measure(Wait::Storage, self.reader.read_sizes(&wanted)).await?;
        let mut sizes = sizes.into_iter();
        for chunk in chunks {
            let bytes = sizes.by_ref().take(chunk.blocks.len()).sum();
            if chunk.load.get().is_none()
                && let Some(reservation) = task.job.memory.try_reserve(Consumer::Windows, bytes)
            {
                chunk.load.get_or_init(|| self.load(blocks_of(chunk).to_vec(), reservation, task));
            }
        }
        task.job.free_excess_buffers();
        Ok(())
    }

    fn load(
        &self,
        blocks: Vec<Block>,
        reservation: Reservation,
        task: &TaskContext,
    ) -> SharedLoad<SharedRows> {
        let reader = Arc::clone(&self.reader);
        task.spawn_shared(|task| async move {
            Ok(SharedRows::new(reader.read(&blocks, &task).await?, reservation))
        })
    }

    /// The picked rows: from the chunks that are loaded or loading, and else read directly.
    async fn gather(
        &self,
        loaded: &LoadedWindow,
        needed: &[usize],
        blocks: &[Block],
        slots: &[Slot],
        task: &TaskContext,
    ) -> Result<Rows> {
        let mut sources = Vec::with_capacity(needed.len() + 1);
        let mut source_of_chunk = vec![None; loaded.chunks.len()];
        for &chunk in needed {
            if let Some(load) = loaded.chunks[chunk].load.get() {
                source_of_chunk[chunk] = Some(sources.len() as u32);
                sources.push(&load.wait().await?.rows);
            }
        }
        let mut rows = Vec::with_capacity(slots.len());
        let mut unloaded = Vec::new();
        for &slot in slots {
            let BlockLocation { chunk, first_row } = loaded.locations[slot.block as usize];
            if let Some(source) = source_of_chunk[chunk as usize] {
                rows.push((source, first_row + slot.row));
            } else {
                rows.push((sources.len() as u32, unloaded.len() as u32));
                let first = self.input.order.first_number(&blocks[slot.block as usize]);
                unloaded.push(RecordId::new(first + u64::from(slot.row)));
            }
        }
        let pick =
            if self.input.read.leaves_rows_in_window { Rows::point_to } else { Rows::gather };
        if unloaded.is_empty() {
            return pick(&sources, &rows);
        }
        let read_directly = self.direct.read(&unloaded, task).await?;
        sources.push(&read_directly);
        pick(&sources, &rows)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::{
        input::Input,
        stages::Fetched,
        testing::{FakeReader, Harness, plan},
    };

    const SHUFFLE: &str = "{ kind = 'shuffle', buffer_size = 40, block_size = 10 }";

    struct Fixture {
        harness: Harness,
        reader: Arc<FakeReader>,
        input: Input,
    }

    impl Fixture {
        /// Two windows of four blocks each.
        fn new(memory: u64) -> Self {
            let plan = plan(SHUFFLE, &[10; 8], false);
            let (harness, reader) = (Harness::new(memory), FakeReader::new(&plan.inputs[0]));
            Self { input: harness.input(&reader, None), harness, reader }
        }

        fn fetch(&self, positions: Range<u64>) -> Result<Fetched> {
            self.harness.fetch(&*self.input.source, &self.reader.input, positions)
        }

        fn read_epoch(&self) {
            for start in (0..80).step_by(5) {
                self.fetch(start..start + 5).unwrap();
            }
        }

        /// The blocks that have been read, and the records in them.
        fn reads(&self) -> (usize, u64) {
            let reads = self.reader.reads.lock();
            (reads.len(), reads.iter().map(Block::len).sum())
        }
    }

    #[test]
    fn each_block_is_read_once_and_freed_after_its_window() {
        let fixture = Fixture::new(1 << 20);
        fixture.fetch(0..39).unwrap();
        assert!(fixture.harness.memory.used_by(Consumer::Windows) >= 40 * 8);
        fixture.fetch(39..80).unwrap();
        assert_eq!((fixture.reads(), fixture.harness.memory.used()), ((8, 80), 0));
    }

    #[test]
    fn without_room_parts_read_only_their_own_records() {
        let fixture = Fixture::new(100);
        fixture.read_epoch();
        let (blocks, records) = fixture.reads();
        assert!(blocks > 60 && records == 80, "{blocks} blocks with {records} records");
    }

    #[test]
    fn a_block_of_far_larger_records_is_left_out_of_its_window() {
        let fixture = Fixture::new(1 << 20);
        fixture.reader.large_shard.store(3, Relaxed);
        fixture.read_epoch();
        let reads = fixture.reader.reads.lock();
        assert!(reads.iter().all(|block| (block.len() < 10) == (block.shard == 3)), "{reads:?}");
    }

    #[test]
    fn a_failed_read_is_tried_again() {
        let fixture = Fixture::new(1 << 20);
        fixture.reader.is_down.store(true, Relaxed);
        assert!(fixture.fetch(0..1).is_err());
        fixture.reader.is_down.store(false, Relaxed);
        assert_eq!(fixture.fetch(0..1).unwrap().rows.table.rows, 1);
    }

    #[test]
    fn a_bad_record_keeps_its_fault_through_the_shuffle() {
        let fixture = Fixture::new(1 << 20);
        fixture.reader.bad_record.store(17, Relaxed);
        let Fetched { rows, records, .. } = fixture.fetch(0..80).unwrap();
        assert_eq!(rows.faults.iter().map(|bad| records[bad.row].number).collect::<Vec<_>>(), [17]);
    }
}
