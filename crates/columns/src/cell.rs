//! One field of one record, whatever kind of column holds it.

#![allow(missing_docs)]

use std::{fmt, ops::Range};

use forebay_plan::DType;

use crate::{Column, Values, Views};

/// One field of one record.
pub enum Cell<'a> {
    Missing,
    Numbers(Numbers<'a>),
    /// These rows of the views: one value, or the items of a list.
    Strings(&'a Views, Range<usize>),
}

/// An array, or a scalar if it has no dimensions.
pub struct Numbers<'a> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Little-endian, and not aligned.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl<'a> Cell<'a> {
    pub fn of(column: &'a Column, row: usize) -> Self {
        let dtype = column.dtype();
        match &column.values {
            // A missing float is NaN already.
            _ if column.is_null(row) && !dtype.is_float() => Self::Missing,
            Values::Strings(strings) => Self::Strings(&strings.views, row..row + 1),
            Values::Ragged(ragged) => {
                let items = ragged.offsets[row] as usize..ragged.offsets[row + 1] as usize;
                match &ragged.items.values {
                    Values::Strings(strings) => Self::Strings(&strings.views, items),
                    Values::Dense(dense) => {
                        let shape = [&[items.len()], &dense.shape[1..]].concat();
                        let size = dense.row_bytes();
                        let bytes = &dense.data[items.start * size..items.end * size];
                        Self::Numbers(Numbers { dtype, shape, bytes })
                    }
                    _ => unreachable!("a list holds dense numbers or strings"),
                }
            }
            Values::Dense(_) | Values::Arrays(_) => {
                let (bytes, shape) = column.array(row).expect("these hold arrays");
                Self::Numbers(Numbers { dtype, shape: shape.to_vec(), bytes })
            }
        }
    }

    /// Whether an integer or a boolean is missing inside a list, where zero stands in for it.
    pub fn has_gap(column: &Column, row: usize) -> bool {
        let Values::Ragged(ragged) = &column.values else { return false };
        let (dtype, mut items) = (column.dtype(), ragged.offsets[row]..ragged.offsets[row + 1]);
        let is_whole = dtype.size().is_some() && !dtype.is_float();
        is_whole && items.any(|item| ragged.items.is_null(item as usize))
    }
}

impl Numbers<'_> {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Number> {
        let (dtype, size) = (self.dtype, self.dtype.size().unwrap_or(1));
        self.bytes.chunks_exact(size).map(move |bytes| {
            let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let spare = 64 - 8 * size;
            match dtype {
                DType::F16 => Number::Float(half::f16::from_bits(bits as u16).into()),
                DType::BF16 => Number::Float(half::bf16::from_bits(bits as u16).into()),
                DType::F32 => Number::Float(f32::from_bits(bits as u32).into()),
                DType::F64 => Number::Float(f64::from_bits(bits)),
                DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                    Number::Int((((bits << spare) as i64) >> spare).into())
                }
                _ => Number::Int(bits.into()),
            }
        })
    }
}

impl Number {
    pub fn float(self) -> f64 {
        match self {
            Self::Int(number) => number as f64,
            Self::Float(number) => number,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Int(number) => write!(f, "{number}"),
            // Widening a float32 adds digits that were never there.
            Self::Float(wide) if f64::from(wide as f32) == wide => write!(f, "{:?}", wide as f32),
            Self::Float(number) => write!(f, "{number:?}"),
        }
    }
}
