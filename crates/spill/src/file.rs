//! One block's rows on disk.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use forebay_columns::{Buffer, RowError, Table};
use serde::{Deserialize, Serialize};

use crate::{
    SpillFolder,
    rows::{RowFormat, encode_row},
};

/// A slice ends with the row that takes it past this, which bounds the buffer that it is made in.
const SLICE_BYTES: usize = 4 << 20;
/// Short rows share an offset, up to about this many bytes of them. So offsets take under 1% of the
/// rows' size in memory, and reading a row brings at most a page or two.
const BYTES_PER_OFFSET: usize = 1024;
/// Freeing takes about 0.2 s a gigabyte, so a larger file than this gets a thread for it.
const SLOW_TO_FREE: u64 = 32 << 20;

/// Rows in a file. Dropping it frees its part of the folder's budget.
pub struct SpillFile {
    pub(crate) folder: Arc<SpillFolder>,
    pub(crate) handle: File,
    /// Its name, if other processes may use it too.
    pub(crate) path: Option<PathBuf>,
    pub(crate) len: AtomicU64,
}

/// Where some consecutive rows lie in a [`SpillFile`].
#[derive(Serialize, Deserialize)]
pub struct SpilledSlice {
    rows: u32,
    start: u64,
    len: u64,
    /// The offset from `start` of every `1 << shift`-th row.
    offsets: Vec<u32>,
    shift: u32,
    pub(crate) format: Arc<RowFormat>,
}

impl SpilledSlice {
    /// How many rows it has.
    pub fn rows(&self) -> u32 {
        self.rows
    }

    /// The bytes of memory that it takes.
    pub fn held_bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.offsets[..])
    }

    /// Bytes of the file that hold `row`, and how many earlier rows they begin with.
    #[inline]
    pub(crate) fn locate(&self, row: u32) -> (Range<u64>, u32) {
        let index = (row >> self.shift) as usize;
        let end = self.offsets.get(index + 1).map_or(self.len, |&offset| offset.into());
        let start = u64::from(self.offsets[index]);
        (self.start + start..self.start + end, row & ((1 << self.shift) - 1))
    }
}

impl SpillFile {
    pub(crate) fn new(folder: &Arc<SpillFolder>, handle: File, path: Option<PathBuf>) -> Self {
        folder.open_files.fetch_add(1, Relaxed);
        Self { folder: Arc::clone(folder), handle, path, len: AtomicU64::new(0) }
    }

    /// Appends the rows of `table` from `first_row` on, or a few megabytes of them if there are
    /// more. `faults` is in order. Only one thread at a time may append. After a failure, the file
    /// is as it was.
    pub fn append(
        &self,
        table: &Table,
        faults: &[RowError],
        first_row: usize,
    ) -> io::Result<SpilledSlice> {
        let mut bytes = Buffer::with_capacity(SLICE_BYTES);
        let mut offsets = Vec::new();
        for row in first_row..table.rows {
            offsets.push(bytes.len() as u32);
            encode_row(table, faults, row, &mut bytes);
            if bytes.len() >= SLICE_BYTES {
                break;
            }
        }
        let rows = offsets.len();
        let shift = (BYTES_PER_OFFSET * rows / bytes.len().max(1)).max(1).ilog2();
        Ok(SpilledSlice {
            rows: rows as u32,
            start: self.append_bytes(&bytes)?,
            len: bytes.len() as u64,
            offsets: offsets.iter().copied().step_by(1 << shift).collect(),
            shift,
            format: self.folder.intern(RowFormat::of(table)),
        })
    }

    /// Returns where they start.
    pub(crate) fn append_bytes(&self, bytes: &[u8]) -> io::Result<u64> {
        let (start, len) = (self.len.load(Relaxed), bytes.len() as u64);
        self.folder.reserve(len)?;
        if let Err(error) = self.handle.write_all_at(bytes, start) {
            // A full disk gets back what part of the write went through.
            let _ = self.handle.set_len(start);
            self.folder.used.fetch_sub(len, Relaxed);
            return Err(error);
        }
        self.len.store(start + len, Relaxed);
        self.folder.written.fetch_add(len, Relaxed);
        Ok(start)
    }
}

impl Drop for SpillFile {
    fn drop(&mut self) {
        let len = *self.len.get_mut();
        self.folder.used.fetch_sub(len, Relaxed);
        self.folder.open_files.fetch_sub(1, Relaxed);
        if let Some(path) = &self.path {
            // Unlocking first lets one of two processes that leave together find itself the last.
            let _ = self.handle.unlock();
            if self.handle.try_lock().is_err() {
                return;
            }
            let _ = fs::remove_file(path);
            // Closing would not do: a forked child may share the descriptor.
            let _ = self.handle.unlock();
        }
        if len > SLOW_TO_FREE
            && let Ok(handle) = self.handle.try_clone()
        {
            let _ = thread::Builder::new().spawn(move || handle.set_len(0));
        }
    }
}
