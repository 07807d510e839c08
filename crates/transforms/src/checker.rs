//! Walks a pipeline's stages, checking each against the fields that reach it.

use std::ops::Range;

use forebay_plan::{Error, MAX_STAGES, Pipeline, Result, Schema, Sequence, StageKey};

use crate::{
    Cache, Map,
    batch::Batcher,
    op::{Op, Origin},
    scope::Scope,
    stages,
};

/// Finds a pipeline's mistakes, with no IO.
///
/// Kinds and arguments are always checked. Fields and types are checked as far as `source` and the
/// stages themselves tell them.
pub fn check(pipeline: &Pipeline, source: Option<&Schema>) -> Result<()> {
    Checked::new(pipeline, source).map(drop)
}

/// A pipeline without mistakes.
pub(crate) struct Checked {
    /// One of them ends in [`End::Collate`].
    pub sections: Vec<Walked>,
    /// The fields of a batch, before any `map` gets it.
    pub collated: Scope,
    pub batcher: Batcher,
    pub cache: Option<Cache>,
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
    Cache,
    /// Parts are joined into a batch.
    Collate,
    /// Nothing, after a `map` of batches.
    Last,
}

/// One per-record stage.
pub(crate) struct Node {
    pub origin: Origin,
    pub op: Op,
    /// Whether every field that it works on comes out with a shape that is known beforehand.
    pub fixed: bool,
}

impl Checked {
    pub fn new(pipeline: &Pipeline, source: Option<&Schema>) -> Result<Self> {
        if pipeline.stages.len() > MAX_STAGES {
            return Err(Error::pipeline(format!("a pipeline may have up to {MAX_STAGES} stages")));
        }
        let (sequence, cache) = (Sequence::new(pipeline)?, Cache::of(pipeline)?);
        let batch = pipeline.stages.iter().position(|stage| stage.kind == "batch");
        let batcher = sequence.batching().zip(batch).map(|(args, at)| Batcher::new(args, at));
        let mut batcher = batcher.unwrap_or_default();
        let (mut scope, mut collated) = (Scope::new(source), Scope::default());
        let (mut sections, mut start) = (Vec::new(), 0);
        for (stop, end) in ends(pipeline, batch, cache.as_ref())? {
            let entry = scope.clone();
            let nodes = walk(pipeline, start..stop, &mut scope)?;
            let exit = scope.clone();
            match &end {
                End::Map(_) => scope = Scope::new(None),
                End::Collate => {
                    batcher.pad = std::mem::take(&mut scope.pad);
                    collated = batcher.check_in(pipeline, &scope)?;
                    scope = Scope::new(None);
                }
                End::Cache | End::Last => {}
            }
            sections.push(Walked { stages: start..stop, entry, nodes, exit, end });
            start = stop;
        }
        Ok(Self { sections, collated, batcher, cache })
    }
}

/// The place of the stage before which each section ends, and what happens there.
fn ends(
    pipeline: &Pipeline,
    batch: Option<usize>,
    cache: Option<&Cache>,
) -> Result<Vec<(usize, End)>> {
    let (mut ends, mut collated) = (Vec::new(), false);
    for (index, stage) in pipeline.stages.iter().enumerate() {
        if stage.kind == "map" {
            let batched = batch.is_some_and(|batch| batch < index);
            if batched && !std::mem::replace(&mut collated, true) {
                ends.push((index, End::Collate));
            }
            let cache = cache.map(|cache| cache.stage).filter(|&cache| cache > index);
            let map = Map::new(stage, origin(pipeline, index, "map").0, batched, cache.is_some());
            let map = map.map_err(|error| stage.blame(index, error))?;
            if let Some(cache) = cache.filter(|_| map.takes_rng) {
                return Err(
                    pipeline.stages[cache].blame(cache, stages::cache::frozen("map", index))
                );
            }
            ends.push((index, End::Map(map)));
        } else if stage.kind == "cache" {
            // After a map, types are read off the records, which do not show where their channels
            // are. So the records are kept as they were before channels_first.
            let mut since_map = ends.last().map_or(index, |(map, _)| *map)..index;
            let moved = since_map.find(|&at| pipeline.stages[at].kind == "channels_first");
            ends.push((moved.unwrap_or(index), End::Cache));
        }
    }
    ends.push((pipeline.stages.len(), if collated { End::Last } else { End::Collate }));
    Ok(ends)
}

/// A stage's origin, and how many of its kind come before it.
fn origin(pipeline: &Pipeline, index: usize, kind: &'static str) -> (Origin, usize) {
    let occurrence = pipeline.stages[..index].iter().filter(|stage| stage.kind == kind).count();
    (Origin { index, kind, key: StageKey::new(kind, occurrence) }, occurrence)
}

/// Checks some of the stages, taking `scope` from before them to after them.
pub(crate) fn walk(
    pipeline: &Pipeline,
    range: Range<usize>,
    scope: &mut Scope,
) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for (index, stage) in range.clone().zip(&pipeline.stages[range]) {
        let blame = |error| stage.blame(index, error);
        if stage.kind == "batch" {
            let forebay_plan::Batching { pad, mask, .. } = stage.args().map_err(blame)?;
            (scope.pad, scope.mask) = (pad, mask);
        }
        if Sequence::KINDS.contains(&stage.kind.as_str()) {
            continue;
        }
        let (kind, plan) = stages::find(&stage.kind).map_err(blame)?;
        let (origin, occurrence) = origin(pipeline, index, kind);
        let op = plan(stage, scope).map_err(blame)?;
        if matches!(op, Op::SkipErrors(_)) && occurrence > 0 {
            return Err(blame(Error::pipeline("one covers the whole pipeline; remove this")));
        }
        let is_fixed =
            |field: &String| matches!(scope.get(field), Ok(Some(known)) if known.bytes().is_some());
        let fixed = matches!(&op, Op::Image(op) if op.fields.iter().all(is_fixed));
        nodes.push(Node { origin, op, fixed });
    }
    Ok(nodes)
}
