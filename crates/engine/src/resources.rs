//! What one job's work needs of its engine and its process.

use std::{sync::Arc, time::Duration};

use forebay_columns::Table;
use forebay_compile::BranchPlan;
use forebay_formats::IndexSource;
use forebay_plan::{Error, Result, stages::Function};
use forebay_storage::Storage;

use crate::{
    cache::MemoryCaches, engine::Engine, meter::Meter, peers::Peers, python::Runner,
    stages::StageRunner, task::JobContext, unpack::Unpacker,
};

/// Where a job's records are.
#[derive(Clone)]
pub struct JobData {
    /// What reads its files.
    pub storage: Storage,
    /// Where their indexes and measurements come from.
    pub indexes: Arc<dyn IndexSource>,
    /// The other workers, if this process is one.
    pub peers: Option<Arc<dyn Peers>>,
    /// The table of each branch that is a `from_arrays`, by the branch's number.
    pub tables: std::collections::BTreeMap<usize, Arc<Table>>,
}

pub(crate) struct JobResources {
    pub data: JobData,
    pub context: Arc<JobContext>,
    pub unpacker: Arc<Unpacker>,
    pub caches: Arc<MemoryCaches>,
    pub threads: usize,
    python: Option<Runner>,
    timeout: Duration,
}

impl JobResources {
    /// Refuses a job with `functions` that the engine may not run. The dispatcher is not trusted to
    /// have checked their modules.
    pub fn new<'a>(
        engine: &Engine,
        data: JobData,
        functions: impl Iterator<Item = Function<'a>>,
    ) -> Result<Arc<Self>> {
        let python = engine.python.get();
        for function in functions {
            let module = function.module().unwrap_or(function.name);
            if !python.is_some_and(|python| python.allows(module)) {
                return Err(Error::access(format!(
                    "this process may not run Python from {module}; name it in the worker's \
                     --allow-python"
                )));
            }
        }
        let threads = engine.resources().threads;
        let context = Arc::new(JobContext {
            threads: Arc::clone(&engine.threads),
            lane: Arc::default(),
            side_lane: Arc::default(),
            memory: Arc::clone(engine.memory()),
            meter: Meter::new(threads),
        });
        let (unpacker, timeout) = (Arc::clone(&engine.unpacker), engine.resources().stage_timeout);
        let (caches, python) = (Arc::clone(&engine.caches), python.cloned());
        Ok(Arc::new(Self { data, context, unpacker, caches, threads, python, timeout }))
    }

    /// What runs a branch's stages, with draws from this `seed`.
    pub fn stages(&self, branch: &Arc<BranchPlan>, seed: u64) -> StageRunner {
        let python = self.python.clone().filter(|_| branch.program.maps().next().is_some());
        StageRunner { branch: Arc::clone(branch), seed, python, timeout: self.timeout }
    }

    /// The error for a task that has held its thread past the timeout.
    pub fn stuck_error(&self) -> Error {
        Error::data(format!(
            "a stage did not finish in {:?}, so its thread was given up; remove the record, or \
             raise the worker's --stage-timeout or the embedded loader's timeout",
            self.timeout
        ))
    }
}
