//! What a job has in the store of indexes.

use std::{collections::HashSet, sync::Arc};

use forebay_compile::{BranchPlan, JobPlan};
use forebay_plan::view::{Chunks, Measured};

/// The keys of a job's indexes and measurements. This takes time in proportion to its shards.
pub fn stored_keys(plan: &JobPlan) -> HashSet<String> {
    let mut keys = HashSet::new();
    for branch in &plan.branches {
        let indexes =
            forebay_formats::index_keys(branch.plan.source(), &branch.view.stored.manifest);
        keys.extend(indexes.into_iter().map(|(key, _)| key));
        for (measured, chunks) in measured_stages(branch) {
            let checksums = measured.checksums.iter().enumerate();
            keys.extend(checksums.map(|(chunk, &checksum)| measured.key(&chunks, chunk, checksum)));
        }
    }
    keys
}

/// The measurements of each stage that has any, with the chunks that they are stored by.
pub fn measured_stages(branch: &BranchPlan) -> Vec<(&Measured, Arc<Chunks>)> {
    let BranchPlan { view, definition, .. } = branch;
    let mut stages = Vec::new();
    for (index, step) in view.steps.iter().enumerate() {
        if let Some(measured) = step.measured() {
            stages.push((&**measured, view.prefix(index).chunks(step.width.is_some())));
        }
    }
    let classes = definition.classes.iter().map(|classes| &classes.measured);
    for measured in classes.chain(&definition.lengths) {
        stages.push((measured, view.chunks(false)));
    }
    stages
}
