//! What a folder's layout says about which of its files are data.
//!
//! This goes by the names in a listing, and only by those that a folder stands for. Files that the
//! user names, or matches with a wildcard, are read as they are.

mod delta;
mod refusal;
mod splits;
mod tables;

use std::collections::HashSet;

use forebay_plan::{File, Source, sources::Format};
use forebay_storage::{has_wildcard, roots};

pub(crate) use self::{
    splits::Splits,
    tables::{is_table_log, keep_live_files},
};
use crate::format::has_extension;

/// Files about a data set, by their names before any extension.
const NOTES: [&str; 11] = [
    "readme",
    "license",
    "licence",
    "copying",
    "notice",
    "citation",
    "changelog",
    "checksums",
    "md5sums",
    "sha1sums",
    "sha256sums",
];
/// What Databricks leaves beside the files of each write.
const JOB_MARKS: [&str; 2] = ["_committed_", "_started_"];
/// JSON files that describe the shards beside them.
const DESCRIPTIONS: [&str; 11] = [
    "config.json",
    "croissant.json",
    "datapackage.json",
    "dataset-metadata.json",
    "index.json",
    "info.json",
    "manifest.json",
    "meta.json",
    "metadata.json",
    "schema.json",
    "stats.json",
];
/// Subfolders that are known to hold no records, and so are not worth a warning.
const LOG_FOLDERS: [&str; 3] = ["_delta_log", "_spark_metadata", "_logs"];

/// The paths of a source, taken as folders.
pub(crate) struct Folders(HashSet<String>);

impl Folders {
    pub fn of(source: &Source) -> Self {
        let mut folders = HashSet::new();
        for path in &source.paths {
            // The path itself comes first, and then what its braces stand for.
            let count = if has_wildcard(path) { 1 } else { usize::MAX };
            folders.extend(roots(path).into_iter().flatten().take(count));
        }
        Self(folders)
    }

    /// A file's path below the nearest of these folders, unless it is in none.
    pub fn path_below<'a>(&self, url: &'a str) -> Option<&'a str> {
        let mut starts = url.rmatch_indices('/').map(|(slash, _)| slash + 1);
        starts.find(|&start| self.0.contains(&url[..start])).map(|start| &url[start..])
    }
}

/// Why a file is not read.
#[derive(PartialEq)]
enum Aside {
    /// It is surely no data.
    Known,
    /// By convention it is no data, but the user should hear of it.
    Presumed,
}

/// Leaves out the files that lie among the shards and are none, and gives a warning if one is due.
pub(crate) fn drop_companions(
    source: &Source,
    folders: &Folders,
    files: &mut Vec<File>,
) -> Option<String> {
    // A class may be called `_unknown`, and packed shards and tokens have lists of their own.
    if source.format.has_one_record_per_file()
        || matches!(source.format, Format::Packed(_) | Format::Tokens(_))
    {
        return None;
    }
    let aside = |file: &File| why_aside(folders.path_below(&file.url)?);
    if files.iter().all(|file| aside(file).is_some()) {
        return None;
    }
    let dropped: Vec<_> = files.extract_if(.., |file| aside(file).is_some()).collect();
    let presumed: Vec<_> =
        dropped.iter().filter(|file| aside(file) == Some(Aside::Presumed)).collect();
    Some(format!(
        "descriptions of the data, and subfolders that begin with _, are passed over ({}, such as \
         {:?}); to read every file, end the path in **/*",
        presumed.len(),
        presumed.first()?.url
    ))
}

fn why_aside(path: &str) -> Option<Aside> {
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", path));
    // A column's name may begin with `_` too, as in the partition `_day=1`.
    let is_private = |folder: &&str| folder.starts_with('_') && !folder.contains('=');
    if let Some(folder) = folders.split('/').find(is_private) {
        return Some(if LOG_FOLDERS.contains(&folder) { Aside::Known } else { Aside::Presumed });
    }
    // `citation.csv` may well be a table of citations, and `wiki/Citation.txt` an article.
    let is_document = has_extension(name, &["txt", "rst", "cff", "html", "pdf"]);
    let stem = name.rsplit_once('.').filter(|_| is_document).map_or(name, |(stem, _)| stem);
    let is_note = NOTES.contains(&&*stem.to_ascii_lowercase());
    let is_in_capitals = stem == stem.to_ascii_uppercase();
    if (is_note && is_in_capitals) || JOB_MARKS.iter().any(|mark| name.starts_with(mark)) {
        return Some(Aside::Known);
    }
    let describes = is_note || DESCRIPTIONS.contains(&&*name.to_ascii_lowercase());
    // Deeper down, such names may be records of their own, one in each subfolder.
    (folders.is_empty() && describes).then_some(Aside::Presumed)
}
