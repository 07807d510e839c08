//! The system calls that the standard library lacks.

#![allow(unsafe_code)]

use std::{fs::File, io, os::unix::fs::OpenOptionsExt};

/// Opens a file to read, without hanging if a pipe has taken its place.
pub fn open(path: &str) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Reads as much as the page cache holds from `offset` on, and returns the count. It never waits.
#[cfg(target_os = "linux")]
pub fn read_cached(file: &File, bytes: &mut [u8], offset: u64) -> usize {
    use std::os::fd::AsRawFd;
    let vector = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: the one vector covers exactly `bytes`, which is borrowed for the call. The raw call
    // also works with C libraries that have no wrapper for it.
    let count = unsafe {
        libc::syscall(
            libc::SYS_preadv2,
            libc::c_long::from(file.as_raw_fd()),
            &raw const vector,
            1 as libc::c_long,
            offset as libc::c_long,
            (offset >> 32) as libc::c_long,
            libc::c_long::from(libc::RWF_NOWAIT),
        )
    };
    // After any failure the caller reads in the ordinary way, which reports real faults.
    usize::try_from(count).unwrap_or(0)
}

/// Other systems cannot tell whether a read would wait.
#[cfg(not(target_os = "linux"))]
pub fn read_cached(_: &File, _: &mut [u8], _: u64) -> usize {
    0
}

/// How many files this process may have open.
pub fn descriptor_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 256, rlim_max: 256 };
    // SAFETY: the pointer is to a live `rlimit`, which a failure leaves as it is.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) };
    usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
}
