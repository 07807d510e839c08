//! Joining parts into a batch, and the `pad` and `mask` arguments of `batch`.

use forebay_columns::{
    Arrays, Buffer, Column, Dense, RowError, Shapes, Table, Values, View, Views, share_long_rows,
};
use forebay_plan::{Args, DType, Plan, Result, Shape, stages::CausalLm};

use crate::{
    context::fault,
    literal, rows,
    scope::{Scope, Type},
    token_fields::{IGNORED, LABELS},
};

/// The most bytes that padding may make of one field of one batch.
const MAX_PADDED_BYTES: usize = 4 << 30;

/// What `batch` does to the fields.
#[derive(Default)]
pub(crate) struct Batcher {
    /// The index of `batch` in the pipeline.
    pub stage: Option<usize>,
    pub size: usize,
    pub pad: Args,
    pub mask: Option<String>,
    /// Whether `causal_lm` has made labels, which have to be ignored in the filler of a short batch.
    pub has_labels: bool,
    /// Whether it only joins parts, and neither settles, pads, stacks nor fills them.
    pub keeps_records: bool,
}

impl Batcher {
    pub fn new(plan: &Plan) -> Self {
        let Some(batch) = plan.sequence().batching() else { return Self::default() };
        Self {
            stage: plan.batch_index(),
            size: batch.size as usize,
            pad: batch.pad.0.clone(),
            mask: batch.mask.clone(),
            keeps_records: !batch.stacks,
            ..Self::default()
        }
    }

    /// The fields of a batch, given those of a record after the last stage.
    pub fn check_in(&self, plan: &Plan, scope: &Scope) -> Result<Scope> {
        self.check(scope).map_err(|error| match self.stage {
            Some(index) => plan.stage_error(index, error),
            None => error,
        })
    }

    fn check(&self, scope: &Scope) -> Result<Scope> {
        let mut scope = scope.clone();
        for (name, filler) in &self.pad {
            // After a `map`, only its records show that they are packed, and so have no such field.
            if self.has_labels && name == CausalLm::FIELDS[3] && scope.get(name).is_err() {
                continue;
            }
            let Some(known) = scope.get(name).map_err(|error| error.context("pad"))? else {
                continue;
            };
            let shape = match &known.shape {
                _ if known.dtype.size().is_none() => {
                    return Err(known.refuse(name, "but only numbers can be padded"));
                }
                Shape::Ragged(item) => {
                    Shape::Array([None].into_iter().chain(item.iter().copied().map(Some)).collect())
                }
                Shape::Array(dims) if dims.is_empty() => {
                    return Err(known.refuse(name, "so there is nothing to pad"));
                }
                shape => shape.clone(),
            };
            literal::encode(filler, known.dtype)
                .map_err(|error| error.context(format_args!("pad of {name:?}")))?;
            scope.set(name, Some(Type { shape, ..known }))?;
        }
        if let Some(mask) = &self.mask {
            let flag = Some(Type::new(DType::Bool, Shape::SCALAR));
            scope.add(mask, flag).map_err(|error| error.context("mask"))?;
        }
        Ok(scope)
    }

    /// Applies the rules for missing values. Doing so part by part lets their records be skipped.
    pub fn settle(&self, part: &mut Table) -> Result<(), RowError> {
        if self.keeps_records {
            return Ok(());
        }
        let padded = |name: &str| self.pad.contains_key(name);
        part.columns
            .iter_mut()
            .try_for_each(|(name, column)| settle_nulls(column, name, padded(name)))
    }

