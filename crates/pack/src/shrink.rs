//! `--max-side`: makes large images smaller.

use std::io::Cursor;

use forebay_image::{DecodeOptions, Filter, Input, Mode, Renderer, Size, Step, probe};

const EXIF: &[u8] = b"Exif\0\0";

/// The smaller file, or `None` if `file` is no image or is small enough.
///
/// A lossy file becomes a JPEG, and any other a PNG. A mask keeps its exact values.
pub(crate) fn shrink(
    renderer: &mut Renderer,
    file: &[u8],
    max_side: usize,
    quality: u8,
    is_mask: bool,
) -> Result<Option<Vec<u8>>, String> {
    let is_jpeg = file.starts_with(&[0xff, 0xd8]);
    let lossy = !is_mask && (is_jpeg || file.get(8..16) == Some(b"WEBPVP8 "));
    let mode = if lossy { Mode::Rgb } else { Mode::Rgba };
    let options = DecodeOptions { mode, ..DecodeOptions::default() };
    let Ok(Size { height, width }) = probe(file, options) else { return Ok(None) };
    let longest = height.max(width);
    if longest <= max_side {
        return Ok(None);
    }
    let scaled = |side: usize| ((side * max_side + longest / 2) / longest).max(1);
    let size = Size { height: scaled(height), width: scaled(width) };
    if is_mask && file.starts_with(b"\x89PNG") {
        return shrink_png_mask(file, size).map(Some);
    }
    let step = Step::Resize(size, if is_mask { Filter::Nearest } else { Filter::Bilinear });
    let mut pixels = vec![0; size.pixels() * mode.channels()];
    renderer.render(Input::Encoded(file, options), &[step], &mut pixels).map_err(text)?;

    let all = || pixels.chunks_exact(mode.channels());
    let channels = match all().any(|pixel| pixel.get(3).is_some_and(|&alpha| alpha < 255)) {
        true => 4,
        false if all().all(|pixel| pixel[0] == pixel[1] && pixel[1] == pixel[2]) => 1,
        false => 3,
    };
    if channels != mode.channels() {
        pixels = all().flat_map(|pixel| &pixel[..channels]).copied().collect();
    }
    // The pixels stay as stored, so the orientation has to come along.
    let (exif, mut out) = (exif(file), Vec::new());
    if lossy {
        use jpeg_encoder::ColorType::{Luma, Rgb};
        let mut encoder = jpeg_encoder::Encoder::new(&mut out, quality);
        encoder.set_sampling_factor(jpeg_encoder::SamplingFactor::R_4_2_0);
        if let Some(exif) = exif {
            encoder.add_app_segment(1, [EXIF, exif].concat()).map_err(text)?;
        }
        let color = if channels == 1 { Luma } else { Rgb };
        encoder.encode(&pixels, size.width as u16, size.height as u16, color).map_err(text)?;
    } else {
        use png::ColorType::{Grayscale, Rgb, Rgba};
        let mut info = png::Info::with_size(size.width as u32, size.height as u32);
        info.color_type = [Grayscale, Rgb, Rgba][channels / 2];
        info.exif_metadata = exif.map(Into::into);
        out = encode_png(info, &pixels)?;
    }
    Ok(Some(out))
}

/// Picks the stored samples, which are the classes, so palettes and 16 bits survive.
fn shrink_png_mask(file: &[u8], size: Size) -> Result<Vec<u8>, String> {
    let mut reader = png::Decoder::new(Cursor::new(file)).read_info().map_err(text)?;
    let mut stored = vec![0; reader.output_buffer_size().ok_or("the mask is too large")?];
    let frame = reader.next_frame(&mut stored).map_err(text)?;
    let bits = reader.info().bits_per_pixel();
    let nearest = |index: usize, new: usize, old: u32| (2 * index + 1) * old as usize / (2 * new);
    let line_size = (size.width * bits).div_ceil(8);
    let mut samples = vec![0; size.height * line_size];
    for (y, line) in samples.chunks_exact_mut(line_size).enumerate() {
        let source = &stored[nearest(y, size.height, frame.height) * frame.line_size..];
        for x in 0..size.width {
            let (from, to) = (nearest(x, size.width, frame.width) * bits, x * bits);
            if bits >= 8 {
                line[to / 8..][..bits / 8].copy_from_slice(&source[from / 8..][..bits / 8]);
            } else {
                line[to / 8] |=
                    (source[from / 8] << (from % 8)) >> (8 - bits) << (8 - bits - to % 8);
            }
        }
    }
    let mut info = png::Info::with_size(size.width as u32, size.height as u32);
    (info.color_type, info.bit_depth) = (frame.color_type, frame.bit_depth);
    info.palette.clone_from(&reader.info().palette);
    if frame.color_type == png::ColorType::Indexed {
        info.trns.clone_from(&reader.info().trns);
    }
    info.exif_metadata = exif(file).map(Into::into);
    encode_png(info, &samples)
}

fn encode_png(info: png::Info, samples: &[u8]) -> Result<Vec<u8>, String> {
    let mut out = Vec::new();
    let mut writer =
        png::Encoder::with_info(&mut out, info).and_then(|e| e.write_header()).map_err(text)?;
    writer.write_image_data(samples).and_then(|()| writer.finish()).map_err(text)?;
    Ok(out)
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

/// The EXIF data of a JPEG, PNG or WebP file.
fn exif(file: &[u8]) -> Option<&[u8]> {
    let word = |at: usize| file.get(at..)?.first_chunk::<4>().copied();
    let (kind, mut at) = match file {
        [0xff, 0xd8, ..] => (b'J', 2),
        [0x89, b'P', ..] => (b'P', 8),
        [b'R', b'I', b'F', b'F', ..] => (b'W', 12),
        _ => return None,
    };
    loop {
        let (is_exif, start, len, trailer) = match (kind, word(at)?) {
            (b'J', [0xff, marker, high, low]) if marker != 0xda => {
                let len = usize::from(u16::from_be_bytes([high, low])).checked_sub(2)?;
                (marker == 0xe1 && file[at + 4..].starts_with(EXIF), at + 4, len, 0)
            }
            (b'P', len) => (word(at + 4)? == *b"eXIf", at + 8, u32::from_be_bytes(len) as usize, 4),
            (b'W', name) => {
                let len = u32::from_le_bytes(word(at + 4)?) as usize;
                (name == *b"EXIF", at + 8, len, len % 2)
            }
            _ => return None,
        };
        if is_exif {
            let body = file.get(start..start + len)?;
            return Some(body.strip_prefix(EXIF).unwrap_or(body));
        }
        at = start + len + trailer;
    }
}
