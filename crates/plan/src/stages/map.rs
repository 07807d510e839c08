//! The stage that calls users' own Python.

use super::Declaration;
use crate::arguments::arguments;

arguments! {
    /// Calls a Python function on each record, or after `batch` on each batch.
    pub struct Map {
        /// The function, as `module:function` if it can be imported.
        function as "fn": String,
        /// Whether Python's and NumPy's global generators are seeded for each call.
        seed_globals: bool = true,
        /// Set by the Python package if the function cannot be imported, so only the trainer has it.
        is_local as "local": bool = false,
        /// Set by the Python package if the function has a parameter `rng`.
        takes_rng as "rng": bool = false,
    }
}

/// A Python function that a stage calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function<'a> {
    /// `module:function`, if it can be imported.
    pub name: &'a str,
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
        Some(Function { name: &self.function, is_local: self.is_local })
    }
}
