//! Which worker has which split of one job.
//!
//! A split is a range of positions, cut when a reader first asks about one of them. Splits are
//! given out round-robin, in proportion to each worker's speed. Every rank that asks about a split
//! hears of the same worker, so its window is read once. Since any worker can make any batch,
//! forgetting a lease or disagreeing about one costs only time.

use std::collections::{BTreeMap, BTreeSet};

use forebay_compile::Reading;
use forebay_plan::{Cursor, Draws, Span};
use forebay_proto::v1;

use super::{PlannedJob, fleet::Fleet, rates::WorkDone, request::BatchStart};

/// Where no window has to be shared, small splits balance best. This much is worth a lease.
const SMALL_SPLIT_BYTES: u64 = 2 << 20;
/// A data set is cut into at least this many splits for each worker.
const MIN_SPLITS_PER_WORKER: u64 = 4;
/// This many splits have to fit in a worker's memory, or it could not make one ahead of time.
const MIN_SPLITS_IN_MEMORY: u64 = 4;
/// A new worker helps only once the split in hand is done, so slow records get shorter splits.
const MAX_SPLIT_SECONDS: f64 = 2.0;
/// Where workers share a window, long splits save nothing, and make batches arrive in bursts.
const SHARED_SPLIT_SECONDS: f64 = 0.25;
/// The batches in such a split until the workers' speed is known.
const FIRST_SPLIT_BATCHES: u64 = 2;
/// Splits get a new length when the median speed has changed by this factor.
const SPEED_CHANGE: f64 = 1.5;
/// Speeds within this factor of the median count as equal, since the difference may be noise.
const SPEED_TOLERANCE: f64 = 1.5;
/// Even the slowest worker gets some splits, or nobody would notice it recover.
const MIN_RELATIVE_SPEED: f64 = 0.02;
/// How much of a worker's earlier load still counts when it reports more.
const LOAD_MEMORY: f64 = 0.5;
/// The virtual time that one thread of median speed takes for one record.
const VIRTUAL_TIME_PER_RECORD: f64 = 65_536.0;
const MAX_SPLITS: usize = 1 << 16;
const MAX_LOOKAHEAD: u64 = 4096;

/// A split, and the worker that a reader should ask for its batches.
pub(super) struct Lease {
    pub split: Span,
    pub worker_id: u64,
}

#[derive(Clone, Copy)]
struct Split {
    span: Span,
    worker_id: u64,
    /// The worker for the ranks that avoid the first.
    backup_id: Option<u64>,
}

/// A worker's turn in the round-robin. The one with the least virtual time gets the next split.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// The records that it has been given, divided by its speed.
    virtual_time: u64,
    worker_id: u64,
}

#[derive(Default)]
pub(super) struct LeaseTable {
    splits_by_start: BTreeMap<Cursor, Split>,
    /// A turn for each serving worker that may run the job.
    turns: BTreeSet<Turn>,
    /// The serving workers that may not run the job's Python.
    unable_workers: usize,
    /// The workers that are set aside, and how often that has changed.
    excluded_ids: BTreeSet<u64>,
    exclusion_changes: u64,
    /// Each worker's recent work on the job.
    loads: BTreeMap<u64, WorkDone>,
    /// In records a second for each thread.
    median_speed: Option<f64>,
    /// The positions in a new split, and the median speed that this was chosen for.
    split_len: u64,
    split_speed: Option<f64>,
    /// How many batches all ranks together have to want, to keep all workers busy.
    batches_ahead: u64,
    /// The fleet's counters when the fields above were last brought up to date.
    fleet_generation: u64,
    fleet_joins: u64,
}

impl LeaseTable {
    /// Catches up with the fleet and its speed. It costs nothing if neither has changed.
    pub fn update_for_fleet(&mut self, fleet: &Fleet, job: &PlannedJob) {
        if self.fleet_generation != fleet.generation {
            self.update_turns(fleet, job);
            self.update_split_len(fleet, job);
        } else if self.has_speed_changed() {
            self.update_split_len(fleet, job);
        }
    }

