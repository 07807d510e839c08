//! The jobs that have readers, and the answers to those readers' requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_plan::{Cursor, Error, JobId, Layout, Result, Span};
use forebay_proto::{
    RESUMING_ROUND,
    v1::{self, read_response},
};

use super::{
    ConnectionId, DispatcherCore, MAX_READER_SILENCE, PlannedJob, PreparedRequest,
    aside::AsideTable,
    fleet::Fleet,
    leases::LeaseTable,
    owners::OwnerTable,
    rates::{ReadRates, ReaderMeter},
    request::{BatchStart, RequestKind},
    runs::{FailedRun, RunKey, Usage},
    scaling::JobDemand,
    silence_error,
};

/// How long a job outlives its last reader, which may only be restarting.
pub(super) const JOB_LINGER: Duration = Duration::from_secs(5);
const MAX_HOST_BYTES: usize = 128;

pub(super) struct ConnectedReader {
    pub layout: Layout,
    pub run: RunKey,
    pub host: String,
    /// Its part of the job's work so far, and the records that it had taken when that was last added to.
    pub usage: Usage,
    pub billed_records: u64,
    listing_round: u64,
    /// Its latest report. For a reader that has opened again this starts as `None`, because the
    /// totals in its first report include work that was counted before.
    pub report: Option<v1::Report>,
    pub last_heard: Instant,
    pub meter: ReaderMeter,
    /// As of the last evaluation.
    pub rates: ReadRates,
}

impl ConnectedReader {
    pub fn cursor(&self) -> Cursor {
        let v1::Report { epoch, position, .. } = self.report.unwrap_or_default();
        Cursor { epoch, position }
    }

    fn replaces(&self, earlier: &Self) -> bool {
        self.listing_round > 0
            && self.billed_records == 0
            && (self.layout, &self.run.name, &self.host)
                == (earlier.layout, &earlier.run.name, &earlier.host)
    }
}

/// A job that has readers, or had some just now.
pub(super) struct ActiveJob {
    pub job: Arc<PlannedJob>,
    pub readers: BTreeMap<ConnectionId, ConnectedReader>,
    pub leases: LeaseTable,
    pub owners: OwnerTable,
    pub aside: AsideTable,
    pub demand: JobDemand,
    /// The work that is yet to be shared out among its readers.
    pub unbilled: Usage,
    pub failed_runs: BTreeMap<RunKey, FailedRun>,
    /// How many readers take each batch, unless they have changed since that was counted.
    pub copies: Option<u32>,
    /// The first tick that found it without a reader.
    unused_since: Option<Instant>,
}

impl ActiveJob {
    fn new(job: Arc<PlannedJob>) -> Self {
        Self {
            job,
            readers: BTreeMap::new(),
            leases: LeaseTable::default(),
            owners: OwnerTable::default(),
            aside: AsideTable::default(),
            demand: JobDemand::default(),
            unbilled: Usage::default(),
            failed_runs: BTreeMap::new(),
            copies: None,
            unused_since: None,
        }
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.is_empty()
    }

    pub fn is_abandoned(&self, now: Instant) -> bool {
        self.unused_since.is_some_and(|since| now - since > JOB_LINGER)
    }

    pub fn handle_tick(&mut self, now: Instant) {
        self.readers.retain(|_, reader| now - reader.last_heard <= MAX_READER_SILENCE);
        self.copies = None;
        self.forget_failed_runs(now);
        if let Some(slowest_cursor) = self.readers.values().map(ConnectedReader::cursor).min() {
            self.leases.forget_before(slowest_cursor);
            self.leases.update_median_speed();
            self.unused_since = None;
        } else {
            self.unused_since.get_or_insert(now);
        }
    }

