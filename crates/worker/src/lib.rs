//! Makes batches and streams them to trainers on credit.
//!
//! [`forebay_cores::worker::Scheduler`] and [`forebay_cores::peers::PeerCore`] make every
//! decision. This crate drives them.

mod advertise;
mod batches;
mod blocking;
mod dispatcher;
mod jobs;
mod measurers;
mod metrics;
mod owner;
mod parcel;
mod peers;
mod reader;
mod registration;
mod tasks;
mod traces;

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use forebay_compile::KERNEL_VERSION;
use forebay_engine::{Engine, Python, Resources, Runner, SpillOptions};
use forebay_formats::LocalScanner;
use forebay_plan::Result;
use forebay_proto::{
    PROTOCOL_VERSION,
    fetch::FetchServer,
    server::{Access, Auditor, Server},
    v1::{self, peer_service_server::PeerServiceServer, worker_service_server::SERVICE_NAME},
};
use forebay_storage::Storage;
use forebay_telemetry::{
    http::{self, Http, Router},
    metrics::{count_old_token, note_refusal},
};
use futures::future::LocalBoxFuture;
use tokio::{runtime::Handle, sync::watch};
use tonic::service::{LayerExt, Routes};

use crate::{batches::Batches, dispatcher::Dispatcher, jobs::Jobs, owner::Owner, peers::PeerLinks};

/// A reader may call just after the drain begins, on a lease that it got just before.
const MIN_DRAIN: Duration = Duration::from_millis(100);
/// One batch may go over the memory budget, but only up to this size.
const OVERSIZE_BATCH: u64 = 2 << 30;
/// Another worker asks for the records of at most one part, which is well under a million.
const MAX_PEER_REQUEST: usize = 16 << 20;

/// How a worker is set up.
#[derive(Clone, Debug)]
pub struct Config {
    /// The dispatcher's address.
    pub dispatcher: String,
    /// Where trainers reach this worker, if not where it listens. A bare host takes that port.
    pub advertise: Option<String>,
    /// Its threads and memory.
    pub resources: Resources,
    /// The part of that memory which is left for what the allocator wastes.
    pub allocator_bytes: u64,
    /// Where it unpacks the blocks that do not fit its memory.
    pub spill: SpillOptions,
    /// How long it goes on serving its readers after it is told to stop.
    pub drain_timeout: Duration,
    /// The Python that its jobs may run.
    pub python: Python,
    /// How many processes that runs in.
    pub processes: usize,
    /// The most `Fetch` calls that it serves at once.
    pub max_streams: usize,
}

/// What all of a worker's calls share.
struct Shared {
    access: Access,
    jobs: Jobs,
    batches: Arc<Batches>,
    peers: Arc<PeerLinks>,
    scanner: LocalScanner,
    draining: watch::Receiver<bool>,
    /// The calls that are open.
    readers: watch::Sender<usize>,
    max_streams: usize,
    /// The largest batch that it starts on.
    max_batch_bytes: u64,
    /// Whether it is registered, and neither draining nor set aside for a fault.
    ready: watch::Sender<bool>,
}

impl Shared {
    fn set_teams(&self, teams: Vec<v1::Team>) {
        for v1::Team { name, share, .. } in &teams {
            self.jobs.engine().set_share(name, *share);
            self.batches.set_share(name, *share);
        }
        self.access.teams.send_replace(teams.into());
    }
}

/// Runs a worker until `stop` resolves and its readers have moved on.
pub fn run(
    server: Server,
    http: Option<Http>,
    config: Config,
    stop: LocalBoxFuture<'_, ()>,
) -> LocalBoxFuture<'_, Result<()>> {
    Box::pin(async move {
        let Config { resources, drain_timeout, .. } = config;
        let local = server.address();
        let address = advertise::fixed(config.advertise.as_deref(), local)?;
        let usable = Resources { memory: resources.memory - config.allocator_bytes, ..resources };
        let engine = Engine::new(usable, resources.memory, config.spill, &Handle::current());
        let mut registration = v1::Register {
            protocol_version: PROTOCOL_VERSION,
            worker_id: RandomState::new().hash_one(std::process::id()),
            address: address.unwrap_or_default(),
            threads: resources.threads as u32,
            memory_bytes: resources.memory,
            kernel_version: KERNEL_VERSION,
            python_modules: config.python.modules.clone(),
            task_kinds: tasks::TASK_KINDS.map(Into::into).to_vec(),
            serves_peers: true,
            spill_bytes: engine.spill_budget(),
            python_code: Default::default(),
        };
        forebay_columns::limit_pool(usable.memory as usize);
        let (storage, dispatcher) = (
            Storage::new(Handle::current()),
            Dispatcher::new(config.dispatcher, server.credentials().clone())?,
        );
        let peers = PeerLinks::new(registration.worker_id, Arc::clone(&dispatcher));
        if !config.python.modules.is_empty() {
            tracing::info!("importing {}", config.python.modules.join(", "));
            let runner = Runner::spawn(config.python, config.processes)?;
            let code = runner.code().into_iter();
            registration.python_code =
                code.map(|(module, digests)| (module, v1::PythonCode { digests })).collect();
            engine.set_python(runner);
        }
        let (drain, draining) = watch::channel(false);
        let shared = Arc::new(Shared {
            access: server.access().clone(),
            scanner: LocalScanner::new(
                storage.clone(),
                resources.threads,
                Arc::clone(engine.memory()),
            ),
            jobs: Jobs::new(engine, storage.clone(), Arc::clone(&dispatcher), Arc::clone(&peers)),
            batches: Batches::new(usable),
            peers,
            draining,
            readers: watch::Sender::new(0),
            max_streams: config.max_streams,
            max_batch_bytes: resources.memory.max(OVERSIZE_BATCH),
            ready: watch::Sender::new(false),
        });
        metrics::observe(&shared, storage.clone(), resources);
        let serving = Arc::clone(&shared);
        let service = FetchServer(move |requests| reader::serve(&serving, requests));
        let routes = Routes::new(forebay_telemetry::traces::layer().named_layer(service))
            .add_service(
                PeerServiceServer::new(Owner(Arc::clone(&shared)))
                    .max_decoding_message_size(MAX_PEER_REQUEST),
            );
        let auditor = Auditor { refused: note_refusal, old_token: count_old_token };
        let drained = async {
            stop.await;
            tracing::info!("draining");
            drain.send_replace(true);
            shared.ready.send_replace(false);
            tokio::time::sleep(MIN_DRAIN).await;
            let mut readers = shared.readers.subscribe();
            let _ = tokio::time::timeout(drain_timeout, readers.wait_for(|&open| open == 0)).await;
        };
        tokio::select! {
            result = server.serve(SERVICE_NAME, routes, shared.ready.subscribe(), auditor) => result,
            never = http::serve(http, shared.ready.subscribe(), Router::new()) => match never {},
            error = dispatcher.stay_registered(registration, local, &shared, &storage) => Err(error),
            () = drained => Ok(()),
        }
    })
}
