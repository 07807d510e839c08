//! The dispatcher's decisions: messages and the time go in, and answers come out.

mod status;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_plan::{Cursor, Error, JobId, Layout, Result, Span};
use forebay_proto::v1::{self, read_request, read_response};

pub(crate) use self::status::Totals;
use crate::{
    history::History,
    job::Accepted,
    leases::Leases,
    rates::{Appetite, Consumption, Production},
    scaling::{Capacity, Desired, Need},
};

/// Four missed heartbeats.
pub(crate) const WORKER_SILENCE: Duration = Duration::from_secs(4);
pub(crate) const READER_SILENCE: Duration = Duration::from_secs(30);
/// How long a job outlives its last reader, which may only be restarting.
const JOB_LINGER: Duration = Duration::from_secs(5);
/// The most batches, or workers to avoid, in one `Locate`. It is answered under the lock.
const MAX_LOCATE: usize = 4096;
/// The longest host name, with a port.
const MAX_ADDRESS: usize = 260;

/// Tells one call from all others, including earlier calls by the same peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection(pub u64);

struct Worker {
    registration: v1::Register,
    connection: Connection,
    heard: Instant,
    draining: bool,
    records: u64,
    joined: Instant,
    production: Production,
    /// When it last worked on each job.
    jobs: BTreeMap<JobId, Instant>,
}

/// The registered workers, by id.
#[derive(Default)]
pub(crate) struct Fleet {
    workers: BTreeMap<u64, Worker>,
    /// Counts every change in who serves.
    pub generation: u64,
    pub joins: u64,
    /// The workers that left without draining.
    pub lost: u64,
}

impl Fleet {
    /// The workers that take new splits.
    pub fn serving(&self) -> impl Iterator<Item = (u64, &v1::Register)> {
        let serving = self.workers.iter().filter(|(_, worker)| !worker.draining);
        serving.map(|(id, worker)| (*id, &worker.registration))
    }

    pub fn serves(&self, id: u64) -> bool {
        self.workers.get(&id).is_some_and(|worker| !worker.draining)
    }

    pub fn worker(&self, id: u64) -> Option<&v1::Register> {
        self.workers.get(&id).map(|worker| &worker.registration)
    }

    fn remove_where(
        &mut self,
        why: &str,
        history: &mut History,
        condition: impl Fn(&Worker) -> bool,
    ) {
        for (_, worker) in self.workers.extract_if(.., |_, worker| condition(worker)) {
            tracing::info!("worker {} {why}", worker.registration.address);
            self.generation += 1;
            if !worker.draining {
                self.lost += 1;
                let address = worker.registration.address;
                history.note("worker lost", format!("{address} {why} without draining"));
            }
        }
    }
}

struct Reader {
    layout: Layout,
    /// `None` until a reader that has opened again first reports, as its totals are not news.
    report: Option<v1::Report>,
    heard: Instant,
    consumption: Consumption,
    appetite: Appetite,
}

struct Running {
    job: Arc<Accepted>,
    readers: BTreeMap<Connection, Reader>,
    leases: Leases,
    failure: Option<Error>,
    /// When it was first seen to have no reader.
    unused_since: Option<Instant>,
    need: Need,
}

/// A dispatcher's whole state.
#[derive(Default)]
pub struct Core {
    pub(crate) fleet: Fleet,
    jobs: BTreeMap<JobId, Running>,
    /// The jobs that are being opened, which takes a worker too.
    pub(crate) openings: usize,
    pub(crate) totals: Totals,
    pub(crate) history: History,
    capacity: Capacity,
    desired: Desired,
    looked: Option<Instant>,
}

impl Core {
    /// A worker has called. This replaces any earlier call of its own, or from its address.
    pub fn handle_register(
        &mut self,
        now: Instant,
        connection: Connection,
        mut worker: v1::Register,
    ) -> Result<()> {
        forebay_proto::check_version("worker", worker.protocol_version)?;
        if worker.kernel_version != forebay_compile::KERNEL_VERSION {
            return Err(Error::pipeline(format!(
                "the worker has kernel version {}, but the dispatcher's jobs need {}; run the same \
                 release of Forebay on both",
                worker.kernel_version,
                forebay_compile::KERNEL_VERSION
            )));
        }
        if worker.address.len() > MAX_ADDRESS {
            return Err(Error::pipeline(format!("an address may be {MAX_ADDRESS} bytes long")));
        }
        worker.threads = worker.threads.max(1);
        self.fleet.remove_where("was replaced", &mut self.history, |old| {
            old.registration.address == worker.address
        });
        tracing::info!("worker {} joined with {} threads", worker.address, worker.threads);
        let (id, registration) = (worker.worker_id, worker);
        self.fleet.workers.insert(
            id,
            Worker {
                registration,
                connection,
                heard: now,
                draining: false,
                records: 0,
                joined: now,
                production: Production::default(),
                jobs: BTreeMap::new(),
            },
        );
        self.fleet.generation += 1;
        self.fleet.joins += 1;
        Ok(())
    }

