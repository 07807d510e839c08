//! What a progressive scan holds for the AC coefficients of one block.

use super::bits::{Bits, Lookup, REFILLED};
use crate::block::{Block, SLOTS};
use crate::header::Scan;
use crate::huffman::extend;
use crate::{Declined, require};

/// With no magnitude, this run is sixteen zeros. A shorter one ends the band.
const LONGEST_RUN: u8 = 15;

/// The zigzag positions that a scan codes, and how.
#[derive(Clone, Copy)]
pub struct Band<'a> {
    start: usize,
    end: usize,
    /// A bit for each position.
    mask: u64,
    shift: u8,
    refines: bool,
    lookup: &'a Lookup,
}

impl<'a> Band<'a> {
    pub fn new(scan: &Scan, lookup: &'a Lookup) -> Self {
        let (start, end) = (scan.band.start, scan.band.end);
        let mask = u64::MAX >> (64 - end) & u64::MAX << start;
        Self { start, end, mask, shift: scan.shift, refines: scan.refines, lookup }
    }

    /// Reads one block's share of the scan, and updates `block` if there is one. `empty_blocks`
    /// counts the coming blocks that are known to gain no coefficient.
    #[inline(always)]
    pub fn read(
        self,
        bits: &mut Bits,
        empty_blocks: &mut u32,
        nonzero: &mut u64,
        block: Option<&mut Block>,
    ) -> Result<(), Declined> {
        if self.refines {
            self.refine(bits, empty_blocks, nonzero, block)
        } else {
            self.begin(bits, empty_blocks, nonzero, block)
        }
    }

    #[inline(always)]
    fn begin(
        self,
        bits: &mut Bits,
        empty_blocks: &mut u32,
        nonzero: &mut u64,
        mut block: Option<&mut Block>,
    ) -> Result<(), Declined> {
        if *empty_blocks > 0 {
            *empty_blocks -= 1;
            return Ok(());
        }
        let (mut position, mut found) = (self.start, 0);
        while position < self.end {
            bits.refill();
            let symbol = self.lookup.take(bits)?;
            if symbol.size == 0 && symbol.run < LONGEST_RUN {
                *empty_blocks = take_empty_blocks(bits, symbol.run);
                break;
            }
            position += usize::from(symbol.run);
            let raw = bits.take(symbol.size.into()) as i16;
            found |= u64::from(symbol.size != 0) << (position % 64);
            if let Some(block) = &mut block {
                *coefficient(block, position) = extend(raw, symbol.size) << self.shift;
            }
            position += 1;
        }
        *nonzero |= found;
        require(position <= self.end)
    }

    /// A run here counts only zeros. Each other coefficient that it passes has a correction bit
    /// after the symbol, and these are gathered to be applied together.
    #[inline(always)]
    fn refine(
        self,
        bits: &mut Bits,
        empty_blocks: &mut u32,
        nonzero: &mut u64,
        mut block: Option<&mut Block>,
    ) -> Result<(), Declined> {
        let known = *nonzero & self.mask;
        let (mut corrections, mut corrected) = (0, 0);
        if *empty_blocks > 0 {
            *empty_blocks -= 1;
        } else {
            let (zeros, zero_count) = positions(!known & self.mask);
            let (mut zero, mut found) = (0, 0);
            loop {
                bits.refill();
                let symbol = self.lookup.take(bits)?;
                if symbol.size == 0 && symbol.run < LONGEST_RUN {
                    *empty_blocks = take_empty_blocks(bits, symbol.run);
                    break;
                }
                zero += usize::from(symbol.run);
                require(zero < zero_count)?;
                let position = usize::from(zeros[zero % 64]);
                let raw = bits.take(symbol.size.into()) as i16;
                found |= u64::from(symbol.size) << position;
                if let Some(block) = &mut block {
                    *coefficient(block, position) =
                        (2 * raw - i16::from(symbol.size)) << self.shift;
                }
                let passed = (position - self.start - zero) as u32;
                append(bits, &mut corrections, passed - corrected);
                (corrected, zero) = (passed, zero + 1);
                if position + 1 == self.end {
                    break;
                }
            }
            *nonzero |= found;
        }
        bits.refill();
        append(bits, &mut corrections, known.count_ones() - corrected);

        if let Some(block) = block {
            let (mut left, mut corrections) = (known, corrections.rotate_right(known.count_ones()));
            while left != 0 {
                corrections = corrections.rotate_left(1);
                let value = coefficient(block, left.trailing_zeros() as usize);
                let sign = *value >> 15 | 1;
                *value += sign * ((corrections as i16 & 1) << self.shift);
                left &= left - 1;
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn coefficient(block: &mut Block, position: usize) -> &mut i16 {
    &mut block.0[usize::from(SLOTS[position % 64]) % 64]
}

/// How many blocks after this one an end-of-band symbol covers.
#[inline(always)]
fn take_empty_blocks(bits: &mut Bits, run: u8) -> u32 {
    (1 << run) + bits.take(run.into()) as u32 - 1
}

/// Shifts up to 63 bits into `gathered`. Only a code and a sign may have been taken since a refill.
#[inline(always)]
fn append(bits: &mut Bits, gathered: &mut u64, mut count: u32) {
    const AVAILABLE: u32 = REFILLED - 17;
    if count > AVAILABLE {
        std::hint::cold_path();
        *gathered = *gathered << AVAILABLE | bits.take(AVAILABLE);
        count -= AVAILABLE;
        bits.refill();
    }
    *gathered = *gathered << count | bits.take(count);
}

/// The positions of the ones in `mask`, lowest first, and how many there are.
#[inline(always)]
fn positions(mask: u64) -> ([u8; 72], usize) {
    /// The same for each byte, with a position in each byte of a word.
    static IN_BYTE: [u64; 256] = {
        let (mut table, mut byte) = ([0; 256], 1_usize);
        while byte < 256 {
            table[byte] = table[byte & (byte - 1)] << 8 | byte.trailing_zeros() as u64;
            byte += 1;
        }
        table
    };
    let (mut positions, mut count) = ([0; 72], 0);
    for (index, byte) in (0..).zip(mask.to_le_bytes()) {
        let word = IN_BYTE[usize::from(byte)] + index * 0x0808_0808_0808_0808;
        positions[count..count + 8].copy_from_slice(&word.to_le_bytes());
        count += byte.count_ones() as usize;
    }
    (positions, count)
}
