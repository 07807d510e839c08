//! Runs the passes of a list of steps.

use crate::copy::CopySink;
use crate::decode::{Decoder, Encoded};
use crate::nearest::Nearest;
use crate::pass::Pass;
use crate::resize::Resizer;
use crate::scratch::{reuse, trim};
use crate::sink::{Sink, feed};
use crate::timing::Timing;
use crate::{Adjustment, Affine, DecodeOptions, Filter, ImageError, Size, Step, draft};

/// An image to render.
#[derive(Clone, Copy, Debug)]
pub enum Input<'a> {
    /// The bytes of an image file. Its format is recognised from its content.
    Encoded(&'a [u8], DecodeOptions),
    /// Decoded pixels.
    Pixels {
        /// Rows of interleaved channels, with no gaps.
        data: &'a [u8],
        /// The size of the image.
        size: Size,
        /// The bytes in a pixel.
        channels: usize,
    },
}

/// Renders images. It holds only scratch memory, so keep one for each thread and reuse it.
#[derive(Default)]
pub struct Renderer {
    kernels: Kernels,
    /// The images between passes. The first also holds the copy that some adjustments read from.
    between: [Vec<u8>; 2],
}

impl Renderer {
    /// Decodes `input` if needed, applies `steps` and writes every byte of `out`, which must have
    /// exactly the length of the result.
    ///
    /// Only the pixels that reach the result are computed, yet the bytes are those of applying each
    /// step in a call of its own, unless [`DecodeOptions::draft`] is set. A truncated image is an error whichever part is needed. After an
    /// error, `out` holds no meaning.
    pub fn render(
        &mut self,
        input: Input,
        steps: &[Step],
        out: &mut [u8],
    ) -> Result<(), ImageError> {
        let encoded;
        let (source, size, channels) = match input {
            Input::Encoded(bytes, options) => {
                encoded = Encoded::open(bytes, options)?;
                (Source::Encoded(&encoded), encoded.size(), options.mode.channels())
            }
            Input::Pixels { data, size, channels } => {
                check_len("input", data.len(), size.checked()?, channels)?;
                (Source::Pixels { data, width: size.width }, size, channels)
            }
        };
        let result_size =
            steps.iter().try_fold(size, |size, step| size.after(&[*step]).checked())?;
        check_len("output", out.len(), result_size, channels)?;

        let mut steps = steps;
        let pass = Pass::take(size, &mut steps);
        if let (Pass::Copy { rows, columns }, Source::Pixels { data, width }) = (&pass, source) {
            CopySink::new(rows, columns, channels, out).push_image(data, width);
            return Ok(());
        }
        let result = self.run(source, pass, steps, channels, out);
        self.trim();
        result
    }

    /// Times what is rendered from now on, at two clock reads for each row of pixels.
    pub fn start_timing(&mut self) {
        self.kernels.timing = Some(Timing::default());
    }

    /// Stops timing, and returns the share of the time that each resize took, in order.
    pub fn stop_timing(&mut self) -> Option<Vec<f64>> {
        self.kernels.timing.take().map(Timing::shares)
    }

    /// Applies `adjustment` to `pixels` in place.
    ///
    /// # Panics
    ///
    /// If `channels` is neither 1 nor 3, or `pixels` is not an image of `size` with that many
    /// channels.
    pub fn adjust(
        &mut self,
        pixels: &mut [u8],
        size: Size,
        channels: usize,
        adjustment: Adjustment,
    ) {
        assert_eq!(
            size.pixels().checked_mul(channels),
            Some(pixels.len()),
            "the pixels do not have the given shape"
        );
        let scratch = &mut self.between[0];
        match channels {
            1 | 3 if pixels.is_empty() => {}
            1 => adjustment.apply::<1>(pixels, size, scratch),
            3 => adjustment.apply::<3>(pixels, size, scratch),
            _ => panic!("adjustments need 1 or 3 channels, not {channels}"),
        }
        trim(scratch);
    }

