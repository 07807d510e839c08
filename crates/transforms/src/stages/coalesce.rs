//! `coalesce`: replaces fields with one that has, in each record, the first of them that is present.

use forebay_columns::{Column, RowError, Table};
use forebay_plan::{Result, Shape, stages};

use crate::{
    args::ensure,
    context::{Context, Live, fault, prune_made_field, take_column},
    convert::number,
    op::{Op, TableOp},
    program::list,
    scope::{Scope, Type, distinct},
};

pub(super) fn plan(stage: stages::Coalesce, scope: &mut Scope) -> Result<Op> {
    let stages::Coalesce { fields, into } = stage;
    ensure(!fields.is_empty(), "name at least one field")?;
    distinct(&fields)?;
    let (mut common, mut are_all_known) = (None::<Type>, true);
    for name in &fields {
        let Some(known) = scope.get(name)? else {
            are_all_known = false;
            continue;
        };
        let before = common.unwrap_or_else(|| known.clone());
        common = Some(common_type(&before, &known).ok_or_else(|| {
            let Type { dtype, shape, .. } = before;
            known.refuse(name, &format!("but those before it are {dtype}{shape}; make them alike"))
        })?);
    }
    for name in &fields {
        scope.remove(name);
    }
    scope.add(&into, common.filter(|_| are_all_known))?;
    Ok(Op::table(Coalesce { fields, into }))
}

/// The type that has the values of both. Arrays may differ in their sizes, but not in their rank.
fn common_type(a: &Type, b: &Type) -> Option<Type> {
    let shape = match (&a.shape, &b.shape) {
        (a, b) if a == b => a.clone(),
        (Shape::Array(a), Shape::Array(b)) if a.len() == b.len() => {
            Shape::Array(a.iter().zip(b).map(|(a, b)| a.filter(|_| a == b)).collect())
        }
        (Shape::Array(_), Shape::Unknown) | (Shape::Unknown, Shape::Array(_)) => Shape::Unknown,
        _ => return None,
    };
    (a.dtype == b.dtype && a.planar == b.planar).then(|| Type { shape, ..a.clone() })
}

struct Coalesce {
    fields: Vec<String>,
    into: String,
}

impl TableOp for Coalesce {
    fn prune(&mut self, live: &mut Live) -> bool {
        prune_made_field(live, &self.into, &self.fields)
    }

    fn touches(&self, field: &str) -> bool {
        self.into == field || self.fields.iter().any(|name| name == field)
    }

    fn describe(&self) -> String {
        format!("{} into {}", list(&self.fields), self.into)
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let columns = self.fields.iter().map(|name| take_column(table, name));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let mut picks = Vec::with_capacity(table.rows);
        for row in 0..table.rows {
            // If none is present, the first one's missing value stays.
            let source = columns.iter().position(|column| is_present(column, row)).unwrap_or(0);
            picks.push((source as u32, row as u32));
        }
        let column = Column::gather(&columns.iter().collect::<Vec<_>>(), &picks);
        table.set(self.into.as_str(), column.map_err(|error| fault(0, &self.into, error))?);
        Ok(())
    }
}

/// A single NaN counts as missing, since a missing float is NaN.
fn is_present(column: &Column, row: usize) -> bool {
    let mut value = [0.0];
    if column.dtype().is_float()
        && let Some((bytes, [])) = column.array(row)
    {
        number::load_floats(bytes, column.dtype(), &mut value);
    }
    !column.is_null(row) && !value[0].is_nan()
}
