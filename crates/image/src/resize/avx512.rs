//! The filters in AVX-512, for windows that are short and close together.
//!
//! A 32-bit lane holds the source bytes of four taps of one output value, and one instruction weighs
//! and adds them. It takes 8-bit weights, so each 22-bit weight is split into three signed digits.
//! In the ring, a lane holds one value of a row and of the three rows before it.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::array::from_fn;

use super::Kernel;
use super::weights::{HALF, PRECISION, Weights};
use crate::scratch::{reuse, trim};
use crate::simd::Avx512;

const LANES: usize = 16;
const LANE_TAPS: usize = 4;
const MAX_TAPS: usize = 4 * LANE_TAPS;
/// The source bytes that the lanes of a vector can pick from.
const SPAN: usize = 128;
/// Three digits hold any weight below this, which is nearly 2.
const WEIGHT_LIMIT: i32 = 0x7f_0000;

#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Vector([u32; LANES]);

impl Vector {
    #[inline]
    fn load(&self) -> __m512i {
        // SAFETY: both types are 64 plain bytes.
        unsafe { std::mem::transmute(self.0) }
    }

    #[inline]
    fn store(&mut self, vector: __m512i) {
        // SAFETY: both types are 64 plain bytes.
        self.0 = unsafe { std::mem::transmute::<__m512i, [u32; LANES]>(vector) };
    }
}

#[derive(Default)]
struct Workspace {
    pixel_bytes: usize,
    slots: usize,
    /// The vectors in a slot: a multiple of four, which make one vector of bytes.
    slot_len: usize,
    /// For each vector of an output row, where its span starts in a source row, and where the first
    /// four taps of each lane are in that span.
    offsets: Vec<usize>,
    picks: Vec<Vector>,
    /// For each of those vectors, the digits of each group of four taps.
    digits: Vec<[Vector; 3]>,
    /// How many bytes of a source row the horizontal filter may load. Those past the region get no
    /// weight.
    reach: usize,
    /// A copy of a source row that is shorter than `reach`.
    padded: Vec<u8>,
    ring: Vec<Vector>,
}

pub(super) struct Avx512Kernel(Workspace);

impl Avx512Kernel {
    pub fn new(_: Avx512) -> Self {
        Self(Workspace::default())
    }

    /// Whether this kernel can apply these filters.
    pub fn takes(rows: &Weights, columns: &Weights, channels: usize) -> bool {
        // Three channels may come with a fourth byte.
        let pixel_bytes = if channels == 3 { 4 } else { channels };
        let fits_span = |windows: &[super::weights::Window]| {
            let distance = windows[0].start.abs_diff(windows[windows.len() - 1].start);
            (distance + LANE_TAPS) * pixel_bytes <= SPAN
        };
        let fits_digits = |weights: &Weights| {
            weights.taps <= MAX_TAPS && (!weights.overshoots || weights.largest() < WEIGHT_LIMIT)
        };
        let pixels = LANES.div_ceil(channels).min(columns.windows.len()).max(1);
        channels <= 4
            && fits_digits(rows)
            && fits_digits(columns)
            && columns.windows.windows(pixels).all(fits_span)
    }

    pub fn trim(&mut self) {
        trim(&mut self.0.offsets);
        trim(&mut self.0.picks);
        trim(&mut self.0.digits);
        trim(&mut self.0.padded);
        trim(&mut self.0.ring);
    }
}

