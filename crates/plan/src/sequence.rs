//! The stages that decide which records come, and in what order: `shuffle`, `take`, `skip`,
//! `repeat` and `batch`.

use std::ops::Range;

use crate::{
    Error, Result,
    stages::{Batch, Shuffle, Skip, Stage, Take},
};

/// The largest batch, in records per rank.
const MAX_BATCH_SIZE: u64 = 1 << 24;

/// What a run of `skip` and `take` stages leaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slice {
    pub skip: u64,
    pub take: Option<u64>,
}

impl Slice {
    /// The length left of `len`, where `None` is endless.
    pub fn len(self, len: Option<u64>) -> Option<u64> {
        let left = len.map_or(u64::MAX, |len| len.saturating_sub(self.skip));
        let kept = left.min(self.take.unwrap_or(u64::MAX));
        (kept < ENDLESS).then_some(kept)
    }

    pub fn is_whole(self) -> bool {
        self == Self::default()
    }
}

/// A `repeat`, and the slice taken of its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Repeat {
    /// `None` is endless.
    pub count: Option<u64>,
    pub slice: Slice,
}

/// A pipeline's ordering stages in a normal form, innermost first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sequence {
    /// The records that each pass covers, in source order.
    pub(crate) subset: Slice,
    pub(crate) shuffle: Option<Shuffle>,
    /// What is kept of each shuffled pass.
    pub(crate) pass: Slice,
    pub(crate) repeats: Vec<Repeat>,
    pub(crate) batching: Option<Batch>,
    /// What is kept of the steps.
    pub(crate) steps: Slice,
    /// A `repeat` after `batch`. Each round ends in a tail of its own.
    pub(crate) rounds: Option<Repeat>,
    /// An input with a small share of a mixture halves its windows this many times.
    pub(crate) halvings: u32,
    /// Whether a `bucket` follows, which has more to choose from in a larger window.
    pub(crate) is_bucketed: bool,
    /// Whether it orders packed rows, which get larger blocks.
    pub(crate) is_packed: bool,
}

/// Where a position lies in the passes over what a [`Sequence`] orders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct InPass {
    /// The pass's number, counted through all epochs.
    pub pass: u64,
    pub position: u64,
    /// The outer positions around it that lie in the same pass.
    pub run: Range<u64>,
}

impl Sequence {
    /// The arguments of `batch`. Without that stage, records come one at a time.
    pub fn batching(&self) -> Option<&Batch> {
        self.batching.as_ref()
    }

    /// Records in one rank's batch.
    pub fn batch_size(&self) -> u64 {
        self.batching().map_or(1, |batching| batching.size)
    }

    /// The pipeline's `shuffle`, if it has one.
    pub fn shuffle(&self) -> Option<Shuffle> {
        self.shuffle
    }

    /// Whether the pipeline shuffles.
    pub fn is_shuffled(&self) -> bool {
        self.shuffle.is_some()
    }

    /// The positions in one round over `records` records, or `None` if there is no end.
    pub fn round_len(&self, records: u64) -> Option<u64> {
        self.lens(records).pop().flatten()
    }

    /// The length of a sliced pass, then of each repeat's sliced output.
    pub(crate) fn lens(&self, records: u64) -> Vec<Option<u64>> {
        let mut len = self.pass.len(self.subset.len((records < ENDLESS).then_some(records)));
        let mut lens = vec![len];
        for repeat in &self.repeats {
            len = repeat.slice.len(repeated(len, repeat.count));
            lens.push(len);
        }
        lens
    }

    /// Follows a position through the slices and repeats. `lens` is [`Self::lens`], and not empty.
    pub(crate) fn locate(&self, lens: &[Option<u64>], epoch: u64, position: u64) -> InPass {
        let mut run = 0..u64::MAX;
        let mut narrow = |offset: u64, len: u64| {
            run.start = run.start.max(position.saturating_sub(offset));
            run.end = run.end.min(position + (len - offset));
        };
        // An endless epoch has no end to carry on from, so each begins one pass later.
        let count_on = |outer: u64, passes: Option<u64>, index: u64| {
            outer.wrapping_mul(passes.unwrap_or(1)).wrapping_add(index)
        };
        let (mut pass, mut offset) = (epoch, position);
        let round_len = lens[lens.len() - 1].unwrap_or(ENDLESS_ROUND);
        if let Some(rounds) = self.rounds {
            pass = count_on(pass, rounds.count, offset / round_len);
        }
        if self.rounds.is_some() || lens[lens.len() - 1].is_some() {
            offset %= round_len;
            narrow(offset, round_len);
        }
        for (index, repeat) in self.repeats.iter().enumerate().rev() {
            offset = offset.wrapping_add(repeat.slice.skip);
            if let Some(len) = lens[index] {
                let passes = lens[index + 1].map(|kept| (repeat.slice.skip + kept).div_ceil(len));
                pass = count_on(pass, passes, offset / len);
                offset %= len;
                narrow(offset, len);
            }
        }
        InPass { pass, position: offset + self.pass.skip + self.subset.skip, run }
    }

