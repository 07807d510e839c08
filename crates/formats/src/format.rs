//! What a format has to provide, and the list of formats.

use std::{ops::Range, sync::Arc};

use forebay_columns::Buffer;
use forebay_plan::{Error, Field, File, Manifest, Result, Schema, Source, human_bytes, sources};
use forebay_storage::Cursor;

use crate::{Rows, index::Index, merge::Rules};

/// The largest record.
pub const MAX_RECORD_BYTES: u64 = 1 << 30;
/// The most that a compressed shard or a row group may decompress to.
pub const MAX_BLOCK_BYTES: u64 = 16 << 30;

/// What reads a source's files.
pub(crate) fn of(source: &Source) -> Result<Box<dyn Format>> {
    Ok(match &source.format {
        sources::Format::Csv(options) => {
            crate::csv::new(options).map_err(|error| error.context(source.format.kind()))?
        }
        sources::Format::Files(_) => crate::files::plain(),
        sources::Format::ImageFolder(_) => crate::files::images(&source.paths),
        sources::Format::Jsonl(options) => crate::jsonl::new(options),
        sources::Format::Numpy(options) => crate::numpy::new(options),
        sources::Format::Parquet(options) => crate::parquet::new(options),
        sources::Format::TfRecord(_) => crate::tfrecord::new(),
        sources::Format::WebDataset(_) => crate::webdataset::new(),
        sources::Format::Arrays(_) => {
            return Err(Error::pipeline(
                "from_arrays has no files, so only the trainer's own process can read it",
            ));
        }
    })
}

/// One kind of file. It does no IO of its own, apart from reading the cursor in a scan.
pub(crate) trait Format: Send + Sync {
    /// The schema, if it does not depend on the data.
    fn schema(&self) -> Option<Schema> {
        None
    }

    /// Whether a file of this name, found in a folder, is a shard.
    fn wanted(&self) -> fn(&str) -> bool;

    /// Finds the records and fields of one shard.
    fn scan(&self, cursor: Cursor, options: Options) -> Result<Index>;

    /// How the shards' fields make one schema.
    fn rules(&self) -> Rules<'_> {
        Rules::default()
    }

    /// Whether subfolders are classes.
    fn has_classes(&self) -> bool {
        false
    }

    /// Adds what only the whole listing tells.
    fn complete(&self, _manifest: &mut Manifest, _subfolders: Vec<String>) {}

    /// Adds the byte ranges that hold a block. In a compressed file they count decompressed bytes.
    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        let span = wanted.index.offsets.span(&wanted.records);
        ranges.push(span.ok_or_else(|| wanted.mismatch(wanted.records.start))?);
        Ok(())
    }

    /// Makes a block's rows from the bytes of those ranges.
    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows>;
}

/// What a scan takes from a pipeline's stages.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// Whether to keep the readable start of a cut file.
    pub truncated: bool,
}

impl Options {
    pub fn new(source: &Source) -> Self {
        Self { truncated: source.accepts_truncated() }
    }

    /// Fails for a file that ends inside `record`, unless the pipeline accepts that.
    pub fn accept_cut(self, record: u64) -> Result<()> {
        if self.truncated {
            return Ok(());
        }
        Err(Error::data(
            "the file is cut short; copy it again, or keep its readable start with \
             skip_errors(truncated=True)",
        )
        .at_record(record))
    }
}

/// Fails if `head` begins the stand-in that a clone without Git LFS has for each large file.
pub(crate) fn check_not_pointer(head: &[u8]) -> Result<()> {
    if head.starts_with(b"version https://git-lfs.") {
        return Err(Error::data("this is a Git LFS pointer; fetch the data with git lfs pull"));
    }
    Ok(())
}

/// A field to read.
pub(crate) struct Selected {
    pub name: Arc<str>,
    pub field: Field,
}

/// A block to read. It is not empty.
pub(crate) struct Wanted<'a> {
    pub manifest: &'a Manifest,
    pub file: &'a File,
    pub index: &'a Index,
    pub records: Range<u64>,
    /// In schema order, and the same for every block that is read with this index.
    pub fields: &'a [Selected],
    /// The most bad records that the pipeline skips.
    pub skip_limit: u64,
}

impl Wanted<'_> {
    pub fn rows(&self) -> usize {
        (self.records.end - self.records.start) as usize
    }

    /// The records at the start of the default range that come before the block.
    pub fn skipped(&self) -> u64 {
        self.index.offsets.skipped(self.records.start)
    }

    /// The error for bytes that are not what the scan saw.
    pub fn mismatch(&self, record: u64) -> Error {
        Error::data("the file no longer matches its index; if it was rewritten, touch it")
            .in_file(&self.file.url)
            .at_record(record)
    }
}

pub(crate) fn check_record_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_RECORD_BYTES {
        return Ok(());
    }
    let (bytes, limit) = (human_bytes(bytes), human_bytes(MAX_RECORD_BYTES));
    Err(Error::data(format!("the record takes {bytes}, over the limit of {limit}")))
}

/// Checks the decompressed size of `what`, which can only be read whole.
pub(crate) fn check_block_size(what: &str, bytes: u64) -> Result<()> {
    if bytes <= MAX_BLOCK_BYTES {
        return Ok(());
    }
    let limit = human_bytes(MAX_BLOCK_BYTES);
    Err(Error::data(format!("{what} decompresses to over {limit}; write smaller ones")))
}

/// Whether `name` has one of these lowercase extensions, in any case and before any for compression.
pub(crate) fn has_extension(name: &str, extensions: &[&str]) -> bool {
    const COMPRESSED: [&str; 8] = ["gz", "gzip", "zst", "zstd", "zz", "zlib", "bz2", "xz"];
    let among = |all: &[&str], one: &str| all.iter().any(|known| known.eq_ignore_ascii_case(one));
    let Some((stem, last)) = name.rsplit_once('.') else { return false };
    among(extensions, last) || (among(&COMPRESSED, last) && has_extension(stem, extensions))
}

/// Whether Hadoop or Beam would name a shard so, with no extension: `part-00000`, `a-001-of-128`.
pub(crate) fn is_bare_shard(name: &str) -> bool {
    let stem = name.strip_suffix(".gz").unwrap_or(name);
    let numbered = stem.ends_with(|c: char| c.is_ascii_digit());
    numbered && !stem.contains('.') && (stem.starts_with("part-") || stem.contains("-of-"))
}
