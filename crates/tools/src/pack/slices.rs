//! Reads a source that imposes blocks. Those may hold gigabytes, so each is read from front to
//! back, a slice at a time.

use std::{future::ready, ops::Range, sync::Arc};

use forebay_compile::JobPlan;
use forebay_formats::ledger::ResumePoint;
use forebay_formats::{Dataset, Rows, Slice};
use forebay_pack::Encoder;
use forebay_plan::{Error, Result, Span};
use futures::{StreamExt, stream};
use tokio::{runtime::Handle, sync::mpsc};

use super::{
    blocks::{NumberedBlock, blocks_in, kept_records},
    read::{ChunkBuilder, Step, Steps, Work, chunk_records},
};

/// The blocks that are read at once. Storage has at least four cursors, and indexing the written
/// shards needs one.
const OPEN_BLOCKS: usize = 3;
/// The chunks that each of those may have ready.
const CHUNKS_AHEAD: usize = 4;
/// Bounds a stretch's table of positions, unless a single window has more.
const STRETCH_POSITIONS: usize = 4 << 20;

/// The position of the record with a given number, or `None` if it is not wanted.
type PositionOf = Arc<dyn Fn(u64) -> Option<u64> + Send + Sync>;

/// The records at these positions of a job that does not shuffle.
pub(super) fn in_order(
    plan: &Arc<JobPlan>,
    dataset: &Arc<Dataset>,
    positions: Range<u64>,
) -> Steps {
    let first = kept_records(&plan.job).start;
    let blocks = blocks_in(plan.job.manifest(), first + positions.start..first + positions.end);
    read_blocks(plan, dataset, blocks, Arc::new(move |number| Some(number - first)))
}

/// Positions of a job that shuffles, which are read together: a window, or with `interleave` as
/// many windows of one bundle as fit.
pub(super) struct Stretch {
    /// Each record's number and its position, in the order of the numbers.
    records: Vec<(u64, u64)>,
}

impl Stretch {
    /// Takes a stretch off the front of `positions`.
    pub fn take_from(plan: &JobPlan, positions: &mut Range<u64>) -> Self {
        let (order, mut records) = (&plan.inputs[0].order, Vec::new());
        let bundle_end = order.bundle_around(0, positions.start).positions.end.min(positions.end);
        while positions.start < bundle_end && records.len() < STRETCH_POSITIONS {
            let start = positions.start;
            let end = order.window_around(0, start).end.min(bundle_end);
            let piece = order.pieces(Span { epoch: 0, start, end }).remove(0);
            let window = order.window(piece.window);
            for (position, &slot) in (start..).zip(&window.slots(piece.slots)) {
                records.push((window.record(slot).number, position));
            }
            positions.start = end;
        }
        records.sort_unstable();
        Self { records }
    }

    /// Its records as they are stored, each with its position. `all_blocks` are the whole job's.
    pub fn in_stored_order(
        self,
        plan: &Arc<JobPlan>,
        dataset: &Arc<Dataset>,
        all_blocks: &[NumberedBlock],
    ) -> Steps {
        let (records, mut blocks) = (self.records, Vec::<NumberedBlock>::new());
        for run in records.chunk_by(|a, b| a.0 + 1 == b.0) {
            let numbers = run[0].0..run[0].0 + run.len() as u64;
            let from = all_blocks.partition_point(|block| block.end() <= numbers.start);
            let to = all_blocks.partition_point(|block| block.first < numbers.end);
            for block in &all_blocks[from..to] {
                if !block.is_imposed {
                    blocks.push(block.within(&numbers));
                } else if blocks.last().is_none_or(|last| last.first != block.first) {
                    // All of it, so that damage is found however few of its records are wanted.
                    blocks.push(block.clone());
                }
            }
        }
        let position_of = move |wanted| {
            let index = records.binary_search_by_key(&wanted, |&(number, _)| number).ok()?;
            Some(records[index].1)
        };
        read_blocks(plan, dataset, blocks, Arc::new(position_of))
    }
}

fn read_blocks(
    plan: &Arc<JobPlan>,
    dataset: &Arc<Dataset>,
    blocks: Vec<NumberedBlock>,
    position_of: PositionOf,
) -> Steps {
    let (plan, dataset) = (plan.clone(), dataset.clone());
    let start = move |block| {
        let (steps, mut receiver) = mpsc::channel(CHUNKS_AHEAD);
        let reader = BlockReader { plan: plan.clone(), block, position_of: position_of.clone() };
        let dataset = dataset.clone();
        let task = tokio::task::spawn_blocking(move || Arc::new(reader).read(&dataset, &steps));
        // A block ends well only if its task does: a panic must not pass for its end.
        let failure = stream::once(task).filter_map(|ended| {
            let ended = ended.unwrap_or_else(|error| Err(Error::internal(error.to_string())));
            ready(ended.err().map(Err))
        });
        ready(stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure))
    };
    stream::iter(blocks).map(start).buffered(OPEN_BLOCKS).flatten().boxed_local()
}

struct BlockReader {
    plan: Arc<JobPlan>,
    block: NumberedBlock,
    position_of: PositionOf,
}

impl BlockReader {
    /// Sends the block's steps. It blocks.
    fn read(
        self: Arc<Self>,
        dataset: &Arc<Dataset>,
        steps: &mpsc::Sender<Step<Work>>,
    ) -> Result<()> {
        let send = |step| steps.blocking_send(step).map_err(|_| Error::internal("packing ended"));
        let slices = Handle::current().block_on(dataset.slices(self.block.block.clone()))?;
        let may_start_over = slices.may_start_over();
        if may_start_over {
            send(Step::Hold)?;
        }
        let chunk_rows = chunk_records(self.plan.profile.input_row_bytes) as usize;
        let mut rows_before = 0;
        for slice in slices {
            let Slice::Rows(slice) = slice? else {
                rows_before = 0;
                send(Step::Hold)?;
                continue;
            };
            let slice = Arc::new(slice);
            for start in (0..slice.table.rows).step_by(chunk_rows) {
                let rows = start..slice.table.rows.min(start + chunk_rows);
                send(Step::Chunk(self.clone().chunk(slice.clone(), rows_before, rows)))?;
            }
            rows_before += slice.table.rows as u64;
        }
        if may_start_over {
            send(Step::Release)?;
        }
        Ok(())
    }

    /// Encodes some rows of a slice, which follows `rows_before` rows of the block.
    fn chunk(self: Arc<Self>, slice: Arc<Rows>, rows_before: u64, rows: Range<usize>) -> Work {
        Box::new(move |encoder: &Encoder| {
            let NumberedBlock { block, first, .. } = &self.block;
            let mut chunk = ChunkBuilder::new(&self.plan, encoder);
            for row in rows {
                let offset = rows_before + row as u64;
                if let Some(position) = (self.position_of)(first + offset) {
                    let origin = (block.shard, block.records.start + offset);
                    chunk.add(&slice, row, origin, ResumePoint { position, taken: 1 })?;
                }
            }
            Ok(chunk.encoded)
        })
    }
}
