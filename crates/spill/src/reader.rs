//! Reading scattered rows of spill files.

use std::{
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use forebay_columns::{Buffer, RowError, Table};

use crate::{
    SpillFile, SpilledSlice,
    rows::{Decoder, Input, RowFormat},
};

/// Rows to read: [`push`](Self::push) each, and then [`finish`](Self::finish).
#[derive(Default)]
pub struct RowReader {
    runs: Vec<Run>,
    /// The files and the formats of the runs, each once.
    files: Vec<Arc<SpillFile>>,
    formats: Vec<Arc<RowFormat>>,
    /// The address of the slice that was last pushed, and the row after the one pushed.
    next_in_run: (usize, u32),
    /// The runs' bytes, back to back.
    buffer: Buffer,
}

/// Consecutive rows of one slice, which take one read.
struct Run {
    file: usize,
    format: usize,
    bytes: Range<u64>,
    /// The rows that `bytes` begins with, but which are not wanted.
    skipped: u32,
    rows: u32,
    is_read: bool,
}

impl Run {
    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

/// The rows of a [`RowReader`].
pub struct ReadRows {
    /// A table for each format, with its bad records. Most blocks have one format.
    pub tables: Vec<(Table, Vec<RowError>)>,
    /// For each row that was pushed, its table and its row there.
    pub locations: Vec<(u32, u32)>,
}

impl RowReader {
    /// Adds a row of a slice of `file`. The slice has to stay where it is until the last push.
    #[inline]
    pub fn push(&mut self, file: &Arc<SpillFile>, slice: &SpilledSlice, row: u32) {
        let (bytes, skipped) = slice.locate(row);
        let address = std::ptr::from_ref(slice).addr();
        match self.runs.last_mut() {
            Some(run) if self.next_in_run == (address, row) => {
                run.bytes.end = bytes.end;
                run.rows += 1;
            }
            _ => self.runs.push(Run {
                file: index_in(&mut self.files, file),
                format: index_in(&mut self.formats, &slice.format),
                bytes,
                skipped,
                rows: 1,
                is_read: false,
            }),
        }
        self.next_in_run = (address, row + 1);
    }

    /// The bytes that it will read.
    pub fn bytes(&self) -> usize {
        self.runs.iter().map(Run::len).sum()
    }

    /// Reads what the page cache holds, and returns whether that was all, so that
    /// [`finish`](Self::finish) will not block. Linux starts to fetch the rest meanwhile.
    pub fn read_cached(&mut self) -> bool {
        let read = |file: &SpillFile, bytes: &mut [u8], offset| {
            Ok(forebay_storage::read_cached(&file.handle, bytes, offset) == bytes.len())
        };
        self.read_runs(read).is_ok() && self.runs.iter().all(|run| run.is_read)
    }

    /// Reads what is left, and decodes the rows.
    pub fn finish(mut self) -> io::Result<ReadRows> {
        self.read_runs(|file, bytes, offset| {
            file.handle.read_exact_at(bytes, offset).map(|()| true)
        })?;
        if let Some(file) = self.files.first() {
            file.folder.read.fetch_add(self.buffer.len() as u64, Relaxed);
        }
        self.decode().ok_or_else(|| io::Error::new(ErrorKind::InvalidData, "a file is damaged"))
    }

    /// Gives `read` each run that is not yet read. It returns whether it has filled the bytes.
    fn read_runs(
        &mut self,
        read: impl Fn(&SpillFile, &mut [u8], u64) -> io::Result<bool>,
    ) -> io::Result<()> {
        if self.buffer.is_empty() {
            self.buffer = Buffer::stale(self.bytes());
        }
        let mut rest = &mut self.buffer[..];
        for run in &mut self.runs {
            let bytes;
            (bytes, rest) = rest.split_at_mut(run.len());
            if !run.is_read {
                run.is_read = read(&self.files[run.file], bytes, run.bytes.start)?;
            }
        }
        Ok(())
    }

    fn decode(self) -> Option<ReadRows> {
        let buffer = self.buffer.freeze();
        let mut decoders: Vec<_> = self.formats.iter().map(|format| Decoder::new(format)).collect();
        let mut locations = Vec::with_capacity(self.runs.len());
        let mut start = 0;
        for run in &self.runs {
            let mut input = Input { bytes: &buffer[..start + run.len()], position: start };
            for _ in 0..run.skipped {
                input.skip_row()?;
            }
            let decoder = &mut decoders[run.format];
            for _ in 0..run.rows {
                locations.push((run.format as u32, decoder.rows as u32));
                decoder.decode_row(&mut input)?;
            }
            start += run.len();
        }
        let tables = decoders.into_iter().map(|decoder| decoder.finish(&buffer)).collect();
        Some(ReadRows { tables, locations })
    }
}

/// The index of `item` in `items`, to which it is added if it is new.
#[inline]
fn index_in<T>(items: &mut Vec<Arc<T>>, item: &Arc<T>) -> usize {
    items.iter().rposition(|known| Arc::ptr_eq(known, item)).unwrap_or_else(|| {
        items.push(Arc::clone(item));
        items.len() - 1
    })
}

#[cfg(test)]
mod tests {
    use forebay_columns::{Dense, Strings, Views};
    use forebay_plan::{DType, Draws};

    use super::*;
    use crate::SpillFolder;

    fn table(rows: usize, longest: u64, draws: &mut Draws) -> Table {
        let texts: Vec<_> =
            (0..rows).map(|row| vec![row as u8; draws.below(longest) as usize]).collect();
        let mut table = Table::new(rows);
        table.set("number", Dense::copy_of(&(0..rows as u64).collect::<Vec<_>>()));
        let views = Views::copy_of(texts.iter().map(Vec::as_slice));
        table.set("text", Strings { dtype: DType::Bytes, views });
        table
    }

    #[test]
    fn any_rows_come_back_in_the_order_asked_for() {
        let spill = tempfile::tempdir().unwrap();
        let folder = SpillFolder::new(Some(spill.path().join("new")), None);
        for (rows, longest) in [(1, 1), (5000, 10), (300, 3000), (40, 500_000)] {
            let mut draws = Draws::new(longest);
            let (table, file) =
                (table(rows, longest, &mut draws), Arc::new(folder.create().unwrap()));
            let (mut slices, mut first_rows, mut written) = (Vec::new(), Vec::new(), 0);
            while written < rows {
                let slice = file.append(&table, &[], written).unwrap();
                first_rows.push(written as u32);
                written += slice.rows() as usize;
                slices.push(slice);
            }
            assert_eq!(slices.len() > 1, longest == 500_000);

            let (mut reader, mut picks) = (RowReader::default(), Vec::new());
            for _ in 0..30 {
                let start = draws.below(rows as u64) as u32;
                for row in start..(rows as u32).min(start + 1 + draws.below(3) as u32) {
                    let slice = first_rows.partition_point(|&first| first <= row) - 1;
                    reader.push(&file, &slices[slice], row - first_rows[slice]);
                    picks.push((0, row));
                }
            }
            reader.read_cached();
            let expected = Table::gather(&[&table], &picks).unwrap();
            assert_eq!(reader.finish().unwrap().tables, [(expected, Vec::new())]);
        }
        assert_eq!(folder.stats().used, 0);
        assert_eq!(std::fs::read_dir(spill.path().join("new")).unwrap().count(), 0);
    }

    #[test]
    fn the_budget_refuses_a_slice_until_another_file_is_dropped() {
        let spill = tempfile::tempdir().unwrap();
        let folder = SpillFolder::new(Some(spill.path().into()), Some(3000));
        let table = table(100, 1, &mut Draws::new(0));
        let (first, second) = (folder.create().unwrap(), folder.create().unwrap());
        first.append(&table, &[], 0).unwrap();
        assert_eq!(second.append(&table, &[], 0).err().unwrap().kind(), ErrorKind::QuotaExceeded);
        drop(first);
        second.append(&table, &[], 0).unwrap();
        assert_eq!((folder.stats().used, folder.stats().written), (1900, 3800));
    }
}
