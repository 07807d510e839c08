//! Views: which of a source's stored records are ordered.
//!
//! A view is a list of [`Step`]s, each of which keeps some records of the one before. The order needs
//! only how many each keeps of each block, and that is all that a job holds. Which they are follows
//! from a formula, or from [`Measurement`]s that workers load when they read those blocks.

mod bitmap;
mod chunks;
mod layer;
mod measurement;
mod packing;
mod split;

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

pub(crate) use self::split::check_fractions;
pub use self::{
    bitmap::Bitmap,
    chunks::{Chunks, Numbering},
    layer::{Chosen, Followed, Layer},
    measurement::{BadRecords, HASHES, MAX_CLASSES, Measurement, NO_VALUE, Values, hash_value},
    packing::{Packer, Packing, Segment},
    split::{Split, split_hashes, split_sizes},
};
use crate::digest;

/// What a branch's stages make of its stored records, before those are ordered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// In the order in which records meet them.
    pub steps: Vec<Arc<Step>>,
    /// For `balance`: each value of its field, with a step that keeps that value's records.
    pub classes: Option<Classes>,
    /// For `bucket`: the records' lengths.
    pub lengths: Option<Arc<Measured>>,
    /// What the user should know. It is no part of a job's definition or name.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

impl View {
    /// Whether it leaves the stored records as they are.
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.classes.is_none() && self.lengths.is_none()
    }
}

/// Keeps some records in their order, or joins them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Which records.
    pub choice: Choice,
    /// For `sliding_window`: each record that is kept begins a window of this many.
    pub width: Option<u64>,
}

impl Step {
    /// Whether each of its records is made of several.
    pub fn joins_records(&self) -> bool {
        self.width.is_some() || matches!(self.choice, Choice::Packed(_))
    }

    /// The measurement that it follows, if any.
    pub fn measured(&self) -> Option<&Arc<Measured>> {
        match &self.choice {
            Choice::Measured { measured, .. } | Choice::Packed(Packed { measured, .. }) => {
                Some(measured)
            }
            _ => None,
        }
    }
}

/// Which records a [`Step`] keeps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Choice {
    /// Those of these numbers.
    Slice(Range<u64>),
    /// One part of a random split.
    Split(Split),
    /// In each shard, one in this many, as far as a window fits.
    Stride(u64),
    /// Those that a measurement marks.
    Measured {
        /// The measurement.
        measured: Arc<Measured>,
        /// If it holds hashes: those to keep.
        hashes: Option<Range<u16>>,
        /// How many records are kept of each [cell](Chunks).
        counts: Vec<u64>,
    },
    /// All of them, packed into rows.
    Packed(Packed),
}

/// The rows that `pack_sequences` makes of a branch's documents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Packed {
    /// The measurement that has each document's length.
    pub measured: Arc<Measured>,
    /// How they are packed.
    pub packer: Packer,
    /// The rows of each [cell](Chunks). Those of cells that are packed together count for the first.
    pub counts: Vec<u64>,
    /// The tokens in all documents.
    pub tokens: u64,
    /// Those that go through the stages if each row is made alone: see [`Packing::touched_tokens`].
    pub touched_tokens: u64,
    /// The lists that are left out, as some document's is not as long as its tokens.
    pub unpacked_fields: Vec<String>,
}

/// The records of a branch by the value of one field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Classes {
    /// The measurement that has each record's value.
    pub measured: Arc<Measured>,
    /// Each value as text, in sorted order, with its records in each [cell](Chunks) that has any.
    pub counts: Vec<(String, Vec<(u32, u64)>)>,
}

/// Names the [`Measurement`]s of one stage on one branch, one for each [chunk](Chunks).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Measured {
    /// The stage's index in the branch.
    pub stage: usize,
    /// A digest of all that decides the measurements, besides the files.
    pub recipe: String,
    /// Whether the recipe really does decide them, so that a later run may look them up by it.
    pub is_repeatable: bool,
    /// The checksum of each.
    pub checksums: Vec<u64>,
    /// The measurements themselves, if the records are in the trainer's memory.
    #[serde(skip)]
    pub resident: Vec<Arc<[u8]>>,
}

impl Measured {
    /// The name under which a chunk's measurement is stored. Its `checksum` is part of that unless
    /// it is repeatable, so that only a job which has just measured it can find it.
    pub fn key(&self, chunks: &Chunks, chunk: usize, checksum: u64) -> String {
        let shards = &chunks.records().manifest.shards;
        let blocks = chunks.records().blocks(chunks.numbers(chunk));
        let blocks: Vec<_> =
            blocks.map(|own| (shards[own.shard].file.lasting(), own.records)).collect();
        let checksum = (!self.is_repeatable).then_some(checksum);
        digest(&(measurement::VERSION, &self.recipe, blocks, checksum))
    }
}
