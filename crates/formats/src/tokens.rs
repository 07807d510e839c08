//! Token ids: Megatron's pairs of files, and flat files.
//!
//! A pair is two shards, so that a change to either file shows. The `.idx` file comes first and
//! has no records. The `.bin` file has them, and takes its index from a scan of the `.idx` file.

mod flat;
mod listing;
mod megatron;

use std::ops::Range;

use forebay_columns::{Buffer, Column, Dense, Ragged, RowError, Strings, Values, Views};
use forebay_plan::{
    DType, Error, Field, File, Result, Schema, Shape, Source,
    sources::{self, TokenOptions},
};
use forebay_storage::{Cursor, OpenFile};

pub(crate) use self::listing::list;
use self::megatron::Documents;
use crate::{
    Rows,
    builder::assemble,
    format::{Format, MAX_RECORD_BYTES, Options, Sizes, Wanted, has_extension},
    index::Index,
    number::{convert, share_long_rows},
    packing::Unpacker,
    slices::{OwnedBlock, SLICE_BYTES, Slice, SliceReader},
};

const FIELD: &str = "tokens";
/// The bytes of a token once it is read.
const TOKEN_BYTES: u64 = size_of::<i32>() as u64;
const MAX_LENGTH: u64 = MAX_RECORD_BYTES / TOKEN_BYTES;

#[derive(Clone)]
struct Tokens {
    options: TokenOptions,
    /// See [`narrow`].
    is_narrow: bool,
}

pub(crate) fn new(options: &TokenOptions) -> Result<Box<dyn Format>> {
    if let Some(dtype) = options.dtype.filter(|&dtype| !is_integer(dtype)) {
        return Err(Error::pipeline(format!(
            "dtype must be an integer type such as uint16, not {dtype}"
        )));
    }
    if options.length.is_some_and(|length| !(1..=MAX_LENGTH).contains(&length)) {
        return Err(Error::pipeline(format!("length must be from 1 to {MAX_LENGTH}")));
    }
    Ok(Box::new(Tokens { options: options.clone(), is_narrow: false }))
}

/// The format whose rows of `length` are byte strings: of uint16 if they are stored so, or else of
/// int32. They wait in half the memory, and are widened straight into their batch.
pub(crate) fn narrow(options: &TokenOptions) -> Box<dyn Format> {
    Box::new(Tokens { options: options.clone(), is_narrow: true })
}

fn is_integer(dtype: DType) -> bool {
    dtype.size().is_some() && !dtype.is_float() && dtype != DType::Bool
}

/// Whether a file that begins with `head` says itself that it holds tokens.
pub fn has_token_header(head: &[u8]) -> bool {
    head.starts_with(megatron::MAGIC) || flat::llm_c_dtype(head).is_some()
}

/// Whether `file` is the `.idx` half of a pair.
pub(crate) fn is_index_file(source: &Source, file: &File) -> bool {
    matches!(source.format, sources::Format::Tokens(_)) && file.url.ends_with(".idx")
}

/// The file to scan for the index of `file`: the shard before it if they are a pair, or else itself.
pub(crate) fn file_to_scan<'a>(
    source: &Source,
    before: Option<&'a File>,
    file: &'a File,
) -> &'a File {
    before.filter(|before| is_index_file(source, before)).unwrap_or(file)
}

/// Fails unless `file` is as large as the `.idx` file that gave `index` says.
pub(crate) fn check_size(index: &Index, file: &File) -> Result<()> {
    let Some(expected) = index.described_bytes.filter(|&bytes| bytes != file.size) else {
        return Ok(());
    };
    Err(Error::data(format!(
        "the file has {} bytes, but its .idx file describes {expected}; copy both again",
        file.size
    ))
    .in_file(&file.url))
}

/// A warning if the files' tails, which have `tail_tokens` in all, add up to more than a row.
pub(crate) fn tail_warning(source: &Source, tail_tokens: u64) -> Option<String> {
    let sources::Format::Tokens(TokenOptions { length: Some(length), .. }) = source.format else {
        return None;
    };
    (tail_tokens > length).then(|| {
        format!(
            "{tail_tokens} tokens at the ends of the files make no whole row of {length}, and are \
             left out; to lose fewer, join the files"
        )
    })
}

