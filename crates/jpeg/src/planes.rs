//! From coefficients to rows of pixels, one row of MCUs at a time so that the samples stay in
//! cache.

use std::ops::Range;

use crate::block::Block;
use crate::header::Header;
use crate::kernels::{Kernels, PIXELS};
use crate::{Declined, Region, require};

/// After a delivered row, so that a resize can load whole vectors from it without a padded copy.
const SPARE_BYTES: usize = 192;

/// A region and the MCUs its pixels depend on.
pub struct Window {
    region: Region,
    pub columns: Range<usize>,
    pub rows: Range<usize>,
    /// MCUs across the image.
    stride: usize,
}

impl Window {
    pub fn new(header: &Header, region: Region) -> Result<Self, Declined> {
        let mcus = |start: usize, length: usize, size: usize, blocks: usize| {
            require(start < size && (1..=size - start).contains(&length))?;
            // Upsampling blends in the chroma of the neighbouring pixel.
            let reach = blocks - 1;
            let pixels = header.side * blocks;
            Ok(start.saturating_sub(reach) / pixels
                ..size.min(start + length + reach).div_ceil(pixels))
        };
        let columns = mcus(region.left, region.width, header.width, header.across)?;
        let rows = mcus(region.top, region.height, header.height, header.down)?;
        Ok(Self { region, columns, rows, stride: header.mcu_columns() })
    }

    pub fn first_mcu(&self) -> usize {
        self.rows.start * self.stride + self.columns.start
    }

    /// One past the last MCU of the window.
    pub fn end_mcu(&self) -> usize {
        (self.rows.end - 1) * self.stride + self.columns.end
    }

    /// One past the last MCU of the window before `limit`, which must be past its first.
    pub fn end_mcu_before(&self, limit: usize) -> usize {
        let row = (limit - 1 - self.columns.start) / self.stride;
        limit.min(row * self.stride + self.columns.end).min(self.end_mcu())
    }
}

/// The latest rows of one component, across the window.
#[derive(Default)]
struct Plane {
    samples: Vec<u8>,
    stride: usize,
    /// Rows kept: a power of two.
    rows: usize,
}

impl Plane {
    #[inline(always)]
    fn offset(&self, row: usize) -> usize {
        (row & (self.rows - 1)) * self.stride
    }

    /// The samples from the start of `row` on. At least [`PIXELS`] more follow its end.
    #[inline(always)]
    fn row(&self, row: usize) -> &[u8] {
        &self.samples[self.offset(row)..]
    }
}

#[derive(Default)]
pub struct Planes {
    planes: [Plane; 3],
    /// One row of each chroma component at full resolution.
    chroma: [Vec<u8>; 2],
    /// One row of chroma blended vertically, times four, with a sample of margin at each end.
    blended: Vec<u16>,
    rgbx: Vec<u8>,
}

impl Planes {
    pub fn reset(&mut self, header: &Header, window: &Window) {
        for (index, plane) in self.planes.iter_mut().enumerate() {
            let (across, down) = header.sampling(index);
            plane.stride = header.side * across * window.columns.len();
            // Vertical upsampling looks back into the previous row of MCUs.
            plane.rows = header.side * down * header.down;
            plane.samples.resize(plane.stride * plane.rows + 2 * PIXELS, 0);
        }
        let width = self.planes[0].stride + 4 * PIXELS;
        for row in &mut self.chroma {
            row.resize(width, 0);
        }
        self.blended.resize(width, 0);
        self.rgbx.resize(4 * window.region.width.next_multiple_of(PIXELS) + SPARE_BYTES, 0);
    }

    /// Turns MCUs into samples, from the `first` of the window's row on, and zeroes their blocks.
    pub fn fill(
        &mut self,
        kernels: impl Kernels,
        header: &Header,
        mcu_row: usize,
        first: usize,
        blocks: &mut [Block],
    ) -> Result<(), Declined> {
        match header.side {
            1 => self.fill_at::<1>(kernels, header, mcu_row, first, blocks),
            2 => self.fill_at::<2>(kernels, header, mcu_row, first, blocks),
            4 => self.fill_at::<4>(kernels, header, mcu_row, first, blocks),
            _ => self.fill_at::<8>(kernels, header, mcu_row, first, blocks),
        }
    }

