//! The stage that calls users' own Python.

use super::Declaration;
use crate::{Args, arguments::arguments};

arguments! {
    /// Calls a Python function on each record, or after `batch` on each batch.
    pub struct Map {
        /// The function, as `module:function` if it can be imported.
        function as "fn": String,
        /// The function's other arguments.
        kwargs: Args = Args::new(),
        /// Whether the global generators of Python and its libraries are seeded for each call.
        seed_globals: bool = true,
        /// Set by the Python package if the function cannot be imported, so only the trainer has it.
        is_local as "local": bool = false,
        /// Set by the Python package if the function has a parameter `rng`.
        takes_rng as "rng": bool = false,
    }
}

/// A Python function that a stage calls, or that makes a source's data set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Function<'a> {
    /// `module:function`, if it can be imported.
    pub name: &'a str,
    /// Its other arguments.
    pub kwargs: &'a Args,
    /// Whether only the trainer has it.
    pub is_local: bool,
}

impl<'a> Function<'a> {
    /// The module that has to be imported for it.
    pub fn module(self) -> Option<&'a str> {
        Some(self.name.split_once(':')?.0)
    }
}

impl Declaration for Map {
    fn is_random(&self) -> bool {
        self.takes_rng
    }

    fn is_worth_caching(&self) -> bool {
        true
    }

    fn function(&self) -> Option<Function<'_>> {
        Some(self.as_function())
    }

    fn unseen_changes(&self) -> Option<&'static str> {
        Some("runs code whose changes Forebay cannot see")
    }
}

impl Map {
    /// What it calls.
    pub fn as_function(&self) -> Function<'_> {
        Function { name: &self.function, kwargs: &self.kwargs, is_local: self.is_local }
    }
}
