//! How rows travel from a source to a kernel while they are still in cache.

use crate::Size;
use crate::geometry::Rect;

/// A kernel that takes the rows it needs one by one, from top to bottom.
pub(crate) trait Sink {
    /// The part of the source that is needed. It may be empty.
    fn region(&self) -> Rect;

    /// Whether three-channel pixels may come with a fourth byte, to be ignored.
    fn skips_fourth_byte(&self) -> bool {
        false
    }

    /// Takes row `y` of the region. `row` may run on past the region. Row 0 starts the image again.
    fn push(&mut self, y: usize, row: &[u8], pixel_bytes: usize);
}

/// Feeds `sink` from `pixels`, which starts at the region's first pixel and has `stride` bytes to a
/// row.
pub(crate) fn feed(sink: &mut dyn Sink, pixels: &[u8], stride: usize, channels: usize) {
    let region = sink.region();
    if !region.is_empty() {
        for y in 0..region.rows.len() {
            sink.push(y, &pixels[y * stride..], channels);
        }
    }
}

/// The part of the output that is not padding.
pub(crate) struct Target<'a> {
    /// The output from that part's first pixel on.
    pub bytes: &'a mut [u8],
    /// The distance between rows in bytes.
    pub stride: usize,
    pub size: Size,
    pub channels: usize,
}

impl<'a> Target<'a> {
    /// Selects `part` of `out`, an image of `size`, and zeroes the rest.
    #[inline]
    pub fn new(out: &'a mut [u8], size: Size, channels: usize, part: Rect) -> Self {
        if part.size() != size {
            out.fill(0);
        }
        let start = if part.is_empty() { 0 } else { part.origin(size.width) * channels };
        Self {
            bytes: &mut out[start..],
            stride: size.width * channels,
            size: part.size(),
            channels,
        }
    }

    pub fn row(&mut self, y: usize) -> &mut [u8] {
        &mut self.bytes[y * self.stride..][..self.size.width * self.channels]
    }
}
