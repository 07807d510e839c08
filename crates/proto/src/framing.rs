//! gRPC's message framing, done by hand for the one call that carries tensors.
//!
//! The bytes are plain gRPC. tonic would copy every chunk once to encode and once to decode it,
//! which adds about 40% to the CPU cost of the whole transfer.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use forebay_plan::{Error, Result};
use prost::{Message, encoding};

use crate::{CHUNK_BYTES, batch::Outgoing, batch::malformed};

/// A compression flag and a big-endian length.
const PREFIX: usize = 5;
/// The key of `FetchResponse.batch`: field 2, length-delimited.
const HEADER_KEY: u8 = 2 << 3 | 2;
/// The key of `FetchResponse.chunk`: field 3, length-delimited.
const CHUNK_KEY: u8 = 3 << 3 | 2;
/// The most bytes that a chunk's key and length take.
const CHUNK_HEAD: usize = 5;

/// One message with its prefix.
pub fn frame(message: &impl Message) -> Bytes {
    let len = message.encoded_len();
    let mut bytes = BytesMut::with_capacity(PREFIX + len);
    put_prefix(&mut bytes, len);
    message.encode(&mut bytes).expect("a BytesMut grows as needed");
    bytes.freeze()
}

fn put_prefix(out: &mut BytesMut, len: usize) {
    out.put_u8(0);
    out.put_u32(len as u32);
}

/// Starts a message whose one field has this key, and `len` bytes that the caller adds.
fn put_head(out: &mut BytesMut, key: u8, len: usize) {
    put_prefix(out, 1 + encoding::encoded_len_varint(len as u64) + len);
    out.put_u8(key);
    encoding::encode_varint(len as u64, out);
}

fn put_header(out: &mut BytesMut, batch: &Outgoing) {
    put_head(out, HEADER_KEY, batch.header.encoded_len() + batch.columns.len());
    batch.header.encode(out).expect("a BytesMut grows as needed");
    out.extend_from_slice(&batch.columns);
}

/// Appends a copy of the messages of a batch that fits one chunk.
pub fn put_small_batch(out: &mut BytesMut, batch: &Outgoing) {
    put_header(out, batch);
    if let len @ 1.. = batch.buffer_bytes() {
        assert!(len <= CHUNK_BYTES, "a batch of {len} bytes is not small");
        put_head(out, CHUNK_KEY, len);
        for segment in &batch.segments {
            out.extend_from_slice(segment);
        }
    }
}

/// A batch's messages, with each chunk's payload left where it is.
pub fn batch_frames(batch: Outgoing) -> impl Iterator<Item = Bytes> + Send {
    let mut header = BytesMut::new();
    put_header(&mut header, &batch);
    // Several segments share a chunk, so that each costs one HTTP/2 frame and not two.
    let mut pieces = batch.segments.into_iter().flat_map(crate::chunks).peekable();
    let chunks = std::iter::from_fn(move || {
        // The first frame will be the chunk's head, once its length is known.
        let mut frames = vec![Bytes::new()];
        let mut len = 0;
        while let Some(piece) = pieces.next_if(|piece| len + piece.len() <= CHUNK_BYTES) {
            len += piece.len();
            frames.push(piece);
        }
        if len == 0 {
            return None;
        }
        let mut head = BytesMut::with_capacity(PREFIX + CHUNK_HEAD);
        put_head(&mut head, CHUNK_KEY, len);
        frames[0] = head.freeze();
        Some(frames)
    });
    std::iter::once(header.freeze()).chain(chunks.flatten())
}

/// What a [`Deframer`] finds next.
#[derive(Debug, PartialEq)]
pub enum Piece {
    /// A whole encoded message.
    Message(Bytes),
    /// Part of a chunk's payload, as soon as it arrives.
    Payload(Bytes),
}

