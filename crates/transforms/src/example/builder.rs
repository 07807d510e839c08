//! Collects one feature's values into a column.

use forebay_columns::{Buffer, Column, Dense, Ragged, Strings, View, Views};

use super::{
    Feature,
    wire::{Kind, MALFORMED, Malformed, Reader, Run},
};
use crate::MAX_VALUE_BYTES;

/// A column under construction.
pub(super) struct Builder<'a> {
    feature: &'a Feature,
    numbers: Buffer,
    strings: Vec<View>,
    /// Where each row ends, if the column is ragged.
    offsets: Option<Vec<i64>>,
    items: usize,
    /// The buffer number that defaults get: the one after the records' own.
    defaults: u32,
}

/// Why a feature could not be read.
pub(super) enum Problem {
    Missing,
    Other(String),
}

impl<'a> Builder<'a> {
    pub fn new(feature: &'a Feature, records: &Views) -> Self {
        let size = feature.kind.dtype().size().unwrap_or(0);
        // A wrong shape must not reserve more than the records could hold.
        let count = match feature.count().unwrap_or(1) {
            1 => records.len(),
            count => count.saturating_mul(records.len()).min(records.value_bytes()),
        };
        let ragged = match &feature.shape {
            Some(dims) => feature.kind == Kind::Bytes && !dims.is_empty(),
            None => true,
        };
        Self {
            feature,
            numbers: Buffer::with_capacity(count * size),
            strings: Vec::with_capacity(if size == 0 { records.len() } else { 0 }),
            offsets: ragged.then(|| vec![0]),
            items: 0,
            defaults: records.buffers.len() as u32,
        }
    }

    /// Adds a row from a `Feature` message, which is empty if the record has none.
    #[inline]
    pub fn push(&mut self, message: Reader, buffer: u32) -> Result<(), Problem> {
        let Self { feature, numbers, strings, .. } = self;
        let most = feature.count().unwrap_or(MAX_VALUE_BYTES / 16);
        let mut left = most;
        let count = read(feature, message, |run| {
            // Values past the limit are only counted, for the error.
            let Some(room) = left.checked_sub(run.len()) else { return Ok(()) };
            left = room;
            match run {
                Run::Bytes(range) => strings.push(View::new(buffer, range)),
                Run::Floats(floats) => numbers.extend_from_slice(floats),
                Run::Ints(ints, count) => {
                    ints.varints(numbers.extend_stale(8 * count).as_chunks_mut().0)?
                }
            }
            Ok(())
        })?;
        if let Some(count) = count.filter(|&count| count > most) {
            return Err(Problem::Other(format!("its length is {count}, over the limit of {most}")));
        }
        self.items += match (count, self.feature.count()) {
            (Some(count), _) => count,
            (None, None) => 0,
            (None, Some(count)) => self.push_default(count).map(|()| count)?,
        };
        if let Some(offsets) = &mut self.offsets {
            offsets.push(self.items as i64);
        }
        Ok(())
    }

    fn push_default(&mut self, count: usize) -> Result<(), Problem> {
        let values = self.feature.default.as_ref().ok_or(Problem::Missing)?;
        let mut start = 0;
        for (index, value) in values.iter().enumerate().cycle().take(count) {
            if self.feature.kind == Kind::Bytes {
                start = if index == 0 { 0 } else { start + values[index - 1].len() };
                self.strings.push(View::new(self.defaults, start..start + value.len()));
            } else {
                self.numbers.extend_from_slice(value);
            }
        }
        Ok(())
    }

    /// Adds a row of one string.
    #[inline]
    pub fn push_string(&mut self, string: View) {
        self.strings.push(string);
    }

    /// Adds rows of one number each, given as their bits.
    #[inline]
    pub fn push_numbers(&mut self, cells: &[u64]) {
        if self.feature.kind == Kind::Int {
            return self.numbers.extend_from_slice(bytemuck::cast_slice(cells));
        }
        let slots = self.numbers.extend_stale(4 * cells.len()).as_chunks_mut().0;
        slots.iter_mut().zip(cells).for_each(|(slot, &bits)| *slot = (bits as u32).to_le_bytes());
    }

    pub fn finish(self, records: &Views) -> Column {
        let dtype = self.feature.kind.dtype();
        let values = if self.feature.kind == Kind::Bytes {
            let mut buffers = records.buffers.clone();
            buffers.extend(self.feature.default.as_ref().map(|values| values.concat().into()));
            Column::from(Strings { dtype, views: Views { buffers, views: self.strings } })
        } else {
            let shape = match &self.feature.shape {
                Some(dims) => [&[records.len()], &dims[..]].concat(),
                None => vec![self.items],
            };
            Dense { dtype, shape, data: self.numbers }.into()
        };
        match self.offsets {
            Some(offsets) => Ragged { offsets, items: Box::new(values) }.into(),
            None => values,
        }
    }
}

/// The bits of a feature that is one number.
pub(super) fn one_number(feature: &Feature, message: Reader) -> Result<u64, Problem> {
    let widen = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let mut bits = 0;
    let count = read(feature, message, |run| {
        match run {
            Run::Ints(mut ints, 1) => bits = ints.varint()?,
            Run::Floats(floats) if floats.len() == 4 => bits = widen(floats),
            _ => {}
        }
        Ok(())
    })?;
    match (count, &feature.default) {
        (Some(_), _) => Ok(bits),
        (None, Some(default)) => Ok(widen(&default[0])),
        (None, None) => Err(Problem::Missing),
    }
}

/// Hands over a feature's values and counts them. One with no kind counts as absent.
#[inline]
fn read<'a>(
    feature: &Feature,
    message: Reader<'a>,
    take: impl FnMut(Run<'a>) -> Result<(), Malformed>,
) -> Result<Option<usize>, Problem> {
    let malformed = |_| Problem::Other(MALFORMED.to_owned());
    let Some(list) = message.list().map_err(malformed)? else { return Ok(None) };
    if list.kind != feature.kind {
        let (found, expected) = (list.kind.dtype(), feature.kind.dtype());
        return Err(Problem::Other(format!("it holds {found}, not {expected}")));
    }
    let count = list.for_each(take).map_err(malformed)?;
    match feature.count() {
        Some(expected) if count != expected && feature.is_sequence => Err(Problem::Other(format!(
            "its length is {count}, but the shape {:?} of a step takes {expected}",
            feature.shape.as_deref().unwrap_or_default()
        ))),
        Some(expected) if count != expected => Err(Problem::Other(format!(
            "its length is {count}, but its shape {:?} takes {expected}; use VarLen if lengths differ",
            feature.shape.as_deref().unwrap_or_default()
        ))),
        _ => Ok(Some(count)),
    }
}
