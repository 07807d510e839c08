//! A blocking reader, for scans.

use std::{
    collections::VecDeque,
    io::{self, BufRead, Read, Seek, SeekFrom},
    ops::Range,
    sync::{Arc, Weak},
    time::Instant,
};

use forebay_columns::Buffer;
use forebay_plan::{Error, File, Result};

use crate::{
    Storage, is_local,
    local::{self, Descriptor},
    remote,
    task::Task,
};

/// The bytes in a read after a jump, and what reads grow to while they follow one another.
const LOCAL_READ: Range<u64> = 2 << 10..256 << 10;
const REMOTE_READ: Range<u64> = 256 << 10..2 << 20;
/// The cursors on stores at a time.
pub(crate) const MAX_REMOTE: usize = 32;
/// The reads that those cursors together have in flight ahead of their positions.
const MAX_AHEAD: usize = 2 * MAX_REMOTE;

/// A buffered reader of one version of a file. Pass its errors through [`from_io`].
pub struct Cursor {
    storage: Storage,
    file: File,
    /// `None` for a file in a store.
    descriptor: Option<Arc<Descriptor>>,
    /// Reads of the ranges after the buffer, started early.
    ahead: VecDeque<(Range<u64>, Task<Result<Buffer>>)>,
    /// Has no owner once the caller has given up on the scan.
    wanted: Weak<()>,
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
    pub(crate) async fn new(storage: &Storage, file: &File, wanted: Weak<()>) -> Result<Self> {
        Ok(Self {
            storage: storage.clone(),
            file: file.clone(),
            descriptor: if is_local(&file.url) {
                Some(local::open(storage, file).await?)
            } else {
                None
            },
            ahead: VecDeque::new(),
            wanted,
            position: 0,
            buffer: Buffer::default(),
            buffer_start: 0,
        })
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        self.file.size
    }

    #[cold]
    fn refill(&mut self) -> Result<()> {
        if self.wanted.strong_count() == 0 {
            return Err(crate::unavailable("the scan was cancelled"));
        }
        let sizes = if self.descriptor.is_some() { LOCAL_READ } else { REMOTE_READ };
        let (last, start) = (self.buffer.len() as u64, self.position);
        let end = self.buffer_start + last;
        let follows = (end..end + sizes.start.max(last / 2)).contains(&start);
        let len = if follows { 2 * last } else { 0 }.clamp(sizes.start, sizes.end);
        let range = start..self.file.size.min(start + len);
        let Some(descriptor) = &self.descriptor else { return self.fetch(range) };
        let mut buffer = Buffer::stale((range.end - start) as usize);
        descriptor.read(&mut buffer, start)?;
        descriptor.verify()?;
        self.storage.0.counters.read(1, buffer.len() as u64);
        self.buffer = buffer;
        self.buffer_start = start;
        Ok(())
    }

    /// Fills the buffer from a store, with `range` unless a read made ahead holds its start.
    fn fetch(&mut self, range: Range<u64>) -> Result<()> {
        let shared = &self.storage.0;
        let start =
            |range: Range<u64>| (range.clone(), remote::fetch(&self.storage, &self.file, range));
        while self.ahead.front().is_some_and(|(ahead, _)| !ahead.contains(&range.start)) {
            self.ahead.pop_front();
        }
        let (range, task) = self.ahead.pop_front().unwrap_or_else(|| start(range));
        if range.end - range.start == REMOTE_READ.end {
            let cursors = MAX_REMOTE - shared.remote_cursors.available_permits();
            let mut end = self.ahead.back().map_or(range.end, |(ahead, _)| ahead.end);
            while self.ahead.len() < MAX_AHEAD / cursors.max(8) && end < self.file.size {
                let next = end..self.file.size.min(end + REMOTE_READ.end);
                end = next.end;
                self.ahead.push_back(start(next));
            }
        }
        let since = Instant::now();
        self.buffer = shared.io.block_on(task)??;
        self.buffer_start = range.start;
        shared.counters.waited(since);
        Ok(())
    }
}

impl BufRead for Cursor {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position >= self.file.size {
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
            SeekFrom::End(offset) => self.file.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