/// Finds the messages in a body that arrives cut anywhere.
#[derive(Debug)]
pub struct Deframer {
    max_message: usize,
    streams_chunks: bool,
    input: Bytes,
    /// The current message so far, with its prefix.
    partial: BytesMut,
    /// The bytes of the current chunk's payload that have yet to come out.
    payload_left: usize,
}

impl Deframer {
    /// With `streams_chunks`, a `FetchResponse` that is a chunk and arrives cut comes out as its payload.
    pub fn new(max_message: usize, streams_chunks: bool) -> Self {
        Self {
            max_message,
            streams_chunks,
            input: Bytes::new(),
            partial: BytesMut::new(),
            payload_left: 0,
        }
    }

    /// Adds the next bytes, once [`Self::pop`] has returned `None`.
    pub fn push(&mut self, bytes: Bytes) {
        debug_assert!(self.input.is_empty(), "earlier bytes would be lost");
        self.input = bytes;
    }

    /// The next piece, or `None` if more bytes are needed.
    pub fn pop(&mut self) -> Result<Option<Piece>> {
        if self.payload_left > 0 {
            let payload = self.input.split_to(self.payload_left.min(self.input.len()));
            self.payload_left -= payload.len();
            return Ok((!payload.is_empty()).then_some(Piece::Payload(payload)));
        }
        if let Some(message) = self.take_whole_message() {
            return Ok(Some(Piece::Message(message)));
        }
        let Some(len) = self.message_len()? else { return Ok(None) };
        if self.streams_chunks && len > CHUNK_HEAD {
            if !self.fill(PREFIX + CHUNK_HEAD) {
                return Ok(None);
            }
            if let Some(start) = self.chunk_start(len) {
                // After a shorter head, the bytes just taken end with the first of the payload.
                self.payload_left = len - CHUNK_HEAD;
                return Ok(Some(Piece::Payload(self.partial.split().freeze().slice(start..))));
            }
        }
        if !self.fill(PREFIX + len) {
            return Ok(None);
        }
        Ok(Some(Piece::Message(self.partial.split().freeze().slice(PREFIX..))))
    }

    /// The next message, if it is valid and can be had in one piece without a copy.
    fn take_whole_message(&mut self) -> Option<Bytes> {
        let (&[0, a, b, c, d], rest) = self.input.split_first_chunk()? else { return None };
        let len = u32::from_be_bytes([a, b, c, d]) as usize;
        if !self.partial.is_empty() || len > rest.len().min(self.max_message) {
            return None;
        }
        self.input.advance(PREFIX);
        Some(self.input.split_to(len))
    }

    /// The length of the current message, once its prefix has arrived.
    fn message_len(&mut self) -> Result<Option<usize>> {
        if !self.fill(PREFIX) {
            return Ok(None);
        }
        let len = (&self.partial[1..]).get_u32() as usize;
        if len > self.max_message {
            let limit = self.max_message;
            return Err(Error::pipeline(format!(
                "a message of {len} bytes is over the limit of {limit}"
            )));
        }
        let is_compressed = self.partial[0] != 0;
        if is_compressed { Err(malformed()) } else { Ok(Some(len)) }
    }

    /// Where the payload starts, if the message of `len` bytes is a chunk and nothing else.
    fn chunk_start(&self, len: usize) -> Option<usize> {
        let mut rest = self.partial[PREFIX..PREFIX + CHUNK_HEAD].strip_prefix(&[CHUNK_KEY])?;
        let payload_len = encoding::decode_varint(&mut rest).ok()? as usize;
        let head_len = CHUNK_HEAD - rest.len();
        (head_len + payload_len == len).then_some(PREFIX + head_len)
    }

    /// Moves input to the current message until that has `len` bytes, and tells whether it has.
    fn fill(&mut self, len: usize) -> bool {
        let count = len.saturating_sub(self.partial.len()).min(self.input.len());
        self.partial.extend_from_slice(&self.input[..count]);
        self.input.advance(count);
        self.partial.len() >= len
    }
}
