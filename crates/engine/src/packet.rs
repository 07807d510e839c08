//! A table as bytes, for Python and for cache entries. `forebay/_packet.py` is its twin.
//!
//! A packet is the length of a JSON header as four little-endian bytes, the header, and then each
//! column's values. Values start at multiples of 16, so that NumPy can use them in place.

use bytes::Bytes;
use forebay_columns::{
    Arrays, Buffer, Column, Dense, Ragged, Shapes, Strings, Table, Values, View, Views,
};
use forebay_plan::DType;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const ALIGNMENT: usize = 16;
/// Shorter rows are copied out of a packet, since stages are quicker on contiguous columns.
const MIN_SHARED_ROW: usize = 2048;

#[derive(Serialize, Deserialize)]
struct Header<T> {
    about: T,
    rows: usize,
    columns: Vec<(String, Layout)>,
}

#[derive(Serialize, Deserialize)]
struct Layout {
    dtype: DType,
    /// The rows whose value is missing.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    nulls: Vec<usize>,
    form: Form,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Form {
    /// The shape of every row.
    Same(Vec<usize>),
    /// The shape of each row.
    Each(Vec<Vec<usize>>),
    /// The length of each string.
    Strings(Vec<usize>),
    /// The bounds of each list, and the items.
    Ragged(Vec<i64>, Box<Layout>),
}

/// A packet that borrows its table's values.
pub(crate) struct Packet<'a> {
    header: Vec<u8>,
    values: Vec<&'a [u8]>,
    len: usize,
}

impl<'a> Packet<'a> {
    pub fn new(about: impl Serialize, table: &'a Table) -> Self {
        let mut packet = Self { header: vec![0; 4], values: Vec::new(), len: 0 };
        let columns = table.columns.iter().map(|(name, c)| (name.to_string(), packet.add(c)));
        let header = Header { about, rows: table.rows, columns: columns.collect() };
        serde_json::to_writer(&mut packet.header, &header).expect("a header has only string keys");
        packet.header.resize(packet.header.len().next_multiple_of(ALIGNMENT), b' ');
        let len = packet.header.len() as u32 - 4;
        packet.header[..4].copy_from_slice(&len.to_le_bytes());
        packet
    }

    pub fn len(&self) -> usize {
        self.header.len() + self.len
    }

    /// Its bytes, in order.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        [&self.header[..]].into_iter().chain(self.values.iter().copied())
    }

    fn push(&mut self, bytes: &'a [u8]) {
        self.values.extend((!bytes.is_empty()).then_some(bytes));
        self.len += bytes.len();
    }

    fn add(&mut self, column: &'a Column) -> Layout {
        self.push(&[0; ALIGNMENT][..self.len.next_multiple_of(ALIGNMENT) - self.len]);
        let form = match &column.values {
            Values::Dense(dense) => {
                self.push(&dense.data);
                Form::Same(dense.shape[1..].to_vec())
            }
            Values::Arrays(Arrays { shapes, views, .. }) => {
                views.iter().for_each(|row| self.push(row));
                match shapes {
                    Shapes::Same(shape) => Form::Same(shape.clone()),
                    Shapes::Each(shapes) => Form::Each(shapes.clone()),
                }
            }
            Values::Strings(Strings { views, .. }) => {
                views.iter().for_each(|row| self.push(row));
                Form::Strings(views.iter().map(<[u8]>::len).collect())
            }
            Values::Ragged(Ragged { offsets, items }) => {
                Form::Ragged(offsets.clone(), Box::new(self.add(items)))
            }
        };
        let nulls = column.nulls.iter().flatten().enumerate().filter(|(_, null)| **null);
        Layout { dtype: column.dtype(), nulls: nulls.map(|(row, _)| row).collect(), form }
    }
}

/// Reads a packet, unless it is malformed. Long values stay where they are.
pub(crate) fn unpack<T: DeserializeOwned>(bytes: &Bytes) -> Option<(T, Table)> {
    let end = 4 + u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    let Header { about, rows, columns } = serde_json::from_slice(bytes.get(4..end)?).ok()?;
    let mut reader = Reader { bytes, at: end };
    let column =
        |(name, layout): (String, _)| Some((name.into(), reader.column(layout, rows, false)?));
    Some((about, Table { rows, columns: columns.into_iter().map(column).collect::<Option<_>>()? }))
}

struct Reader<'a> {
    bytes: &'a Bytes,
    at: usize,
}

impl Reader<'_> {
    fn column(&mut self, layout: Layout, rows: usize, is_items: bool) -> Option<Column> {
        let Layout { dtype, nulls: missing, form } = layout;
        self.at = self.at.next_multiple_of(ALIGNMENT);
        let bytes_of =
            |shape: &Vec<usize>| shape.iter().try_fold(dtype.size()?, |n, &dim| n.checked_mul(dim));
        let mut column: Column = match form {
            Form::Same(shape) if is_items || bytes_of(&shape)? < MIN_SHARED_ROW => {
                let shape = [vec![rows], shape].concat();
                let data = Buffer::copy_of(&self.bytes[self.take(bytes_of(&shape)?)?]);
                Dense { dtype, shape, data }.into()
            }
            Form::Same(shape) => {
                let views = self.views(std::iter::repeat_n(bytes_of(&shape), rows))?;
                Arrays { dtype, shapes: Shapes::Same(shape), views }.into()
            }
            Form::Each(shapes) => {
                let views = self.views(shapes.iter().map(bytes_of))?;
                Arrays { dtype, shapes: Shapes::Each(shapes), views }.into()
            }
            Form::Strings(lens) if dtype.size().is_none() => {
                Strings { dtype, views: self.views(lens.into_iter().map(Some))? }.into()
            }
            Form::Ragged(offsets, items) if offsets.first() == Some(&0) && offsets.is_sorted() => {
                let items = Box::new(self.column(*items, *offsets.last()? as usize, true)?);
                Ragged { offsets, items }.into()
            }
            Form::Strings(_) | Form::Ragged(..) => return None,
        };
        (column.rows() == rows).then_some(())?;
        for row in missing {
            *column.nulls.get_or_insert_with(|| vec![false; rows]).get_mut(row)? = true;
        }
        Some(column)
    }

    fn take(&mut self, len: usize) -> Option<std::ops::Range<usize>> {
        let start = self.at;
        self.at = start.checked_add(len).filter(|&end| end <= self.bytes.len())?;
        Some(start..self.at)
    }

    fn views(&mut self, lens: impl Iterator<Item = Option<usize>>) -> Option<Views> {
        let view = |len: Option<usize>| {
            Some(View::new(0, self.take(len.filter(|&len| u32::try_from(len).is_ok())?)?))
        };
        let views = lens.map(view).collect::<Option<_>>()?;
        Some(Views { buffers: vec![self.bytes.clone()], views })
    }
}
