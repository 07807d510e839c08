//! The gRPC calls, each a thin loop around the core.

use std::{
    future::Future,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use forebay_plan::{Error, ErrorKind, Result};
use forebay_proto::{
    chunks, from_status, to_status,
    v1::{self, dispatcher_service_server::DispatcherService},
    v1::{read_request, read_response, work_request, work_response},
};
use forebay_telemetry::traces::{Attribute, Parent, Span};
use futures::{StreamExt, stream, stream::BoxStream};
use tokio::{sync::mpsc, time::timeout};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Accepted, Connection, Shared,
    core::{READER_SILENCE, WORKER_SILENCE, dropped},
    opening::Opening,
    scans::Assigned,
    traces::record_arrival,
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// Scans mostly wait for storage, so a worker takes several for each thread.
const SCANS_PER_THREAD: usize = 4;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

/// The sending half of a call.
struct Peer<T> {
    connection: Connection,
    sender: mpsc::Sender<Result<T, Status>>,
}

impl<T: Send + 'static> Peer<T> {
    /// Runs `converse` as a task, and ends the call with its error.
    fn spawn<F>(converse: impl FnOnce(Self) -> F) -> Response<Replies<T>>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        static CONNECTIONS: AtomicU64 = AtomicU64::new(0);
        let (sender, mut receiver) = mpsc::channel(16);
        let connection = Connection(CONNECTIONS.fetch_add(1, Relaxed));
        let conversation = converse(Self { connection, sender: sender.clone() });
        tokio::spawn(async move {
            if let Err(error) = conversation.await {
                let _ = timeout(READER_SILENCE, sender.send(Err(to_status(error)))).await;
            }
        });
        Response::new(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed())
    }

    async fn send(&self, reply: impl Into<T>) -> Result<()> {
        let sent = timeout(READER_SILENCE, self.sender.send(Ok(reply.into()))).await;
        sent.ok().and_then(Result::ok).ok_or_else(dropped)
    }
}

async fn receive<T>(requests: &mut Streaming<T>, silence: Duration) -> Result<Option<T>> {
    timeout(silence, requests.message()).await.map_err(|_| dropped())?.map_err(from_status)
}

pub(crate) struct Service(pub Arc<Shared>);

#[tonic::async_trait]
impl DispatcherService for Service {
    type ReadStream = Replies<v1::ReadResponse>;
    type WorkStream = Replies<v1::WorkResponse>;
    type GetJobStream = Replies<v1::GetJobResponse>;
    type GetIndexStream = Replies<v1::GetIndexResponse>;

    async fn read(
        &self,
        request: Request<Streaming<v1::ReadRequest>>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let caller = request.extensions().get::<Parent>().cloned();
        let (shared, mut requests) = (Arc::clone(&self.0), request.into_inner());
        Ok(Peer::spawn(async move |peer| {
            let first =
                receive(&mut requests, READER_SILENCE).await?.and_then(|request| request.kind);
            let Some(read_request::Kind::Open(open)) = first else {
                return Err(Error::pipeline("the first request of a Read call must be `open`"));
            };
            forebay_proto::check_version("trainer", open.protocol_version)?;
            let _seat = shared
                .seats
                .try_acquire()
                .map_err(|_| full(&open, shared.max_readers, "readers"))
                .inspect_err(|error| shared.note_failed_open(error))?;
            let started = Instant::now();
            let job = shared.open(&open, &peer).await;
            let attributes = job
                .iter()
                .map(|job| Attribute::new("forebay.job_id", job.id.to_string()))
                .collect();
            let error = job.as_ref().err().map(Error::to_string);
            Span {
                name: "open job",
                duration: started.elapsed(),
                parent: caller.as_ref(),
                link: None,
                attributes,
                error,
            }
            .record();
            let job = job.inspect_err(|error| shared.note_failed_open(error))?;
            let opened = shared
                .admit(&open, peer.connection, &job)
                .inspect_err(|error| shared.note_failed_open(error))?;
            let converse = async {
                peer.send(read_response::Kind::Opened(opened)).await?;
                while let Some(request) = receive(&mut requests, READER_SILENCE).await? {
                    request.traced.iter().for_each(|batch| record_arrival(batch, open.rank));
                    let Some(kind) = request.kind else { continue };
                    let mut reply = shared.core.lock().handle_read(
                        Instant::now(),
                        peer.connection,
                        &job.id,
                        kind,
                    )?;
                    if let read_response::Kind::Leases(v1::Leases { leases, .. }) = &mut reply {
                        shared.traces.mark(&job.id, leases, caller.as_ref());
                    }
                    peer.send(reply).await?;
                }
                Ok(())
            };
            let result = converse.await;
            shared.core.lock().handle_reader_gone(peer.connection, &job.id);
            result
        }))
    }

    async fn work(
        &self,
        request: Request<Streaming<v1::WorkRequest>>,
    ) -> Result<Response<Self::WorkStream>, Status> {
        let (shared, mut requests) = (Arc::clone(&self.0), request.into_inner());
        Ok(Peer::spawn(async move |peer| {
            let first =
                receive(&mut requests, WORKER_SILENCE).await?.and_then(|request| request.kind);
            let Some(work_request::Kind::Register(worker)) = first else {
                return Err(Error::pipeline("the first request of a Work call must be `register`"));
            };
            shared.core.lock().handle_register(Instant::now(), peer.connection, worker.clone())?;
            let result = shared.attend(&worker, requests, &peer).await;
            shared.core.lock().handle_worker_gone(peer.connection);
            result
        }))
    }

