//! One block of records as it is stored: a packet, and then its CRC-32C.

use bytes::Bytes;
use forebay_columns::{
    Buffer, Table,
    packet::{Packet, unpack},
};
use serde::{Deserialize, Serialize};

/// The version of this format and of the sizes of blocks. It is part of every key.
pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct About {
    version: u32,
    /// The key and the block, so that an entry under the wrong name is never served.
    name: String,
    /// The block's bad records, in order. They have no row.
    holes: Vec<u32>,
}

pub(super) fn encode(name: &str, table: &Table, holes: &[u32]) -> Bytes {
    let about = About { version: VERSION, name: name.into(), holes: holes.into() };
    let packet = Packet::new(about, table);
    let mut bytes = Buffer::with_capacity(packet.len() + 4);
    for piece in packet.pieces() {
        bytes.extend_from_slice(piece);
    }
    let checksum = crc_fast::crc32_iscsi(&bytes);
    bytes.extend_from_slice(&checksum.to_le_bytes());
    bytes.freeze()
}

/// The table and the holes of a block of `records` records, unless the entry is damaged.
pub(super) fn decode(name: &str, records: usize, bytes: &Bytes) -> Option<(Table, Vec<u32>)> {
    let (packet, checksum) = bytes.split_last_chunk()?;
    if crc_fast::crc32_iscsi(packet) != u32::from_le_bytes(*checksum) {
        return None;
    }
    let (About { version, name: own, holes }, table) = unpack(bytes)?;
    let in_order = holes.is_sorted_by(|a, b| a < b) && holes.last() < Some(&(records as u32));
    let whole = in_order && table.rows + holes.len() == records;
    (version == VERSION && own == name && whole).then_some((table, holes))
}

#[cfg(test)]
mod tests {
    use forebay_columns::{Arrays, Column, Dense, Ragged, Shapes, Strings, Views};
    use forebay_plan::DType;

    use super::*;

    const FIXTURE: &[u8] = include_bytes!("../../fixtures/entry-v1");

    fn table() -> Table {
        let views = || Views::copy_of([&b"abc"[..], b""].into_iter());
        let mut table = Table::new(2);
        table.set("number", Dense::copy_of(&[1.5_f32, -2.0]));
        let text = Strings { dtype: DType::Str, views: views() };
        table.set("text", Column { nulls: Some(vec![false, true]), ..text.into() });
        let shapes = Shapes::Each(vec![vec![1, 3], vec![0, 3]]);
        table.set("array", Arrays { dtype: DType::U8, shapes, views: views() });
        let items = Box::new(Dense::copy_of(&[7_i64, 8, 9]).into());
        table.set("list", Ragged { offsets: vec![0, 1, 3], items });
        table
    }

    #[test]
    fn version_1_is_read_and_written_as_it_always_was() {
        assert_eq!(decode("key/0", 3, &FIXTURE.into()), Some((table(), vec![1])));
        assert_eq!(encode("key/0", &table(), &[1]), FIXTURE);
    }

    #[test]
    fn a_damaged_or_misplaced_entry_is_refused() {
        assert_eq!(decode("key/3", 3, &FIXTURE.into()), None);
        for at in 0..FIXTURE.len() {
            let mut damaged = FIXTURE.to_vec();
            damaged[at] ^= 1;
            let damaged = Bytes::from(damaged);
            assert_eq!(decode("key/0", 3, &damaged), None);
            assert_eq!(decode("key/0", 3, &FIXTURE[..at].into()), None);
            // Even without the checksum, every column that is read has its rows.
            if let Some((_, table)) = unpack::<About>(&damaged) {
                assert!(table.columns.iter().all(|(_, column)| column.rows() == table.rows));
            }
        }
    }
}
