//! The vertical filter on rows of plain bytes.

use super::weights::{HALF, to_byte};
use crate::scratch::{reuse, trim};
use crate::simd::vectorized;

/// Bytes filtered at a time. Their sums stay in registers.
const BLOCK: usize = 32;

/// The last few rows of an image.
#[derive(Default)]
pub(super) struct ByteRing {
    row_len: usize,
    slots: usize,
    /// The length of a slot.
    blocks: usize,
    ring: Vec<[u8; BLOCK]>,
    line: Vec<[u8; BLOCK]>,
}

impl ByteRing {
    pub fn prepare(&mut self, row_len: usize, slots: usize) {
        self.row_len = row_len;
        self.slots = slots;
        self.blocks = row_len.div_ceil(BLOCK);
        reuse(&mut self.ring, self.blocks * slots);
        // The spare blocks save the horizontal filter a padded copy.
        reuse(&mut self.line, self.blocks + 6);
    }

    pub fn slot(&mut self, slot: usize) -> &mut [u8] {
        &mut self.ring[slot * self.blocks..].as_flattened_mut()[..self.row_len]
    }

    /// Blends one slot for each weight, from `first_slot` round the ring. The result runs on past
    /// the row.
    pub fn blend(&mut self, first_slot: usize, weights: &[i32]) -> &[u8] {
        let (ring, blocks) = (&self.ring[..self.blocks * self.slots], self.blocks);
        let line = &mut self.line[..blocks];
        vectorized(
            #[inline(always)]
            move || {
                for (block, out) in line.iter_mut().enumerate() {
                    let (mut sums, mut at) = ([HALF; BLOCK], first_slot * blocks + block);
                    for &weight in weights {
                        for (sum, value) in sums.iter_mut().zip(ring[at]) {
                            *sum += i32::from(value) * weight;
                        }
                        at = if at + blocks < ring.len() { at + blocks } else { block };
                    }
                    for (out, sum) in out.iter_mut().zip(sums) {
                        *out = to_byte(sum);
                    }
                }
            },
        );
        self.line.as_flattened()
    }

    pub fn trim(&mut self) {
        trim(&mut self.ring);
        trim(&mut self.line);
    }
}
