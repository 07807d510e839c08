//! The measurements of one branch, loaded when they are needed and kept until the pool needs their room.

use std::sync::Arc;

use bytes::Bytes;
use forebay_compile::{BranchPlan, MeasuringPlan};
use forebay_memory::{Consumer, LruMap, Reservation, Tier};
use forebay_plan::{
    Result,
    view::{Chosen, Chunks, Followed, Layer, Measured, Measurement, Segment},
};
use futures::{FutureExt, StreamExt, TryStreamExt, future::BoxFuture, stream};
use tokio::sync::OnceCell;

use crate::{Measurer, resources::JobResources};

/// The measurements that one call loads at a time.
const MAX_LOADS: usize = 32;

pub(crate) struct Measurements {
    resources: Arc<JobResources>,
    branch: Arc<BranchPlan>,
    /// By the index of their stage, and their chunk.
    loaded: Arc<LruMap<(usize, usize), OnceCell<Loaded>>>,
}

struct Loaded {
    chosen: Chosen,
    _reservation: Reservation,
}

/// A loaded measurement, which is not evicted while this is held.
struct Held(Arc<OnceCell<Loaded>>);

impl Held {
    fn chosen(&self) -> Option<&Chosen> {
        self.0.get().map(|loaded| &loaded.chosen)
    }
}

impl Measurements {
    pub fn new(resources: &Arc<JobResources>, branch: &Arc<BranchPlan>) -> Arc<Self> {
        let loaded = LruMap::new(&resources.context.memory, Tier::Index, None);
        Arc::new(Self { resources: Arc::clone(resources), branch: Arc::clone(branch), loaded })
    }

    /// Takes records' `numbers` from the last of `layers` to the parent of the first.
    pub async fn parents(&self, layers: &[Arc<Layer>], mut numbers: Vec<u64>) -> Result<Vec<u64>> {
        for layer in layers.iter().rev() {
            self.load_together(layer, &numbers).await?;
            let (mut parents, mut last) =
                (Vec::with_capacity(numbers.len()), None::<(usize, Held)>);
            while let Some(&start) = numbers.get(parents.len()) {
                if let Some((followed, chunk)) = layer.measurements().zip(layer.chunk_of(start))
                    && last.as_ref().is_none_or(|(known, _)| *known != chunk)
                {
                    last = Some((chunk, self.get(followed, chunk).await?));
                }
                let run = numbers[parents.len()..]
                    .iter()
                    .zip(start..)
                    .take_while(|(own, next)| *own == next);
                let chosen = last.as_ref().and_then(|(_, held)| held.chosen());
                layer.append_parents(start..start + run.count() as u64, chosen, &mut parents);
            }
            numbers = parents;
        }
        Ok(numbers)
    }

    /// The segments of each of these `rows` of a `layer` that packs, each after its document's number.
    pub async fn segments(&self, layer: &Layer, rows: &[u64]) -> Result<Vec<Vec<(u64, Segment)>>> {
        self.load_together(layer, rows).await?;
        let followed = layer.measurements().expect("packing follows a measurement");
        let (mut all, mut last) = (Vec::with_capacity(rows.len()), None::<(usize, Held)>);
        for (chunk, row) in rows.iter().filter_map(|&row| layer.place_in_chunk(row)) {
            if last.as_ref().is_none_or(|(known, _)| *known != chunk) {
                last = Some((chunk, self.get(followed, chunk).await?));
            }
            let Some(Chosen::Packed(packing)) = last.as_ref().and_then(|(_, held)| held.chosen())
            else {
                unreachable!("packing measures tokens")
            };
            let first = followed.chunks.numbers(chunk).start;
            all.push(
                packing.segments(row).map(|own| (first + u64::from(own.document), own)).collect(),
            );
        }
        Ok(all)
    }

