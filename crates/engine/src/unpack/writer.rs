//! The task that unpacks one block.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use forebay_formats::{Rows, Slice};
use forebay_memory::{Consumer, Reservation, admitted_bytes};
use forebay_plan::{Block, Error, Result, digest, human_bytes};
use forebay_spill::{Claim, SpillFile, SpilledSlice};
use tokio::sync::{SetOnce, watch};

use super::{
    blocks::{Eviction, Origin},
    slices::{SliceList, StoredSlice},
    unpacker::{Buffers, Turn},
};
use crate::{
    blocks::{SharedRows, SliceStream},
    meter::Wait,
    task::TaskContext,
};

/// About what a stream holds while it runs, with the slices on their way.
const STREAM_BYTES: u64 = 28 << 20;
/// A block is read in one piece up to this share of the memory, since batches gather from one table
/// faster than from many. A compressed shard is parsed faster in slices, unless it is small.
const WHOLE_SHARE: u64 = 16;
const MAX_WHOLE_SHARD: u64 = 8 << 20;
/// Smaller blocks are not worth a file that other ranks wait for.
const MIN_SHARED_BLOCK: u64 = 64 << 10;
/// How often another rank's file is looked at.
const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// How long a rank that has done all the unpacking so far leaves the next block to the others.
const MAX_DEFERENCE: Duration = Duration::from_millis(500);
/// A rank whose file has not grown for this long is no longer waited for.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// With no room on disk, blocks that are being read may take this much of the memory together.
const MAX_MEMORY_PERCENT: u64 = 90;

/// How far a block has got.
#[derive(Default)]
pub(super) struct Progress {
    pub ready: Arc<SliceList>,
    /// Why there will be no more slices.
    pub failure: Option<Error>,
}

pub(super) struct Writer {
    origin: Arc<Origin>,
    block: Block,
    needed: Arc<SetOnce<()>>,
    progress: watch::Sender<Progress>,
    slices: SliceList,
    prefers_memory: bool,
    file: Option<Arc<SpillFile>>,
    /// Whether other ranks wait for `file`.
    is_shared: bool,
}

impl Writer {
    pub fn new(
        origin: Arc<Origin>,
        block: Block,
        needed: Arc<SetOnce<()>>,
        progress: watch::Sender<Progress>,
    ) -> Self {
        let slices = SliceList::default();
        Self {
            origin,
            block,
            needed,
            progress,
            slices,
            prefers_memory: false,
            file: None,
            is_shared: false,
        }
    }

    pub async fn unpack(mut self, task: &TaskContext) -> Result<()> {
        let (origin, blocks) = (Arc::clone(&self.origin), [self.block.clone()]);
        let Origin { unpacker, input, reader, .. } = &*origin;
        let bytes = reader.decoded_sizes(&blocks).await?[0];
        let stored_bytes = reader.stored_size(&self.block).await?;
        let is_whole = stored_bytes <= unpacker.memory.limit() / WHOLE_SHARE
            && (input.source.format.has_row_groups() || stored_bytes <= MAX_WHOLE_SHARD);
        let buffers = if is_whole {
            Buffers { bytes: reader.read_sizes(&blocks).await?[0], decoder_bytes: 0 }
        } else {
            let decoder_bytes = reader.decoder_bytes(self.block.shard).await?;
            Buffers { bytes: STREAM_BYTES, decoder_bytes }
        };
        let is_imposed = !input.manifest.shards[self.block.shard].summary.blocks.is_empty();
        let may_share = unpacker.is_shared
            && input.read.is_worth_sharing
            && is_imposed
            && bytes >= MIN_SHARED_BLOCK;
        let turn = if may_share {
            self.claim_or_adopt(&origin, buffers).await?
        } else {
            Some(unpacker.wait_for_turn(&origin.queues, buffers, &self.needed).await)
        };
        if turn.is_some() {
            self.prefers_memory = !self.is_shared && origin.suits_memory(bytes);
            task.job.free_excess_buffers();
            if is_whole {
                self.store(reader.read(&blocks, task).await?, task).await?;
            } else {
                self.store_stream(Arc::clone(reader).slices(self.block.clone()).await?, task)
                    .await?;
            }
            self.share();
        }
        self.publish();
        Ok(())
    }

