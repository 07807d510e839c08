//! What a format has to provide.

use std::{ops::Range, sync::Arc};

use forebay_columns::{Buffer, Statistics, View};
use forebay_plan::{Error, Field, File, Manifest, Result, Schema, Shape, human_bytes};
use forebay_storage::{Cursor, OpenFile};

use crate::{
    Rows,
    index::Index,
    merge::Rules,
    slices::{SliceReader, SpanReader},
};

/// The largest record.
pub const MAX_RECORD_BYTES: u64 = 1 << 30;
/// The most that a compressed shard or a row group may decompress to.
pub const MAX_BLOCK_BYTES: u64 = 256 << 30;
/// The most records in one of those, since a row of a block is numbered in 32 bits.
const MAX_BLOCK_RECORDS: u64 = u32::MAX as u64;
/// The extensions that compressors add to a file's name.
pub const COMPRESSED_EXTENSIONS: [&str; 8] =
    ["gz", "gzip", "zst", "zstd", "zz", "zlib", "bz2", "xz"];

/// One kind of file. It does no IO of its own, apart from reading the file that it is handed.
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
    fn complete(&self, _manifest: &mut Manifest, _subfolders: Vec<String>) -> Result<()> {
        Ok(())
    }

    /// Adds the byte ranges that hold a block. In a compressed file they count decompressed bytes.
    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        ranges.push(wanted.span()?);
        Ok(())
    }

    /// Makes a block's rows from the bytes of those ranges.
    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows>;

    /// What a block takes in memory.
    fn sizes(&self, wanted: &Wanted) -> Result<Sizes> {
        let span = wanted.span()?;
        let stored = span.end - span.start;
        let fixed = wanted.rows() as u64 * wanted.fixed_row_bytes();
        // At worst, two characters of a list become a number of eight bytes.
        let has_lists = wanted.fields.iter().any(|f| matches!(f.field.shape, Shape::Ragged(_)));
        let scratch = stored.min(fixed) + if has_lists { 3 * stored } else { 0 };
        Ok(Sizes { decoded: stored.max(fixed), scratch })
    }

    /// What the index tells about the values of a block's fields.
    fn statistics(&self, _wanted: &Wanted) -> Result<Vec<(String, Statistics)>> {
        Ok(Vec::new())
    }

    /// Whether [`Format::slice_reader`] takes this block. Otherwise it is read whole.
    fn can_stream(&self, _wanted: &Wanted) -> Result<bool> {
        Ok(true)
    }

    /// Starts to stream a block. It may send requests, but does not wait for any.
    fn slice_reader(&self, wanted: &Wanted, file: &OpenFile) -> Result<Box<dyn SliceReader>> {
        Ok(Box::new(SpanReader::new(wanted, file)?))
    }
}

/// Estimates of the memory that a block takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    /// Its rows, once decoded.
    pub decoded: u64,
    /// What reading it whole holds at most, besides two copies of the rows and a packed file.
    pub scratch: u64,
}

/// What a scan takes from a pipeline's stages and from the file's name.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// Whether to keep the readable start of a cut file.
    pub truncated: bool,
    /// Whether the name ends in an extension for compression.
    pub is_named_compressed: bool,
    /// Whether the file is Megatron's description of another.
    pub is_index_file: bool,
}

impl Options {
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

/// A field to read.
pub(crate) struct Selected {
    pub name: Arc<str>,
    pub field: Field,
}

impl Selected {
    /// The bytes that each row takes, besides the contents of a string or a list.
    pub fn fixed_bytes(&self) -> u64 {
        let Field { dtype, shape, .. } = &self.field;
        let bytes = match (shape, dtype.size()) {
            (Shape::Ragged(_), _) => size_of::<i64>(),
            (_, None) => size_of::<View>(),
            (_, Some(size)) => {
                shape.dims().unwrap_or_default().into_iter().fold(size, usize::saturating_mul)
            }
        };
        (bytes as u64).min(MAX_RECORD_BYTES)
    }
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

    /// The bytes that hold the block, in a format whose index has offsets.
    pub fn span(&self) -> Result<Range<u64>> {
        self.index.offsets.span(&self.records).ok_or_else(|| self.mismatch(self.records.start))
    }

    /// The bytes that each row takes, besides the contents of strings and lists.
    pub fn fixed_row_bytes(&self) -> u64 {
        self.fields.iter().map(Selected::fixed_bytes).sum()
    }

    /// Whether the block ends a file that is not cut, so that any closing checksum follows it.
    pub fn reaches_checksum(&self) -> bool {
        self.records.end == self.index.summary.records && self.index.summary.lost_bytes == 0
    }

    /// Whether the shard imposes blocks, and this one begins or ends inside one of those.
    pub fn splits_imposed_block(&self) -> bool {
        let ends = self.index.block_ends();
        let is_bound = |record: u64| record == 0 || ends.binary_search(&record).is_ok();
        !(ends.is_empty() || (is_bound(self.records.start) && is_bound(self.records.end)))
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

/// Checks the decompressed size of `what`, which can only be read from its start.
pub(crate) fn check_block_size(what: &str, bytes: u64) -> Result<()> {
    if bytes <= MAX_BLOCK_BYTES {
        return Ok(());
    }
    let limit = human_bytes(MAX_BLOCK_BYTES);
    Err(Error::data(format!("{what} decompresses to over {limit}; write smaller ones")))
}

/// Checks the records of `what`, which can only be read from its start.
pub(crate) fn check_block_records(what: &str, records: u64) -> Result<()> {
    if records <= MAX_BLOCK_RECORDS {
        return Ok(());
    }
    Err(Error::data(format!(
        "{what} holds {records} records, over the limit of {MAX_BLOCK_RECORDS}; write smaller ones"
    )))
}

/// Whether `name` has one of these lowercase extensions, in any case and before any for compression.
pub(crate) fn has_extension(name: &str, extensions: &[&str]) -> bool {
    let among = |all: &[&str], one: &str| all.iter().any(|known| known.eq_ignore_ascii_case(one));
    let Some((stem, last)) = name.rsplit_once('.') else { return false };
    among(extensions, last)
        || (among(&COMPRESSED_EXTENSIONS, last) && has_extension(stem, extensions))
}

/// Whether Hadoop or Beam would name a shard so, with no extension: `part-00000`, `a-001-of-128`.
pub(crate) fn is_bare_shard(name: &str) -> bool {
    let stem = name.strip_suffix(".gz").unwrap_or(name);
    let numbered = stem.ends_with(|c: char| c.is_ascii_digit());
    numbered && !stem.contains('.') && (stem.starts_with("part-") || stem.contains("-of-"))
}
