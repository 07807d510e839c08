//! Small batches that go to a reader together.
//!
//! Writing to a socket, and waking the threads at its two ends, costs more than making a few rows.
//! So a small batch waits for the next ones that have credit. The messages are the same as if each
//! were sent alone, so any reader takes them.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use forebay_proto::{batch::Outgoing, framing::put_small_batch};

/// The longest that a batch waits for others.
pub(crate) const MAX_WAIT: Duration = Duration::from_millis(1);
const MAX_BATCH_BYTES: usize = 16 << 10;
/// A parcel is not charged to the memory pool, so this bounds what a stalled reader holds.
const MAX_BYTES: usize = 64 << 10;
/// Half a reader's credit, so that the worker has more to do while the reader takes these.
const MAX_BATCHES: usize = 32;

/// The messages of some small batches.
#[derive(Default)]
pub(crate) struct Parcel {
    messages: BytesMut,
    batches: usize,
}

impl Parcel {
    pub fn suits(batch: &Outgoing) -> bool {
        batch.buffer_bytes() <= MAX_BATCH_BYTES
    }

    pub fn push(&mut self, batch: &Outgoing) {
        put_small_batch(&mut self.messages, batch);
        self.batches += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.batches == 0
    }

    pub fn is_full(&self) -> bool {
        self.batches >= MAX_BATCHES || self.messages.len() >= MAX_BYTES
    }

    /// Empties it.
    pub fn take(&mut self) -> Bytes {
        self.batches = 0;
        self.messages.split().freeze()
    }
}
