//! The stages that move an image's pixels. Its masks and boxes get the same draw.

use serde::{Deserialize, Serialize};

use super::{Annotations, Declaration, ImageSize, Padding, Sides, annotations::moving_stage};
use crate::arguments::arguments;

/// How a resize computes its pixels, by the names of Pillow's filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Interpolation {
    Bilinear,
    Bicubic,
    Lanczos,
    Nearest,
}

moving_stage! {
    /// Scales an image, with antialiasing.
    pub struct Resize {
        /// The size of the result.
        size: Sides,
        /// How the pixels are computed.
        interpolation: Interpolation = Interpolation::Bilinear,
        /// With one number as `size`, the most that the longer side may have.
        max_size: Option<usize> = None,
    }
}

impl Declaration for Resize {
    fn is_worth_caching(&self) -> bool {
        true
    }

    fn annotations(&self) -> Option<Annotations<'_>> {
        Some(self.moved())
    }

    fn resized_side(&self) -> Option<usize> {
        Some(ImageSize::from(self.size).longer_side())
    }
}

moving_stage! {
    /// Cuts out the middle of an image, padding a smaller one with zeros.
    pub struct CenterCrop {
        /// The size of the result.
        size: ImageSize,
    }
}

impl Declaration for CenterCrop {
    fn is_worth_caching(&self) -> bool {
        true
    }

    fn annotations(&self) -> Option<Annotations<'_>> {
        Some(self.moved())
    }
}

moving_stage! {
    /// Pads an image with zeros, then cuts out a rectangle at a random position.
    pub struct RandomCrop {
        /// The size of the result.
        size: ImageSize,
        /// What to add before cutting.
        padding: Padding = Padding([0; 4]),
        /// Whether to pad an image further if it is still too small.
        pad_if_needed: bool = false,
    }
}

impl Declaration for RandomCrop {
    fn is_random(&self) -> bool {
        true
    }

    fn annotations(&self) -> Option<Annotations<'_>> {
        Some(self.moved())
    }
}

moving_stage! {
    /// Cuts out a rectangle of random area and aspect ratio, and resizes it.
    pub struct RandomResizedCrop {
        /// The size of the result.
        size: ImageSize,
        /// The least and the greatest share of the image's area.
        scale: Vec<f64> = vec![0.08, 1.0],
        /// The least and the greatest ratio of width to height.
        ratio: Vec<f64> = vec![3.0 / 4.0, 4.0 / 3.0],
        /// How the pixels are computed.
        interpolation: Interpolation = Interpolation::Bilinear,
    }
}

impl Declaration for RandomResizedCrop {
    fn is_random(&self) -> bool {
        true
    }

    fn annotations(&self) -> Option<Annotations<'_>> {
        Some(self.moved())
    }

    fn resized_side(&self) -> Option<usize> {
        Some(self.size.longer_side())
    }
}

moving_stage! {
    /// Mirrors some images left to right.
    pub struct RandomFlip {
        /// The probability of a flip.
        p: f64 = 0.5,
    }
}

impl Declaration for RandomFlip {
    fn is_random(&self) -> bool {
        true
    }

    fn annotations(&self) -> Option<Annotations<'_>> {
        Some(self.moved())
    }
}
