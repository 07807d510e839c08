//! Where a shard's records lie, and the stored form of that.
//!
//! Stored: `FBIX`, a version, the CRC32C of the rest, a JSON header, the format's own details, and
//! the steps between offsets as varints. The header and the details each follow their length. Other
//! numbers are little-endian and take 32 bits.

mod offsets;

use std::{any::Any, collections::BTreeMap, sync::OnceLock};

use bytes::Bytes;
use forebay_plan::{Error, ErrorOrigin, Result, Schema, Summary};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use self::offsets::Steps;
pub(crate) use self::offsets::{Offsets, push_varint, varints};
use crate::packing::Packing;

const MAGIC: &[u8; 4] = b"FBIX";
/// Raise this whenever the stored form or its meaning changes. It is part of every index's key.
pub(crate) const VERSION: u32 = 4;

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
    /// The fields that other shards may lack, such as the members of a struct.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub optional: Vec<String>,
    /// The fields of a table that can be read as JSON text, should the shards disagree on their form.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nested: Vec<String>,
    /// The units of fields that count time. All shards have to agree on them.
    pub units: BTreeMap<String, String>,
    /// What the user should know, each time that the shard is opened.
    pub warnings: Vec<String>,
    /// The size that a `.bin` file has to have, if the scan was of its `.idx` file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub described_bytes: Option<u64>,
    /// The tokens after the last whole row.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub tail_tokens: u64,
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

fn is_zero(number: &u64) -> bool {
    *number == 0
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
        out.extend(&self.offsets.stored.bytes);
        let checksum = crc_fast::crc32_iscsi(&out[12..]);
        out[8..12].copy_from_slice(&checksum.to_le_bytes());
        out.into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (mut index, details, steps) = Self::split(bytes).ok_or_else(unreadable)?;
        index.details = details.to_vec();
        index.offsets.stored = Steps::from_bytes(steps).ok_or_else(unreadable)?;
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
        // The lengths of Megatron's documents are used in their stored form.
        let growth = if self.described_bytes.is_some() { 2 } else { 8 };
        512 + 8 * self.offsets.marks.len()
            + growth * self.details.len()
            + 256 * self.schema.fields.len()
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
    fn the_stored_form_stays_and_any_damage_shows() {
        let bytes = include_bytes!("../fixtures/index-v4");
        assert_eq!(sample().encode(), bytes[..], "raise VERSION along with any change");
        let index = Index::decode(bytes).unwrap();
        assert_eq!((index.offsets, index.details), (sample().offsets, sample().details));
        assert!(Index::decode(include_bytes!("../fixtures/index-v2")).is_err());
        assert!(Index::decode(include_bytes!("../fixtures/index-v3")).is_err());
        for position in 0..bytes.len() {
            let mut damaged = bytes.to_vec();
            damaged[position] ^= 1;
            assert!(Index::decode(&damaged).is_err() && Index::decode(&bytes[..position]).is_err());
        }
    }
}
