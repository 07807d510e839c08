//! The `forebay` command, shared by the binary and the Python package.
//!
//! Each subcommand is a file with its arguments and a `run`.

mod child;
mod demo;
mod dispatcher;
mod logging;
mod serve;
mod status;
mod stop;
mod worker;

use std::{ffi::OsString, io::Write};

use clap::{Parser, Subcommand};
use forebay_plan::{Error, Result};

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
}

#[derive(Subcommand)]
enum Command {
    /// Run the dispatcher, which accepts jobs and assigns their splits to workers
    Dispatcher(dispatcher::Arguments),
    /// Run a worker, which makes batches and streams them to trainers
    Worker(worker::Arguments),
    /// Run a dispatcher and its workers on this machine
    Serve(serve::Arguments),
    /// Run the whole service and a simulated trainer on photos
    Demo(demo::Arguments),
    /// List a service's workers and jobs
    Status(status::Arguments),
    #[command(flatten)]
    Tool(forebay_tools::Command),
}

/// Runs the command with these arguments, and returns its exit status.
pub fn main(launcher: Launcher, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Arguments::try_parse_from(["forebay".into()].into_iter().chain(arguments)) {
        Ok(arguments) => arguments.command,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    run(launcher, command).unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error}");
        1
    })
}

fn run(launcher: Launcher, command: Command) -> Result<u8> {
    logging::start();
    // Sockets need little CPU: the heavy work has threads of its own.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads((forebay_engine::cpu_quota() / 4).clamp(1, MAX_IO_THREADS))
        .thread_name("forebay-io")
        .enable_all()
        .build()
        .map_err(|error| failed("start threads", error))?;
    let result = runtime.block_on(async {
        match command {
            Command::Dispatcher(arguments) => dispatcher::run(arguments).await.map(|()| 0),
            Command::Worker(arguments) => worker::run(arguments, &launcher).await.map(|()| 0),
            Command::Serve(arguments) => serve::run(arguments, &launcher).await.map(|()| 0),
            Command::Demo(arguments) => demo::run(arguments, &launcher).await,
            Command::Tool(command) => command.run().await,
            Command::Status(arguments) => status::run(arguments).await.map(|()| 0),
        }
    });
    // A read that hangs must not keep the process alive.
    runtime.shutdown_background();
    result
}

/// Prints a line. Unlike `println!`, it does not panic when the output has been closed.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// The error for something that the system would not do.
fn failed(action: &str, error: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("cannot {action}: {error}"))
}
