//! `forebay status`

use std::time::Duration;

use forebay_plan::{Error, Result, human_bytes};
use forebay_proto::{
    access::Credentials,
    from_status, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient},
};
use serde_json::{Value, json};

use crate::{DEFAULT_SERVICE, access::Secrets, say};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE: usize = 256 << 20;
/// Of a job with more ranks, only those that wait most are listed.
const MAX_RANKS: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The dispatcher's address
    #[arg(long, env = "FOREBAY_SERVICE", value_name = "ADDR", default_value = DEFAULT_SERVICE)]
    service: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secrets: Secrets,
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let status = fetch(&arguments.service, &arguments.secrets.load()?).await?;
    if arguments.json {
        say(format_args!("{:#}", to_json(&status)));
        return Ok(());
    }
    say(format_args!("workers: {} (desired: {})", status.workers.len(), status.desired_workers));
    status.workers.iter().for_each(show_worker);
    say(format_args!("jobs: {}", status.jobs.len()));
    status
        .jobs
        .iter()
        .for_each(|job| show_job(job, status.workers.iter().any(|worker| !worker.draining)));
    Ok(())
}

fn show_worker(worker: &v1::WorkerStatus) {
    say(format_args!(
        "  {}  {} threads, {}, {} records made, {:.0} a second, {:.0}% busy, {:.0}% waiting for storage{}",
        worker.address.escape_debug(),
        worker.threads,
        human_bytes(worker.memory_bytes),
        worker.records,
        worker.records_per_second,
        100.0 * worker.busy_share,
        100.0 * worker.storage_share,
        if worker.draining { ", draining" } else { "" },
    ));
}

fn show_job(job: &v1::JobStatus, has_workers: bool) {
    say(format_args!("  {}  {} records in {:?}", job.job_id, job.records, job.source));
    let verdict = match (job.failure.clone(), job.bottleneck()) {
        (Some(failure), _) => format!("failed: {:?}", Error::from(failure).to_string()),
        _ if job.readers.is_empty() => "closing: no trainer reads it".into(),
        _ if !has_workers => "trainers wait for a worker: there is none".into(),
        (_, v1::Bottleneck::Cpu) => "trainers wait for the workers' CPUs: add workers".into(),
        (_, v1::Bottleneck::Storage) => "trainers wait for workers, which wait for storage".into(),
        (_, v1::Bottleneck::Network) => {
            "trainers wait for the network: the workers have time to spare".into()
        }
        _ => "trainers are fed: the workers wait for them".into(),
    };
    say(format_args!("    {verdict}"));
    say(format_args!(
        "    {:.0} records a second of the {:.0} wanted; needs {:.1} workers",
        job.records_per_second, job.demand_records_per_second, job.needed_workers
    ));
    let mut readers: Vec<_> = job.readers.iter().collect();
    readers.sort_by(|a, b| b.wait_share.total_cmp(&a.wait_share));
    readers.truncate(MAX_RANKS);
    readers.sort_by_key(|reader| reader.rank);
    for reader in readers {
        let v1::Report { epoch, position, buffered, prefetch, .. } =
            reader.report.unwrap_or_default();
        say(format_args!(
            "    rank {} of {}: epoch {epoch}, position {position}, {:.0} records a second, waiting {:.0}% of the time, {buffered} of {prefetch} batches ready",
            reader.rank,
            reader.world_size,
            reader.records_per_second,
            100.0 * reader.wait_share,
        ));
    }
    if job.readers.len() > MAX_RANKS {
        say(format_args!("    and {} ranks that wait less", job.readers.len() - MAX_RANKS));
    }
}

pub(crate) async fn fetch(
    service: &str,
    credentials: &Credentials,
) -> Result<v1::GetStatusResponse> {
    let call = async {
        let mut client =
            DispatcherServiceClient::new(transport::connect(service, credentials).await?)
                .max_decoding_message_size(MAX_RESPONSE);
        Ok(client.get_status(v1::GetStatusRequest {}).await.map_err(from_status)?.into_inner())
    };
    let status = tokio::time::timeout(TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err(Error::unavailable("it does not answer")));
    status.map_err(|error| error.context(format_args!("the dispatcher at {service}")))
}

fn to_json(status: &v1::GetStatusResponse) -> Value {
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
            "records_per_second": reader.records_per_second,
            "demand_records_per_second": reader.demand_records_per_second,
            "wait_share": reader.wait_share,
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
            "needed_workers": job.needed_workers,
            "readers": job.readers.iter().map(reader).collect::<Value>(),
            "error": job.failure.clone().map(|failure| Error::from(failure).to_string()),
        })
    };
    json!({
        "desired_workers": status.desired_workers,
        "bottleneck": status.bottleneck().name(),
        "workers": status.workers.iter().map(worker).collect::<Value>(),
        "jobs": status.jobs.iter().map(job).collect::<Value>(),
    })
}
