//! How a job's batches are best made. Nothing here changes a byte of them.

use std::sync::Arc;

use forebay_plan::Sampler;
use forebay_transforms::Program;

use crate::{InputPlan, Reading};

/// The records to have in flight beyond the threads' needs, to cover an object store's latency.
const REMOTE_ROWS_PER_THREAD: u64 = 256;
const MAX_REMOTE_BATCHES: u64 = 64;

/// The sizes that decide how a job's work is cut up and how much of it runs at once.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// [`Reading::Windows`] if any input is read so.
    pub reading: Reading,
    /// The most records in a batch.
    pub batch_size: u64,
    /// The mean size of a record as read, in the input where that is largest.
    pub input_row_bytes: u64,
    /// The size of a record as sent, if the pipeline fixes it.
    pub output_row_bytes: Option<u64>,
    /// The records in a window of every input together, about.
    pub window_rows: u64,
    /// The memory that those windows need, about, apart from what can be spilled.
    pub window_bytes: u64,
    /// Whether every input is on this machine, and no record names a file that may not be.
    pub is_local: bool,
    /// The most records in a part. A data set's parts are smaller if its records prove slow.
    pub part_rows: u64,
}

impl Profile {
    pub(crate) fn new(
        inputs: &[Arc<InputPlan>],
        sampler: &Sampler,
        program: &Program,
        batch_size: u64,
    ) -> Self {
        let read = |input: u32| inputs[input as usize].read;
        let has_windows = inputs.iter().any(|input| input.read.reading == Reading::Windows);
        Self {
            reading: if has_windows { Reading::Windows } else { Reading::Direct },
            batch_size,
            input_row_bytes: inputs.iter().map(|input| input.read.row_bytes).max().unwrap_or(1),
            output_row_bytes: program.row_bytes().map(|(sent, _)| sent as u64),
            window_rows: sampler.need(|input| read(input).window_rows),
            window_bytes: sampler.need(|input| read(input).window_bytes),
            is_local: inputs
                .iter()
                .all(|input| input.read.is_local && !input.branch.program.loads_files()),
            part_rows: inputs
                .iter()
                .filter(|input| input.source.dataset().is_none())
                .fold(batch_size, |rows, input| rows.min(input.part_rows())),
        }
    }

    /// How many batches have to be in the making at once to keep `threads` threads busy.
    pub fn concurrency(&self, threads: usize) -> usize {
        let parts = self.batch_size.div_ceil(self.part_rows);
        let mut batches = (threads as u64).div_ceil(parts) + 1;
        if !self.is_local {
            let rows = REMOTE_ROWS_PER_THREAD * threads as u64;
            batches += rows.div_ceil(self.batch_size).clamp(2, MAX_REMOTE_BATCHES);
        }
        batches as usize
    }

    /// The memory that a record takes while its batch is made, given its size as sent: it exists
    /// in a part and in the batch, and a read from an object store may hold it for a while before.
    pub fn making_bytes(&self, output_row_bytes: u64) -> u64 {
        2 * output_row_bytes + if self.is_local { 0 } else { self.input_row_bytes }
    }
}
