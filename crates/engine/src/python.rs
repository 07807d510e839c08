//! Users' Python, as `map`, `filter` and `from_dataset` run it.
//!
//! It runs in the trainer's own interpreter, in processes forked from the trainer, or in processes
//! that import it afresh. `forebay/_calls.py` answers the same requests in all three.

mod descriptors;
mod fork_server;
mod interpreter;
mod pool;
mod process;
mod runner;

use std::{
    os::fd::BorrowedFd,
    path::PathBuf,
    sync::{Arc, atomic::AtomicUsize},
};

use bytes::Bytes;
use forebay_plan::Result;

pub(crate) use self::interpreter::{BranchPython, CallFailure, Warnings};
pub use self::{fork_server::ForkServer, pool::ModuleDigests, runner::Runner};

/// The Python that a worker may run.
#[derive(Clone, Debug, Default)]
pub struct Python {
    /// The interpreter that the command was installed for. With none, it is `FOREBAY_PYTHON`, or
    /// else `python3`.
    pub interpreter: Option<PathBuf>,
    /// The modules named in `--allow-python`.
    pub modules: Vec<String>,
}

/// The Python that this process runs in, as the Python package provides it.
pub trait Host: Send + Sync {
    /// Passes a request, given in pieces, to `forebay._calls`. `progress` gets the row in hand.
    fn answer(&self, request: &[&[u8]], progress: &Arc<AtomicUsize>) -> Result<Bytes>;

    /// Forks a process that runs `forebay._fork_server` on `socket`, and returns its id.
    fn fork(&self, socket: BorrowedFd) -> Result<u32>;

    /// The digests of these modules' source files, and of the files that they import beside them.
    fn digests(&self, modules: Vec<String>) -> Result<ModuleDigests>;
}
