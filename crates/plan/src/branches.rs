//! The ways that records take from each stored source to the batch.
//!
//! A stage after a `mix` or a `concat` is carried out for each input, right after the input's own.
//! So it fuses with them, and a field that it drops is never read.

use std::sync::Arc;

use crate::{
    Error, Pipeline, Plan, Result, Stage, StagePlace,
    sources::Format,
    stages::{Map, Role, SourceField},
};

/// A stored source, and every stage that its records go through.
#[derive(Clone, Debug)]
pub struct Branch {
    /// Names the source in messages. It is empty if the pipeline has no inputs.
    pub label: String,
    /// The source and the stages. Of its ordering, only `batch` is meaningful.
    pub plan: Plan,
}

impl Branch {
    /// Names it in an error, if the pipeline has others.
    pub fn name_in(&self, error: Error) -> Error {
        if self.label.is_empty() { error } else { error.context(&self.label) }
    }
}

/// A pipeline on the way from the outermost to a source.
struct Level<'a> {
    plan: &'a Plan,
    label: String,
    first_id: usize,
    first_branch: usize,
    /// Its place among the inputs of the level before.
    place: usize,
}

impl Plan {
    /// Its branches, in the order of its inputs.
    pub fn branches(&self) -> Vec<Branch> {
        self.try_branches().expect("a plan's branches are checked when it is made")
    }

    /// The number of its branches.
    pub fn branch_count(&self) -> usize {
        self.inputs.iter().map(|input| input.plan.branch_count()).sum::<usize>().max(1)
    }

    pub(crate) fn try_branches(&self) -> Result<Vec<Branch>> {
        if self.inputs.is_empty() {
            return Ok(vec![Branch { label: String::new(), plan: self.clone() }]);
        }
        let root =
            Level { plan: self, label: String::new(), first_id: 0, first_branch: 0, place: 0 };
        let (mut branches, mut next_id) = (Vec::new(), self.stages.len());
        add_branches(&mut vec![root], &mut next_id, &mut branches)?;
        Ok(branches)
    }

    /// The index of the stage with this [id](StagePlace::id) in a branch's plan.
    pub fn index_of(&self, id: usize) -> Option<usize> {
        self.places.iter().position(|place| place.id == id)
    }

    /// A branch's plan, told the stored records of every branch.
    pub fn with_record_counts(mut self, counts: &[u64]) -> Self {
        for (stage, place) in self.stages.iter().zip(&mut self.places) {
            if matches!(stage, Stage::WithIndex(_)) {
                place.first_index = counts[place.counts_after.clone()].iter().sum();
            }
        }
        self
    }

    /// The plan that measures a branch's records for the stage at `index`: the stages that change
    /// them before it, a call of its predicate if it has one, and a [`Stage::Measure`].
    pub fn measuring(&self, index: usize) -> Self {
        let mut plan = Self {
            assets: Arc::clone(&self.assets),
            unpacked_fields: self.unpacked_fields.clone(),
            ..Self::of_source(&self.pipeline, self.source.clone())
        };
        let keeps_cache = self.measures_through_cache(index);
        for (stage, place) in self.stages.iter().zip(&self.places).take(index) {
            let is_kept_cache = keeps_cache && matches!(stage, Stage::Cache(_));
            if stage.role() == Role::Transform || stage.joins_records() || is_kept_cache {
                plan.stages.push(stage.clone());
                plan.places.push(place.clone());
            }
        }
        if let Some(function) = self.stages[index].function() {
            let call = Map {
                function: function.name.to_owned(),
                kwargs: function.kwargs.clone(),
                is_local: function.is_local,
                seed_globals: true,
                takes_rng: false,
            };
            plan.stages.push(Stage::Map(call));
            plan.places.push(self.places[index].clone());
        }
        plan.stages.push(Stage::Measure(Box::new(self.stages[index].clone())));
        plan.places.push(self.places[index].clone());
        plan
    }

    /// Whether measuring for the stage at `index` fills and uses a branch's `cache`. That takes a
    /// cache before the stage, which numbers its records as they reach the stage.
    pub fn measures_through_cache(&self, index: usize) -> bool {
        let Some((cache, _)) = self.cache() else { return false };
        if let Some((pack, _)) = self.packing().filter(|_| self.caches_documents()) {
            return index >= pack;
        }
        let is_balanced = self.stages.iter().any(|stage| matches!(stage, Stage::Balance(_)));
        cache < index && matches!(self.stages[index], Stage::Bucket(_)) && !is_balanced
    }

    /// A branch's source with its [stage to infer](Self::stage_to_infer), as a pipeline of its own.
    pub fn for_inference(&self) -> Result<Self> {
        let Pipeline { source, mut stages } = self.source.to_pipeline();
        for stage in &self.stages[..self.stage_to_infer().map_or(0, |index| index + 1)] {
            if matches!(stage, Stage::Rename(_) | Stage::ParseExample(_)) {
                stages.push(stage.normalized());
            }
        }
        Self::new(Pipeline { source, stages })
    }
}

fn add_branches<'a>(
    levels: &mut Vec<Level<'a>>,
    next_id: &mut usize,
    branches: &mut Vec<Branch>,
) -> Result<()> {
    let (plan, outer_label) =
        levels.last().map(|own| (own.plan, own.label.clone())).expect("a root");
    if plan.inputs.is_empty() {
        branches.push(Branch { label: outer_label, plan: flatten(levels, branches.len())? });
        return Ok(());
    }
    for (place, input) in plan.inputs.iter().enumerate() {
        let separator = if outer_label.is_empty() { "" } else { ", " };
        let label = format!("{outer_label}{separator}{}", input.label);
        let (first_id, first_branch) = (*next_id, branches.len());
        *next_id += input.plan.stages.len();
        levels.push(Level { plan: &input.plan, label, first_id, first_branch, place });
        add_branches(levels, next_id, branches)?;
        levels.pop();
    }
    Ok(())
}

/// The plan of the branch with this `number`, which `levels` lead to.
fn flatten(levels: &[Level], number: usize) -> Result<Plan> {
    let innermost = &levels[levels.len() - 1];
    let mut source = innermost.plan.source.clone();
    source.skip_errors = None;
    let mut branch = Plan::of_source(&Arc::clone(&innermost.plan.pipeline), source);
    branch.arrangement.sequence = levels[0].plan.sequence().clone();
    branch.assets = Arc::clone(&levels[0].plan.assets);
    let mut first_counted = number;
    let mut is_mixed = false;
    for (depth, level) in levels.iter().enumerate().rev() {
        is_mixed |= matches!(level.plan.source.format, Format::Mix(_));
        if !is_mixed {
            first_counted = level.first_branch;
        }
        let place = |index: usize, id: usize| StagePlace {
            number: index,
            // A mistake in a later stage may still be this input's alone.
            label: match depth + 1 == levels.len() {
                true => innermost.label.clone(),
                false => format!("on the records of {}", innermost.label),
            },
            id,
            counts_after: first_counted..number,
            first_index: 0,
        };
        if let Some(name) = level.plan.mix().and_then(|options| options.source.clone()) {
            let field = SourceField { name, place: levels[depth + 1].place as i64 };
            branch.push(Stage::SourceField(field), place(0, usize::MAX))?;
        }
        for (index, stage) in level.plan.stages.iter().enumerate() {
            let place = place(index, level.first_id + index);
            let label = place.label.clone();
            let pushed = branch.push(stage.clone(), place);
            pushed.map_err(|error| error.in_stage(index, stage.kind()).context(label))?;
        }
    }
    Ok(branch)
}
