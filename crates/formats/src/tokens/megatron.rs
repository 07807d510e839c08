//! Megatron's `.idx` file, which describes the bare tokens of a `.bin` file.
//!
//! A header is followed by each sequence's length (32 bits), each sequence's offset in bytes, and
//! the number of the sequence at which each document begins (both 64 bits).

use std::io::{BufRead, ErrorKind, Read, Seek, SeekFrom};

use forebay_plan::{DType, Error, Result, Summary};
use forebay_storage::{Cursor, from_io};

use super::{Layout, TOKEN_BYTES};
use crate::{
    foreign::check_is_data,
    format::check_record_size,
    index::{Index, push_varint, varints},
};

pub const MAGIC: &[u8; 9] = b"MMIDIDX\0\0";
const HEADER_BYTES: u64 = 34;
/// The dtypes by their codes, from 1.
const DTYPES: [DType; 8] =
    [DType::U8, DType::I8, DType::I16, DType::I32, DType::I64, DType::F64, DType::F32, DType::U16];
/// An index has about two bytes for each document, and has to stay under 1 GiB.
const MAX_SEQUENCES: u64 = 400_000_000;
/// Finding a document adds up the lengths of fewer than this many.
const DOCUMENTS_PER_MARK: u64 = 32;

fn damaged(reason: &str) -> Error {
    Error::data(format!("the .idx file is damaged ({reason}); copy it again"))
}

fn read<const N: usize>(cursor: &mut Cursor) -> Result<[u8; N]> {
    let mut bytes = [0; N];
    match cursor.read_exact(&mut bytes) {
        Ok(()) => Ok(bytes),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(damaged("it is cut short")),
        Err(error) => Err(from_io(error)),
    }
}

fn read_length(cursor: &mut Cursor) -> Result<u64> {
    u64::try_from(i32::from_le_bytes(read(cursor)?)).map_err(|_| damaged("a length is negative"))
}

fn read_u64(cursor: &mut Cursor) -> Result<u64> {
    read(cursor).map(u64::from_le_bytes)
}

struct Header {
    dtype_code: u8,
    layout: Layout,
    sequences: u64,
    /// One more than the documents.
    boundaries: u64,
}

impl Header {
    fn read(cursor: &mut Cursor) -> Result<Self> {
        let head = cursor.fill_buf().map_err(from_io)?;
        check_is_data(head)?;
        if !head.starts_with(MAGIC) {
            return Err(Error::data(
                "this is not Megatron's index; to read the .bin file as bare tokens, move this away",
            ));
        }
        cursor.consume(MAGIC.len());
        if read_u64(cursor)? != 1 {
            return Err(damaged("its version is not 1"));
        }
        let [dtype_code] = read(cursor)?;
        let layout = layout_of(dtype_code).ok_or_else(|| damaged("its dtype is unknown"))?;
        let (sequences, boundaries) = (read_u64(cursor)?, read_u64(cursor)?);
        let arrays = sequences.saturating_mul(12).saturating_add(boundaries.saturating_mul(8));
        if arrays > cursor.size() - HEADER_BYTES {
            return Err(damaged("it is cut short"));
        }
        Ok(Self { dtype_code, layout, sequences, boundaries })
    }
}

fn layout_of(dtype_code: u8) -> Option<Layout> {
    let dtype = *DTYPES.get(usize::from(dtype_code).checked_sub(1)?)?;
    Some(Layout { dtype, start: 0 })
}

/// The index for rows of `length`. It needs only where the last sequence ends.
pub fn scan_rows(mut cursor: Cursor, length: u64) -> Result<Index> {
    let Header { layout, sequences, .. } = Header::read(&mut cursor)?;
    let mut stored_bytes = 0;
    if let Some(last) = sequences.checked_sub(1) {
        cursor.seek(SeekFrom::Start(HEADER_BYTES + 4 * last)).map_err(from_io)?;
        let last_bytes = read_length(&mut cursor)? * layout.token_bytes();
        cursor.seek(SeekFrom::Start(HEADER_BYTES + 4 * sequences + 8 * last)).map_err(from_io)?;
        stored_bytes = read_u64(&mut cursor)?.saturating_add(last_bytes);
    }
    let tokens = stored_bytes / layout.token_bytes();
    let records = tokens / length;
    let bytes = (records * length).saturating_mul(layout.narrow_bytes());
    let index = Index {
        summary: Summary { records, bytes, ..Summary::default() },
        described_bytes: Some(stored_bytes),
        tail_tokens: tokens % length,
        ..Index::default()
    };
    Ok(index.with_details(&layout))
}

