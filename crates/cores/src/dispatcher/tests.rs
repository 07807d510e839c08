//! The core on a virtual clock, mostly for the rules of `desired_workers`.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_compile::KERNEL_VERSION;
use forebay_plan::{DType, Draws, Field, File, Job, Manifest, Plan, Schema, Shard, Summary};
use forebay_proto::{
    PROTOCOL_VERSION,
    v1::{self, Bottleneck, read_request::Kind},
};

use super::{ConnectionId, DispatcherCore, PipelineKey, PlannedJob, PreparedRequest};

const THREADS: u32 = 4;
/// Thread seconds a record, so that a worker makes 1,000 records a second.
const COST: f64 = 0.004;
const TICK: f64 = 0.25;
const RANKS: u64 = 2;
const PIPELINE: &str =
    "[source]\nkind = 'read_tfrecord'\npaths = '/a'\n[[stage]]\nkind = 'batch'\nsize = 32";

fn job(seed: u64, row_bytes: u64) -> Arc<PlannedJob> {
    let plan = Plan::from_toml(PIPELINE).unwrap();
    let schema = Schema::new(vec![Field::scalar("record", DType::Bytes)]);
    let summary = Summary { records: 1000, bytes: 1000 * row_bytes, ..Summary::default() };
    let file = File { url: "/a".into(), size: summary.bytes, version: String::new() };
    let manifest = Manifest {
        shards: vec![Shard { file: file.into(), summary }],
        schema,
        ..Manifest::default()
    };
    let mut job = Job::new(plan, manifest.into(), seed, KERNEL_VERSION);
    job.terms.team = format!("team{}", seed % 2);
    Arc::new(PlannedJob::new(PipelineKey::new(&job.plan, seed), job).unwrap())
}

/// One job's trainers.
struct Load {
    job: Arc<PlannedJob>,
    /// Records a second, if they never waited.
    demand: f64,
    /// What holds them back besides threads, and at what rate.
    ceiling: (Bottleneck, f64),
    records: f64,
    waited: f64,
    seconds: f64,
    unreported: f64,
}

/// A service in which records flow like water, with some noise.
struct World {
    core: DispatcherCore,
    now: Instant,
    ticks: u64,
    workers: u64,
    loads: Vec<Load>,
    noise: Draws,
}

impl World {
    fn new(workers: u64) -> Self {
        let (core, now, noise) = (DispatcherCore::default(), Instant::now(), Draws::new(workers));
        let mut world = Self { core, now, ticks: 0, workers: 0, loads: Vec::new(), noise };
        world.scale(workers);
        world.run(10);
        world
    }

    fn scale(&mut self, workers: u64) {
        for id in workers..self.workers {
            self.core.handle_worker_gone(ConnectionId(id));
        }
        for id in self.workers..workers {
            let worker = v1::Register {
                protocol_version: PROTOCOL_VERSION,
                worker_id: id,
                address: format!("worker:{id}"),
                threads: THREADS,
                kernel_version: KERNEL_VERSION,
                ..Default::default()
            };
            self.core.handle_register(self.now, ConnectionId(id), worker).unwrap();
        }
        self.workers = workers;
    }

    fn open(&mut self, demand: f64, row_bytes: u64) -> &mut Load {
        let job = job(self.loads.len() as u64, row_bytes);
        for rank in 0..RANKS {
            let open = v1::Open { rank, world_size: RANKS, ..Default::default() };
            assert!(self.core.handle_open(self.now, ConnectionId(rank), &open, &job).is_ok());
        }
        let (ceiling, [records, waited, seconds, unreported]) =
            ((Bottleneck::None, f64::MAX), [0.0; 4]);
        self.loads.push_mut(Load { job, demand, ceiling, records, waited, seconds, unreported })
    }

