//! Builds a plan's [`Sampler`] from the sizes of its branches.

use std::{collections::BTreeSet, sync::Arc};

use super::{Buckets, Mix, MixChild, Node, Passes, Sampler};
use crate::{
    Error, Manifest, Mixture, Plan, Result, Sequence, Stage,
    draws::derive_from_bytes,
    mixture::MAX_HALVINGS,
    sequence::ENDLESS,
    shuffle_sizes::interleave_for_packed,
    sources::MixOptions,
    stages::{Balance, Shuffle},
    weights::list_quoted,
};

/// The records that one branch's view keeps.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// All of them.
    pub records: u64,
    /// If a `balance` follows: each value of its field, in sorted order, and its records.
    pub classes: Vec<(String, u64)>,
    /// If they are packed rows: their manifest.
    pub packed: Option<Arc<Manifest>>,
}

/// What one input's order is made from.
#[derive(Clone, Debug)]
pub struct InputOrder {
    /// The branch whose records it orders.
    pub branch: usize,
    /// If it has only one of the branch's classes: that one's index in [`Sizes::classes`].
    pub class: Option<usize>,
    /// Its stages.
    pub sequence: Sequence,
    /// Its seed.
    pub seed: u64,
    /// The depth of the pipeline whose `shuffle` gave it a `buffer_size`. Mixtures further out
    /// leave that as it is.
    sized_at: Option<usize>,
}

impl InputOrder {
    /// Its stages as they would be under any weights.
    pub fn unhalved_sequence(&self) -> Sequence {
        Sequence { halvings: 0, ..self.sequence.clone() }
    }
}

/// What a pipeline inherits from those around it.
#[derive(Clone, Copy)]
struct Outer<'a> {
    depth: usize,
    first_branch: usize,
    seed: u64,
    /// The nearest `shuffle`, with the depth of its pipeline.
    shuffle: Option<(Shuffle, usize)>,
    /// The one class to keep.
    class: Option<&'a str>,
}

/// A node, and its positions in an epoch.
struct Built {
    node: Node,
    len: Option<u64>,
}

struct Builder<'a> {
    sizes: &'a [Sizes],
    inputs: Vec<InputOrder>,
    is_bucketed: bool,
}

impl Sampler {
    /// The sampler of a plan whose branches have these sizes, and the inputs that it draws on.
    pub fn new(plan: &Plan, sizes: &[Sizes], seed: u64) -> Result<(Self, Vec<InputOrder>)> {
        let bucket = plan.arrangement.bucket.as_ref();
        let mut builder = Builder { sizes, inputs: Vec::new(), is_bucketed: bucket.is_some() };
        let outer = Outer { depth: 0, first_branch: 0, seed, shuffle: None, class: None };
        let (built, records) = builder.pipeline(plan, outer)?;
        let is_shuffled = builder.inputs.iter().any(|input| input.sequence.is_shuffled());
        let buckets = bucket.and_then(|(index, after)| {
            let Stage::Bucket(bucket) = &plan.stages()[*index] else { return None };
            let (len, seed) = (built.len.unwrap_or(ENDLESS), is_shuffled.then_some(seed));
            Some(Buckets { size: bucket.size, seed, len, after: Passes::new(after, len) })
        });
        Ok((Self { root: built.node, records, buckets }, builder.inputs))
    }
}

