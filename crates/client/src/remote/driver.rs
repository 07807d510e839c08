//! Carries out the core's actions on real connections.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Instant,
};

use forebay_compile::KERNEL_VERSION;
use forebay_engine::BatchOutput;
use forebay_plan::{Cursor, Error, Identity, Plan, Result};
use forebay_proto::{
    PROTOCOL_VERSION,
    access::Credentials,
    fetch::{Response, Responses},
    from_status, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient, fetch_request, read_response},
};
use forebay_transforms::Program;
use futures::{channel::mpsc, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::AbortHandle};

use super::{Action, CallId, Core};
use crate::{
    LoaderOptions, Steps,
    feed::{Feed, Opened, Supply},
    receipts::{self, Receipts},
    runtime::TICK,
};

/// An image folder's classes and a long list of paths both come back in one message.
const MAX_RESPONSE: usize = 64 << 20;
/// Traces are samples, so past this many the oldest are forgotten.
const MAX_TRACED: usize = 1024;

/// The splits that the dispatcher traces, and their batches on the way.
#[derive(Default)]
struct Traces {
    /// Each split's end and trace context, by its start.
    splits: BTreeMap<Cursor, (u64, String)>,
    asked: BTreeMap<u64, (v1::TracedBatch, Instant)>,
}

impl Traces {
    fn handle_leases(&mut self, leases: &[v1::Lease]) {
        for lease in leases.iter().filter(|lease| !lease.traceparent.is_empty()) {
            let v1::Span { epoch, start, end } = lease.split.unwrap_or_default();
            if self.splits.len() >= MAX_TRACED {
                self.splits.pop_first();
            }
            self.splits.insert(Cursor { epoch, position: start }, (end, lease.traceparent.clone()));
        }
    }

    /// A request to a worker, with the contexts of the traced batches that it wants.
    fn request(&mut self, kind: fetch_request::Kind) -> v1::FetchRequest {
        let mut request = v1::FetchRequest::from(kind);
        let Some(fetch_request::Kind::Wants(v1::Wants { wants })) = &request.kind else {
            return request;
        };
        for &v1::Want { id, span, .. } in wants {
            let v1::Span { epoch, start: position, .. } = span.unwrap_or_default();
            if let Some((start, (end, traceparent))) =
                self.splits.range(..=Cursor { epoch, position }).next_back()
                && start.epoch == epoch
                && position < *end
            {
                if self.asked.len() >= MAX_TRACED {
                    self.asked.pop_first();
                }
                let batch =
                    v1::TracedBatch { traceparent: traceparent.clone(), span, seconds: 0.0 };
                self.asked.entry(id).or_insert((batch, Instant::now()));
                request.traceparents.insert(id, traceparent.clone());
            }
        }
        request
    }
}

enum Requests {
    Dispatcher(mpsc::UnboundedSender<v1::ReadRequest>),
    Worker(mpsc::UnboundedSender<v1::FetchRequest>),
}

struct State {
    core: Core<BatchOutput>,
    calls: BTreeMap<CallId, (Requests, AbortHandle)>,
    traces: Traces,
}

impl State {
    /// Tells the dispatcher that a batch has arrived, if it is traced.
    fn trace_arrival(&mut self, id: u64) {
        let Some((batch, asked)) = self.traces.asked.remove(&id) else { return };
        let traced = Some(v1::TracedBatch { seconds: asked.elapsed().as_secs_f64(), ..batch });
        for (requests, _) in self.calls.values() {
            if let Requests::Dispatcher(sender) = requests {
                let _ =
                    sender.unbounded_send(v1::ReadRequest { kind: None, traced: traced.clone() });
            }
        }
    }
}

struct Shared {
    /// Every event runs the core on the thread where it happens, which spares a hop.
    state: Mutex<State>,
    address: String,
    credentials: Credentials,
    seed: u64,
    /// For the closing stages, which run here.
    program: OnceLock<Program>,
    receipts: Receipts,
    io: Handle,
    waker: Arc<AtomicWaker>,
}

pub(crate) struct Remote(Arc<Shared>);

impl Remote {
    pub fn start(
        address: &str,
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
            job_id: String::new(),
        };
        let core = Core::new(Instant::now(), open, plan.sequence().clone(), steps);
        let shared = Arc::new(Shared {
            state: Mutex::new(State { core, calls: BTreeMap::new(), traces: Traces::default() }),
            address: address.into(),
            credentials: options.credentials()?,
            seed: options.seed,
            program: OnceLock::new(),
            receipts: Receipts::default(),
            io: io.clone(),
            waker,
        });
        let ticking = Arc::clone(&shared);
        io.spawn(async move {
            loop {
                ticking.drive(Core::handle_tick);
                ticking.waker.wake();
                tokio::time::sleep(TICK).await;
            }
        });
        Ok(Self(shared))
    }
}

