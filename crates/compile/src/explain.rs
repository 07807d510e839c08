//! A job's plan as text.

use forebay_plan::{
    Identity, human_bytes,
    stages::{RandomSplit, SlidingWindow},
    view::Choice,
};

use crate::{BranchPlan, InputPlan, JobPlan, Reading};

/// The branches whose stages are spelled out, and the classes that are listed.
const MAX_SHOWN: usize = 16;

impl JobPlan {
    /// The plan as text, with the [advice](Self::advice) for a process with `threads` threads.
    pub fn explain(&self, threads: usize) -> String {
        let mut lines = Vec::new();
        if !self.sampler.has_one_order() || self.sampler.buckets().is_some() {
            lines.push(format!("order: {}", without_digest(&self.identity().order)));
        }
        let passes = self.explain_passes();
        for (branch, passes) in self.branches.iter().zip(passes) {
            let mut own = explain_view(branch);
            own.extend(passes);
            if branch.number < MAX_SHOWN {
                own.extend(self.only_input_of(branch).into_iter().flat_map(explain_input));
                own.extend(branch.program.explain());
            }
            if branch.label.is_empty() {
                lines.extend(own);
            } else {
                lines.push(format!("{}:", branch.label));
                lines.extend(own.iter().map(|line| format!("  {line}")));
            }
        }
        if !self.program.learns_fields_from_records() {
            let fields = self.program.schema().fields.iter().map(ToString::to_string);
            lines.push(format!("result: {}", fields.collect::<Vec<_>>().join(", ")));
        }
        let warnings = self.branches.iter().flat_map(|branch| &branch.definition.warnings);
        lines.extend(warnings.map(|warning| format!("warning: {warning}")));
        lines.extend(self.advice(threads).iter().map(|advice| format!("advice: {advice}")));
        lines.join("\n")
    }

    /// For each branch, how much of the first epoch each of its inputs fills.
    fn explain_passes(&self) -> Vec<Vec<String>> {
        let mut lines = vec![Vec::new(); self.branches.len()];
        if self.sampler.has_one_order() {
            return lines;
        }
        let counts = self.positions_by_input();
        let all: f64 = counts.iter().sum();
        for (input, count) in self.inputs.iter().zip(counts) {
            let (own, records) = (&mut lines[input.branch.number], input.view.records().len());
            let name =
                input.view.class().map_or("share".to_owned(), |name| format!("class {name:?}"));
            let mut line = format!("{name}: {:.3}% of the records", 100.0 * count / all.max(1.0));
            if self.sampler.has_end() {
                let passes = count / records.max(1) as f64;
                line +=
                    &format!(", so an epoch makes {passes:.2} passes over its {records} records");
            }
            match own.len() {
                ..MAX_SHOWN => own.push(line),
                MAX_SHOWN => own.push("and more classes".to_owned()),
                _ => {}
            }
        }
        lines
    }
}

fn explain_view(branch: &BranchPlan) -> Vec<String> {
    let stored = &branch.view.stored.manifest;
    let source = branch.plan.source();
    let mut lines = vec![format!("{}: {} records", source.format.kind(), stored.records())];
    if source.dataset().is_none() {
        let files = stored.shards.len();
        let noun = if files == 1 { "file" } else { "files" };
        lines[0] += &format!(" in {files} {noun}, {}", human_bytes(stored.bytes()));
    }
    for (step, layer) in branch.view.steps.iter().zip(&branch.view.layers) {
        let (kept, all) = (layer.own.len(), layer.parent.len());
        let stage = match &step.choice {
            Choice::Slice(_) => "skip and take",
            Choice::Split(_) => RandomSplit::KIND,
            Choice::Stride(_) => SlidingWindow::KIND,
            Choice::Packed(packed) => {
                let (tokens, length) = (packed.tokens, packed.packer.length);
                let fill = 100.0 * tokens as f64 / (kept * length).max(1) as f64;
                lines.push(format!(
                    "pack_sequences: {tokens} tokens of {all} records in {kept} rows of {length}, \
                     {fill:.2}% full"
                ));
                continue;
            }
            Choice::Measured { measured, .. } => branch.plan.stages()[measured.stage].kind(),
        };
        lines.push(match step.width {
            Some(width) => format!("{stage}: {kept} windows of {width} records"),
            None => format!("{stage}: keeps {kept} of {all} records"),
        });
    }
    lines
}

/// An order as a state spells it, without the digest in `concat(..)` or `balance(..)`.
fn without_digest(order: &str) -> String {
    match (order.split_once('('), order.split_once(')')) {
        (Some((source @ ("concat" | "balance"), _)), Some((_, rest))) => format!("{source}{rest}"),
        _ => order.to_owned(),
    }
}

fn explain_input(input: &InputPlan) -> Vec<String> {
    let (stages, _) = Identity::of_order(&input.order);
    let order = match stages.strip_prefix('.') {
        Some(stages) => format!("order: {}", stages.replace("shuffle(", "shuffle(buffer_size=")),
        None => "order: as stored".to_owned(),
    };
    if input.source.dataset().is_some() {
        return vec![order];
    }
    let manifest = &input.manifest;
    let reading = match input.read.reading {
        _ if manifest.resident => "the records are in the trainer's memory".to_owned(),
        _ if input.read.has_imposed_blocks => format!(
            "each compressed shard or row group is unpacked once, into memory or the spill folder, \
             {} at a time",
            human_bytes(input.read.unpacked_bytes * input.order.interleave().unwrap_or(1)),
        ),
        Reading::Direct => "each batch reads only its own records".to_owned(),
        Reading::Windows => {
            let records = input.order.sizes().block.min(manifest.records());
            format!(
                "blocks of {} fill a shuffle window of {}; a service reads each block once, and \
                 without one every rank does",
                human_bytes(records * input.read.row_bytes),
                human_bytes(input.read.window_bytes),
            )
        }
    };
    vec![order, format!("storage: {reading}")]
}
