//! The shards of a data set, with their sizes and record counts.

use std::{borrow::Cow, io::BufWriter, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Schema, sources::DatasetOptions, unsigned_url};

/// A file as a listing found it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct File {
    /// An absolute path or a URL, which may be signed: people see only its [`shown_url`](crate::shown_url).
    pub url: String,
    /// Its size in bytes.
    pub size: u64,
    /// A tag that changes when the file is replaced. Reads are conditional on it.
    pub version: String,
}

impl File {
    /// A file in a repository. `content` names its bytes, and reads ask for them at `commit`.
    pub fn at_commit(url: String, size: u64, content: &str, commit: &str) -> Self {
        Self { url, size, version: format!("{content}@{commit}") }
    }

    /// The commit that it is read at, if it is in a repository.
    pub fn commit(&self) -> Option<&str> {
        self.content_and_commit().map(|(_, commit)| commit)
    }

    /// The file without its commit, for keys that outlast commits which leave the file alone.
    pub fn unpinned(&self) -> Cow<'_, Self> {
        match self.content_and_commit() {
            Some((content, _)) => Cow::Owned(Self { version: content.into(), ..self.clone() }),
            None => Cow::Borrowed(self),
        }
    }

    /// The file without its commit or its URL's signature, for the keys of what is kept between jobs.
    pub fn lasting(&self) -> Cow<'_, Self> {
        let url = unsigned_url(&self.url);
        if url == self.url {
            return self.unpinned();
        }
        Cow::Owned(Self { url: url.into_owned(), size: self.size, version: self.version.clone() })
    }

    fn content_and_commit(&self) -> Option<(&str, &str)> {
        if self.url.starts_with("hf://") { self.version.rsplit_once('@') } else { None }
    }

    /// Whether it is on this machine's file system.
    pub fn is_local(&self) -> bool {
        self.url.starts_with('/') || !self.url.contains("://")
    }
}

/// What a scan of one shard tells the planner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// How many records it holds.
    pub records: u64,
    /// About how many bytes they take once read and decompressed. The default shuffle depends on
    /// this, so a format's way of counting can never change.
    pub bytes: u64,
    /// The record counts of the blocks that the file imposes, such as row groups or a gzip stream,
    /// none of them 0. Empty if any range of records can be read on its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocks: Vec<u64>,
    /// Bytes after the last whole record, in a cut file that the pipeline chose to read anyway.
    #[serde(default)]
    pub lost_bytes: u64,
}

/// One input file and what it holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// The file, which the manifests of views share.
    pub file: Arc<File>,
    /// Its contents.
    pub summary: Summary,
}

/// Consecutive records of one shard: the unit of reading and caching.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The shard's index in the manifest.
    pub shard: usize,
    /// The records, counted from 0 in that shard.
    pub records: Range<u64>,
}

impl Block {
    /// The number of records.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.records.end - self.records.start
    }
}

/// A data set: its shards in source order, and the fields of their records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// The shards, in source order.
    pub shards: Vec<Shard>,
    /// The fields that the source yields.
    pub schema: Schema,
    /// An image folder's labels, by number.
    #[serde(default)]
    pub classes: Vec<String>,
    /// Whether the records are in the trainer's memory or come from a Python data set, so that any
    /// order costs the same.
    #[serde(default)]
    pub resident: bool,
    /// What the user should know about the data. It is no part of a job's definition or name.
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// What a data set's record is taken to weigh, which sizes the work that is handed out at once.
/// Packed rows never cross a chunk, so this decides them and can never change.
const DATASET_RECORD_BYTES: u64 = 16 << 10;

impl Manifest {
    /// That of a Python data set. Only the length names it, so a state fits the data set both as an
    /// object and from a factory.
    pub fn of_dataset(records: u64) -> Self {
        let file = File { url: DatasetOptions::KIND.into(), size: records, version: String::new() };
        let bytes = records.saturating_mul(DATASET_RECORD_BYTES);
        let summary = Summary { records, bytes, ..Summary::default() };
        Self {
            shards: vec![Shard { file: file.into(), summary }],
            resident: true,
            ..Self::default()
        }
    }

    /// The records in all shards.
    pub fn records(&self) -> u64 {
        self.shards.iter().map(|shard| shard.summary.records).sum()
    }

