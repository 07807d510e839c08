//! What a pipeline's views and measured stages make of its stored records, in words.

use forebay_compile::{BranchPlan, JobPlan};
use forebay_plan::{
    Layout, Result,
    stages::{PackSequences, RandomSplit, SlidingWindow},
    view::{Choice, Measured},
};

use crate::text::{count, grouped, labelled, quoted, some_of};

/// A line for each such stage of each branch, and then the length of an epoch.
pub(crate) fn describe(plan: &JobPlan) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for branch in &plan.branches {
        lines.extend(describe_branch(branch).iter().map(|line| labelled(&branch.label, line)));
    }
    let batch = plan.job.plan.sequence().batching();
    lines.push(match (plan.schedule(Layout::new(0, 1)?).len(), batch) {
        (None, _) => "an epoch has no end".to_owned(),
        (Some(records), None) => format!("an epoch has {}", count(records, "record")),
        (Some(steps), Some(batch)) => {
            let records = count(batch.size, "record");
            format!("an epoch on one rank has {} of up to {records}", count(steps, "step"))
        }
    });
    Ok(lines)
}

fn describe_branch(branch: &BranchPlan) -> Vec<String> {
    let kind = |measured: &Measured| branch.plan.stages()[measured.stage].kind();
    let mut lines = Vec::new();
    for (step, layer) in branch.view.steps.iter().zip(&branch.view.layers) {
        let stage = match &step.choice {
            Choice::Slice(_) => "skip or take",
            Choice::Split(_) => RandomSplit::KIND,
            Choice::Stride(_) => SlidingWindow::KIND,
            Choice::Packed(_) => PackSequences::KIND,
            Choice::Measured { measured, .. } => kind(measured),
        };
        let (kept, given) = (layer.own.len(), count(layer.parent.len(), "record"));
        lines.push(match (&step.choice, step.width) {
            (Choice::Packed(packed), _) => {
                let (rows, tokens) = (count(kept, "row"), count(packed.tokens, "token"));
                format!("{stage} makes {rows} from the {tokens} of {given}")
            }
            (_, Some(_)) => format!("{stage} makes {} from {given}", count(kept, "window")),
            (_, None) => format!("{stage} keeps {} of {given}", grouped(kept)),
        });
    }
    if let Some(classes) = &branch.definition.classes {
        let describe_class = |(name, cells): &(String, Vec<(u32, u64)>)| {
            let records = cells.iter().map(|(_, records)| records).sum();
            format!("{} in {}", quoted(name), count(records, "record"))
        };
        let values = some_of(classes.counts.iter().map(describe_class), classes.counts.len());
        let values = if values.is_empty() { "no values" } else { &values };
        lines.push(format!("{} finds {values}", kind(&classes.measured)));
    }
    if let Some(lengths) = &branch.definition.lengths {
        let records = count(branch.view.records().len(), "record");
        lines.push(format!("{} has the lengths of {records}", kind(lengths)));
    }
    lines
}
