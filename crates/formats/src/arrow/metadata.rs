//! Reading a piece of a file's metadata, of a bounded size.

use std::io::{Read, Seek, SeekFrom};

use forebay_plan::{Result, human_bytes};
use forebay_storage::{Cursor, from_io};

use super::damaged;

const MAX_METADATA_BYTES: u64 = 256 << 20;

/// The `len` bytes at `start`, or `None` if the file ends before they do.
pub fn read_at(cursor: &mut Cursor, start: u64, len: u64) -> Result<Option<Vec<u8>>> {
    if start.saturating_add(len) > cursor.size() {
        return Ok(None);
    } else if len > MAX_METADATA_BYTES {
        return Err(damaged(&format!(
            "it has metadata of over {}",
            human_bytes(MAX_METADATA_BYTES)
        )));
    }
    let mut bytes = vec![0; len as usize];
    cursor.seek(SeekFrom::Start(start)).map_err(from_io)?;
    cursor.read_exact(&mut bytes).map_err(from_io)?;
    Ok(Some(bytes))
}
