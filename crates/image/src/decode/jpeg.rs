//! JPEG, decoded row by row and no further than the last row needed.
//!
//! `forebay-jpeg` takes the common kinds of file and skips what lies outside the region. The
//! library takes the rest.

use std::hash::{DefaultHasher, Hasher};

use forebay_jpeg::{Declined, Region};
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_jpeg::{JpegDecoder, ScanlineReadStatus};

use super::{Converter, Header, Layout, Orientation, contain_panic};
use crate::geometry::Rect;
use crate::scratch::{MAX_SCRATCH_BYTES, reuse, trim};
use crate::{ImageError, Size};

const START_OF_SCAN: u8 = 0xda;
const END_OF_IMAGE: u8 = 0xd9;
const RESTART_INTERVAL: u8 = 0xdd;
const APP1: u8 = 0xe1;

/// The tallest row of blocks. With room for it, the library decodes straight into our buffer.
const STRIPE_ROWS: usize = 32;

/// Enough to get past the blocks beyond an edge of the image, in which a cut would not show.
const FILLER_BYTES: usize = 4096;

/// The marker segments of a file, as marker and body. Stray bytes and compressed data are passed
/// over.
struct Segments<'a>(&'a [u8]);

impl<'a> Iterator for Segments<'a> {
    type Item = (u8, &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        // Stuffed zeros, fill bytes, restart markers and the start of the image have no body.
        let at = self
            .0
            .windows(2)
            .position(|pair| pair[0] == 0xff && !matches!(pair[1], 0 | 1 | 0xd0..=0xd8 | 0xff))?;
        let (marker, rest) = (self.0[at + 1], &self.0[at + 2..]);
        if marker == END_OF_IMAGE {
            self.0 = rest;
            return Some((marker, &[]));
        }
        let (segment, rest) =
            rest.split_at_checked(usize::from(u16::from_be_bytes(*rest.first_chunk()?)).max(2))?;
        self.0 = rest;
        Some((marker, &segment[2..]))
    }
}

fn is_start_of_frame(marker: u8) -> bool {
    matches!(marker, 0xc0..=0xc3 | 0xc5..=0xc7 | 0xc9..=0xcb | 0xcd..=0xcf)
}

pub(super) fn header(bytes: &[u8]) -> Result<Header, ImageError> {
    let (mut size, mut orientation) = (None, None);
    for (marker, body) in Segments(bytes) {
        match (marker, body) {
            (_, &[bits, h1, h0, w1, w0, ..]) if is_start_of_frame(marker) => {
                if bits != 8 {
                    return Err(ImageError::unreadable(
                        "jpeg",
                        format_args!("it has {bits} bits a sample, not 8"),
                    ));
                }
                let (height, width) =
                    (u16::from_be_bytes([h1, h0]).into(), u16::from_be_bytes([w1, w0]).into());
                size.get_or_insert(Size { height, width });
            }
            (APP1, _) if body.starts_with(b"Exif\0\0") => {
                orientation.get_or_insert_with(|| Orientation::from_exif(body));
            }
            (START_OF_SCAN, _) => {
                let size =
                    size.ok_or_else(|| ImageError::unreadable("jpeg", "it has no frame header"))?;
                return Ok(Header {
                    size,
                    orientation: orientation.unwrap_or(Orientation::UPRIGHT),
                });
            }
            _ => {}
        }
    }
    Err(ImageError::truncated("jpeg"))
}

/// Whether the frame has one component.
pub(super) fn is_gray(bytes: &[u8]) -> bool {
    let frame = Segments(bytes).find(|(marker, _)| is_start_of_frame(*marker));
    matches!(frame, Some((_, [_, _, _, _, _, 1, ..])))
}

/// Whether the compressed data is followed by its closing marker. Compressed data cannot contain
/// that marker, and nearly every file ends with it.
fn is_closed(bytes: &[u8]) -> bool {
    bytes.ends_with(&[0xff, END_OF_IMAGE])
        || Segments(bytes)
            .skip_while(|(marker, _)| *marker != START_OF_SCAN)
            .any(|(marker, _)| marker == END_OF_IMAGE)
}

#[derive(Default)]
pub(super) struct Decoder {
    common: forebay_jpeg::Decoder,
    stripe: Vec<u8>,
}

