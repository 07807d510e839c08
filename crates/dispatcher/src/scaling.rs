//! How many workers would keep the readers fed.
//!
//! A job needs its readers' demand times the thread time that a record costs. That holds while
//! threads are what it lacks. If its readers wait although threads are idle, storage or the network
//! is the bottleneck, and the job asks only for what it uses, with room to show a recovery.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use forebay_proto::v1::Bottleneck;

use crate::rates::{Appetite, Usage, sane};

/// Workers are sized to be this busy, so that they can catch up after a hiccup.
const TARGET_BUSY: f64 = 0.9;
/// Readers that wait less than this are fed.
const STARVED: f64 = 0.05;
/// Workers this busy are the bottleneck, unless they spend much of the rest waiting for storage.
const SATURATED: f64 = 0.7;
const STORAGE_BOUND: f64 = 0.2;
/// A job that is held back elsewhere keeps its workers this busy. It is far enough below
/// `SATURATED` that scaling down does not make threads look like the bottleneck.
const HELD_BUSY: f64 = 0.5;
/// More workers are no use while the present ones are less busy than this.
const IDLE_FLEET: f64 = 0.5;
/// A ceiling is a rate at which storage or the network has kept readers waiting this much, in this
/// many looks in a row. It is remembered while the rate stays near it.
const CEILING_WAIT: f64 = 0.2;
const CEILING_LOOKS: u32 = 5;
const CEILING_TOLERANCE: f64 = 0.15;
const CEILING_LIFE: Duration = Duration::from_secs(300);
/// The number falls only when it would still do with this much more demand, in this many looks.
const FALL_MARGIN: f64 = 1.1;
const FALL_LOOKS: usize = 4;
/// How much of a record's known cost survives a look that brings news of it.
const COST_MEMORY: f64 = 0.6;
const MAX_WORKERS: f64 = 10_000.0;
/// After a restart, readers need this many looks to come back and be measured.
const INHERITED_LOOKS: u32 = 10;

/// The workers that take new splits.
#[derive(Clone, Copy, Default)]
pub(crate) struct Capacity {
    pub workers: usize,
    pub threads: f64,
    /// Of those that have been measured.
    pub usage: Usage,
    /// Whether many are so new that their idleness means nothing yet.
    pub settling: bool,
}

impl Capacity {
    /// Threads as a number of average workers.
    pub fn in_workers(&self, threads: f64) -> f64 {
        threads * self.workers as f64 / self.threads.max(1.0)
    }
}

struct Ceiling {
    bottleneck: Bottleneck,
    rate: f64,
    seen: Instant,
}

/// What one job needs.
#[derive(Default)]
pub(crate) struct Need {
    /// Summed over the readers, but with their mean wait.
    pub appetite: Appetite,
    pub bottleneck: Bottleneck,
    pub threads: f64,
    /// The threads that it keeps busy now.
    busy: f64,
    /// Whether workers beyond the present ones would be no use to it.
    held: bool,
    /// Records made and the thread seconds that they took: since the last look, and before.
    fresh: (f64, f64),
    cost: (f64, f64),
    held_looks: u32,
    ceiling: Option<Ceiling>,
}

impl Need {
    pub fn handle_load(&mut self, records: u64, busy_seconds: f64) {
        self.fresh = (self.fresh.0 + records as f64, self.fresh.1 + sane(busy_seconds));
    }

    /// Takes stock, once a second. `usage` is that of the workers that make this job's batches.
    pub fn look(&mut self, now: Instant, appetite: Appetite, usage: Usage, capacity: &Capacity) {
        if self.fresh.0 > 0.0 {
            let (records, seconds) = std::mem::take(&mut self.fresh);
            self.cost = (self.cost.0 * COST_MEMORY + records, self.cost.1 * COST_MEMORY + seconds);
        }
        let cost = self.cost.1 / self.cost.0.max(1.0);
        (self.appetite, self.busy) = (appetite, appetite.rate * cost);
        let Some(bottleneck) = self.find_bottleneck(now, usage, capacity) else { return };
        let wanted = appetite.demand * cost / TARGET_BUSY;
        (self.threads, self.held) = match bottleneck {
            Bottleneck::Storage | Bottleneck::Network => (wanted.min(self.busy / HELD_BUSY), true),
            Bottleneck::Cpu => (wanted, capacity.usage.busy_share() < IDLE_FLEET),
            _ => (wanted, false),
        };
        self.bottleneck = bottleneck;
    }

