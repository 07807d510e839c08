//! From a source to its manifest.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicU64},
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_plan::{
    Error, File, Manifest, Result, Schema, Shard, Source, Summary, digest, sources,
};
use forebay_storage::{Allow, Cursor, Filter, Storage, roots};
use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};

use crate::{
    IndexStore, ScanProgress, Scanner, arrow,
    folder::{self, Folders, Splits},
    format::Options,
    index::{self, Index},
    lister::Lister,
    merge::Merger,
    packed,
    partitions::Partitions,
    registry::format_of,
    tokens,
};

const MAX_SCANS: usize = 256;
const MAX_ROOTS: usize = 64;

/// How many scans a process may have under way, each of which holds a lock file open.
pub fn max_scans() -> usize {
    (forebay_storage::descriptor_limit() / 4).clamp(1, MAX_SCANS)
}

/// Checks a source's kind and arguments with no IO. Gives its schema, unless the data decides that.
pub fn check(source: &Source) -> Result<Option<Schema>> {
    let format = format_of(source)?;
    if source.paths.is_empty() {
        return Err(Error::pipeline("no paths are given").context(source.format.kind()));
    }
    Ok(format.schema())
}

/// What a source's paths hold.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// The files, in source order.
    pub files: Vec<File>,
    /// The names of the folders right under the paths, if the source makes classes of them.
    subfolders: Vec<String>,
    warnings: Vec<String>,
    /// If the path holds several splits, a path for the training split alone.
    pub one_split: Option<String>,
    /// For packed shards: what their ledger says of the records.
    contents: Option<packed::Contents>,
    /// From [`list_with_times`]: when each file was added, by its URL, as far as its store tells.
    pub times: HashMap<String, i128>,
}

impl Listing {
    /// Leaves out the files at these places, and the classes that only they have.
    pub fn leave_out(&mut self, places: &HashSet<usize>) {
        let folders = |file: &File| -> Vec<String> {
            file.url.rsplit('/').skip(1).map(str::to_owned).collect()
        };
        let mut emptied = HashSet::new();
        let mut kept = Vec::new();
        for (place, file) in std::mem::take(&mut self.files).into_iter().enumerate() {
            if places.contains(&place) {
                emptied.extend(folders(&file));
            } else {
                kept.push(file);
            }
        }
        for folder in kept.iter().flat_map(|file| file.url.rsplit('/').skip(1)) {
            emptied.remove(folder);
        }
        self.subfolders.retain(|name| !emptied.contains(name));
        self.files = kept;
    }

    /// Whether `manifest` is sure to be what opening these files would give.
    pub fn gave(&self, manifest: &Manifest) -> bool {
        let same_classes = self.subfolders.is_empty()
            || manifest.classes.is_empty()
            || HashSet::<_>::from_iter(&self.subfolders) == HashSet::from_iter(&manifest.classes);
        same_classes && manifest.shards.iter().map(|shard| &*shard.file).eq(&self.files)
    }
}

impl From<Vec<File>> for Listing {
    fn from(files: Vec<File>) -> Self {
        Self { files, ..Self::default() }
    }
}

/// Finds the files of a source.
pub async fn list(storage: &Storage, source: &Source, allow: &Allow) -> Result<Listing> {
    list_with(storage, source, allow, |filter| filter).await
}

/// [`list`], with [`Listing::times`].
pub async fn list_with_times(storage: &Storage, source: &Source, allow: &Allow) -> Result<Listing> {
    list_with(storage, source, allow, Filter::noting_times).await
}

fn list_with<'a>(
    storage: &'a Storage,
    source: &'a Source,
    allow: &'a Allow,
    adjust: fn(Filter) -> Filter,
) -> BoxFuture<'a, Result<Listing>> {
    Box::pin(async move {
        check(source)?;
        let format = format_of(source)?;
        let filter = adjust(Filter::new(format.wanted()));
        let lister = Lister { storage, allow, filter: &filter };
        let mut contents = None;
        let mut files = match source.format {
            sources::Format::Packed(_) => {
                let (files, found) = packed::list(lister, &source.paths).await?;
                contents = found;
                files
            }
            sources::Format::Arrow(_) => arrow::list(lister, &source.paths).await?,
            sources::Format::Tokens(_) => tokens::list(lister, &source.paths).await?,
            _ => storage.list(&source.paths, allow, &filter).await?,
        };
        let (folders, mut warnings) = (Folders::of(source), Vec::from_iter(filter.warning()));
        if matches!(source.format, sources::Format::Parquet(_)) {
            folder::keep_live_files(lister, &folders, &mut files).await?;
        }
        warnings.extend(folder::drop_companions(source, &folders, &mut files));
        let splits = Splits::find(source, &files);
        warnings.extend(splits.as_ref().map(Splits::warning));
        let mut subfolders = Vec::new();
        // A long list names files.
        if format.has_classes() && source.paths.len() <= MAX_ROOTS {
            for path in &source.paths {
                let root = roots(path)?.swap_remove(0);
                let below =
                    files.iter().filter_map(|file| file.url.strip_prefix(&root)?.split_once('/'));
                let used: HashSet<_> = below.map(|(name, _)| name).collect();
                for name in storage.subfolders(path, allow).await? {
                    // A cache among the classes must not shift their labels.
                    if used.contains(&*name) || !storage.holds_own(&format!("{root}{name}")).await?
                    {
                        subfolders.push(name);
                    }
                }
            }
        }
        Ok(Listing {
            files,
            subfolders,
            contents,
            warnings,
            one_split: splits.map(|splits| splits.first),
            times: filter.take_times(),
        })
    })
}

