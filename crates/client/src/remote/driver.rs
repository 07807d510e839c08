//! Drives a reader's core on real connections.
//!
//! Each call is a task on the loader's IO threads. An event locks the core on whichever thread it
//! happens, and carries out the resulting actions there, so that a credit costs no change of thread.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use forebay_columns::Table;
use forebay_compile::KERNEL_VERSION;
use forebay_cores::reader::{Action, CallId, ReaderCore};
use forebay_engine::{BatchExecutor, BatchOutput, BatchRequest, BatchTask, Engine};
use forebay_plan::{Error, ErrorOrigin, Identity, ListingMark, Plan, Result, Span};
use forebay_proto::{
    PROTOCOL_VERSION,
    access::Credentials,
    fetch::{Response, Responses},
    from_status, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient, read_request, read_response},
};
use forebay_transforms::Program;
use futures::{channel::mpsc, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::AbortHandle};

use super::{
    finisher::{Finisher, catch_panic},
    local_threads::LocalThreads,
    traces::BatchTraces,
};
use crate::{
    LoaderOptions, Pipeline, Steps,
    feed::{Feed, Opened, Supply},
    receipts::{self, Receipts},
    runtime::TICK,
};

/// An image folder's classes and a long list of paths both come back in one message.
const MAX_RESPONSE_BYTES: usize = 64 << 20;
/// A smaller batch has its closing stages run where it arrives. They take well under a millisecond,
/// which holds up no other call, and a change of thread would add to every small step.
const MIN_BYTES_FOR_FINISHER: usize = 1 << 20;
const MAX_FINISHER_THREADS: usize = 4;
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

enum RequestSender {
    Dispatcher(mpsc::UnboundedSender<v1::ReadRequest>),
    Worker(mpsc::UnboundedSender<v1::FetchRequest>),
}

struct OpenCall {
    requests: RequestSender,
    task: AbortHandle,
}

/// The core, and what has to change in step with it.
struct CoreAndCalls {
    core: ReaderCore<BatchOutput>,
    calls: BTreeMap<CallId, OpenCall>,
    traces: BatchTraces,
    /// Set while this process makes batches too.
    local_job: Option<Arc<BatchExecutor>>,
    /// Those in the making, by the id of their step.
    local_tasks: BTreeMap<u64, BatchTask>,
}

impl CoreAndCalls {
    /// Tells the dispatcher that a batch has arrived, if it is traced.
    fn trace_arrival(&mut self, id: u64) {
        let Some(batch) = self.traces.handle_arrival(id) else { return };
        for call in self.calls.values() {
            if let RequestSender::Dispatcher(sender) = &call.requests {
                let request = v1::ReadRequest { traced: Some(batch.clone()), ..Default::default() };
                let _ = sender.unbounded_send(request);
            }
        }
    }
}

struct ReaderDriver {
    locked: Mutex<CoreAndCalls>,
    dispatcher_address: String,
    credentials: Credentials,
    seed: u64,
    finishes_on_device: bool,
    /// Whether workers write the batches as shards, and send only receipts.
    gets_receipts: bool,
    /// For the closing stages, which run in this process. It is set when the job opens.
    program: OnceLock<Program>,
    finisher: Finisher,
    receipts: Receipts,
    local_threads: Option<LocalThreads>,
    io: Handle,
    /// Wakes the loader.
    waker: Arc<AtomicWaker>,
}

/// The feed of a loader that reads from a service.
pub(crate) struct Remote {
    driver: Arc<ReaderDriver>,
    /// That of `local_threads`. It is held here, so that none of its own threads can be the last to.
    _engine: Option<Arc<Engine>>,
}