impl Decoder {
    pub fn decode(
        &mut self,
        bytes: &[u8],
        size: Size,
        region: &Rect,
        out: &mut Converter,
    ) -> Result<(), ImageError> {
        let closed = is_closed(bytes);
        if closed && self.decode_common(bytes, 1, region, out).is_ok() {
            return Ok(());
        }
        contain_panic(|| {
            let padded = if closed { None } else { Some(self.pad(bytes, size)?) };
            let mut push = |y: usize, row: &[u8]| out.push(y, row, Layout::Rgb);
            self.decode_with_library(
                padded.as_deref().unwrap_or(bytes),
                closed,
                size,
                region,
                &mut push,
            )
        })
    }

    /// Decodes `region` of an image that is `reduction` times smaller than the file's, if the file
    /// is of a common kind.
    pub fn decode_common(
        &mut self,
        bytes: &[u8],
        reduction: usize,
        region: &Rect,
        out: &mut Converter,
    ) -> Result<(), Declined> {
        let Size { height, width } = region.size();
        let region = Region { left: region.columns.start, top: region.rows.start, width, height };
        let mut y = 0;
        self.common.decode_reduced(bytes, reduction, region, &mut |row| {
            out.push(y, row, Layout::Rgbx);
            y += 1;
        })
    }

    /// Gives a file with no closing marker bytes for the library to look ahead into. The image is
    /// whole only if no pixel depends on what those bytes are.
    fn pad(&mut self, bytes: &[u8], size: Size) -> Result<Vec<u8>, ImageError> {
        let mut headers = Segments(bytes).take_while(|(marker, _)| *marker != START_OF_SCAN);
        let restarts = headers.any(|(marker, body)| marker == RESTART_INTERVAL && body != [0, 0]);
        let (bytes, restart) = (bytes.strip_suffix(&[0xff]).unwrap_or(bytes), [0xff, 0xd0]);
        let mut decode = |filler: u8| {
            let padded =
                [bytes, &[filler; FILLER_BYTES], if restarts { &restart } else { &[] }].concat();
            let (all, mut hash) =
                (Rect { rows: 0..size.height, columns: 0..size.width }, DefaultHasher::new());
            let mut push = |_, row: &[u8]| hash.write(&row[..size.width * 3]);
            self.decode_with_library(&padded, false, size, &all, &mut push)?;
            Ok::<_, ImageError>((hash.finish(), padded))
        };
        match (decode(0), decode(0xb7)) {
            (Ok((first, padded)), Ok((second, _))) if first == second => Ok(padded),
            _ => Err(ImageError::truncated("jpeg")),
        }
    }

    fn decode_with_library(
        &mut self,
        bytes: &[u8],
        closed: bool,
        size: Size,
        region: &Rect,
        push: &mut dyn FnMut(usize, &[u8]),
    ) -> Result<(), ImageError> {
        // Strict mode would refuse irregularities that Pillow accepts. A file with no closing
        // marker is read to its last row in incremental mode, which refuses to make up missing
        // data.
        let options = DecoderOptions::default()
            .set_strict_mode(false)
            .set_max_width(size.width)
            .set_max_height(size.height);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
        decoder.set_incremental_mode(!closed);
        decoder.decode_headers().map_err(error)?;
        if decoder.dimensions() != Some((size.width, size.height)) {
            return Err(ImageError::unreadable("jpeg", "its frame headers disagree"));
        }
        let stride = size.width * 3;
        let stripe = reuse(&mut self.stripe, STRIPE_ROWS * stride);
        let mut scanlines = decoder.scanline_output();
        let (mut y, end) = (0, if closed { region.rows.end } else { size.height });
        while y < end {
            let ScanlineReadStatus::RowsProcessed { rows: rows @ 1.. } =
                scanlines.read_scanlines(stripe, stride).map_err(error)?
            else {
                return Err(ImageError::truncated("jpeg"));
            };
            for row in y.max(region.rows.start)..(y + rows).min(region.rows.end) {
                push(
                    row - region.rows.start,
                    &stripe[(row - y) * stride + region.columns.start * 3..],
                );
            }
            y += rows;
        }
        Ok(())
    }

    pub fn trim(&mut self) {
        self.common.trim(MAX_SCRATCH_BYTES);
        trim(&mut self.stripe);
    }
}

fn error(error: DecodeErrors) -> ImageError {
    let described = if error.is_recoverable_eof() {
        ImageError::truncated("jpeg")
    } else {
        ImageError::unreadable("jpeg", &error)
    };
    described.caused_by(error)
}