    /// Gives these workers no more splits, as long as there is any other.
    pub fn exclude(&mut self, worker_ids: BTreeSet<u64>, fleet: &Fleet, job: &PlannedJob) {
        if worker_ids != self.excluded_ids {
            self.loads.retain(|id, _| !worker_ids.contains(id));
            self.excluded_ids = worker_ids;
            self.exclusion_changes += 1;
            self.splits_by_start.clear();
            self.update_turns(fleet, job);
            self.update_split_len(fleet, job);
        }
    }

    /// Whether a worker is set aside, and another is there in its place.
    pub fn passes_over(&self, worker_id: u64) -> bool {
        self.excluded_ids.contains(&worker_id)
            && !self.turns.iter().any(|turn| turn.worker_id == worker_id)
    }

    fn has_speed_changed(&self) -> bool {
        match (self.split_speed, self.median_speed) {
            (Some(old), Some(new)) => old.max(new) > SPEED_CHANGE * old.min(new),
            (old, new) => old.is_none() && new.is_some(),
        }
    }

    fn update_turns(&mut self, fleet: &Fleet, job: &PlannedJob) {
        // Giving all splits out anew lets a new worker have its share at once.
        if self.fleet_joins != fleet.joins {
            self.splits_by_start.clear();
        }
        self.fleet_generation = fleet.generation;
        self.fleet_joins = fleet.joins;
        self.loads.retain(|&worker_id, _| fleet.is_serving(worker_id));

        let able_workers = fleet.serving().filter(|worker| job.code.is_met_by(worker));
        self.turns = able_workers.map(|worker| first_turn(worker.worker_id, job)).collect();
        self.unable_workers = fleet.serving().count() - self.turns.len();
        let is_wanted = |turn: &Turn| !self.excluded_ids.contains(&turn.worker_id);
        if self.turns.iter().any(is_wanted) {
            self.turns.retain(is_wanted);
        }
    }

    fn update_split_len(&mut self, fleet: &Fleet, job: &PlannedJob) {
        let able_workers: Vec<_> =
            self.turns.iter().filter_map(|turn| fleet.registration(turn.worker_id)).collect();
        self.split_len = self.choose_split_len(&able_workers, job);
        self.split_speed = self.median_speed;

        // Each worker needs batches for its threads. For all of them to have any, the wants have to
        // reach across a split for each worker but the last.
        let profile = &job.plan.profile;
        let batches_per_split = self.split_len / profile.batch_size;
        self.batches_ahead = (able_workers.len() as u64).saturating_sub(1) * batches_per_split;
        for worker in able_workers {
            self.batches_ahead += profile.concurrency(worker.threads as usize) as u64;
        }
    }

    /// What a reader that is one of `ranks` ranks is told about the fleet.
    pub fn describe_fleet(&self, ranks: u64, copies: u32) -> v1::Fleet {
        v1::Fleet {
            copies,
            workers: self.turns.len() as u32,
            generation: self.fleet_generation + self.exclusion_changes,
            set_aside: self
                .excluded_ids
                .iter()
                .copied()
                .filter(|&id| self.passes_over(id))
                .collect(),
            unable_workers: self.unable_workers as u32,
            lookahead: self.batches_ahead.div_ceil(ranks).min(MAX_LOOKAHEAD) as u32,
        }
    }

