//! `map` and `from_dataset`: users' own Python. Whoever runs the program brings the [`Functions`].

use forebay_columns::{Dense, RowError, Table};
use forebay_plan::{
    Args, Draws, Error, Plan, Result, Stage, StageKey, sources::DatasetOptions, stages,
};

use crate::{
    context::{Context, StageRef},
    op::Op,
};

pub(crate) fn plan(
    stages::Function { name: function, is_local, .. }: stages::Function,
) -> Result<Op> {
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

/// One call of users' Python for each record or batch.
#[derive(Clone, Debug)]
pub struct Map {
    /// The function, as `module:function` if it can be imported.
    pub function: String,
    /// Its other arguments.
    pub kwargs: Args,
    /// What it is called for.
    pub purpose: Purpose,
    /// Whether it gets whole batches.
    pub batched: bool,
    /// Whether the global generators are seeded for it.
    pub seed_globals: bool,
    /// A later stage that keeps its results, such as `cache`, so that they must be repeatable.
    pub kept_by: Option<&'static str>,
    pub(crate) origin: StageRef,
}

/// Why Python is called. The trainer knows a stage's callable by the stage's
/// [id](forebay_plan::StagePlace::id).
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Purpose {
    /// To change records.
    Map { id: usize },
    /// To give true or false for each record.
    Predicate { id: usize },
    /// To look records up in the data set that the function makes. It gets their indices.
    Dataset { fields: Option<Vec<String>>, is_whole: bool },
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

/// Runs users' Python.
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
        let stages::Map { function, kwargs, seed_globals, .. } = stage.clone();
        let later = &plan.stages()[index + 1..];
        let kept_by =
            later.iter().find(|stage| keeps_records(stage) || matches!(stage, Stage::Measure(_)));
        let (mut origin, id) = (StageRef::new(plan, index), plan.place(index).id);
        let mut purpose = Purpose::Map { id };
        if matches!(later, [Stage::Measure(filter)] if filter.function().is_some()) {
            (purpose, origin.kind) = (Purpose::Predicate { id }, stages::Filter::KIND);
        }
        let kept_by = kept_by.map(Stage::kind);
        Self { function, kwargs, purpose, batched, seed_globals, kept_by, origin }
    }

    /// The look-up that begins a plan whose source is this data set. Its augmentation cannot be moved
    /// after a filter, so measuring demands only that the measured values are repeatable.
    pub(crate) fn of_dataset(options: &DatasetOptions, plan: &Plan) -> Self {
        let DatasetOptions { factory, fields, kwargs, is_whole, .. } = options.clone();
        let (kind, index) = (DatasetOptions::KIND, plan.stages().len() + 1);
        Self {
            function: factory,
            kwargs,
            purpose: Purpose::Dataset { fields, is_whole },
            batched: false,
            seed_globals: true,
            kept_by: plan.stages().iter().find(|stage| keeps_records(stage)).map(Stage::kind),
            origin: StageRef { index, number: 0, kind, key: StageKey::new(kind, 0) },
        }
    }

    /// Whether it looks records up in a data set.
    pub fn is_dataset(&self) -> bool {
        matches!(self.purpose, Purpose::Dataset { .. })
    }

    /// The index of its timer.
    pub(crate) fn stage(&self) -> usize {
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
        if self.is_dataset() {
            let indices: Vec<_> = context.records.iter().map(|record| record.stored).collect();
            let mut table = Table::new(indices.len());
            table.set("index", Dense::copy_of(&indices));
            return functions.call(self, table, &seeds).map_err(|fault| match fault {
                Fault::Job(error) => error.context(self.origin.kind).into(),
                fault => fault,
            });
        }
        functions.call(self, table, &seeds).map_err(|fault| match fault {
            Fault::Row(error) => self.origin.annotate(error).into(),
            Fault::Job(error) => error.in_stage(self.origin.number, self.origin.kind).into(),
        })
    }
}

fn keeps_records(stage: &Stage) -> bool {
    matches!(stage, Stage::Cache(_) | Stage::WriteShards(_)) || stage.joins_records()
}
