//! Makes MiniJinja behave as Jinja does in Python, where chat templates would meet the difference.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Environment, Error, State, Value, escape_formatter};
use minijinja_contrib::pycompat;

use super::{bounds, python_json};

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(call_method);
    environment
        .set_formatter(|output, state, value| escape_formatter(output, state, &spell_float(value)));
    environment.add_filter("string", to_text);
    environment.add_filter("trim", |state: &State, value: &Value, characters: Option<&str>| {
        to_text(state, value).map(|text| strip(&text, "strip", characters).to_owned())
    });
    environment.add_filter("tojson", python_json::tojson);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
}

/// Python's `str`.
pub(super) fn to_text(state: &State, value: &Value) -> Result<String, Error> {
    bounds::charge_size(state, std::slice::from_ref(value))?;
    Ok(spell_float(value).to_string())
}

/// Python counts strings and dicts as sequences, and `None` as nothing to iterate over.
fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
}

/// Python writes very large and very small floats with an exponent.
fn spell_float(value: &Value) -> Value {
    if value.is_number()
        && !value.is_integer()
        && let Ok(number) = f64::try_from(value.clone())
        && number.is_finite()
    {
        return python_json::float(number).into();
    }
    value.clone()
}

fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return pycompat::unknown_method_callback(state, value, method, arguments);
    };
    match method {
        "strip" | "lstrip" | "rstrip" => {
            let (characters,): (Option<&str>,) = from_args(arguments)?;
            return Ok(strip(text, method, characters).into());
        }
        "removeprefix" | "removesuffix" => {
            let (affix,): (&str,) = from_args(arguments)?;
            let rest = if method == "removeprefix" {
                text.strip_prefix(affix)
            } else {
                text.strip_suffix(affix)
            };
            return Ok(rest.unwrap_or(text).into());
        }
        "rsplit" => {
            let (separator, splits): (&str, Option<usize>) = from_args(arguments)?;
            state.consume_fuel(text.matches(separator).count() as u64)?;
            let count = splits.unwrap_or(usize::MAX).saturating_add(1);
            let mut parts: Vec<Value> = text.rsplitn(count, separator).map(Value::from).collect();
            parts.reverse();
            return Ok(parts.into());
        }
        "format" => bounds::charge_format(state, text, arguments)?,
        "join" => bounds::charge_size(state, arguments)?,
        _ => {}
    }
    pycompat::unknown_method_callback(state, value, method, arguments)
}

fn strip<'a>(text: &'a str, method: &str, characters: Option<&str>) -> &'a str {
    let is_stripped = |character: char| match characters {
        Some(characters) => characters.contains(character),
        // Python's white space includes ASCII's four separators.
        None => character.is_whitespace() || ('\x1c'..='\x1f').contains(&character),
    };
    match method {
        "lstrip" => text.trim_start_matches(is_stripped),
        "rstrip" => text.trim_end_matches(is_stripped),
        _ => text.trim_matches(is_stripped),
    }
}
