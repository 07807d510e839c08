//! Divides a chain's time between its decoding and the resizes that are fused with it.
//!
//! Telling them apart takes two clock reads for each row of pixels, so few images are timed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::context::Stopwatch;

/// One image is timed in each of the first parts, and then in one part of every so many.
const FIRST_PARTS: u64 = 16;
const PERIOD: u64 = 128;
const WHOLE: f64 = 65_536.0;

#[derive(Default)]
pub(super) struct Shares {
    /// Each resizing stage, and the sum of its shares of the samples. Summing shares rather than
    /// times keeps one interrupted sample from outweighing the rest.
    resizes: Vec<(usize, AtomicU64)>,
    samples: AtomicU64,
    parts: AtomicU64,
}

impl Shares {
    pub fn push(&mut self, stage: usize) {
        self.resizes.push((stage, AtomicU64::new(0)));
    }

    pub fn append(&mut self, other: Self) {
        self.resizes.extend(other.resizes);
    }

    /// Whether to time an image of the part that is starting.
    pub fn is_due(&self, decodes: bool) -> bool {
        if self.resizes.len() + usize::from(decodes) < 2 {
            return false;
        }
        let part = self.parts.fetch_add(1, Relaxed);
        part < FIRST_PARTS || part.is_multiple_of(PERIOD)
    }

    /// Takes the shares of one image's resizes, in order.
    pub fn record(&self, shares: Vec<f64>) {
        self.samples.fetch_add(1, Relaxed);
        for ((_, sum), share) in self.resizes.iter().zip(shares) {
            sum.fetch_add((share * WHOLE) as u64, Relaxed);
        }
    }

    /// Ends a lap of rendering. What the resizes did not take goes to `stage`.
    pub fn lap(&self, stopwatch: &mut Stopwatch, stage: usize) {
        let share = |(stage, sum): &(usize, AtomicU64)| {
            (*stage, sum.load(Relaxed) as f64 / WHOLE / self.samples.load(Relaxed).max(1) as f64)
        };
        stopwatch.lap_shared(stage, self.resizes.iter().map(share));
    }
}
