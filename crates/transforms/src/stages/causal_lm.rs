//! `causal_lm`: replaces tokens with the inputs and labels of a causal language model.

use forebay_columns::{Column, Dense, Ragged, RowError, Table};
use forebay_plan::{
    DType, Result, Shape,
    stages::{self, CausalLm},
};

use crate::{
    context::{Context, Live, fault, take_column},
    op::{Op, TableOp},
    rows,
    scope::{Scope, Type},
    token_fields::{IGNORED, LABELS, LOSS_MASK, POSITIONS, SEGMENT_IDS},
};

pub(super) fn plan(stage: stages::CausalLm, scope: &mut Scope) -> Result<Op> {
    let stages::CausalLm { field, shift } = stage;
    let present = |name: &str| scope.names().any(|own| own == name).then(|| name.to_owned());
    let (labels, loss_mask) = (present(LABELS), present(LOSS_MASK));
    let segment_ids = present(SEGMENT_IDS);
    // A packed mask would hide the documents' bounds from transformers, so one is only read.
    let attention_mask = present(CausalLm::FIELDS[3]);
    let is_packed = segment_ids.is_some();
    let mut op =
        Labels { field, labels, loss_mask, segment_ids, attention_mask, shift, is_fixed: false };

    let shape = scope.get(&op.field)?.map(|known| known.shape);
    for name in op.inputs() {
        let is_integer = |known: &Type| known.may_be_list() && !known.dtype.is_float();
        if let Some(known) = scope.get(name)?.filter(|known| !is_integer(known)) {
            let hint = if known.dtype.size().is_none() { "; add tokenize first" } else { "" };
            return Err(
                known.refuse(name, &format!("but this stage needs a list of integers{hint}"))
            );
        }
    }
    for name in op.inputs().map(String::as_str).chain(is_packed.then_some(POSITIONS)) {
        scope.remove(name);
    }
    op.is_fixed = is_packed || shape.as_ref().is_some_and(|shape| shape.dims().is_some());
    let shape = shape.map(|shape| match shape.dims() {
        Some(_) => shape,
        None if is_packed => Shape::Array(vec![None]),
        None => Shape::Ragged(Vec::new()),
    });
    for &name in op.outputs() {
        scope.remove(name);
        scope.set(name, shape.clone().map(|shape| Type::new(DType::I64, shape)))?;
        if !op.is_fixed {
            scope.pad.insert(name.to_owned(), if name == LABELS { IGNORED } else { 0 }.into());
        }
    }
    Ok(Op::table(op))
}

struct Labels {
    field: String,
    /// Each of these is the field's name, if the records have it.
    labels: Option<String>,
    loss_mask: Option<String>,
    segment_ids: Option<String>,
    attention_mask: Option<String>,
    shift: bool,
    /// Whether all rows have one length.
    is_fixed: bool,
}

impl Labels {
    fn inputs(&self) -> impl Iterator<Item = &String> {
        let optional = [&self.labels, &self.loss_mask, &self.segment_ids, &self.attention_mask];
        [&self.field].into_iter().chain(optional.into_iter().flatten())
    }

    fn outputs(&self) -> &'static [&'static str] {
        let all = &CausalLm::FIELDS;
        if self.segment_ids.is_some() { &all[..3] } else { all }
    }

    /// The values of a field that has one for each token, if the records have that field.
    fn beside(
        &self,
        table: &mut Table,
        name: &Option<String>,
        offsets: &[i64],
    ) -> Result<Option<Dense>, RowError> {
        let Some(name) = name else { return Ok(None) };
        let (values, own_offsets) = integers(&take_column(table, name)?, name)?;
        match own_offsets.iter().zip(offsets).position(|(own, other)| own != other) {
            None => Ok(Some(values)),
            Some(end) => {
                Err(fault(end - 1, name, format!("it is not as long as {:?}", self.field)))
            }
        }
    }
}

impl TableOp for Labels {
    fn prune(&mut self, live: &mut Live) -> bool {
        let is_needed = self.outputs().iter().filter(|name| live.remove(**name)).count() > 0;
        if is_needed {
            live.extend(self.inputs().cloned());
        }
        is_needed
    }

    fn touches(&self, field: &str) -> bool {
        self.inputs().any(|name| name == field) || self.outputs().contains(&field)
    }

