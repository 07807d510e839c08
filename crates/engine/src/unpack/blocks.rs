//! One data set's unpacked blocks.
//!
//! Nobody tells a block that it is no longer needed. It counts the records that are read from it, and
//! is *spent* once that is all of them. A spent block is dropped when another needs its room.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use async_task::Task;
use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_memory::{Candidate, Evictable, Tier};
use forebay_plan::{Block, Error, Result, Slot};
use forebay_storage::Storage;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};

use super::{
    Unpacker,
    slices::{Located, SliceList},
    unpacker::Queues,
    writer::{Progress, Writer},
};
use crate::{
    blocks::SliceReader,
    task::{JobContext, TaskContext, catch_panic},
};

/// Batches that are made twice throw a block's count off, so one whose count is not exact also has
/// to go unused for this long to be spent.
const SPENT_WHEN_IDLE: Duration = Duration::from_secs(10);
/// A block that was only partly read, as after a resume, is spent once it has gone unused for this
/// long, and while this many bundles were unpacked. Time alone would not do, as a slow trainer
/// comes back to an interleaved block only for each window.
const ABANDONED_WHEN_IDLE: Duration = Duration::from_secs(60);
const ABANDONED_AFTER_BUNDLES: u64 = 4;
/// One that was read ahead gets longer, as it may be for a rank that lags.
const UNNEEDED_WHEN_IDLE: Duration = Duration::from_secs(1800);
/// An interleaved job fails for want of room once it has unpacked this many records for each one
/// that it has read, besides its first two bundles.
const MAX_UNPACKED_PER_READ: u64 = 4;
/// A block stays in memory, if there is room, up to this share of it.
const MEMORY_SHARE: u64 = 4;

/// Which blocks may be dropped. None is while it is being read.
#[derive(Clone, Copy)]
pub(super) enum Eviction {
    SpentInMemory,
    SpentOnDisk,
    /// Even one that will have to be unpacked again.
    Any,
}

pub(crate) struct ImposedBlocks {
    pub(super) origin: Arc<Origin>,
    entries: Mutex<HashMap<Block, Entry>>,
}

/// Where a data set's blocks come from.
pub(super) struct Origin {
    pub unpacker: Arc<Unpacker>,
    pub input: Arc<InputPlan>,
    pub reader: Arc<dyn SliceReader>,
    pub storage: Storage,
    pub queues: Queues,
    /// The records that have been unpacked here so far, and those that have been read.
    pub unpacked_rows: AtomicU64,
    read_rows: AtomicU64,
    /// Grows while another rank unpacks a block that this one waits for.
    pub other_ranks_progress: AtomicU64,
}

impl Origin {
    /// Whether this many bytes are few enough to keep in memory.
    pub fn suits_memory(&self, bytes: u64) -> bool {
        bytes <= self.unpacker.memory.limit() / MEMORY_SHARE
    }

    /// About how much of the unpacking for all ranks this one has done, from 0 to 1.
    pub fn share_unpacked_here(&self) -> f64 {
        let read_by_all = self.input.read.ranks * self.read_rows.load(Relaxed);
        (self.unpacked_rows.load(Relaxed) as f64 / read_by_all.max(1) as f64).min(1.0)
    }

    /// Whether a bundle's blocks keep taking each other's room, so that every window unpacks some anew.
    pub fn is_thrashing(&self) -> bool {
        let read = self.input.read;
        let allowed = 2 * read.bundle_rows
            + MAX_UNPACKED_PER_READ * read.ranks * self.read_rows.load(Relaxed);
        self.input.order.is_interleaved() && self.unpacked_rows.load(Relaxed) > allowed
    }
}

struct Entry {
    block: Arc<UnpackedBlock>,
    last_used: Instant,
    /// The data set's [`Origin::unpacked_rows`] at that time.
    unpacked_rows_then: u64,
}

/// A block that is being unpacked, or has been. Dropping it cancels the work.
struct UnpackedBlock {
    len: u64,
    progress: watch::Receiver<Progress>,
    /// Set once a batch waits for it.
    needed: Arc<SetOnce<()>>,
    /// The records that have been read from it.
    served: AtomicU64,
    _task: Task<()>,
}

impl UnpackedBlock {
    /// Its slices, once they reach `row`.
    async fn wait_for(&self, row: u32) -> Result<Arc<SliceList>> {
        let has_row = |progress: &Progress| progress.ready.rows() > row;
        if let progress = self.progress.borrow()
            && has_row(&progress)
        {
            return Ok(Arc::clone(&progress.ready));
        }
        let mut receiver = self.progress.clone();
        let settled = receiver.wait_for(|progress| has_row(progress) || progress.failure.is_some());
        let progress = settled.await.map_err(|_| Error::internal("a block lacks some records"))?;
        match &progress.failure {
            Some(failure) if !has_row(&progress) => Err(failure.clone()),
            _ => Ok(Arc::clone(&progress.ready)),
        }
    }
}

