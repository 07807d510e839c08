//! The dispatcher's decisions: which workers and jobs there are, which worker has which split and
//! owns which unit, and how many workers are needed. [`DispatcherCore`] explains how to drive it.

mod aside;
mod cancel;
mod code;
mod fleet;
mod history;
mod job;
mod job_runs;
mod leases;
mod owners;
mod rates;
mod readers;
mod request;
mod runs;
mod scaling;
mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_memory::FleetRoom;
use forebay_plan::{Error, JobId, Result};
use forebay_proto::v1;

use self::{
    cancel::WaitingReader,
    fleet::Fleet,
    history::History,
    readers::ActiveJob,
    scaling::{Capacity, DesiredWorkers},
};
pub use self::{
    code::RequiredCode,
    fleet::{WorkerCounts, task_kinds},
    history::HistorySample,
    job::{PipelineKey, PlannedJob},
    rates::{ReadRates, ThreadUsage, clamp_seconds},
    readers::OpenRefusal,
    request::PreparedRequest,
    status::ReaderTotals,
};

/// A worker that is silent for longer is dropped. That is four missed heartbeats.
pub const MAX_WORKER_SILENCE: Duration = Duration::from_secs(4);
/// A reader that is silent for longer is dropped.
pub const MAX_READER_SILENCE: Duration = Duration::from_secs(30);

/// Tells one call from all others, including earlier calls by the same peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

/// Everything that a dispatcher knows about its workers, jobs and readers.
///
/// It has no sockets, threads or clock. A driver tells it each message and what time it is. It only
/// ever answers, so its actions are the return values: send an `Ok` back on the same call, and end
/// the call with an `Err`.
///
/// # Driving it
///
/// Give every call a new [`ConnectionId`]. The time must never go back.
///
/// | when | call |
/// | --- | --- |
/// | a worker's call begins | [`handle_register`](Self::handle_register) |
/// | it sends a heartbeat | [`handle_heartbeat`](Self::handle_heartbeat) |
/// | it sends part of a task's result | [`handle_sign_of_life`](Self::handle_sign_of_life) |
/// | it asks who owns a window or a block | [`handle_find_owner`](Self::handle_find_owner) |
/// | its call ends, for any reason | [`handle_worker_gone`](Self::handle_worker_gone) |
/// | a reader waits for its job to open, or has done so | [`handle_waiting`](Self::handle_waiting), [`handle_waited`](Self::handle_waited) |
/// | a reader's pipeline has become a [`PlannedJob`] | [`handle_open`](Self::handle_open) |
/// | it has had no notice since the workers changed | [`review_code`](Self::review_code) |
/// | it sends another request | [`PreparedRequest::new`], then [`handle_request`](Self::handle_request) |
/// | its call ends, for any reason | [`handle_reader_gone`](Self::handle_reader_gone) |
/// | somebody ends a run | [`handle_cancel`](Self::handle_cancel) |
/// | a few times a second | [`set_jobs_opening`](Self::set_jobs_opening), then [`handle_tick`](Self::handle_tick) |
///
/// All calls share one core behind one lock, and a worker whose heartbeats wait 4 s for that lock is
/// dropped. So no method here takes time that grows with a job's data. Such work belongs to
/// [`PlannedJob`], [`PreparedRequest::new`] and [`OpenRefusal::into_error`], which need no core: run
/// them outside the lock.
///
/// # What it does not do
///
/// It never learns which batches were made, received or lost. A reader keeps track of its own, and
/// asks again after a loss. Nothing here has to survive a restart either, as workers register again
/// and readers open again.
///
/// # Timers
///
/// [`handle_tick`](Self::handle_tick) drops a worker after [`MAX_WORKER_SILENCE`], a reader after
/// [`MAX_READER_SILENCE`], and a job 5 s after its last reader. The peer finds out from the error
/// for its next message. About once a second, the tick also works out the number of workers needed.
///
/// # Invariants
///
/// Debug builds check the first two on every tick, and the third for every lease.
///
/// - No two workers have the same address.
/// - The splits of a job are not empty, and do not overlap.
/// - A lease names a worker that is registered, is not draining, and may run the job.
#[derive(Default)]
pub struct DispatcherCore {
    fleet: Fleet,
    jobs: BTreeMap<JobId, ActiveJob>,
    /// How many jobs are being opened. They are not in `jobs` yet, but they need a worker too.
    jobs_opening: usize,
    waiting_readers: BTreeMap<ConnectionId, WaitingReader>,
    /// The most workers that a team may ask for, if it has a limit.
    team_caps: BTreeMap<String, u32>,
    reader_totals: ReaderTotals,
    history: History,
    /// The fleet as of the last evaluation.
    capacity: Capacity,
    desired_workers: DesiredWorkers,
    last_evaluated: Option<Instant>,
}

