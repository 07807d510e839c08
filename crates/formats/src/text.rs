//! What CSV and JSON Lines share: a window on the text, and choosing a column's type.

use forebay_plan::{DType, Error, Result, human_bytes, strip_byte_order_mark};
use forebay_storage::Cursor;

use crate::{
    input::{Input, Stream},
    number::Number,
    packing::Encoding,
};

/// The longest row or line.
const MAX_ROW_BYTES: usize = 256 << 20;
const MIN_READ: usize = 256 << 10;
/// What to do about text that is not UTF-8.
pub(crate) const NAME_THE_ENCODING: &str = "name the file's encoding, as in encoding=\"cp1252\"";

/// The UTF-8 text of a shard from some position on, as far as it has been read.
pub(crate) struct Text {
    pub input: Input,
    buffer: Vec<u8>,
    start: usize,
    /// Whether the window reaches the end of the file.
    pub ended: bool,
}

impl Text {
    pub fn new(cursor: Cursor, encoding: Option<Encoding>) -> Result<Self> {
        let mut text = Self {
            input: Input::text(cursor, encoding)?,
            buffer: Vec::new(),
            start: 0,
            ended: false,
        };
        text.extend()?;
        let mark_len = text.window().len() - strip_byte_order_mark(text.window()).len();
        text.consume(mark_len);
        Ok(text)
    }

    pub fn window(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Where the window starts.
    pub fn position(&self) -> u64 {
        self.input.position() - self.window().len() as u64
    }

    /// Whether the end of the window ends a row. In a stream that broke off, it does not.
    pub fn ends_row(&self) -> bool {
        self.ended && !self.input.is_cut()
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// At least doubles the window, unless the file ends first.
    pub fn extend(&mut self) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let len = self.buffer.len();
        if len >= MAX_ROW_BYTES {
            let limit = human_bytes(MAX_ROW_BYTES as u64);
            return Err(Error::data(format!(
                "the row is over {limit} long, or a quote is not closed"
            )));
        }
        self.buffer.resize((len + len.max(MIN_READ)).min(MAX_ROW_BYTES), 0);
        let count = self.input.read(&mut self.buffer[len..])?;
        self.ended = len + count < self.buffer.len();
        self.buffer.truncate(len + count);
        Ok(())
    }
}

/// The start of a value, to quote in a message.
pub(crate) fn excerpt(value: &[u8]) -> String {
    let start = String::from_utf8_lossy(&value[..value.len().min(40)]);
    format!("{start:?}{}", if value.len() > 40 { "..." } else { "" })
}

/// The kinds of value that a column has held. Every row counts, so none can contradict the type.
#[derive(Clone, Default)]
pub(crate) struct Kinds {
    pub bools: u64,
    pub ints: u64,
    pub floats: u64,
    pub texts: u64,
    /// Integers that do not fit int64.
    huge: u64,
    /// Whether there is an integer that float64 would round.
    pub long: bool,
    /// The first text, and its record.
    first_text: Option<(String, u64)>,
}

impl Kinds {
    #[inline]
    pub fn number(&mut self, number: Number) {
        self.long |= matches!(number, Number::Int(int) if int.unsigned_abs() > 1 << 53);
        match number {
            Number::Int(int) if i64::try_from(int).is_ok() => self.ints += 1,
            Number::Int(_) => self.huge += 1,
            Number::Float(_) => self.floats += 1,
        }
    }

    #[inline]
    pub fn text(&mut self, value: &[u8], record: u64) {
        self.texts += 1;
        self.first_text.get_or_insert_with(|| (excerpt(value), record));
    }

    /// Whether there are values of more than one of booleans, numbers and text.
    pub fn is_mixed(&self) -> bool {
        [self.bools, self.ints + self.floats + self.huge, self.texts]
            .iter()
            .filter(|n| **n > 0)
            .count()
            > 1
    }

    /// The narrowest dtype that holds every value, if there were any.
    pub fn dtype(&self) -> Option<DType> {
        Some(match self {
            _ if self.is_mixed() || self.texts > 0 => DType::Str,
            Self { floats: 1.., .. } => DType::F64,
            Self { huge: 1.., .. } => DType::Str,
            Self { ints: 1.., .. } => DType::I64,
            Self { bools: 1.., .. } => DType::Bool,
            _ => return None,
        })
    }

    /// A warning if a few texts, or a mix with booleans, have made numbers into strings.
    pub fn warning(&self, name: &str) -> Option<String> {
        let Some((value, record)) = &self.first_text else {
            return self.is_mixed().then(|| mixed_warning(name, "booleans and numbers"));
        };
        if self.texts >= self.ints + self.floats + self.bools {
            return None;
        }
        Some(format!(
            "field {name:?} is read as text because record {record} holds {value}; to treat such \
                 records as bad instead, give its dtype in columns="
        ))
    }
}

pub(crate) fn mixed_warning(name: &str, kinds: &str) -> String {
    format!(
        "field {name:?} is read as text because it mixes {kinds}; to read it otherwise, give its dtype in columns="
    )
}
