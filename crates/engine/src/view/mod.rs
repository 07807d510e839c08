//! Reads the records of a view from the stored ones.
//!
//! Filters and splits are applied as imposed blocks are unpacked, so only what they keep takes room.
//! Sliding windows, packed rows and classes, the *upper* layers, then take any rows that they like of
//! the result.

mod below;
mod documents;
mod layers;
mod measurements;
mod packed;
mod reader;
mod scattered;
mod sliding;

use std::sync::Arc;

use forebay_compile::InputPlan;
use forebay_formats::Dataset;
use forebay_plan::Result;

pub(crate) use self::{below::BlocksBelow, measurements::Measurements, scattered::Scattered};
use self::{
    packed::PackedReader,
    reader::{LowerReader, UpperReader},
};
use crate::{
    blocks::{BlockReader, SliceReader},
    peers::Owners,
    resources::JobResources,
    source::InMemory,
    unpack::{ImposedBlocks, PartReader},
};

/// An input's imposed blocks, and what reads parts of them.
pub(crate) type Imposed = (Arc<ImposedBlocks>, Arc<PartReader>);

/// What all inputs of one branch share.
pub(crate) struct BranchReader {
    pub measurements: Arc<Measurements>,
    /// Reads the records that the lower layers keep.
    pub lower: Arc<dyn SliceReader>,
    /// If the inputs have upper layers: the blocks below those.
    pub imposed: Option<Imposed>,
}

impl BranchReader {
    /// For the branch of `input`.
    pub fn new(
        resources: &Arc<JobResources>,
        input: &Arc<InputPlan>,
        owners: &Owners,
    ) -> Result<Self> {
        let (data, memory) = (&resources.data, &resources.context.memory);
        let mut lower: Arc<dyn SliceReader> = match data.table_of(&input.branch) {
            Some(table) => Arc::new(InMemory::new(table)),
            None => {
                let (stored, indexes) =
                    (Arc::clone(&input.view.stored.manifest), Arc::clone(&data.indexes));
                Arc::new(
                    Dataset::new(
                        &input.source,
                        stored,
                        &input.fields,
                        data.storage.clone(),
                        indexes,
                        memory,
                    )?
                    .with_narrow_tokens(),
                )
            }
        };
        let measurements = Measurements::new(resources, &input.branch);
        let below = input.view.has_upper_layers().then(|| Arc::new(input.below_upper_layers()));
        if below.as_ref().unwrap_or(input).is_numbered {
            lower = Arc::new(LowerReader::new(&input.view, &measurements, lower));
        }
        let mut reader = Self { measurements, lower, imposed: None };
        if let Some(below) = below {
            reader.imposed = reader.open_imposed(resources, &below, owners)?;
        }
        Ok(reader)
    }

    /// The imposed blocks of `input`, which has no upper layers, if it has any.
    pub fn open_imposed(
        &self,
        resources: &JobResources,
        input: &Arc<InputPlan>,
        owners: &Owners,
    ) -> Result<Option<Imposed>> {
        if !input.read.has_imposed_blocks {
            return Ok(None);
        }
        let blocks = resources.unpacker.open(
            input,
            Arc::clone(&self.lower),
            resources.data.storage.clone(),
        )?;
        let parts = PartReader::new(Arc::clone(input), Arc::clone(&blocks), owners.clone());
        Ok(Some((blocks, Arc::new(parts))))
    }

    /// What reads any blocks of `input`, and the imposed blocks that it takes them from.
    pub fn blocks_of(
        &self,
        resources: &JobResources,
        input: &Arc<InputPlan>,
        owners: &Owners,
    ) -> Result<(Arc<dyn BlockReader>, Option<Imposed>)> {
        let has_upper_layers = input.view.has_upper_layers();
        let imposed = if has_upper_layers {
            self.imposed.clone()
        } else {
            self.open_imposed(resources, input, owners)?
        };
        let mut reader: Arc<dyn BlockReader> = match &imposed {
            Some((_, parts)) => parts.clone(),
            None => self.lower.clone(),
        };
        if let Some((_, packed)) = input.view.packed() {
            reader =
                Arc::new(PackedReader::new(resources, input, packed, &self.measurements, reader)?);
        } else if has_upper_layers {
            let stages = resources.stages(&input.branch, 0);
            reader = Arc::new(UpperReader::new(input, &self.measurements, reader, stages));
        }
        Ok((reader, imposed))
    }
}
