//! `--shuffle` in two passes: each record gets a random key, and the records are sorted by key.

use forebay_compile::JobPlan;
use forebay_formats::ledger::ResumePoint;
use forebay_plan::{Draws, Job, Plan, RecordId, Result, Stage, StageKey};

use super::{
    blocks::{blocks_in, kept_records},
    copy::Sink,
    sorter::{Scratch, Sorter},
};
use crate::progress::Progress;

/// Whether a job's order makes every permutation equally likely. A plain job must have a `shuffle`.
///
/// Such a job is packed in that order. The answer thus decides the shards, and can never change.
pub(super) fn is_uniform(plan: &JobPlan, total: u64) -> bool {
    if !plan.job.plan.is_plain() {
        return false;
    }
    let (order, shards) = (&plan.inputs[0].order, &plan.job.manifest().shards);
    let is_one_window = total == 0 || order.window_around(0, 0).end >= total;
    if is_one_window || shards.iter().all(|shard| shard.summary.records <= 1) {
        return true;
    }
    // Blocks of one record are permuted uniformly, but only within each group of shards.
    let has_larger_blocks =
        blocks_in(plan.job.manifest(), kept_records(&plan.job)).into_iter().any(|numbered| {
            numbered.block.len() > 1 && (numbered.is_imposed || order.sizes().block > 1)
        });
    !has_larger_blocks && order.is_one_group() && !order.is_interleaved()
}

/// The job whose records a [`Shuffler`] is given. It reads the source from front to back, unless a
/// `skip` or a `take` chooses from the order of its `shuffle` stage.
pub(super) fn first_pass(job: &Job) -> Result<JobPlan> {
    if !job.plan.is_plain() {
        // Its `shuffle` may decide which records come, and its views name stages by their indices.
        return JobPlan::new(job.clone(), 1);
    }
    let mut pipeline = job.plan.pipeline().clone();
    for (index, stage) in job.plan.stages().iter().enumerate().rev() {
        match stage {
            Stage::Skip(_) | Stage::Take(_) => break,
            Stage::Shuffle(_) => drop(pipeline.stages.remove(index)),
            _ => {}
        }
    }
    JobPlan::new(Job { plan: Plan::new(pipeline)?, ..job.clone() }, 1)
}

/// Takes all records, and then gives them in an order that their count and the seed alone decide.
pub(super) struct Shuffler {
    sorter: Sorter,
    /// The keys, one draw for each record. No value comes twice, so there are no ties.
    keys: Draws,
    records: u64,
}

impl Shuffler {
    pub fn new(seed: u64, scratch: &Scratch) -> Self {
        let keys = StageKey::new("pack", 0).draws(seed, 0, RecordId::new(0));
        Self { sorter: Sorter::new(scratch), keys, records: 0 }
    }

    pub async fn drain_into(self, sink: &mut impl Sink) -> Result<()> {
        let (progress, mut taken) = (Progress::new("packing", "record", 0), 0);
        let pass_on = async |_, record: &[u8]| {
            taken += 1;
            if taken % 256 == 0 {
                progress.set(taken as u64, self.records);
            }
            // Any record may come next, so a run that goes on from here reads from the start.
            sink.push(record, ResumePoint { position: 0, taken }).await
        };
        self.sorter.drain(pass_on).await
    }
}

impl Sink for Shuffler {
    async fn push(&mut self, record: &[u8], _: ResumePoint) -> Result<()> {
        self.records += 1;
        self.sorter.add(self.keys.bits(), record)
    }
}