impl DispatcherCore {
    /// A worker has called. This replaces any earlier call of its own, or from its address.
    pub fn handle_register(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        registration: v1::Register,
    ) -> Result<()> {
        self.fleet.register(now, connection, registration, &mut self.history)
    }

    /// A worker has sent a heartbeat. An error means that it was dropped, and has to register again.
    pub fn handle_heartbeat(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        worker_id: u64,
        heartbeat: &v1::Heartbeat,
    ) -> Result<()> {
        let worker = self.fleet.handle_heartbeat(now, connection, worker_id, heartbeat)?;
        if !heartbeat.batch_error.is_empty() {
            let message = format!("{}: {}", worker.registration.address, heartbeat.batch_error);
            self.history.record_error("batch failed", &message);
        }
        self.desired_workers.inherit(heartbeat.desired_workers);
        for load in &heartbeat.jobs {
            if let Some(active) = self.jobs.get_mut(&JobId::from(load.job_id.as_str())) {
                active.leases.record_load(worker_id, load);
                active.demand.record_load(load);
                active.aside.record_load(now, worker_id, load);
                active.unbilled.add_load(load);
                worker.last_worked_on.insert(active.job.id.clone(), now);
            }
        }
        Ok(())
    }

    /// A worker has sent something else, behind which its heartbeats may be waiting. An error means
    /// that it was dropped, and has to register again.
    pub fn handle_sign_of_life(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        worker_id: u64,
    ) -> Result<()> {
        self.fleet.handle_sign_of_life(now, connection, worker_id)
    }

    /// A worker's call has ended.
    pub fn handle_worker_gone(&mut self, connection: ConnectionId) {
        self.fleet.remove_connection(connection, &mut self.history);
    }

    /// Drops silent peers, finished splits and abandoned jobs. Call it a few times a second.
    ///
    /// Returns the jobs that it dropped. Freeing a large one takes time, so do it outside the lock.
    pub fn handle_tick(&mut self, now: Instant) -> Vec<Arc<PlannedJob>> {
        self.history.handle_tick(now);
        self.fleet.remove_silent(now, &mut self.history);
        for active in self.jobs.values_mut() {
            active.handle_tick(now);
        }
        let mut closed_jobs = Vec::new();
        for (id, active) in self.jobs.extract_if(.., |_, active| active.is_abandoned(now)) {
            tracing::info!(job_id = %id, "job closed");
            closed_jobs.push(active.job);
        }
        self.evaluate_if_due(now);
        if cfg!(debug_assertions) {
            self.fleet.assert_invariants();
            for active in self.jobs.values() {
                active.leases.assert_invariants();
            }
        }
        closed_jobs
    }

    /// Says how many jobs the driver is opening.
    pub fn set_jobs_opening(&mut self, count: usize) {
        self.jobs_opening = count;
    }

    /// Adds a job that could not be opened to the recent errors.
    pub fn record_failed_open(&mut self, team: &str, error: &Error) {
        self.history.record_team_error(team, "open failed", &error.to_string());
    }

    /// Says how many workers each of these teams may ask for.
    pub fn set_team_caps(&mut self, caps: BTreeMap<String, u32>) {
        self.team_caps = caps;
    }

    /// Whether some job has set a worker aside because it fails where others do not.
    pub fn is_faulty(&self, worker_id: u64) -> bool {
        self.jobs.values().any(|active| active.aside.is_faulty(worker_id))
    }

    /// A job that has readers, or had some just now.
    pub fn job(&self, id: &JobId) -> Option<Arc<PlannedJob>> {
        self.jobs.get(id).map(|active| Arc::clone(&active.job))
    }

    /// Those of these jobs that have readers, or had some just now.
    pub fn open_jobs(&self, ids: &[String]) -> Vec<String> {
        let is_open = |id: &&String| self.jobs.contains_key(&JobId::from(id.as_str()));
        ids.iter().filter(is_open).cloned().collect()
    }

    /// The most room that a worker has for a job, if there are workers and all have told theirs.
    pub fn room(&self) -> Option<FleetRoom> {
        self.fleet.room()
    }

    /// Counts the workers that are not draining, by whether they run tasks of this kind, with
    /// any `code` that those need.
    pub fn workers_for(&self, kind: v1::TaskKind, code: Option<&RequiredCode>) -> WorkerCounts {
        self.fleet.workers_for(kind, code)
    }
}

/// The error for a peer that has been dropped for its silence.
pub fn silence_error() -> Error {
    Error::unavailable("the dispatcher heard nothing on this call for too long")
}
