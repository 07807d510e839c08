//! Looking up the files that a format finds by itself.

use forebay_plan::{ErrorKind, File, Result};
use forebay_storage::{Allow, Filter, Storage, absolute, is_local, unescape};

/// The paths that a format looks up at a time, if it lists its files itself.
pub(crate) const MAX_LOOKUPS: usize = 32;

/// Lists paths for a format whose files refer to other files.
#[derive(Clone, Copy)]
pub(crate) struct Lister<'a> {
    pub storage: &'a Storage,
    pub allow: &'a Allow,
    pub filter: &'a Filter,
}

impl Lister<'_> {
    pub async fn list(self, path: String) -> Result<Vec<File>> {
        self.storage.list(&[path], self.allow, self.filter).await
    }

    /// The file at `url`, if there is one.
    pub async fn find(self, url: String) -> Result<Option<File>> {
        match self.list(url.clone()).await {
            Ok(files) => Ok(files.into_iter().find(|file| file.url == url)),
            Err(error) if error.kind() == ErrorKind::Pipeline => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// The URL of a folder that is named by one `path`, which is no pattern.
pub fn folder_url(path: &str) -> Result<String> {
    let mut url = absolute(path)?;
    if is_local(&url) {
        url = unescape(&url);
    }
    Ok(url.trim_end_matches('/').to_owned())
}
