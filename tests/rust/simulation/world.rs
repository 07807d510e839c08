//! A random cluster, the faults that strike it, and the promises that must hold meanwhile.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_cores::dispatcher::{PipelineKey, PlannedJob};
use forebay_plan::{
    DType, Draws, Field, File, Job, Layout, Manifest, Plan, Schema, Shard, Span, Summary, Unit,
};

use super::{
    dispatcher::Dispatcher,
    network::{Batch, Host, Network},
    reader::Reader,
    worker::Worker,
};

/// Part of the error for a batch that four workers were lost with.
pub const FATAL_BATCH: &str = "each worker that made the batch";
pub const EPOCHS: u64 = 2;
const STEP: Duration = Duration::from_millis(20);
const STEPS_PER_TICK: u32 = 5;
/// Faults strike for this long. Then everything heals, and the run has to finish.
const STORM: Duration = Duration::from_secs(30);
const MAX_STALL: Duration = Duration::from_secs(10);
const MAX_RUN: Duration = Duration::from_secs(900);

/// A fault planted in the code around the cores, which the checks have to notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    IgnoreCredit,
    RemakeFromEpochZero,
    HideLostCalls,
    WaitForOwners,
}

/// What stays the same throughout a run.
pub struct Setup {
    pub job: Arc<PlannedJob>,
    pub make_time: Duration,
    /// How long the owner of a window takes before it can hand out records.
    pub unpack_time: Duration,
    /// How long readers take over the closing stages of a batch, if there are any.
    pub finish_time: Option<Duration>,
    pub budget: u64,
    pub batch_bytes: u64,
    /// A record that kills the worker that makes it.
    pub poison: Option<u64>,
    pub bug: Option<Bug>,
    /// Each epoch's records, in order.
    orders: Vec<Batch>,
}

impl Setup {
    fn new(draws: &mut Draws) -> Self {
        Self::with_batches(draws, 70)
    }

    /// With large batches a tuned prefetch starts small, and small ones get their credit in lots.
    pub fn bytes_at_reader(&self, id: u64) -> usize {
        match self.orders[0].len() % 4 {
            _ if self.has_mixed_sizes() && id % 70 == 69 => 4 << 20,
            0 | 1 => 100,
            _ => 32 << 20,
        }
    }

    pub fn has_mixed_sizes(&self) -> bool {
        self.orders[0].len() % 4 == 1
    }

    /// A shard has up to `most_batches` batches.
    fn with_batches(draws: &mut Draws, most_batches: u64) -> Self {
        let (size, block) = (1 + draws.below(9), 1 + draws.below(4));
        let text = format!(
            "source = {{ kind = 'read_tfrecord', paths = '/data' }}
             stage = [{{ kind = 'shuffle', buffer_size = 40, block_size = {block} }}, {{ kind = 'with_index' }},
                      {{ kind = 'select', fields = ['index'] }}, {{ kind = 'batch', size = {size} }}]"
        );
        let shard = |number| {
            let records = 1 + draws.below(size * most_batches);
            let file =
                File { url: format!("/data/{number}"), size: records * 8, version: "1".into() };
            Shard {
                file: file.into(),
                summary: Summary { records, bytes: records * 8, ..Summary::default() },
            }
        };
        let schema = Schema::new(vec![Field::scalar("record", DType::Bytes)]);
        let manifest =
            Manifest { shards: (0..4).map(shard).collect(), schema, ..Manifest::default() };
        let (plan, end) = (Plan::from_toml(&text).unwrap(), manifest.records());
        let job = Job::new(plan, manifest.into(), draws.bits(), forebay_compile::KERNEL_VERSION);
        let job = Arc::new(PlannedJob::new(PipelineKey::new(&job.plan, job.seed), job).unwrap());
        let order = |epoch| {
            job.plan.records(Span { epoch, start: 0, end }).iter().map(|id| id.number).collect()
        };
        Self {
            orders: (0..EPOCHS).map(order).collect(),
            job,
            make_time: STEP * (1 + draws.below(8) as u32),
            unpack_time: STEP * draws.below(10) as u32,
            budget: size * 8 * (1 << draws.below(7)),
            batch_bytes: size * 8,
            finish_time: None,
            poison: None,
            bug: None,
        }
    }

    /// A span's records. Those of epochs that are only ever prefetched do not matter.
    pub fn records(&self, span: Span) -> Batch {
        self.orders[span.epoch.min(EPOCHS - 1) as usize][span.start as usize..span.end as usize]
            .to_vec()
    }
}

