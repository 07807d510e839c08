//! What `filter`, `random_split`, `sliding_window`, `balance` and `bucket` measure of each record.

use std::io::Write;

use forebay_columns::{Buffer, Column, Dense, RowError, Strings, Table, Values, Views};
use forebay_condition::Condition;
use forebay_plan::{DType, Result, Shape, Stage};
use half::{bf16, f16};

use super::{map, pack_sequences};
use crate::{
    context::{Context, Live, fault, take_column},
    op::{Op, TableOp},
    scope::{Scope, Type},
};

/// The one field that a measured record has. `forebay/_map.py` gives a predicate's result this name.
pub(crate) const VALUE: &str = "value";
/// The text of a missing value. No string is this, as it is not UTF-8.
const MISSING: &[u8] = b"\xff";

/// What is measured of each record.
enum Quantity {
    /// Whether it meets a condition, as a bool.
    Meets(Condition),
    /// A field's value as text, which is the same whatever type of number holds it.
    Text { field: String, refuses_missing: bool },
    /// A field's length or number, as float32.
    Length(String),
}

/// Checks a stage that may measure records against their fields.
pub(crate) fn check(stage: &Stage, scope: &Scope) -> Result<()> {
    quantity(stage, scope).map(drop)
}

/// Replaces each record with what is measured of it for `stage`.
pub(super) fn plan(stage: &Stage, scope: &mut Scope) -> Result<Op> {
    scope.pad.clear();
    if let Stage::PackSequences(pack) = stage {
        // The lists stay, for their lengths to be compared.
        return pack_sequences::keep_lists(pack, scope).map(|()| Op::Nothing);
    }
    let Some(quantity) = quantity(stage, scope)? else { return Ok(Op::Nothing) };
    let dtype = match quantity {
        Quantity::Meets(_) => DType::Bool,
        Quantity::Text { .. } => DType::Bytes,
        Quantity::Length(_) => DType::F32,
    };
    *scope = Scope::default();
    scope.set(VALUE, Some(Type::new(dtype, Shape::SCALAR)))?;
    Ok(Op::table(quantity))
}

/// `None` if there is nothing to measure, or if a predicate does that.
fn quantity(stage: &Stage, scope: &Scope) -> Result<Option<Quantity>> {
    if let Some(predicate) = stage.function() {
        return map::plan(predicate).map(|_| None);
    }
    let text = |field: &String, refuses_missing| match scope.get(field)? {
        Some(known) if !may_be_one_value(&known.shape) => {
            Err(known.refuse(field, "but this stage needs one value for each record"))
        }
        _ => Ok(Quantity::Text { field: field.clone(), refuses_missing }),
    };
    match stage {
        Stage::Filter(filter) if !filter.kwargs.is_empty() => {
            Err(forebay_plan::Error::pipeline("kwargs are for a Python predicate, not for SQL"))
        }
        Stage::Filter(filter) => {
            let condition = Condition::parse(&filter.condition)?;
            let typed = |(name, known): &(String, Option<Type>)| {
                (name.clone(), known.as_ref().map(|known| (known.dtype, known.shape.clone())))
            };
            condition.check(&scope.fields.iter().map(typed).collect::<Vec<_>>(), scope.open)?;
            Ok(Some(Quantity::Meets(condition)))
        }
        Stage::RandomSplit(split) => split.by.as_ref().map(|by| text(by, false)).transpose(),
        Stage::SlidingWindow(sliding) => sliding.by.as_ref().map(|by| text(by, false)).transpose(),
        Stage::Balance(balance) => text(&balance.field, true).map(Some),
        Stage::Bucket(bucket) => {
            scope.get(&bucket.field).map(|_| Some(Quantity::Length(bucket.field.clone())))
        }
        _ => Ok(None),
    }
}

fn may_be_one_value(shape: &Shape) -> bool {
    match shape {
        Shape::Array(dims) => dims.iter().all(|dim| matches!(dim, None | Some(1))),
        Shape::Ragged(_) => false,
        Shape::Unknown => true,
    }
}

impl Quantity {
    fn fields(&self) -> &[String] {
        match self {
            Self::Meets(condition) => condition.fields(),
            Self::Text { field, .. } | Self::Length(field) => std::slice::from_ref(field),
        }
    }
}

impl TableOp for Quantity {
    fn prune(&mut self, live: &mut Live) -> bool {
        *live = self.fields().iter().cloned().collect();
        true
    }

    fn touches(&self, _: &str) -> bool {
        true
    }

