//! Encodes records as packed shards: TFRecord files of Examples, which a ledger describes.
//!
//! `forebay pack` drives an [`Encoder`] itself, or has workers each [write a shard](write_shard).

mod encode;
mod fields;
mod settings;
mod shard;
mod shrink;

pub use crate::{
    encode::Encoder,
    fields::common_schema,
    settings::Settings,
    shard::{Receipt, put_durably, write_shard},
};
