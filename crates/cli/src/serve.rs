//! `forebay serve`

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use clap::builder::RangedU64ValueParser;
use forebay_plan::{Error, Result};
use forebay_telemetry::Telemetry;
use tokio::{process::Command, sync::watch, task::JoinSet};

use crate::{Launcher, LogFormat, dispatcher, failed, stop::Stop, worker::Limits};

/// A worker that fails by itself sooner than this would only fail again.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
const RESTART_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How many worker processes to run. They share the machine's threads and memory
    #[arg(long, env = "FOREBAY_WORKERS", value_name = "N", default_value = "1", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    workers: usize,
    /// The host name or IP address at which trainers reach this machine [default: where it listens, or else its name]
    #[arg(long, env = "FOREBAY_ADVERTISE", value_name = "HOST")]
    advertise: Option<String>,
    /// The ports that the workers listen on, one for each, such as 5051,5052 or 5051-5058 [default: free ones]
    #[arg(long, env = "FOREBAY_WORKER_PORTS", value_name = "PORTS", value_delimiter = ',', value_parser = ports)]
    worker_ports: Vec<RangeInclusive<u16>>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    dispatcher: dispatcher::Arguments,
}

pub(crate) async fn run(
    arguments: Arguments,
    launcher: &Launcher,
    telemetry: &Telemetry,
    log_format: LogFormat,
) -> Result<()> {
    let mut stop = Stop::new()?;
    let ports = worker_ports(&arguments.worker_ports, arguments.workers)?;
    let mut variables = arguments.dispatcher.serving.variables();
    if log_format == LogFormat::Json {
        variables.push(("FOREBAY_LOG_FORMAT", "json".into()));
    }
    let (server, http, mut config) = arguments.dispatcher.bind(telemetry, log_format).await?;
    config.starts_workers = true;
    let noun = if arguments.workers == 1 { "worker" } else { "workers" };
    tracing::info!(
        "starting {} {noun}; trainers may connect now, and will wait",
        arguments.workers
    );
    let (address, advertise) =
        (server.address(), arguments.advertise.filter(|host| !host.is_empty()));
    // The workers' route to the dispatcher is the loopback, which tells them no address of use.
    let (dispatcher, advertise) = match address.ip() {
        ip if !ip.is_unspecified() => (address, advertise),
        ip => {
            let loopback =
                if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            (SocketAddr::new(loopback, address.port()), advertise.or_else(host_name))
        }
    };
    let (stopping, mut workers) = (watch::Sender::new(false), JoinSet::new());
    for port in ports {
        let mut command = launcher.command("worker")?;
        command
            .arg(format!("--dispatcher={dispatcher}"))
            .args(arguments.limits.flags(arguments.workers));
        command
            .arg(format!("--listen={}", SocketAddr::new(address.ip(), port)))
            .env("FOREBAY_ADVERTISE", advertise.as_deref().unwrap_or_default())
            .env_remove("FOREBAY_HTTP")
            .envs(variables.clone());
        workers.spawn(supervise(command, stopping.subscribe()));
    }
    let mut outcome = Ok(());
    // The dispatcher outlasts the workers, so that they can drain.
    let workers_ended = async {
        tokio::select! {
            () = stop.requested() => {}
            Some(Ok(Err(error))) = workers.join_next() => outcome = Err(error),
        }
        stopping.send_replace(true);
        tokio::select! {
            () = async { while workers.join_next().await.is_some() {} } => {}
            () = stop.requested() => {}
        }
    };
    let served = forebay_dispatcher::run(server, http, config, Box::pin(workers_ended)).await;
    workers.shutdown().await;
    served.and(outcome)
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("write a port or a range of them, such as 5051 or 5051-5058".into()),
    }
}

/// A port for each worker. Port 0 takes a free one.
fn worker_ports(given: &[RangeInclusive<u16>], workers: usize) -> Result<Vec<u16>> {
    let ports: BTreeSet<_> = given.iter().cloned().flatten().collect();
    match ports.len() {
        0 => Ok(vec![0; workers]),
        count if count < workers => Err(Error::pipeline(format!(
            "--worker-ports names {count} different ports for {workers} workers; name one for each"
        ))),
        _ => Ok(ports.into_iter().take(workers).collect()),
    }
}

fn host_name() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?.trim().into())
}

/// Keeps one worker running until told to stop, then waits for it to drain.
async fn supervise(mut command: Command, mut stopping: watch::Receiver<bool>) -> Result<()> {
    while !*stopping.borrow() {
        let (mut child, started) =
            (command.spawn().map_err(|error| failed("start a worker", error))?, Instant::now());
        // Waiting would close it, which tells the worker to stop.
        let stdin = child.stdin.take();
        let exited = tokio::select! {
            status = child.wait() => Some(status.map_err(|error| failed("watch a worker", error))?),
            _ = stopping.changed() => None,
        };
        drop(stdin);
        match exited {
            None => drop(child.wait().await),
            Some(status)
                if status.code().is_some_and(|code| code != 0)
                    && started.elapsed() < HEALTHY_AFTER =>
            {
                return Err(Error::unavailable(format!("a worker could not start ({status})")));
            }
            Some(status) => {
                tracing::warn!("a worker ended ({status}), so another is starting");
                tokio::time::sleep(RESTART_DELAY).await;
            }
        }
    }
    Ok(())
}
