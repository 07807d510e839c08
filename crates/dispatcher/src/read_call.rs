//! One reader's `Read` call: opening its job, then answering its requests.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_cores::dispatcher::{
    ConnectionId, MAX_READER_SILENCE, MAX_WORKER_SILENCE, OpenRefusal, PlannedJob, PreparedRequest,
    RequiredCode,
};
use forebay_plan::{Error, ErrorKind, JobId, Result};
use forebay_proto::{
    server::Principal,
    v1::{self, read_request, read_response},
};
use forebay_telemetry::{
    traces::{Attribute, Parent, Span},
    warn_limited,
};
use tokio::{sync::SemaphorePermit, time::timeout};
use tonic::Streaming;

use crate::{
    Dispatcher,
    call::{Caller, HungUp, receive},
    opening::{OpenRequest, Opening, OpeningProgress},
    run_blocking,
    teams::Team,
    traces::record_arrival,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// How long a new reader waits when there are workers, but none can run its task. After a restart
/// of the dispatcher, every live worker has registered again by then.
const UNABLE_WORKERS_PATIENCE: Duration = MAX_WORKER_SILENCE;

/// Why a reader did not get its job.
enum OpenFailure {
    /// It left while it waited, which is no fault of the service.
    HungUp,
    Failed(Error),
}

impl From<HungUp> for OpenFailure {
    fn from(_: HungUp) -> Self {
        Self::HungUp
    }
}

impl From<Error> for OpenFailure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A reader that the core has taken on.
struct Admission<'a> {
    job: Arc<PlannedJob>,
    _reader_permit: SemaphorePermit<'a>,
}

pub(crate) struct ReadCall {
    pub dispatcher: Arc<Dispatcher>,
    pub reader: Caller<v1::ReadResponse>,
    /// The reader's own trace context.
    pub trace_parent: Option<Parent>,
    pub principal: Principal,
    /// Stands for the reader's host if it names none.
    pub address: Option<SocketAddr>,
}

impl ReadCall {
    pub async fn serve(self, mut requests: Streaming<v1::ReadRequest>) -> Result<()> {
        let first = receive(&mut requests, MAX_READER_SILENCE).await?;
        let Some(read_request::Kind::Open(mut open)) = first.and_then(|request| request.kind)
        else {
            return Err(Error::pipeline("the first request of a Read call must be `open`"));
        };
        forebay_proto::check_version("trainer", open.protocol_version)?;
        if let Some(address) = self.address.filter(|_| open.host.is_empty()) {
            open.host = address.ip().to_string();
        }
        let team =
            self.principal.team.as_deref().map(|name| self.dispatcher.team(name)).transpose()?;
        let (rank, run, started) = (open.rank, shorten(&open.run), Instant::now());
        let admission = match self.open(open, team.clone()).await {
            Ok(admission) => admission,
            Err(failure) => return Err(self.record_failed_open(started, &run, failure)),
        };
        let job = &admission.job;
        self.trace_open(started, Ok(job));
        let result = self.answer_requests(job, rank, team.as_deref(), requests).await;
        self.dispatcher.core.lock().handle_reader_gone(self.reader.connection, &job.id);
        result
    }

