//! `forebay pack --service`: the workers write the shards, and this process keeps the ledger.
//!
//! It is an ordinary reader, of a job whose batches are shards. So a shard that is lost with its
//! worker is made again as any batch is, and receipts arrive in order.

use std::time::Duration;

use forebay_client::{Loader, LoaderOptions};
use forebay_formats::ledger::{Ledger, StoredField};
use forebay_pack::Receipt;
use forebay_plan::{
    Error, File, Pipeline, Plan, Result, digest,
    stages::{Batch, WriteShards},
};
use forebay_storage::{Allow, Storage, absolute, is_local};

use super::{Arguments, folder::Folder, has_work_left, report};
use crate::{
    progress::Progress,
    source::{self, stage},
};

/// The first records show how many fill a shard.
const SAMPLE_RECORDS: u64 = 64;
/// A worker that dies takes no more than this much work with it, however small the records are.
const MAX_SHARD_RECORDS: u64 = 1 << 20;
/// A shard of costly records takes far longer than a batch.
const SHARD_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) async fn run(
    pipeline: Pipeline,
    address: &str,
    arguments: &Arguments,
    storage: &Storage,
) -> Result<()> {
    let Arguments { output, settings, seed, overwrite, .. } = arguments;
    let plan = Plan::new(pipeline.clone())?.map_paths(absolute)?;
    let folder = Folder::new(output, storage)?;
    for branch in plan.branches() {
        folder.check_apart_from(branch.plan.source())?;
    }
    let options = source::options(None).service(address).seed(*seed);
    let mut writer = stage(WriteShards::KIND, [("settings", settings.to_json().into())]);
    let mut sampler = open(&pipeline, &writer, SAMPLE_RECORDS, options.clone().prefetch(1)).await?;
    let sample = sample(&mut sampler).await?;
    let record_bytes = sample.record_bytes.div_ceil(sample.shard.records).max(1);
    let shard_records = (settings.shard_size / record_bytes).clamp(1, MAX_SHARD_RECORDS);

    // The sample's checksum stands for the workers' Python and tokenizers, which are out of sight.
    let job = digest(&(sampler.job_id(), sample.checksum));
    let recipe = format!("{job} {} on a service, {shard_records} to a shard", settings.to_json());
    let fresh = Ledger::new(recipe.clone(), sampler.classes().to_vec(), sample.fields);
    let options = options.files_of(&sampler.state()).timeout(SHARD_TIMEOUT);
    writer.args.extend([("path".into(), output.as_str().into()), ("recipe".into(), recipe.into())]);
    // The dispatcher may refuse the folder, which should then be left alone.
    let mut loader = open(&pipeline, &writer, shard_records, options).await?;
    drop(sampler);

    let _lock = folder.lock()?;
    let sources = if *overwrite { local_files(&plan, storage).await? } else { Vec::new() };
    let mut ledger = folder.claim(fresh, &Vec::from_iter(&sources), *overwrite).await?;
    if !has_work_left(&ledger, output) {
        return Ok(());
    }
    write_rest(&mut loader, shard_records, &mut ledger, &folder).await?;
    report(&ledger, output, loader.errors().len() as u64, 0);
    Ok(())
}

async fn open(
    pipeline: &Pipeline,
    writer: &forebay_plan::StageCall,
    shard_records: u64,
    options: LoaderOptions,
) -> Result<Loader> {
    let mut pipeline = pipeline.clone();
    let batch =
        stage(Batch::KIND, [("size", (shard_records as i64).into()), ("stack", false.into())]);
    pipeline.stages.extend([writer.clone(), batch]);
    Loader::open(&forebay_client::Pipeline::from_parts(pipeline, None), options).await
}

/// The receipt of the first batch that has a record.
async fn sample(loader: &mut Loader) -> Result<Receipt> {
    if loader.len().is_none() {
        return Err(super::endless());
    }
    let mut batches = loader.epoch();
    while let Some(batch) = batches.next().await {
        let receipt = Receipt::from_batch(&batch?)?;
        if receipt.shard.records > 0 {
            return Ok(receipt);
        }
    }
    Err(Error::pipeline("the pipeline gives no records, so there is nothing to pack"))
}

async fn local_files(plan: &Plan, storage: &Storage) -> Result<Vec<File>> {
    let mut files = Vec::new();
    for branch in plan.branches() {
        let source = branch.plan.source();
        if source.paths.iter().any(|path| is_local(path)) {
            files.extend(forebay_formats::list(storage, source, &Allow::all()).await?.files);
        }
    }
    Ok(files)
}

async fn write_rest(
    loader: &mut Loader,
    shard_records: u64,
    ledger: &mut Ledger,
    folder: &Folder,
) -> Result<()> {
    let total = loader.len().unwrap_or_default();
    let progress = Progress::new("packing", "shard", ledger.shards.len() as u64);
    loader.skip_to(ledger.next.position);
    let mut batches = loader.epoch();
    while (ledger.shards.len() as u64) < total
        && let Some(batch) = batches.next().await
    {
        let Receipt { shard, fields, .. } = Receipt::from_batch(&batch?)?;
        merge_fields(&mut ledger.fields, fields).map_err(|error| error.in_file(&shard.name))?;
        ledger.shards.push(shard);
        ledger.next.position += shard_records;
        ledger.complete = ledger.shards.len() as u64 == total;
        folder.save(ledger).await?;
        progress.set(ledger.shards.len() as u64, total);
    }
    folder.sweep();
    Ok(())
}

/// Python may give other fields for later records.
fn merge_fields(known: &mut [StoredField], found: Vec<StoredField>) -> Result<()> {
    let described = |fields: &[StoredField]| {
        let mut described: Vec<_> = fields.iter().map(|own| own.field.to_string()).collect();
        described.sort();
        described.join(", ")
    };
    let (first, later) = (described(known), described(&found));
    if first != later {
        return Err(Error::data(format!(
            "its records have the fields {later}, but the first had {first}; give all records the \
             same fields and types"
        )));
    }
    for known in known {
        known.missing |= found.iter().any(|own| own.missing && own.field == known.field);
    }
    Ok(())
}
