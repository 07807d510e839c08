//! Which imposed blocks lie below some records of an input that has upper layers.

use std::{collections::BTreeSet, sync::Arc};

use forebay_compile::InputPlan;
use forebay_plan::{Block, Result, view::Layer};

use super::{Measurements, layers::Layers};
use crate::unpack::PartReader;

pub(crate) struct BlocksBelow {
    /// From the input's records to those of `packed`, or else to those that `parts` reads.
    layers: Layers,
    packed: Option<Arc<Layer>>,
    pub parts: Arc<PartReader>,
}

impl BlocksBelow {
    pub fn new(
        input: &InputPlan,
        measurements: &Arc<Measurements>,
        parts: &Arc<PartReader>,
    ) -> Arc<Self> {
        let upper = &input.view.layers[input.view.lower_layers()..];
        let packed = input.view.packed().map(|(_, layer)| Arc::clone(layer));
        let layers = match &packed {
            Some(packed) => Layers::new(&packed.own, &upper[1..], measurements),
            None => Layers::new(&upper[0].parent, upper, measurements),
        };
        Arc::new(Self { layers, packed, parts: Arc::clone(parts) })
    }

    /// The whole imposed blocks that the input's `blocks` are made of.
    pub async fn of(&self, blocks: &[Block]) -> Result<Vec<Block>> {
        let mut extents = self.layers.extents(blocks).await?;
        if let Some(packed) = &self.packed {
            for rows in std::mem::take(&mut extents) {
                let rows = packed.own.numbers(&rows);
                let ends = [rows.start, rows.end - 1];
                let segments = self.layers.measurements.segments(packed, &ends).await?;
                let numbers: BTreeSet<_> = segments.iter().flatten().map(|own| own.0).collect();
                if let Some((&first, &last)) = numbers.first().zip(numbers.last()) {
                    extents.extend(packed.parent.blocks(first..last + 1));
                }
            }
        }
        Ok(extents.iter().flat_map(|extent| self.parts.blocks_over(extent)).collect())
    }
}