    fn describe(&self) -> String {
        format!("{} into {}", self.field, self.outputs().join(", "))
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let (ids, offsets) = integers(&take_column(table, &self.field)?, &self.field)?;
        let has_other_len = |ends: &[i64]| self.is_fixed && ends[1] - ends[0] != offsets[1];
        if let Some(row) = offsets.windows(2).position(has_other_len) {
            return Err(fault(row, &self.field, "packed rows must all have one length"));
        }
        let stored_labels = self.beside(table, &self.labels, &offsets)?;
        let loss_mask = self.beside(table, &self.loss_mask, &offsets)?;
        let packed_segments = self.beside(table, &self.segment_ids, &offsets)?;
        let attention_mask = self.beside(table, &self.attention_mask, &offsets)?;

        // A row that is not packed is one segment, apart from any padding that it was stored with.
        let ones = || {
            let mut ones = Dense::stale(DType::I64, ids.shape.clone());
            ones.data.typed_mut().fill(1_i64);
            ones
        };
        let segments = packed_segments.or(attention_mask).unwrap_or_else(ones);
        let mut labels = stored_labels.unwrap_or_else(|| Dense::copy_of(ids.data.typed::<i64>()));
        if let Some(mask) = loss_mask {
            for (label, &counts) in labels.data.typed_mut().iter_mut().zip(mask.data.typed::<i64>())
            {
                *label = if counts != 0 { *label } else { IGNORED };
            }
        }
        let mut positions = Dense::stale(DType::I64, ids.shape.clone());
        for row in offsets.windows(2).map(|ends| ends[0] as usize..ends[1] as usize) {
            let labels = &mut labels.data.typed_mut()[row.clone()];
            let positions = &mut positions.data.typed_mut()[row.clone()];
            label_row(&segments.data.typed()[row], labels, positions, self.shift);
        }

        for (&name, mut values) in self.outputs().iter().zip([ids, labels, positions, segments]) {
            if self.is_fixed {
                values.shape = vec![table.rows, values.shape[0] / table.rows];
                table.set(name, values);
            } else {
                table
                    .set(name, Ragged { offsets: offsets.clone(), items: Box::new(values.into()) });
            }
        }
        Ok(())
    }
}

/// Numbers each segment's tokens, and ignores the labels that nothing in the segment predicts.
fn label_row(segment_ids: &[i64], labels: &mut [i64], positions: &mut [i64], shift: bool) {
    let mut start = 0;
    for segment in segment_ids.chunk_by(|a, b| a == b) {
        let own = start..start + segment.len();
        start = own.end;
        if segment[0] == 0 {
            labels[own.clone()].fill(IGNORED);
            positions[own].fill(0);
            continue;
        }
        labels[own.start] = IGNORED;
        if shift {
            labels[own.clone()].rotate_left(1);
        }
        for (position, slot) in (0..).zip(&mut positions[own]) {
            *slot = position;
        }
    }
}

/// A column's lists as int64, end to end, and where each begins and ends.
fn integers(column: &Column, name: &str) -> Result<(Dense, Vec<i64>), RowError> {
    fn widen<T: bytemuck::Pod>(list: &[u8], out: &mut [i64], convert: impl Fn(T) -> i64) {
        for (slot, bytes) in out.iter_mut().zip(list.chunks_exact(size_of::<T>())) {
            *slot = convert(bytemuck::pod_read_unaligned(bytes));
        }
    }
    if let Some(row) = rows::first_null_item(column) {
        return Err(rows::missing(row, name));
    }
    let (dtype, mut offsets, mut lists) = (column.dtype(), vec![0], Vec::new());
    for row in 0..column.rows() {
        let list = rows::list(column, row).ok_or_else(|| fault(row, name, "it is not a list"))?;
        offsets.push(offsets[row] + (list.len() / dtype.size().unwrap_or(1)) as i64);
        lists.push(list);
    }
    let mut values = Dense::stale(DType::I64, vec![offsets[lists.len()] as usize]);
    for (list, &start) in lists.into_iter().zip(&offsets) {
        let out = &mut values.data.typed_mut()[start as usize..];
        match dtype {
            DType::Bool | DType::U8 => widen::<u8>(list, out, i64::from),
            DType::I8 => widen::<i8>(list, out, i64::from),
            DType::U16 => widen::<u16>(list, out, i64::from),
            DType::I16 => widen::<i16>(list, out, i64::from),
            DType::U32 => widen::<u32>(list, out, i64::from),
            DType::I32 => widen::<i32>(list, out, i64::from),
            _ => widen::<i64>(list, out, |value| value),
        }
    }
    Ok((values, offsets))
}
