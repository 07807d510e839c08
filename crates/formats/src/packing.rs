//! Compression and text encodings that cover a whole file, which then has to be read from its start.

mod encoding;
mod head;

use std::{
    io::{self, BufRead, BufReader, Read},
    ops::Range,
};

use bzip2::bufread::BzDecoder;
use flate2::bufread::{GzDecoder, ZlibDecoder};
use forebay_columns::Buffer;
use forebay_plan::{Error, Result, human_bytes};
use forebay_storage::{OpenFile, RangeReader};
use liblzma::{bufread::XzDecoder, stream as xz};
use serde::{Deserialize, Serialize};

pub(crate) use self::{encoding::Encoding, head::zstd_content_size};

/// The stored bytes that one stream holds or has asked for ahead of need.
pub(crate) const READ_AHEAD_BYTES: u64 = 16 << 20;
/// The largest zstd window, which is what `zstd --long=30` writes.
const MAX_WINDOW_LOG: u32 = 30;
/// The largest xz dictionary. `xz -9` writes 64 MiB.
const MAX_DICTIONARY_BYTES: u64 = 1 << 30;
/// More than the xz decoder needs besides its dictionary.
const XZ_DECODER_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Codec {
    Gzip,
    Zlib,
    Zstd,
    Bzip2,
    Xz,
}

/// The compression and the text encoding to undo before a format can read a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Packing {
    pub codec: Option<Codec>,
    pub encoding: Option<Encoding>,
}

impl Codec {
    /// The compression of a file that begins with `head`.
    pub fn detect(head: &[u8]) -> Result<Option<Self>> {
        Ok(Some(match head {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => Self::Zlib,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            // The level is followed by the mark of a block, or of the end if the stream is empty.
            [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..]
            | [b'B', b'Z', b'h', _, 0x17, 0x72, 0x45, 0x38, 0x50, 0x90, ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Xz,
            [0x04, 0x22, 0x4d, 0x18, ..] => {
                return Err(Error::data(
                    "lz4 is not supported; use gzip, zstd, bzip2, xz or no compression",
                ));
            }
            _ => return Ok(None),
        }))
    }

    /// It reads nothing until it is read from.
    pub fn decoder<'a>(
        self,
        input: impl BufRead + Send + 'a,
    ) -> io::Result<Box<dyn Read + Send + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(Members::new(input, GzDecoder::new, GzDecoder::into_inner)),
            Self::Zlib => Box::new(Members::new(input, ZlibDecoder::new, ZlibDecoder::into_inner)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(decoder)
            }
            Self::Bzip2 => Box::new(Members::new(input, BzDecoder::new, BzDecoder::into_inner)),
            Self::Xz => {
                let memory_limit = MAX_DICTIONARY_BYTES + XZ_DECODER_BYTES;
                let stream = xz::Stream::new_stream_decoder(memory_limit, xz::CONCATENATED)?;
                Box::new(XzDecoder::new_stream(input, stream))
            }
        })
    }
}

/// Up to `len` bytes that `head`, the start of a file, decompresses to. There are none if it is not
/// compressed.
pub fn decompress_head(head: &[u8], len: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Ok(Some(codec)) = Codec::detect(head)
        && let Ok(decoder) = codec.decoder(head)
    {
        // The head may end mid-stream, and whatever comes out before that is enough.
        let _ = decoder.take(len).read_to_end(&mut bytes);
    }
    bytes
}

impl Packing {
    pub fn is_plain(self) -> bool {
        self == Self::default()
    }

    /// The unpacked bytes of a whole file.
    pub fn unpacker<'a>(self, file: impl BufRead + Send + 'a) -> Result<Unpacker<'a>> {
        let mut stream: Box<dyn Read + Send> = match self.codec {
            Some(codec) => codec.decoder(file).map_err(damaged)?,
            None => Box::new(file),
        };
        if let Some(encoding) = self.encoding {
            stream = encoding.decoder(BufReader::new(stream));
        }
        Ok(Unpacker::new(stream, 0))
    }
}

/// Cuts ranges from a stream of unpacked bytes, front to back.
pub(crate) struct Unpacker<'a> {
    stream: Box<dyn Read + Send + 'a>,
    position: u64,
}

