//! A table as a run of rows, each of which can be decoded alone.
//!
//! Numbers are little-endian, and lengths and counts take 32 bits. A row is its length, a byte that
//! says whether it is a bad record, if so a length and a message, and then a value of each column.
//! A run of values begins with a byte that says whether a null flag for each comes next.
//!
//! | form | one value |
//! | --- | --- |
//! | dense | its bytes |
//! | arrays | its rank, its dimensions and its bytes |
//! | strings | its length and its bytes |
//! | ragged | its number of items, and a run of them |
//!
//! Workers of different releases exchange [messages](to_message) of such rows, so this cannot change.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use forebay_columns::{
    Arrays, Buffer, Column, Dense, Ragged, RowError, Shapes, Strings, Table, Values, View, Views,
};
use forebay_plan::DType;
use serde::{Deserialize, Serialize};

/// What a decoder has to know besides the rows' bytes.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RowFormat(Vec<(Arc<str>, ColumnFormat)>);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct ColumnFormat {
    dtype: DType,
    form: Form,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Form {
    /// With the shape of one value.
    Dense(Vec<usize>),
    Arrays,
    Strings,
    Ragged(Box<ColumnFormat>),
}

impl RowFormat {
    pub fn of(table: &Table) -> Self {
        let columns = table.columns.iter();
        Self(columns.map(|(name, column)| (Arc::clone(name), ColumnFormat::of(column))).collect())
    }
}

impl ColumnFormat {
    fn of(column: &Column) -> Self {
        let form = match &column.values {
            Values::Dense(dense) => Form::Dense(dense.shape[1..].to_vec()),
            Values::Arrays(_) => Form::Arrays,
            Values::Strings(_) => Form::Strings,
            Values::Ragged(ragged) => Form::Ragged(Box::new(Self::of(&ragged.items))),
        };
        Self { dtype: column.dtype(), form }
    }
}

/// All rows of a table with their format before them, as a length and JSON. `faults` is in order.
pub fn to_message(table: &Table, faults: &[RowError]) -> Bytes {
    let format = serde_json::to_vec(&RowFormat::of(table)).expect("a format has no map");
    let mut out = Buffer::default();
    put_with_length(&format, &mut out);
    for row in 0..table.rows {
        encode_row(table, faults, row, &mut out);
    }
    out.freeze()
}

/// The table and the bad records of a [message](to_message), unless it is malformed.
pub fn from_message(message: &Bytes) -> Option<(Table, Vec<RowError>)> {
    let mut input = Input { bytes: message, position: 0 };
    let format_range = input.range_with_length()?;
    let format: RowFormat = serde_json::from_slice(&message[format_range]).ok()?;
    let mut decoder = Decoder::new(&format);
    while input.position < message.len() {
        decoder.decode_row(&mut input)?;
    }
    Some(decoder.finish(message))
}

/// Appends one row of `table` to `out`. `faults` is in order.
pub(crate) fn encode_row(table: &Table, faults: &[RowError], row: usize, out: &mut Buffer) {
    put_count(0, out);
    let start = out.len();
    match faults.binary_search_by_key(&row, |fault| fault.row) {
        Ok(index) => {
            out.extend_from_slice(&[1]);
            put_with_length(faults[index].message.as_bytes(), out);
        }
        Err(_) => out.extend_from_slice(&[0]),
    }
    for (_, column) in &table.columns {
        encode_values(column, row..row + 1, out);
    }
    // A row of 4 GiB or more gets a length that is too short, and so is refused when it is decoded.
    let len = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&len.to_le_bytes());
}

fn encode_values(column: &Column, rows: Range<usize>, out: &mut Buffer) {
    match column.nulls.as_ref().map(|nulls| &nulls[rows.clone()]) {
        Some(nulls) if nulls.contains(&true) => {
            out.extend_from_slice(&[1]);
            for (byte, &is_null) in out.extend_stale(nulls.len()).iter_mut().zip(nulls) {
                *byte = is_null.into();
            }
        }
        _ => out.extend_from_slice(&[0]),
    }
    match &column.values {
        Values::Dense(dense) => {
            let row_bytes = dense.row_bytes();
            out.extend_from_slice(&dense.data[rows.start * row_bytes..rows.end * row_bytes]);
        }
        Values::Arrays(arrays) => {
            for row in rows {
                let shape = arrays.shapes.get(row);
                put_count(shape.len(), out);
                for &dim in shape {
                    put_count(dim, out);
                }
                out.extend_from_slice(arrays.views.get(row));
            }
        }
        Values::Strings(strings) => {
            for row in rows {
                put_with_length(strings.views.get(row), out);
            }
        }
        Values::Ragged(ragged) => {
            for row in rows {
                let items = ragged.offsets[row] as usize..ragged.offsets[row + 1] as usize;
                put_count(items.len(), out);
                encode_values(&ragged.items, items, out);
            }
        }
    }
}

