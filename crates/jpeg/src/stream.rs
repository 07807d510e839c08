//! The entropy-coded data with its stuffing and markers taken out, so that reading bits needs no
//! tests.

use std::ops::Range;

use crate::header::Scan;
use crate::kernels::{CHUNK, Kernels};
use crate::lanes::LOOKAHEAD;
use crate::{Declined, require};

/// Bytes after the data, of no meaning: a lane may take a batch of steps from past the end.
const PADDING: usize = 2 * LOOKAHEAD;

/// The most data taken, so that a position in bits fits in a `u32`.
const MAX_BYTES: usize = 1 << 28;

#[derive(Default)]
pub struct Stream {
    bytes: Vec<u8>,
    /// Where each restart interval starts, in bits, then where the last one ends.
    bounds: Vec<u32>,
}

impl Stream {
    /// Copies a whole scan of so many `mcus`, and returns the file from the marker after it on.
    /// Declines unless each restart marker is there, in order.
    pub fn load<'a>(
        &mut self,
        kernels: impl Kernels,
        scan: &Scan<'a>,
        mcus: usize,
    ) -> Result<&'a [u8], Declined> {
        let data = scan.data;
        require(data.len() <= MAX_BYTES)?;
        if self.bytes.len() < data.len() + PADDING {
            self.bytes.resize(data.len() + PADDING, 0);
        }
        self.bounds.clear();
        self.bounds.push(0);
        let intervals = mcus.div_ceil(scan.interval);
        let (bytes, bounds) = (&mut self.bytes[..], &mut self.bounds);
        kernels.run(
            #[inline(always)]
            move || {
                let (mut from, mut to) = (0, 0);
                loop {
                    while let Some(chunk) = data[from..].first_chunk() {
                        let out = bytes[to..].first_chunk_mut().expect("padding follows");
                        let (read, written) = kernels.unstuff(chunk, out);
                        to += written;
                        if read < CHUNK {
                            from += read;
                            break;
                        }
                        from += CHUNK;
                    }
                    match data[from..] {
                        [0xff, 0, ..] => {
                            bytes[to] = 0xff;
                            (from, to) = (from + 2, to + 1);
                        }
                        [0xff, marker, ..] => {
                            let finished = bounds.len();
                            bounds.push(8 * to as u32);
                            if finished == intervals {
                                return Ok(&data[from..]);
                            }
                            require(usize::from(marker) == 0xd0 + (finished - 1) % 8)?;
                            from += 2;
                        }
                        [byte, ..] => {
                            bytes[to] = byte;
                            (from, to) = (from + 1, to + 1);
                        }
                        [] => return Err(Declined),
                    }
                }
            },
        )
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bits of a restart interval.
    pub fn interval(&self, index: usize) -> Range<usize> {
        self.bounds[index] as usize..self.bounds[index + 1] as usize
    }
}

/// At least 57 bits from `position` on, at the top of a word.
#[inline(always)]
pub fn window(bytes: &[u8], position: usize) -> u64 {
    let word = bytes[position / 8..position / 8 + 8].try_into().expect("8 bytes");
    u64::from_be_bytes(word) << (position % 8)
}
