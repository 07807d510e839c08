//! Records cached in a folder or a bucket, a block to a file.
//!
//! Whoever first needs a record makes its whole block and writes it. Writers need no lock, since
//! they all write the same bytes, and a write is atomic.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use forebay_columns::{Table, unify_fields};
use forebay_compile::InputPlan;
use forebay_memory::{Consumer, LruMap, MemoryPool, Reservation, Tier, admitted_bytes};
use forebay_plan::{Block, Error, ErrorKind, RecordId, Result};
use forebay_storage::{BestEffort, OWN_SUFFIX, Storage};
use forebay_transforms::Phase;
use tokio::sync::OnceCell;

use super::{Hit, entry, make_shareable};
use crate::{
    blocks::{BlockReader, charge_buffers},
    stages::{Fetched, StageRunner},
    task::{SharedLoad, TaskContext, yield_now},
};

/// Blocks are sized as the default shuffle's are, so that a window needs whole ones.
const MIN_BLOCK_BYTES: u64 = 16 << 10;
const MAX_BLOCK_BYTES: u64 = 256 << 10;
const BLOCKS_IN_DATA_SET: u64 = 16_384;
/// Where stages enlarge records more than this, blocks are shorter, so that a window's still fit.
const MAX_GROWTH: u64 = 2;
const SAMPLE_RECORDS: u64 = 8;
/// A block that is being made exists as the source's records, as a table and as an entry.
const COPIES_WHILE_LOADING: u64 = 3;
/// No subfolder gets more entries than this.
const ENTRIES_IN_FOLDER: u64 = 4096;
/// A store that takes longer than this is done without.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

/// One input's cache folder, and the blocks of it that the job is working through.
pub(crate) struct FolderCache {
    folder: Arc<Folder>,
    /// The records in a block.
    block_len: OnceCell<u64>,
    /// The blocks of which some records are yet to be served, by the number of their first.
    blocks: Arc<LruMap<u64, SharedLoad<LoadedBlock>>>,
}

/// A block's valid records, and the offsets of its bad ones.
struct LoadedBlock {
    table: Arc<Table>,
    holes: Vec<u32>,
    /// Whether there is room to keep it for later parts.
    is_retained: bool,
    _reservation: Arc<Reservation>,
}

/// A block, and the number in the input of its first record.
#[derive(Clone)]
struct NumberedBlock {
    first: u64,
    block: Block,
}

impl FolderCache {
    /// The cache of this `key` in the folder `path`.
    pub fn new(
        path: &str,
        key: &str,
        input: Arc<InputPlan>,
        reader: Arc<dyn BlockReader>,
        stages: StageRunner,
        storage: &Storage,
        memory: &MemoryPool,
    ) -> Result<Self> {
        let folder = Folder {
            store: BestEffort::new(storage.clone(), STORE_TIMEOUT),
            root: forebay_formats::folder_url(path)?,
            subfolder: format!("{key}{OWN_SUFFIX}"),
            input,
            reader,
            stages,
            latest_block_bytes: AtomicU64::new(MAX_BLOCK_BYTES),
            has_warned: AtomicBool::new(false),
        };
        let blocks = LruMap::new(memory, Tier::Window, None);
        Ok(Self { folder: Arc::new(folder), block_len: OnceCell::new(), blocks })
    }

