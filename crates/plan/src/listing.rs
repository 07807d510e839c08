//! A few bytes by which the files that a job began with can be told from those added since.

use serde::{Deserialize, Serialize};

use crate::{Draws, File, Job, Source, human_bytes, unsigned_url};

/// A longer list of paths names files, and not folders.
const MAX_ROOTS: usize = 64;

/// Stands for the files of all of a job's branches. It survives a move of the data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListingMark {
    /// How many there are.
    pub files: u64,
    bytes: u64,
    /// The wrapping sum of their [`name_hash`]es. It is hexadecimal, as JSON's numbers may be rounded.
    names: String,
}

impl ListingMark {
    /// `None` if the job reads no files.
    pub fn of(job: &Job) -> Option<Self> {
        let (mut files, mut bytes, mut names) = (0, 0_u64, 0_u64);
        for (branch, data) in job.plan.branches().iter().zip(&job.data) {
            for shard in data.manifest.shards.iter().filter(|_| !data.manifest.resident) {
                files += 1;
                bytes = bytes.saturating_add(shard.file.size);
                names = names.wrapping_add(name_hash(branch.plan.source(), &shard.file));
            }
        }
        (files > 0).then(|| Self { files, bytes, names: format!("{names:016x}") })
    }

    /// The wrapping sum of the files' [`name_hash`]es.
    pub fn name_sum(&self) -> u64 {
        u64::from_str_radix(&self.names, 16).unwrap_or_default()
    }

    /// Its form in messages between processes. No mark is no text.
    pub fn to_text(mark: Option<&Self>) -> String {
        mark.map_or(String::new(), |mark| serde_json::to_string(mark).expect("it has no maps"))
    }

    /// The reverse of [`Self::to_text`].
    pub fn from_text(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok()
    }

    /// Says what has become of these files, which do not give the data that they gave.
    pub fn describe_change(&self, now: &Self) -> String {
        let (files, found) = (self.files, now.files);
        if self.names == now.names && self.bytes == now.bytes {
            format!(
                "the same {files} files hold other records, or the pipeline keeps others of them"
            )
        } else if self.names == now.names {
            let (before, after) = (human_bytes(self.bytes), human_bytes(now.bytes));
            format!(
                "some of the {files} files have changed in size, from {before} to {after} in all"
            )
        } else if found > files {
            format!(
                "there were {files} files and now are {found}, among which the earlier ones are not \
                 all to be found, or cannot be told from the new ones by time or by name"
            )
        } else {
            format!("there were {files} files and now are {found}, so some are gone or renamed")
        }
    }
}

/// A hash of a file's name below the source's path. States hold sums of it, so it can never change.
pub fn name_hash(source: &Source, file: &File) -> u64 {
    let url = unsigned_url(&file.url);
    let below = |path: &String| {
        let wildcard = path.find(['*', '?', '[', '{']);
        let root = wildcard.map_or(path.len(), |at| path[..at].rfind('/').unwrap_or(0));
        url.strip_prefix(path[..root].trim_end_matches('/'))?.strip_prefix('/')
    };
    let name = source.paths.iter().take(MAX_ROOTS).find_map(below);
    let name = name.or_else(|| url.rsplit('/').next()).unwrap_or_default();
    // FNV-1a, and then mixed so that sums of similar names differ.
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    Draws::new(name.bytes().fold(0xcbf2_9ce4_8422_2325, step)).bits()
}
