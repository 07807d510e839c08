//! Carries out the core's actions on real connections.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Instant,
};

use forebay_engine::{KERNEL_VERSION, Made};
use forebay_plan::{Error, Identity, Pipeline, Result, Sequence};
use forebay_proto::{
    PROTOCOL_VERSION,
    fetch::{Response, Responses},
    from_status, transport,
    v1::{
        self, dispatcher_service_client::DispatcherServiceClient, fetch_request, read_request,
        read_response,
    },
};
use forebay_transforms::Program;
use futures::{StreamExt, channel::mpsc, task::AtomicWaker};
use parking_lot::Mutex;
use tokio::{runtime::Handle, task::AbortHandle};

use super::{Action, CallId, Core};
use crate::{
    LoaderOptions, Steps,
    feed::{Feed, Opened},
    runtime::TICK,
};

/// An image folder's classes and a long list of paths both come back in one message.
const MAX_RESPONSE: usize = 64 << 20;

enum Requests {
    Dispatcher(mpsc::UnboundedSender<read_request::Kind>),
    Worker(mpsc::UnboundedSender<fetch_request::Kind>),
}

struct State {
    core: Core<Made>,
    calls: BTreeMap<CallId, (Requests, AbortHandle)>,
}

struct Shared {
    /// Every event runs the core on the thread where it happens, which spares a hop.
    state: Mutex<State>,
    address: String,
    seed: u64,
    /// For the closing stages, which run here.
    program: OnceLock<Program>,
    io: Handle,
    waker: Arc<AtomicWaker>,
}

pub(crate) struct Remote(Arc<Shared>);

impl Remote {
    pub fn start(
        address: &str,
        pipeline: &Pipeline,
        options: &LoaderOptions,
        steps: Steps<Made>,
        io: &Handle,
        waker: Arc<AtomicWaker>,
    ) -> Result<Self> {
        transport::endpoint(address)?;
        let layout = steps.schedule().layout();
        let open = v1::Open {
            protocol_version: PROTOCOL_VERSION,
            pipeline: pipeline.to_toml(),
            seed: options.seed,
            rank: layout.rank,
            world_size: layout.world_size,
            job_id: String::new(),
        };
        let core = Core::new(Instant::now(), open, Sequence::new(pipeline)?, steps);
        let shared = Arc::new(Shared {
            state: Mutex::new(State { core, calls: BTreeMap::new() }),
            address: address.into(),
            seed: options.seed,
            program: OnceLock::new(),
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
    fn drive(self: &Arc<Self>, event: impl FnOnce(&mut Core<Made>, Instant)) {
        let State { core, calls } = &mut *self.state.lock();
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
                        let _ = sender.unbounded_send(request);
                    }
                }
                Action::TellWorker(call, request) => {
                    if let Some((Requests::Worker(sender), _)) = calls.get(&call) {
                        let _ = sender.unbounded_send(request);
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
        requests: mpsc::UnboundedReceiver<read_request::Kind>,
    ) -> Result<Infallible> {
        let client = DispatcherServiceClient::new(transport::connect(&self.address).await?);
        let mut client = client.max_decoding_message_size(MAX_RESPONSE);
        let mut responses =
            client.read(requests.map(Into::into)).await.map_err(from_status)?.into_inner();
        loop {
            let response = responses.message().await.map_err(from_status)?;
            let Some(kind) = response.ok_or_else(|| Error::unavailable("it has stopped"))?.kind
            else {
                continue;
            };
            let is_opened = matches!(kind, read_response::Kind::Opened(_));
            if let read_response::Kind::Opened(opened) = &kind {
                let _ = self.program.set(compile(opened)?);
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
        requests: mpsc::UnboundedReceiver<fetch_request::Kind>,
    ) -> Result<Infallible> {
        let program = self.program.get().ok_or_else(|| Error::internal("the job is not open"))?;
        let mut responses = Responses::open(transport::connect(&address).await?, requests).await?;
        loop {
            match responses.next().await? {
                Response::Progress => {
                    self.drive(|core, now| core.handle_bytes(now, call));
                    continue;
                }
                Response::Message(kind) => {
                    self.drive(|core, now| core.handle_worker(now, call, kind))
                }
                Response::Batch(header, table) => {
                    let skipped = header.skipped.iter().cloned().map(Into::into).collect();
                    let made = program.finish(table).map(|table| Made { table, skipped });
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
    Program::compile(&Pipeline::from_toml(&opened.pipeline)?, &schema)
}

impl Feed for Remote {
    fn opened(&self) -> Option<Opened> {
        let v1::Opened { fingerprint, records, order, classes, warnings, .. } =
            self.0.state.lock().core.opened()?.clone();
        let identity = Identity { fingerprint, records, seed: self.0.seed, order };
        Some(Opened {
            identity,
            classes,
            warnings,
            error_limit: self.0.program.get()?.error_limit(),
        })
    }

    fn update(&self, change: &mut dyn FnMut(&mut Steps<Made>)) {
        self.0.drive(|core, now| core.update(now, change));
    }

    fn failure(&self) -> Option<Error> {
        self.0.state.lock().core.failure().cloned()
    }

    fn progress(&self) -> u64 {
        self.0.state.lock().core.progress()
    }

    fn waiting_for(&self) -> String {
        self.0.state.lock().core.waiting_for(&self.0.address)
    }
}
