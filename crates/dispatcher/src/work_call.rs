//! One worker's `Work` call: its heartbeats, and the tasks that it is given.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_cores::dispatcher::MAX_WORKER_SILENCE;
use forebay_plan::{Error, Result};
use forebay_proto::{
    server::Principal,
    v1::{self, work_request, work_response},
};
use tonic::Streaming;

use crate::{
    Dispatcher,
    call::{Caller, receive},
    clients::Client,
    tasks::AssignedTasks,
};

/// Tasks other than long scans mostly wait for storage, so a worker takes several for each thread.
const TASKS_PER_THREAD: usize = 4;
/// On a slow link, heartbeats wait in the network's buffers behind the chunks of a large result.
/// So a chunk counts as a heartbeat if none has been answered for this long.
const MAX_ACK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) async fn serve(
    dispatcher: Arc<Dispatcher>,
    worker: Caller<v1::WorkResponse>,
    principal: Principal,
    mut requests: Streaming<v1::WorkRequest>,
) -> Result<()> {
    let first = receive(&mut requests, MAX_WORKER_SILENCE).await?.and_then(|request| request.kind);
    let Some(work_request::Kind::Register(registration)) = first else {
        return Err(Error::pipeline("the first request of a Work call must be `register`"));
    };
    let registered = registration.clone();
    dispatcher.core.lock().handle_register(Instant::now(), worker.connection, registered)?;
    dispatcher.tasks.set_room(dispatcher.core.lock().room());
    let client = dispatcher.clients.add(worker.connection, principal);
    let result = serve_registered(&dispatcher, &worker, &client, &registration, requests).await;
    dispatcher.core.lock().handle_worker_gone(worker.connection);
    result
}

async fn serve_registered(
    dispatcher: &Dispatcher,
    worker: &Caller<v1::WorkResponse>,
    client: &Client<'_>,
    registration: &v1::Register,
    mut requests: Streaming<v1::WorkRequest>,
) -> Result<()> {
    let connection = worker.connection;
    let worker_id = registration.worker_id;
    let mut tasks = AssignedTasks::new(&dispatcher.tasks, registration);
    let mut max_tasks = registration.threads.max(1) as usize * TASKS_PER_THREAD;
    let mut teams = dispatcher.access.teams.subscribe();
    teams.mark_changed();
    let mut last_ack = Instant::now();
    loop {
        let request = tokio::select! {
            biased;
            Ok(()) = teams.changed() => {
                let teams = Some(v1::Teams { teams: teams.borrow_and_update().to_vec() });
                worker.send(work_response::Kind::Ack(v1::Ack { teams, ..ack(dispatcher, worker_id, &[]) })).await?;
                continue;
            }
            request = receive(&mut requests, MAX_WORKER_SILENCE) => request?,
            task = tasks.next(), if tasks.len() < max_tasks => {
                worker.send(task).await?;
                continue;
            }
        };
        let Some(request) = request else { return Ok(()) };
        let mut idle_job_ids = Vec::new();
        match request.kind {
            Some(work_request::Kind::Heartbeat(heartbeat)) => {
                let mut core = dispatcher.core.lock();
                core.handle_heartbeat(Instant::now(), connection, worker_id, &heartbeat)?;
                drop(core);
                tasks.handle_progress(&heartbeat.bytes_scanned);
                if heartbeat.draining {
                    max_tasks = 0;
                    tasks.hand_back();
                }
                client.note_token(heartbeat.token_digest);
                idle_job_ids = heartbeat.idle_job_ids;
            }
            Some(work_request::Kind::ScanResult(part)) => {
                tasks.handle_result(part);
                if last_ack.elapsed() < MAX_ACK_INTERVAL {
                    continue;
                }
                dispatcher.core.lock().handle_sign_of_life(
                    Instant::now(),
                    connection,
                    worker_id,
                )?;
            }
            _ => continue,
        }
        worker.send(work_response::Kind::Ack(ack(dispatcher, worker_id, &idle_job_ids))).await?;
        last_ack = Instant::now();
    }
}

fn ack(dispatcher: &Dispatcher, worker_id: u64, idle_job_ids: &[String]) -> v1::Ack {
    let core = dispatcher.core.lock();
    v1::Ack {
        desired_workers: core.desired_workers(),
        open_job_ids: core.open_jobs(idle_job_ids),
        teams: None,
        is_faulty: core.is_faulty(worker_id),
    }
}
