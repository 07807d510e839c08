//! Single numbers in the first directory of a TIFF structure, which is also the form of EXIF.

use std::ops::Range;

fn number(tiff: &[u8], at: Range<usize>) -> Option<u32> {
    let bytes = tiff.get(at)?.iter();
    let append = |value: u32, byte: &u8| value << 8 | u32::from(*byte);
    Some(if tiff.starts_with(b"MM") { bytes.fold(0, append) } else { bytes.rev().fold(0, append) })
}

/// Where the value of `tag` lies in `tiff`, and that value.
pub(super) fn find(tiff: &[u8], tag: u16) -> Option<(Range<usize>, u32)> {
    let short = |at: usize| number(tiff, at..at + 2);
    // BigTIFF is laid out differently.
    short(2).filter(|&version| version != 43)?;
    let directory = number(tiff, 4..8)? as usize;
    let mut entries = (0..short(directory)? as usize).map(|index| directory + 2 + 12 * index);
    let entry = entries.find(|&entry| short(entry) == Some(tag.into()))?;
    // Types 4 and 9 have 32 bits. The usual type, 3, has 16.
    let value = entry + 8..entry + if matches!(short(entry + 2)?, 4 | 9) { 12 } else { 10 };
    Some((value.clone(), number(tiff, value)?))
}