impl Kernel for Avx512Kernel {
    fn prepare(&mut self, columns: &Weights, channels: usize, pixel_bytes: usize, slots: usize) {
        let (workspace, windows) = (&mut self.0, &columns.windows);
        let (vectors, groups) =
            ((windows.len() * channels).div_ceil(LANES), columns.taps.div_ceil(LANE_TAPS));
        let offsets = reuse(&mut workspace.offsets, vectors);
        for (vector, offset) in offsets.iter_mut().enumerate() {
            // The windows run backwards after a flip.
            let last = ((vector * LANES + LANES - 1) / channels).min(windows.len() - 1);
            *offset =
                windows[vector * LANES / channels].start.min(windows[last].start) * pixel_bytes;
        }
        let picks = reuse(&mut workspace.picks, vectors);
        let digits = reuse(&mut workspace.digits, vectors * groups);
        let tap_offsets = 0x0302_0100 * pixel_bytes as u32;
        for (x, window) in windows.iter().enumerate() {
            let weights = columns.of(x);
            for group in 0..groups {
                let own = to_digits(from_fn(|tap| {
                    weights.get(group * LANE_TAPS + tap).copied().unwrap_or(0)
                }));
                for channel in 0..channels {
                    let (vector, lane) =
                        ((x * channels + channel) / LANES, (x * channels + channel) % LANES);
                    let first = window.start * pixel_bytes + channel - offsets[vector];
                    picks[vector].0[lane] = first as u32 * 0x0101_0101 + tap_offsets;
                    for (digits, own) in digits[vector * groups + group].iter_mut().zip(own) {
                        digits.0[lane] = own;
                    }
                }
            }
        }
        let furthest = offsets.iter().copied().max().unwrap_or(0);
        workspace.reach = furthest + groups.saturating_sub(1) * LANE_TAPS * pixel_bytes + SPAN;
        workspace.offsets.truncate(vectors);
        workspace.pixel_bytes = pixel_bytes;
        workspace.slots = slots;
        workspace.slot_len = vectors.next_multiple_of(4);
        reuse(&mut workspace.padded, workspace.reach);
        reuse(&mut workspace.ring, workspace.slot_len * slots);
    }

    fn horizontal(&mut self, columns: &Weights, row: &[u8], slot: usize) {
        let clamps = columns.overshoots;
        // SAFETY: `new` took proof that the CPU has the features.
        unsafe {
            match columns.taps.div_ceil(LANE_TAPS) {
                1 => self.0.horizontal::<1>(row, slot, clamps),
                2 => self.0.horizontal::<2>(row, slot, clamps),
                3 => self.0.horizontal::<3>(row, slot, clamps),
                _ => self.0.horizontal::<4>(row, slot, clamps),
            }
        }
    }

    fn vertical(&mut self, first_slot: usize, weights: &[i32], out: &mut [u8]) {
        // SAFETY: `new` took proof that the CPU has the features.
        unsafe {
            match weights.len().div_ceil(LANE_TAPS) {
                1 => self.0.vertical::<1>(first_slot, weights, out),
                2 => self.0.vertical::<2>(first_slot, weights, out),
                3 => self.0.vertical::<3>(first_slot, weights, out),
                _ => self.0.vertical::<4>(first_slot, weights, out),
            }
        }
    }
}

impl Workspace {
    /// The row before must be in the slot before.
    #[target_feature(enable = "avx512vbmi,avx512vbmi2,avx512vnni")]
    fn horizontal<const GROUPS: usize>(&mut self, row: &[u8], slot: usize, clamps: bool) {
        let row = if row.len() < self.reach {
            self.padded[..row.len()].copy_from_slice(row);
            &self.padded[..self.reach]
        } else {
            row
        };
        // The two slots are the same one in a ring of one.
        let ring = std::cell::Cell::from_mut(&mut self.ring[..]).as_slice_of_cells();
        let before = if slot == 0 { self.slots - 1 } else { slot - 1 };
        let slots = ring[before * self.slot_len..].iter().zip(&ring[slot * self.slot_len..]);
        let taps = self.offsets.iter().zip(&self.picks).zip(self.digits.as_chunks::<GROUPS>().0);
        for ((before, out), ((offset, picks), digits)) in slots.zip(taps) {
            let mut bytes = [_mm512_setzero_si512(); GROUPS];
            for (group, bytes) in bytes.iter_mut().enumerate() {
                let start = offset + group * LANE_TAPS * self.pixel_bytes;
                debug_assert!(start + SPAN <= row.len());
                // SAFETY: `reach` covers the span of every group of every vector.
                let [low, high] =
                    unsafe { row.as_ptr().add(start).cast::<[__m512i; 2]>().read_unaligned() };
                *bytes = _mm512_permutex2var_epi8(low, picks.load(), high);
            }
            let mut values = weigh(bytes, |group, digit| digits[group][digit].load());
            if clamps {
                values = _mm512_max_epi32(values, _mm512_setzero_si512());
                values = _mm512_min_epi32(values, _mm512_set1_epi32(255));
            }
            let mut rows = before.get();
            rows.store(_mm512_shrdi_epi32::<8>(rows.load(), values));
            out.set(rows);
        }
    }

