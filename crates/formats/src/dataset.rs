//! Reading blocks of a job's data.

use std::{collections::HashSet, io::BufRead, ops::Range, sync::Arc};

use forebay_columns::{Buffer, Statistics, Table};
use forebay_memory::MemoryPool;
use forebay_plan::{Block, Error, Job, Manifest, Result, Shard, Source};
use forebay_storage::{Request, Storage};
use futures::{StreamExt, future::BoxFuture, stream};

use crate::{
    IndexSource, Rows, Slices,
    builder::missing,
    format::{Format, Selected, Sizes, Wanted},
    index::Index,
    index_cache::IndexCache,
    index_key,
    open::scanned_file,
    packing::{Packing, READ_AHEAD_BYTES},
    registry::format_of,
    scan,
    slices::OwnedBlock,
};

/// Enough of a compressed file for its first header.
const HEADER_BYTES: u64 = 64;
/// The indexes that one call loads at a time.
const MAX_LOADS: usize = 64;
/// The pool of a data set outside an engine. Only indexes are charged, and keep to their share.
const STANDALONE_MEMORY: u64 = 2 << 30;

/// A job's data, ready to be read in any order by any number of callers.
pub struct Dataset {
    source: Source,
    manifest: Arc<Manifest>,
    format: Arc<dyn Format>,
    fields: Arc<[Selected]>,
    storage: Storage,
    indexes: Arc<dyn IndexSource>,
    cache: IndexCache,
    /// The bytes of the whole data set.
    bytes: u64,
}

/// A block that is being read.
struct PendingBlock<'a> {
    wanted: Wanted<'a>,
    /// Its index among the results.
    result: usize,
    /// The indices of its byte ranges, and of their buffers.
    ranges: Range<usize>,
    /// How many of those have yet to arrive.
    awaited: usize,
}

/// What a request to storage is for.
enum Purpose {
    /// One byte range of one pending block.
    Range { block: usize, range: usize },
    /// A whole packed file, which holds every range of these pending blocks.
    PackedFile { blocks: Range<usize> },
}

/// What one call has to fetch.
#[derive(Default)]
struct ReadPlan<'a> {
    blocks: Vec<PendingBlock<'a>>,
    ranges: Vec<Range<u64>>,
    requests: Vec<Request<'a>>,
    /// One for each request.
    purposes: Vec<Purpose>,
    /// The pending blocks of each packed file that is needed only in part. Such a file is unpacked
    /// as it arrives, so that sampling a large one costs no more than its first records.
    streamed: Vec<Range<usize>>,
}

