//! The kernels for x86-64 with AVX-512, as it is from Ice Lake and Zen 4 on. Earlier CPUs lack some
//! of these instructions, and slow their clock for the rest.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{Pod, cast};

use crate::avx2::{Avx2, PAIRED};
use crate::block::Block;
use crate::kernels::{CHUNK, COLUMN_LIMIT, COLUMN_SHIFT, Kernels, PIXELS, ROW_SHIFT, Samples};

/// Proof that the CPU has the features this module enables.
#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

impl Kernels for Avx512 {
    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` exists only if the CPU has the features.
        unsafe { run(work) }
    }

    #[inline(always)]
    fn unstuff(self, chunk: &[u8; CHUNK + 1], out: &mut [u8; CHUNK]) -> (usize, usize) {
        // SAFETY: `self` exists only if the CPU has the features.
        unsafe { unstuff(chunk, out) }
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

#[target_feature(enable = "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512vnni")]
#[target_feature(enable = "bmi1,bmi2,movbe,popcnt")]
fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[inline]
#[target_feature(enable = "avx512vbmi2")]
fn unstuff(chunk: &[u8; CHUNK + 1], out: &mut [u8; CHUNK]) -> (usize, usize) {
    let ([bytes @ .., _], [_, following @ ..]) = (chunk, chunk);
    let ones = _mm512_cmpeq_epi8_mask(vector(*bytes), _mm512_set1_epi8(-1));
    let markers = _mm512_mask_test_epi8_mask(ones, vector(*following), vector(*following));
    let kept = !(ones << 1);
    *out = plain(_mm512_maskz_compress_epi8(kept, vector(*bytes)));
    // Branches, so that the next chunk need not wait for this one.
    if markers != 0 || ones >> 63 != 0 {
        std::hint::cold_path();
        let read = (markers | 1 << 63).trailing_zeros();
        return (read as usize, (kept & ((1 << read) - 1)).count_ones() as usize);
    }
    (CHUNK, kept.count_ones() as usize)
}

#[inline]
#[target_feature(enable = "avx512bw,avx512vl,avx512vnni")]
fn idct(block: &Block, quantizer: &Block) -> (Samples, bool) {
    let ([low, high], [low_steps, high_steps]) = (halves(block.0), halves(quantizer.0));
    let sums = _mm512_madd_epi16(_mm512_abs_epi16(low), low_steps);
    let [a, b]: [__m256i; 2] = plain(_mm512_dpwssd_epi32(sums, _mm512_abs_epi16(high), high_steps));
    let over = _mm256_cmpgt_epi32_mask(_mm256_add_epi32(a, b), _mm256_set1_epi32(COLUMN_LIMIT));

    // Both halves of a vector hold the same pair of rows, and give different samples.
    let (low, high) = (_mm512_mullo_epi16(low, low_steps), _mm512_mullo_epi16(high, high_steps));
    let pairs = [
        _mm512_shuffle_i64x2::<0x44>(low, low),
        _mm512_shuffle_i64x2::<0xee>(low, low),
        _mm512_shuffle_i64x2::<0x44>(high, high),
        _mm512_shuffle_i64x2::<0xee>(high, high),
    ];
    // The rows `n`, `7 - n`, `n + 1` and `6 - n`, one in each quarter.
    let four_rows = |n: usize| {
        let weights = |pair: usize| vector([[PAIRED[pair][n]; 8], [PAIRED[pair][n + 1]; 8]]);
        let rows =
            transform::<COLUMN_SHIFT>(pairs, [weights(0), weights(1), weights(2), weights(3)], 0);
        // Each quarter gets one pair of its row's frequencies, four times over.
        let spread = |at: i32| {
            _mm512_permutexvar_epi32(
                vector([[at; 4], [at + 2; 4], [at + 8; 4], [at + 10; 4]]),
                rows,
            )
        };
        let weights = PAIRED.map(|samples| vector([samples; 4]));
        transform::<ROW_SHIFT>([spread(0), spread(1), spread(4), spread(5)], weights, 128)
    };
    let unmirror = vector([[0_u8, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11, 15, 14, 13, 12]; 4]);
    let samples = _mm512_shuffle_epi8(_mm512_packus_epi16(four_rows(0), four_rows(2)), unmirror);
    let [r0, r2, r7, r5, r1, r3, r6, r4]: Samples = plain(samples);
    ([r0, r1, r2, r3, r4, r5, r6, r7], over == 0)
}

/// Weighs four pairs of frequencies, two even and two odd. Gives their sums and then their
/// differences, rounded, raised by `level` and packed to 16 bits.
#[inline]
#[target_feature(enable = "avx512bw,avx512vnni")]
fn transform<const SHIFT: i32>(pairs: [__m512i; 4], weights: [__m512i; 4], level: i32) -> __m512i {
    let add = |sum, pair: usize| _mm512_dpwssd_epi32(sum, pairs[pair], weights[pair]);
    let even = add(add(_mm512_set1_epi32((2 * level + 1) << (SHIFT - 1)), 0), 1);
    let odd = add(_mm512_madd_epi16(pairs[2], weights[2]), 3);
    _mm512_packs_epi32(
        _mm512_srav_epi32(_mm512_add_epi32(even, odd), _mm512_set1_epi32(SHIFT)),
        _mm512_srav_epi32(_mm512_sub_epi32(even, odd), _mm512_set1_epi32(SHIFT)),
    )
}

/// Where each byte of 32 pixels is, once red is packed with green and blue with the fourth byte.
const INTERLEAVE: [u8; 4 * PIXELS] = {
    let (mut sources, mut byte) = ([0; 4 * PIXELS], 0);
    while byte < 4 * PIXELS {
        let (pixel, channel) = (byte / 4, byte % 4);
        sources[byte] = (channel / 2 * 64 + pixel / 8 * 16 + channel % 2 * 8 + pixel % 8) as u8;
        byte += 1;
    }
    sources
};

/// The formulas are those of the AVX2 kernel.
#[inline]
#[target_feature(enable = "avx512vbmi,avx512vnni")]
fn to_rgbx(y: &[u8; PIXELS], cb: &[u8; PIXELS], cr: &[u8; PIXELS], rgbx: &mut [u8; 4 * PIXELS]) {
    let load = |samples: &[u8; PIXELS]| _mm512_cvtepu8_epi16(cast(*samples));
    let centre = |samples| _mm512_sub_epi16(load(samples), _mm512_set1_epi16(128));
    let (y, cb, cr) = (load(y), centre(cb), centre(cr));
    let scale = |chroma, fraction| {
        _mm512_add_epi16(chroma, _mm512_mulhrs_epi16(chroma, _mm512_set1_epi16(fraction)))
    };
    let mix = |both| {
        let weights = vector([[-11277_i16, -23401]; 16]);
        _mm512_srai_epi32::<15>(_mm512_dpwssd_epi32(_mm512_set1_epi32(0x4000), both, weights))
    };
    let green =
        _mm512_packs_epi32(mix(_mm512_unpacklo_epi16(cb, cr)), mix(_mm512_unpackhi_epi16(cb, cr)));
    let rg = _mm512_packus_epi16(_mm512_add_epi16(y, scale(cr, 13173)), _mm512_add_epi16(y, green));
    let bx = _mm512_packus_epi16(_mm512_add_epi16(y, scale(cb, 25297)), _mm512_set1_epi16(255));
    let [first, second] = halves(INTERLEAVE);
    let pixels = |sources| plain::<[u8; 64]>(_mm512_permutex2var_epi8(rg, sources, bx));
    *rgbx = cast([pixels(first), pixels(second)]);
}

#[inline(always)]
fn vector(values: impl Pod) -> __m512i {
    // SAFETY: both types are 64 plain bytes.
    unsafe { std::mem::transmute::<[u8; 64], _>(cast(values)) }
}

#[inline(always)]
fn halves(values: impl Pod) -> [__m512i; 2] {
    let [low, high]: [[u8; 64]; 2] = cast(values);
    [vector(low), vector(high)]
}

#[inline(always)]
fn plain<T: Pod>(vector: __m512i) -> T {
    // SAFETY: both types are 64 plain bytes.
    cast(unsafe { std::mem::transmute::<__m512i, [u8; 64]>(vector) })
}
