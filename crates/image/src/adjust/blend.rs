//! Adjustments that move an image towards or away from a plainer version of itself.

use super::{byte, map_values};
use crate::Size;
use crate::decode::luma;
use crate::scratch::reuse;
use crate::simd::vectorized;

/// Pillow's blend, in its precision: `plain + factor * (value - plain)`, clamped and rounded down.
#[inline(always)]
fn blend(plain: u8, value: u8, factor: f32) -> u8 {
    let blended = f32::from(plain) + factor * (f32::from(value) - f32::from(plain));
    let blended = if blended > 0.0 { blended } else { 0.0 };
    let blended = if blended < 255.0 { blended } else { 255.0 };
    byte(blended.floor())
}

pub(super) fn scale_from(pixels: &mut [u8], plain: u8, factor: f32) {
    map_values(pixels, move |value| blend(plain, value, factor));
}

pub(super) fn mean_gray(pixels: &[u8], channels: usize) -> u8 {
    // Sums of this many values fit in 32 bits.
    let parts = pixels.chunks(channels << 16);
    let total = vectorized(
        #[inline(always)]
        move || {
            let mut total = 0;
            for part in parts {
                total += u64::from(match channels {
                    1 => part.iter().fold(0, |sum, &value| sum + u32::from(value)),
                    _ => part
                        .as_chunks()
                        .0
                        .iter()
                        .fold(0, |sum, &[r, g, b]| sum + u32::from(luma(r, g, b))),
                });
            }
            total
        },
    );
    (total as f64 / (pixels.len() / channels) as f64 + 0.5) as u8
}

pub(super) fn saturate(rgb: &mut [u8], factor: f32) {
    vectorized(
        #[inline(always)]
        move || {
            for pixel in rgb.as_chunks_mut().0 {
                let [r, g, b] = *pixel;
                let gray = luma(r, g, b);
                *pixel = [blend(gray, r, factor), blend(gray, g, factor), blend(gray, b, factor)];
            }
        },
    );
}

pub(super) fn grayscale(rgb: &mut [u8]) {
    vectorized(
        #[inline(always)]
        move || {
            for pixel in rgb.as_chunks_mut().0 {
                let [r, g, b] = *pixel;
                *pixel = [luma(r, g, b); 3];
            }
        },
    );
}

/// The blur is Pillow's `SMOOTH`: 3 by 3, with the centre counted five times. Edge pixels stay as
/// they are.
pub(super) fn sharpen(
    pixels: &mut [u8],
    size: Size,
    channels: usize,
    factor: f32,
    scratch: &mut Vec<u8>,
) {
    if size.height < 3 || size.width < 3 {
        return;
    }
    let source = reuse(scratch, pixels.len());
    source.copy_from_slice(pixels);
    let (stride, len) = (size.width * channels, (size.width - 2) * channels);
    vectorized(
        #[inline(always)]
        move || {
            for y in 1..size.height - 1 {
                let taps: [&[u8]; 9] =
                    std::array::from_fn(|i| &source[(y - 1 + i / 3) * stride + i % 3 * channels..]);
                let [a, b, c, d, center, e, f, g, h] = taps;
                let around = [
                    &a[..len],
                    &b[..len],
                    &c[..len],
                    &d[..len],
                    &e[..len],
                    &f[..len],
                    &g[..len],
                    &h[..len],
                ];
                let out = &mut pixels[y * stride + channels..][..len];
                for (x, (out, &value)) in out.iter_mut().zip(&center[..len]).enumerate() {
                    let sum = around
                        .iter()
                        .fold(5 * u16::from(value), |sum, tap| sum + u16::from(tap[x]));
                    *out = blend(((sum + 6) / 13) as u8, value, factor);
                }
            }
        },
    );
}
