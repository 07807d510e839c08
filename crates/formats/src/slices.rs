//! Reading a block as a stream of small slices, in bounded memory.

use std::{ops::Range, sync::Arc};

use forebay_columns::{Column, Values};
use forebay_plan::{Block, Manifest, Result, Shape};
use forebay_storage::{OpenFile, RangeReader};

use crate::{
    Rows,
    format::{Format, Selected, Wanted},
    index::Index,
    packing::{READ_AHEAD_BYTES, Unpacker},
};

/// About the bytes of decoded rows in a slice.
pub(crate) const SLICE_BYTES: u64 = 2 << 20;
/// Metadata gives only the mean size of strings and lists. So a stream of a table decodes them in
/// steps of a part of a slice, and at most this many rows, and counts their real bytes.
const MAX_UNEVEN_STEP_ROWS: u64 = 1024;
const UNEVEN_STEPS_PER_SLICE: u64 = 4;

/// One step of [`Slices`].
#[derive(Debug, PartialEq)]
pub enum Slice {
    /// The next rows of the block. There is at least one.
    Rows(Rows),
    /// The block is damaged: forget the slices so far. Bad records for all of it follow.
    StartOver,
}

/// The rows of a block, front to back, about 2 MiB at a time. It ends after an error.
///
/// `next` blocks, so it must not run on an async runtime's own threads. Dropping the stream cancels
/// its requests.
pub struct Slices {
    block: OwnedBlock,
    /// `None` once the stream has ended.
    reader: Option<Box<dyn SliceReader>>,
    next_record: u64,
    may_start_over: bool,
}

/// A block and all that decoding it needs, so that another thread can do that.
#[derive(Clone)]
pub(crate) struct OwnedBlock {
    pub block: Block,
    pub format: Arc<dyn Format>,
    pub manifest: Arc<Manifest>,
    pub index: Arc<Index>,
    pub fields: Arc<[Selected]>,
    pub skip_limit: u64,
}

impl OwnedBlock {
    pub fn wanted(&self) -> Wanted<'_> {
        Wanted {
            manifest: &self.manifest,
            file: &self.manifest.shards[self.block.shard].file,
            index: &self.index,
            records: self.block.records.clone(),
            fields: &self.fields,
            skip_limit: self.skip_limit,
        }
    }
}

/// How one format streams a block.
pub(crate) trait SliceReader: Send {
    /// The slice that begins with record `first` of the shard, which is where the last one ended.
    fn read(&mut self, block: &OwnedBlock, first: u64) -> Result<Slice>;

    /// Whether `read` can give [`Slice::StartOver`].
    fn may_start_over(&self) -> bool {
        false
    }
}

impl Slices {
    /// Streams a block that its format [can stream](Format::can_stream). It does not block.
    pub(crate) fn open(block: OwnedBlock, file: &OpenFile) -> Result<Self> {
        let wanted = block.wanted();
        let reader = block.format.slice_reader(&wanted, file);
        let reader = reader.map_err(|error| error.in_file(&wanted.file.url))?;
        Ok(Self::new(block, reader))
    }

    /// A block that has been read already, as one slice.
    pub(crate) fn whole(block: OwnedBlock, rows: Rows) -> Self {
        Self::new(block, Box::new(WholeBlock(rows)))
    }

    fn new(block: OwnedBlock, reader: Box<dyn SliceReader>) -> Self {
        Self {
            next_record: block.block.records.start,
            may_start_over: reader.may_start_over(),
            reader: (!block.block.records.is_empty()).then_some(reader),
            block,
        }
    }

    /// Whether a [`Slice::StartOver`] can come, so that no slice is final until the stream ends.
    pub fn may_start_over(&self) -> bool {
        self.may_start_over
    }

    /// Reads the stream to its end, and joins the slices. The block is not empty.
    pub(crate) fn join(self) -> Result<Rows> {
        let mut parts = Vec::new();
        for slice in self {
            match slice? {
                Slice::Rows(rows) => parts.push(rows),
                Slice::StartOver => parts.clear(),
            }
        }
        Rows::concat(parts)
    }
}

impl Iterator for Slices {
    type Item = Result<Slice>;