    fn fill_at<const SIDE: usize>(
        &mut self,
        kernels: impl Kernels,
        header: &Header,
        mcu_row: usize,
        first: usize,
        blocks: &mut [Block],
    ) -> Result<(), Declined> {
        let mcu_blocks = header.mcu_blocks();
        let mut exact = true;
        for index in 0..mcu_blocks {
            let component = header.component_of(index);
            let (plane, quantizer) = (&mut self.planes[component], &header.quantizers[component]);
            let (row, column, step) = match component {
                0 => (
                    mcu_row * header.down + index / header.across,
                    index % header.across,
                    header.across,
                ),
                _ => (mcu_row, 0, 1),
            };
            let (start, stride) =
                (plane.offset(SIDE * row) + SIDE * (column + first * step), plane.stride);
            let (samples, blocks) = (&mut plane.samples[start..], &mut blocks[index..]);
            exact &= kernels.run(
                #[inline(always)]
                move || {
                    let (mut exact, count) = (true, (blocks.len() - 1) / mcu_blocks * step + 1);
                    let mut rows = samples.chunks_mut(stride);
                    let mut rows: [_; SIDE] = std::array::from_fn(|_| {
                        &mut rows.next().expect("a row of blocks").as_chunks_mut().0[..count]
                    });
                    let (mut block, mut column) = (0, 0);
                    while column < count {
                        let (samples, fits) =
                            take_samples::<SIDE>(kernels, &mut blocks[block], quantizer);
                        for (row, samples) in rows.iter_mut().zip(samples) {
                            row[column] = samples;
                        }
                        (exact, block, column) = (exact & fits, block + mcu_blocks, column + step);
                    }
                    exact
                },
            );
        }
        require(exact)
    }

    /// Calls `row` with each row of the region that `mcu_row` completes.
    pub fn deliver(
        &mut self,
        kernels: impl Kernels,
        header: &Header,
        window: &Window,
        mcu_row: usize,
        row: &mut dyn FnMut(&[u8]),
    ) {
        let Region { top, height, .. } = window.region;
        // With vertical upsampling, the last row of an MCU waits for the chroma below it.
        let first_row = |mcu_row: usize| {
            (header.side * header.down * mcu_row).saturating_sub(header.down - 1).max(top)
        };
        let end =
            if mcu_row + 1 == window.rows.end { top + height } else { first_row(mcu_row + 1) };
        for y in first_row(mcu_row)..end {
            kernels.run(
                #[inline(always)]
                || self.convert(kernels, header, window, y),
            );
            row(&self.rgbx);
        }
    }

    /// Leaves row `y` of the image, within the region, in `rgbx`.
    #[inline(always)]
    fn convert(&mut self, kernels: impl Kernels, header: &Header, window: &Window, y: usize) {
        let origin = header.side * header.across * window.columns.start;
        let left = window.region.left - origin;
        let luma = &self.planes[0].row(y)[left..];
        let rgbx = &mut self.rgbx[..4 * window.region.width.next_multiple_of(PIXELS)];
        if header.components == 1 {
            for (pixel, &grey) in rgbx.as_chunks_mut().0.iter_mut().zip(luma) {
                *pixel = ((u32::from(grey) * 0x01_0101) | 0xff00_0000).to_le_bytes();
            }
            return;
        }
        let [cb, cr] = if (header.across, header.down) == (1, 1) {
            [self.planes[1].row(y), self.planes[2].row(y)]
        } else {
            let near = y / header.down;
            let far = match (header.down, y % 2) {
                (1, _) => near,
                (_, 0) => near.saturating_sub(1),
                _ => (near + 1).min((header.height - 1) / 2),
            };
            for (plane, out) in self.planes[1..].iter().zip(&mut self.chroma) {
                let count = plane.stride.min((header.width - origin).div_ceil(header.across));
                let (near, far) = (plane.row(near), plane.row(far));
                if header.across == 1 {
                    blend_rows(&near[..count], far, 1 + y as u16 % 2, out);
                } else {
                    let biases = if header.down == 1 { [4, 8] } else { [8, 7] };
                    widen_rows(near, far, count, biases, &mut self.blended, out);
                }
            }
            [&self.chroma[0][..], &self.chroma[1][..]]
        };
        let chroma = cb[left..].as_chunks().0.iter().zip(cr[left..].as_chunks().0);
        for ((rgbx, y), (cb, cr)) in
            rgbx.as_chunks_mut().0.iter_mut().zip(luma.as_chunks().0).zip(chroma)
        {
            kernels.to_rgbx(y, cb, cr, rgbx);
        }
    }
}

