//! A worker's part in `pack --service`: batch k of the job becomes shard k.
//!
//! A batch has the same bytes wherever it is made, so a shard may be written any number of times.
//! The reader gets a [`Receipt`] in place of the batch, and only it changes the ledger.

use std::{fs, sync::Arc};

use bytes::Bytes;
use forebay_columns::{Column, Strings, Table, Values, Views};
use forebay_compile::JobPlan;
use forebay_formats::{
    folder_url,
    ledger::{Ledger, StoredField, WrittenShard},
};
use forebay_image::Renderer;
use forebay_plan::{DType, Error, Result, Span, sources::Format, stages::WriteShards};
use forebay_storage::{Allow, Filter, Storage, is_local};
use serde::{Deserialize, Serialize};

use crate::{Encoder, Settings, common_schema, fields::schema_of_batch};

/// What a batch has become.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    /// The shard, which is whole and in its folder unless the job only samples.
    pub shard: WrittenShard,
    /// How its records are stored.
    pub fields: Vec<StoredField>,
    /// The size of those before compression.
    pub record_bytes: u64,
    /// Their checksum.
    pub checksum: u32,
}

impl Receipt {
    fn to_batch(&self) -> Table {
        let json = serde_json::to_vec(self).expect("a receipt has only string keys");
        let len = json.len();
        let mut batch = Table::new(1);
        batch.set(
            "receipt",
            Strings { dtype: DType::Str, views: Views::packed(json.into(), [len]) },
        );
        batch
    }

    /// Reads the result of [`write_shard`].
    pub fn from_batch(batch: &Table) -> Result<Self> {
        let receipt = match batch.get("receipt") {
            Some(Column { values: Values::Strings(strings), .. }) if batch.rows == 1 => {
                serde_json::from_slice(strings.views.get(0)).ok()
            }
            _ => None,
        };
        receipt.ok_or_else(|| Error::internal("a worker sent no receipt for a shard"))
    }
}

/// Writes the batch at `span` of a job that has this `stage`. The result is a [`Receipt`].
pub async fn write_shard(
    plan: Arc<JobPlan>,
    stage: WriteShards,
    span: Span,
    batch: Table,
    storage: &Storage,
) -> Result<Table> {
    let settings = serde_json::from_str(&stage.settings).map_err(|error| {
        Error::pipeline(format!(
            "this worker cannot read the settings of pack ({error}); upgrade it"
        ))
    })?;
    let (receipt, file) = storage.unblock(move || encode(&plan, settings, span, &batch)).await??;
    if let Some(path) = &stage.path {
        let folder = folder_url(path)?;
        // Otherwise any job could replace the shards of a finished data set.
        let ledger = Ledger::load(&folder, storage).await?;
        if !ledger.is_some_and(|ledger| ledger.recipe == stage.recipe && !ledger.complete) {
            let message = "a worker does not find this run's ledger here; pack into a bucket, or \
                           into a folder that all workers mount at the same path";
            return Err(Error::access(message).in_file(folder));
        }
        // A second copy would give the file another version, and so outdate its index.
        let url = format!("{folder}/{}", receipt.shard.name);
        let found = storage.list(std::slice::from_ref(&url), &Allow::all(), &Filter::all()).await;
        if !found.is_ok_and(|files| files.iter().any(|old| old.size == receipt.shard.bytes)) {
            put_durably(storage, &url, file).await?;
        }
    }
    Ok(receipt.to_batch())
}

fn encode(
    plan: &JobPlan,
    mut settings: Settings,
    span: Span,
    batch: &Table,
) -> Result<(Receipt, Bytes)> {
    let has_python = plan.branches.iter().any(|branch| branch.program.maps().next().is_some());
    let schema = if has_python { schema_of_batch(batch) } else { common_schema(plan)? };
    // An Example has no list for these, and a worker's warning about rounding would go unseen.
    let wide = schema.fields.iter().filter(|field| matches!(field.dtype, DType::F64 | DType::U64));
    settings.raw.extend(wide.map(|field| field.name.clone()));
    let mut formats = plan.branches.iter().map(|branch| &branch.plan.source().format);
    let is_tfrecord = formats.all(|format| matches!(format, Format::TfRecord(_)));
    let encoder = Encoder::new(&schema, is_tfrecord, &settings)?;

    let (mut records, mut renderer) = (Vec::new(), Renderer::default());
    let locate =
        |error: Error| error.context(format_args!("positions {}..{}", span.start, span.end));
    for row in 0..batch.rows {
        records.extend(encoder.record(batch, row, &mut renderer, &locate)?);
    }
    let mut fields = encoder.fields();
    encoder.note_missing(&mut fields);
    let (record_bytes, checksum) = (records.len() as u64, crc_fast::crc32_iscsi(&records));
    let file = settings.compress(records)?;
    let name = settings.shard_name(span.start / plan.profile.batch_size);
    let shard = WrittenShard { name, records: batch.rows as u64, bytes: file.len() as u64 };
    Ok((Receipt { shard, fields, record_bytes, checksum }, file.into()))
}

/// Writes a whole file. After a power cut, a ledger must not list a shard that never reached the disk.
pub async fn put_durably(storage: &Storage, url: &str, bytes: Bytes) -> Result<()> {
    storage.put(url, bytes).await?;
    if is_local(url) {
        let path = url.to_owned();
        let synced = storage.unblock(move || fs::File::open(path)?.sync_data()).await?;
        synced
            .map_err(|error| Error::unavailable(format!("cannot write: {error}")).in_file(url))?;
    }
    Ok(())
}
