//! The stages that move an image's pixels. Its masks get the same draw.

use super::{Declaration, ImageSize, Padding, Sides};
use crate::arguments::arguments;

arguments! {
    /// Scales an image, with antialiasing.
    pub struct Resize {
        /// The image.
        field: String,
        /// The size of the result.
        size: Sides,
        /// The image's masks.
        masks: Vec<String> = Vec::new(),
    }
}

impl Declaration for Resize {
    fn is_worth_caching(&self) -> bool {
        true
    }

    fn masks(&self) -> &[String] {
        &self.masks
    }

    fn resized_side(&self) -> Option<usize> {
        Some(ImageSize::from(self.size).longer_side())
    }
}

arguments! {
    /// Cuts out the middle of an image, padding a smaller one with zeros.
    pub struct CenterCrop {
        /// The image.
        field: String,
        /// The size of the result.
        size: ImageSize,
        /// The image's masks.
        masks: Vec<String> = Vec::new(),
    }
}

impl Declaration for CenterCrop {
    fn is_worth_caching(&self) -> bool {
        true
    }

    fn masks(&self) -> &[String] {
        &self.masks
    }
}

arguments! {
    /// Pads an image with zeros, then cuts out a rectangle at a random position.
    pub struct RandomCrop {
        /// The image.
        field: String,
        /// The size of the result.
        size: ImageSize,
        /// What to add before cutting.
        padding: Padding = Padding([0; 4]),
        /// Whether to pad an image further if it is still too small.
        pad_if_needed: bool = false,
        /// The image's masks.
        masks: Vec<String> = Vec::new(),
    }
}

impl Declaration for RandomCrop {
    fn is_random(&self) -> bool {
        true
    }

    fn masks(&self) -> &[String] {
        &self.masks
    }
}

arguments! {
    /// Cuts out a rectangle of random area and aspect ratio, and resizes it.
    pub struct RandomResizedCrop {
        /// The image.
        field: String,
        /// The size of the result.
        size: ImageSize,
        /// The least and the greatest share of the image's area.
        scale: Vec<f64> = vec![0.08, 1.0],
        /// The least and the greatest ratio of width to height.
        ratio: Vec<f64> = vec![3.0 / 4.0, 4.0 / 3.0],
        /// The image's masks.
        masks: Vec<String> = Vec::new(),
    }
}

impl Declaration for RandomResizedCrop {
    fn is_random(&self) -> bool {
        true
    }

    fn masks(&self) -> &[String] {
        &self.masks
    }

    fn resized_side(&self) -> Option<usize> {
        Some(self.size.longer_side())
    }
}

arguments! {
    /// Mirrors some images left to right.
    pub struct RandomFlip {
        /// The image.
        field: String,
        /// The probability of a flip.
        p: f64 = 0.5,
        /// The image's masks.
        masks: Vec<String> = Vec::new(),
    }
}

impl Declaration for RandomFlip {
    fn is_random(&self) -> bool {
        true
    }

    fn masks(&self) -> &[String] {
        &self.masks
    }
}
