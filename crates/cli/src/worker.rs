//! `forebay worker`

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::builder::RangedU64ValueParser;
use forebay_engine::{Python, Resources, SpillOptions};
use forebay_plan::{Result, human_bytes};
use forebay_telemetry::Telemetry;
use forebay_worker::Config;
use tokio::sync::oneshot;

use crate::{DEFAULT_SERVICE, Launcher, access::Serving, stop::Stop};

const MIN_MEMORY: u64 = 16 << 20;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The dispatcher's address. The worker waits for it
    #[arg(long, env = "FOREBAY_DISPATCHER", value_name = "ADDR", default_value = DEFAULT_SERVICE)]
    dispatcher: String,
    /// The address to listen on. Port 0 takes a free one
    #[arg(long, env = "FOREBAY_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
    /// The host, or host and port, at which trainers and other workers reach this one [default: the --listen address, or for 0.0.0.0 the address from which it reaches the dispatcher]
    #[arg(long, env = "FOREBAY_ADVERTISE", value_name = "ADDR")]
    advertise: Option<String>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    serving: Serving,
}

/// What one worker may use.
#[derive(clap::Args)]
pub(crate) struct Limits {
    /// A worker's threads for CPU work [default: the CPU quota]
    #[arg(long, env = "FOREBAY_THREADS", value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    threads: Option<usize>,
    /// A worker's memory budget, such as 2GiB [default: 60% of the container's limit; with none, 128MiB a thread and at least 2GiB]
    #[arg(long, env = "FOREBAY_MEMORY", value_name = "SIZE", value_parser = memory)]
    memory: Option<u64>,
    /// Where a worker unpacks compressed shards and row groups that do not fit its memory [default: spill, in the user's cache folder]
    #[arg(long, env = "FOREBAY_SPILL", value_name = "DIR")]
    spill: Option<PathBuf>,
    /// The most that a worker keeps in the --spill folder, such as 50GiB [default: half of the free space]
    #[arg(long, env = "FOREBAY_SPILL_SIZE", value_name = "SIZE", value_parser = forebay_plan::parse_bytes)]
    spill_size: Option<u64>,
    /// How long a stage may spend on a few records before their job fails
    #[arg(long, env = "FOREBAY_STAGE_TIMEOUT", value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    stage_timeout: Duration,
    /// How long a worker goes on serving its trainers after SIGTERM
    #[arg(long, env = "FOREBAY_DRAIN_TIMEOUT", value_name = "SECONDS", default_value = "20", value_parser = seconds)]
    drain_timeout: Duration,
    /// The Python modules whose functions and data sets a job may use
    #[arg(long, env = "FOREBAY_ALLOW_PYTHON", value_name = "MODULE", num_args = 1.., value_delimiter = ',')]
    allow_python: Vec<String>,
    /// How many Python processes a worker runs. For code that waits on IO, give more than --threads, which then rises to match [default: one for each thread]
    #[arg(long, env = "FOREBAY_PROCESSES", value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    processes: Option<usize>,
    /// The most loaders that a worker serves at once
    #[arg(long, env = "FOREBAY_MAX_STREAMS", value_name = "N", default_value = "4096", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_streams: usize,
}

impl Limits {
    /// The resources of each of `workers` workers that share this machine.
    pub fn resources(&self, workers: usize) -> Resources {
        let threads = self.threads.unwrap_or_else(|| forebay_engine::cpu_quota().div_ceil(workers));
        let shared =
            || (forebay_engine::default_memory(threads * workers) / workers as u64).max(MIN_MEMORY);
        Resources {
            // A thread waits for each call.
            threads: threads.max(self.processes.unwrap_or(0)),
            memory: self.memory.unwrap_or_else(shared),
            stage_timeout: self.stage_timeout,
        }
    }

    /// The flags that give one of `workers` workers its share.
    pub fn flags(&self, workers: usize) -> Vec<OsString> {
        let Resources { threads, memory, stage_timeout } = self.resources(workers);
        let mut flags = vec![
            format!("--threads={threads}"),
            format!("--memory={memory}"),
            format!("--stage-timeout={}", stage_timeout.as_secs_f64()),
            format!("--drain-timeout={}", self.drain_timeout.as_secs_f64()),
            format!("--max-streams={}", self.max_streams),
        ];
        flags.extend(self.allow_python.iter().map(|module| format!("--allow-python={module}")));
        flags.extend(self.processes.map(|count| format!("--processes={count}")));
        flags.extend(self.spill_size.map(|size| format!("--spill-size={size}")));
        let mut flags: Vec<_> = flags.into_iter().map(OsString::from).collect();
        if let Some(folder) = &self.spill {
            flags.extend(["--spill".into(), folder.into()]);
        }
        flags
    }
}

/// The allocator's huge pages save 5 to 13% of the CPU time, but their unused parts come to 45 MiB,
/// and to up to a third of the buffers on them. So a small budget does without them, and a larger one
/// has them for its first sixth. Returns the bytes to set aside for that.
#[cfg(target_os = "linux")]
fn limit_huge_pages(memory: u64) -> u64 {
    const MIN_MEMORY_FOR_HUGE_PAGES: u64 = 512 << 20;
    let turn_off = || {
        if let Err(error) = rustix::thread::disable_transparent_huge_pages(true) {
            tracing::debug!("cannot turn off huge pages: {error}");
        }
    };
    if memory < MIN_MEMORY_FOR_HUGE_PAGES {
        turn_off();
        return 0;
    }
    tokio::spawn(async move {
        while (forebay_columns::pool_usage().live as u64) < memory / 6 {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        turn_off();
    });
    memory / 16
}

#[cfg(not(target_os = "linux"))]
fn limit_huge_pages(_: u64) -> u64 {
    0
}

pub(crate) async fn run(
    arguments: Arguments,
    launcher: &Launcher,
    telemetry: &Telemetry,
) -> Result<()> {
    let Arguments { dispatcher, listen, advertise, limits, serving } = arguments;
    let (mut stop, resources) = (Stop::new()?, limits.resources(1));
    let interpreter = match launcher {
        Launcher::Python(interpreter) => Some(interpreter.clone()),
        Launcher::Binary => None,
    };
    let python = Python { interpreter, modules: limits.allow_python };
    let config = Config {
        dispatcher,
        advertise,
        resources,
        allocator_bytes: limit_huge_pages(resources.memory),
        spill: SpillOptions { folder: limits.spill, size: limits.spill_size, is_shared: false },
        drain_timeout: limits.drain_timeout,
        python,
        processes: limits.processes.unwrap_or(resources.threads),
        max_streams: limits.max_streams,
    };
    let (server, http) = serving.bind(&listen, telemetry).await?;
    tracing::info!(
        "worker starting with {} threads and {}",
        resources.threads,
        human_bytes(resources.memory)
    );
    let (drain, draining) = oneshot::channel();
    // The first signal drains, and a second one stops at once.
    let signals = async {
        stop.requested().await;
        let _ = drain.send(());
        stop.requested().await;
    };
    tokio::select! {
        result = forebay_worker::run(server, http, config, Box::pin(async { drop(draining.await) })) => result,
        () = signals => Ok(()),
    }
}

fn memory(text: &str) -> Result<u64, String> {
    let bytes = forebay_plan::parse_bytes(text)?;
    if bytes < MIN_MEMORY {
        return Err(format!(
            "a worker needs at least {}; write a unit, as in 2GiB",
            human_bytes(MIN_MEMORY)
        ));
    }
    Ok(bytes)
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim_end_matches('s').parse().ok().filter(|seconds| *seconds < 1e9);
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "write a number of seconds, such as 30 or 0.5".into())
}
