//! What a plan says about the shapes of its batches, for frameworks that fix them beforehand.

use std::collections::HashMap;

use forebay_plan::{
    Plan, Stage,
    stages::{CausalLm, CenterCrop, RandomCrop, RandomResizedCrop, Resize, Sides},
};

/// NumPy's limit on an array's dimensions.
const MAX_AXES: usize = 64;

/// The rows in a batch, if every batch is full.
pub(crate) fn fixed_rows(plan: &Plan) -> Option<u64> {
    let batch = plan.sequence().batching()?;
    let is_full = batch.mask.is_some() || (batch.drop_remainder && plan.error_limit().is_none());
    (is_full && !plan.maps_batches()).then_some(batch.size)
}

/// The axes of each field's records whose length in one batch says nothing about the next.
pub(crate) fn varying_axes(plan: &Plan) -> HashMap<String, Vec<usize>> {
    let mut all = HashMap::<String, Vec<usize>>::new();
    for branch in plan.branches() {
        for (field, axes) in varying_axes_of_branch(&branch.plan) {
            let known = all.entry(field).or_default();
            known.extend(axes);
            known.sort_unstable();
            known.dedup();
        }
    }
    all
}

fn varying_axes_of_branch(plan: &Plan) -> HashMap<String, Vec<usize>> {
    let mut varying = HashMap::<String, Vec<usize>>::new();
    for stage in plan.stages() {
        match stage {
            Stage::DecodeImage(decode) => {
                varying.insert(decode.field.clone(), vec![0, 1]);
            }
            Stage::DecodeRaw(decode) => {
                let open_axis = decode.shape.0.iter().position(|&len| len == -1);
                varying.insert(decode.field.clone(), Vec::from_iter(open_axis));
            }
            Stage::CenterCrop(CenterCrop { field, masks, .. })
            | Stage::RandomCrop(RandomCrop { field, masks, .. })
            | Stage::RandomResizedCrop(RandomResizedCrop { field, masks, .. })
            | Stage::Resize(Resize { field, masks, size: Sides::Both(_), .. }) => {
                varying.retain(|name, _| name != field && !masks.contains(name));
            }
            Stage::Copy(copy) => {
                let axes = varying.get(&copy.field).cloned();
                varying.insert(copy.into.clone(), axes.unwrap_or_default());
            }
            Stage::SanitizeBoxes(stage) => {
                for name in stage.labels.iter().chain([&stage.field]) {
                    varying.entry(name.clone()).or_default().push(0);
                }
            }
            Stage::ChannelsFirst(stage) => {
                for axis in varying.get_mut(&stage.field).into_iter().flatten() {
                    *axis += 1;
                }
            }
            Stage::SlidingWindow(_) => varying.values_mut().flatten().for_each(|axis| *axis += 1),
            Stage::PackSequences(_) => varying.clear(),
            // It has `batch` pad the rows that are not packed.
            Stage::CausalLm(_) if plan.packing().is_none() => {
                for name in CausalLm::FIELDS {
                    varying.insert(name.to_owned(), vec![0]);
                }
            }
            Stage::Rename(rename) => {
                let mut renamed = Vec::new();
                for (old, new) in &rename.names {
                    renamed.push((new.clone(), varying.remove(old).unwrap_or_default()));
                }
                varying.extend(renamed);
            }
            Stage::Batch(batch) => {
                // Records that share a batch without padding all have one shape.
                if batch.size > 1 {
                    varying.retain(|name, _| {
                        batch.pad.0.contains_key(name) || CausalLm::FIELDS.contains(&name.as_str())
                    });
                }
                for name in batch.pad.0.keys() {
                    let axes = varying.entry(name.clone()).or_default();
                    if axes.is_empty() {
                        axes.extend(0..MAX_AXES);
                    }
                }
            }
            _ => {}
        }
    }
    varying
}
