//! Listing and ranged reads, on local disks and object stores.
//!
//! Every future here is `Send` and runs on any executor: whatever waits is handed to the IO
//! runtime, and stops when the future is dropped.

mod allow;
mod best_effort;
mod cursor;
mod filter;
mod glob;
mod hub_address;
mod local;
mod open_file;
mod range_reader;
mod remote;
mod stats;
mod task;
mod url;
mod walk;
mod whole;

use std::{ops::Range, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_plan::{Error, ErrorKind, ErrorOrigin, File, Result};
use futures::{StreamExt, future::BoxFuture, stream};
use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};

pub use allow::Allow;
pub use best_effort::BestEffort;
pub use cursor::{Cursor, from_io};
pub use filter::Filter;
pub use glob::{MAX_FILES, escape, has_wildcard, unescape};
pub use local::{descriptor_limit, read_cached};
pub use open_file::OpenFile;
pub use range_reader::RangeReader;
pub use stats::Stats;
pub use url::{absolute, check_writable, is_local, roots};

use crate::{
    local::Descriptors,
    remote::{Env, Remote, hub::Snapshots},
    stats::Counters,
    task::Task,
};

/// Ends the names of indexes and caches, which listings pass over, so that they may lie among data.
pub const OWN_SUFFIX: &str = ".forebay";
/// The patterns of a list that are looked up at a time.
const MAX_PATTERNS: usize = 32;

/// Bytes wanted from one file.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    /// The file, as it was listed.
    pub file: &'a File,
    /// The bytes.
    pub range: Range<u64>,
}

/// Receives a request's number and its bytes.
pub type Sink<'a> = &'a mut (dyn FnMut(usize, Buffer) -> Result<()> + Send);

/// The way to every file. Clones share connections, descriptors and counters.
#[derive(Clone)]
pub struct Storage(Arc<Shared>, Option<Arc<Snapshots>>, Option<Arc<Counters>>);

struct Shared {
    io: Handle,
    counters: Arc<Counters>,
    remote: Remote,
    descriptors: Descriptors,
    local_cursors: Arc<Semaphore>,
    remote_cursors: Arc<Semaphore>,
    /// Limits other blocking work, since each thread costs megabytes of the allocator's pages.
    blocking: Arc<Semaphore>,
}

impl Storage {
    /// Storage that waits on the runtime `io`.
    pub fn new(io: Handle) -> Self {
        Self::with_env(io, Env::default())
    }

    fn with_env(io: Handle, env: Env) -> Self {
        let counters = Arc::<Counters>::default();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let shared = Shared {
            io,
            remote: Remote::new(env, counters.clone()),
            counters,
            descriptors: Descriptors::new(),
            remote_cursors: Arc::new(Semaphore::new(cursor::MAX_REMOTE)),
            local_cursors: Arc::new(Semaphore::new((2 * cores).clamp(4, 32))),
            blocking: Arc::new(Semaphore::new((4 * cores).clamp(8, 128))),
        };
        Self(Arc::new(shared), None, None)
    }

    /// A clone for the listings of one job. They all see a repository on the hub at the commit that
    /// the first of them found, and ask for each of its folders once.
    pub fn pinned(&self) -> Self {
        Self(self.0.clone(), Some(self.snapshots()), self.2.clone())
    }

    fn snapshots(&self) -> Arc<Snapshots> {
        self.1.clone().unwrap_or_default()
    }