    /// Moves the pixels of an image of any type in place. `fill` is one pixel, for where there is none.
    ///
    /// # Panics
    ///
    /// If `pixels` is not an image of `size` with pixels as long as `fill`.
    pub fn warp(&mut self, pixels: &mut [u8], size: Size, map: Affine, fill: &[u8]) {
        assert_eq!(size.pixels().checked_mul(fill.len()), Some(pixels.len()));
        map.warp(pixels, size, fill, &mut self.between[0]);
        trim(&mut self.between[0]);
    }

    /// Runs `pass`, then the passes of `steps`.
    fn run(
        &mut self,
        source: Source,
        pass: Pass,
        mut steps: &[Step],
        channels: usize,
        out: &mut [u8],
    ) -> Result<(), ImageError> {
        if steps.is_empty() {
            return self.kernels.run(source, &pass, channels, out);
        }
        let [current, spare] = &mut self.between;
        let mut size = pass.size();
        self.kernels.run(source, &pass, channels, reuse(current, size.pixels() * channels))?;
        loop {
            let source = Source::Pixels { data: current, width: size.width };
            let pass = Pass::take(size, &mut steps);
            if steps.is_empty() {
                return self.kernels.run(source, &pass, channels, out);
            }
            size = pass.size();
            self.kernels.run(source, &pass, channels, reuse(spare, size.pixels() * channels))?;
            std::mem::swap(current, spare);
        }
    }

    fn trim(&mut self) {
        self.kernels.decoder.trim();
        self.kernels.resizer.trim();
        self.kernels.nearest.trim();
        for buffer in &mut self.between {
            trim(buffer);
        }
    }
}

#[inline]
fn check_len(what: &str, len: usize, size: Size, channels: usize) -> Result<(), ImageError> {
    if channels > 0 && size.pixels().checked_mul(channels) == Some(len) {
        return Ok(());
    }
    let shape = (size.height, size.width, channels);
    Err(ImageError::new(format_args!(
        "the {what} of {len} bytes is not an image of shape {shape:?}"
    )))
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Encoded(&'a Encoded<'a>),
    Pixels { data: &'a [u8], width: usize },
}

#[derive(Default)]
struct Kernels {
    decoder: Decoder,
    resizer: Resizer,
    nearest: Nearest,
    timing: Option<Timing>,
}

impl Kernels {
    fn run(
        &mut self,
        source: Source,
        pass: &Pass,
        channels: usize,
        out: &mut [u8],
    ) -> Result<(), ImageError> {
        if let Source::Encoded(image) = source
            && let Some((small, pass)) = draft::reduce(image, pass)
            && self.run_as_given(Source::Encoded(&small), &pass, channels, out).is_ok()
        {
            return Ok(());
        }
        self.run_as_given(source, pass, channels, out)
    }

    fn run_as_given(
        &mut self,
        source: Source,
        pass: &Pass,
        channels: usize,
        out: &mut [u8],
    ) -> Result<(), ImageError> {
        let sink: &mut dyn Sink = match pass {
            Pass::Copy { rows, columns } => &mut CopySink::new(rows, columns, channels, out),
            Pass::Resize { filter: Filter::Nearest, rows, columns } => {
                &mut self.nearest.sink(rows, columns, channels, out)
            }
            Pass::Resize { filter, rows, columns } => {
                &mut self.resizer.sink(*filter, rows, columns, channels, out)?
            }
        };
        let mut fill = |sink: &mut dyn Sink| match source {
            Source::Encoded(encoded) => self.decoder.decode(encoded, sink),
            Source::Pixels { data, width } => {
                let start = sink.region().origin(width) * channels;
                feed(sink, &data[start..], width * channels, channels);
                Ok(())
            }
        };
        match &mut self.timing {
            Some(timing) => timing.pass(pass, sink, fill),
            None => fill(sink),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scratch_is_kept_unless_it_is_oversized() {
        let mut renderer = Renderer::default();
        let pixel = Size { height: 1, width: 1 };
        for (side, capacity) in [(100, 10_000), (3000, 0)] {
            let steps = [
                Step::Resize(Size { height: side, width: side }, Filter::Nearest),
                Step::Resize(pixel, Filter::Nearest),
            ];
            renderer
                .render(Input::Pixels { data: &[7], size: pixel, channels: 1 }, &steps, &mut [0])
                .unwrap();
            assert_eq!(renderer.between[0].capacity(), capacity);
        }
    }
}
