//! `map`: users' own Python. Whoever runs the program brings the [`Functions`].

use forebay_columns::{RowError, Table};
use forebay_plan::{Draws, Error, Result, Stage};
use serde::Deserialize;

use crate::{
    op::{Context, Op, Origin},
    scope::Scope,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Args {
    #[serde(rename = "fn")]
    function: String,
    /// The function has no importable name, so only the trainer has it.
    #[serde(default)]
    local: bool,
    /// The function is known to take `rng`.
    #[serde(default)]
    rng: bool,
    seed_globals: Option<bool>,
}

pub(super) fn plan(stage: &Stage, _: &mut Scope) -> Result<Op> {
    let Args { function, local, .. } = stage.args()?;
    let is_name = |name: &str| {
        name.starts_with(|c: char| !c.is_numeric())
            && !name.starts_with("__")
            && name.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    let is_importable = |(module, name): (&str, _)| module.split('.').all(is_name) && is_name(name);
    if !local && !function.split_once(':').is_some_and(is_importable) {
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
    pub(crate) takes_rng: bool,
    pub(crate) origin: Origin,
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
    pub(crate) fn new(stage: &Stage, origin: Origin, batched: bool, cached: bool) -> Result<Self> {
        let Args { function, rng, seed_globals, .. } = stage.args()?;
        let seed_globals = seed_globals.unwrap_or(true);
        Ok(Self { function, batched, seed_globals, cached, takes_rng: rng, origin })
    }

    /// Its place in the pipeline, from 0.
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
            Fault::Row(error) => self.origin.blame(error).into(),
            Fault::Job(error) => {
                error.context(format_args!("map (stage {})", self.stage() + 1)).into()
            }
        })
    }
}
