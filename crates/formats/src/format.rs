//! What a format has to provide, and the list of formats.

use std::{ops::Range, sync::Arc};

use forebay_columns::Buffer;
use forebay_plan::{Error, Field, File, Pipeline, Result, Schema, Source, human_bytes};
use forebay_storage::Cursor;
use serde::Deserialize;

use crate::{Rows, index::Index, tfrecord};

/// The largest record.
pub const MAX_RECORD_BYTES: u64 = 1 << 30;

const FORMATS: &[(&str, &dyn Format)] = &[("read_tfrecord", &tfrecord::TfRecord)];

pub(crate) fn find(kind: &str) -> Result<&'static dyn Format> {
    FORMATS.iter().find(|row| row.0 == kind).map(|row| row.1).ok_or_else(|| {
        let kinds: Vec<_> = FORMATS.iter().map(|row| row.0).collect();
        Error::pipeline(format!("unknown source {kind:?}; use one of {}", kinds.join(", ")))
    })
}

/// One kind of file. It does no IO of its own, apart from reading the cursor in a scan.
pub(crate) trait Format: Sync {
    /// Checks the arguments, and gives the schema if that does not depend on the data.
    fn check(&self, source: &Source) -> Result<Option<Schema>>;

    /// Whether a file of this name, found in a folder, is a shard.
    fn wanted(&self) -> fn(&str) -> bool;

    /// Finds the records of one shard.
    fn scan(&self, cursor: Cursor, options: &Options) -> Result<Index>;

    /// Adds the byte ranges that hold a block.
    fn locate(&self, wanted: &Wanted, ranges: &mut Vec<Range<u64>>) -> Result<()> {
        ranges.push(wanted.index.offsets.span(&wanted.records));
        Ok(())
    }

    /// Makes a block's rows from the bytes of those ranges.
    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows>;
}

/// All that a scan may depend on, besides the file.
pub(crate) struct Options {
    pub source: Source,
    /// Whether to keep the readable start of a cut file.
    pub truncated: bool,
}

impl Options {
    pub fn new(pipeline: &Pipeline) -> Self {
        let truncated = pipeline.stages.iter().any(|stage| {
            stage.kind == "skip_errors" && stage.args.get("truncated") == Some(&true.into())
        });
        let Source { kind, args, .. } = &pipeline.source;
        let source = Source { kind: kind.clone(), paths: Vec::new(), args: args.clone() };
        Self { source, truncated }
    }

    /// Fails for a file that ends inside `record`, unless the pipeline accepts that.
    pub fn accept_cut(&self, record: u64) -> Result<()> {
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

/// A block to read. It is not empty.
pub(crate) struct Wanted<'a> {
    pub file: &'a File,
    pub index: &'a Index,
    pub records: Range<u64>,
    /// In schema order.
    pub fields: &'a [Selected],
}

impl Wanted<'_> {
    pub fn rows(&self) -> usize {
        (self.records.end - self.records.start) as usize
    }

    /// The error for bytes that are not what the scan saw.
    pub fn mismatch(&self, record: u64) -> Error {
        Error::data("the file no longer matches its index; if it was rewritten, touch it")
            .in_file(&self.file.url)
            .at_record(record)
    }
}

/// The arguments of a source that takes only paths.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NoArgs {}

pub(crate) fn check_record_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_RECORD_BYTES {
        return Ok(());
    }
    let (bytes, limit) = (human_bytes(bytes), human_bytes(MAX_RECORD_BYTES));
    Err(Error::data(format!("the record takes {bytes}, over the limit of {limit}")))
}

/// Whether `name` ends in one of these lowercase extensions, in any case.
pub(crate) fn has_extension(name: &str, extensions: &[&str]) -> bool {
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    extensions.iter().any(|known| known.eq_ignore_ascii_case(extension))
}
