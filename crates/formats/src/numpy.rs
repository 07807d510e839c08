//! NumPy's `.npy` and `.npz`: a record for each row of the arrays.

pub(crate) mod header;
mod stream;
mod zip;

use std::{
    io::{BufRead, Read, Seek, SeekFrom},
    ops::Range,
};

use flate2::bufread::DeflateDecoder;
use forebay_columns::{Buffer, Column, Dense, RowError};
use forebay_plan::{DType, Error, Field, Result, Shape, Summary, sources::TableOptions};
use forebay_storage::{Cursor, OpenFile, from_io};
use serde::{Deserialize, Serialize};

use self::{
    header::{Element, Header, MAX_HEADER_BYTES},
    stream::ArrayStream,
};
use crate::{
    Rows,
    builder::{Scalars, assemble},
    format::{
        Format, Options, Selected, Sizes, Wanted, check_block_records, check_block_size,
        check_record_size, has_extension,
    },
    index::Index,
    input::{Input, Stream},
    merge::Rules,
    number::{convert, share_long_rows},
    packing::damaged,
    selection::Selection,
    slices::SliceReader,
};

/// A row of a Fortran array is scattered over the file, so rows are read this many bytes at a time.
const FORTRAN_BLOCK_BYTES: u64 = 16 << 20;
/// The most that deflate can shrink data by.
const MAX_DEFLATE_RATIO: u64 = 1032;

struct Numpy(Selection);

pub(crate) fn new(options: &TableOptions) -> Box<dyn Format> {
    Box::new(Numpy(Selection::new(&options.columns)))
}

/// One array, and where it lies.
#[derive(Serialize, Deserialize)]
struct Array {
    name: String,
    header: Header,
    /// Its bytes in the file, header included.
    stored: Range<u64>,
    /// The checksum of those once inflated, if they are deflated.
    deflated: Option<u32>,
}

impl Array {
    /// The field of its rows, or why it has none.
    fn field(&self) -> Result<Field, String> {
        let Header { element, shape, .. } = &self.header;
        let dtype = match (element, shape.len()) {
            (Element::Other(reason), _) => return Err(reason.clone()),
            (_, 0) => return Err("it is a single value, with no rows".into()),
            (Element::Number(dtype), _) => *dtype,
            (Element::Bytes, 1) => DType::Bytes,
            (Element::Text, 1) => DType::Str,
            _ => return Err("it holds several strings in each row".into()),
        };
        let dims = shape[1..].iter().map(|&dim| Some(dim as usize)).collect();
        Ok(Field::new(&self.name, dtype, Shape::Array(dims)))
    }

    fn row_bytes(&self) -> u64 {
        self.header.row_len().saturating_mul(self.header.size)
    }

    /// Where these rows lie, counted from the start of the header.
    fn parts(&self, rows: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Header { len, size, fortran, ref shape, .. } = self.header;
        let scattered = fortran && *rows != (0..shape[0]);
        let (count, step) =
            if scattered { (self.header.row_len(), size) } else { (1, self.row_bytes()) };
        (0..count).map(move |part| {
            let start = len + part * shape[0] * size;
            start + rows.start * step..start + rows.end * step
        })
    }

    fn column(&self, parts: &mut [Buffer], rows: usize, faults: &mut Vec<RowError>) -> Column {
        let (header, data) = (&self.header, self.header.native(parts, rows));
        if let Element::Number(dtype) = header.element {
            let dims = header.shape[1..].iter().map(|&dim| dim as usize);
            return Dense { dtype, shape: [rows].into_iter().chain(dims).collect(), data }.into();
        }
        let is_text = header.element == Element::Text;
        let mut strings = Scalars::new(if is_text { DType::Str } else { DType::Bytes }, rows);
        let mut text = String::new();
        for (row, value) in data.chunks_exact(header.size as usize).enumerate() {
            let len = value.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
            if !is_text {
                strings.push_bytes(&value[..len]);
                continue;
            }
            text.clear();
            for unit in &value.as_chunks().0[..len.div_ceil(4)] {
                match char::from_u32(u32::from_le_bytes(*unit)) {
                    Some(c) => text.push(c),
                    None => {
                        faults.push(RowError::new(row, format!("{:?} is not Unicode", self.name)))
                    }
                }
            }
            strings.push_bytes(text.as_bytes());
        }
        strings.finish(&[])
    }
}

