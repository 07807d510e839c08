//! The worker's metrics. docs/reference/monitoring.md lists them.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use forebay_engine::{Resources, SpillStats};
use forebay_memory::Consumer;
use forebay_storage::{Stats, Storage};
use forebay_telemetry::metrics::{Durations, Observer, by, one};

use crate::{Shared, batches::Counts};

struct Snapshot {
    resources: Resources,
    counts: Counts,
    input_records: BTreeMap<String, u64>,
    batch_bytes: u64,
    reserved: [(&'static str, f64); Consumer::ALL.len()],
    busy_seconds: f64,
    stage_seconds: BTreeMap<String, f64>,
    storage: Stats,
    spill: SpillStats,
    peer_sent_bytes: u64,
    lost_owners: u64,
    readers: usize,
    registered: bool,
}

pub(crate) fn observe(shared: &Arc<Shared>, storage: Storage, resources: Resources) {
    let latency = Durations::new(
        "forebay.storage.request_duration",
        "Time that a request to a store, or a read from a disk, takes",
    );
    storage.observe_latency(move |duration| latency.record(duration));
    let shared = Arc::downgrade(shared);
    let all = Observer::new(move || {
        let shared = shared.upgrade()?;
        let ((counts, batch_bytes), times) = (shared.batches.counts(), shared.jobs.times());
        let memory = shared.jobs.engine().memory();
        Some(Snapshot {
            resources,
            counts,
            input_records: shared.batches.input_records(),
            batch_bytes,
            reserved: Consumer::ALL.map(|own| (own.name(), memory.used_by(own) as f64)),
            busy_seconds: times.busy,
            stage_seconds: times.stages,
            storage: storage.stats(),
            spill: shared.jobs.engine().spill_stats(),
            peer_sent_bytes: shared.peers.sent_bytes.load(Relaxed),
            lost_owners: shared.peers.lost_owners.load(Relaxed),
            readers: *shared.readers.borrow(),
            registered: *shared.ready.borrow(),
        })
    });

    all.gauge(
        "forebay.worker.ready",
        "",
        "1 while registered, and neither draining nor faulty",
        |now| one(now.registered.into()),
    );
    all.gauge("forebay.worker.threads", "{thread}", "Threads for CPU work", |now| {
        one(now.resources.threads as f64)
    });
    all.gauge("forebay.worker.streams", "{stream}", "Trainers' open streams", |now| {
        one(now.readers as f64)
    });
    all.counter("forebay.worker.records", "{record}", "Records made", |now| {
        one(now.counts.records as f64)
    });
    all.counter(
        "forebay.worker.shared_records",
        "{record}",
        "Records sent without being made again, as another trainer had had them",
        |now| one(now.counts.shared_records as f64),
    );
    all.counter(
        "forebay.worker.input_records",
        "{record}",
        "Records sent of each input of a mix or concat",
        |now| {
            by(
                "input",
                now.input_records.iter().map(|(input, records)| (input.as_str(), *records as f64)),
            )
        },
    );
    all.counter("forebay.worker.sent", "By", "Bytes of the batches sent", |now| {
        one(now.counts.sent_bytes as f64)
    });
    all.counter(
        "forebay.worker.failed_batches",
        "{batch}",
        "Batches that could not be made",
        |now| one(now.counts.failures as f64),
    );
    all.counter(
        "forebay.worker.credit_stalls",
        "{batch}",
        "Batches that were made before their credit came",
        |now| one(now.counts.credit_stalls as f64),
    );
    all.counter("forebay.worker.busy", "s", "Thread time spent on jobs", |now| {
        one(now.busy_seconds)
    });
    all.counter("forebay.worker.stage", "s", "Thread time spent in each kind of stage", |now| {
        by("stage", now.stage_seconds.iter().map(|(stage, seconds)| (stage.as_str(), *seconds)))
    });

    all.gauge(
        "forebay.worker.memory_budget",
        "By",
        "The budget for batches, windows, caches and indexes",
        |now| one(now.resources.memory as f64),
    );
    all.gauge("forebay.worker.memory_reserved", "By", "The part of the budget in use", |now| {
        by("consumer", now.reserved)
    });
    all.gauge(
        "forebay.worker.batch_budget",
        "By",
        "The most that batches may take of the budget",
        |now| one(now.resources.batch_memory() as f64),
    );
    all.gauge(
        "forebay.worker.batch_memory",
        "By",
        "Batches being made, waiting and being sent",
        |now| one(now.batch_bytes as f64),
    );
    all.gauge("forebay.worker.buffers", "By", "Pooled buffers of batches and windows", |_| {
        let usage = forebay_columns::pool_usage();
        by("state", [("live", usage.live as f64), ("idle", usage.idle as f64)])
    });

    all.gauge(
        "forebay.worker.spill_budget",
        "By",
        "The most that the spill folder may hold",
        |now| one(now.spill.budget as f64),
    );
    all.gauge("forebay.worker.spill_used", "By", "What the spill folder holds", |now| {
        one(now.spill.used as f64)
    });
    all.counter("forebay.worker.spill_written", "By", "Bytes written to the spill folder", |now| {
        one(now.spill.written as f64)
    });
    all.counter("forebay.worker.spill_read", "By", "Bytes read from the spill folder", |now| {
        one(now.spill.read as f64)
    });
    all.counter(
        "forebay.worker.peer_sent",
        "By",
        "Bytes of the records sent to other workers",
        |now| one(now.peer_sent_bytes as f64),
    );
    all.counter(
        "forebay.worker.lost_owners",
        "{worker}",
        "Times that another worker did not hand over the records that it owns",
        |now| one(now.lost_owners as f64),
    );

    all.counter(
        "forebay.storage.requests",
        "{request}",
        "Reads of files and requests to stores",
        |now| one(now.storage.requests as f64),
    );
    all.counter("forebay.storage.read", "By", "Bytes read", |now| one(now.storage.bytes as f64));
    all.counter(
        "forebay.storage.wait",
        "s",
        "Time waited for storage, summed over concurrent reads",
        |now| one(now.storage.seconds_waited),
    );
    all.counter(
        "forebay.storage.retries",
        "{request}",
        "Requests made again after a fault",
        |now| one(now.storage.retries as f64),
    );
    all.counter(
        "forebay.storage.throttles",
        "{request}",
        "Answers that asked for fewer requests",
        |now| one(now.storage.throttles as f64),
    );
    all.counter("forebay.storage.hedges", "{request}", "Second copies of slow requests", |now| {
        one(now.storage.hedges as f64)
    });
}
