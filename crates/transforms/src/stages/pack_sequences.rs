//! `pack_sequences`: joins documents into rows of one length.
//!
//! Rows are made as they are read, and may wait in a window. So they carry only their segments'
//! lengths, and get `segment_ids` and `positions` when a batch takes them.

use std::ops::Range;

use forebay_columns::{Dense, Ragged, RowError, Table};
use forebay_plan::{DType, Error, Result, Shape, stages::PackSequences};

use crate::{
    context::{Context, Live, take_column},
    literal,
    op::{Op, TableOp},
    rows,
    scope::{Scope, Type},
    token_fields::{IGNORED, LABELS, POSITIONS, SEGMENT_IDS},
};

/// The lengths of a row's segments. No file can have this name.
const SEGMENTS: &str = "\0segments";

/// Narrows `scope` to the fields that may be packed: those that hold a list of numbers.
pub(crate) fn keep_lists(stage: &PackSequences, scope: &mut Scope) -> Result<()> {
    let field = &stage.field;
    match scope.get(field)? {
        Some(known) if !known.may_be_list() => {
            let hint = if known.dtype.size().is_none() { "; add tokenize first" } else { "" };
            return Err(
                known.refuse(field, &format!("but this stage needs a list of numbers{hint}"))
            );
        }
        Some(known) => drop(filler(stage, field, known.dtype)?),
        None => scope.set(field, None)?,
    }
    scope.fields.retain(|(_, known)| known.as_ref().is_none_or(Type::may_be_list));
    Ok(())
}

/// Takes `scope` from the lists of a document to the fields of a row that has just been made.
pub(crate) fn pack_fields(
    stage: &PackSequences,
    unpacked: &[String],
    scope: &mut Scope,
) -> Result<()> {
    scope.fields.retain(|(name, _)| !unpacked.contains(name));
    for known in scope.fields.iter_mut().filter_map(|(_, known)| known.as_mut()) {
        known.shape = Shape::Array(vec![Some(stage.length as usize)]);
    }
    scope.set(SEGMENTS, Some(Type::new(DType::I32, Shape::Ragged(Vec::new()))))
}

/// The work that is left for a row's batch.
pub(super) fn plan(stage: PackSequences, scope: &mut Scope) -> Result<Op> {
    let length = stage.length as usize;
    scope.remove(SEGMENTS);
    for name in [SEGMENT_IDS, POSITIONS] {
        scope.add(name, Some(Type::new(DType::I32, Shape::Array(vec![Some(length)]))))?;
    }
    Ok(Op::table(Segments { length, has_ids: true, has_positions: true }))
}

/// What fills the end of a row in the field `name`.
fn filler(stage: &PackSequences, name: &str, dtype: DType) -> Result<Vec<u8>> {
    if name == stage.field {
        return literal::encode(&stage.pad.into(), dtype).map_err(|error| error.context("pad"));
    }
    let ignored = (name == LABELS).then(|| literal::encode(&IGNORED.into(), dtype).ok());
    Ok(ignored.flatten().unwrap_or_else(|| vec![0]))
}

/// Some tokens of one row of a table of documents.
#[derive(Clone, Debug)]
pub struct Cut<'a> {
    /// The table.
    pub documents: &'a Table,
    /// The document's row.
    pub row: usize,
    /// The tokens.
    pub tokens: Range<usize>,
}

/// How many tokens a row of `documents` has in the field `name`.
pub fn list_len(documents: &Table, name: &str, row: usize) -> Option<usize> {
    let column = documents.get(name)?;
    Some(rows::list(column, row)?.len() / column.dtype().size()?)
}

/// A row for each list of cuts, with all `fields` but the `unpacked` ones. Each field has the tokens
/// of its cuts.
pub fn pack(
    stage: &PackSequences,
    unpacked: &[String],
    fields: &Table,
    packed_rows: &[Vec<Cut>],
) -> Result<Table> {
    let mut table = Table::new(packed_rows.len());
    for (name, column) in &fields.columns {
        if unpacked.iter().any(|own| **own == **name) {
            continue;
        }
        let dtype = column.dtype();
        let (filler, size) = (filler(stage, name, dtype)?, dtype.size().unwrap_or(1));
        let mut packed = Dense::stale(dtype, vec![table.rows, stage.length as usize]);
        let row_bytes = packed.row_bytes();
        for (mut rest, cuts) in packed.data.chunks_exact_mut(row_bytes).zip(packed_rows) {
            for Cut { documents, row, tokens } in cuts {
                let own = documents.get(name).filter(|own| own.dtype() == dtype);
                let list = own.and_then(|own| rows::list(own, *row)).unwrap_or_default();
                let values = list.get(tokens.start * size..tokens.end * size).ok_or_else(|| {
                    Error::data(format!(
                        "field {name:?} must be a list of {dtype} in every record, and as long as \
                         when it was measured"
                    ))
                })?;
                let slot;
                (slot, rest) = rest.split_at_mut(values.len());
                slot.copy_from_slice(values);
            }
            rows::repeat_into(rest, &filler);
        }
        table.set(name.clone(), packed);
    }
    let (mut lens, mut offsets) = (Vec::new(), vec![0]);
    for cuts in packed_rows {
        lens.extend(cuts.iter().map(|cut| cut.tokens.len() as i32));
        offsets.push(lens.len() as i64);
    }
    table.set(SEGMENTS, Ragged { offsets, items: Box::new(Dense::copy_of(&lens).into()) });
    Ok(table)
}

/// Spells out a row's segments.
struct Segments {
    length: usize,
    has_ids: bool,
    has_positions: bool,
}

impl TableOp for Segments {
    fn prune(&mut self, live: &mut Live) -> bool {
        (self.has_ids, self.has_positions) = (live.remove(SEGMENT_IDS), live.remove(POSITIONS));
        live.insert(SEGMENTS.to_owned());
        true
    }

    fn touches(&self, field: &str) -> bool {
        [SEGMENT_IDS, POSITIONS].contains(&field)
    }

    fn describe(&self) -> String {
        format!("rows of {}", self.length)
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let segments = take_column(table, SEGMENTS)?;
        let spell = |value_at: fn(i32, i32) -> i32| {
            let mut out = Dense::stale(DType::I32, vec![segments.rows(), self.length]);
            for (row, mut rest) in out.data.typed_mut().chunks_exact_mut(self.length).enumerate() {
                let lens = rows::list(&segments, row).unwrap_or_default().as_chunks().0;
                for (id, len) in (1..).zip(lens) {
                    let slots: &mut [i32];
                    (slots, rest) = rest.split_at_mut(i32::from_le_bytes(*len) as usize);
                    for (position, slot) in slots.iter_mut().enumerate() {
                        *slot = value_at(id, position as i32);
                    }
                }
                rest.fill(0);
            }
            out
        };
        if self.has_ids {
            table.set(SEGMENT_IDS, spell(|id, _| id));
        }
        if self.has_positions {
            table.set(POSITIONS, spell(|_, position| position));
        }
        Ok(())
    }
}
