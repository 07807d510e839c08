//! Numbers of any dtype, and changing a column from one dtype to another.

use std::fmt;

use forebay_columns::{Buffer, Column, Dense, RowError, Shapes, Strings, Values, Views};
use forebay_plan::DType;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    /// The value in these little-endian bytes, which are as long as `dtype` says.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let spare = 64 - 8 * bytes.len();
        match dtype {
            DType::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Self::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits)),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                Self::Int(((bits << spare) as i64 >> spare).into())
            }
            _ => Self::Int(bits.into()),
        }
    }

    /// What stands for a missing value.
    pub fn placeholder(dtype: DType) -> Self {
        if dtype.is_float() { Self::Float(f64::NAN) } else { Self::Int(0) }
    }

    /// The number that `text` spells.
    #[inline]
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(int) = text.parse::<i64>() {
            return Some(Self::Int(int.into()));
        }
        let float: f64 = text.parse().ok()?;
        if float.abs() < 9e18 {
            Some(Self::Float(float))
        } else if let Ok(int) = text.parse() {
            Some(Self::Int(int))
        } else {
            // Text such as 12e3456 overflows, and is more likely an id. Only "inf" is infinite.
            let spelled = !text.bytes().any(|c| c.is_ascii_digit());
            (float.is_finite() || spelled).then_some(Self::Float(float))
        }
    }

    /// Appends the number as `dtype`. Floats round, but an integer dtype takes only exact values.
    #[inline]
    pub fn write(self, dtype: DType, out: &mut Buffer) -> Option<()> {
        let float = || match self {
            Self::Int(int) => i64::try_from(int).map_or_else(|_| int as f64, |int| int as f64),
            Self::Float(float) => float,
        };
        let int = || match self {
            Self::Int(int) => Some(int),
            Self::Float(float) => (float.fract() == 0.0).then_some(float as i128),
        };
        macro_rules! exact {
            ($type:ty) => {
                out.extend_from_slice(&<$type>::try_from(int()?).ok()?.to_le_bytes())
            };
        }
        match dtype {
            DType::F64 => out.extend_from_slice(&float().to_le_bytes()),
            DType::F32 => out.extend_from_slice(&(float() as f32).to_le_bytes()),
            DType::F16 => out.extend_from_slice(&f16::from_f64_const(float()).to_le_bytes()),
            DType::BF16 => out.extend_from_slice(&bf16::from_f64(float()).to_le_bytes()),
            DType::Bool => {
                out.extend_from_slice(&[int().filter(|int| (0..2).contains(int))? as u8])
            }
            DType::U8 => exact!(u8),
            DType::I8 => exact!(i8),
            DType::U16 => exact!(u16),
            DType::I16 => exact!(i16),
            DType::U32 => exact!(u32),
            DType::I32 => exact!(i32),
            DType::U64 => exact!(u64),
            DType::I64 => exact!(i64),
            DType::Bytes | DType::Str => return None,
        }
        Some(())
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(int) => int.fmt(f),
            Self::Float(float) => write!(f, "{float:?}"),
        }
    }
}

/// Appends `bytes` as numbers of another dtype. Returns the first that became a placeholder.
pub(crate) fn convert_bytes(
    bytes: &[u8],
    from: DType,
    to: DType,
    out: &mut Buffer,
) -> Option<Number> {
    let mut unfit = None;
    for number in bytes.chunks_exact(from.size()?).map(|bytes| Number::read(from, bytes)) {
        if number.write(to, out).is_none() {
            unfit.get_or_insert(number);
            Number::placeholder(to).write(to, out);
        }
    }
    unfit
}

/// Gives a column of numbers or strings the dtype that the schema has for it.
pub(crate) fn convert(column: &mut Column, name: &str, to: DType, faults: &mut Vec<RowError>) {
    let from = column.dtype();
    if from == to {
        return;
    }
    let (rows, nulls) = (column.rows(), column.nulls.as_deref());
    match &mut column.values {
        Values::Dense(dense) => {
            let (mut data, len) = (Buffer::default(), dense.row_bytes());
            for row in 0..rows {
                let bytes = &dense.data[row * len..][..len];
                if nulls.is_some_and(|nulls| nulls[row]) {
                    for _ in 0..dense.shape[1..].iter().product::<usize>() {
                        Number::placeholder(to).write(to, &mut data);
                    }
                } else if let Some(number) = convert_bytes(bytes, from, to, &mut data) {
                    let message = format!("field {name:?} holds {number}, which does not fit {to}");
                    faults.push(RowError::new(row, message));
                }
            }
            dense.dtype = to;
            dense.data = data;
        }
        Values::Strings(Strings { dtype, views }) => {
            *dtype = to;
            for row in 0..rows {
                if to == DType::Str && str::from_utf8(views.get(row)).is_err() {
                    faults.push(RowError::new(row, format!("field {name:?} is not UTF-8")));
                    views.views[row].len = 0;
                }
            }
        }
        Values::Ragged(ragged) => {
            let before = faults.len();
            convert(&mut ragged.items, name, to, faults);
            for fault in &mut faults[before..] {
                fault.row = ragged.offsets.partition_point(|&end| end <= fault.row as i64) - 1;
            }
        }
        Values::Arrays(_) => unreachable!("columns are converted before they are shared"),
    }
}

/// Turns long dense rows into views, which a gather shares instead of copying.
pub(crate) fn share_long_rows(column: &mut Column) {
    const MIN_SHARED: usize = 2048;
    if let Values::Dense(dense) = &mut column.values
        && (MIN_SHARED..u32::MAX as usize).contains(&dense.row_bytes())
    {
        let lens = std::iter::repeat_n(dense.row_bytes(), dense.shape[0]);
        let Dense { dtype, shape, data } = dense;
        let views = Views::packed(std::mem::take(data).freeze(), lens);
        let shapes = Shapes::Same(shape[1..].to_vec());
        column.values = Values::Arrays(forebay_columns::Arrays { dtype: *dtype, shapes, views });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_does_not_fit_is_a_fault() {
        let (mut column, mut faults) = (Dense::copy_of(&[-3.0f32, 0.5, 200.0]).into(), Vec::new());
        convert(&mut column, "x", DType::I8, &mut faults);
        assert_eq!(faults.iter().map(|fault| fault.row).collect::<Vec<_>>(), [1, 2]);
        convert(&mut column, "x", DType::F64, &mut faults);
        assert_eq!(column, Dense::copy_of(&[-3.0f64, 0.0, 0.0]).into());
    }
}
