//! The bytes of a batch's buffers, decompressed front to back as they are asked for.

use std::{
    io::{self, BufRead, ErrorKind, Read},
    ops::Range,
    sync::Arc,
};

use bytes::Bytes;
use forebay_plan::{Error, Result};
use forebay_storage::{OpenFile, RangeReader};

use super::{damaged, damaged_by, layout::Compression};
use crate::slices::read_ahead_share;

/// A compressed buffer begins with its length once unpacked.
pub const LENGTH_BYTES: u64 = 8;
/// Neighbouring reads share an offset or a byte of a bitmap, so a stream keeps its last bytes.
const KEPT_BYTES: usize = 8;
/// A length is only the file's claim, so no more than this is set aside before the bytes come.
const MAX_RESERVED_BYTES: u64 = 64 << 20;

/// The length that a compressed buffer's `prefix` gives, or `None` if its bytes are stored plain.
pub fn unpacked_len(prefix: &[u8]) -> Option<u64> {
    u64::try_from(i64::from_le_bytes(*prefix.first_chunk()?)).ok()
}

/// Where stored buffers come from.
pub enum Origin {
    /// Each with its range in the file, and sorted by that.
    Fetched(Vec<(Range<u64>, Bytes)>),
    /// A file of which `count` buffers, of `bytes` in all, are read side by side.
    File { file: OpenFile, count: usize, bytes: u64 },
}

impl Origin {
    pub fn file(file: OpenFile, ranges: &[Range<u64>]) -> Self {
        let bytes = ranges.iter().map(|range| range.end - range.start).sum();
        Self::File { file, count: ranges.len(), bytes }
    }
}

fn fetched(all: &[(Range<u64>, Bytes)], stored: &Range<u64>) -> Bytes {
    let key = |(range, _): &(Range<u64>, Bytes)| (range.start, range.end);
    let found = all.binary_search_by_key(&(stored.start, stored.end), key);
    // Empty buffers are not fetched.
    found.map_or_else(|_| Bytes::new(), |position| all[position].1.clone())
}

/// Reads ranges of one buffer. If they rise, it holds only the range at hand.
pub struct BufferReader {
    origin: Arc<Origin>,
    stored: Range<u64>,
    compression: Option<Compression>,
    state: State,
}

enum State {
    Closed,
    Streaming(Stream),
    Whole(Bytes),
}

struct Stream {
    bytes: Box<dyn Read + Send>,
    position: u64,
    len: u64,
    /// The bytes right before `position`.
    kept: Vec<u8>,
}

impl BufferReader {
    pub fn new(origin: &Arc<Origin>, stored: Range<u64>, compression: Option<Compression>) -> Self {
        let state = match &**origin {
            _ if stored.is_empty() => State::Whole(Bytes::new()),
            Origin::Fetched(all) if compression.is_none() => State::Whole(fetched(all, &stored)),
            _ => State::Closed,
        };
        Self { origin: Arc::clone(origin), stored, compression, state }
    }

    pub fn is_empty(&self) -> bool {
        self.stored.is_empty()
    }

    pub fn read(&mut self, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        match &mut self.state {
            State::Whole(bytes) if range.end > bytes.len() as u64 => return Err(too_short()),
            State::Whole(bytes) => return Ok(bytes.slice(range.start as usize..range.end as usize)),
            State::Streaming(stream) if stream.reaches(&range) => return stream.read(range),
            // Only string views go back, and then they may do so again and again.
            State::Streaming(_) => {
                let mut stream = self.open(0)?;
                self.state = State::Whole(stream.read(0..stream.len)?);
            }
            State::Closed => self.state = State::Streaming(self.open(range.start)?),
        }
        self.read(range)
    }

    /// A stream that is at or before `position`.
    fn open(&self, position: u64) -> Result<Stream> {
        let len = self.stored.end - self.stored.start;
        let position = if self.compression.is_some() { 0 } else { position.min(len) };
        let mut stored: Box<dyn BufRead + Send> = match &*self.origin {
            Origin::Fetched(all) => {
                Box::new(io::Cursor::new(fetched(all, &self.stored).slice(position as usize..)))
            }
            Origin::File { file, count, bytes } => {
                let range = self.stored.start + position..self.stored.end;
                Box::new(RangeReader::new(file, range, read_ahead_share(len, *bytes, *count)))
            }
        };
        let Some(compression) = self.compression else {
            return Ok(Stream { bytes: stored, position, len, kept: Vec::new() });
        };
        let mut prefix = [0; LENGTH_BYTES as usize];
        stored.read_exact(&mut prefix).map_err(unreadable)?;
        let (bytes, len): (Box<dyn Read + Send>, _) = match (unpacked_len(&prefix), compression) {
            (None, _) => (stored, len - LENGTH_BYTES),
            (Some(len), Compression::Lz4) => {
                (Box::new(lz4_flex::frame::FrameDecoder::new(stored)), len)
            }
            (Some(len), Compression::Zstd) => {
                (Box::new(zstd::Decoder::with_buffer(stored).map_err(unreadable)?), len)
            }
        };
        Ok(Stream { bytes, position, len, kept: Vec::new() })
    }
}

impl Stream {
    fn reaches(&self, range: &Range<u64>) -> bool {
        range.start >= self.position - self.kept.len() as u64 && range.end >= self.position
    }

    fn read(&mut self, range: Range<u64>) -> Result<Bytes> {
        if range.end > self.len {
            return Err(too_short());
        }
        let len = range.end - range.start;
        let mut out = Vec::with_capacity(len.min(MAX_RESERVED_BYTES) as usize);
        if range.start < self.position {
            out.extend(&self.kept[self.kept.len() - (self.position - range.start) as usize..]);
        } else {
            let mut gap = self.bytes.by_ref().take(range.start - self.position);
            io::copy(&mut gap, &mut io::sink()).map_err(unreadable)?;
        }
        let mut rest = self.bytes.by_ref().take(len - out.len() as u64);
        rest.read_to_end(&mut out).map_err(unreadable)?;
        if out.len() as u64 != len {
            return Err(too_short());
        }
        self.position = range.end;
        self.kept.clear();
        self.kept.extend(&out[out.len().saturating_sub(KEPT_BYTES)..]);
        if self.position == self.len {
            // An array of string views may have thousands of buffers, each with its decoder.
            self.bytes = Box::new(io::empty());
        }
        Ok(out.into())
    }
}

fn too_short() -> Error {
    damaged("a buffer is too short for its values")
}

/// The storage fault inside `error`, or else the error for damaged data.
fn unreadable(error: io::Error) -> Error {
    if error.kind() == ErrorKind::UnexpectedEof {
        return too_short();
    }
    error.downcast().unwrap_or_else(damaged_by)
}
