//! `mix(source=)`: adds the place of each record's input.

use forebay_columns::{Dense, RowError, Table};
use forebay_plan::{DType, Result, Shape, stages::SourceField};

use crate::{
    context::{Context, Live},
    op::{Op, TableOp},
    scope::{Scope, Type},
};

pub(super) fn plan(stage: SourceField, scope: &mut Scope) -> Result<Op> {
    scope.add(&stage.name, Some(Type::new(DType::I64, Shape::SCALAR)))?;
    Ok(Op::table(stage))
}

impl TableOp for SourceField {
    fn prune(&mut self, live: &mut Live) -> bool {
        live.remove(&self.name)
    }

    fn touches(&self, field: &str) -> bool {
        self.name == field
    }

    fn describe(&self) -> String {
        format!("{} = {}", self.name, self.place)
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let mut places = Dense::stale(DType::I64, vec![table.rows]);
        places.data.typed_mut().fill(self.place);
        table.set(self.name.as_str(), places);
        Ok(())
    }
}
