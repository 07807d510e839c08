//! The workers that are registered.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use forebay_compile::KERNEL_VERSION;
use forebay_memory::FleetRoom;
use forebay_plan::{Error, JobId, Result};
use forebay_proto::v1::{self, TaskKind};

use super::{
    ConnectionId, MAX_WORKER_SILENCE, RequiredCode, history::History, rates::WorkerMeter,
    silence_error,
};

/// The longest host name, with a port.
const MAX_ADDRESS_BYTES: usize = 260;

/// The kinds of task that a worker runs. Scans come last, as many of them are queued at once and
/// the other kinds should not wait behind them.
pub fn task_kinds(registration: &v1::Register) -> Vec<TaskKind> {
    let mut kinds = Vec::new();
    for kind in registration.task_kinds() {
        if !matches!(kind, TaskKind::Unspecified | TaskKind::Scan) && !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    // Every worker scans, including those of release 0.1.0, which list no kinds.
    kinds.push(TaskKind::Scan);
    kinds
}

/// How many workers can and cannot do something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerCounts {
    /// Those that can.
    pub able: u32,
    /// Those that cannot.
    pub unable: u32,
}

pub(super) struct RegisteredWorker {
    pub registration: v1::Register,
    pub is_draining: bool,
    pub joined: Instant,
    /// The records that it has made since it joined.
    pub records: u64,
    pub meter: WorkerMeter,
    pub last_worked_on: BTreeMap<JobId, Instant>,
    task_kinds: Vec<TaskKind>,
    connection: ConnectionId,
    last_heard: Instant,
}

/// The registered workers. One that is not draining is *serving*: it takes new splits.
#[derive(Default)]
pub(super) struct Fleet {
    pub workers: BTreeMap<u64, RegisteredWorker>,
    /// Goes up whenever a worker joins, starts to drain or leaves.
    pub generation: u64,
    /// How many workers have joined so far.
    pub joins: u64,
    /// How many workers have left without draining.
    pub losses: u64,
}

impl Fleet {
    pub fn serving(&self) -> impl Iterator<Item = &v1::Register> {
        let serving = self.workers.values().filter(|worker| !worker.is_draining);
        serving.map(|worker| &worker.registration)
    }

    /// The serving workers, the oldest first.
    pub fn serving_by_age(&self) -> impl Iterator<Item = &v1::Register> {
        let mut serving = Vec::from_iter(self.workers.values().filter(|own| !own.is_draining));
        serving.sort_by_key(|worker| worker.joined);
        serving.into_iter().map(|worker| &worker.registration)
    }

    pub fn is_serving(&self, worker_id: u64) -> bool {
        self.workers.get(&worker_id).is_some_and(|worker| !worker.is_draining)
    }

    pub fn registration(&self, worker_id: u64) -> Option<&v1::Register> {
        self.workers.get(&worker_id).map(|worker| &worker.registration)
    }

    pub fn workers_for(&self, kind: TaskKind, code: Option<&RequiredCode>) -> WorkerCounts {
        let mut counts = WorkerCounts::default();
        for worker in self.workers.values().filter(|worker| !worker.is_draining) {
            let has_code = code.is_none_or(|code| code.is_met_by(&worker.registration));
            if worker.task_kinds.contains(&kind) && has_code {
                counts.able += 1;
            } else {
                counts.unable += 1;
            }
        }
        counts
    }

    pub fn room(&self) -> Option<FleetRoom> {
        let mut room = None;
        for worker in self.serving() {
            // A worker of release 0.1.0 admits jobs by other rules.
            if !worker.serves_peers {
                return None;
            }
            let FleetRoom { memory, spill } = room.get_or_insert_default();
            *memory = worker.memory_bytes.max(*memory);
            *spill = worker.spill_bytes.max(*spill);
        }
        room
    }

    pub fn register(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        mut registration: v1::Register,
        history: &mut History,
    ) -> Result<()> {
        check_registration(&registration)?;
        registration.threads = registration.threads.max(1);
        let v1::Register { address, threads, worker_id, .. } = &registration;
        self.remove_where("was replaced", history, |old| old.registration.address == *address);
        tracing::info!(worker = address, threads, "worker joined");
        self.workers.insert(
            *worker_id,
            RegisteredWorker {
                task_kinds: task_kinds(&registration),
                registration,
                is_draining: false,
                joined: now,
                records: 0,
                meter: WorkerMeter::default(),
                last_worked_on: BTreeMap::new(),
                connection,
                last_heard: now,
            },
        );
        self.generation += 1;
        self.joins += 1;
        Ok(())
    }

    /// Fails if the worker is no longer registered on this connection.
    pub fn handle_sign_of_life(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        worker_id: u64,
    ) -> Result<()> {
        match self.workers.get_mut(&worker_id) {
            Some(worker) if worker.connection == connection => {
                worker.last_heard = now;
                Ok(())
            }
            _ => Err(silence_error()),
        }
    }

    /// Takes in what a heartbeat says about the worker itself, and returns the worker.
    pub fn handle_heartbeat(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        worker_id: u64,
        heartbeat: &v1::Heartbeat,
    ) -> Result<&mut RegisteredWorker> {
        self.handle_sign_of_life(now, connection, worker_id)?;
        let worker = self.workers.get_mut(&worker_id).ok_or_else(silence_error)?;
        if heartbeat.draining && !worker.is_draining {
            worker.is_draining = true;
            self.generation += 1;
        }
        worker.meter.handle_heartbeat((now - worker.joined).as_secs_f64(), heartbeat);
        for load in &heartbeat.jobs {
            worker.records = worker.records.saturating_add(load.records);
        }
        Ok(worker)
    }

    pub fn remove_connection(&mut self, connection: ConnectionId, history: &mut History) {
        self.remove_where("left", history, |worker| worker.connection == connection);
    }

    pub fn remove_silent(&mut self, now: Instant, history: &mut History) {
        let is_silent = |worker: &RegisteredWorker| now - worker.last_heard > MAX_WORKER_SILENCE;
        self.remove_where("went silent", history, is_silent);
    }

    pub fn assert_invariants(&self) {
        let mut addresses = BTreeSet::new();
        for worker in self.workers.values() {
            let address = &worker.registration.address;
            assert!(addresses.insert(address), "two workers have the address {address}");
        }
    }

    /// `what_happened` completes "worker ADDRESS ...".
    fn remove_where(
        &mut self,
        what_happened: &str,
        history: &mut History,
        condition: impl Fn(&RegisteredWorker) -> bool,
    ) {
        for (_, worker) in self.workers.extract_if(.., |_, worker| condition(worker)) {
            let address = worker.registration.address;
            tracing::info!(worker = address, "worker {what_happened}");
            self.generation += 1;
            if !worker.is_draining {
                self.losses += 1;
                let message = format!("{address} {what_happened} without draining");
                history.record_error("worker lost", &message);
            }
        }
    }
}

fn check_registration(registration: &v1::Register) -> Result<()> {
    forebay_proto::check_version("worker", registration.protocol_version)?;
    if registration.kernel_version != KERNEL_VERSION {
        return Err(Error::pipeline(format!(
            "the worker has kernel version {}, but the dispatcher's jobs need {KERNEL_VERSION}; run \
             the same release of Forebay on both",
            registration.kernel_version
        )));
    }
    if registration.address.len() > MAX_ADDRESS_BYTES {
        return Err(Error::pipeline(format!("an address may be {MAX_ADDRESS_BYTES} bytes long")));
    }
    Ok(())
}
