//! A Gaussian blur, down the columns and then along the rows. As in torchvision, it is computed in
//! single precision and rounded once.

use super::byte;
use crate::Size;
use crate::scratch::reuse;
use crate::simd::vectorized;

/// Values blurred at a time. Their sums stay in registers.
const BLOCK: usize = 32;
/// Taps with less weight are left out. Together they move a value by under a fiftieth of a level.
const NEGLIGIBLE: f64 = 2e-5;

pub(super) fn blur(
    pixels: &mut [u8],
    size: Size,
    channels: usize,
    kernel: Size,
    sigma: f32,
    scratch: &mut Vec<u8>,
) {
    let (down, across) = (weights(kernel.height, sigma), weights(kernel.width, sigma));
    let (stride, reach) = (size.width * channels, across.len() - 1);
    let (blocks, margin) = (stride.div_ceil(BLOCK), reach * channels);
    // The last block of a row runs on into the next, or into these spare bytes.
    let source = reuse(scratch, pixels.len() + BLOCK);
    source[..pixels.len()].copy_from_slice(pixels);
    let mut line = vec![0.0; blocks * BLOCK + 2 * margin];
    let mut rounded = vec![[0; BLOCK]; blocks];
    let sideways: Vec<_> =
        (0..=reach).map(|tap| [margin - tap * channels, margin + tap * channels]).collect();
    let mut rows = Vec::with_capacity(down.len());

    vectorized(
        #[inline(always)]
        move || {
            for (y, out) in (0_isize..).zip(pixels.chunks_exact_mut(stride)) {
                let start = |y: isize| mirror(y, size.height) * stride;
                rows.clear();
                rows.extend((0..down.len() as isize).map(|tap| [start(y - tap), start(y + tap)]));
                let sums = &mut line[margin..].as_chunks_mut().0[..blocks];
                for (block, sums) in sums.iter_mut().enumerate() {
                    let pair = |a: u8, b: u8| f32::from(u16::from(a) + u16::from(b));
                    *sums = weigh(&source[block * BLOCK..], &rows, &down, pair);
                }
                for x in (1..=reach).flat_map(|tap| [reach - tap, reach + size.width - 1 + tap]) {
                    let from = margin + mirror(x as isize - reach as isize, size.width) * channels;
                    line.copy_within(from..from + channels, x * channels);
                }
                for (block, rounded) in rounded.iter_mut().enumerate() {
                    let sums = weigh(&line[block * BLOCK..], &sideways, &across, |a, b| a + b);
                    rounded.iter_mut().zip(sums).for_each(|(value, sum)| *value = byte(sum));
                }
                out.copy_from_slice(&rounded.as_flattened()[..stride]);
            }
        },
    );
}

/// The weighted sum of pairs of blocks, which begin at `starts` in `values`.
#[inline(always)]
fn weigh<T: Copy>(
    values: &[T],
    starts: &[[usize; 2]],
    weights: &[f32],
    add: impl Fn(T, T) -> f32,
) -> [f32; BLOCK] {
    let mut sums = [0.0; BLOCK];
    for (&[first, second], weight) in starts.iter().zip(weights) {
        let (first, second) = (&values[first..][..BLOCK], &values[second..][..BLOCK]);
        for ((sum, &a), &b) in sums.iter_mut().zip(first).zip(second) {
            *sum += add(a, b) * weight;
        }
    }
    sums
}

/// The weights from the centre outwards. The centre is paired with itself, so it has half its own.
fn weights(extent: usize, sigma: f32) -> Vec<f32> {
    let gauss = |tap: usize| libm::exp(-0.5 * (tap as f64 / f64::from(sigma)).powi(2));
    let mut half: Vec<_> = (0..=extent / 2).map(gauss).collect();
    half[0] = 0.5;
    let total = 2.0 * half.iter().sum::<f64>();
    let shares = half.iter().map(|weight| weight / total);
    shares.take_while(|&share| share >= NEGLIGIBLE).map(|share| share as f32).collect()
}

/// Reflects a position at the edges, without repeating them, until it lies in `0..len`.
#[inline(always)]
fn mirror(position: isize, len: usize) -> usize {
    if (0..len as isize).contains(&position) {
        return position as usize;
    }
    let period = (2 * len - 2).max(1);
    let position = position.unsigned_abs() % period;
    position.min(period - position)
}
