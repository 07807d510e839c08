//! A baseline JPEG decoder that does the least work for a crop.
//!
//! Blocks outside the region are only walked, nothing below its last row is read, and the inverse
//! DCT, upsampling and colour conversion run inside it alone. The pixels equal zune-jpeg's byte for
//! byte, on every CPU.
//!
//! It takes 8-bit sequential Huffman files with one scan, in grey or in YCbCr at 4:4:4, 4:2:2,
//! 4:4:0 or 4:2:0, with or without restart markers. Every other file, and anything irregular, is
//! [`Declined`].
//!
//! A file with a bad header, a missing restart marker or no end marker (a truncated file) is
//! declined whatever the region. Damage among the Huffman codes is noticed only in the part of the
//! file that the region needs.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod bits;
mod block;
mod header;
mod huffman;
mod kernels;
mod planes;
mod scan;
mod stream;
#[cfg(test)]
mod tests;

use block::Block;
use header::Header;
use huffman::Tables;
use kernels::{Kernels, Portable};
use planes::{Planes, Window};
use scan::Scan;
use stream::Stream;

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
#[derive(Default)]
pub struct Decoder {
    tables: Tables,
    stream: Stream,
    /// The coefficients of one row of MCUs. All zero between rows.
    blocks: Vec<Block>,
    planes: Planes,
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
            return self.walk_with(avx2, jpeg, region);
        }
        self.walk_with(Portable, jpeg, region)
    }

    #[cfg(feature = "bench")]
    fn walk_with(
        &mut self,
        kernels: impl Kernels,
        jpeg: &[u8],
        region: Region,
    ) -> Result<(), Declined> {
        let (header, window) = self.prepare(kernels, jpeg, region)?;
        let mut scan = Scan::new(&header, &self.tables, &self.stream);
        let last = window.rows.end * header.mcu_columns() - 1;
        scan.decode(kernels, last..last + 1, &mut [Block::ZERO; 6])
    }

    fn prepare<'a>(
        &mut self,
        kernels: impl Kernels,
        jpeg: &'a [u8],
        region: Region,
    ) -> Result<(Header<'a>, Window), Declined> {
        let header = Header::parse(jpeg)?;
        let window = Window::new(&header, region)?;
        self.stream.load(kernels, &header)?;
        self.tables.load(kernels, &header);
        Ok((header, window))
    }

    fn decode_with(
        &mut self,
        kernels: impl Kernels,
        jpeg: &[u8],
        region: Region,
        row: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Declined> {
        let (header, window) = self.prepare(kernels, jpeg, region)?;
        let mut scan = Scan::new(&header, &self.tables, &self.stream);
        self.blocks.clear();
        self.blocks.resize(window.columns.len() * header.mcu_blocks(), Block::ZERO);
        self.planes.reset(&header, &window);
        for mcu_row in window.rows.clone() {
            let first = mcu_row * header.mcu_columns();
            scan.decode(
                kernels,
                first + window.columns.start..first + window.columns.end,
                &mut self.blocks,
            )?;
            self.planes.fill(kernels, &header, mcu_row, &mut self.blocks)?;
            self.planes.deliver(kernels, &header, &window, mcu_row, row);
        }
        Ok(())
    }
}