/// Reads one shard for its index. The work runs on the storage's threads, a few scans at a time.
pub async fn scan(storage: &Storage, source: &Source, file: &File) -> Result<Bytes> {
    scan_counting(storage, source, file, Arc::default()).await
}

/// [`scan`], which adds to `progress` the stored bytes of the file as it gets past them. They come
/// to the file's size at most, and scans may share one counter.
pub async fn scan_counting(
    storage: &Storage,
    source: &Source,
    file: &File,
    progress: Arc<AtomicU64>,
) -> Result<Bytes> {
    let (format, options) = (format_of(source)?, Options::new(source, file));
    let scan = move |cursor: Cursor| Ok(format.scan(cursor.counting(progress), options)?.encode());
    storage.with_cursor(file, scan).await
}

/// The name under which a shard's index is stored: a hash of all that it depends on.
pub fn index_key(source: &Source, file: &File) -> String {
    let kind = match &source.format {
        // The index is the same, and `pack` has stored it under that name.
        sources::Format::Packed(options) => sources::Format::TfRecord(options.clone()).kind(),
        format => format.kind(),
    };
    let mut args = source.normalized_args();
    // Partitions come from the listing, and are in no index.
    args.remove("partitioning");
    let args = args.to_string();
    digest(&(index::VERSION, kind, args, source.accepts_truncated(), file.lasting()))
}

/// The file whose scan gives the index of a shard.
pub(crate) fn scanned_file<'a>(source: &Source, shards: &'a [Shard], shard: usize) -> &'a File {
    let before = shard.checked_sub(1).map(|before| &*shards[before].file);
    tokens::file_to_scan(source, before, &shards[shard].file)
}

/// The shards that have an index, each with its key.
pub fn index_keys<'a>(source: &Source, manifest: &'a Manifest) -> Vec<(String, &'a Shard)> {
    let mut keys = Vec::new();
    for (number, shard) in manifest.shards.iter().enumerate() {
        if !source.format.has_one_record_per_file() && !tokens::is_index_file(source, &shard.file) {
            keys.push((index_key(source, scanned_file(source, &manifest.shards, number)), shard));
        }
    }
    keys
}

/// Scans with no limit but the storage's own, for small files.
#[async_trait]
impl Scanner for Storage {
    async fn scan(&self, source: &Source, file: &File, progress: Arc<AtomicU64>) -> Result<Bytes> {
        scan_counting(self, source, file, progress).await
    }
}

/// Sees each shard's summary in source order, and may end the scan with an error. With the first
/// shard that has records it gets the schema, if no later shard can change the fields' names.
pub type ShardCheck<'a> = &'a mut (dyn FnMut(&Summary, Option<&Schema>) -> Result<()> + Send);

