//! The stage that keeps records for later epochs.

use serde::{Deserialize, Serialize};

use super::{Declaration, Role};
use crate::arguments::arguments;

arguments! {
    /// Keeps the records as the stages before it leave them.
    pub struct Cache {
        /// The folder or URL that holds the entries. With `None` they stay in memory.
        path: Option<String> = None,
        /// The user's name for what Forebay cannot see, such as the code of a function.
        version: Option<Version> = None,
    }
}

/// The `version` of a cache or a filter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "version must be a string or a whole number")]
#[allow(missing_docs)]
pub enum Version {
    Text(String),
    Number(i64),
}

impl Declaration for Cache {
    fn role(&self) -> Role {
        Role::Setting
    }

    fn folder(&self) -> Option<(&'static str, &str)> {
        Some(("path", self.path.as_deref()?))
    }

    fn version(&self) -> Option<&Version> {
        self.version.as_ref()
    }
}
