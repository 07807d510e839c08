//! Reads JSON into a template's values as Python does: members keep their order, and numbers every digit.
//!
//! serde_json misses the last digit of some floats, which would change a tool call's text. Its feature that
//! corrects this would apply to the whole workspace, and change how saved pipelines are read.

use minijinja::Value;

pub(super) fn read_json(text: &str) -> serde_json::Result<Value> {
    // This checks the syntax and bounds the depth, so the reader below need not.
    serde_json::from_str::<serde_json::Value>(text)?;
    Reader { rest: text }.value()
}

struct Reader<'a> {
    rest: &'a str,
}

impl Reader<'_> {
    fn value(&mut self) -> serde_json::Result<Value> {
        if self.take('[') {
            let mut items = Vec::new();
            while !self.take(']') {
                items.push(self.value()?);
            }
            Ok(items.into())
        } else if self.take('{') {
            let mut members = Vec::new();
            while !self.take('}') {
                members.push((self.value()?, self.value()?));
            }
            Ok(Value::from_pairs(members))
        } else if self.rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
            let string = strings.next().transpose()?.unwrap_or_default();
            self.rest = &self.rest[strings.byte_offset()..];
            Ok(string.into())
        } else {
            let end = self.rest.find([',', ']', '}']).unwrap_or(self.rest.len());
            let (word, rest) = self.rest.split_at(end);
            self.rest = rest;
            Ok(literal(word.trim_end()))
        }
    }

    /// Skips white space and separators, and then `bracket` if it is next.
    fn take(&mut self, bracket: char) -> bool {
        self.rest = self.rest.trim_start_matches([' ', '\t', '\n', '\r', ',', ':']);
        let Some(rest) = self.rest.strip_prefix(bracket) else { return false };
        self.rest = rest;
        true
    }
}

fn literal(word: &str) -> Value {
    if let Ok(integer) = word.parse::<i64>() {
        integer.into()
    } else if let Ok(integer) = word.parse::<i128>() {
        integer.into()
    } else if let Ok(float) = word.parse::<f64>() {
        float.into()
    } else {
        word.parse::<bool>().map_or(Value::from(()), Value::from)
    }
}
