//! The part of answering a reader that depends on the job's data, and needs no core.

use std::{collections::BTreeSet, ops::Range};

use forebay_compile::Reading;
use forebay_plan::{Cursor, Error, Result, Span};
use forebay_proto::v1::{self, read_request};

use super::PlannedJob;

/// The most batches, or workers to avoid, in one `Locate`. It bounds the time under the lock.
pub(super) const MAX_LOCATE: usize = 4096;

/// A reader's request that has been checked, with all that it needs looked up in the job's order.
pub struct PreparedRequest(pub(super) RequestKind);

pub(super) enum RequestKind {
    Report(v1::Report),
    Locate { batches: Vec<BatchStart>, avoided_ids: BTreeSet<u64> },
    Complaints(v1::Complaints),
    FailRun(Error),
}

/// Where a batch starts, which decides its split.
pub(super) struct BatchStart {
    pub cursor: Cursor,
    /// The positions of the window that holds `cursor`, if the job is read in windows.
    pub window: Option<Range<u64>>,
}

impl PreparedRequest {
    /// Whether preparing this request consults the job's order. That takes time in proportion to
    /// the shards for each epoch that it names, so a server gives it a thread of its own.
    pub fn may_be_slow(job: &PlannedJob, request: &read_request::Kind) -> bool {
        match request {
            read_request::Kind::Open(_)
            | read_request::Kind::Report(_)
            | read_request::Kind::Complaints(_) => false,
            read_request::Kind::Locate(_) => is_read_in_windows(job),
            read_request::Kind::Blame(_) => true,
        }
    }

    /// Prepares a request that follows the `open` of `job`. An error ends the reader's call.
    pub fn new(job: &PlannedJob, request: read_request::Kind) -> Result<Self> {
        let kind = match request {
            read_request::Kind::Open(_) => {
                return Err(Error::pipeline("a call opens only one job"));
            }
            read_request::Kind::Report(report) => RequestKind::Report(report),
            read_request::Kind::Complaints(own)
                if own.faults.len() + own.wait_seconds.len() + own.abandoned.len() > MAX_LOCATE =>
            {
                return Err(Error::pipeline(format!("`complaints` may name {MAX_LOCATE} workers")));
            }
            read_request::Kind::Complaints(complaints) => RequestKind::Complaints(complaints),
            read_request::Kind::Locate(locate) => prepare_locate(job, locate)?,
            read_request::Kind::Blame(span) => {
                RequestKind::FailRun(job.fatal_batch_error(parse_batch(job, span)?))
            }
        };
        Ok(Self(kind))
    }
}

fn prepare_locate(job: &PlannedJob, locate: v1::Locate) -> Result<RequestKind> {
    if locate.batches.len() > MAX_LOCATE || locate.avoid.len() > MAX_LOCATE {
        return Err(Error::pipeline(format!(
            "a `locate` may name {MAX_LOCATE} batches and as many workers"
        )));
    }
    let mut batches: Vec<BatchStart> = Vec::with_capacity(locate.batches.len());
    for span in locate.batches {
        let span = parse_batch(job, span)?;
        let cursor = Cursor { epoch: span.epoch, position: span.start };
        let window = match batches.last() {
            _ if !is_read_in_windows(job) => None,
            Some(previous) if previous.has_in_window(cursor) => previous.window.clone(),
            _ => job.plan.window_around(cursor),
        };
        batches.push(BatchStart { cursor, window });
    }
    Ok(RequestKind::Locate { batches, avoided_ids: locate.avoid.into_iter().collect() })
}

impl BatchStart {
    fn has_in_window(&self, other: Cursor) -> bool {
        self.cursor.epoch == other.epoch
            && self.window.as_ref().is_some_and(|window| window.contains(&other.position))
    }
}

fn parse_batch(job: &PlannedJob, span: v1::Span) -> Result<Span> {
    let span = Span::try_from(span)?;
    if !job.plan.is_batch(span) {
        return Err(Error::pipeline("that is no batch of this job"));
    }
    Ok(span)
}

fn is_read_in_windows(job: &PlannedJob) -> bool {
    matches!(job.plan.profile.reading, Reading::Windows)
}
