//! Tests through the public interface. They live in the crate so that they can also run the
//! portable kernels.
//!
//! Golden hashes were computed from the output of Pillow 13. Changing one means a new
//! `KERNEL_VERSION`.

mod adjustments;
mod decoding;
mod drafts;
mod formats;
mod geometry;
mod samples;

use crate::{DecodeOptions, Filter, ImageError, Input, Mode, Renderer, Size, Step, probe};

const FILTERS: [Filter; 4] = [Filter::Bilinear, Filter::Nearest, Filter::Bicubic, Filter::Lanczos];
const MODES: [Mode; 3] = [Mode::Rgb, Mode::Gray, Mode::Rgba];

fn size(height: usize, width: usize) -> Size {
    Size { height, width }
}

fn crop(top: isize, left: isize, height: usize, width: usize) -> Step {
    Step::Crop { top, left, size: size(height, width) }
}

fn options(mode: Mode) -> DecodeOptions {
    DecodeOptions { mode, apply_exif_orientation: true, draft: false }
}

/// 64-bit FNV-1a.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// A linear congruential generator, simple enough to repeat in Python.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    fn size(&mut self) -> Size {
        let limits = [4, 24, 90];
        let (height, width) = (limits[self.below(3)], limits[self.below(3)]);
        size(1 + self.below(height), 1 + self.below(width))
    }

    fn image(&mut self, size: Size, channels: usize) -> Image {
        Image {
            data: (0..size.pixels() * channels).map(|_| self.below(256) as u8).collect(),
            size,
            channels,
        }
    }

    fn steps(&mut self, mut current: Size) -> Vec<Step> {
        let count = self.below(6);
        let step = |_| {
            let mut offset = |len: usize| self.below(len + 6) as isize - 4;
            let (top, left) = (offset(current.height), offset(current.width));
            let size = if self.below(8) == 0 { current } else { self.size() };
            let resize = Step::Resize(size, FILTERS[self.below(6) % 4]);
            let step =
                [Step::Crop { top, left, size }, resize, resize, resize, Step::Flip][self.below(5)];
            current = current.after(&[step]);
            step
        };
        (0..count).map(step).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Image {
    data: Vec<u8>,
    size: Size,
    channels: usize,
}

impl Image {
    fn input(&self) -> Input<'_> {
        Input::Pixels { data: &self.data, size: self.size, channels: self.channels }
    }

    fn pixel(&self, y: usize, x: usize) -> &[u8] {
        &self.data[(y * self.size.width + x) * self.channels..][..self.channels]
    }
}

/// Renders into a buffer of stale bytes.
fn render(renderer: &mut Renderer, input: Input, steps: &[Step]) -> Result<Image, ImageError> {
    let (size, channels) = match input {
        Input::Encoded(bytes, options) => (probe(bytes, options)?, options.mode.channels()),
        Input::Pixels { size, channels, .. } => (size, channels),
    };
    let size = size.after(steps);
    let mut data = vec![0xa5; size.pixels() * channels];
    renderer.render(input, steps, &mut data)?;
    Ok(Image { data, size, channels })
}

fn decode(bytes: &[u8], mode: Mode) -> Result<Image, ImageError> {
    render(&mut Renderer::default(), Input::Encoded(bytes, options(mode)), &[])
}

/// Checks that random steps give the same bytes in one call, one by one, and on older CPUs.
fn assert_fusion_is_exact(renderer: &mut Renderer, random: &mut Random, input: Input) {
    let whole = render(renderer, input, &[]).unwrap();
    let steps = random.steps(whole.size);
    let context = format!("{:?} x {}, {steps:?}", whole.size, whole.channels);
    let expected =
        steps.iter().fold(whole, |image, step| render(renderer, image.input(), &[*step]).unwrap());
    assert!(render(renderer, input, &steps).unwrap() == expected, "fused: {context}");
    for bits in [128, 256] {
        let narrower = crate::simd::with_vectors(bits, || render(renderer, input, &steps));
        assert!(narrower.unwrap() == expected, "{bits}-bit vectors: {context}");
    }
}
