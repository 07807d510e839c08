//! The options of `forebay pack` that have a say in the shards.

use std::io::Write;

use forebay_plan::{Error, parse_bytes};
use serde::{Deserialize, Serialize};

/// A shard is held in memory and written in one request.
const MAX_SHARD_BYTES: u64 = 4 << 30;

/// What decides the bytes of the shards, besides the job.
#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Settings {
    /// The most that a shard holds, before compression
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = shard_size)]
    pub shard_size: u64,
    /// Compress each shard. It then has to be unpacked from its start, and shuffles less well
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "gzip")]
    pub(crate) compress: Option<Compression>,
    /// Shrink images whose longer side has more pixels than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) max_side: Option<u16>,
    /// The JPEG quality of shrunk photos
    #[arg(long, value_name = "N", default_value = "90", value_parser = clap::value_parser!(u8).range(1..=100))]
    pub(crate) quality: u8,
    /// An image field to shrink by nearest neighbour and without loss. May be repeated
    #[arg(long = "mask", value_name = "FIELD", requires = "max_side")]
    pub(crate) masks: Vec<String>,
    /// A numeric field to store as little-endian bytes, for decode_raw. May be repeated
    #[arg(long, value_name = "FIELD")]
    pub(crate) raw: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Compression {
    Gzip,
    Zstd,
}

impl Settings {
    /// Their form in a ledger's recipe, and on their way to workers.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("settings have only string keys")
    }

    /// Whether compressing takes far longer than encoding.
    pub fn is_slow_to_compress(&self) -> bool {
        matches!(self.compress, Some(Compression::Gzip))
    }

    /// The name of the shard with this number.
    pub fn shard_name(&self, number: u64) -> String {
        let suffix = match self.compress {
            None => "",
            Some(Compression::Gzip) => ".gz",
            Some(Compression::Zstd) => ".zst",
        };
        format!("part-{number:06}.tfrecord{suffix}")
    }

    /// The file that holds these framed records.
    pub fn compress(&self, records: Vec<u8>) -> Result<Vec<u8>, Error> {
        let compressed = match self.compress {
            None => return Ok(records),
            Some(Compression::Gzip) => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
                encoder.write_all(&records).and_then(|()| encoder.finish())
            }
            Some(Compression::Zstd) => {
                zstd::bulk::compress(&records, zstd::DEFAULT_COMPRESSION_LEVEL)
            }
        };
        compressed.map_err(|error| Error::internal(error.to_string()))
    }
}

fn shard_size(text: &str) -> Result<u64, String> {
    let bytes = Some(parse_bytes(text)?).filter(|bytes| (1024..=MAX_SHARD_BYTES).contains(bytes));
    bytes.ok_or_else(|| "a shard holds from 1KiB to 4GiB; write a size like 128MiB".into())
}