    /// Whether it takes or skips any records after a `shuffle` or a `repeat`.
    pub(crate) fn slices_passes(&self) -> bool {
        !self.pass.is_whole() || self.repeats.iter().any(|repeat| !repeat.slice.is_whole())
    }

    /// The stages as text, for states. `shuffle` stands for that stage, if there is one.
    pub(crate) fn describe(&self, shuffle: &str) -> String {
        let slice = |Slice { skip, take }| {
            let skip = if skip > 0 { format!(".skip({skip})") } else { String::new() };
            skip + &take.map(|take| format!(".take({take})")).unwrap_or_default()
        };
        let count = |repeat: &Repeat| repeat.count.map(|n| n.to_string()).unwrap_or_default();
        let mut text = slice(self.subset);
        if self.is_shuffled() {
            text += &format!("{shuffle}{}", slice(self.pass));
        }
        for repeat in &self.repeats {
            text += &format!(".repeat({}){}", count(repeat), slice(repeat.slice));
        }
        if let Some(rounds) = &self.rounds {
            text += &format!(".batch().repeat({})", count(rounds));
        }
        text
    }

    /// Takes in the pipeline's next stage. Those that are no ordering stages change nothing.
    pub(crate) fn add(&mut self, stage: &Stage) -> Result<()> {
        match stage {
            Stage::Shuffle(shuffle) => self.add_shuffle(*shuffle),
            Stage::Batch(batch) => self.add_batch(batch.clone()),
            Stage::Repeat(repeat) => self.add_repeat(repeat.count),
            &Stage::Take(Take { n }) => {
                let slice = self.last_slice();
                slice.take = Some(slice.take.map_or(n, |take| take.min(n)));
                Ok(())
            }
            &Stage::Skip(Skip { n }) => {
                let slice = self.last_slice();
                slice.skip = slice.skip.saturating_add(n);
                slice.take = slice.take.map(|take| take.saturating_sub(n));
                if slice.skip >= ENDLESS / crate::MAX_STAGES as u64 {
                    return Err(Error::pipeline("n must be under 2^54"));
                }
                Ok(())
            }
            _ => {
                debug_assert!(!stage.is_ordering(), "{} needs an arm here", stage.kind());
                Ok(())
            }
        }
    }

    fn last_slice(&mut self) -> &mut Slice {
        match (&mut self.rounds, &self.batching, self.repeats.last_mut(), &self.shuffle) {
            (Some(rounds), ..) => &mut rounds.slice,
            (None, Some(_), ..) => &mut self.steps,
            (None, None, Some(repeat), _) => &mut repeat.slice,
            (None, None, None, Some(_)) => &mut self.pass,
            (None, None, None, None) => &mut self.subset,
        }
    }

    pub(crate) fn add_shuffle(&mut self, shuffle: Shuffle) -> Result<()> {
        let problem = if self.batching.is_some() {
            "it would only reorder whole batches; move it before batch"
        } else if self.shuffle.is_some() {
            "the pipeline shuffles already, and one shuffle mixes both files and records; remove one"
        } else if self.repeats.iter().any(|repeat| !repeat.slice.is_whole()) {
            "it cannot follow a take or skip of repeated records; move it before repeat"
        } else if shuffle.buffer_size == Some(0) || shuffle.block_size == Some(0) {
            "buffer_size and block_size must be at least 1"
        } else if shuffle.interleave == Some(0) {
            "interleave must be at least 1"
        } else if shuffle.block_size > shuffle.buffer_size.or(shuffle.block_size) {
            "block_size cannot exceed buffer_size"
        } else {
            self.shuffle = Some(shuffle);
            return Ok(());
        };
        Err(Error::pipeline(problem))
    }

    fn add_batch(&mut self, batching: Batch) -> Result<()> {
        if self.batching.is_some() {
            return Err(Error::pipeline("the pipeline is batched already; remove one batch"));
        }
        if !(1..=MAX_BATCH_SIZE).contains(&batching.size) {
            return Err(Error::pipeline(format!("size must be from 1 to {MAX_BATCH_SIZE}")));
        }
        self.batching = Some(batching);
        Ok(())
    }

    fn add_repeat(&mut self, count: Option<u64>) -> Result<()> {
        let repeat = Repeat { count, slice: Slice::default() };
        match (&self.batching, &self.rounds) {
            (None, _) => self.repeats.push(repeat),
            (Some(_), None) => self.rounds = Some(repeat),
            (Some(_), Some(_)) => {
                return Err(Error::pipeline("only one repeat may follow batch; merge the two"));
            }
        }
        Ok(())
    }
}

/// The length of `count` repeats of `len`. A length too large to reach counts as endless.
pub(crate) fn repeated(len: Option<u64>, count: Option<u64>) -> Option<u64> {
    if len == Some(0) || count == Some(0) {
        return Some(0);
    }
    len?.checked_mul(count?).filter(|&len| len < ENDLESS)
}

/// Positions stay below this, which leaves room for arithmetic on them.
pub(crate) const ENDLESS: u64 = 1 << 62;

/// Where the next round begins if a round has no end. No training run gets this far.
pub(crate) const ENDLESS_ROUND: u64 = 1 << 42;
