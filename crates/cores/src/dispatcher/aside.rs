//! The workers that one job does without for a while: the faulty, and the stragglers.
//!
//! Readers tell which workers fail where others do not, and which keep their loops waiting. Their
//! word counts for their own job alone, so no team can take a worker from another. When its time is
//! up, a worker gets batches again, and is either cleared or set aside for twice as long.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use forebay_plan::Error;
use forebay_proto::v1;

use super::{
    fleet::Fleet,
    rates::{ThreadUsage, WorkDone, clamp_seconds},
};

/// Trying a faulty worker costs a moment, and trying a straggler a second or so of waiting.
const FIRST_FAULTY_TIME: Duration = Duration::from_secs(15);
const FIRST_STRAGGLER_TIME: Duration = Duration::from_secs(60);
const MAX_DOUBLINGS: u32 = 4;
/// A worker that has made batches again for this long is cleared.
const TRIAL: Duration = Duration::from_secs(10);
/// How much of the earlier evaluations still counts at the next.
const MEMORY: f64 = 0.9;
/// A straggler holds up the loops for this share of their time, and this many times as long for each
/// record as the median worker does.
const MIN_WAIT_SHARE: f64 = 0.03;
const MIN_WAIT_FACTOR: f64 = 8.0;
/// Waits also fall unevenly by chance, as when each worker in turn reads a window. So unless its
/// threads are this much slower too, it has to cause most of them, and for longer.
const MIN_COST_FACTOR: f64 = 2.0;
const MIN_PART_OF_WAITS: f64 = 0.8;
const LATE_EVALUATIONS_IF_SLOW: f64 = 2.5;
const LATE_EVALUATIONS: f64 = 4.5;
/// It is set aside only if its records would take the others to no more than this of their time.
const MAX_USED_SHARE: f64 = 0.8;
const MAX_REASON_BYTES: usize = 500;

struct SetAside {
    is_straggler: bool,
    reason: String,
    until: Instant,
    times: u32,
    has_worked_since: bool,
}

/// Fading sums over the evaluations.
#[derive(Default)]
struct Conduct {
    work: WorkDone,
    wait_seconds: f64,
    late_evaluations: f64,
    /// The part of the wait that has come since the last evaluation.
    latest_wait_seconds: f64,
    /// Whether a reader has given up on it since then. It then causes few waits, however slow it is.
    was_abandoned: bool,
}

impl Conduct {
    fn wait_per_record(&self) -> f64 {
        self.wait_seconds / self.work.records.max(1.0)
    }
}

#[derive(Default)]
pub(super) struct AsideTable {
    workers: BTreeMap<u64, SetAside>,
    conduct: BTreeMap<u64, Conduct>,
    /// The time of all the job's readers, as a fading sum.
    reader_seconds: f64,
}

impl AsideTable {
    /// Those that get no batches now.
    pub fn excluded_ids(&self, now: Instant) -> BTreeSet<u64> {
        self.workers.iter().filter(|(_, own)| now < own.until).map(|(&id, _)| id).collect()
    }

    pub fn is_faulty(&self, worker_id: u64) -> bool {
        self.workers.get(&worker_id).is_some_and(|own| !own.is_straggler)
    }

    /// Those that are excluded or on trial.
    pub fn statuses(&self, fleet: &Fleet) -> Vec<v1::SetAsideWorker> {
        self.workers.keys().filter_map(|&id| self.status(id, fleet)).collect()
    }

    pub fn status(&self, worker_id: u64, fleet: &Fleet) -> Option<v1::SetAsideWorker> {
        let SetAside { is_straggler, reason, .. } = self.workers.get(&worker_id)?;
        let address = fleet.registration(worker_id)?.address.clone();
        Some(v1::SetAsideWorker {
            worker_id,
            address,
            is_straggler: *is_straggler,
            reason: reason.clone(),
        })
    }

    pub fn record_load(&mut self, now: Instant, worker_id: u64, load: &v1::JobLoad) {
        let latest = WorkDone {
            records: load.records as f64,
            busy_seconds: clamp_seconds(load.busy_seconds),
        };
        self.conduct.entry(worker_id).or_default().work.fade_and_add(1.0, latest);
        if let Some(own) = self.workers.get_mut(&worker_id) {
            own.has_worked_since |= now >= own.until && load.records > 0;
        }
    }

    /// Returns the workers that it has set aside for their faults.
    pub fn handle_complaints(
        &mut self,
        now: Instant,
        complaints: &v1::Complaints,
        fleet: &Fleet,
    ) -> Vec<u64> {
        for (worker_id, &seconds) in &complaints.wait_seconds {
            if let Some(conduct) = self.conduct.get_mut(worker_id) {
                conduct.latest_wait_seconds += clamp_seconds(seconds);
            }
        }
        for worker_id in &complaints.abandoned {
            self.conduct.entry(*worker_id).and_modify(|conduct| conduct.was_abandoned = true);
        }
        let mut faulty_ids = Vec::new();
        for (&worker_id, failure) in &complaints.faults {
            // Any further lines are a traceback, which the recent errors have.
            let mut reason = Error::from(failure.clone()).to_string();
            let line_end = reason.find('\n').unwrap_or(usize::MAX);
            reason.truncate(reason.floor_char_boundary(line_end.min(MAX_REASON_BYTES)));
            if fleet.is_serving(worker_id) && self.set_aside(now, worker_id, false, reason) {
                faulty_ids.push(worker_id);
            }
        }
        faulty_ids
    }

