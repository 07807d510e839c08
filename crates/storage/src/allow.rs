//! Which data a server may read.

use std::{
    os::fd::AsRawFd,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use forebay_plan::{Error, Result};

use crate::{
    absolute,
    glob::escape,
    hub_address, is_local, unescape,
    url::{is_hub, percent_decode, scheme},
};

/// The folders and URL prefixes given to `--allow`.
#[derive(Clone, Debug)]
pub struct Allow(Option<Arc<Prefixes>>);

#[derive(Debug, Default)]
struct Prefixes {
    /// With links resolved.
    folders: Vec<PathBuf>,
    /// With no closing slash.
    urls: Vec<String>,
}

impl Allow {
    /// No restriction.
    pub fn all() -> Self {
        Self(None)
    }

    pub(crate) fn is_all(&self) -> bool {
        self.0.is_none()
    }

    /// Only what lies under these folders and URLs. A prefix is a whole number of path parts:
    /// `/data` does not cover `/data2`. A bare scheme such as `s3://` covers every bucket.
    pub fn prefixes(prefixes: &[String]) -> Result<Self> {
        let mut all = Prefixes::default();
        for prefix in prefixes {
            let prefix = absolute(prefix).map_err(|error| error.context("--allow"))?;
            if is_local(&prefix) {
                all.folders.push(resolve(Path::new(&unescape(&prefix))));
            } else if is_plain(&prefix) {
                all.urls.push(prefix.strip_suffix('/').unwrap_or(&prefix).to_owned());
            } else {
                return Err(Error::pipeline(format!("--allow {prefix:?} must not hold . or ..")));
            }
        }
        Ok(Self(Some(Arc::new(all))))
    }

    /// The prefixes from which [`Self::prefixes`] makes it again, unless it has no restriction.
    pub fn to_prefixes(&self) -> Option<Vec<String>> {
        let Prefixes { folders, urls } = self.0.as_deref()?;
        let folders = folders.iter().map(|folder| escape(&folder.to_string_lossy()));
        Some(folders.chain(urls.iter().map(|url| format!("{url}/"))).collect())
    }

    /// Refuses `other` if it reaches outside these prefixes.
    pub fn check_covers(&self, other: &Self) -> Result<()> {
        let Some(Prefixes { folders, urls }) = other.0.as_deref() else { return Ok(()) };
        folders.iter().try_for_each(|folder| self.check(&folder.to_string_lossy()))?;
        urls.iter().try_for_each(|url| self.check(&format!("{url}/")))
    }

    /// Refuses a file that was opened as `path`, if a link was changed since that was checked.
    pub(crate) fn check_opened(&self, file: &std::fs::File, path: &str) -> Result<()> {
        let Some(prefixes) = &self.0 else { return Ok(()) };
        // Only Linux tells where an open file lies.
        match std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())) {
            Ok(real) if !prefixes.folders.iter().any(|folder| real.starts_with(folder)) => {
                Err(outside(path))
            }
            _ => Ok(()),
        }
    }

    /// Refuses an absolute path or a URL that leads outside the prefixes. It may block on the disk.
    pub fn check(&self, url: &str) -> Result<()> {
        let Some(prefixes) = &self.0 else { return Ok(()) };
        if !is_local(url) {
            return self.prefix_of(url).map(drop);
        }
        let path = resolve(Path::new(url));
        let inside = prefixes.folders.iter().any(|folder| path.starts_with(folder));
        if inside && url.starts_with('/') { Ok(()) } else { Err(outside(url)) }
    }

    /// The allowed prefix that covers a URL.
    pub(crate) fn prefix_of<'a>(&'a self, url: &'a str) -> Result<&'a str> {
        let prefix = match &self.0 {
            Some(all) => all.urls.iter().map(String::as_str).find(|prefix| covers(prefix, url)),
            None => scheme(url).map(|scheme| &url[..scheme.len() + 2]),
        };
        prefix.ok_or_else(|| outside(url))
    }
}

