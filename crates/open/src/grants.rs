//! What a service lets a job touch.

use forebay_plan::{Error, Result};
use forebay_storage::Allow;

/// The places that a job may read and write.
#[derive(Clone, Debug)]
pub struct Grants {
    /// From `--allow`.
    pub read: Allow,
    /// From `--allow-write`. With `None`, a job may write wherever it may read.
    pub write: Option<Allow>,
    /// Whether `read` is a team's, which then bounds its writes too.
    pub is_team: bool,
}

impl Grants {
    /// Refuses a folder for a cache or a snapshot. It may block on the disk.
    pub(crate) fn check_write(&self, folder: &str) -> Result<()> {
        let Some(write) = &self.write else { return self.read.check(folder) };
        if self.is_team {
            self.read.check(folder)?;
        }
        write.check(folder).map_err(|_| {
            let message = "this lies or leads outside the places where jobs may write; choose one \
                           under the dispatcher's --allow-write";
            Error::access(message).in_file(folder)
        })
    }
}
