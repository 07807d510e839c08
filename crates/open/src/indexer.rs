//! Indexes a plan's files, and stops as soon as they show that the job will be refused.

use std::sync::Arc;

use forebay_compile::Extent;
use forebay_formats::{IndexStore, Listing, ScanProgress, Scanner, ledger};
use forebay_plan::{Branch, Data, Job, Manifest, Plan, Result, Schema, Summary, sources::Format};
use forebay_storage::{Allow, Storage};
use forebay_transforms::KERNEL_VERSION;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Semaphore;

use crate::MAX_BRANCHES;

/// Where one branch's records were found.
pub enum Found {
    /// In these files.
    Files(Listing),
    /// In the trainer's memory, or in a Python data set.
    Resident(Manifest),
    /// Nowhere yet: its paths are still to be listed, wherever they lead.
    Unlisted,
}

/// What it takes to turn listed files into a job.
pub struct Indexer<'a> {
    /// Where the files are.
    pub storage: &'a Storage,
    /// Where indexes are looked for and kept.
    pub indexes: &'a IndexStore,
    /// Scans the shards that have none.
    pub scanner: &'a dyn Scanner,
    /// Is kept up to date.
    pub progress: &'a ScanProgress,
}

impl Indexer<'_> {
    /// Indexes what was `found` for each branch. Only the scanner reads shards. The job cannot run
    /// until its [features are filled in](crate::fill_in_features) and it is [measured](crate::measure).
    pub async fn index(&self, plan: Plan, found: Vec<Found>, seed: u64) -> Result<Job> {
        let (most_scans, is_plain) = (forebay_formats::max_scans(), plan.is_plain());
        let scans = &Semaphore::new(most_scans);
        let storage = &self.storage.pinned();
        let index_branch = |(branch, found): (Branch, Found)| async move {
            let source = branch.plan.source();
            let files = match found {
                Found::Resident(manifest) => return Ok(Arc::new(manifest).into()),
                Found::Files(files) => Ok(files),
                Found::Unlisted => forebay_formats::list(storage, source, &Allow::all()).await,
            };
            let files = files.map_err(|error| branch.name_in(error))?;
            let _scans = scans.acquire_many(files.files.len().min(most_scans) as u32).await;
            Result::<Data>::Ok(Arc::new(self.manifest(&branch.plan, files, is_plain).await?).into())
        };
        let branches = stream::iter(plan.branches().into_iter().zip(found));
        let data = branches.map(index_branch).buffered(MAX_BRANCHES).try_collect().await?;
        Ok(Job { plan, data, seed, kernel_version: KERNEL_VERSION, terms: Default::default() })
    }

    /// Unless the pipeline `is_plain`, its windows do not follow from the shards' sizes.
    async fn manifest(&self, plan: &Plan, files: Listing, is_plain: bool) -> Result<Manifest> {
        let Self { storage, indexes, scanner, progress } = *self;
        let mut extent = Extent::default();
        let mut check_shard = |summary: &Summary, names: Option<&Schema>| {
            extent.add(summary);
            // With no scan to save, the checks of the whole job give the better message.
            if !progress.is_scanning() {
                return Ok(());
            }
            if let Some(schema) = names {
                forebay_transforms::check_names(plan, schema)?;
            }
            if is_plain { self.check_room(plan, &extent) } else { Ok(()) }
        };
        let source = plan.source();
        let mut manifest =
            forebay_formats::manifest(source, files, indexes, scanner, progress, &mut check_shard)
                .await?;
        if matches!(source.format, Format::TfRecord(_)) {
            ledger::annotate(&mut manifest, storage).await;
        }
        Ok(manifest)
    }

    /// Fails if the shards so far need more room than there is.
    fn check_room(&self, plan: &Plan, extent: &Extent) -> Result<()> {
        let Some(room) = self.scanner.room() else { return Ok(()) };
        let sequence = plan.sequence();
        let window_bytes = extent.least_window_bytes(sequence);
        let whole_blocks = extent.shuffles_whole_blocks(sequence);
        forebay_memory::check_window(window_bytes, room.memory(), whole_blocks)
            .and_then(|()| room.check_blocks(extent.largest_block))
            .map_err(|error| error.context("going by the shards scanned so far"))
    }
}
