//! A table on the wire: a header that spells each column's [`Layout`], and then the buffers.
//!
//! Unlike a packet, the wire keeps whatever has a size for each row out of the header: nulls and
//! offsets travel as buffers, in the order that `v1::Column` gives.

use std::sync::Arc;

use bytes::Bytes;
use forebay_columns::{
    Buffer, Column, Table, Values, Views, common_shape,
    layout::{Data, Form, Layout, Nulls, Source, put_together, take_apart},
};
use forebay_plan::{DType, Error, ErrorOrigin, Result};
use prost::{DecodeError, Message, encoding};

use crate::v1;

/// The most bytes that a reader accepts in one batch.
const MAX_BATCH_BYTES: u64 = 64 << 30;
/// Shorter pieces are copied together, which costs less than a frame and a system call for each.
const MIN_SEGMENT: usize = 48 << 10;

/// The number of `BatchHeader.columns`.
const COLUMNS_FIELD: u32 = 3;

/// A batch that is ready to send.
#[derive(Clone, Debug, Default)]
pub struct Outgoing {
    /// The header, apart from its columns.
    pub header: v1::BatchHeader,
    /// The header's columns, encoded. As messages they would take three allocations each, which
    /// for a few rows is more work than making them.
    pub(crate) columns: Bytes,
    /// The buffers' bytes, cut anywhere.
    pub segments: Vec<Bytes>,
}

impl Outgoing {
    /// Takes a table apart, without copying its large buffers.
    pub fn new(table: Table) -> Self {
        let header = v1::BatchHeader { rows: table.rows as u64, ..Default::default() };
        let mut segments = Segments::for_table(&table);
        let mut columns = Vec::with_capacity(32 * table.columns.len());
        let mut message = v1::Column::default();
        for (name, column) in table.columns {
            let (layout, data) = take_apart(&column);
            message.clear();
            message.name.push_str(&name);
            write_layout(layout, column.rows(), &mut message, &mut segments);
            innermost(&mut message).values_size =
                data.runs().map(<[u8]>::len).sum::<usize>() as u64;
            match data {
                Data::Contiguous(bytes) if bytes.len() < MIN_SEGMENT => segments.copy(bytes),
                Data::Contiguous(_) => segments.share(Bytes::from_owner(ContiguousColumn(column))),
                Data::Scattered(views) => segments.add_rows(views),
            }
            encoding::message::encode(COLUMNS_FIELD, &message, &mut columns);
        }
        Self { header, columns: columns.into(), segments: segments.finish() }
    }

    /// The bytes of its buffers.
    pub fn buffer_bytes(&self) -> usize {
        self.segments.iter().map(Bytes::len).sum()
    }
}

/// Collects a batch's buffers: large ones where they are, and those between them as one copy.
struct Segments {
    finished: Vec<Bytes>,
    /// What has been copied since the last shared buffer.
    copies: Buffer,
}

impl Segments {
    /// It has room for the short numbers that the table starts with, and grows for anything else.
    fn for_table(table: &Table) -> Self {
        let lens = table.columns.iter().map_while(|(_, column)| match &column.values {
            Values::Dense(dense) => Some(dense.data.len()).filter(|&len| len < MIN_SEGMENT),
            _ => Some(0),
        });
        Self { finished: Vec::new(), copies: Buffer::with_capacity(lens.sum()) }
    }

    fn copy(&mut self, bytes: &[u8]) {
        self.copies.extend_from_slice(bytes);
    }

    fn share(&mut self, bytes: Bytes) {
        self.end_copies();
        self.finished.push(bytes);
    }

    /// Adds long rows where they are, and copies short ones.
    fn add_rows(&mut self, views: &Views) {
        let value_bytes = views.value_bytes();
        if value_bytes >= views.len() * MIN_SEGMENT {
            for row in 0..views.len() {
                self.share(views.share(row));
            }
            return;
        }
        if value_bytes >= MIN_SEGMENT {
            // Growing would copy the earlier ones again.
            self.end_copies();
            self.copies = Buffer::with_capacity(value_bytes);
        }
        for row in views.iter() {
            self.copy(row);
        }
        if value_bytes >= MIN_SEGMENT {
            self.end_copies();
        }
    }

