//! `sliding_window`: gives each field a first dimension of consecutive records.

use std::ops::Range;

use forebay_columns::{
    Arrays, Column, Dense, Ragged, RowError, Shapes, Table, Values, View, Views,
};
use forebay_plan::{Error, Result, Shape, Stage};

use super::measure;
use crate::scope::{Scope, Type};

const NO_LISTS: &str = "and lists cannot be stacked; leave it out with select, before this stage";

/// Takes `scope` from the fields of a record to those of a window.
pub(crate) fn slide_fields(stage: &Stage, scope: &mut Scope) -> Result<()> {
    let Stage::SlidingWindow(sliding) = stage else { return Ok(()) };
    measure::check(stage, scope)?;
    for (name, known) in scope.fields.clone() {
        let Some(known) = known else { continue };
        let shape = match &known.shape {
            Shape::Ragged(_) => return Err(known.refuse(&name, NO_LISTS)),
            _ if known.dtype.size().is_none() => Shape::Ragged(Vec::new()),
            Shape::Array(dims) => {
                Shape::Array([&[Some(sliding.size as usize)], &dims[..]].concat())
            }
            Shape::Unknown => Shape::Unknown,
        };
        scope.set(&name, Some(Type::new(known.dtype, shape)))?;
    }
    Ok(())
}

/// A row for each range of `records`, and the windows that cannot be made. An empty range is a
/// placeholder. Windows of numbers share the records' memory, however much they overlap.
pub fn slide(records: Table, windows: &[Range<usize>]) -> Result<(Table, Vec<RowError>)> {
    let (mut table, mut faults) = (Table::new(windows.len()), Vec::new());
    for (name, mut column) in records.columns {
        if let Values::Arrays(arrays) = &column.values
            && let Ok(dense) = arrays.stack()
        {
            column.values = Values::Dense(dense);
        }
        let slid: Column = match column.values {
            Values::Dense(dense) => slide_dense(dense, windows).into(),
            Values::Arrays(arrays) => slide_uneven(&arrays, &name, windows, &mut faults).into(),
            Values::Strings(_) => slide_strings(&column, windows)?.into(),
            Values::Ragged(_) => {
                return Err(Error::pipeline(format!(
                    "sliding_window: field {name:?} holds lists, {NO_LISTS}"
                )));
            }
        };
        table.set(name, slid);
    }
    Ok((table, faults))
}

fn slide_dense(dense: Dense, windows: &[Range<usize>]) -> Arrays {
    let row_bytes = dense.row_bytes();
    let shape = |window: &Range<usize>| [&[window.len()], &dense.shape[1..]].concat();
    let shapes = match windows {
        [first, ..] if windows.iter().all(|own| own.len() == first.len()) => {
            Shapes::Same(shape(first))
        }
        _ => Shapes::Each(windows.iter().map(shape).collect()),
    };
    let views = windows.iter().map(|own| View::new(0, own.start * row_bytes..own.end * row_bytes));
    let views = Views { views: views.collect(), buffers: vec![dense.data.freeze()] };
    Arrays { dtype: dense.dtype, shapes, views }
}

/// For records whose shapes differ, which is no fault as long as no window has two.
fn slide_uneven(
    arrays: &Arrays,
    name: &str,
    windows: &[Range<usize>],
    faults: &mut Vec<RowError>,
) -> Arrays {
    let (mut shapes, mut values) = (Vec::new(), Vec::new());
    for (index, window) in windows.iter().enumerate() {
        let shape = if window.is_empty() { &[] } else { arrays.shapes.get(window.start) };
        let mut rows = window.clone();
        if let Some(other) =
            window.clone().map(|row| arrays.shapes.get(row)).find(|own| *own != shape)
        {
            let problem = format!(
                "sliding_window: field {name:?}: the window that begins here has the shapes {shape:?} \
                 and {other:?}; give them one size before it"
            );
            faults.push(RowError::new(index, problem));
            rows = 0..0;
        }
        shapes.push([&[rows.len()], shape].concat());
        values.push(rows.map(|row| arrays.views.get(row)).collect::<Vec<_>>().concat());
    }
    let views = Views::copy_of(values.iter().map(Vec::as_slice));
    Arrays { dtype: arrays.dtype, shapes: Shapes::Each(shapes), views }
}

fn slide_strings(column: &Column, windows: &[Range<usize>]) -> Result<Ragged> {
    let (mut offsets, mut items) = (vec![0], Vec::new());
    for window in windows {
        items.extend(window.clone().map(|row| (0, row as u32)));
        offsets.push(items.len() as i64);
    }
    Ok(Ragged { offsets, items: Box::new(Column::gather(&[column], &items)?) })
}
