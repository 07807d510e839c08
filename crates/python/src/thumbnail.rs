//! Small PNG files of images, for a notebook's tables.

use forebay_image::{DecodeOptions, Filter, Input, Mode, Renderer, Size, Step, probe};
use pyo3::prelude::*;

/// A thumbnail's longer side, at most.
const MAX_SIDE: usize = 96;

/// The thumbnail of an image file, or with a `shape`, of rows of 1, 3 or 4 interleaved channels.
/// `None` if `data` is no such image.
#[pyfunction]
#[pyo3(signature = (data, shape=None))]
pub(crate) fn thumbnail(
    py: Python<'_>,
    data: &[u8],
    shape: Option<(usize, usize, usize)>,
) -> Option<Vec<u8>> {
    py.detach(|| match shape {
        Some((height, width, channels)) => {
            let size = Size { height, width }.checked().ok()?;
            shrink(Input::Pixels { data, size, channels }, size, channels)
        }
        None => {
            // As `decode_image` would give it by default.
            let options = DecodeOptions { mode: Mode::Rgb, ..DecodeOptions::default() };
            let size = probe(data, options).ok()?;
            shrink(Input::Encoded(data, options), size, options.mode.channels())
        }
    })
}

fn shrink(image: Input, size: Size, channels: usize) -> Option<Vec<u8>> {
    let color = match channels {
        1 => png::ColorType::Grayscale,
        3 => png::ColorType::Rgb,
        4 => png::ColorType::Rgba,
        _ => return None,
    };
    let longest = size.height.max(size.width).max(MAX_SIDE);
    let scaled = |length: usize| (length * MAX_SIDE / longest).max(1);
    let small = Size { height: scaled(size.height), width: scaled(size.width) };
    let mut pixels = vec![0; small.pixels() * channels];
    Renderer::default()
        .render(image, &[Step::Resize(small, Filter::Bilinear)], &mut pixels)
        .ok()?;

    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, small.width as u32, small.height as u32);
    encoder.set_color(color);
    let mut writer = encoder.write_header().ok()?;
    writer.write_image_data(&pixels).and_then(|()| writer.finish()).ok()?;
    Some(file)
}
