//! Tells a data set's format from its files' names, or else from their content.

use std::collections::BTreeMap;

use forebay_formats::{COMPRESSED_EXTENSIONS, decompress_head};
use forebay_plan::{File, Result, sources, strip_byte_order_mark};
use forebay_storage::{Allow, Filter, Storage};

/// Enough for a bzip2 or zstd block, which decompresses only as a whole.
const HEAD_BYTES: u64 = 1 << 20;
/// Enough for any format's signature.
const SIGNATURE_BYTES: u64 = 4096;

/// How records are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Format {
    Tfrecord,
    Webdataset,
    Parquet,
    Csv,
    Jsonl,
    Numpy,
    ImageFolder,
    Files,
}

impl From<Format> for sources::Format {
    fn from(format: Format) -> Self {
        match format {
            Format::Tfrecord => Self::TfRecord(Default::default()),
            Format::Webdataset => Self::WebDataset(Default::default()),
            Format::Parquet => Self::Parquet(Default::default()),
            Format::Csv => Self::Csv(Default::default()),
            Format::Jsonl => Self::Jsonl(Default::default()),
            Format::Numpy => Self::Numpy(Default::default()),
            Format::ImageFolder => Self::ImageFolder(Default::default()),
            Format::Files => Self::Files(Default::default()),
        }
    }
}

/// The format that holds most of the bytes, so that a README or a table of labels does not count.
pub(crate) async fn recognise(paths: &[String], storage: &Storage) -> Result<Format> {
    let files = storage.list(paths, &Allow::all(), &Filter::all()).await?;
    // Notes beside shards can outweigh a very small data set.
    let without = |ends: &'static [&str]| {
        files.iter().filter(move |file| !ends.iter().any(|end| file.url.ends_with(end)))
    };
    match heaviest(without(&[".json", ".md"]), storage).await? {
        Format::Files => heaviest(without(&[".md"]), storage).await,
        format => Ok(format),
    }
}

async fn heaviest(files: impl Iterator<Item = &File>, storage: &Storage) -> Result<Format> {
    let mut groups = BTreeMap::<_, (u64, &File)>::new();
    for file in files {
        let (bytes, largest) = groups.entry(by_name(&file.url)).or_insert((0, file));
        *bytes += file.size;
        if file.size > largest.size {
            *largest = file;
        }
    }
    match groups.into_iter().max_by_key(|(_, (bytes, _))| *bytes) {
        Some((Some(format), _)) => Ok(format),
        Some((None, (_, file))) => {
            Ok(by_content(&storage.read(file, 0..file.size.min(HEAD_BYTES)).await?))
        }
        None => Ok(Format::Files),
    }
}

fn by_name(url: &str) -> Option<Format> {
    let name = url.rsplit('/').next()?.to_ascii_lowercase();
    let is_compression = |part: &&str| COMPRESSED_EXTENSIONS.contains(part);
    Some(match name.split_once('.')?.1.rsplit('.').find(|part| !is_compression(part))? {
        "tfrecord" | "tfrecords" | "tfrec" => Format::Tfrecord,
        "tar" | "tgz" | "tzst" => Format::Webdataset,
        "parquet" | "parq" | "pq" | "pqt" => Format::Parquet,
        "csv" | "tsv" | "tab" | "psv" => Format::Csv,
        "jsonl" | "ndjson" | "json" | "jl" | "jsonlines" => Format::Jsonl,
        "npy" | "npz" => Format::Numpy,
        "jpg" | "jpeg" | "jpe" | "jfif" | "png" | "apng" | "webp" | "gif" | "bmp" | "tif"
        | "tiff" => Format::ImageFolder,
        _ => return None,
    })
}

fn by_content(head: &[u8]) -> Format {
    let inner = decompress_head(head, SIGNATURE_BYTES);
    by_signature(head).or_else(|| by_signature(&inner)).unwrap_or(Format::Files)
}

fn by_signature(head: &[u8]) -> Option<Format> {
    let masked = |bytes| crc_fast::crc32_iscsi(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
    let text = strip_byte_order_mark(head).trim_ascii_start();
    Some(match head {
        _ if head.len() >= 12 && head[8..12] == masked(&head[..8]).to_le_bytes() => {
            Format::Tfrecord
        }
        [b'P', b'A', b'R', b'1', ..] => Format::Parquet,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Format::Numpy,
        _ if head.get(257..262) == Some(b"ustar") => Format::Webdataset,
        _ if text.starts_with(b"{\"") => Format::Jsonl,
        _ => return None,
    })
}
