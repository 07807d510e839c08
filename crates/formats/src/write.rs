//! Writing TFRecord shards.

use std::io::{self, Write};

use crate::tfrecord::checksum;

/// Appends one record with its framing.
pub fn record(out: &mut impl Write, payload: &[u8]) -> io::Result<()> {
    let len = (payload.len() as u64).to_le_bytes();
    out.write_all(&len)?;
    out.write_all(&checksum(&len))?;
    out.write_all(payload)?;
    out.write_all(&checksum(payload))
}
