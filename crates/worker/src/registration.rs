//! Keeps a worker registered with the dispatcher: its `Work` call, with the heartbeats and the tasks.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_plan::{Error, ErrorKind, Result};
use forebay_proto::{
    from_status, is_misrouted, transport,
    v1::{self, work_request, work_response},
    wait_for_answer,
};
use forebay_storage::Storage;
use tokio::task::JoinSet;

use crate::{
    Shared, advertise,
    dispatcher::{Client, Dispatcher, network_error},
    tasks::{self, RequestQueue, ScanCounters},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without an answer the connection counts as lost.
const MAX_SILENCE: Duration = Duration::from_secs(4);
/// A dispatcher that starts or restarts is usually back at once, so the first retries are quick.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
/// How long a worker waits for the dispatcher before it logs why.
const QUIET_WAIT: Duration = Duration::from_secs(2);
/// A task holds its pipeline, whose list of paths may be long.
const MAX_RESPONSE_BYTES: usize = 64 << 20;

/// A stretch of time without a connection to the dispatcher.
struct Outage {
    since: Instant,
    retry_delay: Duration,
    logged_error: Option<Error>,
}

impl Outage {
    fn begin() -> Self {
        Self { since: Instant::now(), retry_delay: MIN_RETRY_DELAY, logged_error: None }
    }
}

/// The totals whose growth each heartbeat reports.
struct TimeTotals {
    making_seconds: f64,
    storage_seconds: f64,
}

impl TimeTotals {
    fn measure(shared: &Shared, storage: &Storage) -> Self {
        Self {
            making_seconds: shared.batches.counts().0.making.as_secs_f64(),
            storage_seconds: storage.stats().seconds_waited,
        }
    }
}

impl Dispatcher {
    /// Registers, and again whenever the connection is lost. Ends only if the dispatcher refuses.
    /// A registration with no address gets one from the route to the dispatcher and from `local`.
    pub async fn stay_registered(
        self: &Arc<Self>,
        registration: v1::Register,
        local: SocketAddr,
        shared: &Shared,
        storage: &Storage,
    ) -> Error {
        let address = &self.address;
        let mut outage = Outage::begin();
        let (mut desired_workers, mut has_been_registered) = (0, false);
        loop {
            let call =
                self.run_call(registration.clone(), local, shared, storage, &mut desired_workers);
            let Err(error) = call.await;
            shared.ready.send_replace(false);
            let was_registered = self.client.lock().take().is_some();
            has_been_registered |= was_registered;
            if error.kind() != ErrorKind::Unavailable
                && !(has_been_registered && is_misrouted(&error))
            {
                return error
                    .context(format_args!("the dispatcher at {address} refused this worker"));
            }
            if was_registered {
                tracing::warn!("lost the dispatcher at {address}: {error}");
                outage = Outage::begin();
            } else if outage.since.elapsed() > QUIET_WAIT
                && outage.logged_error.as_ref() != Some(&error)
            {
                tracing::warn!("waiting for the dispatcher at {address}: {error}");
                outage.logged_error = Some(error);
            }
            if *shared.draining.borrow() {
                return std::future::pending().await;
            }
            tokio::time::sleep(outage.retry_delay).await;
            outage.retry_delay = (outage.retry_delay * 3 / 2).min(MAX_RETRY_DELAY);
            shared.jobs.drop_idle();
            shared.batches.handle_tick();
        }
    }

    /// One `Work` call: registers, then sends heartbeats and runs tasks until the call is lost.
    /// `desired_workers` carries the dispatcher's latest number from one call to the next.
    async fn run_call(
        self: &Arc<Self>,
        mut registration: v1::Register,
        local: SocketAddr,
        shared: &Shared,
        storage: &Storage,
        desired_workers: &mut u32,
    ) -> Result<Infallible> {
        let channel = transport::connect(&self.address, &self.credentials).await?;
        let mut client = Client::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
        if registration.address.is_empty() {
            registration.address = advertise::derived(&self.address, local).await?;
        }
        let (requests, outgoing) = RequestQueue::new();
        requests.send_urgent(work_request::Kind::Register(registration.clone()));
        let mut replies = wait_for_answer(client.work(outgoing)).await?.into_inner();
        // Set before the first reply: a reader may be sent here as soon as the dispatcher knows us.
        *self.client.lock() = Some(client);

        let mut heartbeat_timer = tokio::time::interval(HEARTBEAT_INTERVAL);
        heartbeat_timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut draining = shared.draining.clone();
        let mut running_tasks = JoinSet::new();
        let mut scan_counters = ScanCounters::default();
        let mut is_registered = false;
        let mut last_heard = Instant::now();
        let mut reported_times = TimeTotals::measure(shared, storage);
        // Only the first heartbeat of a call carries this.
        let mut earlier_desired_workers = Some(*desired_workers);
        loop {
            tokio::select! {
                biased;
                reply = replies.message() => {
                    let Some(reply) = reply.map_err(from_status)? else {
                        return Err(network_error("it has stopped"));
                    };
                    last_heard = Instant::now();
                    if !is_registered {
                        is_registered = true;
                        tracing::info!("worker {} registered with {}", registration.address, self.address);
                    }
                    let requests = requests.clone();
                    match reply.kind {
                        Some(work_response::Kind::Ack(ack)) => {
                            *desired_workers = ack.desired_workers;
                            shared.jobs.keep(&ack.open_job_ids);
                            if let Some(v1::Teams { teams }) = ack.teams {
                                shared.set_teams(teams);
                            }
                            shared.ready.send_replace(!*draining.borrow() && !ack.is_faulty);
                        }
                        Some(work_response::Kind::Scan(scan)) => {
                            let id = scan.id;
                            let result = tasks::scan(scan, shared.scanner.clone(), scan_counters.add(id));
                            running_tasks.spawn(async move { requests.send_result(id, result.await) });
                        }
                        Some(work_response::Kind::Task(task)) => {
                            let id = task.id;
                            let (measurers, progress) = (Arc::clone(&shared.jobs.measurers), scan_counters.add(id));
                            let result = tasks::run(task, storage.clone(), self.clone(), measurers, progress);
                            running_tasks.spawn(async move { requests.send_result(id, result.await) });
                        }
                        None => {}
                    }
                    continue;
                }
                Some(_) = running_tasks.join_next() => continue,
                // Either of these leads to a heartbeat.
                _ = heartbeat_timer.tick() => {}
                Ok(()) = draining.changed() => {}
            }
            if last_heard.elapsed() > MAX_SILENCE {
                return Err(no_answer());
            }
            let times = TimeTotals::measure(shared, storage);
            requests.send_urgent(work_request::Kind::Heartbeat(v1::Heartbeat {
                draining: *draining.borrow(),
                jobs: shared.jobs.take_loads(),
                making_seconds: times.making_seconds - reported_times.making_seconds,
                storage_seconds: times.storage_seconds - reported_times.storage_seconds,
                batch_error: shared.jobs.take_error(),
                desired_workers: earlier_desired_workers.take().unwrap_or(0),
                idle_job_ids: shared.jobs.idle_ids(),
                bytes_scanned: scan_counters.read(),
                token_digest: self.credentials.token_digest(),
            }));
            reported_times = times;
            shared.jobs.drop_idle();
            shared.batches.handle_tick();
        }
    }
}

fn no_answer() -> Error {
    network_error("the dispatcher does not answer")
}