    async fn get_job(
        &self,
        request: Request<v1::GetJobRequest>,
    ) -> Result<Response<Self::GetJobStream>, Status> {
        let job = self.0.core.lock().job(&request.get_ref().job_id.as_str().into());
        let job =
            job.ok_or_else(|| to_status(Error::unavailable("the dispatcher has no such job")))?;
        let replies = chunks(job.definition.clone()).map(|chunk| v1::GetJobResponse { chunk });
        Ok(Response::new(stream::iter(replies.map(Ok)).boxed()))
    }

    async fn get_index(
        &self,
        request: Request<v1::GetIndexRequest>,
    ) -> Result<Response<Self::GetIndexStream>, Status> {
        let index = self.0.indexes.get(&request.get_ref().key).await.unwrap_or_default();
        let replies = chunks(index).map(|chunk| v1::GetIndexResponse { chunk });
        Ok(Response::new(stream::iter(replies.map(Ok)).boxed()))
    }

    async fn get_status(
        &self,
        _: Request<v1::GetStatusRequest>,
    ) -> Result<Response<v1::GetStatusResponse>, Status> {
        Ok(Response::new(self.0.core.lock().status()))
    }
}

/// The refusal of a reader past the limit on `what`. One that was reading before keeps trying.
fn full(open: &v1::Open, most: usize, what: &str) -> Error {
    let kind = if open.job_id.is_empty() { ErrorKind::Pipeline } else { ErrorKind::Unavailable };
    let message = format!(
        "the dispatcher is at its limit of {most} {what}; close a loader, or raise its --max-{what}"
    );
    Error::new(kind, message)
}

impl Shared {
    fn note_failed_open(&self, error: &Error) {
        // A reader that hangs up while it waits has only changed its mind.
        if *error != dropped() {
            self.core.lock().history.note("open failed", error.to_string());
        }
    }

    fn ack(&self) -> work_response::Kind {
        work_response::Kind::Ack(v1::Ack { desired_workers: self.core.lock().desired_workers() })
    }

    fn admit(
        &self,
        open: &v1::Open,
        connection: Connection,
        job: &Arc<Accepted>,
    ) -> Result<v1::Opened> {
        let mut core = self.core.lock();
        if !core.has_room(&job.id, self.max_jobs) {
            return Err(full(open, self.max_jobs, "jobs"));
        }
        core.handle_open(Instant::now(), connection, open, job)
    }

    /// Opens a reader's job, telling it how that goes.
    async fn open(&self, open: &v1::Open, peer: &Peer<v1::ReadResponse>) -> Result<Arc<Accepted>> {
        // A reader that only lost its call keeps its job, whatever the files list as by now.
        let known = self.core.lock().job(&open.job_id.as_str().into());
        if let Some(job) =
            known.filter(|job| job.request.0 == open.pipeline && job.request.1 == open.seed)
        {
            return Ok(job);
        }
        let mut opening = self.opener.open((open.pipeline.clone(), open.seed));
        loop {
            let state = opening.borrow().clone();
            let (shards_indexed, shards) = match state {
                Opening::Done(result) => return result,
                Opening::Underway(done, total) => (done, total),
            };
            let workers = self.core.lock().workers() as u32;
            peer.send(read_response::Kind::Progress(v1::Progress {
                shards_indexed,
                shards,
                workers,
            }))
            .await?;
            let done = opening.wait_for(|state| matches!(state, Opening::Done(_)));
            if let Ok(Err(_)) = timeout(PROGRESS_INTERVAL, done).await {
                return Err(Error::internal("opening the job crashed; see the dispatcher's log"));
            }
        }
    }

    /// Takes a worker's heartbeats, and gives it shards to scan.
    async fn attend(
        &self,
        worker: &v1::Register,
        mut requests: Streaming<v1::WorkRequest>,
        peer: &Peer<v1::WorkResponse>,
    ) -> Result<()> {
        let (mut scans, mut room) =
            (Assigned::new(&self.scans), worker.threads.max(1) as usize * SCANS_PER_THREAD);
        peer.send(self.ack()).await?;
        loop {
            let request = tokio::select! {
                request = receive(&mut requests, WORKER_SILENCE) => request?,
                scan = scans.next(), if scans.len() < room => {
                    peer.send(work_response::Kind::Scan(scan)).await?;
                    continue;
                }
            };
            match request.map(|request| request.kind) {
                None => return Ok(()),
                Some(Some(work_request::Kind::Heartbeat(heartbeat))) => {
                    self.core.lock().handle_heartbeat(
                        Instant::now(),
                        peer.connection,
                        worker.worker_id,
                        &heartbeat,
                    )?;
                    if heartbeat.draining {
                        room = 0;
                        scans.hand_back();
                    }
                    peer.send(self.ack()).await?;
                }
                Some(Some(work_request::Kind::ScanResult(result))) => scans.handle_result(result),
                Some(_) => {}
            }
        }
    }
}
