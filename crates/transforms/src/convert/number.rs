//! Loading and storing numbers of any dtype, a block at a time.

use forebay_plan::DType;
use half::{bf16, f16};

/// Expands `$body` with `$int` as the Rust type of an integer or boolean dtype.
macro_rules! with_int {
    ($dtype:expr, $int:ident => $body:expr) => {
        with_int!($dtype, $int => $body; Bool u8, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64)
    };
    ($dtype:expr, $int:ident => $body:expr; $($name:ident $type:ty),*) => {
        match $dtype {
            $(DType::$name => { type $int = $type; $body })*
            other => unreachable!("{other} is not an integer type"),
        }
    };
}

/// The least and the greatest value of an integer or boolean dtype.
fn int_range(dtype: DType) -> (i128, i128) {
    match dtype {
        DType::Bool => (0, 1),
        _ => with_int!(dtype, Int => (Int::MIN.into(), Int::MAX.into())),
    }
}

/// Whether one integer or boolean dtype has every value of another.
pub(crate) fn int_holds(wide: DType, narrow: DType) -> bool {
    let (wide, narrow) = (int_range(wide), int_range(narrow));
    wide.0 <= narrow.0 && narrow.1 <= wide.1
}

fn load<T, const N: usize>(bytes: &[u8], out: &mut [T], read: impl Fn([u8; N]) -> T) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(slot, value)| *slot = read(*value));
}

fn store<T: Copy, const N: usize>(values: &[T], out: &mut [u8], write: impl Fn(T) -> [u8; N]) {
    out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(slot, value)| *slot = write(*value));
}

pub(crate) fn load_ints(bytes: &[u8], dtype: DType, out: &mut [i128]) {
    with_int!(dtype, Int => load(bytes, out, |value| Int::from_le_bytes(value).into()));
}

pub(crate) fn load_floats(bytes: &[u8], dtype: DType, out: &mut [f64]) {
    match dtype {
        DType::F16 => load(bytes, out, |value| f16::from_le_bytes(value).to_f64()),
        DType::BF16 => load(bytes, out, |value| bf16::from_le_bytes(value).to_f64()),
        DType::F32 => load(bytes, out, |value| f32::from_le_bytes(value).into()),
        DType::F64 => load(bytes, out, f64::from_le_bytes),
        _ => with_int!(dtype, Int => load(bytes, out, |value| Int::from_le_bytes(value) as f64)),
    }
}

/// Stores integers as an integer or boolean dtype, or gives the index of one that does not fit.
pub(crate) fn store_ints(values: &[i128], dtype: DType, out: &mut [u8]) -> Result<(), usize> {
    if dtype == DType::Bool {
        store(values, out, |value| [u8::from(value != 0)]);
        return Ok(());
    }
    let (least, most) = int_range(dtype);
    with_int!(dtype, Int => store(values, out, |value| (value as Int).to_le_bytes()));
    values.iter().position(|value| !(least..=most).contains(value)).map_or(Ok(()), Err)
}

/// Stores floats, cut towards zero for an integer dtype, or gives the index of one that does not fit.
pub(crate) fn store_floats(values: &[f64], dtype: DType, out: &mut [u8]) -> Result<(), usize> {
    match dtype {
        DType::Bool => store(values, out, |value| [u8::from(value != 0.0)]),
        DType::F16 => store(values, out, |value| f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => store(values, out, |value| bf16_bytes(value as f32)),
        DType::F32 => store(values, out, |value| (value as f32).to_le_bytes()),
        DType::F64 => store(values, out, f64::to_le_bytes),
        _ => {
            let (least, most) = int_range(dtype);
            let (least, end) = (least as f64, (most + 1) as f64);
            with_int!(dtype, Int => store(values, out, |value| (value as Int).to_le_bytes()));
            let fits = |value: f64| (value >= least || value > least - 1.0) && value < end;
            return values.iter().position(|&value| !fits(value)).map_or(Ok(()), Err);
        }
    }
    Ok(())
}

/// Rounds to the nearest bfloat16. Unlike `half`'s conversion, this one vectorises.
#[inline(always)]
pub(crate) fn bf16_bytes(value: f32) -> [u8; 2] {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (((if value.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bfloat16_rounds_as_half_does() {
        // Every sign, exponent and kept digit, with the dropped digits at and around a tie.
        let around = |top: u32| [0, 1, 0x7fff].map(|low| f32::from_bits(top << 15 | low));
        for value in (0..1 << 17).flat_map(around) {
            assert_eq!(bf16_bytes(value), bf16::from_f32(value).to_le_bytes(), "{value}");
        }
    }
}