    fn end_copies(&mut self) {
        if !self.copies.is_empty() {
            self.finished.push(std::mem::take(&mut self.copies).freeze());
        }
    }

    fn finish(mut self) -> Vec<Bytes> {
        self.end_copies();
        self.finished
    }
}

/// Spells a layout in an empty message, and adds its nulls and offsets to `segments`.
fn write_layout(
    layout: Layout<'_>,
    rows: usize,
    message: &mut v1::Column,
    segments: &mut Segments,
) {
    message.dtype.push_str(layout.dtype.name());
    message.shape.push(rows as u64);
    let mut add = |bytes: &[u8]| {
        if bytes.len() < MIN_SEGMENT {
            segments.copy(bytes);
        } else {
            segments.share(Buffer::copy_of(bytes).freeze());
        }
        bytes.len() as u64
    };
    if !matches!(layout.nulls, Nulls::None) {
        let flags = layout.nulls.into_flags(rows).expect("a column has a null flag for each row");
        message.nulls_size = add(bytemuck::cast_slice(&flags));
    }
    match layout.form {
        Form::Same(shape) => message.shape.extend(dims(&shape)),
        Form::Each(shapes) => match common_shape(&shapes) {
            Ok(shape) => message.shape.extend(dims(shape)),
            Err(_) => {
                let shapes =
                    shapes.iter().map(|shape| v1::RowShape { dims: dims(shape).collect() });
                message.row_shapes = shapes.collect();
            }
        },
        Form::Strings(offsets) => message.offsets_size = add(bytemuck::cast_slice(&offsets)),
        Form::Ragged(offsets, items) => {
            message.offsets_size = add(bytemuck::cast_slice(&offsets));
            write_layout(
                *items,
                offsets[rows] as usize,
                message.items.insert(Box::default()),
                segments,
            );
        }
    }
}

fn dims(shape: &[usize]) -> impl Iterator<Item = u64> {
    shape.iter().map(|&dim| dim as u64)
}

/// The message that describes a column's values: its own, or for lists that of the items.
fn innermost(message: &mut v1::Column) -> &mut v1::Column {
    match message {
        v1::Column { items: Some(items), .. } => innermost(items),
        _ => message,
    }
}

/// Keeps a column alive while its values are sent from where they are.
struct ContiguousColumn(Column);

impl AsRef<[u8]> for ContiguousColumn {
    fn as_ref(&self) -> &[u8] {
        match take_apart(&self.0).1 {
            Data::Contiguous(bytes) => bytes,
            Data::Scattered(_) => unreachable!("only contiguous columns are wrapped"),
        }
    }
}

/// A header's columns, as a reader needs them.
#[derive(Debug, Default)]
struct Columns {
    encoded: Vec<u8>,
    messages: Vec<v1::Column>,
    names: Vec<Arc<str>>,
}

/// Reads the headers of one call. Most have the columns of the one before, so those are kept.
#[derive(Debug, Default)]
pub struct HeaderReader {
    last_columns: Arc<Columns>,
}

impl HeaderReader {
    /// Starts the batch that an encoded `BatchHeader` announces.
    pub fn begin(&mut self, encoded: &[u8]) -> Result<Incoming> {
        let header = self.decode(encoded).map_err(|_| malformed())?;
        Incoming::new(header, Arc::clone(&self.last_columns))
    }

    /// Returns all of the header but its columns, which it leaves in `last_columns`.
    fn decode(&mut self, mut encoded: &[u8]) -> Result<v1::BatchHeader, DecodeError> {
        let (mut header, mut columns) =
            (v1::BatchHeader::default(), Vec::with_capacity(encoded.len()));
        while !encoded.is_empty() {
            let start = encoded;
            let (number, wire_type) = encoding::decode_key(&mut encoded)?;
            encoding::skip_field(wire_type, number, &mut encoded, Default::default())?;
            let field = &start[..start.len() - encoded.len()];
            if number == COLUMNS_FIELD {
                columns.extend_from_slice(field);
            } else {
                header.merge(field)?;
            }
        }
        if columns != self.last_columns.encoded {
            let messages = v1::BatchHeader::decode(&columns[..])?.columns;
            let names = messages.iter().map(|message| message.name.as_str().into()).collect();
            self.last_columns = Arc::new(Columns { encoded: columns, messages, names });
        }
        Ok(header)
    }
}

