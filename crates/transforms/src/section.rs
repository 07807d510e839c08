//! The stages between two points that the planner cannot see across.
//!
//! Nothing is known of what a `map` returns, nor of the dtype of an unchanged image. So the stages
//! after those are checked and planned when their records arrive.

use std::{ops::Range, sync::Arc};

use forebay_columns::{Column, RowError, Table, Values};
use forebay_plan::{Error, Field, Plan, Result, Schema, Shape};
use parking_lot::Mutex;

use crate::{
    Load,
    batch::Batcher,
    checker::{self, End},
    context::{Context, Live, Stopwatch, take_column},
    planner::{self, Pass},
    scope::Scope,
    stages::pack_sequences::keep_lists,
};

/// A function that returns ever new fields must not fill the memory with plans.
const MAX_PLANS: usize = 16;

pub(crate) struct Section {
    pub stages: Range<usize>,
    pub work: Work,
    pub end: End,
}

pub(crate) enum Work {
    Planned(Arc<Passes>),
    /// What is known before its first stage, and the plans so far.
    Deferred(Scope, Mutex<Vec<(Schema, Arc<Passes>)>>),
}

/// A section's passes, and the fields that they leave.
pub(crate) struct Passes {
    pub passes: Vec<Pass>,
    pub names: Vec<Arc<str>>,
}

impl Passes {
    pub fn run(
        &self,
        table: &mut Table,
        context: &Context,
        stopwatch: &mut Stopwatch,
    ) -> Result<(), RowError> {
        self.passes.iter().try_for_each(|pass| pass.run(table, context, stopwatch))?;
        if !table.columns.iter().map(|(name, _)| name).eq(&self.names) {
            let columns = self.names.iter().map(|n| Ok((n.clone(), take_column(table, n)?)));
            table.columns = columns.collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        let chains = self.passes.iter().filter_map(|pass| match pass {
            Pass::Image(chain) => Some(chain),
            _ => None,
        });
        chains.flat_map(|chain| chain.warnings())
    }
}

impl Section {
    /// What its passes have noticed about records.
    pub fn warnings(&self) -> Vec<String> {
        match &self.work {
            Work::Planned(passes) => passes.warnings().collect(),
            Work::Deferred(_, plans) => {
                plans.lock().iter().flat_map(|(_, passes)| passes.warnings()).collect()
            }
        }
    }

    /// The stage that ends it, if that has files to load.
    pub fn load(&self) -> Option<&Load> {
        match &self.end {
            End::Load(load) if load.is_needed => Some(load),
            _ => None,
        }
    }

    /// Its passes, if they do not depend on a `map`.
    pub fn planned(&self) -> Option<&Passes> {
        match &self.work {
            Work::Planned(passes) => Some(passes),
            Work::Deferred(..) => None,
        }
    }

    /// Its passes for records like those of `table`.
    pub fn passes(&self, table: &Table, plan: &Plan, batcher: &Batcher) -> Result<Arc<Passes>> {
        let (entry, plans) = match &self.work {
            Work::Planned(passes) => return Ok(Arc::clone(passes)),
            Work::Deferred(entry, plans) => (entry, plans),
        };
        let schema = Schema::new(table.columns.iter().map(field_of).collect());
        if let Some((_, passes)) = plans.lock().iter().find(|(known, _)| *known == schema) {
            return Ok(Arc::clone(passes));
        }
        let mut scope = Scope::new(Some(&schema));
        (scope.pad, scope.mask) = (entry.pad.clone(), entry.mask.clone());
        // Records do not show where their channels are.
        for (name, known) in &mut scope.fields {
            if let (Some(known), Ok(Some(before))) = (known, entry.get(name)) {
                known.planar = before.planar;
            }
        }
        let mut nodes = checker::walk(plan, self.stages.clone(), &mut scope)?;
        if scope.open {
            return Err(Error::pipeline("parse_example: after map, name the features"));
        }
        match (&self.end, plan.packing()) {
            (End::Collate, _) => drop(batcher.check_in(plan, &scope)?),
            (End::Join, Some((index, pack))) => {
                keep_lists(pack, &mut scope).map_err(|error| plan.stage_error(index, error))?;
            }
            (End::Load(load), _) => {
                load.check(&mut scope.clone()).map_err(|error| load.name_in(error))?;
            }
            (End::Decode(decode), _) => decode.check(plan, &mut scope.clone())?,
            _ => {}
        }
        planner::prune(&mut nodes, &mut Live::from_iter(scope.names()));
        let names = scope.names().map(Arc::from).collect();
        let passes = Arc::new(Passes { passes: planner::passes(nodes, true), names });
        let mut plans = plans.lock();
        plans.truncate(MAX_PLANS - 1);
        plans.push((schema, Arc::clone(&passes)));
        Ok(passes)
    }
}

/// Sizes are left open, so that a record's plan does not depend on its neighbours.
fn field_of((name, column): &(Arc<str>, Column)) -> Field {
    let shape = match &column.values {
        Values::Dense(dense) => Shape::Array(vec![None; dense.shape.len() - 1]),
        Values::Arrays(arrays) if arrays.views.is_empty() => Shape::Unknown,
        Values::Arrays(arrays) => Shape::Array(vec![None; arrays.shapes.get(0).len()]),
        Values::Strings(_) => Shape::SCALAR,
        Values::Ragged(ragged) => match &ragged.items.values {
            Values::Dense(items) => Shape::Ragged(items.shape[1..].to_vec()),
            _ => Shape::Ragged(Vec::new()),
        },
    };
    Field::new(&**name, column.dtype(), shape)
}