    /// Where each record is, unless it is bad. Blocks that the folder lacks are made first.
    pub async fn get(&self, records: &[RecordId], task: &TaskContext) -> Result<Vec<Option<Hit>>> {
        let block_len = self.block_len.get_or_try_init(|| self.folder.find_block_len(task));
        let block_len = *block_len.await?;

        // For each block, by its first record: the indices in `records` of those that it holds.
        let mut wanted = BTreeMap::<u64, (NumberedBlock, Vec<usize>)>::new();
        for (index, &record) in records.iter().enumerate() {
            let block = self.folder.block_around(record, block_len);
            wanted.entry(block.first).or_insert((block, Vec::new())).1.push(index);
        }
        // The part waits for room on behalf of the loads. They never do, as parts wait for them.
        let unloaded = wanted.keys().filter(|&&first| !self.blocks.contains(first)).count();
        let block_bytes = self.folder.latest_block_bytes.load(Relaxed);
        // Blocks that other workers serve the rest of would otherwise pile up here.
        let max_bytes = admitted_bytes(task.job.memory.limit());
        self.blocks.shrink_to((max_bytes / block_bytes.max(1)) as usize);
        task.begin_read(unloaded as u64 * COPIES_WHILE_LOADING * block_bytes).await;
        let loads: Vec<_> =
            wanted.values().map(|(block, _)| self.load(block, block_len, task)).collect();

        let mut hits = vec![None; records.len()];
        for ((NumberedBlock { first, block }, indices), load) in wanted.into_values().zip(loads) {
            let loaded = load.wait().await.inspect_err(|_| self.blocks.remove(first))?;
            if loaded.is_retained {
                self.blocks.mark_served(first, indices.len() as u64, block.len());
            } else {
                self.blocks.remove(first);
            }
            for index in indices {
                let offset = (records[index].number - first) as u32;
                if let Err(holes_before) = loaded.holes.binary_search(&offset) {
                    let table = Arc::clone(&loaded.table);
                    hits[index] = Some(Hit { table, row: offset - holes_before as u32 });
                }
            }
        }
        // The loaded blocks are charged by now.
        task.begin_read(0).await;
        Ok(hits)
    }

    /// Joins the loading of a block, or starts it.
    fn load(
        &self,
        block: &NumberedBlock,
        block_len: u64,
        task: &TaskContext,
    ) -> Arc<SharedLoad<LoadedBlock>> {
        self.blocks.get_or_insert_with(block.first, || {
            let (folder, block) = (Arc::clone(&self.folder), block.clone());
            task.spawn_shared(|task| async move {
                let (mut table, holes) = folder.read_or_make(block, block_len, &task).await?;
                let (memory, bytes) = (&task.job.memory, table.held_bytes() as u64);
                folder.latest_block_bytes.store(bytes, Relaxed);
                let room = memory.try_reserve(Consumer::Windows, bytes);
                let is_retained = room.is_some();
                let room = room.unwrap_or_else(|| memory.charge(Consumer::Windows, bytes));
                let _reservation = charge_buffers(&mut table, room);
                Ok(LoadedBlock { table: Arc::new(table), holes, is_retained, _reservation })
            })
        })
    }
}

/// The files of a cache, and what it takes to make them.
struct Folder {
    store: BestEffort,
    root: String,
    subfolder: String,
    input: Arc<InputPlan>,
    reader: Arc<dyn BlockReader>,
    stages: StageRunner,
    /// The size of the block that was loaded last, as a guess at the next ones'.
    latest_block_bytes: AtomicU64,
    has_warned: AtomicBool,
}

