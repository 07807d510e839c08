//! The stages that change the type or the layout of a field's numbers.

use super::{Declaration, List};
use crate::{DType, arguments::arguments};

arguments! {
    /// Converts to another type of number.
    pub struct Cast {
        /// The field.
        field: String,
        /// Its new type.
        dtype: DType,
        /// What to multiply by first.
        scale: f64 = 1.0,
    }
}

impl Declaration for Cast {}

arguments! {
    /// Scales uint8 to 0..1, then subtracts a mean and divides by a deviation.
    pub struct Normalize {
        /// The field.
        field: String,
        /// One mean, or one for each channel.
        mean: List<f64>,
        /// One standard deviation, or one for each channel.
        std: List<f64>,
        /// The type of the result.
        dtype: DType = DType::F32,
    }
}

impl Declaration for Normalize {}

arguments! {
    /// Moves the channels in front of the height and width.
    pub struct ChannelsFirst {
        /// The image.
        field: String,
    }
}

impl Declaration for ChannelsFirst {}
