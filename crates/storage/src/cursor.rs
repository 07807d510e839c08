//! A blocking reader, for scans.

use std::{
    collections::VecDeque,
    io::{self, BufRead, Read, Seek, SeekFrom},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use forebay_columns::Buffer;
use forebay_plan::{Error, Result};

use crate::open_file::{Fetch, OpenFile};

/// The bytes in a read after a jump, and what reads grow to while they follow one another.
const LOCAL_READ: Range<u64> = 2 << 10..256 << 10;
const REMOTE_READ: Range<u64> = 256 << 10..2 << 20;
/// The cursors on stores at a time.
pub(crate) const MAX_REMOTE: usize = 32;
/// The reads that those cursors together have in flight ahead of their positions.
const MAX_AHEAD: usize = 2 * MAX_REMOTE;
/// The most of those that one cursor has.
const MAX_AHEAD_EACH: usize = 8;

/// A buffered reader of one version of a file. Pass its errors through [`from_io`].
pub struct Cursor {
    file: OpenFile,
    /// Reads of the ranges after the buffer, started early.
    ahead: VecDeque<Fetch>,
    /// Where the furthest read so far ended.
    furthest: u64,
    /// Grows as `furthest` does.
    progress: Arc<AtomicU64>,
    position: u64,
    buffer: Buffer,
    buffer_start: u64,
}

/// The storage fault inside an error from a [`Cursor`]. Any other error is from a decoder on top of
/// it, and so is the data's fault.
pub fn from_io(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::data(error.to_string()).caused_by(error))
}

impl Cursor {
    /// A reader at the start of `file`.
    pub fn new(file: OpenFile) -> Self {
        Self {
            file,
            ahead: VecDeque::new(),
            furthest: 0,
            progress: Arc::default(),
            position: 0,
            buffer: Buffer::default(),
            buffer_start: 0,
        }
    }

    /// Adds to `progress` the bytes of the file that it reads or jumps over, each once.
    pub fn counting(self, progress: Arc<AtomicU64>) -> Self {
        Self { progress, ..self }
    }

    /// The file, for reads that do not move the cursor.
    pub fn file(&self) -> &OpenFile {
        &self.file
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        self.file.size()
    }

    /// The most memory that it holds: its buffer, the next one, and the reads made ahead.
    pub fn max_held_bytes(&self) -> u64 {
        let most = if self.file.is_local() {
            2 * LOCAL_READ.end
        } else {
            (2 + MAX_AHEAD_EACH as u64) * REMOTE_READ.end
        };
        most.min(self.size())
    }

    #[cold]
    fn refill(&mut self) -> Result<()> {
        let sizes = if self.file.is_local() { LOCAL_READ } else { REMOTE_READ };
        let (last, start) = (self.buffer.len() as u64, self.position);
        let end = self.buffer_start + last;
        let follows = (end..end + sizes.start.max(last / 2)).contains(&start);
        let len = if follows { 2 * last } else { 0 }.clamp(sizes.start, sizes.end);
        let range = start..self.size().min(start + len);
        if self.file.is_local() {
            let mut buffer = Buffer::stale((range.end - start) as usize);
            self.file.read_local(&mut buffer, start)?;
            self.buffer = buffer;
            self.buffer_start = start;
        } else {
            self.fetch(range)?;
        }
        let furthest = self.furthest.max(self.buffer_start + self.buffer.len() as u64);
        self.progress.fetch_add(furthest - self.furthest, Relaxed);
        self.furthest = furthest;
        Ok(())
    }

    /// Fills the buffer from a store, with `range` unless a read made ahead holds its start.
    fn fetch(&mut self, range: Range<u64>) -> Result<()> {
        while self.ahead.front().is_some_and(|ahead| !ahead.range.contains(&range.start)) {
            self.ahead.pop_front();
        }
        let fetch = self.ahead.pop_front().unwrap_or_else(|| self.file.fetch(range));
        let range = fetch.range.clone();
        if range.end - range.start == REMOTE_READ.end {
            let cursors = MAX_REMOTE - self.file.storage.0.remote_cursors.available_permits();
            let mut end = self.ahead.back().map_or(range.end, |ahead| ahead.range.end);
            let max_ahead = (MAX_AHEAD / cursors.max(1)).min(MAX_AHEAD_EACH);
            while self.ahead.len() < max_ahead && end < self.size() {
                let next = end..self.size().min(end + REMOTE_READ.end);
                end = next.end;
                self.ahead.push_back(self.file.fetch(next));
            }
        }
        self.buffer = self.file.wait_for(fetch)?;
        self.buffer_start = range.start;
        Ok(())
    }
}

impl BufRead for Cursor {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position >= self.size() {
            return Ok(&[]);
        }
        if self.position.wrapping_sub(self.buffer_start) >= self.buffer.len() as u64 {
            self.refill().map_err(io::Error::other)?;
        }
        Ok(&self.buffer[(self.position - self.buffer_start) as usize..])
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.position += count as u64;
    }
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(out)?;
        self.consume(count);
        Ok(count)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.size().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
