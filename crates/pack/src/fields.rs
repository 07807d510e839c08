//! The fields of the records that are packed.

use forebay_columns::{Column, Table, Values};
use forebay_compile::JobPlan;
use forebay_plan::{Field, Result, Schema, Shape};

/// The fields that fit the records of every branch. Compiling has checked that the branches differ
/// only in the fields' order, and in which dimensions they know.
pub fn common_schema(plan: &JobPlan) -> Result<Schema> {
    let mut schema = plan.program.schema().clone();
    for branch in &plan.branches[1..] {
        for field in &mut schema.fields {
            match (&mut field.shape, &branch.program.schema().field(&field.name)?.shape) {
                (Shape::Array(dims), Shape::Array(others)) => {
                    for (dim, other) in dims.iter_mut().zip(others) {
                        if dim != other {
                            *dim = None;
                        }
                    }
                }
                (shape, Shape::Unknown) => *shape = Shape::Unknown,
                _ => {}
            }
        }
    }
    Ok(schema)
}

/// The fields that a batch shows, for when Python decides them. Other batches may differ in any
/// dimension.
pub(crate) fn schema_of_batch(batch: &Table) -> Schema {
    let field = |(name, column): &(std::sync::Arc<str>, Column)| {
        let shape = match &column.values {
            Values::Dense(dense) => Shape::Array(vec![None; dense.shape.len() - 1]),
            Values::Arrays(arrays) => Shape::Array(vec![None; arrays.shapes.get(0).len()]),
            Values::Strings(_) => Shape::SCALAR,
            Values::Ragged(ragged) => match &ragged.items.values {
                Values::Dense(items) => Shape::Ragged(items.shape[1..].to_vec()),
                _ => Shape::Ragged(Vec::new()),
            },
        };
        Field::new(str::to_owned(name), column.dtype(), shape)
    };
    Schema::new(batch.columns.iter().map(field).collect())
}
