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
use forebay_columns::{RowError, Table};
use forebay_plan::{Error, Result};
use forebay_transforms::{Fault, Functions, Map};
use serde::{Deserialize, Serialize};

use super::{
    Python,
    process::{Loss, Process, Processes},
};
use crate::packet::{Packet, unpack};

/// The share of the stage timeout after which a process is ended. The rest lets the thread that
/// waits for it report that before it is given up itself.
const PATIENCE: f32 = 0.75;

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
struct Request<'a> {
    function: &'a str,
    stage: usize,
    batched: bool,
    seed_globals: bool,
    cached: bool,
    seeds: &'a [u64],
    timeout: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Done,
    /// The function failed on this row.
    Record(usize, String),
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
    pub async fn lease<'a>(
        &'a self,
        timeout: Duration,
        progress: &'a Arc<AtomicUsize>,
    ) -> Result<Lease<'a>> {
        let process = match self {
            Self::Host(_) => None,
            Self::Processes(pool) => Some(pool.take().await?),
        };
        Ok(Lease {
            runner: self,
            progress,
            process: RefCell::new(process),
            timeout,
            deadline: Instant::now() + timeout.mul_f32(PATIENCE),
            outcome: Cell::new(Outcome::Sound),
        })
    }
}

/// What became of a lease's interpreter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Sound,
    Crashed,
    Hung,
}

/// An interpreter, for one attempt at a part or a batch.
pub(crate) struct Lease<'a> {
    runner: &'a Runner,
    /// The row in hand.
    progress: &'a Arc<AtomicUsize>,
    process: RefCell<Option<Process>>,
    timeout: Duration,
    deadline: Instant,
    pub outcome: Cell<Outcome>,
}

impl Lease<'_> {
    fn exchange(&self, map: &Map, request: &Packet) -> Result<Bytes, Fault> {
        let progress = self.progress;
        progress.store(0, Relaxed);
        if let Runner::Host(host) = self.runner {
            return Ok(host.answer(&request.pieces().collect::<Vec<_>>(), progress)?);
        }
        let mut process = self.process.take().ok_or_else(|| Error::internal("Python is gone"))?;
        let (outcome, problem) = match process.exchange(request, self.deadline, progress) {
            Ok(answer) => {
                self.process.replace(Some(process));
                return Ok(answer);
            }
            Err(Loss::Crashed(how)) => {
                (Outcome::Crashed, format!("crashed its Python process ({how})"))
            }
            Err(Loss::Hung) => {
                let time = self.timeout.mul_f32(PATIENCE);
                let remedy = "if it is only slow, raise the worker's --stage-timeout";
                (Outcome::Hung, format!("did not finish in {time:.1?} ({remedy})"))
            }
        };
        self.outcome.set(outcome);
        let message = format!("{} {problem}, so the process was replaced", map.function);
        tracing::warn!("{message}");
        Err(RowError::new(progress.load(Relaxed), message).into())
    }
}

impl Functions for Lease<'_> {
    fn call(&self, map: &Map, table: Table, seeds: &[u64]) -> Result<Table, Fault> {
        let &Map { ref function, batched, seed_globals, cached, .. } = map;
        let (stage, timeout) = (map.stage(), self.timeout.as_secs_f64());
        let request = Request { function, stage, batched, seed_globals, cached, seeds, timeout };
        let answer = self.exchange(map, &Packet::new(request, &table))?;
        match unpack(&answer) {
            Some((Answer::Done, made)) if batched || made.rows == table.rows => Ok(made),
            Some((Answer::Record(row, message), _)) => Err(RowError::new(row, message).into()),
            Some((Answer::Pipeline(message), _)) => Err(Error::pipeline(message).into()),
            _ => Err(Error::internal("Python's answer is malformed").into()),
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Runner::Processes(pool) = self.runner {
            match self.process.take() {
                Some(process) => pool.give_back(Ok(process)),
                None => pool.replace(),
            }
        }
    }
}
