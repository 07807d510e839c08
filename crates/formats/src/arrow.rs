//! Arrow IPC files and streams: a record for each row, and a block for each record batch.
//!
//! The index says where each buffer lies, so a block costs only the buffers of its fields. The
//! arrow crates read a record batch only whole. So `read` cuts rows from the buffers itself, and
//! has those crates check the arrays that it makes.

mod buffers;
mod builder;
mod layout;
mod listing;
mod messages;
mod metadata;
mod read;

use std::{
    collections::HashMap,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use arrow_schema::Fields;
use forebay_columns::Buffer;
use forebay_plan::{Error, Result, sources::TableOptions};
use forebay_storage::{Cursor, OpenFile};

pub(crate) use self::listing::list;
use self::{
    buffers::Origin,
    layout::{Batch, Layout},
    read::ArrayReader,
};
use crate::{
    Rows,
    builder::{assemble, missing},
    format::{Format, Options, Sizes, Wanted, has_extension},
    index::Index,
    leaves::{self, Leaf},
    merge::Rules,
    selection::Selection,
    slices::{OwnedBlock, SLICE_BYTES, Slice, SliceReader, rows_per_step, value_bytes},
};

struct Arrow(Selection);

pub(crate) fn new(options: &TableOptions, json_fields: &[String]) -> Box<dyn Format> {
    Box::new(Arrow(Selection::new(&options.columns).with_json(json_fields)))
}

fn damaged(reason: &str) -> Error {
    Error::data(format!("the Arrow data is damaged or unsupported ({reason}); copy it again"))
}

fn damaged_by(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    damaged(&error.to_string()).caused_by(error)
}

/// For the errors of flatbuffers, which trace their way through the metadata over many lines.
fn bad_metadata<E>(_: E) -> Error {
    damaged("its metadata cannot be parsed")
}

/// The arrow crates panic on some damaged files.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(damaged("it contradicts itself")))
}

/// A shard that is ready to be read.
struct Prepared {
    layout: Layout,
    fields: Fields,
    /// The leaf of each wanted field that this shard has.
    leaves: Vec<Option<Leaf>>,
}

impl Prepared {
    fn of<'a>(wanted: &'a Wanted) -> Result<&'a Self> {
        wanted.index.prepared(|| {
            let layout: Layout = wanted.index.details()?;
            let fields = layout.schema.fields()?;
            Ok(Self { leaves: leaves::of_wanted(&fields, wanted)?, layout, fields })
        })
    }

    /// The record batches that hold a block, each with the rows of it that are wanted.
    fn batches(&self, wanted: &Wanted) -> impl Iterator<Item = (&Batch, Range<u64>)> + use<'_> {
        let (batches, Range { start, end }) = (&self.layout.batches, wanted.records.clone());
        let first = batches.partition_point(|batch| batch.records.end <= start);
        let holding = batches[first..].iter().take_while(move |batch| batch.records.start < end);
        holding.map(move |batch| {
            let own = &batch.records;
            (batch, start.max(own.start) - own.start..end.min(own.end) - own.start)
        })
    }

    /// The stored buffers that these batches need, in order and each once.
    fn ranges<'a>(&self, batches: impl Iterator<Item = &'a Batch>) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        for batch in batches {
            for leaf in self.leaves.iter().flatten() {
                self.layout.add_ranges(&self.fields, batch, leaf, &mut ranges);
            }
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| (range.start, range.end));
        ranges.dedup();
        ranges
    }

    fn block_ranges(&self, wanted: &Wanted) -> Vec<Range<u64>> {
        self.ranges(self.batches(wanted).map(|(batch, _)| batch))
    }

    /// About what a batch's rows take once decoded.
    fn decoded_bytes(&self, wanted: &Wanted, batch: &Batch) -> u64 {
        let values =
            self.leaves.iter().flatten().map(|leaf| batch.decoded_bytes(&self.fields, leaf));
        let fixed = batch.rows().saturating_mul(wanted.fixed_row_bytes());
        values.fold(0, u64::saturating_add).max(fixed)
    }

    fn open(&self, batch: &Batch, leaf: &Leaf, origin: &Arc<Origin>) -> Result<ArrayReader> {
        let (field, node) = batch.column(&self.fields, leaf);
        ArrayReader::new(&self.layout, field.data_type(), node, &leaf.path[1..], origin)
    }

    /// Some rows of a batch. `read` is given the position and the leaf of each field in turn.
    fn rows(
        &self,
        wanted: &Wanted,
        rows: &Range<u64>,
        mut read: impl FnMut(usize, &Leaf) -> Result<arrow_array::ArrayRef>,
    ) -> Result<Rows> {
        let (mut columns, mut faults) = (Vec::with_capacity(self.leaves.len()), Vec::new());
        let count = (rows.end - rows.start) as usize;
        for (position, (leaf, selected)) in self.leaves.iter().zip(wanted.fields).enumerate() {
            columns.push(match leaf {
                Some(leaf) => {
                    guarded(|| leaf.column(&read(position, leaf)?, &selected.field, &mut faults))?
                }
                None => missing(&selected.field, count),
            });
        }
        Ok(assemble(count, wanted.fields, columns, faults))
    }
}

