//! Running a condition on a table whose types have been checked.

use std::{borrow::Cow, ops::Range};

use forebay_columns::{Column, RowError};
use memchr::memmem::{self, Finder};

use crate::{
    like::is_continuation,
    load::Input,
    scalar::Comparison,
    tree::{Function, Node, Operation, Tree},
    vector::{Text, Truth, Vector, and, or, zip},
};

/// The rows evaluated at a time. Their vectors stay in the CPU's cache.
const CHUNK_ROWS: usize = 512;

/// True for each row that is kept. `columns` are those of the tree's fields.
pub(crate) fn evaluate(
    tree: &Tree,
    columns: &[&Column],
    rows: usize,
) -> Result<Vec<bool>, RowError> {
    let inputs = tree.fields.iter().zip(columns).map(|(name, column)| Input::new(name, column));
    let inputs: Vec<_> = inputs.collect();
    let mut kept = Vec::with_capacity(rows);
    for start in (0..rows).step_by(CHUNK_ROWS) {
        let chunk = Chunk { inputs: &inputs, rows: start..rows.min(start + CHUNK_ROWS) };
        match &chunk.truths(&tree.root)?[..] {
            [for_all] => kept.resize(chunk.rows.end, *for_all == Some(true)),
            truths => kept.extend(truths.iter().map(|truth| *truth == Some(true))),
        }
    }
    Ok(kept)
}

struct Chunk<'a> {
    inputs: &'a [Input<'a>],
    rows: Range<usize>,
}

