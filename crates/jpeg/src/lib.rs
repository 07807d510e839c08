//! A baseline JPEG decoder that does the least work for a crop.
//!
//! A first pass walks the entropy-coded data down to the region's last row, noting only where the
//! blocks start. A second decodes the blocks of the region, a row at a time, through the inverse
//! DCT, upsampling and colour conversion. The pixels equal zune-jpeg's byte for byte, on every CPU.
//!
//! It takes 8-bit sequential Huffman files with one scan, in grey or in YCbCr at 4:4:4, 4:2:2,
//! 4:4:0 or 4:2:0, with or without restart markers. Every other file, and anything irregular, is
//! [`Declined`].
//!
//! A file with a bad header, a missing restart marker or no end marker (a truncated file) is
//! declined whatever the region. Damage among the Huffman codes is noticed only in the part of the
//! file that the region needs, and coefficients too large for any real image only inside the
//! region.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod block;
mod entries;
mod header;
mod huffman;
mod index;
mod kernels;
mod lanes;
mod planes;
mod states;
mod stream;
mod tables;
#[cfg(test)]
mod tests;
mod walk;

use header::Header;
use index::{Blocks, Index};
use kernels::{Kernels, Portable};
use lanes::Ends;
use planes::{Planes, Window};
use stream::Stream;
use tables::Tables;
use walk::Walker;

/// A rectangle of an image as it is stored, in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The first column.
    pub left: usize,
    /// The first row.
    pub top: usize,
    /// The number of columns.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
}

/// The file is not one this crate decodes: use the library decoder instead.
#[derive(Debug)]
pub struct Declined;

/// Declines unless `condition` holds.
#[inline(always)]
fn require(condition: bool) -> Result<(), Declined> {
    if condition { Ok(()) } else { Err(Declined) }
}

/// Scratch space for decoding. Keep one a thread: once warm, it allocates nothing.
pub struct Decoder {
    tables: Tables,
    stream: Stream,
    ends: Box<[Ends; walk::LANES]>,
    index: Index,
    /// The coefficients of the MCUs in hand. All zero between uses.
    blocks: Box<Blocks>,
    planes: Planes,
}

impl Default for Decoder {
    fn default() -> Self {
        Self {
            tables: Tables::default(),
            stream: Stream::default(),
            ends: bytemuck::zeroed_box(),
            index: Index::default(),
            blocks: bytemuck::zeroed_box(),
            planes: Planes::default(),
        }
    }
}

impl Decoder {
    /// Calls `row` once for each row of `region`, top to bottom, with `region.width` RGBX pixels (4
    /// bytes each, X = 255; grey is replicated).
    ///
    /// A region that is empty or reaches outside the image is declined. On `Err` some rows may
    /// already have been delivered.
    pub fn decode_rows(
        &mut self,
        jpeg: &[u8],
        region: Region,
        row: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Declined> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = avx2::Avx2::detect() {
            return self.decode_with(avx2, jpeg, region, row);
        }
        self.decode_with(Portable, jpeg, region, row)
    }

    /// Walks the entropy-coded data down to the last row of `region` and decodes nothing: the floor
    /// under [`Self::decode_rows`].
    #[cfg(feature = "bench")]
    pub fn walk(&mut self, jpeg: &[u8], region: Region) -> Result<(), Declined> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = avx2::Avx2::detect() {
            return self.locate(avx2, jpeg, region).map(drop);
        }
        self.locate(Portable, jpeg, region).map(drop)
    }

    /// Checks the file and finds the blocks that `region` needs.
    fn locate<'a>(
        &mut self,
        kernels: impl Kernels,
        jpeg: &'a [u8],
        region: Region,
    ) -> Result<(Header<'a>, Window), Declined> {
        let Self { tables, stream, ends, index, .. } = self;
        let header = Header::parse(jpeg)?;
        let window = Window::new(&header, region)?;
        stream.load(kernels, &header)?;
        tables.load(kernels, &header)?;
        index.reset(&header, tables, &window);
        Walker { kernels, tables, stream, index }.run(&header, &window, ends)?;
        Ok((header, window))
    }

    fn decode_with(
        &mut self,
        kernels: impl Kernels,
        jpeg: &[u8],
        region: Region,
        row: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Declined> {
        let (header, window) = self.locate(kernels, jpeg, region)?;
        let Self { tables, stream, index, blocks, planes, .. } = self;
        planes.reset(&header, &window);
        let mut done = 0;
        for mcu_row in window.rows.clone() {
            let first = mcu_row * header.mcu_columns() + window.columns.start;
            let mut column = 0;
            while column < window.columns.len() {
                let until_restart = header.interval - (first + column) % header.interval;
                let mcus = (window.columns.len() - column).min(until_restart).min(index::MAX_MCUS);
                index.read(kernels, tables, stream, done..done + mcus, blocks);
                planes.fill(
                    kernels,
                    &header,
                    mcu_row,
                    column,
                    &mut blocks[..mcus * header.mcu_blocks()],
                )?;
                (column, done) = (column + mcus, done + mcus);
            }
            planes.deliver(kernels, &header, &window, mcu_row, row);
        }
        Ok(())
    }
}
