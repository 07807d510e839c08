//! Forebay's pixel kernels. They know nothing of pipelines or random draws: callers pass the drawn
//! parameters.
//!
//! An image is rows of interleaved 8-bit channels (HWC). [`probe`] reads the size of an encoded
//! image, and [`Renderer::render`] decodes it and applies a list of [`Step`]s in as few passes as
//! possible. [`Renderer::adjust`] applies an [`Adjustment`] in place. The arithmetic is Pillow's,
//! so results match torchvision on Pillow images, and every CPU gives the same bytes.

mod adjust;
mod copy;
mod decode;
mod draft;
mod error;
mod geometry;
mod nearest;
mod pass;
mod renderer;
mod resize;
mod scratch;
mod simd;
mod sink;
#[cfg(test)]
mod tests;
mod timing;

pub use adjust::{Adjustment, Affine};
pub use decode::{
    Content, DecodeOptions, Mode, Sample, Unchanged, content, decode_unchanged, probe,
};
pub use error::ImageError;
pub use geometry::{Filter, MAX_PIXELS, Size, Step};
pub use renderer::{Input, Renderer};

/// Names the exact bytes that these kernels produce. It goes up whenever a golden hash in the tests
/// changes.
pub const KERNEL_VERSION: u32 = 1;