impl Remote {
    pub fn start(
        address: &str,
        pipeline: &Pipeline,
        plan: &Plan,
        options: &LoaderOptions,
        steps: Steps<BatchOutput>,
        io: &Handle,
        waker: Arc<AtomicWaker>,
    ) -> Result<Self> {
        transport::endpoint(address)?;
        let layout = steps.schedule().layout();
        let open = v1::Open {
            protocol_version: PROTOCOL_VERSION,
            pipeline: plan.pipeline().to_toml(),
            seed: options.seed,
            rank: layout.rank,
            world_size: layout.world_size,
            run: options.run.clone(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            listing: ListingMark::to_text(options.listing.as_ref()),
            listing_round: options.listing_round,
            trainer_code: pipeline.host.as_ref().map(|own| own.code.clone()).unwrap_or_default(),
            ..v1::Open::default()
        };
        let core = ReaderCore::new(Instant::now(), open, plan.sequence().clone(), steps);
        let locked = CoreAndCalls {
            core,
            calls: BTreeMap::new(),
            traces: BatchTraces::default(),
            local_job: None,
            local_tasks: BTreeMap::new(),
        };
        let start_threads = || LocalThreads::start(address, pipeline, options, layout, io);
        let (local_threads, engine) =
            (options.local_threads > 0).then(start_threads).transpose()?.unzip();
        let finisher_threads = (forebay_engine::cpu_quota() / 2).clamp(1, MAX_FINISHER_THREADS);
        let driver = Arc::new(ReaderDriver {
            locked: Mutex::new(locked),
            dispatcher_address: address.into(),
            credentials: options.credentials()?,
            seed: options.seed,
            finishes_on_device: options.finishes_on_device,
            gets_receipts: plan.shard_writer().is_some(),
            program: OnceLock::new(),
            finisher: Finisher::new(io.clone(), finisher_threads),
            receipts: Receipts::default(),
            local_threads,
            io: io.clone(),
            waker,
        });
        io.spawn(Arc::clone(&driver).tick_forever());
        if driver.credentials.has_token_file() {
            io.spawn(reload_forever(driver.credentials.clone()));
        }
        Ok(Self { driver, _engine: engine })
    }
}

impl ReaderDriver {
    /// Gives the core an event, and carries out the actions that follow from it.
    fn drive<T>(
        self: &Arc<Self>,
        event: impl FnOnce(&mut ReaderCore<BatchOutput>, Instant) -> T,
    ) -> T {
        let mut locked = self.locked.lock();
        let result = event(&mut locked.core, Instant::now());
        while let Some(action) = locked.core.poll_action() {
            self.carry_out(action, &mut locked);
        }
        result
    }

    /// A send fails only if its call has just ended, which the call's task is about to report.
    fn carry_out(self: &Arc<Self>, action: Action, locked: &mut CoreAndCalls) {
        let CoreAndCalls { calls, traces, local_job, local_tasks, .. } = locked;
        match action {
            Action::CallDispatcher(id) => {
                let (sender, requests) = mpsc::unbounded();
                let task = self.spawn_call(id, Arc::clone(self).call_dispatcher(id, requests));
                calls.insert(id, OpenCall { requests: RequestSender::Dispatcher(sender), task });
            }
            Action::CallWorker(id, address) => {
                let (sender, requests) = mpsc::unbounded();
                let task = self.spawn_call(id, Arc::clone(self).call_worker(id, address, requests));
                calls.insert(id, OpenCall { requests: RequestSender::Worker(sender), task });
            }
            Action::SendToDispatcher(id, request) => {
                if let Some(call) = calls.get(&id)
                    && let RequestSender::Dispatcher(sender) = &call.requests
                {
                    let mut request = v1::ReadRequest::from(request);
                    if matches!(request.kind, Some(read_request::Kind::Report(_))) {
                        request.token_digest = self.credentials.token_digest();
                    }
                    let _ = sender.unbounded_send(request);
                }
            }
            Action::SendToWorker(id, request) => {
                if let Some(call) = calls.get(&id)
                    && let RequestSender::Worker(sender) = &call.requests
                {
                    let _ = sender.unbounded_send(traces.annotate(request));
                }
            }
            Action::HangUp(id) => {
                if let Some(call) = calls.remove(&id) {
                    call.task.abort();
                }
            }
            Action::MakeLocally(id, span) => {
                local_tasks
                    .extend(local_job.as_ref().map(|job| (id, self.make_locally(job, id, span))));
            }
            Action::CancelLocally(id) => drop(local_tasks.remove(&id)),
        }
    }

    async fn load_local_job(self: Arc<Self>, job_id: String) {
        let Some(threads) = &self.local_threads else { return };
        match threads.load(job_id).await {
            Ok(job) => {
                let limits = threads.limits(&job, None);
                self.locked.lock().local_job = Some(job);
                self.drive(|core, now| core.set_local_limits(now, limits));
            }
            Err(error) => warn_of_unusable_threads(&error),
        }
    }

    fn make_locally(self: &Arc<Self>, job: &Arc<BatchExecutor>, id: u64, span: Span) -> BatchTask {
        let driver = Arc::downgrade(self);
        job.start(BatchRequest { span, urgent: false, finish: true }, move |batch| {
            if let Some(driver) = driver.upgrade() {
                driver.receive_local_batch(id, batch);
            }
        })
    }

