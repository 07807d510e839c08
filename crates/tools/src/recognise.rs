//! Tells a data set's format from its files' names, or else from their content.

use std::collections::BTreeMap;

use forebay_formats::{COMPRESSED_EXTENSIONS, decompress_head, has_arrow_header, has_token_header};
use forebay_plan::{
    File, Result, Source,
    sources::{self, TokenOptions},
    strip_byte_order_mark,
};
use forebay_storage::{Allow, Filter, Storage};

/// Enough for a bzip2 or zstd block, which decompresses only as a whole.
const HEAD_BYTES: u64 = 1 << 20;
/// Enough for any format's signature.
const SIGNATURE_BYTES: u64 = 4096;
/// The rows that commands cut from token files that mark no documents.
const ROW_TOKENS: u64 = 1024;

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
    Text,
    Arrow,
    Tokens,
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
            Format::Text => Self::Text(Default::default()),
            Format::Arrow => Self::Arrow(Default::default()),
            Format::Tokens => Self::Tokens(Default::default()),
        }
    }
}

/// The source that reads `paths` in `format`, or in the format that they are recognised as.
pub(crate) async fn source(
    paths: &[String],
    format: Option<Format>,
    storage: &Storage,
) -> Result<Source> {
    let format = match format {
        Some(format) => format,
        None => recognise(paths, storage).await?,
    };
    let mut source = Source::new(paths.to_vec(), format.into());
    if format == Format::Tokens && !are_megatron_pairs(paths, storage).await {
        let rows = TokenOptions { dtype: None, length: Some(ROW_TOKENS) };
        source.format = sources::Format::Tokens(rows);
    }
    Ok(source)
}

/// Whether all that `read_tokens` finds at `paths` is pairs of .idx and .bin files.
async fn are_megatron_pairs(paths: &[String], storage: &Storage) -> bool {
    let source = Source::new(paths.to_vec(), Format::Tokens.into());
    let Ok(listing) = forebay_formats::list(storage, &source, &Allow::all()).await else {
        return false;
    };
    if !listing.files.chunks(2).all(|pair| pair[0].url.ends_with(".idx")) {
        return false;
    }
    let Some(first) = listing.files.first() else { return false };
    let head = storage.read(first, 0..first.size.min(SIGNATURE_BYTES)).await;
    head.is_ok_and(|head| has_token_header(&head))
}

/// The format that holds most of the bytes, so that a README or a table of labels does not count.
async fn recognise(paths: &[String], storage: &Storage) -> Result<Format> {
    let files = match storage.list(paths, &Allow::all(), &Filter::all()).await {
        Ok(files) => files,
        // A pair may be named by the prefix that its files share.
        Err(_) if are_megatron_pairs(paths, storage).await => return Ok(Format::Tokens),
        Err(error) => return Err(error),
    };
    // Notes beside shards can outweigh a very small data set.
    let without = |ends: &'static [&str]| {
        files.iter().filter(move |file| !ends.iter().any(|end| file.url.ends_with(end)))
    };
    match heaviest(without(&[".json", ".md"]), storage).await? {
        Format::Files | Format::Text => heaviest(without(&[".md"]), storage).await,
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
        Some((None, (_, file))) => by_file(file, storage).await,
        None => Ok(Format::Files),
    }
}

/// The format of a file whose name does not settle it: a .txt file may hold JSON, for one.
async fn by_file(file: &File, storage: &Storage) -> Result<Format> {
    if let Some(format) = by_content(&storage.read(file, 0..file.size.min(HEAD_BYTES)).await?) {
        return Ok(format);
    }
    let path = std::slice::from_ref(&file.url);
    Ok(match extension(&file.url).as_deref() {
        Some("txt" | "text") => Format::Text,
        Some("bin") if are_megatron_pairs(path, storage).await => Format::Tokens,
        _ => Format::Files,
    })
}

/// A file's extension in lowercase, before any for compression.
fn extension(url: &str) -> Option<String> {
    let name = url.rsplit('/').next()?.to_ascii_lowercase();
    let is_compression = |part: &&str| COMPRESSED_EXTENSIONS.contains(part);
    name.split_once('.')?.1.rsplit('.').find(|part| !is_compression(part)).map(str::to_owned)
}

fn by_name(url: &str) -> Option<Format> {
    Some(match extension(url)?.as_str() {
        "tfrecord" | "tfrecords" | "tfrec" => Format::Tfrecord,
        "tar" | "tgz" | "tzst" => Format::Webdataset,
        "parquet" | "parq" | "pq" | "pqt" => Format::Parquet,
        "arrow" | "arrows" | "feather" | "ipc" => Format::Arrow,
        "csv" | "tsv" | "tab" | "psv" => Format::Csv,
        "jsonl" | "ndjson" | "json" | "jl" | "jsonlines" => Format::Jsonl,
        "npy" | "npz" => Format::Numpy,
        "jpg" | "jpeg" | "jpe" | "jfif" | "png" | "apng" | "webp" | "gif" | "bmp" | "tif"
        | "tiff" | "ppm" | "pgm" => Format::ImageFolder,
        _ => return None,
    })
}

fn by_content(head: &[u8]) -> Option<Format> {
    let inner = decompress_head(head, SIGNATURE_BYTES);
    by_signature(head).or_else(|| by_signature(&inner))
}

fn by_signature(head: &[u8]) -> Option<Format> {
    let masked = |bytes| crc_fast::crc32_iscsi(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
    let text = strip_byte_order_mark(head).trim_ascii_start();
    let json = text.strip_prefix(b"[").unwrap_or(text).trim_ascii_start();
    let is_object =
        json.strip_prefix(b"{").is_some_and(|rest| rest.trim_ascii_start().starts_with(b"\""));
    Some(match head {
        _ if head.len() >= 12 && head[8..12] == masked(&head[..8]).to_le_bytes() => {
            Format::Tfrecord
        }
        [b'P', b'A', b'R', b'1', ..] => Format::Parquet,
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Format::Numpy,
        _ if has_arrow_header(head) => Format::Arrow,
        _ if has_token_header(head) => Format::Tokens,
        _ if head.get(257..262) == Some(b"ustar") => Format::Webdataset,
        _ if is_object => Format::Jsonl,
        _ => return None,
    })
}
