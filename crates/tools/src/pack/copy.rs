//! Encodes a job's records on many threads, and passes them on in the job's order.

use std::{ops::Range, sync::Arc};

use forebay_client::LoaderOptions;
use forebay_compile::JobPlan;
use forebay_formats::ledger::ResumePoint;
use forebay_formats::{Dataset, IndexStore};
use forebay_pack::Encoder;
use forebay_plan::{Error, Result, Stage, stages::Role};
use forebay_storage::Storage;
use futures::TryStreamExt;

use super::{
    blocks::{blocks_in, kept_records},
    read::{self, Encoded, Step, Steps},
    slices::{self, Stretch},
    sorter::{Scratch, Sorter},
};
use crate::progress::Progress;

/// What takes framed records.
pub(super) trait Sink {
    /// `next` is the point after the record.
    async fn push(&mut self, record: &[u8], next: ResumePoint) -> Result<()>;
}

/// Puts records back in the order of their positions. Each has to be a chunk of its own.
struct Reorder(Sorter);

impl Sink for Reorder {
    async fn push(&mut self, record: &[u8], next: ResumePoint) -> Result<()> {
        self.0.add(next.position, record)
    }
}

impl Reorder {
    async fn drain_into(self, sink: &mut impl Sink) -> Result<()> {
        let pass_on = async |position, record: &[u8]| {
            sink.push(record, ResumePoint { position, taken: 1 }).await
        };
        self.0.drain(pass_on).await
    }
}

/// What a block has given since [`Step::Hold`].
struct Held {
    records: Reorder,
    bad_records: Vec<Error>,
    done_before: u64,
}

pub(super) struct Copier {
    pub plan: Arc<JobPlan>,
    pub storage: Storage,
    pub indexes: IndexStore,
    /// For a job that does more than choose among the stored records of one source, by position.
    pub loader: LoaderOptions,
    pub encoder: Arc<Encoder>,
    pub threads: usize,
    pub scratch: Scratch,
}

/// How far a copy has got.
struct Tally {
    progress: Progress,
    done: u64,
    total: u64,
    skipped: u64,
}

impl Copier {
    /// Gives `sink` the records at these positions. `action` names the progress bar.
    pub async fn copy(
        &self,
        positions: Range<u64>,
        action: &'static str,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let Self { plan, storage, indexes, .. } = self;
        let progress = Progress::new(action, "record", positions.start);
        let tally =
            &mut Tally { progress, done: positions.start, total: positions.end, skipped: 0 };
        let only_chooses =
            |stage: &Stage| stage.role() == Role::Choose || matches!(stage, Stage::SkipErrors(_));
        if !plan.job.plan.is_plain() || !plan.job.plan.stages().iter().all(only_chooses) {
            let steps = read::from_loader(plan, self.loader.clone(), positions).await?;
            return self.run(steps, tally, sink).await;
        }
        let dataset = Dataset::of_all_fields(&plan.job, storage.clone(), Arc::new(indexes.clone()));
        let dataset = &Arc::new(dataset?);
        if !plan.inputs[0].read.has_imposed_blocks {
            return self.run(read::from_source(plan, dataset, positions), tally, sink).await;
        }
        if !plan.job.plan.sequence().is_shuffled() {
            return self.run(slices::in_order(plan, dataset, positions), tally, sink).await;
        }
        let blocks = blocks_in(plan.job.manifest(), kept_records(&plan.job));
        let mut rest = positions;
        while !rest.is_empty() {
            let stretch = Stretch::take_from(plan, &mut rest);
            let mut reorder = Reorder(Sorter::new(&self.scratch));
            self.run(stretch.in_stored_order(plan, dataset, &blocks), tally, &mut reorder).await?;
            reorder.drain_into(sink).await?;
        }
        Ok(())
    }

    async fn run(&self, steps: Steps, tally: &mut Tally, sink: &mut impl Sink) -> Result<()> {
        let encode = async |step| match step {
            Step::Hold => Ok(Step::Hold),
            Step::Release => Ok(Step::Release),
            Step::Chunk(work) => self.encode(work).await.map(Step::Chunk),
        };
        let mut steps = steps.map_ok(|step| encode(step)).try_buffered(self.threads + 1);
        let mut held: Option<Held> = None;
        while let Some(step) = steps.try_next().await? {
            match step {
                Step::Hold => {
                    if let Some(discarded) = held {
                        tally.done = discarded.done_before;
                    }
                    let records = Reorder(Sorter::new(&self.scratch));
                    held = Some(Held { records, bad_records: Vec::new(), done_before: tally.done });
                }
                Step::Release => {
                    let Held { records, bad_records, .. } = held.take().expect("Hold came first");
                    self.skip(bad_records, tally)?;
                    records.drain_into(sink).await?;
                }
                Step::Chunk(Encoded { records, bad_records }) => {
                    tally.done += (records.len() + bad_records.len()) as u64;
                    if let Some(held) = &mut held {
                        // Those after the first that passes the limit are never looked at.
                        if held.bad_records.len() as u64 <= self.error_limit() {
                            held.bad_records.extend(bad_records);
                        }
                        push_all(records, &mut held.records).await?;
                    } else {
                        self.skip(bad_records, tally)?;
                        push_all(records, sink).await?;
                    }
                    tally.progress.set(tally.done, tally.total);
                }
            }
        }
        Ok(())
    }

    async fn encode(&self, work: read::Work) -> Result<Encoded> {
        let encoder = self.encoder.clone();
        let encoded = tokio::task::spawn_blocking(move || work(&encoder)).await;
        encoded.map_err(|error| Error::internal(error.to_string()))?
    }

    fn error_limit(&self) -> u64 {
        self.plan.program.error_limit().unwrap_or(0)
    }

    fn skip(&self, bad_records: Vec<Error>, tally: &mut Tally) -> Result<()> {
        for error in bad_records {
            if tally.skipped >= self.error_limit() {
                return Err(forebay_compile::too_many_skipped(&error, self.error_limit()));
            }
            tally.skipped += 1;
            tracing::warn!("skipped {error}");
        }
        Ok(())
    }
}

async fn push_all(records: Vec<(Vec<u8>, ResumePoint)>, sink: &mut impl Sink) -> Result<()> {
    for (record, next) in records {
        sink.push(&record, next).await?;
    }
    Ok(())
}
