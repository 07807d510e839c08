//! The tasks that the dispatcher hands to a worker, and the queue that takes their results back.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
};

use bytes::Bytes;
use forebay_formats::{IndexSource, LocalScanner, Scanner};
use forebay_memory::FleetRoom;
use forebay_plan::{Error, File, Job, Plan, Result};
use forebay_proto::v1::{self, TaskKind, work_request};
use forebay_storage::Storage;
use futures::{Stream, StreamExt, channel::mpsc, stream};

use crate::{blocking::run_blocking, measurers::Measurers};

/// The kinds of task that this worker runs.
pub(crate) const TASK_KINDS: [TaskKind; 4] =
    [TaskKind::Scan, TaskKind::InferFeatures, TaskKind::Measure, TaskKind::CountDataset];

/// A heartbeat cannot pass a chunk that is being sent, so even a slow link must carry one quickly.
const RESULT_CHUNK_BYTES: usize = 64 << 10;

/// The requests of a `Work` call that are waiting to be sent.
///
/// A send fails only once the call has ended, which its owner learns from the replies.
#[derive(Clone)]
pub(crate) struct RequestQueue {
    urgent: mpsc::UnboundedSender<work_request::Kind>,
    results: mpsc::UnboundedSender<work_request::Kind>,
}

impl RequestQueue {
    /// A queue, and the stream of its requests.
    pub fn new() -> (Self, impl Stream<Item = v1::WorkRequest>) {
        let (urgent, mut urgent_requests) = mpsc::unbounded();
        let (results, mut result_chunks) = mpsc::unbounded();
        let requests =
            stream::poll_fn(move |context| match urgent_requests.poll_next_unpin(context) {
                Poll::Pending => result_chunks.poll_next_unpin(context),
                ready => ready,
            });
        (Self { urgent, results }, requests.map(v1::WorkRequest::from))
    }

    /// Sends a request ahead of all results, so that a large index cannot starve heartbeats.
    pub fn send_urgent(&self, request: work_request::Kind) {
        let _ = self.urgent.unbounded_send(request);
    }

    pub fn send_result(&self, id: u64, result: Result<Bytes>) {
        let send = |part| {
            let _ = self.results.unbounded_send(work_request::Kind::ScanResult(part));
        };
        match result {
            Ok(mut rest) => {
                while !rest.is_empty() {
                    let chunk = rest.split_to(rest.len().min(RESULT_CHUNK_BYTES));
                    send(v1::ScanResult { id, chunk, ..Default::default() });
                }
                send(v1::ScanResult { id, last: true, ..Default::default() });
            }
            Err(error) => {
                forebay_telemetry::warn_limited!(error = error.to_string(), "task failed");
                send(v1::ScanResult { id, failure: Some((&error).into()), ..Default::default() });
            }
        }
    }
}

/// The progress counters of a call's scans and tasks, by id. A counter goes when its work ends.
#[derive(Default)]
pub(crate) struct ScanCounters(HashMap<u64, Weak<AtomicU64>>);

impl ScanCounters {
    pub fn add(&mut self, id: u64) -> Arc<AtomicU64> {
        let counter = Arc::default();
        self.0.insert(id, Arc::downgrade(&counter));
        counter
    }

    /// The stored bytes that each running scan has got past, or for measuring, the records.
    pub fn read(&mut self) -> HashMap<u64, u64> {
        self.0.retain(|_, counter| counter.strong_count() > 0);
        let mut counts = HashMap::new();
        for (&id, counter) in &self.0 {
            if let Some(counter) = counter.upgrade() {
                counts.insert(id, counter.load(Relaxed));
            }
        }
        counts
    }
}

/// Indexes a shard. The reading and parsing run on the storage's threads.
pub(crate) async fn scan(
    scan: v1::Scan,
    mut scanner: LocalScanner,
    progress: Arc<AtomicU64>,
) -> Result<Bytes> {
    let v1::Scan { pipeline, url, size, version, room, .. } = scan;
    if let Some(v1::FleetRoom { memory_bytes: memory, spill_bytes: spill }) = room {
        scanner = scanner.refusing_beyond(Arc::new(FleetRoom { memory, spill }));
    }
    let plan = run_blocking(move || Plan::from_toml(&pipeline)).await?;
    scanner.scan(plan.source(), &File { url, size, version }, progress).await
}

/// Runs any other task.
pub(crate) async fn run(
    task: v1::Task,
    storage: Storage,
    indexes: Arc<dyn IndexSource>,
    measurers: Arc<Measurers>,
    progress: Arc<AtomicU64>,
) -> Result<Bytes> {
    let job = match task.kind {
        Some(v1::task::Kind::InferFeatures(v1::InferFeatures { job })) => job,
        Some(v1::task::Kind::Measure(task)) => return measurers.measure(task, progress).await,
        Some(v1::task::Kind::CountDataset(task)) => return measurers.count_dataset(task).await,
        None => {
            return Err(Error::internal(
                "the worker was given a kind of task that it does not know",
            ));
        }
    };
    run_blocking(move || {
        let job = Job::decode(&job)?;
        // Records are unpacked and parsed on the thread that polls this.
        let inferring = forebay_open::infer_features(&job, &storage, indexes);
        let features = futures::executor::block_on(inferring)?;
        Ok(forebay_open::encode_features(features).into())
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heartbeat_passes_the_rest_of_a_large_index() {
        let (queue, requests) = RequestQueue::new();
        let mut requests = futures::executor::block_on_stream(requests).map(|request| request.kind);
        let index: Bytes = (0..1_000_000_u32).map(|number| (number % 251) as u8).collect();
        queue.send_result(7, Ok(index.clone()));
        let mut received = Vec::new();
        loop {
            let heartbeat = work_request::Kind::Heartbeat(v1::Heartbeat::default());
            queue.send_urgent(heartbeat.clone());
            assert_eq!(requests.next(), Some(Some(heartbeat)));
            let Some(Some(work_request::Kind::ScanResult(part))) = requests.next() else {
                panic!("the result was cut short");
            };
            assert!(part.id == 7 && part.chunk.len() <= RESULT_CHUNK_BYTES);
            received.extend(part.chunk);
            if part.last {
                break;
            }
        }
        assert_eq!(received, index);
    }
}
