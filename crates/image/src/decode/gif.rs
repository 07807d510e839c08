//! The first frame of a GIF.

use std::io::ErrorKind;

use gif::{ColorOutput, DecodingError, Frame};

use super::samples::palette_content;
use super::{Content, Header, Layout, Orientation, Sample, Unchanged};
use crate::scratch::reuse;
use crate::{ImageError, Size};

/// A decoder that stands at the first frame's pixels, that frame's header, and the size of the
/// canvas.
fn open(bytes: &[u8]) -> Result<(gif::Decoder<&[u8]>, Frame<'static>, Size), ImageError> {
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(ColorOutput::Indexed);
    options.allow_unknown_blocks(true);
    let mut decoder = options.read_info(bytes).map_err(error)?;
    let first = decoder.next_frame_info().map_err(error)?.cloned();
    let first = first.filter(|first| first.width > 0 && first.height > 0);
    let first = first.ok_or_else(|| ImageError::unreadable("gif", "it has no frame"))?;
    // As in Pillow, the canvas grows to hold a frame that sticks out.
    let extent = |canvas: u16, start: u16, len: u16| {
        usize::from(canvas).max(usize::from(start) + usize::from(len))
    };
    let height = extent(decoder.height(), first.top, first.height);
    let width = extent(decoder.width(), first.left, first.width);
    Ok((decoder, first, Size { height, width }))
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    Ok(Header { size: open(bytes)?.2, orientation: Orientation::UPRIGHT })
}

pub(super) fn decode(bytes: &[u8], frame: &mut Vec<u8>) -> Result<Layout, ImageError> {
    let (mut decoder, first, size) = open(bytes)?;
    let mut colors = [[0, 0, 0, 255]; 256];
    for (color, &[r, g, b]) in
        colors.iter_mut().zip(decoder.palette().map_err(error)?.as_chunks().0)
    {
        *color = [r, g, b, 255];
    }
    if let Some(index) = first.transparent {
        colors[usize::from(index)][3] = 0;
    }

    let (canvas, indices) =
        reuse(frame, size.pixels() * 4 + decoder.buffer_size()).split_at_mut(size.pixels() * 4);
    decoder.read_into_buffer(indices).map_err(error)?;
    let canvas = canvas.as_chunks_mut().0;
    canvas.fill(colors[usize::from(first.transparent.unwrap_or(0))]);
    let rows = canvas.chunks_exact_mut(size.width).skip(first.top.into());
    for (row, indices) in rows.zip(indices.chunks_exact(first.width.into())) {
        for (pixel, &index) in row[first.left.into()..].iter_mut().zip(indices) {
            *pixel = colors[usize::from(index)];
        }
    }
    Ok(Layout::Rgba)
}

pub(super) fn content(bytes: &[u8]) -> Option<Content> {
    let (decoder, ..) = open(bytes).ok()?;
    Some(palette_content(decoder.palette().ok()?.as_chunks().0.iter().copied()))
}

pub(super) fn decode_unchanged(bytes: &[u8]) -> Result<Unchanged, ImageError> {
    let (mut decoder, first, size) = open(bytes)?;
    let mut indices = vec![0; decoder.buffer_size()];
    decoder.read_into_buffer(&mut indices).map_err(error)?;
    let mut data = vec![first.transparent.unwrap_or(0); size.pixels()];
    let rows = data.chunks_exact_mut(size.width).skip(first.top.into());
    for (row, indices) in rows.zip(indices.chunks_exact(first.width.into())) {
        row[first.left.into()..][..indices.len()].copy_from_slice(indices);
    }
    Ok(Unchanged { size, channels: 1, sample: Sample::U8, data })
}

fn error(error: DecodingError) -> ImageError {
    let described = match &error {
        DecodingError::UnexpectedEof => ImageError::truncated("gif"),
        DecodingError::Io(error) if error.kind() == ErrorKind::UnexpectedEof => {
            ImageError::truncated("gif")
        }
        error => ImageError::unreadable("gif", error),
    };
    described.caused_by(error)
}
