//! Walks a pipeline's stages, checking each against the fields that reach it.

use std::ops::Range;

use forebay_plan::{
    Error, Plan, Result, Schema, Stage, sources::DatasetOptions, stages::ImageMode,
};

use crate::{
    Load, Map,
    batch::Batcher,
    context::StageRef,
    op::Op,
    scope::{Scope, distinct},
    stages::{self, decode_image::DecodeUnchanged, pack_sequences, sliding_window},
    token_fields::LOSS_MASK,
};

/// Finds a plan's mistakes, with no IO.
///
/// The values of arguments are always checked. Fields and types are checked as far as `source` and
/// the stages themselves tell them.
pub fn check(plan: &Plan, source: Option<&Schema>) -> Result<()> {
    Checked::new(plan, source).map(drop)
}

/// [`check`], for a source of which only the fields' names are certain.
pub fn check_names(plan: &Plan, source: &Schema) -> Result<()> {
    let mut scope = Scope::new(Some(source));
    for (_, known) in &mut scope.fields {
        *known = None;
    }
    Checked::from_scope(plan, scope).map(drop)
}

/// Whether only measuring can tell the plan's fields, as `pack_sequences` gets lists that may not be
/// as long as its own.
pub fn fields_need_measuring(plan: &Plan, source: &Schema) -> Result<bool> {
    let Some((_, pack)) = plan.packing() else { return Ok(false) };
    let sections = Checked::new(plan, Some(source))?.sections;
    let mut joined = sections.iter().filter(|section| matches!(section.end, End::Join));
    Ok(joined
        .any(|section| section.exit.names().any(|name| name != pack.field && name != LOSS_MASK)))
}

/// A pipeline without mistakes.
pub(crate) struct Checked {
    /// One of them ends in [`End::Collate`].
    pub sections: Vec<Walked>,
    /// The fields of a finished batch, unless Python decides them.
    pub collated: Scope,
    pub batcher: Batcher,
}

/// Stages that the planner may rewrite together.
pub(crate) struct Walked {
    pub stages: Range<usize>,
    pub entry: Scope,
    pub nodes: Vec<Node>,
    pub exit: Scope,
    pub end: End,
}

/// What follows a section.
pub(crate) enum End {
    Map(Map),
    Load(Load),
    Decode(DecodeUnchanged),
    Cache,
    /// `sliding_window` or `pack_sequences` joins records.
    Join,
    /// Parts are joined into a batch.
    Collate,
    /// Nothing, after stages that take whole batches.
    Last,
}

/// One per-record stage.
pub(crate) struct Node {
    pub origin: StageRef,
    pub op: Op,
    /// Whether every field that it works on comes out with a shape that is known beforehand.
    pub fixed: bool,
}

impl Checked {
    pub fn new(plan: &Plan, source: Option<&Schema>) -> Result<Self> {
        Self::from_scope(plan, Scope::new(source))
    }

    fn from_scope(plan: &Plan, mut scope: Scope) -> Result<Self> {
        if let Some(dataset) = plan.source().dataset() {
            check_dataset(dataset).map_err(|error| error.context(DatasetOptions::KIND))?;
        }
        let mut batcher = Batcher::new(plan);
        let mut collated = Scope::default();
        let (mut sections, mut start) = (Vec::new(), 0);
        for (stop, end) in section_ends(plan) {
            let entry = scope.clone();
            let nodes = walk(plan, start..stop, &mut scope)?;
            let in_stage = |error| plan.stage_error(stop, error);
            if let (End::Join, Some((_, pack))) = (&end, plan.packing()) {
                pack_sequences::keep_lists(pack, &mut scope).map_err(in_stage)?;
            }
            let exit = scope.clone();
            match &end {
                End::Map(_) => scope = Scope::new(None),
                End::Load(load) => load.check(&mut scope).map_err(in_stage)?,
                End::Decode(decode) => decode.check(plan, &mut scope)?,
                End::Collate => {
                    batcher.has_labels =
                        plan.stages()[..stop].iter().any(|own| matches!(own, Stage::CausalLm(_)));
                    batcher.pad = std::mem::take(&mut scope.pad);
                    collated = batcher.check_in(plan, &scope)?;
                    scope = collated.clone();
                    scope.fields.retain(|(name, _)| Some(name) != batcher.mask.as_ref());
                }
                End::Join => match &plan.stages()[stop] {
                    Stage::PackSequences(pack) => {
                        pack_sequences::pack_fields(pack, plan.unpacked_fields(), &mut scope)
                    }
                    stage => sliding_window::slide_fields(stage, &mut scope),
                }
                .map_err(in_stage)?,
                End::Last => {
                    let mask = Batcher {
                        stage: batcher.stage,
                        mask: scope.mask.clone(),
                        ..Batcher::default()
                    };
                    collated = mask.check_in(plan, &scope)?;
                }
                End::Cache => {}
            }
            sections.push(Walked { stages: start..stop, entry, nodes, exit, end });
            start = stop;
        }
        Ok(Self { sections, collated, batcher })
    }
}

