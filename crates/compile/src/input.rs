//! One source of a job's records.

use std::sync::Arc;

use forebay_plan::{Identity, Job, Manifest, Order, Source};

use crate::ReadProfile;

/// A source with its data and its order: all that it takes to fetch the source's records.
pub struct InputPlan {
    /// The source.
    pub source: Source,
    /// Its data.
    pub manifest: Arc<Manifest>,
    /// The fields that the stages need of it, in the source's order.
    pub fields: Vec<String>,
    /// Which of its records is at each position.
    pub order: Order,
    /// How it is best read.
    pub read: ReadProfile,
}

impl InputPlan {
    pub(crate) fn new(job: &Job, fields: &[String], ranks: u64) -> Self {
        let order = Order::new(job.plan.sequence(), &job.manifest, job.seed);
        Self {
            source: job.plan.source().clone(),
            manifest: Arc::clone(&job.manifest),
            fields: fields.to_vec(),
            read: ReadProfile::new(job, &order, ranks),
            order,
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity::new(&self.order, &self.manifest)
    }

    pub(crate) fn warnings(&self) -> impl Iterator<Item = String> {
        let manifest = &self.manifest;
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
        manifest.warnings.iter().cloned().chain(left_out).chain(cut)
    }
}
