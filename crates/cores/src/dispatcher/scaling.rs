//! How many workers would keep the readers fed. This is evaluated about once a second.
//!
//! A job needs its readers' demand times the thread time that a record costs. That is true while
//! threads are what it lacks. If its readers wait although threads are idle, storage or the network
//! is the bottleneck. The job then asks only for what it uses, and some more so that a recovery can
//! show.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use forebay_proto::v1::{self, Bottleneck};

use super::rates::{ReadRates, ThreadUsage, WorkDone, clamp_seconds};

/// Workers are sized to be this busy, so that they can catch up after a hiccup.
const TARGET_BUSY_SHARE: f64 = 0.9;
/// Readers that wait less than this are fed.
const STARVED_WAIT_SHARE: f64 = 0.05;
/// Workers this busy are the bottleneck, unless they also wait this much for storage.
const SATURATED_BUSY_SHARE: f64 = 0.7;
const STORAGE_BOUND_SHARE: f64 = 0.2;
/// A job that storage or the network limits is sized to keep its workers this busy. It is far
/// enough below saturation that scaling down does not make threads look like the bottleneck.
const LIMITED_BUSY_SHARE: f64 = 0.5;
/// More workers are no use while the present ones are less busy than this.
const IDLE_FLEET_BUSY_SHARE: f64 = 0.5;
/// Storage or the network has set a [`Ceiling`] once it has kept readers waiting this much, in this
/// many evaluations in a row.
const CEILING_WAIT_SHARE: f64 = 0.2;
const CEILING_EVALUATIONS: u32 = 5;
/// A rate within this share of a ceiling is at that ceiling.
const CEILING_TOLERANCE: f64 = 0.15;
const CEILING_LIFETIME: Duration = Duration::from_secs(300);
/// The number falls only if the lower one would do with this much more demand, in this many
/// evaluations in a row.
const FALL_MARGIN: f64 = 1.1;
const FALL_EVALUATIONS: usize = 4;
/// How much of a job's earlier work still counts for the cost of a record when there is more.
const COST_MEMORY: f64 = 0.6;
const MAX_WORKERS: u32 = 10_000;
/// After a restart, readers need this many evaluations to come back and be measured.
const INHERITED_EVALUATIONS: u32 = 10;

/// The workers that take new splits, in sum.
#[derive(Clone, Copy, Default)]
pub(super) struct Capacity {
    pub workers: usize,
    pub threads: f64,
    /// Of the workers that have been measured.
    pub usage: ThreadUsage,
    /// Whether so many have only just joined that idle threads are no sign of a bottleneck.
    pub is_warming_up: bool,
}

impl Capacity {
    /// Threads as a number of average workers.
    pub fn threads_as_workers(&self, threads: f64) -> f64 {
        threads * self.workers as f64 / self.threads.max(1.0)
    }
}

/// A rate that storage or the network has not let a job pass.
struct Ceiling {
    bottleneck: Bottleneck,
    rate: f64,
    last_seen: Instant,
}

/// How many threads one job needs.
#[derive(Default)]
pub(super) struct JobDemand {
    /// Summed over the readers, but with their mean wait.
    pub rates: ReadRates,
    pub bottleneck: Bottleneck,
    pub needed_threads: f64,
    /// Whether its team's `max_workers` has cut that.
    is_capped: bool,
    busy_threads: f64,
    /// Whether more workers than there are now would be of no use to it.
    is_limited_elsewhere: bool,
    /// The workers' work since the last evaluation, and the fading sum of their work before it.
    latest_work: WorkDone,
    earlier_work: WorkDone,
    /// The evaluations in a row that have pointed to a ceiling.
    evaluations_at_ceiling: u32,
    ceiling: Option<Ceiling>,
}

impl JobDemand {
    pub fn record_load(&mut self, load: &v1::JobLoad) {
        // Readers' rates count a shared record once for each, so its cost is spread over them.
        self.latest_work.records += load.records as f64 + load.shared_records as f64;
        self.latest_work.busy_seconds += clamp_seconds(load.busy_seconds);
    }

    /// Scales its need by `factor`, which is below 1 if its team asks for too many workers.
    pub fn cap(&mut self, factor: f64) {
        self.is_capped = factor < 1.0;
        self.needed_threads *= factor.min(1.0);
    }

    /// `usage` is that of the workers that make this job's batches.
    pub fn evaluate(
        &mut self,
        now: Instant,
        rates: ReadRates,
        usage: ThreadUsage,
        capacity: &Capacity,
    ) {
        if self.latest_work.records > 0.0 {
            self.earlier_work.fade_and_add(COST_MEMORY, std::mem::take(&mut self.latest_work));
        }
        let seconds_per_record = self.earlier_work.seconds_per_record();
        self.rates = rates;
        self.busy_threads = (rates.rate - rates.local_rate) * seconds_per_record;
        let Some(bottleneck) = self.find_bottleneck(now, usage, capacity) else { return };
        self.bottleneck = bottleneck;
        self.needed_threads =
            (rates.demand - rates.local_rate) * seconds_per_record / TARGET_BUSY_SHARE;
        match bottleneck {
            Bottleneck::Storage | Bottleneck::Network => {
                let usable_threads = self.busy_threads / LIMITED_BUSY_SHARE;
                self.needed_threads = self.needed_threads.min(usable_threads);
                self.is_limited_elsewhere = true;
            }
            // The job's own workers are saturated. If the rest are idle, new ones would be too.
            Bottleneck::Cpu => {
                self.is_limited_elsewhere = capacity.usage.busy_share() < IDLE_FLEET_BUSY_SHARE;
            }
            Bottleneck::None | Bottleneck::Unspecified => self.is_limited_elsewhere = false,
        }
    }