    async fn open(
        &self,
        open: v1::Open,
        team: Option<Arc<Team>>,
    ) -> Result<Admission<'_>, OpenFailure> {
        let Ok(reader_permit) = self.dispatcher.reader_permits.try_acquire() else {
            return Err(limit_error(&open, self.dispatcher.max_readers, "readers").into());
        };
        let request = Arc::new(run_blocking(|| OpenRequest::parse(open, team)).await?);
        // Settled before any task is handed out, or the first worker to ask would decide.
        self.dispatcher.core.lock().review_code(&request.code);
        // A reader that only lost its call keeps its job, whatever the files list as by now.
        let job = match self.dispatcher.earlier_job(&request) {
            Some(job) if request.may_go_on_with(&job) => job,
            _ => {
                let job = self.wait_for_opening(&request).await;
                self.dispatcher.core.lock().handle_waited(self.reader.connection)?;
                job?
            }
        };
        let dispatcher = Arc::clone(&self.dispatcher);
        let connection = self.reader.connection;
        let job = run_blocking(move || dispatcher.admit(connection, &request, job)).await?;
        Ok(Admission { job, _reader_permit: reader_permit })
    }

    /// Starts or joins the opening of a job, and tells the reader how it goes.
    async fn wait_for_opening(
        &self,
        request: &Arc<OpenRequest>,
    ) -> Result<Arc<PlannedJob>, OpenFailure> {
        let mut opening = self.dispatcher.opener.open(request);
        let (mut only_unable_since, mut noticed_generation) = (None, None);
        let (waiting, started) = (describe_opening(request), Instant::now());
        loop {
            let progress = match &*opening.borrow() {
                Opening::Done(result) => return Ok(result.clone()?),
                Opening::Underway(progress) => progress.clone(),
            };
            let OpeningProgress { task_kind, code, .. } = &progress;
            let is_counting = *task_kind == v1::TaskKind::CountDataset;
            let needed = (is_counting || *task_kind == v1::TaskKind::Measure).then_some(&**code);
            let workers = self.dispatcher.core.lock().workers_for(*task_kind, needed);
            let counts = progress.scan.counts();
            // Features are inferred after the scan, which is wasted if no worker can do that.
            let inferring =
                self.dispatcher.core.lock().workers_for(v1::TaskKind::InferFeatures, None);
            let will_infer = counts.shards > 0 && request.plan.stage_to_infer().is_some();
            if !will_infer || inferring.able > 0 || inferring.unable == 0 {
                only_unable_since = None;
            } else {
                let since: &Instant = only_unable_since.get_or_insert_with(Instant::now);
                // A reader that is opening again reads on from the workers that it knows, so it
                // can wait until they are upgraded.
                if request.message.job_id.is_empty() && since.elapsed() > UNABLE_WORKERS_PATIENCE {
                    return Err(unable_workers_error(inferring.unable).into());
                }
            }
            let message = v1::Progress {
                is_counting,
                shards_indexed: counts.shards_indexed,
                shards: counts.shards,
                bytes_scanned: counts.bytes_scanned,
                bytes: counts.bytes,
                records_measured: counts.records_measured,
                records_to_measure: counts.records_to_measure,
                workers: workers.able,
                unable_workers: workers.unable,
            };
            let seconds = started.elapsed().as_secs_f64();
            let status = v1::OpeningStatus { seconds, progress: Some(message), ..waiting.clone() };
            self.dispatcher.core.lock().handle_waiting(self.reader.connection, status)?;
            self.send(read_response::Kind::Progress(message), code, &mut noticed_generation)
                .await?;
            let done = opening.wait_for(|opening| matches!(opening, Opening::Done(_)));
            if let Ok(Err(_)) = timeout(PROGRESS_INTERVAL, done).await {
                let crashed = Error::internal("opening the job crashed; see the dispatcher's log");
                return Err(crashed.into());
            }
        }
    }

    async fn answer_requests(
        &self,
        job: &Arc<PlannedJob>,
        rank: u64,
        team: Option<&Team>,
        mut requests: Streaming<v1::ReadRequest>,
    ) -> Result<()> {
        let connection = self.reader.connection;
        let client = self.dispatcher.clients.add(connection, self.principal.clone());
        let mut noticed_generation = None;
        let opened = read_response::Kind::Opened(job.opened().clone());
        self.send(opened, &job.code, &mut noticed_generation).await?;
        while let Some(request) = receive(&mut requests, MAX_READER_SILENCE).await? {
            if let Some(batch) = &request.traced {
                record_arrival(batch, rank);
            }
            client.note_token(request.token_digest);
            // The reader opens its job again, which checks it against the new rights.
            if let Some(team) = team
                && !self.dispatcher.team(team.name())?.has_rights_of(team)
            {
                return Err(Error::unavailable("the team's rights have changed"));
            }
            let Some(request) = request.kind else { continue };
            let request = if PreparedRequest::may_be_slow(job, &request) {
                let job = Arc::clone(job);
                run_blocking(move || PreparedRequest::new(&job, request)).await?
            } else {
                PreparedRequest::new(job, request)?
            };
            let mut reply = {
                let mut core = self.dispatcher.core.lock();
                core.handle_request(Instant::now(), connection, &job.id, &request)?
            };
            if let read_response::Kind::Leases(v1::Leases { leases, .. }) = &mut reply {
                self.dispatcher.traces.mark(&job.id, leases, self.trace_parent.as_ref());
            }
            self.send(reply, &job.code, &mut noticed_generation).await?;
        }
        Ok(())
    }

    /// Adds a notice if the workers have changed since the last one.
    async fn send(
        &self,
        kind: read_response::Kind,
        code: &RequiredCode,
        noticed_generation: &mut Option<u64>,
    ) -> Result<(), HungUp> {
        let notice = {
            let mut core = self.dispatcher.core.lock();
            let generation = core.fleet_generation();
            let is_due = noticed_generation.replace(generation) != Some(generation);
            is_due.then(|| core.review_code(code))
        };
        let starts_workers = self.dispatcher.starts_workers;
        let notice = notice.map(|notice| v1::Notice { starts_workers, ..notice });
        self.reader.send(v1::ReadResponse { kind: Some(kind), notice }).await
    }

    /// Returns the error that ends the call.
    fn record_failed_open(&self, started: Instant, run: &str, failure: OpenFailure) -> Error {
        let error = match failure {
            OpenFailure::HungUp => HungUp.into(),
            OpenFailure::Failed(error) => {
                let team = self.principal.team.as_deref();
                warn_limited!(run, team, error = error.to_string(), "open failed");
                self.dispatcher.core.lock().record_failed_open(team.unwrap_or_default(), &error);
                error
            }
        };
        self.trace_open(started, Err(&error));
        error
    }

    fn trace_open(&self, started: Instant, outcome: Result<&PlannedJob, &Error>) {
        let mut span = Span {
            name: "open job",
            duration: started.elapsed(),
            parent: self.trace_parent.as_ref(),
            ..Span::default()
        };
        match outcome {
            Ok(job) => span.attributes.push(Attribute::new("forebay.job_id", job.id.to_string())),
            Err(error) => span.error = Some(error.to_string()),
        }
        span.record();
    }
}

