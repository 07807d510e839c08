//! The literals of an `IN` list, sorted for binary search.

use std::cmp::Ordering;

use forebay_plan::DType;

use crate::{
    numbers::{compare_exactly, exact_float, round_literal},
    scalar::{Literal, Scalar},
    vector::{Truth, Vector},
};

const FLOAT_DTYPES: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

/// Each list holds the values of one type that equal a literal.
#[derive(Debug, Default)]
pub(crate) struct Set {
    integers: Vec<i128>,
    /// For each of [`FLOAT_DTYPES`].
    floats: [Vec<f64>; 4],
    strings: Vec<Vec<u8>>,
    has_null: bool,
}

impl Set {
    pub fn new(literals: Vec<Literal>) -> Self {
        let mut set = Self::default();
        for literal in literals {
            match literal {
                Literal::Null => set.has_null = true,
                Literal::Boolean(value) => set.add_integer(value.into()),
                Literal::Integer(integer) => set.add_integer(integer),
                Literal::Float(float) => set.add_float(float),
                Literal::String(text) => set.strings.push(text.into_bytes()),
            }
        }
        set.integers.sort_unstable();
        set.strings.sort_unstable();
        for floats in &mut set.floats {
            floats.sort_unstable_by(f64::total_cmp);
        }
        set
    }

    fn add_integer(&mut self, integer: i128) {
        self.integers.push(integer);
        for floats in &mut self.floats {
            floats.extend(exact_float(integer));
        }
    }

    fn add_float(&mut self, float: f64) {
        if compare_exactly(float as i128, float) == Some(Ordering::Equal) {
            self.integers.push(float as i128);
        }
        for (floats, dtype) in self.floats.iter_mut().zip(FLOAT_DTYPES) {
            floats.push(round_literal(float, dtype));
        }
    }

    /// The types of its literals, with booleans as numbers.
    pub fn types(&self) -> Vec<Scalar> {
        let mut types = Vec::new();
        if !self.integers.is_empty() || !self.floats(None).is_empty() {
            types.push(Scalar::Number);
        }
        if !self.strings.is_empty() {
            types.push(Scalar::String);
        }
        types
    }

    /// What `IN` gives for a value that is not in the list.
    pub fn when_absent(&self) -> Truth {
        if self.has_null { None } else { Some(false) }
    }

    /// Whether each value is in the list.
    pub fn contains(&self, values: &Vector) -> Vec<Truth> {
        let truth = |is_found: bool| if is_found { Some(true) } else { self.when_absent() };
        let integer = |value: i128| truth(self.integers.binary_search(&value).is_ok());
        match values {
            Vector::Null => vec![None],
            Vector::Booleans(values) => values.iter().map(|&v| integer(v?.into())).collect(),
            Vector::Integers(values) => values.iter().map(|&value| integer(value?)).collect(),
            Vector::Floats { values, dtype } => {
                let floats = self.floats(*dtype);
                let float = |value: &f64| truth(has_between(floats, value, value));
                values
                    .iter()
                    .map(|value| if value.is_nan() { None } else { float(value) })
                    .collect()
            }
            Vector::Strings { values, .. } => {
                let string = |value: &[u8]| {
                    truth(self.strings.binary_search_by(|item| item[..].cmp(value)).is_ok())
                };
                values.iter().map(|value| string(value.as_deref()?)).collect()
            }
        }
    }

    /// Whether any value from `least` to `greatest` may be in the list.
    pub fn may_overlap(&self, least: &Vector, greatest: &Vector) -> bool {
        match (least, greatest) {
            (Vector::Integers(least), Vector::Integers(greatest)) => {
                let bounds = least[0].zip(greatest[0]);
                bounds.is_none_or(|(low, high)| has_between(&self.integers, &low, &high))
            }
            (Vector::Floats { values: least, dtype }, Vector::Floats { values: greatest, .. }) => {
                has_between(self.floats(*dtype), &least[0], &greatest[0])
            }
            (Vector::Strings { values: least, .. }, Vector::Strings { values: greatest, .. }) => {
                let bounds = least[0].as_deref().zip(greatest[0].as_deref());
                bounds.is_none_or(|(low, high)| {
                    has_between(&self.strings, &low.to_vec(), &high.to_vec())
                })
            }
            _ => true,
        }
    }

    fn floats(&self, dtype: Option<DType>) -> &[f64] {
        let index = FLOAT_DTYPES.iter().position(|&known| Some(known) == dtype);
        &self.floats[index.unwrap_or(FLOAT_DTYPES.len() - 1)]
    }
}

fn has_between<T: PartialOrd>(sorted: &[T], low: &T, high: &T) -> bool {
    sorted.get(sorted.partition_point(|item| item < low)).is_some_and(|item| item <= high)
}