    fn tick(&mut self) {
        (self.now, self.ticks) = (self.now + Duration::from_secs_f64(TICK), self.ticks + 1);
        let mut noise = || 0.9 + self.noise.below(201) as f64 / 1000.0;
        let threads = self.workers as f64 * f64::from(THREADS);
        let mut spare = threads / COST;
        // Threads are shared fairly, and what one job leaves goes to the others.
        self.loads.sort_by_key(|load| load.demand.min(load.ceiling.1) as u64);
        let job_count = self.loads.len();
        for (index, load) in self.loads.iter_mut().enumerate() {
            let sharing = (job_count - index) as u32;
            let demand = load.demand * noise();
            let rate = demand.min(load.ceiling.1 * noise()).min(spare / f64::from(sharing));
            spare -= rate;
            load.records += rate * TICK;
            load.unreported += rate * TICK;
            load.waited += (1.0 - rate / demand) * TICK;
            load.seconds += TICK;
            let report = v1::Report {
                records: load.records as u64 / RANKS,
                wait_seconds: load.waited,
                seconds: load.seconds,
                ..Default::default()
            };
            for rank in (0..RANKS).filter(|_| self.ticks.is_multiple_of(2)) {
                let request = PreparedRequest::new(&load.job, Kind::Report(report)).unwrap();
                self.core
                    .handle_request(self.now, ConnectionId(rank), &load.job.id, &request)
                    .unwrap();
            }
        }
        if self.ticks.is_multiple_of(4) {
            let share = |load: &mut Load| {
                let records = std::mem::take(&mut load.unreported) / self.workers.max(1) as f64;
                v1::JobLoad {
                    job_id: load.job.id.to_string(),
                    records: records as u64,
                    busy_seconds: records * COST,
                    ..Default::default()
                }
            };
            let jobs: Vec<_> = self.loads.iter_mut().map(share).collect();
            let busy = jobs.iter().map(|job| job.busy_seconds).sum::<f64>() / f64::from(THREADS);
            let stalled = self.loads.iter().any(|load| load.ceiling.0 == Bottleneck::Storage);
            let (making_seconds, storage_seconds) = if stalled { (1.0, 8.0) } else { (busy, 0.0) };
            let heartbeat =
                v1::Heartbeat { jobs, making_seconds, storage_seconds, ..Default::default() };
            for id in 0..self.workers {
                self.core.handle_heartbeat(self.now, ConnectionId(id), id, &heartbeat).unwrap();
            }
        }
        self.core.handle_tick(self.now);
    }

    /// The number after each of `seconds` seconds.
    fn run(&mut self, seconds: usize) -> Vec<u32> {
        let second = |_| {
            (0..4).for_each(|_| self.tick());
            self.core.desired_workers()
        };
        (0..seconds).map(second).collect()
    }

    /// The same, with an autoscaler that obeys every 15 seconds.
    fn obey(&mut self, rounds: usize) -> Vec<u32> {
        let round = |_| {
            let numbers = self.run(15);
            self.scale(self.core.desired_workers().into());
            numbers
        };
        (0..rounds).flat_map(round).collect()
    }

    fn bottleneck(&self) -> Bottleneck {
        self.core.status().bottleneck()
    }
}

fn changes(numbers: &[u32]) -> usize {
    numbers.windows(2).filter(|pair| pair[0] != pair[1]).count()
}

#[test]
fn it_settles_within_ten_seconds_from_either_side() {
    for workers in [1, 3, 5, 40] {
        let mut world = World::new(workers);
        assert_eq!(world.core.desired_workers(), 0);
        world.open(4000.0, 1000);
        assert_eq!(world.run(120)[9..], [5; 111], "from {workers}");
        let expected = if workers < 5 { Bottleneck::Cpu } else { Bottleneck::None };
        assert_eq!(world.bottleneck(), expected);
        world.loads[0].demand = 1200.0;
        assert_eq!(world.run(60)[9..], [2; 51], "from {workers}");
    }
}

#[test]
fn it_does_not_flap_at_a_boundary_or_while_it_is_obeyed() {
    for demand in (2500..5000).step_by(100) {
        let mut world = World::new(1);
        world.open(demand.into(), 1000);
        let numbers = world.obey(12);
        assert!(changes(&numbers[9..]) <= 1, "{demand}: {numbers:?}");
        assert_eq!(world.bottleneck(), Bottleneck::None);
    }
}

