//! The file formats that hold records.
//!
//! Opening a source is [`check`], [`list`] and [`manifest`], which [`scan`]s each shard once for
//! its index. A [`Dataset`] then reads blocks, whole or as [`Slices`].
//!
//! To add a format, implement `Format` in a new file and name it in `registry::format_of`.

mod arrow;
mod builder;
mod csv;
mod dataset;
mod files;
mod folder;
mod foreign;
mod format;
mod index;
mod index_cache;
mod input;
mod jsonl;
mod leaves;
mod lines;
mod lister;
mod magic;
mod merge;
#[cfg(test)]
mod mutation;
mod number;
mod numpy;
mod open;
mod packed;
mod packing;
mod parquet;
mod partitions;
mod progress;
mod registry;
mod rows;
mod scanner;
mod selection;
mod slices;
mod store;
#[cfg(test)]
mod testing;
mod text;
mod tfrecord;
mod tokens;
mod webdataset;

pub mod example;
pub mod write;

pub use dataset::Dataset;
pub use format::{COMPRESSED_EXTENSIONS, MAX_BLOCK_BYTES, MAX_RECORD_BYTES};
pub use lister::folder_url;
pub use magic::has_arrow_header;
pub use open::{
    Listing, ShardCheck, check, index_key, index_keys, list, list_with_times, manifest, max_scans,
    scan, scan_counting,
};
pub use packed::ledger;
pub use packing::decompress_head;
pub use partitions::has_hive_folders;
pub use progress::{ScanCounts, ScanProgress};
pub use rows::Rows;
pub use scanner::{LocalScanner, Scanner, is_long_scan};
pub use slices::{Slice, Slices};
pub use store::{IndexSource, IndexStore, default_spill_folder};
pub use tokens::has_token_header;
