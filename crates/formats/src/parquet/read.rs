//! Decoding row groups, whole or as a stream of slices.

use std::sync::{Arc, OnceLock};

use forebay_columns::{Buffer, RowError};
use forebay_plan::{Error, Result};
use forebay_storage::{OpenFile, RangeReader};
use parquet::{
    arrow::{
        ProjectionMask,
        arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder},
    },
    file::reader::ChunkReader,
};

use super::{
    Footer, Prepared,
    chunks::{FetchedChunks, StreamedChunks},
    damaged, damaged_by, guarded,
};
use crate::{
    Rows,
    builder::{assemble, missing},
    format::{Selected, Wanted},
    leaves::{InnerLists, Leaf},
    partitions,
    slices::{
        OwnedBlock, SLICE_BYTES, Slice, SliceReader, range_readers, rows_per_slice, rows_per_step,
        value_bytes,
    },
};

/// The rows decoded at a time in a whole read. Most row groups are smaller, and then nothing is
/// joined afterwards.
const WHOLE_BATCH_ROWS: usize = 1 << 21;
/// Small, as a survey may end at its first page, and many scans run at once.
const SURVEY_READ_AHEAD_BYTES: u64 = 2 << 20;

/// The rows of a block, a batch at a time.
struct Batches {
    reader: ParquetRecordBatchReader,
    rows_left: usize,
}

impl Batches {
    fn new(wanted: &Wanted, chunks: impl ChunkReader + 'static, batch_rows: usize) -> Result<Self> {
        let prepared = Prepared::of(wanted)?;
        let (metadata, groups) = (&prepared.footer.metadata, prepared.groups(&wanted.records));
        let mask = ProjectionMask::leaves(metadata.parquet_schema(), prepared.columns());
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(chunks, metadata.clone())
                .with_projection(mask)
                .with_row_groups(groups.iter().map(|group| group.index).collect())
                .with_batch_size(wanted.rows().min(batch_rows));
        let covered = groups[0].records.start..groups[groups.len() - 1].records.end;
        if covered != wanted.records {
            let skipped = wanted.records.start - covered.start;
            builder = builder.with_offset(skipped as usize).with_limit(wanted.rows());
        }
        Ok(Self { reader: builder.build().map_err(damaged_by)?, rows_left: wanted.rows() })
    }

    /// Joins the next batches until they hold `bytes`, or the block ends.
    fn read(&mut self, wanted: &Wanted, bytes: u64) -> Result<Rows> {
        let (mut parts, mut held) = (Vec::new(), 0);
        while self.rows_left > 0 && held < bytes {
            let rows = self.next_batch(wanted)?;
            held += value_bytes(&rows);
            parts.push(rows);
        }
        Rows::concat(parts)
    }

    fn next_batch(&mut self, wanted: &Wanted) -> Result<Rows> {
        let miscounted = || damaged("a row group has other rows than the footer says");
        let batch = self.reader.next().ok_or_else(miscounted)?.map_err(damaged_by)?;
        self.rows_left = self.rows_left.checked_sub(batch.num_rows()).ok_or_else(miscounted)?;
        let prepared = Prepared::of(wanted)?;
        let (mut columns, mut faults) = (Vec::with_capacity(wanted.fields.len()), Vec::new());
        for (Selected { field, .. }, leaf) in wanted.fields.iter().zip(&prepared.leaves) {
            let Some(leaf) = leaf else {
                columns.push(partitions::column(&wanted.file.url, field, batch.num_rows())?);
                continue;
            };
            let top = batch
                .column_by_name(&leaf.path[0])
                .ok_or_else(|| damaged("a column is missing"))?;
            columns.push(leaf.column(top, field, &mut faults)?);
        }
        if self.rows_left == 0 && self.reader.next().transpose().map_err(damaged_by)?.is_some() {
            return Err(miscounted());
        }
        Ok(assemble(batch.num_rows(), wanted.fields, columns, faults))
    }
}

/// The rows of a block whose column chunks are in `buffers`.
pub fn whole(wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
    let mut chunks = Vec::with_capacity(buffers.len());
    for (range, buffer) in Prepared::of(wanted)?.chunks(&wanted.records).zip(buffers) {
        chunks.push((range.start, std::mem::take(buffer).freeze()));
    }
    let chunks = FetchedChunks::new(chunks);
    guarded(|| Batches::new(wanted, chunks, WHOLE_BATCH_ROWS)?.read(wanted, u64::MAX)).or_else(
        |error| Ok(bad_records(wanted.fields, wanted.rows(), &accept_damage(wanted, error)?)),
    )
}

