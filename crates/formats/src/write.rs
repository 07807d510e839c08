//! Writing TFRecord shards.

use std::io::{self, Write};

use crate::tfrecord::checksum;

/// Appends one record with its framing.
pub fn record(out: &mut impl Write, payload: &[u8]) -> io::Result<()> {
    let len = (payload.len() as u64).to_le_bytes();
    [&len, &checksum(&len)[..], payload, &checksum(payload)]
        .into_iter()
        .try_for_each(|part| out.write_all(part))
}
