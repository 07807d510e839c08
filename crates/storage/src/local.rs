//! Reading and writing local files.

mod sys;

use std::{
    collections::HashMap,
    fs::{self, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_plan::{Error, ErrorOrigin, File, Result};
use futures::{StreamExt, stream::FuturesUnordered};
use object_store::{GetResultPayload, ObjectStoreExt, local::LocalFileSystem};
use parking_lot::Mutex;

pub(crate) use self::sys::open as open_path;
pub use self::sys::{descriptor_limit, read_cached};
use crate::{Request, Sink, Storage, is_local, replaced, unavailable};

/// The threads that one call may keep waiting on the disk.
const LANES: usize = 16;

/// A local file's version: when it was last written. Inode numbers would differ between hosts that
/// mount the same data.
pub(crate) fn version(metadata: &Metadata) -> i128 {
    i128::from(metadata.mtime()) * 1_000_000_000 + i128::from(metadata.mtime_nsec())
}

/// The error for a failed system call.
pub(crate) fn fault(error: io::Error, path: &str) -> Error {
    match error.kind() {
        ErrorKind::PermissionDenied => Error::access("permission denied"),
        _ => Error::unavailable(error.to_string().to_lowercase()),
    }
    .with_origin(ErrorOrigin::Storage)
    .caused_by(error)
    .in_file(path)
}

/// An open file that was as listed when it was opened.
pub(crate) struct Descriptor {
    handle: fs::File,
    file: File,
    version: i128,
    links: u64,
}

impl Descriptor {
    /// Opens the file and checks its version. It blocks.
    fn open(file: &File) -> Result<Self> {
        let handle = sys::open(&file.url).map_err(|error| match error.kind() {
            ErrorKind::NotFound => unavailable(
                "the file is gone, or this host does not see it; workers need the data at the \
                 same path as the dispatcher",
            )
            .caused_by(error)
            .in_file(&file.url),
            _ => fault(error, &file.url),
        })?;
        Self::new(handle, file)
    }

    fn new(handle: fs::File, file: &File) -> Result<Self> {
        let metadata = handle.metadata().map_err(|error| fault(error, &file.url))?;
        let version = version(&metadata);
        if metadata.len() != file.size || file.version.parse() != Ok(version) {
            return Err(replaced(&file.url));
        }
        Ok(Self { handle, file: file.clone(), version, links: metadata.nlink() })
    }

    /// Whether what has been read so far is from the listed version.
    pub fn verify(&self) -> Result<()> {
        let same = |now: &Metadata| now.len() == self.file.size && version(now) == self.version;
        let now = self.handle.metadata().map_err(|error| fault(error, &self.file.url))?;
        // If another file is renamed over this one, the open file shows only a new count of links.
        let is_at_its_path = || fs::metadata(&self.file.url).is_ok_and(|now| same(&now));
        if same(&now) && (now.nlink() == self.links || is_at_its_path()) {
            return Ok(());
        }
        Err(replaced(&self.file.url))
    }

    /// Fills `bytes` from `offset` on. It blocks.
    pub fn read(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        self.handle.read_exact_at(bytes, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => replaced(&self.file.url),
            _ => fault(error, &self.file.url),
        })
    }
}

/// The files kept open, in two generations: one that goes unused for a whole generation is closed.
pub(crate) struct Descriptors {
    generations: Mutex<[HashMap<String, Arc<Descriptor>>; 2]>,
    generation_len: usize,
}

impl Descriptors {
    pub fn new() -> Self {
        let generation_len = (sys::descriptor_limit() / 8).clamp(4, 2048);
        Self { generations: Mutex::default(), generation_len }
    }

    fn get(&self, file: &File) -> Option<Arc<Descriptor>> {
        let mut generations = self.generations.lock();
        if let Some(open) = generations[0].get(&file.url) {
            return (open.file == *file).then(|| open.clone());
        }
        let open = generations[1].remove(&file.url).filter(|open| open.file == *file)?;
        drop(generations);
        Some(self.keep(open))
    }

    fn keep(&self, open: Arc<Descriptor>) -> Arc<Descriptor> {
        let mut generations = self.generations.lock();
        let mut closed = HashMap::new();
        if generations[0].len() >= self.generation_len {
            std::mem::swap(&mut closed, &mut generations[1]);
            generations.swap(0, 1);
        }
        generations[0].insert(open.file.url.clone(), open.clone());
        drop(generations);
        open
    }
}

/// Opens a shard through object_store, or directly if that refuses its name, as it does `a#1`.
pub(crate) async fn open(storage: &Storage, file: &File) -> Result<Arc<Descriptor>> {
    if let Some(open) = storage.0.descriptors.get(file) {
        return Ok(open);
    }
    let location = object_store::path::Path::parse(&file.url);
    let get = async { LocalFileSystem::new().get(&location.ok()?).await.ok() };
    let payload = storage.spawn(get).await?.map(|result| result.payload);
    let file = file.clone();
    let open = move || match payload {
        Some(GetResultPayload::File(handle, _)) => Descriptor::new(handle, &file),
        _ => Descriptor::open(&file),
    };
    Ok(storage.0.descriptors.keep(Arc::new(storage.unblock(open).await??)))
}

/// A read that has to wait for the disk.
struct Miss {
    number: usize,
    file: Arc<File>,
    offset: u64,
    buffer: Buffer,
    filled: usize,
}

/// Serves those of `requests` that are for local files.
pub(crate) async fn read_each(
    storage: &Storage,
    requests: &[Request<'_>],
    sink: Sink<'_>,
) -> Result<()> {
    let mut misses = Vec::new();
    let mut numbers = 0..;
    let (mut count, mut bytes) = (0, 0);
    for run in requests.chunk_by(|a, b| std::ptr::eq(a.file, b.file)) {
        let (file, mut owned) = (run[0].file, None);
        if !is_local(&file.url) {
            numbers.start += run.len();
            continue;
        }
        let open = storage.0.descriptors.get(file);
        let mut outcome = Ok(());
        for (Request { range, .. }, number) in run.iter().zip(&mut numbers) {
            let mut buffer = Buffer::stale((range.end - range.start) as usize);
            count += 1;
            bytes += buffer.len() as u64;
            let cached =
                |open: &Arc<Descriptor>| sys::read_cached(&open.handle, &mut buffer, range.start);
            let filled = open.as_ref().map(cached);
            if filled == Some(buffer.len()) {
                outcome = outcome.and_then(|()| sink(number, buffer));
            } else {
                let file = owned.get_or_insert_with(|| Arc::new(file.clone())).clone();
                let filled = filled.unwrap_or(0);
                misses.push(Miss { number, file, offset: range.start, buffer, filled });
            }
        }
        // A change to the file explains whatever `sink` made of it, so that error comes first.
        if let Some(open) = open {
            open.verify()?;
        }
        outcome?;
    }
    storage.0.counters.read(count, bytes);
    storage.count_own(bytes);
    if misses.is_empty() { Ok(()) } else { wait_for(storage, misses, sink).await }
}

async fn wait_for(storage: &Storage, misses: Vec<Miss>, sink: Sink<'_>) -> Result<()> {
    let (start, per_lane) = (Instant::now(), misses.len().div_ceil(LANES));
    let (mut misses, mut lanes) = (misses.into_iter(), FuturesUnordered::new());
    while misses.len() > 0 {
        let (mut lane, shared): (Vec<_>, _) =
            (misses.by_ref().take(per_lane).collect(), storage.clone());
        lanes.push(storage.unblock(move || {
            for run in lane.chunk_by_mut(|a, b| Arc::ptr_eq(&a.file, &b.file)) {
                fill(&shared, run)?;
            }
            Ok::<_, Error>(lane)
        }));
    }
    while let Some(lane) = lanes.next().await {
        for miss in lane?? {
            sink(miss.number, miss.buffer)?;
        }
    }
    storage.count_wait(start);
    Ok(())
}

/// Completes reads of one file. It blocks.
fn fill(storage: &Storage, run: &mut [Miss]) -> Result<()> {
    let (descriptors, file) = (&storage.0.descriptors, &run[0].file);
    let open = match descriptors.get(file) {
        Some(open) => open,
        // A file that is read whole will not be needed again soon.
        None if run[0].buffer.len() as u64 == file.size => Arc::new(Descriptor::open(file)?),
        None => descriptors.keep(Arc::new(Descriptor::open(file)?)),
    };
    for Miss { buffer, filled, offset, .. } in run {
        let start = Instant::now();
        open.read(&mut buffer[*filled..], *offset + *filled as u64)?;
        storage.0.counters.timed(start);
    }
    open.verify()
}

pub(crate) fn get(path: &str) -> Result<Option<Bytes>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes.into())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(fault(error, path)),
    }
}

pub(crate) fn put(path: &Path, bytes: &[u8]) -> io::Result<()> {
    use std::hash::{BuildHasher, RandomState};
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let folder = path.parent().ok_or(ErrorKind::IsADirectory)?;
    fs::create_dir_all(folder)?;
    // Hosts that share the folder may have equal process ids, so the name is random too.
    let tag = RandomState::new().hash_one((std::process::id(), WRITES.fetch_add(1, Relaxed)));
    let partial = folder.join(format!(".{tag:016x}.partial"));
    fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path)).inspect_err(|_| {
        let _ = fs::remove_file(&partial);
    })
}
