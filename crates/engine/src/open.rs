//! From a pipeline to a job, and from a job to its plan.

mod advice;

use std::sync::Arc;

use forebay_formats::{Dataset, IndexStore, Listing, Scanner};
use forebay_plan::{Block, Error, Job, Order, Pipeline, Result, Sequence, human_bytes};
use forebay_storage::{Allow, Storage};
use forebay_transforms::{KERNEL_VERSION, Program};

use crate::{Profile, Reading};

/// An Example's features are inferred from the start of this many shards, and this much of each.
const SAMPLE_SHARDS: usize = 4;
const SAMPLE_RECORDS: u64 = 4096;
const SAMPLE_BYTES: u64 = 4 << 20;

/// Reports the mistakes that can be found without touching the data.
pub fn check(pipeline: &Pipeline) -> Result<()> {
    forebay_transforms::check(pipeline, forebay_formats::check(&pipeline.source)?.as_ref())
}

/// The pipeline's files. It fails if the pipeline would touch anything outside `allow`, or if it
/// maps a function that only its trainer has.
pub async fn list(pipeline: &Pipeline, storage: &Storage, allow: &Allow) -> Result<Listing> {
    for (index, stage) in pipeline.stages.iter().enumerate() {
        let text = |name: &str| stage.args.get(name).and_then(|value| value.as_str());
        let is_local = stage.args.get("local").and_then(|local| local.as_bool()) == Some(true);
        let checked = match (stage.kind.as_str(), text("path")) {
            ("map", _) if is_local => Err(Error::pipeline(format!(
                "workers cannot import {}, and code is never sent to them; define it with def at \
                 the top level of a module other than the script itself and name that module in \
                 their --allow-python, or run without a service",
                text("fn").unwrap_or_default()
            ))),
            ("cache", Some(path)) => {
                let (root, allow) = (cache_root(path)?, allow.clone());
                storage.unblock(move || allow.check(&root)).await?
            }
            _ => Ok(()),
        };
        checked.map_err(|error| stage.blame(index, error))?;
    }
    forebay_formats::list(storage, &pipeline.source, allow).await
}

/// Where a cache's `path` leads.
pub(crate) fn cache_root(path: &str) -> Result<String> {
    let root = forebay_storage::absolute(path)?;
    let root =
        if forebay_storage::is_local(&root) { forebay_storage::unescape(&root) } else { root };
    Ok(root.trim_end_matches('/').to_owned())
}

