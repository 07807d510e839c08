//! Starts a trace for a sample of the splits, and adds the readers' parts of them.

use std::{collections::HashMap, time::Duration};

use forebay_cores::dispatcher::clamp_seconds;
use forebay_plan::JobId;
use forebay_proto::v1;
use forebay_telemetry::traces::{self, Attribute, Parent, Span, positions};
use parking_lot::Mutex;

/// Forgetting a split only means that a late rank starts another trace for it.
const MAX_SPLITS: usize = 8192;

#[derive(PartialEq, Eq, Hash)]
struct SplitKey {
    job: JobId,
    epoch: u64,
    start: u64,
}

/// Remembers the sampler's verdicts, so that all ranks of a split share its trace.
#[derive(Default)]
pub(crate) struct SplitTraces(Mutex<HashMap<SplitKey, Option<Parent>>>);

impl SplitTraces {
    /// Gives each lease of a sampled split its context. `caller` is the reader's own.
    pub fn mark(&self, job: &JobId, leases: &mut [v1::Lease], caller: Option<&Parent>) {
        if !traces::is_enabled() {
            return;
        }
        let mut splits = self.0.lock();
        if splits.len() > MAX_SPLITS {
            splits.clear();
        }
        for lease in leases {
            let v1::Span { epoch, start, end } = lease.split.unwrap_or_default();
            let key = SplitKey { job: job.clone(), epoch, start };
            let parent = splits.entry(key).or_insert_with(|| {
                let mut attributes = positions(epoch, start, end);
                attributes.push(Attribute::new("forebay.job_id", job.to_string()));
                attributes.push(Attribute::new("forebay.worker", lease.address.clone()));
                Span { name: "lease split", link: caller, attributes, ..Span::default() }.record()
            });
            lease.traceparent = parent.as_ref().map(Parent::to_string).unwrap_or_default();
        }
    }
}

/// Exports a reader's span for it.
pub(crate) fn record_arrival(batch: &v1::TracedBatch, rank: u64) {
    let Some(parent) = Parent::parse(&batch.traceparent) else { return };
    let v1::Span { epoch, start, end } = batch.span.unwrap_or_default();
    let mut attributes = positions(epoch, start, end);
    attributes.push(Attribute::new("forebay.rank", rank as i64));
    let duration = Duration::from_secs_f64(clamp_seconds(batch.seconds));
    Span { name: "receive batch", duration, parent: Some(&parent), attributes, ..Span::default() }
        .record();
}
