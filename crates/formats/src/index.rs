//! Where a shard's records lie, and the stored form of that.
//!
//! Stored: `FBIX`, a version, the CRC32C of the rest, a JSON header, the format's own details, and
//! the steps between offsets as varints. The header and the details each follow their length. Other
//! numbers are little-endian and take 32 bits.

use std::{any::Any, collections::BTreeMap, ops::Range, sync::OnceLock};

use bytes::Bytes;
use forebay_plan::{Error, ErrorOrigin, Result, Schema, Summary};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::packing::Packing;

const MAGIC: &[u8; 4] = b"FBIX";
/// Raise this whenever a scan's result changes. It is part of every index's key.
pub(crate) const VERSION: u32 = 3;
/// Small records share an offset, up to about this many bytes of them. A block is read with up to
/// as many bytes that it does not need.
const BYTES_PER_OFFSET: u64 = 1024;
/// In memory, offsets are thinned out so that a data set has about this many at most, but they are
/// never spread further apart than `MAX_BYTES_PER_OFFSET`.
const OFFSETS_IN_DATA_SET: u64 = 4 << 20;
const MAX_BYTES_PER_OFFSET: u64 = 16 << 10;

/// What a scan learns about one shard.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub summary: Summary,
    /// Every field of this shard, whether it is selected or not.
    pub schema: Schema,
    /// The fields that hold no values here, and so take their type from other shards.
    pub untyped: Vec<String>,
    /// The fields of a text file with integers that float64 would round.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub long_integers: Vec<String>,
    /// The units of fields that count time. All shards have to agree on them.
    pub units: BTreeMap<String, String>,
    /// What the user should know, each time that the shard is opened.
    pub warnings: Vec<String>,
    pub packing: Packing,
    pub offsets: Offsets,
    /// Whatever else the format needs for reading.
    #[serde(skip)]
    pub details: Vec<u8>,
    #[serde(skip)]
    pub prepared: OnceLock<Result<Box<dyn Any + Send + Sync>>>,
    /// See [`Index::block_ends`].
    #[serde(skip)]
    pub block_ends: OnceLock<Vec<u64>>,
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
                self.thin(offset, Self::spacing(offset));
            }
        }
        self.records += 1;
    }

    /// Notes where the last record ends.
    pub fn finish(&mut self, end: u64) {
        self.thin(end, Self::spacing(end));
        self.marks.push(end);
    }

    /// Keeps only the offsets that a data set of `bytes` bytes needs. Its blocks grow with it.
    pub fn fit(&mut self, bytes: u64) {
        if let Some(end) = self.marks.pop() {
            self.thin(end, Self::spacing(bytes));
            self.marks.push(end);
            self.marks.shrink_to_fit();
        }
    }

    fn spacing(bytes: u64) -> u64 {
        (bytes / OFFSETS_IN_DATA_SET).clamp(BYTES_PER_OFFSET, MAX_BYTES_PER_OFFSET)
    }

    /// Drops every other offset for as long as they stay at most `spacing` bytes apart on average.
    fn thin(&mut self, end: u64, spacing: u64) {
        while self.marks.len() > 1 && end / self.marks.len() as u64 <= spacing / 2 {
            self.marks = self.marks.iter().copied().step_by(2).collect();
            self.shift += 1;
        }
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

fn unreadable() -> Error {
    Error::unavailable("an index is damaged, or comes from another release of Forebay")
        .with_origin(ErrorOrigin::Storage)
}

impl Index {
    /// Stores the format's details as JSON.
    pub fn with_details(self, details: &impl Serialize) -> Self {
        Self { details: serde_json::to_vec(details).expect("details have string keys"), ..self }
    }

    /// The details from [`Index::with_details`].
    pub fn details<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.details).map_err(|error| unreadable().caused_by(error))
    }

    /// What `prepare` gives, which is worked out for the first block and kept for the rest.
    pub fn prepared<T: Any + Send + Sync>(
        &self,
        prepare: impl FnOnce() -> Result<T>,
    ) -> Result<&T> {
        let prepared = self.prepared.get_or_init(|| Ok(Box::new(prepare()?)));
        prepared.as_ref().map_err(Error::clone)?.downcast_ref().ok_or_else(unreadable)
    }

    /// The record at which each imposed block ends.
    pub fn block_ends(&self) -> &[u64] {
        self.block_ends.get_or_init(|| {
            let (mut ends, mut end) = (Vec::with_capacity(self.summary.blocks.len()), 0);
            for records in &self.summary.blocks {
                end += records;
                ends.push(end);
            }
            ends
        })
    }

    pub fn encode(&self) -> Bytes {
        let header = serde_json::to_vec(self).expect("an index has only string keys");
        let mut out = [*MAGIC, VERSION.to_le_bytes(), [0; 4]].concat();
        for section in [&header, &self.details] {
            out.extend((section.len() as u32).to_le_bytes());
            out.extend(section);
        }
        let mut last = 0;
        for &mark in &self.offsets.marks {
            let mut step = mark - std::mem::replace(&mut last, mark);
            while step >= 0x80 {
                out.push(step as u8 | 0x80);
                step >>= 7;
            }
            out.push(step as u8);
        }
        let checksum = crc_fast::crc32_iscsi(&out[12..]);
        out[8..12].copy_from_slice(&checksum.to_le_bytes());
        out.into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (mut index, details, steps) = Self::split(bytes).ok_or_else(unreadable)?;
        index.details = details.to_vec();
        let mut mark = 0u64;
        for step in steps.split_inclusive(|byte| byte & 0x80 == 0) {
            let step = step.iter().rfold(0, |step, byte| step << 7 | u64::from(byte & 0x7f));
            mark = mark.checked_add(step).ok_or_else(unreadable)?;
            index.offsets.marks.push(mark);
        }
        Ok(index)
    }

    /// The index without its details and offsets, which a manifest does not need.
    pub fn decode_header(bytes: &[u8]) -> Result<Self> {
        Self::split(bytes).map(|parts| parts.0).ok_or_else(unreadable)
    }

    fn split(bytes: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        fn number(bytes: &[u8]) -> Option<(u32, &[u8])> {
            bytes.split_first_chunk().map(|(number, rest)| (u32::from_le_bytes(*number), rest))
        }
        let section =
            |bytes| number(bytes).and_then(|(len, rest)| rest.split_at_checked(len as usize));
        let (version, rest) = number(bytes.strip_prefix(MAGIC)?)?;
        let (checksum, rest) = number(rest)?;
        if version != VERSION || checksum != crc_fast::crc32_iscsi(rest) {
            return None;
        }
        let (header, rest) = section(rest)?;
        let (details, steps) = section(rest)?;
        let index: Self = serde_json::from_slice(header).ok()?;
        (index.offsets.shift < 32).then_some((index, details, steps))
    }

    /// About the memory that it takes, once its details are prepared.
    pub fn held_bytes(&self) -> usize {
        512 + 8 * (self.offsets.marks.len() + self.details.len()) + 256 * self.schema.fields.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Index {
        let mut offsets = Offsets::default();
        for record in 0..101 {
            offsets.push(record * 500);
        }
        offsets.finish(50_500);
        let summary = Summary { records: 101, bytes: 50_500, ..Summary::default() };
        Index { summary, offsets, details: b"details".into(), ..Index::default() }
    }

    #[test]
    fn small_records_share_offsets() {
        let mut offsets = sample().offsets;
        assert_eq!((offsets.span(&(33..101)), offsets.skipped(33)), (Some(16_000..50_500), 1));
        offsets.fit(1 << 40);
        assert_eq!((offsets.span(&(40..41)), offsets.skipped(40)), (Some(16_000..32_000), 8));
    }

    #[test]
    fn the_stored_form_stays_and_any_damage_shows() {
        let bytes = include_bytes!("../fixtures/index-v3");
        assert_eq!(sample().encode(), bytes[..], "raise VERSION along with any change");
        let index = Index::decode(bytes).unwrap();
        assert_eq!((index.offsets, index.details), (sample().offsets, sample().details));
        assert!(Index::decode(include_bytes!("../fixtures/index-v2")).is_err());
        for position in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[position] ^= 1;
            assert!(Index::decode(&damaged).is_err() && Index::decode(&bytes[..position]).is_err());
        }
    }
}
