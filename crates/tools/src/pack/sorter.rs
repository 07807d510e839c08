//! Sorts any amount of records in bounded memory: an external merge sort.
//!
//! Whenever the memory is full, its records are appended to a scratch file as a sorted run. The runs
//! are merged at the end. All lie in one file, so a sort has one file open whatever its size.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    fs::{self, File},
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt},
    path::PathBuf,
    sync::Arc,
};

use forebay_plan::{Error, ErrorOrigin, Result};

use super::append;

/// Larger reads and writes are no faster.
const MAX_BUFFER_BYTES: usize = 256 << 10;
const MIN_BUFFER_BYTES: usize = 512;

/// Where a sort may keep records. Neither field has a say in its result.
#[derive(Clone)]
pub(super) struct Scratch {
    /// `None` if none was given, and the user has no cache folder.
    pub folder: Option<PathBuf>,
    /// The bytes that it holds in memory.
    pub memory: usize,
}

impl Scratch {
    /// A file without a name, which the system removes however the process ends.
    fn create_file(&self) -> io::Result<File> {
        let folder = self.folder.as_ref().ok_or(io::Error::other("there is no cache folder"))?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let file = tempfile::tempfile_in(folder)?;
        file.set_permissions(fs::Permissions::from_mode(0o600))?;
        Ok(file)
    }

    fn error(&self, cause: io::Error) -> Error {
        let message = format!(
            "cannot keep scratch data: {cause}; name a folder with room for the uncompressed \
             records in --spill"
        );
        let error = Error::unavailable(message).with_origin(ErrorOrigin::Storage).caused_by(cause);
        match &self.folder {
            Some(folder) => error.in_file(folder.to_string_lossy()),
            None => error,
        }
    }
}

/// A record in [`Sorter::bytes`].
struct Entry {
    key: u64,
    bytes: Range<usize>,
}

/// Takes records, each with a key of its own, and gives them back in the order of the keys.
pub(super) struct Sorter {
    scratch: Scratch,
    /// The records that are in no run yet, end to end.
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// Made for the first run, so that a small sort needs no disk.
    file: Option<File>,
    /// Where each run lies in the file. A record there is its key, its length and its bytes.
    runs: Vec<Range<u64>>,
}

impl Sorter {
    pub fn new(scratch: &Scratch) -> Self {
        let scratch = scratch.clone();
        Self { scratch, bytes: Vec::new(), entries: Vec::new(), file: None, runs: Vec::new() }
    }

    pub fn add(&mut self, key: u64, record: &[u8]) -> Result<()> {
        let held = self.bytes.len() + size_of_val(&self.entries[..]);
        if held > 0 && held + record.len() > self.scratch.memory {
            self.write_run().map_err(|error| self.scratch.error(error))?;
        }
        let start = self.bytes.len();
        append(&mut self.bytes, record, self.scratch.memory);
        self.entries.push(Entry { key, bytes: start..self.bytes.len() });
        Ok(())
    }

    /// Calls `take` with each key and its record, from the lowest key up.
    pub async fn drain(
        mut self,
        mut take: impl AsyncFnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if self.runs.is_empty() {
            self.entries.sort_unstable_by_key(|entry| entry.key);
            for Entry { key, bytes } in self.entries {
                take(key, &self.bytes[bytes]).await?;
            }
            return Ok(());
        }
        let scratch = self.scratch.clone();
        let mut merge = self.into_merge().map_err(|error| scratch.error(error))?;
        let mut record = Vec::new();
        while let Some(key) = merge.next(&mut record).map_err(|error| scratch.error(error))? {
            take(key, &record).await?;
        }
        Ok(())
    }

    fn write_run(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(self.scratch.create_file()?),
        };
        let mut output = BufWriter::with_capacity(MAX_BUFFER_BYTES, file);
        let start = output.stream_position()?;
        self.entries.sort_unstable_by_key(|entry| entry.key);
        for Entry { key, bytes } in self.entries.drain(..) {
            output.write_all(&key.to_le_bytes())?;
            output.write_all(&(bytes.len() as u64).to_le_bytes())?;
            output.write_all(&self.bytes[bytes])?;
        }
        output.flush()?;
        self.runs.push(start..output.stream_position()?);
        self.bytes.clear();
        Ok(())
    }

    /// Gives the memory over from the records to the runs' buffers.
    fn into_merge(mut self) -> io::Result<Merge> {
        self.write_run()?;
        let file = Arc::new(self.file.expect("a run was written"));
        let buffer_bytes =
            (self.scratch.memory / self.runs.len()).clamp(MIN_BUFFER_BYTES, MAX_BUFFER_BYTES);
        let mut merge = Merge { runs: Vec::new(), heads: BinaryHeap::new() };
        for (run, unread) in self.runs.into_iter().enumerate() {
            let reader = Run { file: file.clone(), unread };
            merge.runs.push(BufReader::with_capacity(buffer_bytes, reader));
            merge.read_key(run)?;
        }
        Ok(merge)
    }
}

struct Merge {
    runs: Vec<BufReader<Run>>,
    /// The next key of each run that has one, and that run's index.
    heads: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Merge {
    /// Reads the record with the lowest key into `record`, and returns that key.
    fn next(&mut self, record: &mut Vec<u8>) -> io::Result<Option<u64>> {
        let Some(Reverse((key, run))) = self.heads.pop() else { return Ok(None) };
        let reader = &mut self.runs[run];
        record.resize(read_number(reader)? as usize, 0);
        reader.read_exact(record)?;
        self.read_key(run)?;
        Ok(Some(key))
    }

    fn read_key(&mut self, run: usize) -> io::Result<()> {
        let reader = &mut self.runs[run];
        let has_ended = reader.buffer().is_empty() && reader.get_ref().unread.is_empty();
        if !has_ended {
            self.heads.push(Reverse((read_number(reader)?, run)));
        }
        Ok(())
    }
}

fn read_number(reader: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    reader.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

/// Reads one range of a file that other readers share.
struct Run {
    file: Arc<File>,
    unread: Range<u64>,
}

impl Read for Run {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.unread.end - self.unread.start).min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.unread.start)?;
        self.unread.start += count as u64;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use forebay_plan::Draws;

    use super::*;

    #[test]
    fn any_memory_gives_the_same_order_and_a_private_file_without_a_name() {
        let mut draws = Draws::new(1);
        let record = |number| (draws.bits(), vec![number as u8; draws.below(900) as usize]);
        let records: Vec<_> = (0..2000).map(record).collect();
        let mut expected = records.clone();
        expected.sort();
        let folder = tempfile::tempdir().unwrap();
        for (memory, spills) in [(0, true), (10_000, true), (1 << 20, false)] {
            let mut sorter = Sorter::new(&Scratch { folder: Some(folder.path().into()), memory });
            for (key, record) in &records {
                sorter.add(*key, record).unwrap();
            }
            let mode = sorter.file.as_ref().map(|f| f.metadata().unwrap().permissions().mode());
            assert_eq!(mode.map(|mode| mode & 0o777), spills.then_some(0o600));
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
            let mut sorted = Vec::new();
            let drained = sorter.drain(async |key, record| {
                sorted.push((key, record.to_vec()));
                Ok(())
            });
            futures::executor::block_on(drained).unwrap();
            assert!(sorted == expected, "with {memory} bytes");
        }
    }
}
