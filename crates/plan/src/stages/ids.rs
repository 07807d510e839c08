//! The stages that turn strings or integers into int64 ids.

use serde::{Deserialize, Serialize};

use super::Declaration;
use crate::arguments::arguments;

arguments! {
    /// Replaces each value with its bucket, as TensorFlow's `to_hash_bucket_fast` does.
    pub struct Hash {
        /// The field.
        field: String,
        /// How many buckets there are.
        buckets: u64,
    }
}

impl Declaration for Hash {}

/// The values that have ids, in the order of those.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a path, a list of strings or a list of integers")]
pub enum Vocabulary {
    /// The path of a text file with one on each line.
    File(String),
    /// Strings.
    Words(Vec<String>),
    /// Integers.
    Numbers(Vec<i64>),
}

arguments! {
    /// Replaces each value with its position in a vocabulary.
    pub struct Lookup {
        /// The field.
        field: String,
        /// The known values.
        vocabulary: Vocabulary,
        /// The id of any other value. With `None`, that makes a bad record.
        default: Option<i64> = None,
    }
}

impl Declaration for Lookup {
    fn asset(&self) -> Option<(&'static str, &str)> {
        match &self.vocabulary {
            Vocabulary::File(path) => Some(("vocabulary", path)),
            Vocabulary::Words(_) | Vocabulary::Numbers(_) => None,
        }
    }
}
