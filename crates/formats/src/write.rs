//! Writing TFRecord shards.

use std::io::{self, Write};

use crate::magic::tfrecord_checksum;

/// Appends one record with its framing.
pub fn record(out: &mut impl Write, payload: &[u8]) -> io::Result<()> {
    let len = (payload.len() as u64).to_le_bytes();
    out.write_all(&len)?;
    out.write_all(&tfrecord_checksum(&len))?;
    out.write_all(payload)?;
    out.write_all(&tfrecord_checksum(payload))
}
