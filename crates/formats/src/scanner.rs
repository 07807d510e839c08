//! Runs a process's scans within its threads and its memory.

use std::{
    io::BufRead,
    sync::{Arc, atomic::AtomicU64},
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_memory::{Consumer, MemoryPool, Room};
use forebay_plan::{File, Result, Source, sources};
use forebay_storage::{Cursor, Storage, from_io};
use futures::executor::block_on;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    COMPRESSED_EXTENSIONS, decompress_head,
    format::{Options, has_extension},
    packing::{Codec, Encoding, zstd_content_size},
    registry::format_of,
};

/// From this size on, reading through a file takes longer than waiting for its first bytes.
const LARGE_FILE_BYTES: u64 = 8 << 20;
/// Scans take up to this share of the memory, since other jobs may be running.
const MEMORY_SHARE: u64 = 2;
/// Memory permits count this many bytes.
const PERMIT_BYTES: u64 = 64 << 10;
/// What any scan holds for its buffers and its parser.
const BASE_BYTES: u64 = 1 << 20;
/// A scan's offsets and its encoded index take about this share of the file, up to a limit.
const OFFSETS_SHARE: u64 = 32;
const MAX_OFFSETS_BYTES: u64 = 25 << 20;
/// How much of a file is unpacked to see whether its compression pays.
const SAMPLE_BYTES: usize = 256 << 10;

/// Whoever runs scans.
#[async_trait]
pub trait Scanner: Send + Sync {
    /// The result of [`scan`](crate::scan). `progress` rises to the stored bytes that it has passed.
    async fn scan(&self, source: &Source, file: &File, progress: Arc<AtomicU64>) -> Result<Bytes>;

    /// The room that the job will run in, if that is known.
    fn room(&self) -> Option<Arc<dyn Room>> {
        None
    }
}

/// Whether a file's scan is likely to keep a thread busy for long, going by its listing.
pub fn is_long_scan(source: &Source, file: &File) -> bool {
    let reads_only_headers =
        source.format.has_row_groups() && !has_extension(&file.url, &COMPRESSED_EXTENSIONS);
    file.size >= LARGE_FILE_BYTES && !reads_only_headers
}

/// Scans in this process. Clones share the limits.
#[derive(Clone)]
pub struct LocalScanner {
    storage: Storage,
    limits: Arc<Limits>,
    room: Option<Arc<dyn Room>>,
}

struct Limits {
    threads: Semaphore,
    pool: Arc<MemoryPool>,
    memory: Semaphore,
    memory_permits: u32,
}

impl LocalScanner {
    /// It unpacks or parses `threads` large files at a time, and charges its memory to `pool`.
    pub fn new(storage: Storage, threads: usize, pool: Arc<MemoryPool>) -> Self {
        let memory_permits = (pool.limit() / MEMORY_SHARE / PERMIT_BYTES).clamp(1, 1 << 24) as u32;
        let limits = Limits {
            threads: Semaphore::new(threads.max(1)),
            pool,
            memory: Semaphore::new(memory_permits as usize),
            memory_permits,
        };
        Self { storage, limits: Arc::new(limits), room: None }
    }

    /// The same scanner, which refuses a shard whose first bytes show that it cannot fit `room`.
    pub fn refusing_beyond(self, room: Arc<dyn Room>) -> Self {
        Self { room: Some(room), ..self }
    }

    /// Blocks until the scan may run. Only a file's first bytes tell what it needs, and waiting on
    /// the scan's own thread saves a second request for them.
    fn scan_in_turn(&self, source: &Source, options: Options, mut cursor: Cursor) -> Result<Bytes> {
        let format = format_of(source)?;
        let size = cursor.size();
        let mut bytes =
            BASE_BYTES + cursor.max_held_bytes() + (size / OFFSETS_SHARE).min(MAX_OFFSETS_BYTES);
        let mut is_cpu_bound = format.rules().text;
        // Parquet is never compressed as a whole, and its scan reads only the end.
        if !matches!(source.format, sources::Format::Parquet(_)) {
            let head = cursor.fill_buf().map_err(from_io)?;
            // The format's own scan reports a file that it cannot take.
            if let Ok(Some(codec)) = Codec::detect(head) {
                bytes += codec.decoder_bytes(head);
                is_cpu_bound = true;
            }
        }

        let limits = &self.limits;
        let threads = u32::from(is_cpu_bound && size >= LARGE_FILE_BYTES);
        let _thread = wait_for(&limits.threads, threads);
        // A scan that needs more than all permits runs alone.
        let permits = bytes.div_ceil(PERMIT_BYTES).min(limits.memory_permits.into()) as u32;
        let _memory = wait_for(&limits.memory, permits);
        let _reservation = limits.pool.charge(Consumer::Windows, bytes);
        if let Some(room) = &self.room {
            room.check_blocks(least_block_bytes(source, &mut cursor)?)?;
        }
        Ok(format.scan(cursor, options)?.encode())
    }
}

#[async_trait]
impl Scanner for LocalScanner {
    async fn scan(&self, source: &Source, file: &File, progress: Arc<AtomicU64>) -> Result<Bytes> {
        let (scanner, options, source) = (self.clone(), Options::new(source, file), source.clone());
        let scan =
            move |cursor: Cursor| scanner.scan_in_turn(&source, options, cursor.counting(progress));
        self.storage.with_cursor(file, scan).await
    }

    fn room(&self) -> Option<Arc<dyn Room>> {
        self.room.clone()
    }
}

fn wait_for(semaphore: &Semaphore, permits: u32) -> SemaphorePermit<'_> {
    block_on(semaphore.acquire_many(permits)).expect("the semaphore is never closed")
}

/// A lower bound for the block that a compressed shard is planned as, or 0 if its start shows none.
fn least_block_bytes(source: &Source, cursor: &mut Cursor) -> Result<u64> {
    // Only part of these files may count: some columns, or a readable start.
    if source.format.has_row_groups() || source.accepts_truncated() {
        return Ok(0);
    }
    let size = cursor.size();
    let head = cursor.fill_buf().map_err(from_io)?;
    let head = &head[..head.len().min(SAMPLE_BYTES)];
    let declared = zstd_content_size(head).unwrap_or(0);
    if declared.max(size) < LARGE_FILE_BYTES {
        return Ok(0);
    }
    let sample = decompress_head(head, head.len() as u64);
    // Text in another encoding may shrink as it is read.
    if source.format.encoding().is_some() || Encoding::of_text(&sample, None) != Ok(None) {
        return Ok(0);
    }
    // A file of many tiny streams is larger than its contents.
    let unpacked = if sample.len() == head.len() { declared.max(size) } else { declared };
    // A plan rounds the size of a record down. A line or a row of CSV may take 1 byte, and any other
    // takes 3. Tokens of 64 bits halve as they are read.
    Ok(match source.format {
        sources::Format::Csv(_) | sources::Format::Text(_) => unpacked / 2,
        sources::Format::Tokens(_) => unpacked / 4,
        _ => unpacked / 4 * 3,
    })
}
