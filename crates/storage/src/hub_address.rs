//! The parts of an `hf://` URL.

use forebay_plan::{Error, Result};

use crate::url::{HUB_SCHEME, percent_decode};

pub(crate) const MODELS: &str = "models";
pub(crate) const DATASETS: &str = "datasets";
const KINDS: [&str; 3] = [MODELS, DATASETS, "spaces"];

/// `hf://[KIND/]OWNER/NAME[@REVISION][/PATH]`.
#[derive(Debug)]
pub(crate) struct Address<'a> {
    /// The kind of repository, as the hub's API spells it.
    pub kind: &'static str,
    pub owner: &'a str,
    pub name: &'a str,
    /// A branch, a tag or a commit, as the hub knows it.
    pub revision: String,
    /// The names in the path.
    pub path: Vec<&'a str>,
    /// The URL up to the path, as it was spelled.
    pub root: String,
    names_revision: bool,
}

/// The names between a URL's slashes.
fn split(url: &str) -> Vec<&str> {
    url.split('/').skip(1).filter(|part| !part.is_empty()).collect()
}

/// The kind of repository that `parts` begin with, and the parts after it.
fn split_kind<'a, 'b>(parts: &'b [&'a str]) -> (&'static str, &'b [&'a str]) {
    match KINDS.into_iter().find(|kind| parts.first() == Some(kind)) {
        Some(kind) => (kind, &parts[1..]),
        None => (MODELS, parts),
    }
}

impl<'a> Address<'a> {
    pub fn parse(url: &'a str) -> Result<Self> {
        let invalid = |problem: &str| {
            Error::pipeline(format!(
                "{problem}; write hf://datasets/OWNER/NAME[@REVISION]/PATH, or for a model \
                 hf://OWNER/NAME[@REVISION]/PATH"
            ))
            .in_file(url)
        };
        let parts = split(url);
        let (kind, [owner, name, rest @ ..]) = split_kind(&parts) else {
            return Err(invalid("the repository's owner or name is missing"));
        };
        let (name, spelled) = match name.split_once('@') {
            Some((name, revision)) => (name, Some(revision)),
            None => (*name, None),
        };
        if !is_plain_name(owner) || !is_plain_name(name) {
            return Err(invalid("the repository's owner or name is not a plain name"));
        }
        let (revision, path) = match (spelled, rest) {
            (None, _) => ("main".to_owned(), rest),
            (Some("~parquet"), _) => ("refs/convert/parquet".to_owned(), rest),
            (Some("refs"), [group @ ("convert" | "pr"), leaf, path @ ..]) => {
                (format!("refs/{group}/{leaf}"), path)
            }
            (Some(revision), _) => (percent_decode(revision), rest),
        };
        if matches!(&*revision, "" | ".") || revision.contains("..") || has_control(&revision) {
            return Err(invalid("the revision is not a branch, a tag or a commit"));
        }
        if path.iter().any(|name| matches!(*name, "." | "..") || has_control(name)) {
            return Err(invalid("a path must not hold control characters or the parts . and .."));
        }
        let root = format!("{HUB_SCHEME}{}", parts[..parts.len() - path.len()].join("/"));
        let (path, names_revision) = (path.to_vec(), spelled.is_some());
        Ok(Self { kind, owner, name, revision, path, root, names_revision })
    }
}

fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: u8| c.is_ascii_alphanumeric() || b"-._".contains(&c);
    !matches!(name, "" | "." | "..") && name.bytes().all(is_plain)
}

fn has_control(text: &str) -> bool {
    text.contains(|c: char| c.is_ascii_control())
}

/// Whether a prefix of `--allow` covers `url`. One that names no revision covers them all.
pub(crate) fn covers(prefix: &str, url: &str) -> bool {
    let parts = split(prefix);
    let (true, Ok(url)) = (prefix.starts_with("hf:/"), Address::parse(url)) else { return false };
    match split_kind(&parts) {
        _ if parts.is_empty() => true,
        (kind, []) => kind == url.kind,
        (kind, [owner]) => (kind, *owner) == (url.kind, url.owner),
        _ => Address::parse(prefix).is_ok_and(|prefix| {
            (prefix.kind, prefix.owner, prefix.name) == (url.kind, url.owner, url.name)
                && (!prefix.names_revision || prefix.revision == url.revision)
                && url.path.starts_with(&prefix.path)
        }),
    }
}