/// How a file stores its tokens.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Layout {
    dtype: DType,
    /// Where the first token lies.
    start: u64,
}

impl Layout {
    fn token_bytes(self) -> u64 {
        self.dtype.size().unwrap_or(1) as u64
    }

    /// The bytes of a token in a [narrow] row.
    fn narrow_bytes(self) -> u64 {
        if self.dtype == DType::U16 { self.token_bytes() } else { TOKEN_BYTES }
    }

    fn bytes_of(self, tokens: Range<u64>) -> Range<u64> {
        let offset = |token: u64| self.start + token * self.token_bytes();
        offset(tokens.start)..offset(tokens.end)
    }
}

/// Where a shard's records lie.
enum Records {
    Rows { layout: Layout, length: u64 },
    Documents(Documents),
}

impl Records {
    fn layout(&self) -> Layout {
        match self {
            Self::Rows { layout, .. } => *layout,
            Self::Documents(documents) => documents.layout,
        }
    }

    /// The positions of a block's tokens in the file, counted in tokens.
    fn tokens(&self, wanted: &Wanted) -> Range<u64> {
        let start_of = |record: u64| match self {
            Self::Rows { length, .. } => record * length,
            Self::Documents(documents) => documents.start_of(wanted.index, record),
        };
        start_of(wanted.records.start)..start_of(wanted.records.end)
    }

    fn bytes(&self, wanted: &Wanted) -> Range<u64> {
        self.layout().bytes_of(self.tokens(wanted))
    }

    /// How many of a block's first records make a slice.
    fn slice_rows(&self, wanted: &Wanted) -> u64 {
        let rows = match self {
            Self::Rows { length, .. } => SLICE_BYTES / (length * TOKEN_BYTES),
            Self::Documents(documents) => {
                let mut bytes = 0;
                let fits = |length: &u64| {
                    bytes += megatron::document_bytes(*length);
                    bytes <= SLICE_BYTES
                };
                documents.lengths(wanted.index, wanted.records.start).take_while(fits).count()
                    as u64
            }
        };
        rows.clamp(1, wanted.rows() as u64)
    }

    fn decode(&self, wanted: &Wanted, stored: Buffer, is_narrow: bool) -> Rows {
        let as_strings = |data: Buffer| -> Column {
            let lens = std::iter::repeat_n(data.len() / wanted.rows(), wanted.rows());
            Strings { dtype: DType::Bytes, views: Views::packed(data.freeze(), lens) }.into()
        };
        let is_narrow = is_narrow && matches!(self, Self::Rows { .. });
        if is_narrow && self.layout().dtype == DType::U16 {
            return assemble(wanted.rows(), wanted.fields, [as_strings(stored)], Vec::new());
        }
        let (rows, count) = (wanted.rows(), stored.len() / self.layout().token_bytes() as usize);
        let (dtype, data) = widen(self.layout().dtype, stored);
        let mut column: Column = match self {
            Self::Rows { length, .. } => {
                Dense { dtype, shape: vec![rows, *length as usize], data }.into()
            }
            Self::Documents(documents) => {
                let mut offsets = vec![0];
                for length in documents.lengths(wanted.index, wanted.records.start).take(rows) {
                    offsets.push(offsets[offsets.len() - 1] + length as i64);
                }
                let items = Box::new(Dense { dtype, shape: vec![count], data }.into());
                Ragged { offsets, items }.into()
            }
        };
        let mut faults: Vec<RowError> = Vec::new();
        convert(&mut column, FIELD, DType::I32, &mut faults);
        if is_narrow && let Values::Dense(dense) = &mut column.values {
            column = as_strings(std::mem::take(&mut dense.data));
        }
        share_long_rows(&mut column);
        assemble(rows, wanted.fields, [column], faults)
    }
}

