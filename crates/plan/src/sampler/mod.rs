//! Which input fills each position of a pipeline, and with which position of its own order.
//!
//! `concat` lays its inputs end to end, and `mix` deals positions to them. A shuffled `concat` is a
//! mixture whose weights are its inputs' lengths, and `balance` is a mixture of a field's values.

mod build;

use std::ops::Range;

pub use self::build::{InputOrder, Sizes};
use crate::{
    Mixture, Sequence, Span, buckets, digest,
    runs::{cut_run, take_rows},
    sequence::ENDLESS,
};

/// A position in one input's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InputPosition {
    /// The input's number.
    pub input: u32,
    /// Its own epoch, which counts its passes.
    pub epoch: u64,
    /// The position.
    pub position: u64,
}

/// Consecutive positions of one input: the first, and each one's row in its span.
pub type InputRun = (InputPosition, Vec<u32>);

/// Maps a pipeline's positions to those of its inputs.
#[derive(Debug)]
pub struct Sampler {
    root: Node,
    /// The records that the outermost pipeline's sequence orders.
    records: u64,
    buckets: Option<Buckets>,
}

/// A pipeline's `bucket`, which reorders the positions of `root` within *pools*.
#[derive(Debug)]
pub struct Buckets {
    size: u64,
    /// `None` if nothing is shuffled.
    seed: Option<u64>,
    /// The positions that are reordered in an epoch, or [`ENDLESS`].
    len: u64,
    after: Passes,
}

/// A sequence over something of a given length.
#[derive(Debug)]
pub(crate) struct Passes {
    sequence: Sequence,
    lens: Vec<Option<u64>>,
}

impl Passes {
    pub(crate) fn new(sequence: &Sequence, records: u64) -> Self {
        Self { lens: sequence.lens(records), sequence: sequence.clone() }
    }

    /// `None` if it has no end.
    fn len(&self) -> Option<u64> {
        self.lens[self.lens.len() - 1]
    }

    pub(crate) fn locate(&self, epoch: u64, position: u64) -> crate::sequence::InPass {
        self.sequence.locate(&self.lens, epoch, position)
    }
}

#[derive(Debug)]
enum Node {
    /// An input, whose order has its sequence.
    Input(u32),
    /// Each child that has records, after the position of its first.
    Concat(Vec<(u64, Node)>),
    Mix(Mix),
    Repeat(Box<Passes>, Box<Node>),
}

#[derive(Debug)]
struct Mix {
    mixture: Mixture,
    /// The positions in an epoch, or [`ENDLESS`].
    len: u64,
    /// See [`Resumed`](crate::Resumed).
    trained: i64,
    children: Vec<MixChild>,
    /// Its weights as text, for states.
    description: String,
}

#[derive(Debug)]
struct MixChild {
    node: Node,
    len: Option<u64>,
    /// See [`Resumed`](crate::Resumed).
    cursor: i64,
}

/// How many records a mixture of this length has given before a position of a pass over it.
pub(crate) fn trained_before(len: u64, pass: u64, position: u64, resumed: i64) -> u64 {
    let earlier = if len == ENDLESS { 0 } else { pass.wrapping_mul(len) };
    earlier.wrapping_add(position).wrapping_add_signed(resumed) % ENDLESS
}

impl Mix {
    /// A child's own epoch and position once it has `given` this many, and its positions left there.
    fn locate_in_child(&self, epoch: u64, index: usize, given: u64) -> (u64, u64, u64) {
        let child = &self.children[index];
        // It is negative only for a position before the one that the run was resumed at.
        let cursor = (given as i64).saturating_add(child.cursor);
        let (epoch, position) = match child.len.map(|len| len as i64) {
            Some(len) => (cursor.div_euclid(len) as u64, cursor.rem_euclid(len) as u64),
            None => (if self.len == ENDLESS { epoch } else { 0 }, cursor as u64 % ENDLESS),
        };
        (epoch, position, child.len.unwrap_or(ENDLESS) - position)
    }
}