#[inline]
fn put_count(count: usize, out: &mut Buffer) {
    out.extend_from_slice(&(count as u32).to_le_bytes());
}

#[inline]
fn put_with_length(bytes: &[u8], out: &mut Buffer) {
    put_count(bytes.len(), out);
    out.extend_from_slice(bytes);
}

/// A position in encoded rows. Each method gives `None` if the bytes end too soon.
pub(crate) struct Input<'a> {
    pub bytes: &'a [u8],
    pub position: usize,
}

impl<'a> Input<'a> {
    #[inline]
    pub fn skip_row(&mut self) -> Option<()> {
        self.range_with_length().map(drop)
    }

    #[inline]
    fn range(&mut self, len: usize) -> Option<Range<usize>> {
        let range = self.position..self.position.checked_add(len)?;
        self.position = range.end;
        (range.end <= self.bytes.len()).then_some(range)
    }

    #[inline]
    fn range_with_length(&mut self) -> Option<Range<usize>> {
        let len = self.count()?;
        self.range(len)
    }

    #[inline]
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        Some(&self.bytes[self.range(len)?])
    }

    #[inline]
    fn count(&mut self) -> Option<usize> {
        Some(u32::from_le_bytes(*self.take(4)?.first_chunk()?) as usize)
    }

    #[inline]
    fn flag(&mut self) -> Option<bool> {
        Some(self.take(1)?[0] != 0)
    }
}

/// Builds a table from rows that all lie in one buffer, which its strings and arrays point into.
pub(crate) struct Decoder<'a> {
    format: &'a RowFormat,
    pub rows: usize,
    columns: Vec<ColumnDecoder<'a>>,
    faults: Vec<RowError>,
}

impl<'a> Decoder<'a> {
    pub fn new(format: &'a RowFormat) -> Self {
        let columns = format.0.iter().map(|(_, column)| ColumnDecoder::new(column)).collect();
        Self { format, rows: 0, columns, faults: Vec::new() }
    }

    /// Adds the row at the input's position, unless it is malformed.
    pub fn decode_row(&mut self, input: &mut Input<'_>) -> Option<()> {
        let end = input.count()? + input.position;
        if input.flag()? {
            let message = String::from_utf8_lossy(&input.bytes[input.range_with_length()?]);
            self.faults.push(RowError::new(self.rows, message));
        }
        for column in &mut self.columns {
            column.decode(1, input)?;
        }
        self.rows += 1;
        (input.position == end).then_some(())
    }

    /// `buffer` is the bytes of the input.
    pub fn finish(self, buffer: &Bytes) -> (Table, Vec<RowError>) {
        let mut table = Table::new(self.rows);
        for ((name, _), column) in self.format.0.iter().zip(self.columns) {
            table.columns.push((Arc::clone(name), column.finish(buffer)));
        }
        (table, self.faults)
    }
}

/// Each form uses only some of the fields.
struct ColumnDecoder<'a> {
    format: &'a ColumnFormat,
    rows: usize,
    /// The flags up to the last run that had a null.
    nulls: Vec<bool>,
    dense: Buffer,
    views: Vec<View>,
    shapes: Vec<Vec<usize>>,
    offsets: Vec<i64>,
    items: Option<Box<Self>>,
}

impl<'a> ColumnDecoder<'a> {
    fn new(format: &'a ColumnFormat) -> Self {
        let (offsets, items) = match &format.form {
            Form::Ragged(items) => (vec![0], Some(Box::new(Self::new(items)))),
            _ => (Vec::new(), None),
        };
        let (nulls, dense, views, shapes) = Default::default();
        Self { format, rows: 0, nulls, dense, views, shapes, offsets, items }
    }

