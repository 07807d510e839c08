//! From a plan to a job: [`check`] it, [`list`] its files, and open them with an [`Indexer`].

mod indexer;
mod infer;
pub mod ledger;

use forebay_formats::Listing;
use forebay_plan::{Error, Plan, Result, Stage};
use forebay_storage::{Allow, Storage};

pub use crate::{
    indexer::Indexer,
    infer::{decode_features, encode_features, infer_features, sample_job},
};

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
