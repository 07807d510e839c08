//! Samples a job's data for the features of a `parse_example` that names none.

use std::sync::Arc;

use forebay_columns::Table;
use forebay_formats::{Dataset, IndexSource};
use forebay_plan::{Block, Error, Job, Manifest, Result, stages::Features};
use forebay_storage::Storage;

/// Features are inferred from the start of this many shards, and this much of each.
const SAMPLE_SHARDS: usize = 4;
const SAMPLE_RECORDS: u64 = 4096;
const SAMPLE_BYTES: u64 = 4 << 20;

/// The features for the job's [stage to infer](forebay_plan::Plan::stage_to_infer).
pub async fn infer_features(
    job: &Job,
    storage: &Storage,
    indexes: Arc<dyn IndexSource>,
) -> Result<Features> {
    let blocks = sample_blocks(&job.manifest);
    if blocks.is_empty() {
        return Err(Error::pipeline(
            "parse_example: there is no record to infer features from; name them",
        ));
    }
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
        let file = &job.manifest.shards[blocks[index as usize].shard].file;
        Error::data(fault.message).in_file(&file.url).at_record(record.into())
    })
}

/// The first records of some shards, spread over the data set.
fn sample_blocks(manifest: &Manifest) -> Vec<Block> {
    let mut blocks = Vec::new();
    let filled: Vec<_> =
        manifest.shards.iter().enumerate().filter(|(_, shard)| shard.summary.records > 0).collect();
    for &(index, shard) in filled.iter().step_by(filled.len().div_ceil(SAMPLE_SHARDS).max(1)) {
        let record_bytes = (shard.summary.bytes / shard.summary.records).max(1);
        let count = (SAMPLE_BYTES / record_bytes).clamp(1, SAMPLE_RECORDS);
        blocks.push(Block { shard: index, records: 0..count.min(shard.summary.records) });
    }
    blocks
}