    fn next(&mut self) -> Option<Result<Slice>> {
        let mut reader = self.reader.take()?;
        let mut slice = match reader.read(&self.block, self.next_record) {
            Ok(slice) => slice,
            Err(error) => return Some(Err(error.in_file(&self.block.wanted().file.url))),
        };
        let records = &self.block.block.records;
        match &mut slice {
            Slice::Rows(rows) => {
                self.next_record += rows.table.rows as u64;
                for (_, column) in &mut rows.table.columns {
                    column.compact();
                }
            }
            Slice::StartOver => self.next_record = records.start,
        }
        if self.next_record < records.end {
            self.reader = Some(reader);
        }
        Some(Ok(slice))
    }
}

struct WholeBlock(Rows);

impl SliceReader for WholeBlock {
    fn read(&mut self, _: &OwnedBlock, _: u64) -> Result<Slice> {
        Ok(Slice::Rows(std::mem::take(&mut self.0)))
    }
}

/// The records in a slice if each takes `row_bytes`.
pub(crate) fn rows_per_slice(row_bytes: u64) -> u64 {
    (SLICE_BYTES / row_bytes.max(1)).max(1)
}

/// The rows that a stream of a table decodes at a time, if they take `row_bytes` on average.
pub(crate) fn rows_per_step(fields: &[Selected], row_bytes: u64) -> u64 {
    let rows = rows_per_slice(row_bytes);
    let is_uneven = |Selected { field, .. }: &Selected| {
        field.dtype.size().is_none() || matches!(field.shape, Shape::Ragged(_))
    };
    if fields.iter().any(is_uneven) {
        (rows / UNEVEN_STEPS_PER_SLICE).clamp(1, MAX_UNEVEN_STEP_ROWS)
    } else {
        rows
    }
}

/// The bytes of some rows. Unlike the memory that they hold, these depend on their values alone.
pub(crate) fn value_bytes(rows: &Rows) -> u64 {
    rows.table.columns.iter().map(|(_, column)| column_bytes(column)).sum()
}

fn column_bytes(column: &Column) -> u64 {
    let of_views = |views: &forebay_columns::Views| {
        (views.value_bytes() + size_of_val(&views.views[..])) as u64
    };
    match &column.values {
        Values::Dense(dense) => dense.data.len() as u64,
        Values::Arrays(arrays) => of_views(&arrays.views),
        Values::Strings(strings) => of_views(&strings.views),
        Values::Ragged(ragged) => {
            size_of_val(&ragged.offsets[..]) as u64 + column_bytes(&ragged.items)
        }
    }
}

/// The read-ahead for a range of `len` bytes, among `count` ranges of `total` bytes that are read side
/// by side. Half is shared by length, and half equally, so that a short range does not come in many
/// tiny requests.
pub(crate) fn read_ahead_share(len: u64, total: u64, count: usize) -> u64 {
    let share = (len as f64 / total.max(1) as f64 + 1.0 / count as f64) / 2.0;
    (share * READ_AHEAD_BYTES as f64) as u64
}

/// A reader for each of `ranges`, which are read side by side.
pub(crate) fn range_readers(file: &OpenFile, ranges: &[Range<u64>]) -> Vec<RangeReader> {
    let total = ranges.iter().map(|range| range.end - range.start).fold(0, u64::saturating_add);
    let mut readers = Vec::with_capacity(ranges.len());
    for range in ranges {
        let budget = read_ahead_share(range.end - range.start, total, ranges.len());
        readers.push(RangeReader::new(file, range.clone(), budget));
    }
    readers
}

/// Streams a format whose index has offsets, by decoding one span of the file after another.
pub(crate) struct SpanReader {
    unpacker: Unpacker<'static>,
    /// Keeps a slice small where short records make wide rows, as sparse JSON does.
    max_rows: u64,
}

impl SpanReader {
    pub fn new(wanted: &Wanted, file: &OpenFile) -> Result<Self> {
        let unpacker = Unpacker::of_range(file, wanted.index.packing, wanted.span()?)?;
        Ok(Self { unpacker, max_rows: rows_per_slice(wanted.fixed_row_bytes()) })
    }
}

impl SliceReader for SpanReader {
    fn read(&mut self, block: &OwnedBlock, first: u64) -> Result<Slice> {
        let mut wanted = block.wanted();
        let end = wanted.index.offsets.slice_end(first, self.max_rows, SLICE_BYTES);
        wanted.records = first..end.min(wanted.records.end);
        let buffer = self.unpacker.read(wanted.span()?)?;
        if wanted.reaches_checksum() {
            self.unpacker.finish()?;
        }
        block.format.decode(&wanted, &mut [buffer]).map(Slice::Rows)
    }
}

#[cfg(test)]
mod tests;
