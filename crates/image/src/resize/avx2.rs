//! The filters in AVX2, for up to four channels.
//!
//! A vector holds two pixels, with a 32-bit lane for each channel. That is wide enough for Pillow's
//! 22-bit weights, and the ring keeps the same form, so that nothing is packed or unpacked between
//! the two filters.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::Kernel;
use super::weights::{HALF, PRECISION, Weights};
use crate::scratch::{reuse, trim};
use crate::simd::Avx2;

/// Two pixels, or a weight for each of their lanes.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(32))]
struct Pair([[i32; 4]; 2]);

impl Pair {
    #[inline]
    fn load(&self) -> __m256i {
        // SAFETY: both types are 32 plain bytes.
        unsafe { std::mem::transmute(self.0) }
    }

    #[inline]
    fn store(&mut self, vector: __m256i) {
        // SAFETY: both types are 32 plain bytes.
        self.0 = unsafe { std::mem::transmute::<__m256i, [[i32; 4]; 2]>(vector) };
    }
}

/// The vertical filter finishes this many pairs at a time.
const GROUP: usize = 4;
/// Longer horizontal windows take a kernel that gives each tap a lane, rather than each channel.
const SHORT_TAPS: usize = 6;
const PREFETCH_BYTES: usize = 4096;

#[derive(Default)]
struct Workspace {
    channels: usize,
    pixel_bytes: usize,
    taps: usize,
    slots: usize,
    /// The length of a slot, a multiple of [`GROUP`].
    pairs: usize,
    /// For each pair of output pixels, where their windows start in a source row, in bytes.
    offsets: Vec<[usize; 2]>,
    /// For each pair of output pixels, a vector for each tap of a short window, or for four taps of
    /// a long one.
    weights: Vec<Pair>,
    /// How many bytes of a source row the horizontal filter may load. Those past the region get no
    /// weight.
    reach: usize,
    /// A copy of a source row that is shorter than `reach`.
    padded: Vec<u8>,
    ring: Vec<Pair>,
    /// An output row, with room for the last stores to overshoot.
    line: Vec<u8>,
    /// Each spreads one pixel (short windows) or one channel (long windows) of four pixels over
    /// four lanes.
    spread: [Pair; 4],
    /// Drops the unused channels of four pixels.
    compact: Pair,
}

pub(super) struct Avx2Kernel(Workspace);

impl Avx2Kernel {
    pub fn new(_: Avx2) -> Self {
        Self(Workspace::default())
    }

    pub fn trim(&mut self) {
        trim(&mut self.0.offsets);
        trim(&mut self.0.weights);
        trim(&mut self.0.padded);
        trim(&mut self.0.ring);
        trim(&mut self.0.line);
    }
}

impl Kernel for Avx2Kernel {
    fn prepare(&mut self, columns: &Weights, channels: usize, pixel_bytes: usize, slots: usize) {
        let workspace = &mut self.0;
        let (taps, pairs) =
            (columns.taps, columns.windows.len().div_ceil(2).next_multiple_of(GROUP));
        workspace.channels = channels;
        workspace.pixel_bytes = pixel_bytes;
        workspace.taps = taps;
        workspace.slots = slots;
        workspace.pairs = pairs;

        let offsets = reuse(&mut workspace.offsets, pairs);
        let short = taps <= SHORT_TAPS;
        let vectors = if short { taps } else { taps.div_ceil(4) };
        let weights = reuse(&mut workspace.weights, pairs * vectors);
        offsets.fill([0; 2]);
        weights.fill(Pair::default());
        let mut furthest = 0;
        for (x, window) in columns.windows.iter().enumerate() {
            offsets[x / 2][x % 2] = window.start * pixel_bytes;
            furthest = furthest.max(window.start);
            let lanes = weights[x / 2 * vectors..].iter_mut().map(|pair| &mut pair.0[x % 2]);
            if short {
                lanes.zip(columns.of(x)).for_each(|(lanes, &weight)| *lanes = [weight; 4]);
            } else {
                lanes.flatten().zip(columns.of(x)).for_each(|(lane, &weight)| *lane = weight);
            }
        }
        workspace.reach = (furthest + taps) * pixel_bytes + 16;
        reuse(&mut workspace.padded, workspace.reach);
        reuse(&mut workspace.ring, pairs * slots);
        reuse(&mut workspace.line, pairs * 2 * channels + 16);

        // In a byte shuffle, an index with its top bit set gives zero.
        let pick =
            |tap: usize, channel: usize| (0x8080_8000 | (tap * pixel_bytes + channel)) as i32;
        workspace.spread = std::array::from_fn(|mask| {
            Pair(
                [std::array::from_fn(
                    |lane| if short { pick(mask, lane) } else { pick(lane, mask) },
                ); 2],
            )
        });
        let source_byte = |byte: usize| (byte / channels * 4 + byte % channels) as u8;
        let compact = std::array::from_fn(|lane| {
            i32::from_le_bytes(std::array::from_fn(|byte| source_byte(lane * 4 + byte)))
        });
        workspace.compact = Pair([compact; 2]);
    }

