//! `with_index`: adds each record's number in source order.

use forebay_columns::{Dense, RowError, Table};
use forebay_plan::{DType, Result, Shape, stages};

use crate::{
    op::{Context, Live, Op, TableOp},
    scope::{Scope, Type},
};

pub(super) fn plan(stage: stages::WithIndex, scope: &mut Scope) -> Result<Op> {
    let name = stage.name;
    scope.add(&name, Some(Type::new(DType::I64, Shape::SCALAR)))?;
    Ok(Op::table(WithIndex(name)))
}

struct WithIndex(String);

impl TableOp for WithIndex {
    fn prune(&mut self, live: &mut Live) -> bool {
        live.remove(&self.0)
    }

    fn touches(&self, field: &str) -> bool {
        self.0 == field
    }

    fn describe(&self) -> String {
        self.0.clone()
    }

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError> {
        let mut numbers = Dense::stale(DType::I64, vec![table.rows]);
        for (slot, record) in numbers.data.typed_mut().iter_mut().zip(context.records) {
            *slot = record.number;
        }
        table.set(self.0.as_str(), numbers);
        Ok(())
    }
}
