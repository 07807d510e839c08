//! The bytes of a shard, front to back, as a scan sees them.

use std::io::{BufRead, Seek, SeekFrom};

use forebay_plan::Result;
use forebay_storage::{Cursor, from_io};

/// A reader that knows its position, and for which the end of the file is no error.
pub(crate) struct Input {
    cursor: Cursor,
    position: u64,
}

impl Input {
    pub fn new(cursor: Cursor) -> Self {
        Self { cursor, position: 0 }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Fills `out`, or as much of it as there is left, and returns the count.
    #[inline]
    pub fn read(&mut self, out: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < out.len() {
            let bytes = self.cursor.fill_buf().map_err(from_io)?;
            let count = bytes.len().min(out.len() - filled);
            if count == 0 {
                break;
            }
            out[filled..][..count].copy_from_slice(&bytes[..count]);
            self.cursor.consume(count);
            filled += count;
        }
        self.position += filled as u64;
        Ok(filled)
    }

    /// Passes over `count` bytes, and returns whether there were that many.
    #[inline]
    pub fn skip(&mut self, count: u64) -> Result<bool> {
        let passed = count.min(self.cursor.size() - self.position);
        self.position += passed;
        self.cursor.seek(SeekFrom::Start(self.position)).map_err(from_io)?;
        Ok(passed == count)
    }
}