/// Turns the usual dtypes into int32, in loops that the compiler vectorises. Any others, and values
/// that do not fit, are returned as they are, for the slower [`convert`] to find the bad records.
fn widen(dtype: DType, stored: Buffer) -> (DType, Buffer) {
    fn map<T: Copy>(values: &[T], to_int32: impl Fn(T) -> i32) -> Buffer {
        let mut wide = Buffer::stale(values.len() * size_of::<i32>());
        for (slot, &value) in wide.typed_mut::<i32>().iter_mut().zip(values) {
            *slot = to_int32(value);
        }
        wide
    }
    // Gathering the values' bits has no early exit, which would keep a loop from being vectorised.
    let data = match dtype {
        DType::U8 => map(stored.typed::<u8>(), i32::from),
        DType::I16 => map(stored.typed::<i16>(), i32::from),
        DType::U16 => map(stored.typed::<u16>(), i32::from),
        DType::U32 if stored.typed::<u32>().iter().fold(0, |bits, id| bits | id) >> 31 == 0 => {
            stored
        }
        DType::I64 | DType::U64
            if stored.typed::<u64>().iter().fold(0, |bits, id| bits | id) >> 31 == 0 =>
        {
            map(stored.typed::<u64>(), |id| id as i32)
        }
        _ => return (dtype, stored),
    };
    (DType::I32, data)
}

impl Tokens {
    fn fields(&self) -> Schema {
        let shape = match self.options.length {
            Some(length) => Shape::fixed(&[length as usize]),
            None => Shape::Ragged(Vec::new()),
        };
        Schema::new(vec![Field::new(FIELD, DType::I32, shape)])
    }

    fn records<'a>(&self, wanted: &'a Wanted) -> Result<&'a Records> {
        wanted.index.prepared(|| match self.options.length {
            Some(length) => Ok(Records::Rows { layout: wanted.index.details()?, length }),
            None => {
                let documents = Documents::new(wanted.index).ok_or_else(|| wanted.mismatch(0))?;
                Ok(Records::Documents(documents))
            }
        })
    }
}

impl Format for Tokens {
    fn schema(&self) -> Option<Schema> {
        Some(self.fields())
    }

    fn wanted(&self) -> fn(&str) -> bool {
        |name| has_extension(name, &["bin", "npy"]) || name.ends_with(".idx")
    }

    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index> {
        let index = match self.options.length {
            Some(length) if options.is_index_file => megatron::scan_rows(cursor, length)?,
            None if options.is_index_file => megatron::scan_documents(cursor)?,
            _ => flat::scan(cursor, &self.options, options)?,
        };
        Ok(Index { schema: self.fields(), ..index })
    }

    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        let bytes = self.records(wanted)?.bytes(wanted);
        // Documents may be empty.
        if !bytes.is_empty() {
            ranges.push(bytes);
        }
        Ok(())
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        let stored = buffers.first_mut().map(std::mem::take).unwrap_or_default();
        Ok(self.records(wanted)?.decode(wanted, stored, self.is_narrow))
    }

    fn sizes(&self, wanted: &Wanted) -> Result<Sizes> {
        let records = self.records(wanted)?;
        let tokens = records.tokens(wanted);
        let count = tokens.end - tokens.start;
        let decoded = (count * TOKEN_BYTES).max(wanted.rows() as u64 * wanted.fixed_row_bytes());
        Ok(Sizes { decoded, scratch: count * records.layout().token_bytes() })
    }

    fn slice_reader(&self, wanted: &Wanted, file: &OpenFile) -> Result<Box<dyn SliceReader>> {
        let bytes = self.records(wanted)?.bytes(wanted);
        let unpacker = Unpacker::of_range(file, wanted.index.packing, bytes)?;
        Ok(Box::new(TokenStream { format: self.clone(), unpacker }))
    }
}

struct TokenStream {
    format: Tokens,
    unpacker: Unpacker<'static>,
}

impl SliceReader for TokenStream {
    fn read(&mut self, block: &OwnedBlock, first: u64) -> Result<Slice> {
        let whole = block.wanted();
        let records = self.format.records(&whole)?;
        let mut wanted = block.wanted();
        wanted.records.start = first;
        wanted.records.end = first + records.slice_rows(&wanted);
        let stored = self.unpacker.read(records.bytes(&wanted))?;
        if wanted.reaches_checksum() {
            self.unpacker.finish()?;
        }
        Ok(Slice::Rows(records.decode(&wanted, stored, self.format.is_narrow)))
    }
}

#[cfg(test)]
pub(crate) mod tests;