    /// The lease for a batch, or `None` if there is no worker. Its worker is an avoided one only if
    /// all are. The table has to be up to date with `fleet`.
    pub fn locate(
        &mut self,
        batch: &BatchStart,
        avoided_ids: &BTreeSet<u64>,
        fleet: &Fleet,
    ) -> Option<Lease> {
        debug_assert_eq!(self.fleet_generation, fleet.generation);
        if self.turns.is_empty() {
            return None;
        }
        let nobody = BTreeSet::new();
        let mut split = match self.split_at_or_before(batch.cursor) {
            Some(split) if batch.cursor.position < split.span.end => split,
            previous => {
                let span = self.cut_split(batch, previous.map_or(0, |split| split.span.end));
                let worker_id = self.take_turn(span.len(), &nobody, fleet)?;
                if self.splits_by_start.len() >= MAX_SPLITS {
                    self.splits_by_start.pop_first();
                }
                Split { span, worker_id, backup_id: None }
            }
        };
        let records = split.span.len();
        if !fleet.is_serving(split.worker_id) || self.passes_over(split.worker_id) {
            split.worker_id = match split.backup_id.take() {
                Some(backup_id) if fleet.is_serving(backup_id) && !self.passes_over(backup_id) => {
                    backup_id
                }
                _ => self.take_turn(records, &nobody, fleet)?,
            };
        }
        let mut worker_id = split.worker_id;
        if avoided_ids.contains(&worker_id) {
            let is_usable = |id: u64| {
                fleet.is_serving(id) && !avoided_ids.contains(&id) && !self.passes_over(id)
            };
            if !split.backup_id.is_some_and(is_usable) {
                split.backup_id = self.take_turn(records, avoided_ids, fleet);
            }
            // If all are avoided they take turns, or one that has recovered would never be tried.
            worker_id = split.backup_id.or_else(|| self.take_turn(records, &nobody, fleet))?;
        }
        let start = Cursor { epoch: split.span.epoch, position: split.span.start };
        self.splits_by_start.insert(start, split);
        debug_assert!(
            self.turns.iter().any(|turn| turn.worker_id == worker_id),
            "worker {worker_id} has a lease, but is not serving or may not run the job"
        );
        Some(Lease { split: split.span, worker_id })
    }

    /// The worker that makes the batches of a window, if that is short enough to have only one or two.
    pub fn maker_of(&mut self, window: Span, fleet: &Fleet) -> Option<u64> {
        if window.len() > 2 * self.split_len {
            return None;
        }
        let cursor = Cursor { epoch: window.epoch, position: window.start };
        let start = BatchStart { cursor, window: Some(window.start..window.end) };
        Some(self.locate(&start, &BTreeSet::new(), fleet)?.worker_id)
    }

    /// Learns a worker's speed from what it did since its last heartbeat.
    pub fn record_load(&mut self, worker_id: u64, load: &v1::JobLoad) {
        if load.busy_seconds.is_finite() && load.busy_seconds > 0.0 {
            let latest = WorkDone { records: load.records as f64, busy_seconds: load.busy_seconds };
            self.loads.entry(worker_id).or_default().fade_and_add(LOAD_MEMORY, latest);
        }
    }

    /// Forgets the splits that every reader is past.
    pub fn forget_before(&mut self, cursor: Cursor) {
        while let Some((_, first)) = self.splits_by_start.first_key_value()
            && (Cursor { epoch: first.span.epoch, position: first.span.end }) <= cursor
        {
            self.splits_by_start.pop_first();
        }
    }

    pub fn update_median_speed(&mut self) {
        let mut speeds: Vec<_> = self.loads.values().filter_map(WorkDone::speed).collect();
        speeds.sort_unstable_by(f64::total_cmp);
        self.median_speed = speeds.get(speeds.len() / 2).copied();
    }

    pub fn assert_invariants(&self) {
        let mut previous_end = Cursor::default();
        for (&start, split) in &self.splits_by_start {
            let span = split.span;
            assert!(!span.is_empty(), "the split {span:?} is empty");
            assert!(previous_end <= start, "the split {span:?} overlaps the one before");
            previous_end = Cursor { epoch: span.epoch, position: span.end };
        }
    }

