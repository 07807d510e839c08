//! A function for each source. `docs/sources.md` lists their optional arguments.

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
}

/// A record for each row of these columns. It always runs embedded.
pub fn from_arrays(
    columns: impl IntoIterator<Item = (impl Into<Arc<str>>, impl Into<Column>)>,
) -> Pipeline {
    let columns: Vec<(_, Column)> =
        columns.into_iter().map(|(name, column)| (name.into(), column.into())).collect();
    let table = Table { rows: columns.first().map_or(0, |(_, column)| column.rows()), columns };
    Pipeline { arrays: Some(Arc::new(table)), ..Pipeline::from_source("from_arrays", Vec::new()) }
}
