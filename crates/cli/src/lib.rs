//! The `forebay` command, shared by the binary and the Python package.
//!
//! Each subcommand is a file with its arguments and a `run`.

mod access;
mod cancel;
mod child;
mod completions;
mod demo;
mod dispatcher;
mod serve;
mod status;
mod stop;
mod worker;

use std::{ffi::OsString, io::Write};

use clap::{Parser, Subcommand, ValueEnum};
use forebay_plan::{Error, Result};
use forebay_telemetry::Telemetry;

pub use child::Launcher;

/// Where a dispatcher listens unless told otherwise.
const DEFAULT_SERVICE: &str = "127.0.0.1:5050";
const MAX_IO_THREADS: usize = 8;

/// A data-loading service that keeps accelerators fed.
#[derive(Parser)]
#[command(name = "forebay", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How logs are written to standard error
    #[arg(
        long,
        global = true,
        env = "FOREBAY_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run the dispatcher, which accepts pipelines from trainers and divides the work among workers
    Dispatcher(dispatcher::Arguments),
    /// Run a worker, which makes batches and streams them to trainers
    Worker(worker::Arguments),
    /// Run a dispatcher and its workers on this machine
    Serve(serve::Arguments),
    /// Try Forebay: run a service and a simulated trainer on photos
    Demo(demo::Arguments),
    /// Show a service's workers and jobs, and who is waiting for whom
    Status(status::Arguments),
    /// End a training run. Its trainers get an error with the reason
    Cancel(cancel::Arguments),
    #[command(flatten)]
    Tool(forebay_tools::Command),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Arguments),
}

/// Runs the command with these arguments, and returns its exit status.
pub fn main(launcher: Launcher, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, log_format } =
        match Arguments::try_parse_from(["forebay".into()].into_iter().chain(arguments)) {
            Ok(arguments) => arguments,
            Err(error) => {
                let _ = error.print();
                return error.exit_code() as u8;
            }
        };
    forebay_telemetry::logs::start(log_format == LogFormat::Json);
    run(launcher, command, log_format).unwrap_or_else(|error| {
        match log_format {
            LogFormat::Text => drop(writeln!(std::io::stderr(), "error: {error}")),
            LogFormat::Json => tracing::error!("{error}"),
        }
        1
    })
}

fn run(launcher: Launcher, command: Command, log_format: LogFormat) -> Result<u8> {
    // Sockets need little CPU: the heavy work has threads of its own.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads((forebay_engine::cpu_quota() / 4).clamp(1, MAX_IO_THREADS))
        .thread_name("forebay-io")
        .enable_all()
        .build()
        .map_err(|error| failed("start threads", error))?;
    let result = runtime.block_on(async {
        match command {
            Command::Dispatcher(arguments) => {
                observed("forebay-dispatcher", async |telemetry| {
                    dispatcher::run(arguments, telemetry, log_format).await
                })
                .await
            }
            Command::Worker(arguments) => {
                observed("forebay-worker", async |telemetry| {
                    worker::run(arguments, &launcher, telemetry).await
                })
                .await
            }
            Command::Serve(arguments) => {
                observed("forebay-dispatcher", async |telemetry| {
                    serve::run(arguments, &launcher, telemetry, log_format).await
                })
                .await
            }
            Command::Demo(arguments) => demo::run(arguments, &launcher).await,
            Command::Tool(command) => command.run().await,
            Command::Status(arguments) => status::run(arguments).await.map(|()| 0),
            Command::Cancel(arguments) => cancel::run(arguments).await.map(|()| 0),
            Command::Completions(arguments) => completions::run(arguments).map(|()| 0),
        }
    });
    // A read that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// Runs a server with its telemetry.
async fn observed(
    service: &'static str,
    server: impl AsyncFnOnce(&Telemetry) -> Result<()>,
) -> Result<u8> {
    let telemetry = Telemetry::start(service)?;
    let result = server(&telemetry).await;
    telemetry.stop().await;
    result.map(|()| 0)
}

/// Prints a line. Unlike `println!`, it does not panic when the output has been closed.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// The error for something that the system would not do.
fn failed(action: &str, error: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("cannot {action}: {error}"))
}
