//! Naming what a file is, when it is no image that can be decoded.

use crate::ImageError;

const CONVERT: &str = "convert it to jpeg or png, or decode it in a map";

/// The error for bytes of no format that is decoded.
#[cold]
pub(super) fn refusal(bytes: &[u8]) -> ImageError {
    if bytes.is_empty() {
        return ImageError::new("the image is empty (0 bytes)");
    }
    if let Some((kind, remedy)) = recognise(bytes) {
        return ImageError::new(format_args!("this is {kind}; {remedy}"));
    }
    let start = bytes[..bytes.len().min(12)].escape_ascii();
    ImageError::new(format_args!(
        "not a jpeg, png, webp, gif, bmp, tiff or ppm image: it starts with \"{start}\""
    ))
}

/// What the file is, and what to do about it.
fn recognise(bytes: &[u8]) -> Option<(&'static str, &'static str)> {
    let head = &bytes[..bytes.len().min(256)];
    let lowercase = head.to_ascii_lowercase();
    let holds = |word: &[u8]| lowercase.windows(word.len()).any(|window| window == word);
    let is_markup =
        head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii().starts_with(b"<");
    Some(match head {
        // The box that opens these files lists the brands that they conform to.
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => {
            if holds(b"avif") || holds(b"avis") {
                ("an AVIF image", CONVERT)
            } else if holds(b"heic") || holds(b"heix") || holds(b"mif1") {
                ("a HEIC image", CONVERT)
            } else {
                ("an MP4 or QuickTime video", "decode it in a map")
            }
        }
        [0xff, 0x0a, ..] | [0, 0, 0, 12, b'J', b'X', b'L', ..] => ("a JPEG XL image", CONVERT),
        [0xff, 0x4f, 0xff, 0x51, ..] | [0, 0, 0, 12, b'j', b'P', ..] => {
            ("a JPEG 2000 image", CONVERT)
        }
        [0x76, 0x2f, 0x31, 0x01, ..] => ("an OpenEXR image", "convert it to tiff"),
        _ if head.get(128..132) == Some(b"DICM") => ("a DICOM file", "decode it in a map"),
        _ if head.starts_with(b"%PDF-") => ("a PDF document", CONVERT),
        _ if head.starts_with(b"\x93NUMPY") => ("a NumPy array", "use read_numpy"),
        _ if head.starts_with(b"version https://git-lfs.") => {
            ("a Git LFS pointer", "fetch the image with git lfs pull")
        }
        _ if is_markup && (holds(b"<!doctype html") || holds(b"<html")) => {
            ("an HTML page, as a failed download leaves", "download the image again")
        }
        _ if is_markup && holds(b"<svg") => ("an SVG drawing", CONVERT),
        _ if is_markup && holds(b"<error>") => {
            ("a store's error in XML, as a failed download leaves", "download the image again")
        }
        _ => return None,
    })
}
