//! The crate's error.

use std::{
    error::Error,
    fmt::{self, Display},
    sync::Arc,
};

/// Why an image could not be decoded or rendered, as a short lowercase message. A decoding
/// library's own error is its [`source`](Error::source).
#[derive(Clone, Debug)]
pub struct ImageError(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    message: String,
    cause: Option<Arc<dyn Error + Send + Sync>>,
}

impl ImageError {
    #[cold]
    pub(crate) fn new(message: impl Display) -> Self {
        Self(Box::new(Details { message: message.to_string(), cause: None }))
    }

    pub(crate) fn truncated(format: &str) -> Self {
        Self::new(format_args!("truncated {format} image"))
    }

    /// Quotes `reason` in our style: one line in lowercase.
    pub(crate) fn unreadable(format: &str, reason: impl Display) -> Self {
        let reason = reason.to_string().to_lowercase();
        let reason = reason.lines().next().unwrap_or_default().trim_matches(['"', '.', ' ']);
        Self::new(format_args!("unreadable {format} image: {reason}"))
    }

    /// Keeps the error of a decoding library.
    pub(crate) fn caused_by(mut self, cause: impl Error + Send + Sync + 'static) -> Self {
        self.0.cause = Some(Arc::new(cause));
        self
    }
}

/// Causes cannot be compared, so errors are equal if their messages are.
impl PartialEq for ImageError {
    fn eq(&self, other: &Self) -> bool {
        self.0.message == other.0.message
    }
}

impl Eq for ImageError {}

impl Display for ImageError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl Error for ImageError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.cause.as_deref()?)
    }
}