impl Builder<'_> {
    /// A pipeline up to its `bucket`, and the records that its sequence orders.
    fn pipeline(&mut self, plan: &Plan, mut outer: Outer) -> Result<(Built, u64)> {
        let sequence = &plan.arrangement.sequence;
        if let Some(shuffle) = sequence.shuffle {
            outer.shuffle = Some((shuffle, outer.depth));
        }
        let inner = match plan.arrangement.balance.map(|index| (index, &plan.stages()[index])) {
            Some((index, Stage::Balance(balance))) => self
                .balance(plan, balance, outer)
                .map_err(|error| plan.stage_error(index, error))?,
            _ if plan.inputs().is_empty() => return Ok(self.input(sequence.clone(), outer)),
            _ => self.source(plan, outer)?,
        };
        let records = inner.len.unwrap_or(ENDLESS);
        let passes = Passes::new(sequence, records);
        let len = passes.len();
        Ok((Built { len, node: Node::Repeat(passes.into(), inner.node.into()) }, records))
    }

    /// What a pipeline's source gives, after its views.
    fn source(&mut self, plan: &Plan, outer: Outer) -> Result<Built> {
        if plan.inputs().is_empty() {
            return Ok(self.input(Sequence::default(), outer).0);
        }
        let (mut children, mut first_branch) = (Vec::new(), outer.first_branch);
        for input in plan.inputs() {
            let seed = derive_from_bytes(outer.seed, format!("/{}", input.name).as_bytes());
            let own = Outer { depth: outer.depth + 1, first_branch, seed, ..outer };
            let first_input = self.inputs.len();
            let built =
                self.pipeline(&input.plan, own).map_err(|error| error.context(&input.label))?;
            children.push((built.0, first_input..self.inputs.len()));
            first_branch += input.plan.branch_count();
        }
        let combined = match plan.mix() {
            Some(options) => self.mix(plan, options, children, outer.depth),
            None => self.concat(plan, children, outer),
        };
        combined.map_err(|error| error.context(plan.source().format.kind()))
    }

    fn input(&mut self, mut sequence: Sequence, outer: Outer) -> (Built, u64) {
        let sizes = &self.sizes[outer.first_branch];
        let class = match outer.class {
            None => None,
            Some(name) => match sizes.classes.binary_search_by(|(own, _)| own.as_str().cmp(name)) {
                Ok(class) => Some(class),
                Err(_) => return (Built { node: Node::Concat(Vec::new()), len: Some(0) }, 0),
            },
        };
        let records = class.map_or(sizes.records, |class| sizes.classes[class].1);
        sequence.shuffle = outer.shuffle.map(|(shuffle, _)| shuffle);
        sequence.is_bucketed = self.is_bucketed;
        sequence.is_packed = sizes.packed.is_some();
        if let Some((shuffle, manifest)) = sequence.shuffle.as_mut().zip(sizes.packed.as_ref()) {
            shuffle.interleave = shuffle.interleave.or(interleave_for_packed(manifest));
        }
        let sized = outer.shuffle.filter(|(shuffle, _)| shuffle.buffer_size.is_some());
        let built =
            Built { node: Node::Input(self.inputs.len() as u32), len: sequence.round_len(records) };
        let (branch, seed, sized_at) =
            (outer.first_branch, outer.seed, sized.map(|(_, depth)| depth));
        self.inputs.push(InputOrder { branch, class, sequence, seed, sized_at });
        (built, records)
    }

    fn concat(&mut self, plan: &Plan, children: Vec<Child>, outer: Outer) -> Result<Built> {
        let mut lens = Vec::new();
        for (input, (child, _)) in plan.inputs().iter().zip(&children) {
            let endless = || {
                Error::pipeline(format!(
                    "{} has no end; repeat the result, or use mix",
                    input.label
                ))
            };
            lens.push(child.len.ok_or_else(endless)?);
        }
        let len = lens.iter().try_fold(0_u64, |sum, &len| sum.checked_add(len));
        let len =
            len.filter(|&len| len < ENDLESS).ok_or_else(|| Error::pipeline("it is too long"))?;
        if outer.shuffle.is_some() && len > 0 {
            let mixture = Mixture::of_counts(&lens);
            return Ok(self.mixture(mixture, String::new(), len, children, outer.depth));
        }
        let (mut nodes, mut start) = (Vec::new(), 0);
        for ((child, _), len) in children.into_iter().zip(lens).filter(|(_, len)| *len > 0) {
            nodes.push((start, child.node));
            start += len;
        }
        Ok(Built { node: Node::Concat(nodes), len: Some(len) })
    }

    fn mix(
        &mut self,
        plan: &Plan,
        options: &MixOptions,
        children: Vec<Child>,
        depth: usize,
    ) -> Result<Built> {
        let names: Vec<_> = plan.inputs().iter().map(|input| input.name.as_str()).collect();
        let mixture = options.mixture(&names);
        let lens: Vec<_> = children.iter().map(|(child, _)| child.len).collect();
        for (index, input) in plan.inputs().iter().enumerate() {
            if lens[index] == Some(0) && mixture.greatest_share(index) > 0.0 {
                let label = &input.label;
                return Err(Error::pipeline(format!(
                    "{label} has no records; remove it, or give it a weight of 0"
                )));
            }
        }
        let len =
            options.length.or_else(|| mixture.longest_without_repeats(&lens)).unwrap_or(ENDLESS);
        let resumed = &options.resumed;
        let mut mixed = Vec::new();
        for (index, (Built { node, len }, inputs)) in children.into_iter().enumerate() {
            let pinned = resumed.halvings.get(names[index]).copied();
            self.halve(inputs, pinned.unwrap_or(mixture.halvings(index)), depth);
            mixed.push(MixChild {
                node,
                len,
                cursor: resumed.cursors.get(names[index]).copied().unwrap_or(0),
            });
        }
        let description = crate::digest(&(&names, &options.weights, resumed));
        let mix = Mix { mixture, len, trained: resumed.trained, children: mixed, description };
        Ok(Built { node: Node::Mix(mix), len: Some(len).filter(|&len| len < ENDLESS) })
    }

    fn balance(&mut self, plan: &Plan, balance: &Balance, outer: Outer) -> Result<Built> {
        let branches = &self.sizes[outer.first_branch..][..plan.branch_count()];
        let names = branches.iter().flat_map(|sizes| &sizes.classes).map(|(name, _)| name.as_str());
        let names = Vec::from_iter(BTreeSet::from_iter(names));
        let weights = class_weights(balance, &names)?;
        let (mut children, mut len) = (Vec::new(), 0_u64);
        for name in &names {
            let seed = derive_from_bytes(outer.seed, format!("={name}").as_bytes());
            let first_input = self.inputs.len();
            let child = self.source(plan, Outer { seed, class: Some(name), ..outer })?;
            len = len.saturating_add(child.len.unwrap_or(ENDLESS)).min(ENDLESS);
            children.push((child, first_input..self.inputs.len()));
        }
        if len == 0 {
            return Ok(Built { node: Node::Concat(Vec::new()), len: Some(0) });
        }
        let description = crate::digest(&(&balance.field, &names, &weights));
        Ok(self.mixture(
            Mixture::of_weights([(0, weights)]),
            description,
            len,
            children,
            outer.depth,
        ))
    }

    /// A mixture that cannot be resumed under other weights.
    fn mixture(
        &mut self,
        mixture: Mixture,
        description: String,
        len: u64,
        children: Vec<Child>,
        depth: usize,
    ) -> Built {
        let mut mixed = Vec::new();
        for (index, (Built { node, len }, inputs)) in children.into_iter().enumerate() {
            self.halve(inputs, mixture.halvings(index), depth);
            mixed.push(MixChild { node, len, cursor: 0 });
        }
        let mix = Mix { mixture, len, trained: 0, children: mixed, description };
        Built { node: Node::Mix(mix), len: Some(len) }
    }

    /// Halves the windows of some inputs on behalf of a mixture at `depth`.
    fn halve(&mut self, inputs: std::ops::Range<usize>, halvings: u32, depth: usize) {
        for input in &mut self.inputs[inputs] {
            if input.sized_at.is_none_or(|sized_at| sized_at <= depth) {
                input.sequence.halvings =
                    input.sequence.halvings.saturating_add(halvings).min(MAX_HALVINGS);
            }
        }
    }
}

/// A child of a mixture or a concat, and its range of the inputs.
type Child = (Built, std::ops::Range<usize>);

/// The weight of each of the classes with these sorted `names`.
fn class_weights(balance: &Balance, names: &[&str]) -> Result<Vec<f64>> {
    let Some(weights) = &balance.weights else { return Ok(vec![1.0; names.len()]) };
    let field = &balance.field;
    let is_absent = |(name, weight): &(&String, &f64)| {
        **weight > 0.0 && names.binary_search(&name.as_str()).is_err()
    };
    if let Some((name, _)) = weights.iter().find(is_absent) {
        return Err(Error::pipeline(format!(
            "there is a weight for {name:?}, but the values of {field:?} are {}",
            list_quoted(names)
        )));
    }
    let unweighted: Vec<_> = names.iter().filter(|name| !weights.contains_key(**name)).collect();
    if !unweighted.is_empty() {
        return Err(Error::pipeline(format!(
            "{field:?} has values with no weight: {}; give each one, or 0",
            list_quoted(&unweighted)
        )));
    }
    Ok(names.iter().map(|name| weights[*name]).collect())
}
