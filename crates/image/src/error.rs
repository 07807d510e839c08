//! The crate's error.

use std::fmt::{self, Display};

/// Why an image could not be decoded or rendered, as a short lowercase message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageError(String);

impl ImageError {
    #[cold]
    pub(crate) fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }

    pub(crate) fn truncated(format: &str) -> Self {
        Self::new(format_args!("truncated {format} image"))
    }

    /// Quotes a decoder's complaint in our style.
    pub(crate) fn unreadable(format: &str, cause: impl Display) -> Self {
        let cause = cause.to_string().to_lowercase();
        let cause = cause.lines().next().unwrap_or_default().trim_matches(['"', '.', ' ']);
        Self::new(format_args!("unreadable {format} image: {cause}"))
    }
}

impl Display for ImageError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for ImageError {}