impl Node {
    fn locate(&self, epoch: u64, position: u64) -> InputPosition {
        match self {
            Self::Input(input) => InputPosition { input: *input, epoch, position },
            Self::Concat(children) => {
                let index = children.partition_point(|(start, _)| *start <= position) - 1;
                let (start, child) = &children[index];
                child.locate(epoch, position - start)
            }
            Self::Mix(mix) => {
                let trained = trained_before(mix.len, epoch, position, mix.trained);
                let (index, given) = mix.mixture.locate(trained);
                let (epoch, position, _) = mix.locate_in_child(epoch, index, given);
                mix.children[index].node.locate(epoch, position)
            }
            Self::Repeat(passes, child) => {
                let within = passes.locate(epoch, position);
                child.locate(within.pass, within.position)
            }
        }
    }

    /// As [`Self::locate`], for the positions from `first` on, one for each of `rows`.
    fn locate_run(&self, epoch: u64, first: u64, rows: Vec<u32>, runs: &mut Vec<InputRun>) {
        cut_run(first, rows, |position, rows| match self {
            Self::Input(input) => {
                runs.push((InputPosition { input: *input, epoch, position }, std::mem::take(rows)));
            }
            Self::Concat(children) => {
                let index = children.partition_point(|(start, _)| *start <= position) - 1;
                let left = children.get(index + 1).map_or(u64::MAX, |(next, _)| next - position);
                let (start, child) = &children[index];
                child.locate_run(epoch, position - start, take_rows(rows, left), runs);
            }
            Self::Mix(mix) => {
                let trained = trained_before(mix.len, epoch, position, mix.trained);
                let rows = take_rows(rows, ENDLESS - trained);
                mix.mixture.locate_run(trained, rows, &mut |index, given, rows| {
                    cut_run(given, rows, |given, rows| {
                        let (epoch, position, left) = mix.locate_in_child(epoch, index, given);
                        let child = &mix.children[index].node;
                        child.locate_run(epoch, position, take_rows(rows, left), runs);
                    });
                });
            }
            Self::Repeat(passes, child) => {
                let within = passes.locate(epoch, position);
                let rows = take_rows(rows, within.run.end.saturating_sub(position).max(1));
                child.locate_run(within.pass, within.position, rows, runs);
            }
        });
    }

    /// The most of something that the inputs need at one time, given what each needs.
    fn need(&self, of_input: &dyn Fn(u32) -> u64) -> u64 {
        match self {
            Self::Input(input) => of_input(*input),
            Self::Concat(children) => {
                children.iter().map(|(_, child)| child.need(of_input)).max().unwrap_or(0)
            }
            Self::Mix(mix) => mix.children.iter().map(|child| child.node.need(of_input)).sum(),
            Self::Repeat(_, child) => child.need(of_input),
        }
    }

    /// A name for all that decides its order, given one for each input's.
    fn digest(&self, of_input: &dyn Fn(u32) -> String) -> String {
        match self {
            Self::Input(input) => of_input(*input),
            Self::Concat(children) => digest(
                &children.iter().map(|(_, child)| child.digest(of_input)).collect::<Vec<_>>(),
            ),
            Self::Mix(mix) => {
                let children = mix.children.iter().map(|child| child.node.digest(of_input));
                digest(&(&mix.description, mix.len, children.collect::<Vec<_>>()))
            }
            Self::Repeat(passes, child) => {
                digest(&(passes.sequence.describe(".shuffle()"), child.digest(of_input)))
            }
        }
    }

    /// Adds how many of `positions` positions each input fills, about.
    fn add_counts(&self, positions: f64, lens: &[Option<u64>], counts: &mut [f64]) {
        match self {
            Self::Input(input) => counts[*input as usize] += positions,
            Self::Concat(children) => {
                let len = |child: &Node| child.len(lens).unwrap_or(0) as f64;
                let sum: f64 = children.iter().map(|(_, child)| len(child)).sum();
                for (_, child) in children {
                    child.add_counts(positions * len(child) / sum, lens, counts);
                }
            }
            Self::Mix(mix) => {
                let first = trained_before(mix.len, 0, 0, mix.trained);
                let len = mix.len.min(ENDLESS - first).max(1);
                let (before, after) =
                    (mix.mixture.given_before(first), mix.mixture.given_before(first + len));
                for (index, child) in mix.children.iter().enumerate() {
                    let share = (after[index] - before[index]) as f64 / len as f64;
                    child.node.add_counts(positions * share, lens, counts);
                }
            }
            Self::Repeat(_, child) => child.add_counts(positions, lens, counts),
        }
    }

