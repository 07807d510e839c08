//! Telling paths from URLs, and making paths absolute.

use std::path::PathBuf;

use forebay_plan::{Error, Result};

use crate::glob;

pub(crate) const HUB_SCHEME: &str = "hf://";

/// The part before `://`, if this is a URL.
pub(crate) fn scheme(url: &str) -> Option<&str> {
    let (scheme, _) = url.split_once("://")?;
    let plain = scheme.bytes().all(|c| c.is_ascii_alphanumeric() || b"+-.".contains(&c));
    (plain && !scheme.is_empty()).then_some(scheme)
}

/// Whether this is a path or a `file://` URL.
pub fn is_local(url: &str) -> bool {
    url.starts_with('/') || scheme(url).is_none_or(|scheme| scheme.eq_ignore_ascii_case("file"))
}

pub(crate) fn is_hub(url: &str) -> bool {
    url.starts_with(HUB_SCHEME)
}

/// Refuses a place for output that lies in a read-only store.
pub fn check_writable(url: &str) -> Result<()> {
    if is_hub(url) {
        return Err(Error::pipeline(format!(
            "cannot write to {url:?}, since hf:// is read-only; use a folder or a bucket"
        )));
    }
    Ok(())
}

/// Makes a relative path, `~` or a `file://` URL into an absolute path. Other URLs are kept.
///
/// The result is still a pattern: wildcards in the name of the working folder are escaped.
pub fn absolute(pattern: &str) -> Result<String> {
    if pattern.is_empty() || pattern.contains('\0') {
        return Err(Error::pipeline(format!("{pattern:?} is not a path")));
    }
    if !is_local(pattern) {
        return Ok(pattern.to_owned());
    }
    let decoded;
    let (mut base, rest) = if let Some(scheme) = scheme(pattern) {
        let path = &pattern[scheme.len() + 3..];
        let path = path.strip_prefix("localhost").unwrap_or(path);
        if !path.starts_with('/') {
            return Err(Error::pipeline(format!(
                "{pattern:?} names a host; write file:///path, with three slashes"
            )));
        }
        decoded = percent_decode(path);
        (String::new(), decoded.as_str())
    } else if pattern.starts_with('/') {
        (String::new(), pattern)
    } else if pattern == "~" || pattern.starts_with("~/") {
        (folder(std::env::home_dir(), "home")?, &pattern[1..])
    } else {
        (folder(std::env::current_dir().ok(), "working")?, pattern)
    };
    // The working folder holds no links, so only there does `..` surely undo the name before it.
    let mut exact = !pattern.starts_with('~');
    for name in rest.split('/').filter(|name| !matches!(*name, "" | ".")) {
        exact &= name == "..";
        if exact {
            base.truncate(base.rfind('/').unwrap_or(0));
        } else {
            base.push('/');
            base.push_str(name);
        }
    }
    Ok(if base.is_empty() { "/".into() } else { base })
}

/// The folders that a pattern's matches may lie under, each with its closing slash: the pattern
/// itself, and what comes before the first wildcard in each expansion of its braces.
pub fn roots(pattern: &str) -> Result<Vec<String>> {
    let mut pattern = absolute(pattern)?;
    // A bucket's listing drops the empty parts of a key.
    if let Some((scheme, rest)) = pattern.split_once("://")
        && !is_local(&pattern)
        && !scheme.starts_with("http")
    {
        let parts: Vec<_> = rest.split('/').filter(|part| !part.is_empty()).collect();
        pattern = format!("{scheme}://{}", parts.join("/"));
    }
    let pattern = pattern.trim_end_matches('/');
    let mut roots = vec![glob::unescape(pattern) + "/"];
    for pattern in glob::expand(pattern)? {
        let plain = pattern.split('/').take_while(|part| !glob::has_wildcard(part));
        roots.push(plain.map(|part| glob::unescape(part) + "/").collect());
    }
    Ok(roots)
}

fn folder(path: Option<PathBuf>, which: &str) -> Result<String> {
    let path = path.and_then(|path| path.into_os_string().into_string().ok()).ok_or_else(|| {
        Error::pipeline(format!("the {which} folder is missing or not UTF-8; use an absolute path"))
    })?;
    Ok(glob::escape(path.trim_end_matches('/')))
}

/// Undoes `%20` and the like. Text that would not come out as UTF-8 is kept.
pub(crate) fn percent_decode(text: &str) -> String {
    let (mut bytes, mut rest) = (Vec::new(), text.as_bytes());
    while let [first, tail @ ..] = rest {
        let digit = |index: usize| char::from(*tail.get(index)?).to_digit(16);
        rest = if let (b'%', Some(high), Some(low)) = (first, digit(0), digit(1)) {
            bytes.push((high * 16 + low) as u8);
            &tail[2..]
        } else {
            bytes.push(*first);
            tail
        };
    }
    String::from_utf8(bytes).unwrap_or_else(|_| text.to_owned())
}
