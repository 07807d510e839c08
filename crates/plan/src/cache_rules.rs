//! Where a `cache` may stand.

use crate::{Error, Result, Source, Stage, sources::Format, stages::Cache};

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