    fn decode(&mut self, count: usize, input: &mut Input<'_>) -> Option<()> {
        if input.flag()? {
            let flags = input.take(count)?;
            self.nulls.resize(self.rows, false);
            self.nulls.extend(flags.iter().map(|&flag| flag != 0));
        }
        self.rows += count;
        match &self.format.form {
            Form::Dense(shape) => {
                let len = self.array_bytes(shape)?.checked_mul(count)?;
                self.dense.extend_from_slice(input.take(len)?);
            }
            Form::Arrays => {
                for _ in 0..count {
                    let rank = input.count()?;
                    let shape: Vec<_> = (0..rank).map(|_| input.count()).collect::<Option<_>>()?;
                    self.views.push(View::new(0, input.range(self.array_bytes(&shape)?)?));
                    self.shapes.push(shape);
                }
            }
            Form::Strings => {
                for _ in 0..count {
                    self.views.push(View::new(0, input.range_with_length()?));
                }
            }
            Form::Ragged(_) => {
                let items = self.items.as_mut()?;
                for _ in 0..count {
                    items.decode(input.count()?, input)?;
                    self.offsets.push(items.rows as i64);
                }
            }
        }
        Some(())
    }

    #[inline]
    fn array_bytes(&self, shape: &[usize]) -> Option<usize> {
        shape.iter().try_fold(self.format.dtype.size()?, |bytes, &dim| bytes.checked_mul(dim))
    }

    fn finish(mut self, buffer: &Bytes) -> Column {
        let dtype = self.format.dtype;
        let views = || Views { buffers: vec![buffer.clone()], views: self.views };
        let values = match (&self.format.form, self.items) {
            (_, Some(items)) => {
                let items = Box::new(items.finish(buffer));
                Values::Ragged(Ragged { offsets: self.offsets, items })
            }
            (Form::Dense(shape), None) => {
                let shape = [&[self.rows], &shape[..]].concat();
                Values::Dense(Dense { dtype, shape, data: self.dense })
            }
            (Form::Arrays, None) => {
                let shapes = match &self.shapes[..] {
                    [first, rest @ ..] if rest.iter().all(|shape| shape == first) => {
                        Shapes::Same(first.clone())
                    }
                    _ => Shapes::Each(self.shapes),
                };
                Values::Arrays(Arrays { dtype, shapes, views: views() })
            }
            (_, None) => Values::Strings(Strings { dtype, views: views() }),
        };
        if self.nulls.is_empty() {
            return Column { values, nulls: None };
        }
        self.nulls.resize(self.rows, false);
        Column { values, nulls: Some(self.nulls) }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// Three rows with every form, and nulls among both rows and items. The second is bad.
    pub fn sample() -> (Table, Vec<RowError>) {
        let views = |values: [&[u8]; 3]| Views::copy_of(values.into_iter());
        let with_nulls =
            |column: Column, nulls: [bool; 3]| Column { nulls: Some(nulls.into()), ..column };
        let mut table = Table::new(3);
        table.set("pair", Dense { shape: vec![3, 2], ..Dense::copy_of(&[1_i16, 2, 3, 4, 5, 6]) });
        let text = Strings { dtype: DType::Str, views: views(["é".as_bytes(), b"", b"abc"]) };
        table.set("text", with_nulls(text.clone().into(), [false, true, false]));
        let shapes = Shapes::Each(vec![vec![1, 2], vec![0], vec![]]);
        table.set("array", Arrays { dtype: DType::U8, shapes, views: views([b"ab", b"", b"c"]) });
        let items =
            Box::new(with_nulls(Dense::copy_of(&[7_i64, 0, 9]).into(), [false, true, false]));
        table.set("numbers", Ragged { offsets: vec![0, 2, 2, 3], items });
        table.set("words", Ragged { offsets: vec![0, 0, 0, 3], items: Box::new(text.into()) });
        (table, vec![RowError::new(1, "damaged")])
    }

    #[test]
    fn the_form_on_the_wire_stays() {
        let fixture = Bytes::from_static(include_bytes!("../fixtures/rows-v1"));
        let (table, faults) = sample();
        assert_eq!(to_message(&table, &faults), fixture);
        assert_eq!(from_message(&fixture), Some((table, faults)));
    }

    #[test]
    fn a_damaged_message_gives_whole_columns_or_nothing() {
        let (table, faults) = sample();
        let message = to_message(&table, &faults);
        for at in 0..message.len() {
            let mut damaged = message.to_vec();
            damaged[at] ^= 0x81;
            for bytes in [damaged.into(), message.slice(..at)] {
                if let Some((table, _)) = from_message(&bytes) {
                    assert!(table.columns.iter().all(|(_, column)| column.rows() == table.rows));
                }
            }
        }
        assert_eq!(from_message(&message.slice(..message.len() - 1)), None);
    }
}
