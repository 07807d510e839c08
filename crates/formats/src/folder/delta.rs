//! Replaying a Delta table's log, to learn which of its files are live.
//!
//! Commit number N is `_delta_log/N.json`, with an action on each line. Checkpoints are not read.

use std::collections::{BTreeSet, HashMap};

use forebay_plan::{Error, File, Result};
use forebay_storage::Storage;
use futures::{StreamExt, TryStreamExt, stream};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, de::IgnoredAny};

use super::refusal::refusal;
use crate::{format::MAX_RECORD_BYTES, lister::MAX_LOOKUPS};

/// The newest protocol that is known, and the features of it that [`Table`] sees through or checks.
const MAX_READER_VERSION: u32 = 3;
const KNOWN_FEATURES: [&str; 7] = [
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Action {
    add: Option<FileAction>,
    remove: Option<FileAction>,
    meta_data: Option<Metadata>,
    protocol: Option<Protocol>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FileAction {
    /// Relative to the table, and escaped as in a URL.
    path: String,
    deletion_vector: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    configuration: HashMap<String, Option<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Protocol {
    min_reader_version: u32,
    reader_features: Option<Vec<String>>,
}

/// A table after some of its commits.
#[derive(Default)]
struct Table {
    /// For each live file, whether some of its rows are marked as deleted.
    files: HashMap<String, bool>,
    metadata: Metadata,
    protocol: Protocol,
}

impl Table {
    fn apply(&mut self, commit: &[u8]) -> serde_json::Result<()> {
        // A commit may remove a file and add it again with a deletion vector, in either order.
        let mut added = Vec::new();
        for action in serde_json::Deserializer::from_slice(commit).into_iter() {
            let Action { add, remove, meta_data, protocol } = action?;
            added.extend(add);
            if let Some(file) = remove {
                self.files.remove(&file.path);
            }
            if let Some(metadata) = meta_data {
                self.metadata = metadata;
            }
            if let Some(protocol) = protocol {
                self.protocol = protocol;
            }
        }
        self.files
            .extend(added.into_iter().map(|file| (file.path, file.deletion_vector.is_some())));
        Ok(())
    }

    /// What keeps its live files from being its rows, if anything does.
    fn obstacle(&self) -> Option<&str> {
        let mapping = self.metadata.configuration.get("delta.columnMapping.mode");
        if self.files.values().any(|&has_deleted_rows| has_deleted_rows) {
            Some("deletion vectors")
        } else if mapping.and_then(Option::as_deref).is_some_and(|mode| mode != "none") {
            Some("column mapping")
        } else if self.protocol.min_reader_version > MAX_READER_VERSION {
            Some("a newer protocol")
        } else {
            let mut features = self.protocol.reader_features.iter().flatten().map(String::as_str);
            features.find(|feature| !KNOWN_FEATURES.contains(feature))
        }
    }
}

/// The number of the commit that a file of this name holds.
pub fn commit_number(name: &str) -> Option<u64> {
    name.strip_suffix(".json").filter(|digits| digits.len() == 20)?.parse().ok()
}

/// The paths below `root` of the files in the table's latest version.
pub async fn live_files(
    storage: &Storage,
    root: &str,
    mut commits: Vec<File>,
) -> Result<BTreeSet<String>> {
    commits.sort_by(|a, b| a.url.cmp(&b.url));
    commits.dedup();
    let numbers = commits.iter().filter_map(|file| commit_number(file.url.rsplit('/').next()?));
    if !numbers.eq(0..commits.len() as u64) {
        return Err(refusal(root, "a Delta table whose log no longer has all its commits"));
    }
    let read = |file: File| async move {
        let bytes = storage.read(&file, 0..file.size.min(MAX_RECORD_BYTES)).await?;
        Ok::<_, Error>((file, bytes))
    };
    let (mut table, mut reads) =
        (Table::default(), stream::iter(commits).map(read).buffered(MAX_LOOKUPS));
    while let Some((file, commit)) = reads.try_next().await? {
        table.apply(&commit).map_err(|error| {
            let message = format!("the Delta table's log is damaged ({error}); copy it again");
            Error::data(message).in_file(&file.url).caused_by(error)
        })?;
    }
    if let Some(obstacle) = table.obstacle() {
        return Err(refusal(root, &format!("a Delta table with {obstacle}")));
    }
    let unescape = |path: &String| percent_decode_str(path).decode_utf8_lossy().into_owned();
    Ok(table.files.keys().map(unescape).collect())
}
