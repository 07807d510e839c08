//! WebP. Of an animation, the first frame.
//!
//! libwebp takes lossy stills, since it is twice as fast there and stops at the end of a region.
//! image-webp gives the same pixels, and takes the rest.

use std::io::Cursor;
use std::ops::Range;

use image_webp::{DecodingError, WebPDecoder};

use libwebp_sys::{
    VP8StatusCode, WEBP_CSP_MODE, WebPDecode, WebPDecoderConfig, WebPGetFeatures, WebPRGBABuffer,
};

use super::{Header, Layout, Orientation};
use crate::geometry::Rect;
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

/// Decodes `region` of a lossy still, with a margin, into the start of `frame` as RGBA. Returns the
/// part decoded, or `None` for another kind of file or a damaged one.
#[allow(unsafe_code)]
pub(super) fn decode_lossy(
    bytes: &[u8],
    size: Size,
    region: &Rect,
    frame: &mut Vec<u8>,
) -> Option<Rect> {
    const LOSSY: i32 = 1;
    let mut config = WebPDecoderConfig::new().ok()?;
    // SAFETY: the pointer and the length are those of a slice.
    let status = unsafe { WebPGetFeatures(bytes.as_ptr(), bytes.len(), &mut config.input) };
    let found = config.input;
    let is_lossy_still = found.format == LOSSY && found.has_animation == 0;
    let found_size = Size { height: found.height as usize, width: found.width as usize };
    if status != VP8StatusCode::VP8_STATUS_OK || !is_lossy_still || found_size != size {
        return None;
    }

    // libwebp crops at whole chroma samples, and upsamples as if the image ended there.
    let widen = |range: &Range<usize>, len: usize| {
        range.start.saturating_sub(1) / 2 * 2..len.min(range.end + 2)
    };
    let mut part = Rect {
        rows: widen(&region.rows, size.height),
        columns: widen(&region.columns, size.width),
    };
    if found.has_alpha != 0 {
        // libwebp skips the rows of alpha above a crop, even where later rows are predicted from them.
        part.rows.start = 0;
    }
    config.options.use_cropping = 1;
    config.options.crop_top = part.rows.start as i32;
    config.options.crop_left = part.columns.start as i32;
    config.options.crop_height = part.rows.len() as i32;
    config.options.crop_width = part.columns.len() as i32;

    let out = reuse(frame, 4 * part.size().pixels());
    config.output.colorspace = WEBP_CSP_MODE::MODE_RGBA;
    config.output.is_external_memory = 1;
    config.output.u.RGBA = WebPRGBABuffer {
        rgba: out.as_mut_ptr(),
        stride: 4 * part.columns.len() as i32,
        size: out.len(),
    };
    // SAFETY: both buffers are live slices with their true lengths, which libwebp checks against
    // the crop. It keeps no pointer, and leaves nothing to free when the memory is the caller's.
    let status = unsafe { WebPDecode(bytes.as_ptr(), bytes.len(), &mut config) };
    (status == VP8StatusCode::VP8_STATUS_OK).then_some(part)
}

fn error(error: DecodingError) -> ImageError {
    ImageError::unreadable("webp", &error).caused_by(error)
}
