//! The stages that make the records to be ordered out of the stored ones.

use super::{Declaration, Function, Role, Version};
use crate::{Args, arguments::arguments};

arguments! {
    /// Keeps the records that meet a condition.
    pub struct Filter {
        /// SQL text, or a Python predicate as `module:function`.
        condition: String,
        /// The predicate's other arguments.
        kwargs: Args = Args::new(),
        /// The user's name for the code of the predicate, and of any `map` before it.
        version: Option<Version> = None,
        /// Set by the Python package if the predicate cannot be imported.
        is_local as "local": bool = false,
        /// Set by the Python package beside a `version`, to tell apart the functions up to here that
        /// cannot be imported, and so have no names of their own.
        code: Option<String> = None,
        /// Set by the Python package if the predicate has a parameter `rng`.
        takes_rng as "rng": bool = false,
    }
}

impl Declaration for Filter {
    fn role(&self) -> Role {
        Role::View
    }

    fn function(&self) -> Option<Function<'_>> {
        let is_name = |text: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '.')
        };
        // No SQL condition is two names around a colon.
        let names = self.condition.split_once(':');
        let is_importable = names.is_some_and(|(module, name)| is_name(module) && is_name(name));
        let Self { condition: name, kwargs, is_local, .. } = self;
        (*is_local || is_importable).then_some(Function { name, kwargs, is_local: *is_local })
    }

    fn is_measured(&self) -> bool {
        true
    }

    fn version(&self) -> Option<&Version> {
        self.version.as_ref()
    }
}

arguments! {
    /// Keeps one of several disjoint random parts of the records.
    pub struct RandomSplit {
        /// The parts' sizes: fractions that add up to 1, or counts that add up to all records.
        fractions: Vec<f64>,
        /// The part to keep, from 0.
        part: usize,
        /// Picks the split. The loader's seed has no say in it.
        seed: u64 = 0,
        /// Records with one value of this field stay together.
        by: Option<String> = None,
    }
}

impl Declaration for RandomSplit {
    fn role(&self) -> Role {
        Role::View
    }

    fn is_measured(&self) -> bool {
        self.by.is_some()
    }
}

arguments! {
    /// Makes a record of each run of consecutive records in a shard.
    pub struct SlidingWindow {
        /// The records in a run.
        size: u64,
        /// How many records apart runs begin.
        stride: u64 = 1,
        /// No run holds two values of this field.
        by: Option<String> = None,
    }
}

impl Declaration for SlidingWindow {
    fn role(&self) -> Role {
        Role::View
    }

    fn is_measured(&self) -> bool {
        self.by.is_some()
    }

    fn joins_records(&self) -> bool {
        true
    }
}