/// A batch whose bytes are arriving. Each column gets buffers of its own, so that a trainer who
/// keeps the labels does not keep the images.
#[derive(Debug)]
pub struct Incoming {
    /// The header, apart from its columns.
    header: v1::BatchHeader,
    columns: Arc<Columns>,
    /// Three for each column message, in order: its nulls, offsets and values.
    buffers: Vec<Buffer>,
    /// The index of the buffer being filled.
    current: usize,
    /// The bytes written to that buffer.
    filled: usize,
    missing: usize,
}

impl Incoming {
    /// Allocates the buffers that `columns` announce.
    fn new(header: v1::BatchHeader, columns: Arc<Columns>) -> Result<Self> {
        let mut sizes = Vec::with_capacity(3 * columns.messages.len());
        for message in columns.messages.iter().flat_map(with_items) {
            sizes.extend([message.nulls_size, message.offsets_size, message.values_size]);
        }
        let total = sizes.iter().copied().fold(0, u64::saturating_add);
        if total > MAX_BATCH_BYTES {
            return Err(Error::pipeline(
                "a batch is over the limit of 64 GiB; lower the batch size",
            ));
        }
        let allocate =
            |size| if size == 0 { Buffer::default() } else { Buffer::stale(size as usize) };
        let buffers = sizes.into_iter().map(allocate).collect();
        Ok(Self { header, columns, buffers, current: 0, filled: 0, missing: total as usize })
    }

    /// Copies the next bytes into the buffers that the table will own.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.missing = self.missing.checked_sub(bytes.len()).ok_or_else(malformed)?;
        while !bytes.is_empty() {
            let room = &mut self.buffers[self.current][self.filled..];
            let count = room.len().min(bytes.len());
            room[..count].copy_from_slice(&bytes[..count]);
            bytes = &bytes[count..];
            if count == room.len() {
                self.current += 1;
                self.filled = 0;
            } else {
                self.filled += count;
            }
        }
        Ok(())
    }

    /// The bytes that have yet to arrive.
    pub fn missing(&self) -> usize {
        self.missing
    }

    /// The header without its columns, and the table, once no bytes are missing.
    pub fn finish(mut self) -> Result<(v1::BatchHeader, Table)> {
        assert_eq!(self.missing, 0, "a batch is finished before all of it has arrived");
        let mut table = Table::new(self.header.rows as usize);
        let mut rest = &mut self.buffers[..];
        table.columns.reserve(self.columns.names.len());
        for (message, name) in self.columns.messages.iter().zip(&self.columns.names) {
            let (buffers, later) = rest.split_at_mut(3 * with_items(message).count());
            rest = later;
            let values = std::mem::take(buffers.last_mut().expect("a column has three buffers"));
            let layout = read_layout(message, table.rows, buffers).ok_or_else(malformed)?;
            let column = put_together(layout, table.rows, Source::Owned(values));
            table.columns.push((Arc::clone(name), column.ok_or_else(malformed)?));
        }
        Ok((self.header, table))
    }
}

/// A column's message, and then that of its items, if it has any.
fn with_items(message: &v1::Column) -> impl Iterator<Item = &v1::Column> {
    std::iter::successors(Some(message), |message| message.items.as_deref())
}

