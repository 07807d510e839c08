//! A fixed number of Python processes, each of which is replaced when it is lost.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream, unix::process::CommandExt},
    path::PathBuf,
    process::Command,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use forebay_plan::{Error, Result};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::{
    ForkServer, Python,
    process::{Child, Loss, Process},
};

/// The version of the frames and packets. `forebay._runner` refuses any other.
const PROTOCOL: &str = "3";
/// Importing a framework, loading a model or listing a data set can take minutes.
pub(super) const START_TIMEOUT: Duration = Duration::from_secs(600);
/// The pool is what runs in parallel, so libraries should not start threads for every core too.
const THREAD_LIMITS: [&str; 4] =
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"];

/// The digests of Python source files, by the names of their modules.
pub type ModuleDigests = HashMap<String, String>;

/// Where processes come from.
pub(super) enum Origin {
    /// Each is a new interpreter, which imports these modules and may use no others.
    Interpreter {
        path: PathBuf,
        modules: Vec<String>,
    },
    Trainer(Arc<ForkServer>),
}

/// A process's first frame, unless that is text which says why it cannot start.
#[derive(Deserialize)]
struct Ready {
    code: BTreeMap<String, ModuleDigests>,
}

pub(super) struct Pool {
    pub origin: Origin,
    /// The code that the first process found under each of its modules. Later ones must find the same.
    pub code: OnceLock<BTreeMap<String, ModuleDigests>>,
    /// Each is ready, or says why it could not be started.
    idle: Mutex<Vec<Result<Process>>>,
    /// Closed once the pool has stopped.
    idle_count: Semaphore,
    /// The sockets of all processes, idle or not.
    lines: Mutex<Vec<Weak<UnixStream>>>,
}

impl Origin {
    pub fn interpreter(Python { interpreter, modules }: Python) -> Self {
        let named = || Some(std::env::var_os("FOREBAY_PYTHON").filter(|v| !v.is_empty())?.into());
        let path = interpreter.or_else(named).unwrap_or_else(|| "python3".into());
        Self::Interpreter { path, modules }
    }

    fn start(&self, socket: UnixStream) -> io::Result<Child> {
        match self {
            Self::Trainer(server) => server.fork(&socket).map(Child::Forked),
            Self::Interpreter { path, modules } => {
                let mut command = Command::new(path);
                command.args(["-u", "-m", "forebay._runner", PROTOCOL]).args(modules);
                for name in THREAD_LIMITS {
                    if std::env::var_os(name).is_none() {
                        command.env(name, "1");
                    }
                }
                // Or each process would go through a set of strings in another order.
                if std::env::var_os("PYTHONHASHSEED").is_none() {
                    command.env("PYTHONHASHSEED", "0");
                }
                // In a group of its own, Ctrl-C does not end it while the worker drains.
                command.stdin(OwnedFd::from(socket)).process_group(0).spawn().map(Child::Spawned)
            }
        }
    }

    fn unusable(&self, why: &str) -> Error {
        match self {
            Self::Trainer(_) => Error::unavailable(format!(
                "cannot fork a Python process from the trainer: {why}; make a new loader, with \
                 fewer processes if memory is short"
            )),
            Self::Interpreter { path, .. } => Error::pipeline(format!(
                "cannot run {} for map: {why}; set FOREBAY_PYTHON to a Python that has the forebay \
                 package and your modules",
                path.display()
            )),
        }
    }
}

impl Pool {
    /// Starts `count` processes, and waits until they are ready.
    pub fn start(origin: Origin, count: usize) -> Result<Arc<Self>> {
        let pool = Self {
            origin,
            code: OnceLock::new(),
            idle: Mutex::default(),
            idle_count: Semaphore::new(0),
            lines: Mutex::default(),
        };
        // One alone first, so that a mistake is reported once.
        pool.give_back(Ok(pool.await_start(pool.spawn()?)?));
        for process in (1..count).map(|_| pool.spawn()).collect::<Result<Vec<_>>>()? {
            pool.give_back(Ok(pool.await_start(process)?));
        }
        Ok(Arc::new(pool))
    }

    /// An idle process, which the caller must give back or replace.
    pub async fn take(self: &Arc<Self>) -> Result<Process> {
        loop {
            self.idle_count.acquire().await.map_err(|_| stopped())?.forget();
            let process = self.idle.lock().pop().ok_or_else(stopped)?;
            let mut process = process.inspect_err(|_| self.replace())?;
            // One that was killed while idle must not be blamed on the next record.
            let Some(status) = process.exit_status() else { return Ok(process) };
            tracing::warn!("an idle Python process ended ({status}), so it was replaced");
            self.replace();
        }
    }

    pub fn give_back(&self, process: Result<Process>) {
        let mut idle = self.idle.lock();
        if !self.is_stopped() {
            idle.push(process);
            self.idle_count.add_permits(1);
        }
    }

    /// Starts a process to replace one that is gone, without waiting for it.
    pub fn replace(self: &Arc<Self>) {
        if self.is_stopped() {
            return;
        }
        let pool = Arc::clone(self);
        let start = move || pool.give_back(pool.spawn().and_then(|new| pool.await_start(new)));
        if let Err(error) = std::thread::Builder::new().name("forebay-python".into()).spawn(start) {
            self.give_back(Err(Error::unavailable(format!("cannot start a thread: {error}"))));
        }
    }

    /// Ends every process, even in the middle of a call.
    pub fn stop(&self) {
        self.idle_count.close();
        for line in self.lines.lock().iter().filter_map(Weak::upgrade) {
            let _ = line.shutdown(Shutdown::Both);
        }
        self.idle.lock().clear();
    }

    pub fn is_stopped(&self) -> bool {
        self.idle_count.is_closed()
    }

    fn spawn(&self) -> Result<Process> {
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let greeting = serde_json::to_vec(&self.code.get())?;
            Process::new(
                self.origin.start(theirs)?,
                ours,
                &greeting,
                Instant::now() + START_TIMEOUT,
            )
        };
        let process = spawn().map_err(|error: io::Error| {
            self.origin.unusable(&error.to_string()).caused_by(error)
        })?;
        let mut lines = self.lines.lock();
        lines.retain(|line| line.strong_count() > 0);
        lines.push(Arc::downgrade(&process.line));
        Ok(process)
    }

    fn await_start(&self, mut process: Process) -> Result<Process> {
        let frame = process.receive(Instant::now() + START_TIMEOUT).map_err(|loss| match loss {
            Loss::Hung => self.origin.unusable("it did not finish its imports in ten minutes"),
            Loss::Crashed(how) => self.origin.unusable(&format!("it ended at once ({how})")),
        })?;
        let Ok(Ready { code }) = serde_json::from_slice(&frame) else {
            let problem = String::from_utf8_lossy(&frame);
            // If the first process could start, other workers may well be able to do the job.
            let has_worked = self.code.get().is_some();
            return Err(if has_worked {
                Error::unavailable(problem)
            } else {
                Error::pipeline(problem)
            });
        };
        self.code.get_or_init(|| code);
        Ok(process)
    }
}

pub(super) fn stopped() -> Error {
    Error::unavailable("Python has been stopped")
}
