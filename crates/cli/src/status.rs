//! `forebay status`

use std::time::Duration;

use forebay_dispatcher::report;
use forebay_plan::{Error, Result, human_bytes};
use forebay_proto::{
    access::Credentials,
    from_status, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient},
};

use crate::{DEFAULT_SERVICE, access::Secrets, say};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE: usize = 256 << 20;
/// Of a job with more ranks, only those that wait most are listed.
const MAX_RANKS: usize = 16;
const MAX_ERRORS: usize = 5;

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
        say(format_args!("{:#}", report::to_json(&status)));
        return Ok(());
    }
    say(format_args!("workers: {} (desired: {})", status.workers.len(), status.desired_workers));
    let set_aside = report::set_aside(&status);
    for worker in &status.workers {
        show_worker(worker);
        if let Some(aside) = set_aside.get(&worker.worker_id) {
            say(format_args!("    set aside ({}): {:?}", report::cause(aside), aside.reason));
        }
    }
    say(format_args!("jobs: {}", status.jobs.len()));
    for job in &status.jobs {
        show_job(job, &report::verdict(job, &status.workers));
    }
    for opening in &status.openings {
        let v1::OpeningStatus { run, team, host, source, .. } = opening;
        say(format_args!("  {} in {source:?}", describe_run(run, team, host)));
        say(format_args!("    {}", report::opening_verdict(opening)));
    }
    if !status.errors.is_empty() {
        say("recent errors:");
    }
    for error in status.errors.iter().take(MAX_ERRORS) {
        show_error(error);
    }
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

fn show_error(error: &v1::RecentError) {
    let v1::RecentError { age_seconds, event, message, count, .. } = error;
    let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
    say(format_args!("  {age_seconds:.0} s ago, {event}{times}: {message:?}"));
}

fn describe_run(name: &str, team: &str, host: &str) -> String {
    let name = if name.is_empty() { "with no name".into() } else { format!("{name:?}") };
    let team = if team.is_empty() { String::new() } else { format!(" of team {team}") };
    let host = if host.is_empty() { String::new() } else { format!(" on {}", host.escape_debug()) };
    format!("run {name}{team}{host}")
}

fn show_run(run: &v1::RunStatus, team: &str) {
    let name = describe_run(&run.name, team, &run.host);
    if let Some(failure) = run.failure.clone() {
        return say(format_args!("    {name} failed: {:?}", Error::from(failure).to_string()));
    }
    say(format_args!(
        "    {name}: {} of {} ranks, epoch {}, {:.0} records a second, waiting {:.0}% of the time",
        run.readers,
        run.world_size,
        run.epoch,
        run.records_per_second,
        100.0 * run.wait_share,
    ));
    let (cpu, read) = (run.cpu_seconds, human_bytes(run.bytes_read));
    say(format_args!(
        "      {cpu:.0} s of CPU, {read} read; needs {:.1} workers",
        run.needed_workers
    ));
}

fn show_job(job: &v1::JobStatus, verdict: &str) {
    say(format_args!("  {}  {} records in {:?}", job.job_id, job.records, job.source));
    say(format_args!("    {verdict}"));
    say(format_args!(
        "    {:.0} records a second of the {:.0} wanted; needs {:.1} workers",
        job.records_per_second, job.demand_records_per_second, job.needed_workers
    ));
    for run in &job.runs {
        show_run(run, &job.team);
    }
    let mut readers: Vec<_> = job.readers.iter().collect();
    readers.sort_by(|a, b| b.wait_share.total_cmp(&a.wait_share));
    readers.truncate(MAX_RANKS);
    readers.sort_by_key(|reader| (&reader.run, reader.rank));
    for reader in readers {
        let v1::Report { epoch, position, buffered, prefetch, .. } =
            reader.report.unwrap_or_default();
        say(format_args!(
            "    rank {} of {}{}: epoch {epoch}, position {position}, {:.0} records a second, waiting {:.0}% of the time, {buffered} of {prefetch} batches ready",
            reader.rank,
            reader.world_size,
            if reader.run.is_empty() { String::new() } else { format!(" in {:?}", reader.run) },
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
    let get = async |mut client: Client| client.get_status(v1::GetStatusRequest {}).await;
    call(service, credentials, get).await
}

pub(crate) type Client = DispatcherServiceClient<transport::Channel>;

/// Makes one call to a dispatcher.
pub(crate) async fn call<T>(
    service: &str,
    credentials: &Credentials,
    method: impl AsyncFnOnce(Client) -> Result<tonic::Response<T>, tonic::Status>,
) -> Result<T> {
    let call = async {
        let client = Client::new(transport::connect(service, credentials).await?);
        Ok(method(client.max_decoding_message_size(MAX_RESPONSE))
            .await
            .map_err(from_status)?
            .into_inner())
    };
    let answer = tokio::time::timeout(TIMEOUT, call)
        .await
        .unwrap_or_else(|_| Err(Error::unavailable("it does not answer")));
    answer.map_err(|error| error.context(format_args!("the dispatcher at {service}")))
}
