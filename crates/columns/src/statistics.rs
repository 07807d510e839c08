//! What a file tells about a field's values without their being read.

use forebay_plan::DType;

/// What is certain about one scalar field in a run of rows, and so in any part of that run.
#[derive(Clone, Debug, PartialEq)]
pub struct Statistics {
    /// The type in which the field is delivered.
    pub dtype: DType,
    /// The number of rows.
    pub rows: u64,
    /// How many values are missing or NaN, if that is known.
    pub nulls: Option<u64>,
    /// Limits on all other values, if any are known.
    pub bounds: Option<Bounds>,
}

/// No value is less than the first of these or greater than the second. Neither need occur.
#[derive(Clone, Debug, PartialEq)]
pub enum Bounds {
    /// For integers, and for booleans as 0 and 1.
    Integers(i128, i128),
    /// For floats of any width. Neither is NaN.
    Floats(f64, f64),
    /// For strings and bytes, which are ordered byte by byte.
    Bytes(Vec<u8>, Vec<u8>),
}
