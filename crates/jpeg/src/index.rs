//! Where the blocks of the window are, and reading their coefficients from there.

use std::array::from_fn;
use std::ops::Range;

use crate::block::Block;
use crate::header::Header;
use crate::kernels::Kernels;
use crate::lanes::{self, MAX_READ_STEPS, Reader, Tally};
use crate::planes::Window;
use crate::states::ScanState;
use crate::stream::{Stream, window};
use crate::tables::Tables;

const LANES: usize = 3;

/// The most MCUs to read at once.
pub const MAX_MCUS: usize = 128;

/// Room for their blocks, and for those that a lane overshoots into.
pub type Blocks = [Block; 6 * MAX_MCUS + MAX_READ_STEPS + 1];

#[derive(Clone, Copy, Default)]
struct Found {
    /// The bit that the block starts at.
    position: u32,
    dc: i32,
}

#[derive(Default)]
pub struct Index {
    /// The blocks of the window, in the order of the file.
    found: Vec<Found>,
    /// For each block of an MCU, its component and DC codes.
    layout: Vec<(u8, u16)>,
    /// The blocks in a row of MCUs, those of them in the window, and the first block in the window.
    row_blocks: usize,
    columns: Range<usize>,
    first: usize,
    /// The next block, and the bit it starts at.
    block: usize,
    position: usize,
    /// The last DC coefficient of each component.
    predictions: [i32; 4],
}

impl Index {
    pub fn reset(&mut self, header: &Header, tables: &Tables, window: &Window) {
        let mcu_blocks = header.mcu_blocks();
        self.found.clear();
        self.layout.clear();
        self.layout.extend(
            (0..mcu_blocks).map(|block| (header.component_of(block) as u8, tables.dc_codes(block))),
        );
        self.row_blocks = header.mcu_columns() * mcu_blocks;
        self.columns = window.columns.start * mcu_blocks..window.columns.end * mcu_blocks;
        self.first = window.first_mcu() * mcu_blocks;
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        self.found.capacity() * size_of::<Found>()
    }

    /// Moves to the start of a restart interval.
    pub fn restart(&mut self, block: usize, position: usize) {
        self.block = block;
        self.position = position;
        self.predictions = [0; 4];
    }

    /// Takes in the next blocks. Each DC coefficient is coded as a difference, so all are decoded.
    pub fn extend(
        &mut self,
        kernels: impl Kernels,
        tables: &Tables,
        stream: &Stream,
        mut ends: &[Tally],
    ) {
        while !ends.is_empty() {
            let column = self.block % self.row_blocks;
            let inside = self.block >= self.first && self.columns.contains(&column);
            let count = match column {
                _ if self.block < self.first => self.first - self.block,
                _ if inside => self.columns.end - column,
                _ => (self.row_blocks + self.columns.start - column) % self.row_blocks,
            };
            let run;
            (run, ends) = ends.split_at(count.min(ends.len()));
            if inside {
                let mut found = std::mem::take(&mut self.found);
                let start = found.len();
                found.resize(start + run.len(), Found::default());
                let slots = &mut found[start..];
                kernels.run(
                    #[inline(always)]
                    || self.follow(tables, stream, run, |index, block| slots[index] = block),
                );
                self.found = found;
            } else {
                kernels.run(
                    #[inline(always)]
                    || self.follow(tables, stream, run, |_, _| {}),
                );
            }
        }
    }

    #[inline(always)]
    fn follow(
        &mut self,
        tables: &Tables,
        stream: &Stream,
        ends: &[Tally],
        mut keep: impl FnMut(usize, Found),
    ) {
        let (layout, bytes) = (&self.layout[..], stream.bytes());
        let (mut phase, mut position, mut predictions) =
            (self.block % layout.len(), self.position, self.predictions);
        for (index, end) in ends.iter().enumerate() {
            let (component, codes) = layout[phase];
            let dc = &mut predictions[usize::from(component) % 4];
            *dc = dc.wrapping_add(tables.dc_difference(codes, window(bytes, position)).into());
            keep(index, Found { position: position as u32, dc: *dc });
            position = end.position();
            phase = if phase + 1 == layout.len() { 0 } else { phase + 1 };
        }
        (self.block, self.position, self.predictions) =
            (self.block + ends.len(), position, predictions);
    }

    /// Reads the AC coefficients of a run of the window's MCUs, all in one row and one restart
    /// interval, into the start of `blocks`, which must be all zero. Those after the run stay so.
    pub fn read_ac(
        &self,
        kernels: impl Kernels,
        tables: &Tables,
        stream: &Stream,
        mcus: Range<usize>,
        blocks: &mut Blocks,
    ) {
        let (mcu_blocks, found) = (self.layout.len(), self.found(mcus));
        let (start, last) = (found[0].position, found[found.len() - 1].position);
        // The lanes get equal shares of the bits.
        let firsts: [_; LANES] = from_fn(|lane| {
            let position = start + (last - start) / LANES as u32 * lane as u32;
            found.partition_point(|block| block.position < position)
        });
        let mut stops: [_; LANES] =
            from_fn(|lane| firsts.get(lane + 1).copied().unwrap_or(found.len()));
        let mut lanes = firsts.map(|block| {
            let (position, state) =
                (found[block].position as usize, ScanState::start_of(block % mcu_blocks));
            Reader { position, block, state }
        });
        let origin = lanes[0];
        let mut goals =
            stops.map(|stop| found.get(stop).map_or(last, |block| block.position) as usize);
        let (mut any, mut reached) = (true, 0);
        while std::mem::take(&mut any) {
            // A step seldom averages 12 bits, so these will not go far past the goals.
            let bits =
                lanes.iter().zip(goals).map(|(lane, goal)| goal.saturating_sub(lane.position));
            let steps = (bits.max().unwrap_or(0) / 24 * 2).clamp(8, MAX_READ_STEPS);
            let mut moved = lanes;
            lanes::read(kernels, &tables.machines, stream.bytes(), &mut moved, steps, blocks);
            for (index, (lane, moved)) in lanes.iter_mut().zip(moved).enumerate() {
                reached = reached.max(moved.block);
                if moved.block < stops[index] {
                    (*lane, any) = (moved, true);
                } else {
                    // A lane that is done starts over, to no effect, until all are.
                    (*lane, stops[index], goals[index]) = (origin, 0, 0);
                }
            }
        }
        blocks[found.len()..=reached].fill(Block::ZERO);
    }

    /// Sets the DC coefficients of a run of the window's MCUs.
    pub fn read_dc(&self, mcus: Range<usize>, blocks: &mut Blocks) {
        for (block, found) in blocks.iter_mut().zip(self.found(mcus)) {
            block.set_dc(found.dc);
        }
    }

    fn found(&self, mcus: Range<usize>) -> &[Found] {
        &self.found[mcus.start * self.layout.len()..mcus.end * self.layout.len()]
    }
}
