//! Which positions each rank gets at each step.
//!
//! A step depends only on where it starts, so a position is all that a checkpoint needs, and it
//! means the same under any rank count or batch size.

use std::ops::Range;

use crate::{
    Error, Result, Sequence,
    sequence::{ENDLESS, ENDLESS_ROUND, Slice},
};

/// The most ranks in one job.
const MAX_WORLD_SIZE: u64 = 1 << 20;

/// One rank among all that share an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// This rank, from 0.
    pub rank: u64,
    /// The number of ranks.
    pub world_size: u64,
}

impl Layout {
    /// A rank, checked against the number of ranks.
    pub fn new(rank: u64, world_size: u64) -> Result<Self> {
        if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
            return Err(Error::pipeline(format!("world_size must be from 1 to {MAX_WORLD_SIZE}")));
        }
        if rank >= world_size {
            return Err(Error::pipeline(format!(
                "rank {rank} is outside a world_size of {world_size}; ranks count from 0"
            )));
        }
        Ok(Self { rank, world_size })
    }
}

/// Consecutive positions of one epoch: the name of a batch or a split.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Span {
    /// The epoch.
    pub epoch: u64,
    /// The first position.
    pub start: u64,
    /// The position after the last.
    pub end: u64,
}

impl Span {
    /// A span from outside, checked so that arithmetic on it cannot overflow.
    pub fn new(epoch: u64, start: u64, end: u64) -> Result<Self> {
        if start > end || end > ENDLESS {
            return Err(Error::pipeline(format!("{start}..{end} is not a range of positions")));
        }
        Ok(Self { epoch, start, end })
    }

    /// The number of positions.
    pub fn len(self) -> u64 {
        self.end - self.start
    }

    /// Whether it has no positions.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }
}

/// A point between two steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Cursor {
    /// The epoch.
    pub epoch: u64,
    /// Every earlier position is in an earlier step.
    pub position: u64,
}

impl Cursor {
    /// The beginning of an epoch.
    pub fn start_of(epoch: u64) -> Self {
        Self { epoch, position: 0 }
    }
}

/// Cuts every epoch into steps, and gives one rank its slice of each.
#[derive(Clone, Debug)]
pub struct Schedule {
    layout: Layout,
    size: u64,
    drop_remainder: bool,
    /// How far apart the rounds of a `repeat` after `batch` begin.
    stride: u64,
    /// The positions kept of the first round.
    round: Range<u64>,
    /// The positions kept of all rounds. It ends at `ENDLESS` if the epoch has no end.
    epoch: Range<u64>,
}

impl Schedule {
    /// The steps of a pipeline over a data set of `records` records.
    pub fn new(sequence: &Sequence, records: u64, layout: Layout) -> Self {
        let len = sequence.round_len(records).unwrap_or(ENDLESS);
        let mut schedule = Self {
            layout,
            size: sequence.batch_size(),
            drop_remainder: sequence.batching().is_some_and(|batching| batching.drop_remainder),
            stride: ENDLESS,
            round: 0..len,
            epoch: 0..len,
        };
        schedule.round = schedule.slice(sequence.steps);
        schedule.epoch = schedule.round.clone();
        if let Some(rounds) = sequence.rounds
            && schedule.round.end < ENDLESS
        {
            schedule.stride = if len == ENDLESS { ENDLESS_ROUND } else { len.max(1) };
            let count = if schedule.len() == Some(0) { Some(0) } else { rounds.count };
            let end = count.and_then(|count| count.checked_mul(schedule.stride));
            schedule.epoch = 0..end.map_or(ENDLESS, |end| end.min(ENDLESS));
            schedule.epoch = schedule.slice(rounds.slice);
        }
        schedule
    }

    /// The rank whose batches these are.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The most records in a batch.
    pub fn batch_size(&self) -> u64 {
        self.size
    }

