//! Walks a pipeline's stages, checking each against the fields that reach it.

use forebay_plan::{Error, MAX_STAGES, Pipeline, Result, Schema, Sequence, StageKey};

use crate::{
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
    pub nodes: Vec<Node>,
    /// The fields after the last stage, before batching pads them and adds its mask.
    pub scope: Scope,
    /// The fields of a batch.
    pub delivered: Scope,
    pub batcher: Batcher,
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
        let sequence = Sequence::new(pipeline)?;
        let mut scope = Scope::new(source);
        let mut nodes: Vec<Node> = Vec::new();
        let mut batcher = Batcher::default();
        for (index, stage) in pipeline.stages.iter().enumerate() {
            let blame = |error| stage.blame(index, error);
            if let ("batch", Some(batching)) = (stage.kind.as_str(), sequence.batching()) {
                batcher = Batcher::new(batching, index);
                (scope.pad, scope.mask) = (batching.pad.clone(), batching.mask.clone());
            }
            if Sequence::KINDS.contains(&stage.kind.as_str()) {
                continue;
            }
            let (kind, plan) = stages::find(&stage.kind).map_err(blame)?;
            let occurrence = nodes.iter().filter(|node| node.origin.kind == kind).count();
            let op = plan(stage, &mut scope).map_err(blame)?;
            if matches!(op, Op::SkipErrors(_)) && occurrence > 0 {
                return Err(blame(Error::pipeline("one covers the whole pipeline; remove this")));
            }
            let is_fixed = |field: &String| matches!(scope.get(field), Ok(Some(known)) if known.bytes().is_some());
            let fixed = matches!(&op, Op::Image(op) if op.fields.iter().all(is_fixed));
            let origin = Origin { index, kind, key: StageKey::new(kind, occurrence) };
            nodes.push(Node { origin, op, fixed });
        }
        batcher.pad = std::mem::take(&mut scope.pad);
        let delivered = batcher.check(&scope).map_err(|error| match batcher.stage {
            Some(index) => pipeline.stages[index].blame(index, error),
            None => error,
        })?;
        Ok(Self { nodes, scope, delivered, batcher })
    }
}
