//! Where in a shard its records start.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Small records share an offset, up to about this many bytes of them. A block is read with up to
/// as many bytes that it does not need.
const BYTES_PER_OFFSET: u64 = 1024;
/// Offsets are thinned out so that a data set has about this many in memory, but only a shard that
/// would have more by itself spreads them further apart than `MAX_BYTES_PER_OFFSET`.
const OFFSETS_IN_DATA_SET: u64 = 4 << 20;
const MAX_BYTES_PER_OFFSET: u64 = 16 << 10;
/// A packed shard is read front to back, and needs offsets only to be cut into slices.
const OFFSETS_IN_PACKED_SHARD: u64 = 256 << 10;

/// The offset of every `1 << shift`-th record, and then of the end of the last record.
///
/// A scan pushes them, and they stay in their small stored form until they are fitted for reading.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offsets {
    pub(super) shift: u8,
    records: u64,
    #[serde(skip)]
    pub(super) stored: Steps,
    /// Empty until the offsets are fitted.
    #[serde(skip)]
    pub(super) marks: Vec<u64>,
}

/// Rising numbers, as the varints of the steps between them.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Steps {
    pub bytes: Vec<u8>,
    len: u64,
    last: u64,
}

impl Steps {
    /// `None` if the steps add up to more than 64 bits hold.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (mut len, mut last) = (0, 0u64);
        for step in varints(bytes) {
            last = last.checked_add(step)?;
            len += 1;
        }
        Some(Self { bytes: bytes.to_vec(), len, last })
    }

    #[inline]
    fn push(&mut self, number: u64) {
        push_varint(&mut self.bytes, number - self.last);
        self.len += 1;
        self.last = number;
    }

    fn numbers(&self) -> impl Iterator<Item = u64> {
        let mut number = 0;
        varints(&self.bytes).map(move |step| {
            number += step;
            number
        })
    }
}

#[inline]
pub(crate) fn push_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

pub(crate) fn varints(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let value =
        |varint: &[u8]| varint.iter().rfold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
    bytes.split_inclusive(|byte| byte & 0x80 == 0).map(value)
}

/// How far apart offsets may be on average, in a data set of `bytes` bytes.
fn spacing(bytes: u64) -> u64 {
    (bytes / OFFSETS_IN_DATA_SET).clamp(BYTES_PER_OFFSET, MAX_BYTES_PER_OFFSET)
}

/// How many times every other one of `count` offsets into `bytes` bytes can be dropped, so that they
/// stay at most `spacing` apart on average.
fn halvings(mut count: u64, bytes: u64, spacing: u64) -> u8 {
    let mut halvings = 0;
    while count > 1 && bytes / count <= spacing / 2 {
        count = count.div_ceil(2);
        halvings += 1;
    }
    halvings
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
            self.stored.push(offset);
            if self.stored.len.is_multiple_of(1 << 20) {
                self.thin(offset);
            }
        }
        self.records += 1;
    }

    /// Notes where the last record ends.
    pub fn finish(&mut self, end: u64) {
        self.thin(end);
        self.stored.push(end);
    }

    /// Keeps only the offsets that a shard needs which has `bytes` bytes so far.
    fn thin(&mut self, bytes: u64) {
        let spacing = spacing(bytes).max(bytes / OFFSETS_IN_DATA_SET);
        let halvings = halvings(self.stored.len, bytes, spacing);
        if halvings > 0 {
            let all = std::mem::take(&mut self.stored);
            for offset in all.numbers().step_by(1 << halvings) {
                self.stored.push(offset);
            }
            self.shift += halvings;
        }
    }

    /// Readies a plain shard's offsets for reading. It keeps only those that a data set of `bytes`
    /// bytes needs, whose blocks grow with it.
    pub fn fit(&mut self, bytes: u64) {
        self.expand(spacing(bytes));
    }

    /// Readies a packed shard's offsets for reading. They decide where its slices end, so they do
    /// not depend on the rest of the data set.
    pub fn fit_packed(&mut self) {
        self.expand((self.stored.last / OFFSETS_IN_PACKED_SHARD).max(BYTES_PER_OFFSET));
    }

    fn expand(&mut self, spacing: u64) {
        let stored = std::mem::take(&mut self.stored);
        let Some(starts) = stored.len.checked_sub(1) else { return };
        let halvings = halvings(starts, stored.last, spacing);
        self.marks = Vec::with_capacity(starts.div_ceil(1 << halvings) as usize + 1);
        self.marks.extend(stored.numbers().take(starts as usize).step_by(1 << halvings));
        self.marks.push(stored.last);
        self.shift += halvings;
    }

    /// A range of bytes that holds `records`. It begins with [`Offsets::skipped`] earlier ones.
    pub fn span(&self, records: &Range<u64>) -> Option<Range<u64>> {
        let mark = |number: u64| self.marks.get(number as usize).copied();
        Some(mark(records.start >> self.shift)?..mark(records.end.div_ceil(1 << self.shift))?)
    }

    /// Where to end a slice that begins with record `first`, so that its span does not overlap the
    /// next one's. It is within both limits, unless the very next offset is past them.
    pub fn slice_end(&self, first: u64, max_records: u64, max_bytes: u64) -> u64 {
        let first_mark = first >> self.shift;
        let marks = self.marks.get(first_mark as usize..).unwrap_or_default();
        let within_bytes = marks.partition_point(|mark| mark - marks[0] <= max_bytes) as u64;
        let steps = within_bytes.saturating_sub(1).min(max_records >> self.shift).max(1);
        (first_mark + steps) << self.shift
    }

    /// How many records come before `first` in a span that was asked to begin with it.
    #[inline]
    pub fn skipped(&self, first: u64) -> u64 {
        first & ((1 << self.shift) - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scanned(records: u64, record_bytes: u64) -> Offsets {
        let mut offsets = Offsets::default();
        for record in 0..records {
            offsets.push(record * record_bytes);
        }
        offsets.finish(records * record_bytes);
        offsets
    }

    #[test]
    fn small_records_share_offsets() {
        let mut offsets = scanned(101, 500);
        offsets.fit(50_500);
        assert_eq!((offsets.span(&(33..101)), offsets.skipped(33)), (Some(16_000..50_500), 1));
        let mut offsets = scanned(101, 500);
        offsets.fit(1 << 40);
        assert_eq!((offsets.span(&(40..41)), offsets.skipped(40)), (Some(16_000..32_000), 8));
    }

    #[test]
    fn the_offsets_of_a_huge_shard_stay_small() {
        let (records, record_bytes) = (10_000_000, 25_000);
        let mut offsets = scanned(records, record_bytes);
        assert!(offsets.stored.bytes.len() < 16 << 20, "{}", offsets.stored.bytes.len());
        offsets.fit_packed();
        assert!(offsets.marks.len() as u64 <= 2 * OFFSETS_IN_PACKED_SHARD);
        assert_eq!(offsets.span(&(0..records)), Some(0..records * record_bytes));
    }
}
