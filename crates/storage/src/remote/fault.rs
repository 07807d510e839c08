//! Failed requests, sorted by what to do next.

use std::time::Duration;

use forebay_plan::{Error, causes};
use reqsign_core::time::Timestamp;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug)]
pub(super) enum Fault {
    /// Trying again will not help.
    Fatal(Error),
    /// The connection could not be made, or broke.
    Unreachable { reason: String, cause: Option<Cause> },
    /// The server reported a fault of its own.
    Failing(String),
    /// The server wants fewer requests, and may have said for how long.
    Throttled(Option<Duration>),
    /// A quota is used up, and the server has said when it is renewed. `what` completes
    /// "waiting for ...".
    RateLimited { wait: Duration, what: String },
    /// The region, a signed URL or the credentials were out of date. If new ones fail too, this is
    /// the error.
    Stale(Error),
    /// As `Stale`, for a request that worked before. The keys may be changing hands just now, so it
    /// gets a few seconds.
    Lapsed(Error),
    /// The source of credentials has refused to give the first key. That too gets a few seconds.
    Refused(Error),
    /// There is no such object, or it is not the version that was asked for.
    Gone,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Fault {
    /// The fault that an unsuccessful answer stands for.
    pub fn of_status(status: http::StatusCode, retry_after: Option<Duration>) -> Self {
        let message = format!("the server answered {status}").to_lowercase();
        match status.as_u16() {
            404 | 410 | 412 | 416 => Self::Gone,
            429 | 503 => Self::Throttled(retry_after),
            408 | 500 | 502 | 504.. => Self::Failing(message),
            401 | 403 => Error::access(message).into(),
            _ => Error::unavailable(message).into(),
        }
    }

    /// The fault for a request that got no whole answer.
    pub fn of_transport(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        // The outer messages repeat the URL, which may be signed.
        let reason = causes(&error).last().unwrap_or(&error).to_string().to_lowercase();
        let is_untrusted = causes(&error).any(|cause| {
            matches!(cause.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
        });
        if is_untrusted {
            let hint = "to trust a private authority, set SSL_CERT_FILE";
            return Error::access(format!("{reason}; {hint}")).caused_by(error).into();
        }
        Self::Unreachable { reason, cause: Some(error.into()) }
    }

    /// The same for reqwest's errors, which would otherwise keep a URL that may be signed.
    pub fn of_reqwest(error: reqwest::Error) -> Self {
        Self::of_transport(error.without_url())
    }
}

/// A value from the headers of an answer.
pub(super) fn header<'a>(headers: &'a http::HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The wait that `Retry-After` asks for, in seconds or until a date.
pub(super) fn retry_after(headers: &http::HeaderMap) -> Option<Duration> {
    let value = header(headers, "retry-after")?;
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let parse = |date: &str| Timestamp::parse_rfc2822(date).ok();
    // The server's own clock is the one that the date goes by.
    let now = header(headers, "date").and_then(parse).unwrap_or_else(Timestamp::now);
    let seconds = parse(value)?.as_second() - now.as_second();
    Some(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}
