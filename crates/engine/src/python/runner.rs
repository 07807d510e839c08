//! Lends out interpreters that have imported a job's functions and made its data sets.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Bytes;
use forebay_columns::{
    Table,
    packet::{Packet, unpack},
};
use forebay_plan::{Error, Result, sources::DatasetOptions};
use forebay_transforms::{Map, Purpose};
use futures::channel::oneshot;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    ForkServer, Host, ModuleDigests, Python,
    pool::{Origin, Pool, START_TIMEOUT, stopped},
    process::{Loss, Process},
};

/// Python's own main thread has this much, and imports go deep.
const STACK_BYTES: usize = 8 << 20;

/// Where an engine's Python runs.
#[derive(Clone)]
pub struct Runner {
    backend: Backend,
    /// Jobs with the same function or data set share it for as long as one of them lasts.
    callables: Arc<Mutex<HashMap<Definition, Weak<Callable>>>>,
}

#[derive(Clone)]
enum Backend {
    Host { host: Arc<dyn Host>, prepared: Arc<Mutex<HashMap<u64, Option<u64>>>> },
    Processes(Arc<Pool>),
}

/// All that Python needs to find a function, or to make a data set.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Definition {
    name: String,
    /// As TOML, which unlike JSON has NaN and infinity.
    kwargs: String,
    is_dataset: bool,
    fields: Option<Vec<String>>,
    is_whole: bool,
    /// Where the trainer keeps it: a function's stage id, or a data set's branch.
    place: Option<usize>,
}

/// A function or a data set. Requests name it by its key.
#[derive(Serialize)]
pub(super) struct Callable {
    pub key: u64,
    #[serde(flatten)]
    definition: Definition,
}

#[derive(Serialize)]
struct PrepareRequest<'a> {
    prepare: &'a Callable,
    /// The keys that are still in use. With `None`, nothing is forgotten.
    keep: Option<Vec<u64>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum PrepareAnswer {
    /// With the length of a data set.
    Ready(Option<u64>),
    Pipeline(String),
    /// The code on disk is no longer what this worker started with.
    Changed(String),
}

impl Runner {
    /// The Python that this process is part of.
    pub fn host(host: Arc<dyn Host>) -> Self {
        Self::new(Backend::Host { host, prepared: Arc::default() })
    }

    /// Starts `count` interpreters, and blocks until they have imported the modules.
    pub fn spawn(python: Python, count: usize) -> Result<Self> {
        Ok(Self::new(Backend::Processes(Pool::start(Origin::interpreter(python), count)?)))
    }

    /// Starts `count` copies of the trainer. It blocks.
    pub fn fork(server: Arc<ForkServer>, count: usize) -> Result<Self> {
        Ok(Self::new(Backend::Processes(Pool::start(Origin::Trainer(server), count)?)))
    }

    fn new(backend: Backend) -> Self {
        Self { backend, callables: Arc::default() }
    }

    /// The code that it has found under each module that it was started with.
    pub fn code(&self) -> BTreeMap<String, ModuleDigests> {
        self.pool().and_then(|pool| pool.code.get().cloned()).unwrap_or_default()
    }

    /// Whether it may run functions of this module.
    pub fn allows(&self, module: &str) -> bool {
        self.allowed_modules().is_none_or(|modules| forebay_plan::allows_module(modules, module))
    }

    /// Makes the data set of the branch with this number, and asks for its length. It stays made
    /// until the second result is dropped.
    pub async fn dataset_len(
        &self,
        branch: usize,
        options: &DatasetOptions,
    ) -> Result<(u64, impl Send + 'static + use<>)> {
        let DatasetOptions { factory, fields, kwargs, is_whole, .. } = options.clone();
        let dataset = self.share(Definition {
            name: factory,
            kwargs: kwargs.to_string(),
            is_dataset: true,
            fields,
            is_whole,
            place: Some(branch),
        });
        let borrowed = self.borrow(vec![Arc::clone(&dataset)]).await;
        let len =
            borrowed.map_err(|error| error.context(DatasetOptions::KIND))?.length_of(&dataset);
        Ok((len.ok_or_else(malformed)?, dataset))
    }

    /// Ends its processes, even in the middle of a call.
    pub(crate) fn stop(&self) {
        if let Some(pool) = self.pool() {
            pool.stop();
        }
    }

    /// What `map`, of the branch with this number, calls.
    pub(super) fn callable(&self, branch: usize, map: &Map) -> Arc<Callable> {
        let (place, fields, is_whole) = match &map.purpose {
            Purpose::Map { id } | Purpose::Predicate { id } => (*id, None, false),
            Purpose::Dataset { fields, is_whole } => (branch, fields.clone(), *is_whole),
        };
        self.share(Definition {
            name: map.function.clone(),
            kwargs: map.kwargs.to_string(),
            is_dataset: map.is_dataset(),
            fields,
            is_whole,
            place: Some(place),
        })
    }

    /// Waits for an interpreter, and has it prepare those of `callables` that are new to it.
    pub(super) async fn borrow(&self, mut callables: Vec<Arc<Callable>>) -> Result<Borrowed> {
        let process = match self.pool() {
            Some(pool) => Some(pool.take().await?),
            None => None,
        };
        let mut borrowed = Borrowed { runner: self.clone(), process };
        callables.retain(|own| !borrowed.with_prepared(|prepared| prepared.contains_key(&own.key)));
        if callables.is_empty() {
            return Ok(borrowed);
        }
        // This may take minutes, which an engine's thread is not allowed.
        let (sender, receiver) = oneshot::channel();
        let prepare = move || {
            let prepared = callables.iter().try_for_each(|callable| borrowed.prepare(callable));
            let _ = sender.send(prepared.map(|()| borrowed));
        };
        let thread = std::thread::Builder::new().name("forebay-python".into());
        let started = thread.stack_size(STACK_BYTES).spawn(prepare);
        started.map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        receiver.await.map_err(|_| Error::internal("preparing a function crashed"))?
    }