    fn describe(&self) -> String {
        format!("measure {}", self.fields().join(", "))
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let values: Column = match self {
            Self::Meets(condition) => {
                let kept = condition
                    .evaluate(table)
                    .map_err(|error| RowError::new(0, error.message()))??;
                let data = Buffer::copy_of(&kept.into_iter().map(u8::from).collect::<Vec<_>>());
                Dense { dtype: DType::Bool, shape: vec![table.rows], data }.into()
            }
            Self::Text { field, refuses_missing } => {
                texts(&take_column(table, field)?, field, *refuses_missing)?.into()
            }
            Self::Length(field) => {
                let column = take_column(table, field)?;
                Dense::copy_of(&(0..table.rows).map(|row| length(&column, row)).collect::<Vec<_>>())
                    .into()
            }
        };
        table.columns = vec![(VALUE.into(), values)];
        Ok(())
    }
}

enum Number {
    Whole(i128),
    /// It prints with no more digits than its type holds.
    Single(f32),
    Double(f64),
}

fn number(dtype: DType, bytes: &[u8]) -> Number {
    fn read<T: bytemuck::Pod>(bytes: &[u8]) -> T {
        bytemuck::pod_read_unaligned(bytes)
    }
    match dtype {
        DType::Bool | DType::U8 => Number::Whole(read::<u8>(bytes).into()),
        DType::I8 => Number::Whole(read::<i8>(bytes).into()),
        DType::U16 => Number::Whole(read::<u16>(bytes).into()),
        DType::I16 => Number::Whole(read::<i16>(bytes).into()),
        DType::U32 => Number::Whole(read::<u32>(bytes).into()),
        DType::I32 => Number::Whole(read::<i32>(bytes).into()),
        DType::U64 => Number::Whole(read::<u64>(bytes).into()),
        DType::I64 => Number::Whole(read::<i64>(bytes).into()),
        DType::F16 => Number::Single(read::<f16>(bytes).into()),
        DType::BF16 => Number::Single(read::<bf16>(bytes).into()),
        DType::F32 => Number::Single(read(bytes)),
        DType::F64 => Number::Double(read(bytes)),
        DType::Bytes | DType::Str => unreachable!("arrays hold numbers"),
    }
}

fn texts(column: &Column, field: &str, refuses_missing: bool) -> Result<Strings, RowError> {
    let (dtype, mut text, mut lens) = (column.dtype(), Vec::new(), Vec::new());
    for row in 0..column.rows() {
        let start = text.len();
        let is_present = match (&column.values, column.array(row)) {
            _ if column.is_null(row) => false,
            (Values::Strings(strings), _) => {
                text.extend_from_slice(strings.views.get(row));
                true
            }
            (_, Some((bytes, _))) if Some(bytes.len()) == dtype.size() => {
                write_number(dtype, bytes, &mut text)
            }
            _ => return Err(fault(row, field, "this stage needs one value for each record")),
        };
        if !is_present && refuses_missing {
            return Err(fault(
                row,
                field,
                "the value is missing; add fill_null or a filter before this stage",
            ));
        } else if !is_present {
            text.extend_from_slice(MISSING);
        }
        lens.push(text.len() - start);
    }
    Ok(Strings { dtype: DType::Bytes, views: Views::packed(text.into(), lens) })
}

/// Returns `false` for NaN, which stands for a missing number.
fn write_number(dtype: DType, bytes: &[u8], text: &mut Vec<u8>) -> bool {
    // Adding 0 turns -0 into 0.
    let written = match number(dtype, bytes) {
        Number::Whole(flag) if dtype == DType::Bool => write!(text, "{}", flag != 0),
        Number::Whole(whole) => write!(text, "{whole}"),
        Number::Single(single) if !single.is_nan() => write!(text, "{}", single + 0.0),
        Number::Double(double) if !double.is_nan() => write!(text, "{}", double + 0.0),
        _ => return false,
    };
    written.is_ok()
}

fn length(column: &Column, row: usize) -> f32 {
    let length = match (&column.values, column.array(row)) {
        (Values::Ragged(ragged), _) => (ragged.offsets[row + 1] - ragged.offsets[row]) as f32,
        (Values::Strings(strings), _) => {
            let bytes = strings.views.get(row);
            let text = str::from_utf8(bytes).ok().filter(|_| strings.dtype == DType::Str);
            text.map_or(bytes.len(), |text| text.chars().count()) as f32
        }
        (_, Some((_, [first, ..]))) => *first as f32,
        (_, Some((bytes, []))) if !bytes.is_empty() => match number(column.dtype(), bytes) {
            Number::Whole(whole) => whole as f32,
            Number::Single(single) => single,
            Number::Double(double) => double as f32,
        },
        _ => 0.0,
    };
    if length.is_nan() { 0.0 } else { length }
}
