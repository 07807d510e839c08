//! Makes batches and streams them to trainers on credit.
//!
//! [`Scheduler`] makes every decision, and has no sockets or clock. The rest of the crate feeds it.

mod batches;
mod jobs;
mod reader;
mod registration;
mod scheduler;

use std::{
    future::Future,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Duration,
};

use forebay_engine::{Engine, KERNEL_VERSION, Python, Resources};
use forebay_plan::{Error, Result};
use forebay_proto::{PROTOCOL_VERSION, fetch::FetchServer, transport, v1};
use forebay_storage::Storage;
use tokio::{net::TcpListener, runtime::Handle, sync::watch};
use tonic::service::Routes;

pub use crate::scheduler::{Action, ReaderId, Scheduler, Ticket};
use crate::{batches::Batches, jobs::Jobs, registration::Dispatcher};

/// A reader may call just after the drain begins, on a lease that it got just before.
const MIN_DRAIN: Duration = Duration::from_millis(100);

/// How a worker is set up.
#[derive(Clone, Debug)]
pub struct Config {
    /// The dispatcher's address.
    pub dispatcher: String,
    /// Where trainers reach this worker, if not at the address that it listens on.
    pub advertise: Option<String>,
    /// Its threads and memory.
    pub resources: Resources,
    /// How long it goes on serving its readers after it is told to stop.
    pub drain_timeout: Duration,
    /// The Python that its jobs may run.
    pub python: Python,
}

/// What all of a worker's calls share.
struct Shared {
    jobs: Jobs,
    batches: Arc<Batches>,
    draining: watch::Receiver<bool>,
    /// The calls that are open.
    readers: watch::Sender<usize>,
}

/// Runs a worker until `stop` resolves and its readers have moved on.
pub async fn run(
    listener: TcpListener,
    config: Config,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let Config { resources, drain_timeout, .. } = config;
    let local = listener.local_addr().map_err(|error| Error::internal(error.to_string()))?;
    let address = config.advertise.unwrap_or_else(|| local.to_string());
    transport::endpoint(&address)?;
    let registration = v1::Register {
        protocol_version: PROTOCOL_VERSION,
        worker_id: RandomState::new().hash_one(std::process::id()),
        address,
        threads: resources.threads as u32,
        memory_bytes: resources.memory,
        kernel_version: KERNEL_VERSION,
        python_modules: config.python.modules.clone(),
    };
    forebay_columns::limit_pool(resources.memory as usize);
    let (storage, dispatcher) =
        (Storage::new(Handle::current()), Dispatcher::new(config.dispatcher)?);
    let mut engine = Engine::new(resources, &Handle::current());
    engine.allow_python(config.python)?;
    let (drain, draining) = watch::channel(false);
    let shared = Arc::new(Shared {
        jobs: Jobs::new(engine, storage.clone(), Arc::clone(&dispatcher)),
        batches: Batches::new(resources),
        draining,
        readers: watch::Sender::new(0),
    });
    let serving = Arc::clone(&shared);
    let routes = Routes::new(FetchServer(move |requests| reader::serve(&serving, requests)));
    let drained = async {
        stop.await;
        tracing::info!("draining");
        drain.send_replace(true);
        tokio::time::sleep(MIN_DRAIN).await;
        let mut readers = shared.readers.subscribe();
        let _ = tokio::time::timeout(drain_timeout, readers.wait_for(|&open| open == 0)).await;
    };
    tokio::select! {
        result = transport::serve(listener, routes, std::future::pending()) => result,
        error = dispatcher.stay_registered(registration, &shared, &storage) => Err(error),
        () = drained => Ok(()),
    }
}
