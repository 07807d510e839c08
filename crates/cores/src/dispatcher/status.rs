//! The core's account of itself: rates, bottlenecks and the number of workers that it wants.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use forebay_plan::JobId;
use forebay_proto::v1;

use super::{
    DispatcherCore, HistorySample,
    fleet::{Fleet, RegisteredWorker},
    rates::{ReadRates, ThreadUsage, clamp_seconds},
    readers::{ActiveJob, ConnectedReader},
    scaling::Capacity,
};

/// Just under a second, so that jitter in the ticks does not stretch it by a whole tick.
const EVALUATION_INTERVAL: Duration = Duration::from_millis(900);
/// A reader that has not reported for this long counts as suspended, and as taking nothing. A
/// worker that has not worked on a job for this long no longer counts as one of its workers.
const STALE_AFTER: Duration = Duration::from_secs(4);
/// A new worker has to fetch jobs and windows, and then the readers' rates have to catch up.
const WARM_UP: Duration = Duration::from_secs(6);
/// The whole fleet counts as warming up while more than this share of its threads are.
const MAX_WARMING_UP_SHARE: f64 = 0.2;

/// What all readers have reported since the dispatcher started.
#[derive(Clone, Copy, Default)]
pub struct ReaderTotals {
    /// The records that training loops have taken.
    pub records: f64,
    /// The bytes of the batches received.
    pub bytes: f64,
    /// The records that `skip_errors` left out.
    pub skipped: f64,
    /// The batches that were asked of another worker.
    pub reassigned: f64,
    /// How long jobs have been open.
    pub seconds: f64,
    /// How long training loops have waited.
    pub wait_seconds: f64,
}

impl ReaderTotals {
    /// Adds what a reader has done between two of its reports.
    pub(super) fn add_growth(&mut self, previous: &v1::Report, latest: &v1::Report) {
        self.records += latest.records.saturating_sub(previous.records) as f64;
        self.bytes += latest.bytes.saturating_sub(previous.bytes) as f64;
        self.skipped += latest.skipped.saturating_sub(previous.skipped) as f64;
        self.reassigned += latest.reassigned.saturating_sub(previous.reassigned) as f64;
        self.seconds += clamp_seconds(latest.seconds - previous.seconds);
        self.wait_seconds += clamp_seconds(latest.wait_seconds - previous.wait_seconds);
    }
}

impl DispatcherCore {
    /// How many workers would keep all readers fed.
    pub fn desired_workers(&self) -> u32 {
        self.desired_workers.get()
    }

    /// What all readers have reported so far.
    pub fn reader_totals(&self) -> ReaderTotals {
        self.reader_totals
    }

    /// How many workers have left without draining.
    pub fn lost_workers(&self) -> u64 {
        self.fleet.losses
    }

    /// The last few minutes, newest first.
    pub fn history(&self) -> Vec<HistorySample> {
        self.history.samples()
    }

    /// The workers and jobs as they are now.
    pub fn status(&self) -> v1::GetStatusResponse {
        self.status_for(None)
    }

    /// The same, but for a `team` without the jobs and the errors of others.
    pub fn status_for(&self, team: Option<&str>) -> v1::GetStatusResponse {
        let may_see = |owner: &str| team.is_none_or(|team| team == owner);
        let (mut errors, mut openings) = (self.history.errors(), self.opening_statuses());
        errors.retain(|error| may_see(&error.team));
        openings.retain(|opening| may_see(&opening.team));
        let jobs = self.jobs.values().filter(|active| may_see(active.job.team()));
        let jobs: Vec<_> = jobs.map(|job| job_status(job, &self.capacity, &self.fleet)).collect();
        let most_starved = jobs.iter().max_by(|a, b| a.wait_share.total_cmp(&b.wait_share));
        v1::GetStatusResponse {
            workers: self.fleet.workers.values().map(worker_status).collect(),
            desired_workers: self.desired_workers(),
            errors,
            openings,
            bottleneck: most_starved.map_or(v1::Bottleneck::None, v1::JobStatus::bottleneck).into(),
            jobs,
        }
    }

    /// Measures the workers and the readers, and works out what each job needs.
    pub(super) fn evaluate_if_due(&mut self, now: Instant) {
        if self.last_evaluated.is_some_and(|last| now - last < EVALUATION_INTERVAL) {
            return;
        }
        let seconds =
            self.last_evaluated.replace(now).map_or(0.0, |last| (now - last).as_secs_f64());
        let usage_by_job = self.measure_workers(now);
        for (id, active) in &mut self.jobs {
            let rates = measure_readers(now, active);
            let usage = usage_by_job.get(id).copied().unwrap_or(self.capacity.usage);
            active.demand.evaluate(now, rates, usage, &self.capacity);
            active.bill_readers();
            let straggler_id =
                active.aside.evaluate(now, seconds * active.readers.len() as f64, &self.fleet);
            if let Some(worker) = straggler_id.and_then(|id| active.aside.status(id, &self.fleet)) {
                self.history.record_set_aside(&active.job, &worker);
            }
            active.leases.exclude(active.aside.excluded_ids(now), &self.fleet, &active.job);
        }
        self.cap_teams();
        let jobs_with_readers = self.jobs.values().filter(|active| active.has_readers());
        let demands: Vec<_> = jobs_with_readers.map(|active| &active.demand).collect();
        self.desired_workers.evaluate(&demands, self.jobs_opening > 0, &self.capacity);
        self.history.record_sample(demands.iter().map(|demand| demand.rates), self.capacity.usage);
    }

