//! Calls one branch's functions and its data set.

use std::{
    cell::{Cell, RefCell},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_columns::{
    RowError, Table,
    packet::{Packet, unpack},
};
use forebay_compile::BranchPlan;
use forebay_plan::{Error, Result};
use forebay_transforms::{Fault, Functions, Map, Purpose};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Runner,
    process::Loss,
    runner::{Borrowed, Callable, Unanswered, malformed},
};

/// The share of the stage timeout after which a process is ended. That leaves the thread that waits
/// for the process time to report this, before it counts as stuck itself.
const TIMEOUT_SHARE: f32 = 0.75;
/// The row in hand while a data set looks up several at once.
const UNKNOWN_ROW: usize = usize::MAX;
const MAX_WARNINGS: usize = 16;

#[derive(Serialize)]
struct CallRequest<'a> {
    call: u64,
    batched: bool,
    seed_globals: bool,
    kept_by: Option<&'a str>,
    is_predicate: bool,
    seeds: &'a [u64],
    /// How often the job has called it before, which decides the calls that are checked.
    earlier_calls: u64,
    /// Whether a data set must not be asked for several records at once.
    one_by_one: bool,
    timeout: f64,
    witness: Option<&'a Witness>,
}

/// A record that one process has looked up, for the others to compare their data set with.
#[derive(Serialize, Deserialize)]
struct Witness {
    index: u64,
    seed: u64,
    digest: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum CallAnswer {
    /// With a warning, if the function has proved not to be repeatable.
    Done { warning: Option<String>, witness: Option<Witness> },
    /// It has imported a library, whose generator was not seeded in time.
    Again,
    /// It failed on one row.
    Record { row: usize, message: String, frames: Vec<String> },
    /// It cannot be used as it is.
    Pipeline(String),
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

/// What Python has said about a job's functions, each thing once.
#[derive(Default)]
pub(crate) struct Warnings(Mutex<Vec<String>>);

impl Warnings {
    pub fn all(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    fn add(&self, warning: String) {
        let mut all = self.0.lock();
        if all.len() < MAX_WARNINGS && !all.contains(&warning) {
            all.push(warning);
        }
    }
}

/// The Python of one branch.
pub(crate) struct BranchPython {
    runner: Runner,
    functions: Vec<Function>,
    stored_records: u64,
    /// Set once a process has been lost on several records at once, so that the bad one can be found.
    is_careful: AtomicBool,
    warnings: Arc<Warnings>,
}

struct Function {
    map: Map,
    callable: Arc<Callable>,
    calls: AtomicU64,
    witness: OnceLock<Witness>,
    /// Why it cannot be used. Later calls are checked less often, so a retry might not find out again.
    refusal: OnceLock<String>,
}

impl BranchPython {
    /// `None` if the branch calls no Python.
    pub fn new(runner: &Runner, branch: &BranchPlan, warnings: &Arc<Warnings>) -> Option<Self> {
        let function = |map: &Map| Function {
            map: map.clone(),
            callable: runner.callable(branch.number, map),
            calls: AtomicU64::new(0),
            refusal: OnceLock::new(),
            witness: OnceLock::new(),
        };
        let functions: Vec<_> = branch.program.maps().map(function).collect();
        (!functions.is_empty()).then(|| Self {
            runner: runner.clone(),
            functions,
            stored_records: branch.view.stored.len(),
            is_careful: AtomicBool::new(false),
            warnings: Arc::clone(warnings),
        })
    }

    /// The calls that have been begun so far.
    pub fn calls(&self) -> u64 {
        self.functions.iter().map(|own| own.calls.load(Relaxed)).sum()
    }

    /// Waits for an interpreter that is ready for all the branch's calls.
    pub async fn borrow<'a>(
        &'a self,
        timeout: Duration,
        progress: &'a Arc<AtomicUsize>,
    ) -> Result<Interpreter<'a>> {
        let callables = self.functions.iter().map(|own| Arc::clone(&own.callable)).collect();
        let mut borrowed = self.runner.borrow(callables).await?;
        let (first, expected) = (&self.functions[0], self.stored_records);
        if let Some(len) = borrowed.length_of(&first.callable).filter(|&len| len != expected) {
            return Err(Error::data(format!(
                "from_dataset: {} has {len} records in one process, but had {expected} when the \
                 job began; every process must see the same data, unchanged",
                first.map.function
            )));
        }
        Ok(Interpreter {
            python: self,
            borrowed: RefCell::new(borrowed),
            progress,
            timeout,
            deadline: Instant::now() + timeout.mul_f32(TIMEOUT_SHARE),
            failure: Cell::new(None),
        })
    }
}

/// An interpreter, for one attempt at a part or a batch.
pub(crate) struct Interpreter<'a> {
    python: &'a BranchPython,
    borrowed: RefCell<Borrowed>,
    /// The row in hand.
    progress: &'a Arc<AtomicUsize>,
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
        self.progress.store(0, Relaxed);
        let answer = self.borrowed.borrow_mut().exchange(request, self.deadline, self.progress);
        let (loss, row) = match answer {
            Ok(answer) => return Ok(answer),
            Err(Unanswered::Failed(error)) => return Err(error.into()),
            Err(Unanswered::Lost { loss, row }) => (loss, row),
        };
        let (mut failure, problem) = match loss {
            Loss::Crashed(how) => {
                (CallFailure::Crashed, format!("crashed its Python process ({how})"))
            }
            Loss::Hung => {
                let time = self.timeout.mul_f32(TIMEOUT_SHARE);
                let remedy = "if it is only slow, raise the worker's --stage-timeout or the \
                              embedded loader's timeout";
                (CallFailure::TimedOut, format!("did not finish in {time:.1?} ({remedy})"))
            }
        };
        if row == UNKNOWN_ROW {
            // No record can be blamed yet, and a first crash is tried again.
            self.python.is_careful.store(true, Relaxed);
            failure = CallFailure::Crashed;
        }
        self.failure.set(Some(failure));
        let message = format!("{} {problem}, so the process was replaced", map.function);
        tracing::warn!("{message}");
        Err(RowError::new(row, message).into())
    }
}