/// Counts the records of the files, scanning those that `store` has no index for. If several shards
/// are bad, the error is the first one's.
pub fn manifest<'a>(
    source: &'a Source,
    Listing { files, subfolders, warnings, contents, .. }: Listing,
    store: &'a IndexStore,
    scanner: &'a dyn Scanner,
    progress: &'a ScanProgress,
    check_shard: ShardCheck<'a>,
) -> BoxFuture<'a, Result<Manifest>> {
    Box::pin(async move {
        let format = format_of(source)?;
        let mut manifest = Manifest::default();
        progress.begin(&files);
        manifest.warnings.extend(warnings);
        if source.format.has_one_record_per_file() {
            for file in files {
                progress.finish_shard(&file, None);
                let summary = Summary { records: 1, bytes: file.size, ..Summary::default() };
                manifest.shards.push(Shard { file: file.into(), summary });
            }
        } else {
            let files = &files;
            let open = |number: usize| async move {
                let (file, before) = (&files[number], files[..number].last());
                if tokens::is_index_file(source, file) {
                    return Ok((file.clone(), Index::default()));
                }
                let scanned = tokens::file_to_scan(source, before, file);
                let index = index_of(source, scanned, store, scanner, progress).await?;
                if scanned != file {
                    tokens::check_size(&index, file)?;
                    progress.finish_shard(file, None);
                }
                Ok::<_, Error>((file.clone(), index))
            };
            let mut opened = stream::iter(0..files.len()).map(open).buffered(max_scans());
            let has_own_schema = format.schema().is_some() || contents.is_some();
            let (mut merger, mut tail_tokens) = (Merger::new(format.rules()), 0);
            let partitions = Partitions::of(source, files);
            while let Some((file, mut index)) = opened.try_next().await? {
                partitions.add_to(&mut index);
                tail_tokens += index.tail_tokens;
                let summary = index.summary.clone();
                let had_names = merger.settled_names().is_some();
                merger.add(&file.url, index)?;
                // The format's own schema has been checked already.
                let names = merger.settled_names().filter(|_| !had_names && !has_own_schema);
                check_shard(&summary, names)?;
                manifest.shards.push(Shard { file: file.into(), summary });
            }
            let merged = merger.finish(&mut manifest.warnings)?;
            manifest.warnings.extend(tokens::tail_warning(source, tail_tokens));
            manifest.schema = format.schema().unwrap_or(merged);
        }
        if let Some(packed::Contents { schema, classes }) = contents {
            (manifest.schema, manifest.classes) = (schema, classes);
        }
        format.complete(&mut manifest, subfolders)?;
        Ok(manifest)
    })
}

async fn index_of(
    source: &Source,
    file: &File,
    store: &IndexStore,
    scanner: &dyn Scanner,
    progress: &ScanProgress,
) -> Result<Index> {
    let key = index_key(source, file);
    let stored = || async { Index::decode_header(&store.get(&key).await?).ok() };
    if let Some(index) = stored().await {
        progress.finish_shard(file, None);
        return Ok(index);
    }
    let counter = progress.begin_scan();
    let scan = async {
        // The process that held the lock has probably done the work.
        if let Some(index) = stored().await {
            return Ok(index);
        }
        let bytes = scanner.scan(source, file, Arc::clone(&counter)).await?;
        let index = Index::decode_header(&bytes).map_err(|error| error.in_file(&file.url))?;
        store.put(&key, bytes).await;
        Ok::<_, Error>(index)
    };
    let index = store.exclusively(&key, &counter, scan).await?;
    progress.finish_shard(file, Some(&counter));
    Ok(index)
}

#[cfg(test)]
mod tests {
    use std::{fs, sync::atomic::Ordering::Relaxed};

    use super::*;
    use crate::{
        testing::{IO, block_on},
        tfrecord::tests::{records, shard},
    };

    struct Counting(Storage, AtomicU64);

    #[async_trait]
    impl Scanner for Counting {
        async fn scan(&self, source: &Source, file: &File, _: Arc<AtomicU64>) -> Result<Bytes> {
            self.1.fetch_add(1, Relaxed);
            scan(&self.0, source, file).await
        }
    }

    #[test]
    fn a_shard_is_scanned_once_unless_its_index_is_lost() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_str().unwrap();
        fs::write(format!("{root}/a"), shard(&records())).unwrap();
        let text = format!("[source]\nkind = 'read_tfrecord'\npaths = '{root}/a'");
        let plan = forebay_plan::Plan::from_toml(&text).unwrap();
        let source = plan.source();
        let scanner = &Counting(Storage::new(IO.handle().clone()), AtomicU64::new(0));
        let files = &block_on(list(&scanner.0, source, &Allow::all())).unwrap().files;
        let open = |location: &'static str| async move {
            let store = IndexStore::new(scanner.0.clone(), Some(&format!("{root}/{location}")));
            let (listing, progress) = (files.clone().into(), ScanProgress::default());
            let opened =
                manifest(source, listing, &store.unwrap(), scanner, &progress, &mut |_, _| Ok(()))
                    .await;
            assert_eq!(progress.counts().bytes_scanned, files[0].size);
            assert_eq!(opened.unwrap().records(), 70);
            scanner.1.load(Relaxed)
        };
        assert_eq!(block_on(futures::future::join(open("kept"), open("kept"))), (1, 1));
        let key = index_key(source, &files[0]);
        fs::write(format!("{root}/kept/{key}.forebay"), "damaged").unwrap();
        assert_eq!([block_on(open("kept")), block_on(open("kept"))], [2, 2]);
        assert_eq!(block_on(open("a/unwritable")), 3);
    }
}
