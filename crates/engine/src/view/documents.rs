//! Reads the documents that packed rows are made of, through the stages before `pack_sequences`.

use std::{collections::BTreeMap, sync::Arc};

use forebay_compile::InputPlan;
use forebay_memory::{Consumer, LruMap, Reservation, Tier};
use forebay_plan::{Result, view::Segment};
use forebay_transforms::Phase;

use super::{Measurements, Scattered};
use crate::{
    blocks::BlockReader,
    picks::{MAX_IDLE_TIME, Picks},
    resources::JobResources,
    source::{Cached, RecordSource},
    stages::{Part, StageRunner},
    task::{SharedLoad, TaskContext, yield_now},
};

/// A document of more tokens is needed by many reads, so they share it until each has had its part.
const LONG_TOKENS: u32 = 1 << 15;

pub(super) struct DocumentReader {
    pub input: Arc<InputPlan>,
    pub stages: StageRunner,
    source: Arc<dyn RecordSource>,
    long: Arc<LruMap<u64, SharedLoad<LongDocument>>>,
}

struct LongDocument {
    part: Arc<Part>,
    _reservation: Reservation,
}

impl DocumentReader {
    /// For the documents below `rows`, which `lower` reads.
    pub fn new(
        resources: &JobResources,
        rows: &InputPlan,
        measurements: &Arc<Measurements>,
        lower: Arc<dyn BlockReader>,
    ) -> Result<Self> {
        let input = Arc::new(rows.below_upper_layers());
        let stages = resources.stages(&input.branch, 0);
        let mut source: Arc<dyn RecordSource> =
            Arc::new(Scattered::new(&input, measurements, Arc::clone(&lower)));
        if input.branch.plan.caches_documents() {
            source = Cached::open(resources, &input, source, lower, &stages)?;
        }
        let long = LruMap::new(&resources.context.memory, Tier::Window, Some(MAX_IDLE_TIME));
        Ok(Self { input, stages, source, long })
    }

    /// Parts that hold the valid ones of the documents of these `rows`, each once.
    pub async fn read(
        &self,
        rows: &[Vec<(u64, Segment)>],
        task: &TaskContext,
    ) -> Result<Vec<Arc<Part>>> {
        // By number: the tokens in each document, and how many of them are wanted.
        let mut wanted = BTreeMap::<u64, (u32, u64)>::new();
        for (number, segment) in rows.iter().flatten() {
            wanted.entry(*number).or_insert((segment.document_len, 0)).1 +=
                segment.tokens.len() as u64;
        }
        let (long, short): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|(_, (len, _))| *len > LONG_TOKENS);
        let (short, mut parts) = (Vec::from_iter(short.into_iter().map(|own| own.0)), Vec::new());
        for numbers in short.chunks(self.input.part_rows() as usize) {
            if !parts.is_empty() {
                yield_now().await;
            }
            parts.push(Arc::new(self.make(numbers, task).await?));
        }
        for (number, (len, tokens)) in long {
            let load = self.long.get_or_insert_with(number, || self.load(number, task));
            let loaded = load.wait().await.inspect_err(|_| self.long.remove(number))?;
            parts.push(Arc::clone(&loaded.part));
            self.long.mark_served(number, tokens, len.into());
        }
        Ok(parts)
    }

    fn load(&self, number: u64, task: &TaskContext) -> SharedLoad<LongDocument> {
        let (source, stages) = (Arc::clone(&self.source), self.stages.clone());
        let picks = Picks::of_numbers(self.input.number, [number].into_iter());
        task.spawn_shared(|task| async move {
            let fetched = source.fetch(picks, &task).await?;
            let part = stages.run(Phase::BeforeJoining, fetched, 0, &task).await?;
            let bytes = part.table.held_bytes() as u64;
            let _reservation = task.job.memory.charge(Consumer::Windows, bytes);
            Ok(LongDocument { part: Arc::new(part), _reservation })
        })
    }

    async fn make(&self, numbers: &[u64], task: &TaskContext) -> Result<Part> {
        let picks = Picks::of_numbers(self.input.number, numbers.iter().copied());
        let fetched = self.source.fetch(picks, task).await?;
        self.stages.run(Phase::BeforeJoining, fetched, 0, task).await
    }
}
