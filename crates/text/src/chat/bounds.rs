//! The bounds on a template's work.
//!
//! MiniJinja's fuel bounds the steps and most of the memory. It does not bound the depth of an expression or of a value, which it walks
//! by recursion, and a stack overflow ends the process. So those have bounds of their own.

use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::messages::members;

/// The work of one rendering. An instruction costs a unit, as do [`BYTES_PER_FUEL`] bytes of data.
pub(super) const FUEL: u64 = 2_000_000;
const BYTES_PER_FUEL: u64 = 64;
pub(super) const MAX_OUTPUT_BYTES: usize = 16 << 20;
/// The depth of nested scopes. A macro's call counts as several.
pub(super) const MAX_RECURSION: usize = 150;
/// The depth of nested lists and dicts. The JSON of a chat has at most 128 levels.
pub(super) const MAX_VALUE_DEPTH: usize = 150;
/// The names, literals and operators in one tag, each of which may nest an expression deeper.
pub(super) const MAX_TAG_TOKENS: usize = 400;
/// The `elif` tags in a template, each of which nests in the one before.
pub(super) const MAX_ELIFS: usize = 100;

/// Checks what `{% set name = value %}` stores.
pub(super) fn store(state: &State, value: Value) -> Result<Value, Error> {
    let copy = plain_copy(state, &value, 0)?;
    // A namespace looks like a dict, and must stay itself.
    Ok(if value.kind() == ValueKind::Map { value } else { copy })
}

/// Checks what `{% set namespace.name = value %}` stores, which is how a loop could nest a value without end.
/// The copy cannot refer back to the namespace.
pub(super) fn store_in_namespace(state: &State, value: Value) -> Result<Value, Error> {
    plain_copy(state, &value, 0)
}

/// Copies lists and dicts, since a slice or a sum of lists is a view that hides the depth of what it was made from.
fn plain_copy(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    check_depth(depth)?;
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            let mut items = Vec::new();
            for item in value.try_iter()? {
                state.consume_fuel(1)?;
                items.push(plain_copy(state, &item, depth + 1)?);
            }
            Ok(if value.is_tuple() { Tuple::new(items).into() } else { items.into() })
        }
        ValueKind::Map => {
            let mut pairs = Vec::new();
            for (key, member) in members(value) {
                state.consume_fuel(1)?;
                pairs.push((
                    plain_copy(state, &key, depth + 1)?,
                    plain_copy(state, &member, depth + 1)?,
                ));
            }
            Ok(Value::from_pairs(pairs))
        }
        _ => Ok(value.clone()),
    }
}

fn check_depth(depth: usize) -> Result<(), Error> {
    if depth > MAX_VALUE_DEPTH {
        return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply"));
    }
    Ok(())
}

/// Pays ahead for `str.format`, which MiniJinja charges only once it has the result. Each field may write its width
/// or any of the arguments.
pub(super) fn charge_format(state: &State, format: &str, arguments: &[Value]) -> Result<(), Error> {
    for field in format.split('{').skip(1) {
        let specification = field.split('}').next().unwrap_or_default();
        for number in specification.split(|character: char| !character.is_ascii_digit()) {
            state.consume_fuel(number.parse::<u64>().unwrap_or(0) / BYTES_PER_FUEL)?;
        }
        charge_size(state, arguments)?;
    }
    Ok(())
}

/// Pays ahead for writing values out. A short list may hold one long string many times.
pub(super) fn charge_size(state: &State, values: &[Value]) -> Result<(), Error> {
    values.iter().try_for_each(|value| charge_value(state, value, 0))
}

fn charge_value(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    check_depth(depth)?;
    state.consume_fuel(1 + value.as_str().map_or(0, str::len) as u64 / BYTES_PER_FUEL)?;
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter()?.try_for_each(|item| charge_value(state, &item, depth + 1))
        }
        ValueKind::Map => members(value).try_for_each(|(key, member)| {
            charge_value(state, &key, depth + 1)?;
            charge_value(state, &member, depth + 1)
        }),
        _ => Ok(()),
    }
}
