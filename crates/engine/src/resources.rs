//! What one job's work needs of its engine and its process.

use std::{sync::Arc, time::Duration};

use forebay_columns::Table;
use forebay_compile::BranchPlan;
use forebay_formats::IndexSource;
use forebay_plan::{Error, Result, stages::Function};
use forebay_storage::{Allow, Storage};

use crate::{
    cache::MemoryCaches,
    engine::Engine,
    files::FileLoader,
    meter::Meter,
    peers::Peers,
    python::{BranchPython, Runner, Warnings},
    stages::StageRunner,
    task::JobContext,
    threads::Lane,
    unpack::Unpacker,
};

/// Where a job's records are.
#[derive(Clone)]
pub struct JobData {
    /// What reads its files.
    pub storage: Storage,
    /// Where the files that records name may lie.
    pub allow: Allow,
    /// Whose share of the threads it uses, and whose caches. It is empty unless a service has teams.
    pub team: String,
    /// Where indexes and measurements come from.
    pub indexes: Arc<dyn IndexSource>,
    /// The other workers, if this process is one.
    pub peers: Option<Arc<dyn Peers>>,
    /// The table of each branch that is a `from_arrays`, by the branch's number.
    pub tables: std::collections::BTreeMap<usize, Arc<Table>>,
}

impl JobData {
    /// A branch's stored records, unless they are in files. Those of a data set have no fields
    /// until its program looks them up.
    pub(crate) fn table_of(&self, branch: &BranchPlan) -> Option<Arc<Table>> {
        match branch.plan.source().dataset() {
            Some(_) => Some(Arc::new(Table::new(branch.view.stored.len() as usize))),
            None => self.tables.get(&branch.number).cloned(),
        }
    }
}

pub(crate) struct JobResources {
    pub data: JobData,
    pub context: Arc<JobContext>,
    pub unpacker: Arc<Unpacker>,
    pub caches: Arc<MemoryCaches>,
    pub threads: usize,
    pub warnings: Arc<Warnings>,
    python: Option<Runner>,
    files: Arc<FileLoader>,
    timeout: Duration,
}

impl JobResources {
    /// Refuses a job with `functions` that the engine may not run.
    pub fn new<'a>(
        engine: &Engine,
        data: JobData,
        functions: impl Iterator<Item = Function<'a>>,
    ) -> Result<Arc<Self>> {
        let mut python = None;
        for function in functions {
            python = Some(engine.python_for(function)?.clone());
        }
        let threads = engine.resources().threads;
        let context = Arc::new(JobContext {
            threads: Arc::clone(&engine.threads),
            lane: Lane::of_team(&data.team),
            side_lane: Arc::default(),
            memory: Arc::clone(engine.memory()),
            meter: Meter::new(threads),
        });
        let (unpacker, timeout) = (Arc::clone(&engine.unpacker), engine.resources().stage_timeout);
        let (caches, warnings) = (Arc::clone(&engine.caches), Arc::default());
        let files = Arc::new(FileLoader::new(data.storage.clone(), data.allow.clone()));
        Ok(Arc::new(Self {
            data,
            context,
            unpacker,
            caches,
            threads,
            warnings,
            python,
            files,
            timeout,
        }))
    }

    /// What runs a branch's stages, with draws from this `seed`.
    pub fn stages(&self, branch: &Arc<BranchPlan>, seed: u64) -> StageRunner {
        let python = self.python.as_ref();
        let python = python.and_then(|runner| BranchPython::new(runner, branch, &self.warnings));
        StageRunner {
            branch: Arc::clone(branch),
            seed,
            python: python.map(Arc::new),
            files: Arc::clone(&self.files),
            timeout: self.timeout,
        }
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
