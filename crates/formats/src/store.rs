//! Where indexes are kept between runs.

use std::{
    fs::{self, TryLockError},
    hash::{BuildHasher, RandomState},
    os::unix::fs::FileExt,
    path::PathBuf,
    pin::pin,
    sync::Arc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_plan::Result;
use forebay_storage::{
    BestEffort, OWN_SUFFIX, Storage, absolute, check_writable, is_local, unescape,
};
use futures::future::{Either, select};

/// How often the holder of a lock shows that it is alive.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// A holder that has been silent for this long is not waited for.
const MAX_SILENCE: Duration = Duration::from_secs(10);

/// A store that takes longer than this is done without.
const PATIENCE: Duration = Duration::from_secs(30);

/// Somewhere to ask for an index before scanning for it.
#[async_trait]
pub trait IndexSource: Send + Sync {
    /// The index stored under a key from [`index_key`](crate::index_key), if there is one.
    async fn get(&self, key: &str) -> Option<Bytes>;
}

/// A folder or bucket of indexes. It is best effort: any fault in it costs only a scan.
#[derive(Clone)]
pub struct IndexStore {
    storage: Storage,
    /// `None` if the user has no cache folder.
    url: Option<String>,
    /// The local folder for lock files.
    locks: Option<PathBuf>,
    /// Only stores with the same one wait for each other.
    lock_suffix: String,
    best_effort: Arc<BestEffort>,
}

impl IndexStore {
    /// The store at `url`, or else in `FOREBAY_CACHE`, or else in the user's cache folder.
    pub fn new(storage: Storage, url: Option<&str>) -> Result<Self> {
        url.map(check_writable).transpose()?;
        let normalize = |url: &str| absolute(url).map(|url| unescape(url.trim_end_matches('/')));
        let default =
            cache_folder().and_then(|folder| normalize(&format!("{folder}/indexes")).ok());
        let url = url.map(normalize).transpose()?.or_else(|| default.clone());
        let locks = [&url, &default].into_iter().flatten().find(|url| is_local(url));
        let best_effort = Arc::new(BestEffort::new(storage.clone(), PATIENCE));
        Ok(Self {
            storage,
            locks: locks.map(PathBuf::from),
            url,
            lock_suffix: String::new(),
            best_effort,
        })
    }

    /// The same store, whose locks hold up no other process. That is for a dispatcher, whose scans
    /// may wait for a worker without end.
    #[must_use]
    pub fn with_own_locks(self) -> Self {
        Self { lock_suffix: format!(".{:x}", RandomState::new().hash_one(())), ..self }
    }

    /// The bytes stored under `key`. They may be damaged.
    pub async fn get(&self, key: &str) -> Option<Bytes> {
        match self.best_effort.get(&self.url_of(key)?).await {
            Ok(bytes) => bytes,
            Err(error) => {
                tracing::debug!("cannot load an index: {error}");
                None
            }
        }
    }

    /// Stores an index, if it can.
    pub async fn put(&self, key: &str, index: Bytes) {
        if let Some(url) = self.url_of(key)
            && let Err(error) = self.best_effort.put(&url, index).await
        {
            static WARNING: std::sync::Once = std::sync::Once::new();
            WARNING.call_once(|| {
                tracing::warn!("cannot keep indexes, so the next run will scan again: {error}");
            });
        }
    }

    fn url_of(&self, key: &str) -> Option<String> {
        let is_key = (16..=64).contains(&key.len()) && key.bytes().all(|c| c.is_ascii_hexdigit());
        let url = self.url.as_ref()?;
        if is_key { Some(format!("{url}/{key}{OWN_SUFFIX}")) } else { None }
    }

    /// Runs `work` once no other live process on this host is at work on `key`. The holder of
    /// the lock keeps its `progress` in the lock file, and those who wait take it for theirs.
    pub async fn exclusively<T>(
        &self,
        key: &str,
        progress: &AtomicU64,
        work: impl Future<Output = T>,
    ) -> T {
        let lock = self.lock(key, progress).await;
        // If the holder did not finish, the work starts again.
        progress.store(0, Relaxed);
        let Some(lock) = lock else { return work.await };
        let heartbeat = async {
            while self.storage.sleep(HEARTBEAT).await.is_ok() {
                let _ = lock.file.write_all_at(&progress.load(Relaxed).to_le_bytes(), 0);
                let _ = lock.file.set_modified(SystemTime::now());
            }
        };
        match select(pin!(work), pin!(heartbeat)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(((), work)) => work.await,
        }
    }

    async fn lock(&self, key: &str, progress: &AtomicU64) -> Option<Lock> {
        let folder = self.locks.clone()?;
        let path = folder.join(format!(".{key}{}.lock", self.lock_suffix));
        let open = move || {
            fs::create_dir_all(folder)?;
            let file =
                fs::File::options().read(true).write(true).create(true).truncate(false).open(&path);
            file.map(|file| (file, path))
        };
        let (file, path) = self.storage.unblock(open).await.ok()?.ok()?;
        let mut pause = Duration::from_millis(5);
        while let Err(error) = file.try_lock() {
            let silence = file.metadata().ok()?.modified().ok()?.elapsed();
            let silence = silence.unwrap_or_else(|ahead| ahead.duration());
            if !matches!(error, TryLockError::WouldBlock) || silence > MAX_SILENCE {
                return None;
            }
            let mut count = [0; 8];
            if file.read_exact_at(&mut count, 0).is_ok() {
                progress.store(u64::from_le_bytes(count), Relaxed);
            }
            self.storage.sleep(pause).await.ok()?;
            pause = (2 * pause).min(Duration::from_millis(250));
        }
        let _ = file.set_modified(SystemTime::now());
        Some(Lock { file, path })
    }
}

#[async_trait]
impl IndexSource for IndexStore {
    async fn get(&self, key: &str) -> Option<Bytes> {
        IndexStore::get(self, key).await
    }
}

struct Lock {
    file: fs::File,
    path: PathBuf,
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        // Closing would not do: a forked child may share the descriptor.
        let _ = self.file.unlock();
    }
}

/// Where blocks are unpacked and records are sorted, unless the user names a folder.
pub fn default_spill_folder() -> Option<PathBuf> {
    Some(PathBuf::from(cache_folder()?).join("spill"))
}

/// Forebay's folder for caches: `FOREBAY_CACHE`, or else `forebay` in the user's cache folder.
fn cache_folder() -> Option<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    variable("FOREBAY_CACHE").or_else(|| {
        let usual = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
        let home = || Some(format!("{}/{usual}", std::env::home_dir()?.to_str()?));
        Some(format!("{}/forebay", variable("XDG_CACHE_HOME").or_else(home)?))
    })
}
