//! A function for each source. `docs/reference/sources.md` lists their optional arguments.

use std::sync::Arc;

use forebay_columns::{Column, Table};

use crate::Pipeline;

macro_rules! sources {
    ($($(#[$doc:meta])* $kind:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// Each of `paths` is a path or URL, a folder, a glob or a brace range.
        pub fn $kind(paths: impl IntoIterator<Item = impl Into<String>>) -> Pipeline {
            Pipeline::from_source(stringify!($kind), paths.into_iter().map(Into::into).collect())
        }
    )*};
}

sources! {
    /// Reads TFRecord shards. Each record is the bytes field `record`.
    read_tfrecord;
    /// Reads each file as one record, with the fields `data` (bytes) and `path`.
    read_files;
    /// Reads WebDataset tar shards: `__key__`, and a field for each extension.
    read_webdataset;
    /// Reads Parquet files. A struct's members are fields such as `image.bytes`.
    read_parquet;
    /// Reads CSV files, inferring the types of their columns.
    read_csv;
    /// Reads JSON Lines or JSON arrays of objects, inferring the types of their columns.
    read_jsonl;
    /// Reads a record per row: the field `data` from .npy files, and each array of .npz files.
    read_numpy;
    /// Reads a record for each line, with the field `text`.
    read_text;
    /// Reads Arrow IPC files and streams, and folders that Hugging Face's `save_to_disk` wrote.
    read_arrow;
    /// Reads int32 `tokens` from Megatron's files, or from flat files with `dtype` and `length`.
    read_tokens;
}

/// Reads `image` (bytes) and `path`, and `label` by sorted subfolder name if there are any.
pub fn read_image_folder(root: impl Into<String>) -> Pipeline {
    Pipeline::from_source("read_image_folder", vec![root.into()])
}

/// Reads what `forebay pack` wrote to this folder, with the fields' own types and shapes.
pub fn read_packed(folder: impl Into<String>) -> Pipeline {
    Pipeline::from_source("read_packed", vec![folder.into()])
}

/// A record for each row of these columns. It always runs embedded.
pub fn from_arrays(
    columns: impl IntoIterator<Item = (impl Into<Arc<str>>, impl Into<Column>)>,
) -> Pipeline {
    let columns: Vec<(_, Column)> =
        columns.into_iter().map(|(name, column)| (name.into(), column.into())).collect();
    let table = Table { rows: columns.first().map_or(0, |(_, column)| column.rows()), columns };
    Pipeline { arrays: vec![Arc::new(table)], ..Pipeline::from_source("from_arrays", Vec::new()) }
}

/// A record for each index of the map-style Python data set that `"module:factory"` makes. An
/// embedded loader starts Python processes for it, from `FOREBAY_PYTHON` or `python3`.
pub fn from_dataset(factory: &str) -> Pipeline {
    Pipeline::from_source("from_dataset", Vec::new()).with("factory", factory)
}

/// The records of each pipeline in turn. A `shuffle` after it mixes them.
pub fn concat(pipelines: impl IntoIterator<Item = Pipeline>) -> Pipeline {
    let empty = Pipeline::from_source("concat", Vec::new());
    pipelines.into_iter().fold(empty, |all, input| all.with_input(None, input))
}

/// Draws records from named `inputs` in proportion to their `weights`. For a schedule, follow it with
/// `.with("weights", ...)` and a list of `[position, weights]`.
pub fn mix(
    inputs: impl IntoIterator<Item = (impl Into<String>, Pipeline)>,
    weights: impl IntoIterator<Item = (impl Into<String>, f64)>,
) -> Pipeline {
    let weights: toml::Table =
        weights.into_iter().map(|(name, weight)| (name.into(), weight.into())).collect();
    let empty = Pipeline::from_source("mix", Vec::new()).with("weights", weights);
    inputs.into_iter().fold(empty, |all, (name, input)| all.with_input(Some(name.into()), input))
}