fn outside(url: &str) -> Error {
    Error::access(
        "this lies or leads outside the data that the service may read; add its location to the \
         dispatcher's --allow",
    )
    .in_file(url)
}

/// Whether `url` is `prefix`, or lies under it.
pub(crate) fn covers(prefix: &str, url: &str) -> bool {
    if is_hub(url) {
        return hub_address::covers(prefix, url) && is_plain(url);
    }
    let under = |rest: &str| rest.is_empty() || rest.starts_with('/');
    url.strip_prefix(prefix).is_some_and(under) && is_plain(url)
}

/// Whether no server could read a part of this URL as a step upwards, however often it decodes.
fn is_plain(url: &str) -> bool {
    let mut url = url.to_owned();
    for _ in 0..4 {
        // URL parsers drop tabs and line ends, and some servers drop what follows a semicolon.
        url.retain(|c| !c.is_ascii_control());
        if url.split(['/', '\\', ';', '?', '#']).any(|part| matches!(part.trim(), "." | "..")) {
            return false;
        }
        let decoded = percent_decode(&url);
        if decoded == url {
            // Text that does not decode as UTF-8 may still hide an encoded dot or slash.
            let url = url.to_ascii_lowercase();
            return !["%2e", "%2f", "%5c", "%25"].iter().any(|code| url.contains(code));
        }
        url = decoded;
    }
    false
}

/// Where `path` leads, following links as far as it exists.
fn resolve(path: &Path) -> PathBuf {
    if let Ok(real) = path.canonicalize() {
        return real;
    }
    let mut real = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    real
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_allowed_at_any_revision_unless_one_is_named() {
        for (prefix, url, is_allowed) in [
            ("hf://", "hf://datasets/o/n/x", true),
            ("s3://", "hf://datasets/o/n/x", false),
            ("hf://datasets", "hf://datasets/o/n/x", true),
            ("hf://datasets", "hf://o/n/x", false),
            ("hf://datasets/o", "hf://datasets/o/n@v1/x", true),
            ("hf://datasets/o", "hf://datasets/o2/n/x", false),
            ("hf://o", "hf://models/o/n", true),
            ("hf://o", "hf://datasets/o/n", false),
            ("hf://datasets/o/n/", "hf://datasets/o/n@refs%2Fpr%2F1/x", true),
            ("hf://datasets/o/n", "hf://datasets/o/n2/x", false),
            ("hf://datasets/o/n", "hf://datasets/o/n/../n2/x", false),
            ("hf://datasets/o/n", "hf://datasets/o/n@..%2F..%2Fn2/x", false),
            ("hf://datasets/o/n/a", "hf://datasets/o/n@refs/pr/1/a/x", true),
            ("hf://datasets/o/n/a", "hf://datasets/o/n/a2/x", false),
            ("hf://datasets/o/n@main", "hf://datasets/o/n/x", true),
            ("hf://datasets/o/n@v1", "hf://datasets/o/n/x", false),
            ("hf://datasets/o/n@~parquet", "hf://datasets/o/n@refs/convert/parquet/x", true),
        ] {
            let allow = Allow::prefixes(&[prefix.into()]).unwrap();
            assert_eq!(allow.check(url).is_ok(), is_allowed, "{prefix} {url}");
        }
    }

    #[test]
    fn urls_stay_under_their_prefix() {
        let allow = Allow::prefixes(&["s3://b/data/".into(), "http://host".into()]).unwrap();
        for url in ["s3://b/data", "s3://b/data/a%20b..c", "http://host/x"] {
            assert!(allow.check(url).is_ok(), "{url}");
        }
        for url in [
            "s3://b/data2/x",
            "s3://b/data/../x",
            "http://host.example/x",
            "http://host@other/x",
            "http://host/%2e%2E/x",
            "http://host/%252e%252e%252fx",
            "http://host/%ff/%2e%2e/x",
            "http://host/.\t./x",
            "/etc",
        ] {
            assert!(allow.check(url).unwrap_err().message().contains("--allow"), "{url}");
        }
    }
}