    /// Loading the measurements of many blocks one by one would add up the store's latency.
    async fn load_together(&self, layer: &Layer, numbers: &[u64]) -> Result<()> {
        let Some(followed) = layer.measurements() else { return Ok(()) };
        let runs = numbers.chunk_by(|a, b| a + 1 == *b);
        let mut absent: Vec<_> = runs.filter_map(|run| layer.chunk_of(run[0])).collect();
        absent.sort_unstable();
        absent.dedup();
        absent.retain(|&chunk| !self.loaded.contains((followed.measured.stage, chunk)));
        let load = |chunk| self.get(followed, chunk).map(|held| held.map(drop));
        stream::iter(absent).map(load).buffer_unordered(MAX_LOADS).try_collect().await
    }

    /// The lengths of the records with these sorted `numbers`, which `chunks` cut.
    pub async fn lengths(
        &self,
        measured: &Measured,
        chunks: &Chunks,
        numbers: &[u64],
    ) -> Result<Vec<f32>> {
        let (mut runs, mut rest) = (Vec::new(), numbers);
        while let Some(&first) = rest.first() {
            let (chunk, run);
            chunk = chunks.chunk_of(first);
            (run, rest) =
                rest.split_at(rest.partition_point(|&number| number < chunks.numbers(chunk).end));
            runs.push(async move {
                let held = self
                    .get(Followed { measured, chunks, hashes: None, packer: None }, chunk)
                    .await?;
                let first = chunks.numbers(chunk).start;
                let Some(Chosen::Lengths(all)) = held.chosen() else {
                    unreachable!("bucket measures lengths")
                };
                Result::<Vec<_>>::Ok(
                    run.iter().map(|number| all[(number - first) as usize]).collect(),
                )
            });
        }
        stream::iter(runs).buffered(MAX_LOADS).try_concat().await
    }

    async fn get(&self, followed: Followed<'_>, chunk: usize) -> Result<Held> {
        let Followed { measured, chunks, .. } = followed;
        let cell = self.loaded.get_or_insert_with((measured.stage, chunk), OnceCell::new);
        let load = async || {
            let chosen =
                Chosen::new(self.load(measured, chunks, chunk).await?.values, followed, chunk);
            let _reservation =
                self.resources.context.memory.charge(Consumer::Indexes, chosen.held_bytes() as u64);
            Result::<_>::Ok(Loaded { chosen, _reservation })
        };
        cell.get_or_try_init(load).await?;
        Ok(Held(cell))
    }

    /// A measurement that the store has lost is made again.
    fn load<'a>(
        &'a self,
        measured: &'a Measured,
        chunks: &'a Chunks,
        chunk: usize,
    ) -> BoxFuture<'a, Result<Measurement>> {
        async move {
            let (numbers, checksum) = (chunks.numbers(chunk), measured.checksums[chunk]);
            let decode = |bytes: Bytes| {
                let (measurement, own) = Measurement::decode(&bytes, numbers.end - numbers.start)?;
                (own == checksum).then_some(measurement)
            };
            let stored = match measured.resident.get(chunk) {
                Some(bytes) => Some(Bytes::from_owner(Arc::clone(bytes))),
                None => {
                    self.resources.data.indexes.get(&measured.key(chunks, chunk, checksum)).await
                }
            };
            if let Some(measurement) = stored.and_then(decode) {
                return Ok(measurement);
            }
            let BranchPlan { number, plan, view, .. } = &*self.branch;
            let is_its_step = |layer: &Arc<Layer>| {
                layer.measurements().is_some_and(|own| own.measured.stage == measured.stage)
            };
            let steps_before = view.layers.iter().position(is_its_step).unwrap_or(view.steps.len());
            let plan = Arc::new(MeasuringPlan::new(
                *number,
                plan,
                measured.stage,
                view.prefix(steps_before),
            )?);
            let measurer = Measurer::with_resources(&self.resources, Arc::clone(&plan))?;
            decode(measurer.measure(chunk, Arc::default()).await?)
                .ok_or_else(|| plan.not_repeatable(chunk))
        }
        .boxed()
    }
}
