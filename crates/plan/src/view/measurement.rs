//! What measuring found out about one chunk's records, and its stored form.
//!
//! That is a line of JSON, the values in little-endian, and a checksum of both.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Bitmap;
use crate::draws::{derive, derive_from_bytes};

/// The version of the stored form. It is part of every key, so no other is ever read.
pub(super) const VERSION: u32 = 1;

/// Stands for the hash or the class of a bad record.
pub const NO_VALUE: u16 = u16::MAX;
/// The hashes that values have.
pub const HASHES: u16 = NO_VALUE;
/// The most values that `balance` takes.
pub const MAX_CLASSES: usize = 32_768;

/// The hash of a value, as text, in a split with this seed.
pub fn hash_value(seed: u64, text: &[u8]) -> u16 {
    (derive(derive_from_bytes(seed, text), text.len() as u64) % u64::from(HASHES)) as u16
}

/// One value for each record of a chunk.
#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    /// Whether it is kept.
    Kept(Bitmap),
    /// Its [`hash_value`].
    Hashes(Vec<u16>),
    /// Its class, as an index into the chunk's own list of names.
    Classes(Vec<String>, Vec<u16>),
    /// Its length.
    Lengths(Vec<f32>),
    /// Its tokens, after the names of the lists that are not as long in every record.
    Tokens(Vec<String>, Vec<u32>),
}

/// The records that could not be measured, and that `skip_errors` passed over.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BadRecords {
    /// How many there were.
    pub count: u64,
    /// The first one's error.
    pub first: Option<String>,
}

impl BadRecords {
    /// Takes in later ones.
    pub fn add(&mut self, later: Self) {
        self.count += later.count;
        self.first = self.first.take().or(later.first);
    }
}

/// What measuring found out about one chunk's records.
#[derive(Clone, Debug, PartialEq)]
pub struct Measurement {
    /// A value for each.
    pub values: Values,
    /// Those that were bad.
    pub bad: BadRecords,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    kind: Kind,
    records: u64,
    bad: BadRecords,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Kept,
    Hashes,
    Classes(Vec<String>),
    Lengths,
    Tokens(Vec<String>),
}

impl Measurement {
    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        let of_u16 = |values: &[u16]| values.iter().flat_map(|own| own.to_le_bytes()).collect();
        let (kind, records, body): (_, _, Vec<u8>) = match &self.values {
            Values::Kept(kept) => (
                Kind::Kept,
                kept.len(),
                kept.words().iter().flat_map(|own| own.to_le_bytes()).collect(),
            ),
            Values::Hashes(hashes) => (Kind::Hashes, hashes.len() as u64, of_u16(hashes)),
            Values::Classes(names, classes) => {
                (Kind::Classes(names.clone()), classes.len() as u64, of_u16(classes))
            }
            Values::Lengths(lengths) => {
                let body = lengths.iter().flat_map(|own| own.to_le_bytes()).collect();
                (Kind::Lengths, lengths.len() as u64, body)
            }
            Values::Tokens(unequal, counts) => {
                let body = counts.iter().flat_map(|own| own.to_le_bytes()).collect();
                (Kind::Tokens(unequal.clone()), counts.len() as u64, body)
            }
        };
        let header = Header { version: VERSION, kind, records, bad: self.bad.clone() };
        let mut bytes = serde_json::to_vec(&header).expect("a header has only string keys");
        bytes.push(b'\n');
        bytes.extend(body);
        bytes.extend(checksum(&bytes).to_le_bytes());
        bytes
    }

    /// A stored measurement of this many records, with its checksum, unless it is damaged.
    pub fn decode(bytes: &[u8], records: u64) -> Option<(Self, u64)> {
        let (contents, stored) = bytes.split_last_chunk()?;
        let sum = Some(checksum(contents)).filter(|sum| sum.to_le_bytes() == *stored)?;
        let header_len = contents.iter().position(|&byte| byte == b'\n')?;
        let header: Header = serde_json::from_slice(&contents[..header_len]).ok()?;
        if (header.version, header.records) != (VERSION, records) {
            return None;
        }
        let body = &contents[header_len + 1..];
        let values = match header.kind {
            Kind::Kept => {
                let words = numbers(body, records.div_ceil(64), u64::from_le_bytes)?;
                Values::Kept(Bitmap::of_words(words, records))
            }
            Kind::Hashes => Values::Hashes(numbers(body, records, u16::from_le_bytes)?),
            Kind::Classes(names) => {
                let classes = numbers(body, records, u16::from_le_bytes)?;
                let is_named = |&class: &u16| class == NO_VALUE || usize::from(class) < names.len();
                classes.iter().all(is_named).then_some(Values::Classes(names, classes))?
            }
            Kind::Lengths => Values::Lengths(numbers(body, records, f32::from_le_bytes)?),
            Kind::Tokens(unequal) => {
                Values::Tokens(unequal, numbers(body, records, u32::from_le_bytes)?)
            }
        };
        Some((Self { values, bad: header.bad }, sum))
    }
}

fn numbers<const N: usize, T>(body: &[u8], count: u64, read: fn([u8; N]) -> T) -> Option<Vec<T>> {
    let (numbers, rest) = body.as_chunks();
    (numbers.len() as u64 == count && rest.is_empty())
        .then(|| numbers.iter().copied().map(read).collect())
}

fn checksum(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*Sha256::digest(bytes).first_chunk().expect("a hash has 32 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn examples() -> [Measurement; 5] {
        let bad = BadRecords { count: 1, first: Some("a, record 1:\nbad".into()) };
        [
            Values::Kept([true, false, true].into_iter().collect()),
            Values::Hashes(vec![hash_value(7, b"a"), NO_VALUE, hash_value(7, b"b")]),
            Values::Classes(vec!["cat".into(), "dog".into()], vec![1, NO_VALUE, 0]),
            Values::Lengths(vec![3.0, 0.0, 1.5]),
            Values::Tokens(vec!["tags".into()], vec![70_000, 0, 3]),
        ]
        .map(|values| Measurement { values, bad: bad.clone() })
    }

    #[test]
    fn version_1_is_as_it_was_stored() {
        let stored = examples().map(|measurement| measurement.encode()).concat();
        assert_eq!(stored, include_bytes!("../../fixtures/measurements-v1"));
    }

    #[test]
    fn only_a_whole_measurement_of_the_right_length_is_read() {
        for measurement in examples() {
            let bytes = measurement.encode();
            assert_eq!(Measurement::decode(&bytes, 3).unwrap().0, measurement);
            assert_eq!(Measurement::decode(&bytes, 4), None);
            for index in 0..bytes.len() {
                let mut damaged = bytes.clone();
                damaged[index] ^= 1;
                assert_eq!(Measurement::decode(&damaged, 3), None);
                assert_eq!(Measurement::decode(&bytes[..index], 3), None);
            }
        }
    }
}
