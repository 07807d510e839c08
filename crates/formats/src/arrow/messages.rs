//! The scan: reading the metadata of every message, and none of the rows.
//!
//! A stream is a schema message, then dictionary batches and record batches. A file wraps a stream
//! in a magic string, and has a footer that says where the batches are.

use std::io::BufRead;

use arrow_ipc::{Message, MessageHeader};
use forebay_plan::{Error, Result};
use forebay_storage::{Cursor, from_io};

use super::{
    bad_metadata, builder::LayoutBuilder, damaged, damaged_by, layout::StoredSchema,
    metadata::read_at,
};
use crate::{
    foreign::{check_is_data, check_no_other_format},
    format::Options,
    index::Index,
    magic::{ARROW_CONTINUATION, ARROW_MAGIC, has_arrow_header},
    packing::Codec,
    selection::Selection,
};

/// A file's magic string is padded to this.
const FILE_HEADER_BYTES: u64 = 8;

/// What lies at some place in a stream.
enum Next {
    /// A message's metadata, and where its body starts.
    Message(Vec<u8>, u64),
    /// The mark that ends a stream, and where that ends.
    End(u64),
    Cut,
}

fn next_at(cursor: &mut Cursor, mut position: u64) -> Result<Next> {
    let mut word = read_at(cursor, position, 4)?;
    if word.as_deref() == Some(&ARROW_CONTINUATION) {
        position += 4;
        word = read_at(cursor, position, 4)?;
    }
    let Some(&[a, b, c, d]) = word.as_deref() else { return Ok(Next::Cut) };
    let (start, len) = (position + 4, u64::from(u32::from_le_bytes([a, b, c, d])));
    if len == 0 {
        return Ok(Next::End(start));
    }
    Ok(read_at(cursor, start, len)?.map_or(Next::Cut, |bytes| Next::Message(bytes, start + len)))
}

/// A message and the end of its body, unless the file ends first.
fn parse<'a>(metadata: &'a [u8], body: u64, size: u64) -> Result<Option<(Message<'a>, u64)>> {
    let message = arrow_ipc::root_as_message(metadata).map_err(bad_metadata)?;
    let end = body + u64::try_from(message.bodyLength()).map_err(damaged_by)?;
    Ok((end <= size).then_some((message, end)))
}

pub fn scan(mut cursor: Cursor, selection: &Selection, options: Options) -> Result<Index> {
    let head = cursor.fill_buf().map_err(from_io)?;
    check_is_data(head)?;
    if !has_arrow_header(head) {
        check_no_other_format(head)?;
    }
    if head.starts_with(b"FEA1") {
        return Err(Error::data("this is Feather version 1; write it again with pyarrow.feather"));
    } else if Codec::detect(head)?.is_some() {
        return Err(Error::data(
            "the file is compressed as a whole; unpack it, or have Arrow compress its buffers",
        ));
    } else if !head.starts_with(ARROW_MAGIC) {
        return scan_stream(&mut cursor, 0, selection, options);
    }
    match read_footer(&mut cursor)? {
        Some(footer) => scan_file(&mut cursor, footer, selection),
        None => scan_stream(&mut cursor, FILE_HEADER_BYTES, selection, options),
    }
}

/// `None` if the file is cut short.
fn read_footer(cursor: &mut Cursor) -> Result<Option<Vec<u8>>> {
    let tail_len = 4 + ARROW_MAGIC.len() as u64;
    let Some(end) = cursor.size().checked_sub(tail_len) else { return Ok(None) };
    let tail = read_at(cursor, end, tail_len)?.unwrap_or_default();
    let Some(&[a, b, c, d]) = tail.strip_suffix(ARROW_MAGIC) else { return Ok(None) };
    let len = u64::from(u32::from_le_bytes([a, b, c, d]));
    let start =
        end.checked_sub(len).ok_or_else(|| damaged("the footer is longer than the file"))?;
    read_at(cursor, start, len)
}

fn scan_file(cursor: &mut Cursor, footer: Vec<u8>, selection: &Selection) -> Result<Index> {
    let parsed = arrow_ipc::root_as_footer(&footer).map_err(bad_metadata)?;
    let blocks = [parsed.dictionaries(), parsed.recordBatches()].into_iter().flatten().flatten();
    let offsets: Vec<u64> = blocks.map(|block| block.offset() as u64).collect();
    let mut builder = LayoutBuilder::new(StoredSchema::Footer(footer), selection)?;
    let misplaced = || damaged("a batch is not where the footer says");
    for offset in offsets {
        let Next::Message(metadata, body) = next_at(cursor, offset)? else {
            return Err(misplaced());
        };
        let (message, end) = parse(&metadata, body, cursor.size())?.ok_or_else(misplaced)?;
        builder.add(cursor, message, body..end)?;
    }
    builder.finish(cursor.file(), selection)
}

/// Scans a stream, or from `start` on the stream inside a file that has lost its footer.
fn scan_stream(
    cursor: &mut Cursor,
    start: u64,
    selection: &Selection,
    options: Options,
) -> Result<Index> {
    let (size, lacks_footer) = (cursor.size(), start > 0);
    let not_arrow =
        || Error::data("this is not an Arrow file or stream, or it is cut short; copy it again");
    let (schema, mut position) = match next_at(cursor, start) {
        Ok(Next::Message(metadata, end)) if is_schema(&metadata) => (metadata, end),
        Err(error) if error.kind() != forebay_plan::ErrorKind::Data => return Err(error),
        _ => return Err(not_arrow()),
    };
    let mut builder = LayoutBuilder::new(StoredSchema::Message(schema), selection)?;
    // A writer need not mark the end of a stream.
    while position < size {
        match next_at(cursor, position)? {
            Next::Message(metadata, body) => {
                let parsed = parse(&metadata, body, size);
                let parsed = parsed.map_err(|error| error.at_record(builder.records()))?;
                let Some((message, end)) = parsed else { break };
                builder.add(cursor, message, body..end)?;
                position = end;
            }
            Next::End(end) if end < size && !lacks_footer => {
                return Err(Error::data(
                    "more bytes follow the end of the stream; save one stream to a file",
                )
                .at_record(builder.records()));
            }
            Next::End(end) => {
                position = end;
                break;
            }
            Next::Cut => break,
        }
    }
    let mut index = builder.finish(cursor.file(), selection)?;
    index.summary.lost_bytes = (size - position).max(lacks_footer.into());
    if index.summary.lost_bytes > 0 {
        options.accept_cut(index.summary.records)?;
    }
    Ok(index)
}

fn is_schema(metadata: &[u8]) -> bool {
    let message = arrow_ipc::root_as_message(metadata);
    message.is_ok_and(|message| message.header_type() == MessageHeader::Schema)
}
