//! The folder or bucket that shards are written to.

use std::{collections::HashMap, fs};

use bytes::Bytes;
use forebay_formats::ledger::{self, Ledger};
use forebay_pack::put_durably;
use forebay_plan::{Error, ErrorKind, File, Result, Source, sources::Format};
use forebay_storage::{
    Allow, Filter, Storage, absolute, check_writable, is_local, roots, unescape,
};

use crate::source::unwritable;

#[derive(Clone)]
pub(super) struct Folder {
    pub url: String,
    storage: Storage,
}

fn is_shard_name(name: &str) -> bool {
    let parts = name.strip_prefix("part-").and_then(|rest| rest.split_once(".tfrecord"));
    parts.is_some_and(|(number, suffix)| {
        number.parse::<u64>().is_ok() && ["", ".gz", ".zst"].contains(&suffix)
    })
}

impl Folder {
    pub fn new(path: &str, storage: &Storage) -> Result<Self> {
        check_writable(path)?;
        let url = unescape(absolute(path)?.trim_end_matches('/'));
        Ok(Self { url, storage: storage.clone() })
    }

    /// Refuses a folder where the source would find the shards among its own files.
    pub fn check_apart_from(&self, source: &Source) -> Result<()> {
        if matches!(source.format, Format::TfRecord(_) | Format::Packed(_))
            || source.format.has_one_record_per_file()
        {
            for path in &source.paths {
                let searched = if path.contains("**") { usize::MAX } else { 1 };
                if roots(path)?.iter().take(searched).any(|root| self.url.starts_with(root)) {
                    return Err(
                        self.refusal("this lies inside the source; pack into another folder")
                    );
                }
            }
        }
        Ok(())
    }

    /// Makes a local folder, and keeps other runs out of it until the result is dropped.
    pub fn lock(&self) -> Result<Option<fs::File>> {
        if !is_local(&self.url) {
            return Ok(None);
        }
        let folder = fs::create_dir_all(&self.url).and_then(|()| fs::File::open(&self.url));
        let folder = folder.map_err(|error| unwritable(&self.url, error))?;
        // Some network file systems have no locks, which is no reason to refuse them.
        if matches!(folder.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Err(self.refusal("another `forebay pack` is writing here; wait for it"));
        }
        Ok(Some(folder))
    }

    /// Whether it holds shards that were packed by this recipe.
    pub async fn holds(&self, recipe: &str) -> bool {
        // `claim` reports a ledger that cannot be read.
        let found = Ledger::load(&self.url, &self.storage).await;
        matches!(found, Ok(Some(ledger)) if ledger.recipe == recipe && !ledger.shards.is_empty())
    }

    /// The ledger to go on with: that of an earlier run of the same recipe, or else `fresh`.
    /// `sources` are the files that are being packed.
    pub async fn claim(&self, fresh: Ledger, sources: &[&File], overwrite: bool) -> Result<Ledger> {
        let (found, files) = (Ledger::load(&self.url, &self.storage).await, self.files().await?);
        let name = |file: &File| file.url.get(self.url.len() + 1..).unwrap_or("").to_owned();
        let ours: Vec<_> = files.iter().filter(|file| is_shard_name(&name(file))).collect();
        let sizes: HashMap<_, _> = ours.iter().map(|file| (name(file), file.size)).collect();
        let obstacle = match found {
            Err(error) if error.kind() == ErrorKind::Data => error,
            Err(error) => return Err(error),
            Ok(None) if !files.is_empty() => {
                return Err(self.refusal("this holds other files; pack into an empty folder"));
            }
            Ok(Some(found)) if !ours.is_empty() || !found.shards.is_empty() => {
                match found.shards.iter().find(|s| sizes.get(&s.name) != Some(&s.bytes)) {
                    _ if found.recipe != fresh.recipe => self.refusal(
                        "this was packed from other data or with other settings; choose another \
                         folder, or replace it with --overwrite",
                    ),
                    Some(shard) => self.refusal(&format!(
                        "{:?} was changed or removed since it was packed; start again with \
                         --overwrite",
                        shard.name
                    )),
                    None if overwrite && found.complete => self.refusal("this is packed already"),
                    None => {
                        self.sweep();
                        return Ok(found);
                    }
                }
            }
            Ok(_) => {
                self.sweep();
                return self.save(&fresh).await.map(|()| fresh);
            }
        };
        if !overwrite {
            return Err(obstacle);
        }
        self.remove(&ours, sources, &fresh).await.map(|()| fresh)
    }

    /// Removes an earlier run's shards.
    async fn remove(&self, shards: &[&File], sources: &[&File], fresh: &Ledger) -> Result<()> {
        if !is_local(&self.url) {
            return Err(self.refusal("--overwrite works only on a local folder; empty this one"));
        }
        let here = fs::canonicalize(&self.url).map_err(|error| unwritable(&self.url, error))?;
        let mut read = sources.iter().flat_map(|file| fs::canonicalize(&file.url));
        if read.any(|path| path.parent() == Some(&here)) {
            return Err(self.refusal("this holds the source; pack into another folder"));
        }
        // In this order, no interruption leaves old shards under a ledger that can be continued.
        self.save(&Ledger { recipe: String::new(), ..fresh.clone() }).await?;
        for File { url, .. } in shards {
            fs::remove_file(url).map_err(|error| unwritable(url, error))?;
        }
        self.sweep();
        self.save(fresh).await
    }

    /// Removes the temporary files of a run that was killed mid-write.
    pub fn sweep(&self) {
        for entry in fs::read_dir(&self.url).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let tag = name.to_str().and_then(|n| n.strip_prefix('.')?.strip_suffix(".partial"));
            if tag.is_some_and(|tag| tag.len() == 16 && u64::from_str_radix(tag, 16).is_ok()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    async fn files(&self) -> Result<Vec<File>> {
        match self.list(&format!("{}/", self.url)).await {
            Err(error) if error.kind() == NO_MATCH => Ok(Vec::new()),
            listed => listed,
        }
    }

    async fn list(&self, url: &str) -> Result<Vec<File>> {
        self.storage.list(&[url.to_owned()], &Allow::all(), &Filter::all()).await
    }

    /// Writes a shard, and gives it as a listing finds it.
    pub async fn write(&self, name: &str, bytes: Bytes) -> Result<Vec<File>> {
        let url = self.put(name, bytes).await?;
        self.list(&url).await
    }

    pub async fn save(&self, ledger: &Ledger) -> Result<()> {
        self.put(ledger::NAME, ledger.encode().into()).await.map(drop)
    }

    async fn put(&self, name: &str, bytes: Bytes) -> Result<String> {
        let url = format!("{}/{name}", self.url);
        put_durably(&self.storage, &url, bytes).await?;
        Ok(url)
    }

    fn refusal(&self, message: &str) -> Error {
        Error::pipeline(message).in_file(&self.url)
    }
}

/// How a listing reports that it found nothing.
const NO_MATCH: ErrorKind = ErrorKind::Pipeline;
