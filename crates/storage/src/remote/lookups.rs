//! What the listings of buckets and of repositories have in common.

use std::pin::pin;

use forebay_plan::{File, Result};
use futures::{StreamExt, stream};

use crate::{Filter, glob};

/// The names or folders looked up at a time.
const MAX_LOOKUPS: usize = 64;

/// Runs several look-ups at a time, and joins what they find.
pub(super) async fn gather(
    lists: impl stream::Stream<Item = impl Future<Output = Result<Vec<File>>>>,
) -> Result<Vec<File>> {
    let mut lists = pin!(lists.buffered(MAX_LOOKUPS));
    let mut all = Vec::new();
    while let Some(files) = lists.next().await {
        all.append(&mut files?);
        glob::check_count(all.len())?;
    }
    Ok(all)
}

/// Whether `parts` match a key, or a folder that the key is a wanted file in.
pub(super) fn takes(filter: &Filter, parts: &[&str], names: &[&str], size: u64) -> bool {
    // For each count of leading names, whether the parts so far match those names.
    let mut matched: Vec<bool> = (0..=names.len()).map(|count| count == 0).collect();
    for part in parts.strip_suffix(&["**"]).unwrap_or(parts) {
        if *part == "**" {
            for (index, name) in names.iter().enumerate().take(names.len() - 1) {
                matched[index + 1] |= matched[index] && !glob::is_litter(name);
            }
        } else {
            for (index, name) in names.iter().enumerate().rev() {
                matched[index + 1] = matched[index] && glob::accepts(part, name);
            }
            matched[0] = false;
        }
    }
    let within =
        |count: usize| matched[count] && !names[count..].iter().any(|n| glob::is_litter(n));
    let name = names[names.len() - 1];
    // An empty object may be a folder's marker, which is not worth a note.
    let is_wanted = || if size == 0 { (filter.accepts)(name) } else { filter.takes(name) };
    matched[names.len()] || ((0..names.len()).any(within) && is_wanted())
}
