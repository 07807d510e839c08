//! The values of an expression for a run of rows, and the operations on two of them.

use std::{borrow::Cow, cmp::Ordering};

use forebay_plan::DType;

use crate::{
    numbers::{
        compare_exactly, exact_float, float_arithmetic, integer_arithmetic, round_literal, to_float,
    },
    tree::{Arithmetic, Comparison, Literal},
};

/// True, false or NULL.
pub(crate) type Truth = Option<bool>;
/// A string, bytes or NULL.
pub(crate) type Text<'a> = Option<Cow<'a, [u8]>>;

/// A value for each row, or a single value that stands for all rows.
#[derive(Clone, Debug)]
pub(crate) enum Vector<'a> {
    /// NULL of no particular type.
    Null,
    Booleans(Vec<Truth>),
    Integers(Vec<Option<i128>>),
    Floats {
        /// NaN is NULL.
        values: Vec<f64>,
        /// Their precision. A literal has none, and takes that of the other operand.
        dtype: Option<DType>,
    },
    Strings {
        values: Vec<Text<'a>>,
        /// Whether they are strings rather than bytes.
        is_utf8: bool,
    },
}

/// Combines two operands row by row. Either may be a single value.
#[inline]
pub(crate) fn zip<A, B, C>(left: &[A], right: &[B], mut f: impl FnMut(&A, &B) -> C) -> Vec<C> {
    match (left, right) {
        (_, [right]) => left.iter().map(|left| f(left, right)).collect(),
        ([left], _) => right.iter().map(|right| f(left, right)).collect(),
        _ => left.iter().zip(right).map(|(left, right)| f(left, right)).collect(),
    }
}

#[inline]
pub(crate) fn and(left: Truth, right: Truth) -> Truth {
    if left == Some(false) || right == Some(false) { Some(false) } else { left.and(right) }
}

#[inline]
pub(crate) fn or(left: Truth, right: Truth) -> Truth {
    if left == Some(true) || right == Some(true) { Some(true) } else { left.and(right) }
}

impl<'a> Vector<'a> {
    pub fn of_literal(literal: &'a Literal) -> Self {
        match literal {
            Literal::Null => Self::Null,
            Literal::Boolean(value) => Self::Booleans(vec![Some(*value)]),
            Literal::Integer(value) => Self::Integers(vec![Some(*value)]),
            Literal::Float(value) => Self::Floats { values: vec![*value], dtype: None },
            Literal::String(text) => {
                Self::Strings { values: vec![Some(text.as_bytes().into())], is_utf8: true }
            }
        }
    }

    /// The value of one row.
    pub fn row(&self, row: usize) -> Self {
        fn pick<T: Clone>(values: &[T], row: usize) -> Vec<T> {
            vec![values[if values.len() == 1 { 0 } else { row }].clone()]
        }
        match self {
            Self::Null => Self::Null,
            Self::Booleans(values) => Self::Booleans(pick(values, row)),
            Self::Integers(values) => Self::Integers(pick(values, row)),
            Self::Floats { values, dtype } => {
                Self::Floats { values: pick(values, row), dtype: *dtype }
            }
            Self::Strings { values, is_utf8 } => {
                Self::Strings { values: pick(values, row), is_utf8: *is_utf8 }
            }
        }
    }

    /// The values of a vector that passed the type check as booleans, and so is that or NULL.
    pub fn into_booleans(self) -> Vec<Truth> {
        match self {
            Self::Booleans(values) => values,
            _ => vec![None],
        }
    }

    /// Likewise for strings, with whether they are UTF-8.
    pub fn into_strings(self) -> (Vec<Text<'a>>, bool) {
        match self {
            Self::Strings { values, is_utf8 } => (values, is_utf8),
            _ => (vec![None], true),
        }
    }

