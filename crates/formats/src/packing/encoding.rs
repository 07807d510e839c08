//! Reading a shard of text in another encoding as UTF-8.
//!
//! The offsets in stored indexes count the bytes that come out of here, so those may never change.

use std::io::{self, BufRead, ErrorKind, Read};

use encoding_rs::{Decoder, DecoderResult, UTF_8, UTF_16BE, UTF_16LE};
use forebay_plan::{Error, Result};
use serde::{Deserialize, Serialize};

/// The most input that is decoded at a time.
const CHUNK_BYTES: usize = 64 << 10;
/// Stands for what the encoding forbids, such as a lone surrogate. UTF-8 forbids this byte, so its
/// record is reported as bad, where the usual U+FFFD would change the data in silence.
const NOT_UTF8: u8 = 0xff;

/// How text is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Encoding(&'static encoding_rs::Encoding);

impl From<Encoding> for String {
    fn from(encoding: Encoding) -> Self {
        encoding.0.name().to_owned()
    }
}

impl TryFrom<String> for Encoding {
    type Error = Error;

    fn try_from(label: String) -> Result<Self> {
        Self::for_label(&label)
    }
}

impl Encoding {
    /// The encoding for a label of the Encoding Standard, which may be punctuated as in Python.
    pub fn for_label(label: &str) -> Result<Self> {
        let spellings = [label.to_owned(), label.replace('_', "-"), label.replace(['_', '-'], "")];
        let find =
            |label: &String| encoding_rs::Encoding::for_label_no_replacement(label.as_bytes());
        spellings.iter().find_map(find).map(Self).ok_or_else(|| {
            Error::pipeline(format!(
                "unknown encoding {label:?}; use a label of the Encoding Standard, such as utf-8, \
                 cp1252, latin1, shift_jis, gbk or euc-kr"
            ))
        })
    }

    /// What text that begins with `head` has to be decoded from, unless that is UTF-8. A byte-order
    /// mark comes first, then what is `named`. With neither, zero bytes in the first two
    /// characters show UTF-16.
    pub fn of_text(head: &[u8], named: Option<Self>) -> Result<Option<Self>> {
        let encoding = match (head, encoding_rs::Encoding::for_bom(head), named) {
            ([0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..], ..) => {
                return Err(Error::data("the text is UTF-32; save it as UTF-8"));
            }
            (_, Some((marked, _)), _) => marked,
            (_, _, Some(Self(named))) => named,
            ([1..=255, 0, 1..=255, 0, ..], ..) => UTF_16LE,
            ([0, 1..=255, 0, 1..=255, ..], ..) => UTF_16BE,
            _ => UTF_8,
        };
        Ok((encoding != UTF_8).then_some(Self(encoding)))
    }

    /// Reads `input` as UTF-8, with its byte-order mark if it has one. Input that ends within a
    /// character gives [`ErrorKind::UnexpectedEof`], as a compressed stream that is cut does.
    pub fn decoder<'a>(self, input: impl BufRead + Send + 'a) -> Box<dyn Read + Send + 'a> {
        Box::new(Utf8Reader {
            input,
            decoder: self.0.new_decoder_without_bom_handling(),
            decoded: io::Cursor::default(),
            has_ended: false,
            is_cut: false,
        })
    }
}

struct Utf8Reader<R> {
    input: R,
    decoder: Decoder,
    decoded: io::Cursor<Vec<u8>>,
    has_ended: bool,
    /// Whether the input ended within a character.
    is_cut: bool,
}

impl<R: BufRead> Utf8Reader<R> {
    /// Replaces `decoded` with the text of the next chunk of input.
    fn decode_chunk(&mut self) -> io::Result<()> {
        let available = self.input.fill_buf()?;
        let chunk = &available[..available.len().min(CHUNK_BYTES)];
        self.has_ended = chunk.is_empty();
        self.decoded.set_position(0);
        let output = self.decoded.get_mut();
        let room = self.decoder.max_utf8_buffer_length(chunk.len()).expect("a chunk is small");
        output.resize(room, 0);
        let (mut read, mut written) = (0, 0);
        loop {
            let (result, more_read, more_written) =
                self.decoder.decode_to_utf8_without_replacement(
                    &chunk[read..],
                    &mut output[written..],
                    self.has_ended,
                );
            read += more_read;
            written += more_written;
            match result {
                DecoderResult::InputEmpty => break,
                DecoderResult::Malformed(..) if self.has_ended => {
                    self.is_cut = true;
                    break;
                }
                DecoderResult::Malformed(..) => {
                    output[written] = NOT_UTF8;
                    written += 1;
                }
                DecoderResult::OutputFull => unreachable!("there is room for the worst case"),
            }
        }
        output.truncate(written);
        self.input.consume(read);
        Ok(())
    }
}

impl<R: BufRead> Read for Utf8Reader<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty() && !self.has_ended {
            self.decode_chunk()?;
        }
        if self.is_cut {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.decoded.read(out)
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufReader;

    use super::*;

    const HIGH_SURROGATE: u16 = 0xd83d;
    const UNITS: [u16; 6] = [0, 0x0a, 0xe9, 0xfeff, HIGH_SURROGATE, 0xde00];

    /// What the standard library makes of `units`.
    fn expected_text(units: &[u16]) -> Vec<u8> {
        // The decoder cannot know that the other half of a last surrogate was not cut off.
        let units = units.strip_suffix(&[HIGH_SURROGATE]).unwrap_or(units);
        let mut text = Vec::new();
        for decoded in char::decode_utf16(units.iter().copied()) {
            match decoded {
                Ok(c) => text.extend(c.to_string().bytes()),
                Err(_) => text.push(NOT_UTF8),
            }
        }
        text
    }

    #[test]
    fn every_short_text_decodes_alike_however_it_arrives_and_wherever_it_is_cut() {
        for number in 0..UNITS.len().pow(4) {
            let units = [0, 1, 2, 3].map(|n| UNITS[number / UNITS.len().pow(n) % UNITS.len()]);
            for (order, file) in [
                (Encoding(UTF_16LE), units.map(u16::to_le_bytes).concat()),
                (Encoding(UTF_16BE), units.map(u16::to_be_bytes).concat()),
            ] {
                for len in [7, 8] {
                    let whole_units = &units[..len / 2];
                    let is_cut = len % 2 == 1 || whole_units.ends_with(&[HIGH_SURROGATE]);
                    for chunk_len in 1..=len {
                        let input = BufReader::with_capacity(chunk_len, &file[..len]);
                        let mut text = Vec::new();
                        let outcome = order.decoder(input).read_to_end(&mut text);
                        assert_eq!(text, expected_text(whole_units), "{units:x?} by {chunk_len}");
                        assert_eq!(outcome.is_err(), is_cut, "{units:x?} by {chunk_len}");
                    }
                }
            }
        }
    }
}
