//! What `hash` and `lookup` share: each string or integer of a field becomes an int64 id.

use forebay_columns::{Column, Dense, RowError, Table, Values};
use forebay_plan::{DType, Result};

use crate::{
    context::{Context, Live, fault, take_column},
    convert::number,
    flat,
    op::{Op, TableOp},
    scope::{Scope, Type},
};

/// Gives values their ids.
pub(crate) trait Ids: Send + Sync + 'static {
    /// The id of a string, or of an integer's decimal digits, or why it has none.
    fn id(&self, text: &[u8]) -> Result<i64, String>;
}

pub(crate) fn plan(scope: &mut Scope, field: String, ids: impl Ids) -> Result<Op> {
    if let Some(known) = scope.get(&field)? {
        if known.dtype.is_float() {
            return Err(known.refuse(&field, "but this stage takes strings or integers; cast it"));
        }
        scope.set(&field, Some(Type { dtype: DType::I64, ..known }))?;
    }
    Ok(Op::table(Replace { field, ids }))
}

struct Replace<T> {
    field: String,
    ids: T,
}

impl<T: Ids> TableOp for Replace<T> {
    fn prune(&mut self, live: &mut Live) -> bool {
        live.contains(&self.field)
    }

    fn touches(&self, field: &str) -> bool {
        self.field == field
    }

    fn describe(&self) -> String {
        self.field.clone()
    }

    fn run(&self, table: &mut Table, _: &Context) -> Result<(), RowError> {
        let column = take_column(table, &self.field)?;
        let values = match &column.values {
            Values::Ragged(ragged) => &*ragged.items,
            _ => &column,
        };
        let ids = self.ids_of(values);
        let ids = ids.map_err(|(at, why)| fault(flat::row_of(&column, at), &self.field, why))?;
        table.set(self.field.as_str(), flat::shaped_like(&column, ids));
        Ok(())
    }
}

impl<T: Ids> Replace<T> {
    /// The id of every value, or the index of one that has none. A missing value stays missing.
    fn ids_of(&self, column: &Column) -> Result<Dense, (usize, String)> {
        let is_missing = missing_values(column);
        let id = |at: usize, text: &[u8]| match is_missing.get(at) {
            Some(true) => Ok(0),
            _ => self.ids.id(text).map_err(|why| (at, why)),
        };
        if let Values::Strings(strings) = &column.values {
            let mut ids = Dense::stale(DType::I64, vec![strings.views.len()]);
            for (at, slot) in ids.data.typed_mut().iter_mut().enumerate() {
                *slot = id(at, strings.views.get(at))?;
            }
            return Ok(ids);
        }
        const BLOCK: usize = 64;
        let (bytes, size) = (flat::bytes(column), column.dtype().size().unwrap_or(1));
        let mut ids = Dense::stale(DType::I64, vec![bytes.len() / size]);
        let (mut integers, mut digits) = ([0; BLOCK], itoa::Buffer::new());
        for (at, slot) in ids.data.typed_mut().iter_mut().enumerate() {
            if at.is_multiple_of(BLOCK) {
                number::load_ints(&bytes[at * size..], column.dtype(), &mut integers);
            }
            // Digits come faster from 64 bits than from 128.
            let text = match i64::try_from(integers[at % BLOCK]) {
                Ok(integer) => digits.format(integer),
                Err(_) => digits.format(integers[at % BLOCK] as u64),
            };
            *slot = id(at, text.as_bytes())?;
        }
        Ok(ids)
    }
}

/// For each value, whether it is missing. It is empty if none is.
fn missing_values(column: &Column) -> Vec<bool> {
    let mut missing = Vec::new();
    for (row, &null) in column.nulls.iter().flatten().enumerate() {
        let count = column.array(row).map_or(1, |(_, shape)| shape.iter().product());
        missing.extend(std::iter::repeat_n(null, count));
    }
    missing
}
