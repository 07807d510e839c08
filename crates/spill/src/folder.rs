//! The folder that spill files are made in, and their budget.

use std::{
    fs::{DirBuilder, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{SpillFile, rows::RowFormat, shared};

/// Only the user may enter a folder, or read a file.
pub(crate) const FOLDER_MODE: u32 = 0o700;
pub(crate) const FILE_MODE: u32 = 0o600;

/// Where one process spills, and how much it may.
///
/// A file that would pass the budget fails with [`ErrorKind::QuotaExceeded`].
pub struct SpillFolder {
    /// `None` if none was named, and the user has no cache folder.
    path: Option<PathBuf>,
    chosen_budget: Option<u64>,
    /// Set once the folder has been found to work.
    budget: OnceLock<u64>,
    pub(crate) used: AtomicU64,
    pub(crate) written: AtomicU64,
    pub(crate) read: AtomicU64,
    pub(crate) open_files: AtomicUsize,
    formats: Mutex<Vec<Weak<RowFormat>>>,
}

/// A folder's bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SpillStats {
    /// The most that it may hold, or 0 until it has been found to work.
    pub budget: u64,
    /// What it holds now.
    pub used: u64,
    /// All that has been written to it.
    pub written: u64,
    /// All that has been read from it.
    pub read: u64,
}

impl SpillFolder {
    /// Removes what processes that crashed have left at `path`. The folder is made on first use.
    /// Without a `budget`, it takes half of the space that is free then.
    pub fn new(path: Option<PathBuf>, budget: Option<u64>) -> Arc<Self> {
        if let Some(path) = &path {
            shared::remove_unused_files(path);
        }
        Arc::new(Self {
            path,
            chosen_budget: budget,
            budget: OnceLock::new(),
            used: AtomicU64::new(0),
            written: AtomicU64::new(0),
            read: AtomicU64::new(0),
            open_files: AtomicUsize::new(0),
            formats: Mutex::default(),
        })
    }

    /// Where it is.
    pub fn path(&self) -> io::Result<&Path> {
        let path = self.path.as_deref();
        path.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "the user has no cache folder"))
    }

    /// The most bytes that it may hold, or why it cannot be used.
    pub fn budget(&self) -> io::Result<u64> {
        if let Some(&budget) = self.budget.get() {
            return Ok(budget);
        }
        let disk = rustix::fs::fstatvfs(self.create_unnamed()?)?;
        let half_of_free = disk.f_bavail.saturating_mul(disk.f_frsize) / 2;
        Ok(*self.budget.get_or_init(|| self.chosen_budget.unwrap_or(half_of_free)))
    }

    /// Its bytes now.
    pub fn stats(&self) -> SpillStats {
        SpillStats {
            budget: self.budget.get().copied().unwrap_or(0),
            used: self.used.load(Relaxed),
            written: self.written.load(Relaxed),
            read: self.read.load(Relaxed),
        }
    }

    /// An empty file for this process alone. It has no name, so the system removes it even after a
    /// crash.
    pub fn create(self: &Arc<Self>) -> io::Result<SpillFile> {
        self.check_open_files()?;
        Ok(SpillFile::new(self, self.create_unnamed()?, None))
    }

    fn create_unnamed(&self) -> io::Result<File> {
        let path = self.path()?;
        DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(path)?;
        let file = tempfile::tempfile_in(path)?;
        file.set_permissions(Permissions::from_mode(FILE_MODE))?;
        Ok(file)
    }

    /// A window may have thousands of small blocks, which must leave descriptors for sockets.
    pub(crate) fn check_open_files(&self) -> io::Result<()> {
        if self.open_files.load(Relaxed) < forebay_storage::descriptor_limit() / 4 {
            return Ok(());
        }
        Err(io::Error::new(ErrorKind::QuotaExceeded, "it has as many files as `ulimit -n` allows"))
    }

    /// Counts `bytes` more as used, if the budget has room for them.
    pub(crate) fn reserve(&self, bytes: u64) -> io::Result<()> {
        let budget = self.budget()?;
        let add_if_fits = |used: u64| used.checked_add(bytes).filter(|&used| used <= budget);
        if self.used.fetch_update(Relaxed, Relaxed, add_if_fits).is_ok() {
            return Ok(());
        }
        let message = format!("its budget of {} is used up", forebay_plan::human_bytes(budget));
        Err(io::Error::new(ErrorKind::QuotaExceeded, message))
    }

    /// The one copy of a format, so that a reader can compare formats by their addresses.
    pub(crate) fn intern(&self, format: RowFormat) -> Arc<RowFormat> {
        let mut formats = self.formats.lock();
        formats.retain(|known| known.strong_count() > 0);
        if let Some(known) = formats.iter().filter_map(Weak::upgrade).find(|own| **own == format) {
            return known;
        }
        let format = Arc::new(format);
        formats.push(Arc::downgrade(&format));
        format
    }
}
