//! The loops behind `cast`, `normalize` and `channels_first`.

use forebay_plan::DType;
use half::f16;

use super::number;

/// Values in a block. It is a multiple of every SIMD width, and of 1 to 4 channels.
const BLOCK: usize = 192;
/// A larger result leaves the CPU's cache before anyone reads it.
#[cfg(target_arch = "x86_64")]
const MIN_STREAMED_BYTES: usize = 16 << 20;

/// `value * scale + shift`, with a pair of constants for each channel.
#[derive(Clone, Debug)]
pub(crate) struct Affine {
    pairs: Vec<(f64, f64)>,
    /// The constants repeated to the length of a block, to line up with interleaved channels.
    scales: Vec<f32>,
    shifts: Vec<f32>,
}

impl Affine {
    /// `pairs` holds the scale and shift of at least one channel.
    pub fn new(pairs: Vec<(f64, f64)>) -> Self {
        let tiled = pairs.iter().cycle().take(BLOCK.next_multiple_of(pairs.len()));
        let (scales, shifts) = tiled.map(|&(scale, shift)| (scale as f32, shift as f32)).unzip();
        Self { pairs, scales, shifts }
    }

    /// Multiplies only: adding a negative zero changes nothing, not even the sign of a zero.
    pub fn scale(scale: f64) -> Self {
        Self::new(vec![(scale, -0.0)])
    }

    pub fn channels(&self) -> usize {
        self.pairs.len()
    }

    pub fn is_identity(&self) -> bool {
        self.pairs == [(1.0, 0.0)]
    }

    /// Converts `data`, which is all of one `channel`, or else has the channels interleaved. Fails
    /// with the index and value of a number that does not fit.
    pub fn apply(
        &self,
        channel: Option<usize>,
        (data, from): (&[u8], DType),
        (out, to): (&mut [u8], DType),
    ) -> Result<(), (usize, String)> {
        let channel = channel.or((self.channels() == 1).then_some(0));
        if from == to && self.is_identity() {
            out.copy_from_slice(data);
            return Ok(());
        }
        if matches!(from, DType::U8 | DType::F32) && to.is_float() && to != DType::F64 {
            self.in_f32(channel, (data, from), (out, to));
            return Ok(());
        }
        let (from_size, to_size) = (from.size().unwrap_or(1), to.size().unwrap_or(1));
        let blocks = data.chunks(BLOCK * from_size).zip(out.chunks_mut(BLOCK * to_size));
        let exact = self.is_identity() && !from.is_float() && !to.is_float();
        let pairs = channel.map_or(&self.pairs[..], |channel| &self.pairs[channel..=channel]);
        let mut pairs = pairs.iter().cycle();
        for (block, (data, out)) in blocks.enumerate() {
            let (start, count) = (block * BLOCK, data.len() / from_size);
            if exact {
                let values = &mut [0; BLOCK][..count];
                number::load_ints(data, from, values);
                number::store_ints(values, to, out)
                    .map_err(|index| (start + index, values[index].to_string()))?;
            } else {
                let values = &mut [0.0; BLOCK][..count];
                number::load_floats(data, from, values);
                if !self.is_identity() {
                    for (value, (scale, shift)) in values.iter_mut().zip(&mut pairs) {
                        *value = *value * scale + shift;
                    }
                }
                number::store_floats(values, to, out)
                    .map_err(|index| (start + index, format!("{:?}", values[index])))?;
            }
        }
        Ok(())
    }

    fn in_f32(
        &self,
        channel: Option<usize>,
        (data, from): (&[u8], DType),
        (out, to): (&mut [u8], DType),
    ) {
        if to == DType::F16 {
            let size = from.size().unwrap_or(1);
            let step = (8 * BLOCK).next_multiple_of(self.scales.len());
            let mut scratch = vec![0; 4 * step.min(data.len() / size)];
            for (data, out) in data.chunks(step * size).zip(out.chunks_mut(step * 2)) {
                let floats = &mut scratch[..2 * out.len()];
                self.in_f32(channel, (data, from), (floats, DType::F32));
                to_f16(floats, out);
            }
            return;
        }
        #[cfg(target_arch = "x86_64")]
        if (from, to) == (DType::U8, DType::F32)
            && out.len() >= MIN_STREAMED_BYTES
            && (channel.is_none() || self.channels() == 1)
        {
            let done = self.stream(data, out);
            let (data, out) = (&data[done..], &mut out[4 * done..]);
            return self.in_cache(channel, (data, from), (out, to));
        }
        self.in_cache(channel, (data, from), (out, to));
    }

