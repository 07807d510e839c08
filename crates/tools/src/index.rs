//! `forebay index`: scans and measures a data set ahead of time.

use std::collections::BTreeMap;

use forebay_client::Loader;
use forebay_compile::JobPlan;
use forebay_formats::{IndexStore, index_keys};
use forebay_open::measured_stages;
use forebay_plan::{
    Error, Pipeline, Plan, Result, Shard, human_bytes,
    view::{Chunks, Measured, Measurement},
};
use forebay_storage::Storage;
use futures::{StreamExt, stream};

use crate::{
    source::{self, Data},
    text::{count, labelled, say, visible},
    views,
};

const MAX_CHECKS: usize = 64;

/// The arguments of `forebay index`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    data: Data,
    /// A folder or bucket to keep the indexes in [default: the user's cache folder]
    #[arg(short, long, visible_alias = "index", env = "FOREBAY_INDEX", value_name = "URL")]
    output: Option<String>,
    /// Have the workers of this dispatcher do the work. It keeps the result in its own --index
    #[arg(long, value_name = "ADDR")]
    service: Option<String>,
}

pub(crate) async fn run(arguments: Arguments, storage: &Storage) -> Result<()> {
    let Arguments { data, output, service } = arguments;
    let given = data.pipeline(storage).await?;
    let parsed = Plan::new(given.clone())?;
    // The stages of a plain pipeline have no say in what is stored.
    let pipeline = if parsed.is_plain() { parsed.source().to_pipeline() } else { given };
    if let Some(address) = service {
        if output.is_some() {
            tracing::warn!("the dispatcher keeps indexes in its own --index, so -o has no effect");
        }
        return run_on_service(pipeline, &address).await;
    }
    let indexes = IndexStore::new(storage.clone(), output.as_deref())?;
    let job = source::open(pipeline, &source::options(output.as_deref()), storage).await?;
    let plan = JobPlan::new(job, 1)?;
    for warning in plan.data_warnings() {
        tracing::warn!("{warning}");
    }

    // A store only warns when it cannot keep something, but keeping it is this command's job.
    let location = output.as_deref().map_or("the cache folder".into(), visible);
    let not_kept = |what: &str| {
        Err(Error::unavailable(format!(
            "the {what} could not be kept in {location}; give -o a place that can be written"
        )))
    };
    let shards = shards_by_index_key(&plan);
    let has_index = async |key: &String| indexes.get(key).await.is_some();
    if !all_hold(shards.keys().map(has_index)).await {
        return not_kept("indexes");
    }
    let mut has_measurements = false;
    for branch in &plan.branches {
        for (measured, chunks) in measured_stages(branch) {
            if !measured.is_repeatable {
                let warning = branch.plan.stage_error(measured.stage, Error::pipeline(UNVERSIONED));
                tracing::warn!("{warning}");
            } else if is_stored(measured, &chunks, &indexes).await {
                has_measurements = true;
            } else {
                return not_kept("measurements");
            }
        }
    }

    report_indexes(&plan, &shards, &location);
    if !parsed.is_plain() {
        views::describe(&plan)?.iter().for_each(say);
    }
    if has_measurements {
        say(format_args!("the measurements are in {location}"));
    }
    if output.is_some() && (has_measurements || !shards.is_empty()) {
        say("pass that place as the dispatcher's --index, or as an embedded loader's index");
    }
    Ok(())
}

/// Opening a job has the fleet scan and measure whatever the dispatcher does not have yet.
async fn run_on_service(pipeline: Pipeline, address: &str) -> Result<()> {
    let pipeline = forebay_client::Pipeline::from_parts(pipeline, None);
    let loader = Loader::open(&pipeline, source::options(None).service(address)).await?;
    let records = count(loader.records(), "record");
    say(format_args!("indexed {records}; the dispatcher at {} has the indexes", visible(address)));
    Ok(())
}

const UNVERSIONED: &str = "it depends on Python code with no version, so every run will measure \
    the records again; pass version= to a filter that is or follows that code, or to a cache \
    between the code and this stage";

/// The shards that need an index. One that several inputs read alike counts once.
fn shards_by_index_key(plan: &JobPlan) -> BTreeMap<String, &Shard> {
    let mut shards = BTreeMap::new();
    for branch in plan.branches.iter().filter(|own| own.plan.source().dataset().is_none()) {
        shards.extend(index_keys(branch.plan.source(), &branch.view.stored.manifest));
    }
    shards
}

fn report_indexes(plan: &JobPlan, shards: &BTreeMap<String, &Shard>, location: &str) {
    for branch in &plan.branches {
        if branch.plan.source().format.has_one_record_per_file() {
            let records = count(branch.view.stored.len(), "record");
            let line = format!("{records}, one to a file, which needs no index");
            say(labelled(&branch.label, &line));
        } else if branch.plan.source().dataset().is_some() {
            let records = count(branch.view.stored.len(), "record");
            say(labelled(&branch.label, &format!("{records} of a data set, which needs no index")));
        }
    }
    if !shards.is_empty() {
        let records = count(shards.values().map(|shard| shard.summary.records).sum(), "record");
        let size = human_bytes(shards.values().map(|shard| shard.file.size).sum());
        let shards = count(shards.len() as u64, "shard");
        say(format_args!("indexed {records} in {shards}, {size}; the indexes are in {location}"));
    }
}

/// Whether a later run would find each chunk's measurement, undamaged.
async fn is_stored(measured: &Measured, chunks: &Chunks, indexes: &IndexStore) -> bool {
    let has_chunk = async |(chunk, &checksum): (usize, &u64)| {
        let numbers = chunks.numbers(chunk);
        let bytes = indexes.get(&measured.key(chunks, chunk, checksum)).await;
        let found = bytes.and_then(|own| Measurement::decode(&own, numbers.end - numbers.start));
        found.is_some_and(|(_, stored)| stored == checksum)
    };
    all_hold(measured.checksums.iter().enumerate().map(has_chunk)).await
}

async fn all_hold(checks: impl Iterator<Item: Future<Output = bool>>) -> bool {
    stream::iter(checks).buffered(MAX_CHECKS).all(async |holds| holds).await
}