    /// Its positions in an epoch, given each input's.
    fn len(&self, lens: &[Option<u64>]) -> Option<u64> {
        match self {
            Self::Input(input) => lens[*input as usize],
            Self::Concat(children) => children.iter().map(|(_, child)| child.len(lens)).sum(),
            Self::Mix(mix) => Some(mix.len).filter(|&len| len < ENDLESS),
            Self::Repeat(passes, _) => passes.len(),
        }
    }
}

impl Sampler {
    /// Whether its positions, before any `bucket`, are simply those of input 0.
    pub fn has_one_order(&self) -> bool {
        matches!(self.root, Node::Input(_))
    }

    /// The records that [`Plan::sequence`](crate::Plan::sequence) orders, as a schedule needs them.
    pub fn records(&self) -> u64 {
        self.buckets.as_ref().map_or(self.records, |buckets| buckets.len)
    }

    /// Whether one pass over its source has an end.
    pub fn has_end(&self) -> bool {
        self.records < ENDLESS
    }

    /// Its `bucket`. [`Self::locate`] takes positions from before that.
    pub fn buckets(&self) -> Option<&Buckets> {
        self.buckets.as_ref()
    }

    /// The input and its position that fill a position.
    #[inline]
    pub fn locate(&self, epoch: u64, position: u64) -> InputPosition {
        self.root.locate(epoch, position)
    }

    /// The runs of the inputs' positions that fill a span. Each input's come in their order.
    pub fn locate_span(&self, span: Span) -> Vec<InputRun> {
        let mut runs = Vec::new();
        self.root.locate_run(span.epoch, span.start, (0..span.len() as u32).collect(), &mut runs);
        runs
    }

    /// The positions around this one that lie in one pass over the combined inputs.
    pub fn pass_around(&self, epoch: u64, position: u64) -> Range<u64> {
        match &self.root {
            Node::Repeat(passes, _) => passes.locate(epoch, position).run,
            _ => 0..ENDLESS,
        }
    }

    /// The most of something, such as memory, that the inputs need at one time.
    pub fn need(&self, of_input: impl Fn(u32) -> u64) -> u64 {
        self.root.need(&of_input)
    }

    /// A name for all that decides its order before any `bucket`, given one for each input's.
    pub fn digest(&self, of_input: impl Fn(u32) -> String) -> String {
        self.root.digest(&of_input)
    }

    /// If the outermost pipeline is a `mix`: its length, and the digest of each of its inputs.
    pub fn mixed_digests(&self, of_input: impl Fn(u32) -> String) -> Option<(u64, Vec<String>)> {
        let Node::Repeat(_, inner) = &self.root else { return None };
        let Node::Mix(mix) = &**inner else { return None };
        Some((mix.len, mix.children.iter().map(|child| child.node.digest(&of_input)).collect()))
    }

    /// About how many positions each input fills in the first epoch, or in one pass of an endless
    /// one. `lens` has the length of each input's own epoch.
    pub fn counts(&self, lens: &[Option<u64>]) -> Vec<f64> {
        let mut counts = vec![0.0; lens.len()];
        self.root.add_counts(self.root.len(lens).unwrap_or(self.records) as f64, lens, &mut counts);
        counts
    }
}

impl Buckets {
    /// The epoch and the position, from before `bucket`, whose pool a position takes its record from.
    /// Its record is the one that [`Self::arrange`] puts there.
    pub fn locate(&self, epoch: u64, position: u64) -> (u64, u64) {
        let within = self.after.locate(epoch, position);
        (within.pass, within.position)
    }

    /// Whether no `skip` or `repeat` after it moves positions.
    pub fn keeps_positions(&self) -> bool {
        let after = &self.after.sequence;
        after.subset.skip == 0 && after.repeats.is_empty() && after.rounds.is_none()
    }

    /// The positions in a run.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// A pool's positions, counted from its start, in their new order. `lengths` has one for each.
    pub fn arrange(&self, pool: Span, lengths: &[f32]) -> Vec<u32> {
        buckets::arrange(pool, self.size, lengths, self.seed)
    }
}

/// The pool around `position`: as much of `within` as lies in one cell of a grid of `pool_len`.
pub fn pool_around(position: u64, within: Range<u64>, pool_len: u64) -> Range<u64> {
    let start = position - position % pool_len;
    start.max(within.start)..(start + pool_len).min(within.end)
}
