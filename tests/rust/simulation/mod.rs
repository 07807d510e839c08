//! The real dispatcher, worker, peer and reader cores, on a virtual clock and network, under seeded faults.
//!
//! A failure names its seed. `SIMULATION_SEED=N cargo test simulation` replays that one alone, and
//! `SIMULATION_SEEDS=N` runs more than the default.

mod dispatcher;
mod network;
mod peers;
mod reader;
mod worker;
mod world;

use std::time::Duration;

use world::{Bug, FATAL_BATCH, World};

fn seeds(default: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    number("SIMULATION_SEED")
        .map_or(0..number("SIMULATION_SEEDS").unwrap_or(default), |seed| seed..seed + 1)
}

#[test]
fn every_record_arrives_once_through_any_faults() {
    let (mut reassigned, mut resumes, mut failures) = (0, 0, Vec::new());
    for seed in seeds(400) {
        let mut world = World::new(seed);
        failures.extend(
            world.run().err().map(|problem| format!("seed {seed}: {problem}\n{}", world.history())),
        );
        assert!(world.has_written_all_received(), "seed {seed}: a snapshot would lack a shard");
        reassigned += world.reassigned();
        resumes += world.resumes as usize;
    }
    assert!(
        failures.is_empty(),
        "{} seeds failed\n{}",
        failures.len(),
        failures[..failures.len().min(5)].join("\n")
    );
    assert!(resumes <= seeds(400).count().div_ceil(200), "{resumes} jobs were stopped by chance");
    assert!(seeds(400).count() == 1 || reassigned > 1000, "the faults rarely hit: {reassigned}");
}

#[test]
fn a_batch_that_is_being_finished_counts_as_received_and_uses_its_credit() {
    for seed in seeds(40) {
        // The longer times would make the batch late, if it were still waited for.
        let mut world = World::new(seed).with_finish_time(Duration::from_millis(40 << (seed % 6)));
        assert_eq!(world.run(), Ok(()), "seed {seed}\n{}", world.history());
    }
}

#[test]
fn a_record_that_kills_workers_fails_its_job_and_spares_the_fleet() {
    for seed in seeds(100) {
        let mut world = World::with_poison(seed);
        let problem = world.run().expect_err("the job has to fail");
        assert!(problem.contains(FATAL_BATCH), "seed {seed}: {problem}");
        assert_eq!(world.deaths(), 4, "seed {seed}\n{}", world.history());
    }
}

#[test]
fn eight_runs_have_each_batch_made_about_once() {
    for seed in seeds(30) {
        let mut world = World::with_runs(seed, 8);
        assert_eq!(world.run(), Ok(()), "seed {seed}");
        assert!(world.times_made() < 1.5, "seed {seed}: {}", world.times_made());
    }
}

#[test]
fn local_threads_keep_every_promise_through_any_faults() {
    for seed in seeds(100) {
        let mut world = World::new(seed).with_local_threads(1 << (seed % 5));
        assert_eq!(world.run(), Ok(()), "seed {seed}\n{}", world.history());
    }
}

#[test]
fn local_threads_add_their_rate_to_the_workers() {
    for seed in seeds(12) {
        let time = |mut world: World| world.run().map(|()| world.elapsed()).unwrap();
        let slowness = 1 + seed as u32 % 3;
        let gain = time(World::starved(seed))
            .div_duration_f64(time(World::starved(seed).with_local_threads(slowness)));
        assert!(gain >= 0.9 * (1.0 + 1.0 / f64::from(slowness)), "seed {seed}: {gain}");
    }
}

#[test]
fn local_threads_outlast_the_whole_service() {
    for seed in seeds(20) {
        let mut world = World::calm(seed, 3, Duration::ZERO).with_local_threads(1).with_outage();
        assert_eq!(world.run(), Ok(()), "seed {seed}");
    }
}

#[test]
fn a_straggler_is_set_aside_until_it_has_recovered() {
    for seed in seeds(6) {
        let mut world = World::paced(seed);
        world.run_for(10).unwrap();
        assert_eq!(world.set_aside(), [], "seed {seed}");
        world.worker(1).slowdown = [10, 25, 60][seed as usize % 3];
        world.run_for(20).unwrap();
        let waiting = world.run_for(90).unwrap();
        assert!(waiting < 0.05, "seed {seed}: {waiting}");
        assert_eq!(world.set_aside(), [("1".into(), true)], "seed {seed}");
        world.worker(1).slowdown = 1;
        world.run_for(240).unwrap();
        assert_eq!(world.set_aside(), [], "seed {seed}");
    }
}

#[test]
fn only_a_fault_that_every_worker_meets_fails_a_job() {
    for seed in seeds(6) {
        let mut world = World::paced(seed);
        (world.worker(0).is_faulty, world.worker(2).is_faulty) = (true, true);
        world.run_for(40).unwrap();
        assert_eq!(world.set_aside().len(), 2, "seed {seed}");
        world.worker(2).is_faulty = false;
        world.run_for(100).unwrap();
        assert_eq!(world.set_aside(), [("0".into(), false)], "seed {seed}");
        (world.worker(1).is_faulty, world.worker(2).is_faulty) = (true, true);
        assert_eq!(world.run_for(5), Err("wrong key".into()), "seed {seed}");
    }
}

#[test]
fn each_window_is_unpacked_by_one_worker_however_many_there_are() {
    for seed in seeds(32) {
        let mut world = World::calm(seed, 1 + seed as usize % 16, Duration::from_millis(600));
        assert_eq!((world.run(), world.most_unpacks()), (Ok(()), 1), "seed {seed}");
        assert_eq!(world.set_aside(), [], "seed {seed}");
    }
}

#[test]
fn a_lost_owner_is_replaced_in_the_time_that_noticing_and_unpacking_take() {
    const UNPACK_TIME: Duration = Duration::from_secs(3);
    for seed in seeds(30) {
        for (freezes, to_notice) in [(false, 300), (true, 1000)] {
            let time = World::calm(seed, 4, UNPACK_TIME).time_to_replace_owner(freezes).unwrap();
            assert!(
                time <= UNPACK_TIME + Duration::from_millis(to_notice),
                "seed {seed}: {time:?}"
            );
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    let history = || {
        let mut world = World::new(3);
        (world.run(), world.history(), world.reassigned())
    };
    assert_eq!(history(), history());
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, symptom) in [
        (Bug::IgnoreCredit, "without credit"),
        (Bug::RemakeFromEpochZero, "wrong records"),
        (Bug::HideLostCalls, "stalled"),
        (Bug::WaitForOwners, "stalled"),
    ] {
        let caught = |seed| {
            World::new(seed).with_bug(bug).run().is_err_and(|problem| problem.contains(symptom))
        };
        assert!((0..30).any(caught), "{bug:?} went unnoticed");
    }
}