impl Entry {
    fn is_spent(&self, origin: &Origin) -> bool {
        let (served, idle) = (self.block.served.load(Relaxed), self.last_used.elapsed());
        if served < self.block.len {
            let unpacked_since = origin.unpacked_rows.load(Relaxed) - self.unpacked_rows_then;
            return unpacked_since > ABANDONED_AFTER_BUNDLES * origin.input.read.bundle_rows
                && idle > if served > 0 { ABANDONED_WHEN_IDLE } else { UNNEEDED_WHEN_IDLE };
        }
        served.is_multiple_of(self.block.len) || idle > SPENT_WHEN_IDLE
    }

    fn allows(&self, eviction: Eviction, origin: &Origin) -> bool {
        if Arc::strong_count(&self.block) > 1 {
            return false;
        }
        let ready = &self.block.progress.borrow().ready;
        match eviction {
            Eviction::SpentInMemory => ready.has_some_in_memory && self.is_spent(origin),
            Eviction::SpentOnDisk => ready.has_some_on_disk && self.is_spent(origin),
            Eviction::Any => true,
        }
    }
}

impl ImposedBlocks {
    pub(super) fn new(
        unpacker: Arc<Unpacker>,
        input: Arc<InputPlan>,
        reader: Arc<dyn SliceReader>,
        storage: Storage,
    ) -> Arc<Self> {
        let memory = Arc::clone(&unpacker.memory);
        let (queues, unpacked_rows, read_rows, other_ranks_progress) = Default::default();
        let origin = Origin {
            unpacker,
            input,
            reader,
            storage,
            queues,
            unpacked_rows,
            read_rows,
            other_ranks_progress,
        };
        let blocks = Arc::new(Self { origin: Arc::new(origin), entries: Mutex::default() });
        memory.register(Arc::downgrade(&blocks) as _);
        blocks
    }

    /// Whether its blocks have the rows that `input` reads.
    pub(super) fn serves(&self, input: &InputPlan) -> bool {
        let own = &self.origin.input;
        own.source == input.source
            && own.fields == input.fields
            && own.manifest == input.manifest
            && own.view_digest() == input.view_digest()
    }

    /// A number that changes while any block is being unpacked.
    pub fn progress(&self) -> u64 {
        self.origin.unpacked_rows.load(Relaxed) + self.origin.other_ranks_progress.load(Relaxed)
    }

    /// Starts to unpack blocks that will be needed soon, as far as there is room.
    pub fn prepare(&self, blocks: &[Block], job: &Arc<JobContext>) {
        for block in self.open(blocks.iter(), job) {
            // One that is spent is about to be read again. One in use goes on counting.
            let restart = |served| (served >= block.len).then_some(0);
            let _ = block.served.fetch_update(Relaxed, Relaxed, restart);
        }
    }

    /// Counts all blocks but these as spent. That is for a process that reads for only one rank, and
    /// so takes only some of each block's records.
    pub fn spend_all_but(&self, blocks: &HashSet<&Block>) {
        for (block, entry) in self.entries.lock().iter() {
            if !blocks.contains(block) {
                entry.block.served.store(entry.block.len, Relaxed);
            }
        }
    }

    /// The rows at `slots` of `blocks`, each of which lies within an imposed block or a plain shard.
    /// With `reserves`, it waits for room for them first. There is at least one slot.
    pub async fn read(
        &self,
        blocks: &[Block],
        slots: &[Slot],
        reserves: bool,
        task: &TaskContext,
    ) -> Result<Rows> {
        let (demands, slots) = demands(blocks.len(), slots);
        let opened = self.open(demands.iter().map(|demand| &blocks[demand.block]), &task.job);
        for block in opened.iter().filter(|block| !block.needed.initialized()) {
            let _ = block.needed.set(());
        }
        let mut lists = Vec::with_capacity(opened.len());
        for (block, demand) in opened.iter().zip(&demands) {
            lists.push(block.wait_for(demand.last_row).await?);
        }
        let located = Located::new(&lists, &slots);
        if reserves {
            task.begin_read(located.spilled_bytes()).await;
        }
        let rows = located.read(&self.origin.storage, task).await;
        for (block, demand) in opened.iter().zip(&demands) {
            block.served.fetch_add(demand.rows, Relaxed);
        }
        self.origin.read_rows.fetch_add(slots.len() as u64, Relaxed);
        if rows.is_err() {
            // The disk may have lost them, so a later attempt unpacks them anew.
            for demand in &demands {
                self.remove(&blocks[demand.block]);
            }
        }
        rows
    }

