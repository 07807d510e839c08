//! A condition after parsing. It holds only what the language allows.

use std::ops::RangeInclusive;

use crate::{
    like::Pattern,
    mistake::Location,
    scalar::{Arithmetic, Comparison, Literal},
    set::Set,
};

/// How deep a tree may be. Everything that walks one recurses, and relies on this.
pub(crate) const MAX_DEPTH: usize = 100;

#[derive(Debug)]
pub(crate) struct Tree {
    pub root: Node,
    /// The names of the fields, each once.
    pub fields: Vec<String>,
}

#[derive(Debug)]
pub(crate) struct Node {
    /// Where its first name or value is in the text.
    pub location: Location,
    pub operation: Operation,
    pub operands: Vec<Node>,
}

#[derive(Debug)]
pub(crate) enum Operation {
    Field {
        /// Its index in [`Tree::fields`].
        index: usize,
        is_double_quoted: bool,
    },
    Literal(Literal),
    /// Of any number of operands, so that a long chain is not deep.
    And,
    /// Likewise.
    Or,
    Not,
    IsNull,
    /// `IS TRUE` or `IS FALSE`.
    Is(bool),
    Compare(Comparison),
    /// Of a value, its lower limit and its upper limit.
    Between,
    /// Whether the first operand is among these literals, or equals another operand.
    In(Box<Set>),
    Like(Box<Pattern>),
    Negate,
    Arithmetic(Arithmetic),
    Call(Function),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Abs,
    Coalesce,
    Contains,
    EndsWith,
    IsNan,
    Length,
    Lower,
    StartsWith,
    Trim,
    Upper,
}

/// Each function's name, and how many arguments it takes.
pub(crate) const FUNCTIONS: [(&str, Function, RangeInclusive<usize>); 10] = [
    ("abs", Function::Abs, 1..=1),
    ("coalesce", Function::Coalesce, 1..=usize::MAX),
    ("contains", Function::Contains, 2..=2),
    ("ends_with", Function::EndsWith, 2..=2),
    ("isnan", Function::IsNan, 1..=1),
    ("length", Function::Length, 1..=1),
    ("lower", Function::Lower, 1..=1),
    ("starts_with", Function::StartsWith, 2..=2),
    ("trim", Function::Trim, 1..=1),
    ("upper", Function::Upper, 1..=1),
];
