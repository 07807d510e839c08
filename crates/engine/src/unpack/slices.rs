//! The slices of an unpacked block, and taking rows of several blocks' slices.

use std::{io, sync::Arc};

use forebay_formats::Rows;
use forebay_memory::Reservation;
use forebay_plan::{Error, ErrorOrigin, Result, Slot};
use forebay_spill::{RowReader, SpillFile, SpilledSlice};
use forebay_storage::Storage;

use crate::{blocks::SharedRows, meter::Wait, task::TaskContext};

/// Consecutive rows of a block.
pub(super) enum StoredSlice {
    InMemory(SharedRows),
    Spilled { file: Arc<SpillFile>, slice: SpilledSlice, _offsets: Reservation },
}

/// The first slices of a block, or all of them.
#[derive(Clone, Default)]
pub(super) struct SliceList {
    pub slices: Vec<Arc<StoredSlice>>,
    /// The row of the block after each slice's last.
    ends: Vec<u32>,
    pub has_some_in_memory: bool,
    pub has_some_on_disk: bool,
}

impl SliceList {
    pub fn rows(&self) -> u32 {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn push(&mut self, slice: StoredSlice) {
        let rows = match &slice {
            StoredSlice::InMemory(shared) => {
                self.has_some_in_memory = true;
                shared.rows.table.rows as u32
            }
            StoredSlice::Spilled { slice, .. } => {
                self.has_some_on_disk = true;
                slice.rows()
            }
        };
        self.ends.push(self.rows() + rows);
        self.slices.push(Arc::new(slice));
    }

    /// The index of the slice that holds a row of the block, and the row there.
    #[inline]
    fn locate(&self, row: u32) -> (usize, u32) {
        let index = self.ends.partition_point(|&end| end <= row);
        (index, row - index.checked_sub(1).map_or(0, |before| self.ends[before]))
    }
}

/// Where some rows are.
pub(super) struct Located<'a> {
    in_memory: Vec<&'a Rows>,
    on_disk: RowReader,
    /// For each row, an index into `in_memory` and a row there, or [`ON_DISK`].
    picks: Vec<(u32, u32)>,
}

const ON_DISK: (u32, u32) = (u32::MAX, 0);

impl<'a> Located<'a> {
    /// Finds `slots`, whose blocks are indices into `lists`, which have those rows.
    pub fn new(lists: &'a [Arc<SliceList>], slots: &[Slot]) -> Self {
        // The slices of all lists are numbered through, to note which are in `in_memory` already.
        let (mut first_slices, mut slice_count) = (Vec::with_capacity(lists.len()), 0);
        for list in lists {
            first_slices.push(slice_count);
            slice_count += list.slices.len();
        }
        let mut source_of_slice = vec![None; slice_count];
        let (mut in_memory, mut on_disk) = (Vec::new(), RowReader::default());
        let mut picks = Vec::with_capacity(slots.len());
        for slot in slots {
            let list = &lists[slot.block as usize];
            let (index, row) = list.locate(slot.row);
            match &*list.slices[index] {
                StoredSlice::InMemory(shared) => {
                    let source = &mut source_of_slice[first_slices[slot.block as usize] + index];
                    let source = source.get_or_insert_with(|| {
                        in_memory.push(&shared.rows);
                        in_memory.len() as u32 - 1
                    });
                    picks.push((*source, row));
                }
                StoredSlice::Spilled { file, slice, .. } => {
                    on_disk.push(file, slice, row);
                    picks.push(ON_DISK);
                }
            }
        }
        Self { in_memory, on_disk, picks }
    }

    /// The bytes to read from the spill folder.
    pub fn spilled_bytes(&self) -> u64 {
        self.on_disk.bytes() as u64
    }

    /// The rows, in order. There is at least one.
    pub async fn read(self, storage: &Storage, task: &TaskContext) -> Result<Rows> {
        let Self { in_memory: sources, mut on_disk, mut picks } = self;
        if on_disk.bytes() == 0 {
            return Rows::gather(&sources, &picks);
        }
        let read = if on_disk.read_cached() {
            on_disk.finish()
        } else {
            task.job.meter.measure(Wait::Storage, storage.unblock(|| on_disk.finish())).await?
        };
        let read = read.map_err(unreadable)?;
        let mut tables: Vec<_> =
            read.tables.into_iter().map(|(table, faults)| Rows { table, faults }).collect();
        if sources.is_empty() && tables.len() == 1 {
            return Ok(tables.remove(0));
        }
        let spilled_picks = picks.iter_mut().filter(|pick| **pick == ON_DISK);
        for (pick, (table, row)) in spilled_picks.zip(read.locations) {
            *pick = (sources.len() as u32 + table, row);
        }
        let mut sources: Vec<&Rows> = sources;
        sources.extend(&tables);
        Rows::gather(&sources, &picks)
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::unavailable(format!("cannot read the spill folder ({error}); check the disk of --spill"))
        .with_origin(ErrorOrigin::Storage)
        .caused_by(error)
}