impl Folder {
    /// The records in a block. Stages may enlarge them, so the first run measures a few.
    async fn find_block_len(&self, task: &TaskContext) -> Result<u64> {
        let manifest = &self.input.manifest;
        let block_bytes =
            (manifest.bytes() / BLOCKS_IN_DATA_SET).clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES);
        let max_len = (block_bytes / self.input.read.row_bytes).max(1);
        let url = format!("{}/{}/block-length", self.root, self.subfolder);
        let stored = self.tolerate(self.store.get(&url).await).flatten();
        let stored = stored.and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
        if let Some(len) = stored.filter(|len| (1..=max_len).contains(len)) {
            return Ok(len);
        }
        let sample = self.block_around(RecordId::new(0), max_len.min(SAMPLE_RECORDS));
        let table = make_shareable(self.make(sample, task).await?.0);
        // After a bad record there may be nothing to measure, and the next run tries again.
        let Some(row_bytes) = table.held_bytes().checked_div(table.rows) else { return Ok(1) };
        let len = (MAX_GROWTH * block_bytes / row_bytes.max(1) as u64).clamp(1, max_len);
        self.tolerate(self.store.put(&url, len.to_string().into()).await);
        Ok(len)
    }

    /// The block that holds `record`, when each shard is cut into blocks of `block_len` records.
    fn block_around(&self, record: RecordId, block_len: u64) -> NumberedBlock {
        let (shard, number) = self.input.order.origin(record);
        let offset = number % block_len;
        let start = number - offset;
        let end = (start + block_len).min(self.input.manifest.shards[shard].summary.records);
        NumberedBlock { first: record.number - offset, block: Block { shard, records: start..end } }
    }

    /// A block's table and holes: from its entry, or else made and written there.
    async fn read_or_make(
        &self,
        block: NumberedBlock,
        block_len: u64,
        task: &TaskContext,
    ) -> Result<(Table, Vec<u32>)> {
        let group = block.first / block_len / ENTRIES_IN_FOLDER;
        let name = format!("{}/{group}/{}-{block_len}", self.subfolder, block.first);
        let url = format!("{}/{name}", self.root);
        if let Some(Some(bytes)) = self.tolerate(self.store.get(&url).await) {
            match entry::decode(&name, block.block.len() as usize, &bytes) {
                Some(stored) => return Ok(stored),
                None => self.warn(&Error::data("the entry is damaged").in_file(&url)),
            }
        }
        let (table, holes) = self.make(block, task).await?;
        if table.rows > 0 && self.store.takes_writes() {
            self.tolerate(self.store.put(&url, entry::encode(&name, &table, &holes)).await);
        }
        Ok((make_shareable(table), holes))
    }

    /// Takes a block through the stages before the cache. Bad records leave holes, and each is
    /// reported when a batch asks for it and it fails again.
    async fn make(&self, block: NumberedBlock, task: &TaskContext) -> Result<(Table, Vec<u32>)> {
        let blocks = std::slice::from_ref(&block.block);
        let bytes = self.reader.read_size(blocks, task).await?;
        let _reading = task.job.memory.charge(Consumer::Windows, bytes);
        let rows = self.reader.read(blocks, task).await?;
        let len = rows.table.rows as u32;
        let part_rows = self.input.part_rows() as u32;
        let record_at = |row: u32| RecordId {
            input: self.input.number,
            ..RecordId::new(block.first + u64::from(row))
        };
        let (mut tables, mut holes) = (Vec::new(), Vec::new());
        for start in (0..len).step_by(part_rows as usize) {
            let range = start..len.min(start + part_rows);
            let records: Vec<_> = range.clone().map(record_at).collect();
            let fetched = Fetched::new(rows.slice(range.clone())?, records.clone());
            let part = match self.stages.run(Phase::BeforeCache, fetched, 0, task).await {
                Ok(part) => part,
                Err(error) if error.kind() == ErrorKind::Data => {
                    return Ok((Table::default(), (0..len).collect()));
                }
                Err(error) => return Err(error),
            };
            let is_valid = part.has_each(&records);
            holes.extend(range.zip(is_valid).filter(|(_, is_valid)| !is_valid).map(|(row, _)| row));
            tables.push(part.table);
            yield_now().await;
        }
        unify_fields(&mut tables);
        Ok((Table::concat(tables)?, holes))
    }

    /// Trouble with the folder only ever costs time.
    fn tolerate<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.warn(error)).ok()
    }

    fn warn(&self, error: &Error) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!("cache: {error}; what cannot be had from the cache is made anew");
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;
    use crate::testing::{FakeReader, Harness, numbers, plan};

    #[test]
    fn a_second_run_reads_nothing_and_a_bad_record_stays_a_miss() {
        for memory in [1 << 20, 10] {
            let folder = tempfile::tempdir().unwrap();
            let plan = plan("{ kind = 'skip_errors' }, { kind = 'cache' }", &[0, 30, 9], false);
            let run = || {
                let (input, harness) = (Arc::clone(&plan.inputs[0]), Harness::new(memory));
                let reader = FakeReader::new(&input);
                reader.bad_record.store(5, Relaxed);
                let (path, stages) = (folder.path().to_str().unwrap(), harness.stages(&plan));
                let (storage, pool) = (&harness.storage, &harness.memory);
                let cache =
                    FolderCache::new(path, "key", input, reader.clone(), stages, storage, pool);
                let records = [38, 5, 6, 0].map(RecordId::new);
                let hits = block_on(cache.unwrap().get(&records, &harness.task)).unwrap();
                let number = |hit: Hit| numbers(&hit.table).nth(hit.row as usize).unwrap();
                let found: Vec<_> = hits.into_iter().map(|hit| hit.map(number)).collect();
                assert_eq!(found, [Some(38), None, Some(6), Some(0)]);
                reader.reads.lock().len()
            };
            assert!(run() > 0);
            assert_eq!(run(), 0);
        }
    }
}
