//! Reading blocks of a job's data.

use std::{collections::HashSet, ops::Range, sync::Arc};

use forebay_columns::{Buffer, Table};
use forebay_memory::MemoryPool;
use forebay_plan::{Block, Error, Job, Manifest, Result, Shard, Source};
use forebay_storage::{Request, Storage};
use futures::{StreamExt, stream};

use crate::{
    IndexSource, Rows,
    builder::missing,
    format::{self, Format, Selected, Wanted},
    index::Index,
    index_cache::IndexCache,
    index_key, scan,
};

/// The indexes that one call loads at a time.
const MAX_LOADS: usize = 64;
/// The pool of a data set outside an engine. Only indexes are charged, and keep to their share.
const STANDALONE_MEMORY: u64 = 2 << 30;

/// A job's data, ready to be read in any order by any number of callers.
pub struct Dataset {
    source: Source,
    manifest: Arc<Manifest>,
    format: Box<dyn Format>,
    fields: Vec<Selected>,
    storage: Storage,
    indexes: Arc<dyn IndexSource>,
    cache: IndexCache,
    /// The bytes of the whole data set.
    bytes: u64,
}

/// A block that is being read.
struct Pending<'a> {
    wanted: Wanted<'a>,
    /// Its index among the results.
    position: usize,
    /// The indices of its ranges, and of their buffers.
    parts: Range<usize>,
    awaited: usize,
}

/// What a request is for.
enum Purpose {
    /// One range of one pending block.
    Part { block: usize, part: usize },
    /// A packed file, which holds every range of these pending blocks.
    File { blocks: Range<usize> },
}

impl Dataset {
    /// Reads `fields` of a source. The indexes that it loads are charged to `memory`.
    pub fn new(
        source: &Source,
        manifest: Arc<Manifest>,
        fields: &[String],
        storage: Storage,
        indexes: Arc<dyn IndexSource>,
        memory: &Arc<MemoryPool>,
    ) -> Result<Self> {
        let (format, schema) = (format::of(source)?, &manifest.schema);
        let known: HashSet<_> = schema.fields.iter().map(|field| &field.name).collect();
        if let Some(unknown) = fields.iter().find(|name| !known.contains(name)) {
            schema.field(unknown)?;
        }
        let names: HashSet<_> = fields.iter().collect();
        let fields = (schema.fields.iter())
            .filter(|field| names.contains(&field.name))
            .map(|field| Selected { name: field.name.as_str().into(), field: field.clone() })
            .collect();
        let (cache, bytes) = (IndexCache::new(memory), manifest.bytes());
        Ok(Self {
            source: source.clone(),
            manifest,
            format,
            fields,
            storage,
            indexes,
            cache,
            bytes,
        })
    }

    /// Reads every field of a job's source, outside an engine.
    pub fn of_all_fields(
        job: &Job,
        storage: Storage,
        indexes: Arc<dyn IndexSource>,
    ) -> Result<Self> {
        let memory = MemoryPool::new(STANDALONE_MEMORY);
        let fields: Vec<_> = job.manifest.schema.fields.iter().map(|f| f.name.clone()).collect();
        let manifest = Arc::clone(&job.manifest);
        Self::new(job.plan.source(), manifest, &fields, storage, indexes, &memory)
    }

    /// The most memory that reading each block takes: its bytes as stored, and as decoded.
    pub async fn read_sizes(&self, blocks: &[Block]) -> Result<Vec<u64>> {
        let runs: Vec<_> = blocks.chunk_by(|a, b| a.shard == b.shard).collect();
        let indexes = self.indexes_of(runs.iter().map(|run| run[0].shard).collect()).await?;
        let mut sizes = Vec::with_capacity(blocks.len());
        for (run, index) in runs.iter().zip(indexes) {
            let Shard { file, summary } = &self.manifest.shards[run[0].shard];
            let packed_bytes = if index.packing.is_plain() { 0 } else { file.size };
            for block in *run {
                // Formats without offsets have records of one size, or of no known size.
                let bytes = match index.offsets.span(&block.records) {
                    Some(span) => span.end - span.start,
                    None => block.len() * (summary.bytes / summary.records.max(1)),
                };
                sizes.push(packed_bytes + 2 * bytes);
            }
        }
        Ok(sizes)
    }

