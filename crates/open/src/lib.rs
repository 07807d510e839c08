//! From a plan to a job: [`check`] it, [`list`] its files, [read its assets](read_assets), open the
//! files with an [`Indexer`], and [`measure`] what its views need.

mod assets;
mod grants;
mod growth;
mod indexer;
mod infer;
mod measurements;
mod stored;
mod views;

use forebay_formats::Listing;
use forebay_plan::{Branch, Error, ListingMark, Plan, Result, Schema, Stage, sources::Format};
use forebay_storage::{Allow, Storage, check_writable};
use futures::{StreamExt, TryStreamExt, stream};

pub use crate::{
    assets::{read_assets, read_tokenizer},
    grants::Grants,
    indexer::{Found, Indexer},
    infer::{decode_features, encode_features, fill_in_features, infer_features},
    measurements::{ChunkMeasurer, Measurer},
    stored::{measured_stages, stored_keys},
    views::measure,
};

/// The branches that are listed, indexed or measured at a time.
const MAX_BRANCHES: usize = 32;

/// Reports the mistakes that can be found without touching the data. `resident` has the fields of
/// each `from_arrays`, in order.
pub fn check(plan: &Plan, resident: &[Schema]) -> Result<()> {
    let mut resident = resident.iter();
    for branch in plan.branches() {
        let source = branch.plan.source();
        let arrays = matches!(source.format, Format::Arrays(_)).then(|| resident.next()).flatten();
        let schema = match arrays {
            Some(schema) => Some(schema.clone()),
            None if source.dataset().is_some() => Some(Schema::default()),
            None => forebay_formats::check(source).map_err(|error| branch.name_in(error))?,
        };
        forebay_transforms::check(&branch.plan, schema.as_ref())?;
        if let Some((index, cache)) = branch.plan.cache()
            && let Some(path) = &cache.path
        {
            check_writable(path).map_err(|error| branch.plan.stage_error(index, error))?;
        }
    }
    Ok(())
}

/// The files of each branch, or `None` for a data set. It fails if the plan would touch anything
/// outside `grants`, or if it needs Python that only its trainer has. `mark` is as in [`list_files`].
pub async fn list(
    plan: &Plan,
    storage: &Storage,
    grants: &Grants,
    mark: Option<&ListingMark>,
) -> Result<Vec<Option<Listing>>> {
    let check_branch = |branch: Branch| async move {
        for (index, stage) in branch.plan.stages().iter().enumerate() {
            let checked = check_for_service(stage, storage, grants).await;
            checked.map_err(|error| branch.plan.stage_error(index, error))?;
        }
        match branch.plan.source().dataset().filter(|dataset| dataset.is_local) {
            Some(dataset) => Err(branch.name_in(Error::pipeline(format!(
                "from_dataset: workers cannot import {}, and objects are never sent to them; pass \
                 \"module:factory\" for a function that makes the data set and name that module \
                 in their --allow-python, or run without a service",
                dataset.factory
            )))),
            None => Ok(()),
        }
    };
    let checks = stream::iter(plan.branches()).map(check_branch).buffered(MAX_BRANCHES);
    checks.try_collect::<()>().await?;
    list_files(plan, storage, &grants.read, mark).await
}

/// The files of each branch, or `None` for records that are in the trainer's memory or in a data
/// set. Files that have been added since `mark` are left out.
pub async fn list_files(
    plan: &Plan,
    storage: &Storage,
    allow: &Allow,
    mark: Option<&ListingMark>,
) -> Result<Vec<Option<Listing>>> {
    let storage = &storage.pinned();
    let list_branch = |branch: Branch| async move {
        let source = branch.plan.source();
        let listed = match (&source.format, mark) {
            (Format::Arrays(_) | Format::Dataset(_), _) => return Ok(None),
            (_, Some(_)) => forebay_formats::list_with_times(storage, source, allow).await,
            (_, None) => forebay_formats::list(storage, source, allow).await,
        };
        listed.map(Some).map_err(|error| branch.name_in(error))
    };
    let listings = stream::iter(plan.branches()).map(list_branch).buffered(MAX_BRANCHES);
    let mut listings: Vec<_> = listings.try_collect().await?;
    if let Some(mark) = mark {
        growth::keep_marked(plan, &mut listings, mark);
    }
    Ok(listings)
}

async fn check_for_service(stage: &Stage, storage: &Storage, grants: &Grants) -> Result<()> {
    if let Some(function) = stage.function().filter(|function| function.is_local) {
        return Err(Error::pipeline(format!(
            "workers cannot import {}, and code is never sent to them; define it with def at the \
             top level of a module other than the script itself and name that module in their \
             --allow-python, or run without a service",
            function.name
        )));
    }
    let folder = stage.folder().map(|(_, path)| forebay_formats::folder_url(path)).transpose()?;
    if let Some(folder) = folder {
        let grants = grants.clone();
        storage.unblock(move || grants.check_write(&folder)).await??;
    }
    Ok(())
}
