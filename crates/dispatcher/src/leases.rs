//! Which worker has which split of one job.
//!
//! Splits are dealt round-robin, in proportion to each worker's speed. Every rank that asks about
//! a split hears of the same worker, so its window is read once. Since any worker can make any
//! batch, forgetting a lease or disagreeing about one costs only time.

use std::collections::{BTreeMap, BTreeSet};

use forebay_compile::{JobPlan, Reading};
use forebay_plan::{Cursor, Draws, Span, allows_module};

use crate::core::Fleet;

/// Where no window has to be shared, small splits balance best. This much is worth a lease.
const SMALL_SPLIT_BYTES: u64 = 2 << 20;
/// A data set is cut into at least this many splits for each worker.
const SPLITS_PER_WORKER: u64 = 4;
/// A split has to fit in this fraction of a worker's memory, or it cannot be made ahead of time.
const MEMORY_PER_SPLIT: u64 = 4;
/// A new worker helps only once the split in hand is done, so slow records get shorter splits.
const SPLIT_SECONDS: f64 = 2.0;
/// Smaller differences in speed are taken for noise.
const SPEED_TOLERANCE: f64 = 1.5;
/// Even the slowest worker gets some splits, or nobody would notice it recover.
const MIN_SPEED: f64 = 0.02;
const MAX_LEASES: usize = 1 << 16;
const MAX_LOOKAHEAD: u64 = 4096;

struct Lease {
    end: u64,
    worker: u64,
    /// For the ranks that avoid `worker`.
    backup: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Leases {
    /// By where the split starts.
    leases: BTreeMap<Cursor, Lease>,
    /// The workers, by how much they have been dealt relative to their speed.
    turns: BTreeSet<(u64, u64)>,
    /// Each worker's recent records and the thread seconds that they took.
    loads: BTreeMap<u64, (f64, f64)>,
    median_speed: Option<f64>,
    /// The workers that may not run the job's Python.
    pub unable: usize,
    split_len: u64,
    /// The batches that keep all workers busy.
    batches_ahead: u64,
    /// The fleet that all this was worked out for.
    generation: u64,
    joins: u64,
}

impl Leases {
    /// Catches up with the fleet. It costs nothing if that has not changed.
    pub fn follow(&mut self, fleet: &Fleet, plan: &JobPlan) {
        if self.generation == fleet.generation {
            return;
        }
        // Dealing afresh gives a new worker its share at once.
        if self.joins != fleet.joins {
            self.leases.clear();
        }
        (self.generation, self.joins) = (fleet.generation, fleet.joins);
        // Jobs start their rounds at different workers.
        let first_turn =
            |id: u64| Draws::new(id ^ plan.job.seed ^ plan.profile.input_row_bytes).below(64);
        let can_run = |allowed: &[String]| {
            plan.job.plan.python_modules().all(|module| allows_module(allowed, module))
        };
        let able = || fleet.serving().filter(|(_, worker)| can_run(&worker.python_modules));
        self.turns = able().map(|(id, _)| (first_turn(id), id)).collect();
        self.unable = fleet.serving().count() - self.turns.len();
        self.loads.retain(|id, _| fleet.serves(*id));

        let (profile, workers) = (&plan.profile, self.turns.len() as u64);
        let row_bytes = profile.output_row_bytes.unwrap_or(0).max(profile.input_row_bytes);
        let mut len = match profile.reading {
            Reading::Direct => SMALL_SPLIT_BYTES / row_bytes,
            // Windows vary a little in length, and one of the usual size should stay whole.
            Reading::Windows => {
                profile.window_rows.max(profile.window_bytes / profile.input_row_bytes) * 5 / 4
            }
        };
        if workers > 1 {
            let memory = able().map(|(_, worker)| worker.memory_bytes).min().unwrap_or(0);
            len = len.min(memory / MEMORY_PER_SPLIT / row_bytes);
            let threads = able().map(|(_, worker)| worker.threads).min().unwrap_or(1);
            let in_time = self.median_speed.map(|speed| speed * f64::from(threads) * SPLIT_SECONDS);
            len = len.min(in_time.map_or(u64::MAX, |records| records as u64));
            len = len.min(plan.job.manifest.records() / (SPLITS_PER_WORKER * workers));
        }
        self.split_len = (len / profile.batch_size).max(1) * profile.batch_size;
        let making = able().map(|(_, worker)| profile.concurrency(worker.threads as usize) as u64);
        let splits_ahead = workers.saturating_sub(1) * (self.split_len / profile.batch_size);
        self.batches_ahead = making.sum::<u64>() + splits_ahead;
    }

    /// The workers that can take splits.
    pub fn workers(&self) -> usize {
        self.turns.len()
    }