    /// Starts to unpack those of `blocks` that are absent or have failed.
    fn open<'a>(
        &self,
        blocks: impl Iterator<Item = &'a Block>,
        job: &Arc<JobContext>,
    ) -> Vec<Arc<UnpackedBlock>> {
        let (mut opened, mut has_started) = (Vec::new(), false);
        let (mut entries, now) = (self.entries.lock(), Instant::now());
        let unpacked_rows_then = self.origin.unpacked_rows.load(Relaxed);
        for block in blocks {
            match entries.get_mut(block) {
                Some(entry) if entry.block.progress.borrow().failure.is_none() => {
                    entry.last_used = now;
                    entry.unpacked_rows_then = unpacked_rows_then;
                    opened.push(Arc::clone(&entry.block));
                }
                _ => {
                    let started = Arc::new(self.start(block.clone(), job));
                    opened.push(Arc::clone(&started));
                    entries.insert(
                        block.clone(),
                        Entry { block: started, last_used: now, unpacked_rows_then },
                    );
                    has_started = true;
                }
            }
        }
        if has_started {
            let spent: Vec<_> =
                entries.extract_if(|_, entry| self.is_not_worth_keeping(entry)).collect();
            // Freeing them takes time.
            drop(entries);
            drop(spent);
        }
        opened
    }

    /// A spent block is kept only if the whole data set can be, so that the next epoch finds it.
    fn is_not_worth_keeping(&self, entry: &Entry) -> bool {
        let (origin, bytes) = (&self.origin, self.origin.input.read.total_bytes);
        let fits_on_disk = bytes <= origin.unpacker.spill.stats().budget / 2;
        (!origin.suits_memory(bytes) && entry.allows(Eviction::SpentInMemory, origin))
            || (!fits_on_disk && entry.allows(Eviction::SpentOnDisk, origin))
    }

    fn start(&self, block: Block, job: &Arc<JobContext>) -> UnpackedBlock {
        let (sender, progress) = watch::channel(Progress::default());
        let (len, needed) = (block.len(), Arc::new(SetOnce::new()));
        let writer =
            Writer::new(Arc::clone(&self.origin), block, Arc::clone(&needed), sender.clone());
        let task = TaskContext::beside_batches(job, self.origin.unpacker.threads.get(), 0);
        let _task = task.start(|task| async move {
            if let Err(error) = catch_panic(writer.unpack(&task)).await {
                sender.send_modify(|progress| progress.failure = Some(error));
            }
        });
        UnpackedBlock { len, progress, needed, served: AtomicU64::new(0), _task }
    }

    /// The least recently used block that `eviction` allows, and when that was.
    pub(super) fn oldest(&self, eviction: Eviction) -> Option<(Instant, Block)> {
        let entries = self.entries.lock();
        let allowed = entries.iter().filter(|(_, entry)| entry.allows(eviction, &self.origin));
        let (block, entry) = allowed.min_by_key(|(_, entry)| entry.last_used)?;
        Some((entry.last_used, block.clone()))
    }

    pub(super) fn remove(&self, block: &Block) {
        let removed = self.entries.lock().remove(block);
        drop(removed);
    }
}

/// A block that is still needed never gives way to batches, as they would only unpack it again.
impl Evictable for ImposedBlocks {
    fn candidate(&self) -> Option<Candidate> {
        let (last_used, _) = self.oldest(Eviction::SpentInMemory)?;
        Some(Candidate { tier: Tier::StaleWindow, last_used })
    }

    fn evict(&self) {
        if let Some((_, block)) = self.oldest(Eviction::SpentInMemory) {
            self.remove(&block);
        }
    }
}

/// What one read takes of one block.
struct Demand {
    /// Its index among the read's blocks.
    block: usize,
    rows: u64,
    last_row: u32,
}

/// The blocks that `slots` use, and the slots with indices into those.
fn demands(block_count: usize, slots: &[Slot]) -> (Vec<Demand>, Vec<Slot>) {
    let mut demand_of_block = vec![None; block_count];
    let (mut demands, mut renumbered) = (Vec::<Demand>::new(), Vec::with_capacity(slots.len()));
    for slot in slots {
        let index = *demand_of_block[slot.block as usize].get_or_insert_with(|| {
            demands.push(Demand { block: slot.block as usize, rows: 0, last_row: 0 });
            demands.len() as u32 - 1
        });
        let demand = &mut demands[index as usize];
        demand.rows += 1;
        demand.last_row = demand.last_row.max(slot.row);
        renumbered.push(Slot { block: index, row: slot.row });
    }
    (demands, renumbered)
}
