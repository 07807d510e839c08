//! Reads records by their sorted numbers, with few reads for those that lie close together.

use std::sync::Arc;

use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::Result;
use futures::{FutureExt, future::BoxFuture};

use super::{
    Measurements,
    layers::{Layers, pick},
};
use crate::{
    blocks::BlockReader, picks::Picks, source::RecordSource, stages::Fetched, task::TaskContext,
};

pub(crate) struct Scattered {
    layers: Layers,
    lower: Arc<dyn BlockReader>,
}

impl Scattered {
    /// For the records of `input`, which `lower` reads.
    pub fn new(
        input: &InputPlan,
        measurements: &Arc<Measurements>,
        lower: Arc<dyn BlockReader>,
    ) -> Self {
        Self { layers: Layers::new(input.view.records(), &[], measurements), lower }
    }
}

impl RecordSource for Scattered {
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        async move {
            let numbers: Vec<_> = picks.records.iter().map(|record| record.number).collect();
            let mut parts = Vec::new();
            for cover in self.layers.covers(&numbers) {
                parts.push(pick(self.lower.read(&cover.blocks, task).await?, &cover.picks)?);
            }
            Ok(Fetched::new(Rows::concat(parts)?, picks.records))
        }
        .boxed()
    }
}
