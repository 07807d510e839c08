//! Folds a list of steps into passes. Crops and flips only rename coordinates, so a pass holds any
//! number of them around one resize.

use std::ops::Range;

use crate::{Filter, Size, Step};

/// Crops and flips along one axis, as a map from positions after them to positions before them.
#[derive(Clone, Debug)]
pub(crate) struct View {
    /// The length after the steps.
    pub len: usize,
    /// The positions that show the image. All others are padding.
    pub shown: Range<usize>,
    /// The positions before the steps that `shown` comes from.
    pub source: Range<usize>,
    /// Whether `shown` runs backwards through `source`.
    pub reversed: bool,
}

impl View {
    fn whole(len: usize) -> Self {
        Self { len, shown: 0..len, source: 0..len, reversed: false }
    }

    #[inline]
    fn crop(&mut self, offset: isize, len: usize) {
        let start = (self.shown.start as isize).max(offset);
        let end = (self.shown.end as isize).min(offset.saturating_add(len as isize));
        (self.source, self.shown) = if start < end {
            (
                self.sources(start as usize..end as usize),
                (start - offset) as usize..(end - offset) as usize,
            )
        } else {
            (0..0, 0..0)
        };
        self.len = len;
    }

    fn flip(&mut self) {
        self.shown = self.len - self.shown.end..self.len - self.shown.start;
        self.reversed = !self.reversed;
    }

    /// Where a part of `shown` comes from.
    #[inline]
    pub fn sources(&self, part: Range<usize>) -> Range<usize> {
        let (start, end) = (part.start - self.shown.start, part.end - self.shown.start);
        if self.reversed {
            self.source.end - end..self.source.end - start
        } else {
            self.source.start + start..self.source.start + end
        }
    }

    /// Where one position in `shown` comes from.
    #[inline]
    pub fn source_of(&self, position: usize) -> usize {
        self.sources(position..position + 1).start
    }
}

/// What a pass does along one axis: `before`, then a resize from `before.len` to `resized`, then
/// `after`.
#[derive(Debug)]
pub(crate) struct Axis {
    pub before: View,
    /// The part of `before` that is resized. It is all of it, except in a [draft](crate::draft).
    pub span: Range<f64>,
    pub resized: usize,
    pub after: View,
}

impl Axis {
    fn new(before: View, resized: usize, after: View) -> Self {
        Self { span: 0.0..before.len as f64, before, resized, after }
    }
}

/// One trip over the pixels. Only columns are ever reversed, so rows can be taken in the order they
/// are decoded.
#[derive(Debug)]
pub(crate) enum Pass {
    Copy { rows: View, columns: View },
    Resize { filter: Filter, rows: Axis, columns: Axis },
}

impl Pass {
    /// Takes from the front of `steps` as many as one pass can do to an image of `size`.
    #[inline]
    pub fn take(size: Size, steps: &mut &[Step]) -> Self {
        let (rows, columns) = take_views(size, steps);
        let Some(&Step::Resize(resized, filter)) = steps.first() else {
            return Pass::Copy { rows, columns };
        };
        *steps = &steps[1..];
        let (rows_after, columns_after) = take_views(resized, steps);
        Pass::Resize {
            filter,
            rows: Axis::new(rows, resized.height, rows_after),
            columns: Axis::new(columns, resized.width, columns_after),
        }
    }

    /// The size of the result.
    pub fn size(&self) -> Size {
        match self {
            Pass::Copy { rows, columns } => Size { height: rows.len, width: columns.len },
            Pass::Resize { rows, columns, .. } => {
                Size { height: rows.after.len, width: columns.after.len }
            }
        }
    }
}

/// Takes steps up to the next resize that changes the size.
#[inline]
fn take_views(size: Size, steps: &mut &[Step]) -> (View, View) {
    let (mut rows, mut columns) = (View::whole(size.height), View::whole(size.width));
    while let Some((step, rest)) = steps.split_first() {
        match *step {
            Step::Crop { top, left, size } => {
                rows.crop(top, size.height);
                columns.crop(left, size.width);
            }
            Step::Flip => columns.flip(),
            Step::Resize(size, _) => {
                if (size.height, size.width) != (rows.len, columns.len) {
                    break;
                }
            }
        }
        *steps = rest;
    }
    (rows, columns)
}