    /// `None` if there is too little to go by, in which case the job's last need stands.
    fn find_bottleneck(
        &mut self,
        now: Instant,
        usage: ThreadUsage,
        capacity: &Capacity,
    ) -> Option<Bottleneck> {
        let ReadRates { rate, wait_share, .. } = self.rates;
        let is_fed = wait_share < STARVED_WAIT_SHARE;
        // The run is broken unless this evaluation gets as far as continuing it.
        let evaluations_at_ceiling = std::mem::take(&mut self.evaluations_at_ceiling);
        if let Some(ceiling) = &self.ceiling {
            let is_passed = rate > ceiling.rate * (1.0 + CEILING_TOLERANCE);
            if is_fed || is_passed || now - ceiling.last_seen > CEILING_LIFETIME {
                self.ceiling = None;
            }
        }
        if is_fed {
            return Some(Bottleneck::None);
        }
        if capacity.workers == 0 {
            self.bottleneck = Bottleneck::Cpu;
            return None;
        }
        let waits_for_storage = usage.storage_share() >= STORAGE_BOUND_SHARE;
        if usage.busy_share() >= SATURATED_BUSY_SHARE && !waits_for_storage {
            // If the job is still at its ceiling, it is other jobs that keep the threads busy.
            if let Some(ceiling) = &self.ceiling
                && rate >= ceiling.rate * (1.0 - CEILING_TOLERANCE)
            {
                return Some(ceiling.bottleneck);
            }
            return Some(Bottleneck::Cpu);
        }
        if capacity.is_warming_up {
            return None;
        }
        let bottleneck = if waits_for_storage { Bottleneck::Storage } else { Bottleneck::Network };
        if wait_share >= CEILING_WAIT_SHARE {
            self.evaluations_at_ceiling = evaluations_at_ceiling + 1;
        }
        if self.evaluations_at_ceiling >= CEILING_EVALUATIONS {
            self.ceiling = Some(Ceiling { bottleneck, rate, last_seen: now });
        }
        Some(bottleneck)
    }
}

/// The workers that all jobs needed at one evaluation.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Estimate {
    workers: u32,
    workers_with_margin: u32,
}

/// The number that is published. It rises at once, and falls only when that is clearly safe.
#[derive(Default)]
pub(super) struct DesiredWorkers {
    workers: u32,
    /// The previous dispatcher's number, which is a floor until this one has measured for itself.
    inherited: u32,
    /// The evaluations so far that had something to measure.
    evaluations: u32,
    /// Newest first.
    recent_estimates: VecDeque<Estimate>,
}

impl DesiredWorkers {
    pub fn get(&self) -> u32 {
        if self.evaluations < INHERITED_EVALUATIONS {
            return self.workers.max(self.inherited);
        }
        self.workers
    }

    /// Takes the number that a worker remembers from before it called.
    pub fn inherit(&mut self, workers: u32) {
        self.inherited = self.inherited.max(workers).min(MAX_WORKERS);
    }

    /// `demands` are those of the jobs that have readers.
    pub fn evaluate(&mut self, demands: &[&JobDemand], is_opening_job: bool, capacity: &Capacity) {
        let awaits_first_worker = capacity.workers == 0 && self.inherited == 0;
        let awaits_first_job = is_opening_job && demands.is_empty();
        if !awaits_first_worker && !awaits_first_job {
            self.evaluations = self.evaluations.saturating_add(1);
        }
        let has_work = is_opening_job || !demands.is_empty();
        if has_work && capacity.workers == 0 {
            // Nothing can be measured, so the last answer stands.
            self.workers = self.workers.max(1);
            return;
        }
        let least = u32::from(has_work);
        self.recent_estimates.truncate(FALL_EVALUATIONS - 1);
        self.recent_estimates.push_front(Estimate {
            workers: needed_workers(demands, capacity, 1.0).max(least),
            workers_with_margin: needed_workers(demands, capacity, FALL_MARGIN).max(least),
        });
        let peak = self.recent_estimates.iter().copied().max().unwrap_or_default();
        let must_rise = peak.workers > self.workers;
        let may_fall = peak.workers_with_margin < self.workers;
        if must_rise || may_fall {
            self.workers = peak.workers;
        }
    }
}

/// The workers for these jobs, if each needed `margin` times its threads.
fn needed_workers(demands: &[&JobDemand], capacity: &Capacity, margin: f64) -> u32 {
    let mut scalable_need = 0.0;
    let mut limited_need = 0.0;
    let mut limited_use = 0.0;
    for demand in demands {
        let need = demand.needed_threads / if demand.is_capped { margin } else { 1.0 };
        if demand.is_limited_elsewhere {
            limited_need += need;
            limited_use += demand.busy_threads;
        } else {
            scalable_need += need;
        }
    }
    let scalable_threads = margin * scalable_need;
    // Jobs that are limited elsewhere get the spare threads of the present fleet, or else just the
    // threads that they use now.
    let spare_threads = capacity.threads - scalable_threads;
    let limited_allowance = spare_threads.max(limited_use.min(capacity.threads));
    let threads = scalable_threads + (margin * limited_need).min(limited_allowance);
    // Rounding errors must not add a worker.
    let workers = (capacity.threads_as_workers(threads) - 1e-6).ceil();
    workers.min(f64::from(MAX_WORKERS)) as u32
}
