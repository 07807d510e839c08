//! gRPC's message framing, done by hand for the one call that carries tensors.
//!
//! The bytes are plain gRPC. tonic would copy every chunk once to encode and once to decode it,
//! which adds about 40% to the CPU cost of the whole transfer.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use forebay_plan::{Error, Result};
use prost::{Message, encoding};

use crate::{CHUNK_BYTES, batch::Outgoing, batch::malformed, v1};

/// A compression flag and a big-endian length.
const PREFIX: usize = 5;
/// The key of `FetchResponse.chunk`: field 3, length-delimited.
const CHUNK_KEY: u8 = 3 << 3 | 2;

/// One message with its prefix.
pub fn frame(message: &impl Message) -> Bytes {
    let mut bytes = prefix(message.encoded_len(), message.encoded_len());
    message.encode(&mut bytes).expect("a BytesMut grows as needed");
    bytes.freeze()
}

fn prefix(len: usize, capacity: usize) -> BytesMut {
    let mut bytes = BytesMut::with_capacity(PREFIX + capacity);
    bytes.put_u8(0);
    bytes.put_u32(len as u32);
    bytes
}

/// A batch's messages, with each chunk's payload left where it is.
pub fn batch_frames(batch: Outgoing) -> impl Iterator<Item = Bytes> + Send {
    let header = frame(&v1::FetchResponse::from(v1::fetch_response::Kind::Batch(batch.header)));
    // Several segments share a chunk, so that each costs one HTTP/2 frame and not two.
    let mut pieces = batch.segments.into_iter().flat_map(crate::chunks).peekable();
    let chunks = std::iter::from_fn(move || {
        let (mut frames, mut len) = (vec![Bytes::new()], 0);
        while let Some(piece) = pieces.next_if(|piece| len + piece.len() <= CHUNK_BYTES) {
            len += piece.len();
            frames.push(piece);
        }
        let mut head = prefix(1 + encoding::encoded_len_varint(len as u64) + len, 4);
        head.put_u8(CHUNK_KEY);
        encoding::encode_varint(len as u64, &mut head);
        frames[0] = head.freeze();
        (len > 0).then_some(frames)
    });
    std::iter::once(header).chain(chunks.flatten())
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
    payload_left: usize,
}

impl Deframer {
    /// With `streams_chunks`, a `FetchResponse` that is a chunk comes out as its payload.
    pub fn new(max_message: usize, streams_chunks: bool) -> Self {
        let (input, partial) = Default::default();
        Self { max_message, streams_chunks, input, partial, payload_left: 0 }
    }

    /// Adds the next bytes, once [`Self::pop`] has returned `None`.
    pub fn push(&mut self, bytes: Bytes) {
        self.input = bytes;
    }

    /// The next piece, or `None` if more bytes are needed.
    pub fn pop(&mut self) -> Result<Option<Piece>> {
        if self.payload_left == 0 {
            let Some(len) = self.message_len()? else { return Ok(None) };
            // A chunk's key and length take at most 5 bytes.
            if self.streams_chunks && len > 5 {
                if !self.fill(PREFIX + 5) {
                    return Ok(None);
                }
                if let Some(start) = self.chunk_start(len) {
                    self.payload_left = len - 5;
                    return Ok(Some(Piece::Payload(self.partial.split().freeze().slice(start..))));
                }
            }
            let message = self.fill(PREFIX + len).then(|| self.partial.split().freeze());
            return Ok(message.map(|message| Piece::Message(message.slice(PREFIX..))));
        }
        let payload = self.input.split_to(self.payload_left.min(self.input.len()));
        self.payload_left -= payload.len();
        Ok((!payload.is_empty()).then_some(Piece::Payload(payload)))
    }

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
        if self.partial[0] == 0 { Ok(Some(len)) } else { Err(malformed()) }
    }

    /// Where the payload starts, if the message of `len` bytes is a chunk and nothing else.
    fn chunk_start(&self, len: usize) -> Option<usize> {
        let mut rest = self.partial[PREFIX..PREFIX + 5].strip_prefix(&[CHUNK_KEY])?;
        let payload = encoding::decode_varint(&mut rest).ok()? as usize;
        (payload + 5 - rest.len() == len).then_some(PREFIX + 5 - rest.len())
    }

    fn fill(&mut self, len: usize) -> bool {
        let count = len.saturating_sub(self.partial.len()).min(self.input.len());
        self.partial.extend_from_slice(&self.input[..count]);
        self.input.advance(count);
        self.partial.len() >= len
    }
}
