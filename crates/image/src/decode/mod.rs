//! Recognises an image's format, reads its header and decodes the part that a sink needs.

mod bmp;
mod color;
mod directory;
mod gif;
mod jpeg;
mod orientation;
mod png;
mod tiff;
mod webp;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use self::color::luma;
use self::color::{Converter, Layout};
use self::orientation::Orientation;
use crate::geometry::Rect;
use crate::scratch::trim;
use crate::sink::{Sink, feed};
use crate::{ImageError, Size};

pub(crate) const DECODER_PANICKED: &str = "unreadable image: its decoder gave up on damaged data";

/// The channels to decode to. The values are those of Pillow's `convert`, except that 16-bit grey
/// is scaled to 8 bits rather than clipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Red, green and blue. Alpha is dropped.
    #[default]
    Rgb,
    /// Luma, by the weights of ITU-R 601.
    Gray,
    /// Red, green, blue and alpha, which is 255 where the image has none.
    Rgba,
}

impl Mode {
    /// The bytes in a pixel.
    pub fn channels(self) -> usize {
        match self {
            Mode::Rgb => 3,
            Mode::Gray => 1,
            Mode::Rgba => 4,
        }
    }
}

/// How to decode an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct DecodeOptions {
    /// The channels to produce.
    pub mode: Mode,
    /// Whether to turn the image upright as its EXIF orientation says. As in Pillow, a TIFF always
    /// is.
    pub apply_exif_orientation: bool,
}

/// The size that `encoded` decodes to, from its header alone. Refuses images over
/// [`MAX_PIXELS`](crate::MAX_PIXELS).
pub fn probe(encoded: &[u8], options: DecodeOptions) -> Result<Size, ImageError> {
    Ok(Encoded::open(encoded, options)?.size())
}

/// What a header says.
struct Header {
    /// The size as stored.
    size: Size,
    orientation: Orientation,
}

/// Decodes a whole image into the start of the buffer.
type DecodeFrame = fn(&[u8], &mut Vec<u8>) -> Result<Layout, ImageError>;

enum Format {
    /// Decoded row by row, and only as far as needed.
    Jpeg,
    Frame(DecodeFrame),
}

/// An image file whose header has been read.
pub(crate) struct Encoded<'a> {
    bytes: &'a [u8],
    format: Format,
    header: Header,
    mode: Mode,
}

impl<'a> Encoded<'a> {
    pub fn open(bytes: &'a [u8], options: DecodeOptions) -> Result<Self, ImageError> {
        let is_tiff = matches!(bytes, [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..]);
        let (format, mut header) = match bytes {
            [0xff, 0xd8, 0xff, ..] => (Format::Jpeg, jpeg::header(bytes)?),
            [0x89, b'P', b'N', b'G', ..] => (Format::Frame(png::decode), png::header(bytes)?),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => {
                (Format::Frame(webp::decode), contain_panic(|| webp::header(bytes))?)
            }
            [b'G', b'I', b'F', b'8', ..] => (Format::Frame(gif::decode), gif::header(bytes)?),
            [b'B', b'M', ..] => (Format::Frame(bmp::decode), bmp::header(bytes)?),
            _ if is_tiff => (Format::Frame(tiff::decode), contain_panic(|| tiff::header(bytes))?),
            [] => return Err(ImageError::new("the image is empty (0 bytes)")),
            _ => {
                let start = bytes[..bytes.len().min(12)].escape_ascii();
                let message = format!(
                    "not a jpeg, png, webp, gif, bmp or tiff image: it starts with \"{start}\""
                );
                return Err(ImageError::new(message));
            }
        };
        header.size.checked()?;
        if !options.apply_exif_orientation && !is_tiff {
            header.orientation = Orientation::UPRIGHT;
        }
        Ok(Self { bytes, format, header, mode: options.mode })
    }

    /// The size after orientation.
    pub fn size(&self) -> Size {
        self.header.orientation.upright_size(self.header.size)
    }
}

/// The scratch of decoding.
#[derive(Default)]
pub(crate) struct Decoder {
    jpeg: jpeg::Decoder,
    /// A whole image as stored.
    frame: Vec<u8>,
    /// One row converted to the requested mode.
    line: Vec<u8>,
    /// The needed region, turned upright.
    upright: Vec<u8>,
}

impl Decoder {
    pub fn decode(&mut self, image: &Encoded, sink: &mut dyn Sink) -> Result<(), ImageError> {
        let (Header { size, orientation }, region) = (&image.header, sink.region());
        if region.is_empty() {
            return self.decode_stored(image, &mut Discard);
        }
        if *orientation == Orientation::UPRIGHT {
            return self.decode_stored(image, sink);
        }
        let channels = image.mode.channels();
        let mut upright = std::mem::take(&mut self.upright);
        let result = self
            .decode_stored(image, &mut orientation.sink(*size, &region, channels, &mut upright));
        if result.is_ok() {
            feed(sink, &upright, region.columns.len() * channels, channels);
        }
        self.upright = upright;
        result
    }

    fn decode_stored(&mut self, image: &Encoded, sink: &mut dyn Sink) -> Result<(), ImageError> {
        let (size, region) = (image.header.size, sink.region());
        let mut converter = Converter::new(image.mode, &mut self.line, sink);
        match image.format {
            Format::Jpeg => self.jpeg.decode(image.bytes, size, &region, &mut converter),
            Format::Frame(decode) => {
                let layout = contain_panic(|| decode(image.bytes, &mut self.frame))?;
                for y in 0..region.rows.len() {
                    let start = (region.origin(size.width) + y * size.width) * layout.pixel_bytes();
                    converter.push(y, &self.frame[start..], layout);
                }
                Ok(())
            }
        }
    }

    pub fn trim(&mut self) {
        self.jpeg.trim();
        trim(&mut self.frame);
        trim(&mut self.line);
        trim(&mut self.upright);
    }
}

/// Runs a library's decoder. Some panic on certain damaged files, which must cost one record and
/// not the worker.
fn contain_panic<T>(decode: impl FnOnce() -> Result<T, ImageError>) -> Result<T, ImageError> {
    // Nothing but scratch outlives the call.
    catch_unwind(AssertUnwindSafe(decode))
        .unwrap_or_else(|_| Err(ImageError::new(DECODER_PANICKED)))
}

/// Asks for one pixel, so that a broken image is noticed even when the result is all padding.
struct Discard;

impl Sink for Discard {
    fn region(&self) -> Rect {
        Rect { rows: 0..1, columns: 0..1 }
    }

    fn push(&mut self, _: usize, _: &[u8], _: usize) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_library_becomes_an_error() {
        assert_eq!(
            contain_panic::<()>(|| panic!("out of range")).unwrap_err().to_string(),
            DECODER_PANICKED
        );
    }
}
