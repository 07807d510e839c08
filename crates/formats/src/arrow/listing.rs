//! Finding Arrow files, and the shards of a folder that Hugging Face's `save_to_disk` wrote.

use std::collections::{HashMap, HashSet};

use forebay_plan::{Error, File, Result};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, de::DeserializeOwned};

use crate::lister::{Lister, MAX_LOOKUPS};

/// Lists the shards of a `Dataset`.
pub const STATE: &str = "state.json";
/// Lists the subfolders of a `DatasetDict`.
pub const SPLITS: &str = "dataset_dict.json";
const MAX_JSON_BYTES: u64 = 64 << 20;

#[derive(Deserialize)]
struct State {
    _data_files: Vec<DataFile>,
}

#[derive(Deserialize)]
struct DataFile {
    filename: String,
}

#[derive(Deserialize)]
struct Splits {
    splits: Vec<String>,
}

pub async fn list(lister: Lister<'_>, paths: &[String]) -> Result<Vec<File>> {
    let lists = stream::iter(paths.to_vec()).map(|path| list_path(lister, path));
    lists.buffered(MAX_LOOKUPS).try_concat().await
}

/// A file's folder, without its closing slash, and its name.
fn split(file: &File) -> (&str, &str) {
    file.url.rsplit_once('/').unwrap_or(("", &file.url))
}

async fn list_path(lister: Lister<'_>, path: String) -> Result<Vec<File>> {
    let files = lister.list(path).await?;
    if let Some(file) = files.iter().find(|file| split(file).1 == SPLITS) {
        let Splits { splits } = read_json(lister, file).await?;
        let (folder, first) = (split(file).0, splits.first().map_or("train", String::as_str));
        return Err(Error::pipeline(format!(
            "the folder holds the splits {splits:?}; name one, as in \"{folder}/{first}\""
        ))
        .in_file(folder));
    }
    let by_url: HashMap<&str, &File> = files.iter().map(|file| (&*file.url, file)).collect();
    let saved: HashSet<&str> =
        files.iter().map(split).filter(|(_, name)| *name == STATE).map(|parts| parts.0).collect();
    let mut shards = Vec::new();
    for file in &files {
        let (folder, name) = split(file);
        if name == STATE {
            shards.extend(listed_shards(lister, file, &by_url).await?);
        } else if !saved.contains(folder) {
            // Other files in a saved folder are the caches of `map`, or left from an earlier save.
            shards.push(file.clone());
        }
    }
    Ok(shards)
}

/// The shards that a state file lists. Most are among those `found` beside it.
async fn listed_shards(
    lister: Lister<'_>,
    state: &File,
    found: &HashMap<&str, &File>,
) -> Result<Vec<File>> {
    let mut shards = Vec::new();
    for DataFile { filename } in read_json::<State>(lister, state).await?._data_files {
        let url = format!("{}/{filename}", split(state).0);
        let shard = match found.get(&*url) {
            Some(&file) => Some(file.clone()),
            None if filename.contains('/') => None,
            None => lister.find(url).await?,
        };
        shards.push(shard.ok_or_else(|| {
            let message = format!("it lists {filename:?}, which is missing; copy the folder again");
            Error::data(message).in_file(&state.url)
        })?);
    }
    Ok(shards)
}

async fn read_json<T: DeserializeOwned>(lister: Lister<'_>, file: &File) -> Result<T> {
    let bytes = lister.storage.read(file, 0..file.size.min(MAX_JSON_BYTES)).await?;
    serde_json::from_slice(&bytes).map_err(|error| {
        let message = format!(
            "this is not as save_to_disk writes it ({error}); to read the folder's Arrow files \
             anyway, end the path in *.arrow"
        );
        Error::data(message).in_file(&file.url).caused_by(error)
    })
}
