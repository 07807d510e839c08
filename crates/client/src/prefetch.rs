//! How many batches may wait at the trainer.

/// Two are enough for one batch to travel while another waits, however large they are.
const MIN_DEPTH: usize = 2;
pub(crate) const MAX_DEPTH: usize = 64;
/// Small batches need more in flight, to cover the round trip of a credit.
const MIN_BYTES: usize = 4 << 20;
const MAX_BYTES: usize = 512 << 20;

/// A fixed depth, or one that grows when a deeper queue would have spared the trainer a wait.
#[derive(Debug)]
pub(crate) struct Prefetch {
    fixed: Option<usize>,
    tuned: usize,
    /// The largest recent batch.
    batch_bytes: Option<usize>,
    was_full: bool,
}

impl Prefetch {
    /// A tuned depth starts at `initial`, as far as the batches' size allows.
    pub fn new(fixed: Option<usize>, initial: usize) -> Self {
        Self { fixed, tuned: initial, batch_bytes: None, was_full: false }
    }

    pub fn depth(&self) -> usize {
        let tuned = |bytes: usize| {
            let wanted = self.tuned.max((MIN_BYTES / bytes).min(MAX_DEPTH));
            wanted.min(MAX_BYTES / bytes).max(MIN_DEPTH)
        };
        self.fixed.or(self.batch_bytes.map(tuned)).unwrap_or(MIN_DEPTH)
    }

    pub fn is_fixed(&self) -> bool {
        self.fixed.is_some()
    }

    pub fn handle_arrival(&mut self, bytes: usize, buffered: usize) {
        self.batch_bytes = Some(bytes.max(self.batch_bytes.unwrap_or(0) / 8 * 7).max(1));
        self.was_full |= buffered >= self.depth();
    }

    /// A queue that never fills is starved, and no depth would help it. One that was full and then
    /// ran dry was too short for the supply's unevenness.
    pub fn handle_wait(&mut self) {
        if std::mem::take(&mut self.was_full) {
            self.tuned = (self.depth() + self.depth().div_ceil(4)).min(MAX_DEPTH);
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
