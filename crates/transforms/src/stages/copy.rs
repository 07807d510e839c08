//! `copy`: adds a field with the values of another. Large values are shared, and not copied.

use forebay_columns::{RowError, Table, share_long_rows};
use forebay_plan::{Result, stages};

use crate::{
    context::{Context, Live, prune_made_field, take_column},
    op::{Op, TableOp},
    scope::Scope,
};

pub(super) fn plan(stage: stages::Copy, scope: &mut Scope) -> Result<Op> {
    scope.add(&stage.into, scope.get(&stage.field)?)?;
    Ok(Op::table(stage))
}

impl TableOp for stages::Copy {
    fn prune(&mut self, live: &mut Live) -> bool {
        prune_made_field(live, &self.into, [&self.field])
    }

    fn touches(&self, field: &str) -> bool {
        field == self.field || field == self.into
    }

    fn describe(&self) -> String {
        format!("{} into {}", self.field, self.into)
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let mut column = take_column(table, &self.field)?;
        share_long_rows(&mut column);
        table.set(self.field.as_str(), column.clone());
        table.set(self.into.as_str(), column);
        Ok(())
    }
}
