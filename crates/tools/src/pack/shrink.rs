//! `--max-side`: makes large images smaller.

use forebay_image::{DecodeOptions, Input, Mode, Renderer, Size, Step, probe};

const EXIF: &[u8] = b"Exif\0\0";

/// The smaller file, or `None` if `file` is no image or is small enough.
///
/// A lossy file becomes a JPEG, and any other a PNG. A mask keeps its exact values.
pub(super) fn shrink(
    renderer: &mut Renderer,
    file: &[u8],
    max_side: usize,
    quality: u8,
    is_mask: bool,
) -> Result<Option<Vec<u8>>, String> {
    let is_jpeg = file.starts_with(&[0xff, 0xd8]);
    let lossy = !is_mask && (is_jpeg || file.get(8..16) == Some(b"WEBPVP8 "));
    let mode = if lossy { Mode::Rgb } else { Mode::Rgba };
    let options = DecodeOptions { mode, apply_exif_orientation: false };
    let Ok(Size { height, width }) = probe(file, options) else { return Ok(None) };
    let longest = height.max(width);
    if longest <= max_side {
        return Ok(None);
    }
    let scaled = |side: usize| ((side * max_side + longest / 2) / longest).max(1);
    let size = Size { height: scaled(height), width: scaled(width) };
    let step = if is_mask { Step::ResizeNearest(size) } else { Step::Resize(size) };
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
        let mut writer =
            png::Encoder::with_info(&mut out, info).and_then(|e| e.write_header()).map_err(text)?;
        writer.write_image_data(&pixels).and_then(|()| writer.finish()).map_err(text)?;
    }
    Ok(Some(out))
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
