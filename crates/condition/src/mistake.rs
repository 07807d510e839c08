//! Mistakes in a condition, and showing where they are.

use forebay_plan::Error;
pub(crate) use sqlparser::tokenizer::Location;

/// The characters of the condition that an error shows.
const EXCERPT_CHARS: usize = 32;

/// What is wrong, and where in the text.
pub(crate) struct Mistake {
    location: Location,
    message: String,
}

impl Mistake {
    pub fn new(location: Location, message: impl Into<String>) -> Self {
        Self { location, message: message.into() }
    }

    /// An error that shows the place in `text`.
    pub fn into_error(self, text: &str) -> Error {
        let Self { location: Location { line, column }, message } = self;
        let whole_line = text.lines().nth((line as usize).saturating_sub(1)).unwrap_or("");
        let start = whole_line.char_indices().nth((column as usize).saturating_sub(1));
        let near = match start {
            Some((start, _)) => format!("at `{}`", excerpt(&whole_line[start..])),
            None => "at the end".into(),
        };
        Error::pipeline(format!("line {line}, column {column} of the condition, {near}: {message}"))
    }
}

/// The start of `text`, short enough for a message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
