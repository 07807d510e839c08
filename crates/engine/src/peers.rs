//! Getting records from the worker that owns them.

use std::sync::Arc;

use bytes::Bytes;
use forebay_formats::Rows;
use forebay_plan::{Error, Result, Unit};
use futures::future::BoxFuture;

use crate::{meter::Wait, task::TaskContext};

/// The other workers of one job. The futures run on any executor.
pub trait Peers: Send + Sync {
    /// Whether it is known already that this process should read a unit itself.
    fn is_read_here(&self, unit: Unit) -> bool;

    /// What [`BatchExecutor::serve`](crate::BatchExecutor::serve) gives on the unit's owner, or
    /// `None` if this process should read the unit itself.
    fn ask_owner(&self, unit: Unit, records: Vec<u64>)
    -> BoxFuture<'static, Result<Option<Bytes>>>;
}

/// A job's [`Peers`], of which an embedded loader has none.
#[derive(Clone, Default)]
pub(crate) struct Owners(pub Option<Arc<dyn Peers>>);

impl Owners {
    /// The records of these numbers, unless this process should read their unit itself.
    pub async fn fetch(
        &self,
        unit: Unit,
        records: impl Iterator<Item = u64>,
        task: &TaskContext,
    ) -> Result<Option<Rows>> {
        let Some(peers) = self.peers_for(unit) else { return Ok(None) };
        let records: Vec<_> = records.collect();
        let count = records.len();
        let answer = task.job.meter.measure(Wait::Storage, peers.ask_owner(unit, records)).await?;
        let Some(message) = answer else { return Ok(None) };
        task.job.lane.make_eager();
        match forebay_spill::rows::from_message(&message) {
            Some((table, faults)) if table.rows == count => Ok(Some(Rows { table, faults })),
            _ => Err(Error::internal("another worker sent records that cannot be decoded")),
        }
    }

    /// Has the unit's owner start on it. Returns `false` if that is up to this process.
    pub async fn prepare(&self, unit: Unit) -> bool {
        let Some(peers) = self.peers_for(unit) else { return false };
        // Whatever goes wrong goes wrong again, and is reported, when a batch needs the unit.
        !matches!(peers.ask_owner(unit, Vec::new()).await, Ok(None))
    }

    fn peers_for(&self, unit: Unit) -> Option<&Arc<dyn Peers>> {
        self.0.as_ref().filter(|peers| !peers.is_read_here(unit))
    }
}

/// The error for a request that no worker with the same job would make.
pub(crate) fn not_in_job() -> Error {
    Error::pipeline("the records that were asked for are not in that part of the job")
}
