//! Byte strings that point into shared buffers, so that large values are never copied.

use std::ops::Range;

use bytes::Bytes;

use crate::Buffer;

/// Shorter values are copied when rows are gathered: that is cheaper than counting references,
/// and leaves them in the CPU's cache for the stage that follows.
const MIN_SHARED: usize = 2048;
/// How many rows ahead a gather asks for memory.
const PREFETCH_ROWS: usize = 8;

/// Where one value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// Its first byte in the buffer.
    pub start: u64,
    /// Its length.
    pub len: u32,
    /// The buffer's index in [`Views::buffers`].
    pub buffer: u32,
}

impl View {
    /// A range of a buffer. Panics if it is 4 GiB or longer.
    #[inline]
    pub fn new(buffer: u32, range: Range<usize>) -> Self {
        let len = u32::try_from(range.len()).expect("values are limited to under 4 GiB");
        Self { start: range.start as u64, len, buffer }
    }

    /// The range in its buffer.
    #[inline]
    pub fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// One byte string for each row.
#[derive(Clone, Debug, Default)]
pub struct Views {
    /// The buffers pointed into. Keep them whole, not sliced, so that memory is counted right.
    pub buffers: Vec<Bytes>,
    /// Where each row's value lies in them.
    pub views: Vec<View>,
}

impl Views {
    /// Values of these lengths that lie back to back in `buffer`.
    pub fn packed(buffer: Bytes, lens: impl IntoIterator<Item = usize>) -> Self {
        let mut end = 0;
        let view = |len| {
            end += len;
            View::new(0, end - len..end)
        };
        Self { views: lens.into_iter().map(view).collect(), buffers: vec![buffer] }
    }

    /// A copy of `values`, in one buffer.
    pub fn copy_of<'a>(values: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let mut buffer = Buffer::with_capacity(values.clone().map(<[u8]>::len).sum());
        for value in values.clone() {
            buffer.extend_from_slice(value);
        }
        Self::packed(buffer.freeze(), values.map(<[u8]>::len))
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.views.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.views.is_empty()
    }

    /// One row's value.
    #[inline]
    pub fn get(&self, row: usize) -> &[u8] {
        let view = self.views[row];
        &self.buffers[view.buffer as usize][view.range()]
    }

    /// One row's value, sharing its buffer.
    pub fn share(&self, row: usize) -> Bytes {
        let view = self.views[row];
        self.buffers[view.buffer as usize].slice(view.range())
    }

    /// Every row's value.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        (0..self.len()).map(|row| self.get(row))
    }

    /// The bytes of all values together.
    pub fn value_bytes(&self) -> usize {
        self.views.iter().map(|view| view.len as usize).sum()
    }

    /// The bytes of memory that it keeps alive.
    pub fn held_bytes(&self) -> usize {
        self.buffers.iter().map(Bytes::len).sum::<usize>() + size_of_val(&self.views[..])
    }

    /// Copies the values out if they keep much larger buffers alive.
    pub fn compact(&mut self) {
        if self.buffers.iter().map(Bytes::len).sum::<usize>() > 2 * self.value_bytes() {
            *self = Self::copy_of(self.iter());
        }
    }

    /// Joins `sources` end to end, sharing their buffers.
    pub(crate) fn concat(sources: &[&Self]) -> Self {
        let mut all = Self::default();
        all.views.reserve(sources.iter().map(|source| source.len()).sum());
        for source in sources {
            let shift = all.buffers.len() as u32;
            all.views.extend(
                source.views.iter().map(|&view| View { buffer: view.buffer + shift, ..view }),
            );
            all.buffers.extend_from_slice(&source.buffers);
        }
        all
    }

    /// Asks the CPU to start loading a row, if there is one and it is short.
    #[inline]
    pub fn prefetch(&self, row: usize) {
        if self.views.get(row).is_some_and(|view| (view.len as usize) < MIN_SHARED) {
            prefetch(self.get(row));
        }
    }

    /// As [`Self::gather`], but even short values stay where they are.
    pub(crate) fn point_to(sources: &[&Self], picks: &[(u32, u32)]) -> Self {
        // Each buffer of each source has an entry, for its index in the result once it has one.
        let mut first_entries = Vec::with_capacity(sources.len());
        let mut entries = Vec::new();
        for source in sources {
            first_entries.push(entries.len());
            entries.resize(entries.len() + source.buffers.len(), None);
        }
        // On their own, these loads from memory overlap. Counting a reference would hold them up.
        let view = |&(source, row): &(u32, u32)| sources[source as usize].views[row as usize];
        let mut views: Vec<View> = picks.iter().map(view).collect();
        let mut buffers = Vec::new();
        for (view, &(source, _)) in views.iter_mut().zip(picks) {
            let (source, buffer) = (source as usize, view.buffer as usize);
            view.buffer = *entries[first_entries[source] + buffer].get_or_insert_with(|| {
                buffers.push(&sources[source].buffers[buffer]);
                buffers.len() as u32 - 1
            });
        }
        Self { buffers: buffers.into_iter().cloned().collect(), views }
    }

    /// Picks rows, each given as an index into `sources` and a row there.
    pub(crate) fn gather(sources: &[&Self], picks: &[(u32, u32)]) -> Self {
        let picked = picks.iter().map(|&(source, row)| {
            let source = sources[source as usize];
            let view = source.views[row as usize];
            (&source.buffers[view.buffer as usize], view)
        });
        let picked: Vec<(&Bytes, View)> = picked.collect();
        let lens = picked.iter().map(|(_, view)| view.len as usize);
        let mut copies = Buffer::with_capacity(lens.filter(|&len| len < MIN_SHARED).sum());
        // The first buffer will be `copies`, once it is full.
        let mut buffers = vec![Bytes::new()];
        let mut views = Vec::with_capacity(picks.len());
        for (row, &(buffer, view)) in picked.iter().enumerate() {
            if let Some((buffer, view)) = picked.get(row + PREFETCH_ROWS)
                && (view.len as usize) < MIN_SHARED
            {
                prefetch(&buffer[view.range()]);
            }
            if (view.len as usize) < MIN_SHARED {
                views.push(View { start: copies.len() as u64, len: view.len, buffer: 0 });
                copies.extend_from_slice(&buffer[view.range()]);
            } else {
                if buffers.last().is_none_or(|last| last.as_ptr_range() != buffer.as_ptr_range()) {
                    buffers.push(buffer.clone());
                }
                views.push(View { buffer: buffers.len() as u32 - 1, ..view });
            }
        }
        buffers[0] = copies.freeze();
        Self { buffers, views }
    }
}

impl PartialEq for Views {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

/// Asks the CPU to start loading `bytes`. Shuffled rows are scattered, so it cannot guess them.
#[inline]
#[allow(unsafe_code, unused_variables)]
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for byte in bytes.iter().step_by(64).chain(bytes.last()) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: SSE is part of x86-64, and a prefetch changes nothing that a program can see.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast()) }
    }
}
