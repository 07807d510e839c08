//! Files that stages need, such as a tokenizer's. They are read when a job opens, and travel with it.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::digest;

/// A job's assets, by the paths that its stages give.
pub type Assets = Arc<BTreeMap<String, Arc<Asset>>>;

/// The text files that one path stands for.
#[derive(Serialize, Deserialize)]
pub struct Asset {
    digest: String,
    files: BTreeMap<String, String>,
}

impl Asset {
    /// Takes the files' contents, by their names.
    pub fn new(files: BTreeMap<String, String>) -> Self {
        Self { digest: digest(&files), files }
    }

    /// Its name in keys and states, which is the same wherever the files are.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// The files' contents, by their names.
    pub fn files(&self) -> &BTreeMap<String, String> {
        &self.files
    }
}

impl PartialEq for Asset {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl std::fmt::Debug for Asset {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Asset").field(&self.digest).finish()
    }
}
