//! Converts decoded rows to the requested mode.

use super::Mode;
use crate::geometry::Rect;
use crate::scratch::reuse;
use crate::simd::vectorized;
use crate::sink::Sink;

/// The pixels that a decoder yields.
#[derive(Clone, Copy, Debug)]
pub(super) enum Layout {
    Gray,
    GrayAlpha,
    Rgb,
    /// With a fourth byte of no meaning.
    Rgbx,
    Rgba,
}

impl Layout {
    pub fn pixel_bytes(self) -> usize {
        match self {
            Layout::Gray => 1,
            Layout::GrayAlpha => 2,
            Layout::Rgb => 3,
            Layout::Rgbx | Layout::Rgba => 4,
        }
    }
}

/// Pillow's grey value of a colour.
#[inline(always)]
pub(crate) fn luma(red: u8, green: u8, blue: u8) -> u8 {
    ((u32::from(red) * 19595 + u32::from(green) * 38470 + u32::from(blue) * 7471 + 0x8000) >> 16)
        as u8
}

/// Stands between a decoder and a sink.
pub(super) struct Converter<'a> {
    mode: Mode,
    line: &'a mut [u8],
    sink: &'a mut dyn Sink,
}

impl<'a> Converter<'a> {
    pub fn new(mode: Mode, line: &'a mut Vec<u8>, sink: &'a mut dyn Sink) -> Self {
        Self { mode, line: reuse(line, sink.region().columns.len() * mode.channels()), sink }
    }

    /// Pushes the rows of `region` from `pixels`, which hold `part` of the image.
    pub fn push_region(&mut self, pixels: &[u8], layout: Layout, part: &Rect, region: &Rect) {
        let left = region.columns.start - part.columns.start;
        for (y, row) in region.rows.clone().enumerate() {
            let start = (row - part.rows.start) * part.columns.len() + left;
            self.push(y, &pixels[start * layout.pixel_bytes()..], layout);
        }
    }

    /// As [`Sink::push`].
    pub fn push(&mut self, y: usize, row: &[u8], layout: Layout) {
        let line = &mut *self.line;
        match (layout, self.mode) {
            (Layout::Gray, Mode::Gray) | (Layout::Rgb, Mode::Rgb) | (Layout::Rgba, Mode::Rgba) => {
                return self.sink.push(y, row, layout.pixel_bytes());
            }
            (Layout::Rgbx | Layout::Rgba, Mode::Rgb) if self.sink.skips_fourth_byte() => {
                return self.sink.push(y, row, 4);
            }
            (Layout::Gray, Mode::Rgb) => convert(row, line, |[v]| [v, v, v]),
            (Layout::Gray, Mode::Rgba) => convert(row, line, |[v]| [v, v, v, 255]),
            (Layout::GrayAlpha, Mode::Gray) => convert(row, line, |[v, _]| [v]),
            (Layout::GrayAlpha, Mode::Rgb) => convert(row, line, |[v, _]| [v, v, v]),
            (Layout::GrayAlpha, Mode::Rgba) => convert(row, line, |[v, a]| [v, v, v, a]),
            (Layout::Rgb, Mode::Gray) => convert(row, line, |[r, g, b]| [luma(r, g, b)]),
            (Layout::Rgb, Mode::Rgba) => convert(row, line, |[r, g, b]| [r, g, b, 255]),
            (Layout::Rgbx, Mode::Rgba) => convert(row, line, |[r, g, b, _]| [r, g, b, 255]),
            (Layout::Rgbx | Layout::Rgba, Mode::Gray) => {
                convert(row, line, |[r, g, b, _]| [luma(r, g, b)])
            }
            (Layout::Rgbx | Layout::Rgba, Mode::Rgb) => {
                convert(row, line, |[r, g, b, _]| [r, g, b])
            }
        }
        self.sink.push(y, line, self.mode.channels());
    }
}

fn convert<const FROM: usize, const TO: usize>(
    row: &[u8],
    out: &mut [u8],
    pixel: impl Fn([u8; FROM]) -> [u8; TO],
) {
    vectorized(
        #[inline(always)]
        || {
            out.as_chunks_mut()
                .0
                .iter_mut()
                .zip(row.as_chunks().0)
                .for_each(|(to, from)| *to = pixel(*from))
        },
    );
}

/// Sample `index` of a row whose samples have 1, 2, 4 or 8 bits, highest first.
#[inline]
pub(super) fn packed_sample(row: &[u8], index: usize, bits: usize) -> u8 {
    row[index * bits / 8] << (index * bits % 8) >> (8 - bits)
}
