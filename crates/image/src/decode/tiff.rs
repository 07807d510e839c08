//! The first page of a TIFF.

use std::borrow::Cow;
use std::io::{Cursor, ErrorKind};

use tiff::decoder::Limits;
use tiff::tags::{SampleFormat, Tag};
use tiff::{ColorType, TiffError};

use super::color::packed_sample;
use super::{Content, Header, Layout, Orientation, Sample, Unchanged, directory};
use crate::scratch::reuse;
use crate::{ImageError, Size};

const PHOTOMETRIC_GRAY: u8 = 1;
const PHOTOMETRIC_PALETTE: u32 = 3;
const LOWEST_BIT_FIRST: u32 = 2;
const PREMULTIPLIED_ALPHA: u16 = 1;
/// The most that an unchanged image may take. A header can claim thousands of channels.
const MAX_UNCHANGED_BYTES: usize = 1 << 30;

type Decoder<'a> = tiff::decoder::Decoder<Cursor<&'a [u8]>>;

/// The library does not read palettes, but their indices read as grey once one tag is changed.
fn palette_as_gray(bytes: &[u8]) -> Option<Vec<u8>> {
    let (at, PHOTOMETRIC_PALETTE) =
        directory::find(bytes, Tag::PhotometricInterpretation.to_u16())?
    else {
        return None;
    };
    let mut changed = bytes.to_vec();
    // In either byte order, the value is the one byte that is not zero.
    for byte in &mut changed[at] {
        if *byte != 0 {
            *byte = PHOTOMETRIC_GRAY;
        }
    }
    Some(changed)
}

fn open(bytes: &[u8]) -> Result<(Decoder<'_>, Size), ImageError> {
    let mut limits = Limits::default();
    limits.intermediate_buffer_size = limits.intermediate_buffer_size.max(bytes.len());
    let mut decoder = Decoder::new(Cursor::new(bytes)).map_err(error)?.with_limits(limits);
    let (width, height) = decoder.dimensions().map_err(error)?;
    Ok((decoder, Size { height: height as usize, width: width as usize }))
}

fn tag(decoder: &mut Decoder, tag: Tag) -> Option<u32> {
    decoder.find_tag_unsigned(tag).ok().flatten()
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    let (mut decoder, size) = open(bytes)?;
    Ok(Header {
        size,
        orientation: Orientation::from_tag(tag(&mut decoder, Tag::Orientation).unwrap_or(1)),
    })
}

/// What the samples of a pixel mean.
enum Model {
    Gray,
    GrayAlpha,
    /// All the reds, then the greens, then the blues, in 16 bits.
    Palette(Vec<u16>),
    Rgb,
    Rgba,
    PremultipliedRgba,
    Cmyk,
    YCbCr,
}

impl Model {
    /// Also returns the samples in a pixel and the bits in a sample.
    fn of(decoder: &mut Decoder, has_palette: bool) -> Result<(Self, usize, usize), ImageError> {
        let extra = decoder
            .find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)
            .ok()
            .flatten()
            .unwrap_or_default();
        let (model, samples, bits) = match decoder.colortype().map_err(error)? {
            ColorType::Gray(bits @ (1 | 2 | 4 | 8)) if has_palette => {
                (Model::Palette(decoder.get_tag_u16_vec(Tag::ColorMap).map_err(error)?), 1, bits)
            }
            ColorType::Gray(bits @ (1 | 2 | 4 | 8 | 16 | 32)) if !has_palette => {
                (Model::Gray, 1, bits)
            }
            ColorType::Multiband { bit_depth: bits @ (8 | 16), num_samples: 2 } if !has_palette => {
                (Model::GrayAlpha, 2, bits)
            }
            ColorType::RGB(bits @ (8 | 16)) => (Model::Rgb, 3, bits),
            ColorType::RGBA(bits @ (8 | 16)) if extra.first() == Some(&PREMULTIPLIED_ALPHA) => {
                (Model::PremultipliedRgba, 4, bits)
            }
            ColorType::RGBA(bits @ (8 | 16)) => (Model::Rgba, 4, bits),
            ColorType::CMYK(bits @ (8 | 16)) => (Model::Cmyk, 4, bits),
            ColorType::YCbCr(8) => (Model::YCbCr, 3, 8),
            other => return Err(unsupported(format_args!("the colour type {other:?}"))),
        };
        Ok((model, samples, bits.into()))
    }

    fn rgba(&self, samples: [u8; 4], bits: usize) -> [u8; 4] {
        let [a, b, c, d] = samples;
        let opaque = |[r, g, b]: [u8; 3]| [r, g, b, 255];
        match self {
            Model::Gray => opaque([a * (255 / (u8::MAX >> (8 - bits.min(8)))); 3]),
            Model::GrayAlpha => [a, a, a, b],
            Model::Palette(colors) => {
                let channel = |index: usize| {
                    colors.get((index << bits) + usize::from(a)).map_or(0, |v| (v >> 8) as u8)
                };
                opaque([0, 1, 2].map(channel))
            }
            Model::Rgb => opaque([a, b, c]),
            Model::Rgba => samples,
            Model::PremultipliedRgba => {
                let restore = |value: u8| {
                    (u32::from(value) * 255).checked_div(d.into()).unwrap_or(0).min(255) as u8
                };
                [restore(a), restore(b), restore(c), d]
            }
            Model::Cmyk => {
                opaque([a, b, c].map(|ink| ((u32::from(!ink) * u32::from(!d) + 127) / 255) as u8))
            }
            Model::YCbCr => {
                // The JFIF conversion, with 16 fractional bits.
                let (blue, red) = (i32::from(b) - 128, i32::from(c) - 128);
                let offsets = [91881 * red, -22554 * blue - 46802 * red, 116130 * blue];
                opaque(
                    offsets.map(|offset| {
                        (i32::from(a) + ((offset + 0x8000) >> 16)).clamp(0, 255) as u8
                    }),
                )
            }
        }
    }
}

