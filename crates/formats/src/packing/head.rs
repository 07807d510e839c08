//! What the first bytes of a compressed file say about unpacking it.

use super::{Codec, MAX_DICTIONARY_BYTES, MAX_WINDOW_LOG, XZ_DECODER_BYTES};

const DEFLATE_DECODER_BYTES: u64 = 64 << 10;
const BZIP2_DECODER_BYTES: u64 = 4 << 20;
/// What `xz` and `zstd -19` write, for a header that does not tell.
const USUAL_WINDOW_BYTES: u64 = 8 << 20;

impl Codec {
    /// About the memory that the decoder takes, going by the file's first stream.
    pub fn decoder_bytes(self, head: &[u8]) -> u64 {
        match self {
            Self::Gzip | Self::Zlib => DEFLATE_DECODER_BYTES,
            Self::Bzip2 => BZIP2_DECODER_BYTES,
            Self::Zstd => zstd_window(head).unwrap_or(USUAL_WINDOW_BYTES).min(1 << MAX_WINDOW_LOG),
            Self::Xz => {
                let dictionary = xz_dictionary(head).unwrap_or(USUAL_WINDOW_BYTES);
                dictionary.min(MAX_DICTIONARY_BYTES) + XZ_DECODER_BYTES
            }
        }
    }
}

/// What the first frame of a zstd file says that it unpacks to.
pub(crate) fn zstd_content_size(head: &[u8]) -> Option<u64> {
    zstd::zstd_safe::get_frame_content_size(head).ok().flatten()
}

/// See RFC 8878, section 3.1.1.1.
fn zstd_window(head: &[u8]) -> Option<u64> {
    const SINGLE_SEGMENT: u8 = 0x20;
    let &[0x28, 0xb5, 0x2f, 0xfd, flags, descriptor, ..] = head else { return None };
    if flags & SINGLE_SEGMENT != 0 {
        return zstd_content_size(head);
    }
    let base = 1u64 << (10 + (descriptor >> 3));
    Some(base + base / 8 * u64::from(descriptor & 7))
}

/// The first block's header follows the stream's. It ends with the LZMA2 filter (its id, the length
/// 1 and the dictionary's size), then zeros for padding and a checksum.
fn xz_dictionary(head: &[u8]) -> Option<u64> {
    const STREAM_HEADER_BYTES: usize = 12;
    let block = head.get(STREAM_HEADER_BYTES..)?;
    let mut fields = block.get(..4 * usize::from(*block.first()?))?;
    while let [before @ .., 0] = fields {
        fields = before;
    }
    let &[.., 0x21, 1, size @ ..=40] = fields else { return None };
    Some(u64::from(2 | (size & 1)) << (size / 2 + 11))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn windows_are_read_from_headers() {
        for (level, dictionary) in [(0, 256 << 10), (1, 1 << 20), (4, 4 << 20)] {
            let mut file = Vec::new();
            liblzma::read::XzEncoder::new(&b"abc"[..], level).read_to_end(&mut file).unwrap();
            assert_eq!(xz_dictionary(&file), Some(dictionary));
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.window_log(24).unwrap();
        encoder.write_all(b"abc").unwrap();
        encoder.flush().unwrap();
        assert_eq!(zstd_window(&encoder.finish().unwrap()), Some(16 << 20));
        assert_eq!(zstd_window(&zstd::bulk::compress(&[7; 5000], 1).unwrap()), Some(5000));
    }
}