    /// `None` if it is too soon to tell.
    fn find_bottleneck(
        &mut self,
        now: Instant,
        usage: Usage,
        capacity: &Capacity,
    ) -> Option<Bottleneck> {
        let Appetite { rate, wait_share, .. } = self.appetite;
        let held_looks = std::mem::take(&mut self.held_looks);
        self.ceiling.take_if(|ceiling| {
            wait_share < STARVED
                || rate > ceiling.rate * (1.0 + CEILING_TOLERANCE)
                || now - ceiling.seen > CEILING_LIFE
        });
        if wait_share < STARVED {
            return Some(Bottleneck::None);
        }
        if capacity.workers == 0 {
            self.bottleneck = Bottleneck::Cpu;
            return None;
        }
        let stalled = usage.storage_share() >= STORAGE_BOUND;
        if usage.busy_share() >= SATURATED && !stalled {
            // Other jobs may be what fills the threads.
            let near = |ceiling: &&Ceiling| rate >= ceiling.rate * (1.0 - CEILING_TOLERANCE);
            let ceiling = self.ceiling.as_ref().filter(near);
            return Some(ceiling.map_or(Bottleneck::Cpu, |ceiling| ceiling.bottleneck));
        }
        if capacity.settling {
            return None;
        }
        let bottleneck = if stalled { Bottleneck::Storage } else { Bottleneck::Network };
        self.held_looks = if wait_share >= CEILING_WAIT { held_looks + 1 } else { 0 };
        if self.held_looks >= CEILING_LOOKS {
            self.ceiling = Some(Ceiling { bottleneck, rate, seen: now });
        }
        Some(bottleneck)
    }
}

/// The number that is published. It rises at once and falls with care.
#[derive(Default)]
pub(crate) struct Desired {
    workers: u32,
    /// What the previous dispatcher wanted, which is a floor for the first `INHERITED_LOOKS`.
    inherited: u32,
    looks: u32,
    /// The latest needs, as they were and with the margin.
    recent: VecDeque<(u32, u32)>,
}

impl Desired {
    pub fn workers(&self) -> u32 {
        self.workers.max(if self.looks < INHERITED_LOOKS { self.inherited } else { 0 })
    }

    /// Takes the number that a worker remembers from before it called.
    pub fn inherit(&mut self, workers: u32) {
        self.inherited = self.inherited.max(workers).min(MAX_WORKERS as u32);
    }

    /// Takes stock, once a second. `wanted` is whether anyone reads, or is about to.
    pub fn look(&mut self, needs: &[&Need], wanted: bool, capacity: &Capacity) {
        // The count waits for the first worker, and for a job that takes long to open again.
        let is_opening = wanted && needs.is_empty();
        if (capacity.workers > 0 || self.inherited > 0) && !is_opening {
            self.looks = self.looks.saturating_add(1);
        }
        if capacity.workers == 0 && wanted {
            // Nothing can be measured, so the last answer stands.
            self.workers = self.workers.max(1);
            return;
        }
        let sum = |held: bool, figure: fn(&Need) -> f64| -> f64 {
            needs.iter().filter(|need| need.held == held).map(|need| figure(need)).sum()
        };
        let workers = |margin: f64| {
            let free = margin * sum(false, |need| need.threads);
            // Held jobs get only what is there already.
            let room =
                (capacity.threads - free).max(sum(true, |need| need.busy).min(capacity.threads));
            let threads = free + (margin * sum(true, |need| need.threads)).min(room);
            // Rounding errors must not add a worker.
            let workers = (capacity.in_workers(threads) - 1e-6).ceil().min(MAX_WORKERS);
            (workers as u32).max(wanted.into())
        };
        self.recent.truncate(FALL_LOOKS - 1);
        self.recent.push_front((workers(1.0), workers(FALL_MARGIN)));
        let (peak, cautious) = self.recent.iter().copied().max().unwrap_or_default();
        self.workers = if cautious < self.workers { peak } else { self.workers.max(peak) };
    }
}
