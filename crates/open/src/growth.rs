//! Finds the files that a job began with among those that its paths hold now.
//!
//! A state is too small to name them all. But new files are the latest, or lie side by side in the
//! order of names, and a [`ListingMark`] tells whether such a guess is right.

use std::collections::HashSet;

use forebay_formats::Listing;
use forebay_plan::{ListingMark, Plan, name_hash};

/// A listed file.
#[derive(Clone)]
struct Entry {
    branch: usize,
    place: usize,
    name_hash: u64,
    added: i128,
}

/// Leaves out the files that have been added since `mark`, if they can be told. Otherwise nothing
/// changes, and whoever has the mark will find that the data differs.
pub(crate) fn keep_marked(plan: &Plan, listings: &mut [Option<Listing>], mark: &ListingMark) {
    let mut entries = Vec::new();
    for (branch, (own, listing)) in plan.branches().iter().zip(&*listings).enumerate() {
        let Some(Listing { files, times, .. }) = listing else { continue };
        for (place, file) in files.iter().enumerate() {
            let added = times.get(&file.url).copied().unwrap_or_default();
            entries.push(Entry {
                branch,
                place,
                name_hash: name_hash(own.plan.source(), file),
                added,
            });
        }
    }
    let Some(new) = find_new(&entries, mark.files as usize, mark.name_sum()) else { return };
    let mut places = vec![HashSet::new(); listings.len()];
    for entry in new {
        places[entry.branch].insert(entry.place);
    }
    // A branch that has only new files is a new input of a mixture, which is wanted.
    let grown = listings.iter_mut().zip(places).filter_map(|(listing, places)| {
        let listing = listing.as_mut()?;
        (1..listing.files.len()).contains(&places.len()).then_some((listing, places))
    });
    for (listing, places) in grown {
        let first = places.iter().min().map_or("", |&place| &listing.files[place].url);
        tracing::warn!(
            "files that were added after this run began are left out ({}, such as {first:?}); \
             the loader's refresh() takes them in between epochs",
            places.len()
        );
        listing.leave_out(&places);
    }
}

/// The entries without which `count` remain whose hashes have this sum.
fn find_new(entries: &[Entry], count: usize, sum: u64) -> Option<Vec<Entry>> {
    let new_count = entries.len().checked_sub(count).filter(|&new| new > 0)?;
    let total = |entries: &[Entry]| {
        entries.iter().fold(0_u64, |sum, entry| sum.wrapping_add(entry.name_hash))
    };
    let new_sum = total(entries).wrapping_sub(sum);
    // Time goes first, as a name may occur in several branches.
    let mut by_time = entries.to_vec();
    by_time.sort_by_key(|entry| entry.added);
    if total(&by_time[count..]) == new_sum {
        return Some(by_time.split_off(count));
    }
    let (mut start, mut run_sum) = (count, total(&entries[count..]));
    while run_sum != new_sum && start > 0 {
        start -= 1;
        let (joins, leaves) = (&entries[start], &entries[start + new_count]);
        run_sum = run_sum.wrapping_add(joins.name_hash).wrapping_sub(leaves.name_hash);
    }
    (run_sum == new_sum).then(|| entries[start..start + new_count].to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The places of the new files. Each file is whether it is new, and when it was added.
    fn found(files: &[(bool, i128)]) -> Option<Vec<usize>> {
        let entry = |(place, &(_, added))| Entry { branch: 0, place, name_hash: 1 << place, added };
        let entries: Vec<_> = files.iter().enumerate().map(entry).collect();
        let old: Vec<_> = (0..files.len()).filter(|&place| !files[place].0).collect();
        let new = find_new(&entries, old.len(), old.iter().map(|place| 1 << place).sum())?;
        Some(new.iter().map(|entry| entry.place).collect())
    }

    #[test]
    fn new_files_are_told_by_their_place_or_by_their_time() {
        assert_eq!(found(&[(false, 0), (true, 0), (true, 0)]), Some(vec![1, 2]));
        assert_eq!(found(&[(true, 0), (false, 9), (false, 9)]), Some(vec![0]));
        assert_eq!(found(&[(true, 5), (false, 1), (true, 6)]), Some(vec![0, 2]));
        assert_eq!(found(&[(true, 0), (false, 1), (true, 6)]), None);
        assert_eq!(found(&[(false, 0), (false, 0)]), None);
    }
}
