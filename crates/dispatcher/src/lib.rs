//! Opens jobs and assigns their splits to workers.
//!
//! [`DispatcherCore`] makes every decision, and has no sockets or clock. This crate drives it, with
//! a task for each call of a reader (`read_call.rs`) and of a worker (`work_call.rs`).
//!
//! Heartbeats have to get through whatever the data or a reader asks for. So work that grows with
//! the shards goes to `run_blocking`, outside the core's lock, and work that reads a shard goes to
//! a worker (`tasks.rs`).

mod call;
mod clients;
mod measure_task;
mod measuring;
mod metrics;
mod opening;
mod page;
mod read_call;
pub mod report;
mod service;
mod tasks;
mod teams;
mod traces;
mod work_call;

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_cores::dispatcher::DispatcherCore;
use forebay_formats::IndexStore;
use forebay_open::Grants;
use forebay_plan::{Error, Result};
use forebay_proto::{
    server::{Access, Auditor, Server},
    v1::dispatcher_service_server::{DispatcherServiceServer, SERVICE_NAME},
};
use forebay_storage::{Allow, Storage};
use forebay_telemetry::{
    http::{self, Http},
    metrics::{count_old_token, note_refusal},
};
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
};
use tonic::service::{LayerExt, Routes};

use crate::{
    clients::{Clients, IndexKeys},
    opening::Opener,
    service::Service,
    tasks::TaskQueue,
    teams::{Teams, TeamsFile},
    traces::SplitTraces,
};

const TICK: Duration = Duration::from_millis(250);
/// The largest request, which bounds a pipeline's text.
const MAX_REQUEST_BYTES: usize = 4 << 20;

/// How a dispatcher is set up.
#[derive(Clone)]
pub struct Config {
    /// What jobs may read.
    pub allow: Allow,
    /// Where they may write, if not wherever they may read.
    pub allow_write: Option<Allow>,
    /// The file that lists the teams, if there are any.
    pub teams: Option<PathBuf>,
    /// Where indexes are kept, if not in the user's cache folder.
    pub index: Option<String>,
    /// The most jobs that may have readers at once.
    pub max_jobs: usize,
    /// The most readers, over all jobs.
    pub max_readers: usize,
    /// Whether this process starts workers, so that readers can be told to expect them.
    pub starts_workers: bool,
}

/// What all of a dispatcher's calls share.
struct Dispatcher {
    core: Mutex<DispatcherCore>,
    access: Access,
    teams: Mutex<Teams>,
    clients: Clients,
    index_keys: IndexKeys,
    opener: Arc<Opener>,
    tasks: Arc<TaskQueue>,
    indexes: IndexStore,
    traces: SplitTraces,
    max_jobs: usize,
    max_readers: usize,
    starts_workers: bool,
    reader_permits: Semaphore,
}

/// Runs a dispatcher until `stop` resolves. There is nothing to drain: its peers call again.
pub fn run(
    server: Server,
    http: Option<Http>,
    config: Config,
    stop: LocalBoxFuture<'_, ()>,
) -> LocalBoxFuture<'_, Result<()>> {
    Box::pin(async move {
        let storage = Storage::new(Handle::current());
        let indexes = IndexStore::new(storage.clone(), config.index.as_deref())?.with_own_locks();
        let tasks = Arc::new(TaskQueue::default());
        let grants = Grants { read: config.allow, write: config.allow_write, is_team: false };
        let credentials = server.credentials().clone();
        let teams_file =
            config.teams.map(|path| TeamsFile { path, grants: grants.clone(), credentials });
        let opener = Arc::new(Opener::new(storage, grants, indexes.clone(), Arc::clone(&tasks)));
        let dispatcher = Arc::new(Dispatcher {
            core: Mutex::default(),
            access: server.access().clone(),
            teams: Mutex::default(),
            clients: Clients::default(),
            index_keys: IndexKeys::default(),
            opener,
            tasks,
            indexes,
            traces: SplitTraces::default(),
            max_jobs: config.max_jobs,
            max_readers: config.max_readers,
            starts_workers: config.starts_workers,
            reader_permits: Semaphore::new(config.max_readers),
        });
        if let Some(file) = &teams_file {
            dispatcher.set_teams(file.read()?);
        }
        metrics::observe(&dispatcher);
        let service = DispatcherServiceServer::new(Service(Arc::clone(&dispatcher)))
            .max_decoding_message_size(MAX_REQUEST_BYTES);
        let routes = Routes::new(forebay_telemetry::traces::layer().named_layer(service));
        let page = page::routes(Arc::clone(&dispatcher));
        let auditor = Auditor { refused: note_refusal, old_token: count_old_token };
        let ready = watch::Sender::new(true);
        tokio::select! {
            result = server.serve(SERVICE_NAME, routes, ready.subscribe(), auditor) => result,
            never = http::serve(http, ready.subscribe(), page) => match never {},
            never = tick_forever(&dispatcher) => match never {},
            never = dispatcher.follow_teams(teams_file) => match never {},
            () = stop => Ok(()),
        }
    })
}

async fn tick_forever(dispatcher: &Dispatcher) -> Infallible {
    loop {
        tokio::time::sleep(TICK).await;
        let jobs_opening = dispatcher.opener.underway();
        let closed_jobs = {
            let mut core = dispatcher.core.lock();
            core.set_jobs_opening(jobs_opening);
            dispatcher.tasks.set_room(core.room());
            core.handle_tick(Instant::now())
        };
        if !closed_jobs.is_empty() {
            tokio::task::spawn_blocking(move || drop(closed_jobs));
        }
    }
}

/// Runs `work` on a thread that serves no calls.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| {
        Error::internal("the dispatcher crashed on this request; see its log").caused_by(error)
    })?
}