    fn share(&self, mut definition: Definition) -> Arc<Callable> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        if self.allowed_modules().is_some() {
            definition.place = None;
        }
        let mut callables = self.callables.lock();
        if let Some(callable) = callables.get(&definition).and_then(Weak::upgrade) {
            return callable;
        }
        // The trainer's interpreter outlives its loaders, and must not collect entries for each.
        let key = match definition.place {
            Some(place) => 2 * place as u64 + u64::from(definition.is_dataset),
            None => NEXT_KEY.fetch_add(1, Relaxed),
        };
        let callable = Arc::new(Callable { key, definition: definition.clone() });
        callables.insert(definition, Arc::downgrade(&callable));
        callable
    }

    /// The keys of the callables in use, if those of others should be forgotten.
    fn keys_in_use(&self) -> Option<Vec<u64>> {
        self.allowed_modules()?;
        let mut callables = self.callables.lock();
        callables.retain(|_, callable| callable.strong_count() > 0);
        Some(callables.values().filter_map(Weak::upgrade).map(|callable| callable.key).collect())
    }

    fn pool(&self) -> Option<&Arc<Pool>> {
        match &self.backend {
            Backend::Host { .. } => None,
            Backend::Processes(pool) => Some(pool),
        }
    }

    /// `None` if it runs the trainer's own code.
    fn allowed_modules(&self) -> Option<&[String]> {
        match &self.pool()?.origin {
            Origin::Interpreter { modules, .. } => Some(modules),
            Origin::Trainer(_) => None,
        }
    }
}

/// An interpreter. Dropping this gives it back, or has it replaced if it was lost.
pub(super) struct Borrowed {
    runner: Runner,
    process: Option<Process>,
}

/// Why a request got no answer.
pub(super) enum Unanswered {
    /// The process is gone. It had got to `row`.
    Lost {
        loss: Loss,
        row: usize,
    },
    Failed(Error),
}

impl Borrowed {
    /// The length that a data set has here.
    pub fn length_of(&mut self, dataset: &Callable) -> Option<u64> {
        self.with_prepared(|prepared| *prepared.get(&dataset.key)?)
    }

    /// Sends a request. Only the trainer's interpreter keeps `progress` at the row in hand, and only
    /// a process can be held to the `deadline`.
    pub fn exchange(
        &mut self,
        request: &Packet,
        deadline: Instant,
        progress: &Arc<AtomicUsize>,
    ) -> Result<Bytes, Unanswered> {
        let pieces: Vec<_> = request.pieces().collect();
        let pool = match &self.runner.backend {
            Backend::Host { host, .. } => {
                return host.answer(&pieces, progress).map_err(Unanswered::Failed);
            }
            Backend::Processes(pool) => pool,
        };
        let mut process = self.process.take().ok_or_else(|| Unanswered::Failed(stopped()))?;
        match process.exchange(&pieces, deadline) {
            Ok(answer) => {
                self.process = Some(process);
                Ok(answer)
            }
            Err(_) if pool.is_stopped() => Err(Unanswered::Failed(stopped())),
            Err(loss) => Err(Unanswered::Lost { loss, row: process.row_in_hand() }),
        }
    }

    fn prepare(&mut self, callable: &Callable) -> Result<()> {
        let keep = self.runner.keys_in_use();
        if let Some(keep) = &keep {
            self.with_prepared(|prepared| prepared.retain(|key, _| keep.contains(key)));
        }
        let (request, no_rows) = (PrepareRequest { prepare: callable, keep }, Table::default());
        let deadline = Instant::now() + START_TIMEOUT;
        let answer = self.exchange(&Packet::new(request, &no_rows), deadline, &Arc::default());
        let answer = answer.map_err(|unanswered| preparing_error(callable, unanswered))?;
        match unpack(&answer).ok_or_else(malformed)?.0 {
            PrepareAnswer::Ready(len) => {
                self.with_prepared(|prepared| prepared.insert(callable.key, len));
                Ok(())
            }
            PrepareAnswer::Pipeline(message) => Err(Error::pipeline(message)),
            PrepareAnswer::Changed(message) => Err(Error::unavailable(message)),
        }
    }

    fn with_prepared<T>(&mut self, action: impl FnOnce(&mut HashMap<u64, Option<u64>>) -> T) -> T {
        match (&self.runner.backend, &mut self.process) {
            (Backend::Host { prepared, .. }, _) => action(&mut prepared.lock()),
            (_, Some(process)) => action(&mut process.prepared),
            (_, None) => action(&mut HashMap::new()),
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        match (self.runner.pool(), self.process.take()) {
            (Some(pool), Some(process)) => pool.give_back(Ok(process)),
            (Some(pool), None) => pool.replace(),
            (None, _) => {}
        }
    }
}

fn preparing_error(callable: &Callable, unanswered: Unanswered) -> Error {
    let name = &callable.definition.name;
    match unanswered {
        Unanswered::Failed(error) => error,
        Unanswered::Lost { loss: Loss::Hung, .. } => {
            Error::pipeline(format!("{name} was not ready after {START_TIMEOUT:?}"))
        }
        Unanswered::Lost { loss: Loss::Crashed(how), .. } => {
            Error::pipeline(format!("getting {name} ready crashed its Python process ({how})"))
        }
    }
}

pub(super) fn malformed() -> Error {
    Error::internal("Python's answer is malformed")
}
