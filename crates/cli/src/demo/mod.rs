//! `forebay demo`: a dispatcher and two workers as child processes, and this one as the trainer.

mod photos;

use std::{
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use forebay_client::{Feature, Loader, LoaderOptions, sources::read_tfrecord};
use forebay_plan::{DType, Error, Result};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

use crate::{Launcher, dispatcher::LISTENING, failed, say, stop::Stop, worker::seconds};

const WORKERS: usize = 2;
const BATCH_SIZE: u32 = 64;
const BAR_WIDTH: usize = 30;
/// By convention, the exit status after Ctrl-C.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A folder of JPEG or PNG photos [default: generated ones]
    photos: Option<PathBuf>,
    /// How many steps the trainer takes
    #[arg(long, value_name = "N", default_value = "150", value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// How long each step takes on the simulated accelerator
    #[arg(long, value_name = "SECONDS", default_value = "0.04", value_parser = seconds)]
    step_time: Duration,
}

pub(crate) async fn run(arguments: Arguments, launcher: &Launcher) -> Result<u8> {
    let mut stop = Stop::new()?;
    let folder = tempfile::Builder::new().prefix("forebay-demo-").tempdir();
    let (folder, mut servers) =
        (folder.map_err(|error| failed("make a temporary folder", error))?, Vec::new());
    let result = tokio::select! {
        result = demonstrate(&arguments, launcher, folder.path(), &mut servers) => result.map(|()| 0),
        () = stop.requested() => Ok(INTERRUPTED),
    };
    for server in servers.iter_mut().rev() {
        let _ = server.kill().await;
    }
    result
}

async fn demonstrate(
    arguments: &Arguments,
    launcher: &Launcher,
    folder: &Path,
    servers: &mut Vec<Child>,
) -> Result<()> {
    let photos =
        arguments.photos.as_deref().map_or_else(|| Ok(photos::generate()), photos::find)?;
    let origin = if arguments.photos.is_some() { "" } else { "generated " };
    say(format_args!("Writing {} {origin}photos as TFRecord shards.", photos.len()));
    let shards = photos::write_shards(&photos, folder).await?;
    let service = start_service(launcher, folder, servers).await?;
    say(format_args!("Started a dispatcher at {service} and {WORKERS} workers."));
    let features = [("image", DType::Bytes), ("label", DType::I64)];
    let pipeline = read_tfrecord(shards)
        .shuffle()
        .repeat(None)
        .parse_example(features.map(|(name, dtype)| (name, Feature::fixed_len(&[], dtype))))
        .decode_image("image")
        .random_resized_crop("image", 224)
        .random_flip("image")
        .skip_errors()
        .batch(BATCH_SIZE)
        .take(arguments.steps);
    let options = LoaderOptions::new()
        .service(service)
        .no_credentials()
        .rank(0, 1)
        .timeout(Duration::from_secs(30));
    train(Loader::open(&pipeline, options).await?, arguments).await
}

async fn start_service(
    launcher: &Launcher,
    folder: &Path,
    servers: &mut Vec<Child>,
) -> Result<String> {
    let command = |subcommand| {
        let mut command = launcher.command(subcommand)?;
        // Settings meant for a real service have no place here.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"FOREBAY_"))
        {
            command.env_remove(name);
        }
        command
            .env(crate::child::PARENT_VARIABLE, "1")
            .env("FOREBAY_LOG", "warn")
            .env("FOREBAY_CACHE", folder.join("indexes"));
        Ok::<_, Error>(command)
    };
    let mut dispatcher = command("dispatcher")?;
    dispatcher.args(["--listen=127.0.0.1:0", "--allow"]).arg(folder).stdout(Stdio::piped());
    let mut dispatcher =
        dispatcher.spawn().map_err(|error| failed("start the dispatcher", error))?;
    let (output, mut line) = (dispatcher.stdout.take(), String::new());
    servers.push(dispatcher);
    if let Some(output) = output {
        let _ = BufReader::new(output).read_line(&mut line).await;
    }
    let service = line
        .trim()
        .strip_prefix(LISTENING)
        .ok_or_else(|| Error::unavailable("the dispatcher did not start"))?;
    let threads = forebay_engine::cpu_quota().div_ceil(WORKERS);
    for _ in 0..WORKERS {
        let worker = command("worker")?
            .arg(format!("--dispatcher={service}"))
            .arg(format!("--threads={threads}"))
            .spawn();
        servers.push(worker.map_err(|error| failed("start a worker", error))?);
    }
    Ok(service.into())
}

async fn train(mut loader: Loader, &Arguments { steps, step_time, .. }: &Arguments) -> Result<()> {
    say(format_args!(
        "Training for {steps} steps of {step_time:?}, on batches of {BATCH_SIZE} augmented 224x224 crops."
    ));
    let (mut epoch, asked) = (loader.epoch(), Instant::now());
    let mut batch = epoch.next().await;
    let (start, mut waited, mut step, mut images) = (Instant::now(), Duration::ZERO, 0, 0);
    while let Some(rows) = batch.transpose()?.map(|batch| batch.rows) {
        tokio::time::sleep(step_time).await;
        (step, images) = (step + 1, images + rows);
        show_progress(step, steps, images as f64 / start.elapsed().as_secs_f64());
        let stepped = Instant::now();
        batch = epoch.next().await;
        waited += stepped.elapsed();
    }
    let (seconds, waited) = (start.elapsed().as_secs_f64(), waited.as_secs_f64());
    say(format_args!("First batch:     {:.2} s", (start - asked).as_secs_f64()));
    say(format_args!(
        "Throughput:      {:.0} images/s ({images} in {seconds:.1} s)",
        images as f64 / seconds
    ));
    say(format_args!(
        "Trainer waiting: {waited:.2} s, {:.1}% of the time",
        100.0 * waited / seconds
    ));
    Ok(())
}

/// A bar on a terminal, and otherwise a line for each tenth.
fn show_progress(step: u64, steps: u64, rate: f64) {
    let (mut output, done) =
        (std::io::stdout(), (step as f64 / steps as f64 * BAR_WIDTH as f64) as usize);
    let line =
        format!("[{:<BAR_WIDTH$}] step {step}/{steps}, {rate:.0} images/s", "#".repeat(done));
    if output.is_terminal() {
        let _ = write!(output, "\r{line} {}", if step == steps { "\n" } else { "" })
            .and_then(|()| output.flush());
    } else if step.is_multiple_of(steps.div_ceil(10)) || step == steps {
        say(line);
    }
}
