//! `forebay serve`

use std::time::{Duration, Instant};

use clap::builder::RangedU64ValueParser;
use forebay_plan::{Error, Result};
use tokio::{process::Command, sync::watch, task::JoinSet};

use crate::{Launcher, dispatcher, failed, stop::Stop, worker::Limits};

/// A worker that fails by itself sooner than this would only fail again.
const HEALTHY_AFTER: Duration = Duration::from_secs(2);
const RESTART_DELAY: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// How many worker processes to run. They share the machine's threads and memory
    #[arg(long, env = "FOREBAY_WORKERS", value_name = "N", default_value = "1", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    workers: usize,
    #[command(flatten)]
    dispatcher: dispatcher::Arguments,
    #[command(flatten)]
    limits: Limits,
}

pub(crate) async fn run(arguments: Arguments, launcher: &Launcher) -> Result<()> {
    let mut stop = Stop::new()?;
    let (listener, address, config) = arguments.dispatcher.bind().await?;
    let (stopping, mut workers) = (watch::Sender::new(false), JoinSet::new());
    for _ in 0..arguments.workers {
        let mut command = launcher.command("worker")?;
        command
            .arg(format!("--dispatcher={address}"))
            .args(arguments.limits.flags(arguments.workers));
        command
            .arg(format!("--listen={}", std::net::SocketAddr::new(address.ip(), 0)))
            .env_remove("FOREBAY_ADVERTISE");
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
    let served = forebay_dispatcher::run(listener, config, workers_ended).await;
    workers.shutdown().await;
    served.and(outcome)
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
