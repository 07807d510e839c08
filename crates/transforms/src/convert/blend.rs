//! A weighted mean of two arrays.

use forebay_plan::DType;

use super::number;

/// Writes `weight * own + (1 - weight) * other`. The dtype is a float's, or uint8, which is rounded.
pub(crate) fn blend(own: &[u8], other: &[u8], weight: f64, dtype: DType, out: &mut [u8]) {
    match dtype {
        DType::U8 => {
            // Fixed point keeps this to 16-bit vectors. The product counts halves of a level.
            let weight = (weight * 32_768.0).round().min(32_767.0) as i16;
            for ((out, &own), &other) in out.iter_mut().zip(own).zip(other) {
                let difference = (i16::from(own) - i16::from(other)) << 2;
                let halves = ((i32::from(difference) * i32::from(weight)) >> 16) as i16;
                *out = (i16::from(other) + ((halves + 1) >> 1)) as u8;
            }
        }
        DType::F32 => {
            let (weight, rest) = (weight as f32, (1.0 - weight) as f32);
            let pairs = own.as_chunks().0.iter().zip(other.as_chunks().0);
            for (out, (&own, &other)) in out.as_chunks_mut().0.iter_mut().zip(pairs) {
                let mean = weight * f32::from_le_bytes(own) + rest * f32::from_le_bytes(other);
                *out = mean.to_le_bytes();
            }
        }
        _ => {
            const BLOCK: usize = 256;
            let (mut means, mut others) = ([0.0; BLOCK], [0.0; BLOCK]);
            let len = BLOCK * dtype.size().unwrap_or(1);
            for ((out, own), other) in
                out.chunks_mut(len).zip(own.chunks(len)).zip(other.chunks(len))
            {
                number::load_floats(own, dtype, &mut means);
                number::load_floats(other, dtype, &mut others);
                for (mean, other) in means.iter_mut().zip(others) {
                    *mean = weight * *mean + (1.0 - weight) * other;
                }
                number::store_floats(&means, dtype, out).expect("any number goes into floats");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_rounded_to_the_nearest() {
        let (own, other): (Vec<_>, Vec<_>) =
            (0..=u16::MAX).map(|n| ((n >> 8) as u8, n as u8)).unzip();
        let mut out = vec![0; own.len()];
        for weight in [0.0, 1e-3, 0.3, 0.5, 0.999, 1.0] {
            blend(&own, &other, weight, DType::U8, &mut out);
            for ((&mean, &own), &other) in out.iter().zip(&own).zip(&other) {
                let exact = weight * f64::from(own) + (1.0 - weight) * f64::from(other);
                assert!((f64::from(mean) - exact).abs() < 0.51, "{weight} {own} {other}");
            }
        }
    }
}
