//! `forebay bench`: runs a pipeline alone, and says how fast it is and what limits it.

mod trace;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    time::{Duration, Instant},
};

use forebay_client::{Limit, Loader, LoaderOptions, Stats};
use forebay_plan::{Error, Result};
use forebay_storage::Storage;
use serde_json::{Value, json};

use self::trace::Trace;
use crate::{
    inspect,
    source::{self, Data},
    text::{count, quoted, say, some_of, visible},
};

const MAX_SECONDS: f64 = 86_400.0;

/// The arguments of `forebay bench`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// Read from this dispatcher [default: in this process]
    #[arg(long, env = "FOREBAY_SERVICE", value_name = "ADDR")]
    service: Option<String>,
    /// How long to run after the first batch
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    duration: Duration,
    /// Simulate a trainer that takes this long for each batch, such as 80ms or 0.08
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = time)]
    step_time: Duration,
    /// The threads to use in this process [default: the CPU quota]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The memory budget in this process, such as 2GiB [default: a worker's]
    #[arg(long, value_name = "SIZE", value_parser = forebay_plan::parse_bytes)]
    memory: Option<u64>,
    /// Write a timeline that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// A folder or bucket to keep indexes in [default: the user's cache folder]
    #[arg(long, env = "FOREBAY_INDEX", value_name = "URL")]
    index: Option<String>,
}

/// What came after the first batch, which also pays for starting up.
#[derive(Default)]
struct Run {
    batches: u64,
    records: u64,
    seconds: f64,
}

pub(crate) async fn run(arguments: Arguments, storage: &Storage) -> Result<()> {
    let Arguments { data, service, index, threads, memory, .. } = &arguments;
    let mut pipeline = data.pipeline(storage).await?;
    if !data.is_pipeline_file() {
        pipeline = inspect::suggest(pipeline, storage, index.as_deref()).await?;
    }
    let mut options = source::options(index.as_deref()).service(service.as_deref().unwrap_or(""));
    options = threads.iter().copied().fold(options, LoaderOptions::threads);
    options = memory.iter().copied().fold(options, LoaderOptions::memory);
    let pipeline = forebay_client::Pipeline::from_parts(pipeline, None);
    let mut loader = Loader::open(&pipeline, options).await?;
    if loader.len() == Some(0) {
        return Err(Error::pipeline("the pipeline yields no batches, so there is nothing to time"));
    }

    let mut trace = arguments.trace.as_deref().map(Trace::create).transpose()?;
    let run = measure(&mut loader, &arguments, trace.as_mut()).await;
    trace.map(Trace::save).transpose()?;
    let (run, mut stats) = (run?, loader.stats());
    if arguments.step_time.is_zero() && stats.limit == Some(Limit::Trainer) {
        // There is no trainer to blame.
        stats.limit = Some(Limit::Stage);
        stats.bottleneck = stats.stages.first().map(|stage| stage.0.clone());
        stats.remedy = Some("batches come as fast as one loop takes them; make them larger".into());
    }
    if arguments.json {
        say(format_args!("{:#}", to_json(&run, &stats)));
    } else {
        let records = count((run.records as f64 / run.seconds).round() as u64, "record");
        say(format_args!("rate: {records}/s, {:.1} batches/s", run.batches as f64 / run.seconds));
        if !stats.shares.is_empty() {
            let share = |(name, share): &(String, f64)| {
                format!("{:.1}% from {}", 100.0 * share, quoted(name))
            };
            let shares = some_of(stats.shares.iter().map(share), stats.shares.len());
            say(format_args!("shares: {shares}"));
        }
        for line in stats.to_string().lines() {
            say(visible(line));
        }
    }
    Ok(())
}

/// Reads epoch after epoch until the time is up.
async fn measure(
    loader: &mut Loader,
    &Arguments { duration, step_time, .. }: &Arguments,
    mut trace: Option<&mut Trace>,
) -> Result<Run> {
    let (mut run, mut first) = (Run::default(), None);
    loop {
        let asked = Instant::now();
        let Some(batch) = std::future::poll_fn(|context| loader.poll_next(context)).await else {
            loader.begin();
            continue;
        };
        let (rows, received) = (batch?.rows as u64, Instant::now());
        if !step_time.is_zero() {
            // Finer than the runtime's timer, and the loader has threads of its own.
            std::thread::sleep(step_time);
        }
        if let Some(trace) = &mut trace {
            trace.add(loader, asked..received, (!step_time.is_zero()).then(Instant::now));
        }
        let Some(first) = first else {
            first = Some(received);
            continue;
        };
        run.batches += 1;
        run.records += rows;
        if received - first > duration {
            return Ok(Run { seconds: (received - first).as_secs_f64(), ..run });
        }
    }
}

fn to_json(run: &Run, stats: &Stats) -> Value {
    let stages = stats.stages.iter().map(|(name, time)| (name, time.as_secs_f64()));
    json!({
        "records_per_second": run.records as f64 / run.seconds,
        "batches_per_second": run.batches as f64 / run.seconds,
        "batches": stats.batches,
        "records": stats.records,
        "shares": stats.shares.iter().cloned().collect::<BTreeMap<_, _>>(),
        "step_seconds": stats.step.as_secs_f64(),
        "wait_share": stats.wait_share,
        "stage_seconds": stages.collect::<BTreeMap<_, _>>(),
        "storage_seconds": stats.storage.as_secs_f64(),
        "network_seconds": stats.network.as_secs_f64(),
        "threads": stats.threads,
        "workers": stats.workers,
        "limit": stats.limit.map(Limit::name),
        "bottleneck": stats.bottleneck,
        "needed": stats.needed,
        "remedy": stats.remedy,
        "advice": stats.advice,
    })
}

/// Reads seconds, or a number that ends in `ms` or `s`.
fn time(text: &str) -> Result<Duration, &'static str> {
    let (number, unit) = match text.trim().strip_suffix("ms") {
        Some(number) => (number, 1e-3),
        None => (text.trim().strip_suffix('s').unwrap_or(text), 1.0),
    };
    let seconds = number.trim().parse::<f64>().ok().map(|number| number * unit);
    let seconds = seconds.filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
    let seconds = seconds.ok_or("write a time of up to a day, like 80ms, 0.08 or 5s")?;
    Ok(Duration::from_secs_f64(seconds.abs()))
}