impl<'a> ReadPlan<'a> {
    /// Adds the requests for the pending blocks from `first` on, which are all of one shard.
    fn request_from(&mut self, first: usize) {
        let blocks = first..self.blocks.len();
        let Some(PendingBlock { wanted, .. }) = self.blocks.get(first) else { return };
        let (file, index) = (wanted.file, wanted.index);
        let is_whole = |block: &PendingBlock| block.wanted.records == (0..index.summary.records);
        if index.packing.is_plain() {
            for block in blocks {
                for range in self.blocks[block].ranges.clone() {
                    self.requests.push(Request { file, range: self.ranges[range].clone() });
                    self.purposes.push(Purpose::Range { block, range });
                }
            }
        } else if self.blocks[first..].iter().any(is_whole) {
            self.requests.push(Request { file, range: 0..file.size });
            self.purposes.push(Purpose::PackedFile { blocks });
        } else {
            self.streamed.push(blocks);
        }
    }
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
        let (format, schema) = (format_of(source)?, &manifest.schema);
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
            format: format.into(),
            fields,
            storage,
            indexes,
            cache,
            bytes,
        })
    }

    /// Has rows of tokens come as byte strings, for a program to widen.
    pub fn with_narrow_tokens(mut self) -> Self {
        if let forebay_plan::sources::Format::Tokens(options) = &self.source.format {
            self.format = crate::tokens::narrow(options).into();
        }
        self
    }

    /// Reads every field of a job's source, outside an engine.
    pub fn of_all_fields(
        job: &Job,
        storage: Storage,
        indexes: Arc<dyn IndexSource>,
    ) -> Result<Self> {
        let memory = MemoryPool::new(STANDALONE_MEMORY);
        let fields: Vec<_> = job.manifest().schema.fields.iter().map(|f| f.name.clone()).collect();
        let manifest = Arc::clone(job.manifest());
        Self::new(job.plan.source(), manifest, &fields, storage, indexes, &memory)
    }

    /// The most memory that reading each block takes: its bytes as stored, and as decoded.
    pub async fn read_sizes(&self, blocks: &[Block]) -> Result<Vec<u64>> {
        let read_size = |wanted: &Wanted, Sizes { decoded, scratch }| {
            let packed = if wanted.index.packing.is_plain() { 0 } else { wanted.file.size };
            let besides = if wanted.index.summary.blocks.is_empty() {
                0
            } else if wanted.splits_imposed_block() {
                packed.min(READ_AHEAD_BYTES)
            } else {
                packed.saturating_add(scratch)
            };
            decoded.saturating_mul(2).saturating_add(besides)
        };
        self.measure(blocks, read_size).await
    }

    /// About the memory that the decoder of a compressed shard takes, which its first bytes declare.
    pub async fn decoder_bytes(&self, shard: usize) -> Result<u64> {
        let index = self.indexes_of(vec![shard]).await?.remove(0);
        let Some(codec) = index.packing.codec else { return Ok(0) };
        let file = &self.manifest.shards[shard].file;
        Ok(codec.decoder_bytes(&self.storage.read(file, 0..file.size.min(HEADER_BYTES)).await?))
    }

    /// About the bytes that each block's rows take once decoded, from its own offsets or from what
    /// the footer says of the selected columns.
    pub async fn decoded_sizes(&self, blocks: &[Block]) -> Result<Vec<u64>> {
        self.measure(blocks, |_, sizes| sizes.decoded).await
    }

    async fn measure(
        &self,
        blocks: &[Block],
        measure: impl Fn(&Wanted, Sizes) -> u64,
    ) -> Result<Vec<u64>> {
        self.check_in_manifest(blocks)?;
        let runs: Vec<_> = blocks.chunk_by(|a, b| a.shard == b.shard).collect();
        let mut measures = Vec::with_capacity(blocks.len());
        // A few at a time, since the indexes of a whole data set need not fit in memory.
        for runs in runs.chunks(MAX_LOADS) {
            let indexes = self.indexes_of(runs.iter().map(|run| run[0].shard).collect()).await?;
            for (run, index) in runs.iter().zip(indexes) {
                for block in *run {
                    if block.records.is_empty() {
                        measures.push(0);
                        continue;
                    }
                    let wanted = self.wanted(block, &index);
                    let sizes = self.format.sizes(&wanted);
                    let sizes = sizes.map_err(|error| error.in_file(&wanted.file.url))?;
                    measures.push(measure(&wanted, sizes));
                }
            }
        }
        Ok(measures)
    }

    /// For a block within one Parquet row group, what the footer tells about that row group's
    /// values, by field. It is empty for any other block, and reads no records.
    pub async fn statistics(&self, block: &Block) -> Result<Vec<(String, Statistics)>> {
        self.check_in_manifest(std::slice::from_ref(block))?;
        if block.records.is_empty() {
            return Ok(Vec::new());
        }
        let index = self.indexes_of(vec![block.shard]).await?.remove(0);
        let wanted = self.wanted(block, &index);
        self.format.statistics(&wanted).map_err(|error| error.in_file(&wanted.file.url))
    }

    /// The rows of a block, front to back and in bounded memory. It may be any range of an imposed
    /// block or of a plain shard. Joined, the slices are what [`Dataset::read`] gives.
    pub async fn slices(self: &Arc<Self>, block: Block) -> Result<Slices> {
        self.check_in_manifest(std::slice::from_ref(&block))?;
        let index = self.indexes_of(vec![block.shard]).await?.remove(0);
        let file = &self.manifest.shards[block.shard].file;
        let owned = self.owned(&block, &index);
        let can_stream = || self.format.can_stream(&owned.wanted());
        if !block.records.is_empty() && can_stream().map_err(|error| error.in_file(&file.url))? {
            return Slices::open(owned, &self.storage.open(file).await?);
        }
        Ok(Slices::whole(owned, self.read(&[block]).await?.remove(0)))
    }

    fn check_in_manifest(&self, blocks: &[Block]) -> Result<()> {
        let shards = &self.manifest.shards;
        for block @ Block { shard, records } in blocks {
            if shards.get(*shard).is_none_or(|shard| records.end > shard.summary.records) {
                return Err(Error::internal(format!("{block:?} is not in the manifest")));
            }
        }
        Ok(())
    }

    /// The rows of each block, all with the same columns in schema order.
    ///
    /// The future runs on any executor. It checks and decodes on the thread that polls it, except
    /// for a part of a large imposed block, which it streams on one of the storage's threads.
    pub fn read<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<Rows>>> {
        Box::pin(async move {
            self.check_in_manifest(blocks)?;
            let mut results = vec![Rows::default(); blocks.len()];
            let mut order = Vec::with_capacity(blocks.len());
            for (result, block) in blocks.iter().enumerate() {
                if block.records.is_empty() {
                    results[result].table = self.no_rows();
                } else {
                    order.push(result);
                }
            }
            order.sort_unstable_by_key(|&result| {
                (blocks[result].shard, blocks[result].records.start)
            });
            let by_shard: Vec<_> =
                order.chunk_by(|&a, &b| blocks[a].shard == blocks[b].shard).collect();
            let indexes = by_shard.iter().map(|own| blocks[own[0]].shard).collect();
            let indexes = self.indexes_of(indexes).await?;

            let mut plan = ReadPlan::default();
            for (&own, index) in by_shard.iter().zip(&indexes) {
                let first = plan.blocks.len();
                for &result in own {
                    let wanted = self.wanted(&blocks[result], index);
                    let start = plan.ranges.len();
                    let located = self.format.locate(&wanted, &mut plan.ranges);
                    located.map_err(|error| error.in_file(&wanted.file.url))?;
                    let ranges = start..plan.ranges.len();
                    if ranges.is_empty() {
                        results[result] = self.decode(&wanted, &mut [])?;
                    } else if self.is_better_streamed(&wanted, &plan.ranges[ranges.clone()])? {
                        plan.ranges.truncate(start);
                        let block = self.owned(&blocks[result], index);
                        let join = move |file| Slices::open(block, &file)?.join();
                        results[result] = self.storage.with_file(wanted.file, join).await?;
                    } else {
                        plan.blocks.push(PendingBlock {
                            wanted,
                            result,
                            awaited: ranges.len(),
                            ranges,
                        });
                    }
                }
                plan.request_from(first);
            }
            self.fetch_and_decode(plan, &mut results).await?;
            Ok(results)
        })
    }

    /// Whether a block is part of a row group or of deflated arrays whose `ranges` hold more than a
    /// stream would. The blocks of a packed file share one pass over it instead.
    fn is_better_streamed(&self, wanted: &Wanted, ranges: &[Range<u64>]) -> Result<bool> {
        let stored: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        Ok(stored > READ_AHEAD_BYTES
            && wanted.index.packing.is_plain()
            && wanted.splits_imposed_block()
            && self.format.can_stream(wanted)?)
    }

    fn owned(&self, block: &Block, index: &Arc<Index>) -> OwnedBlock {
        OwnedBlock {
            block: block.clone(),
            format: Arc::clone(&self.format),
            manifest: Arc::clone(&self.manifest),
            index: Arc::clone(index),
            fields: Arc::clone(&self.fields),
            skip_limit: self.skip_limit(),
        }
    }

    fn skip_limit(&self) -> u64 {
        self.source.skip_errors.map_or(0, |stage| stage.limit)
    }

    fn wanted<'a>(&'a self, block: &Block, index: &'a Index) -> Wanted<'a> {
        Wanted {
            manifest: &self.manifest,
            file: &self.manifest.shards[block.shard].file,
            index,
            records: block.records.clone(),
            fields: &self.fields,
            skip_limit: self.skip_limit(),
        }
    }

    /// Decodes each block as soon as its bytes have arrived, while they are in the CPU's cache.
    async fn fetch_and_decode(&self, plan: ReadPlan<'_>, results: &mut [Rows]) -> Result<()> {
        let ReadPlan { mut blocks, ranges, requests, purposes, streamed } = plan;
        let ranges_of = |blocks: &[PendingBlock]| {
            &ranges[blocks[0].ranges.start..blocks[blocks.len() - 1].ranges.end]
        };
        for own in streamed {
            let own = &blocks[own];
            let Wanted { file, index, .. } = own[0].wanted;
            let (packing, ranges) = (index.packing, ranges_of(own).to_vec());
            let to_end = own.iter().any(|block| block.wanted.reaches_checksum());
            let work = move |cursor| unpack(packing, cursor, &ranges, to_end);
            self.decode_each(own, &mut self.storage.with_cursor(file, work).await?, results)?;
        }
        let mut buffers = vec![Buffer::default(); ranges.len()];
        let mut handle_arrival = |request: usize, buffer: Buffer| match &purposes[request] {
            &Purpose::Range { block, range } => {
                buffers[range] = buffer;
                blocks[block].awaited -= 1;
                if blocks[block].awaited > 0 {
                    return Ok(());
                }
                let buffers = &mut buffers[blocks[block].ranges.clone()];
                self.decode_each(&blocks[block..=block], buffers, results)
            }
            Purpose::PackedFile { blocks: own } => {
                let own = &blocks[own.clone()];
                let Wanted { file, index, .. } = own[0].wanted;
                let has_checksum = index.summary.lost_bytes == 0;
                let unpacked = unpack(index.packing, &buffer[..], ranges_of(own), has_checksum);
                drop(buffer);
                let mut unpacked = unpacked.map_err(|error| error.in_file(&file.url))?;
                self.decode_each(own, &mut unpacked, results)
            }
        };
        self.storage.read_each(&requests, &mut handle_arrival).await
    }

    /// Decodes blocks whose ranges follow one another in `buffers`, and frees those.
    fn decode_each(
        &self,
        blocks: &[PendingBlock],
        mut buffers: &mut [Buffer],
        results: &mut [Rows],
    ) -> Result<()> {
        for block in blocks {
            let own;
            (own, buffers) = buffers.split_at_mut(block.ranges.len());
            results[block.result] = self.decode(&block.wanted, own)?;
            own.fill_with(Buffer::default);
        }
        Ok(())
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
        let scanned = scanned_file(source, &self.manifest.shards, shard);
        let stored = self.indexes.get(&index_key(source, scanned)).await;
        let stored = stored.and_then(|bytes| Index::decode(&bytes).ok());
        let mut index = match stored.filter(|index| index.summary == *summary) {
            Some(index) => index,
            None => Index::decode(&scan(&self.storage, source, scanned).await?)?,
        };
        if index.summary != *summary {
            let message = "the file holds other records than when the job began; start it again";
            return Err(Error::data(message).in_file(&file.url));
        }
        if index.packing.is_plain() {
            index.offsets.fit(self.bytes);
        } else {
            index.offsets.fit_packed();
        }
        Ok(index)
    }

    fn no_rows(&self) -> Table {
        let column = |selected: &Selected| (selected.name.clone(), missing(&selected.field, 0));
        Table { rows: 0, columns: self.fields.iter().map(column).collect() }
    }
}

/// The bytes of each of `ranges` in the unpacked `file`. With `to_end`, its checksum is checked.
fn unpack(
    packing: Packing,
    file: impl BufRead + Send,
    ranges: &[Range<u64>],
    to_end: bool,
) -> Result<Vec<Buffer>> {
    let mut unpacker = packing.unpacker(file)?;
    let buffers = unpacker.read_all(ranges)?;
    if to_end {
        unpacker.finish()?;
    }
    Ok(buffers)
}
