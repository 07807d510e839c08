//! Accepts jobs and assigns their splits to workers.
//!
//! [`Core`] makes every decision, and has no sockets or clock. The rest of the crate feeds it.

mod core;
mod job;
mod leases;
mod opening;
mod scans;
mod service;

use std::{future::Future, sync::Arc, time::Duration, time::Instant};

use forebay_formats::IndexStore;
use forebay_plan::Result;
use forebay_proto::{transport, v1::dispatcher_service_server::DispatcherServiceServer};
use forebay_storage::{Allow, Storage};
use parking_lot::Mutex;
use tokio::{net::TcpListener, runtime::Handle};
use tonic::service::Routes;

pub use crate::{
    core::{Connection, Core},
    job::Accepted,
};
use crate::{opening::Opener, scans::Scans, service::Service};

const TICK: Duration = Duration::from_millis(250);

/// How a dispatcher is set up.
#[derive(Clone)]
pub struct Config {
    /// What jobs may read.
    pub allow: Allow,
    /// Where indexes are kept, if not in the user's cache folder.
    pub index: Option<String>,
}

/// What all of a dispatcher's calls share.
struct Shared {
    core: Mutex<Core>,
    opener: Arc<Opener>,
    scans: Arc<Scans>,
    indexes: IndexStore,
}

/// Runs a dispatcher until `stop` resolves. There is nothing to drain: its peers call again.
pub async fn run(
    listener: TcpListener,
    config: Config,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let storage = Storage::new(Handle::current());
    let indexes = IndexStore::new(storage.clone(), config.index.as_deref())?;
    let scans = Arc::new(Scans::default());
    let opener = Arc::new(Opener::new(storage, config.allow, indexes.clone(), Arc::clone(&scans)));
    let shared = Arc::new(Shared { core: Mutex::default(), opener, scans, indexes });
    let routes = Routes::new(DispatcherServiceServer::new(Service(Arc::clone(&shared))));
    let upkeep = async {
        loop {
            tokio::time::sleep(TICK).await;
            shared.core.lock().handle_tick(Instant::now());
        }
    };
    tokio::select! {
        result = transport::serve(listener, routes, std::future::pending()) => result,
        () = upkeep => Ok(()),
        () = stop => Ok(()),
    }
}
