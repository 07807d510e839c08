//! The inner loops that depend on the CPU, and their portable form, which defines the result.
//!
//! The arithmetic is libjpeg's accurate integer method, as in zune-jpeg.

use crate::block::{Block, slot};

/// Bytes that [`Kernels::unstuff`] takes at a time.
pub const CHUNK: usize = 64;

/// Pixels that [`Kernels::to_rgbx`] converts.
pub const PIXELS: usize = 32;

/// The weight of each frequency in the first four of eight samples, times 2¹³. The other four
/// mirror them, with the odd frequencies negated.
pub const WEIGHTS: [[i16; 8]; 4] = [
    [8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260],
    [8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436],
    [8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633],
    [8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363],
];

/// Bits dropped after transforming the columns, and after transforming the rows.
pub const COLUMN_SHIFT: i32 = 11;
pub const ROW_SHIFT: i32 = 18;

/// The largest sum of magnitudes in a column of dequantized coefficients for which the transformed
/// column is sure to fit in 16 bits. Real pixels give at most 2,900 before quantization.
pub const COLUMN_LIMIT: i32 = (0x7fff << COLUMN_SHIFT) / 11363;

/// The rows of a decoded block.
pub type Samples = [[u8; 8]; 8];

pub trait Kernels: Copy {
    /// Calls `work`. Whatever is inlined into it is compiled for this instruction set.
    fn run<T>(self, work: impl FnOnce() -> T) -> T;

    /// Copies the start of `chunk` without the zero that follows each 0xff, and returns the bytes
    /// read and written. It stops before a marker, and may stop before any other 0xff.
    fn unstuff(self, chunk: &[u8; CHUNK + 1], out: &mut [u8; CHUNK]) -> (usize, usize);

    /// Dequantizes and transforms `block`. The flag is false, and the samples are unspecified, if a
    /// column exceeds [`COLUMN_LIMIT`].
    fn idct(self, block: &Block, quantizer: &Block) -> (Samples, bool);

    fn to_rgbx(
        self,
        y: &[u8; PIXELS],
        cb: &[u8; PIXELS],
        cr: &[u8; PIXELS],
        rgbx: &mut [u8; 4 * PIXELS],
    );
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Kernels for Portable {
    #[inline(never)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline]
    fn unstuff(self, [chunk @ .., _]: &[u8; CHUNK + 1], out: &mut [u8; CHUNK]) -> (usize, usize) {
        *out = *chunk;
        // The fold has no early exit, so it becomes vector code.
        let any = chunk.iter().fold(false, |any, &byte| any | (byte == 0xff));
        let plain =
            if any { chunk.iter().take_while(|&&byte| byte != 0xff).count() } else { CHUNK };
        (plain, plain)
    }

    fn idct(self, block: &Block, quantizer: &Block) -> (Samples, bool) {
        let mut rows = [[0; 8]; 8];
        let mut sums = [0; 8];
        for (row, values) in rows.iter_mut().enumerate() {
            for (column, value) in values.iter_mut().enumerate() {
                let product = i32::from(block.0[slot(row, column)])
                    * i32::from(quantizer.0[slot(row, column)]);
                sums[column] += product.abs();
                *value = product as i16;
            }
        }
        let rows = transform(transform(rows, COLUMN_SHIFT), ROW_SHIFT);
        let samples = rows.map(|row| row.map(|value| (value + 128).clamp(0, 255) as u8));
        (samples, sums.iter().all(|&sum| sum <= COLUMN_LIMIT))
    }

    #[inline]
    fn to_rgbx(
        self,
        y: &[u8; PIXELS],
        cb: &[u8; PIXELS],
        cr: &[u8; PIXELS],
        rgbx: &mut [u8; 4 * PIXELS],
    ) {
        for (index, pixel) in rgbx.as_chunks_mut().0.iter_mut().enumerate() {
            let (y, cb, cr) =
                (i32::from(y[index]), i32::from(cb[index]) - 128, i32::from(cr[index]) - 128);
            let offsets = [91881 * cr, -22554 * cb - 46802 * cr, 116130 * cb];
            let [red, green, blue] =
                offsets.map(|offset| (y + ((offset + 0x8000) >> 16)).clamp(0, 255) as u8);
            *pixel = [red, green, blue, 255];
        }
    }
}

/// Transforms each column, and returns the columns as rows.
#[inline(always)]
fn transform(rows: [[i16; 8]; 8], shift: i32) -> [[i16; 8]; 8] {
    let mut result = [[0; 8]; 8];
    for (sample, weights) in WEIGHTS.iter().enumerate() {
        let (mut even, mut odd) = ([1 << (shift - 1); 8], [0; 8]);
        for (frequency, (row, &weight)) in rows.iter().zip(weights).enumerate() {
            for (sum, &value) in
                if frequency % 2 == 0 { &mut even } else { &mut odd }.iter_mut().zip(row)
            {
                *sum += i32::from(value) * i32::from(weight);
            }
        }
        for (column, result) in result.iter_mut().enumerate() {
            result[sample] = ((even[column] + odd[column]) >> shift) as i16;
            result[7 - sample] = ((even[column] - odd[column]) >> shift) as i16;
        }
    }
    result
}
