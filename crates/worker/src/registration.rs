//! The worker's side of its connection to the dispatcher.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_formats::{IndexSource, Scanner};
use forebay_plan::{Error, ErrorKind, File, JobId, Plan, Result};
use forebay_proto::{
    access::Credentials,
    chunks, from_status, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient, work_request, work_response},
};
use forebay_storage::Storage;
use futures::{StreamExt, channel::mpsc};
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::JoinSet, time::timeout};
use tonic::{Status, Streaming};

use crate::{Shared, advertise};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without an answer the connection counts as lost.
const SILENCE: Duration = Duration::from_secs(4);
/// A dispatcher that starts or restarts is usually back at once, so the first retries are quick.
const RETRY: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));
/// How long a worker waits before it says what for.
const QUIET_WAIT: Duration = Duration::from_secs(2);

type Client = DispatcherServiceClient<transport::Channel>;

pub(crate) struct Dispatcher {
    address: String,
    credentials: Credentials,
    /// Set while registered.
    client: Mutex<Option<Client>>,
    /// Indexes are asked for from CPU threads, which have no sockets or timers.
    io: Handle,
}

impl Dispatcher {
    pub fn new(address: String, credentials: Credentials) -> Result<Arc<Self>> {
        transport::endpoint(&address)?;
        if credentials.has_certificate() != credentials.has_authorities() {
            return Err(Error::access(
                "a worker both calls and serves, so for TLS it needs all of --tls-cert, --tls-key and --tls-ca",
            ));
        }
        Ok(Arc::new(Self { address, credentials, client: Mutex::default(), io: Handle::current() }))
    }

    /// A job's definition. Workers take these from the dispatcher only.
    pub async fn job(&self, id: &JobId) -> Result<Bytes> {
        let mut client = self.client()?;
        download(client.get_job(v1::GetJobRequest { job_id: id.to_string() }), |reply| reply.chunk)
            .await
    }

    /// Registers, and again whenever the connection is lost. Ends only if the dispatcher refuses.
    /// A registration with no address gets one from the route to the dispatcher and from `local`.
    pub async fn stay_registered(
        &self,
        registration: v1::Register,
        local: SocketAddr,
        shared: &Shared,
        storage: &Storage,
    ) -> Error {
        let (mut retry, mut since, mut logged) = (RETRY.0, Instant::now(), None);
        let mut desired = 0;
        loop {
            let Err(error) =
                self.attend(registration.clone(), local, shared, storage, &mut desired).await;
            shared.ready.send_replace(false);
            if error.kind() != ErrorKind::Unavailable {
                return error.context(format_args!(
                    "the dispatcher at {} refused this worker",
                    self.address
                ));
            }
            if self.client.lock().take().is_some() {
                tracing::warn!("lost the dispatcher at {}: {error}", self.address);
                (retry, since, logged) = (RETRY.0, Instant::now(), None);
            } else if since.elapsed() > QUIET_WAIT
                && logged.replace(error.clone()).as_ref() != Some(&error)
            {
                tracing::warn!("waiting for the dispatcher at {}: {error}", self.address);
            }
            if *shared.draining.borrow() {
                return std::future::pending().await;
            }
            tokio::time::sleep(retry).await;
            retry = (retry * 3 / 2).min(RETRY.1);
            shared.jobs.drop_idle();
        }
    }

