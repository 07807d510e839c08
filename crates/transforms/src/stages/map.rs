//! `map`: users' own Python. Whoever runs the program brings the [`Functions`].

use forebay_columns::{RowError, Table};
use forebay_plan::{Draws, Error, Plan, Result, Stage, stages};

use crate::op::{Context, Op, StageRef};

pub(super) fn plan(stages::Function { name: function, is_local }: stages::Function) -> Result<Op> {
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
    /// A later stage that keeps its results, such as `cache`, so that it must draw no random numbers.
    pub kept_by: Option<&'static str>,
    /// Whether it is a filter's, and gives true or false for each record.
    pub is_predicate: bool,
    /// Its stage's [id](forebay_plan::StagePlace::id), by which the trainer knows its callable.
    pub id: usize,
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
    pub(crate) fn new(stage: &stages::Map, plan: &Plan, index: usize, batched: bool) -> Self {
        let stages::Map { function, seed_globals, .. } = stage.clone();
        let later = &plan.stages()[index + 1..];
        let keeps_results = |stage: &&Stage| {
            matches!(stage, Stage::Cache(_) | Stage::Measure(_)) || stage.joins_records()
        };
        let kept_by = later.iter().find(keeps_results).map(Stage::kind);
        let is_predicate = matches!(later, [Stage::Measure(filter)] if filter.function().is_some());
        let (mut origin, id) = (StageRef::new(plan, index), plan.place(index).id);
        if is_predicate {
            origin.kind = stages::Filter::KIND;
        }
        Self { function, batched, seed_globals, kept_by, is_predicate, id, origin }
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
            Fault::Job(error) => error.in_stage(self.origin.number, self.origin.kind).into(),
        })
    }
}
