//! The operations of colour jitter, RandAugment and the like, as torchvision does them on Pillow images.

mod blend;
mod blur;
mod hue;
mod tone;
mod warp;

pub use self::warp::Affine;
use crate::Size;
use crate::simd::vectorized;

/// One operation that keeps an image's size. Those that move pixels take the nearest one and fill
/// with zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adjustment {
    /// Scales values: 0 gives black and 1 changes nothing.
    Brightness(f32),
    /// Scales the distance from the mean grey: 0 gives that grey and 1 changes nothing.
    Contrast(f32),
    /// Scales each pixel's distance from its own grey: 0 gives a grey image and 1 changes nothing.
    Saturation(f32),
    /// Turns the hue by this part of a circle, from -0.5 to 0.5. Even 0 rounds colours, by passing
    /// through 8-bit HSV.
    Hue(f32),
    /// Scales the distance from a blurred copy: 0 blurs, 1 changes nothing and 2 sharpens.
    Sharpness(f32),
    /// Gives every channel the pixel's grey.
    Grayscale,
    /// Blurs with a Gaussian, mirroring the image at its edges.
    Blur {
        /// The extent of the Gaussian, odd both ways.
        kernel: Size,
        /// Its standard deviation in pixels.
        sigma: f32,
    },
    /// Keeps this many of each value's highest bits.
    Posterize(u8),
    /// Inverts the values at or above this threshold.
    Solarize(f32),
    /// Stretches each channel to the full range.
    AutoContrast,
    /// Flattens each channel's histogram.
    Equalize,
    /// Moves each row left by this factor times its distance from the top.
    ShearX(f32),
    /// Moves each column up by this factor times its distance from the left.
    ShearY(f32),
    /// Moves the image right by this many pixels.
    TranslateX(i32),
    /// Moves the image down by this many pixels.
    TranslateY(i32),
    /// Turns the image anticlockwise about its centre by this many degrees.
    Rotate(f32),
}

impl Adjustment {
    /// How it moves the pixels of an image of this size, if it does.
    pub fn affine(self, size: Size) -> Option<Affine> {
        Some(match self {
            Self::ShearX(factor) => Affine::shear(factor.into(), 0.0),
            Self::ShearY(factor) => Affine::shear(0.0, factor.into()),
            Self::TranslateX(distance) => Affine::translation(distance.into(), 0.0),
            Self::TranslateY(distance) => Affine::translation(0.0, distance.into()),
            Self::Rotate(degrees) => Affine::rotation(degrees.into(), size),
            _ => return None,
        })
    }

    pub(crate) fn apply<const CHANNELS: usize>(
        self,
        pixels: &mut [u8],
        size: Size,
        scratch: &mut Vec<u8>,
    ) {
        match self {
            Self::Saturation(_) | Self::Hue(_) | Self::Grayscale if CHANNELS == 1 => {}
            Self::Brightness(factor) => blend::scale_from(pixels, 0, factor),
            Self::Contrast(factor) => {
                blend::scale_from(pixels, blend::mean_gray(pixels, CHANNELS), factor)
            }
            Self::Saturation(factor) => blend::saturate(pixels, factor),
            Self::Hue(turn) => hue::turn(pixels, turn),
            Self::Sharpness(factor) => blend::sharpen(pixels, size, CHANNELS, factor, scratch),
            Self::Grayscale => blend::grayscale(pixels),
            Self::Blur { kernel, sigma } => {
                blur::blur(pixels, size, CHANNELS, kernel, sigma, scratch)
            }
            Self::Posterize(bits) => {
                let mask = (0xff00_u16 >> bits.min(8)) as u8;
                map_values(pixels, move |value| value & mask);
            }
            Self::Solarize(threshold) if threshold > 255.0 => {}
            Self::Solarize(threshold) => {
                let threshold = threshold.ceil() as u8;
                map_values(pixels, move |value| if value < threshold { value } else { !value });
            }
            Self::AutoContrast => tone::auto_contrast::<CHANNELS>(pixels),
            Self::Equalize => tone::equalize::<CHANNELS>(pixels),
            _ => {
                let map = self.affine(size).expect("the other adjustments move pixels");
                map.warp(pixels, size, &[0; CHANNELS], scratch);
            }
        }
    }
}

/// Rounds a number from 0 to 255. Unlike a saturating cast, this vectorises.
#[inline(always)]
fn byte(value: f32) -> u8 {
    // Adding 2^23 leaves the number in the lowest bits.
    (value + 8_388_608.0).to_bits() as u8
}

fn map_values(pixels: &mut [u8], map: impl Fn(u8) -> u8) {
    vectorized(
        #[inline(always)]
        move || pixels.iter_mut().for_each(|value| *value = map(*value)),
    );
}
