//! BMP: palettes, run lengths, and 16, 24 or 32 bits a pixel.
//!
//! Pixels have to equal Pillow's. The `image`, `zune-bmp` and `zenbitmaps` crates each scale 16-bit
//! colours differently, and refuse or misread other files that Pillow reads, so this is our own.

use super::color::packed_sample;
use super::samples::palette_content;
use super::{Content, Header, Layout, Orientation, Sample, Unchanged};
use crate::scratch::reuse;
use crate::{ImageError, Size};

const FILE_HEADER_LEN: usize = 14;
/// The oldest header, with 16-bit sizes and three bytes to a palette entry.
const CORE_HEADER_LEN: usize = 12;

const PLAIN: u32 = 0;
const RUNS_OF_8_BITS: u32 = 1;
const RUNS_OF_4_BITS: u32 = 2;
const BIT_FIELDS: u32 = 3;

/// A run of length 0 is followed by one of the next three codes, or by the length of a literal.
const ESCAPE: usize = 0;
const END_OF_ROW: usize = 0;
const END_OF_IMAGE: usize = 1;
const JUMP: usize = 2;

type Pixel = [u8; 4];

struct Bitmap<'a> {
    bytes: &'a [u8],
    header_len: usize,
    size: Size,
    top_down: bool,
    bits: usize,
    compression: u32,
    /// Whether to give each index as a grey, in place of its colour.
    keeps_indices: bool,
}

fn truncated() -> ImageError {
    ImageError::truncated("bmp")
}

fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte))
}

fn field(bytes: &[u8], at: usize, len: usize) -> Result<u32, ImageError> {
    bytes.get(at..at + len).map(little_endian).ok_or_else(truncated)
}

impl<'a> Bitmap<'a> {
    fn open(bytes: &'a [u8]) -> Result<Self, ImageError> {
        let field = |at, len| field(bytes, at, len);
        let header_len = field(FILE_HEADER_LEN, 4)? as usize;
        let (width, height, bits, compression) = match header_len {
            CORE_HEADER_LEN => (field(18, 2)?, field(20, 2)? as i32, field(24, 2)?, PLAIN),
            40 | 52 | 56 | 64 | 108 | 124 => {
                (field(18, 4)?, field(22, 4)? as i32, field(28, 2)?, field(30, 4)?)
            }
            _ => return Err(ImageError::unreadable("bmp", "its header is of an unknown kind")),
        };
        let size = Size { height: height.unsigned_abs() as usize, width: width as usize };
        Ok(Self {
            bytes,
            header_len,
            size,
            top_down: height < 0,
            bits: bits as usize,
            compression,
            keeps_indices: false,
        })
    }

    /// The palette, filled up with black, and the bytes from the first pixel on.
    fn contents(&self) -> Result<([Pixel; 256], &'a [u8]), ImageError> {
        let core = self.header_len == CORE_HEADER_LEN;
        let (start, entry_len) = (FILE_HEADER_LEN + self.header_len, if core { 3 } else { 4 });
        let count = match if core { 0 } else { field(self.bytes, 46, 4)? } {
            _ if self.bits > 8 => 0,
            0 => 1 << self.bits,
            count => count as usize,
        };
        let mut palette = [[0, 0, 0, 255]; 256];
        let entries = self.bytes.get(start..).ok_or_else(truncated)?.chunks_exact(entry_len);
        for (color, bgr) in palette.iter_mut().zip(entries.take(count)) {
            *color = [bgr[2], bgr[1], bgr[0], 255];
        }
        if self.keeps_indices {
            palette = std::array::from_fn(|index| [index as u8; 4]);
        }
        // Some writers leave the offset at zero, or forget the palette in it.
        let offset = field(self.bytes, 10, 4)? as usize;
        let offset = if offset <= start { start + count * entry_len } else { offset };
        Ok((palette, self.bytes.get(offset..).ok_or_else(truncated)?))
    }

    /// Where red, green, blue and alpha lie in a pixel of 16 or 32 bits.
    fn masks(&self) -> Result<[u32; 4], ImageError> {
        let mask = |index: usize| field(self.bytes, 54 + 4 * index, 4);
        Ok(match (self.compression, self.bits) {
            (PLAIN, 16) => [0x7c00, 0x3e0, 0x1f, 0],
            (PLAIN, _) => [0xff_0000, 0xff00, 0xff, 0],
            _ => match [
                mask(0)?,
                mask(1)?,
                mask(2)?,
                if self.header_len >= 56 { mask(3)? } else { 0 },
            ] {
                [0, 0, 0, 0] => [0xff_0000, 0xff00, 0xff, 0xff00_0000],
                masks => masks,
            },
        })
    }

