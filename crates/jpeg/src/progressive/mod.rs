//! Progressive files, whose scans each code a band of coefficients, or one more bit of it.
//!
//! A scan that refines a block can be followed only by knowing which of its coefficients are not
//! zero. So that much is kept for the whole image, and the values only for the window. Every scan
//! is read to its end: damage anywhere makes zune-jpeg drop the later scans, in the window too.

mod bands;
mod bits;

use self::bands::Band;
use self::bits::{Bits, Lookup};
use crate::block::Block;
use crate::header::{Header, Scan, Segments};
use crate::huffman::extend;
use crate::kernels::Kernels;
use crate::planes::Window;
use crate::stream::Stream;
use crate::{Declined, require};

/// Encoders write about ten. zune-jpeg refuses over a hundred.
const MAX_SCANS: usize = 64;

/// The bits of the largest coefficients of an 8-bit image.
const DC_BITS: u8 = 11;
const AC_BITS: u8 = 10;

#[derive(Default)]
pub struct Progressive {
    /// For each block of the image, in the order of MCUs: its DC coefficient, and a bit for each
    /// zigzag position whose AC coefficient is not zero.
    dc: Vec<i32>,
    nonzero: Vec<u64>,
    /// The blocks of the window, or one row of them if only DC coefficients are needed.
    blocks: Vec<Block>,
}

impl Progressive {
    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        size_of::<i32>() * self.dc.capacity()
            + size_of::<u64>() * self.nonzero.capacity()
            + size_of::<Block>() * self.blocks.capacity()
    }

    /// Reads every scan. Declines unless they code each bit of each coefficient exactly once, since
    /// zune-jpeg makes up what is missing.
    pub fn read<'a>(
        &mut self,
        kernels: impl Kernels,
        stream: &mut Stream,
        mut segments: Segments<'a>,
        header: &Header,
        mut scan: Scan<'a>,
        window: &Window,
    ) -> Result<(), Declined> {
        // Each MCU takes a bit at least, so a short file cannot claim much memory.
        require(header.mcus() / 8 <= scan.data.len())?;
        let rows = if header.side == 1 { 1 } else { window.rows.len() };
        reset(&mut self.dc, header.mcus() * header.mcu_blocks());
        reset(&mut self.nonzero, header.mcus() * header.mcu_blocks());
        reset(&mut self.blocks, rows * window.columns.len() * header.mcu_blocks());

        // The low bits that each coefficient of each component still lacks.
        let mut lacking = [[None; 64]; 3];
        for _ in 0..MAX_SCANS {
            let before = scan.refines.then_some(scan.shift + 1);
            for lacking in &mut lacking[scan.components.clone()] {
                require(lacking[scan.band.clone()].iter().all(|&bits| bits == before))?;
                lacking[scan.band.clone()].fill(Some(scan.shift));
                require(lacking[0].is_some())?;
            }
            let grid = Grid::new(header, &scan);
            let rest = stream.load(kernels, &scan, grid.rows * grid.columns)?;
            if scan.band.start == 0 {
                self.read_dc(kernels, stream, header, &scan, &grid)?;
            } else if header.side > 1 {
                self.read_ac(kernels, stream, header, &scan, &grid, window)?;
            }
            match segments.next_scan(header, rest)? {
                Some(next) => scan = next,
                None => {
                    let lacking = lacking[..header.components].as_flattened();
                    return require(lacking.iter().all(|&bits| bits == Some(0)));
                }
            }
        }
        Err(Declined)
    }

    /// The window's blocks in a row of MCUs.
    pub fn row(&mut self, header: &Header, window: &Window, mcu_row: usize) -> &mut [Block] {
        let count = window.columns.len() * header.mcu_blocks();
        let above = if header.side == 1 { 0 } else { mcu_row - window.rows.start };
        let blocks = &mut self.blocks[above * count..][..count];
        let first = (mcu_row * header.mcu_columns() + window.columns.start) * header.mcu_blocks();
        for (block, &dc) in blocks.iter_mut().zip(&self.dc[first..]) {
            block.set_dc(dc);
        }
        blocks
    }

    fn read_dc(
        &mut self,
        kernels: impl Kernels,
        stream: &Stream,
        header: &Header,
        scan: &Scan,
        grid: &Grid,
    ) -> Result<(), Declined> {
        require(scan.band.end == 1 && scan.shift < DC_BITS)?;
        let mut lookups = [const { None }; 3];
        for component in scan.components.clone() {
            let definition = scan.dc[component].ok_or(Declined)?;
            lookups[component] =
                Some(Lookup::new(definition, |run, size| run == 0 && size <= DC_BITS));
        }
        let (dc, mcu_columns, mcu_blocks) =
            (&mut self.dc[..], header.mcu_columns(), header.mcu_blocks());
        grid.visit(
            kernels,
            stream,
            #[inline(always)]
            |bits, predictions: &mut [i32; 3], at| {
                let mcu = (at.mcu_row * mcu_columns + at.mcu_column) * mcu_blocks;
                for block in at.block..at.block + grid.unit_blocks {
                    bits.refill();
                    if scan.refines {
                        dc[mcu + block] |= (bits.take(1) as i32) << scan.shift;
                        continue;
                    }
                    let component = header.component_of(block);
                    let size = lookups[component].as_ref().ok_or(Declined)?.take(bits)?.size;
                    let difference = extend(bits.take(size.into()) as i16, size);
                    predictions[component] = predictions[component].wrapping_add(difference.into());
                    dc[mcu + block] = predictions[component] << scan.shift;
                }
                Ok(())
            },
        )
    }

    fn read_ac(
        &mut self,
        kernels: impl Kernels,
        stream: &Stream,
        header: &Header,
        scan: &Scan,
        grid: &Grid,
        window: &Window,
    ) -> Result<(), Declined> {
        require(scan.components.len() == 1 && scan.shift < AC_BITS)?;
        let largest = if scan.refines { 1 } else { AC_BITS - scan.shift };
        let definition = scan.ac[scan.components.start].ok_or(Declined)?;
        let lookup = Lookup::new(definition, |_, size| size <= largest);
        let band = Band::new(scan, &lookup);
        let (nonzero, blocks) = (&mut self.nonzero[..], &mut self.blocks[..]);
        let (mcu_columns, mcu_blocks) = (header.mcu_columns(), header.mcu_blocks());
        grid.visit(
            kernels,
            stream,
            #[inline(always)]
            |bits, empty_blocks: &mut u32, at| {
                let mcu = at.mcu_row * mcu_columns + at.mcu_column;
                let nonzero = &mut nonzero[mcu * mcu_blocks + at.block];
                if !(window.rows.contains(&at.mcu_row) && window.columns.contains(&at.mcu_column)) {
                    return band.read(bits, empty_blocks, nonzero, None);
                }
                let mcu = (at.mcu_row - window.rows.start) * window.columns.len()
                    + (at.mcu_column - window.columns.start);
                band.read(
                    bits,
                    empty_blocks,
                    nonzero,
                    Some(&mut blocks[mcu * mcu_blocks + at.block]),
                )
            },
        )
    }
}