    /// Call it about once a second. Returns a straggler, if it has set one aside.
    pub fn evaluate(&mut self, now: Instant, reader_seconds: f64, fleet: &Fleet) -> Option<u64> {
        let is_cleared = |own: &SetAside| own.has_worked_since && now >= own.until + TRIAL;
        self.workers.retain(|&id, own| fleet.is_serving(id) && !is_cleared(own));
        let excluded_ids = self.excluded_ids(now);
        self.conduct.retain(|id, _| fleet.is_serving(*id) && !excluded_ids.contains(id));
        self.reader_seconds = self.reader_seconds * MEMORY + reader_seconds;
        for conduct in self.conduct.values_mut() {
            let latest = std::mem::take(&mut conduct.latest_wait_seconds);
            let is_late = latest > MIN_WAIT_SHARE * reader_seconds;
            conduct.work.fade_and_add(MEMORY, WorkDone::default());
            conduct.wait_seconds = conduct.wait_seconds * MEMORY + latest;
            conduct.late_evaluations = conduct.late_evaluations * MEMORY + f64::from(is_late);
        }
        let straggler_id = self.find_straggler(fleet);
        self.conduct.values_mut().for_each(|conduct| conduct.was_abandoned = false);
        let straggler_id = straggler_id?;
        let reason = "trainers waited for its batches while the other workers had time to spare";
        self.set_aside(now, straggler_id, true, reason.into()).then_some(straggler_id)
    }

    fn find_straggler(&self, fleet: &Fleet) -> Option<u64> {
        let by_wait = |(_, a): &(_, &Conduct), (_, b): &(_, &Conduct)| {
            a.was_abandoned.cmp(&b.was_abandoned).then(a.wait_seconds.total_cmp(&b.wait_seconds))
        };
        let (&worst_id, worst) = self.conduct.iter().max_by(by_wait)?;
        if worst.wait_seconds < MIN_WAIT_SHARE * self.reader_seconds && !worst.was_abandoned {
            return None;
        }
        let (mut usage, mut others) = (ThreadUsage::default(), Vec::new());
        for (id, other) in self.conduct.iter().filter(|(id, _)| **id != worst_id) {
            let worker = fleet.workers.get(id)?;
            usage += worker.meter.usage(worker.registration.threads)?;
            others.extend(Some(other).filter(|other| other.work.records > 0.0));
        }
        let sum = |value: fn(&Conduct) -> f64| others.iter().map(|own| value(own)).sum::<f64>();
        let median = |value: fn(&Conduct) -> f64| {
            let mut values = Vec::from_iter(others.iter().map(|own| value(own)));
            values.sort_unstable_by(f64::total_cmp);
            Some(values[values.len().checked_sub(1)? / 2])
        };
        let growth = 1.0 + worst.work.records / sum(|own| own.work.records);
        let has_room = (usage.busy_share() + usage.storage_share()) * growth < MAX_USED_SHARE;
        let stands_out =
            worst.wait_per_record() > MIN_WAIT_FACTOR * median(Conduct::wait_per_record)?;

        let usual_cost = median(|own| own.work.seconds_per_record())?;
        let is_slow = worst.work.seconds_per_record() > MIN_COST_FACTOR * usual_cost;
        let part_of_waits = worst.wait_seconds / (worst.wait_seconds + sum(|own| own.wait_seconds));
        let is_proven = worst.was_abandoned
            || self.workers.contains_key(&worst_id)
            || (is_slow && worst.late_evaluations >= LATE_EVALUATIONS_IF_SLOW)
            || (part_of_waits >= MIN_PART_OF_WAITS && worst.late_evaluations >= LATE_EVALUATIONS);
        (has_room && stands_out && is_proven).then_some(worst_id)
    }

    /// Returns `false` if it is excluded already.
    fn set_aside(
        &mut self,
        now: Instant,
        worker_id: u64,
        is_straggler: bool,
        reason: String,
    ) -> bool {
        let times = match self.workers.get(&worker_id) {
            Some(earlier) if now < earlier.until => return false,
            earlier => earlier.map_or(0, |earlier| earlier.times),
        };
        let first_time = if is_straggler { FIRST_STRAGGLER_TIME } else { FIRST_FAULTY_TIME };
        let until = now + first_time * (1 << times.min(MAX_DOUBLINGS));
        let entry =
            SetAside { is_straggler, reason, until, times: times + 1, has_worked_since: false };
        self.workers.insert(worker_id, entry);
        true
    }
}
