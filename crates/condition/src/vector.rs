//! The values of an expression for a run of rows, and the operations on two of them.

use std::borrow::Cow;

use forebay_plan::DType;

use crate::{
    numbers::{
        compare_exactly, exact_float, float_arithmetic, integer_arithmetic, round_literal, to_float,
    },
    scalar::{Arithmetic, Comparison, Literal},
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
pub(crate) fn zip<'a, A, B, C>(
    left: &'a [A],
    right: &'a [B],
    mut f: impl FnMut(&'a A, &'a B) -> C,
) -> Vec<C> {
    match (left, right) {
        (_, [right]) => left.iter().map(|left| f(left, right)).collect(),
        ([left], _) => right.iter().map(|right| f(left, right)).collect(),
        _ => left.iter().zip(right).map(|(left, right)| f(left, right)).collect(),
    }
}

/// The truths from the least to the greatest. `AND` gives the lesser of two, and `OR` the greater.
/// Looking them up spares branches, which real data would make unpredictable.
const TRUTHS: [Truth; 3] = [Some(false), None, Some(true)];

#[inline]
fn rank(truth: Truth) -> usize {
    usize::from(truth != Some(false)) + usize::from(truth == Some(true))
}

#[inline]
pub(crate) fn and(left: Truth, right: Truth) -> Truth {
    TRUTHS[rank(left).min(rank(right))]
}

#[inline]
pub(crate) fn or(left: Truth, right: Truth) -> Truth {
    TRUTHS[rank(left).max(rank(right))]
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
        let as_integers = |values: &[Truth]| {
            Self::Integers(values.iter().map(|value| value.map(i128::from)).collect())
        };
        match (self, other) {
            (Self::Booleans(left), _) => as_integers(left).compare(comparison, other),
            (_, Self::Booleans(right)) => self.compare(comparison, &as_integers(right)),
            (Self::Integers(left), Self::Integers(right)) => {
                compare_by(left, comparison, right, |value| (value.unwrap_or(0), value.is_some()))
            }
            (Self::Floats { .. }, Self::Floats { .. }) => {
                let left = self.floats(other.float_dtype());
                compare_floats(&left, comparison, &other.floats(self.float_dtype()))
            }
            (Self::Integers(_), Self::Floats { .. }) => other.compare(comparison.swapped(), self),
            (Self::Floats { values: left, .. }, Self::Integers(right)) => {
                // `score >= 3` is common, and needs only floats.
                if let [Some(integer)] = right[..]
                    && let Some(exact) = exact_float(integer)
                {
                    return compare_floats(left, comparison, &[exact]);
                }
                zip(left, right, |&left, &right| {
                    Some(comparison.holds(compare_exactly(right?, left)?.reverse()))
                })
            }
            (Self::Strings { values: left, .. }, Self::Strings { values: right, .. }) => {
                compare_by(left, comparison, right, |value| {
                    (value.as_deref().unwrap_or_default(), value.is_some())
                })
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

fn compare_floats(left: &[f64], comparison: Comparison, right: &[f64]) -> Vec<Truth> {
    compare_by(left, comparison, right, |value| (*value, !value.is_nan()))
}

/// Compares the values that `read` gives, each with whether it is present rather than NULL.
/// Each comparison gets a loop of its own, without branches.
fn compare_by<'a, T, V: PartialOrd>(
    left: &'a [T],
    comparison: Comparison,
    right: &'a [T],
    read: impl Fn(&'a T) -> (V, bool),
) -> Vec<Truth> {
    macro_rules! each {
        ($operator:tt) => {
            zip(left, right, |left, right| {
                let ((left, has_left), (right, has_right)) = (read(left), read(right));
                (has_left & has_right).then_some(left $operator right)
            })
        };
    }
    match comparison {
        Comparison::Equal => each!(==),
        Comparison::NotEqual => each!(!=),
        Comparison::Less => each!(<),
        Comparison::LessOrEqual => each!(<=),
        Comparison::Greater => each!(>),
        Comparison::GreaterOrEqual => each!(>=),
    }
}
