//! The stages that change an image's pixels at random.

use toml::Value;

use super::{Annotations, Declaration, List, OneOrMany, annotations::moving_stage};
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
        /// The probability that an image is changed.
        p: f64 = 1.0,
    }
}

impl Declaration for ColorJitter {
    fn is_random(&self) -> bool {
        true
    }
}

moving_stage! {
    /// Applies operations picked at random from fourteen, all at one magnitude.
    pub struct RandAugment {
        /// How many operations each image gets.
        num_ops: u32 = 2,
        /// Their strength, from 0.
        magnitude: u32 = 9,
        /// How many strengths there are.
        num_magnitude_bins: u32 = 31,
        /// The probability that an image is changed.
        p: f64 = 1.0,
    }
}

impl Declaration for RandAugment {
    fn is_random(&self) -> bool {
        true
    }

    fn annotations(&self) -> Option<Annotations<'_>> {
        Some(self.moved())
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

arguments! {
    /// Turns some images grey. They keep their channels.
    pub struct RandomGrayscale {
        /// The image.
        field: String,
        /// The probability that an image is changed.
        p: f64 = 0.1,
    }
}

impl Declaration for RandomGrayscale {
    fn is_random(&self) -> bool {
        true
    }
}

arguments! {
    /// Blurs with a Gaussian of random width.
    pub struct GaussianBlur {
        /// The image.
        field: String,
        /// The extent of the Gaussian: one odd number, or its width and height.
        kernel_size: List<usize>,
        /// Its standard deviation, or the least and the greatest.
        sigma: List<f64> = List(vec![0.1, 2.0]),
        /// The probability that an image is changed.
        p: f64 = 1.0,
    }
}

impl Declaration for GaussianBlur {
    fn is_random(&self) -> bool {
        true
    }
}

arguments! {
    /// Inverts the bright values of some images.
    pub struct RandomSolarize {
        /// The image.
        field: String,
        /// The least value that is inverted.
        threshold: f64 = 128.0,
        /// The probability that an image is changed.
        p: f64 = 0.5,
    }
}

impl Declaration for RandomSolarize {
    fn is_random(&self) -> bool {
        true
    }
}

arguments! {
    /// Mixes each record of a batch with the one before it, by MixUp or CutMix.
    pub struct Mixup {
        /// The image.
        field: String,
        /// The class's number, which becomes a probability for each class.
        label: String,
        /// How many classes there are.
        classes: usize,
        /// The parameter of MixUp's Beta distribution. 0 turns MixUp off.
        alpha: f64 = 0.2,
        /// The same for CutMix.
        cutmix_alpha: f64 = 0.0,
    }
}

impl Declaration for Mixup {
    fn is_random(&self) -> bool {
        true
    }
}
