//! Reads each block of a window once, for all the parts and ranks that need its records.
//!
//! A window is read in chunks of neighbouring blocks, each when a part first needs it. It is dropped
//! when all its records have been served, or when the memory pool needs its room.
//!
//! A chunk that finds no room is not loaded, and parts read their own records of it directly. Where
//! files impose their blocks that would mean reading the whole block anyway, so parts wait for room.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_memory::{Consumer, LruMap, MemoryPool, Reservation, Tier};
use forebay_plan::{Block, Result, Window, WindowId};
use futures::{FutureExt, future::BoxFuture};

use super::{Direct, RecordSource};
use crate::{
    blocks::{BlockReader, SharedRows},
    meter::Wait,
    picks::{MAX_IDLE_TIME, MAX_IDLE_WINDOWS, Picks, WindowPicks},
    stages::Fetched,
    task::{SharedLoad, TaskContext},
};

/// Local blocks are read about this many bytes to a chunk. From an object store each block is a
/// chunk, so that a worker with a small share of a window fetches no more than it needs.
const LOCAL_CHUNK_BYTES: u64 = 1 << 20;

pub(crate) struct Windowed {
    input: Arc<InputPlan>,
    reader: Arc<dyn BlockReader>,
    direct: Direct,
    windows: Arc<LruMap<WindowId, LoadedWindow>>,
}

