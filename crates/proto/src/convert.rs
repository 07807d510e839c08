//! Between Forebay's own types and their messages. Errors become gRPC statuses here and nowhere else.

use forebay_plan::{Error, ErrorKind, ErrorOrigin, Result, Span, Unit};
use prost::Message;
use tonic::{Code, Status};

use crate::failures::broken;
use crate::v1::{self, FailureKind, FailureOrigin, fetch_request, fetch_response};
use crate::v1::{
    read_records_response, read_request, read_response, unit, work_request, work_response,
};

const KINDS: [(ErrorKind, FailureKind, Code); 7] = [
    (ErrorKind::Internal, FailureKind::Internal, Code::Internal),
    (ErrorKind::Pipeline, FailureKind::Pipeline, Code::InvalidArgument),
    (ErrorKind::Data, FailureKind::Data, Code::FailedPrecondition),
    (ErrorKind::Unavailable, FailureKind::Unavailable, Code::Unavailable),
    (ErrorKind::Access, FailureKind::Access, Code::PermissionDenied),
    (ErrorKind::State, FailureKind::State, Code::FailedPrecondition),
    // An older reader goes by the code, and would take `Cancelled` for an outage.
    (ErrorKind::Cancelled, FailureKind::Cancelled, Code::PermissionDenied),
];

/// A status travels in HTTP/2 headers, which peers limit to about 8 KiB.
const MAX_STATUS_MESSAGE: usize = 1500;

/// The wire's name for `kind`, and the code of a call that fails with it.
fn encode_kind(kind: ErrorKind) -> (FailureKind, Code) {
    match KINDS.into_iter().find(|(known, ..)| *known == kind) {
        Some((_, failure_kind, code)) => (failure_kind, code),
        None => (FailureKind::Internal, Code::Internal),
    }
}

fn decode_kind(failure_kind: FailureKind) -> ErrorKind {
    match KINDS.into_iter().find(|(_, known, _)| *known == failure_kind) {
        Some((kind, ..)) => kind,
        None => ErrorKind::Internal,
    }
}

fn encode_origin(origin: Option<ErrorOrigin>) -> FailureOrigin {
    match origin {
        Some(ErrorOrigin::Storage) => FailureOrigin::Storage,
        Some(ErrorOrigin::Network) => FailureOrigin::Network,
        _ => FailureOrigin::None,
    }
}

fn decode_origin(failure: &v1::Failure) -> Option<ErrorOrigin> {
    match failure.origin() {
        FailureOrigin::Storage => Some(ErrorOrigin::Storage),
        FailureOrigin::Network => Some(ErrorOrigin::Network),
        // The first release sends no origin, and names a file in an outage only if storage failed.
        FailureOrigin::Unspecified
            if failure.kind() == FailureKind::Unavailable && failure.path.is_some() =>
        {
            Some(ErrorOrigin::Storage)
        }
        FailureOrigin::Unspecified | FailureOrigin::None => None,
    }
}

impl From<&Error> for v1::Failure {
    fn from(error: &Error) -> Self {
        let (kind, _) = encode_kind(error.kind());
        Self {
            kind: kind.into(),
            message: error.message().into(),
            path: error.path().map(Into::into),
            record: error.record(),
            origin: encode_origin(error.origin()).into(),
            stage: error.stage().map(|index| index as u32),
        }
    }
}

impl From<v1::Failure> for Error {
    fn from(failure: v1::Failure) -> Self {
        let origin = decode_origin(&failure);
        let mut error = Self::new(decode_kind(failure.kind()), failure.message);
        if let Some(origin) = origin {
            error = error.with_origin(origin);
        }
        if let Some(path) = failure.path {
            error = error.in_file(path);
        }
        if let Some(record) = failure.record {
            error = error.at_record(record);
        }
        if let Some(index) = failure.stage {
            error = error.with_stage(index as usize);
        }
        error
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
    let (_, code) = encode_kind(error.kind());
    Status::with_details(code, shorten(error.to_string()), details)
}

/// The error behind a status. One that Forebay did not send is a fault of the connection.
pub fn from_status(status: Status) -> Error {
    if let Ok(failure) = v1::Failure::decode(status.details())
        && failure.kind() != FailureKind::Unspecified
    {
        return failure.into();
    }
    let error = match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => Error::access(status.message()),
        Code::OutOfRange => Error::pipeline(format!(
            "a message is over the size limit ({}); name many files with a pattern, not a list",
            status.message().trim_start_matches("Error, ")
        )),
        Code::Unimplemented => {
            Error::pipeline("that address serves something else; check the host and the port")
        }
        _ => match std::error::Error::source(&status) {
            Some(cause) => broken(cause),
            None => Error::unavailable(status.message()),
        },
    };
    error.with_origin(ErrorOrigin::Network).caused_by(status)
}

/// Whether something else answered at the server's address. If the server has answered there before,
/// that is a proxy with no route to it for now.
pub fn is_misrouted(error: &Error) -> bool {
    let mut statuses =
        forebay_plan::causes(error).filter_map(|cause| cause.downcast_ref::<Status>());
    statuses.any(|status| status.code() == Code::Unimplemented)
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

impl From<Unit> for v1::Unit {
    fn from(unit: Unit) -> Self {
        let kind = match unit {
            Unit::Window(_, span) => unit::Kind::Window(span.into()),
            Unit::Block(_, first) => unit::Kind::Block(first),
        };
        Self { kind: Some(kind), input: unit.input() }
    }
}

impl TryFrom<v1::Unit> for Unit {
    type Error = Error;

    fn try_from(unit: v1::Unit) -> Result<Self> {
        match unit.kind {
            Some(unit::Kind::Window(span)) if span.start < span.end => {
                Ok(Self::Window(unit.input, span.try_into()?))
            }
            Some(unit::Kind::Block(first)) => Ok(Self::Block(unit.input, first)),
            _ => Err(Error::pipeline("that is no window or block")),
        }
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
envelopes!(read_records_response => ReadRecordsResponse);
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
    }

    #[test]
    fn the_origin_and_the_stage_survive_a_status() {
        for origin in [ErrorOrigin::Storage, ErrorOrigin::Network] {
            let error = Error::unavailable("down").with_origin(origin).with_stage(0);
            assert_eq!(from_status(to_status(error.clone())), error);
        }
    }

    #[test]
    fn a_status_that_forebay_did_not_send_is_a_fault_of_the_network() {
        let error = from_status(Status::cancelled("gone"));
        assert_eq!(
            (error.kind(), error.origin()),
            (ErrorKind::Unavailable, Some(ErrorOrigin::Network))
        );
        assert!(forebay_plan::causes(&error).any(|cause| cause.is::<Status>()));
    }

    #[test]
    fn an_outage_that_names_a_file_and_no_origin_comes_from_storage() {
        let origin = |kind: FailureKind, path: Option<&str>| {
            let failure =
                v1::Failure { kind: kind.into(), path: path.map(Into::into), ..Default::default() };
            Error::from(failure).origin()
        };
        assert_eq!(origin(FailureKind::Unavailable, Some("/a")), Some(ErrorOrigin::Storage));
        assert_eq!(origin(FailureKind::Unavailable, None), None);
        assert_eq!(origin(FailureKind::Data, Some("/a")), None);
    }
}