    /// A lease for each split in which one of `batches` starts. There are none without a worker.
    fn locate(
        &mut self,
        batches: &[BatchStart],
        avoided_ids: &BTreeSet<u64>,
        fleet: &Fleet,
    ) -> Vec<v1::Lease> {
        let mut leases = Vec::new();
        let mut last_split = Span::default();
        for batch in batches {
            let Cursor { epoch, position } = batch.cursor;
            if epoch == last_split.epoch && (last_split.start..last_split.end).contains(&position) {
                continue;
            }
            let Some(lease) = self.leases.locate(batch, avoided_ids, fleet) else { break };
            let Some(worker) = fleet.registration(lease.worker_id) else { break };
            leases.push(v1::Lease {
                split: Some(lease.split.into()),
                worker_id: lease.worker_id,
                address: worker.address.clone(),
                traceparent: String::new(),
            });
            last_split = lease.split;
        }
        leases
    }
}

/// Why a reader may not read a job.
pub enum OpenRefusal {
    /// Its rank is invalid, or its run has failed.
    Error(Error),
    /// Another rank of its run is reading the same pipeline with the same seed, but found other data.
    DataDiffers {
        /// The rank that is refused.
        rank: u64,
        /// The rank that is reading.
        other_rank: u64,
        /// The job that it reads.
        other_job: Arc<PlannedJob>,
    },
}

impl OpenRefusal {
    /// The error for the reader that asked for `job`. This may compare the files of two jobs, so
    /// call it outside the core's lock.
    pub fn into_error(self, job: &PlannedJob) -> Error {
        match self {
            Self::Error(error) => error,
            Self::DataDiffers { rank, other_rank, other_job } => Error::data(format!(
                "rank {rank} sees other data than rank {other_rank}, which is already reading: {}; \
                 leave the files unchanged while ranks start, and restart them all; if \
                 these are two runs, name each with run=",
                job.describe_difference(&other_job)
            )),
        }
    }
}

impl DispatcherCore {
    /// A reader's pipeline has become `job`. Unless it is refused, send it [`PlannedJob::opened`].
    ///
    /// If `open` names a job, the reader is opening again. Check first, with
    /// [`PlannedJob::check_reopening`], that this is still the same job.
    pub fn handle_open(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        open: &v1::Open,
        job: &Arc<PlannedJob>,
    ) -> Result<(), OpenRefusal> {
        let layout = Layout::new(open.rank, open.world_size.max(1)).map_err(OpenRefusal::Error)?;
        let run = RunKey::new(&open.run, layout, connection).map_err(OpenRefusal::Error)?;
        if open.listing_round != RESUMING_ROUND {
            self.check_ranks_agree(job, &run, layout.rank, open.listing_round)?;
        }
        // A job that lingers without readers may have settled on code that the workers have no more.
        if self.jobs.get(&job.id).is_some_and(|active| {
            !active.has_readers() && active.job.code.check_agrees_with(&job.code).is_err()
        }) {
            self.jobs.remove(&job.id);
        }
        let active = self.jobs.entry(job.id.clone()).or_insert_with(|| {
            let team = Some(job.team()).filter(|team| !team.is_empty());
            tracing::info!(job_id = %job.id, team, source = job.root(), "job opened");
            ActiveJob::new(Arc::clone(job))
        });
        if let Some(failed) = active.failed_runs.get(&run) {
            return Err(OpenRefusal::Error(failed.error.clone()));
        }
        let is_reopening = !open.job_id.is_empty();
        let reader = ConnectedReader {
            layout,
            run,
            host: open.host[..open.host.floor_char_boundary(MAX_HOST_BYTES)].to_owned(),
            usage: Usage::default(),
            billed_records: 0,
            listing_round: open.listing_round,
            report: if is_reopening { None } else { Some(v1::Report::default()) },
            last_heard: now,
            meter: ReaderMeter::default(),
            rates: ReadRates::default(),
        };
        active.readers.insert(connection, reader);
        active.copies = None;
        Ok(())
    }

