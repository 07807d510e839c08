//! What a loader needs from whatever makes its batches.

use std::time::Duration;

use forebay_engine::BatchOutput;
use forebay_plan::{Error, Identity};
use forebay_transforms::Lookup;

use crate::Steps;

/// What is known about a job once it is open.
#[derive(Clone)]
pub(crate) struct Opened {
    /// The service's name for the job. An embedded loader has no use for one.
    pub job_id: Option<String>,
    pub identity: Identity,
    pub classes: Vec<String>,
    pub warnings: Vec<String>,
    /// The closing stages that are left to the accelerator.
    pub lookups: Vec<Lookup>,
}

/// What a feed knows of where its batches come from.
#[derive(Default)]
pub(crate) struct Supply {
    /// The workers that can take the job, if it runs on a service.
    pub workers: Option<usize>,
    /// The time during which a batch was arriving from any of them.
    pub receiving: Duration,
    /// The time in the stages that they leave to the trainer, by method name.
    pub closing: Vec<(String, Duration)>,
    pub advice: Vec<String>,
    /// Whether functions run in the trainer's own interpreter.
    pub shares_python: bool,
}

/// Fills a rank's steps, and wakes the loader when there is news.
pub(crate) trait Feed: Send + Sync {
    /// The job, once it is open.
    fn opened(&self) -> Option<Opened>;

    /// Lets `change` see or move the steps, then fetches what they now want.
    fn update(&self, change: &mut dyn FnMut(&mut Steps<BatchOutput>));

    /// Why no more batches will come, if none will.
    fn failure(&self) -> Option<Error>;

    /// A number that changes whenever there is progress.
    fn progress(&self) -> u64;

    /// What goes into the loader's statistics.
    fn supply(&self) -> Supply;

    /// Completes "waiting for ...".
    fn waiting_for(&self) -> String;
}