impl Functions for Interpreter<'_> {
    fn call(&self, map: &Map, table: Table, seeds: &[u64]) -> Result<Table, Fault> {
        let function = self.python.functions.iter().find(|own| own.map.purpose == map.purpose);
        let function = function.ok_or_else(|| Error::internal("the function is unknown"))?;
        if let Some(refusal) = function.refusal.get() {
            return Err(Error::pipeline(refusal).into());
        }
        let request = CallRequest {
            call: function.callable.key,
            batched: map.batched,
            seed_globals: map.seed_globals,
            kept_by: map.kept_by,
            is_predicate: matches!(map.purpose, Purpose::Predicate { .. }),
            seeds,
            earlier_calls: function.calls.fetch_add(seeds.len() as u64, Relaxed),
            one_by_one: self.python.is_careful.load(Relaxed),
            timeout: self.timeout.as_secs_f64(),
            witness: function.witness.get(),
        };
        let request = Packet::new(request, &table);
        let mut answer = unpack(&self.exchange(map, &request)?);
        while matches!(answer, Some((CallAnswer::Again, _))) {
            answer = unpack(&self.exchange(map, &request)?);
        }
        match answer {
            Some((CallAnswer::Done { warning, witness }, made))
                if map.batched || made.rows == table.rows =>
            {
                if let Some(witness) = witness {
                    function.witness.get_or_init(|| witness);
                }
                if let Some(warning) = warning {
                    self.python.warnings.add(warning);
                }
                Ok(made)
            }
            Some((CallAnswer::Record { row, message, frames }, _)) => {
                self.failure.set(Some(CallFailure::Raised { frames }));
                Err(RowError::new(row, message).into())
            }
            Some((CallAnswer::Pipeline(message), _)) => {
                Err(Error::pipeline(function.refusal.get_or_init(|| message)).into())
            }
            _ => Err(malformed().into()),
        }
    }
}