    /// A worker is alive. An error means that it was dropped, and has to register again.
    pub fn handle_heartbeat(
        &mut self,
        now: Instant,
        connection: Connection,
        id: u64,
        heartbeat: &v1::Heartbeat,
    ) -> Result<()> {
        let worker =
            self.fleet.workers.get_mut(&id).filter(|worker| worker.connection == connection);
        let worker = worker.ok_or_else(dropped)?;
        worker.heard = now;
        if heartbeat.draining && !worker.draining {
            worker.draining = true;
            self.fleet.generation += 1;
        }
        if !heartbeat.batch_error.is_empty() {
            self.history.note("batch failed", heartbeat.batch_error.clone());
        }
        self.desired.inherit(heartbeat.desired_workers);
        worker.production.handle_heartbeat((now - worker.joined).as_secs_f64(), heartbeat);
        for load in &heartbeat.jobs {
            worker.records = worker.records.saturating_add(load.records);
            if let Some(running) = self.jobs.get_mut(&load.job_id.as_str().into()) {
                running.leases.observe(id, load.records, load.busy_seconds);
                running.need.handle_load(load.records, load.busy_seconds);
                worker.jobs.insert(running.job.id.clone(), now);
            }
        }
        Ok(())
    }

    /// A worker's call has ended.
    pub fn handle_worker_gone(&mut self, connection: Connection) {
        self.fleet
            .remove_where("left", &mut self.history, |worker| worker.connection == connection);
    }

    /// A reader's pipeline has become `job`.
    pub fn handle_open(
        &mut self,
        now: Instant,
        connection: Connection,
        open: &v1::Open,
        job: &Arc<Accepted>,
    ) -> Result<v1::Opened> {
        let layout = Layout::new(open.rank, open.world_size.max(1))?;
        if !open.job_id.is_empty()
            && open.job_id != job.opened.job_id
            && open.job_id != job.plan.job.legacy_id().to_string()
        {
            let earlier = self.job(&open.job_id.as_str().into());
            let difference = earlier.map(|earlier| format!(" ({})", job.difference(&earlier)));
            return Err(Error::data(format!(
                "the files under {} have changed since this loader opened them{}; restore them, or \
                 make a new loader",
                job.plan.job.manifest.root(),
                difference.unwrap_or_default()
            )));
        }
        let is_peer = |reader: &&Reader| {
            reader.layout.world_size == layout.world_size && reader.layout.rank != layout.rank
        };
        for other in self
            .jobs
            .values()
            .filter(|other| other.job.request == job.request && other.job.id != job.id)
        {
            if let Some(peer) = other.readers.values().find(is_peer) {
                return Err(Error::data(format!(
                    "rank {} sees other data than rank {}, which is already reading: {}; leave the \
                     files unchanged while ranks start, and restart them all",
                    layout.rank,
                    peer.layout.rank,
                    job.difference(&other.job)
                )));
            }
        }
        let running = self.jobs.entry(job.id.clone()).or_insert_with(|| {
            tracing::info!("job {} opened on {:?}", job.id, job.plan.job.manifest.root());
            let (readers, leases, need) = Default::default();
            Running {
                job: Arc::clone(job),
                readers,
                leases,
                need,
                failure: None,
                unused_since: None,
            }
        });
        running.failure.clone().map_or(Ok(()), Err)?;
        let report = open.job_id.is_empty().then(v1::Report::default);
        let (consumption, appetite) = Default::default();
        running
            .readers
            .insert(connection, Reader { layout, report, heard: now, consumption, appetite });
        Ok(job.opened.clone())
    }