impl Format for Arrow {
    fn wanted(&self) -> fn(&str) -> bool {
        |name| {
            has_extension(name, &["arrow", "arrows", "feather", "ipc"])
                || [listing::STATE, listing::SPLITS].contains(&name)
        }
    }

    fn rules(&self) -> Rules<'_> {
        Rules { selection: Some(&self.0), ..Rules::default() }
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        guarded(|| messages::scan(cursor, &self.0, options))
    }

    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        ranges.extend(Prepared::of(wanted)?.block_ranges(wanted));
        Ok(())
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let prepared = Prepared::of(wanted)?;
        let buffers = buffers.iter_mut().map(|buffer| std::mem::take(buffer).freeze());
        let fetched = prepared.block_ranges(wanted).into_iter().zip(buffers);
        let origin = Arc::new(Origin::Fetched(fetched.collect()));
        let mut parts = Vec::new();
        for (batch, rows) in prepared.batches(wanted) {
            let read = |_, leaf: &Leaf| prepared.open(batch, leaf, &origin)?.read(rows.clone());
            let part = prepared.rows(wanted, &rows, read);
            parts.push(part.map_err(|error| error.at_record(batch.records.start + rows.start))?);
        }
        Rows::concat(parts)
    }

    fn sizes(&self, wanted: &Wanted) -> Result<Sizes> {
        let prepared = Prepared::of(wanted)?;
        let mut decoded = 0u64;
        for (batch, rows) in prepared.batches(wanted) {
            let share = (rows.end - rows.start) as f64 / batch.rows() as f64;
            let bytes = prepared.decoded_bytes(wanted, batch) as f64 * share;
            decoded = decoded.saturating_add(bytes as u64);
        }
        let stored = prepared.block_ranges(wanted).into_iter().map(|range| range.end - range.start);
        Ok(Sizes { decoded, scratch: stored.sum() })
    }

    fn slice_reader(&self, _: &Wanted, file: &OpenFile) -> Result<Box<dyn SliceReader>> {
        Ok(Box::new(BatchStream { file: file.clone(), readers: HashMap::new(), batch_start: None }))
    }
}

/// Streams a block's record batches, each by reading its buffers side by side.
struct BatchStream {
    file: OpenFile,
    /// By the position of its field.
    readers: HashMap<usize, ArrayReader>,
    /// The first record of the batch that the readers are in.
    batch_start: Option<u64>,
}

impl BatchStream {
    fn read_slice(&mut self, wanted: &Wanted) -> Result<Rows> {
        let prepared = Prepared::of(wanted)?;
        let next = prepared.batches(wanted).next();
        let (batch, mut left) = next.ok_or_else(|| wanted.mismatch(wanted.records.start))?;
        if self.batch_start != Some(batch.records.start) {
            let ranges = prepared.ranges([batch].into_iter());
            let origin = Arc::new(Origin::file(self.file.clone(), &ranges));
            for (position, leaf) in prepared.leaves.iter().enumerate() {
                let Some(leaf) = leaf else { continue };
                self.readers.insert(position, guarded(|| prepared.open(batch, leaf, &origin))?);
            }
            self.batch_start = Some(batch.records.start);
        }
        let step =
            rows_per_step(wanted.fields, prepared.decoded_bytes(wanted, batch) / batch.rows());
        let (mut parts, mut held) = (Vec::new(), 0);
        // A step that is a little short of a slice must not draw in a second.
        while !left.is_empty() && held < SLICE_BYTES / 8 * 7 {
            let rows = left.start..left.end.min(left.start + step);
            let read = |position: usize, _: &Leaf| {
                self.readers.get_mut(&position).expect("each leaf has one").read(rows.clone())
            };
            let part = prepared.rows(wanted, &rows, read)?;
            held += value_bytes(&part);
            parts.push(part);
            left.start = rows.end;
        }
        Rows::concat(parts)
    }
}

impl SliceReader for BatchStream {
    fn read(&mut self, block: &OwnedBlock, first: u64) -> Result<Slice> {
        let mut wanted = block.wanted();
        wanted.records.start = first;
        self.read_slice(&wanted).map(Slice::Rows).map_err(|error| error.at_record(first))
    }
}

#[cfg(test)]
pub(crate) mod tests;