    /// The pixels of the `index`th row in the file.
    fn row<'b>(&self, pixels: &'b mut [Pixel], index: usize) -> &'b mut [Pixel] {
        let y = if self.top_down { index } else { self.size.height - 1 - index };
        &mut pixels[y * self.size.width..][..self.size.width]
    }

    fn read_rows(&self, frame: &mut Vec<u8>) -> Result<(), ImageError> {
        let ((palette, data), masks) = (self.contents()?, self.masks()?);
        let len = (self.size.width * self.bits).div_ceil(8);
        let stride = len.next_multiple_of(4);
        if data.len() < (self.size.height - 1) * stride + len {
            return Err(truncated());
        }
        let pixels = reuse(frame, self.size.pixels() * 4).as_chunks_mut().0;
        for (index, data) in data.chunks(stride).take(self.size.height).enumerate() {
            let row = self.row(pixels, index).iter_mut();
            match self.bits {
                ..=8 => {
                    for (x, to) in row.enumerate() {
                        *to = palette[usize::from(packed_sample(data, x, self.bits))];
                    }
                }
                24 => {
                    for (to, &[b, g, r]) in row.zip(data.as_chunks().0) {
                        *to = [r, g, b, 255];
                    }
                }
                bits => {
                    for (to, from) in row.zip(data.chunks_exact(bits / 8)) {
                        *to = unmask(little_endian(from), masks);
                    }
                }
            }
        }
        Ok(())
    }

    fn read_runs(&self, frame: &mut Vec<u8>) -> Result<(), ImageError> {
        let (palette, mut data) = self.contents()?;
        let mut take = |len| data.split_off(..len).ok_or_else(truncated);
        let pixels = reuse(frame, self.size.pixels() * 4).as_chunks_mut().0;
        pixels.fill(palette[0]);
        let (mut x, mut y) = (0, 0);
        while y < self.size.height && (x < self.size.width || y + 1 < self.size.height) {
            let code = take(2)?;
            // A run repeats the samples in one byte, while a literal has as many bytes as it needs.
            let (count, samples, period) = match (usize::from(code[0]), usize::from(code[1])) {
                (ESCAPE, END_OF_ROW) => {
                    x = 0;
                    y += 1;
                    continue;
                }
                (ESCAPE, END_OF_IMAGE) => break,
                (ESCAPE, JUMP) => {
                    let jump = take(2)?;
                    x += usize::from(jump[0]);
                    y += usize::from(jump[1]);
                    continue;
                }
                (ESCAPE, count) => (count, take((count * self.bits).div_ceil(16) * 2)?, count),
                (count, _) => (count, &code[1..], 8 / self.bits),
            };
            for (index, pixel) in self.row(pixels, y).iter_mut().skip(x).take(count).enumerate() {
                *pixel = palette[usize::from(packed_sample(samples, index % period, self.bits))];
            }
            x += count;
        }
        Ok(())
    }
}

/// Scales each field of a pixel to 8 bits.
fn unmask(pixel: u32, masks: [u32; 4]) -> Pixel {
    let scaled = |mask: u32| {
        (u64::from(pixel & mask) * 255).checked_div(mask.into()).map(|value| value as u8)
    };
    let [r, g, b, a] = masks.map(scaled);
    [r.unwrap_or(0), g.unwrap_or(0), b.unwrap_or(0), a.unwrap_or(255)]
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    Ok(Header { size: Bitmap::open(bytes)?.size, orientation: Orientation::UPRIGHT })
}

pub(super) fn content(bytes: &[u8]) -> Option<Content> {
    // Two colours are black and white, which is how masks of one bit are stored.
    let bitmap = Bitmap::open(bytes).ok().filter(|bitmap| (2..=8).contains(&bitmap.bits))?;
    let (palette, _) = bitmap.contents().ok()?;
    Some(palette_content(palette.into_iter().map(|[red, green, blue, _]| [red, green, blue])))
}

pub(super) fn decode(bytes: &[u8], frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    read(&Bitmap::open(bytes)?, frame)
}

pub(super) fn decode_unchanged(bytes: &[u8]) -> Result<Unchanged, ImageError> {
    let (bitmap, mut rgba) = (Bitmap { keeps_indices: true, ..Bitmap::open(bytes)? }, Vec::new());
    read(&bitmap, &mut rgba)?;
    let channels = match bitmap.bits {
        ..=8 => 1,
        16 | 32 if bitmap.masks()?[3] != 0 => 4,
        _ => 3,
    };
    let data = rgba.chunks_exact(4).flat_map(|pixel| &pixel[..channels]).copied().collect();
    Ok(Unchanged { size: bitmap.size, channels, sample: Sample::U8, data })
}

fn read(bitmap: &Bitmap, frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    match (bitmap.compression, bitmap.bits) {
        (PLAIN, 1 | 2 | 4 | 8) | (PLAIN | BIT_FIELDS, 16 | 24 | 32) => bitmap.read_rows(frame)?,
        (RUNS_OF_8_BITS, 8) | (RUNS_OF_4_BITS, 4) => bitmap.read_runs(frame)?,
        (kind, bits) => {
            return Err(ImageError::unreadable(
                "bmp",
                format_args!("compression {kind} at {bits} bits is not supported"),
            ));
        }
    }
    Ok(Layout::Rgba)
}
