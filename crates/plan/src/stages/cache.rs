//! The stage that keeps records for later epochs, and where it may stand.

use serde::{Deserialize, Serialize};

use super::{Declaration, Role, Stage};
use crate::{Error, Result, Source, arguments::arguments, sources::Format};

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

impl Cache {
    /// Refuses a cache that could change a byte of what `source` and the stages `before` it give.
    pub(crate) fn check(&self, source: &Source, before: &[Stage]) -> Result<()> {
        let outlives_changes = self.path.is_some() && self.version.is_none();
        let mut is_batched = false;
        for (index, stage) in before.iter().enumerate() {
            is_batched |= matches!(stage, Stage::Batch(_));
            let problem = if matches!(stage, Stage::Map(_)) && is_batched {
                "gets batches, and a cache holds records; move cache before it".to_owned()
            } else if let Some(changes) = stage.unseen_changes().filter(|_| outlives_changes) {
                format!("{changes}; pass version=, and change that whenever they happen")
            } else if stage.is_random() {
                "is random, so every epoch would get the same draws; move cache before it".into()
            } else {
                continue;
            };
            let culprit = format!("{} (stage {})", stage.kind(), index + 1);
            return Err(Error::pipeline(format!("{culprit} {problem}")));
        }
        if outlives_changes && matches!(source.format, Format::Arrays(_)) {
            return Err(Error::pipeline(
                "arrays have no version tag; pass version=, and change that whenever they change",
            ));
        }
        if outlives_changes && source.dataset().is_some() {
            return Err(Error::pipeline(
                "a data set has no version tag; pass version=, and change that whenever its data \
                 or its code changes",
            ));
        }
        if self.path.as_deref() == Some("") {
            return Err(Error::pipeline("path is empty; leave it out to cache in memory"));
        }
        Ok(())
    }
}