impl<'a> Unpacker<'a> {
    /// `position` is the offset of the stream's first byte.
    pub fn new(stream: Box<dyn Read + Send + 'a>, position: u64) -> Self {
        Self { stream, position }
    }

    /// Serves ranges within `range` of the unpacked file, and starts to fetch them.
    pub fn of_range(file: &OpenFile, packing: Packing, range: Range<u64>) -> Result<Self> {
        let stored = if packing.is_plain() { range } else { 0..file.size() };
        let position = stored.start;
        let mut reader = RangeReader::new(file, stored, READ_AHEAD_BYTES);
        reader.read_ahead();
        Ok(Self { position, ..packing.unpacker(reader)? })
    }

    /// The bytes of a range that starts no earlier than the last one ended.
    pub fn read(&mut self, range: Range<u64>) -> Result<Buffer> {
        self.skip(range.start - self.position)?;
        let mut buffer = Buffer::stale((range.end - range.start) as usize);
        self.stream.read_exact(&mut buffer).map_err(damaged)?;
        self.position = range.end;
        Ok(buffer)
    }

    /// The bytes of each of `ranges`, which may overlap and be in any order.
    pub fn read_all(&mut self, ranges: &[Range<u64>]) -> Result<Vec<Buffer>> {
        let mut order: Vec<_> = (0..ranges.len()).collect();
        order.sort_by_key(|&number| ranges[number].start);
        let mut buffers = vec![Buffer::default(); ranges.len()];
        let mut rest = &order[..];
        while let Some(&first) = rest.first() {
            let (mut merged, mut count) = (ranges[first].clone(), 1);
            while count < rest.len() && ranges[rest[count]].start < merged.end {
                merged.end = merged.end.max(ranges[rest[count]].end);
                count += 1;
            }
            let bytes = self.read(merged.clone())?;
            if count == 1 {
                buffers[first] = bytes;
            } else {
                for &number in &rest[..count] {
                    let Range { start, end } = ranges[number];
                    let part = (start - merged.start) as usize..(end - merged.start) as usize;
                    buffers[number] = Buffer::copy_of(&bytes[part]);
                }
            }
            rest = &rest[count..];
        }
        Ok(buffers)
    }

    /// Reads on to the end of the stream, which checks its closing checksum.
    pub fn finish(&mut self) -> Result<()> {
        self.skip(u64::MAX)
    }

    fn skip(&mut self, count: u64) -> Result<()> {
        io::copy(&mut self.stream.by_ref().take(count), &mut io::sink()).map_err(damaged)?;
        Ok(())
    }
}

/// The error for a stream that cannot be unpacked, unless storage is at fault.
pub(crate) fn damaged(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        if error.get_ref().and_then(|inner| inner.downcast_ref()) == Some(&xz::Error::MemLimit) {
            let limit = human_bytes(MAX_DICTIONARY_BYTES);
            let message =
                format!("the xz dictionary is over {limit}; compress it again with xz -9");
            return Error::data(message).caused_by(error);
        }
        let cause = error.to_string().to_lowercase();
        Error::data(format!("the compressed data is damaged ({cause}); copy the file again"))
            .caused_by(error)
    })
}

/// Reads streams that were joined end to end, and passes over the zeros that may pad them.
struct Members<R, D> {
    /// The input until the first read. Opening a gzip stream reads its header, and so may block.
    unopened: Option<R>,
    decoder: Option<D>,
    open: fn(R) -> D,
    close: fn(D) -> R,
}

impl<R, D> Members<R, D> {
    fn new(input: R, open: fn(R) -> D, close: fn(D) -> R) -> Self {
        Self { unopened: Some(input), decoder: None, open, close }
    }
}

impl<R: BufRead, D: Read> Read for Members<R, D> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if let Some(input) = self.unopened.take() {
            self.decoder = Some((self.open)(input));
        }
        while let Some(decoder) = &mut self.decoder {
            let count = decoder.read(out)?;
            if count > 0 || out.is_empty() {
                return Ok(count);
            }
            let Some(mut input) = self.decoder.take().map(self.close) else { break };
            loop {
                let bytes = input.fill_buf()?;
                match bytes.iter().take_while(|&&byte| byte == 0).count() {
                    0 if bytes.is_empty() => return Ok(0),
                    0 => break,
                    zeros => input.consume(zeros),
                }
            }
            self.decoder = Some((self.open)(input));
        }
        Ok(0)
    }
}