    /// The files that `patterns` name: each pattern's sorted by name, and the patterns in order.
    ///
    /// A folder stands for the files at any depth in it that `filter` takes. Folders and
    /// wildcards pass over hidden files and system litter. A pattern with no match is an error.
    pub fn list<'a>(
        &'a self,
        patterns: &'a [String],
        allow: &'a Allow,
        filter: &'a Filter,
    ) -> BoxFuture<'a, Result<Vec<File>>> {
        Box::pin(async move {
            let pinned = &self.pinned();
            let find = |pattern: String| async move {
                let (pattern, allow, filter) = (absolute(&pattern)?, allow.clone(), filter.clone());
                if is_local(&pattern) {
                    self.unblock(move || walk::list(&pattern, &allow, &filter)).await?
                } else {
                    self.spawn(remote::list(pinned.clone(), pattern, allow, filter)).await?
                }
            };
            let mut lists = stream::iter(patterns.to_vec()).map(find).buffered(MAX_PATTERNS);
            let mut files = Vec::new();
            while let Some(found) = lists.next().await {
                let mut found = found?;
                found.sort_unstable_by(|a, b| a.url.cmp(&b.url));
                found.dedup_by(|a, b| a.url == b.url);
                files.append(&mut found);
                glob::check_count(files.len())?;
            }
            Ok(files)
        })
    }

    /// The names of the folders in the one that `pattern` names, if it names one by itself.
    pub async fn subfolders(&self, pattern: &str, allow: &Allow) -> Result<Vec<String>> {
        let (root, allow) = (roots(pattern)?.swap_remove(0), allow.clone());
        let mut names = if is_local(&root) {
            let list = move || allow.check(&root).map(|()| walk::subfolders(&root));
            self.unblock(list).await?.unwrap_or_default()
        } else if glob::has_wildcard(pattern) || allow.check(&root).is_err() {
            Vec::new()
        } else {
            match self.spawn(remote::subfolders(self.clone(), root)).await? {
                // Credentials that cover single files may be denied any listing.
                Err(error) if error.kind() == ErrorKind::Access => Vec::new(),
                names => names?,
            }
        };
        names.retain(|name| !glob::is_litter(name));
        Ok(names)
    }

    /// Whether a folder has indexes or a cache in it.
    pub async fn holds_own(&self, folder: &str) -> Result<bool> {
        let folder = format!("{folder}/");
        if is_local(&folder) {
            self.unblock(move || walk::holds_own(&folder)).await
        } else {
            self.spawn(remote::holds_own(self.clone(), folder)).await?
        }
    }

    /// Reads every request and hands each one's bytes to `sink`, in any order, while they are still
    /// in the CPU's cache. If a file has changed since it was listed, the call fails, and what
    /// `sink` got must be thrown away. Keep the requests for one file together.
    pub async fn read_each(&self, requests: &[Request<'_>], sink: Sink<'_>) -> Result<()> {
        let mut remote = Vec::new();
        for (number, Request { file, range }) in requests.iter().enumerate() {
            if range.start > range.end || range.end > file.size {
                return Err(Error::data("the file is cut short").in_file(&file.url));
            }
            if !is_local(&file.url) {
                remote.push(number);
            }
        }
        if remote.len() < requests.len() {
            local::read_each(self, requests, sink).await?;
        }
        if remote.is_empty() {
            Ok(())
        } else {
            remote::read_each(self, requests, remote, sink).await
        }
    }

    /// Reads one range, on the condition that the file is still as it was listed.
    pub async fn read(&self, file: &File, range: Range<u64>) -> Result<Buffer> {
        let mut bytes = Buffer::default();
        let mut keep = |_, buffer| {
            bytes = buffer;
            Ok(())
        };
        self.read_each(&[Request { file, range }], &mut keep).await?;
        Ok(bytes)
    }

    /// Opens a file for blocking reads, which run on the caller's threads.
    pub fn open<'a>(&'a self, file: &'a File) -> BoxFuture<'a, Result<OpenFile>> {
        Box::pin(async move { OpenFile::new(self, file, None).await })
    }

    /// [`Storage::with_file`], with a reader at the start of the file.
    pub async fn with_cursor<T: Send + 'static>(
        &self,
        file: &File,
        work: impl FnOnce(Cursor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_file(file, |open| work(Cursor::new(open))).await
    }

    /// Runs `work` on a thread of its own, where it can block on reads of `file`. Only a few run at
    /// a time. Once this future is dropped, the reads fail.
    pub async fn with_file<T: Send + 'static>(
        &self,
        file: &File,
        work: impl FnOnce(OpenFile) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turns =
            if is_local(&file.url) { &self.0.local_cursors } else { &self.0.remote_cursors };
        let turn = turns.clone().acquire_owned().await;
        let wanted = Arc::new(());
        let open = OpenFile::new(self, file, Some(Arc::downgrade(&wanted))).await?;
        self.unblock_in_turn(turn.ok(), move || work(open))
            .await?
            .map_err(|error| error.in_file(&file.url))
    }

    /// A whole object, or `None` if there is none.
    pub fn get<'a>(&'a self, url: &'a str) -> BoxFuture<'a, Result<Option<Bytes>>> {
        Box::pin(async move {
            let (path, shared) = (url.to_owned(), self.0.clone());
            if !is_local(url) {
                let get = async move { shared.remote.get(&path, &Allow::all(), u64::MAX).await };
                return self.spawn(get).await?;
            }
            self.unblock(move || local::get(&path)).await?
        })
    }

    /// Writes a whole object. A reader sees all of it or none of it.
    pub fn put<'a>(&'a self, url: &'a str, bytes: Bytes) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (path, shared) = (url.to_owned(), self.0.clone());
            if !is_local(url) {
                return self.spawn(async move { shared.remote.put(&path, bytes).await }).await?;
            }
            let put = move || {
                local::put(Path::new(&path), &bytes).map_err(|error| local::fault(error, &path))
            };
            self.unblock(put).await?
        })
    }

    /// The same storage, which also counts the bytes and the waits of its own clones apart.
    pub fn counted_apart(&self) -> Self {
        Self(self.0.clone(), self.1.clone(), Some(Arc::default()))
    }

    /// Those counts. Repeated requests are not among them.
    pub fn own_stats(&self) -> Stats {
        self.2.as_ref().map(|own| own.snapshot()).unwrap_or_default()
    }

    /// Has `observe` told how long each request to a store and each read from a disk takes.
    pub fn observe_latency(&self, observe: impl Fn(Duration) + Send + Sync + 'static) {
        let _ = self.0.counters.latency_observer.set(Box::new(observe));
    }

    fn count_own(&self, bytes: u64) {
        if let Some(own) = &self.2 {
            own.read(0, bytes);
        }
    }

    fn count_wait(&self, since: std::time::Instant) {
        self.0.counters.waited(since);
        if let Some(own) = &self.2 {
            own.waited(since);
        }
    }

    /// What has been read so far.
    pub fn stats(&self) -> Stats {
        self.0.counters.snapshot()
    }

    /// Completes "waiting for ...", while a store's rate limit holds requests back.
    pub fn waiting_for(&self) -> Option<String> {
        self.0.remote.waiting_for()
    }

    /// Runs blocking `work` away from the caller's thread.
    pub async fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.unblock_in_turn(self.0.blocking.clone().acquire_owned().await.ok(), work).await
    }

    async fn unblock_in_turn<T: Send + 'static>(
        &self,
        turn: Option<OwnedSemaphorePermit>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let work = move || {
            let _turn = turn;
            work()
        };
        Task(self.0.io.spawn_blocking(work)).await
    }

    /// Waits on the IO runtime's clock.
    pub async fn sleep(&self, time: Duration) -> Result<()> {
        self.spawn(async move { tokio::time::sleep(time).await }).await
    }

    fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Task<T> {
        Task(self.0.io.spawn(work))
    }
}

/// The error for a disk or a store that may work if it is tried again.
fn unavailable(message: impl Into<String>) -> Error {
    Error::unavailable(message).with_origin(ErrorOrigin::Storage)
}

/// The error for a file that is no longer as it was listed.
fn replaced(url: &str) -> Error {
    Error::data("the file was changed or removed after the job began; start the job again")
        .with_origin(ErrorOrigin::Storage)
        .in_file(url)
}

#[cfg(test)]
mod tests;
