//! Finds where each block ends, without decoding it.
//!
//! Where a block starts is known only from the one before, but Huffman codes resynchronise: a lane
//! started at any bit soon falls into step with the true sequence. So all lanes but the first start
//! at a guess, and a guess is believed from the first block that the true lane ends at the same bit
//! and at the same position in the MCU. A guess that never agrees costs time and changes nothing.

use std::array::from_fn;
use std::ops::Range;

use crate::header::{Header, Scan};
use crate::index::Index;
use crate::kernels::Kernels;
use crate::lanes::{self, CAPACITY, Ends, Lane, Tally, WALK_STEPS};
use crate::planes::Window;
use crate::stream::Stream;
use crate::tables::Tables;
use crate::{Declined, require};

pub const LANES: usize = 4;

/// A lane with more blocks than this stops, so that its count cannot wrap.
const FULL: usize = CAPACITY - 2 * WALK_STEPS - 1;

/// Bits that a lane walks past the start of the next one, which usually agrees with it by then.
const OVERLAP: usize = 1024;

/// The fewest bits worth a guess, and the most blocks that a lane is expected to cover.
const MIN_SHARE: usize = 1024;
const MAX_SHARE_BLOCKS: usize = 600;

/// The part of a restart interval that has to be walked.
#[derive(Clone)]
struct Task {
    bits: Range<usize>,
    first_block: usize,
    /// The blocks needed, out of those in the interval.
    needed: usize,
    blocks: usize,
}

pub struct Walker<'a, K> {
    pub kernels: K,
    pub tables: &'a Tables,
    pub stream: &'a Stream,
    pub index: &'a mut Index,
}

/// The lane known to be right, and how far its blocks have been indexed.
struct Truth<'a> {
    task: &'a Task,
    lane: Lane,
    /// The errors that the lane met while it was a guess.
    errors: u16,
    indexed: usize,
}

