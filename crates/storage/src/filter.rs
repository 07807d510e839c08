//! Which of a folder's files a listing takes, and a note of the others.

use std::{collections::HashMap, sync::Arc};

use forebay_plan::Error;
use parking_lot::Mutex;

/// Files that commonly lie beside data, and are not worth a warning.
const COMPANIONS: [&str; 17] = [
    "txt", "md", "rst", "html", "pdf", "json", "jsonl", "csv", "tsv", "xml", "yaml", "yml", "toml",
    "pbtxt", "idx", "index", "py",
];

/// Chooses files by name. Clones share what has been passed over.
#[derive(Clone)]
pub struct Filter {
    pub(crate) accepts: fn(&str) -> bool,
    /// How many names were passed over, and the least of them.
    passed: Arc<Mutex<(u64, String)>>,
    /// If asked for: when each file that was taken came to be where it is, by its URL.
    times: Option<Arc<Mutex<HashMap<String, i128>>>>,
}

impl Filter {
    /// Takes the files whose names `accepts` holds for.
    pub fn new(accepts: fn(&str) -> bool) -> Self {
        Self { accepts, passed: Arc::default(), times: None }
    }

    /// Has it note when each file was added, if the store tells that.
    #[must_use]
    pub fn noting_times(self) -> Self {
        Self { times: Some(Arc::default()), ..self }
    }

    /// The times that it has noted, in nanoseconds since 1970, by URL.
    pub fn take_times(&self) -> HashMap<String, i128> {
        self.times.as_ref().map(|times| std::mem::take(&mut *times.lock())).unwrap_or_default()
    }

    pub(crate) fn note_time(&self, url: &str, seconds: i64, nanos: i64) {
        if let Some(times) = &self.times {
            times
                .lock()
                .insert(url.into(), i128::from(seconds) * 1_000_000_000 + i128::from(nanos));
        }
    }

    /// Takes every file.
    pub fn all() -> Self {
        Self::new(|_| true)
    }

    /// Whether to take a file. If not, it is noted.
    pub(crate) fn takes(&self, name: &str) -> bool {
        let is_taken = (self.accepts)(name);
        if !is_taken && !is_companion(name) {
            let (count, least) = &mut *self.passed.lock();
            if *count == 0 || name < least.as_str() {
                name.clone_into(least);
            }
            *count += 1;
        }
        is_taken
    }

    /// Tells of the files that were passed over, and that may be data.
    pub fn warning(&self) -> Option<String> {
        let (count, name) = &*self.passed.lock();
        (*count > 0).then(|| {
            format!(
                "files whose names do not suit this source are passed over ({count}, such as \
                 {name:?}); to read every file, end the path in **/*"
            )
        })
    }

    pub(crate) fn no_match(&self, pattern: &str) -> Error {
        let remedy = self.warning().unwrap_or_else(|| "check the path".into());
        Error::pipeline(format!("no files match {pattern:?}; {remedy}"))
    }
}

fn is_companion(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let extension = name.rsplit_once('.').map(|(_, extension)| extension);
    extension.is_some_and(|extension| COMPANIONS.contains(&extension))
        || ["_", "readme", "license", "licence"].iter().any(|start| name.starts_with(start))
}
