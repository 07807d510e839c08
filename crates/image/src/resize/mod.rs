//! The antialiased resize, byte for byte as Pillow 13's.
//!
//! Each source row is filtered horizontally as it arrives, into a ring of the last few rows. An
//! output row is filtered vertically from the ring as soon as its window is complete, so no whole
//! image is ever held. Images that shrink mostly in height go through the two filters in the other
//! order.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod ring;
mod weights;

use self::ring::ByteRing;
use self::weights::{PRECISION, Weights, most_taps};
use crate::geometry::Rect;
use crate::pass::Axis;
use crate::sink::{Sink, Target};
use crate::{Filter, ImageError, Size};

/// The most memory that the ring or the weights may take. Only absurd shapes, such as a column
/// stretched into a row, come near it.
const MAX_SCRATCH_BYTES: usize = 1 << 30;

/// The two filters on one kind of CPU. Each kind lays out its ring as it likes.
trait Kernel {
    /// Gets ready for an image whose source pixels lie `pixel_bytes` apart, with a ring of `slots`
    /// rows.
    fn prepare(&mut self, columns: &Weights, channels: usize, pixel_bytes: usize, slots: usize);

    /// Filters `row` horizontally into `slot`.
    fn horizontal(&mut self, columns: &Weights, row: &[u8], slot: usize);

    /// Blends one slot for each weight, from `first_slot` round the ring, into `out`.
    fn vertical(&mut self, first_slot: usize, weights: &[i32], out: &mut [u8]);
}

/// The scratch of the antialiased resize.
#[derive(Default)]
pub(crate) struct Resizer {
    rows: Weights,
    columns: Weights,
    source_rows: ByteRing,
    portable: portable::Portable,
    #[cfg(target_arch = "x86_64")]
    avx2: Option<avx2::Avx2Kernel>,
    #[cfg(target_arch = "x86_64")]
    avx512: Option<avx512::Avx512Kernel>,
}

impl Resizer {
    pub fn sink<'a>(
        &'a mut self,
        filter: Filter,
        rows: &Axis,
        columns: &Axis,
        channels: usize,
        out: &'a mut [u8],
    ) -> Result<impl Sink + 'a, ImageError> {
        let size = Size { height: rows.after.len, width: columns.after.len };
        let row_bytes =
            columns.after.shown.len().next_multiple_of(8).saturating_mul(4 * channels.max(4));
        let taps = most_taps(filter, rows).max(most_taps(filter, columns));
        if row_bytes.saturating_mul(taps) > MAX_SCRATCH_BYTES {
            let (from, to) =
                ((rows.before.len, columns.before.len), (rows.resized, columns.resized));
            return Err(ImageError::new(format_args!(
                "resizing {from:?} to {to:?} needs too much memory; crop first"
            )));
        }
        self.rows.plan(filter, rows);
        self.columns.plan(filter, columns);
        let kernel: &mut dyn Kernel = match crate::simd::Avx2::detect() {
            #[cfg(target_arch = "x86_64")]
            Some(_)
                if let Some(cpu) = crate::simd::Avx512::detect()
                    && avx512::Avx512Kernel::takes(&self.rows, &self.columns, channels) =>
            {
                self.avx512.get_or_insert_with(|| avx512::Avx512Kernel::new(cpu))
            }
            #[cfg(target_arch = "x86_64")]
            Some(cpu) if channels <= 4 => {
                self.avx2.get_or_insert_with(|| avx2::Avx2Kernel::new(cpu))
            }
            _ => &mut self.portable,
        };
        let shown = Rect { rows: self.rows.target.clone(), columns: self.columns.target.clone() };
        let target = Target::new(out, size, channels, shown);
        let source_rows = is_vertical_first(rows, columns).then_some(&mut self.source_rows);
        Ok(ResizeSink {
            rows: &self.rows,
            columns: &self.columns,
            source_rows,
            kernel,
            target,
            next: 0,
        })
    }

    pub fn trim(&mut self) {
        self.rows.trim();
        self.columns.trim();
        self.source_rows.trim();
        self.portable.trim();
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = &mut self.avx2 {
            kernel.trim();
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = &mut self.avx512 {
            kernel.trim();
        }
    }
}

/// Pillow's choice of order. It shows in the result, which is rounded between the filters.
fn is_vertical_first(rows: &Axis, columns: &Axis) -> bool {
    let shrinkage = |axis: &Axis| axis.before.len as isize - axis.resized as isize;
    shrinkage(rows) > 0 && shrinkage(rows) > 2 * shrinkage(columns)
}

struct ResizeSink<'a> {
    rows: &'a Weights,
    columns: &'a Weights,
    /// Present if the vertical filter comes first.
    source_rows: Option<&'a mut ByteRing>,
    kernel: &'a mut dyn Kernel,
    target: Target<'a>,
    /// The next row of the target to write.
    next: usize,
}

impl Sink for ResizeSink<'_> {
    fn region(&self) -> Rect {
        Rect { rows: self.rows.source.clone(), columns: self.columns.source.clone() }
    }

    fn skips_fourth_byte(&self) -> bool {
        true
    }

    fn push(&mut self, y: usize, row: &[u8], pixel_bytes: usize) {
        let (slots, row_len) = (self.rows.taps, self.columns.source.len() * pixel_bytes);
        if y == 0 {
            let kernel_slots = if self.source_rows.is_some() { 1 } else { slots };
            self.kernel.prepare(self.columns, self.target.channels, pixel_bytes, kernel_slots);
            if let Some(ring) = &mut self.source_rows {
                ring.prepare(row_len, slots);
            }
            self.next = 0;
        }
        match &mut self.source_rows {
            Some(ring) => ring.slot(y % slots).copy_from_slice(&row[..row_len]),
            None => self.kernel.horizontal(self.columns, row, y % slots),
        }
        while let Some(window) =
            self.rows.windows.get(self.next).filter(|window| window.start + window.len <= y + 1)
        {
            let (first_slot, weights, out) =
                (window.start % slots, self.rows.of(self.next), self.target.row(self.next));
            match &mut self.source_rows {
                Some(ring) => {
                    self.kernel.horizontal(self.columns, ring.blend(first_slot, weights), 0);
                    // A single weight of 1 only takes the row out of the kernel's ring.
                    self.kernel.vertical(0, &[1 << PRECISION], out);
                }
                None => self.kernel.vertical(first_slot, weights, out),
            }
            self.next += 1;
        }
    }
}
