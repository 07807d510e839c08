//! What a job keeps for each of its runs: the work that it is billed, its failure and its status.

use std::{collections::BTreeMap, time::Instant};

use forebay_plan::{Error, ErrorKind};
use forebay_proto::v1;

use super::{
    rates::ReadRates,
    readers::{ActiveJob, ConnectedReader, JOB_LINGER},
    runs::{RunKey, Usage},
};

impl ActiveJob {
    /// Shares the latest work out among the readers, by the records that each has taken meanwhile.
    pub fn bill_readers(&mut self) {
        let taken = |reader: &ConnectedReader| reader.report.map_or(0, |report| report.records);
        let new =
            |reader: &ConnectedReader| taken(reader).saturating_sub(reader.billed_records) as f64;
        let all: f64 = self.readers.values().map(new).sum();
        let Usage { cpu_seconds, bytes_read } = std::mem::take(&mut self.unbilled);
        let equal_part = 1.0 / self.readers.len() as f64;
        for reader in self.readers.values_mut() {
            let part = if all > 0.0 { new(reader) / all } else { equal_part };
            reader.usage.cpu_seconds += part * cpu_seconds;
            reader.usage.bytes_read += part * bytes_read;
            reader.billed_records = taken(reader);
        }
    }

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
        let failed =
            self.failed_runs.values().find(|own| own.error.kind() != ErrorKind::Cancelled)?;
        let mut readers = self.readers.values();
        readers.all(|reader| self.failed_runs.contains_key(&reader.run)).then_some(&failed.error)
    }

    /// The runs that have readers or have just failed, by name. Together they need `needed_workers`.
    pub fn run_statuses(&self, needed_workers: f64) -> Vec<v1::RunStatus> {
        let blank = |key: &RunKey| v1::RunStatus {
            name: key.name.clone(),
            world_size: key.world_size,
            failure: self.failed_runs.get(key).map(|failed| (&failed.error).into()),
            ..Default::default()
        };
        let mut runs: BTreeMap<_, _> =
            self.failed_runs.keys().map(|key| (key, blank(key))).collect();
        let mut readers = Vec::from_iter(self.readers.values());
        readers.sort_by_key(|reader| reader.layout.rank);
        let all_demand: f64 = readers.iter().map(|reader| reader.rates.demand).sum();
        for reader in readers {
            let run = runs.entry(&reader.run).or_insert_with(|| blank(&reader.run));
            let ReadRates { rate, demand, wait_share, .. } = reader.rates;
            let epoch = reader.cursor().epoch;
            run.epoch = if run.readers == 0 { epoch } else { run.epoch.min(epoch) };
            if run.readers == 0 {
                run.host.clone_from(&reader.host);
            }
            run.readers += 1;
            run.cpu_seconds += reader.usage.cpu_seconds;
            run.bytes_read = run.bytes_read.saturating_add(reader.usage.bytes_read as u64);
            run.needed_workers += needed_workers * demand / all_demand.max(f64::MIN_POSITIVE);
            run.records_per_second += rate;
            run.demand_records_per_second += demand;
            run.wait_share += (wait_share - run.wait_share) / f64::from(run.readers);
        }
        runs.into_values().collect()
    }
}
