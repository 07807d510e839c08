//! One stored source with its stages.

use std::sync::Arc;

use forebay_plan::{Error, File, Plan, RecordId, Stage, View};
use forebay_transforms::Program;

use crate::ViewPlan;

/// A [branch](forebay_plan::Branch), with its data and its program.
#[derive(Clone)]
pub struct BranchPlan {
    /// Its index among the job's branches.
    pub number: usize,
    /// Names it in messages, if the job has several.
    pub label: String,
    /// Which input of the outermost `mix` or `concat` it is, or is part of.
    pub outer_input: Option<u32>,
    /// Its source and its stages.
    pub plan: Plan,
    /// What its stages keep of the stored records.
    pub view: ViewPlan,
    /// The definition of that view, with the measurements for `balance` and `bucket`.
    pub definition: Arc<View>,
    /// Its per-record stages, optimised.
    pub program: Arc<Program>,
}

impl BranchPlan {
    /// The file that holds a record that has been read, and the record's number in it. A packed row
    /// is numbered among the file's rows.
    pub fn origin(&self, record: RecordId) -> (&File, u64) {
        let numbering = self.view.packed().map_or(&self.view.stored, |(_, layer)| &layer.own);
        let (shard, number) = numbering.origin(record.stored);
        (&numbering.manifest.shards[shard].file, number)
    }

    /// Names a record that has been read, and its file, in an error.
    pub fn record_error(&self, record: RecordId, error: Error) -> Error {
        let (file, number) = self.origin(record);
        let error =
            if self.view.packed().is_some() { error.context("a packed row") } else { error };
        error.in_file(&file.url).at_record(number)
    }

    /// Names its assets, as states do.
    pub(crate) fn describe_assets(&self) -> String {
        let describe = |stage: &Stage| {
            Some(format!(".{}({:.12})", stage.asset()?.0, self.plan.asset_of(stage)?.digest()))
        };
        self.plan.stages().iter().filter_map(describe).collect()
    }

    /// Puts its label in front of a line, if it has one.
    pub(crate) fn labelled(&self, line: String) -> String {
        if self.label.is_empty() { line } else { format!("{}: {line}", self.label) }
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let manifest = &self.view.stored.manifest;
        let left_out = manifest.schema.left_out.iter();
        let left_out =
            left_out.map(|(name, reason)| format!("field {name:?} is left out: {reason}"));
        let cut = manifest.shards.iter().filter(|shard| shard.summary.lost_bytes > 0);
        let cut = cut.map(|shard| {
            format!(
                "{} is cut: reading its first {} records, and losing {} bytes",
                shard.file.url, shard.summary.records, shard.summary.lost_bytes
            )
        });
        let of_data = manifest.warnings.iter().cloned().chain(left_out).chain(cut);
        of_data
            .map(|warning| self.labelled(warning))
            .chain(self.definition.warnings.iter().cloned())
            .map(forebay_plan::hide_secrets)
    }
}
