//! A blocking reader for a range of a file that is known to be needed, front to back.

use std::{
    collections::VecDeque,
    io::{self, BufRead, Read},
    ops::Range,
};

use forebay_columns::Buffer;
use forebay_plan::Result;

use crate::open_file::{Fetch, OpenFile};

const MAX_LOCAL_READ: u64 = 256 << 10;
const MAX_REMOTE_READ: u64 = 2 << 20;
/// The smallest budget, which still holds two useful reads.
const MIN_BUDGET: u64 = 256;

/// Reads each byte of a range once, and none outside it. From a store, it keeps requests in flight
/// ahead of its position. Pass its errors through [`from_io`](crate::from_io).
pub struct RangeReader {
    file: OpenFile,
    position: u64,
    end: u64,
    /// The most bytes in `buffer` and `ahead` together, apart from those that a caller waits for.
    budget: u64,
    buffer: Buffer,
    buffer_start: u64,
    /// Requests for the bytes that follow the buffer, with no gaps between them.
    ahead: VecDeque<Fetch>,
}

impl RangeReader {
    /// A reader that holds about `budget` bytes at most. It reads nothing yet.
    pub fn new(file: &OpenFile, range: Range<u64>, budget: u64) -> Self {
        Self {
            file: file.clone(),
            position: range.start,
            end: range.end.min(file.size()),
            budget: budget.max(MIN_BUDGET),
            buffer: Buffer::default(),
            buffer_start: range.start,
            ahead: VecDeque::new(),
        }
    }

    /// Goes to `position` in the file, and drops what was read ahead for any other place.
    pub fn seek_to(&mut self, position: u64) {
        self.position = position;
        if self.buffered().is_empty() {
            self.buffer = Buffer::default();
            self.buffer_start = position;
            while self.ahead.front().is_some_and(|fetch| !fetch.range.contains(&position)) {
                self.ahead.pop_front();
            }
        }
    }

    /// Sends a store as many requests as the budget allows. Reading does so too.
    pub fn read_ahead(&mut self) {
        if self.file.is_local() {
            return;
        }
        let len = (self.budget / 2).min(MAX_REMOTE_READ);
        let limit = self.buffer_start + self.budget;
        loop {
            let start = self.requested_end();
            let end = self.end.min(start + len);
            if start >= end || end > limit {
                return;
            }
            self.ahead.push_back(self.file.fetch(start..end));
        }
    }

    /// Where the bytes that have been read or asked for end.
    fn requested_end(&self) -> u64 {
        match self.ahead.back() {
            Some(fetch) => fetch.range.end,
            None => self.buffer_start + self.buffer.len() as u64,
        }
    }

    #[inline]
    fn buffered(&self) -> &[u8] {
        let start = self.position.wrapping_sub(self.buffer_start) as usize;
        self.buffer.get(start..).unwrap_or_default()
    }

    /// Replaces the buffer, which is used up. The caller waits for the next `needed` bytes.
    #[cold]
    fn refill(&mut self, needed: u64) -> Result<()> {
        self.seek_to(self.position);
        if self.file.is_local() {
            let len = self.budget.min(MAX_LOCAL_READ).min(self.end - self.position);
            let mut buffer = Buffer::stale(len as usize);
            self.file.read_local(&mut buffer, self.position)?;
            self.buffer = buffer;
            return Ok(());
        }
        self.read_ahead();
        // A small budget must not turn one long read into many requests, one after another.
        let (requested, needed_end) = (self.requested_end(), self.end.min(self.position + needed));
        if requested < needed_end {
            self.ahead.push_back(self.file.fetch(requested..needed_end));
        }
        let fetch = self.ahead.pop_front().expect("the position has been asked for");
        let start = fetch.range.start;
        self.buffer = self.file.wait_for(fetch).inspect_err(|_| self.ahead.clear())?;
        self.buffer_start = start;
        Ok(())
    }
}

impl BufRead for RangeReader {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.buffered().is_empty() && self.position < self.end {
            self.refill(1).map_err(io::Error::other)?;
        }
        Ok(self.buffered())
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.position += count as u64;
        if self.buffered().is_empty() {
            self.seek_to(self.position);
            self.read_ahead();
        }
    }
}

impl Read for RangeReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.end.saturating_sub(self.position).min(out.len() as u64);
        if len == 0 {
            return Ok(0);
        }
        let out = &mut out[..len as usize];
        if self.buffered().is_empty() {
            // A long read from a disk needs no copy.
            if self.file.is_local() && len >= self.budget.min(MAX_LOCAL_READ) {
                self.file.read_local(out, self.position).map_err(io::Error::other)?;
                self.consume(out.len());
                return Ok(out.len());
            }
            self.refill(len).map_err(io::Error::other)?;
        }
        let count = self.buffered().read(out)?;
        self.consume(count);
        Ok(count)
    }
}
