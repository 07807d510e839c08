//! The stages that change an image's pixels at random.

use toml::Value;

use super::{Declaration, OneOrMany};
use crate::arguments::arguments;

arguments! {
    /// Changes the colours by random amounts. Each is a range, or a distance from no change.
    pub struct ColorJitter {
        /// The image.
        field: String,
        /// The factor on brightness.
        brightness: OneOrMany<f64> = OneOrMany::One(0.0),
        /// The factor on contrast.
        contrast: OneOrMany<f64> = OneOrMany::One(0.0),
        /// The factor on saturation.
        saturation: OneOrMany<f64> = OneOrMany::One(0.0),
        /// The share of a full turn of the hue.
        hue: OneOrMany<f64> = OneOrMany::One(0.0),
    }
}

impl Declaration for ColorJitter {
    fn is_random(&self) -> bool {
        true
    }
}

arguments! {
    /// Applies operations picked at random from fourteen, all at one magnitude.
    pub struct RandAugment {
        /// The image.
        field: String,
        /// How many operations each image gets.
        num_ops: u32 = 2,
        /// Their strength, from 0.
        magnitude: u32 = 9,
        /// How many strengths there are.
        num_magnitude_bins: u32 = 31,
    }
}

impl Declaration for RandAugment {
    fn is_random(&self) -> bool {
        true
    }
}

arguments! {
    /// Overwrites a random rectangle in some images.
    pub struct RandomErasing {
        /// The image.
        field: String,
        /// The probability that an image is changed.
        p: f64 = 0.5,
        /// The least and the greatest share of the image's area.
        scale: Vec<f64> = vec![0.02, 0.33],
        /// The least and the greatest ratio of height to width.
        ratio: Vec<f64> = vec![0.3, 3.3],
        /// What to write: a number, one for each channel, or `"random"`.
        value: Value = Value::Integer(0),
    }
}

impl Declaration for RandomErasing {
    fn is_random(&self) -> bool {
        true
    }
}
