//! Between Forebay's own types and their messages. Errors become gRPC statuses here and nowhere else.

use forebay_plan::{Error, ErrorKind, Result, Span};
use prost::Message;
use tonic::{Code, Status};

use crate::v1::{self, FailureKind, fetch_request, fetch_response};
use crate::v1::{read_request, read_response, work_request, work_response};

const KINDS: [(ErrorKind, FailureKind, Code); 6] = [
    (ErrorKind::Internal, FailureKind::Internal, Code::Internal),
    (ErrorKind::Pipeline, FailureKind::Pipeline, Code::InvalidArgument),
    (ErrorKind::Data, FailureKind::Data, Code::FailedPrecondition),
    (ErrorKind::Unavailable, FailureKind::Unavailable, Code::Unavailable),
    (ErrorKind::Access, FailureKind::Access, Code::PermissionDenied),
    (ErrorKind::State, FailureKind::State, Code::FailedPrecondition),
];

/// A status travels in HTTP/2 headers, which peers limit to about 8 KiB.
const MAX_STATUS_MESSAGE: usize = 1500;

fn row(kind: ErrorKind) -> (ErrorKind, FailureKind, Code) {
    KINDS.into_iter().find(|row| row.0 == kind).unwrap_or(KINDS[0])
}

impl From<&Error> for v1::Failure {
    fn from(error: &Error) -> Self {
        Self {
            kind: row(error.kind()).1.into(),
            message: error.message().into(),
            path: error.path().map(Into::into),
            record: error.record(),
        }
    }
}

impl From<v1::Failure> for Error {
    fn from(failure: v1::Failure) -> Self {
        let kind = KINDS.into_iter().find(|row| row.1 == failure.kind()).unwrap_or(KINDS[0]).0;
        let error = failure.path.into_iter().fold(Self::new(kind, failure.message), Self::in_file);
        failure.record.into_iter().fold(error, Self::at_record)
    }
}

/// The status that ends a call with `error`.
pub fn to_status(error: Error) -> Status {
    let shorten = |mut text: String| {
        if text.len() > MAX_STATUS_MESSAGE {
            text.truncate(text.floor_char_boundary(MAX_STATUS_MESSAGE));
            text.push_str("...");
        }
        text
    };
    let mut failure = v1::Failure::from(&error);
    failure.message = shorten(failure.message);
    let details = failure.encode_to_vec().into();
    Status::with_details(row(error.kind()).2, shorten(error.to_string()), details)
}

/// The error behind a status. One that Forebay did not send is a fault of the connection.
pub fn from_status(status: Status) -> Error {
    if let Ok(failure) = v1::Failure::decode(status.details())
        && failure.kind() != FailureKind::Unspecified
    {
        return failure.into();
    }
    match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => Error::access(status.message()),
        Code::OutOfRange => Error::pipeline(format!(
            "a message is over the size limit ({}); name many files with a pattern, not a list",
            status.message().trim_start_matches("Error, ")
        )),
        Code::Unimplemented => {
            Error::pipeline("that address serves something else; check the host and the port")
        }
        _ => std::error::Error::source(&status)
            .map_or_else(|| Error::unavailable(status.message()), crate::transport::broken),
    }
}

impl From<Span> for v1::Span {
    fn from(Span { epoch, start, end }: Span) -> Self {
        Self { epoch, start, end }
    }
}

impl TryFrom<v1::Span> for Span {
    type Error = Error;

    fn try_from(span: v1::Span) -> Result<Self> {
        Self::new(span.epoch, span.start, span.end)
    }
}

impl v1::Bottleneck {
    /// Its name in metrics and in `forebay status`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unspecified | Self::None => "none",
            Self::Cpu => "cpu",
            Self::Storage => "storage",
            Self::Network => "network",
        }
    }
}

macro_rules! envelopes {
    ($($module:ident => $message:ident),*) => {$(
        impl From<$module::Kind> for v1::$message {
            #[allow(clippy::needless_update)]
            fn from(kind: $module::Kind) -> Self {
                Self { kind: Some(kind), ..Self::default() }
            }
        }
    )*};
}
envelopes!(fetch_request => FetchRequest, fetch_response => FetchResponse);
envelopes!(read_request => ReadRequest, read_response => ReadResponse);
envelopes!(work_request => WorkRequest, work_response => WorkResponse);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_error_survives_a_status() {
        for (kind, ..) in KINDS {
            let error = Error::new(kind, "bad é").in_file("/a b").at_record(0);
            assert_eq!(from_status(to_status(error.clone())), error);
        }
        assert_eq!(from_status(Status::cancelled("gone")).kind(), ErrorKind::Unavailable);
    }
}
