//! Refusing a table that cannot be read as plain Parquet.

use forebay_plan::Error;

/// The error for a table whose live files cannot be told. `root` has its closing slash.
pub(super) fn refusal(root: &str, table: &str) -> Error {
    Error::data(format!(
        "this is {table}, whose files may hold rows that have been deleted or replaced; export its \
         current version as plain Parquet, or pass the list of its live files"
    ))
    .in_file(root.trim_end_matches('/'))
}
