//! The pass with no resize: crops, pads and flips.

use crate::Size;
use crate::geometry::Rect;
use crate::pass::View;
use crate::simd::Avx2;
use crate::sink::{Sink, Target};

pub(crate) struct CopySink<'a> {
    region: Rect,
    target: Target<'a>,
    flip: bool,
}

impl<'a> CopySink<'a> {
    #[inline]
    pub fn new(rows: &View, columns: &View, channels: usize, out: &'a mut [u8]) -> Self {
        let size = Size { height: rows.len, width: columns.len };
        let shown = Rect { rows: rows.shown.clone(), columns: columns.shown.clone() };
        Self {
            region: Rect { rows: rows.source.clone(), columns: columns.source.clone() },
            target: Target::new(out, size, channels, shown),
            flip: columns.reversed,
        }
    }

    /// Takes every row at once from an image `width` pixels wide. On small images a call per row
    /// would dominate.
    #[inline]
    pub fn push_image(self, pixels: &[u8], width: usize) {
        if !self.region.is_empty() {
            let channels = self.target.channels;
            copy(
                &pixels[self.region.origin(width) * channels..],
                width * channels,
                self.target,
                self.flip,
            );
        }
    }
}

impl Sink for CopySink<'_> {
    fn region(&self) -> Rect {
        self.region.clone()
    }

    fn push(&mut self, y: usize, row: &[u8], channels: usize) {
        let size = Size { height: 1, ..self.target.size };
        copy(row, 0, Target { bytes: self.target.row(y), stride: 0, size, channels }, self.flip);
    }
}

/// Fills `target`, which is not empty, from rows that lie `stride` bytes apart.
#[inline]
fn copy(source: &[u8], stride: usize, mut target: Target, flip: bool) {
    let (channels, len) = (target.channels, target.size.width * target.channels);
    if !flip && stride == len && target.stride == len {
        let len = len * target.size.height;
        return target.bytes[..len].copy_from_slice(&source[..len]);
    }
    match Avx2::detect() {
        #[cfg(target_arch = "x86_64")]
        Some(cpu) if avx2::copy(cpu, source, stride, &mut target, flip) => return,
        _ => {}
    }
    for y in 0..target.size.height {
        let (from, to) = (&source[y * stride..][..len], target.row(y));
        match (flip, channels) {
            (false, _) => to.copy_from_slice(from),
            (true, 1) => flip_row(from, to, 1),
            (true, 2) => flip_row(from, to, 2),
            (true, 3) => flip_row(from, to, 3),
            (true, 4) => flip_row(from, to, 4),
            (true, 8) => flip_row(from, to, 8),
            (true, _) => flip_row(from, to, channels),
        }
    }
}

#[inline(always)]
fn flip_row(from: &[u8], to: &mut [u8], channels: usize) {
    for (to, from) in to.chunks_exact_mut(channels).zip(from.rchunks_exact(channels)) {
        to.copy_from_slice(from);
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Avx2, Target};

    /// Longer rows repay a call to `memcpy`.
    const SHORT_ROW_BYTES: usize = 256;

    /// Does the work of [`super::copy`], or returns false if no kernel suits the shape.
    #[inline]
    pub fn copy(_: Avx2, source: &[u8], stride: usize, target: &mut Target, flip: bool) -> bool {
        let (rows, len) = (target.size.height, target.size.width * target.channels);
        assert!(
            (rows - 1) * stride + len <= source.len()
                && (rows - 1) * target.stride + len <= target.bytes.len()
        );
        let block = Block {
            from: source.as_ptr(),
            to: target.bytes.as_mut_ptr(),
            strides: (stride, target.stride),
            rows,
            len,
        };
        // SAFETY: the CPU has AVX2, the assertion covers every row, and each arm checks its
        // kernel's least length.
        unsafe {
            match (flip, target.channels, len) {
                (false, _, 32..=SHORT_ROW_BYTES) => copy_rows(block),
                (true, 1, 16..) => flip_rows::<1>(block),
                (true, 3, 18..) => flip_rows::<3>(block),
                (true, 4, 16..) => flip_rows::<4>(block),
                _ => return false,
            }
        }
        true
    }

    /// `rows` rows of `len` bytes on either side.
    struct Block {
        from: *const u8,
        to: *mut u8,
        strides: (usize, usize),
        rows: usize,
        len: usize,
    }

    /// Needs valid rows of at least 32 bytes.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_rows(Block { from, to, strides, rows, len }: Block) {
        // Column by column, so that the inner loop is the long one. The last column overlaps the
        // one before.
        for x in (0..len).step_by(32).map(|x| x.min(len - 32)) {
            for y in 0..rows {
                // SAFETY: `x + 32 <= len`.
                unsafe {
                    let bytes = _mm256_loadu_si256(from.add(y * strides.0 + x).cast());
                    _mm256_storeu_si256(to.add(y * strides.1 + x).cast(), bytes);
                }
            }
        }
    }

    /// Needs valid rows of at least 16 bytes, rounded up to whole pixels.
    #[target_feature(enable = "avx2")]
    unsafe fn flip_rows<const CHANNELS: usize>(Block { from, to, strides, rows, len }: Block) {
        let step = 16 / CHANNELS * CHANNELS;
        // Reverses the whole pixels at the end of 16 bytes into their start. With three channels
        // one byte is left over, which the next store overwrites.
        let forward: [u8; 16] = std::array::from_fn(|i| {
            (16 + i % CHANNELS).wrapping_sub((i / CHANNELS + 1) * CHANNELS) as u8
        });
        // Reverses the whole pixels at the start of 16 bytes into their end.
        let last: [u8; 16] = std::array::from_fn(|i| {
            ((15 - i) / CHANNELS * CHANNELS + CHANNELS - 1 - (15 - i) % CHANNELS) as u8
        });
        // SAFETY: the masks are 16 bytes long, `x + 16 <= len`, and byte 17 is read only from rows
        // of 18 or more.
        unsafe {
            let (forward, last) =
                (_mm_loadu_si128(forward.as_ptr().cast()), _mm_loadu_si128(last.as_ptr().cast()));
            for y in 0..rows {
                let (from, to) = (from.add(y * strides.0), to.add(y * strides.1));
                let mut x = 0;
                while x + 16 < len {
                    let pixels = _mm_loadu_si128(from.add(len - 16 - x).cast());
                    _mm_storeu_si128(to.add(x).cast(), _mm_shuffle_epi8(pixels, forward));
                    x += step;
                }
                let mut pixels = _mm_shuffle_epi8(_mm_loadu_si128(from.cast()), last);
                if CHANNELS == 3 {
                    pixels = _mm_insert_epi8::<0>(pixels, i32::from(*from.add(17)));
                }
                _mm_storeu_si128(to.add(len - 16).cast(), pixels);
            }
        }
    }
}