    /// The rows of each block, all with the same columns in schema order.
    ///
    /// The future runs on any executor. It checks and decodes on the thread that polls it.
    pub async fn read(&self, blocks: &[Block]) -> Result<Vec<Rows>> {
        let shards = &self.manifest.shards;
        for block @ Block { shard, records } in blocks {
            if shards.get(*shard).is_none_or(|shard| records.end > shard.summary.records) {
                return Err(Error::internal(format!("{block:?} is not in the manifest")));
            }
        }
        let mut out = vec![Rows::default(); blocks.len()];
        let (mut order, empty): (Vec<_>, Vec<_>) =
            (0..blocks.len()).partition(|&position| !blocks[position].records.is_empty());
        for position in empty {
            out[position].table = self.no_rows();
        }
        order.sort_unstable_by_key(|&position| {
            (blocks[position].shard, blocks[position].records.start)
        });
        let runs: Vec<_> = order.chunk_by(|&a, &b| blocks[a].shard == blocks[b].shard).collect();
        let indexes =
            self.indexes_of(runs.iter().map(|run| blocks[run[0]].shard).collect()).await?;

        let (fields, skip_limit) =
            (&self.fields[..], self.source.skip_errors.map_or(0, |stage| stage.limit));
        let (mut pending, mut ranges) = (Vec::with_capacity(order.len()), Vec::new());
        let (mut requests, mut purposes) = (Vec::with_capacity(order.len()), Vec::new());
        for (run, index) in runs.iter().zip(&indexes) {
            let (manifest, file) = (&self.manifest, &shards[blocks[run[0]].shard].file);
            let first = pending.len();
            for &position in *run {
                let (records, start) = (blocks[position].records.clone(), ranges.len());
                let wanted = Wanted { manifest, file, index, records, fields, skip_limit };
                self.format.locate(&wanted, &mut ranges).map_err(|e| e.in_file(&file.url))?;
                let parts = start..ranges.len();
                if parts.is_empty() {
                    out[position] = self.decode(&wanted, &mut [])?;
                    continue;
                }
                if index.packing.is_plain() {
                    for part in parts.clone() {
                        requests.push(Request { file, range: ranges[part].clone() });
                        purposes.push(Purpose::Part { block: pending.len(), part });
                    }
                }
                pending.push(Pending { wanted, position, awaited: parts.len(), parts });
            }
            if !index.packing.is_plain() && pending.len() > first {
                requests.push(Request { file, range: 0..file.size });
                purposes.push(Purpose::File { blocks: first..pending.len() });
            }
        }
        let mut buffers = vec![Buffer::default(); ranges.len()];
        let mut arrived = |number: usize, buffer: Buffer| {
            let ready = match &purposes[number] {
                &Purpose::Part { block, part } => {
                    buffers[part] = buffer;
                    pending[block].awaited -= 1;
                    &pending[block..block + usize::from(pending[block].awaited == 0)]
                }
                Purpose::File { blocks } => {
                    let blocks = &pending[blocks.clone()];
                    let parts = blocks[0].parts.start..blocks[blocks.len() - 1].parts.end;
                    let mut unpacked = unpack(blocks, buffer, &ranges[parts.clone()])?;
                    buffers[parts].swap_with_slice(&mut unpacked);
                    blocks
                }
            };
            for Pending { wanted, position, parts, .. } in ready {
                let buffers = &mut buffers[parts.clone()];
                out[*position] = self.decode(wanted, buffers)?;
                buffers.fill_with(Buffer::default);
            }
            Ok(())
        };
        self.storage.read_each(&requests, &mut arrived).await?;
        Ok(out)
    }

    fn decode(&self, wanted: &Wanted, buffers: &mut [Buffer]) -> Result<Rows> {
        self.format.decode(wanted, buffers).map_err(|error| error.in_file(&wanted.file.url))
    }

    async fn indexes_of(&self, shards: Vec<usize>) -> Result<Vec<Arc<Index>>> {
        if self.source.format.has_one_record_per_file() {
            return Ok(vec![Arc::default(); shards.len()]);
        }
        let mut indexes: Vec<_> = shards.iter().map(|&shard| self.cache.get(shard)).collect();
        let absent: Vec<_> =
            (0..shards.len()).filter(|&position| indexes[position].is_none()).collect();
        if !absent.is_empty() {
            let load = |position: usize| {
                let shard = shards[position];
                async move { (position, self.cache.get_or_load(shard, self.load(shard)).await) }
            };
            let mut loads = stream::iter(absent).map(load).buffer_unordered(MAX_LOADS);
            while let Some((position, index)) = loads.next().await {
                indexes[position] = Some(index?);
            }
        }
        Ok(indexes.into_iter().flatten().collect())
    }

    async fn load(&self, shard: usize) -> Result<Index> {
        let (source, Shard { file, summary }) = (&self.source, &self.manifest.shards[shard]);
        let stored = self.indexes.get(&index_key(source, file)).await;
        let stored = stored.and_then(|bytes| Index::decode(&bytes).ok());
        let mut index = match stored.filter(|index| index.summary == *summary) {
            Some(index) => index,
            None => Index::decode(&scan(&self.storage, source, file).await?)?,
        };
        if index.summary != *summary {
            let message = "the file holds other records than when the job began; start it again";
            return Err(Error::data(message).in_file(&file.url));
        }
        index.offsets.fit(self.bytes);
        Ok(index)
    }

    fn no_rows(&self) -> Table {
        let column = |selected: &Selected| (selected.name.clone(), missing(&selected.field, 0));
        Table { rows: 0, columns: self.fields.iter().map(column).collect() }
    }
}

/// The bytes of `ranges` in the packed file that `blocks` are from.
fn unpack(blocks: &[Pending], packed: Buffer, ranges: &[Range<u64>]) -> Result<Vec<Buffer>> {
    let Wanted { file, index: Index { packing, summary, .. }, .. } = blocks[0].wanted;
    let to_end = blocks.iter().any(|block| block.wanted.records.end == summary.records);
    let unpacked = packing.unpack(&packed, ranges, to_end && summary.lost_bytes == 0);
    unpacked.map_err(|error| error.in_file(&file.url))
}
