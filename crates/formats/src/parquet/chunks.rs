//! The bytes of column chunks as the parquet crate asks for them: from memory, or from storage.

use std::{
    io::{self, Read},
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_plan::Error;
use forebay_storage::RangeReader;
use parking_lot::Mutex;
use parquet::{
    errors::{ParquetError, Result},
    file::reader::{ChunkReader, Length},
};

/// Column chunks by their offsets in the file, and in that order.
struct ByOffset<T>(Vec<(u64, T)>);

impl<T> ByOffset<T> {
    fn new(mut chunks: Vec<(u64, T)>) -> Self {
        chunks.sort_by_key(|chunk| chunk.0);
        Self(chunks)
    }

    /// The last chunk that starts at or before `offset`.
    fn find(&self, offset: u64) -> Result<&(u64, T)> {
        let started = self.0.partition_point(|(start, _)| *start <= offset);
        self.0[..started].last().ok_or_else(outside)
    }
}

fn outside() -> ParquetError {
    ParquetError::EOF("a page lies outside its column".into())
}

/// Column chunks that were fetched whole.
pub struct FetchedChunks(ByOffset<Bytes>);

impl FetchedChunks {
    /// Each chunk comes with its offset in the file.
    pub fn new(chunks: Vec<(u64, Bytes)>) -> Self {
        Self(ByOffset::new(chunks))
    }

    fn rest_from(&self, offset: u64) -> Result<Bytes> {
        let (start, bytes) = self.0.find(offset)?;
        let skipped = (offset - start) as usize;
        if skipped <= bytes.len() { Ok(bytes.slice(skipped..)) } else { Err(outside()) }
    }
}

impl Length for FetchedChunks {
    fn len(&self) -> u64 {
        self.0.0.last().map_or(0, |(start, bytes)| start + bytes.len() as u64)
    }
}

impl ChunkReader for FetchedChunks {
    type T = io::Cursor<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        self.rest_from(start).map(io::Cursor::new)
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes> {
        let rest = self.rest_from(start)?;
        if len <= rest.len() { Ok(rest.slice(..len)) } else { Err(outside()) }
    }
}

/// Column chunks that are read from storage a page at a time.
pub struct StreamedChunks {
    readers: ByOffset<Arc<Mutex<RangeReader>>>,
    file_size: u64,
    /// The first storage fault. The parquet crate would keep only its text.
    pub storage_fault: Arc<OnceLock<Error>>,
}

impl StreamedChunks {
    /// Each reader comes with its chunk's offset in the file.
    pub fn new(readers: Vec<(u64, RangeReader)>, file_size: u64) -> Self {
        let shared = |(start, reader)| (start, Arc::new(Mutex::new(reader)));
        let readers = ByOffset::new(readers.into_iter().map(shared).collect());
        Self { readers, file_size, storage_fault: Arc::default() }
    }
}

impl Length for StreamedChunks {
    fn len(&self) -> u64 {
        self.file_size
    }
}

impl ChunkReader for StreamedChunks {
    type T = ChunkCursor;

    fn get_read(&self, start: u64) -> Result<ChunkCursor> {
        let reader = Arc::clone(&self.readers.find(start)?.1);
        Ok(ChunkCursor { reader, position: start, storage_fault: Arc::clone(&self.storage_fault) })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes> {
        let mut page = Buffer::stale(len);
        self.get_read(start)?.read_exact(&mut page).map_err(|_| outside())?;
        Ok(page.freeze())
    }
}

/// A position in a streamed column chunk.
pub struct ChunkCursor {
    reader: Arc<Mutex<RangeReader>>,
    position: u64,
    storage_fault: Arc<OnceLock<Error>>,
}

impl Read for ChunkCursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let mut reader = self.reader.lock();
        reader.seek_to(self.position);
        let count = reader.read(out).map_err(|error| {
            let fault = self.storage_fault.get_or_init(|| forebay_storage::from_io(error));
            io::Error::other(fault.clone())
        })?;
        self.position += count as u64;
        Ok(count)
    }
}
