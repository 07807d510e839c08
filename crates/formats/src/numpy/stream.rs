//! Reading the rows of arrays front to back, and inflating those that are deflated.

use std::{
    io::{self, BufRead, Read},
    ops::Range,
};

use flate2::{CrcReader, bufread::DeflateDecoder};
use forebay_columns::Buffer;
use forebay_plan::Result;
use forebay_storage::OpenFile;

use super::{Array, arrays, row_bytes, rows_from};
use crate::{
    format::Wanted,
    packing::Unpacker,
    slices::{OwnedBlock, Slice, SliceReader, range_readers, rows_per_slice},
};

/// Inflates a member of an archive, and fails at its end unless it has its checksum.
struct Inflater<R> {
    stream: CrcReader<DeflateDecoder<R>>,
    checksum: u32,
}

impl<R: BufRead> Read for Inflater<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(out)?;
        if count == 0 && !out.is_empty() && self.stream.crc().sum() != self.checksum {
            return Err(io::Error::other("wrong checksum"));
        }
        Ok(count)
    }
}

/// The inflated bytes of a member, header included.
pub fn inflate<'a>(stored: impl BufRead + Send + 'a, checksum: u32) -> Unpacker<'a> {
    let stream = CrcReader::new(DeflateDecoder::new(stored));
    Unpacker::new(Box::new(Inflater { stream, checksum }), 0)
}

/// The [parts](Array::parts) that hold `rows`.
pub fn read_parts(array: &Array, bytes: &mut Unpacker, rows: &Range<u64>) -> Result<Vec<Buffer>> {
    array.parts(rows).map(|part| bytes.read(part)).collect()
}

/// Streams the arrays of a block side by side.
pub struct ArrayStream {
    /// The bytes of each array, counted from the start of its header.
    unpackers: Vec<Unpacker<'static>>,
    rows_per_slice: u64,
}

impl ArrayStream {
    pub fn new(wanted: &Wanted, file: &OpenFile) -> Result<Self> {
        let (arrays, packing) = (arrays(wanted)?, wanted.index.packing);
        let mut ranges = Vec::with_capacity(arrays.len());
        for array @ Array { stored, header, .. } in arrays {
            ranges.push(if !packing.is_plain() {
                0..file.size()
            } else if array.deflated.is_some() || header.fortran {
                stored.clone()
            } else {
                let offset = |row: u64| stored.start + header.len + row * array.row_bytes();
                offset(wanted.records.start)..offset(wanted.records.end)
            });
        }
        let mut unpackers = Vec::with_capacity(arrays.len());
        for (number, mut reader) in range_readers(file, &ranges).into_iter().enumerate() {
            let (array, start) = (&arrays[number], ranges[number].start);
            reader.read_ahead();
            unpackers.push(match array.deflated {
                Some(checksum) => inflate(reader, checksum),
                None if packing.is_plain() => {
                    Unpacker::new(Box::new(reader), start - array.stored.start)
                }
                None => packing.unpacker(reader)?,
            });
        }
        // Each row of a Fortran array is spread over all of it, so one pass has to get them all.
        let rows_per_slice = if arrays.iter().any(|array| array.header.fortran) {
            wanted.rows() as u64
        } else {
            rows_per_slice(row_bytes(arrays, wanted.fields))
        };
        Ok(Self { unpackers, rows_per_slice })
    }
}

impl SliceReader for ArrayStream {
    fn read(&mut self, block: &OwnedBlock, first: u64) -> Result<Slice> {
        let mut wanted = block.wanted();
        wanted.records = first..wanted.records.end.min(first + self.rows_per_slice);
        let parts_of = |number: usize, array: &Array| {
            let unpacker = &mut self.unpackers[number];
            let parts = read_parts(array, unpacker, &wanted.records)?;
            if wanted.reaches_checksum() {
                unpacker.finish()?;
            }
            Ok(parts)
        };
        rows_from(&wanted, parts_of).map(Slice::Rows)
    }
}
