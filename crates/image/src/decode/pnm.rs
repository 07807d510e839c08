//! Netpbm's formats: PBM, PGM and PPM, as bytes or as text, and PFM for floats.
//!
//! The header is words between white space: the magic, the width, the height and, except in PBM,
//! the greatest value. In PFM that is a scale, whose sign gives the byte order.

use std::str::FromStr;

use super::color::packed_sample;
use super::{Content, Header, Layout, Orientation, Sample, Unchanged};
use crate::scratch::reuse;
use crate::{ImageError, Size};

#[derive(Clone, Copy)]
enum Encoding {
    TextBits,
    PackedBits,
    Text,
    Binary,
    Floats { is_little_endian: bool },
}

struct Pnm<'a> {
    size: Size,
    channels: usize,
    encoding: Encoding,
    /// The value of white.
    max_value: u16,
    /// All that follows the header.
    body: &'a [u8],
}

fn truncated() -> ImageError {
    ImageError::truncated("ppm")
}

/// Text that is read word by word.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn pass_space_and_comments(&mut self) {
        self.0 = self.0.trim_ascii_start();
        while self.0.starts_with(b"#") {
            let len = self.0.iter().take_while(|&&byte| byte != b'\n' && byte != b'\r').count();
            self.0 = self.0[len..].trim_ascii_start();
        }
    }

    /// The number in the next word, of which at most `max_len` characters are taken.
    fn number<T: FromStr>(&mut self, max_len: usize) -> Result<T, ImageError> {
        self.pass_space_and_comments();
        let is_in_word = |byte: &&u8| !byte.is_ascii_whitespace() && **byte != b'#';
        let word;
        (word, self.0) =
            self.0.split_at(self.0.iter().take(max_len).take_while(is_in_word).count());
        if word.is_empty() {
            return Err(truncated());
        }
        str::from_utf8(word).ok().and_then(|word| word.parse().ok()).ok_or_else(|| {
            ImageError::unreadable("ppm", format_args!("{} is out of place", word.escape_ascii()))
        })
    }

    fn next<T: FromStr>(&mut self) -> Result<T, ImageError> {
        self.number(64)
    }
}

impl<'a> Pnm<'a> {
    fn open(bytes: &'a [u8]) -> Result<Self, ImageError> {
        let (magic, mut words) = (bytes[1], Words(&bytes[2..]));
        let (width, height): (u32, u32) = (words.next()?, words.next()?);
        let size = Size { height: height as usize, width: width as usize }.checked()?;
        let (encoding, max_value) = match magic {
            b'1' => (Encoding::TextBits, 1),
            b'4' => (Encoding::PackedBits, 1),
            b'2' | b'3' => (Encoding::Text, words.next()?),
            b'5' | b'6' => (Encoding::Binary, words.next()?),
            _ => (Encoding::Floats { is_little_endian: words.next::<f32>()? < 0.0 }, 255),
        };
        if max_value == 0 {
            return Err(ImageError::unreadable("ppm", "its greatest value is 0"));
        }
        let channels = if matches!(magic, b'3' | b'6' | b'F') { 3 } else { 1 };
        // One byte of white space ends the header, and the next may be a pixel that looks like more.
        let body = words.0.get(1..).ok_or_else(truncated)?;
        Ok(Self { size, channels, encoding, max_value, body })
    }

    fn sample(&self) -> Sample {
        match self.encoding {
            Encoding::Floats { .. } => Sample::F32,
            _ if self.max_value > 255 => Sample::U16,
            _ => Sample::U8,
        }
    }

    /// The samples, little-endian. In PBM a set bit is black, and as in Pillow white comes out as 1.
    fn read(&self) -> Result<Vec<u8>, ImageError> {
        let (count, sample_bytes) = (self.size.pixels() * self.channels, self.sample().bytes());
        let body = |len: usize| self.body.get(..len).ok_or_else(truncated);
        let (mut data, mut words) = (Vec::new(), Words(self.body));
        match self.encoding {
            Encoding::TextBits => {
                for _ in 0..count {
                    data.push(u8::from(words.number::<u8>(1)? == 0));
                }
            }
            Encoding::PackedBits => {
                let stride = self.size.width.div_ceil(8);
                for row in body(stride * self.size.height)?.chunks_exact(stride) {
                    data.extend((0..self.size.width).map(|x| 1 - packed_sample(row, x, 1)));
                }
            }
            Encoding::Text => {
                for _ in 0..count {
                    let value = words.next::<u16>()?.min(self.max_value);
                    data.extend_from_slice(&value.to_le_bytes()[..sample_bytes]);
                }
            }
            Encoding::Binary => {
                data.extend_from_slice(body(count * sample_bytes)?);
                if sample_bytes > 1 {
                    data.chunks_exact_mut(sample_bytes).for_each(<[u8]>::reverse);
                }
            }
            Encoding::Floats { is_little_endian } => {
                let stride = self.size.width * self.channels * sample_bytes;
                // The bottom row comes first.
                for row in body(count * sample_bytes)?.rchunks_exact(stride) {
                    data.extend_from_slice(row);
                }
                if !is_little_endian {
                    data.chunks_exact_mut(sample_bytes).for_each(<[u8]>::reverse);
                }
            }
        }
        Ok(data)
    }
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    Ok(Header { size: Pnm::open(bytes)?.size, orientation: Orientation::UPRIGHT })
}

pub(super) fn content(bytes: &[u8]) -> Option<Content> {
    let image = Pnm::open(bytes).ok()?;
    Some(match (image.sample(), image.channels) {
        (Sample::F32, _) | (Sample::U16, 1) => Content::Measurements,
        _ => Content::Colours,
    })
}

pub(super) fn decode(bytes: &[u8], frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    let image = Pnm::open(bytes)?;
    let (data, sample) = (image.read()?, image.sample());
    let pixels = reuse(frame, data.len() / sample.bytes());
    if sample == Sample::U8 && image.max_value == 255 {
        pixels.copy_from_slice(&data);
    } else {
        let scaled = |value: u16| {
            (f64::from(value) / f64::from(image.max_value) * 255.0).round_ties_even() as u8
        };
        for (pixel, stored) in pixels.iter_mut().zip(data.chunks_exact(sample.bytes())) {
            *pixel = match *stored {
                [low, high] => scaled(u16::from_le_bytes([low, high])),
                // Floats have no set range, and are clipped as in Pillow.
                [a, b, c, d] => f32::from_le_bytes([a, b, c, d]) as u8,
                _ => scaled(stored[0].into()),
            };
        }
    }
    Ok(if image.channels == 3 { Layout::Rgb } else { Layout::Gray })
}

pub(super) fn decode_unchanged(bytes: &[u8]) -> Result<Unchanged, ImageError> {
    let image = Pnm::open(bytes)?;
    let (size, channels, sample) = (image.size, image.channels, image.sample());
    Ok(Unchanged { size, channels, sample, data: image.read()? })
}
