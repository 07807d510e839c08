//! Checks of arguments' values that several stages share.

use forebay_image::Size;
use forebay_plan::{Error, Result, stages::ImageSize};

/// The argument `size`, which must be within the limit for an image.
pub(crate) fn pixel_size(ImageSize(height, width): ImageSize) -> Result<Size> {
    let size = Size { height, width }.checked();
    size.map_err(|error| Error::pipeline(format!("{error} in `size`")))
}

pub(crate) fn ensure(holds: bool, problem: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::pipeline(problem)) }
}

/// The argument `p`.
pub(crate) fn probability(p: f64) -> Result<f64> {
    ensure((0.0..=1.0).contains(&p), "p must be from 0 to 1").map(|()| p)
}

/// A range to draw from, which must lie within `bounds`.
pub(crate) fn range(name: &str, values: &[f64], bounds: [f64; 2]) -> Result<[f64; 2]> {
    let [least, most] = bounds;
    match *values {
        [low, high] if least <= low && low <= high && high <= most => Ok([low, high]),
        _ => Err(Error::pipeline(format!(
            "{name} must be (low, high), with {least} <= low <= high <= {most}"
        ))),
    }
}

/// The bounds of a range of aspect ratios.
pub(crate) const RATIOS: [f64; 2] = [0.0001, 10_000.0];