impl Numpy {
    fn scan_npy(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let mut input = Input::new(cursor, |head| head.starts_with(header::MAGIC))?;
        let mut head = vec![0; MAX_HEADER_BYTES as usize];
        let count = input.read(&mut head)?;
        let header = Header::parse(&head[..count])?;
        input.skip(u64::MAX)?;
        let array =
            Array { name: "data".into(), header, stored: 0..input.position(), deflated: None };
        if let Err(reason) = array.field() {
            return Err(Error::data(format!("the array cannot be read: {reason}")));
        }
        let (rows, row_bytes) = (array.header.shape[0], array.row_bytes());
        check_record_size(row_bytes)?;
        let data_len = input.position() - array.header.len;
        let records = match data_len.checked_div(row_bytes) {
            Some(whole) if whole < rows && array.header.fortran => 0,
            whole => whole.unwrap_or(rows).min(rows),
        };
        let bytes = records * row_bytes;
        let lost = if records < rows { (data_len - bytes).max(1) } else { 0 };
        let mut index = input.finish(records, bytes, lost, options)?;
        if lost == 0 && data_len > bytes {
            index.warnings.push(format!(
                "{} bytes after the first array are not read; save one array to a file",
                data_len - bytes
            ));
        }
        Ok(self.describe(index, vec![array]))
    }

    fn scan_npz(&self, mut cursor: Cursor) -> Result<Index> {
        let mut arrays: Vec<Array> = Vec::new();
        // The name and the rows of the first array that is read.
        let mut first: Option<(String, u64)> = None;
        let mut bytes = 0u64;
        for zip::Member { name, stored, size, checksum, deflated } in zip::arrays(&mut cursor)? {
            let about = |error: Error| error.context(format_args!("array {name:?}"));
            cursor.seek(SeekFrom::Start(stored.start)).map_err(from_io)?;
            let (member, mut head) = (cursor.by_ref().take(stored.end - stored.start), Vec::new());
            let stream: Box<dyn Read> =
                if deflated { Box::new(DeflateDecoder::new(member)) } else { Box::new(member) };
            stream.take(MAX_HEADER_BYTES).read_to_end(&mut head).map_err(damaged).map_err(about)?;
            let header = Header::parse(&head).map_err(about)?;
            let room = size.min((stored.end - stored.start).saturating_mul(MAX_DEFLATE_RATIO));
            let array = Array {
                name: name.clone(),
                header,
                stored,
                deflated: deflated.then_some(checksum),
            };
            if array.field().is_ok() && self.0.covers(&name) {
                let (rows, len) = (array.header.shape[0], array.header.bytes());
                let len = len.filter(|len| len.saturating_add(array.header.len) <= room);
                bytes =
                    bytes.saturating_add(len.ok_or_else(|| about(Error::data("it is cut short")))?);
                check_record_size(array.row_bytes()).map_err(about)?;
                if deflated {
                    check_block_size("the archive", bytes)?;
                    check_block_records("the archive", rows)?;
                }
                let (other, expected) = first.get_or_insert_with(|| (name.clone(), rows));
                if rows != *expected {
                    return Err(Error::data(format!(
                        "array {name:?} has {rows} rows, but {other:?} has {expected}; choose arrays \
                         of one length with columns="
                    )));
                }
            }
            // As in NumPy, the last of a name counts.
            arrays.retain(|earlier| earlier.name != name);
            arrays.push(array);
        }
        let records = first.as_ref().map_or(0, |first| first.1);
        let summary = Summary { records, bytes, ..Summary::default() };
        let index = self.describe(Index { summary, ..Index::default() }, arrays);
        if first.is_none() {
            let schema = self.0.apply(index.schema, false)?;
            let reason =
                schema.left_out.first().map(|(name, reason)| format!(" ({name:?}: {reason})"));
            let reason = reason.unwrap_or_default();
            return Err(Error::data(format!(
                "the archive holds no array that can be read{reason}"
            )));
        }
        Ok(index)
    }

    /// Adds the arrays' fields, and the blocks that their layout imposes.
    fn describe(&self, mut index: Index, arrays: Vec<Array>) -> Index {
        let Summary { records, bytes, .. } = index.summary;
        let mut block = None;
        for array in &arrays {
            match array.field() {
                Ok(field) => index.schema.fields.push(field),
                Err(reason) => {
                    index.schema.left_out.push((array.name.clone(), reason));
                    continue;
                }
            }
            if let Some(unit) = &array.header.unit {
                index.units.insert(array.name.clone(), unit.clone());
            }
            if self.0.covers(&array.name) && array.deflated.is_some() {
                block = Some(records);
            } else if self.0.covers(&array.name) && array.header.fortran {
                block.get_or_insert(records.div_ceil(bytes.div_ceil(FORTRAN_BLOCK_BYTES).max(1)));
            }
        }
        if let (Some(block @ 1..), true) = (block, index.packing.is_plain()) {
            let starts = (0..records).step_by(block as usize);
            index.summary.blocks = starts.map(|start| block.min(records - start)).collect();
        }
        index.with_details(&arrays)
    }
}

