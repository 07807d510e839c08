//! PNG. Of an animation, the image that a plain viewer shows.

use std::io::{Cursor, ErrorKind};

use png::{BitDepth, ColorType, DecodingError, OutputInfo, Transformations};

use super::color::packed_sample;
use super::samples::palette_content;
use super::{Content, Header, Layout, Orientation, Sample, Unchanged};
use crate::scratch::reuse;
use crate::{ImageError, Size};

const SIGNATURE_LEN: usize = 8;
/// It has no body, so its length is also what every chunk adds to its body.
const END_CHUNK: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";

fn decoder(bytes: &[u8]) -> png::Decoder<Cursor<&[u8]>> {
    let mut options = png::DecodeOptions::default();
    // Pillow trusts the checksum of the pixel data and overlooks those of its chunks, which some
    // writers get wrong.
    options.set_ignore_crc(true);
    options.set_ignore_adler32(false);
    options.set_ignore_text_chunk(true);
    options.set_ignore_iccp_chunk(true);
    png::Decoder::new_with_options(Cursor::new(bytes), options)
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    let (width, height) = decoder(bytes).read_header_info().map_err(error)?.size();
    // It may come after the pixels.
    let exif = chunks(bytes).find(|(kind, _)| *kind == b"eXIf");
    Ok(Header {
        size: Size { height: height as usize, width: width as usize },
        orientation: exif.map_or(Orientation::UPRIGHT, |(_, body)| Orientation::from_exif(body)),
    })
}

/// The type and body of every whole chunk.
fn chunks(bytes: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    let mut rest = bytes.get(SIGNATURE_LEN..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (len, chunk) = rest.split_first_chunk()?;
        let (kind, body) = chunk.split_first_chunk()?;
        let (body, after) = body.split_at_checked(u32::from_be_bytes(*len) as usize)?;
        rest = after.get(4..)?;
        Some((kind, body))
    })
}

pub(super) fn content(bytes: &[u8]) -> Option<Content> {
    let body = |name: &[u8; 4]| chunks(bytes).find(|(kind, _)| *kind == name).map(|chunk| chunk.1);
    let &[bits, color_type] = body(b"IHDR")?.get(8..)?.first_chunk()?;
    Some(match (ColorType::from_u8(color_type)?, bits) {
        (ColorType::Indexed, _) => palette_content(body(b"PLTE")?.as_chunks().0.iter().copied()),
        (ColorType::Grayscale, 16) => Content::Measurements,
        _ => Content::Colours,
    })
}

pub(super) fn decode(bytes: &[u8], frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    match read(bytes, Transformations::EXPAND | Transformations::STRIP_16, frame)?.color_type {
        ColorType::Grayscale => Ok(Layout::Gray),
        ColorType::GrayscaleAlpha => Ok(Layout::GrayAlpha),
        ColorType::Rgb => Ok(Layout::Rgb),
        ColorType::Rgba => Ok(Layout::Rgba),
        ColorType::Indexed => Err(ImageError::unreadable("png", "its palette is missing")),
    }
}

pub(super) fn decode_unchanged(bytes: &[u8]) -> Result<Unchanged, ImageError> {
    let mut data = Vec::new();
    let info = read(bytes, Transformations::IDENTITY, &mut data)?;
    let size = Size { height: info.height as usize, width: info.width as usize };
    let mut sample = Sample::U8;
    match info.bit_depth {
        BitDepth::Eight => {}
        BitDepth::Sixteen => {
            sample = Sample::U16;
            for big_endian in data.as_chunks_mut::<2>().0 {
                big_endian.reverse();
            }
        }
        bits => {
            let mut samples = Vec::with_capacity(size.pixels());
            for row in data.chunks_exact(info.line_size) {
                samples.extend((0..size.width).map(|x| packed_sample(row, x, bits as usize)));
            }
            data = samples;
        }
    }
    Ok(Unchanged { size, channels: info.color_type.samples(), sample, data })
}

/// Reads the pixels into the start of `frame`.
fn read(
    bytes: &[u8],
    changes: Transformations,
    frame: &mut Vec<u8>,
) -> Result<OutputInfo, ImageError> {
    if chunks(bytes).any(|(kind, _)| kind == b"IEND") {
        return read_closed(bytes, changes, frame);
    }
    // Some writers leave out the closing chunk. The image is valid if the whole chunks hold all of
    // its pixels.
    let whole =
        SIGNATURE_LEN + chunks(bytes).map(|(_, body)| body.len() + END_CHUNK.len()).sum::<usize>();
    read_closed(&[&bytes[..whole], END_CHUNK].concat(), changes, frame)
        .map_err(|error| ImageError::truncated("png").caused_by(error))
}

fn read_closed(
    bytes: &[u8],
    changes: Transformations,
    frame: &mut Vec<u8>,
) -> Result<OutputInfo, ImageError> {
    let mut decoder = decoder(bytes);
    decoder.set_transformations(changes);
    let mut reader = decoder.read_info().map_err(error)?;
    let len = reader.output_buffer_size().ok_or_else(|| error(DecodingError::LimitsExceeded))?;
    let decoded = reader.next_frame(reuse(frame, len)).map_err(error)?;
    if (decoded.width, decoded.height) != reader.info().size() {
        return Err(ImageError::unreadable("png", "its first frame does not fill it"));
    }
    Ok(decoded)
}

fn error(error: DecodingError) -> ImageError {
    let described = match &error {
        DecodingError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => {
            ImageError::truncated("png")
        }
        error => ImageError::unreadable("png", error),
    };
    described.caused_by(error)
}
