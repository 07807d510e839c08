//! `stack`: replaces fields of one shape with one field that has a dimension more.

use forebay_columns::{Column, Dense, RowError, Table, Values};
use forebay_plan::{DType, Result, Shape, stages};

use crate::{
    args::ensure,
    context::{Context, Live, fault, prune_made_field, take_column},
    convert::{Affine, number},
    op::{Op, TableOp},
    program::list,
    rows::{self, RowWriter},
    scope::{Scope, Type, distinct},
};

pub(super) fn plan(stage: stages::Stack, scope: &mut Scope) -> Result<Op> {
    let stages::Stack { fields, into } = stage;
    ensure(!fields.is_empty(), "name at least one field")?;
    distinct(&fields)?;
    let types = fields.iter().map(|name| scope.numbers(name)).collect::<Result<Vec<_>>>()?;
    let mut shape = Shape::Unknown;
    for (name, known) in fields.iter().zip(&types) {
        let Some(known) = known else { continue };
        shape = merge(&shape, &known.shape).ok_or_else(|| match known.shape {
            Shape::Ragged(_) => known.refuse(name, "but ragged fields cannot be stacked"),
            _ => known.refuse(name, "but the fields before it have another shape"),
        })?;
    }
    if let Shape::Array(dims) = &mut shape {
        dims.insert(0, Some(fields.len()));
    }
    let dtypes: Option<Vec<_>> = types.iter().map(|known| Some(known.as_ref()?.dtype)).collect();
    for name in &fields {
        scope.remove(name);
    }
    scope.add(&into, dtypes.map(|dtypes| Type::new(promote(&dtypes), shape)))?;
    Ok(Op::table(Stack { fields, into }))
}

/// What is known of a shape that has to be both of these.
fn merge(a: &Shape, b: &Shape) -> Option<Shape> {
    match (a, b) {
        (_, Shape::Ragged(_)) => None,
        (Shape::Unknown, other) | (other, Shape::Unknown) => Some(other.clone()),
        (Shape::Array(a), Shape::Array(b)) if a.len() == b.len() => {
            let dims = a.iter().zip(b).map(|(a, b)| (a.or(*b) == b.or(*a)).then_some(a.or(*b)));
            dims.collect::<Option<_>>().map(Shape::Array)
        }
        _ => None,
    }
}

/// The narrowest dtype that holds the values of all, or else float64, as in NumPy.
fn promote(dtypes: &[DType]) -> DType {
    use DType::*;
    let holds = |wide: DType, narrow: DType| match (wide.is_float(), narrow.is_float()) {
        (true, _) => wide == narrow || wide.size() > narrow.size(),
        (false, true) => false,
        (false, false) => number::int_holds(wide, narrow),
    };
    let short = if dtypes.contains(&BF16) { BF16 } else { F16 };
    let mut all = [Bool, U8, I8, U16, I16, U32, I32, U64, I64, short, F32].into_iter();
    all.find(|&wide| dtypes.iter().all(|&narrow| holds(wide, narrow))).unwrap_or(F64)
}

struct Stack {
    fields: Vec<String>,
    into: String,
}

impl TableOp for Stack {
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
        let dtype = promote(&columns.iter().map(Column::dtype).collect::<Vec<_>>());
        for (name, column) in self.fields.iter().zip(&columns) {
            if !dtype.is_float()
                && let Some(row) = rows::first_null(column)
            {
                return Err(rows::missing(row, name));
            }
        }
        let scalars = columns.iter().map(|column| match &column.values {
            Values::Dense(dense) if dense.shape.len() == 1 => Some((dense, column)),
            _ => None,
        });
        let stacked = match scalars.collect::<Option<Vec<_>>>() {
            Some(scalars) => stack_scalars(&scalars, dtype, table.rows).into(),
            None => self.stack_arrays(&columns, dtype, table.rows)?,
        };
        table.set(self.into.as_str(), stacked);
        Ok(())
    }
}

impl Stack {
    fn stack_arrays(
        &self,
        columns: &[Column],
        dtype: DType,
        count: usize,
    ) -> Result<Column, RowError> {
        let mut writer = RowWriter::new(dtype, count, rows::is_uniform(&columns[0]));
        let (same, nan) = (Affine::scale(1.0), forebay_columns::missing_number(dtype));
        for row in 0..count {
            let first = columns[0].array(row).unwrap_or_default().1;
            let out = writer.next(row, &[&[columns.len()], first].concat());
            let out = out.map_err(|why| fault(row, &self.into, why))?;
            let len = out.len() / columns.len();
            for (index, (name, column)) in self.fields.iter().zip(columns).enumerate() {
                let slot = &mut out[index * len..][..len];
                match column.array(row) {
                    _ if column.is_null(row) => rows::repeat_into(slot, &nan),
                    Some((data, shape)) if shape == first => {
                        widen(&same, data, column.dtype(), slot, dtype)
                    }
                    other => {
                        let (shape, name_0) = (other.unwrap_or_default().1, &self.fields[0]);
                        let problem =
                            format!("its shape is {shape:?}, but {name_0:?} has {first:?}");
                        return Err(fault(row, name, problem));
                    }
                }
            }
        }
        Ok(writer.finish())
    }
}

fn widen(same: &Affine, data: &[u8], from: DType, out: &mut [u8], to: DType) {
    same.apply(None, (data, from), (out, to)).expect("a promoted dtype holds every value");
}

fn stack_scalars(columns: &[(&Dense, &Column)], dtype: DType, count: usize) -> Dense {
    /// Few enough rows that their part of the result stays in the CPU's cache.
    const ROWS: usize = 64;
    fn scatter<const N: usize>(values: &[u8], out: &mut [u8], stride: usize) {
        let slots = out.as_chunks_mut::<N>().0.iter_mut().step_by(stride);
        slots.zip(values.as_chunks().0).for_each(|(slot, value)| *slot = *value);
    }
    let (width, size) = (columns.len(), dtype.size().unwrap_or(1));
    let scatter = [scatter::<1>, scatter::<2>, scatter::<4>, scatter::<8>][size.ilog2() as usize];
    let (same, nan) = (Affine::scale(1.0), forebay_columns::missing_number(dtype));
    let (mut out, mut scratch) = (Dense::stale(dtype, vec![count, width]), [0; ROWS * 8]);
    for (tile, out) in out.data.chunks_mut(ROWS * width * size).enumerate() {
        let (start, count) = (tile * ROWS, out.len() / (width * size));
        for (index, (dense, column)) in columns.iter().enumerate() {
            let data = &dense.data[start * dense.row_bytes()..][..count * dense.row_bytes()];
            let values = &mut scratch[..count * size];
            widen(&same, data, dense.dtype, values, dtype);
            let nulls = column.nulls.iter().flat_map(|nulls| &nulls[start..]);
            for (_, slot) in nulls.zip(values.chunks_exact_mut(size)).filter(|(null, _)| **null) {
                slot.copy_from_slice(&nan);
            }
            scatter(values, &mut out[index * size..], width);
        }
    }
    out
}
