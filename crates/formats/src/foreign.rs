//! Naming what a file is, when it is not what its source expects.

use forebay_plan::{Error, Result, strip_byte_order_mark};

use crate::{
    magic::{has_arrow_header, tfrecord_payload_len},
    numpy::header::MAGIC as NUMPY_MAGIC,
};

/// Fails for what stands in place of data that never arrived.
pub(crate) fn check_is_data(head: &[u8]) -> Result<()> {
    check_not_pointer(head)?;
    match failed_download(head) {
        Some(kind) => Err(Error::data(format!(
            "this is {kind}, as a failed download leaves; check its URL and download it again"
        ))),
        None => Ok(()),
    }
}

/// Fails if `head` begins the stand-in that a clone without Git LFS has for each large file.
pub(crate) fn check_not_pointer(head: &[u8]) -> Result<()> {
    if head.starts_with(b"version https://git-lfs.") {
        return Err(Error::data("this is a Git LFS pointer; fetch the data with git lfs pull"));
    }
    Ok(())
}

/// What the file is, if it is what a server sends in place of the one that was asked for.
pub(crate) fn failed_download(head: &[u8]) -> Option<&'static str> {
    let head = strip_byte_order_mark(head).trim_ascii_start();
    let start = head[..head.len().min(128)].to_ascii_lowercase();
    if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") {
        Some("an HTML page")
    } else if start.starts_with(b"<?xml") && memchr::memmem::find(&start, b"<error>").is_some() {
        Some("a store's error in XML")
    } else {
        None
    }
}

/// Fails if `head` begins a file of a known binary format. The caller has ruled out its own.
pub(crate) fn check_no_other_format(head: &[u8]) -> Result<()> {
    let refusal = match head {
        [b'P', b'A', b'R', b'1', 0x15, ..] => "a Parquet file; use read_parquet",
        _ if has_arrow_header(head) => "an Arrow file; use read_arrow",
        _ if head.starts_with(NUMPY_MAGIC) => "a NumPy array; use read_numpy",
        _ if tfrecord_payload_len(head).is_some() => "a TFRecord file; use read_tfrecord",
        _ if matches!(
            head.get(257..265),
            Some([b'u', b's', b't', b'a', b'r', 0, ..] | b"ustar  \0")
        ) =>
        {
            "a tar archive; use read_webdataset, or unpack it"
        }
        [b'P', b'K', 3, 4, ..] => "a zip archive or a spreadsheet; unpack or export it",
        [b'7', b'z', 0xbc, 0xaf, ..] => "a 7z archive; unpack it",
        [b'R', b'a', b'r', b'!', 0x1a, ..] => "a RAR archive; unpack it",
        [0xd0, 0xcf, 0x11, 0xe0, ..] => "an Excel or Office file; export it as CSV",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file; convert it, or use from_dataset",
        [b'O', b'b', b'j', 1, ..] => "an Avro file; convert it to Parquet",
        _ if head.starts_with(b"SQLite format 3\0") => "a SQLite database; export its table",
        [0xff, 0xd8, 0xff, ..] | [0x89, b'P', b'N', b'G', ..] => "an image; use read_image_folder",
        _ => return Ok(()),
    };
    Err(Error::data(format!("this is {refusal}")))
}
