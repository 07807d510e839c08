//! Printing. Names and values come from the data, so none reaches a terminal unescaped.

use std::{fmt::Display, io::Write};

/// Prints a line. Unlike `println!`, it does not panic when the output has been closed.
pub(crate) fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Whether a character shows as itself, rather than steering the terminal.
fn is_visible(c: char) -> bool {
    let steers = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}');
    !c.is_control() && !steers
}

/// A character as an escape that Python reads.
pub(crate) fn escape(c: char) -> String {
    match (c, u32::from(c)) {
        ('\n' | '\r' | '\t' | '"' | '\\', _) => c.escape_default().to_string(),
        (_, code @ ..0x100) => format!("\\x{code:02x}"),
        (_, code @ ..0x1_0000) => format!("\\u{code:04x}"),
        (_, code) => format!("\\U{code:08x}"),
    }
}

fn escape_unless(text: &str, keep: impl Fn(char) -> bool) -> String {
    text.chars().map(|c| if keep(c) { c.to_string() } else { escape(c) }).collect()
}

/// Text on one line, with no control characters.
pub(crate) fn visible(text: &str) -> String {
    escape_unless(text, is_visible)
}

/// A Python string literal.
pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", escape_unless(text, |c| is_visible(c) && c != '"' && c != '\\'))
}

/// A line about the branch with this label. The only branch of a pipeline has none.
pub(crate) fn labelled(label: &str, line: &str) -> String {
    if label.is_empty() { line.to_owned() } else { format!("{}: {line}", visible(label)) }
}

/// A number such as `1,024`.
pub(crate) fn grouped(number: u64) -> String {
    let mut digits = number.to_string();
    for index in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(index, ',');
    }
    digits
}

/// A number with its noun, such as `1,024 records`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// Joins the first few of `total` items.
pub(crate) fn some_of(items: impl Iterator<Item = String>, total: usize) -> String {
    const SHOWN: usize = 6;
    let shown = items.take(SHOWN).collect::<Vec<_>>().join(", ");
    if total > SHOWN { format!("{shown}, and {} more", total - SHOWN) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_escaped_and_numbers_are_grouped() {
        assert_eq!(quoted("é\"\\\n\u{1b}\u{202e}猫"), r#""é\"\\\n\x1b\u202e猫""#);
        let counts = [1, 999, 1000, 123_456, 1_234_567].map(|number| count(number, "x"));
        assert_eq!(counts, ["1 x", "999 xs", "1,000 xs", "123,456 xs", "1,234,567 xs"]);
    }
}
