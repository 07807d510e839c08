//! What a loader needs from whatever makes its batches.

use forebay_engine::Made;
use forebay_plan::{Error, Identity};

use crate::Steps;

/// What is known about a job once it is open.
#[derive(Clone)]
pub(crate) struct Opened {
    pub identity: Identity,
    pub classes: Vec<String>,
    pub warnings: Vec<String>,
    pub error_limit: Option<u64>,
}

/// Fills a rank's steps, and wakes the loader when there is news.
pub(crate) trait Feed: Send + Sync {
    /// The job, once it is open.
    fn opened(&self) -> Option<Opened>;

    /// Lets `change` see or move the steps, then fetches what they now want.
    fn update(&self, change: &mut dyn FnMut(&mut Steps<Made>));

    /// Why no more batches will come, if none will.
    fn failure(&self) -> Option<Error>;

    /// A number that changes whenever there is progress.
    fn progress(&self) -> u64;

    /// Completes "waiting for ...".
    fn waiting_for(&self) -> String;
}