    /// Waits until this rank is to unpack the block, or another has, whose slices it then takes.
    async fn claim_or_adopt<'a>(
        &mut self,
        origin: &'a Origin,
        buffers: Buffers,
    ) -> Result<Option<Turn<'a>>> {
        let (unpacker, key) = (&origin.unpacker, self.key());
        // The rank that unpacked the last block is the first to get here, and would unpack them all.
        tokio::select! {
            _ = self.needed.wait() => {}
            slept = origin.storage.sleep(MAX_DEFERENCE.mul_f64(origin.share_unpacked_here())) => slept?,
        }
        let (mut written, mut last_growth) = (0, Instant::now());
        loop {
            // The turn comes first, so that a rank claims only the blocks that it can start on.
            let turn = unpacker.wait_for_turn(&origin.queues, buffers, &self.needed).await;
            match unpacker.spill.claim(&key) {
                Ok(Claim::Write(file)) => {
                    self.file = Some(Arc::new(file));
                    self.is_shared = true;
                    return Ok(Some(turn));
                }
                Ok(Claim::Read(file, slices)) => {
                    let file = Arc::new(file);
                    for slice in slices {
                        self.push_spilled(Arc::clone(&file), slice);
                    }
                    return Ok(None);
                }
                Ok(Claim::Wait(bytes)) if bytes != written => {
                    written = bytes;
                    last_growth = Instant::now();
                    origin.other_ranks_progress.fetch_add(1, Relaxed);
                }
                Ok(Claim::Wait(_)) if last_growth.elapsed() < MAX_SILENCE => {}
                Ok(Claim::Wait(_)) => return Ok(Some(turn)),
                Err(problem) if is_full(&problem) && unpacker.evict(Eviction::SpentOnDisk) => {}
                Err(problem) => {
                    unpacker.warn(&problem);
                    return Ok(Some(turn));
                }
            }
            drop(turn);
            origin.storage.sleep(POLL_INTERVAL).await?;
        }
    }

    /// A name for all that decides the block's rows.
    fn key(&self) -> String {
        let input = &self.origin.input;
        let file = &input.manifest.shards[self.block.shard].file;
        digest(&(
            env!("CARGO_PKG_VERSION"),
            forebay_formats::index_key(&input.source, file),
            &self.block.records,
            (&input.fields, &input.manifest.schema.fields, input.view_digest()),
            input.source.skip_errors.map(|stage| stage.limit),
        ))
    }

    async fn store_stream(&mut self, stream: SliceStream, task: &TaskContext) -> Result<()> {
        let is_local = self.origin.input.read.is_local;
        let read_next = |mut slices: Box<dyn Iterator<Item = Result<Slice>> + Send>| {
            task.spawn(|task| async move {
                // Time on a local disk is mostly the decompressor's, which is not storage's fault.
                let slice = if is_local {
                    slices.next()
                } else {
                    task.job.meter.measure_blocking(Wait::Storage, || slices.next())
                };
                (slice, slices)
            })
        };
        let mut reading = read_next(stream.slices);
        while let (Some(slice), slices) = reading.await {
            // Another thread unpacks the next slice while this one is stored.
            reading = read_next(slices);
            match slice? {
                Slice::Rows(rows) => self.store(rows, task).await?,
                Slice::StartOver => self.slices = SliceList::default(),
            }
            // Each publication copies the list, so they grow rarer as it grows.
            let published = self.progress.borrow().ready.slices.len();
            if !stream.may_start_over && self.slices.slices.len() > published + published / 16 {
                self.publish();
            }
        }
        Ok(())
    }

    /// Keeps the block's next rows, wherever there is room.
    async fn store(&mut self, rows: Rows, task: &TaskContext) -> Result<()> {
        self.origin.unpacked_rows.fetch_add(rows.table.rows as u64, Relaxed);
        let unpacker = Arc::clone(&self.origin.unpacker);
        let reserve = |rows: &Rows| {
            let room =
                unpacker.memory.try_reserve(Consumer::Windows, rows.table.held_bytes() as u64);
            task.job.free_excess_buffers();
            room
        };
        if self.prefers_memory
            && let Some(room) = reserve(&rows)
        {
            self.push_in_memory(rows, room);
            return Ok(());
        }
        let mut spilled = 0;
        while spilled < rows.table.rows {
            let problem = match self.spill(&rows, spilled) {
                Ok(count) => {
                    spilled += count;
                    continue;
                }
                Err(problem) if is_full(&problem) && unpacker.evict(Eviction::SpentOnDisk) => {
                    continue;
                }
                Err(problem) => problem,
            };
            self.stop_sharing();
            let mut rest = rows.slice(spilled as u32..rows.table.rows as u32)?;
            for (_, column) in &mut rest.table.columns {
                column.compact();
            }
            let room = match reserve(&rest) {
                Some(room) => room,
                // Reading ahead never takes the room of blocks that are in use.
                None if !self.needed.initialized() => {
                    self.needed.wait().await;
                    continue;
                }
                None if self.origin.is_thrashing() => return Err(self.no_room(problem)),
                None if unpacker.evict(Eviction::Any) => {
                    unpacker.warn(&problem);
                    continue;
                }
                None => self.pass_memory_share(&rest, problem)?,
            };
            self.push_in_memory(rest, room);
            break;
        }
        Ok(())
    }

    /// Writes some of the rows from `first` on to disk, and returns how many.
    fn spill(&mut self, rows: &Rows, first: usize) -> io::Result<usize> {
        let file = match &self.file {
            Some(file) => Arc::clone(file),
            None => Arc::clone(self.file.insert(Arc::new(self.origin.unpacker.spill.create()?))),
        };
        let slice = file.append(&rows.table, &rows.faults, first)?;
        let count = slice.rows() as usize;
        self.push_spilled(file, slice);
        Ok(count)
    }

    /// The last resort, when every other block is being read at this moment.
    fn pass_memory_share(&self, rows: &Rows, problem: io::Error) -> Result<Reservation> {
        let Origin { unpacker, input, .. } = &*self.origin;
        let bytes = rows.table.held_bytes() as u64;
        let in_all = unpacker.memory.used_by(Consumer::Windows) + bytes;
        // A window that suits the memory passes it only until the one before has been read.
        let window_fits = !input.order.is_interleaved()
            && input.read.unpacked_bytes <= admitted_bytes(unpacker.admission_memory);
        if window_fits || in_all <= unpacker.admission_memory / 100 * MAX_MEMORY_PERCENT {
            unpacker.warn(&problem);
            return Ok(unpacker.memory.charge(Consumer::Windows, bytes));
        }
        Err(self.no_room(problem))
    }

    fn no_room(&self, problem: io::Error) -> Error {
        let Origin { unpacker, input, .. } = &*self.origin;
        let bytes = input.read.bundle_rows.saturating_mul(input.read.row_bytes);
        let error = unpacker.no_room(&format!("up to {} at a time", human_bytes(bytes)), problem);
        error.in_file(&input.manifest.shards[self.block.shard].file.url)
    }

    fn push_in_memory(&mut self, rows: Rows, room: Reservation) {
        self.slices.push(StoredSlice::InMemory(SharedRows::new(rows, room)));
    }

    fn push_spilled(&mut self, file: Arc<SpillFile>, slice: SpilledSlice) {
        let _offsets =
            self.origin.unpacker.memory.charge(Consumer::Windows, slice.held_bytes() as u64);
        self.slices.push(StoredSlice::Spilled { file, slice, _offsets });
    }

    fn publish(&self) {
        let ready = Arc::new(self.slices.clone());
        self.progress.send_modify(|progress| progress.ready = ready);
    }

    /// Hands the finished file to the ranks that wait for it.
    fn share(&mut self) {
        let Some(file) = self.file.as_ref().filter(|_| self.is_shared) else { return };
        let spilled = self.slices.slices.iter().filter_map(|slice| match &**slice {
            StoredSlice::Spilled { slice, .. } => Some(slice),
            StoredSlice::InMemory(_) => None,
        });
        if file.share(&spilled.collect::<Vec<_>>()).is_ok() {
            self.is_shared = false;
        }
    }

    fn stop_sharing(&mut self) {
        if let Some(file) = self.file.as_ref().filter(|_| self.is_shared) {
            file.withdraw();
        }
        self.is_shared = false;
    }
}

/// Other ranks must not wait for a block that has failed or was cancelled.
impl Drop for Writer {
    fn drop(&mut self) {
        self.stop_sharing();
    }
}

fn is_full(problem: &io::Error) -> bool {
    matches!(problem.kind(), io::ErrorKind::QuotaExceeded | io::ErrorKind::StorageFull)
}
