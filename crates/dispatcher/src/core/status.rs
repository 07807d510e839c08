//! The core's account of itself: rates, bottlenecks and the number of workers that it wants.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use forebay_plan::JobId;
use forebay_proto::v1;

use super::{Core, Reader, Running, Worker};
use crate::{
    rates::{Appetite, Usage, sane},
    scaling::Capacity,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(900);
/// A reader that has not reported for this long is suspended, and takes nothing. A worker that has
/// not worked on a job for this long is none of that job's.
const STALE: Duration = Duration::from_secs(4);
/// A new worker has to fetch jobs and windows, and its start has to pass out of the readers' rates.
const SETTLING: Duration = Duration::from_secs(6);
const SETTLING_SHARE: f64 = 0.2;

/// What all readers have reported since the dispatcher started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub records: f64,
    pub bytes: f64,
    pub skipped: f64,
    pub reassigned: f64,
    pub seconds: f64,
    pub wait_seconds: f64,
}

impl Totals {
    pub(super) fn add(&mut self, report: &v1::Report, before: &v1::Report) {
        self.records += report.records.saturating_sub(before.records) as f64;
        self.bytes += report.bytes.saturating_sub(before.bytes) as f64;
        self.skipped += report.skipped.saturating_sub(before.skipped) as f64;
        self.reassigned += report.reassigned.saturating_sub(before.reassigned) as f64;
        self.seconds += sane(report.seconds - before.seconds);
        self.wait_seconds += sane(report.wait_seconds - before.wait_seconds);
    }
}

impl Core {
    /// Takes stock of the jobs' needs, about once a second.
    pub(super) fn look(&mut self, now: Instant) {
        if self.looked.is_some_and(|looked| now - looked < LOOK_INTERVAL) {
            return;
        }
        self.looked = Some(now);
        let (mut capacity, mut new_threads) = (Capacity::default(), 0.0);
        let mut usages = BTreeMap::<JobId, Usage>::new();
        for worker in self.fleet.workers.values_mut().filter(|worker| !worker.draining) {
            let threads = worker.registration.threads;
            capacity.workers += 1;
            capacity.threads += f64::from(threads);
            if now - worker.joined < SETTLING {
                new_threads += f64::from(threads);
            }
            worker.jobs.retain(|_, worked| now - *worked <= STALE);
            let Some(usage) = worker.production.usage(threads) else { continue };
            capacity.usage += usage;
            worker.jobs.keys().for_each(|job| *usages.entry(job.clone()).or_default() += usage);
        }
        capacity.settling = new_threads > SETTLING_SHARE * capacity.threads;
        for (id, running) in &mut self.jobs {
            let (mut sum, mut measured) = (Appetite::default(), 0.0);
            for reader in running.readers.values_mut() {
                let appetite = reader.consumption.appetite(&running.job.plan.profile);
                let appetite = appetite.filter(|_| now - reader.heard <= STALE);
                reader.appetite = appetite.unwrap_or_default();
                sum.rate += reader.appetite.rate;
                sum.demand += reader.appetite.demand;
                sum.wait_share += reader.appetite.wait_share;
                measured += f64::from(appetite.is_some());
            }
            sum.wait_share /= measured.max(1.0);
            let usage = usages.get(id).copied().unwrap_or(capacity.usage);
            running.need.look(now, sum, usage, &capacity);
        }
        let read = self.jobs.values().filter(|running| !running.readers.is_empty());
        let needs: Vec<_> = read.map(|running| &running.need).collect();
        self.desired.look(&needs, !needs.is_empty() || self.openings > 0, &capacity);
        self.history.sample(needs.iter().map(|need| need.appetite), capacity.usage);
        self.capacity = capacity;
    }

    /// How many workers would keep all readers fed.
    pub fn desired_workers(&self) -> u32 {
        self.desired.workers()
    }

    /// The workers and jobs as they are now.
    pub fn status(&self) -> v1::GetStatusResponse {
        let worker = |Worker { registration, draining, records, production, .. }: &Worker| {
            let usage = production.usage(registration.threads).unwrap_or_default();
            v1::WorkerStatus {
                worker_id: registration.worker_id,
                address: registration.address.clone(),
                threads: registration.threads,
                memory_bytes: registration.memory_bytes,
                draining: *draining,
                records: *records,
                records_per_second: usage.rate,
                busy_share: usage.busy_share(),
                storage_share: usage.storage_share(),
            }
        };
        let reader = |reader: &Reader| v1::ReaderStatus {
            rank: reader.layout.rank,
            world_size: reader.layout.world_size,
            report: Some(reader.report.unwrap_or_default()),
            records_per_second: reader.appetite.rate,
            demand_records_per_second: reader.appetite.demand,
            wait_share: reader.appetite.wait_share,
        };
        let job = |Running { job, readers, failure, need, .. }: &Running| {
            let mut readers: Vec<_> = readers.values().map(reader).collect();
            readers.sort_by_key(|reader| reader.rank);
            v1::JobStatus {
                job_id: job.id.to_string(),
                source: job.plan.job.manifest.root().into(),
                records: job.opened.records,
                readers,
                failure: failure.as_ref().map(Into::into),
                bottleneck: need.bottleneck.max(v1::Bottleneck::None).into(),
                needed_workers: self.capacity.in_workers(need.threads),
                records_per_second: need.appetite.rate,
                demand_records_per_second: need.appetite.demand,
                wait_share: need.appetite.wait_share,
            }
        };
        let jobs: Vec<_> = self.jobs.values().map(job).collect();
        let worst = jobs.iter().max_by(|a, b| a.wait_share.total_cmp(&b.wait_share));
        v1::GetStatusResponse {
            workers: self.fleet.workers.values().map(worker).collect(),
            desired_workers: self.desired.workers(),
            errors: self.history.errors(),
            bottleneck: worst.map_or(v1::Bottleneck::None, v1::JobStatus::bottleneck).into(),
            jobs,
        }
    }
}
