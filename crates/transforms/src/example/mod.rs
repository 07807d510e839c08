//! A parser of `tf.train.Example` that writes straight into columns.

mod builder;
mod feature;
mod infer;
mod keys;
mod orders;
mod parser;
mod sequence;
mod wire;

pub use self::infer::infer_features;
pub(crate) use self::{feature::Feature, parser::Parser, sequence::parse_list};

/// The field that holds a serialized Example.
pub(crate) const RECORD: &str = "record";