    /// Likewise for numbers, as floats that are to meet others of `dtype`.
    fn floats(&self, dtype: Option<DType>) -> Cow<'_, [f64]> {
        match (self, dtype) {
            (Self::Floats { values, dtype: None }, Some(dtype)) => {
                values.iter().map(|&literal| round_literal(literal, dtype)).collect()
            }
            (Self::Floats { values, .. }, _) => values.into(),
            (Self::Integers(values), _) => {
                values.iter().map(|value| value.map_or(f64::NAN, to_float)).collect()
            }
            _ => vec![f64::NAN].into(),
        }
    }

    fn float_dtype(&self) -> Option<DType> {
        match self {
            Self::Floats { dtype, .. } => *dtype,
            _ => None,
        }
    }

    pub fn is_null(&self) -> Vec<Truth> {
        match self {
            Self::Null => vec![Some(true)],
            Self::Booleans(values) => values.iter().map(|value| Some(value.is_none())).collect(),
            Self::Integers(values) => values.iter().map(|value| Some(value.is_none())).collect(),
            Self::Floats { values, .. } => values.iter().map(|v| Some(v.is_nan())).collect(),
            Self::Strings { values, .. } => values.iter().map(|v| Some(v.is_none())).collect(),
        }
    }

    /// Changes each number, and keeps the type.
    pub fn map_numbers(
        mut self,
        integer: impl Fn(i128) -> i128,
        float: impl Fn(f64) -> f64,
    ) -> Self {
        match &mut self {
            Self::Integers(values) => values.iter_mut().for_each(|v| *v = v.map(&integer)),
            Self::Floats { values, .. } => values.iter_mut().for_each(|v| *v = float(*v)),
            _ => {}
        }
        self
    }

    pub fn compare(&self, comparison: Comparison, other: &Self) -> Vec<Truth> {
        let holds = |ordering: Ordering| comparison.holds(ordering);
        let as_integers = |values: &[Truth]| {
            Self::Integers(values.iter().map(|value| value.map(i128::from)).collect())
        };
        match (self, other) {
            (Self::Booleans(left), _) => as_integers(left).compare(comparison, other),
            (_, Self::Booleans(right)) => self.compare(comparison, &as_integers(right)),
            (Self::Integers(left), Self::Integers(right)) => {
                zip(left, right, |left, right| Some(holds(left.as_ref()?.cmp(right.as_ref()?))))
            }
            (Self::Floats { .. }, Self::Floats { .. }) => {
                let (left, right) =
                    (self.floats(other.float_dtype()), other.floats(self.float_dtype()));
                zip(&left, &right, |left, right| left.partial_cmp(right).map(holds))
            }
            (Self::Integers(left), Self::Floats { values: right, .. }) => {
                compare_mixed(left, right, holds)
            }
            (Self::Floats { values: left, .. }, Self::Integers(right)) => {
                compare_mixed(right, left, |ordering| holds(ordering.reverse()))
            }
            (Self::Strings { values: left, .. }, Self::Strings { values: right, .. }) => {
                zip(left, right, |left, right| Some(holds(left.as_ref()?.cmp(right.as_ref()?))))
            }
            _ => vec![None],
        }
    }

    /// The error is the first row in which an integer overflows.
    pub fn arithmetic(&self, arithmetic: Arithmetic, other: &Self) -> Result<Self, usize> {
        match (self, other) {
            (Self::Null, _) | (_, Self::Null) => Ok(Self::Null),
            (Self::Integers(left), Self::Integers(right)) if arithmetic != Arithmetic::Divide => {
                let (mut rows, mut overflow) = (0, None);
                let results = zip(left, right, |&left, &right| {
                    rows += 1;
                    integer_arithmetic(arithmetic, left?, right?).unwrap_or_else(|_| {
                        overflow.get_or_insert(rows - 1);
                        None
                    })
                });
                overflow.map_or(Ok(Self::Integers(results)), Err)
            }
            _ => {
                let dtypes = [self.float_dtype(), other.float_dtype()];
                let is_wide = dtypes == [None, None] || dtypes.contains(&Some(DType::F64));
                let dtype = Some(if is_wide { DType::F64 } else { DType::F32 });
                let values = zip(&self.floats(dtype), &other.floats(dtype), |&left, &right| {
                    let result = float_arithmetic(arithmetic, left, right);
                    if is_wide { result } else { f64::from(result as f32) }
                });
                Ok(Self::Floats { values, dtype })
            }
        }
    }

    /// These values, with those of `other` in place of NULL.
    pub fn coalesce(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, only) | (only, Self::Null) => only,
            (Self::Booleans(left), Self::Booleans(right)) => {
                Self::Booleans(zip(&left, &right, |left, right| left.or(*right)))
            }
            (Self::Integers(left), Self::Integers(right)) => {
                Self::Integers(zip(&left, &right, |left, right| left.or(*right)))
            }
            (Self::Strings { values: left, is_utf8 }, other) => {
                let (right, is_right_utf8) = other.into_strings();
                let values = zip(&left, &right, |left, right| left.clone().or(right.clone()));
                Self::Strings { values, is_utf8: is_utf8 && is_right_utf8 }
            }
            (left, right) => {
                let dtype = match (left.float_dtype(), right.float_dtype()) {
                    (Some(left), Some(right)) if left == right => Some(left),
                    (Some(only), None) | (None, Some(only)) => Some(only),
                    _ => Some(DType::F64),
                };
                let first = |left: &f64, right: &f64| if left.is_nan() { *right } else { *left };
                Self::Floats {
                    values: zip(&left.floats(dtype), &right.floats(dtype), first),
                    dtype,
                }
            }
        }
    }
}

fn compare_mixed(
    integers: &[Option<i128>],
    floats: &[f64],
    holds: impl Fn(Ordering) -> bool,
) -> Vec<Truth> {
    // `score >= 3` is common, and needs only floats.
    if let [Some(integer)] = integers
        && let Some(exact) = exact_float(*integer)
    {
        return floats.iter().map(|float| exact.partial_cmp(float).map(&holds)).collect();
    }
    zip(integers, floats, |&integer, &float| compare_exactly(integer?, float).map(&holds))
}
