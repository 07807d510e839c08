//! A JPEG decoder that does the least work for a crop.
//!
//! In a sequential file, a first pass walks the entropy-coded data down to the region's last row,
//! noting only where the blocks start. A second decodes the blocks of the region, a row at a time,
//! through the inverse DCT, upsampling and colour conversion. A progressive file is read to its
//! end, but only the region's coefficients are kept. At full scale the pixels equal zune-jpeg's
//! byte for byte, and at any scale they are the same on every CPU.
//!
//! It takes 8-bit Huffman files that are progressive or have one scan, in grey or in YCbCr at
//! 4:4:4, 4:2:2, 4:4:0 or 4:2:0, with or without restart markers. Every other file, and anything
//! irregular, is [`Declined`].
//!
//! A file with a bad header, a missing restart marker or no end marker (a truncated file) is
//! declined whatever the region. Damage among the Huffman codes of a sequential file is noticed
//! only in the part that the region needs, and coefficients too large for any real image only
//! inside the region.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod block;
mod entries;
mod header;
mod huffman;
mod index;
mod kernels;
mod lanes;
mod planes;
mod progressive;
mod states;
mod stream;
mod tables;
#[cfg(test)]
mod tests;
mod walk;

use header::{END_OF_IMAGE, Header, Scan, Segments};
use index::{Blocks, Index};
use kernels::{Kernels, Portable};
use lanes::Ends;
use planes::{Planes, Window};
use progressive::Progressive;
use stream::Stream;
use tables::Tables;
use walk::Walker;

/// A rectangle of an image as it is decoded, in pixels.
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
    progressive: Progressive,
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
            progressive: Progressive::default(),
            planes: Planes::default(),
        }
    }
}

impl Decoder {
    /// Calls `row` once for each row of `region`, top to bottom, with `region.width` RGBX pixels (4
    /// bytes each, X = 255; grey is replicated). Some bytes of no meaning follow, for vector loads.
    ///
    /// A region that is empty or reaches outside the image is declined. On `Err` some rows may
    /// already have been delivered.
    pub fn decode_rows(
        &mut self,
        jpeg: &[u8],
        region: Region,
        row: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Declined> {
        self.decode_reduced(jpeg, 1, region, row)
    }

    /// As [`Self::decode_rows`], from an image that is 1, 2, 4 or 8 times smaller each way, its size
    /// rounded up. Each sample is the mean of those that it stands for.
    pub fn decode_reduced(
        &mut self,
        jpeg: &[u8],
        reduction: usize,
        region: Region,
        row: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Declined> {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = avx512::Avx512::detect() {
            return self.decode_with(avx512, jpeg, reduction, region, row);
        } else if let Some(avx2) = avx2::Avx2::detect() {
            return self.decode_with(avx2, jpeg, reduction, region, row);
        }
        self.decode_with(Portable, jpeg, reduction, region, row)
    }

    /// Frees the buffers that have grown past `max_bytes`.
    pub fn trim(&mut self, max_bytes: usize) {
        if self.stream.bytes().len() > max_bytes {
            self.stream = Stream::default();
        }
        if self.index.bytes() > max_bytes {
            self.index = Index::default();
        }
        if self.progressive.bytes() > max_bytes {
            self.progressive = Progressive::default();
        }
    }

    /// Walks the entropy-coded data of a sequential file down to the last row of `region` and
    /// decodes nothing: the floor under [`Self::decode_rows`].
    #[cfg(feature = "bench")]
    pub fn walk(&mut self, jpeg: &[u8], region: Region) -> Result<(), Declined> {
        let (_, header, scan) = Segments::parse(jpeg, 1)?;
        let window = Window::new(&header, region)?;
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = avx2::Avx2::detect() {
            return self.locate(avx2, &header, &scan, &window);
        }
        self.locate(Portable, &header, &scan, &window)
    }

    fn decode_with(
        &mut self,
        kernels: impl Kernels,
        jpeg: &[u8],
        reduction: usize,
        region: Region,
        row: &mut dyn FnMut(&[u8]),
    ) -> Result<(), Declined> {
        let (segments, header, scan) = Segments::parse(jpeg, reduction)?;
        let window = Window::new(&header, region)?;
        if header.progressive {
            self.progressive.read(
                kernels,
                &mut self.stream,
                segments,
                &header,
                scan.clone(),
                &window,
            )?;
        } else {
            self.locate(kernels, &header, &scan, &window)?;
        }
        self.planes.reset(&header, &window);
        for mcu_row in window.rows.clone() {
            if header.progressive {
                let blocks = self.progressive.row(&header, &window, mcu_row);
                self.planes.fill(kernels, &header, mcu_row, 0, blocks)?;
            } else {
                self.read_row(kernels, &header, &scan, &window, mcu_row)?;
            }
            self.planes.deliver(kernels, &header, &window, mcu_row, row);
        }
        Ok(())
    }

    /// Checks a sequential file and finds the blocks of `window`.
    fn locate(
        &mut self,
        kernels: impl Kernels,
        header: &Header,
        scan: &Scan,
        window: &Window,
    ) -> Result<(), Declined> {
        let Self { tables, stream, ends, index, .. } = self;
        require(scan.components.len() == header.components && scan.band == (0..64))?;
        require(scan.shift == 0 && !scan.refines)?;
        require(stream.load(kernels, scan, header.mcus())?.starts_with(END_OF_IMAGE))?;
        tables.load(kernels, header, scan)?;
        index.reset(header, tables, window);
        Walker { kernels, tables, stream, index }.run(header, scan, window, ends)
    }

    /// Turns a row of the located MCUs into samples.
    fn read_row(
        &mut self,
        kernels: impl Kernels,
        header: &Header,
        scan: &Scan,
        window: &Window,
        mcu_row: usize,
    ) -> Result<(), Declined> {
        let Self { tables, stream, index, blocks, planes, .. } = self;
        let first = mcu_row * header.mcu_columns() + window.columns.start;
        let above = (mcu_row - window.rows.start) * window.columns.len();
        let mut column = 0;
        while column < window.columns.len() {
            let until_restart = scan.interval - (first + column) % scan.interval;
            let count = (window.columns.len() - column).min(until_restart).min(index::MAX_MCUS);
            let mcus = above + column..above + column + count;
            if header.side > 1 {
                index.read_ac(kernels, tables, stream, mcus.clone(), blocks);
            }
            index.read_dc(mcus, blocks);
            let blocks = &mut blocks[..count * header.mcu_blocks()];
            planes.fill(kernels, header, mcu_row, column, blocks)?;
            column += count;
        }
        Ok(())
    }
}
