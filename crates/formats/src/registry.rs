//! The list of formats.

use forebay_plan::{Error, File, Result, Source, sources};

use crate::{
    format::{COMPRESSED_EXTENSIONS, Format, Options, has_extension},
    packing::Encoding,
};

/// What reads a source's files.
pub(crate) fn format_of(source: &Source) -> Result<Box<dyn Format>> {
    let named = |error: Error| error.context(source.format.kind());
    let encoding = source.format.encoding().map(Encoding::for_label).transpose().map_err(named)?;
    Ok(match &source.format {
        sources::Format::Arrow(options) => crate::arrow::new(options, &source.json_fields),
        sources::Format::Csv(options) => crate::csv::new(options, encoding).map_err(named)?,
        sources::Format::Files(_) => crate::files::plain(),
        sources::Format::ImageFolder(options) => {
            crate::files::images(&source.paths, options).map_err(named)?
        }
        sources::Format::Jsonl(options) => {
            crate::jsonl::new(options, &source.json_fields, encoding)
        }
        sources::Format::Numpy(options) => crate::numpy::new(options),
        sources::Format::Packed(_) => crate::packed::new(),
        sources::Format::Parquet(options) => crate::parquet::new(options, &source.json_fields),
        sources::Format::Text(_) => crate::lines::new(encoding),
        sources::Format::TfRecord(_) => crate::tfrecord::new(),
        sources::Format::Tokens(options) => crate::tokens::new(options).map_err(named)?,
        sources::Format::WebDataset(_) => crate::webdataset::new(),
        sources::Format::Concat(_) | sources::Format::Mix(_) => {
            return Err(Error::internal("only the inputs of mix and concat have files"));
        }
        sources::Format::Dataset(_) => {
            return Err(Error::pipeline(
                "from_dataset has no files that Forebay could read itself",
            ));
        }
        sources::Format::Arrays(_) => {
            return Err(Error::pipeline(
                "from_arrays has no files, so only the trainer's own process can read it",
            ));
        }
    })
}

impl Options {
    pub fn new(source: &Source, file: &File) -> Self {
        Self {
            truncated: source.accepts_truncated(),
            is_named_compressed: has_extension(&file.url, &COMPRESSED_EXTENSIONS),
            is_index_file: crate::tokens::is_index_file(source, file),
        }
    }
}
