//! The kernels for x86-64 with AVX2.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::cast;

use crate::block::Block;
use crate::kernels::{
    CHUNK, COLUMN_LIMIT, COLUMN_SHIFT, Kernels, PIXELS, ROW_SHIFT, Samples, WEIGHTS,
};

/// Proof that the CPU has the features this module enables.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("movbe")
            && is_x86_feature_detected!("popcnt");
        found.then_some(Self(()))
    }
}

impl Kernels for Avx2 {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only if the CPU has the features.
        unsafe { run(work) }
    }

    #[inline(always)]
    fn unstuff(self, [chunk @ .., _]: &[u8; CHUNK + 1], out: &mut [u8; CHUNK]) -> (usize, usize) {
        *out = *chunk;
        // SAFETY: `self` exists only if the CPU has the features.
        let plain = unsafe { find_ff(chunk) }.unwrap_or(CHUNK);
        (plain, plain)
    }

    #[inline(always)]
    fn idct(self, block: &Block, quantizer: &Block) -> (Samples, bool) {
        // SAFETY: `self` exists only if the CPU has the features.
        unsafe { idct(block, quantizer) }
    }

    #[inline(always)]
    fn to_rgbx(
        self,
        y: &[u8; PIXELS],
        cb: &[u8; PIXELS],
        cr: &[u8; PIXELS],
        rgbx: &mut [u8; 4 * PIXELS],
    ) {
        // SAFETY: `self` exists only if the CPU has the features.
        unsafe { to_rgbx(y, cb, cr, rgbx) }
    }
}

#[target_feature(enable = "avx2,bmi1,bmi2,movbe,popcnt")]
fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[inline]
#[target_feature(enable = "avx2")]
fn find_ff(chunk: &[u8; CHUNK]) -> Option<usize> {
    let [low, high]: [__m256i; 2] = cast(*chunk);
    let matches = |half| {
        u64::from(_mm256_movemask_epi8(_mm256_cmpeq_epi8(half, _mm256_set1_epi8(-1))) as u32)
    };
    let found = matches(low) | matches(high) << 32;
    (found != 0).then(|| found.trailing_zeros() as usize)
}

/// The weights of the frequencies (0, 4), (2, 6), (1, 3) and (5, 7), each pair in 32 bits, for the
/// first four samples.
pub const PAIRED: [[i32; 4]; 4] = {
    const fn pair(sample: usize, low: usize, high: usize) -> i32 {
        WEIGHTS[sample][low] as u16 as i32 | (WEIGHTS[sample][high] as i32) << 16
    }
    const fn samples(low: usize, high: usize) -> [i32; 4] {
        [pair(0, low, high), pair(1, low, high), pair(2, low, high), pair(3, low, high)]
    }
    [samples(0, 4), samples(2, 6), samples(1, 3), samples(5, 7)]
};

#[inline]
#[target_feature(enable = "avx2")]
fn idct(block: &Block, quantizer: &Block) -> (Samples, bool) {
    let (coefficients, steps): ([__m256i; 4], [__m256i; 4]) = (cast(block.0), cast(quantizer.0));
    let mut sums = _mm256_setzero_si256();
    let mut pairs = coefficients;
    for (pair, step) in pairs.iter_mut().zip(steps) {
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(_mm256_abs_epi16(*pair), step));
        *pair = _mm256_mullo_epi16(*pair, step);
    }

    // The columns give their samples `n` and `7 - n` together, which make two rows.
    let two_rows = |n: usize| {
        let term = |pair: usize| _mm256_madd_epi16(pairs[pair], _mm256_set1_epi32(PAIRED[pair][n]));
        let (even, odd) = (_mm256_add_epi32(term(0), term(1)), _mm256_add_epi32(term(2), term(3)));
        transform_rows(butterfly::<COLUMN_SHIFT>(even, odd, 0))
    };
    let unmirror = cast([[0_u8, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11, 15, 14, 13, 12]; 2]);
    let narrow =
        |a, b| -> [[u8; 8]; 4] { cast(_mm256_shuffle_epi8(_mm256_packus_epi16(a, b), unmirror)) };
    let [r0, r1, r7, r6] = narrow(two_rows(0), two_rows(1));
    let [r2, r3, r5, r4] = narrow(two_rows(2), two_rows(3));
    let over = _mm256_cmpgt_epi32(sums, _mm256_set1_epi32(COLUMN_LIMIT));
    ([r0, r1, r2, r3, r4, r5, r6, r7], _mm256_movemask_epi8(over) == 0)
}

