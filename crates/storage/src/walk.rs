//! Listing local files.

use std::{
    fs::{self, Metadata},
    io::ErrorKind,
    os::unix::fs::MetadataExt,
};

use forebay_plan::{Error, File, Result};

use crate::{Allow, Filter, glob, local};

/// The files that an absolute pattern names, in any order. It blocks.
pub(crate) fn list(pattern: &str, allow: &Allow, filter: &Filter) -> Result<Vec<File>> {
    let mut walk = Walk { allow, filter, files: Vec::new(), ancestors: Vec::new() };
    // A name that exists is taken as it is, whatever characters it has.
    let plain = glob::unescape(pattern);
    if allow.check(&plain).is_ok() && fs::symlink_metadata(&plain).is_ok() {
        walk.visit(plain, &[])?;
        return if walk.files.is_empty() { Err(filter.no_match(pattern)) } else { Ok(walk.files) };
    }
    for pattern in glob::expand(pattern)? {
        let parts: Vec<&str> = pattern.split('/').skip(1).collect();
        let plain = parts.iter().take_while(|part| !glob::has_wildcard(part)).count();
        let start = format!("/{}", glob::unescape(&parts[..plain].join("/")));
        let before = walk.files.len();
        walk.visit(start, &parts[plain..])?;
        if walk.files.len() == before {
            return Err(filter.no_match(&pattern));
        }
    }
    Ok(walk.files)
}

/// The names of the folders in `path`, or none if that is no folder. It blocks.
pub(crate) fn subfolders(path: &str) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let is_folder = |entry: &fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| !kind.is_file() && entry.path().is_dir())
    };
    entries.filter(is_folder).filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

pub(crate) fn holds_own(path: &str) -> bool {
    let mut entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().ends_with(crate::OWN_SUFFIX))
}

struct Walk<'a> {
    allow: &'a Allow,
    filter: &'a Filter,
    files: Vec<File>,
    /// The folders being listed, to notice a link that loops.
    ancestors: Vec<(u64, u64)>,
}

impl Walk<'_> {
    /// Adds what `parts` match from `path` on.
    fn visit(&mut self, path: String, parts: &[&str]) -> Result<()> {
        self.allow.check(&path)?;
        let metadata = match fs::metadata(&path) {
            Ok(metadata) => metadata,
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                if parts.is_empty() && fs::symlink_metadata(&path).is_ok() {
                    return Err(Error::data("the link leads nowhere; remove it").in_file(path));
                }
                return Ok(());
            }
            Err(error) => return Err(local::fault(error, &path)),
        };
        match parts {
            _ if metadata.is_dir() => self.visit_folder(&path, &metadata, parts),
            [] if metadata.is_file() => self.add(path, &metadata),
            [] => Err(Error::data("this is a pipe or a device; save it as a file").in_file(path)),
            _ => Ok(()),
        }
    }

    fn visit_folder(&mut self, path: &str, metadata: &Metadata, parts: &[&str]) -> Result<()> {
        let child = |name: &str| format!("{}/{name}", path.trim_end_matches('/'));
        let parts = if parts == ["**"] { &[] } else { parts };
        let deep = parts.first().is_none_or(|part| *part == "**");
        let identity = (metadata.dev(), metadata.ino());
        if deep && self.ancestors.contains(&identity) {
            return Ok(());
        }
        if let [part, rest @ ..] = parts {
            let plain = child(&glob::unescape(part));
            if deep {
                self.visit_folder(path, metadata, rest)?;
            } else if !glob::has_wildcard(part) || fs::symlink_metadata(&plain).is_ok() {
                return self.visit(plain, rest);
            }
        }
        let depth = self.ancestors.len();
        if deep {
            self.ancestors.push(identity);
        }
        let fault = |error| local::fault(error, path);
        for entry in fs::read_dir(path).map_err(fault)? {
            let entry = entry.map_err(fault)?;
            let (raw, kind) = (entry.file_name(), entry.file_type().map_err(fault)?);
            let name = raw.to_string_lossy();
            let taken = if deep {
                !glob::is_litter(&name)
                    && (kind.is_dir()
                        || (kind.is_symlink() && entry.path().is_dir())
                        || (parts.is_empty() && self.filter.takes(&name)))
            } else {
                glob::matches(parts[0], &name)
            };
            let rest = if deep { parts } else { &parts[1..] };
            if !taken {
                continue;
            } else if raw.to_str().is_none() {
                return Err(Error::data("the name is not UTF-8; rename it").in_file(child(&name)));
            } else if kind.is_dir() || kind.is_symlink() {
                self.visit(child(&name), rest)?;
            } else if kind.is_file() && rest.is_empty() {
                // A plain file in an allowed folder is allowed, which spares resolving its path.
                self.add(child(&name), &entry.metadata().map_err(fault)?)?;
            }
        }
        self.ancestors.truncate(depth);
        Ok(())
    }

    fn add(&mut self, url: String, metadata: &Metadata) -> Result<()> {
        let version = local::version(metadata).to_string();
        // Unlike the time of its last write, a copy or a move cannot keep this.
        self.filter.note_time(&url, metadata.ctime(), metadata.ctime_nsec());
        self.files.push(File { url, size: metadata.len(), version });
        glob::check_count(self.files.len())
    }
}
