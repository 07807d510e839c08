//! Halves of surrogate pairs. Python's `json` writes them as `\ud83d`, and UTF-8 cannot hold them.

const ESCAPE_LEN: usize = 6;

/// The same JSON with U+FFFD for each lone surrogate, or `None` if it has none.
pub fn mend(json: &[u8]) -> Option<Vec<u8>> {
    let (mut mended, mut position) = (None, 0);
    while let Some(found) = json.get(position..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        position += found;
        position += match surrogate(json, position) {
            // The character after the backslash may be another.
            None => 2,
            Some(..0xdc00) if matches!(surrogate(json, position + ESCAPE_LEN), Some(0xdc00..)) => {
                2 * ESCAPE_LEN
            }
            Some(_) => {
                let copy: &mut Vec<u8> = mended.get_or_insert_with(|| json.to_vec());
                copy[position..][..ESCAPE_LEN].copy_from_slice(br"\ufffd");
                ESCAPE_LEN
            }
        };
    }
    mended
}

/// The code unit of the escape at `position`, if that is half a pair.
fn surrogate(json: &[u8], position: usize) -> Option<u16> {
    let escape @ [b'\\', b'u', b'd' | b'D', ..] = json.get(position..position + ESCAPE_LEN)? else {
        return None;
    };
    let unit = u16::from_str_radix(str::from_utf8(&escape[2..]).ok()?, 16).ok()?;
    (unit >= 0xd800).then_some(unit)
}