/// As much of a window's data as has been asked for.
struct LoadedWindow {
    chunks: Vec<Chunk>,
    /// Where each of the window's blocks lies.
    locations: Vec<BlockLocation>,
    /// Held while room is found for chunks, so that two parts do not both reserve for one.
    reserving: tokio::sync::Mutex<()>,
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
    fn new(window: &Window, chunk_rows: u64) -> Self {
        let (mut chunks, mut locations) = (Vec::<Chunk>::new(), Vec::new());
        let mut rows = 0;
        for (index, block) in window.blocks.iter().enumerate() {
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
        Self { chunks, locations, reserving: tokio::sync::Mutex::default() }
    }

    /// The indices of the chunks that hold the picked records, each once.
    fn chunks_of(&self, picks: &WindowPicks) -> Vec<usize> {
        let mut is_listed = vec![false; self.chunks.len()];
        let mut chunks = Vec::new();
        for slot in &picks.slots {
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

impl Windowed {
    pub fn new(input: Arc<InputPlan>, reader: Arc<dyn BlockReader>, memory: &MemoryPool) -> Self {
        let direct = Direct::new(Arc::clone(&input), Arc::clone(&reader));
        let tier = if input.read.has_imposed_blocks { Tier::ImposedWindow } else { Tier::Window };
        let windows = LruMap::new(memory, tier, Some(MAX_IDLE_TIME));
        Self { input, reader, direct, windows }
    }

    async fn fetch_from_window(&self, picks: &WindowPicks, task: &TaskContext) -> Result<Rows> {
        let read = self.input.read;
        let chunk_rows = if read.is_local { LOCAL_CHUNK_BYTES / read.row_bytes } else { 1 };
        let new_window = || LoadedWindow::new(&picks.window, chunk_rows);
        let loaded = self.windows.get_or_insert_with(picks.id, new_window);
        let needed = loaded.chunks_of(picks);
        // Even a part that loads nothing takes a permit. While there is one, a read that lacks room
        // waits, rather than evict this window or pass the limit.
        task.begin_read(0).await;
        if !loaded.unstarted(&needed).is_empty() {
            self.windows.shrink_to(MAX_IDLE_WINDOWS);
            self.start_loading(&loaded, &needed, &picks.window, task).await?;
        }
        let rows = self.gather(&loaded, &needed, picks, task).await;
        match &rows {
            Ok(_) => self.windows.mark_served(picks.id, picks.positions, picks.window.len()),
            // A failed load stays in its window, so a later attempt needs a new one.
            Err(_) => self.windows.remove(picks.id),
        }
        rows
    }

    /// Starts loading those of the `needed` chunks for which there is room.
    async fn start_loading(
        &self,
        loaded: &LoadedWindow,
        needed: &[usize],
        window: &Window,
        task: &TaskContext,
    ) -> Result<()> {
        let blocks_of = |chunk: &Chunk| &window.blocks[chunk.blocks.clone()];
        let must_load = self.input.read.has_imposed_blocks;
        let mut _reserving = None;
        if must_load {
            task.end_read();
            _reserving = Some(loaded.reserving.lock().await);
        }
        let chunks = loaded.unstarted(needed);
        let blocks: Vec<_> = chunks.iter().flat_map(|chunk| blocks_of(chunk)).cloned().collect();
        let sizes = task.job.meter.measure(Wait::Storage, self.reader.read_sizes(&blocks)).await?;
        if must_load {
            // About half is the blocks as stored, which are dropped once they are decoded.
            let bytes = sizes.iter().sum();
            task.begin_imposed_read(bytes, bytes / 2).await;
        }
        let mut sizes = sizes.into_iter();
        for chunk in chunks {
            let bytes = sizes.by_ref().take(chunk.blocks.len()).sum();
            let reservation = if must_load {
                Some(task.split_read(bytes))
            } else if chunk.load.get().is_none() {
                task.job.memory.try_reserve(Consumer::Windows, bytes)
            } else {
                None
            };
            if let Some(reservation) = reservation {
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
            Ok(SharedRows::new(reader.read_joined(&blocks, &task).await?, reservation))
        })
    }

    /// The picked rows: from the chunks that are loaded or loading, and else read directly.
    async fn gather(
        &self,
        loaded: &LoadedWindow,
        needed: &[usize],
        picks: &WindowPicks,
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
        let mut rows = Vec::with_capacity(picks.slots.len());
        let mut unloaded = Vec::new();
        for &slot in &picks.slots {
            let BlockLocation { chunk, first_row } = loaded.locations[slot.block as usize];
            if let Some(source) = source_of_chunk[chunk as usize] {
                rows.push((source, first_row + slot.row));
            } else {
                rows.push((sources.len() as u32, unloaded.len() as u32));
                unloaded.push(picks.window.record(slot));
            }
        }
        if unloaded.is_empty() {
            return Rows::gather(&sources, &rows);
        }
        let read_directly = self.direct.read(&unloaded, task).await?;
        sources.push(&read_directly);
        Rows::gather(&sources, &rows)
    }
}

impl RecordSource for Windowed {
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        async move {
            let mut rows = Vec::with_capacity(picks.windows.len());
            for window_picks in &picks.windows {
                rows.push(self.fetch_from_window(window_picks, task).await?);
            }
            Ok(Fetched::new(Rows::concat(rows)?, picks.records))
        }
        .boxed()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::testing::{FakeReader, Harness, plan};

    const SHUFFLE: &str = "{ kind = 'shuffle', buffer_size = 40, block_size = 10 }";

    struct Fixture {
        harness: Harness,
        reader: Arc<FakeReader>,
        source: Windowed,
    }

    impl Fixture {
        /// Two windows of four blocks each.
        fn new(memory: u64, imposed: bool) -> Self {
            let input = Arc::clone(&plan(SHUFFLE, &[10; 8], imposed).inputs[0]);
            let (harness, reader) = (Harness::new(memory), FakeReader::new(&input));
            let source = Windowed::new(input, reader.clone(), &harness.memory);
            Self { harness, reader, source }
        }

        fn fetch(&self, positions: Range<u64>) -> Result<Fetched> {
            self.harness.fetch(&self.source, &self.source.input, positions)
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
        let fixture = Fixture::new(1 << 20, false);
        fixture.fetch(0..39).unwrap();
        assert!(fixture.harness.memory.used_by(Consumer::Windows) >= 40 * 8);
        fixture.fetch(39..80).unwrap();
        assert_eq!((fixture.reads(), fixture.harness.memory.used()), ((8, 80), 0));
    }

    #[test]
    fn without_room_parts_read_only_their_own_records() {
        let fixture = Fixture::new(100, false);
        fixture.read_epoch();
        let (blocks, records) = fixture.reads();
        assert!(blocks > 60 && records == 80, "{blocks} blocks with {records} records");
    }

    #[test]
    fn a_block_of_far_larger_records_is_left_out_of_its_window() {
        let fixture = Fixture::new(1 << 20, false);
        fixture.reader.large_shard.store(3, Relaxed);
        fixture.read_epoch();
        let reads = fixture.reader.reads.lock();
        assert!(reads.iter().all(|block| (block.len() < 10) == (block.shard == 3)), "{reads:?}");
    }

    #[test]
    fn imposed_blocks_are_read_whole_even_without_room() {
        let fixture = Fixture::new(100, true);
        fixture.read_epoch();
        assert!(fixture.reader.reads.lock().iter().all(|block| block.len() == 10));
    }

    #[test]
    fn a_failed_read_is_tried_again() {
        let fixture = Fixture::new(1 << 20, false);
        fixture.reader.is_down.store(true, Relaxed);
        assert!(fixture.fetch(0..1).is_err());
        fixture.reader.is_down.store(false, Relaxed);
        assert_eq!(fixture.fetch(0..1).unwrap().rows.table.rows, 1);
    }

    #[test]
    fn a_bad_record_keeps_its_fault_through_the_shuffle() {
        let fixture = Fixture::new(1 << 20, false);
        fixture.reader.bad_record.store(17, Relaxed);
        let Fetched { rows, records, .. } = fixture.fetch(0..80).unwrap();
        assert_eq!(rows.faults.iter().map(|bad| records[bad.row].number).collect::<Vec<_>>(), [17]);
    }
}
