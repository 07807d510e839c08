//! Hive's partitions: columns whose values are in the names of folders, as in `year=2024/month=1/`.

use std::borrow::Cow;

use forebay_columns::Column;
use forebay_plan::{DType, Error, Field, File, Result, Source, sources::Format};
use percent_encoding::percent_decode_str;

use crate::{
    builder::{Builder, missing},
    folder::Folders,
    index::Index,
    number::Number,
    selection::Selection,
};

/// What writers put for a null.
const MISSING: &str = "__HIVE_DEFAULT_PARTITION__";

/// The keys and values of the last run of such folders in a file's path, outermost first.
fn pairs(url: &str) -> Vec<(Cow<'_, str>, Option<Cow<'_, str>>)> {
    let path = if url.starts_with("http") { url.split('?').next().unwrap_or(url) } else { url };
    let folders = path.rsplit('/').skip(1);
    let split = folders.map(|folder| folder.split_once('=').filter(|(key, _)| !key.is_empty()));
    let unescape = |text| percent_decode_str(text).decode_utf8_lossy();
    let mut pairs = Vec::new();
    for (key, value) in split.skip_while(Option::is_none).map_while(|pair| pair) {
        pairs.insert(0, (unescape(key), (value != MISSING).then(|| unescape(value))));
    }
    pairs
}

/// Whether a source's files lie in partitions, and not merely under some folder like `lr=0.1`.
pub fn has_hive_folders(source: &Source, files: &[File]) -> bool {
    let (Format::Parquet(_), [first, ..]) = (&source.format, files) else { return false };
    let first_pairs = pairs(&first.url);
    Folders::of(source).path_below(&first.url).is_some_and(|below| !pairs(below).is_empty())
        || files.iter().any(|file| pairs(&file.url) != first_pairs)
}

/// The keys of a source's partitions.
#[derive(Default)]
pub(crate) struct Partitions {
    /// A key is int64 if all its values are whole numbers, and otherwise str.
    fields: Vec<Field>,
    /// Whether the source asks for them.
    are_read: bool,
}

impl Partitions {
    pub fn of(source: &Source, files: &[File]) -> Self {
        let Format::Parquet(options) = &source.format else { return Self::default() };
        let are_read = options.partitioning.is_some();
        if !are_read && !has_hive_folders(source, files) {
            return Self::default();
        }
        let mut fields = Vec::<Field>::new();
        for (key, value) in files.iter().flat_map(|file| pairs(&file.url)) {
            let position = fields.iter().position(|field| field.name == key).unwrap_or_else(|| {
                fields.push(Field::scalar(key, DType::I64));
                fields.len() - 1
            });
            if value.is_some_and(|value| value.parse::<i64>().is_err()) {
                fields[position].dtype = DType::Str;
            }
        }
        let selection = Selection::new(&options.columns);
        for field in &mut fields {
            field.dtype = selection.dtype(&field.name).unwrap_or(field.dtype);
        }
        Self { fields, are_read }
    }

    /// Adds the keys to a shard's fields, or to those left out. A column of the same name wins.
    pub fn add_to(&self, index: &mut Index) {
        for field in &self.fields {
            if index.schema.fields.iter().any(|own| own.name == field.name) {
                continue;
            }
            if self.are_read {
                index.schema.fields.push(field.clone());
            } else {
                let reason = "its values are in the names of folders; pass partitioning=\"hive\"";
                index.schema.left_out.push((field.name.clone(), reason.to_owned()));
            }
        }
    }
}

/// The value that the folders of `url` give a field, `rows` times. It is missing if they give none.
pub(crate) fn column(url: &str, field: &Field, rows: usize) -> Result<Column> {
    let Field { name, dtype, .. } = field;
    let Some((_, Some(value))) = pairs(url).into_iter().rfind(|(key, _)| key == name) else {
        return Ok(missing(field, rows));
    };
    let number = match value.to_ascii_lowercase().as_str() {
        "true" => Some(Number::Int(1)),
        "false" => Some(Number::Int(0)),
        text => Number::parse(text),
    };
    let mut builder = Builder::new(field, rows);
    for _ in 0..rows {
        if dtype.size().is_none() {
            builder.values.push_bytes(value.as_bytes());
        } else if number.and_then(|number| builder.values.push_number(number)).is_none() {
            return Err(Error::data(format!(
                "its folder gives field {name:?} the value {value:?}, which does not fit {dtype}; \
                 give another dtype in columns="
            )));
        }
        builder.end_row();
    }
    Ok(builder.finish())
}