#[test]
fn it_falls_when_trainers_leave_or_are_suspended() {
    for hang_up in [true, false] {
        let mut world = World::new(5);
        world.open(4000.0, 1000);
        world.run(10);
        let load = world.loads.remove(0);
        for rank in (0..RANKS).filter(|_| hang_up) {
            world.core.handle_reader_gone(ConnectionId(rank), &load.job.id);
        }
        assert_eq!(world.run(10)[9], u32::from(!hang_up));
    }
}

#[test]
fn it_does_not_climb_when_storage_or_the_network_is_the_bottleneck() {
    for bottleneck in [Bottleneck::Storage, Bottleneck::Network] {
        for (workers, rate) in [(1, 600.0), (3, 1200.0), (3, 1900.0), (20, 1200.0)] {
            let mut world = World::new(workers);
            world.open(20_000.0, 1000).ceiling = (bottleneck, rate);
            let numbers = world.obey(40);
            assert!(numbers.iter().all(|&number| u64::from(number) <= workers), "{numbers:?}");
            assert_eq!(changes(&numbers[9..]), 0, "{numbers:?}");
            assert_eq!((world.workers, world.bottleneck()), (workers.min(3), bottleneck));

            world.loads[0].ceiling = (Bottleneck::None, f64::MAX);
            world.obey(4);
            assert!((22..=24).contains(&world.workers), "after a recovery: {}", world.workers);
        }
    }
}

#[test]
fn a_limited_job_does_not_ride_on_a_busy_one() {
    let mut world = World::new(20);
    world.open(20_000.0, 1000).ceiling = (Bottleneck::Network, 1000.0);
    world.open(9400.0, 1000);
    let numbers = world.obey(16);
    assert_eq!(numbers[9..], [13; 231]);
}

#[test]
fn a_trainer_that_never_pauses_asks_for_what_it_can_receive() {
    let mut world = World::new(1);
    world.open(1e12, 1_000_000);
    assert_eq!(world.run(10)[9], 7);
    let mut world = World::new(1);
    world.open(1e12, 1000);
    assert_eq!(world.run(10)[9], 9);
}

#[test]
fn it_asks_for_a_first_worker_and_keeps_its_answer_if_all_are_lost() {
    let mut world = World::new(0);
    world.core.set_jobs_opening(1);
    assert_eq!(world.run(2)[1], 1);
    world.core.set_jobs_opening(0);
    world.open(4000.0, 1000);
    world.obey(3);
    world.scale(0);
    assert_eq!(world.run(60), [5; 60]);
}

#[test]
fn a_restarted_dispatcher_keeps_the_last_answer_until_it_has_its_own() {
    let remembered = v1::Heartbeat { desired_workers: 5, ..Default::default() };
    for (demand, own) in [(4000.0, 5), (1200.0, 2)] {
        let mut world = World::new(0);
        world.scale(5);
        world.core.handle_heartbeat(world.now, ConnectionId(0), 0, &remembered).unwrap();
        world.core.set_jobs_opening(1);
        assert_eq!(world.run(30), [5; 30]);
        world.core.set_jobs_opening(0);
        world.open(demand, 1000);
        let numbers = world.run(20);
        assert_eq!((&numbers[..9], &numbers[10..]), (&[5; 9][..], &[own; 10][..]));
        // A worker that comes back late has old news.
        world.core.handle_heartbeat(world.now, ConnectionId(1), 1, &remembered).unwrap();
        assert_eq!(world.run(1), [own]);
    }
}

