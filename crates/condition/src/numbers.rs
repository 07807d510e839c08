//! The rules for single numbers. An integer is an `i128`, which holds every int64 and uint64, and a
//! float is an `f64`, in which NaN stands for NULL.

use std::cmp::Ordering;

use forebay_plan::DType;
use half::{bf16, f16};

use crate::scalar::Arithmetic;

/// An integer result does not fit 128 bits.
pub(crate) struct Overflow;

/// The nearest float.
#[inline]
pub(crate) fn to_float(integer: i128) -> f64 {
    // The CPU converts 64 bits itself.
    match i64::try_from(integer) {
        Ok(narrow) => narrow as f64,
        Err(_) => wide_to_float(integer),
    }
}

#[cold]
#[inline(never)]
fn wide_to_float(integer: i128) -> f64 {
    integer as f64
}

/// The float that equals `integer`, if there is one.
pub(crate) fn exact_float(integer: i128) -> Option<f64> {
    let float = to_float(integer);
    (compare_exactly(integer, float) == Some(Ordering::Equal)).then_some(float)
}

/// The order of an integer and a float, with neither rounded.
#[inline]
pub(crate) fn compare_exactly(integer: i128, float: f64) -> Option<Ordering> {
    Some(match to_float(integer).partial_cmp(&float)? {
        // The greatest integer rounds up to 2^127.
        Ordering::Equal if float == i128::MAX as f64 => Ordering::Less,
        Ordering::Equal => integer.cmp(&(float as i128)),
        unequal => unequal,
    })
}

/// A literal as a field of `dtype` would hold it, so that a float32 0.1 equals `0.1`. One that is
/// too large or too small for the dtype stays as it is.
pub(crate) fn round_literal(literal: f64, dtype: DType) -> f64 {
    let rounded = match dtype {
        // The other conversion depends on the CPU.
        DType::F16 => f16::from_f64_const(literal).to_f64_const(),
        DType::BF16 => bf16::from_f64(literal).to_f64(),
        DType::F32 => f64::from(literal as f32),
        _ => literal,
    };
    if rounded.is_infinite() || rounded == 0.0 { literal } else { rounded }
}

/// Any arithmetic but division, whose result is a float. `None` is NULL.
#[inline]
pub(crate) fn integer_arithmetic(
    arithmetic: Arithmetic,
    left: i128,
    right: i128,
) -> Result<Option<i128>, Overflow> {
    let result = match arithmetic {
        Arithmetic::Add => left.checked_add(right),
        Arithmetic::Subtract => left.checked_sub(right),
        Arithmetic::Multiply => left.checked_mul(right),
        Arithmetic::Remainder => return Ok(left.checked_rem(right)),
        Arithmetic::Divide => unreachable!("integers are divided as floats"),
    };
    // Without the least integer, every result can be negated.
    result.filter(|&result| result != i128::MIN).map(Some).ok_or(Overflow)
}

#[inline]
pub(crate) fn float_arithmetic(arithmetic: Arithmetic, left: f64, right: f64) -> f64 {
    match arithmetic {
        Arithmetic::Add => left + right,
        Arithmetic::Subtract => left - right,
        Arithmetic::Multiply => left * right,
        Arithmetic::Divide if right == 0.0 => f64::NAN,
        Arithmetic::Divide => left / right,
        Arithmetic::Remainder => left % right,
    }
}