    fn horizontal(&mut self, columns: &Weights, row: &[u8], slot: usize) {
        let Workspace { taps, channels, pixel_bytes, pairs, reach, .. } = self.0;
        let row = if row.len() < reach {
            self.0.padded[..row.len()].copy_from_slice(row);
            &self.0.padded[..reach]
        } else {
            row
        };
        let filter = Horizontal {
            row,
            pixel_bytes,
            offsets: &self.0.offsets,
            weights: &self.0.weights,
            spread: &self.0.spread,
            overshoots: columns.overshoots,
        };
        let out = &mut self.0.ring[slot * pairs..][..pairs];
        // SAFETY: `new` took proof that the CPU has AVX2, and `row` is at least `reach` long.
        unsafe {
            match (taps, channels) {
                (1, _) => filter.short::<1>(out),
                (2, _) => filter.short::<2>(out),
                (3, _) => filter.short::<3>(out),
                (4, _) => filter.short::<4>(out),
                (5, _) => filter.short::<5>(out),
                (SHORT_TAPS, _) => filter.short::<SHORT_TAPS>(out),
                (_, 1) => filter.long::<1>(taps, out),
                (_, 2 | 3) => filter.long::<3>(taps, out),
                _ => filter.long::<4>(taps, out),
            }
        }
    }

    fn vertical(&mut self, first_slot: usize, weights: &[i32], out: &mut [u8]) {
        // SAFETY: `new` took proof that the CPU has AVX2.
        unsafe {
            match *weights {
                [a] => self.0.vertical_few(first_slot, [a]),
                [a, b] => self.0.vertical_few(first_slot, [a, b]),
                [a, b, c] => self.0.vertical_few(first_slot, [a, b, c]),
                [a, b, c, d] => self.0.vertical_few(first_slot, [a, b, c, d]),
                [a, b, c, d, e] => self.0.vertical_few(first_slot, [a, b, c, d, e]),
                _ => self.0.vertical_many(first_slot, weights),
            }
        }
        out.copy_from_slice(&self.0.line[..out.len()]);
    }
}

/// The horizontal filter on one row. Its methods need `row` to be at least [`Workspace::reach`] long.
struct Horizontal<'a> {
    row: &'a [u8],
    pixel_bytes: usize,
    offsets: &'a [[usize; 2]],
    weights: &'a [Pair],
    spread: &'a [Pair; 4],
    overshoots: bool,
}

impl Horizontal<'_> {
    /// Loads four pixels from each of two windows, starting at `tap`, which must be one of their
    /// taps.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn load(&self, [left, right]: [usize; 2], tap: usize) -> __m256i {
        let skip = tap * self.pixel_bytes;
        debug_assert!(left.max(right) + skip + 16 <= self.row.len());
        // SAFETY: `reach` covers 16 bytes from any tap of any window.
        unsafe {
            _mm256_loadu2_m128i(
                self.row.as_ptr().add(right + skip).cast(),
                self.row.as_ptr().add(left + skip).cast(),
            )
        }
    }

    #[target_feature(enable = "avx2")]
    unsafe fn short<const TAPS: usize>(self, out: &mut [Pair]) {
        let spread = self.spread.map(|mask| mask.load());
        for ((out, &offsets), weights) in
            out.iter_mut().zip(self.offsets).zip(self.weights.as_chunks::<TAPS>().0)
        {
            let mut sum = _mm256_set1_epi32(HALF);
            for (tap, weight) in weights.iter().enumerate() {
                // SAFETY: the tap is rounded down. The compiler merges the equal loads.
                let values = _mm256_shuffle_epi8(
                    unsafe { self.load(offsets, tap / 4 * 4) },
                    spread[tap % 4],
                );
                sum = _mm256_add_epi32(sum, _mm256_mullo_epi32(values, weight.load()));
            }
            let values = _mm256_srai_epi32::<{ PRECISION as i32 }>(sum);
            out.store(if self.overshoots { clamp(values) } else { values });
        }
    }

    #[target_feature(enable = "avx2")]
    unsafe fn long<const CHANNELS: usize>(self, taps: usize, out: &mut [Pair]) {
        let spread = self.spread.map(|mask| mask.load());
        for ((out, &offsets), weights) in
            out.iter_mut().zip(self.offsets).zip(self.weights.chunks_exact(taps.div_ceil(4)))
        {
            // Long windows mean a big image, which is rarely in cache.
            for offset in offsets {
                _mm_prefetch::<_MM_HINT_T0>(
                    self.row.as_ptr().wrapping_add(offset + PREFETCH_BYTES).cast(),
                );
            }
            let mut sums = [_mm256_setzero_si256(); 4];
            for (index, weight) in weights.iter().enumerate() {
                // SAFETY: `4 * index < taps`.
                let pixels = unsafe { self.load(offsets, 4 * index) };
                for (sum, mask) in sums[..CHANNELS].iter_mut().zip(spread) {
                    *sum = _mm256_add_epi32(
                        *sum,
                        _mm256_mullo_epi32(_mm256_shuffle_epi8(pixels, mask), weight.load()),
                    );
                }
            }
            let sum = _mm256_hadd_epi32(
                _mm256_hadd_epi32(sums[0], sums[1]),
                _mm256_hadd_epi32(sums[2], sums[3]),
            );
            let values = _mm256_srai_epi32::<{ PRECISION as i32 }>(_mm256_add_epi32(
                sum,
                _mm256_set1_epi32(HALF),
            ));
            // Very many rounded weights can add up to enough over 1 to pass 255.
            out.store(clamp(values));
        }
    }
}