fn check_dataset(dataset: &DatasetOptions) -> Result<()> {
    stages::map::plan(dataset.function())?;
    if dataset.fields.as_ref().is_some_and(Vec::is_empty) {
        return Err(Error::pipeline("fields is empty; name each part of a tuple, or leave it out"));
    }
    distinct(dataset.fields.iter().flatten())
}

/// The index of the stage before which each section ends, and what happens there.
fn section_ends(plan: &Plan) -> Vec<(usize, End)> {
    let stages = plan.stages();
    let look_up = plan.source().dataset().map(|dataset| Map::of_dataset(dataset, plan));
    let mut ends = Vec::from_iter(look_up.map(|look_up| (0, End::Map(look_up))));
    let first_batch_stage = plan.first_batch_stage();
    for (index, stage) in stages.iter().enumerate() {
        if first_batch_stage == Some(index) {
            ends.push((index, End::Collate));
        }
        match stage {
            Stage::Map(map) => {
                let batched = plan.batch_index().is_some_and(|batch| batch < index);
                ends.push((index, End::Map(Map::new(map, plan, index, batched))));
            }
            Stage::LoadFile(load) => ends.push((index, End::Load(Load::new(load, plan, index)))),
            Stage::DecodeImage(decode) if decode.mode == ImageMode::Unchanged => {
                // It runs ahead of the decoding next to it, which can then still fuse with a crop.
                let is_decoding = |stage: &&Stage| matches!(stage, Stage::DecodeImage(_));
                let neighbours = stages[..index].iter().rev().take_while(is_decoding).count();
                let decode = DecodeUnchanged::new(decode, plan, index);
                ends.push((index - neighbours, End::Decode(decode)));
            }
            Stage::SlidingWindow(_) | Stage::PackSequences(_) => ends.push((index, End::Join)),
            Stage::Cache(_) => {
                // After a map, types are read off the records, which do not show where their
                // channels are. So the records are cached as they were before channels_first.
                let mut since_map = ends.last().map_or(index, |(map, _)| *map)..index;
                let moved = since_map.find(|&at| matches!(stages[at], Stage::ChannelsFirst(_)));
                ends.push((moved.unwrap_or(index), End::Cache));
            }
            _ => {}
        }
    }
    ends.push((stages.len(), if first_batch_stage.is_some() { End::Last } else { End::Collate }));
    ends
}

/// Checks some of the stages, taking `scope` from before them to after them.
pub(crate) fn walk(plan: &Plan, range: Range<usize>, scope: &mut Scope) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for index in range {
        let op =
            stages::plan(plan, index, scope).map_err(|error| plan.stage_error(index, error))?;
        let is_fixed =
            |field: &String| matches!(scope.get(field), Ok(Some(known)) if known.bytes().is_some());
        let fixed = matches!(&op, Op::Image(op) if op.pixel_fields().all(is_fixed));
        nodes.push(Node { origin: StageRef::new(plan, index), op, fixed });
    }
    Ok(nodes)
}
