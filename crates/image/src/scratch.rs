//! Buffers that are reused from one image to the next.

use bytemuck::Pod;

const POISON: u8 = 0xcd;
/// A buffer past this size is given back after use, so that one huge image does not pin memory on
/// every thread.
pub(crate) const MAX_SCRATCH_BYTES: usize = 8 << 20;

/// The first `len` items of `buffer`, which grows if needed. They may hold stale values, which
/// debug builds overwrite, so that a missed write shows as a wrong pixel.
pub(crate) fn reuse<T: Pod + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    if buffer.len() < len {
        // A fresh zeroed allocation copies nothing, and costs no memory until it is written.
        *buffer = vec![T::default(); len];
    }
    if cfg!(debug_assertions) {
        bytemuck::cast_slice_mut::<T, u8>(&mut buffer[..len]).fill(POISON);
    }
    &mut buffer[..len]
}

/// Frees `buffer` if it is oversized.
pub(crate) fn trim<T>(buffer: &mut Vec<T>) {
    if buffer.capacity() * size_of::<T>() > MAX_SCRATCH_BYTES {
        *buffer = Vec::new();
    }
}