/// Transforms two rows, whose even frequencies are in the low half and odd ones in the high half.
/// Gives a row in each half, its samples in the order 0, 1, 2, 3, 7, 6, 5, 4.
#[inline]
#[target_feature(enable = "avx2")]
fn transform_rows(rows: __m256i) -> __m256i {
    let sum = |low, high| {
        let low = _mm256_madd_epi16(low, cast([PAIRED[0], PAIRED[2]]));
        _mm256_add_epi32(low, _mm256_madd_epi16(high, cast([PAIRED[1], PAIRED[3]])))
    };
    let first = sum(_mm256_shuffle_epi32::<0x00>(rows), _mm256_shuffle_epi32::<0x55>(rows));
    let second = sum(_mm256_shuffle_epi32::<0xaa>(rows), _mm256_shuffle_epi32::<0xff>(rows));
    let even = _mm256_permute2x128_si256::<0x20>(first, second);
    butterfly::<ROW_SHIFT>(even, _mm256_permute2x128_si256::<0x31>(first, second), 128)
}

/// The sums and then the differences, rounded, raised by `level` and packed to 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn butterfly<const SHIFT: i32>(even: __m256i, odd: __m256i, level: i32) -> __m256i {
    let even = _mm256_add_epi32(even, _mm256_set1_epi32((2 * level + 1) << (SHIFT - 1)));
    _mm256_packs_epi32(
        _mm256_srai_epi32::<SHIFT>(_mm256_add_epi32(even, odd)),
        _mm256_srai_epi32::<SHIFT>(_mm256_sub_epi32(even, odd)),
    )
}

#[inline]
#[target_feature(enable = "avx2")]
fn to_rgbx(y: &[u8; PIXELS], cb: &[u8; PIXELS], cr: &[u8; PIXELS], rgbx: &mut [u8; 4 * PIXELS]) {
    // Unpacking works within each half of a register. This order makes the pixels come out in
    // sequence.
    let load = |samples: &[u8; PIXELS]| {
        _mm256_permutevar8x32_epi32(cast(*samples), cast([0, 2, 4, 6, 1, 3, 5, 7]))
    };
    let (y, cb, cr, zero) = (load(y), load(cb), load(cr), _mm256_setzero_si256());
    let low = to_rgb(
        _mm256_unpacklo_epi8(y, zero),
        _mm256_unpacklo_epi8(cb, zero),
        _mm256_unpacklo_epi8(cr, zero),
    );
    let high = to_rgb(
        _mm256_unpackhi_epi8(y, zero),
        _mm256_unpackhi_epi8(cb, zero),
        _mm256_unpackhi_epi8(cr, zero),
    );
    let [red, green, blue] = from_fn(|channel| _mm256_packus_epi16(low[channel], high[channel]));
    let opaque = _mm256_set1_epi8(-1);
    let (rg_low, rg_high) = (_mm256_unpacklo_epi8(red, green), _mm256_unpackhi_epi8(red, green));
    let (bx_low, bx_high) =
        (_mm256_unpacklo_epi8(blue, opaque), _mm256_unpackhi_epi8(blue, opaque));
    *rgbx = cast([
        _mm256_unpacklo_epi16(rg_low, bx_low),
        _mm256_unpackhi_epi16(rg_low, bx_low),
        _mm256_unpacklo_epi16(rg_high, bx_high),
        _mm256_unpackhi_epi16(rg_high, bx_high),
    ]);
}

/// The portable formulas in 16 bits. A test compares them on every pair of chroma values.
#[inline]
#[target_feature(enable = "avx2")]
fn to_rgb(y: __m256i, cb: __m256i, cr: __m256i) -> [__m256i; 3] {
    let (cb, cr) = (
        _mm256_sub_epi16(cb, _mm256_set1_epi16(128)),
        _mm256_sub_epi16(cr, _mm256_set1_epi16(128)),
    );
    let scale = |chroma, fraction| {
        _mm256_add_epi16(chroma, _mm256_mulhrs_epi16(chroma, _mm256_set1_epi16(fraction)))
    };
    let mix = |both| {
        let sum = _mm256_madd_epi16(both, cast([[-11277_i16, -23401]; 8]));
        _mm256_srai_epi32::<15>(_mm256_add_epi32(sum, _mm256_set1_epi32(0x4000)))
    };
    let green =
        _mm256_packs_epi32(mix(_mm256_unpacklo_epi16(cb, cr)), mix(_mm256_unpackhi_epi16(cb, cr)));
    [
        _mm256_add_epi16(y, scale(cr, 13173)),
        _mm256_add_epi16(y, green),
        _mm256_add_epi16(y, scale(cb, 25297)),
    ]
}
