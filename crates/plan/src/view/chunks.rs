//! Numbering a manifest's records, and cutting them into the pieces that are measured.
//!
//! Documents are packed a chunk at a time, so the cuts are part of the order and can never change.

use std::{ops::Range, sync::Arc};

use crate::{Block, Manifest, Shard, Summary};

/// A chunk is worth a task, and is little to lose when one is interrupted.
const CHUNK_BYTES: u64 = 64 << 20;
const MAX_CHUNK_RECORDS: u64 = 1 << 24;
const MAX_FILES_IN_CHUNK: usize = 4096;
/// This many shards keep any fleet busy, so each is measured whole.
const MANY_SHARDS: usize = 4096;

/// A manifest whose records are numbered from 0 through all shards.
#[derive(Debug)]
pub struct Numbering {
    /// The manifest.
    pub manifest: Arc<Manifest>,
    /// The number of each shard's first record, and then how many there are in all.
    starts: Vec<u64>,
}

impl Numbering {
    /// Numbers a manifest's records.
    pub fn new(manifest: Arc<Manifest>) -> Arc<Self> {
        let (mut starts, mut end) = (Vec::with_capacity(manifest.shards.len() + 1), 0);
        starts.push(0);
        for shard in &manifest.shards {
            end += shard.summary.records;
            starts.push(end);
        }
        Arc::new(Self { manifest, starts })
    }

    /// The records in all shards.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    /// The shard that holds a record, and the record's number in it.
    pub fn origin(&self, number: u64) -> (usize, u64) {
        let shard = self.starts.partition_point(|&start| start <= number) - 1;
        (shard, number - self.starts[shard])
    }

    /// The numbers of a block's records.
    pub fn numbers(&self, block: &Block) -> Range<u64> {
        let start = self.starts[block.shard];
        start + block.records.start..start + block.records.end
    }

    /// The records of these numbers, as a block for each shard that has any.
    pub fn blocks(&self, mut numbers: Range<u64>) -> impl Iterator<Item = Block> {
        std::iter::from_fn(move || {
            if numbers.is_empty() {
                return None;
            }
            let (shard, first) = self.origin(numbers.start);
            numbers.start = numbers.end.min(self.starts[shard + 1]);
            Some(Block { shard, records: first..numbers.start - self.starts[shard] })
        })
    }
}

/// Records cut into *cells*, for each of which a view has a count, and those grouped into *chunks*,
/// each of which is measured by one task. A cell is an imposed block, or part of a plain shard.
#[derive(Debug)]
pub struct Chunks {
    records: Arc<Numbering>,
    /// The number of each cell's first record, and then how many there are in all.
    cell_starts: Vec<u64>,
    /// Each chunk's first cell, and then how many cells there are.
    first_cells: Vec<u32>,
}

impl Chunks {
    /// With `keeps_shards_whole`, a chunk has all of a shard. Only with `joins_shards`, which is for
    /// files of one record, does it have several: otherwise a new file would shift all later chunks.
    pub fn new(records: &Arc<Numbering>, keeps_shards_whole: bool, joins_shards: bool) -> Self {
        let shards = &records.manifest.shards;
        let keeps_shards_whole = keeps_shards_whole || shards.len() > MANY_SHARDS;
        let (mut cell_starts, mut first_cells) = (vec![0], Vec::<u32>::new());
        let (mut end, mut chunk_bytes) = (0, 0);
        for Shard { summary, .. } in shards.iter().filter(|shard| shard.summary.records > 0) {
            let row_bytes = (summary.bytes / summary.records).max(CHUNK_BYTES / MAX_CHUNK_RECORDS);
            let most = if keeps_shards_whole { u64::MAX } else { (CHUNK_BYTES / row_bytes).max(1) };
            for (index, len) in cell_lens(summary, most).into_iter().enumerate() {
                let cell = cell_starts.len() - 1;
                let joins_chunk = first_cells.last().is_some_and(|&first| {
                    let has_room = chunk_bytes + len * row_bytes <= CHUNK_BYTES;
                    match index {
                        0 => {
                            joins_shards && has_room && cell - (first as usize) < MAX_FILES_IN_CHUNK
                        }
                        _ => keeps_shards_whole || has_room,
                    }
                });
                if !joins_chunk {
                    first_cells.push(cell as u32);
                    chunk_bytes = 0;
                }
                chunk_bytes += len * row_bytes;
                end += len;
                cell_starts.push(end);
            }
        }
        first_cells.push(cell_starts.len() as u32 - 1);
        Self { records: Arc::clone(records), cell_starts, first_cells }
    }