/// Shows a leaf's rows to `seen`, from the first on, for as long as that wants more.
pub fn survey(footer: &Footer, file: &OpenFile, leaf: &Leaf, seen: &mut InnerLists) -> Result<()> {
    let metadata = &footer.metadata;
    for (index, group) in metadata.metadata().row_groups().iter().enumerate() {
        if group.num_rows() == 0 || !seen.wants_more() {
            continue;
        }
        let chunk = group.column(leaf.stored.start);
        let (start, len) = chunk.byte_range();
        let reader = RangeReader::new(file, start..start + len, SURVEY_READ_AHEAD_BYTES);
        let chunks = StreamedChunks::new(vec![(start, reader)], file.size());
        let storage_fault = Arc::clone(&chunks.storage_fault);
        let step = InnerLists::rows_per_step(group.num_rows() as u64, chunk.num_values() as u64);
        let outcome = guarded(|| {
            let mut batches =
                ParquetRecordBatchReaderBuilder::new_with_metadata(chunks, metadata.clone())
                    .with_projection(ProjectionMask::leaves(
                        metadata.parquet_schema(),
                        leaf.stored.clone(),
                    ))
                    .with_row_groups(vec![index])
                    .with_batch_size(step as usize)
                    .build()
                    .map_err(damaged_by)?;
            while seen.wants_more()
                && let Some(batch) = batches.next()
            {
                seen.add(leaf, Arc::clone(batch.map_err(damaged_by)?.column(0)));
            }
            Ok(())
        });
        outcome.map_err(|error| storage_fault.get().cloned().unwrap_or(error))?;
    }
    Ok(())
}

fn can_skip(wanted: &Wanted) -> bool {
    wanted.rows() as u64 <= wanted.skip_limit
}

/// What is wrong with each row of a damaged block, if the pipeline can skip that many.
fn accept_damage(wanted: &Wanted, error: Error) -> Result<String> {
    let cause = error.message().to_owned();
    if can_skip(wanted) {
        return Ok(cause);
    }
    let rows = wanted.rows();
    let remedy = format!("copy it again, or lose this row group with skip_errors({rows})");
    Err(Error::data(format!("{cause}; {remedy}")).at_record(wanted.records.start).caused_by(error))
}

fn bad_records(fields: &[Selected], rows: usize, cause: &str) -> Rows {
    let columns = fields.iter().map(|selected| missing(&selected.field, rows));
    let faults = (0..rows).map(|row| RowError::new(row, cause)).collect();
    assemble(rows, fields, columns, faults)
}

/// Streams a block page by page.
pub struct PageStream {
    state: State,
    storage_fault: Arc<OnceLock<Error>>,
    can_skip: bool,
}

enum State {
    Reading(Batches),
    /// The footer does not describe pages that can be read.
    Unreadable(Error),
    /// Every row is a bad record, for this reason.
    Skipping(String),
}

impl PageStream {
    pub fn new(wanted: &Wanted, file: &OpenFile) -> Result<Self> {
        let prepared = Prepared::of(wanted)?;
        let mut readers = Vec::new();
        for (number, group) in prepared.groups(&wanted.records).iter().enumerate() {
            let ranges: Vec<_> = prepared.chunks(&group.records).collect();
            for (range, mut reader) in ranges.iter().zip(range_readers(file, &ranges)) {
                // Otherwise each column's first request would wait for the column before it.
                if number == 0 {
                    reader.read_ahead();
                }
                readers.push((range.start, reader));
            }
        }
        let chunks = StreamedChunks::new(readers, file.size());
        let storage_fault = Arc::clone(&chunks.storage_fault);
        let row_bytes = prepared.sizes(wanted).decoded / wanted.rows() as u64;
        let batch_rows = rows_per_step(wanted.fields, row_bytes) as usize;
        let state = match guarded(|| Batches::new(wanted, chunks, batch_rows)) {
            Ok(batches) => State::Reading(batches),
            Err(error) => State::Unreadable(error),
        };
        Ok(Self { state, storage_fault, can_skip: can_skip(wanted) })
    }
}

impl SliceReader for PageStream {
    fn read(&mut self, block: &OwnedBlock, first: u64) -> Result<Slice> {
        let wanted = block.wanted();
        let error = match &mut self.state {
            // A batch that is a little short of a slice must not draw in a second.
            State::Reading(batches) => match guarded(|| batches.read(&wanted, SLICE_BYTES / 8 * 7))
            {
                Ok(rows) => return Ok(Slice::Rows(rows)),
                Err(error) => error,
            },
            State::Unreadable(error) => error.clone(),
            State::Skipping(cause) => {
                let fault_bytes = (size_of::<RowError>() + cause.len()) as u64;
                let rows = rows_per_slice(wanted.fixed_row_bytes() + fault_bytes);
                let rows = rows.min(wanted.records.end - first) as usize;
                return Ok(Slice::Rows(bad_records(wanted.fields, rows, cause)));
            }
        };
        if let Some(fault) = self.storage_fault.get() {
            return Err(fault.clone());
        }
        self.state = State::Skipping(accept_damage(&wanted, error)?);
        Ok(Slice::StartOver)
    }

    fn may_start_over(&self) -> bool {
        self.can_skip
    }
}
