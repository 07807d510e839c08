//! A table as one run of bytes, for Python processes and for files.
//!
//! A packet is the length of a JSON header as four little-endian bytes, the header, and then each
//! column's values. Values start at multiples of 16, so that NumPy can use them without a copy.
//! `forebay/_packet.py` reads and writes the same format.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Table,
    layout::{Layout, Source, put_together, take_apart},
};

const ALIGNMENT: usize = 16;
/// The bytes that give the header's length.
const PREFIX: usize = 4;

#[derive(Serialize, Deserialize)]
struct Header<'a, T> {
    about: T,
    rows: usize,
    columns: Vec<(Cow<'a, str>, Layout<'a>)>,
}

/// A packet that borrows its table's values.
pub struct Packet<'a> {
    /// With its length before it, and padding after it.
    header: Vec<u8>,
    /// With padding between columns. None is empty.
    values: Vec<&'a [u8]>,
    value_bytes: usize,
}

#[allow(clippy::len_without_is_empty, reason = "a packet always has a header")]
impl<'a> Packet<'a> {
    /// Packs `table`. The header also carries `about`, which must have a JSON form.
    pub fn new(about: impl Serialize, table: &'a Table) -> Self {
        let mut packet = Self { header: vec![0; PREFIX], values: Vec::new(), value_bytes: 0 };
        let mut columns = Vec::with_capacity(table.columns.len());
        for (name, column) in &table.columns {
            let padding = packet.value_bytes.next_multiple_of(ALIGNMENT) - packet.value_bytes;
            packet.push(&[0; ALIGNMENT][..padding]);
            let (layout, data) = take_apart(column);
            for run in data.runs() {
                packet.push(run);
            }
            columns.push((Cow::from(&**name), layout));
        }

        let header = Header { about, rows: table.rows, columns };
        serde_json::to_writer(&mut packet.header, &header).expect("a header has only string keys");
        packet.header.resize(packet.header.len().next_multiple_of(ALIGNMENT), b' ');
        let header_len = (packet.header.len() - PREFIX) as u32;
        packet.header[..PREFIX].copy_from_slice(&header_len.to_le_bytes());
        packet
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.header.len() + self.value_bytes
    }

    /// Its bytes, in order.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(&self.header[..]).chain(self.values.iter().copied())
    }

    fn push(&mut self, bytes: &'a [u8]) {
        if !bytes.is_empty() {
            self.values.push(bytes);
            self.value_bytes += bytes.len();
        }
    }
}

/// Reads the packet at the start of `bytes`, unless it is malformed. Long values are not copied.
pub fn unpack<T: DeserializeOwned>(bytes: &Bytes) -> Option<(T, Table)> {
    let mut cursor = PREFIX + u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    let header: Header<T> = serde_json::from_slice(bytes.get(PREFIX..cursor)?).ok()?;
    let mut table = Table::new(header.rows);
    for (name, layout) in header.columns {
        cursor = cursor.next_multiple_of(ALIGNMENT);
        let source = Source::Shared { bytes, cursor: &mut cursor };
        table.columns.push((name.into(), put_together(layout, header.rows, source)?));
    }
    Some((header.about, table))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::tests::every_form;

    fn pack(table: &Table) -> Bytes {
        let packet = Packet::new("note", table);
        let bytes = packet.pieces().collect::<Vec<_>>().concat();
        assert_eq!(bytes.len(), packet.len());
        bytes.into()
    }

    #[test]
    fn a_packet_gives_back_its_table() {
        for table in [every_form(), Table::new(5)] {
            assert_eq!(unpack(&pack(&table)), Some(("note".to_string(), table)));
        }
    }

    #[test]
    fn a_packet_that_is_cut_short_is_refused() {
        let bytes = pack(&every_form());
        for len in 0..bytes.len() {
            assert_eq!(unpack::<String>(&bytes.slice(..len)), None, "{len} bytes");
        }
    }
}
