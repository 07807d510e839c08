//! The headers of a tar archive: v7, ustar, GNU and PAX.
//!
//! A block starts in the middle of an archive and has many small members, so this reads from any
//! header on and allocates nothing for a member.

use std::ops::Range;

use forebay_plan::{Error, Result};

use crate::input::Stream;

const BLOCK: usize = 512;
/// The largest long name or PAX header.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// An entry that stands for a file.
pub struct Member {
    /// Where its first header starts.
    pub start: u64,
    pub data: Range<u64>,
    /// False for a link or a sparse file, whose contents are not simply in `data`.
    pub regular: bool,
}

pub enum Step {
    Member(Member),
    /// The end, and whether zeros mark it.
    End {
        marked: bool,
    },
    /// The bytes end within an entry.
    Cut,
}

/// What extension headers have said about the entry to come.
#[derive(Default)]
struct Extensions {
    /// Where the first of them starts.
    start: Option<u64>,
    /// Whether one of them has set [`Tar::name`].
    named: bool,
    size: Option<u64>,
    sparse: bool,
}

#[derive(Default)]
pub struct Tar {
    /// The name of the latest member.
    pub name: Vec<u8>,
    extension: Vec<u8>,
    /// The end of the latest entry's data.
    data_end: u64,
}

/// Whether `bytes` begin with a header whose checksum holds.
pub fn is_header(bytes: &[u8]) -> bool {
    let Some(header) = bytes.first_chunk::<BLOCK>() else { return false };
    let sum = |value: fn(u8) -> i32| {
        let sum = |bytes: &[u8]| bytes.iter().map(|&byte| value(byte)).sum::<i32>();
        (sum(header) - sum(&header[148..156]) + 8 * 32) as u64
    };
    // Some old writers summed signed bytes.
    let stored = number(&header[148..156]);
    stored == Some(sum(i32::from)) || stored == Some(sum(|byte| (byte as i8).into()))
}

fn text(field: &[u8]) -> &[u8] {
    &field[..memchr::memchr(0, field).unwrap_or(field.len())]
}

/// Octal digits, or big-endian bytes after a set top bit.
fn number(field: &[u8]) -> Option<u64> {
    let push =
        |base: u64, number: u64, digit: u8| number.checked_mul(base)?.checked_add(digit.into());
    if let [0x80, bytes @ ..] = field {
        return bytes.iter().try_fold(0, |number, &byte| push(256, number, byte));
    }
    let digit = |c: u8| c.checked_sub(b'0').filter(|&digit| digit < 8);
    text(field).trim_ascii().iter().try_fold(0, |number, &c| push(8, number, digit(c)?))
}

/// The key and value that `records` of a PAX header begin with, and the rest.
fn pax_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = memchr::memchr(b' ', records)?;
    let (record, rest) =
        records.split_at_checked(str::from_utf8(&records[..space]).ok()?.parse().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = memchr::memchr(b'=', pair)?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

impl Tar {
    /// Moves to the data of the next member, past whatever is left of the one before.
    pub fn next(&mut self, input: &mut impl Stream) -> Result<Step> {
        let (mut header, mut marked) = ([0; BLOCK], false);
        let mut pending = Extensions::default();
        loop {
            if !input.skip(self.data_end - input.position())? {
                return Ok(Step::Cut);
            }
            input.skip(self.data_end.wrapping_neg() % BLOCK as u64)?;
            let (offset, count) = (input.position(), input.read(&mut header)?);
            self.data_end = input.position();
            let blank = header[..count].iter().all(|&byte| byte == 0);
            // Zeros end an archive, but another may have been joined on after them.
            marked |= blank && count > 0;
            if count < BLOCK {
                return Ok(if blank && pending.start.is_none() {
                    Step::End { marked }
                } else {
                    Step::Cut
                });
            } else if blank {
                continue;
            }
            let damaged = || {
                Error::data(match offset {
                    0 => "this is not a tar file, or its start is damaged; check the paths".into(),
                    _ => format!("the tar header at byte {offset} is damaged; copy the file again"),
                })
            };
            let own_size = number(&header[124..136]).filter(|_| is_header(&header));
            let (kind, own_size) = (header[156], own_size.ok_or_else(damaged)?);
            let is_extension = matches!(kind, b'L' | b'K' | b'x' | b'X' | b'g');
            let len = match kind {
                b'1'..=b'6' => 0,
                _ if is_extension => own_size,
                _ => pending.size.unwrap_or(own_size),
            };
            let data = self.data_end..self.data_end.checked_add(len).ok_or_else(damaged)?;
            self.data_end = data.end;
            if matches!(kind, b'L' | b'x' | b'X') {
                if len > MAX_EXTENSION_BYTES {
                    return Err(damaged());
                }
                self.extension.resize(len as usize, 0);
                if input.read(&mut self.extension)? < len as usize {
                    return Ok(Step::Cut);
                }
                pending.start.get_or_insert(offset);
                let mut rest = &self.extension[..];
                while rest.first().is_some_and(|&c| c != 0) {
                    let long_name = (&b"path"[..], text(rest), &[][..]);
                    let record = if kind == b'L' { Some(long_name) } else { pax_record(rest) };
                    let (key, value, after) = record.ok_or_else(damaged)?;
                    rest = after;
                    pending.sparse |= key.starts_with(b"GNU.sparse.");
                    if matches!(key, b"path" | b"GNU.sparse.name") {
                        pending.named = true;
                        value.clone_into(&mut self.name);
                    } else if key == b"size" {
                        let number = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
                        pending.size = Some(number.ok_or_else(damaged)?);
                    }
                }
            }
            if is_extension {
                continue;
            }
            if !pending.named {
                self.name.clear();
                if header[257..263] == *b"ustar\0" && header[345] != 0 {
                    self.name.extend(text(&header[345..500]));
                    self.name.push(b'/');
                }
                self.name.extend(text(&header[..100]));
            }
            let regular = matches!(kind, 0 | b'0' | b'7');
            if (regular || matches!(kind, b'1' | b'2' | b'S')) && !self.name.ends_with(b"/") {
                let (start, regular) =
                    (pending.start.unwrap_or(offset), regular && !pending.sparse);
                return Ok(Step::Member(Member { start, data, regular }));
            }
            pending = Extensions::default();
        }
    }
}
