//! Where a shard's records lie, and the stored form of that.
//!
//! Stored: `FBIX`, a version, the CRC32C of the rest, the length of a JSON header, the header, and
//! the offsets. Numbers are little-endian: 32 bits before the header and 64 after it.

use std::ops::Range;

use bytes::Bytes;
use forebay_plan::{Error, Result, Schema, Summary};
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 4] = b"FBIX";
/// Raise this whenever a scan's result changes. It is part of every index's key.
pub(crate) const VERSION: u32 = 1;
/// Small records share an offset, up to about this many bytes of them.
const BYTES_PER_OFFSET: u64 = 4096;

/// What a scan learns about one shard.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    pub summary: Summary,
    pub schema: Schema,
    pub offsets: Offsets,
}

/// The offset of every `1 << shift`-th record, and then of the end of the last record.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offsets {
    shift: u8,
    records: u64,
    #[serde(skip)]
    marks: Vec<u64>,
}

impl Offsets {
    /// The records pushed so far.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// Notes where the next record starts.
    #[inline]
    pub fn push(&mut self, offset: u64) {
        if self.skipped(self.records) == 0 {
            self.marks.push(offset);
            if self.marks.len().is_multiple_of(1 << 20) {
                self.thin(offset);
            }
        }
        self.records += 1;
    }

    /// Notes where the last record ends.
    pub fn finish(&mut self, end: u64) {
        self.thin(end);
        self.marks.push(end);
    }

    fn thin(&mut self, end: u64) {
        while self.marks.len() > 1 && 2 * (end / self.marks.len() as u64) <= BYTES_PER_OFFSET {
            self.marks = self.marks.iter().copied().step_by(2).collect();
            self.shift += 1;
        }
    }

    /// Bytes that hold `records`, after [`Offsets::skipped`] others.
    pub fn span(&self, records: &Range<u64>) -> Range<u64> {
        let last = records.end.div_ceil(1 << self.shift);
        self.marks[(records.start >> self.shift) as usize]..self.marks[last as usize]
    }

    /// How many records come before `first` in a span that was asked to begin with it.
    #[inline]
    pub fn skipped(&self, first: u64) -> u64 {
        first & ((1 << self.shift) - 1)
    }
}

impl Index {
    /// The index of a shard whose records follow one another and end at `end`.
    pub fn of_offsets(mut offsets: Offsets, end: u64, schema: Schema) -> Self {
        offsets.finish(end);
        let summary = Summary { records: offsets.records, bytes: end, ..Summary::default() };
        Self { summary, schema, offsets }
    }

    pub fn encode(&self) -> Bytes {
        let header = serde_json::to_vec(self).expect("an index has only string keys");
        let mut out = [*MAGIC, VERSION.to_le_bytes(), [0; 4]].concat();
        out.extend((header.len() as u32).to_le_bytes());
        out.extend(header);
        out.extend(self.offsets.marks.iter().flat_map(|mark| mark.to_le_bytes()));
        let checksum = crc_fast::crc32_iscsi(&out[12..]);
        out[8..12].copy_from_slice(&checksum.to_le_bytes());
        out.into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        Self::try_decode(bytes).ok_or_else(|| {
            Error::unavailable("an index is damaged, or comes from another release of Forebay")
        })
    }

    fn try_decode(bytes: &[u8]) -> Option<Self> {
        let (version, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
        let (checksum, rest) = rest.split_first_chunk()?;
        if u32::from_le_bytes(*version) != VERSION
            || u32::from_le_bytes(*checksum) != crc_fast::crc32_iscsi(rest)
        {
            return None;
        }
        let (len, rest) = rest.split_first_chunk()?;
        let (header, marks) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        let mut index: Self = serde_json::from_slice(header).ok()?;
        let offsets = &mut index.offsets;
        offsets.marks = marks.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let expected = offsets.records.div_ceil(1u64.checked_shl(offsets.shift.into())?);
        let sound = offsets.marks.is_sorted()
            && offsets.records == index.summary.records
            && (offsets.marks.len() as u64).checked_sub(1) == Some(expected);
        sound.then_some(index)
    }

    /// About the memory that it takes.
    pub fn held_bytes(&self) -> usize {
        256 + 8 * self.offsets.marks.len() + 128 * self.schema.fields.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_records_share_offsets_and_any_damage_shows() {
        let mut offsets = Offsets::default();
        (0..100).for_each(|record| offsets.push(record * 500));
        let index = Index::of_offsets(offsets, 50_000, Schema::default());
        assert_eq!(index.offsets.span(&(32..64)), 16_000..32_000);
        assert_eq!((index.offsets.span(&(97..99)), index.offsets.skipped(97)), (48_000..50_000, 1));
        let bytes = index.encode();
        assert_eq!(Index::decode(&bytes).unwrap(), index);
        for place in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[place] ^= 1;
            assert!(Index::decode(&damaged).is_err() && Index::decode(&bytes[..place]).is_err());
        }
    }
}
