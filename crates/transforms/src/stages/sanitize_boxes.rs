//! `sanitize_boxes`: drops the boxes that are too small, with their labels.

use std::ops::Range;

use forebay_columns::{Column, Ragged, RowError, Table, Values};
use forebay_plan::{
    Result, Shape, Stage,
    stages::{self, BoxFormat, last_box_move},
};

use crate::{
    args::ensure,
    context::{Context, Live, fault, take_column},
    flat,
    image::{Boxes, box_type},
    op::{Op, TableOp},
    program::list,
    rows::RowWriter,
    scope::{Scope, distinct},
};

pub(super) fn plan(
    stage: stages::SanitizeBoxes,
    before: &[Stage],
    scope: &mut Scope,
) -> Result<Op> {
    let stages::SanitizeBoxes { field, labels, min_size, box_format } = stage;
    ensure(min_size >= 0.0, "min_size must be at least 0")?;
    let format = box_format.or(last_box_move(before, &field).map(|moved| moved.box_format));
    box_type(scope, &field)?;
    let all = || [&field].into_iter().chain(&labels);
    distinct(all())?;
    for name in all() {
        let Some(mut known) = scope.get(name)? else { continue };
        if known.shape == Shape::SCALAR {
            return Err(known.refuse(name, "but a label is a list with an entry for each box"));
        }
        if let Shape::Array(dims) = &mut known.shape {
            dims[0] = None;
        }
        scope.set(name, Some(known))?;
    }
    let format = format.unwrap_or(BoxFormat::Xyxy);
    Ok(Op::table(SanitizeBoxes { field, labels, min_size, format }))
}

struct SanitizeBoxes {
    field: String,
    labels: Vec<String>,
    min_size: f64,
    format: BoxFormat,
}

impl SanitizeBoxes {
    fn keeps(&self, own: [f64; 4]) -> bool {
        let [.., width, height] = match self.format {
            BoxFormat::Xyxy => BoxFormat::Xywh.box_of(own),
            BoxFormat::Xywh | BoxFormat::Cxcywh => own,
        };
        own.iter().all(|value| value.is_finite())
            && [width, height].iter().all(|&side| side > 0.0 && side >= self.min_size)
    }
}

impl TableOp for SanitizeBoxes {
    fn prune(&mut self, live: &mut Live) -> bool {
        self.labels.retain(|label| live.contains(label));
        if !self.labels.is_empty() {
            live.insert(self.field.clone());
        }
        live.contains(&self.field)
    }

    fn touches(&self, field: &str) -> bool {
        self.field == field || self.labels.iter().any(|label| label == field)
    }

    fn describe(&self) -> String {
        list(&[&self.field].into_iter().chain(&self.labels).collect::<Vec<_>>())
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let boxes = Boxes::read(take_column(table, &self.field)?, &self.field)?;
        let rows: Vec<_> = (0..table.rows).map(|row| boxes.of_row(row)).collect();
        let (boxes, column) = boxes.into_parts();
        let kept: Vec<_> = boxes.into_iter().map(|own| self.keeps(own)).collect();
        table.set(self.field.as_str(), keep_entries(&column, &self.field, &rows, &kept)?);
        for label in &self.labels {
            let column = take_column(table, label)?;
            for (row, boxes) in rows.iter().enumerate() {
                let (entries, count) = (length(&column, row), boxes.len());
                if entries != count {
                    let problem = format!("it has {entries} entries, but there are {count} boxes");
                    return Err(fault(row, label, problem));
                }
            }
            table.set(label.as_str(), keep_entries(&column, label, &rows, &kept)?);
        }
        Ok(())
    }
}

fn length(column: &Column, row: usize) -> usize {
    flat::shape(column, row).first().copied().unwrap_or(0)
}

/// The entries of the boxes that are `kept`. `rows` has the indices of each row's boxes.
fn keep_entries(
    column: &Column,
    field: &str,
    rows: &[Range<usize>],
    kept: &[bool],
) -> Result<Column, RowError> {
    // A flat list has four entries for each box.
    let entries_of = |row: usize| {
        let (len, kept) = (length(column, row), &kept[rows[row].clone()]);
        (0..len).filter(move |entry| kept[entry * kept.len() / len])
    };
    let values = if let Values::Ragged(ragged) = &column.values {
        let (mut offsets, mut picks) = (vec![0], Vec::new());
        for row in 0..rows.len() {
            let first = ragged.offsets[row] as usize;
            picks.extend(entries_of(row).map(|entry| (0, (first + entry) as u32)));
            offsets.push(picks.len() as i64);
        }
        let items = Column::gather(&[&ragged.items], &picks).map_err(|why| fault(0, field, why))?;
        Values::Ragged(Ragged { offsets, items: Box::new(items) })
    } else {
        let mut writer = RowWriter::new(column.dtype(), rows.len(), false);
        for row in 0..rows.len() {
            let Some((data, [len, rest @ ..])) = column.array(row) else {
                return Err(fault(row, field, "it is not a list with an entry for each box"));
            };
            let (shape, size) =
                ([&[entries_of(row).count()], rest].concat(), data.len() / len.max(&1));
            let out = writer.next(row, &shape).map_err(|why| fault(row, field, why))?;
            for (slot, entry) in entries_of(row).enumerate() {
                out[slot * size..][..size].copy_from_slice(&data[entry * size..][..size]);
            }
        }
        writer.finish().values
    };
    Ok(Column { values, nulls: column.nulls.clone() })
}
