//! What the hub's refusals mean, and their remedies.

use forebay_plan::Error;
use reqwest::{Response, StatusCode};

use crate::hub_address::{Address, MODELS};
use crate::remote::fault::header;

const LOG_IN: &str = "set HF_TOKEN or run `hf auth login` wherever the data is listed or read";

fn code(response: &Response) -> Option<&str> {
    header(response.headers(), "x-error-code")
}

/// Whether the repository and the revision exist, but the path does not. Mirrors may send no code.
pub(super) fn is_missing_entry(response: &Response) -> bool {
    response.status() == StatusCode::NOT_FOUND
        && matches!(code(response), None | Some("EntryNotFound"))
}

pub(super) fn is_missing_revision(response: &Response) -> bool {
    code(response) == Some("RevisionNotFound")
}

/// The error for an answer that waiting will not change.
pub(super) fn explain(response: &Response, address: &Address, has_token: bool) -> Option<Error> {
    let Address { owner, name, revision, .. } = address;
    let message = header(response.headers(), "x-error-message").unwrap_or_default();
    let problem = match (response.status().as_u16(), code(response)) {
        (_, Some("RevisionNotFound")) => {
            return Some(Error::pipeline(format!(
                "{owner}/{name} has no branch, tag or commit {revision:?}; check the revision, and \
                 write a slash in a branch's name as %2F"
            )));
        }
        (_, Some("GatedRepo")) if has_token => format!(
            "{owner}/{name} is gated; ask for access on its page on the hub, and use a token that \
             may read gated repositories"
        ),
        (_, Some("GatedRepo")) => format!(
            "{owner}/{name} is gated, and no token was sent; ask for access on its page on the \
             hub, and {LOG_IN}"
        ),
        (_, Some("EgressLimitReached")) => {
            "the hub's limit on downloaded bytes is reached; check the account's plan".into()
        }
        (403, _) if message.contains("disabled") => {
            format!("{owner}/{name} has been disabled; see its page on the hub")
        }
        (401, _) if has_token && message.contains("Invalid credentials") => {
            format!("the hub does not accept the token; make a new one, and {LOG_IN}")
        }
        // The hub does not tell strangers whether a private repository exists.
        (401 | 403 | 404, _) => {
            let hint =
                if address.kind == MODELS { " (a data set's begins hf://datasets/)" } else { "" };
            let remedy = if has_token { "that the token may read it" } else { LOG_IN };
            format!(
                "{owner}/{name} does not exist or is private; check the URL{hint}, and {remedy}"
            )
        }
        _ => return None,
    };
    Some(Error::access(problem))
}
