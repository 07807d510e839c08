//! Fetches records from the workers that own them, as each job's [`PeerCore`] directs.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_cores::peers::{Action, PeerCore, ReadId, TICK};
use forebay_engine::Peers;
use forebay_plan::{Error, ErrorKind, ErrorOrigin, JobId, Result, Unit};
use forebay_proto::{
    from_status, transport,
    v1::{self, peer_service_client::PeerServiceClient, read_records_response::Kind},
};
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{OnceCell, oneshot},
    task::AbortHandle,
    time::MissedTickBehavior,
};

use crate::dispatcher::Dispatcher;

/// A connection that has gone unused for this long is closed when another is opened.
const CLOSE_IDLE_AFTER: Duration = Duration::from_secs(600);

type Client = PeerServiceClient<transport::Channel>;
/// The records, or `None` for a read that is to be done here.
type Answer = Result<Option<Bytes>>;

/// A worker's connections to the others, which all its jobs share.
pub(crate) struct PeerLinks {
    own_id: u64,
    dispatcher: Arc<Dispatcher>,
    links: Mutex<HashMap<u64, Link>>,
    io: Handle,
    pub sent_bytes: AtomicU64,
    pub lost_owners: AtomicU64,
}

struct Link {
    client: Arc<OnceCell<Client>>,
    last_used: Instant,
}

impl PeerLinks {
    pub fn new(own_id: u64, dispatcher: Arc<Dispatcher>) -> Arc<Self> {
        let (links, sent_bytes, lost_owners) = Default::default();
        Arc::new(Self { own_id, dispatcher, links, io: Handle::current(), sent_bytes, lost_owners })
    }

    async fn client(&self, worker_id: u64, address: &str) -> Result<Client> {
        let cell = {
            let (mut links, now) = (self.links.lock(), Instant::now());
            if !links.contains_key(&worker_id) {
                links.retain(|_, link| now - link.last_used < CLOSE_IDLE_AFTER);
            }
            let link = links
                .entry(worker_id)
                .or_insert_with(|| Link { client: Arc::default(), last_used: now });
            link.last_used = now;
            Arc::clone(&link.client)
        };
        let connect = async || self.dispatcher.connect_peer(address).await.map(Client::new);
        cell.get_or_try_init(connect).await.cloned()
    }
}

/// The driver of one job's core.
pub(crate) struct JobPeers {
    this: Weak<Self>,
    job_id: JobId,
    links: Arc<PeerLinks>,
    driver: Mutex<Driver>,
}

struct Driver {
    core: PeerCore,
    reads: HashMap<u64, PendingRead>,
    last_read: u64,
    /// The latest number that each owner has sent to show its progress.
    owner_progress: HashMap<u64, u64>,
    progress: u64,
    /// Why a call has just failed, for the log.
    latest_error: Option<Error>,
}

struct PendingRead {
    request: Arc<v1::ReadRecordsRequest>,
    answer: oneshot::Sender<Answer>,
    call: Option<Call>,
}

/// A call to an owner. Dropping it hangs up.
struct Call(AbortHandle);

impl Drop for Call {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Ends a read when its future is dropped, whether or not it had its answer.
struct EndsRead(Arc<JobPeers>, ReadId);

impl Drop for EndsRead {
    fn drop(&mut self) {
        self.0.update(|driver, _| driver.end(self.1));
    }
}

impl Driver {
    fn end(&mut self, id: ReadId) -> Option<oneshot::Sender<Answer>> {
        self.core.handle_read_ended(id);
        Some(self.reads.remove(&id.0)?.answer)
    }

    fn answer(&mut self, id: ReadId, answer: Answer) {
        if let Some(sender) = self.end(id) {
            let _ = sender.send(answer);
        }
    }
}

impl JobPeers {
    pub fn start(job_id: JobId, links: Arc<PeerLinks>) -> Arc<Self> {
        let driver = Mutex::new(Driver {
            core: PeerCore::new(links.own_id),
            reads: HashMap::new(),
            last_read: 0,
            owner_progress: HashMap::new(),
            progress: 0,
            latest_error: None,
        });
        let peers = Arc::new_cyclic(|this| Self { this: Weak::clone(this), job_id, links, driver });
        let this = Arc::downgrade(&peers);
        peers.links.io.spawn(async move {
            let mut ticks = tokio::time::interval(TICK);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                let Some(peers) = this.upgrade() else { return };
                peers.update(|driver, now| driver.core.handle_tick(now));
            }
        });
        peers
    }

    /// A number that changes while an owner that is being waited for unpacks a block.
    pub fn progress(&self) -> u64 {
        self.driver.lock().progress
    }