    /// The records that are cut.
    pub fn records(&self) -> &Arc<Numbering> {
        &self.records
    }

    /// The number of chunks.
    pub fn count(&self) -> usize {
        self.first_cells.len() - 1
    }

    /// The number of cells.
    pub fn cell_count(&self) -> usize {
        self.cell_starts.len() - 1
    }

    /// A chunk's cells.
    pub fn cells(&self, chunk: usize) -> Range<usize> {
        self.first_cells[chunk] as usize..self.first_cells[chunk + 1] as usize
    }

    /// The numbers of a cell's records.
    pub fn cell_numbers(&self, cell: usize) -> Range<u64> {
        self.cell_starts[cell]..self.cell_starts[cell + 1]
    }

    /// A chunk's cells, each with its records counted from the start of the chunk.
    pub fn cells_within(&self, chunk: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let first = self.numbers(chunk).start;
        self.cells(chunk).map(move |cell| {
            let numbers = self.cell_numbers(cell);
            (cell, (numbers.start - first) as usize..(numbers.end - first) as usize)
        })
    }

    /// The numbers of a chunk's records.
    pub fn numbers(&self, chunk: usize) -> Range<u64> {
        let cells = self.cells(chunk);
        self.cell_starts[cells.start]..self.cell_starts[cells.end]
    }

    /// The chunk that holds a cell.
    pub(super) fn chunk_of_cell(&self, cell: usize) -> usize {
        self.first_cells.partition_point(|&first| first as usize <= cell) - 1
    }

    /// The chunk that holds a record.
    pub fn chunk_of(&self, number: u64) -> usize {
        self.first_cells.partition_point(|&first| self.cell_starts[first as usize] <= number) - 1
    }

    /// The manifest of a view that keeps this many records of each of these cells, which are in
    /// order. Empty shards are left out.
    pub(super) fn manifest(
        &self,
        counts: impl Iterator<Item = (usize, u64)>,
        size: RecordSize,
    ) -> Manifest {
        let parent = &*self.records.manifest;
        let (mut shards, mut last_shard) = (Vec::<Shard>::new(), None);
        for (cell, count) in counts.filter(|(_, count)| *count > 0) {
            let (shard, _) = self.records.origin(self.cell_starts[cell]);
            let Shard { file, summary: whole } = &parent.shards[shard];
            if last_shard.replace(shard) != Some(shard) {
                shards.push(Shard { file: Arc::clone(file), summary: Summary::default() });
            }
            let summary = &mut shards.last_mut().expect("one was just pushed").summary;
            summary.records += count;
            summary.bytes = match size {
                RecordSize::Records(width) => {
                    let covered = summary.records.saturating_mul(width).min(whole.records);
                    (u128::from(whole.bytes) * u128::from(covered) / u128::from(whole.records))
                        as u64
                }
                RecordSize::Bytes(bytes) => summary.records * bytes,
            };
            if !whole.blocks.is_empty() {
                summary.blocks.push(count);
            }
        }
        shards.shrink_to_fit();
        let (schema, resident) = (parent.schema.clone(), parent.resident);
        Manifest { shards, schema, resident, ..Manifest::default() }
    }
}

/// How large each record of a view is.
#[derive(Clone, Copy)]
pub(super) enum RecordSize {
    /// It takes in this many of those below, which neighbours may share.
    Records(u64),
    Bytes(u64),
}

/// A shard's imposed blocks, or else equal parts of at most `most` records.
fn cell_lens(summary: &Summary, most: u64) -> Vec<u64> {
    if !summary.blocks.is_empty() {
        return summary.blocks.clone();
    }
    let count = summary.records.div_ceil(most);
    (0..count).map(|index| (summary.records + index) / count).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunks(counts: &[u64], record_bytes: u64, whole: bool, joins: bool) -> Vec<Range<u64>> {
        let records = Numbering::new(Manifest::of_counts(counts, record_bytes).into());
        let chunks = Chunks::new(&records, whole, joins);
        (0..chunks.count()).map(|chunk| chunks.numbers(chunk)).collect()
    }

    #[test]
    fn large_shards_are_cut_and_only_single_files_are_joined() {
        assert_eq!(
            chunks(&[150, 0, 2, 2], 1 << 20, false, false),
            [0..50, 50..100, 100..150, 150..152, 152..154]
        );
        assert_eq!(chunks(&[150, 2], 1 << 20, true, false), [0..150, 150..152]);
        assert_eq!(chunks(&[1; 100], 1 << 20, false, true), [0..64, 64..100]);
        assert_eq!(chunks(&[1; 5000], 10, false, true), [0..4096, 4096..5000]);
    }
}
