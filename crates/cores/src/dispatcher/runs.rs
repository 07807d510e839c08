//! Which of a job's readers are the ranks of one training run. Runs share a job's batches, and
//! nothing else.

use std::{collections::BTreeMap, time::Instant};

use forebay_plan::{Error, Layout, Result};
use forebay_proto::{MAX_RUN_NAME_BYTES, v1};

use super::{
    ConnectionId,
    rates::ReadRates,
    readers::{ActiveJob, JOB_LINGER},
};

/// Readers with the same key are the ranks of one run.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RunKey {
    pub name: String,
    world_size: u64,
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

impl ActiveJob {
    /// How many readers take each batch: one for each run, or for each reader of the same rank.
    pub fn copies(&mut self) -> u32 {
        if let Some(copies) = self.copies {
            return copies;
        }
        let mut counts = BTreeMap::<(u64, u64), u32>::new();
        for reader in self.readers.values() {
            *counts.entry((reader.layout.world_size, reader.layout.rank)).or_default() += 1;
        }
        // Ranks come one by one, so the one that is there most often stands for all.
        let mut by_world_size = BTreeMap::<u64, u32>::new();
        for ((world_size, _), count) in counts {
            let most = by_world_size.entry(world_size).or_default();
            *most = count.max(*most);
        }
        *self.copies.insert(by_world_size.values().sum())
    }

    pub fn forget_failed_runs(&mut self, now: Instant) {
        for reader in self.readers.values() {
            if let Some(failed) = self.failed_runs.get_mut(&reader.run) {
                failed.last_read = now;
            }
        }
        self.failed_runs.retain(|_, failed| now - failed.last_read <= JOB_LINGER);
    }

    /// The error of a run, if no run is left that has not failed.
    pub fn failure(&self) -> Option<&Error> {
        let (_, failed) = self.failed_runs.first_key_value()?;
        let mut readers = self.readers.values();
        readers.all(|reader| self.failed_runs.contains_key(&reader.run)).then_some(&failed.error)
    }

    /// The runs that have readers or have just failed, by name.
    pub fn run_statuses(&self) -> Vec<v1::RunStatus> {
        let blank = |key: &RunKey| v1::RunStatus {
            name: key.name.clone(),
            world_size: key.world_size,
            failure: self.failed_runs.get(key).map(|failed| (&failed.error).into()),
            ..Default::default()
        };
        let mut runs: BTreeMap<_, _> =
            self.failed_runs.keys().map(|key| (key, blank(key))).collect();
        for reader in self.readers.values() {
            let run = runs.entry(&reader.run).or_insert_with(|| blank(&reader.run));
            let ReadRates { rate, demand, wait_share, .. } = reader.rates;
            let epoch = reader.cursor().epoch;
            run.epoch = if run.readers == 0 { epoch } else { run.epoch.min(epoch) };
            run.readers += 1;
            run.records_per_second += rate;
            run.demand_records_per_second += demand;
            run.wait_share += (wait_share - run.wait_share) / f64::from(run.readers);
        }
        runs.into_values().collect()
    }
}