enum Repair {
    Start(Host),
    Thaw(Host),
    Heal(Host, Host),
    SpeedUp(usize),
}

pub struct World {
    setup: Setup,
    draws: Draws,
    network: Network,
    dispatcher: Option<Dispatcher>,
    workers: Vec<Option<Worker>>,
    /// A reader for each rank, then those of other runs, which take the same batches.
    readers: Vec<Reader>,
    ranks: usize,
    frozen: Vec<Host>,
    repairs: Vec<(Instant, Repair)>,
    fault_chance: f64,
    started: Instant,
    /// When a fault last struck or was repaired.
    disturbed: Instant,
    deaths: u32,
    pub resumes: u32,
    /// What any worker has written for each span.
    shards: BTreeMap<Span, Batch>,
    history: Vec<String>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut draws = Draws::new(seed);
        let (workers, ranks, twins) = (1 + draws.below(5), 1 + draws.below(3), draws.below(4));
        let mut world = Self::with_shape(draws, workers as usize, ranks, twins);
        world.fault_chance = STEP.as_secs_f64() / world.draws.uniform(0.7, 8.0);
        world
    }

    /// A calm cluster whose data has one record that kills workers.
    pub fn with_poison(seed: u64) -> Self {
        let mut world = Self::with_shape(Draws::new(seed), 5, 1 + seed % 3, 0);
        world.setup.poison = Some(world.draws.below(world.setup.orders[0].len() as u64));
        // A worker that joins takes batches over, and their first worker may die of one uncounted.
        world.frozen = world.readers.iter().map(|reader| reader.host).collect();
        let all_joined = world.started + Duration::from_secs(1);
        world.repairs.extend(world.frozen.iter().map(|&host| (all_joined, Repair::Thaw(host))));
        world
    }

    /// A calm cluster with a quick network, whose windows take this long to unpack.
    pub fn calm(seed: u64, workers: usize, unpack_time: Duration) -> Self {
        let mut world = Self::with_shape(Draws::new(seed), workers, 1 + seed % 3, 0);
        world.setup.unpack_time = unpack_time;
        world.network.most_delay = STEP;
        world
    }

    /// A calm cluster on which `runs` runs read one job, each at its own pace.
    pub fn with_runs(seed: u64, runs: u64) -> Self {
        let (workers, ranks) = (1 + seed as usize % 5, 1 + seed % 3);
        let mut world = Self::with_shape(Draws::new(seed), workers, ranks, ranks * (runs - 1));
        world.setup.budget = 1 << 20;
        world.network.most_delay = STEP;
        let start =
            |index| Worker::new(world.started, index, seed + index as u64, &world.setup, false);
        world.workers = (0..workers).map(start).map(Some).collect();
        world
    }

    /// How often the workers have made each record, on average.
    pub fn times_made(&self) -> f64 {
        let made: u64 = self.workers.iter().flatten().map(|worker| worker.made).sum();
        made as f64 / self.setup.orders.concat().len() as f64
    }

    /// Runs until a reader waits for a window that a worker is unpacking, and then freezes or kills
    /// that worker. Returns how long it takes until another has unpacked the window.
    pub fn time_to_replace_owner(&mut self, freezes: bool) -> Result<Duration, String> {
        let mut lost = None;
        for step in 1..=MAX_RUN.div_duration_f64(STEP) as u32 {
            self.network.now += STEP;
            self.step(step.is_multiple_of(STEPS_PER_TICK))?;
            let first_window = self.setup.job.plan.inputs[0].order.window_around(0, 0);
            let unit = Unit::Window(0, Span { epoch: 0, start: 0, end: first_window.end });
            let has_left = |worker: &Option<Worker>, most| {
                worker
                    .as_ref()
                    .and_then(|own| own.peers.unpacked.get(&unit))
                    .is_some_and(|left| *left <= most)
            };
            if let Some(since) = lost {
                if self.workers.iter().any(|worker| has_left(worker, Duration::ZERO)) {
                    return Ok(self.network.now - since);
                }
            } else if let Some(owner) =
                self.workers.iter().position(|worker| has_left(worker, STEP))
            {
                lost = Some(self.network.now);
                if freezes {
                    self.frozen.push(Host::Worker(owner));
                } else {
                    self.kill(Host::Worker(owner), false);
                }
            }
        }
        Err("the window was never unpacked".into())
    }

    /// The most workers that have unpacked any one window.
    pub fn most_unpacks(&self) -> usize {
        let mut counts = BTreeMap::new();
        for unit in self.workers.iter().flatten().flat_map(|worker| worker.peers.unpacked.keys()) {
            *counts.entry(unit).or_insert(0) += 1;
        }
        counts.into_values().max().unwrap_or(0)
    }

    pub fn with_finish_time(mut self, time: Duration) -> Self {
        self.setup.finish_time = Some(time);
        self
    }

    /// Gives each reader a thread that takes `slowness` times as long over a batch as a worker's.
    pub fn with_local_threads(mut self, slowness: u32) -> Self {
        for reader in &mut self.readers {
            reader.local_time = Some(self.setup.make_time * slowness);
        }
        self
    }

    /// One worker with slow batches, and one reader that never pauses.
    pub fn starved(seed: u64) -> Self {
        let mut world = Self::with_runs(15 * seed, 1);
        (world.setup.make_time, world.setup.unpack_time) = (STEP * 10, Duration::ZERO);
        world.readers[0].step_time = Duration::ZERO;
        world
    }

    /// Kills every server for good, once the readers have begun.
    pub fn with_outage(mut self) -> Self {
        while self.readers.iter().any(|reader| reader.received.is_empty()) {
            self.network.now += STEP;
            self.step(true).unwrap();
        }
        (0..self.workers.len()).for_each(|index| self.kill(Host::Worker(index), false));
        self.kill(Host::Dispatcher, false);
        self
    }

    /// Three workers with much room, and a long job whose loop keeps a pace.
    pub fn paced(seed: u64) -> Self {
        let mut draws = Draws::new(seed);
        let mut setup = Setup::with_batches(&mut draws, 9000);
        (setup.make_time, setup.unpack_time, setup.budget) = (STEP * 2, Duration::ZERO, 1 << 20);
        let mut world = Self::of_setup(setup, draws, 3, 1, 0);
        world.network.most_delay = Duration::from_millis(1);
        let layout = Layout::new(0, 1).unwrap();
        world.readers =
            vec![Reader::new(world.started, 0, layout, &world.setup, Some(4), true, STEP * 3)];
        world
    }

    pub fn worker(&mut self, index: usize) -> &mut Worker {
        self.workers[index].as_mut().unwrap()
    }

    /// Runs for a while, and returns the share of it that the first reader has waited.
    pub fn run_for(&mut self, seconds: u32) -> Result<f64, String> {
        let before = self.readers[0].waited(self.network.now);
        for step in 1..=seconds * 50 {
            self.network.now += STEP;
            self.step(step.is_multiple_of(STEPS_PER_TICK))?;
        }
        assert!(!self.readers[0].is_done(), "the job is too short");
        Ok((self.readers[0].waited(self.network.now) - before).as_secs_f64() / f64::from(seconds))
    }

    /// The address of each worker that is set aside, and whether it is a straggler.
    pub fn set_aside(&self) -> Vec<(String, bool)> {
        let jobs = self.dispatcher.as_ref().unwrap().core.status().jobs;
        jobs.into_iter()
            .flat_map(|job| job.set_aside)
            .map(|own| (own.address, own.is_straggler))
            .collect()
    }

    /// Whether every batch that a reader has had, as a ledger lists it, was written by some worker.
    pub fn has_written_all_received(&self) -> bool {
        let written: BTreeSet<_> =
            self.shards.iter().map(|(span, shard)| (span.epoch, shard)).collect();
        let mut received = self.readers.iter().flat_map(|reader| &reader.received);
        received.all(|(epoch, batch)| written.contains(&(*epoch, batch)))
    }

    pub fn elapsed(&self) -> Duration {
        self.network.now - self.started
    }

    pub fn with_bug(mut self, bug: Bug) -> Self {
        self.setup.bug = Some(bug);
        self
    }

    fn with_shape(mut draws: Draws, workers: usize, ranks: u64, twins: u64) -> Self {
        Self::of_setup(Setup::new(&mut draws), draws, workers, ranks, twins)
    }

    fn of_setup(setup: Setup, mut draws: Draws, workers: usize, ranks: u64, twins: u64) -> Self {
        let now = Instant::now();
        let mut network = Network::new(now, Draws::new(draws.bits()));
        network.most_delay = Duration::from_millis(1 << draws.below(8));
        let reader = |index: u64| {
            let (layout, step_time) =
                (Layout::new(index % ranks, ranks).unwrap(), STEP * draws.below(12) as u32);
            let prefetch = draws.chance(0.7).then(|| 1 + draws.below(6) as usize);
            Reader::new(now, index as usize, layout, &setup, prefetch, draws.chance(0.8), step_time)
        };
        Self {
            readers: (0..ranks + twins).map(reader).collect(),
            workers: (0..workers)
                .map(|index| Some(Worker::new(now, index, draws.bits(), &setup, false)))
                .collect(),
            ranks: ranks as usize,
            dispatcher: Some(Dispatcher::default()),
            setup,
            draws,
            network,
            frozen: Vec::new(),
            repairs: Vec::new(),
            fault_chance: 0.0,
            started: now,
            disturbed: now,
            deaths: 0,
            resumes: 0,
            shards: BTreeMap::new(),
            history: Vec::new(),
        }
    }

    pub fn history(&self) -> String {
        self.history.join("\n")
    }

    pub fn deaths(&self) -> u32 {
        self.deaths
    }

    pub fn reassigned(&self) -> u64 {
        self.readers.iter().map(|reader| reader.reassigned).sum()
    }

    /// Runs until every reader has all its epochs, or a promise is broken.
    pub fn run(&mut self) -> Result<(), String> {
        for step in 1..=MAX_RUN.div_duration_f64(STEP) as u32 {
            self.network.now += STEP;
            if STEP * step < STORM && self.draws.chance(self.fault_chance) {
                self.inject_fault();
            }
            self.repair();
            match self.step(step.is_multiple_of(STEPS_PER_TICK)) {
                Err(problem) if problem.contains(FATAL_BATCH) && self.setup.poison.is_none() => {
                    self.resume()
                }
                outcome => outcome?,
            }
            if self.readers.iter().all(Reader::is_done) {
                return self.check_exactly_once();
            }
        }
        Err("the run stalled short of its end".into())
    }

    /// Four unrelated losses of one batch's workers fail a run, which its user then resumes.
    fn resume(&mut self) {
        self.resumes += 1;
        self.kill(Host::Dispatcher, false);
        self.repairs.push((self.network.now, Repair::Start(Host::Dispatcher)));
        for reader in &mut self.readers {
            reader.restart(&mut self.network, &self.setup);
        }
    }

    fn step(&mut self, tick: bool) -> Result<(), String> {
        let Self { network, setup, frozen, .. } = self;
        match &mut self.dispatcher {
            _ if frozen.contains(&Host::Dispatcher) => {}
            Some(dispatcher) => dispatcher.step(network, &setup.job, tick),
            None => network.reset(Host::Dispatcher, false),
        }
        let awake = self.dispatcher.as_ref().filter(|_| !frozen.contains(&Host::Dispatcher));
        let (has_dispatcher, has_job) =
            (awake.is_some(), awake.is_some_and(|d| d.core.job(&setup.job.id).is_some()));
        let mut healthy = Vec::new();
        for (index, slot) in self.workers.iter_mut().enumerate() {
            let host = Host::Worker(index);
            let Some(worker) = slot.as_mut() else {
                network.reset(host, false);
                continue;
            };
            if !frozen.contains(&host) {
                let registered = has_dispatcher && network.joins(host, Host::Dispatcher);
                worker.step(network, setup, registered && has_job, STEP, tick)?;
                healthy.extend(
                    (registered && worker.slowdown == 1 && !worker.draining).then_some(host),
                );
                for (span, shard) in worker.written.drain(..) {
                    let earlier = self.shards.insert(span, shard.clone());
                    if earlier.is_some_and(|earlier| earlier != shard) && setup.bug.is_none() {
                        return Err(format!(
                            "the shard of {span:?} was written again with other records"
                        ));
                    }
                }
                self.deaths += u32::from(worker.poisoned);
                slot.take_if(|worker| worker.poisoned || worker.has_drained());
            }
        }
        for reader in self.readers.iter_mut().filter(|reader| !frozen.contains(&reader.host)) {
            reader.step(network, setup, tick)?;
            let stalled =
                network.now.saturating_duration_since(reader.busy_until.max(self.disturbed));
            let could_read = network.joins(reader.host, Host::Dispatcher)
                && healthy.iter().any(|&worker| network.joins(reader.host, worker));
            if stalled > MAX_STALL && could_read && !reader.is_done() {
                let at = network.now - self.started;
                return Err(format!(
                    "{:?} stalled at {at:?}, waiting for {}",
                    reader.host,
                    reader.waiting_for()
                ));
            }
        }
        Ok(())
    }

    fn inject_fault(&mut self) {
        let (now, index) = (self.network.now, self.draws.below(self.workers.len() as u64) as usize);
        let reader = self.draws.below(self.readers.len() as u64) as usize;
        let server = if self.draws.chance(0.25) { Host::Dispatcher } else { Host::Worker(index) };
        let until = now + Duration::from_secs_f64(self.draws.log_uniform(0.1, 40.0));
        let mut repairs = Vec::new();
        let what = match self.draws.below(16) {
            0..4 => {
                let vanishes = self.draws.chance(0.3);
                self.kill(server, vanishes);
                repairs.push(Repair::Start(server));
                format!("{server:?} {}", if vanishes { "vanishes" } else { "is killed" })
            }
            4 => {
                for host in (0..self.workers.len()).map(Host::Worker).chain([Host::Dispatcher]) {
                    self.kill(host, false);
                    repairs.push(Repair::Start(host));
                }
                "every server is killed".into()
            }
            5..8 => {
                let host = if self.draws.chance(0.2) { Host::Reader(reader) } else { server };
                self.frozen.push(host);
                repairs.push(Repair::Thaw(host));
                format!("{host:?} freezes")
            }
            8..12 => {
                let other = if server == Host::Dispatcher || self.draws.chance(0.55) {
                    Host::Reader(reader)
                } else if self.draws.chance(0.5) {
                    Host::Worker((index + 1) % self.workers.len())
                } else {
                    Host::Dispatcher
                };
                let ways = [(server, other), (other, server)];
                let ways = [&ways[..], &ways[..1], &ways[1..]][self.draws.below(3) as usize];
                self.network.cuts.extend(ways);
                repairs.extend(ways.iter().map(|&(from, to)| Repair::Heal(from, to)));
                format!("{ways:?} is cut")
            }
            12 | 13 => {
                self.workers[index].iter_mut().for_each(|worker| worker.slowdown = 20);
                repairs.push(Repair::SpeedUp(index));
                format!("worker {index} slows down")
            }
            14 => {
                self.workers[index].iter_mut().for_each(|worker| worker.drain(&mut self.network));
                repairs.push(Repair::Start(Host::Worker(index)));
                format!("worker {index} drains")
            }
            _ => {
                self.readers[reader].restart(&mut self.network, &self.setup);
                format!("reader {reader} restarts")
            }
        };
        self.history.push(format!(
            "{:?} to {:?}: {what}",
            now - self.started,
            until - self.started
        ));
        self.repairs.extend(repairs.into_iter().map(|repair| (until, repair)));
        self.disturbed = now;
    }

    fn kill(&mut self, host: Host, vanishes: bool) {
        match host {
            Host::Worker(index) => self.workers[index] = None,
            _ => self.dispatcher = None,
        }
        self.network.reset(host, vanishes);
    }

    fn repair(&mut self) {
        let now = self.network.now;
        for (_, repair) in self.repairs.extract_if(.., |(due, _)| *due <= now) {
            self.disturbed = now;
            match repair {
                Repair::Start(Host::Worker(index))
                    if self.workers[index].as_ref().is_none_or(|old| old.draining) =>
                {
                    self.network.reset(Host::Worker(index), false);
                    self.workers[index] =
                        Some(Worker::new(now, index, self.draws.bits(), &self.setup, true));
                }
                Repair::Start(Host::Dispatcher) => drop(self.dispatcher.get_or_insert_default()),
                Repair::Start(_) => {}
                Repair::Thaw(host) => self.frozen.retain(|frozen| *frozen != host),
                Repair::Heal(from, to) => drop(self.network.cuts.remove(&(from, to))),
                Repair::SpeedUp(index) => {
                    self.workers[index].iter_mut().for_each(|worker| worker.slowdown = 1)
                }
            }
        }
    }

    fn check_exactly_once(&self) -> Result<(), String> {
        let mut counts = BTreeMap::new();
        for (epoch, batch) in self.readers[..self.ranks].iter().flat_map(|reader| &reader.received)
        {
            batch.iter().for_each(|record| *counts.entry((*epoch, *record)).or_insert(0) += 1);
        }
        let complete = counts.len() == self.setup.orders.concat().len()
            && counts.values().all(|count| *count == 1);
        let equal = self
            .readers
            .iter()
            .all(|reader| reader.received.len() == self.readers[0].received.len());
        if complete && equal {
            Ok(())
        } else {
            Err("records were lost or repeated, or steps were unequal".into())
        }
    }
}
