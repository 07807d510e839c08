//! Values written in a pipeline: defaults, fillers and replacements for missing values.

use forebay_plan::{DType, Error, Result};
use toml::Value;

use crate::convert::number;

/// One value as a column of `dtype` stores it. Bytes that are not UTF-8 are `{ hex = ".." }`.
pub(crate) fn encode(value: &Value, dtype: DType) -> Result<Vec<u8>> {
    let mut out = vec![0; dtype.size().unwrap_or(0)];
    let encoded = match (value, dtype) {
        (Value::String(text), DType::Bytes | DType::Str) => Some(text.clone().into_bytes()),
        (Value::Table(table), DType::Bytes) if table.len() == 1 => {
            table.get("hex").and_then(Value::as_str).and_then(from_hex)
        }
        (_, DType::Bytes | DType::Str) => None,
        (&Value::Boolean(flag), _) => {
            number::store_floats(&[flag.into()], dtype, &mut out).ok().map(|()| out)
        }
        (&Value::Integer(int), _) if dtype.is_float() => {
            number::store_floats(&[int as f64], dtype, &mut out).ok().map(|()| out)
        }
        (&Value::Integer(int), _) if dtype != DType::Bool || matches!(int, 0 | 1) => {
            number::store_ints(&[int.into()], dtype, &mut out).ok().map(|()| out)
        }
        (&Value::Float(float), _) if dtype.is_float() || float.fract() == 0.0 => {
            number::store_floats(&[float], dtype, &mut out).ok().map(|()| out)
        }
        _ => None,
    };
    encoded.ok_or_else(|| Error::pipeline(format!("{value} is not a value of type {dtype}")))
}

/// A value, or the values of lists nested to any depth.
pub(crate) fn encode_all(value: &Value, dtype: DType) -> Result<Vec<Vec<u8>>> {
    match value {
        Value::Array(items) => {
            let lists = items.iter().map(|item| encode_all(item, dtype));
            Ok(lists.collect::<Result<Vec<_>>>()?.concat())
        }
        _ => Ok(vec![encode(value, dtype)?]),
    }
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect()
}
