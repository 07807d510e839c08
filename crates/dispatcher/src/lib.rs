//! Accepts jobs and assigns their splits to workers.
//!
//! [`Core`] makes every decision, and has no sockets or clock. The rest of the crate feeds it.

mod core;
mod history;
mod job;
mod leases;
mod metrics;
mod opening;
mod page;
mod rates;
pub mod report;
mod scaling;
mod scans;
mod service;
#[cfg(test)]
mod tests;
mod traces;

use std::{future::Future, sync::Arc, time::Duration, time::Instant};

use forebay_formats::IndexStore;
use forebay_plan::Result;
use forebay_proto::{
    server::Server,
    v1::dispatcher_service_server::{DispatcherServiceServer, SERVICE_NAME},
};
use forebay_storage::{Allow, Storage};
use forebay_telemetry::http::{self, Http};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
};
use tonic::service::{LayerExt, Routes};

pub use crate::{
    core::{Connection, Core},
    job::Accepted,
};
use crate::{opening::Opener, scans::Scans, service::Service, traces::Traces};

const TICK: Duration = Duration::from_millis(250);
/// The largest request, which bounds a pipeline's text.
const MAX_REQUEST: usize = 4 << 20;

/// How a dispatcher is set up.
#[derive(Clone)]
pub struct Config {
    /// What jobs may read.
    pub allow: Allow,
    /// Where indexes are kept, if not in the user's cache folder.
    pub index: Option<String>,
    /// The most jobs that may have readers at once.
    pub max_jobs: usize,
    /// The most readers, over all jobs.
    pub max_readers: usize,
}

/// What all of a dispatcher's calls share.
struct Shared {
    core: Mutex<Core>,
    opener: Arc<Opener>,
    scans: Arc<Scans>,
    indexes: IndexStore,
    traces: Traces,
    max_jobs: usize,
    max_readers: usize,
    /// A permit for each reader.
    seats: Semaphore,
}

/// Runs a dispatcher until `stop` resolves. There is nothing to drain: its peers call again.
pub async fn run(
    server: Server,
    http: Option<Http>,
    config: Config,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let storage = Storage::new(Handle::current());
    let indexes = IndexStore::new(storage.clone(), config.index.as_deref())?;
    let scans = Arc::new(Scans::default());
    let opener = Arc::new(Opener::new(storage, config.allow, indexes.clone(), Arc::clone(&scans)));
    let shared = Arc::new(Shared {
        core: Mutex::default(),
        opener,
        scans,
        indexes,
        traces: Traces::default(),
        max_jobs: config.max_jobs,
        max_readers: config.max_readers,
        seats: Semaphore::new(config.max_readers),
    });
    metrics::observe(&shared);
    let service = DispatcherServiceServer::new(Service(Arc::clone(&shared)))
        .max_decoding_message_size(MAX_REQUEST);
    let routes = Routes::new(forebay_telemetry::traces::layer().named_layer(service));
    let page = page::routes(Arc::clone(&shared), server.access().clone());
    let ready = watch::Sender::new(true);
    let upkeep = async {
        loop {
            tokio::time::sleep(TICK).await;
            let (openings, mut core) = (shared.opener.underway(), shared.core.lock());
            core.openings = openings;
            core.handle_tick(Instant::now());
        }
    };
    tokio::select! {
        result = server.serve(SERVICE_NAME, routes, ready.subscribe(), forebay_telemetry::metrics::count_refusal) => result,
        never = http::serve(http, ready.subscribe(), page) => match never {},
        () = upkeep => Ok(()),
        () = stop => Ok(()),
    }
}
