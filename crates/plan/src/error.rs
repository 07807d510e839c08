//! The one error type that crosses crates, the wire and the Python boundary.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc};

use crate::{hide_secrets, shown_url};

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
    /// Somebody has ended the run with `forebay cancel`.
    Cancelled,
}

/// Which part of the surroundings failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorOrigin {
    /// A disk or an object store.
    Storage,
    /// The connection to a dispatcher or a worker.
    Network,
}

/// An error, with the file, the record and the stage at fault where there are any.
///
/// Its message is complete. The error underneath, if there is one, is also its
/// [`source`](std::error::Error::source). Web URLs lose their queries and passwords on the way in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    path: Option<String>,
    record: Option<u64>,
    stage: Option<usize>,
    origin: Option<ErrorOrigin>,
    cause: Cause,
}

/// The error underneath. It is only ever read, so a panic cannot leave it half changed.
#[derive(Debug, Default)]
struct Cause(AssertUnwindSafe<Option<Arc<dyn std::error::Error + Send + Sync>>>);

impl Clone for Cause {
    fn clone(&self) -> Self {
        Self(AssertUnwindSafe(self.0.clone()))
    }
}

/// Causes cannot be compared and do not cross the wire, so errors are equal without them.
impl PartialEq for Cause {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Cause {}

impl Error {
    /// An error of any kind. Messages are short and lowercase, and give the remedy if it is known.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: hide_secrets(message.into()),
            path: None,
            record: None,
            stage: None,
            origin: None,
            cause: Cause::default(),
        }))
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
        self.0.path.get_or_insert_with(|| shown_url(&path.into()).into_owned());
        self
    }

    /// Names the record at fault, counted from 0 in its file.
    pub fn at_record(mut self, record: u64) -> Self {
        self.0.record = Some(record);
        self
    }

    /// Notes the stage at fault, counted from 0, and leaves the message as it is.
    #[doc(hidden)]
    pub fn with_stage(mut self, index: usize) -> Self {
        self.0.stage = Some(index);
        self
    }

    /// Notes the stage at fault, counted from 0, and puts its name in front of the message.
    #[doc(hidden)]
    pub fn in_stage(self, index: usize, kind: &str) -> Self {
        self.with_stage(index).context(format_args!("{kind} (stage {})", index + 1))
    }

    /// Notes which part of the surroundings failed.
    #[doc(hidden)]
    pub fn with_origin(mut self, origin: ErrorOrigin) -> Self {
        self.0.origin = Some(origin);
        self
    }

    /// Keeps the error underneath.
    #[doc(hidden)]
    pub fn caused_by(mut self, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        self.0.cause = Cause(AssertUnwindSafe(Some(Arc::from(cause.into()))));
        self
    }

    /// Puts `context`, such as an argument's name, in front of the message.
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", hide_secrets(context.to_string()), self.0.message);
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

    /// The stage at fault, counted from 0 in its pipeline.
    pub fn stage(&self) -> Option<usize> {
        self.0.stage
    }

    /// Which part of the surroundings failed, if the fault lies there.
    pub fn origin(&self) -> Option<ErrorOrigin> {
        self.0.origin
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

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.cause.0.as_deref()?)
    }
}

/// The error for a state that another loader has saved.
pub(crate) fn misfit(difference: impl std::fmt::Display) -> Error {
    Error::state(format!("the state does not fit this loader: {difference}"))
}

#[cfg(test)]
mod tests {
    use std::{error::Error as _, io};

    use super::*;

    #[test]
    fn the_cause_origin_and_stage_survive_added_context() {
        let error = Error::unavailable("cannot read")
            .caused_by(io::Error::from(io::ErrorKind::TimedOut))
            .with_origin(ErrorOrigin::Storage)
            .in_stage(2, "cache")
            .in_file("/a")
            .clone();
        assert_eq!(error.to_string(), "/a: cache (stage 3): cannot read");
        assert_eq!((error.stage(), error.origin()), (Some(2), Some(ErrorOrigin::Storage)));
        let cause = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
        assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::TimedOut));
    }
}
