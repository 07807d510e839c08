//! Running a condition on statistics instead of rows.
//!
//! Each part of the condition gives the results that it may have in some row. They may include
//! results that no row has, but never leave one out.

use std::cmp::Ordering;

use forebay_columns::{Bounds, Statistics};
use forebay_plan::DType;

use crate::{
    scalar::{Arithmetic, Comparison, Literal},
    set::Set,
    tree::{Function, Node, Operation},
    vector::{Truth, Vector, and, or},
};

/// Whether every row is kept or none is, if that is certain. `fields` follow the tree's.
pub(crate) fn decide(root: &Node, fields: &[Option<Statistics>]) -> Option<bool> {
    // An overflow is an error, which only reading the rows would find.
    integer_bits(root)?;
    let outcomes = outcomes(root, fields);
    if outcomes.may_be_true {
        (!outcomes.may_be_false && !outcomes.may_be_null).then_some(true)
    } else {
        Some(false)
    }
}

/// How many bits the size of a node's value takes at most, if it is an integer. `None` if any
/// arithmetic in it may overflow.
fn integer_bits(node: &Node) -> Option<u32> {
    let operands: Vec<u32> = node.operands.iter().map(integer_bits).collect::<Option<_>>()?;
    let widest = operands.iter().copied().max().unwrap_or(0);
    let bits = match &node.operation {
        Operation::Field { .. } | Operation::Call(Function::Length) => 64,
        Operation::Literal(Literal::Integer(value)) => 128 - value.unsigned_abs().leading_zeros(),
        Operation::Arithmetic(Arithmetic::Add | Arithmetic::Subtract) => widest + 1,
        Operation::Arithmetic(Arithmetic::Multiply) => operands.iter().sum(),
        _ => widest,
    };
    (bits < i128::BITS).then_some(bits)
}

/// The results that a condition may have.
#[derive(Clone, Copy, Default)]
struct Outcomes {
    may_be_true: bool,
    may_be_false: bool,
    may_be_null: bool,
}

impl Outcomes {
    const ANY: Self = Self { may_be_true: true, may_be_false: true, may_be_null: true };

    fn of(truths: impl IntoIterator<Item = Truth>) -> Self {
        let mut outcomes = Self::default();
        for truth in truths {
            match truth {
                Some(true) => outcomes.may_be_true = true,
                Some(false) => outcomes.may_be_false = true,
                None => outcomes.may_be_null = true,
            }
        }
        outcomes
    }

    fn truths(self) -> impl Iterator<Item = Truth> {
        let all = [
            (self.may_be_true, Some(true)),
            (self.may_be_false, Some(false)),
            (self.may_be_null, None),
        ];
        all.into_iter().filter_map(|(is_possible, truth)| is_possible.then_some(truth))
    }

    fn combine(self, other: Self, operator: fn(Truth, Truth) -> Truth) -> Self {
        Self::of(
            self.truths().flat_map(|left| other.truths().map(move |right| operator(left, right))),
        )
    }
}

/// The values that an expression may have.
struct Extent<'a> {
    may_be_null: bool,
    may_have_value: bool,
    /// The least and the greatest, each as a single value.
    bounds: Option<(Vector<'a>, Vector<'a>)>,
}

impl<'a> Extent<'a> {
    const ANY: Self = Self { may_be_null: true, may_have_value: true, bounds: None };

    fn of(node: &'a Node, fields: &'a [Option<Statistics>]) -> Self {
        match &node.operation {
            Operation::Field { index, .. } => {
                fields[*index].as_ref().map_or(Self::ANY, Self::of_field)
            }
            Operation::Literal(literal) => Self::of_literal(literal),
            _ => Self::ANY,
        }
    }

    fn of_literal(literal: &'a Literal) -> Self {
        let is_null = matches!(literal, Literal::Null);
        let bounds = (!is_null).then(|| (Vector::of_literal(literal), Vector::of_literal(literal)));
        Self { may_be_null: is_null, may_have_value: !is_null, bounds }
    }

