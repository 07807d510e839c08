//! WebP. Of an animation, the first frame.

use std::io::Cursor;

use image_webp::{DecodingError, WebPDecoder};

use super::{Header, Layout, Orientation};
use crate::scratch::reuse;
use crate::{ImageError, Size};

fn decoder(bytes: &[u8]) -> Result<WebPDecoder<Cursor<&[u8]>>, ImageError> {
    // The container states its length, and the library would make up some missing data.
    let stated =
        bytes.get(4..).and_then(<[u8]>::first_chunk).map(|len| u32::from_le_bytes(*len) as usize);
    if stated.is_none_or(|len| len + 8 > bytes.len()) {
        return Err(ImageError::truncated("webp"));
    }
    let mut decoder = WebPDecoder::new(Cursor::new(bytes)).map_err(error)?;
    decoder.set_memory_limit(bytes.len());
    Ok(decoder)
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    let mut decoder = decoder(bytes)?;
    let (width, height) = decoder.dimensions();
    let exif = decoder.exif_metadata().ok().flatten();
    Ok(Header {
        size: Size { height: height as usize, width: width as usize },
        orientation: exif.map_or(Orientation::UPRIGHT, |exif| Orientation::from_exif(&exif)),
    })
}

/// A copy of an animation whose first frame replaces the empty canvas, as it does in Pillow. The
/// library would blend the two, and lose the colour of transparent pixels.
fn without_blending(bytes: &[u8]) -> Option<Vec<u8>> {
    const FIRST_CHUNK: usize = 12;
    const FRAME_FLAGS: usize = 23;
    const DO_NOT_BLEND: u8 = 2;
    let mut at = FIRST_CHUNK;
    while !bytes.get(at..)?.starts_with(b"ANMF") {
        at += 8
            + (u32::from_le_bytes(*bytes.get(at + 4..)?.first_chunk()?) as usize)
                .next_multiple_of(2);
    }
    let mut changed = bytes.to_vec();
    *changed.get_mut(at + FRAME_FLAGS)? |= DO_NOT_BLEND;
    Some(changed)
}

pub(super) fn decode(bytes: &[u8], frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    let animation = without_blending(bytes);
    let mut decoder = decoder(animation.as_deref().unwrap_or(bytes))?;
    let len = decoder.output_buffer_size().ok_or_else(|| error(DecodingError::ImageTooLarge))?;
    decoder.read_image(reuse(frame, len)).map_err(error)?;
    Ok(if decoder.has_alpha() { Layout::Rgba } else { Layout::Rgb })
}

fn error(error: DecodingError) -> ImageError {
    ImageError::unreadable("webp", &error).caused_by(error)
}
