//! How the files of some formats begin, by which any format can tell that it was given another's.

pub(crate) const ARROW_MAGIC: &[u8] = b"ARROW1";
/// Comes before the length of each message, except in files from before Arrow 0.15.
pub(crate) const ARROW_CONTINUATION: [u8; 4] = [0xff; 4];

/// Whether `head` is the start of an Arrow file or stream.
pub fn has_arrow_header(head: &[u8]) -> bool {
    let is_schema = |bytes| {
        arrow_ipc::root_as_message(bytes).is_ok_and(|message| message.header_as_schema().is_some())
    };
    head.starts_with(ARROW_MAGIC)
        || (head.starts_with(&ARROW_CONTINUATION) && head.get(8..).is_some_and(is_schema))
}

#[inline]
pub(crate) fn tfrecord_checksum(bytes: &[u8]) -> [u8; 4] {
    crc_fast::crc32_iscsi(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The length of the payload, if `bytes` begin with a valid TFRecord header.
#[inline]
pub(crate) fn tfrecord_payload_len(bytes: &[u8]) -> Option<u64> {
    let (len, rest) = bytes.split_first_chunk::<8>()?;
    (*rest.first_chunk()? == tfrecord_checksum(len)).then(|| u64::from_le_bytes(*len))
}