    /// The bytes of all records, once read.
    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.summary.bytes).sum()
    }

    /// Whether any of its files imposes blocks.
    pub fn has_imposed_blocks(&self) -> bool {
        self.shards.iter().any(|shard| !shard.summary.blocks.is_empty())
    }

    /// Names the data by relative names, sizes and counts, so it survives a move and a new signature.
    pub fn fingerprint(&self) -> String {
        self.fingerprint_by(unsigned_url)
    }

    /// If any URL is signed: the fingerprint that release 0.1.0 gave, which covers the signatures.
    pub fn signed_fingerprint(&self) -> Option<String> {
        let is_signed = |shard: &Shard| unsigned_url(&shard.file.url) != shard.file.url;
        self.shards.iter().any(is_signed).then(|| self.fingerprint_by(|url| url.into()))
    }

    fn fingerprint_by(&self, spell: fn(&str) -> Cow<'_, str>) -> String {
        let urls: Vec<_> = self.shards.iter().map(|shard| spell(&shard.file.url)).collect();
        let root = common_folder(urls.iter().map(|url| &**url)).len();
        let mut hash = Sha256::new();
        for (url, Shard { file, summary }) in urls.iter().zip(&self.shards) {
            let name = &url[root..];
            hash.update((name.len() as u64).to_le_bytes());
            hash.update(name);
            hash.update(file.size.to_le_bytes());
            hash.update(summary.records.to_le_bytes());
        }
        short_hex(hash)
    }

    /// The manifest with every file [unpinned](File::unpinned).
    pub fn unpinned(self: &Arc<Self>) -> Arc<Self> {
        self.with_files(File::unpinned)
    }

    /// The manifest with every file in its [lasting](File::lasting) form.
    pub fn lasting(self: &Arc<Self>) -> Arc<Self> {
        self.with_files(File::lasting)
    }

    fn with_files(self: &Arc<Self>, change: fn(&File) -> Cow<'_, File>) -> Arc<Self> {
        let mut manifest = self.clone();
        for (index, shard) in self.shards.iter().enumerate() {
            if let Cow::Owned(file) = change(&shard.file) {
                Arc::make_mut(&mut manifest).shards[index].file = file.into();
            }
        }
        manifest
    }

    /// The deepest folder that holds every shard, with its closing slash.
    pub fn root(&self) -> &str {
        common_folder(self.shards.iter().map(|shard| shard.file.url.as_str()))
    }
}

/// The deepest folder that holds all of `urls`, with its closing slash.
pub(crate) fn common_folder<'a>(mut urls: impl Iterator<Item = &'a str>) -> &'a str {
    let mut root = urls.next().map_or("", folder_of);
    for url in urls {
        while !url.starts_with(root) {
            root = folder_of(&root[..root.len() - 1]);
        }
    }
    root
}

fn folder_of(url: &str) -> &str {
    &url[..url.rfind('/').map_or(0, |slash| slash + 1)]
}

/// A 128-bit name for `facts`, which must have only string keys.
pub fn digest(facts: &impl Serialize) -> String {
    let mut hash = BufWriter::new(Sha256::new());
    serde_json::to_writer(&mut hash, facts).expect("the facts have only string keys");
    short_hex(hash.into_inner().expect("hashing cannot fail"))
}

pub(crate) fn short_hex(hash: Sha256) -> String {
    hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
impl Manifest {
    /// Seekable shards with these record counts.
    pub(crate) fn of_counts(counts: &[u64], record_bytes: u64) -> Self {
        let shard = |(number, &records): (usize, &u64)| {
            let bytes = records * record_bytes;
            let file = File { url: format!("/data/{number}"), size: bytes, version: "1".into() };
            Shard { file: file.into(), summary: Summary { records, bytes, ..Summary::default() } }
        };
        Self { shards: counts.iter().enumerate().map(shard).collect(), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fingerprint_survives_a_move_but_no_change() {
        let manifest = Manifest::of_counts(&[3, 4], 10);
        let mut moved = manifest.clone();
        for shard in &mut moved.shards {
            let file = Arc::make_mut(&mut shard.file);
            file.url = file.url.replace("/data/", "s3://bucket/elsewhere/");
            file.version = "2".into();
        }
        assert_eq!(moved.fingerprint(), manifest.fingerprint());
        assert_ne!(Manifest::of_counts(&[4, 3], 10).fingerprint(), manifest.fingerprint());
        Arc::make_mut(&mut moved.shards[1].file).url.push('x');
        assert_ne!(moved.fingerprint(), manifest.fingerprint());
    }
}