    fn receive_local_batch(self: &Arc<Self>, id: u64, batch: Result<BatchOutput>) {
        // So many bad records suggest a mount or a key that only this machine lacks.
        let batch = batch.and_then(|output| match output.skipped.first() {
            Some(error) if output.skipped.len() >= output.table.rows => Err(error.clone()),
            _ => Ok(output),
        });
        let mut locked = self.locked.lock();
        locked.local_tasks.remove(&id);
        let Some((threads, job)) = self.local_threads.as_ref().zip(locked.local_job.clone()) else {
            return;
        };
        let (bytes, now) = (held_bytes(&batch), Instant::now());
        if let Err(error) = &batch {
            warn_of_unusable_threads(error);
            locked.local_job = None;
        } else if bytes > 0 {
            locked.core.set_local_limits(now, threads.limits(&job, Some(bytes as u64)));
        }
        locked.core.handle_local_batch(now, id, batch, bytes);
        drop(locked);
        self.drive(|_, _| ());
        self.waker.wake();
    }

    async fn tick_forever(self: Arc<Self>) {
        loop {
            self.drive(ReaderCore::handle_tick);
            self.waker.wake();
            tokio::time::sleep(TICK).await;
        }
    }

    /// Runs a call as a task. It can end only with an error, which the core is then told.
    fn spawn_call(
        self: &Arc<Self>,
        id: CallId,
        call: impl Future<Output = Result<Infallible>> + Send + 'static,
    ) -> AbortHandle {
        let driver = Arc::clone(self);
        let task = self.io.spawn(async move {
            let Err(error) = call.await;
            driver.drive(|core, now| core.handle_call_ended(now, id, error));
            driver.waker.wake();
        });
        task.abort_handle()
    }

    async fn call_dispatcher(
        self: Arc<Self>,
        call: CallId,
        requests: mpsc::UnboundedReceiver<v1::ReadRequest>,
    ) -> Result<Infallible> {
        let channel = transport::connect(&self.dispatcher_address, &self.credentials).await?;
        let mut client =
            DispatcherServiceClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let mut responses = client.read(requests).await.map_err(from_status)?.into_inner();
        while let Some(response) = responses.message().await.map_err(from_status)? {
            if let Some(notice) = response.notice {
                self.locked.lock().core.handle_notice(call, notice);
            }
            // A newer dispatcher may send kinds of message that this release does not know.
            let Some(message) = response.kind else { continue };
            let is_opened = matches!(message, read_response::Kind::Opened(_));
            match &message {
                read_response::Kind::Opened(opened) => {
                    let mut program = compile(opened)?;
                    if self.finishes_on_device {
                        program.leave_lookups_to_device();
                    }
                    // A job that is opened again is the same job, so the first program stays.
                    if self.program.set(program).is_ok() {
                        self.io.spawn(Arc::clone(&self).load_local_job(opened.job_id.clone()));
                    }
                }
                read_response::Kind::Leases(v1::Leases { leases, .. }) => {
                    self.locked.lock().traces.handle_leases(leases);
                }
                _ => {}
            }
            self.drive(|core, now| core.handle_dispatcher_message(now, call, message));
            if is_opened {
                self.waker.wake();
            }
        }
        Err(Error::unavailable("it has stopped").with_origin(ErrorOrigin::Network))
    }

    async fn call_worker(
        self: Arc<Self>,
        call: CallId,
        address: String,
        requests: mpsc::UnboundedReceiver<v1::FetchRequest>,
    ) -> Result<Infallible> {
        let channel =
            transport::connect_worker(&address, &self.dispatcher_address, &self.credentials)
                .await?;
        let mut responses = Responses::open(channel, requests).await?;
        let mut arriving_batch = None;
        loop {
            match responses.next().await? {
                Response::Progress => {
                    arriving_batch.get_or_insert_with(|| self.receipts.begin());
                    self.drive(|core, now| core.handle_batch_progress(now, call));
                }
                Response::Message(message) => {
                    self.drive(|core, now| core.handle_worker_message(now, call, message));
                    self.waker.wake();
                }
                Response::Batch(header, table) => {
                    arriving_batch = None;
                    self.receive_batch(call, header, table);
                }
            }
        }
    }

