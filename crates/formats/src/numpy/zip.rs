//! The directory of a zip archive, as far as `.npz` files need it.

use std::{
    io::{Read, Seek, SeekFrom},
    ops::Range,
};

use forebay_plan::{Error, Result};
use forebay_storage::{Cursor, from_io};

const MAX_DIRECTORY_BYTES: u64 = 16 << 20;
/// The closing records, and the longest comment after them.
const MAX_TAIL_BYTES: u64 = (64 << 10) + 128;
/// Stands in for a number that is kept in the zip64 extension.
const ELSEWHERE: u64 = u32::MAX as u64;

pub struct Member {
    pub name: String,
    /// Where its bytes lie in the file.
    pub stored: Range<u64>,
    /// Its size once inflated.
    pub size: u64,
    pub checksum: u32,
    pub deflated: bool,
}

fn damaged() -> Error {
    Error::data("the archive is damaged or cut short; copy the file again")
}

fn number(bytes: &[u8], place: usize, len: usize) -> Result<u64> {
    let bytes = bytes.get(place..place + len).ok_or_else(damaged)?;
    Ok(bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn read(cursor: &mut Cursor, start: u64, len: u64) -> Result<Vec<u8>> {
    if start.checked_add(len).is_none_or(|end| end > cursor.size()) {
        return Err(damaged());
    }
    let mut bytes = vec![0; len as usize];
    cursor
        .seek(SeekFrom::Start(start))
        .and_then(|_| cursor.read_exact(&mut bytes))
        .map_err(from_io)?;
    Ok(bytes)
}

/// The members whose names end in `.npy`, without that ending.
pub fn arrays(cursor: &mut Cursor) -> Result<Vec<Member>> {
    let tail_len = cursor.size().min(MAX_TAIL_BYTES);
    let tail = read(cursor, cursor.size() - tail_len, tail_len)?;
    let end = memchr::memmem::rfind(&tail, b"PK\x05\x06").ok_or_else(damaged)?;
    let (mut len, mut start) = (number(&tail, end + 12, 4)?, number(&tail, end + 16, 4)?);
    if end >= 20 && tail[end - 20..].starts_with(b"PK\x06\x07") {
        let record = read(cursor, number(&tail, end - 12, 8)?, 56)?;
        (len, start) = (number(&record, 40, 8)?, number(&record, 48, 8)?);
    }
    if len > MAX_DIRECTORY_BYTES {
        return Err(Error::data("the archive's directory is over 16 MiB; save fewer arrays in it"));
    }
    let (directory, mut members) = (read(cursor, start, len)?, Vec::new());
    let mut entry = &directory[..];
    while !entry.is_empty() {
        let field = |place, len| number(entry, place, len);
        let name_end = 46 + field(28, 2)? as usize;
        let extra_end = name_end + field(30, 2)? as usize;
        let rest = entry.get(extra_end + field(32, 2)? as usize..);
        let rest = rest.filter(|_| entry.starts_with(b"PK\x01\x02")).ok_or_else(damaged)?;
        let mut numbers = [field(24, 4)?, field(20, 4)?, field(42, 4)?];
        let mut extra = &entry[name_end..extra_end];
        while let [a, b, c, d, data @ ..] = extra {
            let len = usize::from(u16::from_le_bytes([*c, *d])).min(data.len());
            if [*a, *b] == [1, 0] {
                for (place, wide) in numbers.iter_mut().filter(|n| **n == ELSEWHERE).enumerate() {
                    *wide = number(&data[..len], 8 * place, 8)?;
                }
            }
            extra = &data[len..];
        }
        let [size, stored_len, header] = numbers;
        let name = String::from_utf8_lossy(&entry[46..name_end]);
        if let Some(name) = name.strip_suffix(".npy").filter(|name| !name.starts_with("__MACOSX/"))
        {
            let (encrypted, method) = (field(8, 2)? & 1 == 1, field(10, 2)?);
            if encrypted || !matches!(method, 0 | 8) {
                let message =
                    "the archive is encrypted or oddly compressed; save it with numpy.savez";
                return Err(Error::data(message));
            }
            let local = read(cursor, header, 30)?;
            let start = header + 30 + number(&local, 26, 2)? + number(&local, 28, 2)?;
            let end = start.checked_add(stored_len).filter(|&end| end <= cursor.size());
            let sound = local.starts_with(b"PK\x03\x04") && (method == 8 || size == stored_len);
            members.push(Member {
                name: name.to_owned(),
                stored: start..end.filter(|_| sound).ok_or_else(damaged)?,
                size,
                checksum: field(16, 4)? as u32,
                deflated: method == 8,
            });
        }
        entry = rest;
    }
    Ok(members)
}