    /// A whole number of batches.
    fn choose_split_len(&self, workers: &[&v1::Register], job: &PlannedJob) -> u64 {
        let profile = &job.plan.profile;
        let row_bytes = profile.output_row_bytes.unwrap_or(0).max(profile.input_row_bytes);
        let mut len = match profile.reading {
            Reading::Direct => SMALL_SPLIT_BYTES / row_bytes,
            // Windows vary a little in length, and one of the usual size should stay whole.
            Reading::Windows => profile.window_rows * 5 / 4,
        };
        // The remaining limits only help workers to share the job.
        if workers.len() > 1 {
            let least_memory = workers.iter().map(|worker| worker.memory_bytes).min().unwrap_or(0);
            len = len.min(least_memory / MIN_SPLITS_IN_MEMORY / row_bytes);
            let fewest_threads = workers.iter().map(|worker| worker.threads).min().unwrap_or(1);
            let made_in = |seconds: f64| {
                self.median_speed.map(|speed| (speed * f64::from(fewest_threads) * seconds) as u64)
            };
            let has_owners = profile.reading == Reading::Windows
                && workers.iter().all(|worker| worker.serves_peers);
            if has_owners
                && made_in(MAX_SPLIT_SECONDS).is_none_or(|most| most < profile.window_rows)
            {
                let first_len = FIRST_SPLIT_BATCHES * profile.batch_size;
                len = len.min(made_in(SHARED_SPLIT_SECONDS).unwrap_or(first_len));
            }
            len = len.min(made_in(MAX_SPLIT_SECONDS).unwrap_or(u64::MAX));
            len = len.min(job.records() / (MIN_SPLITS_PER_WORKER * workers.len() as u64));
        }
        (len / profile.batch_size).max(1) * profile.batch_size
    }

    /// The last split of the cursor's epoch that starts at the cursor or before it.
    fn split_at_or_before(&self, cursor: Cursor) -> Option<Split> {
        let (_, split) = self.splits_by_start.range(..=cursor).next_back()?;
        (split.span.epoch == cursor.epoch).then_some(*split)
    }

    /// A new split around the start of a batch. Splits lie on a grid, which starts anew with each
    /// window. The grid changes with the fleet, so the split is trimmed to fit between the
    /// `previous_end` and the next split.
    fn cut_split(&self, batch: &BatchStart, previous_end: u64) -> Span {
        let Cursor { epoch, position } = batch.cursor;
        let mut grid_start = 0;
        let mut grid_step = self.split_len;
        let mut latest_end = u64::MAX;
        if let Some(window) = &batch.window {
            let window_len = window.end - window.start;
            let splits_in_window = window_len.div_ceil(self.split_len);
            grid_start = window.start;
            grid_step = window_len.div_ceil(splits_in_window);
            latest_end = window.end;
        }
        if let Some((next_start, _)) = self.splits_by_start.range(batch.cursor..).next()
            && next_start.epoch == epoch
        {
            latest_end = latest_end.min(next_start.position);
        }
        let start = position - (position - grid_start) % grid_step;
        Span { epoch, start: start.max(previous_end), end: (start + grid_step).min(latest_end) }
    }

    /// Gives `records` to the first worker in turn that is not avoided, and returns its id.
    fn take_turn(
        &mut self,
        records: u64,
        avoided_ids: &BTreeSet<u64>,
        fleet: &Fleet,
    ) -> Option<u64> {
        let turn = *self.turns.iter().find(|turn| !avoided_ids.contains(&turn.worker_id))?;
        let threads = fleet.registration(turn.worker_id)?.threads;
        let speed = f64::from(threads) * self.relative_speed(turn.worker_id);
        let added_time = (records as f64 * VIRTUAL_TIME_PER_RECORD / speed) as u64;
        self.turns.remove(&turn);
        self.turns
            .insert(Turn { virtual_time: turn.virtual_time.saturating_add(added_time), ..turn });
        Some(turn.worker_id)
    }

    /// The speed of one of a worker's threads, as a multiple of the median.
    fn relative_speed(&self, worker_id: u64) -> f64 {
        let Some(speed) = self.loads.get(&worker_id).and_then(WorkDone::speed) else { return 1.0 };
        let Some(median_speed) = self.median_speed else { return 1.0 };
        let ratio = speed / median_speed;
        let is_noise = (1.0 / SPEED_TOLERANCE..SPEED_TOLERANCE).contains(&ratio);
        if is_noise { 1.0 } else { ratio.max(MIN_RELATIVE_SPEED) }
    }
}

/// A tiny head start that differs between jobs, so that they do not all begin with the same worker.
fn first_turn(worker_id: u64, job: &PlannedJob) -> Turn {
    let key = worker_id ^ job.plan.job.seed ^ job.plan.profile.input_row_bytes;
    Turn { virtual_time: Draws::new(key).below(64), worker_id }
}