fn reset<T: bytemuck::Zeroable + Clone>(buffer: &mut Vec<T>, len: usize) {
    buffer.clear();
    buffer.resize(len, T::zeroed());
}

/// The units that a scan codes, row by row: MCUs, or blocks if it has only one component.
struct Grid {
    columns: usize,
    rows: usize,
    /// Whether an MCU is two units across, and two down, as 0 or 1.
    split: (usize, usize),
    /// The first block of an MCU that the scan codes, and the blocks in a unit.
    first_block: usize,
    unit_blocks: usize,
    interval: usize,
}

/// Where a unit starts.
#[derive(Clone, Copy)]
struct Location {
    mcu_row: usize,
    mcu_column: usize,
    /// Counted within the MCU.
    block: usize,
}

impl Grid {
    fn new(header: &Header, scan: &Scan) -> Self {
        let blocks_before = |component: usize| match component {
            0 => 0,
            _ => header.across * header.down + component - 1,
        };
        let first_block = blocks_before(scan.components.start);
        let mcus = Self {
            columns: header.mcu_columns(),
            rows: header.mcu_rows(),
            split: (0, 0),
            first_block,
            unit_blocks: blocks_before(scan.components.end) - first_block,
            interval: scan.interval,
        };
        if scan.components != (0..1) {
            return mcus;
        }
        // Luma on its own leaves out the blocks that only fill up an MCU.
        Self {
            columns: header.width.div_ceil(header.side),
            rows: header.height.div_ceil(header.side),
            split: (header.across - 1, header.down - 1),
            unit_blocks: 1,
            ..mcus
        }
    }

    /// Calls `read` for each unit, with a state that starts afresh in each restart interval.
    #[inline(always)]
    fn visit<S: Default>(
        &self,
        kernels: impl Kernels,
        stream: &Stream,
        mut read: impl FnMut(&mut Bits, &mut S, Location) -> Result<(), Declined>,
    ) -> Result<(), Declined> {
        let Self { columns, rows, split: (across, down), first_block, interval, .. } = *self;
        kernels.run(
            #[inline(always)]
            move || {
                let (mut row, mut column) = (0, 0);
                for (index, first) in (0..rows * columns).step_by(interval).enumerate() {
                    let range = stream.interval(index);
                    let (mut bits, mut state) =
                        (Bits::new(stream.bytes(), range.start / 8), S::default());
                    for _ in 0..interval.min(rows * columns - first) {
                        let block = first_block + ((row & down) << across) + (column & across);
                        let at =
                            Location { mcu_row: row >> down, mcu_column: column >> across, block };
                        read(&mut bits, &mut state, at)?;
                        (row, column) =
                            if column + 1 < columns { (row, column + 1) } else { (row + 1, 0) };
                    }
                    require(bits.position().next_multiple_of(8) == range.end)?;
                }
                Ok(())
            },
        )
    }
}