    /// `desired` carries the dispatcher's latest `desired_workers` from one call to the next.
    async fn attend(
        &self,
        mut registration: v1::Register,
        local: SocketAddr,
        shared: &Shared,
        storage: &Storage,
        desired: &mut u32,
    ) -> Result<Infallible> {
        let mut client = Client::new(transport::connect(&self.address, &self.credentials).await?);
        if registration.address.is_empty() {
            registration.address = advertise::derived(&self.address, local).await?;
        }
        let (requests, outgoing) = mpsc::unbounded::<work_request::Kind>();
        let _ = requests.unbounded_send(work_request::Kind::Register(registration.clone()));
        let mut replies = answer(client.work(outgoing.map(Into::into))).await?.into_inner();
        // Set before the first answer: a reader may be sent here as soon as the dispatcher knows us.
        *self.client.lock() = Some(client);
        let (mut heartbeat, mut draining) =
            (tokio::time::interval(HEARTBEAT), shared.draining.clone());
        heartbeat.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut scans, mut heard) = (JoinSet::new(), None::<Instant>);
        let started = Instant::now();
        let waits =
            || (shared.batches.counts().0.making.as_secs_f64(), storage.stats().seconds_waited);
        let (mut reported, mut remembered) = (waits(), *desired);
        loop {
            tokio::select! {
                biased;
                reply = replies.message() => {
                    let reply = reply.map_err(from_status)?.ok_or_else(|| Error::unavailable("it has stopped"))?;
                    if heard.replace(Instant::now()).is_none() {
                        shared.ready.send_replace(!*draining.borrow());
                        tracing::info!("worker {} registered with {}", registration.address, self.address);
                    }
                    match reply.kind {
                        Some(work_response::Kind::Ack(ack)) => *desired = ack.desired_workers,
                        Some(work_response::Kind::Scan(order)) => {
                            scans.spawn(scan(order, storage.clone(), requests.clone()));
                        }
                        None => {}
                    }
                    continue;
                }
                Some(_) = scans.join_next() => continue,
                _ = heartbeat.tick() => {}
                Ok(()) = draining.changed() => {}
            }
            if heard.unwrap_or(started).elapsed() > SILENCE {
                return Err(silent());
            }
            let before = std::mem::replace(&mut reported, waits());
            let heartbeat = v1::Heartbeat {
                draining: *draining.borrow(),
                jobs: shared.jobs.take_loads(),
                making_seconds: reported.0 - before.0,
                storage_seconds: reported.1 - before.1,
                batch_error: shared.jobs.take_error(),
                desired_workers: std::mem::take(&mut remembered),
            };
            let _ = requests.unbounded_send(work_request::Kind::Heartbeat(heartbeat));
            shared.jobs.drop_idle();
        }
    }

    fn client(&self) -> Result<Client> {
        self.client
            .lock()
            .clone()
            .ok_or_else(|| Error::unavailable("it has no connection to the dispatcher"))
    }
}

/// Indexes come through the dispatcher, so that a shard is scanned once for the whole fleet.
#[async_trait]
impl IndexSource for Dispatcher {
    async fn get(&self, key: &str) -> Option<Bytes> {
        let mut client = self.client().ok()?;
        let request = v1::GetIndexRequest { key: key.into() };
        let index = self
            .io
            .spawn(async move { download(client.get_index(request), |reply| reply.chunk).await });
        index.await.ok()?.ok().filter(|index| !index.is_empty())
    }
}

async fn scan(
    order: v1::Scan,
    storage: Storage,
    requests: mpsc::UnboundedSender<work_request::Kind>,
) {
    let v1::Scan { id, pipeline, url, size, version } = order;
    let send = |result| drop(requests.unbounded_send(work_request::Kind::ScanResult(result)));
    let blank = v1::ScanResult { id, ..Default::default() };
    let file = File { url, size, version };
    match async { storage.scan(Plan::from_toml(&pipeline)?.source(), &file).await }.await {
        Ok(index) => {
            chunks(index).for_each(|chunk| send(v1::ScanResult { chunk, ..blank.clone() }));
            send(v1::ScanResult { last: true, ..blank });
        }
        Err(error) => send(v1::ScanResult { failure: Some((&error).into()), ..blank }),
    }
}

async fn download<T>(
    call: impl Future<Output = Result<tonic::Response<Streaming<T>>, Status>>,
    chunk: impl Fn(T) -> Bytes,
) -> Result<Bytes> {
    let (mut replies, mut bytes) = (answer(call).await?.into_inner(), Vec::new());
    while let Some(reply) = answer(replies.message()).await? {
        bytes.extend_from_slice(&chunk(reply));
    }
    Ok(bytes.into())
}

async fn answer<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T> {
    timeout(SILENCE, call).await.map_err(|_| silent())?.map_err(from_status)
}

fn silent() -> Error {
    Error::unavailable("the dispatcher does not answer")
}
