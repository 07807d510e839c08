//! The programs of all branches of a pipeline, whose records have to fit into one batch.

use std::sync::Arc;

use forebay_plan::{Branch, Error, Field, Plan, Result, Schema, Shape, Stage};

use super::{Program, Rewrite, list};
use crate::timings::Timings;

impl Program {
    /// A program for each of a plan's `branches`, which have these stored fields. Any of them joins
    /// and finishes the parts of all alike.
    pub fn compile_branches(
        plan: &Plan,
        branches: &[Branch],
        sources: &[&Schema],
    ) -> Result<Vec<Self>> {
        let timings = Timings::new(plan);
        let compile = |rewrite| -> Result<Vec<_>> {
            let build = |(branch, source): (&Branch, &&Schema)| {
                Self::build(&branch.plan, source, rewrite, Arc::clone(&timings))
            };
            branches.iter().zip(sources).map(build).collect()
        };
        let mut programs = compile(Rewrite::All)?;
        let first = &programs[0];
        let closes_alike = |other: &Self| {
            other.closing_stages() == first.closing_stages()
                && (first.on_trainer.is_empty() || other.part == first.part)
        };
        if !programs[1..].iter().all(closes_alike) {
            programs = compile(Rewrite::Passes)?;
        }
        let mut known = programs
            .iter()
            .zip(branches)
            .filter_map(|(program, branch)| Some((program.part.as_ref()?, branch.label.as_str())));
        if let Some(first) = known.next() {
            let pads = |name: &str| programs[0].batcher.pad.contains_key(name);
            let checked = known.try_for_each(|other| check_fields_agree(first, other, pads));
            checked.map_err(|error| error.context(plan.source().format.kind()))?;
        }
        Ok(programs)
    }

    /// The program of a trainer that finishes a plan's batches. Its first branch has these stored
    /// fields, and `has_closing_stages` is what the workers' program says.
    pub fn for_trainer(plan: &Plan, source: &Schema, has_closing_stages: bool) -> Result<Self> {
        let rewrite = if has_closing_stages { Rewrite::All } else { Rewrite::Passes };
        Self::build(&plan.branches()[0].plan, source, rewrite, Timings::new(plan))
    }

    fn closing_stages(&self) -> Vec<&Stage> {
        let converts = self.on_trainer.iter().flat_map(|conversion| &conversion.converts);
        converts.map(|(origin, _)| &self.plan.stages()[origin.index]).collect()
    }
}

/// Each side is a branch's fields and its label.
fn check_fields_agree(
    one: (&Schema, &str),
    other: (&Schema, &str),
    pads: impl Fn(&str) -> bool,
) -> Result<()> {
    let mut problems = Vec::new();
    for ((own, label), (theirs, _)) in [(one, other), (other, one)] {
        let names = own.fields.iter().map(|field| &field.name);
        let alone: Vec<_> = names
            .filter(|name| theirs.field(name).is_err())
            .map(|name| format!("{name:?}"))
            .collect();
        if !alone.is_empty() {
            problems.push(format!("only {label} has {}", list(&alone)));
        }
    }
    let mut remedies = Vec::from_iter((!problems.is_empty()).then_some("select or rename"));
    for field in &one.0.fields {
        let Ok(twin) = other.0.field(&field.name) else { continue };
        let remedy = if field.dtype != twin.dtype {
            "cast"
        } else if !shapes_agree(field, twin, pads(&field.name)) {
            "a resize, or batch's pad"
        } else {
            continue;
        };
        problems.push(format!(
            "{:?} is {}{} in {}, but {}{} in {}",
            field.name, field.dtype, field.shape, one.1, twin.dtype, twin.shape, other.1
        ));
        if !remedies.contains(&remedy) {
            remedies.push(remedy);
        }
    }
    if problems.is_empty() {
        return Ok(());
    }
    Err(Error::pipeline(format!(
        "the inputs' fields disagree: {}; make them agree with {}",
        problems.join("; "),
        remedies.join(", and ")
    )))
}

fn shapes_agree(one: &Field, other: &Field, is_padded: bool) -> bool {
    match (&one.shape, &other.shape) {
        (Shape::Array(one), Shape::Array(other)) => {
            let fit = |(one, other): (&Option<usize>, &Option<usize>)| {
                is_padded || one == other || one.is_none() || other.is_none()
            };
            one.len() == other.len() && one.iter().zip(other).all(fit)
        }
        (Shape::Ragged(one), Shape::Ragged(other)) => one == other,
        (Shape::Unknown, Shape::Array(_) | Shape::Unknown) | (Shape::Array(_), Shape::Unknown) => {
            true
        }
        _ => false,
    }
}
