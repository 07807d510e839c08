//! `forebay status`

use std::time::Duration;

use forebay_plan::{Error, Result, human_bytes};
use forebay_proto::{
    from_status, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient},
};
use serde_json::{Value, json};

use crate::{DEFAULT_SERVICE, say};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The dispatcher's address
    #[arg(long, env = "FOREBAY_SERVICE", value_name = "ADDR", default_value = DEFAULT_SERVICE)]
    service: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let status = fetch(&arguments.service).await?;
    if arguments.json {
        say(format_args!("{:#}", to_json(&status)));
        return Ok(());
    }
    say(format_args!("workers: {}", status.workers.len()));
    for v1::WorkerStatus { address, threads, memory_bytes, draining, records, .. } in
        &status.workers
    {
        let (memory, draining) =
            (human_bytes(*memory_bytes), if *draining { ", draining" } else { "" });
        say(format_args!(
            "  {}  {threads} threads, {memory}, {records} records made{draining}",
            address.escape_debug()
        ));
    }
    say(format_args!("jobs: {}", status.jobs.len()));
    for job in &status.jobs {
        say(format_args!("  {}  {} records in {:?}", job.job_id, job.records, job.source));
        for reader in &job.readers {
            let v1::Report { epoch, position, .. } = reader.report.unwrap_or_default();
            say(format_args!(
                "    rank {} of {}: epoch {epoch}, position {position}",
                reader.rank, reader.world_size
            ));
        }
    }
    Ok(())
}

pub(crate) async fn fetch(service: &str) -> Result<v1::GetStatusResponse> {
    let call = async {
        let mut client = DispatcherServiceClient::new(transport::connect(service).await?);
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
        })
    };
    let job = |job: &v1::JobStatus| {
        json!({
            "id": job.job_id,
            "source": job.source,
            "records": job.records,
            "readers": job.readers.iter().map(reader).collect::<Value>(),
            "error": job.failure.clone().map(|failure| Error::from(failure).to_string()),
        })
    };
    json!({
        "workers": status.workers.iter().map(worker).collect::<Value>(),
        "jobs": status.jobs.iter().map(job).collect::<Value>(),
    })
}