    /// Cuts the needs of a team's jobs alike, until together they are within its `max_workers`.
    fn cap_teams(&mut self) {
        let mut needs = BTreeMap::<String, f64>::new();
        for active in self.jobs.values().filter(|active| active.has_readers()) {
            let workers = self.capacity.threads_as_workers(active.demand.needed_threads);
            *needs.entry(active.job.team().into()).or_default() += workers;
        }
        for active in self.jobs.values_mut() {
            let both = self.team_caps.get(active.job.team()).zip(needs.get(active.job.team()));
            active.demand.cap(both.map_or(1.0, |(&cap, need)| f64::from(cap) / need));
        }
    }

    /// Updates `capacity`. Returns, for each job, the usage of the workers that work on it.
    fn measure_workers(&mut self, now: Instant) -> BTreeMap<JobId, ThreadUsage> {
        let mut capacity = Capacity::default();
        let mut threads_warming_up = 0.0;
        let mut usage_by_job = BTreeMap::<JobId, ThreadUsage>::new();
        for worker in self.fleet.workers.values_mut().filter(|worker| !worker.is_draining) {
            let threads = worker.registration.threads;
            capacity.workers += 1;
            capacity.threads += f64::from(threads);
            if now - worker.joined < WARM_UP {
                threads_warming_up += f64::from(threads);
            }
            worker.last_worked_on.retain(|_, worked| now - *worked <= STALE_AFTER);
            if let Some(usage) = worker.meter.usage(threads) {
                capacity.usage += usage;
                for job_id in worker.last_worked_on.keys() {
                    *usage_by_job.entry(job_id.clone()).or_default() += usage;
                }
            }
        }
        capacity.is_warming_up = threads_warming_up > MAX_WARMING_UP_SHARE * capacity.threads;
        self.capacity = capacity;
        usage_by_job
    }
}

/// Updates the rates of a job's readers. Returns their sum, with the mean of their waits.
fn measure_readers(now: Instant, active: &mut ActiveJob) -> ReadRates {
    let mut total = ReadRates::default();
    let mut measured_readers = 0;
    for reader in active.readers.values_mut() {
        reader.rates = ReadRates::default();
        if now - reader.last_heard <= STALE_AFTER
            && let Some(rates) = reader.meter.rates(&active.job.plan.profile)
        {
            reader.rates = rates;
            total.rate += rates.rate;
            total.demand += rates.demand;
            total.local_rate += rates.local_rate;
            total.wait_share += rates.wait_share;
            measured_readers += 1;
        }
    }
    total.wait_share /= f64::from(measured_readers.max(1));
    total
}

fn worker_status(worker: &RegisteredWorker) -> v1::WorkerStatus {
    let registration = &worker.registration;
    let usage = worker.meter.usage(registration.threads).unwrap_or_default();
    v1::WorkerStatus {
        worker_id: registration.worker_id,
        address: registration.address.clone(),
        threads: registration.threads,
        memory_bytes: registration.memory_bytes,
        draining: worker.is_draining,
        records: worker.records,
        records_per_second: usage.rate,
        busy_share: usage.busy_share(),
        storage_share: usage.storage_share(),
    }
}

fn job_status(active: &ActiveJob, capacity: &Capacity, fleet: &Fleet) -> v1::JobStatus {
    let ActiveJob { job, demand, .. } = active;
    let mut readers: Vec<_> = active.readers.values().map(reader_status).collect();
    readers.sort_by_key(|reader| reader.rank);
    let bottleneck = match demand.bottleneck {
        v1::Bottleneck::Unspecified => v1::Bottleneck::None,
        evaluated => evaluated,
    };
    let needed_workers = capacity.threads_as_workers(demand.needed_threads);
    v1::JobStatus {
        team: job.team().into(),
        set_aside: active.aside.statuses(fleet),
        job_id: job.id.to_string(),
        source: job.root().into(),
        records: job.records(),
        readers,
        failure: active.failure().map(Into::into),
        runs: active.run_statuses(needed_workers),
        bottleneck: bottleneck.into(),
        needed_workers,
        records_per_second: demand.rates.rate,
        demand_records_per_second: demand.rates.demand,
        wait_share: demand.rates.wait_share,
    }
}

fn reader_status(reader: &ConnectedReader) -> v1::ReaderStatus {
    v1::ReaderStatus {
        run: reader.run.name.clone(),
        rank: reader.layout.rank,
        world_size: reader.layout.world_size,
        report: Some(reader.report.unwrap_or_default()),
        records_per_second: reader.rates.rate,
        demand_records_per_second: reader.rates.demand,
        wait_share: reader.rates.wait_share,
    }
}