    fn of_field(Statistics { dtype, rows, nulls, bounds }: &'a Statistics) -> Self {
        let integer = |value: i128| Vector::Integers(vec![Some(value)]);
        let float = |value: f64| Vector::Floats { values: vec![value], dtype: Some(*dtype) };
        let string = |value: &'a [u8]| Vector::Strings {
            values: vec![Some(value.into())],
            is_utf8: *dtype == DType::Str,
        };
        let bounds = bounds.as_ref().map(|bounds| match bounds {
            Bounds::Integers(least, greatest) => (integer(*least), integer(*greatest)),
            Bounds::Floats(least, greatest) => (float(*least), float(*greatest)),
            Bounds::Bytes(least, greatest) => (string(least), string(greatest)),
        });
        Self { may_be_null: *nulls != Some(0), may_have_value: *nulls != Some(*rows), bounds }
    }

    fn compare(&self, comparison: Comparison, other: &Self) -> Outcomes {
        let may_be_null = self.may_be_null || other.may_be_null;
        if !self.may_have_value || !other.may_have_value {
            return Outcomes { may_be_null, ..Outcomes::default() };
        }
        let (Some((least, greatest)), Some((other_least, other_greatest))) =
            (&self.bounds, &other.bounds)
        else {
            return Outcomes { may_be_null, ..Outcomes::ANY };
        };
        let may = |left: &Vector, comparison, right: &Vector| {
            left.compare(comparison, right) != [Some(false)]
        };
        let may_be_equal = may(least, Comparison::LessOrEqual, other_greatest)
            && may(greatest, Comparison::GreaterOrEqual, other_least);
        let orderings = [
            may(least, Comparison::Less, other_greatest).then_some(Ordering::Less),
            may_be_equal.then_some(Ordering::Equal),
            may(greatest, Comparison::Greater, other_least).then_some(Ordering::Greater),
        ];
        let truths = orderings.into_iter().flatten().map(|order| Some(comparison.holds(order)));
        Outcomes { may_be_null, ..Outcomes::of(truths) }
    }

    fn is_in(&self, set: &Set) -> Outcomes {
        let mut truths = match &self.bounds {
            _ if !self.may_have_value => Vec::new(),
            Some((least, greatest))
                if least.compare(Comparison::Equal, greatest) == [Some(true)] =>
            {
                set.contains(least)
            }
            Some((least, greatest)) if !set.may_overlap(least, greatest) => vec![set.when_absent()],
            _ => vec![Some(true), set.when_absent()],
        };
        if self.may_be_null {
            truths.push(None);
        }
        Outcomes::of(truths)
    }
}

fn outcomes(node: &Node, fields: &[Option<Statistics>]) -> Outcomes {
    let operands = &node.operands[..];
    let extent = |operand: usize| Extent::of(&operands[operand], fields);
    let combine = |operator| {
        let terms = operands.iter().map(|term| outcomes(term, fields));
        terms.reduce(|left, right| left.combine(right, operator)).unwrap_or(Outcomes::ANY)
    };
    match &node.operation {
        Operation::And => combine(and),
        Operation::Or => combine(or),
        Operation::Not => {
            Outcomes::of(outcomes(&operands[0], fields).truths().map(|truth| truth.map(|t| !t)))
        }
        Operation::Is(wanted) => {
            let truths = outcomes(&operands[0], fields).truths();
            Outcomes::of(truths.map(|truth| Some(truth == Some(*wanted))))
        }
        Operation::IsNull | Operation::Call(Function::IsNan) => {
            let Extent { may_be_null, may_have_value, .. } = extent(0);
            Outcomes { may_be_true: may_be_null, may_be_false: may_have_value, may_be_null: false }
        }
        Operation::Compare(comparison) => extent(0).compare(*comparison, &extent(1)),
        Operation::Between => {
            let above = extent(0).compare(Comparison::GreaterOrEqual, &extent(1));
            above.combine(extent(0).compare(Comparison::LessOrEqual, &extent(2)), and)
        }
        Operation::In(set) => {
            let value = extent(0);
            let others =
                (1..operands.len()).map(|item| value.compare(Comparison::Equal, &extent(item)));
            others.fold(value.is_in(set), |found, equal| found.combine(equal, or))
        }
        Operation::Field { .. } | Operation::Literal(_) => {
            let truth = Extent::of_literal(&Literal::Boolean(true));
            Extent::of(node, fields).compare(Comparison::Equal, &truth)
        }
        _ => Outcomes::ANY,
    }
}
