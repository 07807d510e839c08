//! Samples a job's data for the features of a `parse_example` that names none.

use std::{collections::BTreeMap, sync::Arc};

use forebay_columns::Table;
use forebay_formats::{Dataset, IndexSource};
use forebay_plan::{Args, Block, Error, Job, Manifest, Result, stages::Features};
use forebay_storage::Storage;

/// Features are inferred from the start of this many shards, and this much of each.
const SAMPLE_SHARDS: usize = 4;
const SAMPLE_RECORDS: u64 = 4096;
const SAMPLE_BYTES: u64 = 4 << 20;

/// Fills in the features of each `parse_example` that names none. `infer` gets a small job with one
/// source, for [`infer_features`]. A stage after a `mix` or a `concat` gets those of the first input.
pub async fn fill_in_features<F: Future<Output = Result<Features>>>(
    job: &mut Job,
    infer: impl Fn(Job) -> F,
) -> Result<()> {
    let mut features = BTreeMap::new();
    for (branch, data) in job.plan.branches().into_iter().zip(&job.data) {
        // Arrays are not sampled, and compiling asks for their features.
        let Some(index) = branch.plan.stage_to_infer().filter(|_| !data.manifest.resident) else {
            continue;
        };
        let id = branch.plan.place(index).id;
        if let std::collections::btree_map::Entry::Vacant(entry) = features.entry(id) {
            let plan = if job.plan.inputs().is_empty() {
                branch.plan.clone()
            } else {
                branch.plan.for_inference()?
            };
            let whole = Job::new(plan, Arc::clone(&data.manifest), job.seed, job.kernel_version);
            let sample = sample_job(&whole).map_err(|error| branch.name_in(error))?;
            entry.insert(infer(sample).await?);
        }
    }
    if !features.is_empty() {
        job.plan = job.plan.with_features_by_id(features)?;
    }
    Ok(())
}

/// The features for the job's [stage to infer](forebay_plan::Plan::stage_to_infer).
pub async fn infer_features(
    job: &Job,
    storage: &Storage,
    indexes: Arc<dyn IndexSource>,
) -> Result<Features> {
    let blocks = sample_blocks(job.manifest())?;
    let dataset = Dataset::of_all_fields(job, storage.clone(), indexes)?;
    let block_rows = dataset.read(&blocks).await?;

    // A bad record is reported, or skipped, when its batch is made.
    let mut valid = Vec::new();
    for (index, rows) in (0..).zip(&block_rows) {
        valid.extend(rows.valid_rows().map(|row| (index, row as u32)));
    }
    let tables: Vec<_> = block_rows.iter().map(|rows| &rows.table).collect();
    let sample = Table::gather(&tables, &valid)?;
    forebay_transforms::infer_features(&job.plan, &sample).map_err(|fault| {
        let (index, record) = valid.get(fault.row).copied().unwrap_or_default();
        let file = &job.manifest().shards[blocks[index as usize].shard].file;
        Error::data(fault.message).in_file(&file.url).at_record(record.into())
    })
}

/// The job with only the shards that [`infer_features`] reads. It has the same features, and is
/// small enough to send to whoever infers them.
fn sample_job(job: &Job) -> Result<Job> {
    let blocks = sample_blocks(job.manifest())?;
    let manifest = Manifest {
        shards: blocks.iter().map(|block| job.manifest().shards[block.shard].clone()).collect(),
        schema: job.manifest().schema.clone(),
        classes: job.manifest().classes.clone(),
        ..Manifest::default()
    };
    Ok(Job { data: vec![Arc::new(manifest).into()], ..job.clone() })
}

/// Features as a worker sends them to the dispatcher: a TOML document.
pub fn encode_features(features: Features) -> String {
    Args::from(features).to_string()
}

/// Reads the result of [`encode_features`].
pub fn decode_features(encoded: &[u8]) -> Result<Features> {
    let args = String::from_utf8_lossy(encoded).parse::<Args>().map_err(|error| {
        Error::internal("a worker sent features that are not TOML").caused_by(error)
    })?;
    Features::try_from(args)
}

/// The first records of some shards, spread over the data set.
fn sample_blocks(manifest: &Manifest) -> Result<Vec<Block>> {
    let shards = manifest.shards.iter().enumerate();
    let filled: Vec<_> = shards.filter(|(_, shard)| shard.summary.records > 0).collect();
    if filled.is_empty() {
        return Err(Error::pipeline(
            "parse_example: there is no record to infer features from; name them",
        ));
    }
    let mut blocks = Vec::new();
    for &(index, shard) in filled.iter().step_by(filled.len().div_ceil(SAMPLE_SHARDS)) {
        let record_bytes = (shard.summary.bytes / shard.summary.records).max(1);
        let count = (SAMPLE_BYTES / record_bytes).clamp(1, SAMPLE_RECORDS);
        blocks.push(Block { shard: index, records: 0..count.min(shard.summary.records) });
    }
    Ok(blocks)
}

#[cfg(test)]
mod tests {
    use forebay_plan::{File, Plan, Shard, Summary};

    use super::*;

    fn sampled(job: &Job) -> Vec<(String, u64)> {
        let blocks = sample_blocks(job.manifest()).unwrap();
        let url = |block: &Block| job.manifest().shards[block.shard].file.url.clone();
        blocks.iter().map(|block| (url(block), block.len())).collect()
    }

    #[test]
    fn a_sample_job_is_small_and_samples_the_same_records() {
        let plan = Plan::from_toml("source = { kind = 'read_tfrecord', paths = '/a' }").unwrap();
        for shard_count in (2..40).chain([100_000]) {
            let shard = |number: u64| Shard {
                file: File { url: format!("/a/{number}"), size: 1, version: String::new() }.into(),
                summary: Summary {
                    records: number % 3 * 3000,
                    bytes: 1 << 20,
                    ..Summary::default()
                },
            };
            let shards = (0..shard_count).map(shard).collect();
            let manifest = Arc::new(Manifest { shards, ..Manifest::default() });
            let job = Job::new(plan.clone(), manifest, 0, 1);
            let definition = sample_job(&job).unwrap().encode();
            assert!(definition.len() < 2000);
            assert_eq!(sampled(&Job::decode(&definition).unwrap()), sampled(&job));
        }
    }

    #[test]
    fn features_keep_their_names_and_order_on_the_wire() {
        let text = r#"
            "z/é \"q\".x" = { dtype = "bytes" }
            a = { dtype = "float32", shape = [3] }
            "" = { dtype = "int64", ragged = true }"#;
        let features = decode_features(text.as_bytes()).unwrap();
        let names: Vec<_> = features.0.iter().map(|(name, _)| name.as_str()).collect();
        assert_eq!(names, ["z/é \"q\".x", "a", ""]);
        for features in [features, Features::default()] {
            assert_eq!(decode_features(encode_features(features.clone()).as_bytes()), Ok(features));
        }
    }
}
