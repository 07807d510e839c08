//! Compression and text encodings that cover a whole file, which then has to be read from its start.

mod utf16;

use std::{
    io::{self, BufRead, BufReader, Read},
    ops::Range,
};

use flate2::bufread::{GzDecoder, ZlibDecoder};
use forebay_columns::Buffer;
use forebay_plan::{Error, Result};
use serde::{Deserialize, Serialize};

pub(crate) use self::utf16::Utf16;

/// The largest zstd window, which is what `zstd --long=30` writes.
const MAX_WINDOW_LOG: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Codec {
    Gzip,
    Zlib,
    Zstd,
}

/// The compression and the text encoding to undo before a format can read a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Packing {
    pub codec: Option<Codec>,
    pub utf16: Option<Utf16>,
}

impl Codec {
    /// The compression of a file that begins with `head`.
    pub fn detect(head: &[u8]) -> Result<Option<Self>> {
        let other = match head {
            [0x1f, 0x8b, ..] => return Ok(Some(Self::Gzip)),
            [0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => return Ok(Some(Self::Zlib)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                return Ok(Some(Self::Zstd));
            }
            [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..] => "bzip2",
            [0xfd, b'7', b'z', b'X', b'Z', ..] => "xz",
            [0x04, 0x22, 0x4d, 0x18, ..] => "lz4",
            [b'P', b'K', 3, 4, ..] => {
                return Err(Error::data(
                    "this is a zip archive or a spreadsheet; unpack or export it",
                ));
            }
            [b'P', b'A', b'R', b'1', 0x15, ..] => {
                return Err(Error::data("this is a Parquet file; use read_parquet"));
            }
            _ => return Ok(None),
        };
        Err(Error::data(format!("{other} is not supported; use gzip, zstd or no compression")))
    }

    pub fn decoder<'a>(self, input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(Members::new(input, GzDecoder::new, GzDecoder::into_inner)),
            Self::Zlib => Box::new(Members::new(input, ZlibDecoder::new, ZlibDecoder::into_inner)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?;
                decoder.window_log_max(MAX_WINDOW_LOG)?;
                Box::new(decoder)
            }
        })
    }
}

impl Packing {
    pub fn is_plain(self) -> bool {
        self == Self::default()
    }

    /// The bytes of each of `ranges` in the unpacked `file`. With `to_end`, the stream is read on
    /// to its closing checksum.
    pub fn unpack(
        self,
        file: impl BufRead,
        ranges: &[Range<u64>],
        to_end: bool,
    ) -> Result<Vec<Buffer>> {
        let unpack = || {
            let mut stream: Box<dyn Read> = match self.codec {
                Some(codec) => codec.decoder(file)?,
                None => Box::new(file),
            };
            if let Some(order) = self.utf16 {
                stream = order.decoder(BufReader::new(stream));
            }
            let start = ranges.iter().map(|range| range.start).min().unwrap_or(0);
            let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
            io::copy(&mut stream.by_ref().take(start), &mut io::sink())?;
            let mut whole = Buffer::stale((end - start) as usize);
            stream.read_exact(&mut whole)?;
            if to_end {
                io::copy(&mut stream, &mut io::sink())?;
            }
            let part = |range: &Range<u64>| {
                Buffer::copy_of(
                    &whole[(range.start - start) as usize..(range.end - start) as usize],
                )
            };
            Ok(if ranges.len() == 1 { vec![whole] } else { ranges.iter().map(part).collect() })
        };
        unpack().map_err(damaged)
    }
}

/// The error for a stream that cannot be unpacked, unless storage is at fault.
pub(crate) fn damaged(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        let cause = error.to_string().to_lowercase();
        Error::data(format!("the compressed data is damaged ({cause}); copy the file again"))
            .caused_by(error)
    })
}

/// Reads streams that were joined end to end, and passes over the zeros that may pad them.
struct Members<R, D> {
    decoder: Option<D>,
    open: fn(R) -> D,
    close: fn(D) -> R,
}

impl<R, D> Members<R, D> {
    fn new(input: R, open: fn(R) -> D, close: fn(D) -> R) -> Self {
        Self { decoder: Some(open(input)), open, close }
    }
}

impl<R: BufRead, D: Read> Read for Members<R, D> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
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
