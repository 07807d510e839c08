//! Checks any bytes against zune-jpeg. The fuzz target includes this file too.

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::{bytestream::ZCursor, colorspace::ColorSpace, options::DecoderOptions};

use super::{Decoder, Region};

/// An image as zune-jpeg decodes it in strict mode.
pub struct Reference {
    pub whole: Region,
    rgbx: Vec<u8>,
}

fn library(jpeg: &[u8], strict: bool) -> JpegDecoder<ZCursor<&[u8]>> {
    let options = DecoderOptions::default()
        .set_max_width(0xffff)
        .set_max_height(0xffff)
        .set_strict_mode(strict);
    JpegDecoder::new_with_options(
        ZCursor::new(jpeg),
        options.jpeg_set_out_colorspace(ColorSpace::RGBA),
    )
}

impl Reference {
    pub fn new(jpeg: &[u8]) -> Self {
        let mut library = library(jpeg, true);
        let rgbx = library.decode().expect("zune-jpeg takes the file");
        let (width, height) = library.dimensions().unwrap();
        Self { whole: Region { left: 0, top: 0, width, height }, rgbx }
    }

    pub fn crop(&self, region: Region) -> Vec<u8> {
        let rows = self.rgbx.chunks(4 * self.whole.width).skip(region.top).take(region.height);
        rows.map(|row| &row[4 * region.left..][..4 * region.width]).collect::<Vec<_>>().concat()
    }
}

pub fn decode(decoder: &mut Decoder, jpeg: &[u8], region: Region) -> Option<Vec<u8>> {
    let mut rgbx = Vec::new();
    let result = decoder.decode_rows(jpeg, region, &mut |row| {
        rgbx.extend_from_slice(&row[..4 * region.width]);
    });
    result.ok().map(|()| rgbx)
}

/// A region inside `whole`, chosen by four numbers.
pub fn region_in(whole: Region, [a, b, c, d]: [usize; 4]) -> Region {
    let (left, top) = (a % whole.width, b % whole.height);
    Region { left, top, width: 1 + c % (whole.width - left), height: 1 + d % (whole.height - top) }
}

/// Whatever is accepted whole must be accepted by zune-jpeg with the same pixels, and so must a
/// crop of it. Returns whether it was accepted.
pub fn check(decoder: &mut Decoder, jpeg: &[u8], choice: [usize; 4]) -> bool {
    let mut headers = library(jpeg, false);
    let Some((width @ 1.., height @ 1..)) =
        headers.decode_headers().ok().and_then(|()| headers.dimensions())
    else {
        assert!(
            decode(decoder, jpeg, Region { left: 0, top: 0, width: 1, height: 1 }).is_none(),
            "took bad headers"
        );
        return false;
    };
    let whole = Region { left: 0, top: 0, width, height };
    let region = region_in(whole, choice);
    let cropped = decode(decoder, jpeg, region);
    let Some(rgbx) = decode(decoder, jpeg, whole) else { return false };
    let reference = Reference::new(jpeg);
    assert!(rgbx == reference.rgbx, "the image differs");
    assert!(cropped == Some(reference.crop(region)), "{region:?} differs");
    true
}
