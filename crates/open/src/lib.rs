//! From a plan to a job: [`check`] it, [`list`] its files, and [`open`] them.

mod infer;
pub mod ledger;

use std::sync::Arc;

use forebay_formats::{IndexStore, Listing, Scanner};
use forebay_plan::{Error, Job, Plan, Result, Stage, sources::Format};
use forebay_storage::{Allow, Storage};
use forebay_transforms::KERNEL_VERSION;

pub use crate::infer::{decode_features, encode_features, infer_features, sample_job};

/// Reports the mistakes that can be found without touching the data.
pub fn check(plan: &Plan) -> Result<()> {
    forebay_transforms::check(plan, forebay_formats::check(plan.source())?.as_ref())
}

/// The plan's files. It fails if the plan would touch anything outside `allow`, or if it maps a
/// function that only its trainer has.
pub async fn list(plan: &Plan, storage: &Storage, allow: &Allow) -> Result<Listing> {
    for (index, stage) in plan.stages().iter().enumerate() {
        let checked = check_for_service(stage, storage, allow).await;
        checked.map_err(|error| plan.stage_error(index, error))?;
    }
    forebay_formats::list(storage, plan.source(), allow).await
}

async fn check_for_service(stage: &Stage, storage: &Storage, allow: &Allow) -> Result<()> {
    if let Some(map) = stage.function().filter(|map| map.is_local) {
        return Err(Error::pipeline(format!(
            "workers cannot import {}, and code is never sent to them; define it with def at the \
             top level of a module other than the script itself and name that module in their \
             --allow-python, or run without a service",
            map.function
        )));
    }
    let folder = stage.folder().map(|(_, path)| forebay_formats::folder_url(path)).transpose()?;
    if let Some(folder) = folder {
        let allow = allow.clone();
        storage.unblock(move || allow.check(&folder)).await??;
    }
    Ok(())
}

/// Indexes the listed `files`, and fills in whatever the plan leaves to be inferred. `progress` is
/// told the shards that are indexed, and their total.
pub async fn open(
    plan: Plan,
    files: Listing,
    seed: u64,
    storage: &Storage,
    indexes: &IndexStore,
    scanner: &dyn Scanner,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Job> {
    let mut job = index(plan, files, seed, storage, indexes, scanner, progress).await?;
    if job.plan.stage_to_infer().is_some() {
        let features = infer_features(&job, storage, Arc::new(indexes.clone())).await?;
        job.plan = job.plan.with_features(features)?;
    }
    Ok(job)
}

/// The part of [`open`] in which only the `scanner` reads shards. If the job's plan has a [stage to
/// infer](Plan::stage_to_infer), the caller has to fill that in before the job can run.
pub async fn index(
    plan: Plan,
    files: Listing,
    seed: u64,
    storage: &Storage,
    indexes: &IndexStore,
    scanner: &dyn Scanner,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Job> {
    let source = plan.source();
    let mut manifest = forebay_formats::manifest(source, files, indexes, scanner, progress).await?;
    if matches!(source.format, Format::TfRecord(_)) {
        ledger::annotate(&mut manifest, storage).await;
    }
    Ok(Job { plan, manifest: Arc::new(manifest), seed, kernel_version: KERNEL_VERSION })
}
