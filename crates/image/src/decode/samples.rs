//! The numbers that an image file stores, and what they stand for.

use crate::Size;

/// The type of the numbers in an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Sample {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F16,
    F32,
    F64,
}

impl Sample {
    pub(super) fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

/// An image with the file's own values and channels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unchanged {
    /// Its size.
    pub size: Size,
    /// The numbers in a pixel.
    pub channels: usize,
    /// Their type.
    pub sample: Sample,
    /// Rows of interleaved channels, little-endian and with no gaps.
    pub data: Vec<u8>,
}

/// What an image's stored numbers stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Colours or greys, which every [`Mode`](super::Mode) is made for.
    Colours,
    /// Places in a palette. In a mask those are the classes.
    Indices,
    /// More than 8 bits in one channel, as in a depth map, or numbers that are signed or floats.
    Measurements,
}

/// Some formats can store grey only through a palette in which each index stands for itself.
pub(super) fn palette_content(colours: impl Iterator<Item = [u8; 3]>) -> Content {
    let is_ramp = colours.zip(0..=u8::MAX).all(|(colour, index)| colour == [index; 3]);
    if is_ramp { Content::Colours } else { Content::Indices }
}
