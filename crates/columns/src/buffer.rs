//! An owned, aligned run of bytes from the buffer pool.

use std::{
    fmt,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use bytes::Bytes;

use crate::buffer_pool::{self, LINE, Lines};

/// What debug builds put in stale bytes. As any type of number it is far from 0, and is not NaN.
const POISON: u8 = 0xcd;
/// Poisoning stops here, so that a huge size that bad input announces stays untouched memory.
const MAX_POISONED: usize = 64 << 20;

/// Bytes aligned to 64, which return to the buffer pool when dropped.
#[derive(Default)]
pub struct Buffer {
    lines: Lines,
    len: usize,
}

impl Buffer {
    /// `len` bytes that may hold earlier data: the caller must write every one.
    ///
    /// Debug builds poison them, so that a missed write shows as a wrong value.
    pub fn stale(len: usize) -> Self {
        let mut buffer = Self::with_capacity(len);
        buffer.extend_stale(len);
        buffer
    }

    /// `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        let mut buffer = Self::with_capacity(len);
        buffer.lengthen(len).fill(0);
        buffer
    }

    /// An empty buffer with room for `capacity` bytes.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { lines: buffer_pool::take(capacity), len: 0 }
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

    /// Has the buffer pool go on reusing this memory, but not free it until
    /// [`release_held`](crate::release_held), so that it can be registered with a device. Returns its
    /// address, unless it is too small for the pool.
    pub fn hold(&self) -> Option<usize> {
        buffer_pool::hold(&self.lines).then(|| self.lines.as_ptr().addr())
    }

    /// Adds `count` stale bytes and returns them, to be written. Debug builds poison them.
    #[inline]
    pub fn extend_stale(&mut self, count: usize) -> &mut [u8] {
        let stale = self.lengthen(count);
        if cfg!(debug_assertions) {
            stale[..count.min(MAX_POISONED)].fill(POISON);
        }
        stale
    }

    /// Appends `bytes`.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.lengthen(bytes.len()).copy_from_slice(bytes);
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

    /// Shares the buffer without a copy. It returns to the buffer pool with the last reference.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    /// Adds `count` bytes, whatever they hold, and returns them.
    #[inline]
    fn lengthen(&mut self, count: usize) -> &mut [u8] {
        let start = self.len;
        if start + count > self.capacity() {
            self.grow(start + count);
        }
        self.len += count;
        &mut self[start..]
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
        buffer_pool::give_back(std::mem::take(&mut self.lines));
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
        for value in 0..20_000u32 {
            buffer.extend_from_slice(&value.to_ne_bytes());
        }
        assert!(buffer.typed::<u32>().iter().copied().eq(0..20_000));
        assert_eq!(buffer.as_ptr() as usize % 64, 0);
    }

    #[test]
    fn a_freed_buffer_serves_the_next_request_of_its_size() {
        let mut buffer = Buffer::stale(3_000_000);
        buffer[7] = 42;
        drop(buffer.freeze());
        assert_eq!(Buffer::with_capacity(2_999_000).lengthen(8)[7], 42);
    }

    #[test]
    #[cfg(debug_assertions)]
    fn debug_builds_poison_stale_bytes() {
        drop(Buffer::zeroed(100_000));
        assert_eq!(*Buffer::stale(100_000), [POISON; 100_000]);

        let mut buffer = Buffer::copy_of(&[1_u8, 2, 3]);
        buffer.truncate(1);
        buffer.extend_stale(2);
        assert_eq!(*buffer, [1, POISON, POISON]);
    }
}