/// What a document of `length` tokens takes once it is read, with its offset.
pub fn document_bytes(length: u64) -> u64 {
    length * TOKEN_BYTES + size_of::<i64>() as u64
}

/// The index for documents. Its details are the dtype's code, then each length as a varint.
pub fn scan_documents(mut cursor: Cursor) -> Result<Index> {
    let Header { dtype_code, layout, sequences, boundaries } = Header::read(&mut cursor)?;
    if sequences.max(boundaries) > MAX_SEQUENCES {
        return Err(Error::data(format!(
            "the file has over {MAX_SEQUENCES} sequences; split it, or read rows with length="
        )));
    }
    let mut sequence_lengths = Vec::new();
    for _ in 0..sequences {
        push_varint(&mut sequence_lengths, read_length(&mut cursor)?);
    }
    let mut stored_bytes = 0;
    for length in varints(&sequence_lengths) {
        if read_u64(&mut cursor)? != stored_bytes {
            return Err(damaged("its sequences do not follow one another"));
        }
        stored_bytes += length * layout.token_bytes();
    }

    let (mut details, mut summary) = (vec![dtype_code], Summary::default());
    let mut add_document = |length: u64| {
        check_record_size(length * TOKEN_BYTES)
            .map_err(|error| error.at_record(summary.records))?;
        push_varint(&mut details, length);
        summary.records += 1;
        summary.bytes += document_bytes(length);
        Ok::<_, Error>(())
    };
    let (mut lengths, mut start) = (varints(&sequence_lengths), 0);
    if boundaries > 0 && read_u64(&mut cursor)? != 0 {
        return Err(damaged("its first document does not begin with the first sequence"));
    }
    for _ in 1..boundaries {
        let end = read_u64(&mut cursor)?;
        if !(start..=sequences).contains(&end) {
            return Err(damaged("its documents are out of order"));
        }
        add_document(lengths.by_ref().take((end - start) as usize).sum())?;
        start = end;
    }
    // A writer that never calls `end_document` leaves sequences outside every document.
    for length in lengths {
        add_document(length)?;
    }
    Ok(Index { summary, details, described_bytes: Some(stored_bytes), ..Index::default() })
}

/// Finds documents in the details of an index.
pub struct Documents {
    pub layout: Layout,
    marks: Vec<Mark>,
}

/// Where a document begins.
#[derive(Clone, Copy)]
struct Mark {
    /// The tokens before it.
    token: u64,
    /// The offset of its length in the details.
    offset: usize,
}

impl Documents {
    /// `None` if the index is not from [`scan_documents`].
    pub fn new(index: &Index) -> Option<Self> {
        let (&dtype_code, lengths) = index.details.split_first()?;
        let mut mark = Mark { token: 0, offset: 1 };
        let mut marks = vec![mark];
        let stored = lengths.split_inclusive(|byte| byte & 0x80 == 0);
        for (passed, varint) in (1u64..).zip(stored) {
            mark.token += varints(varint).next()?;
            mark.offset += varint.len();
            if passed.is_multiple_of(DOCUMENTS_PER_MARK) {
                marks.push(mark);
            }
        }
        Some(Self { layout: layout_of(dtype_code)?, marks })
    }

    /// The last mark up to `record`, and the number of documents between them.
    fn mark_before(&self, record: u64) -> (Mark, usize) {
        (self.marks[(record / DOCUMENTS_PER_MARK) as usize], (record % DOCUMENTS_PER_MARK) as usize)
    }

    /// The tokens before a document, which may be the one after the last.
    pub fn start_of(&self, index: &Index, record: u64) -> u64 {
        let (mark, between) = self.mark_before(record);
        mark.token + varints(&index.details[mark.offset..]).take(between).sum::<u64>()
    }

    /// The lengths of the documents from `first` on.
    pub fn lengths<'a>(&self, index: &'a Index, first: u64) -> impl Iterator<Item = u64> + use<'a> {
        let (mark, between) = self.mark_before(first);
        varints(&index.details[mark.offset..]).skip(between)
    }
}