    /// Finishes a cheap batch here, and hands any other to the finisher.
    fn receive_batch(self: &Arc<Self>, call: CallId, header: v1::BatchHeader, table: Table) {
        self.locked.lock().trace_arrival(header.id);
        self.receipts.keep_advice(&header);
        let has_closing_stages = self.program.get().is_some_and(Program::has_closing_stages);
        if !has_closing_stages || table.held_bytes() < MIN_BYTES_FOR_FINISHER {
            let batch = self.finish(&header, table);
            let bytes = held_bytes(&batch);
            self.drive(|core, now| core.handle_batch(now, call, &header, batch, bytes));
            self.waker.wake();
        } else if self.drive(|core, now| core.handle_batch_received(now, call, &header)) {
            // A seek frees the credit of the batches that it skips, so they must not stay queued.
            let first_wanted_id = self.locked.lock().core.first_wanted_id();
            self.finisher.discard_before(first_wanted_id);
            let driver = Arc::downgrade(self);
            self.finisher.submit(header.id, move || {
                let Some(driver) = driver.upgrade() else { return };
                let batch = driver.finish(&header, table);
                let bytes = held_bytes(&batch);
                driver.drive(|core, now| core.handle_batch_finished(now, header.id, batch, bytes));
                driver.waker.wake();
            });
        }
    }

    fn finish(&self, header: &v1::BatchHeader, table: Table) -> Result<BatchOutput> {
        let program = self.program.get().ok_or_else(|| Error::internal("the job is not open"))?;
        let table = if self.gets_receipts { table } else { catch_panic(|| program.finish(table))? };
        Ok(receipts::batch_output(header, table))
    }
}

/// Each new connection reads the files anyway. This lets the dispatcher see who has the new token.
async fn reload_forever(credentials: Credentials) {
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let credentials = credentials.clone();
        let _ = tokio::task::spawn_blocking(move || credentials.reload()).await;
    }
}

fn warn_of_unusable_threads(error: &Error) {
    tracing::warn!("local_threads cannot make batches, so the service makes them all: {error}");
}

fn held_bytes(batch: &Result<BatchOutput>) -> usize {
    batch.as_ref().map_or(0, |batch| batch.table.held_bytes())
}

fn compile(opened: &v1::Opened) -> Result<Program> {
    let mismatch = |what: String| {
        Error::pipeline(format!("{what}; run the same release of Forebay here and on the service"))
    };
    if opened.kernel_version != KERNEL_VERSION {
        let version = opened.kernel_version;
        return Err(mismatch(format!(
            "the service has kernel version {version}, but this process has {KERNEL_VERSION}"
        )));
    }
    let schema = serde_json::from_str(&opened.schema).map_err(|error| {
        mismatch(format!("the service's fields are unknown here ({error})")).caused_by(error)
    })?;
    Program::for_trainer(&Plan::from_toml(&opened.pipeline)?, &schema, !opened.workers_finish)
}

impl Feed for Remote {
    fn opened(&self) -> Option<Opened> {
        let v1::Opened {
            job_id,
            fingerprint,
            records,
            order,
            blocks,
            classes,
            warnings,
            mixed_inputs,
            listing,
            signed_fingerprint,
            ..
        } = self.driver.locked.lock().core.opened()?.clone();
        let mixed = serde_json::from_str(&mixed_inputs).ok();
        let listing = ListingMark::from_text(&listing);
        let identity = Identity {
            listing,
            fingerprint,
            records,
            seed: self.driver.seed,
            order,
            blocks,
            mixed,
            signed_fingerprint,
        };
        let lookups = self.driver.program.get()?.lookups().to_vec();
        Some(Opened { job_id: Some(job_id), identity, classes, warnings, lookups })
    }

    fn update(&self, change: &mut dyn FnMut(&mut Steps<BatchOutput>)) {
        self.driver.drive(|core, now| core.update(now, change));
    }

    fn failure(&self) -> Option<Error> {
        self.driver.locked.lock().core.failure().cloned()
    }

    fn progress(&self) -> u64 {
        self.driver.locked.lock().core.progress()
    }

    fn supply(&self) -> Supply {
        let workers = Some(self.driver.locked.lock().core.fleet_size());
        let closing = self.driver.program.get().map(Program::timings).unwrap_or_default();
        Supply { workers, closing, ..self.driver.receipts.supply() }
    }

    fn waiting_for(&self) -> String {
        self.driver.locked.lock().core.waiting_for(&self.driver.dispatcher_address)
    }
}

impl Drop for Remote {
    /// Closing a loader waits only for the batches that are being finished right now.
    fn drop(&mut self) {
        self.driver.finisher.discard_before(u64::MAX);
        let mut locked = self.driver.locked.lock();
        locked.local_job = None;
        locked.local_tasks.clear();
    }
}
