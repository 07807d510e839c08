//! `tf.train.Example`, for writing, editing and reading packed shards.

use std::collections::BTreeMap;

use prost::{Message, Oneof};

/// Encodes one record.
pub fn encode(features: impl IntoIterator<Item = (String, Values)>) -> Vec<u8> {
    let feature =
        features.into_iter().map(|(name, values)| (name, Feature { values: Some(values) }));
    let features = Some(Features { feature: feature.collect() });
    Example { features, feature_lists: Vec::new() }.encode_to_vec()
}

/// The values of one feature.
#[derive(Clone, PartialEq, Oneof)]
#[allow(missing_docs)]
pub enum Values {
    #[prost(message, tag = 1)]
    Bytes(BytesList),
    #[prost(message, tag = 2)]
    Float(FloatList),
    #[prost(message, tag = 3)]
    Int64(Int64List),
}

#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct BytesList {
    #[prost(bytes = "bytes", repeated, tag = 1)]
    pub value: Vec<bytes::Bytes>,
}

#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct FloatList {
    #[prost(float, repeated, tag = 1)]
    pub value: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
#[allow(missing_docs)]
pub struct Int64List {
    #[prost(int64, repeated, tag = 1)]
    pub value: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
struct Feature {
    #[prost(oneof = "Values", tags = "1, 2, 3")]
    values: Option<Values>,
}

#[derive(Clone, PartialEq, Message)]
struct Features {
    #[prost(btree_map = "string, message", tag = 1)]
    feature: BTreeMap<String, Feature>,
}

/// One record.
#[derive(Clone, PartialEq, Message)]
pub struct Example {
    #[prost(message, optional, tag = 1)]
    features: Option<Features>,
    /// The rest of a `SequenceExample`, which an edit has to keep.
    #[prost(bytes = "bytes", repeated, tag = 2)]
    feature_lists: Vec<bytes::Bytes>,
}

impl Example {
    /// The values of a feature.
    pub fn get(&self, name: &str) -> Option<&Values> {
        self.features.as_ref()?.feature.get(name)?.values.as_ref()
    }

    /// The features that have a kind, by name.
    pub fn features(&mut self) -> impl Iterator<Item = (&str, &mut Values)> {
        let all = self.features.iter_mut().flat_map(|features| &mut features.feature);
        all.filter_map(|(name, feature)| Some((name.as_str(), feature.values.as_mut()?)))
    }
}
