//! `forebay index`: scans a data set ahead of time.

use forebay_formats::{IndexStore, index_key};
use forebay_plan::{Error, Result, Shard, human_bytes};
use forebay_storage::Storage;
use futures::{StreamExt, stream};

use crate::{
    source::{self, Data},
    text::{count, say, visible},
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
}

pub(crate) async fn run(Arguments { data, output }: Arguments, storage: &Storage) -> Result<()> {
    let pipeline = source::source_only(&data.pipeline(storage).await?)?;
    let indexes = IndexStore::new(storage.clone(), output.as_deref())?;
    let job = source::open(pipeline, 0, storage, output.as_deref()).await?;
    for warning in &job.manifest().warnings {
        tracing::warn!("{warning}");
    }
    let (records, shards) = (count(job.manifest().records(), "record"), &job.manifest().shards);
    if job.plan.source().format.has_one_record_per_file() {
        say(format_args!("{records}, one to a file, which needs no index"));
        return Ok(());
    }
    // A store only warns when it cannot keep an index, but keeping them is this command's job.
    let location = output.as_deref().map_or("the cache folder".into(), visible);
    let is_kept = async |shard: &Shard| {
        indexes.get(&index_key(job.plan.source(), &shard.file)).await.is_some()
    };
    if !stream::iter(shards).map(is_kept).buffered(MAX_CHECKS).all(async |kept| kept).await {
        return Err(Error::unavailable(format!(
            "the indexes could not be kept in {location}; give -o a place that can be written"
        )));
    }
    let size = human_bytes(shards.iter().map(|shard| shard.file.size).sum());
    let shards = count(shards.len() as u64, "shard");
    say(format_args!("indexed {records} in {shards}, {size}; the indexes are in {location}"));
    if output.is_some() {
        say("pass that place as the dispatcher's --index, or as an embedded loader's index");
    }
    Ok(())
}
