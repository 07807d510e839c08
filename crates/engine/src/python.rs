//! Users' Python, as `map` runs it.

mod process;
mod runner;

use std::path::PathBuf;

pub use self::runner::Host;
pub(crate) use self::runner::{CallFailure, Runner};

/// The Python that a worker may run for `map`.
#[derive(Clone, Debug, Default)]
pub struct Python {
    /// The interpreter that the command was installed for. With none, it is `FOREBAY_PYTHON`, or
    /// else `python3`.
    pub interpreter: Option<PathBuf>,
    /// The modules named in `--allow-python`.
    pub modules: Vec<String>,
}
