//! Cutting a file of JSON into its records.

use forebay_plan::{Error, Result, strip_byte_order_mark};
use jiter::{Jiter, JiterErrorType, JsonErrorType};
use serde::{Deserialize, Serialize};

use crate::text::Text;

/// Where one record ends and the next begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Framing {
    /// At each line end, so that damage costs only its own line.
    Lines,
    /// The file is one array, and its items are the records.
    Array,
    /// Objects follow one another, and span several lines.
    Indented,
}

/// What some text begins with.
pub enum Next<'a> {
    /// A record's JSON, and the bytes to pass over for it.
    Record(&'a [u8], usize),
    /// This many bytes that are no record.
    Filler(usize),
    /// The text ends too soon to tell.
    Short,
}

impl Framing {
    /// Goes by the file's first object, and consumes nothing. A file that begins in any other way
    /// is taken for lines.
    pub fn detect(text: &mut Text) -> Result<Self> {
        loop {
            match Self::of_start(text.window()) {
                Some(framing) => return Ok(framing),
                None if text.ended => return Ok(Self::Lines),
                None => text.extend().map_err(|error| error.at_record(0))?,
            }
        }
    }

    /// `None` if `bytes` end within the first object.
    fn of_start(bytes: &[u8]) -> Option<Self> {
        let bytes = bytes.trim_ascii_start();
        let inside_array = bytes.strip_prefix(b"[");
        let first = inside_array.unwrap_or(bytes).trim_ascii_start();
        match first.first()? {
            b'{' => {}
            b']' if inside_array.is_some() => return Some(Self::Array),
            _ => return Some(Self::Lines),
        }
        let mut json = Jiter::new(first).with_allow_inf_nan();
        if let Err(error) = json.next_skip() {
            return if is_end_of_text(&error.error_type) { None } else { Some(Self::Lines) };
        }
        let (object, after) = first.split_at(json.current_index());
        let Some(inside_array) = inside_array else {
            return Some(if has_line_end(object) { Self::Indented } else { Self::Lines });
        };
        // An array with an object on each line reads as lines. An indented one may begin with `{}`.
        let before = &inside_array[..inside_array.len() - first.len()];
        let next = after.iter().find(|byte| !b", \t".contains(byte))?;
        let is_a_line = has_line_end(before) && !has_line_end(object) && b"\r\n".contains(next);
        Some(if is_a_line && object != b"{}" { Self::Lines } else { Self::Array })
    }

    /// The records in a part of a file that begins and ends between records.
    pub fn records(self, mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        let mut splitter = Splitter { framing: self, place: Place::Inside };
        std::iter::from_fn(move || {
            loop {
                match splitter.next(bytes, true).ok()? {
                    Next::Record(json, len) => {
                        bytes = &bytes[len..];
                        return Some(json);
                    }
                    Next::Filler(len) => bytes = &bytes[len..],
                    Next::Short => return None,
                }
            }
        })
    }
}

fn has_line_end(bytes: &[u8]) -> bool {
    memchr::memchr2(b'\n', b'\r', bytes).is_some()
}

fn is_end_of_text(error: &JiterErrorType) -> bool {
    use JsonErrorType as E;
    matches!(
        error,
        JiterErrorType::JsonError(
            E::EofWhileParsingList
                | E::EofWhileParsingObject
                | E::EofWhileParsingString
                | E::EofWhileParsingValue
        )
    )
}

/// Where a reader stands, relative to the brackets of a file that is an array.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Before,
    Inside,
    After,
}

/// Goes through a file from its start.
pub struct Splitter {
    framing: Framing,
    place: Place,
}

impl Splitter {
    pub fn new(framing: Framing) -> Self {
        Self { framing, place: Place::Before }
    }

    /// Whether a closing bracket is still to come.
    pub fn is_inside_array(&self) -> bool {
        self.framing == Framing::Array && self.place == Place::Inside
    }

    /// What `bytes` begin with. `whole` says that their end ends a record.
    #[inline]
    pub fn next<'a>(&mut self, bytes: &'a [u8], whole: bool) -> Result<Next<'a>> {
        if self.framing == Framing::Lines {
            return Ok(next_line(bytes, whole));
        }
        let is_filler = |byte: &&u8| byte.is_ascii_whitespace() || **byte == b',';
        if let len @ 1.. = bytes.iter().take_while(is_filler).count() {
            return Ok(Next::Filler(len));
        }
        self.place = match (self.framing, self.place, bytes.first()) {
            (_, _, None) => return Ok(Next::Short),
            (Framing::Array, Place::Before, _) => Place::Inside,
            (Framing::Array, Place::Inside, Some(b']')) => Place::After,
            // Lines that each hold a chat's messages must not become one long list of messages.
            (Framing::Array, Place::After, _) => {
                return Err(Error::data(
                    "more follows the file's array; if each array is a record, wrap it with \
                     jq -c '{items: .}', and otherwise flatten them with jq -c '.[]'",
                ));
            }
            _ => {
                let len = value_len(bytes, whole);
                return Ok(len.map_or(Next::Short, |len| Next::Record(&bytes[..len], len)));
            }
        };
        Ok(Next::Filler(1))
    }
}

/// A line is no record if it is blank, a comment, a code fence, or a bracket of an array that has
/// one object to a line.
#[inline]
fn next_line(bytes: &[u8], whole: bool) -> Next<'_> {
    let (line, len) = match memchr::memchr2(b'\n', b'\r', bytes) {
        Some(end) => (&bytes[..end], end + 1),
        None if whole && !bytes.is_empty() => (bytes, bytes.len()),
        None => return Next::Short,
    };
    // Joining files leaves their byte-order marks behind.
    match strip_byte_order_mark(line).trim_ascii() {
        b"" | b"\x1a" | b"[" | b"]" | [b'/', b'/', ..] | [b'`', b'`', b'`', ..] => {
            Next::Filler(len)
        }
        [object @ .., b']'] if object.starts_with(b"{") && object.ends_with(b"}") => {
            Next::Record(object, len)
        }
        line => Next::Record(line.strip_suffix(b",").unwrap_or(line), len),
    }
}

/// The length of the value that `bytes` begin with, which is at least 1. It goes by brackets and
/// quotes alone, so that a value that is invalid in any other way is one bad record.
fn value_len(bytes: &[u8], whole: bool) -> Option<usize> {
    if !matches!(bytes[0], b'{' | b'[' | b'"') {
        let end = bytes[1..].iter().position(|byte| b",]{\r\n".contains(byte));
        return end.map(|end| end + 1).or(whole.then_some(bytes.len()));
    }
    let (mut depth, mut position) = (0_usize, 0);
    loop {
        match bytes.get(position)? {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            b'"' => position = closing_quote(bytes, position)?,
            _ => {}
        }
        position += 1;
        if depth == 0 {
            return Some(position);
        }
    }
}

fn closing_quote(bytes: &[u8], opening: usize) -> Option<usize> {
    let mut position = opening + 1;
    loop {
        position += memchr::memchr2(b'"', b'\\', bytes.get(position..)?)?;
        if bytes[position] == b'"' {
            return Some(position);
        }
        position += 2;
    }
}
