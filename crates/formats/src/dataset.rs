//! Reading blocks of a job's data.

use std::sync::Arc;

use forebay_columns::{Buffer, Column, Dense, Ragged, RowError, Strings, Table, Views};
use forebay_plan::{Block, Error, Field, Job, Result, Shape, Shard};
use forebay_storage::{Request, Storage};
use futures::{StreamExt, stream};

use crate::{
    IndexSource,
    format::{self, Format, Selected, Wanted},
    index::Index,
    index_cache::IndexCache,
    index_key, scan,
};

/// The indexes that one call loads at a time.
const MAX_LOADS: usize = 64;

/// The records of one block.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rows {
    /// A row for every record. A bad record's row is a placeholder.
    pub table: Table,
    /// The bad records, in order, each once.
    pub faults: Vec<RowError>,
}

/// A job's data, ready to be read in any order by any number of callers.
pub struct Dataset {
    job: Arc<Job>,
    format: &'static dyn Format,
    fields: Vec<Selected>,
    storage: Storage,
    indexes: Arc<dyn IndexSource>,
    cache: IndexCache,
}

impl Dataset {
    /// Reads `fields` of the job's source, keeping up to `index_budget` bytes of indexes in memory.
    pub fn new(
        job: Arc<Job>,
        fields: &[String],
        storage: Storage,
        indexes: Arc<dyn IndexSource>,
        index_budget: usize,
    ) -> Result<Self> {
        let (format, schema) = (format::find(&job.pipeline.source.kind)?, &job.manifest.schema);
        fields.iter().try_for_each(|name| schema.field(name).map(drop))?;
        let fields = (schema.fields.iter())
            .filter(|field| fields.contains(&field.name))
            .map(|field| Selected { name: field.name.as_str().into(), field: field.clone() })
            .collect();
        Ok(Self { job, format, fields, storage, indexes, cache: IndexCache::new(index_budget) })
    }

    /// The rows of each block, all with the same columns in schema order.
    ///
    /// The future runs on any executor. It checks and decodes on the thread that polls it.
    pub async fn read(&self, blocks: &[Block]) -> Result<Vec<Rows>> {
        let shards = &self.job.manifest.shards;
        for block @ Block { shard, records } in blocks {
            if shards.get(*shard).is_none_or(|shard| records.end > shard.summary.records) {
                return Err(Error::internal(format!("{block:?} is not in the manifest")));
            }
        }
        let mut out = vec![Rows::default(); blocks.len()];
        let (mut order, empty): (Vec<_>, Vec<_>) =
            (0..blocks.len()).partition(|&place| !blocks[place].records.is_empty());
        empty.into_iter().for_each(|place| out[place].table = self.no_rows());
        order.sort_unstable_by_key(|&place| (blocks[place].shard, blocks[place].records.start));
        let runs: Vec<_> = order.chunk_by(|&a, &b| blocks[a].shard == blocks[b].shard).collect();
        let indexes =
            self.indexes_of(runs.iter().map(|run| blocks[run[0]].shard).collect()).await?;

        // Each block with its place in `out`, its requests and how many of those are awaited.
        let mut pending = Vec::with_capacity(order.len());
        let (mut requests, mut owners) = (Vec::with_capacity(order.len()), Vec::new());
        let mut ranges = Vec::new();
        for (run, index) in runs.iter().zip(&indexes) {
            for &place in *run {
                let Block { shard, records } = blocks[place].clone();
                let file = &shards[shard].file;
                let wanted = Wanted { file, index, records, fields: &self.fields };
                self.format.locate(&wanted, &mut ranges)?;
                let own = requests.len()..requests.len() + ranges.len();
                requests.extend(ranges.drain(..).map(|range| Request { file, range }));
                owners.resize(requests.len(), pending.len());
                pending.push((wanted, place, own.len(), own));
            }
        }
        let mut buffers = vec![Buffer::default(); requests.len()];
        let mut arrived = |number: usize, buffer| {
            buffers[number] = buffer;
            let (wanted, place, awaited, own) = &mut pending[owners[number]];
            *awaited -= 1;
            if *awaited == 0 {
                let rows = self.format.decode(wanted, &mut buffers[own.clone()]);
                out[*place] = rows.map_err(|error| error.in_file(&wanted.file.url))?;
            }
            Ok(())
        };
        self.storage.read_each(&requests, &mut arrived).await?;
        Ok(out)
    }

    async fn indexes_of(&self, shards: Vec<usize>) -> Result<Vec<Arc<Index>>> {
        let mut indexes = self.cache.get(shards.iter().copied());
        let missing: Vec<_> = (0..shards.len()).filter(|&place| indexes[place].is_none()).collect();
        if !missing.is_empty() {
            let load = |place: usize| {
                let shard = shards[place];
                async move { (place, self.cache.get_or_load(shard, self.load(shard)).await) }
            };
            let mut loads = stream::iter(missing).map(load).buffer_unordered(MAX_LOADS);
            while let Some((place, index)) = loads.next().await {
                indexes[place] = Some(index?);
            }
        }
        Ok(indexes.into_iter().flatten().collect())
    }

    async fn load(&self, shard: usize) -> Result<Index> {
        let (pipeline, Shard { file, summary }) =
            (&self.job.pipeline, &self.job.manifest.shards[shard]);
        let stored = self.indexes.get(&index_key(pipeline, file)).await;
        if let Some(index) = stored.and_then(|bytes| Index::decode(&bytes).ok())
            && index.summary == *summary
        {
            return Ok(index);
        }
        let index = Index::decode(&scan(&self.storage, pipeline, file).await?)?;
        if index.summary != *summary {
            let message = "the file holds other records than when the job began; start it again";
            return Err(Error::data(message).in_file(&file.url));
        }
        Ok(index)
    }

    fn no_rows(&self) -> Table {
        let column = |selected: &Selected| (selected.name.clone(), empty(&selected.field));
        Table { rows: 0, columns: self.fields.iter().map(column).collect() }
    }
}

fn empty(field: &Field) -> Column {
    let items = |dims: &[usize]| match field.dtype.size() {
        Some(_) => Column::from(Dense::stale(field.dtype, [&[0], dims].concat())),
        None => Strings { dtype: field.dtype, views: Views::default() }.into(),
    };
    match &field.shape {
        Shape::Ragged(dims) => Ragged { offsets: vec![0], items: Box::new(items(dims)) }.into(),
        shape => items(&shape.dims().unwrap_or_default()),
    }
}
