//! A blocking reader, for scans.

use std::{
    io::{self, BufRead, Read, Seek, SeekFrom},
    sync::{Arc, Weak},
};

use forebay_columns::Buffer;
use forebay_plan::{Error, File, Result};

use crate::{
    Storage,
    local::{self, Descriptor},
};

/// What is read after a jump: enough for a header.
const MIN_READ: usize = 2 << 10;
/// What reads grow to while they follow one another.
const MAX_READ: usize = 256 << 10;

/// A buffered reader of one version of a file. Pass its errors through [`from_io`].
pub struct Cursor {
    storage: Storage,
    descriptor: Arc<Descriptor>,
    size: u64,
    wanted: Weak<()>,
    position: u64,
    buffer: Buffer,
    buffer_start: u64,
}

/// The storage fault inside an error from a [`Cursor`]. Any other error is from a decoder on top of
/// it, and so is the data's fault.
pub fn from_io(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::data(error.to_string()))
}

impl Cursor {
    pub(crate) async fn new(storage: &Storage, file: &File, wanted: Weak<()>) -> Result<Self> {
        Ok(Self {
            storage: storage.clone(),
            descriptor: local::open(storage, file).await?,
            size: file.size,
            wanted,
            position: 0,
            buffer: Buffer::default(),
            buffer_start: 0,
        })
    }

    /// The size of the file.
    pub fn size(&self) -> u64 {
        self.size
    }

    #[cold]
    fn refill(&mut self) -> Result<()> {
        if self.wanted.strong_count() == 0 {
            return Err(Error::unavailable("the scan was cancelled"));
        }
        let end = self.buffer_start + self.buffer.len() as u64;
        let follows = (end..end + MIN_READ as u64).contains(&self.position);
        let len = if follows { 2 * self.buffer.len() } else { 0 }.clamp(MIN_READ, MAX_READ);
        let mut buffer = Buffer::stale((self.size - self.position).min(len as u64) as usize);
        self.descriptor.read(&mut buffer, self.position)?;
        self.descriptor.verify()?;
        self.storage.0.counters.read(1, buffer.len() as u64);
        (self.buffer, self.buffer_start) = (buffer, self.position);
        Ok(())
    }
}

impl BufRead for Cursor {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position >= self.size {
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
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
