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
    /// What escapes the quotes in it, if it has any: another quote, or a backslash.
    escape: Option<u8>,
}

impl Cell {
    #[inline]
    pub fn text<'a>(&self, row: &'a [u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
        let mut text = &row[self.range.clone()];
        let Some(escape) = self.escape else { return text };
        scratch.clear();
        while let Some(position) = memchr::memchr(escape, text) {
            let escapes = text.get(position + 1).is_some_and(|&c| c == b'"' || c == escape);
            let literal = position + usize::from(escapes);
            scratch.extend(&text[..position]);
            scratch.push(text[literal]);
            text = &text[literal + 1..];
        }
        scratch.extend(text);
        scratch
    }

    /// The cell that the quote at `start` opens, with quotes in it doubled.
    #[inline]
    fn doubled(bytes: &[u8], start: usize) -> Option<Self> {
        let (mut end, mut escape) = (start + 1, None);
        loop {
            end += memchr::memchr(b'"', &bytes[end..])?;
            if bytes.get(end + 1) != Some(&b'"') {
                return Some(Self { range: start + 1..end, escape });
            }
            end += 2;
            escape = Some(b'"');
        }
    }

    /// The same, with a backslash before each, as Spark writes them.
    fn backslashed(bytes: &[u8], start: usize) -> Option<Self> {
        let mut end = start + 1;
        loop {
            end += memchr::memchr2(b'"', b'\\', bytes.get(end..)?)?;
            if bytes[end] == b'"' {
                return Some(Self { range: start + 1..end, escape: Some(b'\\') });
            }
            end += 2;
        }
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
        let mut position = 0;
        loop {
            let (start, mut quoted) = (pass_spaces(position), None);
            if self.quotes && bytes.get(start) == Some(&b'"') {
                let after = |cell: &Cell| pass_spaces(cell.range.end + 1);
                let is_closed = |cell: &Cell| bytes.get(after(cell)).is_none_or(|&c| ends_cell(c));
                let mut found = Cell::doubled(bytes, start);
                if found.as_ref().map_or(whole, |cell| !is_closed(cell)) {
                    match Cell::backslashed(bytes, start) {
                        Some(cell) if is_closed(&cell) => found = Some(cell),
                        None if !whole => return Split::Short,
                        _ => {}
                    }
                }
                let Some(cell) = found else { return Split::Short };
                if is_closed(&cell) {
                    position = after(&cell);
                    quoted = Some(cell);
                } else if memchr::memchr2(b'\n', b'\r', &bytes[cell.range]).is_some() {
                    return Split::Stray;
                }
            }
            // A cell like `"a" and b` was never quoted as a whole, and is taken as it stands.
            let cell = quoted.unwrap_or_else(|| {
                position = start + bytes[start..].iter().take_while(|&&c| !ends_cell(c)).count();
                let spaces =
                    bytes[start..position].iter().rev().take_while(|&&c| is_space(c)).count();
                Cell { range: start..position - spaces, escape: None }
            });
            // One cell over the limit is enough to refuse the row, however many separators follow.
            match cells.get_mut(crate::merge::MAX_FIELDS) {
                Some(last) if last.range.is_empty() => *last = cell,
                Some(_) => {}
                None => cells.push(cell),
            }
            match bytes.get(position) {
                Some(&c) if c == self.separator => position += 1,
                Some(_) => return Split::Row(position + 1),
                None if whole && position > 0 => return Split::Row(position),
                None => return Split::Short,
            }
        }
    }
}