    /// Converts whole blocks of interleaved bytes to float32, and returns how many values that was.
    /// Its stores bypass the cache, which spares the CPU reading the memory that they overwrite.
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    fn stream(&self, data: &[u8], out: &mut [u8]) -> usize {
        use std::arch::x86_64::*;
        #[target_feature(enable = "avx2")]
        fn blocks(affine: &Affine, data: &[[u8; BLOCK]], out: &mut [[__m256; BLOCK / 8]]) {
            let (scales, shifts) =
                (affine.scales.as_chunks::<8>().0, affine.shifts.as_chunks::<8>().0);
            for (slots, bytes) in out.iter_mut().zip(data) {
                let values = slots.iter_mut().zip(bytes.as_chunks::<8>().0);
                for ((slot, bytes), (scale, shift)) in values.zip(scales.iter().zip(shifts)) {
                    let bytes = _mm_cvtsi64_si128(i64::from_le_bytes(*bytes));
                    let floats = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
                    let scaled = _mm256_mul_ps(floats, bytemuck::cast(*scale));
                    let result = _mm256_add_ps(scaled, bytemuck::cast(*shift));
                    // SAFETY: a slot is an aligned vector, and is next touched after the fence.
                    unsafe { _mm256_stream_ps(std::ptr::from_mut(slot).cast(), result) };
                }
            }
            _mm_sfence();
        }
        let done = data.len() / BLOCK * BLOCK;
        let Ok(out) = bytemuck::try_cast_slice_mut(&mut out[..4 * done]) else { return 0 };
        if self.scales.len() != BLOCK || !is_x86_feature_detected!("avx2") {
            return 0;
        }
        // SAFETY: the CPU has AVX2.
        unsafe { blocks(self, data.as_chunks().0, out) };
        done
    }

    fn in_cache(
        &self,
        channel: Option<usize>,
        (data, from): (&[u8], DType),
        (out, to): (&mut [u8], DType),
    ) {
        let (byte, float) = (|[value]: [u8; 1]| f32::from(value), f32::from_le_bytes);
        vectorized(
            #[inline(always)]
            || match (from, to) {
                (DType::U8, DType::F32) => self.map(channel, data, out, byte, f32::to_le_bytes),
                (DType::U8, _) => self.map(channel, data, out, byte, number::bf16_bytes),
                (_, DType::F32) => self.map(channel, data, out, float, f32::to_le_bytes),
                _ => self.map(channel, data, out, float, number::bf16_bytes),
            },
        );
    }

    /// The product is rounded before the sum, so CPUs with and without FMA agree.
    #[inline(always)]
    fn map<const N: usize, const M: usize>(
        &self,
        channel: Option<usize>,
        data: &[u8],
        out: &mut [u8],
        load: impl Fn([u8; N]) -> f32,
        store: impl Fn(f32) -> [u8; M],
    ) {
        let (data, out) = (data.as_chunks::<N>().0, out.as_chunks_mut::<M>().0);
        if let Some(channel) = channel {
            let (scale, shift) = (self.scales[channel], self.shifts[channel]);
            for (slot, value) in out.iter_mut().zip(data) {
                *slot = store(load(*value) * scale + shift);
            }
            return;
        }
        for (out, data) in out.chunks_mut(self.scales.len()).zip(data.chunks(self.scales.len())) {
            let constants = self.scales.iter().zip(&self.shifts);
            for ((slot, value), (scale, shift)) in out.iter_mut().zip(data).zip(constants) {
                *slot = store(load(*value) * scale + shift);
            }
        }
    }
}

