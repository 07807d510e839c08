//! Tests of whole programs, and what they share.

mod checks;
mod examples;
mod images;
mod tables;

use std::sync::atomic::AtomicUsize;

use forebay_columns::{Column, Dense, Element, RowError, Strings, Table, Values, Views};
use forebay_plan::{DType, Field, Plan, RecordId, Schema, Shape};

use crate::{Context, Program, program::Rewrite, timings::Timings};

/// A pipeline from one line for each stage: its kind, then its arguments as in an inline table.
fn pipeline(stages: &str) -> Plan {
    parse(stages).unwrap()
}

fn parse(stages: &str) -> forebay_plan::Result<Plan> {
    let stages = stages.lines().map(str::trim).filter(|line| !line.is_empty()).map(|line| {
        let (kind, args) = line.split_once(' ').unwrap_or((line, ""));
        format!("{{ kind = {kind:?}, {args} }}")
    });
    let stages = stages.collect::<Vec<_>>().join(",\n");
    Plan::from_toml(&format!("source.kind = 'read_files'\nstage = [{stages}]"))
}

fn table<const N: usize>(columns: [(&str, Column); N]) -> Table {
    let rows = columns[0].1.rows();
    Table { rows, columns: columns.map(|(name, column)| (name.into(), column)).into() }
}

fn array<T: Element>(shape: &[usize], values: &[T]) -> Column {
    Dense { shape: shape.to_vec(), ..Dense::copy_of(values) }.into()
}

fn scalars<T: Element>(values: &[T]) -> Column {
    Dense::copy_of(values).into()
}

fn strings(values: &[impl AsRef<[u8]>]) -> Column {
    Strings { dtype: DType::Bytes, views: Views::copy_of(values.iter().map(AsRef::as_ref)) }.into()
}

fn ragged(offsets: &[i64], items: Column) -> Column {
    forebay_columns::Ragged { offsets: offsets.to_vec(), items: Box::new(items) }.into()
}

fn dense<'a>(table: &'a Table, name: &str) -> &'a Dense {
    match &table.get(name).unwrap().values {
        Values::Dense(dense) => dense,
        other => panic!("{other:?} is not dense"),
    }
}

fn schema_of(table: &Table) -> Schema {
    let field = |(name, column): &(std::sync::Arc<str>, Column)| {
        let shape = match &column.values {
            Values::Dense(dense) => Shape::fixed(&dense.shape[1..]),
            Values::Arrays(arrays) => Shape::Array(vec![None; arrays.shapes.get(0).len()]),
            Values::Strings(_) => Shape::SCALAR,
            Values::Ragged(_) => Shape::Ragged(Vec::new()),
        };
        Field::new(&**name, column.dtype(), shape)
    };
    Schema::new(table.columns.iter().map(field).collect())
}

/// Makes one batch of `source`, in parts of `part_rows` rows, as the engine would.
fn run_program(program: &Program, source: &Table, part_rows: usize) -> Result<Table, RowError> {
    let mut source = source.clone();
    source.columns.retain(|(name, _)| program.source_fields().contains(&name.to_string()));
    let all: Vec<_> = (0..source.rows as u64).map(RecordId::new).collect();
    let progress = &AtomicUsize::new(0);
    let context = Context { seed: 7, epoch: 1, records: &all, progress };
    let mut parts = vec![program.run(Table::new(0), &Context { records: &[], ..context })?];
    for records in all.chunks(part_rows) {
        let picks: Vec<_> = records.iter().map(|record| (0, record.number as u32)).collect();
        let part = program
            .run(Table::gather(&[&source], &picks).unwrap(), &Context { records, ..context });
        let start = records[0].number as usize;
        parts.push(part.map_err(|error| RowError { row: start + error.row, ..error })?);
    }
    Ok(program.finish(program.collate(parts)?).unwrap())
}

/// Makes one batch, and checks that neither the planner nor the cut into parts changes a byte, and
/// that the schema describes it.
fn run(stages: &str, source: &Table) -> Result<Table, RowError> {
    let (plan, schema) = (pipeline(stages), schema_of(source));
    let build = |rewrite| Program::build(&plan, &schema, rewrite, Timings::new(&plan)).unwrap();
    let (planned, plain) = (build(Rewrite::All), build(Rewrite::Nothing));
    let batch = run_program(&planned, source, usize::MAX)?;
    for (program, part_rows) in [(&planned, 1), (&planned, 3), (&plain, 2)] {
        assert_eq!(run_program(program, source, part_rows).as_ref(), Ok(&batch), "{stages}");
    }
    let found = schema_of(&batch);
    assert_eq!(found.fields.len(), planned.schema().fields.len());
    for (found, promised) in found.fields.iter().zip(&planned.schema().fields) {
        assert_eq!((&found.name, found.dtype), (&promised.name, promised.dtype));
        assert!(promised.shape.dims().is_none() || found.shape == promised.shape, "{promised}");
    }
    Ok(batch)
}

/// Checks the mean and the deviation of each of four drawn numbers against torchvision's, which
/// were measured over 40,000 draws.
#[track_caller]
pub(crate) fn assert_spread(
    mut draw: impl FnMut() -> [usize; 4],
    means: [f64; 4],
    deviations: [f64; 4],
) {
    let drawn: Vec<_> = (0..40_000).map(|_| draw()).collect();
    for index in 0..4 {
        let moment =
            |power| drawn.iter().map(|all| (all[index] as f64).powi(power)).sum::<f64>() / 40_000.0;
        let (mean, deviation) = (moment(1), (moment(2) - moment(1).powi(2)).sqrt());
        let error = (mean - means[index]).abs().max((deviation - deviations[index]).abs());
        assert!(error < 0.025 * deviations[index], "{index}: {mean} {deviation}");
    }
}

#[track_caller]
fn assert_fails(result: Result<Table, RowError>, row: usize, words: &str) {
    let error = result.unwrap_err();
    assert!(error.row == row && error.message.contains(words), "{error:?}");
}
