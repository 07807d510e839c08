//! Affine maps with nearest-neighbour sampling, in Pillow's fixed point.

use crate::Size;
use crate::scratch::reuse;

const FRACTION_BITS: u32 = 16;
const ONE: i64 = 1 << FRACTION_BITS;

/// Maps a point of the result to the point it shows: x and y there are each `a * x + b * y + c`.
#[derive(Clone, Copy, Debug)]
pub struct Affine([[f64; 3]; 2]);

impl Affine {
    pub(super) fn shear(x: f64, y: f64) -> Self {
        Self([[1.0, x, 0.0], [y, 1.0, 0.0]])
    }

    pub(super) fn translation(x: f64, y: f64) -> Self {
        Self([[1.0, 0.0, -x], [0.0, 1.0, -y]])
    }

    pub(super) fn rotation(degrees: f64, size: Size) -> Self {
        // The platform's sine and cosine may differ in their last bit from one system to another.
        let (sin, cos) = libm::sincos(-degrees.rem_euclid(360.0).to_radians());
        let (x, y) = (size.width as f64 / 2.0, size.height as f64 / 2.0);
        Self([[cos, sin, x - (cos * x + sin * y)], [-sin, cos, y - (cos * y - sin * x)]])
    }

    /// Where a point of the image ends up, as x and y.
    pub fn moved(self, [x, y]: [f64; 2]) -> [f64; 2] {
        let [[a, b, c], [d, e, f]] = self.0;
        let (x, y, determinant) = (x - c, y - f, a * e - b * d);
        [(e * x - b * y) / determinant, (a * y - d * x) / determinant]
    }

    /// `fill` is one pixel.
    pub(crate) fn warp(self, pixels: &mut [u8], size: Size, fill: &[u8], scratch: &mut Vec<u8>) {
        let source = reuse(scratch, pixels.len());
        source.copy_from_slice(pixels);
        // The usual pixels are copied with their length known to the compiler.
        match *fill {
            [gray] => self.warp_from(source, pixels, size, &[gray]),
            [r, g, b] => self.warp_from(source, pixels, size, &[r, g, b]),
            _ => self.warp_from(source, pixels, size, fill),
        }
    }

    #[inline(always)]
    fn warp_from(self, source: &[u8], pixels: &mut [u8], size: Size, fill: &[u8]) {
        // Past this limit everything leaves the largest image.
        let fixed =
            |value: f64| ((value * ONE as f64 + 0.5).floor() as i64).clamp(-ONE << 29, ONE << 29);
        let [xs, ys] = self.0.map(|[a, b, c]| [a, b, c + a * 0.5 + b * 0.5].map(fixed));
        let len = fill.len();

        for (y, row) in (0_i64..).zip(pixels.chunks_exact_mut(size.width * len)) {
            let line = |[step, down, start]: [i64; 3]| Line {
                start: start.saturating_add(down.saturating_mul(y)),
                step,
            };
            let (xs, ys) = (line(xs), line(ys));
            let (x_inside, y_inside) = (xs.inside(size.width), ys.inside(size.height));
            let start = x_inside.0.max(y_inside.0).clamp(0, size.width as i64);
            let end = x_inside.1.min(y_inside.1).clamp(start, size.width as i64);
            let (rest, after) = row.split_at_mut(end as usize * len);
            let (before, shown) = rest.split_at_mut(start as usize * len);
            for outside in [before, after] {
                outside.chunks_exact_mut(len).for_each(|pixel| pixel.copy_from_slice(fill));
            }
            if start == end {
                continue;
            }
            let (mut x, mut y) = (xs.start + start * xs.step, ys.start + start * ys.step);
            let index = |x: i64, y: i64| {
                ((y >> FRACTION_BITS) as usize * size.width + (x >> FRACTION_BITS) as usize) * len
            };
            if (xs.step, ys.step) == (ONE, 0) {
                shown.copy_from_slice(&source[index(x, y)..][..shown.len()]);
                continue;
            }
            for pixel in shown.chunks_exact_mut(len) {
                pixel.copy_from_slice(&source[index(x, y)..][..len]);
                (x, y) = (x + xs.step, y + ys.step);
            }
        }
    }
}

/// One source coordinate along a row of the result.
struct Line {
    start: i64,
    step: i64,
}

impl Line {
    /// The first column whose coordinate lies in `0..len`, and the column after the last.
    fn inside(&self, len: usize) -> (i64, i64) {
        let last = len as i64 * ONE - 1;
        // A falling line is a rising one seen from the other edge.
        let start = if self.step < 0 { last.saturating_sub(self.start) } else { self.start };
        match self.step.abs() {
            0 if (0..=last).contains(&start) => (0, i64::MAX),
            0 => (0, 0),
            step => (
                start.div_euclid(step).saturating_neg(),
                last.saturating_sub(start).div_euclid(step).saturating_add(1),
            ),
        }
    }
}
