//! Indexes a plan's files, and stops as soon as they show that the job will be refused.

use std::sync::Arc;

use forebay_compile::Extent;
use forebay_formats::{IndexStore, Listing, ScanProgress, Scanner};
use forebay_plan::{Job, Plan, Result, Schema, Summary, sources::Format};
use forebay_storage::Storage;
use forebay_transforms::KERNEL_VERSION;

use crate::{infer_features, ledger};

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
    /// Indexes the listed `files`, and fills in whatever the plan leaves to be inferred.
    pub async fn open(&self, plan: Plan, files: Listing, seed: u64) -> Result<Job> {
        let mut job = self.index(plan, files, seed).await?;
        if job.plan.stage_to_infer().is_some() {
            let features =
                infer_features(&job, self.storage, Arc::new(self.indexes.clone())).await?;
            job.plan = job.plan.with_features(features)?;
        }
        Ok(job)
    }

    /// The part of [`Self::open`] in which only the scanner reads shards. If the job's plan has a
    /// [stage to infer](Plan::stage_to_infer), the caller has to fill that in before it can run.
    pub async fn index(&self, plan: Plan, files: Listing, seed: u64) -> Result<Job> {
        let Self { storage, indexes, scanner, progress } = *self;
        let mut extent = Extent::default();
        let mut check_shard = |summary: &Summary, names: Option<&Schema>| {
            extent.add(summary);
            // With no scan to save, the checks of the whole job give the better message.
            if !progress.is_scanning() {
                return Ok(());
            }
            if let Some(schema) = names {
                forebay_transforms::check_names(&plan, schema)?;
            }
            self.check_room(&plan, &extent)
        };
        let source = plan.source();
        let mut manifest =
            forebay_formats::manifest(source, files, indexes, scanner, progress, &mut check_shard)
                .await?;
        if matches!(source.format, Format::TfRecord(_)) {
            ledger::annotate(&mut manifest, storage).await;
        }
        Ok(Job { plan, manifest: Arc::new(manifest), seed, kernel_version: KERNEL_VERSION })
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
