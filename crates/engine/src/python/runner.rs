//! Calls users' functions, in this process or in a pool of others. `forebay/_map.py` answers.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_columns::{
    RowError, Table,
    packet::{Packet, unpack},
};
use forebay_plan::{Error, Result};
use forebay_transforms::{Fault, Functions, Map};
use serde::{Deserialize, Serialize};

use super::{
    Python,
    process::{Loss, Process, Processes},
};

/// The share of the stage timeout after which a process is ended. That leaves the thread that waits
/// for the process time to report this, before it counts as stuck itself.
const TIMEOUT_SHARE: f32 = 0.75;

/// The Python that this process runs in, as the Python package provides it.
pub trait Host: Send + Sync {
    /// Passes a request, given in pieces, to `forebay._map`. `progress` gets the row in hand.
    fn answer(&self, request: &[&[u8]], progress: &Arc<AtomicUsize>) -> Result<Bytes>;
}

/// Where an engine's functions run.
#[derive(Clone)]
pub(crate) enum Runner {
    Host(Arc<dyn Host>),
    Processes(Arc<Processes>),
}

#[derive(Serialize)]
struct CallRequest<'a> {
    function: &'a str,
    stage: usize,
    batched: bool,
    seed_globals: bool,
    kept_by: Option<&'a str>,
    is_predicate: bool,
    seeds: &'a [u64],
    timeout: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Done,
    /// The function failed on one row.
    Record {
        row: usize,
        message: String,
        frames: Vec<String>,
    },
    /// It cannot be used as it is.
    Pipeline(String),
}

impl Runner {
    pub fn start(python: Python, count: usize) -> Result<Self> {
        Processes::start(python, count).map(Self::Processes)
    }

    /// Whether it may run functions of this module.
    pub fn allows(&self, module: &str) -> bool {
        match self {
            Self::Host(_) => true,
            Self::Processes(pool) => forebay_plan::allows_module(&pool.modules, module),
        }
    }

    /// Waits for an interpreter, which only takes time while one is being replaced.
    pub async fn borrow_interpreter<'a>(
        &'a self,
        timeout: Duration,
        progress: &'a Arc<AtomicUsize>,
    ) -> Result<Interpreter<'a>> {
        let process = match self {
            Self::Host(_) => None,
            Self::Processes(pool) => Some(pool.take().await?),
        };
        Ok(Interpreter {
            runner: self,
            progress,
            process: RefCell::new(process),
            timeout,
            deadline: Instant::now() + timeout.mul_f32(TIMEOUT_SHARE),
            failure: Cell::new(None),
        })
    }
}

/// How a call of a function failed.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum CallFailure {
    /// It raised an exception, or returned something unusable.
    Raised {
        /// The files and lines of its traceback.
        frames: Vec<String>,
    },
    /// Its process died.
    Crashed,
    /// Its process was ended for taking too long.
    TimedOut,
}

/// An interpreter, for one attempt at a part or a batch.
pub(crate) struct Interpreter<'a> {
    runner: &'a Runner,
    /// The row in hand.
    progress: &'a Arc<AtomicUsize>,
    process: RefCell<Option<Process>>,
    timeout: Duration,
    deadline: Instant,
    failure: Cell<Option<CallFailure>>,
}

impl Interpreter<'_> {
    /// How its last call failed, if it did.
    pub fn take_failure(&self) -> Option<CallFailure> {
        self.failure.take()
    }

    fn exchange(&self, map: &Map, request: &Packet) -> Result<Bytes, Fault> {
        let progress = self.progress;
        progress.store(0, Relaxed);
        if let Runner::Host(host) = self.runner {
            return Ok(host.answer(&request.pieces().collect::<Vec<_>>(), progress)?);
        }
        let mut process = self.process.take().ok_or_else(|| Error::internal("Python is gone"))?;
        let (failure, problem) = match process.exchange(request, self.deadline, progress) {
            Ok(answer) => {
                self.process.replace(Some(process));
                return Ok(answer);
            }
            Err(Loss::Crashed(how)) => {
                (CallFailure::Crashed, format!("crashed its Python process ({how})"))
            }
            Err(Loss::Hung) => {
                let time = self.timeout.mul_f32(TIMEOUT_SHARE);
                let remedy = "if it is only slow, raise the worker's --stage-timeout";
                (CallFailure::TimedOut, format!("did not finish in {time:.1?} ({remedy})"))
            }
        };
        self.failure.set(Some(failure));
        let message = format!("{} {problem}, so the process was replaced", map.function);
        tracing::warn!("{message}");
        Err(RowError::new(progress.load(Relaxed), message).into())
    }
}

impl Functions for Interpreter<'_> {
    fn call(&self, map: &Map, table: Table, seeds: &[u64]) -> Result<Table, Fault> {
        let &Map { ref function, batched, seed_globals, kept_by, is_predicate, id: stage, .. } =
            map;
        let timeout = self.timeout.as_secs_f64();
        let request = CallRequest {
            function,
            stage,
            batched,
            seed_globals,
            kept_by,
            is_predicate,
            seeds,
            timeout,
        };
        let answer = self.exchange(map, &Packet::new(request, &table))?;
        match unpack(&answer) {
            Some((Answer::Done, made)) if batched || made.rows == table.rows => Ok(made),
            Some((Answer::Record { row, message, frames }, _)) => {
                self.failure.set(Some(CallFailure::Raised { frames }));
                Err(RowError::new(row, message).into())
            }
            Some((Answer::Pipeline(message), _)) => Err(Error::pipeline(message).into()),
            _ => Err(Error::internal("Python's answer is malformed").into()),
        }
    }
}

impl Drop for Interpreter<'_> {
    fn drop(&mut self) {
        if let Runner::Processes(pool) = self.runner {
            match self.process.take() {
                Some(process) => pool.give_back(Ok(process)),
                None => pool.replace(),
            }
        }
    }
}