/// The layout that a message of `rows` rows spells, given its buffers and those of its items.
fn read_layout<'a>(message: &v1::Column, rows: usize, buffers: &'a [Buffer]) -> Option<Layout<'a>> {
    let ([nulls, offsets, _values], item_buffers) = buffers.split_first_chunk()?;
    let dtype: DType = message.dtype.parse().ok()?;
    let (&stated_rows, row_shape) = message.shape.split_first()?;
    if stated_rows != rows as u64 {
        return None;
    }
    let offsets = || bytemuck::try_cast_slice::<u8, i64>(offsets).ok();
    let form = if let Some(items) = &message.items {
        let offsets = offsets()?;
        let items = read_layout(items, usize::try_from(*offsets.last()?).ok()?, item_buffers)?;
        Form::Ragged(offsets.into(), Box::new(items))
    } else if !message.row_shapes.is_empty() {
        let shape = |own: &v1::RowShape| own.dims.iter().map(|&dim| dim as usize).collect();
        Form::Each(message.row_shapes.iter().map(shape).collect())
    } else if dtype.size().is_some() {
        Form::Same(row_shape.iter().map(|&dim| dim as usize).collect())
    } else {
        Form::Strings(offsets()?.into())
    };
    let nulls = if nulls.is_empty() {
        Nulls::None
    } else {
        Nulls::Flags(nulls.iter().map(|&flag| flag != 0).collect())
    };
    Some(Layout { dtype, nulls, form })
}

pub(crate) fn malformed() -> Error {
    Error::unavailable("the peer sent a malformed message").with_origin(ErrorOrigin::Network)
}

#[cfg(test)]
mod tests {
    use forebay_columns::{Dense, Ragged, Strings};

    use super::*;

    #[test]
    fn buffers_follow_in_the_order_that_the_protocol_gives() {
        let views = Views::copy_of([&b"ab"[..], b"", b"c"].into_iter());
        let words = Strings { dtype: DType::Str, views };
        let words = Column { nulls: Some(vec![false, true, false]), ..words.into() };
        let mut table = Table::new(2);
        table.set("words", Ragged { offsets: vec![0, 1, 3], items: Box::new(words) });
        let label = Dense::copy_of(&[7_u8, 8]);
        table.set("label", Column { nulls: Some(vec![false, false]), ..label.into() });

        let batch = Outgoing::new(table.clone());
        let column = |name: &str, dtype: &str, rows, sizes: [u64; 3]| v1::Column {
            name: name.into(),
            dtype: dtype.into(),
            shape: vec![rows],
            nulls_size: sizes[0],
            offsets_size: sizes[1],
            values_size: sizes[2],
            ..Default::default()
        };
        let items = Some(Box::new(column("", "str", 3, [3, 32, 3])));
        let words = v1::Column { items, ..column("words", "str", 2, [0, 24, 0]) };
        let columns = v1::BatchHeader::decode(batch.columns.clone()).unwrap().columns;
        assert_eq!(columns, [words, column("label", "uint8", 2, [2, 0, 2])]);
        let list_offsets = bytemuck::cast_slice(&[0_i64, 1, 3]);
        let word_offsets = bytemuck::cast_slice(&[0_i64, 2, 2, 3]);
        let bytes = [list_offsets, &[0, 1, 0], word_offsets, b"abc", &[0, 0], &[7, 8]].concat();
        assert_eq!(batch.segments.concat(), bytes);

        let header = v1::BatchHeader { columns, ..batch.header }.encode_to_vec();
        let mut incoming = HeaderReader::default().begin(&header).unwrap();
        incoming.write(&bytes).unwrap();
        assert_eq!(incoming.write(&[0]), Err(malformed()));
        assert_eq!(incoming.finish().unwrap().1, table);
    }

    #[test]
    fn large_values_are_sent_from_where_they_are() {
        let pixels = Dense::copy_of(&vec![1_u8; MIN_SEGMENT]);
        let views = Views::copy_of([&pixels.data[..]].into_iter());
        let addresses = [pixels.data.as_ptr(), views.get(0).as_ptr()];
        let mut table = Table::new(1);
        table.set("pixels", Dense { shape: vec![1, MIN_SEGMENT], ..pixels });
        table.set("file", Strings { dtype: DType::Bytes, views });

        let segments = Outgoing::new(table).segments;
        assert_eq!([segments[0].as_ptr(), segments[2].as_ptr()], addresses);
    }
}
