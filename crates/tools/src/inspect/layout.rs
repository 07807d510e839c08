//! Fitting a source to what its folder's layout says.

use forebay_formats::has_hive_folders;
use forebay_plan::{
    Pipeline, Plan, Result,
    sources::{Format, Partitioning},
};
use forebay_storage::{Allow, Storage};

/// The same bare source, for only one split if it holds several, and with its partitions as fields.
pub(super) async fn follow(given: Pipeline, storage: &Storage) -> Result<Pipeline> {
    let mut source = Plan::new(given)?.source().clone();
    let mut listing = forebay_formats::list(storage, &source, &Allow::all()).await?;
    if let Some(path) = listing.one_split.take() {
        tracing::warn!("the path holds several splits, so only {path:?} is shown");
        source.paths = vec![path];
        listing = forebay_formats::list(storage, &source, &Allow::all()).await?;
    }
    if has_hive_folders(&source, &listing.files)
        && let Format::Parquet(options) = &mut source.format
    {
        options.partitioning = Some(Partitioning::Hive);
    }
    Ok(source.to_pipeline())
}
