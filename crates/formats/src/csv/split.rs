//! Cutting text into rows and cells.
//!
//! The csv crate reads an unclosed quote to the end of the file without complaint, and does not
//! see a quote after a space. Both are common, so this is our own.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Dialect {
    pub separator: u8,
    /// Whether a cell may be in double quotes.
    pub quotes: bool,
}

/// A cell's text, without its quotes or the spaces around it.
#[derive(Clone, Debug)]
pub struct Cell {
    pub range: Range<usize>,
    /// Whether it has doubled quotes in it.
    escaped: bool,
}

impl Cell {
    #[inline]
    pub fn text<'a>(&self, row: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let mut text = &row[self.range.clone()];
        if !self.escaped {
            return text;
        }
        scratch.clear();
        while let Some(quote) = memchr::memchr(b'"', text) {
            scratch.extend(&text[..=quote]);
            text = &text[quote + 2..];
        }
        scratch.extend(text);
        scratch
    }
}

#[derive(Debug, PartialEq)]
pub enum Split {
    /// A row of this many bytes, with its line end. CRLF is a line end and a blank row.
    Row(usize),
    /// The bytes end before the row does.
    Short,
    /// A quote has swallowed a line end and then closes in the middle of a cell.
    Stray,
}

/// The cells up to the last one that is not empty.
pub fn width(cells: &[Cell]) -> usize {
    cells.iter().rposition(|cell| !cell.range.is_empty()).map_or(0, |last| last + 1)
}

/// Whether a row is no record: it has no values, or is the fence of a Markdown code block.
pub fn is_blank(row: &[u8], cells: &[Cell]) -> bool {
    match width(cells) {
        0 => true,
        1 => matches!(row.trim_ascii(), b"```" | b"```csv" | b"```tsv" | b"\x1a"),
        _ => false,
    }
}

impl Dialect {
    /// Splits the row that `bytes` begin with. `whole` says that their end is a line end too.
    pub fn split(self, bytes: &[u8], whole: bool, cells: &mut Vec<Cell>) -> Split {
        let ends_cell = |c: u8| c == self.separator || c == b'\n' || c == b'\r';
        let is_space = |c: u8| (c == b' ' || c == b'\t') && c != self.separator;
        let pass_spaces =
            |from: usize| from + bytes[from..].iter().take_while(|&&c| is_space(c)).count();
        cells.clear();
        let mut place = 0;
        loop {
            let (start, mut quoted) = (pass_spaces(place), None);
            if self.quotes && bytes.get(start) == Some(&b'"') {
                let (mut end, mut escaped) = (start + 1, false);
                loop {
                    let Some(quote) = memchr::memchr(b'"', &bytes[end..]) else {
                        return Split::Short;
                    };
                    end += quote;
                    if bytes.get(end + 1) != Some(&b'"') {
                        break;
                    }
                    (end, escaped) = (end + 2, true);
                }
                place = pass_spaces(end + 1);
                if bytes.get(place).is_none_or(|&c| ends_cell(c)) {
                    quoted = Some(Cell { range: start + 1..end, escaped });
                } else if memchr::memchr2(b'\n', b'\r', &bytes[start..end]).is_some() {
                    return Split::Stray;
                }
            }
            // A cell like `"a" and b` was never quoted as a whole, and is taken as it stands.
            let cell = quoted.unwrap_or_else(|| {
                place = start + bytes[start..].iter().take_while(|&&c| !ends_cell(c)).count();
                let spaces = bytes[start..place].iter().rev().take_while(|&&c| is_space(c)).count();
                Cell { range: start..place - spaces, escaped: false }
            });
            // One cell over the limit is enough to refuse the row, however many separators follow.
            match cells.get_mut(crate::merge::MAX_FIELDS) {
                Some(last) if last.range.is_empty() => *last = cell,
                Some(_) => {}
                None => cells.push(cell),
            }
            match bytes.get(place) {
                Some(&c) if c == self.separator => place += 1,
                Some(_) => return Split::Row(place + 1),
                None if whole && place > 0 => return Split::Row(place),
                None => return Split::Short,
            }
        }
    }
}
