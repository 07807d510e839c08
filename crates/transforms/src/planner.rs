//! Rewrites checked stages into steps that give the same bytes for less work.

use forebay_columns::{RowError, Table};
use forebay_plan::Args;

use crate::{
    checker::Node,
    convert::{Conversion, Convert, DrawKeys},
    image::Chain,
    op::{Context, Live, Op, Origin, Stopwatch, TableOp},
};

/// One pass over a table.
pub(crate) enum Step {
    Table(Origin, Box<dyn TableOp>),
    Image(Chain),
    Convert(Conversion),
}

impl Step {
    pub fn run(
        &self,
        table: &mut Table,
        context: &Context,
        watch: &mut Stopwatch,
    ) -> Result<(), RowError> {
        match self {
            Self::Table(origin, op) => {
                let result = op.run(table, context);
                watch.lap(origin.index);
                result.map_err(|error| origin.blame(error))
            }
            Self::Image(chain) => chain.run(table, context, watch),
            Self::Convert(conversion) => conversion.run(table, watch),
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
pub(crate) fn prune(nodes: &mut Vec<Node>, live: &mut Live) -> Vec<Origin> {
    let mut unused = Vec::new();
    nodes.reverse();
    nodes.retain_mut(|node| {
        let needed = match &mut node.op {
            Op::Table(op) => op.prune(live),
            Op::Image(op) => op.prune(live),
            Op::Convert(field, _) => live.contains(field),
            Op::Nothing | Op::SkipErrors(_) => return false,
        };
        if !needed {
            unused.insert(0, node.origin);
        }
        needed
    });
    nodes.reverse();
    unused
}

/// Makes steps of stages. With `fuse`, neighbours on the same fields share a step.
pub(crate) fn steps(nodes: Vec<Node>, fuse: bool) -> Vec<Step> {
    let mut steps = Vec::new();
    for Node { origin, op, fixed } in nodes {
        match op {
            Op::Table(op) => steps.push(Step::Table(origin, op)),
            Op::Image(op) => {
                let mut chain = Chain::default();
                for field in op.fields.iter().filter(|_| fuse) {
                    if let Some(earlier) = take_chain(&mut steps, field) {
                        chain.append(earlier);
                    }
                }
                chain.push(origin, op, fixed);
                steps.push(Step::Image(chain));
            }
            Op::Convert(field, convert) => {
                if convert.is_random() {
                    steps.insert(0, Step::Table(origin, Box::new(DrawKeys(origin))));
                }
                add_convert(&mut steps, &field, (origin, convert), fuse);
            }
            Op::Nothing | Op::SkipErrors(_) => {}
        }
    }
    steps
}

/// Takes out the chain that last worked on `field`, if no later step needs its results.
fn take_chain(steps: &mut Vec<Step>, field: &str) -> Option<Chain> {
    let place = steps.iter().rposition(|step| step.touches(field))?;
    let Step::Image(chain) = &steps[place] else { return None };
    if chain.fields().any(|field| steps[place + 1..].iter().any(|step| step.touches(field))) {
        return None;
    }
    match steps.remove(place) {
        Step::Image(chain) => Some(chain),
        _ => None,
    }
}

fn add_convert(steps: &mut Vec<Step>, field: &str, convert: (Origin, Convert), fuse: bool) {
    match steps.iter_mut().rfind(|step| step.touches(field)) {
        Some(Step::Convert(conversion)) if fuse && conversion.can_take(&convert.1) => {
            conversion.converts.push(convert)
        }
        _ => steps.push(Step::Convert(Conversion { field: field.into(), converts: vec![convert] })),
    }
}

/// Takes out the closing conversions that widen their fields, to be run on the trainer.
/// Padding has to follow them, so padded fields keep theirs.
pub(crate) fn defer(steps: &mut Vec<Step>, pad: &Args) -> Vec<Conversion> {
    let mut deferred = Vec::new();
    for place in 0..steps.len() {
        if let [Step::Convert(conversion), later @ ..] = &mut steps[place..]
            && !pad.contains_key(&*conversion.field)
            && !later.iter().any(|step| step.touches(&conversion.field))
        {
            deferred.extend(conversion.split_off_widening());
        }
    }
    steps.retain(|step| !matches!(step, Step::Convert(left) if left.converts.is_empty()));
    deferred
}
