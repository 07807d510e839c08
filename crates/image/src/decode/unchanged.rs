//! Images that are not photos: their values as the file stores them.

use super::color::Layout;
use super::{
    Content, DecodeOptions, Encoded, Format, Mode, Sample, Unchanged, bmp, contain_panic, gif,
    jpeg, png, pnm, tiff, webp,
};
use crate::{ImageError, Input, Renderer, Size};

/// What the numbers in `encoded` stand for, going by its header. A damaged one gives colours.
pub fn content(encoded: &[u8]) -> Content {
    let content = match Format::of(encoded) {
        Some(Format::Png) => png::content(encoded),
        Some(Format::Gif) => gif::content(encoded),
        Some(Format::Bmp) => bmp::content(encoded),
        Some(Format::Tiff) => contain_panic(|| Ok(tiff::content(encoded))).ok().flatten(),
        Some(Format::Pnm) => pnm::content(encoded),
        Some(Format::Jpeg | Format::Webp) | None => None,
    };
    content.unwrap_or(Content::Colours)
}

/// Decodes an image with no conversion. A palette image gives its indices, and samples of fewer
/// than 8 bits each take a byte.
pub fn decode_unchanged(
    encoded: &[u8],
    apply_exif_orientation: bool,
) -> Result<Unchanged, ImageError> {
    let options = DecodeOptions { apply_exif_orientation, ..DecodeOptions::default() };
    let Encoded { format, header, .. } = Encoded::open(encoded, options)?;
    let stored = contain_panic(|| match format {
        Format::Jpeg => decode_jpeg(encoded, header.size),
        Format::Png => png::decode_unchanged(encoded),
        Format::Webp => decode_webp(encoded, header.size),
        Format::Gif => gif::decode_unchanged(encoded),
        Format::Bmp => bmp::decode_unchanged(encoded),
        Format::Tiff => tiff::decode_unchanged(encoded),
        Format::Pnm => pnm::decode_unchanged(encoded),
    })?;
    let pixel_bytes = stored.channels * stored.sample.bytes();
    Ok(Unchanged {
        size: header.orientation.upright_size(stored.size),
        data: header.orientation.turn(stored.data, stored.size, pixel_bytes),
        ..stored
    })
}

/// A JPEG holds a photo, so all that it can keep is whether that is grey.
fn decode_jpeg(encoded: &[u8], size: Size) -> Result<Unchanged, ImageError> {
    let mode = if jpeg::is_gray(encoded) { Mode::Gray } else { Mode::Rgb };
    let input = Input::Encoded(encoded, DecodeOptions { mode, ..DecodeOptions::default() });
    let mut data = vec![0; size.pixels() * mode.channels()];
    Renderer::default().render(input, &[], &mut data)?;
    Ok(Unchanged { size, channels: mode.channels(), sample: Sample::U8, data })
}

fn decode_webp(encoded: &[u8], size: Size) -> Result<Unchanged, ImageError> {
    let mut data = Vec::new();
    let channels = webp::decode(encoded, &mut data).map(Layout::pixel_bytes)?;
    Ok(Unchanged { size, channels, sample: Sample::U8, data })
}