impl Workspace {
    /// Keeps the weights in registers.
    #[target_feature(enable = "avx2")]
    fn vertical_few<const TAPS: usize>(&mut self, first_slot: usize, weights: [i32; TAPS]) {
        let groups = self.pairs / GROUP;
        let rows: [&[[Pair; GROUP]]; TAPS] = std::array::from_fn(|tap| {
            let slot = wrap(first_slot + tap, self.slots);
            &self.ring.as_chunks().0[slot * groups..][..groups]
        });
        let weights = weights.map(|weight| _mm256_set1_epi32(weight));
        let (line, channels, compact) = (&mut self.line[..], self.channels, self.compact.load());
        for group in 0..groups {
            let mut sums = [_mm256_set1_epi32(HALF); GROUP];
            for (row, weight) in rows.iter().zip(weights) {
                accumulate(&mut sums, &row[group], weight);
            }
            finish(sums, compact, channels, &mut line[group * 2 * GROUP * channels..]);
        }
    }

    #[target_feature(enable = "avx2")]
    fn vertical_many(&mut self, first_slot: usize, weights: &[i32]) {
        let (ring, groups, slots) = (self.ring.as_chunks().0, self.pairs / GROUP, self.slots);
        let (line, channels, compact) = (&mut self.line[..], self.channels, self.compact.load());
        for group in 0..groups {
            let mut sums = [_mm256_set1_epi32(HALF); GROUP];
            for (slot, &weight) in (first_slot..).zip(weights) {
                accumulate(
                    &mut sums,
                    &ring[wrap(slot, slots) * groups + group],
                    _mm256_set1_epi32(weight),
                );
            }
            finish(sums, compact, channels, &mut line[group * 2 * GROUP * channels..]);
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn clamp(values: __m256i) -> __m256i {
    _mm256_min_epi32(_mm256_max_epi32(values, _mm256_setzero_si256()), _mm256_set1_epi32(255))
}

#[inline]
fn wrap(slot: usize, slots: usize) -> usize {
    if slot < slots { slot } else { slot - slots }
}

#[inline]
#[target_feature(enable = "avx2")]
fn accumulate(sums: &mut [__m256i; GROUP], pairs: &[Pair; GROUP], weight: __m256i) {
    for (sum, pair) in sums.iter_mut().zip(pairs) {
        *sum = _mm256_add_epi32(*sum, _mm256_mullo_epi32(pair.load(), weight));
    }
}

/// Rounds eight pixels and writes them to the start of `out`, followed by some bytes of no meaning.
#[inline]
#[target_feature(enable = "avx2")]
fn finish(sums: [__m256i; GROUP], compact: __m256i, channels: usize, out: &mut [u8]) {
    let round = |index: usize| _mm256_srai_epi32::<{ PRECISION as i32 }>(sums[index]);
    let bytes = _mm256_packus_epi16(
        _mm256_packus_epi32(round(0), round(1)),
        _mm256_packus_epi32(round(2), round(3)),
    );
    // Packing left the even pixels in one half and the odd ones in the other.
    let pixels = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    let pixels = _mm256_shuffle_epi8(pixels, compact);
    let out = out[..4 * channels + 16].as_mut_ptr();
    // SAFETY: both stores lie within the slice just taken.
    unsafe {
        _mm_storeu_si128(out.cast(), _mm256_castsi256_si128(pixels));
        _mm_storeu_si128(out.add(4 * channels).cast(), _mm256_extracti128_si256::<1>(pixels));
    }
}
