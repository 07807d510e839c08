//! Why an issuer gave no key, in words that hold no secret.

use std::fmt;

use forebay_plan::Error;
use reqsign_core::ErrorKind;

use crate::remote::{Fault, connector::Answer, env::INSTANCE};

/// What STS and OAuth servers answer with 400 when the fault is their own.
const PASSING_CODES: [&str; 6] = [
    "Throttling",
    "ThrottlingException",
    "RequestLimitExceeded",
    "IDPCommunicationError",
    "slow_down",
    "temporarily_unavailable",
];

#[derive(Clone, Debug)]
pub(in crate::remote) struct NoKey {
    kind: Kind,
    reason: String,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// The settings or files here are at fault.
    Misconfigured,
    Refused,
    Unreachable,
    Failing,
}

impl NoKey {
    /// `answer` is the last that the issuer got before it failed with `error`.
    pub(super) fn new(error: &reqsign_core::Error, answer: &Answer, remedy: &str) -> Self {
        let host = &answer.host;
        let (kind, reason) = if answer.is_withheld {
            let remedy = format!("set {INSTANCE}=1 to allow that");
            (Kind::Misconfigured, format!("they come from the metadata address {host}; {remedy}"))
        } else if let Some(broken) = &answer.broken {
            (Kind::Unreachable, format!("{host} cannot be reached: {broken}"))
        } else if let Some(status) = answer.status.filter(|status| !status.is_success()) {
            let code = answer.code.as_ref().map_or(String::new(), |code| format!(" ({code})"));
            let reason = format!("{host} answered {}{code}", status.as_u16());
            let is_passing = matches!(status.as_u16(), 408 | 429 | 500..)
                || answer.code.as_deref().is_some_and(|code| PASSING_CODES.contains(&code));
            if is_passing {
                (Kind::Failing, reason)
            } else {
                (Kind::Refused, format!("{reason}; {remedy}"))
            }
        } else {
            // What follows the first clause may quote an answer or a program's output.
            let message = error.to_string();
            let clause = message.split(": ").next().unwrap_or_default();
            let clause = clause.split(". ").next().unwrap_or_default();
            let is_ours = error.kind() == ErrorKind::ConfigInvalid;
            (
                if is_ours { Kind::Misconfigured } else { Kind::Refused },
                format!("{clause}; {remedy}"),
            )
        };
        Self { kind, reason }
    }

    pub(super) fn unanswered() -> Self {
        Self { kind: Kind::Unreachable, reason: "their source did not answer in time".into() }
    }

    pub(super) fn unusable(remedy: &str) -> Self {
        let reason = format!("the key is empty, or holds spaces or odd characters; {remedy}");
        Self { kind: Kind::Refused, reason }
    }

    /// An issuer that `has_worked` is taken to work again, whatever it says now.
    pub fn to_fault(&self, has_worked: bool) -> Fault {
        let message = self.to_string();
        match self.kind {
            _ if has_worked => Fault::Failing(message),
            Kind::Failing => Fault::Failing(message),
            Kind::Unreachable => Fault::Unreachable { reason: message, cause: None },
            Kind::Refused => Fault::Refused(Error::access(message)),
            Kind::Misconfigured => Error::access(message).into(),
        }
    }
}

impl fmt::Display for NoKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot get credentials: {}", self.reason)
    }
}

impl std::error::Error for NoKey {}
