//! The filters for any CPU and any number of channels.

use super::Kernel;
use super::ring::ByteRing;
use super::weights::{HALF, Weights, to_byte};
use crate::scratch::reuse;

#[derive(Default)]
pub(super) struct Portable {
    channels: usize,
    pixel_bytes: usize,
    ring: ByteRing,
    sums: Vec<i32>,
}

impl Portable {
    pub fn trim(&mut self) {
        self.ring.trim();
    }
}

impl Kernel for Portable {
    fn prepare(&mut self, columns: &Weights, channels: usize, pixel_bytes: usize, slots: usize) {
        self.channels = channels;
        self.pixel_bytes = pixel_bytes;
        self.ring.prepare(columns.windows.len() * channels, slots);
    }

    fn horizontal(&mut self, columns: &Weights, row: &[u8], slot: usize) {
        let out = self.ring.slot(slot);
        match (self.channels, self.pixel_bytes) {
            (1, 1) => filter_row(columns, row, 1, &mut [0; 1], out),
            (3, 3) => filter_row(columns, row, 3, &mut [0; 3], out),
            (3, 4) => filter_row(columns, row, 4, &mut [0; 3], out),
            (4, 4) => filter_row(columns, row, 4, &mut [0; 4], out),
            (channels, pixel_bytes) => {
                filter_row(columns, row, pixel_bytes, reuse(&mut self.sums, channels), out)
            }
        }
    }

    fn vertical(&mut self, first_slot: usize, weights: &[i32], out: &mut [u8]) {
        out.copy_from_slice(&self.ring.blend(first_slot, weights)[..out.len()]);
    }
}

/// `sums` is scratch with one item for each channel.
#[inline(always)]
fn filter_row(columns: &Weights, row: &[u8], pixel_bytes: usize, sums: &mut [i32], out: &mut [u8]) {
    for (x, (window, out)) in
        columns.windows.iter().zip(out.chunks_exact_mut(sums.len())).enumerate()
    {
        sums.fill(HALF);
        let pixels = &row[window.start * pixel_bytes..][..window.len * pixel_bytes];
        for (pixel, &weight) in pixels.chunks_exact(pixel_bytes).zip(columns.of(x)) {
            sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        out.iter_mut().zip(&*sums).for_each(|(out, sum)| *out = to_byte(*sum));
    }
}
