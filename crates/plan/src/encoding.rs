//! Decoding small text files, however an editor or a shell saved them.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// What [`decode_text`] made of a file.
#[derive(Debug, PartialEq, Eq)]
pub struct DecodedText<'a> {
    /// The text, with U+FFFD for whatever could not be decoded.
    pub text: Cow<'a, str>,
    /// Whether all of it could be decoded.
    pub is_valid: bool,
}

/// Decodes UTF-8, or the UTF-16 with a byte-order mark that Windows tools save. Leading byte-order
/// marks are dropped.
pub fn decode_text(bytes: &[u8]) -> DecodedText<'_> {
    let (encoding, mark_len) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    let (mark, mut body) = bytes.split_at(mark_len);
    // A tool that adds a mark to a file that has one leaves two.
    while !mark.is_empty() && body.starts_with(mark) {
        body = &body[mark_len..];
    }
    // A Unix tool that ends a UTF-16 file with a newline leaves half a code unit.
    if encoding != UTF_8 {
        body = &body[..body.len() / 2 * 2];
    }
    let (text, had_errors) = encoding.decode_without_bom_handling(body);
    DecodedText { text, is_valid: !had_errors }
}

/// A line or a value in UTF-8, without the byte-order mark that it may begin with.
#[inline]
pub fn strip_byte_order_mark(utf8: &[u8]) -> &[u8] {
    utf8.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(utf8)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let (text, marked) = ("é = 😀\r\n", "\u{feff}é = 😀\r\n");
        for file in [
            text.as_bytes().to_vec(),
            marked.as_bytes().to_vec(),
            format!("\u{feff}{marked}").into_bytes(),
            utf16(marked, u16::to_le_bytes),
            utf16(marked, u16::to_be_bytes),
            [utf16(marked, u16::to_le_bytes), vec![b'\n']].concat(),
        ] {
            assert_eq!(decode_text(&file), DecodedText { text: text.into(), is_valid: true });
        }
    }

    #[test]
    fn what_cannot_be_decoded_is_replaced_and_reported() {
        let (latin_1, lone_surrogate) = (b"a\xe9b", b"\xff\xfea\0\0\xd8b\0");
        for file in [&latin_1[..], lone_surrogate] {
            let expected = DecodedText { text: "a\u{fffd}b".into(), is_valid: false };
            assert_eq!(decode_text(file), expected);
        }
    }
}
