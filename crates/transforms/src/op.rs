//! What a checked stage hands to the planner.

use forebay_columns::{RowError, Table};

use crate::{
    context::{Context, Live},
    convert::Convert,
    image::ImageOp,
};

/// The work of one stage, by how it can be fused.
pub(crate) enum Op {
    /// Works on whole columns, alone.
    Table(Box<dyn TableOp>),
    /// Works on images. Neighbours run together, a row at a time.
    Image(ImageOp),
    /// Changes a field's type or layout. Neighbours run together, on the trainer if they come last.
    Convert(String, Convert),
    /// Computes nothing, though it may change which fields are delivered.
    Nothing,
}

impl Op {
    pub fn table(op: impl TableOp + 'static) -> Self {
        Self::Table(Box::new(op))
    }
}

/// A stage that works on whole columns. It may leave columns behind, and in any order.
pub(crate) trait TableOp: Send + Sync {
    /// Turns the fields needed after this stage into those needed before it, and gives up work that
    /// nothing needs. Returns whether any work is left.
    fn prune(&mut self, live: &mut Live) -> bool;

    /// Whether it reads or writes this field.
    fn touches(&self, field: &str) -> bool;

    /// Whether it has the CPU load each record ahead of need, and its result points into none.
    fn reads_scattered_records(&self) -> bool {
        false
    }

    /// What it does after pruning, for `explain`.
    fn describe(&self) -> String;

    fn run(&self, table: &mut Table, context: &Context) -> Result<(), RowError>;
}