    pub fn collate(&self, mut parts: Vec<Table>) -> Result<Table, RowError> {
        if parts.len() > 1 {
            for (_, column) in parts.iter_mut().flat_map(|part| &mut part.columns) {
                share_long_rows(column);
            }
        }
        let mut batch = Table::concat(parts).map_err(|error| RowError::new(0, error.message()))?;
        if self.keeps_records {
            batch.columns.iter_mut().for_each(|(_, column)| column.compact());
            return Ok(batch);
        }
        for (name, column) in &mut batch.columns {
            if let Some(filler) = self.pad.get(&**name) {
                let filler = literal::encode(filler, column.dtype());
                pad(column, name, &filler.map_err(|error| fault(0, name, error))?)?;
            }
            if let Values::Arrays(arrays) = &mut column.values {
                let shape = arrays.common_shape().map_err(|error| uneven(arrays, name, error))?;
                arrays.shapes = Shapes::Same(shape.to_vec());
                // Compacting would copy these rows, and finishing would copy them again.
                if arrays.views.held_bytes() > 2 * arrays.views.value_bytes() {
                    column.values = Values::Dense(arrays.stack()?);
                }
            }
            column.compact();
        }
        Ok(batch)
    }

    pub fn finish(&self, batch: &mut Table) -> Result<(), RowError> {
        if self.keeps_records {
            return Ok(());
        }
        stack(batch)?;
        if let Some(mask) = &self.mask {
            let rows = batch.rows;
            batch.rows = rows.max(self.size);
            for (name, column) in &mut batch.columns {
                fill(column, batch.rows);
                if let Values::Dense(dense) = &mut column.values
                    && self.has_labels
                    && **name == *LABELS
                    && let Ok(ignored) = literal::encode(&IGNORED.into(), dense.dtype)
                {
                    let start = rows * dense.row_bytes();
                    rows::repeat_into(&mut dense.data[start..], &ignored);
                }
            }
            let mut flags = Dense::stale(DType::Bool, vec![batch.rows]);
            flags.data[..rows].fill(1);
            flags.data[rows..].fill(0);
            batch.set(mask.as_str(), flags);
        }
        Ok(())
    }
}

/// Makes each column of arrays contiguous.
pub(crate) fn stack(batch: &mut Table) -> Result<(), RowError> {
    for (_, column) in &mut batch.columns {
        if let Values::Arrays(arrays) = &column.values {
            column.values = Values::Dense(arrays.stack()?);
        }
    }
    Ok(())
}

/// A missing float is NaN and a missing list is empty, as their placeholders are. Only strings
/// keep their marks.
fn settle_nulls(column: &mut Column, name: &str, padded: bool) -> Result<(), RowError> {
    let holds_nan = column.dtype().is_float();
    match (rows::first_null(column), &mut column.values) {
        (_, Values::Strings(_)) => return Ok(()),
        (_, Values::Ragged(ragged)) => {
            settle_nulls(&mut ragged.items, name, false).map_err(|error| RowError {
                row: rows::row_of_item(&ragged.offsets, error.row),
                ..error
            })?
        }
        (Some(_), Values::Arrays(_)) if padded => {}
        (Some(row), _) if !holds_nan => {
            let problem = format!(
                "the value is missing, which {} cannot express; add fill_null({{{name:?}: ...}})",
                column.dtype()
            );
            return Err(fault(row, name, problem));
        }
        _ => {}
    }
    column.nulls = None;
    Ok(())
}

fn uneven(arrays: &Arrays, name: &str, error: RowError) -> RowError {
    let remedy = match arrays.shapes.get(error.row).len() {
        3 => format!("add resize({name:?}, (height, width)) or a crop"),
        _ => format!("pad it with batch(pad={{{name:?}: 0}})"),
    };
    fault(error.row, name, format_args!("{}; {remedy}", error.message))
}

