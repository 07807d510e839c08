//! A status in words and as JSON, for `forebay status` and the status page alike.

use std::collections::BTreeMap;

use forebay_plan::{Error, ErrorKind};
use forebay_proto::v1;
use serde_json::{Value, json};

const MAX_NAMED_WORKERS: usize = 3;

/// Says who waits for whom in a job.
pub fn verdict(job: &v1::JobStatus, workers: &[v1::WorkerStatus]) -> String {
    let mut verdict = waiting_verdict(job, workers);
    for worker in job.set_aside.iter().take(MAX_NAMED_WORKERS) {
        let what = if worker.is_straggler { "a straggler" } else { "faulty" };
        verdict +=
            &format!("; worker {} is {what}, and is set aside", worker.address.escape_debug());
    }
    if let more @ 1.. = job.set_aside.len().saturating_sub(MAX_NAMED_WORKERS) {
        verdict += &format!(", as are {more} more");
    }
    verdict
}

/// The workers that any job has set aside, by id. A fault counts before slowness.
pub fn set_aside(status: &v1::GetStatusResponse) -> BTreeMap<u64, &v1::SetAsideWorker> {
    let mut workers = Vec::from_iter(status.jobs.iter().flat_map(|job| &job.set_aside));
    workers.sort_by_key(|worker| !worker.is_straggler);
    workers.into_iter().map(|worker| (worker.worker_id, worker)).collect()
}

/// One word for why a worker is set aside.
pub fn cause(worker: &v1::SetAsideWorker) -> &'static str {
    if worker.is_straggler { "straggler" } else { "faulty" }
}

/// Says what a job that is opening waits for.
pub fn opening_verdict(opening: &v1::OpeningStatus) -> String {
    let progress = opening.progress.unwrap_or_default();
    let v1::Progress { shards, shards_indexed, records_measured, records_to_measure, .. } =
        progress;
    let has_tasks = progress.is_counting || shards > 0 || records_to_measure > 0;
    let step = if has_tasks && progress.workers == 0 {
        "no worker can take its tasks".into()
    } else if progress.is_counting {
        "making the data set".into()
    } else if records_to_measure > 0 {
        format!("measured {records_measured} of {records_to_measure} records")
    } else if shards > 0 {
        format!("indexed {shards_indexed} of {shards} shards")
    } else {
        "listing the files".into()
    };
    format!("opening for {:.0} s: {step}", opening.seconds)
}

fn waiting_verdict(job: &v1::JobStatus, workers: &[v1::WorkerStatus]) -> String {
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
    let set_aside = set_aside(status);
    let worker = |worker: &v1::WorkerStatus| {
        let aside = set_aside.get(&worker.worker_id);
        json!({
            "state": if worker.draining { "draining" } else { aside.map_or("serving", |own| cause(own)) },
            "set_aside": aside.map(|own| &own.reason),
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
    let job = |job: &v1::JobStatus| {
        json!({
            "id": job.job_id,
            "team": team_json(&job.team),
            "source": job.source,
            "records": job.records,
            "records_per_second": job.records_per_second,
            "demand_records_per_second": job.demand_records_per_second,
            "wait_share": job.wait_share,
            "bottleneck": job.bottleneck().name(),
            "verdict": verdict(job, &status.workers),
            "needed_workers": job.needed_workers,
            "runs": job.runs.iter().map(|run| run_json(job, run)).collect::<Value>(),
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
    let runs =
        status.jobs.iter().flat_map(|job| job.runs.iter().map(move |run| run_json(job, run)));
    json!({
        "runs": runs.chain(status.openings.iter().map(opening_json)).collect::<Value>(),
        "desired_workers": status.desired_workers,
        "bottleneck": status.bottleneck().name(),
        "workers": status.workers.iter().map(worker).collect::<Value>(),
        "jobs": status.jobs.iter().map(job).collect::<Value>(),
        "errors": status.errors.iter().map(error).collect::<Value>(),
    })
}

fn team_json(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.is_empty())
}

fn run_json(job: &v1::JobStatus, run: &v1::RunStatus) -> Value {
    let error = run.failure.clone().map(Error::from);
    json!({
        "name": run.name,
        "team": team_json(&job.team),
        "host": run.host,
        "job_id": job.job_id,
        "source": job.source,
        "state": match error.as_ref().map(Error::kind) {
            None => "reading",
            Some(ErrorKind::Cancelled) => "cancelled",
            Some(_) => "failed",
        },
        "world_size": run.world_size,
        "readers": run.readers,
        "epoch": run.epoch,
        "records_per_second": run.records_per_second,
        "demand_records_per_second": run.demand_records_per_second,
        "wait_share": run.wait_share,
        "cpu_seconds": run.cpu_seconds,
        "bytes_read": run.bytes_read,
        "needed_workers": run.needed_workers,
        "error": error.map(|error| error.to_string()),
    })
}

/// A run with the same keys as any other, which has no job yet.
fn opening_json(opening: &v1::OpeningStatus) -> Value {
    let v1::OpeningStatus { run: name, team, host, source, readers, .. } = opening.clone();
    let job = v1::JobStatus { team, source, ..Default::default() };
    let mut run = run_json(&job, &v1::RunStatus { name, host, readers, ..Default::default() });
    run["job_id"] = Value::Null;
    run["state"] = "opening".into();
    run["progress"] = opening_verdict(opening).into();
    run
}
