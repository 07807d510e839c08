//! The spans of a batch that is traced.

use std::time::Duration;

use forebay_plan::{Error, Span};
use forebay_storage::Stats;
use forebay_telemetry::traces::{self, Attribute, Parent, positions};

use crate::jobs::LoadedJob;

/// A job's totals when a batch was started. Only jobs have clocks, so a batch's spans also cover the
/// job's other batches that this worker makes meanwhile.
pub(crate) struct BatchTrace {
    parent: Parent,
    stage_times: Vec<(String, Duration)>,
    reads: Stats,
}

impl BatchTrace {
    pub fn begin(parent: Parent, job: &LoadedJob) -> Self {
        Self {
            parent,
            stage_times: job.executor.plan().program.timings(),
            reads: job.storage.own_stats(),
        }
    }

    pub fn record(&self, job: &LoadedJob, span: Span, duration: Duration, error: Option<&Error>) {
        let batch = traces::Span {
            name: "make batch",
            duration,
            parent: Some(&self.parent),
            link: None,
            attributes: positions(span.epoch, span.start, span.end),
            error: error.map(Error::to_string),
        };
        let Some(parent) = batch.record() else { return };
        // Times are summed over threads and reads, so they may be longer than the batch took.
        let add_part = |name: &str, time: Duration, mut attributes: Vec<Attribute>| {
            attributes.push(Attribute::new("forebay.seconds", time.as_secs_f64()));
            let (duration, parent) = (time.min(duration), Some(&parent));
            traces::Span { name, duration, parent, attributes, ..Default::default() }.record();
        };
        let reads = job.storage.own_stats();
        if let bytes @ 1.. = reads.bytes - self.reads.bytes {
            let waited = Duration::from_secs_f64(reads.seconds_waited - self.reads.seconds_waited);
            add_part("read storage", waited, vec![Attribute::new("forebay.bytes", bytes as i64)]);
        }
        let stage_times = job.executor.plan().program.timings();
        for ((stage, now), (_, before)) in stage_times.iter().zip(&self.stage_times) {
            add_part(&format!("stage {stage}"), now.saturating_sub(*before), Vec::new());
        }
    }
}
