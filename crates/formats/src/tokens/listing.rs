//! Finding token files, and both halves of each of Megatron's pairs.

use std::collections::{HashMap, HashSet};

use forebay_plan::{Error, ErrorKind, File, Result};
use futures::{StreamExt, TryStreamExt, stream};

use crate::lister::{Lister, MAX_LOOKUPS};

/// The files that `paths` name, with each pair's `.idx` file right before its `.bin` file.
pub async fn list(lister: Lister<'_>, paths: &[String]) -> Result<Vec<File>> {
    let lists = stream::iter(paths.to_vec()).map(|path| list_path(lister, path));
    let mut files: Vec<File> = lists.buffered(MAX_LOOKUPS).try_concat().await?;
    let by_url: &HashMap<String, File> =
        &files.iter().map(|file| (file.url.clone(), file.clone())).collect();
    // A pair whose halves are both listed counts once.
    let with_data: HashSet<&str> =
        by_url.keys().filter_map(|url| url.strip_suffix(".bin")).collect();
    files.retain(|file| file.url.strip_suffix(".idx").is_none_or(|stem| !with_data.contains(stem)));
    let pairs = stream::iter(files).map(|file| with_other_half(lister, by_url, file));
    pairs.buffered(MAX_LOOKUPS).try_concat().await
}

/// What a path matches, or else the pair that it is the prefix of.
async fn list_path(lister: Lister<'_>, path: String) -> Result<Vec<File>> {
    match lister.list(path.clone()).await {
        Err(error) if is_absent(&error) => lister.list(path + ".idx").await.or(Err(error)),
        listed => listed,
    }
}

/// Credentials that allow no listing are told of a missing file that access is denied.
fn is_absent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Pipeline | ErrorKind::Access)
}

async fn with_other_half(
    lister: Lister<'_>,
    listed: &HashMap<String, File>,
    file: File,
) -> Result<Vec<File>> {
    let find = async |url: String| match listed.get(&url) {
        Some(file) => Ok(Some(file.clone())),
        None => lister.find(url).await,
    };
    if let Some(stem) = file.url.strip_suffix(".idx") {
        let data = find(format!("{stem}.bin")).await?.ok_or_else(|| {
            Error::data("the .bin file of the same name is missing; copy it here")
                .in_file(&file.url)
        })?;
        return Ok(vec![file, data]);
    }
    let Some(stem) = file.url.strip_suffix(".bin") else { return Ok(vec![file]) };
    match find(format!("{stem}.idx")).await {
        Ok(Some(index)) => Ok(vec![index, file]),
        Err(error) if !is_absent(&error) => Err(error),
        _ => Ok(vec![file]),
    }
}
