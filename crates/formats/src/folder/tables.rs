//! Delta, Iceberg and Hudi tables. Their folders keep the Parquet files of earlier versions, so
//! reading them all would bring back deleted rows, and give changed ones twice.

use std::collections::{BTreeMap, BTreeSet};

use forebay_plan::{Error, ErrorKind, File, Result};
use forebay_storage::escape;

use super::{Folders, delta, refusal::refusal};
use crate::lister::Lister;

/// Whether a file of this name may be part of a table's log. Listings of Parquet take these in.
pub(crate) fn is_table_log(name: &str) -> bool {
    delta::commit_number(name).is_some() || is_iceberg_metadata(name)
}

fn is_iceberg_metadata(name: &str) -> bool {
    name.ends_with(".metadata.json") || name.ends_with(".metadata.json.gz")
}

/// Hudi names a file by its group, three numbers of the task that wrote it, and the commit's time.
fn is_hudi_file(name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|c| c.is_ascii_digit());
    let parts: Vec<_> = name.strip_suffix(".parquet").unwrap_or_default().split('_').collect();
    let [group, task, time] = parts[..] else { return false };
    let has_uuid = group.len() >= 36 && group.matches('-').count() >= 4;
    has_uuid && task.split('-').map(is_number).eq([true; 3]) && is_number(time)
}

/// Takes the logs out of a listing of Parquet, along with the files that they say are removed.
pub(crate) async fn keep_live_files(
    lister: Lister<'_>,
    folders: &Folders,
    files: &mut Vec<File>,
) -> Result<()> {
    files.extend(logs_above_partitions(lister, folders, files).await?);
    let mut delta_logs = BTreeMap::<String, Vec<File>>::new();
    for file in files.iter() {
        let (folder, name) = file.url.rsplit_once('/').unwrap_or_default();
        if let Some(root) = folder.strip_suffix("_delta_log").filter(|root| root.ends_with('/')) {
            if delta::commit_number(name).is_some() {
                delta_logs.entry(root.to_owned()).or_default().push(file.clone());
            }
        } else if is_iceberg_metadata(name) && folder.ends_with("/metadata") {
            return Err(refusal(folder.trim_end_matches("metadata"), "an Iceberg table"));
        } else if is_hudi_file(name)
            && let Some(below) = folders.path_below(&file.url)
        {
            return Err(refusal(&file.url[..file.url.len() - below.len()], "a Hudi table"));
        }
    }
    let first_url = files.first().map(|file| file.url.clone()).unwrap_or_default();
    files.retain(|file| !is_table_log(file.url.rsplit('/').next().unwrap_or_default()));
    for (root, commits) in delta_logs {
        let mut live = delta::live_files(lister.storage, &root, commits).await?;
        files.retain(|file| file.url.strip_prefix(&root).is_none_or(|path| live.contains(path)));
        for path in files.iter().filter_map(|file| file.url.strip_prefix(&root)) {
            live.remove(path);
        }
        // Other partitions than those that were named are not missed.
        let is_wanted = |path: &&String| folders.path_below(&format!("{root}{path}")).is_some();
        if let Some(path) = live.iter().find(is_wanted) {
            let message = format!(
                "the Delta table's log lists {path:?}, which is not among its files; copy the \
                 table again"
            );
            return Err(Error::data(message).in_file(root.trim_end_matches('/')));
        }
    }
    if files.is_empty() {
        let message = "this is a table's log, and the table has no Parquet files; check the path";
        return Err(Error::pipeline(message).in_file(first_url));
    }
    Ok(())
}

/// The logs of the Delta tables of which a partition is named, as in `TABLE/day=1`.
async fn logs_above_partitions(
    lister: Lister<'_>,
    folders: &Folders,
    files: &[File],
) -> Result<Vec<File>> {
    let mut tables = BTreeSet::new();
    for file in files {
        let Some(below) = folders.path_below(&file.url) else { continue };
        let mut folder = file.url[..file.url.len() - below.len()].trim_end_matches('/');
        let named = folder;
        while let Some((above, _)) = folder.rsplit_once('/').filter(|(_, name)| name.contains('='))
        {
            folder = above;
        }
        if folder != named {
            tables.insert(folder);
        }
    }
    let mut logs = Vec::new();
    for table in tables {
        match lister.list(escape(&format!("{table}/_delta_log"))).await {
            Ok(found) => logs.extend(found.into_iter().filter(|file| file.url.ends_with(".json"))),
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            // There is no log, or the job may read nothing but its partition.
            Err(_) => {}
        }
    }
    Ok(logs)
}