    /// Passes an event to the core, and carries out its actions.
    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut Driver, Instant) -> T) -> T {
        let driver = &mut *self.driver.lock();
        let result = event(driver, Instant::now());
        while let Some(action) = driver.core.poll_action() {
            match action {
                Action::FindOwner { unit, avoid } => {
                    drop(self.links.io.spawn(Arc::clone(self).find_owner(unit, avoid)))
                }
                Action::Ask { read: id, worker_id, address } => {
                    let Some(read) = driver.reads.get_mut(&id.0) else { continue };
                    let asking =
                        Arc::clone(self).ask(id, worker_id, address, Arc::clone(&read.request));
                    read.call = Some(Call(self.links.io.spawn(asking).abort_handle()));
                }
                Action::ReadHere(id) => driver.answer(id, Ok(None)),
                Action::HangUp { worker_id, address } => self.hang_up(driver, worker_id, &address),
            }
        }
        driver.latest_error = None;
        result
    }

    /// Closes the connection to an owner that is lost, so that a half-open one is never reused.
    fn hang_up(&self, driver: &Driver, worker_id: u64, address: &str) {
        let why =
            driver.latest_error.as_ref().map_or("it does not answer".into(), Error::to_string);
        tracing::warn!("cannot get records from worker {address} ({why}); they will be read again");
        self.links.links.lock().remove(&worker_id);
        self.links.lost_owners.fetch_add(1, Relaxed);
    }

    async fn find_owner(self: Arc<Self>, unit: Unit, avoid: Vec<u64>) {
        let request = v1::FindOwnerRequest {
            job_id: self.job_id.to_string(),
            unit: Some(unit.into()),
            avoid,
        };
        let owner = self.links.dispatcher.find_owner(request).await.ok();
        self.update(|driver, now| driver.core.handle_owner(now, unit, owner));
    }

    async fn ask(
        self: Arc<Self>,
        id: ReadId,
        worker_id: u64,
        address: String,
        request: Arc<v1::ReadRecordsRequest>,
    ) {
        let outcome = self.download(worker_id, &address, &request).await;
        self.update(|driver, now| match outcome {
            Err(error) if error.origin() == Some(ErrorOrigin::Network) => {
                driver.latest_error = Some(error);
                driver.core.handle_failure(now, id, worker_id);
            }
            // Only a fault in the data is the same on every worker.
            Err(error) if error.kind() != ErrorKind::Data || error.origin().is_some() => {
                tracing::info!("worker {address} cannot read some records for this one: {error}");
                driver.core.handle_refusal(now, id, worker_id);
            }
            outcome => driver.answer(id, outcome.map(Some)),
        });
    }

    async fn download(
        &self,
        worker_id: u64,
        address: &str,
        request: &v1::ReadRecordsRequest,
    ) -> Result<Bytes> {
        let mut client = self.links.client(worker_id, address).await?;
        let mut responses =
            client.read_records(request.clone()).await.map_err(from_status)?.into_inner();
        self.driver.lock().core.handle_sign_of_life(worker_id);
        let mut message = Buffer::default();
        while let Some(response) = responses.message().await.map_err(from_status)? {
            if let Some(Kind::Chunk(chunk)) = &response.kind {
                message.extend_from_slice(chunk);
            }
            let driver = &mut *self.driver.lock();
            driver.core.handle_sign_of_life(worker_id);
            if let Some(Kind::Progress(progress)) = response.kind
                && driver.owner_progress.insert(worker_id, progress) != Some(progress)
            {
                driver.progress += 1;
            }
        }
        Ok(message.freeze())
    }
}

impl Peers for JobPeers {
    fn is_read_here(&self, unit: Unit) -> bool {
        self.driver.lock().core.is_read_here(Instant::now(), unit)
    }

    fn ask_owner(&self, unit: Unit, records: Vec<u64>) -> BoxFuture<'static, Answer> {
        let this = self.this.upgrade().expect("it is being used");
        let (job_id, (answer, answered)) = (self.job_id.to_string(), oneshot::channel());
        let request = Arc::new(v1::ReadRecordsRequest { job_id, unit: Some(unit.into()), records });
        let id = this.update(|driver, now| {
            driver.last_read += 1;
            driver.reads.insert(driver.last_read, PendingRead { request, answer, call: None });
            driver.core.handle_read(now, ReadId(driver.last_read), unit);
            ReadId(driver.last_read)
        });
        let ends_read = EndsRead(this, id);
        async move {
            let _ends_read = ends_read;
            answered.await.map_err(|_| Error::unavailable("the worker is stopping"))?
        }
        .boxed()
    }
}
