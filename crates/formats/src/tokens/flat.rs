//! Files that are one run of tokens: bare, or after llm.c's or NumPy's header.

use forebay_plan::{DType, Error, Result, sources::TokenOptions};
use forebay_storage::Cursor;

use super::{Layout, is_integer, megatron};
use crate::{
    format::Options,
    index::Index,
    input::{Input, Stream},
    numpy::header::{self, Element, Header, MAX_HEADER_BYTES},
};

/// llm.c's header is 256 numbers of 32 bits: a magic number, a version, the count, and zeros.
const LLM_C_HEADER_BYTES: u64 = 1024;

fn llm_c_number(head: &[u8], position: usize) -> Option<u32> {
    head.as_chunks().0.get(position).copied().map(u32::from_le_bytes)
}

/// The dtype of the tokens, if `head` begins with llm.c's header for GPT-2 or for Llama 3.
pub fn llm_c_dtype(head: &[u8]) -> Option<DType> {
    match (llm_c_number(head, 0)?, llm_c_number(head, 1)?) {
        (20_240_520, 1) => Some(DType::U16),
        (20_240_801, 7) => Some(DType::U32),
        _ => None,
    }
}

/// The layout and the number of tokens that a file's header gives, if it has one.
fn parse_header(head: &[u8]) -> Result<Option<(Layout, u64)>> {
    if let (Some(dtype), Some(count)) = (llm_c_dtype(head), llm_c_number(head, 2)) {
        return Ok(Some((Layout { dtype, start: LLM_C_HEADER_BYTES }, count.into())));
    } else if head.starts_with(megatron::MAGIC) {
        return Err(Error::data("this is Megatron's index; name it NAME.idx, beside NAME.bin"));
    } else if !head.starts_with(header::MAGIC) {
        return Ok(None);
    }
    let header = Header::parse(head)?;
    match header.element {
        Element::Number(dtype) if is_integer(dtype) && header.is_native() => {
            Ok(Some((Layout { dtype, start: header.len }, header.shape.iter().product())))
        }
        _ => Err(Error::data(
            "the array does not hold little-endian integers in C order; save it so, or use \
             read_numpy",
        )),
    }
}

pub fn scan(cursor: Cursor, arguments: &TokenOptions, options: Options) -> Result<Index> {
    // Tokens can begin like any compressor's output, so here the name decides.
    let is_plain: fn(&[u8]) -> bool =
        if options.is_named_compressed { |head| head.starts_with(header::MAGIC) } else { |_| true };
    let mut input = Input::new(cursor, is_plain)?;
    let mut head = vec![0; MAX_HEADER_BYTES as usize];
    let head_len = input.read(&mut head)?;
    let header = parse_header(&head[..head_len])?;
    let bare = arguments.dtype.map(|dtype| Layout { dtype, start: 0 });
    let layout = header.map(|(layout, _)| layout).or(bare).ok_or_else(|| {
        Error::pipeline(
            "the file has no header, and no .idx file beside it; say what it holds, as in \
             read_tokens(paths, dtype=\"uint16\", length=1024)",
        )
    })?;
    let length = arguments.length.ok_or_else(|| {
        Error::pipeline(
            "the file does not mark its documents; give the tokens in a row, as in length=1024",
        )
    })?;

    input.skip(u64::MAX)?;
    let (stored_bytes, size) =
        (input.position().saturating_sub(layout.start), layout.token_bytes());
    let declared = header.map_or(stored_bytes.div_ceil(size), |(_, count)| count);
    let tokens = declared.min(stored_bytes / size);
    if tokens < declared && header.is_none() && !options.truncated && !input.is_cut() {
        return Err(Error::data(format!(
            "{stored_bytes} bytes are no whole number of {} tokens; check dtype, or if the file is \
             cut short, keep its start with skip_errors(truncated=True)",
            layout.dtype
        )));
    }
    let records = tokens / length;
    let lost = if tokens < declared { (stored_bytes - records * length * size).max(1) } else { 0 };
    let mut index =
        input.finish(records, records * length * layout.narrow_bytes(), lost, options)?;
    index.tail_tokens = tokens % length;
    if stored_bytes > declared * size {
        index.warnings.push(format!(
            "{} bytes after the tokens that the header counts are not read",
            stored_bytes - declared * size
        ));
    }
    Ok(index.with_details(&layout))
}