#[test]
fn errors_are_counted_bounded_and_newest_first() {
    let mut world = World::new(2);
    let fail = |world: &mut World, batch_error: String| {
        let heartbeat = v1::Heartbeat { batch_error, ..Default::default() };
        world.core.handle_heartbeat(world.now, ConnectionId(0), 0, &heartbeat).unwrap();
    };
    (0..100).for_each(|number| fail(&mut world, format!("{number}{}", "é".repeat(5000))));
    fail(&mut world, "again".into());
    world.scale(1);
    world.run(3);
    fail(&mut world, "again".into());
    let errors = world.core.status().errors;
    let brief = |at: usize| (errors[at].event.as_str(), errors[at].count, errors[at].age_seconds);
    assert_eq!([brief(0), brief(1)], [("batch failed", 2, 0.0), ("worker lost", 1, 3.0)]);
    assert_eq!(errors.len(), 20);
    assert!(errors[2].message.contains(": 99é") && errors[2].message.len() < 1100);
    world.run(3601);
    assert_eq!(world.core.status().errors, []);
}

#[test]
fn nonsense_in_reports_leaves_every_figure_finite() {
    let mut world = World::new(1);
    let job = Arc::clone(&world.open(500.0, 1000).job);
    let id = &job.id;
    for (round, odd) in [f64::NAN, f64::INFINITY, -1.0, f64::MAX].into_iter().enumerate() {
        let records = u64::MAX / (round as u64 + 1);
        let report = v1::Report { records, wait_seconds: odd, seconds: odd, ..Default::default() };
        let request = PreparedRequest::new(&job, Kind::Report(report)).unwrap();
        world.core.handle_request(world.now, ConnectionId(0), id, &request).unwrap();
        let jobs = vec![v1::JobLoad {
            job_id: id.to_string(),
            records,
            busy_seconds: odd,
            shared_records: records,
            ..Default::default()
        }];
        let heartbeat =
            v1::Heartbeat { jobs, making_seconds: odd, storage_seconds: odd, ..Default::default() };
        world.core.handle_heartbeat(world.now, ConnectionId(0), 0, &heartbeat).unwrap();
        assert!(world.run(3).iter().all(|number| (1..=10_000).contains(number)));
        let status = format!("{:?}", world.core.status());
        assert!(!status.contains("NaN") && !status.contains(": inf"), "{status}");
    }
}

#[test]
fn a_worker_that_sends_only_results_stays_registered() {
    let mut world = World::new(2);
    for _ in 0..10 {
        world.now += Duration::from_secs(1);
        world.core.handle_sign_of_life(world.now, ConnectionId(1), 1).unwrap();
        world.core.handle_tick(world.now);
    }
    assert_eq!(world.core.status().workers.len(), 1);
    assert!(world.core.handle_sign_of_life(world.now, ConnectionId(0), 0).is_err());
}

#[test]
fn a_reader_reopens_with_the_legacy_id_of_its_own_spelling() {
    let job = job(0, 1000);
    let respelled = Plan::from_toml(&format!("{PIPELINE}\ndrop_remainder = false")).unwrap();
    assert_eq!(PipelineKey::new(&respelled, 0), job.key);
    let legacy_id = Job { plan: respelled.clone(), ..job.plan.job.clone() }.legacy_id();
    assert_ne!(legacy_id, job.plan.job.legacy_id());
    for id in [&legacy_id, &job.id] {
        assert_eq!(job.check_reopening(id, &respelled, None), Ok(()));
    }
    let error = job.check_reopening(&legacy_id, &job.plan.job.plan, None).unwrap_err();
    assert!(error.message().contains("have changed since this loader opened them"));
}

#[test]
fn a_teams_cap_bounds_what_its_jobs_ask_for_together() {
    let mut world = World::new(4);
    world.core.set_team_caps([("team1".to_owned(), 3)].into());
    for demand in [900.0, 1e6, 0.0, 1e6] {
        world.open(f64::max(demand, 1.0), 1000);
    }
    let numbers = world.obey(4);
    assert!(numbers[10..].iter().all(|number| (4..=5).contains(number)), "{numbers:?}");
    let status = world.core.status_for(Some("team1"));
    let needed: f64 =
        status.jobs.iter().flat_map(|job| &job.runs).map(|run| run.needed_workers).sum();
    assert!(status.jobs.len() == 2 && (needed - 3.0).abs() < 1e-6, "{needed}");
}