impl Dispatcher {
    /// The job that a reader had before it lost its call, if the core still has it.
    fn earlier_job(&self, request: &OpenRequest) -> Option<Arc<PlannedJob>> {
        let earlier_id = JobId::from(request.message.job_id.as_str());
        self.core.lock().job(&earlier_id).filter(|job| job.team() == request.team_name())
    }

    /// Adds a reader to a job, and returns the job as the core has it. Before and after it holds the
    /// lock, this may go through all shards.
    fn admit(
        &self,
        connection: ConnectionId,
        request: &OpenRequest,
        mut job: Arc<PlannedJob>,
    ) -> Result<Arc<PlannedJob>> {
        let open = &request.message;
        if !open.job_id.is_empty() {
            let earlier_id = JobId::from(open.job_id.as_str());
            job.check_reopening(&earlier_id, &request.plan, self.earlier_job(request).as_deref())?;
        }
        let mut core = self.core.lock();
        if !core.has_room_for(&job.id, self.max_jobs) {
            return Err(limit_error(open, self.max_jobs, "jobs"));
        }
        if !open.worker_code.is_empty() {
            core.job(&job.id).as_ref().unwrap_or(&job).code.check_agrees_with(&request.code)?;
        }
        let mut admitted = core.handle_open(Instant::now(), connection, open, &job);
        // Of ranks that take in new files, the first decides which those are.
        let is_refreshing = open.listing_round > 0 && open.job_id.is_empty();
        if is_refreshing && let Err(OpenRefusal::DataDiffers { other_job, .. }) = admitted {
            job = other_job;
            admitted = core.handle_open(Instant::now(), connection, open, &job);
        }
        let active = core.job(&job.id);
        drop(core);
        admitted.map_err(|refusal| refusal.into_error(&job))?;
        Ok(active.unwrap_or(job))
    }
}

/// What the status shows of a reader while it waits.
fn describe_opening(request: &OpenRequest) -> v1::OpeningStatus {
    let branches = request.plan.branches();
    let source = branches[0].plan.source();
    let path = source.paths.first().or(source.dataset().map(|dataset| &dataset.factory));
    v1::OpeningStatus {
        run: shorten(&request.message.run),
        team: request.team_name().into(),
        host: shorten(&request.message.host),
        source: shorten(&forebay_plan::shown_url(path.map_or("", String::as_str))),
        ..Default::default()
    }
}

/// A reader's own words, before they have been checked.
fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(256)].to_owned()
}

/// The refusal of a reader past the limit on `what`. One that was reading before keeps trying.
fn limit_error(open: &v1::Open, limit: usize, what: &str) -> Error {
    let kind = if open.job_id.is_empty() { ErrorKind::Pipeline } else { ErrorKind::Unavailable };
    let message = format!(
        "the dispatcher is at its limit of {limit} {what}; close a loader, or raise its --max-{what}"
    );
    Error::new(kind, message)
}

/// Every worker scans, so the task that none can run is the inference of features.
fn unable_workers_error(workers: u32) -> Error {
    Error::pipeline(format!(
        "parse_example: none of the {workers} workers can infer features, as they run an older \
         release of Forebay than the dispatcher; upgrade them, or name the features"
    ))
}
