//! The `tojson` filter of transformers, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::messages::members;
use super::template::MAX_OUTPUT_BYTES;

/// Deeper than any JSON that a chat can be read from.
const MAX_DEPTH: usize = 150;

pub(super) fn tojson(
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name: &str| options.get::<Option<Value>>(name);
    let indent = match option("indent")? {
        None => None,
        Some(indent) if indent.as_str().is_some() => Some(indent.to_string()),
        Some(width) => {
            Some(" ".repeat(i64::try_from(width)?.clamp(0, MAX_OUTPUT_BYTES as i64) as usize))
        }
    };
    let (comma, colon) = match option("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let mut writer = Writer {
        text: String::new(),
        ensure_ascii: option("ensure_ascii")?.or(ensure_ascii).is_some_and(|flag| flag.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent,
        comma,
        colon,
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

struct Writer {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.check_size(depth)?;
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.container(['[', ']'], value.try_iter()?.map(|item| (None, item)), depth)?;
            }
            ValueKind::Map => {
                let mut members: Vec<_> =
                    members(value).map(|(key, value)| (Some(key), value)).collect();
                if self.sort_keys {
                    members.sort_by(|a, b| a.0.cmp(&b.0));
                }
                self.container(['{', '}'], members.into_iter(), depth)?;
            }
            _ => self.text += &scalar(value)?,
        }
        Ok(())
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        entries: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut is_empty = true;
        for (key, value) in entries {
            if !is_empty {
                self.text += &self.comma;
            }
            is_empty = false;
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                match key.as_str() {
                    Some(key) => self.string(key)?,
                    None => self.string(&scalar(&key)?)?,
                }
                self.text += &self.colon;
            }
            self.value(&value, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = &self.indent else { return Ok(()) };
        self.text.push('\n');
        for _ in 0..depth {
            self.check_size(depth)?;
            self.text += indent;
        }
        Ok(())
    }

    /// Fuel is charged only for a filter's finished result, so the filter bounds itself.
    fn check_size(&self, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH || self.text.len() > MAX_OUTPUT_BYTES {
            return Err(Error::new(
                ErrorKind::InvalidOperation,
                "the value is too large or too deep for tojson",
            ));
        }
        Ok(())
    }

    fn string(&mut self, string: &str) -> Result<(), Error> {
        self.text.push('"');
        for character in string.chars() {
            match character {
                '"' => self.text += "\\\"",
                '\\' => self.text += "\\\\",
                '\n' => self.text += "\\n",
                '\r' => self.text += "\\r",
                '\t' => self.text += "\\t",
                '\u{8}' => self.text += "\\b",
                '\u{c}' => self.text += "\\f",
                _ if character < ' ' || (self.ensure_ascii && character > '~') => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        let _ = write!(self.text, "\\u{unit:04x}");
                    }
                }
                _ => self.text.push(character),
            }
            self.check_size(0)?;
        }
        self.text.push('"');
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(f64::try_from(value.clone())?)),
        kind => Err(Error::new(
            ErrorKind::InvalidOperation,
            format!("tojson cannot write a value that is {kind}"),
        )),
    }
}

fn float(number: f64) -> String {
    if !number.is_finite() {
        return number.to_string().replace("inf", "Infinity");
    }
    // Rust turns to an exponent at the same sizes as Python, which also gives it a sign and two digits.
    let text = format!("{number:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => {
            format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        None => text,
    }
}