/// Indexes the listed `files`, and fills in whatever the pipeline leaves to be inferred.
pub async fn open(
    pipeline: Pipeline,
    files: Listing,
    seed: u64,
    storage: &Storage,
    indexes: &IndexStore,
    scanner: &dyn Scanner,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<Job> {
    let mut manifest =
        forebay_formats::manifest(&pipeline, files, indexes, scanner, progress).await?;
    if pipeline.source.kind == "read_tfrecord" {
        crate::packed::annotate(&mut manifest, storage).await;
    }
    let mut job = Job { pipeline, manifest, seed, kernel_version: KERNEL_VERSION };
    if forebay_transforms::needs_sample(&job.pipeline) {
        job.pipeline = resolve(Arc::new(job.clone()), storage, indexes).await?;
    }
    Ok(job)
}

async fn resolve(job: Arc<Job>, storage: &Storage, indexes: &IndexStore) -> Result<Pipeline> {
    let shards = &job.manifest.shards;
    let filled: Vec<_> =
        (0..shards.len()).filter(|&shard| shards[shard].summary.records > 0).collect();
    if filled.is_empty() {
        return Err(Error::pipeline(
            "parse_example: there is no record to infer features from; name them",
        ));
    }
    let start_of = |&shard: &usize| {
        let (records, bytes) = (shards[shard].summary.records, shards[shard].summary.bytes);
        let count = (SAMPLE_BYTES / (bytes / records).max(1)).clamp(1, SAMPLE_RECORDS).min(records);
        Block { shard, records: 0..count }
    };
    let blocks: Vec<_> =
        filled.iter().step_by(filled.len().div_ceil(SAMPLE_SHARDS)).map(start_of).collect();
    let fields: Vec<_> =
        job.manifest.schema.fields.iter().map(|field| field.name.clone()).collect();
    let indexes = Arc::new(indexes.clone());
    let dataset = Dataset::new(Arc::clone(&job), &fields, storage.clone(), indexes, usize::MAX)?;
    let (read, mut sound) = (dataset.read(&blocks).await?, Vec::new());
    for (place, rows) in (0..).zip(&read) {
        // A bad record is reported, or skipped, when its batch is made.
        let is_sound =
            |row: &usize| rows.faults.binary_search_by_key(row, |fault| fault.row).is_err();
        sound.extend((0..rows.table.rows).filter(is_sound).map(|row| (place, row as u32)));
    }
    let tables: Vec<_> = read.iter().map(|rows| &rows.table).collect();
    let sample = forebay_columns::Table::gather(&tables, &sound)?;
    forebay_transforms::resolve(&job.pipeline, &sample).map_err(|fault| {
        let (place, record) = sound.get(fault.row).copied().unwrap_or_default();
        let url = &shards[blocks[place as usize].shard].file.url;
        Error::data(fault.message).in_file(url).at_record(record.into())
    })
}

/// A job, planned: all that follows from its definition without IO.
pub struct Plan {
    /// The job.
    pub job: Arc<Job>,
    /// Its ordering stages.
    pub sequence: Sequence,
    /// Its order.
    pub order: Order,
    /// Its other stages, optimised.
    pub program: Program,
    /// How its batches are best made.
    pub profile: Profile,
    ranks: u64,
}

impl Plan {
    /// Plans a job for a process that makes the batches of one rank in `ranks`. A worker, which
    /// reads for all ranks, passes 1.
    pub fn new(job: Job, ranks: u64) -> Result<Self> {
        if job.kernel_version != KERNEL_VERSION {
            return Err(Error::pipeline(format!(
                "the job needs kernel version {}, but this process has {KERNEL_VERSION}; run the \
                 same release of Forebay everywhere",
                job.kernel_version
            )));
        }
        let sequence = Sequence::new(&job.pipeline)?;
        let program = Program::compile(&job.pipeline, &job.manifest.schema)?;
        let order = Order::new(&sequence, &job.manifest, job.seed);
        let profile = Profile::new(&job.manifest, &sequence, order.grain(), &program, ranks);
        Ok(Self { job: Arc::new(job), sequence, order, program, profile, ranks })
    }

    /// What a user should know about the data before reading it.
    pub fn warnings(&self) -> Vec<String> {
        let manifest = &self.job.manifest;
        let left_out = manifest.schema.left_out.iter();
        let left_out =
            left_out.map(|(name, reason)| format!("field {name:?} is left out: {reason}"));
        let cut =
            manifest.shards.iter().filter(|shard| shard.summary.lost_bytes > 0).map(|shard| {
                let (url, summary) = (&shard.file.url, &shard.summary);
                let (records, lost) = (summary.records, summary.lost_bytes);
                format!(
                    "{url} is cut: reading its first {records} records, and losing {lost} bytes"
                )
            });
        manifest.warnings.iter().cloned().chain(left_out).chain(cut).take(100).collect()
    }

    /// The plan as text.
    pub fn explain(&self) -> String {
        let (manifest, grain) = (&self.job.manifest, self.order.grain());
        let size = |records: u64| human_bytes(records * self.profile.input_row_bytes);
        let mut lines = vec![format!(
            "{}: {} records in {} shards, {}",
            self.job.pipeline.source.kind,
            manifest.records(),
            manifest.shards.len(),
            human_bytes(manifest.bytes())
        )];
        let identity = forebay_plan::Identity::new(&self.sequence, manifest, self.job.seed);
        lines.push(format!("order: {}", identity.order));
        let (block, window) =
            (grain.block.min(manifest.records()), grain.window.min(manifest.records()));
        lines.push(match self.profile.reading {
            _ if manifest.resident => "read: from the trainer's memory".into(),
            Reading::Records => "read: each batch's own records, read amplification 1.0".into(),
            Reading::Windows => format!(
                "read: {} at a time into windows of {}; read amplification 1.0 for each process \
                 that needs the window",
                if self.profile.imposed_blocks {
                    "a file's own blocks".into()
                } else {
                    size(block)
                },
                human_bytes(self.profile.window_bytes.max(window)),
            ),
        });
        lines.extend(self.program.explain());
        let fields: Vec<_> = self.program.schema().fields.iter().map(ToString::to_string).collect();
        if self.program.maps().next().is_none() {
            lines.push(format!("fields: {}", fields.join(", ")));
        }
        lines.extend(self.advice().iter().map(|advice| format!("advice: {advice}")));
        lines.join("\n")
    }
}
