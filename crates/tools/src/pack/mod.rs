//! `forebay pack`: rewrites any source as large TFRecord shards of Examples.
//!
//! Threads turn chunks of records into Examples, and one writer cuts those into shards in order.
//! So the shards depend on the source and the settings alone, and a run can go on after any shard.
//! Where the job's own order would not be a uniform shuffle, a `Shuffler` stands between the two.
//! With `--service`, workers do all of that instead: see `service.rs`.

mod blocks;
mod copy;
mod folder;
mod pipeline;
mod read;
mod service;
mod shuffle;
mod slices;
mod sorter;
mod write;

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use clap::builder::RangedU64ValueParser;
use forebay_compile::{BranchPlan, JobPlan};
use forebay_formats::IndexStore;
use forebay_formats::ledger::{self, Ledger};
use forebay_pack::{Encoder, Settings, common_schema};
use forebay_plan::{
    Error, Layout, Pipeline, Plan, Result, human_bytes, parse_bytes, sources::Format,
};
use forebay_storage::Storage;

use self::{copy::Copier, folder::Folder, shuffle::Shuffler, sorter::Scratch, write::Writer};
use crate::{
    source::{self, Data},
    text::{count, say, visible},
};

/// The arguments of `forebay pack`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// The folder or bucket to write to: empty, or left by an interrupted run
    #[arg(short, long, value_name = "FOLDER")]
    output: String,
    #[command(flatten)]
    settings: Settings,
    /// Write the records in a uniformly random order
    #[arg(long)]
    shuffle: bool,
    /// The seed of --shuffle
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Replace the shards of an earlier run
    #[arg(long)]
    overwrite: bool,
    /// Have the workers of this dispatcher run the pipeline and write the shards
    #[arg(long, value_name = "ADDR", conflicts_with = "threads")]
    service: Option<String>,
    /// The threads to use [default: the CPU quota]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    threads: Option<usize>,
    /// A folder or bucket to keep indexes in [default: the user's cache folder]
    #[arg(long, env = "FOREBAY_INDEX", value_name = "URL")]
    index: Option<String>,
    /// A local folder for scratch data, such as that of --shuffle [default: spill, in the user's cache folder]
    #[arg(long, env = "FOREBAY_SPILL", value_name = "DIR")]
    spill: Option<PathBuf>,
    /// The records to sort in memory at a time. Tests lower it; it changes no byte of the shards
    #[arg(long, hide = true, default_value = "128MiB", value_parser = parse_bytes)]
    sort_memory: u64,
}

pub(crate) async fn run(arguments: Arguments, storage: &Storage) -> Result<()> {
    let given = arguments.data.pipeline(storage).await?;
    let pipeline = pipeline::once_through(given, arguments.shuffle, arguments.service.is_some())?;
    if pipeline::draws_by_weight(&Plan::new(pipeline.clone())?) {
        tracing::warn!(
            "only the first epoch is packed, in which mix and balance may repeat some records and \
             leave out others; to train on all of them, mix or balance when reading"
        );
    }
    match &arguments.service {
        Some(address) => service::run(pipeline, address, &arguments, storage).await,
        None => run_here(pipeline, arguments, storage).await,
    }
}