    #[target_feature(enable = "avx512bw,avx512vnni")]
    fn vertical<const GROUPS: usize>(&self, first_slot: usize, weights: &[i32], out: &mut [u8]) {
        let count = self.slot_len / 4;
        let mut rows: [&[[Vector; 4]]; GROUPS] = [&[]; GROUPS];
        let mut digits = [[0; 3]; GROUPS];
        for (group, weights) in weights.chunks(LANE_TAPS).enumerate() {
            // The slot of a group's last row holds the others too.
            let slot = first_slot + group * LANE_TAPS + weights.len() - 1;
            let slot = if slot < self.slots { slot } else { slot - self.slots };
            rows[group] = &self.ring.as_chunks().0[slot * count..][..count];
            let unused = LANE_TAPS - weights.len();
            digits[group] =
                to_digits(from_fn(|tap| tap.checked_sub(unused).map_or(0, |tap| weights[tap])));
        }
        for (index, out) in out.chunks_mut(4 * LANES).enumerate() {
            let mut values = [_mm512_setzero_si512(); 4];
            for (vector, values) in values.iter_mut().enumerate() {
                let mut bytes = [_mm512_setzero_si512(); GROUPS];
                for (bytes, row) in bytes.iter_mut().zip(rows) {
                    *bytes = row[index][vector].load();
                }
                *values =
                    weigh(bytes, |group, digit| _mm512_set1_epi32(digits[group][digit] as i32));
            }
            let [a, b, c, d] = values;
            let bytes = _mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
            // Packing works within each quarter of a vector.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let (bytes, wanted) =
                (_mm512_permutexvar_epi32(order, bytes), u64::MAX >> (64 - out.len()));
            // SAFETY: the mask has a bit for each byte of `out`, and no others are touched.
            unsafe { _mm512_mask_storeu_epi8(out.as_mut_ptr().cast(), wanted, bytes) };
        }
    }
}

/// The digits of four weights in base 256, highest first, each a signed byte.
#[inline]
fn to_digits(weights: [i32; LANE_TAPS]) -> [u32; 3] {
    // Adding 128 to a digit carries exactly when it would be negative as a signed byte.
    let [a, b, c, d] = weights.map(|weight| ((weight + 0x8080) ^ 0x8080).to_le_bytes());
    [2, 1, 0].map(|digit| u32::from_le_bytes([a[digit], b[digit], c[digit], d[digit]]))
}

/// The weighted sum of each lane's bytes, rounded but not clamped.
#[inline]
#[target_feature(enable = "avx512vnni")]
fn weigh<const GROUPS: usize>(
    bytes: [__m512i; GROUPS],
    digits: impl Fn(usize, usize) -> __m512i,
) -> __m512i {
    let mut sum = _mm512_set1_epi32(HALF >> 16);
    for digit in 0..3 {
        if digit > 0 {
            sum = _mm512_slli_epi32::<8>(sum);
        }
        for (group, &bytes) in bytes.iter().enumerate() {
            sum = _mm512_dpbusd_epi32(sum, bytes, digits(group, digit));
        }
    }
    _mm512_srai_epi32::<PRECISION>(sum)
}