/// Rounds float32 values to float16.
#[allow(unsafe_code)]
fn to_f16(floats: &[u8], out: &mut [u8]) {
    #[allow(unused_mut)]
    let mut done = 0;
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") {
        use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};
        #[target_feature(enable = "f16c")]
        fn eights(floats: &[[u8; 32]], out: &mut [[u8; 16]]) {
            for (slot, eight) in out.iter_mut().zip(floats) {
                *slot = bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
                    bytemuck::cast(*eight),
                ));
            }
        }
        // SAFETY: the CPU has F16C.
        unsafe { eights(floats.as_chunks().0, out.as_chunks_mut().0) };
        done = floats.len() / 32 * 8;
    }
    for (slot, float) in out.as_chunks_mut().0.iter_mut().zip(floats.as_chunks().0).skip(done) {
        *slot = f16::from_f32(f32::from_le_bytes(*float)).to_le_bytes();
    }
}

/// Turns interleaved channels into one plane for each. A value is `size` bytes.
pub(crate) fn to_planes(data: &[u8], channels: usize, size: usize, out: &mut [u8]) {
    #[inline(always)]
    fn three<const N: usize>(data: &[u8], out: &mut [u8]) {
        let pixels = data.as_chunks::<N>().0.as_chunks::<3>().0;
        let (first, rest) = out.as_chunks_mut::<N>().0.split_at_mut(pixels.len());
        let (second, third) = rest.split_at_mut(pixels.len());
        for (((pixel, first), second), third) in pixels.iter().zip(first).zip(second).zip(third) {
            [*first, *second, *third] = *pixel;
        }
    }
    fn any<const N: usize>(data: &[u8], channels: usize, out: &mut [u8]) {
        let (data, out) = (data.as_chunks::<N>().0, out.as_chunks_mut::<N>().0);
        for (channel, plane) in out.chunks_exact_mut(data.len() / channels).enumerate() {
            let pixels = data.chunks_exact(channels);
            plane.iter_mut().zip(pixels).for_each(|(slot, pixel)| *slot = pixel[channel]);
        }
    }
    match (channels, size) {
        _ if channels == 1 || data.is_empty() => out.copy_from_slice(data),
        (3, 1) => vectorized(
            #[inline(always)]
            || three::<1>(data, out),
        ),
        (3, 4) => three::<4>(data, out),
        (_, 1) => any::<1>(data, channels, out),
        (_, 2) => any::<2>(data, channels, out),
        (_, 4) => any::<4>(data, channels, out),
        _ => any::<8>(data, channels, out),
    }
}

/// Runs `work`, compiled for AVX2 if the CPU has it. It and what it calls must be inlined.
#[inline(always)]
#[allow(unsafe_code)]
fn vectorized(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { with_avx2(work) };
    }
    work();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn a_result_that_bypasses_the_cache_has_the_same_bits() {
        // Both sizes are multiples of the channels, but only the first is of a block.
        let (period, len) = (251 * BLOCK, MIN_STREAMED_BYTES / 4 / BLOCK * BLOCK + BLOCK + 3);
        let row: Vec<u8> = (0..period).map(|index| (index % 251) as u8).collect();
        let data = &row.repeat(len.div_ceil(period))[..len];
        for pairs in [vec![(0.017, -2.1), (0.3, 0.7), (-1.1, 0.0)], vec![(-1.0 / 255.0, -0.0)]] {
            let affine = Affine::new(pairs);
            let convert = |data: &[u8]| {
                let mut out = forebay_columns::Buffer::stale(4 * data.len());
                affine.apply(None, (data, DType::U8), (&mut out, DType::F32)).unwrap();
                out
            };
            let expected = convert(&row);
            assert!(convert(data).chunks(expected.len()).all(|found| expected.starts_with(found)));
        }
    }

    #[test]
    fn float16_rounds_as_portable_code_does() {
        // Every sign, exponent and kept digit, at and above a tie, in a count with a remainder.
        let floats: Vec<u32> =
            (1..1 << 20).map(|top| top << 12 | u32::from(top % 3 == 0)).collect();
        let mut out = vec![0; 2 * floats.len()];
        to_f16(bytemuck::cast_slice(&floats), &mut out);
        for (bits, found) in floats.into_iter().zip(out.as_chunks().0) {
            assert_eq!(*found, f16::from_f32_const(f32::from_bits(bits)).to_le_bytes(), "{bits:x}");
        }
    }
}
