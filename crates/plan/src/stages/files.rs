//! The stage that reads the files that records name.

use std::collections::BTreeMap;

use super::Declaration;
use crate::arguments::arguments;

arguments! {
    /// Reads the whole file or URL that a field names.
    pub struct LoadFile {
        /// The field with the path or URL.
        field: String,
        /// The folder or URL that relative paths begin at. With `None`, the working folder.
        root: Option<String> = None,
        /// The field for the bytes. With `None`, they replace the path.
        into: Option<String> = None,
        /// Parts of the path, each with what to put in place of its last occurrence.
        replace: BTreeMap<String, String> = BTreeMap::new(),
    }
}

impl LoadFile {
    /// The field that gets the bytes.
    pub fn target(&self) -> &str {
        self.into.as_deref().unwrap_or(&self.field)
    }
}

impl Declaration for LoadFile {
    fn root(&self) -> Option<(&'static str, &str)> {
        Some(("root", self.root.as_deref().unwrap_or(".")))
    }

    fn unseen_changes(&self) -> Option<&'static str> {
        Some("reads files whose changes Forebay cannot see")
    }
}
