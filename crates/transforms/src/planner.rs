//! Rewrites checked stages into passes that give the same bytes for less work.

use forebay_columns::{RowError, Table};

use crate::{
    checker::Node,
    context::{Context, Live, StageRef, Stopwatch},
    convert::{Conversion, Convert, DrawKeys},
    image::Chain,
    op::{Op, TableOp},
};

/// One pass over a table.
pub(crate) enum Pass {
    Table(StageRef, Box<dyn TableOp>),
    Image(Chain),
    Convert(Conversion),
}

impl Pass {
    pub fn run(
        &self,
        table: &mut Table,
        context: &Context,
        stopwatch: &mut Stopwatch,
    ) -> Result<(), RowError> {
        match self {
            Self::Table(origin, op) => {
                let result = op.run(table, context);
                stopwatch.lap(origin.index);
                result.map_err(|error| origin.annotate(error))
            }
            Self::Image(chain) => chain.run(table, context, stopwatch),
            Self::Convert(conversion) => conversion.run(table, stopwatch),
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Table(origin, op) => format!("{}: {}", origin.kind, op.describe()),
            Self::Image(chain) => chain.describe(),
            Self::Convert(conversion) => conversion.describe(),
        }
    }

    fn touches(&self, field: &str) -> bool {
        match self {
            Self::Table(_, op) => op.touches(field),
            Self::Image(chain) => chain.fields().any(|name| name == field),
            Self::Convert(conversion) => *conversion.field == *field,
        }
    }
}

/// Drops the stages whose results nothing needs, and returns them. `live` goes in as the fields
/// delivered, and comes out as those needed of the source.
pub(crate) fn prune(nodes: &mut Vec<Node>, live: &mut Live) -> Vec<StageRef> {
    let mut unused = Vec::new();
    nodes.reverse();
    nodes.retain_mut(|node| {
        let needed = match &mut node.op {
            Op::Table(op) => op.prune(live),
            Op::Image(op) => op.prune(live),
            Op::Convert(field, _) => live.contains(field),
            Op::Nothing => return false,
        };
        if !needed {
            unused.insert(0, node.origin);
        }
        needed
    });
    nodes.reverse();
    unused
}

/// Makes passes of stages. With `fuse`, neighbours on the same fields share a pass.
pub(crate) fn passes(nodes: Vec<Node>, fuse: bool) -> Vec<Pass> {
    let mut passes = Vec::new();
    for Node { origin, op, fixed } in nodes {
        match op {
            Op::Table(op) => passes.push(Pass::Table(origin, op)),
            Op::Image(op) => {
                let mut chain = Chain::default();
                for field in op.fields() {
                    if fuse && let Some(earlier) = take_chain(&mut passes, field) {
                        chain.append(earlier);
                    }
                }
                chain.push(origin, op, fixed);
                passes.push(Pass::Image(chain));
            }
            Op::Convert(field, convert) => {
                if convert.is_random() {
                    passes.insert(0, Pass::Table(origin, Box::new(DrawKeys(origin))));
                }
                add_convert(&mut passes, &field, (origin, convert), fuse);
            }
            Op::Nothing => {}
        }
    }
    passes
}

/// Takes out the chain that last worked on `field`, if no later pass needs its results.
fn take_chain(passes: &mut Vec<Pass>, field: &str) -> Option<Chain> {
    let index = passes.iter().rposition(|pass| pass.touches(field))?;
    let Pass::Image(chain) = &passes[index] else { return None };
    if chain.fields().any(|field| passes[index + 1..].iter().any(|pass| pass.touches(field))) {
        return None;
    }
    match passes.remove(index) {
        Pass::Image(chain) => Some(chain),
        _ => None,
    }
}

fn add_convert(passes: &mut Vec<Pass>, field: &str, convert: (StageRef, Convert), fuse: bool) {
    match passes.iter_mut().rfind(|pass| pass.touches(field)) {
        Some(Pass::Convert(conversion)) if fuse && conversion.can_take(&convert.1) => {
            conversion.converts.push(convert)
        }
        _ => {
            passes.push(Pass::Convert(Conversion { field: field.into(), converts: vec![convert] }))
        }
    }
}

/// Takes out the closing conversions that widen their fields, to be run on the trainer.
/// Padding has to follow them, so padded fields keep theirs.
pub(crate) fn defer(passes: &mut Vec<Pass>, is_padded: impl Fn(&str) -> bool) -> Vec<Conversion> {
    let mut deferred = Vec::new();
    for index in 0..passes.len() {
        if let [Pass::Convert(conversion), later @ ..] = &mut passes[index..]
            && !is_padded(&conversion.field)
            && !later.iter().any(|pass| pass.touches(&conversion.field))
        {
            deferred.extend(conversion.split_off_widening());
        }
    }
    passes.retain(|pass| !matches!(pass, Pass::Convert(left) if left.converts.is_empty()));
    deferred
}
