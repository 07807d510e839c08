//! A status in words and as JSON, for `forebay status` and the status page alike.

use forebay_plan::Error;
use forebay_proto::v1;
use serde_json::{Value, json};

/// Says who waits for whom in a job.
pub fn verdict(job: &v1::JobStatus, workers: &[v1::WorkerStatus]) -> String {
    let has_workers = workers.iter().any(|worker| !worker.draining);
    match (job.failure.clone(), job.bottleneck()) {
        (Some(failure), _) => format!("failed: {:?}", Error::from(failure).to_string()),
        _ if job.readers.is_empty() => "closing: no trainer reads it".into(),
        _ if !has_workers => "trainers wait for a worker: there is none".into(),
        (_, v1::Bottleneck::Cpu) => "trainers wait for the workers' CPUs: add workers".into(),
        (_, v1::Bottleneck::Storage) => "trainers wait for workers, which wait for storage".into(),
        (_, v1::Bottleneck::Network) => {
            "trainers wait for the network: the workers have time to spare".into()
        }
        _ => "trainers are fed: the workers wait for them".into(),
    }
}

/// The form that `forebay status --json` prints.
pub fn to_json(status: &v1::GetStatusResponse) -> Value {
    let worker = |worker: &v1::WorkerStatus| {
        json!({
            "id": format!("{:016x}", worker.worker_id),
            "address": worker.address,
            "threads": worker.threads,
            "memory_bytes": worker.memory_bytes,
            "draining": worker.draining,
            "records": worker.records,
            "records_per_second": worker.records_per_second,
            "busy_share": worker.busy_share,
            "storage_share": worker.storage_share,
        })
    };
    let reader = |reader: &v1::ReaderStatus| {
        let report = reader.report.unwrap_or_default();
        json!({
            "run": reader.run,
            "rank": reader.rank,
            "world_size": reader.world_size,
            "epoch": report.epoch,
            "position": report.position,
            "records": report.records,
            "wait_seconds": report.wait_seconds,
            "buffered": report.buffered,
            "prefetch": report.prefetch,
            "bytes": report.bytes,
            "skipped": report.skipped,
            "reassigned": report.reassigned,
            "local_records": report.local_records,
            "records_per_second": reader.records_per_second,
            "demand_records_per_second": reader.demand_records_per_second,
            "wait_share": reader.wait_share,
        })
    };
    let run = |run: &v1::RunStatus| {
        json!({
            "name": run.name,
            "world_size": run.world_size,
            "readers": run.readers,
            "epoch": run.epoch,
            "records_per_second": run.records_per_second,
            "demand_records_per_second": run.demand_records_per_second,
            "wait_share": run.wait_share,
            "error": run.failure.clone().map(|failure| Error::from(failure).to_string()),
        })
    };
    let job = |job: &v1::JobStatus| {
        json!({
            "id": job.job_id,
            "source": job.source,
            "records": job.records,
            "records_per_second": job.records_per_second,
            "demand_records_per_second": job.demand_records_per_second,
            "wait_share": job.wait_share,
            "bottleneck": job.bottleneck().name(),
            "verdict": verdict(job, &status.workers),
            "needed_workers": job.needed_workers,
            "runs": job.runs.iter().map(run).collect::<Value>(),
            "readers": job.readers.iter().map(reader).collect::<Value>(),
            "error": job.failure.clone().map(|failure| Error::from(failure).to_string()),
        })
    };
    let error = |error: &v1::RecentError| {
        json!({
            "age_seconds": error.age_seconds,
            "event": error.event,
            "message": error.message,
            "count": error.count,
        })
    };
    json!({
        "desired_workers": status.desired_workers,
        "bottleneck": status.bottleneck().name(),
        "workers": status.workers.iter().map(worker).collect::<Value>(),
        "jobs": status.jobs.iter().map(job).collect::<Value>(),
        "errors": status.errors.iter().map(error).collect::<Value>(),
    })
}