/// The array of each field.
fn arrays<'a>(wanted: &'a Wanted) -> Result<&'a Vec<Array>> {
    wanted.index.prepared(|| {
        let mut all: Vec<Array> = wanted.index.details()?;
        let mut take = |name: &str| Some(all.swap_remove(all.iter().position(|a| a.name == name)?));
        wanted
            .fields
            .iter()
            .map(|field| take(&field.name).ok_or_else(|| wanted.mismatch(0)))
            .collect()
    })
}

/// The bytes of a row, as stored or as decoded, whichever is more.
fn row_bytes(arrays: &[Array], fields: &[Selected]) -> u64 {
    arrays.iter().zip(fields).map(|(array, field)| array.row_bytes().max(field.fixed_bytes())).sum()
}

/// Makes a block's rows. `parts_of` is given each array in turn, with its position among the fields,
/// and returns the bytes of its [parts](Array::parts).
fn rows_from(
    wanted: &Wanted,
    mut parts_of: impl FnMut(usize, &Array) -> Result<Vec<Buffer>>,
) -> Result<Rows> {
    let (mut columns, mut faults, rows) = (Vec::new(), Vec::new(), wanted.rows());
    for (number, (array, field)) in arrays(wanted)?.iter().zip(wanted.fields).enumerate() {
        let mut column = array.column(&mut parts_of(number, array)?, rows, &mut faults);
        convert(&mut column, &field.name, field.field.dtype, &mut faults);
        share_long_rows(&mut column);
        columns.push(column);
    }
    Ok(assemble(rows, wanted.fields, columns, faults))
}

impl Format for Numpy {
    fn wanted(&self) -> fn(&str) -> bool {
        |name| has_extension(name, &["npy", "npz"])
    }

    fn rules(&self) -> Rules<'_> {
        Rules { selection: Some(&self.0), ..Rules::default() }
    }

    fn scan(&self, mut cursor: Cursor, options: Options) -> Result<Index> {
        let is_zip = cursor.fill_buf().map_err(from_io)?.starts_with(b"PK");
        if is_zip { self.scan_npz(cursor) } else { self.scan_npy(cursor, options) }
    }

    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        for array @ Array { stored, .. } in arrays(wanted)? {
            if array.deflated.is_some() {
                ranges.push(stored.clone());
            } else {
                let parts = array.parts(&wanted.records);
                ranges.extend(parts.map(|part| stored.start + part.start..stored.start + part.end));
            }
        }
        Ok(())
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let mut buffers = buffers.iter_mut().map(std::mem::take);
        rows_from(wanted, |_, array| {
            let Some(checksum) = array.deflated else {
                return Ok(buffers.by_ref().take(array.parts(&wanted.records).count()).collect());
            };
            let stored = buffers.next().expect("each array was located");
            let mut inflated = stream::inflate(&stored[..], checksum);
            let parts = stream::read_parts(array, &mut inflated, &wanted.records)?;
            inflated.finish()?;
            Ok(parts)
        })
    }

    fn sizes(&self, wanted: &Wanted) -> Result<Sizes> {
        let (arrays, rows) = (arrays(wanted)?, wanted.rows() as u64);
        let mut scratch = 0;
        for (array, field) in arrays.iter().zip(wanted.fields) {
            if array.deflated.is_some() {
                scratch += array.stored.end - array.stored.start;
            }
            if field.field.dtype.size().is_none() {
                scratch += rows * field.fixed_bytes();
            }
        }
        Ok(Sizes { decoded: rows.saturating_mul(row_bytes(arrays, wanted.fields)), scratch })
    }

    fn can_stream(&self, wanted: &Wanted) -> Result<bool> {
        let arrays = arrays(wanted)?;
        let is_compressed =
            !wanted.index.packing.is_plain() || arrays.iter().any(|array| array.deflated.is_some());
        // A stream would pass over a whole Fortran array for the rows of each block.
        Ok(is_compressed || !arrays.iter().any(|array| array.header.fortran))
    }

    fn slice_reader(&self, wanted: &Wanted, file: &OpenFile) -> Result<Box<dyn SliceReader>> {
        Ok(Box::new(ArrayStream::new(wanted, file)?))
    }
}

#[cfg(test)]
pub(crate) mod tests;