/// Extends every row to the largest size in each dimension.
fn pad(column: &mut Column, name: &str, filler: &[u8]) -> Result<(), RowError> {
    let (count, dtype) = (column.rows(), column.dtype());
    let (mut largest, rows): (Vec<usize>, Vec<_>) = match &column.values {
        Values::Arrays(arrays) if arrays.common_shape().is_err() => {
            let rows =
                (0..count).map(|row| (arrays.views.get(row), arrays.shapes.get(row).to_vec()));
            let rank = (0..count).map(|row| arrays.shapes.get(row).len()).max();
            (vec![0; rank.unwrap_or(0)], rows.collect())
        }
        Values::Ragged(ragged) => {
            let Values::Dense(items) = &ragged.items.values else {
                return Err(fault(0, name, "only lists of numbers can be padded"));
            };
            let (len, item) = (items.row_bytes(), &items.shape[1..]);
            let longest = ragged.offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize);
            let (row, longest) = longest.enumerate().max_by_key(|row| row.1).unwrap_or_default();
            let mut out = padded(dtype, [&[count, longest], item].concat(), name, row)?;
            for (row, pair) in ragged.offsets.windows(2).enumerate() {
                let values = &items.data[pair[0] as usize * len..pair[1] as usize * len];
                let slot = &mut out.data[row * longest * len..][..longest * len];
                slot[..values.len()].copy_from_slice(values);
                rows::repeat_into(&mut slot[values.len()..], filler);
            }
            *column = out.into();
            return Ok(());
        }
        _ => return Ok(()),
    };
    for (row, (data, shape)) in rows.iter().enumerate() {
        if shape.len() != largest.len() && !data.is_empty() {
            let rank = largest.len();
            let problem = format!("its shape is {shape:?}, but others have {rank} dimensions");
            return Err(fault(row, name, problem));
        }
        for (most, &dim) in largest.iter_mut().zip(shape) {
            *most = dim.max(*most);
        }
    }
    let longest = (0..count).max_by_key(|&row| rows[row].0.len()).unwrap_or(0);
    let mut out = padded(dtype, [&[count], &largest[..]].concat(), name, longest)?;
    rows::repeat_into(&mut out.data, filler);
    let len = out.row_bytes();
    for (row, (data, shape)) in rows.iter().enumerate().filter(|(_, row)| !row.0.is_empty()) {
        copy_into_corner(data, shape, &mut out.data[row * len..][..len], &largest);
    }
    *column = out.into();
    Ok(())
}

fn padded(dtype: DType, shape: Vec<usize>, name: &str, row: usize) -> Result<Dense, RowError> {
    let bytes = shape.iter().fold(dtype.size().unwrap_or(1), |len, &dim| len.saturating_mul(dim));
    if bytes > MAX_PADDED_BYTES {
        let problem =
            format!("padding to {shape:?} is over the limit of 4 GiB; use smaller batches");
        return Err(fault(row, name, problem));
    }
    Ok(Dense::stale(dtype, shape))
}

/// Copies an array that is not empty to the start of each dimension of a larger one.
fn copy_into_corner(data: &[u8], shape: &[usize], out: &mut [u8], out_shape: &[usize]) {
    if shape.get(1..) == out_shape.get(1..) {
        return out[..data.len()].copy_from_slice(data);
    }
    let slots = out.chunks_exact_mut(out.len() / out_shape[0]);
    for (data, slot) in data.chunks_exact(data.len() / shape[0]).zip(slots) {
        copy_into_corner(data, &shape[1..], slot, &out_shape[1..]);
    }
}

/// Adds zeros or empty values, up to `rows` rows.
fn fill(column: &mut Column, rows: usize) {
    let extra = rows - column.rows();
    if extra == 0 {
        return;
    }
    if let Some(nulls) = &mut column.nulls {
        nulls.resize(rows, false);
    }
    match &mut column.values {
        Values::Dense(dense) => {
            let mut data = Buffer::with_capacity(rows * dense.row_bytes());
            data.extend_from_slice(&dense.data);
            data.extend_stale(extra * dense.row_bytes()).fill(0);
            (dense.data, dense.shape[0]) = (data, rows);
        }
        Values::Strings(strings) => {
            let Views { buffers, views } = &mut strings.views;
            buffers.resize_with(buffers.len().max(1), Default::default);
            views.resize(rows, View::new(0, 0..0));
        }
        Values::Ragged(ragged) => ragged.offsets.resize(rows + 1, ragged.offsets[rows - extra]),
        Values::Arrays(_) => unreachable!("arrays are stacked first"),
    }
}
