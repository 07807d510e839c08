//! Which input fills each position of a pipeline, and with which position of its own order.
//!
//! `concat` lays its inputs end to end, and `mix` deals positions to them. A shuffled `concat` is a
//! mixture whose weights are its inputs' lengths, and `balance` is a mixture of a field's values.

mod build;

use std::ops::Range;

pub use self::build::{InputOrder, Sizes};
use crate::{Mixture, Sequence, Span, buckets, digest, sequence::ENDLESS};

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
                let child = &mix.children[index];
                // It is negative only for a position before the one that the run was resumed at.
                let cursor = (given as i64).saturating_add(child.cursor);
                match child.len {
                    Some(len) => {
                        let len = len as i64;
                        child
                            .node
                            .locate(cursor.div_euclid(len) as u64, cursor.rem_euclid(len) as u64)
                    }
                    None => {
                        let epoch = if mix.len == ENDLESS { epoch } else { 0 };
                        child.node.locate(epoch, cursor as u64 % ENDLESS)
                    }
                }
            }
            Self::Repeat(passes, child) => {
                let within = passes.locate(epoch, position);
                child.locate(within.pass, within.position)
            }
        }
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
