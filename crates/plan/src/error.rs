//! The one error type that crosses crates, the wire and the Python boundary.

use std::fmt;

/// A result with Forebay's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, grouped by the caller's next move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The pipeline or the loader's arguments need changing.
    Pipeline,
    /// A file or a record needs mending.
    Data,
    /// A server or a store did not answer in time. Trying again may work.
    Unavailable,
    /// A token, a certificate or a permission is missing.
    Access,
    /// A saved state does not fit this loader.
    State,
    /// A fault in Forebay itself.
    Internal,
}

/// An error, with the file and record that caused it where there are any.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    path: Option<String>,
    record: Option<u64>,
}

impl Error {
    /// An error of any kind. Messages are short and lowercase, and give the remedy if it is known.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), path: None, record: None }))
    }

    /// An [`ErrorKind::Pipeline`] error.
    pub fn pipeline(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Pipeline, message)
    }

    /// An [`ErrorKind::Data`] error.
    pub fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    /// An [`ErrorKind::Unavailable`] error.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// An [`ErrorKind::Access`] error.
    pub fn access(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Access, message)
    }

    /// An [`ErrorKind::State`] error.
    pub fn state(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::State, message)
    }

    /// An [`ErrorKind::Internal`] error.
    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    /// Names the file at fault, unless one is named already.
    pub fn in_file(mut self, path: impl Into<String>) -> Self {
        self.0.path.get_or_insert_with(|| path.into());
        self
    }

    /// Names the record at fault, counted from 0 in its file.
    pub fn at_record(mut self, record: u64) -> Self {
        self.0.record = Some(record);
        self
    }

    /// Puts `context`, such as a stage's name, in front of the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The message, without the file and record.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The path or URL of the file at fault.
    pub fn path(&self) -> Option<&str> {
        self.0.path.as_deref()
    }

    /// The record at fault, counted from 0 in its file.
    pub fn record(&self) -> Option<u64> {
        self.0.record
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.path(), self.record()) {
            (Some(path), Some(record)) => write!(f, "{path}, record {record}: ")?,
            (Some(path), None) => write!(f, "{path}: ")?,
            (None, Some(record)) => write!(f, "record {record}: ")?,
            (None, None) => {}
        }
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}
