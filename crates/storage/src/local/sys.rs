//! The system calls that the standard library lacks.

use std::{fs::File, io};

use rustix::{
    fs::{Mode, OFlags},
    process::{Resource, getrlimit},
};

/// Opens a file to read, without hanging if it has been replaced by a pipe.
pub fn open(path: &str) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(rustix::io::retry_on_intr(|| rustix::fs::open(path, flags, Mode::empty()))?.into())
}

/// Reads as much as the page cache holds from `offset` on, and returns the count. It never waits.
#[cfg(target_os = "linux")]
pub fn read_cached(file: &File, bytes: &mut [u8], offset: u64) -> usize {
    use rustix::io::{ReadWriteFlags, preadv2};
    // After any failure the caller reads in the ordinary way, which reports real faults.
    preadv2(file, &mut [io::IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT).unwrap_or(0)
}

/// Other systems cannot tell whether a read would wait.
#[cfg(not(target_os = "linux"))]
pub fn read_cached(_: &File, _: &mut [u8], _: u64) -> usize {
    0
}

/// How many files this process may have open.
pub fn descriptor_limit() -> usize {
    match getrlimit(Resource::Nofile).current {
        Some(limit) => usize::try_from(limit).unwrap_or(usize::MAX),
        None => usize::MAX,
    }
}