impl<K: Kernels> Walker<'_, K> {
    /// Indexes the blocks of `window`.
    pub fn run(
        &mut self,
        header: &Header,
        scan: &Scan,
        window: &Window,
        ends: &mut [Ends; LANES],
    ) -> Result<(), Declined> {
        let (stream, mcu_blocks) = (self.stream, header.mcu_blocks());
        let intervals =
            window.first_mcu() / scan.interval..window.end_mcu().div_ceil(scan.interval);
        let mut tasks = intervals.filter_map(|interval| {
            let start = interval * scan.interval;
            let end = header.mcus().min(start + scan.interval);
            let needed = window.end_mcu_before(end).checked_sub(start).filter(|&mcus| mcus > 0)?;
            let [first_block, needed, blocks] =
                [start, needed, end - start].map(|mcus| mcus * mcu_blocks);
            Some(Task { bits: stream.interval(interval), first_block, needed, blocks })
        });
        if scan.interval >= header.mcus() || scan.interval * mcu_blocks > FULL {
            return tasks.try_for_each(|task| self.walk_long(&task, ends));
        }
        while let Some(first) = tasks.next() {
            let others: [_; LANES - 1] = from_fn(|_| tasks.next());
            self.walk_short(&first, &others, ends)?;
        }
        Ok(())
    }

    /// Walks a restart interval in each lane, with no need to guess.
    fn walk_short(
        &mut self,
        first: &Task,
        others: &[Option<Task>],
        ends: &mut [Ends; LANES],
    ) -> Result<(), Declined> {
        let tasks = || std::iter::once(first).chain(others.iter().flatten());
        let task_of: [_; LANES] = from_fn(|lane| tasks().nth(lane).unwrap_or(first));
        let mut lanes = task_of.map(|task| Lane::new(task.bits.start));
        self.advance(&mut lanes, ends, |lane, tally| {
            tally.blocks() < task_of[lane].needed && tally.position() <= task_of[lane].bits.end
        });
        for ((task, lane), ends) in tasks().zip(lanes).zip(ends) {
            let mut truth = self.begin(task);
            self.accept(&mut truth, &ends[..lane.tally.blocks()])?;
            require(truth.indexed == task.needed)?;
        }
        Ok(())
    }

    fn walk_long(&mut self, task: &Task, ends: &mut [Ends; LANES]) -> Result<(), Declined> {
        let mut truth = self.begin(task);
        while truth.indexed < task.needed {
            let start = truth.lane.tally.position();
            let bits_left = task.bits.end.checked_sub(start).ok_or(Declined)?;
            let blocks = ((task.needed - truth.indexed) / LANES).min(MAX_SHARE_BLOCKS);
            let share =
                (bits_left as u64 * blocks as u64 / (task.blocks - truth.indexed) as u64) as usize;
            if share < MIN_SHARE {
                let walked = self.advance_alone(&mut truth, &mut ends[0])?;
                self.accept(&mut truth, walked)?;
                continue;
            }
            let mut lanes = from_fn(|lane| Lane::new(start + lane * share));
            lanes[0] = truth.lane.recounted();
            self.advance(&mut lanes, ends, |lane, tally| {
                let stop = task.bits.end.min(start + (lane + 1) * share + OVERLAP);
                tally.position() < stop && tally.blocks() < FULL
            });
            truth.lane = lanes[0];
            self.stitch(&mut truth, &lanes, ends)?;
        }
        Ok(())
    }

    /// Follows the true lane through each guess in turn, indexing the blocks on the way.
    fn stitch(
        &mut self,
        truth: &mut Truth,
        lanes: &[Lane; LANES],
        ends: &mut [Ends; LANES],
    ) -> Result<(), Declined> {
        let period = self.tables.period();
        let [own, guesses @ ..] = ends;
        let mut pending = &own[..lanes[0].tally.blocks()];
        for (&lane, guess) in lanes[1..].iter().zip(&*guesses) {
            let guess = &guess[..lane.tally.blocks()];
            let mut next = 0;
            while next < guess.len() && truth.indexed < truth.task.needed {
                if pending.is_empty() {
                    pending = self.advance_alone(truth, own)?;
                }
                let mut passed =
                    pending.partition_point(|end| end.position() < guess[next].position());
                let mut agreed = false;
                while !agreed && passed < pending.len() && next < guess.len() {
                    let (ours, theirs) = (pending[passed].position(), guess[next].position());
                    agreed = ours == theirs && (truth.indexed + passed) % period == next % period;
                    passed += usize::from(ours <= theirs);
                    next += usize::from(theirs <= ours);
                }
                self.accept(truth, &pending[..passed])?;
                pending = &pending[passed..];
                if agreed {
                    (truth.lane, truth.errors, pending) =
                        (lane, guess[next - 1].errors(), &guess[next..]);
                    break;
                }
            }
        }
        self.accept(truth, pending)
    }

    /// Steps the lanes until none is `busy`. One that is done repeats its next steps meanwhile.
    fn advance(
        &self,
        lanes: &mut [Lane; LANES],
        ends: &mut [Ends; LANES],
        busy: impl Fn(usize, Tally) -> bool,
    ) {
        let mut any = true;
        while std::mem::take(&mut any) {
            let mut moved = *lanes;
            lanes::walk(self.kernels, &self.tables.machines, self.stream.bytes(), &mut moved, ends);
            for (index, (lane, moved)) in lanes.iter_mut().zip(moved).enumerate() {
                if busy(index, lane.tally) {
                    *lane = moved;
                    any |= busy(index, moved.tally);
                }
            }
        }
    }

    /// Takes the true lane a few steps further, and returns the ends of the blocks it passed.
    fn advance_alone<'e>(
        &self,
        truth: &mut Truth,
        ends: &'e mut Ends,
    ) -> Result<&'e [Tally], Declined> {
        require(truth.lane.tally.position() <= truth.task.bits.end)?;
        let mut lanes = [truth.lane.recounted()];
        lanes::walk(
            self.kernels,
            &self.tables.machines,
            self.stream.bytes(),
            &mut lanes,
            std::array::from_mut(ends),
        );
        [truth.lane] = lanes;
        Ok(&ends[..truth.lane.tally.blocks()])
    }

    fn begin<'t>(&mut self, task: &'t Task) -> Truth<'t> {
        self.index.restart(task.first_block, task.bits.start);
        Truth { task, lane: Lane::new(task.bits.start), errors: 0, indexed: 0 }
    }

    /// Checks and indexes the next true blocks, as far as they are needed.
    fn accept(&mut self, truth: &mut Truth, ends: &[Tally]) -> Result<(), Declined> {
        let ends = &ends[..ends.len().min(truth.task.needed - truth.indexed)];
        let Some(last) = ends.last() else { return Ok(()) };
        truth.indexed += ends.len();
        let spare = truth.task.bits.end.checked_sub(last.position()).ok_or(Declined)?;
        require(last.errors() == truth.errors && (spare < 8 || truth.indexed < truth.task.blocks))?;
        self.index.extend(self.kernels, self.tables, self.stream, ends);
        Ok(())
    }
}