/// Reads sample `index` of a row in 8 bits or fewer.
type ReadSample = fn(&[u8], usize) -> u8;

/// Unsigned 16-bit samples are scaled. Other wide ones have no set range, and are clipped as in
/// Pillow.
fn sample_reader(format: SampleFormat, bits: usize) -> Option<ReadSample> {
    Some(match (format, bits) {
        (SampleFormat::Uint, 1) => |row, index| packed_sample(row, index, 1),
        (SampleFormat::Uint, 2) => |row, index| packed_sample(row, index, 2),
        (SampleFormat::Uint, 4) => |row, index| packed_sample(row, index, 4),
        (SampleFormat::Uint | SampleFormat::Int, 8) => |row, index| row[index],
        (SampleFormat::Uint, 16) => {
            |row, index| (u16::from_ne_bytes(row.as_chunks().0[index]) >> 8) as u8
        }
        (SampleFormat::Int, 16) => {
            |row, index| i16::from_ne_bytes(row.as_chunks().0[index]).clamp(0, 255) as u8
        }
        (SampleFormat::Uint, 32) => {
            |row, index| u32::from_ne_bytes(row.as_chunks().0[index]).min(255) as u8
        }
        (SampleFormat::Int, 32) => {
            |row, index| i32::from_ne_bytes(row.as_chunks().0[index]).clamp(0, 255) as u8
        }
        (SampleFormat::IEEEFP, 32) => {
            |row, index| f32::from_ne_bytes(row.as_chunks().0[index]) as u8
        }
        _ => return None,
    })
}

/// Whether all the strips or tiles end within the file. The library would make up the rest of a
/// JPEG strip.
fn is_whole(decoder: &mut Decoder, len: usize) -> bool {
    [[Tag::StripOffsets, Tag::StripByteCounts], [Tag::TileOffsets, Tag::TileByteCounts]]
        .into_iter()
        .all(|tags| {
            let [starts, lens] = tags.map(|tag| decoder.get_tag_u64_vec(tag).unwrap_or_default());
            starts
                .into_iter()
                .zip(lens)
                .all(|(start, part)| start.saturating_add(part) <= len as u64)
        })
}

/// As [`open`], for an image whose pixels are to be read.
fn open_whole(bytes: &[u8]) -> Result<(Decoder<'_>, Size), ImageError> {
    let (mut decoder, size) = open(bytes)?;
    if !is_whole(&mut decoder, bytes.len()) {
        return Err(ImageError::truncated("tiff"));
    }
    if tag(&mut decoder, Tag::FillOrder) == Some(LOWEST_BIT_FIRST) {
        return Err(unsupported("reversed bit order"));
    }
    Ok((decoder, size))
}

