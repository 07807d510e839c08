//! Whether a job fits. An engine asks when it admits the job, and the first scan asks ahead of that.

use forebay_plan::{Error, Result, human_bytes};

use crate::{admitted_bytes, limit_to_admit};

/// The settings of the spill folder, for messages.
pub const SPILL_FLAGS: &str =
    "the worker's --spill or --spill-size, or the embedded loader's spill or spill_size";

/// The memory and the spill folder that a job will run in.
pub trait Room: Send + Sync {
    /// The memory that jobs are admitted for.
    fn memory(&self) -> u64;

    /// Fails, with a [`no_room_error`], unless the spill folder can hold `bytes`.
    fn check_spill(&self, bytes: u64) -> Result<()>;

    /// Fails if imposed blocks of `bytes` fit neither in memory nor in the spill folder.
    fn check_blocks(&self, bytes: u64) -> Result<()> {
        if bytes <= admitted_bytes(self.memory()) {
            return Ok(());
        }
        self.check_spill(bytes)
    }
}

/// The largest memory and the largest spill budget among a fleet's workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FleetRoom {
    /// The memory, in bytes.
    pub memory: u64,
    /// The spill budget, in bytes.
    pub spill: u64,
}

impl Room for FleetRoom {
    fn memory(&self) -> u64 {
        self.memory
    }

    fn check_spill(&self, bytes: u64) -> Result<()> {
        if bytes <= self.spill {
            return Ok(());
        }
        let budget = human_bytes(self.spill);
        Err(no_room_error(
            &format!("at least {} at a time", human_bytes(bytes)),
            &format!("no worker's spill folder has room (the largest budget is {budget})"),
        ))
    }
}

/// The error for blocks that fit neither in memory nor, because of `spill_problem`, on disk.
pub fn no_room_error(how_much: &str, spill_problem: &str) -> Error {
    Error::pipeline(format!(
        "this data has to be unpacked {how_much}, which does not fit in memory, and \
         {spill_problem}; change {SPILL_FLAGS}"
    ))
}

/// Fails if a window of `bytes` does not fit in `memory`. The remedy depends on whether the job
/// shuffles whole imposed blocks.
pub fn check_window(bytes: u64, memory: u64, shuffles_whole_blocks: bool) -> Result<()> {
    let needed = limit_to_admit(bytes);
    if needed <= memory {
        return Ok(());
    }
    let remedy = if shuffles_whole_blocks {
        "that includes the order of whole shards or row groups, so use shuffle(interleave=4)"
    } else {
        "lower shuffle's buffer_size"
    };
    Err(Error::pipeline(format!(
        "shuffling holds {} of this data at a time, which needs a memory budget of {}, but the \
         budget is {}; {remedy}, or raise the worker's --memory or the embedded loader's memory",
        human_bytes(bytes),
        human_bytes(needed),
        human_bytes(memory),
    )))
}
