//! The bad records that `skip_errors` has left out of an epoch.

use std::collections::HashSet;

use forebay_plan::{Error, Result};

#[derive(PartialEq, Eq, Hash)]
struct RecordKey {
    path: Option<String>,
    record: Option<u64>,
}

pub(crate) struct SkippedRecords {
    limit: u64,
    errors: Vec<Error>,
    /// A pipeline that repeats meets the same bad record again, which is no new loss.
    known: HashSet<RecordKey>,
}

impl SkippedRecords {
    pub fn new(limit: u64) -> Self {
        Self { limit, errors: Vec::new(), known: HashSet::new() }
    }

    pub fn errors(&self) -> &[Error] {
        &self.errors
    }

    /// Adds the records that one batch left out. It fails at the first that passes the limit.
    pub fn add(&mut self, errors: Vec<Error>) -> Result<()> {
        for error in errors {
            let key = RecordKey { path: error.path().map(str::to_owned), record: error.record() };
            if self.known.contains(&key) {
                continue;
            }
            if self.errors.len() as u64 >= self.limit {
                return Err(forebay_compile::too_many_skipped(&error, self.limit));
            }
            tracing::warn!("skipped {error}");
            self.known.insert(key);
            self.errors.push(error);
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.errors.clear();
        self.known.clear();
    }
}
