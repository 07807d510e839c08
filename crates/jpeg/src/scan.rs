//! Entropy decoding: walks to the MCUs that are wanted and reads their coefficients.

use std::ops::Range;

use crate::bits::Bits;
use crate::block::{Block, SLOTS};
use crate::header::Header;
use crate::huffman::{Ac, END, Symbols, Tables};
use crate::kernels::Kernels;
use crate::stream::Stream;
use crate::{Declined, require};

/// A place in the scan, which only moves forward.
pub struct Scan<'a> {
    header: &'a Header<'a>,
    stream: &'a Stream,
    /// The component and tables of each block of an MCU.
    layout: [(usize, &'a (Symbols, Ac)); 6],
    /// The next MCU, and the bit it starts at.
    mcu: usize,
    position: usize,
    /// The last DC coefficient of each component.
    predictions: [i32; 3],
}

impl<'a> Scan<'a> {
    pub fn new(header: &'a Header, tables: &'a Tables, stream: &'a Stream) -> Self {
        let layout = std::array::from_fn(|block| {
            let component = header.component_of(block % header.mcu_blocks());
            (component, tables.of(component))
        });
        Self { header, stream, layout, mcu: 0, position: 0, predictions: [0; 3] }
    }

    /// Writes the coefficients of `mcus` into `blocks`, which must be all zero.
    pub fn decode(
        &mut self,
        kernels: impl Kernels,
        mcus: Range<usize>,
        mut blocks: &mut [Block],
    ) -> Result<(), Declined> {
        let (interval, mcu_blocks) = (self.header.interval, self.header.mcu_blocks());
        // A restart marker spares the walk up to it.
        self.mcu = self.mcu.max(mcus.start - mcus.start % interval);
        while self.mcu < mcus.end {
            let index = self.mcu / interval;
            let span = self.stream.interval(index);
            if self.mcu == index * interval {
                (self.position, self.predictions) = (span.start, [0; 3]);
            }
            let interval_end = self.header.mcus().min((index + 1) * interval);
            let stop = interval_end.min(mcus.end);
            let walked = mcus.start.saturating_sub(self.mcu);
            let wanted =
                blocks.split_off_mut(..(stop - self.mcu - walked) * mcu_blocks).ok_or(Declined)?;
            kernels.run(
                #[inline(always)]
                || self.walk(walked, span.end),
            )?;
            kernels.run(
                #[inline(always)]
                || self.read(wanted, span.end),
            )?;
            self.mcu = stop;
            require(stop < interval_end || span.end - self.position < 8)?;
        }
        Ok(())
    }

    /// Passes over `mcus` MCUs, which must end by the bit `end`.
    #[inline(always)]
    fn walk(&mut self, mcus: usize, end: usize) -> Result<(), Declined> {
        let mut bits = Bits::new(self.stream.bytes(), self.position);
        let layout = &self.layout[..self.header.mcu_blocks()];
        for _ in 0..mcus {
            for &(component, (dc, ac)) in layout {
                read_dc(&mut bits, dc, &mut self.predictions[component])?;
                walk_ac(&mut bits, ac)?;
            }
            require(bits.position() <= end)?;
        }
        self.position = bits.position();
        Ok(())
    }

    #[inline(always)]
    fn read(&mut self, blocks: &mut [Block], end: usize) -> Result<(), Declined> {
        let mut bits = Bits::new(self.stream.bytes(), self.position);
        for mcu in blocks.chunks_exact_mut(self.header.mcu_blocks()) {
            for (block, &(component, (dc, ac))) in mcu.iter_mut().zip(&self.layout) {
                let prediction = &mut self.predictions[component];
                read_dc(&mut bits, dc, prediction)?;
                read_ac(&mut bits, ac, block)?;
                // A value this clamps is far too large for the inverse DCT, which declines it.
                block.0[0] = (*prediction).clamp(-0x7fff, 0x7fff) as i16;
            }
            require(bits.position() <= end)?;
        }
        self.position = bits.position();
        Ok(())
    }
}

// Each step below consumes at most 27 of at least 56 bits. So the next look-up can use the window
// as it is, and need not wait for the refill.

#[inline(always)]
fn read_dc(bits: &mut Bits, dc: &Symbols, prediction: &mut i32) -> Result<(), Declined> {
    let symbol = dc.next(bits.window)?;
    bits.refill();
    *prediction = prediction.wrapping_add(bits.value(symbol.length, symbol.mask).into());
    Ok(())
}

/// Whether a table entry that leads to `position` ends exactly where the block does.
#[inline(always)]
fn ends_block(position: usize) -> bool {
    const ENDED: usize = END as usize;
    matches!(position, 64 | ENDED..192)
}

#[inline(always)]
fn walk_ac(bits: &mut Bits, ac: &Ac) -> Result<(), Declined> {
    let mut position = 1;
    loop {
        let stride = ac.stride(bits.window);
        bits.refill();
        let next = position + usize::from(stride.advance);
        if next < 64 {
            bits.consume(stride.length);
            position = next;
        } else if ends_block(next) {
            bits.consume(stride.length);
            return Ok(());
        } else {
            let symbol = ac.symbols.next(bits.window)?;
            bits.consume(symbol.length);
            position += usize::from(symbol.advance);
            if position >= 64 {
                return require(ends_block(position));
            }
        }
    }
}

/// May overwrite the DC coefficient: an absent coefficient at position 64 lands there.
#[inline(always)]
fn read_ac(bits: &mut Bits, ac: &Ac, block: &mut Block) -> Result<(), Declined> {
    let mut put = |position: usize, value| block.0[usize::from(SLOTS[position % 64]) % 64] = value;
    let mut position = 1;
    loop {
        let pair = ac.pair(bits.window);
        bits.refill();
        let next = position + usize::from(pair.advance);
        if next < 64 {
            put(position + usize::from(pair.first_offset), pair.first_value);
            put(
                position + usize::from(pair.second_offset),
                bits.value(pair.length, pair.second_mask),
            );
            position = next;
        } else if ends_block(next) {
            put(position + usize::from(pair.first_offset), pair.first_value);
            put(
                position + usize::from(pair.second_offset),
                bits.value(pair.length, pair.second_mask),
            );
            return Ok(());
        } else {
            let symbol = ac.symbols.next(bits.window)?;
            let value = bits.value(symbol.length, symbol.mask);
            position += usize::from(symbol.advance);
            if position <= 64 {
                put(position - 1, value);
            }
            if position >= 64 {
                return require(ends_block(position));
            }
        }
    }
}
