//! `map`: users' own Python. Whoever runs the program brings the [`Functions`].

use forebay_columns::{RowError, Table};
use forebay_plan::{Draws, Error, Result, stages};

use crate::op::{Context, Op, StageRef};

pub(super) fn plan(stage: stages::Map) -> Result<Op> {
    let stages::Map { function, is_local, .. } = stage;
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_numeric())
            && !name.starts_with("__")
            && name.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let is_importable = |(module, name): (&str, _)| module.split('.').all(is_name) && is_name(name);
    if !is_local && !function.split_once(':').is_some_and(is_importable) {
        return Err(Error::pipeline(format!(
            "{function:?} is not of the form \"module:function\"; name a function at the top level \
             of an importable module"
        )));
    }
    Ok(Op::Nothing)
}

/// One `map` stage.
#[derive(Clone, Debug)]
pub struct Map {
    /// The function, as `module:function` if it can be imported.
    pub function: String,
    /// Whether it gets whole batches.
    pub batched: bool,
    /// Whether Python's and NumPy's global generators are seeded for it.
    pub seed_globals: bool,
    /// Whether a `cache` follows, so that it must draw no random numbers.
    pub cached: bool,
    pub(crate) origin: StageRef,
}

/// Why stages gave no result.
#[derive(Debug)]
pub enum Fault {
    /// One record is bad.
    Row(RowError),
    /// No record is to blame, so skipping would not help.
    Job(Error),
}

impl From<RowError> for Fault {
    fn from(error: RowError) -> Self {
        Self::Row(error)
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Job(error)
    }
}

/// Runs the functions of `map` stages.
pub trait Functions {
    /// Calls the function on each row with its seed, or with one seed on the whole batch.
    fn call(&self, map: &Map, table: Table, seeds: &[u64]) -> Result<Table, Fault>;
}

/// No Python at all.
impl Functions for () {
    fn call(&self, _: &Map, _: Table, _: &[u64]) -> Result<Table, Fault> {
        Err(Error::pipeline("this process runs no Python").into())
    }
}

impl Map {
    pub(crate) fn new(stage: &stages::Map, origin: StageRef, batched: bool, cached: bool) -> Self {
        let stages::Map { function, seed_globals, .. } = stage.clone();
        Self { function, batched, seed_globals, cached, origin }
    }

    /// Its index in the pipeline.
    pub fn stage(&self) -> usize {
        self.origin.index
    }

    pub(crate) fn run(
        &self,
        table: Table,
        context: &Context,
        functions: &dyn Functions,
    ) -> Result<Table, Fault> {
        let seeds =
            (0..context.records.len()).map(|row| context.draws(self.origin.key, row).bits());
        let seeds = match self.batched {
            true => vec![seeds.fold(0, |all, seed| Draws::new(all ^ seed).bits())],
            false => seeds.collect(),
        };
        functions.call(self, table, &seeds).map_err(|fault| match fault {
            Fault::Row(error) => self.origin.annotate(error).into(),
            Fault::Job(error) => error.in_stage(self.origin.index, self.origin.kind).into(),
        })
    }
}