    /// Answers any later request of a reader. An error ends its call.
    pub fn handle_request(
        &mut self,
        now: Instant,
        connection: ConnectionId,
        job_id: &JobId,
        request: &PreparedRequest,
    ) -> Result<read_response::Kind> {
        let active = self.jobs.get_mut(job_id).ok_or_else(silence_error)?;
        let copies = active.copies();
        let reader = active.readers.get_mut(&connection).ok_or_else(silence_error)?;
        if let Some(failed) = active.failed_runs.get(&reader.run) {
            return Err(failed.error.clone());
        }
        reader.last_heard = now;
        active.leases.update_for_fleet(&self.fleet, &active.job);
        let fleet = active.leases.describe_fleet(reader.layout.world_size, copies);
        match &request.0 {
            RequestKind::Report(report) => {
                if let Some(previous) = reader.report.replace(*report) {
                    self.reader_totals.add_growth(&previous, report);
                }
                reader.meter.handle_report(report, &active.job.plan.profile);
                Ok(read_response::Kind::Fleet(fleet))
            }
            RequestKind::Locate { batches, avoided_ids } => {
                let leases = active.locate(batches, avoided_ids, &self.fleet);
                Ok(read_response::Kind::Leases(v1::Leases { leases, fleet: Some(fleet) }))
            }
            RequestKind::Complaints(complaints) => {
                for worker_id in active.aside.handle_complaints(now, complaints, &self.fleet) {
                    if let Some(worker) = active.aside.status(worker_id, &self.fleet) {
                        self.history.record_set_aside(&active.job, &worker);
                    }
                }
                active.leases.exclude(active.aside.excluded_ids(now), &self.fleet, &active.job);
                let fleet = active.leases.describe_fleet(reader.layout.world_size, copies);
                Ok(read_response::Kind::Fleet(fleet))
            }
            RequestKind::FailRun(error) => {
                tracing::error!(%job_id, run = reader.run.name, "{error}");
                self.history.record_team_error(active.job.team(), "job failed", &error.to_string());
                let failed = FailedRun { error: error.clone(), last_read: now };
                active.failed_runs.insert(reader.run.clone(), failed);
                Err(error.clone())
            }
        }
    }

    /// A reader's call has ended.
    pub fn handle_reader_gone(&mut self, connection: ConnectionId, job_id: &JobId) {
        let Some(active) = self.jobs.get_mut(job_id) else { return };
        active.copies = None;
        let Some(gone) = active.readers.remove(&connection) else { return };
        // A loader that takes in new files opens its next reader first, and its costs go on.
        let job = Arc::clone(&active.job);
        let alike = self.jobs.values_mut().filter(|other| other.job.key == job.key);
        let mut readers = alike.flat_map(|other| other.readers.values_mut());
        if let Some(next) = readers.find(|reader| reader.replaces(&gone)) {
            next.usage += gone.usage;
        }
    }

    /// Whether the job is open already, or fewer than `max_jobs` others have readers.
    pub fn has_room_for(&self, job_id: &JobId, max_jobs: usize) -> bool {
        self.jobs.contains_key(job_id)
            || self.jobs.values().filter(|active| active.has_readers()).count() < max_jobs
    }

    /// Ranks that listed different files would cut an epoch differently, and repeat or lose records
    /// between them.
    fn check_ranks_agree(
        &self,
        job: &PlannedJob,
        run: &RunKey,
        rank: u64,
        listing_round: u64,
    ) -> Result<(), OpenRefusal> {
        for other in self.jobs.values() {
            if other.job.key != job.key || other.job.id == job.id {
                continue;
            }
            for reader in other.readers.values() {
                let other_rank = reader.layout.rank;
                if reader.run == *run && reader.listing_round == listing_round && other_rank != rank
                {
                    let other_job = Arc::clone(&other.job);
                    return Err(OpenRefusal::DataDiffers { rank, other_rank, other_job });
                }
            }
        }
        Ok(())
    }
}