async fn run_here(pipeline: Pipeline, arguments: Arguments, storage: &Storage) -> Result<()> {
    let Arguments { output, settings, shuffle, seed, overwrite, threads, index, spill, .. } =
        arguments;
    let indexes = IndexStore::new(storage.clone(), index.as_deref())?;
    let threads = threads.unwrap_or_else(forebay_engine::cpu_quota);
    let mut loader = source::options(index.as_deref()).seed(seed).threads(threads);
    if let Some(folder) = &spill {
        loader = loader.spill(folder);
    }
    let plan = Arc::new(JobPlan::new(source::open(pipeline, &loader, storage).await?, 1)?);
    let job = &plan.job;
    let total = plan.schedule(Layout::new(0, 1)?).len().ok_or_else(endless)?;
    for warning in if shuffle { plan.data_warnings() } else { plan.warnings() } {
        tracing::warn!("{warning}");
    }
    let is_tfrecord =
        |branch: &Arc<BranchPlan>| matches!(branch.plan.source().format, Format::TfRecord(_));
    let schema = common_schema(&plan)?;
    let encoder = Encoder::new(&schema, plan.branches.iter().all(is_tfrecord), &settings)?;
    let encoder = Arc::new(encoder);

    let folder = Folder::new(&output, storage)?;
    for branch in &plan.branches {
        let manifest = &branch.view.stored.manifest;
        let found = Ledger::of(manifest, storage).await.ok().flatten();
        if found.is_some_and(|ledger| !ledger.complete) {
            let message = "packing this is unfinished; run that `forebay pack` again first";
            return Err(Error::pipeline(message).in_file(manifest.root()));
        }
        folder.check_apart_from(branch.plan.source())?;
    }
    let _lock = folder.lock()?;
    let mut recipe = format!("{} {}", job.legacy_id(), settings.to_json());
    let mut is_two_pass = shuffle && !shuffle::is_uniform(&plan, total);
    if is_two_pass && job.plan.is_plain() && !overwrite && folder.holds(&recipe).await {
        // Release 0.1.0 used the job's own order here too, and a run has to end as it began.
        tracing::warn!(
            "{} was begun with a weaker shuffle, which it keeps; for a uniform one, pack into \
             another folder or pass --overwrite",
            visible(&output)
        );
        is_two_pass = false;
    }
    if is_two_pass {
        recipe += " two-pass shuffle";
    }
    let fresh = Ledger::new(recipe, plan.classes().to_vec(), encoder.fields());
    let shards = job.data.iter().flat_map(|data| &data.manifest.shards);
    let sources: Vec<_> = shards.map(|shard| &*shard.file).collect();
    let ledger = folder.claim(fresh, &sources, overwrite).await?;
    if !has_work_left(&ledger, &output) {
        return Ok(());
    }

    let positions = ledger.next.position..total;
    let scratch = Scratch {
        folder: spill.or_else(forebay_formats::default_spill_folder),
        memory: arguments.sort_memory as usize,
    };
    let copier = Copier {
        plan: if is_two_pass { Arc::new(shuffle::first_pass(job)?) } else { plan.clone() },
        storage: storage.clone(),
        indexes: indexes.clone(),
        loader,
        encoder: encoder.clone(),
        threads,
        scratch,
    };
    let mut writer = Writer {
        folder,
        storage: storage.clone(),
        indexes,
        settings,
        encoder: encoder.clone(),
        threads,
        already_written: ledger.next.taken,
        ledger,
        open: Default::default(),
        writing: Default::default(),
    };
    if is_two_pass {
        let mut shuffler = Shuffler::new(seed, &copier.scratch);
        copier.copy(positions, "shuffling", &mut shuffler).await?;
        shuffler.drain_into(&mut writer).await?;
    } else {
        copier.copy(positions, "packing", &mut writer).await?;
    }
    let ledger = writer.finish().await?;
    let skipped = total.saturating_sub(ledger.shards.iter().map(|shard| shard.records).sum());
    report(&ledger, &output, skipped, encoder.resized.load(Relaxed));
    Ok(())
}

fn endless() -> Error {
    Error::pipeline("an epoch of this pipeline has no end; give mix a length, or add take")
}

/// Also says what an earlier run has done.
fn has_work_left(ledger: &Ledger, output: &str) -> bool {
    if ledger.complete {
        say(format_args!("nothing to do: {} already holds {}", visible(output), held(ledger)));
    } else if !ledger.shards.is_empty() {
        say(format_args!("continuing after {}", held(ledger)));
    }
    !ledger.complete
}

fn report(ledger: &Ledger, output: &str, skipped: u64, resized: u64) {
    say(format_args!("packed {} into {}", held(ledger), visible(output)));
    if skipped > 0 {
        say(format_args!("skipped {}", count(skipped, "bad record")));
    }
    if resized > 0 {
        say(format_args!("shrank {}", count(resized, "image")));
    }
    if !ledger.classes.is_empty() {
        say(format_args!("the class names are in {}", ledger::NAME));
    }
    say(
        "read_packed reads that folder, and `forebay inspect` on it prints a pipeline to start from",
    );
}

/// Adds to a buffer that may grow to `full` bytes. Once it is large it takes that size in one step:
/// doubling would leave as much again behind with the allocator, whereas unused pages cost nothing.
fn append(buffer: &mut Vec<u8>, bytes: &[u8], full: usize) {
    const LARGE: usize = 1 << 20;
    if buffer.len() + bytes.len() > LARGE {
        buffer.reserve_exact(full.saturating_sub(buffer.len()));
    }
    buffer.extend_from_slice(bytes);
}

fn held(ledger: &Ledger) -> String {
    let shards = &ledger.shards;
    let records = count(shards.iter().map(|shard| shard.records).sum(), "record");
    let bytes = human_bytes(shards.iter().map(|shard| shard.bytes).sum());
    format!("{records} in {} ({bytes})", count(shards.len() as u64, "shard"))
}
