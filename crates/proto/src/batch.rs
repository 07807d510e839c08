//! A table as a header and a run of buffers.

use bytes::Bytes;
use forebay_columns::{Buffer, Column, Dense, Ragged, Strings, Table, Values, Views};
use forebay_plan::{DType, Error, Result};

use crate::v1;

/// The most bytes that a reader accepts in one batch.
const MAX_BATCH_BYTES: u64 = 64 << 30;
/// Shorter pieces are copied together, which costs less than a frame and a system call for each.
const MIN_SEGMENT: usize = 48 << 10;

/// A batch that is ready to send.
#[derive(Debug, Default)]
pub struct Outgoing {
    /// What the buffers hold.
    pub header: v1::BatchHeader,
    /// The buffers' bytes, cut anywhere.
    pub segments: Vec<Bytes>,
}

impl Outgoing {
    /// Takes a table apart, without copying its large buffers.
    pub fn new(table: Table) -> Result<Self> {
        let mut pieces = Vec::new();
        let describe = |(name, column): (std::sync::Arc<str>, Column)| {
            Ok(v1::Column { name: name.to_string(), ..take_apart(column, &mut pieces)? })
        };
        let columns = table.columns.into_iter().map(describe).collect::<Result<_>>()?;
        let header = v1::BatchHeader { rows: table.rows as u64, columns, ..Default::default() };
        let join = |run: &[Bytes]| match run {
            [alone] => alone.clone(),
            _ => {
                let mut joined = Buffer::with_capacity(run.iter().map(Bytes::len).sum());
                run.iter().for_each(|piece| joined.extend_from_slice(piece));
                joined.freeze()
            }
        };
        let runs = pieces.chunk_by(|a, b| a.len().max(b.len()) < MIN_SEGMENT);
        Ok(Self { header, segments: runs.map(join).collect() })
    }
}

fn take_apart(column: Column, pieces: &mut Vec<Bytes>) -> Result<v1::Column> {
    let mut message = v1::Column {
        dtype: column.dtype().name().into(),
        shape: vec![column.rows() as u64],
        ..Default::default()
    };
    let mut add = |piece: Bytes| {
        let size = piece.len() as u64;
        pieces.push(piece);
        size
    };
    if let Some(nulls) = column.nulls {
        message.nulls_size = add(nulls.into_iter().map(u8::from).collect());
    }
    match column.values {
        Values::Dense(Dense { shape, data, .. }) => {
            message.shape = shape.iter().map(|&dim| dim as u64).collect();
            message.values_size = add(data.freeze());
        }
        Values::Arrays(arrays) => {
            let shape = arrays.common_shape().map_err(|fault| Error::data(fault.message))?;
            message.shape.extend(shape.iter().map(|&dim| dim as u64));
            message.values_size = add_views(&arrays.views, add);
        }
        Values::Strings(Strings { views, .. }) => {
            let ends = views.iter().scan(0, |end, value| {
                *end += value.len() as i64;
                Some(*end)
            });
            let offsets: Vec<i64> = [0].into_iter().chain(ends).collect();
            message.offsets_size = add(Buffer::copy_of(&offsets).freeze());
            message.values_size = add_views(&views, add);
        }
        Values::Ragged(Ragged { offsets, items }) => {
            message.offsets_size = add(Buffer::copy_of(&offsets).freeze());
            message.items = Some(Box::new(take_apart(*items, pieces)?));
        }
    }
    Ok(message)
}

fn add_views(views: &Views, mut add: impl FnMut(Bytes) -> u64) -> u64 {
    if views.value_bytes() < views.len() * MIN_SEGMENT {
        return add(Views::copy_of(views.iter()).buffers.remove(0));
    }
    (0..views.len()).map(|row| add(views.share(row))).sum()
}

/// A batch whose bytes are arriving. Each column gets buffers of its own, so that a trainer who
/// keeps the labels does not keep the images.
#[derive(Debug)]
pub struct Incoming {
    header: v1::BatchHeader,
    buffers: Vec<Buffer>,
    /// The buffer being filled, and how far.
    current: usize,
    filled: usize,
    missing: usize,
}

