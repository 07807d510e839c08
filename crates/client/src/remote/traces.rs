//! Follows the batches of the splits that the dispatcher traces.

use std::{collections::BTreeMap, time::Instant};

use forebay_plan::Cursor;
use forebay_proto::v1::{self, fetch_request};

/// Traces are samples, so past this many the oldest are forgotten.
const MAX_TRACED: usize = 1024;

struct TracedSplit {
    end: u64,
    traceparent: String,
}

struct TracedWant {
    batch: v1::TracedBatch,
    first_sent: Instant,
}

#[derive(Default)]
pub(super) struct BatchTraces {
    splits_by_start: BTreeMap<Cursor, TracedSplit>,
    wants_by_id: BTreeMap<u64, TracedWant>,
}

impl BatchTraces {
    pub fn handle_leases(&mut self, leases: &[v1::Lease]) {
        for lease in leases.iter().filter(|lease| !lease.traceparent.is_empty()) {
            let v1::Span { epoch, start, end } = lease.split.unwrap_or_default();
            if self.splits_by_start.len() >= MAX_TRACED {
                self.splits_by_start.pop_first();
            }
            let split = TracedSplit { end, traceparent: lease.traceparent.clone() };
            self.splits_by_start.insert(Cursor { epoch, position: start }, split);
        }
    }

    /// A request to a worker, with the trace contexts of the traced batches that it wants.
    pub fn annotate(&mut self, kind: fetch_request::Kind) -> v1::FetchRequest {
        let mut request = v1::FetchRequest::from(kind);
        let Some(fetch_request::Kind::Wants(v1::Wants { wants })) = &request.kind else {
            return request;
        };
        for &v1::Want { id, span, .. } in wants {
            let Some(traceparent) = self.traceparent_of(span.unwrap_or_default()) else { continue };
            if self.wants_by_id.len() >= MAX_TRACED {
                self.wants_by_id.pop_first();
            }
            let batch = v1::TracedBatch { traceparent: traceparent.clone(), span, seconds: 0.0 };
            self.wants_by_id.entry(id).or_insert(TracedWant { batch, first_sent: Instant::now() });
            request.traceparents.insert(id, traceparent);
        }
        request
    }

    /// What to tell the dispatcher about a batch that has arrived, if it is traced.
    pub fn handle_arrival(&mut self, id: u64) -> Option<v1::TracedBatch> {
        let want = self.wants_by_id.remove(&id)?;
        Some(v1::TracedBatch { seconds: want.first_sent.elapsed().as_secs_f64(), ..want.batch })
    }

    fn traceparent_of(&self, batch: v1::Span) -> Option<String> {
        let batch_start = Cursor { epoch: batch.epoch, position: batch.start };
        let (split_start, split) = self.splits_by_start.range(..=batch_start).next_back()?;
        let is_in_split = split_start.epoch == batch.epoch && batch.start < split.end;
        is_in_split.then(|| split.traceparent.clone())
    }
}