/// The samples of `block`, which it leaves zero, and the flag of [`Kernels::idct`]. At reduced
/// scale each sample is the mean of those that it stands for.
#[inline(always)]
fn take_samples<const SIDE: usize>(
    kernels: impl Kernels,
    block: &mut Block,
    quantizer: &Block,
) -> ([[u8; SIDE]; SIDE], bool) {
    if SIDE == 1 {
        // The DC coefficient is eight times the mean, and no other has been read.
        let dc = i32::from(std::mem::take(&mut block.0[0])) * i32::from(quantizer.0[0]);
        return ([[(((dc + 4) >> 3) + 128).clamp(0, 255) as u8; SIDE]; SIDE], true);
    }
    let (samples, fits) = kernels.idct(block, quantizer);
    *block = Block::ZERO;
    let (mut means, reduction) = ([[0; SIDE]; SIDE], 8 / SIDE);
    for (means, rows) in means.iter_mut().zip(samples.chunks_exact(reduction)) {
        if SIDE == 8 {
            means.copy_from_slice(&rows[0]);
            continue;
        }
        // Four sums of neighbouring columns, 16 bits each.
        const EVEN_BYTES: u64 = 0x00ff_00ff_00ff_00ff;
        let words = rows.iter().map(|&row| u64::from_le_bytes(row));
        let mut sums: u64 = words.map(|row| (row & EVEN_BYTES) + (row >> 8 & EVEN_BYTES)).sum();
        if SIDE == 2 {
            sums += sums >> 16;
        }
        let count = (reduction * reduction) as u16;
        for (column, mean) in means.iter_mut().enumerate() {
            *mean = (((sums >> (64 / SIDE * column)) as u16 + count / 2) / count) as u8;
        }
    }
    (means, fits)
}

/// Three parts of `near` to one of `far`.
#[inline(always)]
fn blend_rows(near: &[u8], far: &[u8], bias: u16, out: &mut [u8]) {
    for ((out, &near), &far) in out.iter_mut().zip(near).zip(far) {
        *out = ((3 * u16::from(near) + u16::from(far) + bias) >> 2) as u8;
    }
}

/// Blends `count` samples likewise, then doubles them: three parts of each to one of its neighbour
/// on that side.
#[inline(always)]
fn widen_rows(
    near: &[u8],
    far: &[u8],
    count: usize,
    biases: [u16; 2],
    blended: &mut [u16],
    out: &mut [u8],
) {
    // Whole vectors are quicker than a scalar tail.
    let padded = count.next_multiple_of(PIXELS);
    for ((sum, &near), &far) in blended[1..=padded].iter_mut().zip(near).zip(far) {
        *sum = 3 * u16::from(near) + u16::from(far);
    }
    blended[0] = blended[1];
    blended[count + 1] = blended[count];
    let neighbours = blended.iter().zip(&blended[2..]);
    for ((out, &own), (&before, &after)) in
        out.as_chunks_mut().0.iter_mut().zip(&blended[1..=padded]).zip(neighbours)
    {
        let (even, odd) = ((3 * own + before + biases[0]) >> 4, (3 * own + after + biases[1]) >> 4);
        *out = (even | odd << 8).to_le_bytes();
    }
}