    /// How many batches beyond its credit each of `ranks` ranks should want.
    pub fn lookahead(&self, ranks: u64) -> u32 {
        self.batches_ahead.div_ceil(ranks).min(MAX_LOOKAHEAD) as u32
    }

    /// The split that holds a position, and its worker, which is outside `avoid` if any is.
    pub fn locate(
        &mut self,
        at: Cursor,
        avoid: &[u64],
        fleet: &Fleet,
        plan: &JobPlan,
    ) -> Option<(Span, u64)> {
        self.turns.first()?;
        let before =
            self.leases.range(..=at).next_back().filter(|(start, _)| start.epoch == at.epoch);
        let (start, mut lease) = match before.map(|(start, lease)| (*start, lease.end)) {
            Some((start, end)) if at.position < end => (start, self.leases.remove(&start)?),
            before => {
                let split = self.cut(at, before.map_or(0, |(_, end)| end), plan);
                let worker = self.deal(split.len(), &[], fleet)?;
                (
                    Cursor { position: split.start, ..at },
                    Lease { end: split.end, worker, backup: None },
                )
            }
        };
        let split = Span { epoch: at.epoch, start: start.position, end: lease.end };
        if !fleet.serves(lease.worker) {
            let backup = lease.backup.take().filter(|&backup| fleet.serves(backup));
            lease.worker = backup.or_else(|| self.deal(split.len(), &[], fleet))?;
        }
        let mut worker = lease.worker;
        if avoid.contains(&worker) {
            lease.backup =
                lease.backup.filter(|backup| fleet.serves(*backup) && !avoid.contains(backup));
            lease.backup = lease.backup.or_else(|| self.deal(split.len(), avoid, fleet));
            worker = lease.backup.unwrap_or(worker);
        }
        if self.leases.len() >= MAX_LEASES {
            self.leases.pop_first();
        }
        self.leases.insert(start, lease);
        Some((split, worker))
    }

    /// Learns a worker's speed from what it did since its last heartbeat.
    pub fn observe(&mut self, worker: u64, records: u64, busy_seconds: f64) {
        if busy_seconds.is_finite() && busy_seconds > 0.0 {
            let load = self.loads.entry(worker).or_default();
            *load = (load.0 / 2.0 + records as f64, load.1 / 2.0 + busy_seconds);
        }
    }

    /// Forgets the splits that end before `passed`, and takes stock of the workers' speeds.
    pub fn tidy(&mut self, passed: Cursor) {
        while let Some(first) = self.leases.first_entry()
            && (Cursor { position: first.get().end, ..*first.key() }) <= passed
        {
            first.remove();
        }
        let mut speeds: Vec<_> =
            self.loads.keys().filter_map(|&worker| self.speed(worker)).collect();
        speeds.sort_unstable_by(f64::total_cmp);
        self.median_speed = speeds.get(speeds.len() / 2).copied();
    }

    /// Records a second on one of the worker's threads.
    fn speed(&self, worker: u64) -> Option<f64> {
        let (records, seconds) = self.loads.get(&worker)?;
        (*records > 0.0).then(|| records / seconds)
    }

    /// A new split around a position, beginning at `earliest` or later.
    fn cut(&self, at: Cursor, earliest: u64, plan: &JobPlan) -> Span {
        let (origin, len, end) = match plan.profile.reading {
            Reading::Direct => (0, self.split_len, u64::MAX),
            Reading::Windows => {
                let window = plan.window_around(at);
                let len = window.end - window.start;
                (window.start, len.div_ceil(len.div_ceil(self.split_len)), window.end)
            }
        };
        let start = at.position - (at.position - origin) % len;
        let after = self.leases.range(at..).next().filter(|(next, _)| next.epoch == at.epoch);
        let latest = after.map_or(end, |(next, _)| next.position.min(end));
        Span { epoch: at.epoch, start: start.max(earliest), end: (start + len).min(latest) }
    }

    /// Gives `records` to the worker whose turn it is.
    fn deal(&mut self, records: u64, avoid: &[u64], fleet: &Fleet) -> Option<u64> {
        let (dealt, worker) = *self.turns.iter().find(|(_, worker)| !avoid.contains(worker))?;
        let relative = self.speed(worker).zip(self.median_speed).map(|(own, median)| own / median);
        let relative =
            relative.filter(|ratio| !(1.0 / SPEED_TOLERANCE..SPEED_TOLERANCE).contains(ratio));
        let speed =
            f64::from(fleet.worker(worker)?.threads) * relative.unwrap_or(1.0).max(MIN_SPEED);
        self.turns.remove(&(dealt, worker));
        self.turns
            .insert((dealt.saturating_add((records as f64 * 65_536.0 / speed) as u64), worker));
        Some(worker)
    }
}
