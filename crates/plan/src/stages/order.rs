//! The stages that decide which records come, and in what order.

use std::collections::BTreeMap;

use super::{Declaration, FieldValues, Role};
use crate::arguments::arguments;

arguments! {
    /// Puts the records in a new order each epoch. The sizes' defaults follow from the data.
    #[derive(Copy, Default)]
    pub struct Shuffle {
        /// The records in a window.
        buffer_size: Option<u64> = None,
        /// The records in a block.
        block_size: Option<u64> = None,
        /// How many compressed shards or row groups to mix at a time.
        interleave: Option<u64> = None,
    }
}

impl Declaration for Shuffle {
    fn role(&self) -> Role {
        Role::Choose
    }
}

arguments! {
    /// Keeps the first records, or steps after `batch`.
    pub struct Take {
        /// How many.
        n: u64,
    }
}

impl Declaration for Take {
    fn role(&self) -> Role {
        Role::Choose
    }
}

arguments! {
    /// Leaves out the first records, or steps after `batch`.
    pub struct Skip {
        /// How many.
        n: u64,
    }
}

impl Declaration for Skip {
    fn role(&self) -> Role {
        Role::Choose
    }
}

arguments! {
    /// Goes over the records again, shuffled and augmented afresh.
    pub struct Repeat {
        /// How many times in all. With `None` there is no end.
        count: Option<u64> = None,
    }
}

impl Declaration for Repeat {
    fn role(&self) -> Role {
        Role::Regroup
    }
}

arguments! {
    /// Gives each value of a field an equal share of the epoch.
    pub struct Balance {
        /// The field.
        field: String,
        /// Other shares, by each value as text.
        weights: Option<BTreeMap<String, f64>> = None,
    }
}

impl Declaration for Balance {
    fn role(&self) -> Role {
        Role::Choose
    }

    fn is_measured(&self) -> bool {
        true
    }
}

arguments! {
    /// Brings records of similar length together.
    pub struct Bucket {
        /// The field whose length counts, or whose value if it is a number.
        field: String,
        /// The positions in a run of similar records.
        size: u64 = 256,
    }
}

impl Declaration for Bucket {
    fn role(&self) -> Role {
        Role::Choose
    }

    fn is_measured(&self) -> bool {
        true
    }
}

arguments! {
    /// Groups records into batches.
    pub struct Batch {
        /// The records in one rank's batch.
        size: u64,
        /// Whether to keep whole steps only.
        drop_remainder: bool = false,
        /// The ragged fields to pad, each with its filler.
        pad: FieldValues = FieldValues::default(),
        /// The name of the field that tells records from the filler of a short batch.
        mask: Option<String> = None,
        /// Cleared by a loader with a `collate_fn`, which takes records of any shapes.
        stacks as "stack": bool = true,
    }
}

impl Batch {
    /// Batches of `size` records, with no options.
    pub fn of(size: u64) -> Self {
        Self { size, drop_remainder: false, pad: FieldValues::default(), mask: None, stacks: true }
    }
}

impl Declaration for Batch {
    fn role(&self) -> Role {
        Role::Regroup
    }
}
