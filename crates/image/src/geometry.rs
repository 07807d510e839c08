//! Sizes, rectangles and geometric steps.

use std::ops::Range;

use crate::ImageError;

/// The most pixels an image may have, before or after any step. Pillow refuses images at the same
/// size.
pub const MAX_PIXELS: usize = 178_956_970;

/// The size of an image in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Size {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
}

impl Size {
    /// Height times width, saturating.
    pub fn pixels(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    /// The size of an image of this size after `steps`.
    pub fn after(self, steps: &[Step]) -> Size {
        let mut size = self;
        for step in steps {
            match *step {
                Step::Crop { size: new, .. } | Step::Resize(new, _) => size = new,
                Step::Flip => {}
            }
        }
        size
    }

    /// Refuses a size with no pixels or more than [`MAX_PIXELS`].
    #[inline]
    pub fn checked(self) -> Result<Size, ImageError> {
        if (1..=MAX_PIXELS).contains(&self.pixels()) { Ok(self) } else { Err(self.refusal()) }
    }

    #[cold]
    fn refusal(self) -> ImageError {
        let Size { height, width } = self;
        ImageError::new(match self.pixels() {
            0 => format!("an image of height {height} and width {width} has no pixels"),
            _ => format!(
                "an image of height {height} and width {width} is over the limit of {MAX_PIXELS} pixels"
            ),
        })
    }
}

/// How a resize computes its pixels. All but the first antialias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Pixels are only moved, so wider types can pass as extra channels.
    Nearest,
    /// A triangle that reaches one pixel each way.
    Bilinear,
    /// Keys's cubic with a = -0.5, which reaches two.
    Bicubic,
    /// A windowed sinc that reaches three.
    Lanczos,
}

/// One geometric operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Cuts out a rectangle. Parts outside the image are zero, so this also pads.
    Crop {
        /// The first row kept.
        top: isize,
        /// The first column kept.
        left: isize,
        /// The size of the result.
        size: Size,
    },
    /// Resizes as Pillow does. Every channel is filtered alone, alpha included.
    Resize(Size, Filter),
    /// Mirrors left and right.
    Flip,
}

/// A rectangle inside an image.
#[derive(Clone, Debug)]
pub(crate) struct Rect {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Rect {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() || self.columns.is_empty()
    }

    pub fn size(&self) -> Size {
        Size { height: self.rows.len(), width: self.columns.len() }
    }

    /// The index of the first pixel, in an image `width` pixels wide.
    pub fn origin(&self, width: usize) -> usize {
        self.rows.start * width + self.columns.start
    }
}
