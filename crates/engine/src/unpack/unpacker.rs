//! What the unpacking of all jobs in a process shares.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use forebay_compile::InputPlan;
use forebay_memory::{Consumer, MemoryPool, Reservation, Room, SPILL_FLAGS, no_room_error};
use forebay_plan::{Error, Result, human_bytes};
use forebay_spill::SpillFolder;
use forebay_storage::Storage;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, SetOnce};

use super::{ImposedBlocks, blocks::Eviction};
use crate::{blocks::SliceReader, threads::LazyPool};

/// The buffers of the blocks that are being unpacked take up to this share of the memory.
const BUFFER_SHARE: u64 = 5;
/// Turns are counted in this many bytes of buffers.
const TURN_BYTES: u64 = 1 << 10;
/// A thread that waits for an object store should not hold up every other block.
const MIN_THREADS: usize = 2;

/// Where an engine unpacks the blocks that do not fit its memory.
#[derive(Clone, Debug, Default)]
pub struct SpillOptions {
    /// By default, `spill` in the user's cache folder.
    pub folder: Option<PathBuf>,
    /// The most bytes to keep there. By default, half of what is free.
    pub size: Option<u64>,
    /// Whether other ranks on this host may be reading the same blocks.
    pub is_shared: bool,
}

pub(crate) struct Unpacker {
    pub spill: Arc<SpillFolder>,
    pub(super) is_shared: bool,
    pub(super) memory: Arc<MemoryPool>,
    /// The memory that jobs are admitted for.
    pub(super) admission_memory: u64,
    pub threads: LazyPool,
    turns: Semaphore,
    /// Blocks that are only read ahead get half of the turns, so that one which is needed never waits
    /// for them.
    turns_ahead: Semaphore,
    most_turns_per_block: u32,
    data_sets: Mutex<Vec<Weak<ImposedBlocks>>>,
    has_warned: AtomicBool,
}

/// One data set's blocks wait here first, so that data sets take turns however many blocks each has.
#[derive(Default)]
pub(super) struct Queues {
    ahead: tokio::sync::Mutex<()>,
    all: tokio::sync::Mutex<()>,
}

/// The memory that unpacking one block takes.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub bytes: u64,
    pub decoder_bytes: u64,
}

/// The right to unpack one block, and the memory for its buffers.
pub(super) struct Turn<'a> {
    _permits: (SemaphorePermit<'a>, Option<SemaphorePermit<'a>>),
    _buffers: Reservation,
}

impl Unpacker {
    pub fn new(
        options: SpillOptions,
        threads: usize,
        memory: Arc<MemoryPool>,
        admission_memory: u64,
    ) -> Arc<Self> {
        let half = (memory.limit() / BUFFER_SHARE / TURN_BYTES / 2).clamp(1, 1 << 24) as u32;
        Arc::new(Self {
            spill: SpillFolder::new(
                options.folder.or_else(forebay_formats::default_spill_folder),
                options.size,
            ),
            is_shared: options.is_shared,
            memory,
            admission_memory,
            threads: LazyPool::new(threads.max(MIN_THREADS)),
            turns: Semaphore::new(2 * half as usize),
            turns_ahead: Semaphore::new(half as usize),
            most_turns_per_block: half,
            data_sets: Mutex::default(),
            has_warned: AtomicBool::new(false),
        })
    }

    /// The blocks of an input, which it shares with any other job that reads the same fields of the
    /// same data. It is refused if there is no room for the blocks that it needs at a time.
    pub fn open(
        self: &Arc<Self>,
        input: &Arc<InputPlan>,
        reader: Arc<dyn SliceReader>,
        storage: Storage,
    ) -> Result<Arc<ImposedBlocks>> {
        self.check_blocks(input.read.unpacked_bytes)?;
        let mut data_sets = self.data_sets.lock();
        data_sets.retain(|blocks| blocks.strong_count() > 0);
        if let Some(known) =
            data_sets.iter().filter_map(Weak::upgrade).find(|own| own.serves(input))
        {
            return Ok(known);
        }
        let blocks = ImposedBlocks::new(Arc::clone(self), Arc::clone(input), reader, storage);
        data_sets.push(Arc::downgrade(&blocks));
        Ok(blocks)
    }

    /// The error for blocks that fit neither in memory nor, because of `problem`, on disk.
    pub(super) fn no_room(&self, how_much: &str, problem: io::Error) -> Error {
        no_room_error(how_much, &self.describe(&problem)).caused_by(problem)
    }

    /// Says, the first time, that the spill folder had to be done without.
    pub fn warn(&self, problem: &io::Error) {
        if !self.has_warned.swap(true, Relaxed) {
            let problem = self.describe(problem);
            tracing::warn!(
                "{problem}, so large shards may be slow or refused; change {SPILL_FLAGS}"
            );
        }
    }

    fn describe(&self, problem: &io::Error) -> String {
        match self.spill.path() {
            Ok(path) => {
                format!("the spill folder {} cannot be written to ({problem})", path.display())
            }
            Err(_) => format!("there is no spill folder ({problem})"),
        }
    }

    /// Waits until there is room for a block's buffers. `needed` is set once a batch waits for it.
    pub(super) async fn wait_for_turn(
        &self,
        queues: &Queues,
        buffers: Buffers,
        needed: &SetOnce<()>,
    ) -> Turn<'_> {
        // The buffers are an upper estimate, but the decoder is charged in full.
        let most_bytes = u64::from(self.most_turns_per_block) * TURN_BYTES;
        let bytes = (buffers.bytes + buffers.decoder_bytes).min(most_bytes);
        let count = bytes.div_ceil(TURN_BYTES) as u32;
        let wait_ahead = async {
            let _first_of_its_data_set = queues.ahead.lock().await;
            self.turns_ahead.acquire_many(count).await.ok()
        };
        let ahead = tokio::select! {
            biased;
            _ = needed.wait() => None,
            permit = wait_ahead => permit,
        };
        let _first_of_its_data_set = queues.all.lock().await;
        let permit = self.turns.acquire_many(count).await.expect("the semaphore is never closed");
        let buffers = self.memory.charge(Consumer::Windows, bytes.max(buffers.decoder_bytes));
        Turn { _permits: (permit, ahead), _buffers: buffers }
    }

    /// Drops the least recently used block of any job that `eviction` allows. Returns whether there
    /// was one.
    pub(super) fn evict(&self, eviction: Eviction) -> bool {
        let data_sets: Vec<_> = self.data_sets.lock().iter().filter_map(Weak::upgrade).collect();
        let candidates = data_sets.iter().filter_map(|own| Some((own.oldest(eviction)?, own)));
        let Some(((_, block), blocks)) = candidates.min_by_key(|((last_used, _), _)| *last_used)
        else {
            return false;
        };
        blocks.remove(&block);
        true
    }
}

impl Room for Unpacker {
    fn memory(&self) -> u64 {
        self.admission_memory
    }

    fn check_spill(&self, bytes: u64) -> Result<()> {
        let problem = match self.spill.budget() {
            Ok(budget) if bytes <= budget => return Ok(()),
            Ok(budget) => io::Error::other(format!("its budget is {}", human_bytes(budget))),
            Err(error) => error,
        };
        Err(self.no_room(&format!("{} at a time", human_bytes(bytes)), problem))
    }
}