    /// Answers any later request of a reader. An error ends its call.
    pub fn handle_read(
        &mut self,
        now: Instant,
        connection: Connection,
        job: &JobId,
        request: read_request::Kind,
    ) -> Result<read_response::Kind> {
        let Running { job, readers, leases, failure, .. } =
            self.jobs.get_mut(job).ok_or_else(dropped)?;
        let reader = readers.get_mut(&connection).ok_or_else(dropped)?;
        failure.clone().map_or(Ok(()), Err)?;
        reader.heard = now;
        leases.follow(&self.fleet, &job.plan);
        let fleet = v1::Fleet {
            workers: leases.workers() as u32,
            generation: self.fleet.generation,
            unable_workers: leases.unable as u32,
            lookahead: leases.lookahead(reader.layout.world_size),
        };
        let batch = |span: v1::Span| {
            Some(span.try_into()?)
                .filter(|&span| job.plan.is_batch(span))
                .ok_or_else(|| Error::pipeline("that is no batch of this job"))
        };
        match request {
            read_request::Kind::Open(_) => Err(Error::pipeline("a call opens only one job")),
            read_request::Kind::Report(report) => {
                self.totals.add(&report, &reader.report.replace(report).unwrap_or(report));
                reader.consumption.handle_report(&report, &job.plan.profile);
                Ok(read_response::Kind::Fleet(fleet))
            }
            read_request::Kind::Blame(span) => {
                let error = job.blame(batch(span)?);
                tracing::error!("{error}");
                self.history.note("job failed", error.to_string());
                Err(failure.insert(error).clone())
            }
            read_request::Kind::Locate(v1::Locate { batches, avoid }) => {
                if batches.len().max(avoid.len()) > MAX_LOCATE {
                    return Err(Error::pipeline(format!(
                        "a `locate` may name {MAX_LOCATE} batches and as many workers"
                    )));
                }
                let (mut found, mut last) = (Vec::new(), Span::default());
                for span in batches {
                    let Span { epoch, start: position, .. } = batch(span)?;
                    if epoch == last.epoch && (last.start..last.end).contains(&position) {
                        continue;
                    }
                    let lease =
                        leases.locate(Cursor { epoch, position }, &avoid, &self.fleet, &job.plan);
                    let Some((split, worker_id)) = lease else { break };
                    let address = self.fleet.worker(worker_id).map(|worker| worker.address.clone());
                    found.push(v1::Lease {
                        split: Some(split.into()),
                        worker_id,
                        address: address.unwrap_or_default(),
                        traceparent: String::new(),
                    });
                    last = split;
                }
                Ok(read_response::Kind::Leases(v1::Leases { leases: found, fleet: Some(fleet) }))
            }
        }
    }

    /// A reader's call has ended.
    pub fn handle_reader_gone(&mut self, connection: Connection, job: &JobId) {
        self.jobs.get_mut(job).map(|running| running.readers.remove(&connection));
    }

    /// Drops silent peers, finished splits and abandoned jobs. Call it a few times a second.
    pub fn handle_tick(&mut self, now: Instant) {
        self.history.handle_tick(now);
        self.fleet.remove_where("went silent", &mut self.history, |worker| {
            now - worker.heard > WORKER_SILENCE
        });
        self.jobs.retain(|id, running| {
            running.readers.retain(|_, reader| now - reader.heard <= READER_SILENCE);
            let place = |reader: &Reader| {
                let v1::Report { epoch, position, .. } = reader.report.unwrap_or_default();
                Cursor { epoch, position }
            };
            if let Some(passed) = running.readers.values().map(place).min() {
                running.leases.tidy(passed);
            }
            running.unused_since =
                running.readers.is_empty().then(|| running.unused_since.unwrap_or(now));
            let abandoned = running.unused_since.is_some_and(|since| now - since > JOB_LINGER);
            if abandoned {
                tracing::info!("job {id} closed");
            }
            !abandoned
        });
        self.look(now);
    }

    /// A job that has readers, or had some just now.
    pub fn job(&self, id: &JobId) -> Option<Arc<Accepted>> {
        self.jobs.get(id).map(|running| Arc::clone(&running.job))
    }

    /// Whether `job` is open already, or there are readers for fewer than `most` others.
    pub(crate) fn has_room(&self, job: &JobId, most: usize) -> bool {
        self.jobs.contains_key(job)
            || self.jobs.values().filter(|running| !running.readers.is_empty()).count() < most
    }

    /// The workers that take new splits.
    pub fn workers(&self) -> usize {
        self.fleet.serving().count()
    }
}

pub(crate) fn dropped() -> Error {
    Error::unavailable("the dispatcher heard nothing on this call for too long")
}
