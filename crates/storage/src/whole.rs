//! Reads a whole file that no listing has checked, because a record names it.

use std::{io, os::unix::fs::FileExt, time::Instant};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_plan::{Error, Result, human_bytes, shown_url};
use futures::future::BoxFuture;

use crate::{Allow, Storage, absolute, is_local, local, unavailable, url::scheme};

impl Storage {
    /// The bytes at `path`, which if it is relative begins at the folder or URL `root`. It is no
    /// pattern, and has to lead to a place within `allow`.
    ///
    /// A fault of the path or the file, such as that there is none, is of kind `Data` or `Pipeline`.
    pub fn load<'a>(
        &'a self,
        root: &'a str,
        path: &'a str,
        allow: &'a Allow,
        limit: u64,
    ) -> BoxFuture<'a, Result<Bytes>> {
        Box::pin(async move {
            let is_relative = !path.starts_with('/') && scheme(path).is_none();
            let url = if is_relative {
                format!("{root}/{path}")
            } else {
                absolute(path).map_err(|error| Error::data(error.message()))?
            };
            let shown = shown_url(&url).into_owned();
            let (start, allow, shared) = (Instant::now(), allow.clone(), self.0.clone());
            let loaded = if is_local(&url) {
                let root = is_relative.then(|| root.to_owned());
                let loaded = self.unblock(move || load_local(&url, root, &allow, limit)).await?;
                self.0.counters.read(1, 0);
                loaded
            } else {
                let get = async move {
                    allow.check(&url)?;
                    shared.remote.get(&url, &allow, limit).await?.ok_or_else(missing)
                };
                self.spawn(get).await?
            };
            let bytes = loaded.as_ref().map_or(0, |bytes| bytes.len() as u64);
            self.count_wait(start);
            self.count_own(bytes);
            self.0.counters.timed(start);
            self.0.counters.read(0, bytes);
            loaded.map_err(|error| error.in_file(shown))
        })
    }
}

/// It blocks.
fn load_local(path: &str, root: Option<String>, allow: &Allow, limit: u64) -> Result<Bytes> {
    allow.check(path)?;
    let fault = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => match &root {
            // Skipping would hide a mount that one worker lacks.
            Some(root) if !root.is_empty() && !has_entries(root) => unavailable(format!(
                "this host has no folder {root}, or an empty one; check load_file's root"
            )),
            _ => missing(),
        },
        io::ErrorKind::InvalidInput | io::ErrorKind::InvalidFilename => {
            Error::data("no file can have this name")
        }
        _ => local::fault(error, path),
    };
    let file = local::open_path(path).map_err(fault)?;
    allow.check_opened(&file, path)?;
    let metadata = file.metadata().map_err(fault)?;
    if !metadata.is_file() {
        return Err(Error::data("it is a folder or a device, not a file"));
    }
    check_size(metadata.len(), limit)?;
    let mut bytes = Buffer::stale(metadata.len() as usize);
    file.read_exact_at(&mut bytes, 0).map_err(fault)?;
    Ok(bytes.freeze())
}

/// A folder that may be entered but not listed is taken to have some.
fn has_entries(folder: &str) -> bool {
    match std::fs::read_dir(folder) {
        Ok(mut entries) => entries.next().is_some(),
        Err(error) => error.kind() == io::ErrorKind::PermissionDenied,
    }
}

fn missing() -> Error {
    Error::data("there is no such file; mend the path or load_file's root, or add skip_errors")
}

/// Refuses a file of over `limit` bytes.
pub(crate) fn check_size(size: u64, limit: u64) -> Result<()> {
    if size > limit {
        let limit = human_bytes(limit);
        return Err(Error::data(format!("it is over the limit of {limit} for one record")));
    }
    Ok(())
}
