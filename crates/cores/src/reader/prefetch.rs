//! How many batches may wait at the trainer.

/// Two are enough for one batch to travel while another waits, however large they are.
const MIN_DEPTH: usize = 2;
pub(super) const MAX_DEPTH: usize = 64;
/// Small batches need more in flight, to cover the round trip of a credit.
const MIN_BYTES: usize = 4 << 20;
const MAX_BYTES: usize = 512 << 20;

/// A fixed depth, or one that grows when a deeper queue would have spared the trainer a wait.
#[derive(Debug)]
pub(super) struct Prefetch {
    fixed_depth: Option<usize>,
    tuned_depth: usize,
    /// The size of the largest recent batch. It fades by an eighth with each batch.
    batch_bytes: Option<usize>,
    /// Whether the queue has been full since the trainer last waited.
    was_full: bool,
}

impl Prefetch {
    /// A tuned depth starts at `initial_depth`, as far as the batches' size allows.
    pub fn new(fixed_depth: Option<usize>, initial_depth: usize) -> Self {
        Self { fixed_depth, tuned_depth: initial_depth, batch_bytes: None, was_full: false }
    }

    pub fn depth(&self) -> usize {
        if let Some(depth) = self.fixed_depth {
            return depth;
        }
        let Some(batch_bytes) = self.batch_bytes else { return MIN_DEPTH };
        let depth_for_min_bytes = (MIN_BYTES / batch_bytes).min(MAX_DEPTH);
        let depth_for_max_bytes = MAX_BYTES / batch_bytes;
        self.tuned_depth.max(depth_for_min_bytes).min(depth_for_max_bytes).max(MIN_DEPTH)
    }

    /// How many credits are granted at once. A message for each would cost more than a small batch.
    pub fn credit_lot(&self) -> usize {
        let is_small = self.batch_bytes.is_some_and(|bytes| bytes <= MIN_BYTES / MAX_DEPTH);
        if is_small && !self.is_fixed() { MAX_DEPTH / 4 } else { 1 }
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed_depth.is_some()
    }

    /// A batch of `bytes` bytes has arrived, and `buffered` batches now wait.
    pub fn handle_arrival(&mut self, bytes: usize, buffered: usize) {
        let faded_bytes = self.batch_bytes.unwrap_or(0) / 8 * 7;
        self.batch_bytes = Some(bytes.max(faded_bytes).max(1));
        if buffered >= self.depth() {
            self.was_full = true;
        }
    }

    /// The trainer has to wait. If the queue never filled, batches come too slowly and no depth
    /// would help. If it was full and then ran dry, they come unevenly, so it grows by a quarter.
    pub fn handle_wait(&mut self) {
        if self.was_full {
            self.was_full = false;
            self.tuned_depth = (self.depth() + self.depth().div_ceil(4)).min(MAX_DEPTH);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_grows_only_when_depth_would_have_helped_and_within_its_bytes() {
        let mut prefetch = Prefetch::new(None, 3);
        for _ in 0..20 {
            prefetch.handle_arrival(10 << 20, 1);
            prefetch.handle_wait();
        }
        assert_eq!(prefetch.depth(), 3);
        for _ in 0..40 {
            prefetch.handle_arrival(10 << 20, prefetch.depth());
            prefetch.handle_wait();
        }
        assert_eq!(prefetch.depth(), 51);
        prefetch.handle_arrival(400 << 20, 1);
        assert_eq!(prefetch.depth(), 2);
    }
}
