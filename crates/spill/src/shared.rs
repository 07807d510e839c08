//! Spill files that the ranks on one host share, so that only one of them unpacks a block.
//!
//! A file's lock tells its state, and the system releases the locks of a process that dies.
//!
//! | lock | state |
//! | --- | --- |
//! | exclusive | its holder is writing it |
//! | shared | it is complete, and ends with a list of its slices and that list's length |
//! | none | nobody uses it. It is never read, as a crash may have left it incomplete |

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use crate::{
    SpillFile, SpillFolder, SpilledSlice,
    folder::{FILE_MODE, FOLDER_MODE},
};

/// What a process finds when it asks for a shared file.
pub enum Claim {
    /// An empty file, which it has to fill and then [share](SpillFile::share).
    Write(SpillFile),
    /// Another process has filled it.
    Read(SpillFile, Vec<SpilledSlice>),
    /// Another process is filling it, and has written this many bytes. Ask again soon.
    Wait(u64),
}

impl SpillFolder {
    /// Opens the file that this user's processes on this host know as `key`.
    pub fn claim(self: &Arc<Self>, key: &str) -> io::Result<Claim> {
        self.budget()?;
        self.check_open_files()?;
        // A home folder may be mounted on many hosts, and reading rows over a network is slow.
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let path = create_subfolder(self.path()?)?.join(forebay_plan::digest(&(host, key)));
        let mut options = File::options();
        let handle = options.read(true).write(true).create(true).mode(FILE_MODE).open(&path)?;
        if is_locked_now(handle.try_lock())? {
            let file = SpillFile::new(self, handle, Some(path));
            if file.handle.metadata()?.len() == 0 {
                return Ok(Claim::Write(file));
            }
            file.withdraw();
            return Ok(Claim::Wait(0));
        }
        if !is_locked_now(handle.try_lock_shared())? {
            return Ok(Claim::Wait(handle.metadata()?.len()));
        }
        let file = SpillFile::new(self, handle, Some(path));
        let metadata = file.handle.metadata()?;
        let len = metadata.len();
        // It may have been withdrawn between the two attempts to lock it.
        let slices = read_slice_list(&file.handle, len).filter(|_| metadata.nlink() > 0);
        let Some(mut slices) = slices else { return Ok(Claim::Wait(0)) };
        self.reserve(len)?;
        file.len.store(len, Relaxed);
        for slice in &mut slices {
            let format = Arc::into_inner(std::mem::take(&mut slice.format));
            slice.format =
                self.intern(format.expect("a format that was just parsed is not shared"));
        }
        Ok(Claim::Read(file, slices))
    }
}

impl SpillFile {
    /// Lets other processes read a file from [`Claim::Write`], which has all these slices.
    pub fn share(&self, slices: &[&SpilledSlice]) -> io::Result<()> {
        let mut list = serde_json::to_vec(slices)?;
        list.extend((list.len() as u64).to_le_bytes());
        self.append_bytes(&list)?;
        self.handle.lock_shared()
    }

    /// Removes the name of a file that will not be completed, so that another process can try.
    pub fn withdraw(&self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}

fn is_locked_now(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn read_slice_list(file: &File, file_len: u64) -> Option<Vec<SpilledSlice>> {
    let end = file_len.checked_sub(8)?;
    let mut len = [0; 8];
    file.read_exact_at(&mut len, end).ok()?;
    let start = end.checked_sub(u64::from_le_bytes(len))?;
    let mut list = vec![0; (end - start) as usize];
    file.read_exact_at(&mut list, start).ok()?;
    serde_json::from_slice(&list).ok()
}

fn subfolder(spill: &Path) -> PathBuf {
    spill.join(format!("forebay-shared-{}", rustix::process::geteuid().as_raw()))
}

/// The spill folder may be open to all, as `/tmp` is, so another user could have made this one.
fn is_private(folder: &Path) -> io::Result<bool> {
    let metadata = fs::symlink_metadata(folder)?;
    let is_own = metadata.uid() == rustix::process::geteuid().as_raw();
    Ok(metadata.is_dir() && is_own && metadata.mode() & 0o077 == 0)
}

fn create_subfolder(spill: &Path) -> io::Result<PathBuf> {
    let folder = subfolder(spill);
    DirBuilder::new().recursive(true).mode(FOLDER_MODE).create(&folder)?;
    if !is_private(&folder)? {
        let message = format!("other users may enter {}", folder.display());
        return Err(io::Error::new(ErrorKind::PermissionDenied, message));
    }
    Ok(folder)
}

/// Removes this user's shared files that no live process has locked.
pub(crate) fn remove_unused_files(spill: &Path) {
    let folder = subfolder(spill);
    if !is_private(&folder).unwrap_or(false) {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        // On NFS, an exclusive lock needs a descriptor that may write.
        if let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;
    use crate::{RowReader, rows::tests::sample};

    fn files_in(spill: &Path) -> Vec<PathBuf> {
        fs::read_dir(subfolder(spill)).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn one_writes_the_others_wait_and_read_and_the_last_removes_it() {
        let spill = tempfile::tempdir().unwrap();
        let rank = || SpillFolder::new(Some(spill.path().into()), None);
        let (table, faults) = sample();
        let Ok(Claim::Write(written)) = rank().claim("key") else { panic!("no first writer") };
        let slice = written.append(&table, &faults, 0).unwrap();
        assert!(matches!(rank().claim("key"), Ok(Claim::Wait(1..))));
        written.share(&[&slice]).unwrap();

        let Ok(Claim::Read(file, slices)) = rank().claim("key") else { panic!("not shared") };
        drop(written);
        let [path] = &files_in(spill.path())[..] else { panic!("not one file") };
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, FILE_MODE);
        let (file, mut reader) = (Arc::new(file), RowReader::default());
        for row in 0..3 {
            reader.push(&file, &slices[0], row);
        }
        assert_eq!(reader.finish().unwrap().tables, [(table, faults)]);
        drop(file);
        assert_eq!(files_in(spill.path()), [] as [PathBuf; 0]);
    }

    #[test]
    fn what_a_crash_leaves_is_never_read_and_soon_removed() {
        let spill = tempfile::tempdir().unwrap();
        let rank = || SpillFolder::new(Some(spill.path().into()), None);
        let crash = || {
            let Ok(Claim::Write(file)) = rank().claim("key") else { panic!("no writer") };
            file.share(&[]).unwrap();
            file.handle.unlock().unwrap();
            std::mem::forget(file);
        };
        let survivor = rank();
        crash();
        assert!(matches!(survivor.claim("key"), Ok(Claim::Wait(0))));
        assert!(matches!(survivor.claim("key"), Ok(Claim::Write(_))));

        crash();
        assert_eq!(files_in(spill.path()).len(), 1);
        rank();
        assert_eq!(files_in(spill.path()).len(), 0);
    }

    #[test]
    fn a_folder_that_others_may_enter_is_not_used() {
        let spill = tempfile::tempdir().unwrap();
        let folder = create_subfolder(spill.path()).unwrap();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
        let error = SpillFolder::new(Some(spill.path().into()), None).claim("key").err().unwrap();
        assert!(error.to_string().starts_with("other users may enter"), "{error}");
    }
}
