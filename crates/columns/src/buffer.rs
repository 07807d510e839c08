//! An owned, aligned run of bytes from the pool.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use bytes::Bytes;

use crate::pool::{self, LINE, Lines};

/// Bytes aligned to 64, which return to the pool when dropped.
#[derive(Default)]
pub struct Buffer {
    lines: Lines,
    len: usize,
}

impl Buffer {
    /// `len` bytes that may hold earlier data: the caller must write every one.
    pub fn stale(len: usize) -> Self {
        Self { lines: pool::take(len), len }
    }

    /// `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        let mut buffer = Self::stale(len);
        buffer.fill(0);
        buffer
    }

    /// An empty buffer with room for `capacity` bytes.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { lines: pool::take(capacity), len: 0 }
    }

    /// A copy of `values`.
    pub fn copy_of<T: Pod>(values: &[T]) -> Self {
        let mut buffer = Self::with_capacity(size_of_val(values));
        buffer.extend_from_slice(bytemuck::cast_slice(values));
        buffer
    }

    /// The bytes of memory that it holds.
    pub fn capacity(&self) -> usize {
        self.lines.len() * LINE
    }

    /// Adds `count` stale bytes and returns them, to be written.
    #[inline]
    pub fn extend_stale(&mut self, count: usize) -> &mut [u8] {
        let start = self.len;
        if start + count > self.capacity() {
            self.grow(start + count);
        }
        self.len += count;
        &mut self[start..]
    }

    /// Appends `bytes`.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.extend_stale(bytes.len()).copy_from_slice(bytes);
    }

    /// Keeps at most the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// The bytes as values. Panics unless the length is a whole number of them.
    pub fn typed<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self)
    }

    /// The bytes as mutable values. Panics unless the length is a whole number of them.
    pub fn typed_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }

    /// Shares the buffer without a copy. It returns to the pool with the last reference.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    #[cold]
    fn grow(&mut self, needed: usize) {
        let mut larger = Self::with_capacity(needed.max(self.capacity() * 2));
        larger.extend_from_slice(self);
        *self = larger;
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        pool::give_back(std::mem::take(&mut self.lines));
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self::copy_of(self)
    }
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn growing_keeps_contents_and_alignment() {
        let mut buffer = Buffer::default();
        (0..20_000u32).for_each(|value| buffer.extend_from_slice(&value.to_ne_bytes()));
        assert!(buffer.typed::<u32>().iter().copied().eq(0..20_000));
        assert_eq!(buffer.as_ptr() as usize % 64, 0);
    }

    #[test]
    fn a_freed_buffer_serves_the_next_request_of_its_size() {
        let mut buffer = Buffer::stale(3_000_000);
        buffer[7] = 42;
        drop(buffer.freeze());
        assert_eq!(Buffer::stale(2_999_000)[7], 42);
    }
}