impl Incoming {
    /// Allocates the buffers that `header` announces.
    pub fn new(header: v1::BatchHeader) -> Result<Self> {
        let nested =
            |column| std::iter::successors(Some(column), |c: &&v1::Column| c.items.as_deref());
        let sizes = header.columns.iter().flat_map(nested);
        let sizes =
            sizes.flat_map(|column| [column.nulls_size, column.offsets_size, column.values_size]);
        if sizes.clone().fold(0, u64::saturating_add) > MAX_BATCH_BYTES {
            return Err(Error::pipeline(
                "a batch is over the limit of 64 GiB; lower the batch size",
            ));
        }
        let buffers: Vec<_> = sizes.map(|size| Buffer::stale(size as usize)).collect();
        let missing = buffers.iter().map(|buffer| buffer.len()).sum();
        let mut incoming = Self { header, buffers, current: 0, filled: 0, missing };
        incoming.write(&[])?;
        Ok(incoming)
    }

    /// Copies the next bytes into their final place.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.missing = self.missing.checked_sub(bytes.len()).ok_or_else(malformed)?;
        while let Some(buffer) = self.buffers.get_mut(self.current) {
            let (head, rest) = bytes.split_at(bytes.len().min(buffer.len() - self.filled));
            buffer[self.filled..][..head.len()].copy_from_slice(head);
            (bytes, self.filled) = (rest, self.filled + head.len());
            if self.filled < buffer.len() {
                break;
            }
            (self.current, self.filled) = (self.current + 1, 0);
        }
        Ok(())
    }

    /// The bytes that have yet to arrive.
    pub fn missing(&self) -> usize {
        self.missing
    }

    /// The table, once complete. Sizes are checked, because NumPy will trust them.
    pub fn finish(self) -> Result<(v1::BatchHeader, Table)> {
        let mut table = Table::new(self.header.rows as usize);
        let mut buffers = self.buffers.into_iter();
        for message in &self.header.columns {
            let column = put_together(message, &mut buffers).filter(|c| c.rows() == table.rows);
            table.columns.push((message.name.as_str().into(), column.ok_or_else(malformed)?));
        }
        Ok((self.header, table))
    }
}

fn put_together(
    message: &v1::Column,
    buffers: &mut impl Iterator<Item = Buffer>,
) -> Option<Column> {
    let (nulls, offsets, data) = (buffers.next()?, buffers.next()?, buffers.next()?);
    let dtype: DType = message.dtype.parse().ok()?;
    let shape: Vec<usize> = message.shape.iter().map(|&dim| dim as usize).collect();
    let rows = *shape.first()?;
    let offsets_to = |end: usize| {
        let offsets: &[i64] = bytemuck::try_cast_slice(&offsets).ok()?;
        let bounded = offsets.first() == Some(&0) && offsets.last() == Some(&(end as i64));
        (bounded && offsets.len() - 1 == rows && offsets.is_sorted()).then_some(offsets)
    };
    let values = if let Some(items) = &message.items {
        let items = Box::new(put_together(items, buffers)?);
        Values::Ragged(Ragged { offsets: offsets_to(items.rows())?.to_vec(), items })
    } else if let Some(size) = dtype.size() {
        let bytes = shape.iter().try_fold(size, |bytes, &dim| bytes.checked_mul(dim))?;
        Values::Dense((bytes == data.len()).then_some(Dense { dtype, shape, data })?)
    } else {
        let lens = offsets_to(data.len())?.windows(2).map(|pair| (pair[1] - pair[0]) as usize);
        lens.clone().all(|len| u32::try_from(len).is_ok()).then_some(())?;
        Values::Strings(Strings { dtype, views: Views::packed(data.freeze(), lens) })
    };
    let nulls =
        (!nulls.is_empty()).then(|| nulls.iter().map(|&null| null != 0).collect::<Vec<_>>());
    nulls.as_ref().is_none_or(|nulls| nulls.len() == rows).then_some(Column { values, nulls })
}

pub(crate) fn malformed() -> Error {
    Error::unavailable("the peer sent a malformed message")
}