impl Shared {
    fn drive(self: &Arc<Self>, event: impl FnOnce(&mut Core<BatchOutput>, Instant)) {
        let State { core, calls, traces } = &mut *self.state.lock();
        event(core, Instant::now());
        while let Some(action) = core.poll_action() {
            match action {
                Action::CallDispatcher(call) => {
                    let (sender, requests) = mpsc::unbounded();
                    let task = self.spawn(call, Arc::clone(self).call_dispatcher(call, requests));
                    calls.insert(call, (Requests::Dispatcher(sender), task));
                }
                Action::CallWorker(call, address) => {
                    let (sender, requests) = mpsc::unbounded();
                    let task =
                        self.spawn(call, Arc::clone(self).call_worker(call, address, requests));
                    calls.insert(call, (Requests::Worker(sender), task));
                }
                // If a call has just ended, its task is about to say so.
                Action::TellDispatcher(call, request) => {
                    if let Some((Requests::Dispatcher(sender), _)) = calls.get(&call) {
                        let _ = sender.unbounded_send(request.into());
                    }
                }
                Action::TellWorker(call, request) => {
                    if let Some((Requests::Worker(sender), _)) = calls.get(&call) {
                        let _ = sender.unbounded_send(traces.request(request));
                    }
                }
                Action::HangUp(call) => {
                    calls.remove(&call).into_iter().for_each(|(_, task)| task.abort())
                }
            }
        }
    }

    fn spawn(
        self: &Arc<Self>,
        call: CallId,
        conversation: impl Future<Output = Result<Infallible>> + Send + 'static,
    ) -> AbortHandle {
        let shared = Arc::clone(self);
        let task = self.io.spawn(async move {
            let Err(error) = conversation.await;
            shared.drive(|core, now| core.handle_lost(now, call, error));
            shared.waker.wake();
        });
        task.abort_handle()
    }

    async fn call_dispatcher(
        self: Arc<Self>,
        call: CallId,
        requests: mpsc::UnboundedReceiver<v1::ReadRequest>,
    ) -> Result<Infallible> {
        let channel = transport::connect(&self.address, &self.credentials).await?;
        let client = DispatcherServiceClient::new(channel);
        let mut client = client.max_decoding_message_size(MAX_RESPONSE);
        let mut responses = client.read(requests).await.map_err(from_status)?.into_inner();
        loop {
            let response = responses.message().await.map_err(from_status)?;
            let Some(kind) = response.ok_or_else(|| Error::unavailable("it has stopped"))?.kind
            else {
                continue;
            };
            let is_opened = matches!(kind, read_response::Kind::Opened(_));
            match &kind {
                read_response::Kind::Opened(opened) => drop(self.program.set(compile(opened)?)),
                read_response::Kind::Leases(v1::Leases { leases, .. }) => {
                    self.state.lock().traces.handle_leases(leases);
                }
                _ => {}
            }
            self.drive(|core, now| core.handle_dispatcher(now, call, kind));
            if is_opened {
                self.waker.wake();
            }
        }
    }

    async fn call_worker(
        self: Arc<Self>,
        call: CallId,
        address: String,
        requests: mpsc::UnboundedReceiver<v1::FetchRequest>,
    ) -> Result<Infallible> {
        let program = self.program.get().ok_or_else(|| Error::internal("the job is not open"))?;
        let channel = transport::connect_worker(&address, &self.address, &self.credentials).await?;
        let mut responses = Responses::open(channel, requests).await?;
        let mut arriving = None;
        loop {
            match responses.next().await? {
                Response::Progress => {
                    arriving.get_or_insert_with(|| self.receipts.begin());
                    self.drive(|core, now| core.handle_bytes(now, call));
                    continue;
                }
                Response::Message(kind) => {
                    self.drive(|core, now| core.handle_worker(now, call, kind))
                }
                Response::Batch(header, table) => {
                    arriving = None;
                    self.state.lock().trace_arrival(header.id);
                    self.receipts.keep_advice(&header);
                    let made = program.finish(table).map(|table| receipts::made(&header, table));
                    let bytes = made.as_ref().map_or(0, |made| made.table.held_bytes());
                    self.drive(|core, now| core.handle_batch(now, call, &header, made, bytes));
                }
            }
            self.waker.wake();
        }
    }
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
    let schema = serde_json::from_str(&opened.schema);
    let schema = schema
        .map_err(|error| mismatch(format!("the service's fields are unknown here ({error})")))?;
    Program::compile(&Plan::from_toml(&opened.pipeline)?, &schema)
}

impl Feed for Remote {
    fn opened(&self) -> Option<Opened> {
        let v1::Opened { fingerprint, records, order, blocks, classes, warnings, .. } =
            self.0.state.lock().core.opened()?.clone();
        let identity = Identity { fingerprint, records, seed: self.0.seed, order, blocks };
        Some(Opened {
            identity,
            classes,
            warnings,
            error_limit: self.0.program.get()?.error_limit(),
        })
    }

    fn update(&self, change: &mut dyn FnMut(&mut Steps<BatchOutput>)) {
        self.0.drive(|core, now| core.update(now, change));
    }

    fn failure(&self) -> Option<Error> {
        self.0.state.lock().core.failure().cloned()
    }

    fn progress(&self) -> u64 {
        self.0.state.lock().core.progress()
    }

    fn supply(&self) -> Supply {
        let workers = Some(self.0.state.lock().core.session.fleet.workers as usize);
        let closing = self.0.program.get().map(Program::timings).unwrap_or_default();
        Supply { workers, closing, ..self.0.receipts.supply() }
    }

    fn waiting_for(&self) -> String {
        self.0.state.lock().core.waiting_for(&self.0.address)
    }
}
