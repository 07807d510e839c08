//! `rename`: gives fields new names, all at once, so that two may swap.

use std::collections::BTreeMap;

use forebay_columns::{RowError, Table};
use forebay_plan::{Result, stages};

use crate::{
    context::{Context, Live},
    op::{Op, TableOp},
    program::list,
    scope::{Scope, distinct},
};

pub(super) fn plan(stage: stages::Rename, scope: &mut Scope) -> Result<Op> {
    let stages::Rename { names } = stage;
    for old in names.keys() {
        scope.set(old, scope.get(old)?)?;
    }
    let renamed = |name: &String| names.get(name).unwrap_or(name).clone();
    for (name, _) in &mut scope.fields {
        *name = renamed(name);
    }
    scope.pad = scope.pad.iter().map(|(name, filler)| (renamed(name), filler.clone())).collect();
    distinct(scope.fields.iter().map(|(name, _)| name))?;
    Ok(Op::table(Rename(names)))
}

/// Old names to new.
struct Rename(BTreeMap<String, String>);

impl TableOp for Rename {
    fn prune(&mut self, live: &mut Live) -> bool {
        self.0.retain(|_, new| live.remove(new));
        live.extend(self.0.keys().cloned());
        !self.0.is_empty()
    }

    fn touches(&self, field: &str) -> bool {
        self.0.iter().any(|(old, new)| old == field || new == field)
    }

    fn describe(&self) -> String {
        list(&self.0.iter().map(|(old, new)| format!("{old} to {new}")).collect::<Vec<_>>())
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        // A column that was deselected may still be here under one of the new names.
        table.columns.retain(|(name, _)| self.0.contains_key(&**name) || !self.touches(name));
        for (name, _) in &mut table.columns {
            if let Some(new) = self.0.get(&**name) {
                *name = new.as_str().into();
            }
        }
        Ok(())
    }
}
