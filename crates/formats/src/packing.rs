//! Compression and text encodings that cover a whole file, which then has to be read from its start.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read},
    ops::Range,
};

use flate2::bufread::{GzDecoder, ZlibDecoder};
use forebay_columns::Buffer;
use forebay_plan::{Error, Result};
use serde::{Deserialize, Serialize};

/// The largest zstd window, which is what `zstd --long=30` writes.
const MAX_WINDOW_LOG: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Codec {
    Gzip,
    Zlib,
    Zstd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Utf16 {
    Little,
    Big,
}

/// What lies between a file and the bytes that its format reads.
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
    pub fn unpack(self, file: &[u8], ranges: &[Range<u64>], to_end: bool) -> Result<Vec<Buffer>> {
        let unpack = || {
            let mut stream = match self.codec {
                Some(codec) => codec.decoder(file)?,
                None => Box::new(file),
            };
            if let Some(order) = self.utf16 {
                stream = Box::new(Transcoder::new(BufReader::new(stream), order));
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

impl Utf16 {
    /// The byte order of text that begins with `head`, if it is UTF-16.
    pub fn detect(head: &[u8]) -> Result<Option<Self>> {
        Ok(match head {
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
                return Err(Error::data("the text is UTF-32; save it as UTF-8"));
            }
            [0xff, 0xfe, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(Self::Little),
            [0xfe, 0xff, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(Self::Big),
            _ => None,
        })
    }
}

/// Turns UTF-16 into UTF-8. Half a pair becomes a byte that UTF-8 forbids, and so a bad record.
pub(crate) struct Transcoder<R> {
    input: R,
    order: Utf16,
    /// The first byte of a unit, and the first unit of a pair.
    byte: Option<u8>,
    high: Option<u16>,
    ready: io::Cursor<Vec<u8>>,
}

impl<R> Transcoder<R> {
    pub fn new(input: R, order: Utf16) -> Self {
        Self { input, order, byte: None, high: None, ready: io::Cursor::default() }
    }
}

impl<R: BufRead> Read for Transcoder<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.ready.fill_buf()?.is_empty() {
            let bytes = self.input.fill_buf()?;
            let bytes = &bytes[..bytes.len().min(1 << 16)];
            if bytes.is_empty() {
                let whole = self.byte.is_none() && self.high.is_none();
                return if whole { Ok(0) } else { Err(ErrorKind::UnexpectedEof.into()) };
            }
            self.ready.set_position(0);
            let text = self.ready.get_mut();
            text.clear();
            for &second in bytes {
                let Some(first) = self.byte.take() else {
                    self.byte = Some(second);
                    continue;
                };
                let unit = match self.order {
                    Utf16::Little => u16::from_le_bytes([first, second]),
                    Utf16::Big => u16::from_be_bytes([first, second]),
                };
                let (high, is_high) = (self.high.take(), (0xd800..0xdc00).contains(&unit));
                self.high = is_high.then_some(unit);
                for c in char::decode_utf16(high.into_iter().chain((!is_high).then_some(unit))) {
                    match c {
                        Ok(c) => text.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
                        Err(_) => text.push(0xff),
                    }
                }
            }
            let count = bytes.len();
            self.input.consume(count);
        }
        self.ready.read(out)
    }
}