    /// The steps in a whole epoch, or `None` if it has no end.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> Option<u64> {
        self.remaining(0)
    }

    /// The steps from `position` on, or `None` if the epoch has no end.
    pub fn remaining(&self, position: u64) -> Option<u64> {
        if self.epoch.end == ENDLESS {
            return None;
        }
        let position = position.max(self.epoch.start);
        if position >= self.epoch.end {
            return Some(0);
        }
        let (first, last) = (position / self.stride, (self.epoch.end - 1) / self.stride);
        let steps = |round| self.steps_in(&self.stretch(round, position));
        let between = (last - first).saturating_sub(1) * self.steps_in(&self.round);
        Some(steps(first) + between + if last > first { steps(last) } else { 0 })
    }

    /// The rank's batch in the step after `cursor`, and the cursor after that step. `None` at the
    /// end of the epoch.
    pub fn next(&self, cursor: Cursor) -> Option<(Span, Cursor)> {
        let position = cursor.position.max(self.epoch.start).min(self.epoch.end);
        let rounds = [position / self.stride, position / self.stride + 1].into_iter();
        let mut stretches = rounds.map(|round| self.stretch(round, position));
        let stretch = stretches.find(|stretch| self.steps_in(stretch) > 0)?;
        let end = self.step_start(&stretch, 1);
        let Layout { rank, world_size } = self.layout;
        let (each, extra) =
            ((end - stretch.start) / world_size, (end - stretch.start) % world_size);
        let bound = |rank: u64| stretch.start + rank * each + rank.min(extra);
        let span = Span { epoch: cursor.epoch, start: bound(rank), end: bound(rank + 1) };
        Some((span, Cursor { position: end, ..cursor }))
    }

    /// The rank's batch in the first epoch's step of this number, if there is such a step.
    pub fn nth(&self, step: u64) -> Option<Span> {
        // `slice` counts steps from the first round, even if the epoch begins later.
        let (rounds, position) = (self.epoch.start / self.stride, self.epoch.start % self.stride);
        let into_round = self.round.start..position.max(self.round.start);
        let before = rounds * self.steps_in(&self.round) + self.steps_in(&into_round);
        let position = self.slice(Slice { skip: step.saturating_add(before), take: None }).start;
        self.next(Cursor { epoch: 0, position }).map(|(span, _)| span)
    }

    /// The positions of all steps from the one after `position` to the last of its round.
    pub fn stretch_from(&self, position: u64) -> Option<Range<u64>> {
        let position = position.max(self.epoch.start).min(self.epoch.end);
        let rounds = [position / self.stride, position / self.stride + 1].into_iter();
        let mut stretches = rounds.map(|round| self.stretch(round, position));
        let stretch = stretches.find(|stretch| self.steps_in(stretch) > 0)?;
        Some(stretch.start..self.step_start(&stretch, u64::MAX))
    }

    /// What is left of a round from `position` on.
    fn stretch(&self, round: u64, position: u64) -> Range<u64> {
        let base = round * self.stride;
        let start = (base + self.round.start).max(position);
        start..(base + self.round.end).min(self.epoch.end).max(start)
    }

    fn steps_in(&self, stretch: &Range<u64>) -> u64 {
        let (len, step) = (stretch.end - stretch.start, self.size * self.layout.world_size);
        if self.drop_remainder { len / step } else { len.div_ceil(step) }
    }

    /// Where a stretch's `number`-th step starts, or where its last one ends.
    fn step_start(&self, stretch: &Range<u64>, number: u64) -> u64 {
        let ranks = self.layout.world_size;
        let start = stretch.start + number.min(self.steps_in(stretch)) * self.size * ranks;
        let left = stretch.end.saturating_sub(start);
        // A tail with less than a record for each rank borrows from the step before it.
        let borrows = (1..ranks).contains(&left) && number > 0 && self.size > 1;
        if borrows && !self.drop_remainder { stretch.end - ranks } else { start.min(stretch.end) }
    }

    /// The positions of a slice of the epoch's steps.
    fn slice(&self, slice: Slice) -> Range<u64> {
        let per_round = self.steps_in(&self.round).max(1);
        let start = |step: u64| {
            let base = (step / per_round).saturating_mul(self.stride);
            base.saturating_add(self.step_start(&self.round, step % per_round)).min(self.epoch.end)
        };
        let end = slice.take.map(|take| start(slice.skip.saturating_add(take)));
        start(slice.skip)..end.unwrap_or(self.epoch.end)
    }
}
