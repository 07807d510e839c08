//! Which of a job's readers are the ranks of one training run. Runs share a job's batches, and
//! nothing else.

use std::time::Instant;

use forebay_plan::{Error, Layout, Result};
use forebay_proto::{MAX_RUN_NAME_BYTES, v1};

use super::{ConnectionId, rates::clamp_seconds};

/// Readers with the same key are the ranks of one run.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RunKey {
    pub name: String,
    pub world_size: u64,
    /// Set for a reader that has neither a name nor other ranks.
    only_reader: Option<ConnectionId>,
}

impl RunKey {
    pub fn new(name: &str, layout: Layout, connection: ConnectionId) -> Result<Self> {
        if name.len() > MAX_RUN_NAME_BYTES {
            return Err(Error::pipeline(format!(
                "a run's name may have {MAX_RUN_NAME_BYTES} bytes; shorten it"
            )));
        }
        let only_reader = (name.is_empty() && layout.world_size == 1).then_some(connection);
        Ok(Self { name: name.into(), world_size: layout.world_size, only_reader })
    }
}

/// Every request of the run's readers gets its error, until they have all been gone for a while.
pub(super) struct FailedRun {
    pub error: Error,
    pub last_read: Instant,
}

/// What workers have spent.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub cpu_seconds: f64,
    pub bytes_read: f64,
}

impl Usage {
    pub fn add_load(&mut self, load: &v1::JobLoad) {
        self.cpu_seconds += clamp_seconds(load.busy_seconds);
        self.bytes_read += load.bytes_read as f64;
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.cpu_seconds += other.cpu_seconds;
        self.bytes_read += other.bytes_read;
    }
}