pub(super) fn decode(bytes: &[u8], frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    let bytes = palette_as_gray(bytes).map_or(Cow::Borrowed(bytes), Cow::Owned);
    let (mut decoder, size) = open_whole(&bytes)?;
    let (model, samples, bits) = Model::of(&mut decoder, matches!(bytes, Cow::Owned(_)))?;
    let layout = decoder.image_buffer_layout().map_err(error)?;
    let read = sample_reader(layout.sample_format, bits)
        .ok_or_else(|| unsupported("its sample format"))?;

    // Samples are either interleaved in one plane or each in a plane of its own.
    let planar = layout.planes > 1;
    let (planes, interleaved) = if planar { (samples, 1) } else { (1, samples) };
    let stride = (size.width * interleaved * bits).div_ceil(8);
    let plane_len = stride * size.height;
    if layout.len != plane_len || layout.planes < planes {
        return Err(unsupported("its sample layout"));
    }
    let len = plane_len * planes;
    let (pixels, stored) = reuse(frame, size.pixels() * 4 + len).split_at_mut(size.pixels() * 4);
    decoder.read_image_bytes(stored).map_err(error)?;

    if !planar && bits == 8 && layout.sample_format == SampleFormat::Uint {
        let ready = match model {
            Model::Gray => Some(Layout::Gray),
            Model::Rgb => Some(Layout::Rgb),
            Model::Rgba => Some(Layout::Rgba),
            _ => None,
        };
        if let Some(ready) = ready {
            pixels[..len].copy_from_slice(stored);
            return Ok(ready);
        }
    }
    for (y, row) in pixels.as_chunks_mut().0.chunks_exact_mut(size.width).enumerate() {
        for (x, pixel) in row.iter_mut().enumerate() {
            let mut values = [0; 4];
            for (sample, value) in values[..samples].iter_mut().enumerate() {
                let (plane, index) = if planar { (sample, x) } else { (0, x * samples + sample) };
                *value = read(&stored[plane * plane_len + y * stride..], index);
            }
            *pixel = model.rgba(values, bits);
        }
    }
    Ok(Layout::Rgba)
}

pub(super) fn content(bytes: &[u8]) -> Option<Content> {
    let (mut decoder, _) = open(bytes).ok()?;
    if tag(&mut decoder, Tag::PhotometricInterpretation) == Some(PHOTOMETRIC_PALETTE) {
        return Some(Content::Indices);
    }
    let is_unsigned = decoder.image_buffer_layout().ok()?.sample_format == SampleFormat::Uint;
    let is_deep_gray = matches!(decoder.colortype().ok()?, ColorType::Gray(9..));
    Some(if is_deep_gray || !is_unsigned { Content::Measurements } else { Content::Colours })
}

pub(super) fn decode_unchanged(bytes: &[u8]) -> Result<Unchanged, ImageError> {
    let bytes = palette_as_gray(bytes).map_or(Cow::Borrowed(bytes), Cow::Owned);
    let (mut decoder, size) = open_whole(&bytes)?;
    let color = decoder.colortype().map_err(error)?;
    let (channels, bits) = (usize::from(color.num_samples()), usize::from(color.bit_depth()));
    let layout = decoder.image_buffer_layout().map_err(error)?;
    let sample = match (layout.sample_format, bits) {
        (SampleFormat::Uint, 1 | 2 | 4 | 8) => Sample::U8,
        (SampleFormat::Uint, 16) => Sample::U16,
        (SampleFormat::Uint, 32) => Sample::U32,
        (SampleFormat::Int, 8) => Sample::I8,
        (SampleFormat::Int, 16) => Sample::I16,
        (SampleFormat::Int, 32) => Sample::I32,
        (SampleFormat::IEEEFP, 16) => Sample::F16,
        (SampleFormat::IEEEFP, 32) => Sample::F32,
        (SampleFormat::IEEEFP, 64) => Sample::F64,
        _ => return Err(unsupported("its sample format")),
    };
    let len = size.pixels() * channels * sample.bytes();
    if len > MAX_UNCHANGED_BYTES {
        return Err(ImageError::new("the image is over the limit of 1 GiB; cut it into tiles"));
    }

    let planar = layout.planes > 1;
    let (planes, interleaved) = if planar { (channels, 1) } else { (1, channels) };
    let stride = (size.width * interleaved * bits).div_ceil(8);
    let plane_len = stride * size.height;
    if layout.len != plane_len || layout.planes < planes {
        return Err(unsupported("its sample layout"));
    }
    let mut stored = vec![0; plane_len * planes];
    decoder.read_image_bytes(&mut stored).map_err(error)?;
    if !planar && bits >= 8 {
        return Ok(Unchanged { size, channels, sample, data: stored });
    }
    let mut data = Vec::with_capacity(len);
    for y in 0..size.height {
        for position in 0..size.width * channels {
            let (plane, index) =
                if planar { (position % channels, position / channels) } else { (0, position) };
            let row = &stored[plane * plane_len + y * stride..];
            if bits < 8 {
                data.push(packed_sample(row, index, bits));
            } else {
                data.extend_from_slice(&row[index * sample.bytes()..][..sample.bytes()]);
            }
        }
    }
    Ok(Unchanged { size, channels, sample, data })
}

fn unsupported(what: impl std::fmt::Display) -> ImageError {
    ImageError::unreadable("tiff", format_args!("{what} is not supported; convert it to png"))
}

fn error(error: TiffError) -> ImageError {
    let described = match &error {
        TiffError::IoError(error) if error.kind() == ErrorKind::UnexpectedEof => {
            ImageError::truncated("tiff")
        }
        error => ImageError::unreadable("tiff", error),
    };
    described.caused_by(error)
}