impl<'a> Chunk<'a> {
    fn value(&self, node: &'a Node) -> Result<Vector<'a>, RowError> {
        let operands = &node.operands[..];
        match &node.operation {
            Operation::Field { index, .. } => self.inputs[*index].scalars(self.rows.clone()),
            Operation::Literal(literal) => Ok(Vector::of_literal(literal)),
            Operation::Negate => Ok(self.value(&operands[0])?.map_numbers(|v| -v, |v| -v)),
            Operation::Arithmetic(arithmetic) => {
                let (left, right) = (self.value(&operands[0])?, self.value(&operands[1])?);
                left.arithmetic(*arithmetic, &right).map_err(|row| self.overflow(node, row))
            }
            Operation::Call(function) => self.call(*function, operands),
            _ => self.truths(node).map(Vector::Booleans),
        }
    }

    fn truths(&self, node: &'a Node) -> Result<Vec<Truth>, RowError> {
        let operands = &node.operands[..];
        Ok(match &node.operation {
            Operation::And => self.combine(operands, and)?,
            Operation::Or => self.combine(operands, or)?,
            Operation::Not => {
                self.truths(&operands[0])?.into_iter().map(|truth| truth.map(|t| !t)).collect()
            }
            Operation::Is(wanted) => {
                let truths = self.truths(&operands[0])?;
                truths.into_iter().map(|truth| Some(truth == Some(*wanted))).collect()
            }
            Operation::IsNull => match self.lists(&operands[0]) {
                Some(lists) => self.rows.clone().map(|row| Some(lists.is_null(row))).collect(),
                None => self.value(&operands[0])?.is_null(),
            },
            Operation::Compare(comparison) => {
                self.value(&operands[0])?.compare(*comparison, &self.value(&operands[1])?)
            }
            Operation::Between => {
                let value = self.value(&operands[0])?;
                let above = value.compare(Comparison::GreaterOrEqual, &self.value(&operands[1])?);
                let below = value.compare(Comparison::LessOrEqual, &self.value(&operands[2])?);
                zip(&above, &below, |&above, &below| and(above, below))
            }
            Operation::In(set) => {
                let value = self.value(&operands[0])?;
                let mut found = set.contains(&value);
                for item in &operands[1..] {
                    let equal = value.compare(Comparison::Equal, &self.value(item)?);
                    found = zip(&found, &equal, |&found, &equal| or(found, equal));
                }
                found
            }
            Operation::Like(pattern) => {
                let (texts, is_utf8) = self.value(&operands[0])?.into_strings();
                texts.iter().map(|text| Some(pattern.matches(text.as_ref()?, is_utf8))).collect()
            }
            Operation::Field { .. }
            | Operation::Literal(_)
            | Operation::Negate
            | Operation::Arithmetic(_)
            | Operation::Call(_) => self.value(node)?.into_booleans(),
        })
    }

    fn combine(
        &self,
        terms: &'a [Node],
        operator: impl Fn(Truth, Truth) -> Truth,
    ) -> Result<Vec<Truth>, RowError> {
        let mut result = self.truths(&terms[0])?;
        for term in &terms[1..] {
            result = zip(&result, &self.truths(term)?, |&left, &right| operator(left, right));
        }
        Ok(result)
    }

    fn call(&self, function: Function, arguments: &'a [Node]) -> Result<Vector<'a>, RowError> {
        let first = || self.value(&arguments[0]);
        let second = || self.value(&arguments[1]);
        Ok(match function {
            Function::Abs => first()?.map_numbers(i128::abs, f64::abs),
            Function::IsNan => Vector::Booleans(first()?.is_null()),
            Function::Coalesce => {
                let mut result = first()?;
                for argument in &arguments[1..] {
                    result = result.coalesce(self.value(argument)?);
                }
                result
            }
            Function::Length => Vector::Integers(match self.lists(&arguments[0]) {
                Some(lists) => self.list_lengths(lists)?,
                None => string_lengths(first()?),
            }),
            Function::Contains => Vector::Booleans(match self.lists(&arguments[0]) {
                Some(lists) => self.has_items(lists, &second()?)?,
                None => has_substrings(first()?, second()?),
            }),
            Function::StartsWith => test_strings(first()?, second()?, <[u8]>::starts_with),
            Function::EndsWith => test_strings(first()?, second()?, <[u8]>::ends_with),
            Function::Lower => change_case(first()?, str::to_lowercase),
            Function::Upper => change_case(first()?, str::to_uppercase),
            Function::Trim => map_strings(first()?, |text| match text {
                Cow::Borrowed(text) => text.trim_ascii().into(),
                Cow::Owned(text) => text.trim_ascii().to_vec().into(),
            }),
        })
    }

    /// The field that `node` is, if it holds lists or arrays. No other expression can.
    fn lists(&self, node: &Node) -> Option<&'a Input<'a>> {
        let Operation::Field { index, .. } = node.operation else { return None };
        Some(&self.inputs[index]).filter(|input| input.has_lists())
    }

    fn list_lengths(&self, lists: &Input) -> Result<Vec<Option<i128>>, RowError> {
        self.rows.clone().map(|row| Ok(lists.length(row)?.map(|len| len as i128))).collect()
    }

    fn has_items(&self, lists: &Input<'a>, wanted: &Vector<'a>) -> Result<Vec<Truth>, RowError> {
        let mut found = Vec::with_capacity(self.rows.len());
        for row in self.rows.clone() {
            let wanted = wanted.row(row - self.rows.start);
            let items = lists.items(row)?.filter(|_| wanted.is_null() == [Some(false)]);
            let equal = items.map(|items| items.compare(Comparison::Equal, &wanted));
            found.push(equal.map(|equal| equal.contains(&Some(true))));
        }
        Ok(found)
    }

    fn overflow(&self, node: &Node, row: usize) -> RowError {
        let (line, column) = (node.location.line, node.location.column);
        let message = format!(
            "the integer arithmetic at line {line}, column {column} of the condition overflows \
             128 bits; multiply by 1.0 first to use floats"
        );
        RowError::new(self.rows.start + row, message)
    }
}

fn string_lengths(strings: Vector) -> Vec<Option<i128>> {
    let (texts, is_utf8) = strings.into_strings();
    let length = |text: &[u8]| if is_utf8 { count_characters(text) } else { text.len() };
    texts.iter().map(|text| Some(length(text.as_ref()?) as i128)).collect()
}

fn count_characters(text: &[u8]) -> usize {
    // The compiler turns sums that fit a byte into wide vector instructions.
    let count = |run: &[u8]| run.iter().map(|&byte| u8::from(!is_continuation(byte))).sum::<u8>();
    text.chunks(128).map(|run| usize::from(count(run))).sum()
}

fn has_substrings(strings: Vector, parts: Vector) -> Vec<Truth> {
    let (texts, parts) = (strings.into_strings().0, parts.into_strings().0);
    if let [Some(part)] = &parts[..] {
        let finder = Finder::new(part);
        return texts.iter().map(|text| Some(finder.find(text.as_ref()?).is_some())).collect();
    }
    zip(&texts, &parts, |text, part| Some(memmem::find(text.as_ref()?, part.as_ref()?).is_some()))
}

fn test_strings<'a>(left: Vector, right: Vector, test: fn(&[u8], &[u8]) -> bool) -> Vector<'a> {
    let test = |left: &Text, right: &Text| Some(test(left.as_ref()?, right.as_ref()?));
    Vector::Booleans(zip(&left.into_strings().0, &right.into_strings().0, test))
}

fn map_strings<'a>(
    strings: Vector<'a>,
    change: impl Fn(Cow<'a, [u8]>) -> Cow<'a, [u8]>,
) -> Vector<'a> {
    let (texts, is_utf8) = strings.into_strings();
    Vector::Strings { values: texts.into_iter().map(|text| text.map(&change)).collect(), is_utf8 }
}

/// Bytes that are not UTF-8 stay as they are.
fn change_case(strings: Vector, change: fn(&str) -> String) -> Vector {
    map_strings(strings, |text| {
        let mut changed = Vec::with_capacity(text.len());
        for chunk in text.utf8_chunks() {
            changed.extend_from_slice(change(chunk.valid()).as_bytes());
            changed.extend_from_slice(chunk.invalid());
        }
        changed.into()
    })
}
