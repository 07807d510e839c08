//! `with_index`: adds each record's number in source order.

use forebay_columns::{Dense, RowError, Table};
use forebay_plan::{DType, Result, Shape, stages};

use crate::{
    context::{Context, Live},
    op::{Op, TableOp},
    scope::{Scope, Type},
};

pub(super) fn plan(stage: stages::WithIndex, first: u64, scope: &mut Scope) -> Result<Op> {
    let name = stage.name;
    scope.add(&name, Some(Type::new(DType::I64, Shape::SCALAR)))?;
    Ok(Op::table(WithIndex { name, first }))
}

struct WithIndex {
    name: String,
    /// The stored records of the inputs before this one in a `concat`.
    first: u64,
}

impl TableOp for WithIndex {
    fn prune(&mut self, live: &mut Live) -> bool {
        live.remove(&self.name)
    }

    fn touches(&self, field: &str) -> bool {
        self.name == field
    }

    fn describe(&self) -> String {
        self.name.clone()
    }

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError> {
        let mut numbers = Dense::stale(DType::I64, vec![table.rows]);
        for (slot, record) in numbers.data.typed_mut().iter_mut().zip(context.records) {
            // The filler of a short batch stays -1.
            *slot = record.stored.saturating_add(self.first);
        }
        table.set(self.name.as_str(), numbers);
        Ok(())
    }
}
