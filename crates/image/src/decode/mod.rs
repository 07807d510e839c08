//! Recognises an image's format, reads its header and decodes the part that a sink needs.

mod bmp;
mod color;
mod directory;
mod foreign;
mod gif;
mod jpeg;
mod orientation;
mod png;
mod pnm;
mod samples;
mod tiff;
mod unchanged;
mod webp;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use self::color::luma;
use self::color::{Converter, Layout};
use self::orientation::Orientation;
pub use self::samples::{Content, Sample, Unchanged};
pub use self::unchanged::{content, decode_unchanged};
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
    /// Whether a JPEG may be decoded at reduced scale when the steps shrink it to half or less. The
    /// pixels then differ slightly, in the same way on every CPU. No size or coordinate changes.
    pub draft: bool,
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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Jpeg,
    Png,
    Webp,
    Gif,
    Bmp,
    Tiff,
    Pnm,
}

impl Format {
    fn of(bytes: &[u8]) -> Option<Self> {
        Some(match bytes {
            [0xff, 0xd8, 0xff, ..] => Self::Jpeg,
            [0x89, b'P', b'N', b'G', ..] => Self::Png,
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Self::Webp,
            [b'G', b'I', b'F', b'8', ..] => Self::Gif,
            [b'B', b'M', ..] => Self::Bmp,
            [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..] => Self::Tiff,
            [b'P', b'1'..=b'6' | b'f' | b'F', space, ..] if space.is_ascii_whitespace() => {
                Self::Pnm
            }
            _ => return None,
        })
    }

    fn header(self, bytes: &[u8]) -> Result<Header, ImageError> {
        match self {
            Self::Jpeg => jpeg::header(bytes),
            Self::Png => png::header(bytes),
            Self::Webp => contain_panic(|| webp::header(bytes)),
            Self::Gif => gif::header(bytes),
            Self::Bmp => bmp::header(bytes),
            Self::Tiff => contain_panic(|| tiff::header(bytes)),
            Self::Pnm => pnm::header(bytes),
        }
    }
}

/// An image file whose header has been read.
pub(crate) struct Encoded<'a> {
    bytes: &'a [u8],
    format: Format,
    header: Header,
    mode: Mode,
    may_reduce: bool,
    /// How many times smaller than in the file the image is decoded. `header` has that size.
    reduction: usize,
}

impl<'a> Encoded<'a> {
    pub fn open(bytes: &'a [u8], options: DecodeOptions) -> Result<Self, ImageError> {
        let format = Format::of(bytes).ok_or_else(|| foreign::refusal(bytes))?;
        let mut header = format.header(bytes)?;
        header.size.checked()?;
        if !options.apply_exif_orientation && format != Format::Tiff {
            header.orientation = Orientation::UPRIGHT;
        }
        let may_reduce = options.draft && format == Format::Jpeg;
        Ok(Self { bytes, format, header, mode: options.mode, may_reduce, reduction: 1 })
    }

    /// The image at 1/2, 1/4 or 1/8 scale, if that is allowed. Decoding it fails for the rarer kinds
    /// of JPEG. Its size is rounded up, so it may also start some full-size pixels earlier.
    pub fn reduced(&self, reduction: usize) -> Option<(Self, Size)> {
        if !self.may_reduce {
            return None;
        }
        let Header { size: Size { height, width }, orientation } = self.header;
        let size = Size { height: height.div_ceil(reduction), width: width.div_ceil(reduction) };
        let margin = Size {
            height: size.height * reduction - height,
            width: size.width * reduction - width,
        };
        let small =
            Self { header: Header { size, orientation }, may_reduce: false, reduction, ..*self };
        Some((small, orientation.leading_margin(margin)))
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
        let decode: DecodeFrame = match image.format {
            Format::Jpeg if image.reduction > 1 => {
                let result =
                    self.jpeg.decode_common(image.bytes, image.reduction, &region, &mut converter);
                return result.map_err(|_| ImageError::new("this jpeg has no reduced scale"));
            }
            // It is decoded row by row, and only as far as needed.
            Format::Jpeg => return self.jpeg.decode(image.bytes, size, &region, &mut converter),
            Format::Png => png::decode,
            Format::Webp => match webp::decode_lossy(image.bytes, size, &region, &mut self.frame) {
                Some(part) => {
                    converter.push_region(&self.frame, Layout::Rgba, &part, &region);
                    return Ok(());
                }
                None => webp::decode,
            },
            Format::Gif => gif::decode,
            Format::Bmp => bmp::decode,
            Format::Tiff => tiff::decode,
            Format::Pnm => pnm::decode,
        };
        let layout = contain_panic(|| decode(image.bytes, &mut self.frame))?;
        converter.push_region(
            &self.frame,
            layout,
            &Rect { rows: 0..size.height, columns: 0..size.width },
            &region,
        );
        Ok(())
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
