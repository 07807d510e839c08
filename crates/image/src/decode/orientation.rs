//! EXIF orientation: reading the tag and turning pixels upright.

use std::ops::Range;

use super::directory;
use crate::Size;
use crate::geometry::Rect;
use crate::scratch::reuse;
use crate::sink::Sink;

const ORIENTATION_TAG: u16 = 0x112;

/// How to turn a stored image upright: reverse its rows, reverse its columns, then transpose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Orientation {
    reverse_rows: bool,
    reverse_columns: bool,
    transpose: bool,
}

impl Orientation {
    pub const UPRIGHT: Self = Self::from_tag(1);

    /// Values that EXIF does not define mean upright.
    pub const fn from_tag(value: u32) -> Self {
        Self {
            reverse_rows: matches!(value, 3 | 4 | 6 | 7),
            reverse_columns: matches!(value, 2 | 3 | 7 | 8),
            transpose: matches!(value, 5..=8),
        }
    }

    /// Damaged metadata means upright, since the pixels may well be valid.
    pub fn from_exif(exif: &[u8]) -> Self {
        let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
        directory::find(tiff, ORIENTATION_TAG)
            .map_or(Self::UPRIGHT, |(_, value)| Self::from_tag(value))
    }

    pub fn upright_size(self, stored: Size) -> Size {
        if self.transpose { Size { height: stored.width, width: stored.height } } else { stored }
    }

    /// How much of a margin below and to the right of the stored image ends up above and to the
    /// left of the upright one.
    pub fn leading_margin(self, margin: Size) -> Size {
        self.upright_size(Size {
            height: if self.reverse_rows { margin.height } else { 0 },
            width: if self.reverse_columns { margin.width } else { 0 },
        })
    }

    /// Turns a whole image upright, whatever its pixels hold.
    pub fn turn(self, pixels: Vec<u8>, stored: Size, pixel_bytes: usize) -> Vec<u8> {
        if self == Self::UPRIGHT {
            return pixels;
        }
        let upright = self.upright_size(stored);
        let mut turned = Vec::with_capacity(pixels.len());
        for y in 0..upright.height {
            for x in 0..upright.width {
                let (row, column) = if self.transpose { (x, y) } else { (y, x) };
                let row = if self.reverse_rows { stored.height - 1 - row } else { row };
                let column = if self.reverse_columns { stored.width - 1 - column } else { column };
                let start = (row * stored.width + column) * pixel_bytes;
                turned.extend_from_slice(&pixels[start..start + pixel_bytes]);
            }
        }
        turned
    }

    /// A sink for stored rows that gathers `region` of the upright image at the start of `buffer`.
    pub fn sink<'a>(
        self,
        stored: Size,
        region: &Rect,
        channels: usize,
        buffer: &'a mut Vec<u8>,
    ) -> impl Sink + use<'a> {
        let Rect { rows, columns } = region.clone();
        let (rows, columns) = if self.transpose { (columns, rows) } else { (rows, columns) };
        let mirror = |range: Range<usize>, len, reverse| {
            if reverse { len - range.end..len - range.start } else { range }
        };
        let region = Rect {
            rows: mirror(rows, stored.height, self.reverse_rows),
            columns: mirror(columns, stored.width, self.reverse_columns),
        };
        UprightSink {
            orientation: self,
            out: reuse(buffer, region.size().pixels() * channels),
            region,
        }
    }
}

struct UprightSink<'a> {
    orientation: Orientation,
    /// In stored coordinates.
    region: Rect,
    out: &'a mut [u8],
}

impl UprightSink<'_> {
    fn write_row<const CHANNELS: usize>(&mut self, y: usize, row: &[u8]) {
        let Size { height, width } = self.region.size();
        let y = if self.orientation.reverse_rows { height - 1 - y } else { y };
        let (start, step) = if self.orientation.transpose { (y, height) } else { (y * width, 1) };
        let targets = self.out.as_chunks_mut::<CHANNELS>().0[start..].iter_mut().step_by(step);
        let pixels = row.as_chunks().0[..width].iter();
        if self.orientation.reverse_columns {
            targets.zip(pixels.rev()).for_each(|(target, pixel)| *target = *pixel);
        } else {
            targets.zip(pixels).for_each(|(target, pixel)| *target = *pixel);
        }
    }
}

impl Sink for UprightSink<'_> {
    fn region(&self) -> Rect {
        self.region.clone()
    }

    fn push(&mut self, y: usize, row: &[u8], channels: usize) {
        match channels {
            1 => self.write_row::<1>(y, row),
            3 => self.write_row::<3>(y, row),
            _ => self.write_row::<4>(y, row),
        }
    }
}
