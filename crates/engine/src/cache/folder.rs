//! Blocks kept in a folder or a bucket, one to a file.
//!
//! Whoever first needs a record makes its whole block and writes it. Writers need no lock, since
//! they all write the same bytes, and a write is atomic.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use forebay_columns::{RowError, Table};
use forebay_formats::Rows;
use forebay_plan::{Block, Error, ErrorKind, RecordId, Result};
use forebay_storage::{BestEffort, OWN_SUFFIX, Storage};
use forebay_transforms::{Phase, harmonize};
use tokio::sync::OnceCell;

use super::{Cache, Hit, entry, recent::Recent, shareable};
use crate::{BatchExecutor, JobPlan, maker::Spawner, part::yield_now};

/// Blocks are sized as the default shuffle's are, so that a window needs whole ones.
const BLOCK_BYTES: (u64, u64) = (16 << 10, 256 << 10);
const BLOCKS_IN_DATA_SET: u64 = 16_384;
/// Where stages enlarge records more than this, blocks are shorter, so that a window's still fit.
const MAX_GROWTH: u64 = 2;
const SAMPLE_RECORDS: u64 = 8;
/// No subfolder gets more entries than this.
const ENTRIES_IN_FOLDER: u64 = 4096;
/// A store that takes longer than this is done without.
const PATIENCE: Duration = Duration::from_secs(10);

/// A block's sound records, and the places of the others.
struct Loaded {
    table: Arc<Table>,
    holes: Vec<u32>,
}

pub(crate) struct Folder {
    place: BestEffort,
    root: String,
    subfolder: String,
    block_len: OnceCell<u64>,
    /// The blocks of which some records are yet to be served.
    blocks: Recent<Loaded>,
    /// The same for the source's own blocks, in formats that can only read those whole.
    sources: Recent<Rows>,
    warned: AtomicBool,
}

impl Folder {
    pub fn new(
        plan: &JobPlan,
        path: &str,
        key: &str,
        storage: &Storage,
        budget: u64,
    ) -> Result<Self> {
        Ok(Self {
            place: BestEffort::new(storage.clone(), PATIENCE),
            root: forebay_formats::folder_url(path)?,
            subfolder: format!("{key}{OWN_SUFFIX}"),
            block_len: OnceCell::new(),
            blocks: Recent::new(budget.saturating_sub(plan.profile.window_bytes).max(budget / 4)),
            sources: Recent::new(2 * plan.profile.window_bytes),
            warned: AtomicBool::new(false),
        })
    }

    /// The records in a block. Stages may enlarge them, so the first run measures a few.
    async fn find_block_len(&self, maker: &Arc<BatchExecutor>, spawner: &Spawner) -> Result<u64> {
        let (manifest, profile) = (&maker.plan().job.manifest, &maker.plan().profile);
        let block_bytes =
            (manifest.bytes() / BLOCKS_IN_DATA_SET).clamp(BLOCK_BYTES.0, BLOCK_BYTES.1);
        let most = (block_bytes / profile.input_row_bytes).max(1);
        let url = format!("{}/{}/block-length", self.root, self.subfolder);
        let stored = self.tolerate(self.place.get(&url).await).flatten();
        let stored = stored.and_then(|text| str::from_utf8(&text).ok()?.parse().ok());
        if let Some(len) = stored.filter(|len| (1..=most).contains(len)) {
            return Ok(len);
        }
        let counts = manifest.shards.iter().map(|shard| shard.summary.records);
        let (shard, count) = counts.enumerate().find(|&(_, count)| count > 0).unwrap_or_default();
        let sample = Block { shard, records: 0..count.min(most).min(SAMPLE_RECORDS) };
        let table = shareable(self.make(maker, 0, sample, spawner).await?.0);
        // After a bad record there may be nothing to measure, and the next run tries again.
        let Some(row_bytes) = table.held_bytes().checked_div(table.rows) else { return Ok(1) };
        let row_bytes = row_bytes.max(1) as u64;
        let len = (MAX_GROWTH * block_bytes / row_bytes).clamp(1, most);
        self.tolerate(self.place.put(&url, len.to_string().into()).await);
        Ok(len)
    }

    pub(super) async fn get(
        &self,
        maker: &Arc<BatchExecutor>,
        ids: &[RecordId],
        spawner: &Spawner,
    ) -> Result<Vec<Option<Hit>>> {
        let len = *self.block_len.get_or_try_init(|| self.find_block_len(maker, spawner)).await?;
        // For the first record of each block: the block, and the places in `ids` of its records.
        let mut wanted = BTreeMap::<u64, (Block, Vec<usize>)>::new();
        for (place, &id) in ids.iter().enumerate() {
            let (shard, record) = maker.plan().inputs[0].order.origin(id);
            let offset = record % len;
            let count = maker.plan().job.manifest.shards[shard].summary.records;
            let records = record - offset..(record - offset + len).min(count);
            let block = || (Block { shard, records }, Vec::new());
            wanted.entry(id.number - offset).or_insert_with(block).1.push(place);
        }
        let start = |(&first, (block, _)): (&u64, &(Block, _))| {
            let (maker, block) = (Arc::downgrade(maker), block.clone());
            self.blocks.get(first, spawner, move |own| async move {
                // Held weakly until now, as the maker owns this task.
                let maker = maker.upgrade().ok_or_else(|| Error::unavailable("the job ended"))?;
                match &maker.cache {
                    Some(Cache::Folder(folder)) => {
                        folder.load(&maker, first, len, block, &own).await
                    }
                    _ => Err(Error::internal("the job has no cache folder")),
                }
            })
        };
        let loads: Vec<_> = wanted.iter().map(start).collect();
        let mut hits = vec![None; ids.len()];
        for ((first, (block, places)), load) in wanted.into_iter().zip(loads) {
            let loaded = load.wait().await.inspect_err(|_| self.blocks.remove(first))?;
            let share = (places.len() as u64, block.records.end - block.records.start);
            self.blocks.served(first, share, || loaded.table.held_bytes());
            for place in places {
                let offset = (ids[place].number - first) as u32;
                let holes_before = loaded.holes.binary_search(&offset).err();
                hits[place] = holes_before.map(|n| (Arc::clone(&loaded.table), offset - n as u32));
            }
        }
        Ok(hits)
    }

    /// Reads the block whose first record has the number `first`, or else makes and writes it.
    async fn load(
        &self,
        maker: &Arc<BatchExecutor>,
        first: u64,
        block_len: u64,
        block: Block,
        spawner: &Spawner,
    ) -> Result<Loaded> {
        let group = first / block_len / ENTRIES_IN_FOLDER;
        let name = format!("{}/{group}/{first}-{block_len}", self.subfolder);
        let url = format!("{}/{name}", self.root);
        let len = (block.records.end - block.records.start) as usize;
        if let Some(Some(bytes)) = self.tolerate(self.place.get(&url).await) {
            match entry::decode(&name, len, &bytes) {
                Some((table, holes)) => return Ok(Loaded { table: table.into(), holes }),
                None => self.warn(&Error::data("the entry is damaged").in_file(&url)),
            }
        }
        let (table, holes) = self.make(maker, first, block, spawner).await?;
        if table.rows > 0 && self.place.takes_writes() {
            self.tolerate(self.place.put(&url, entry::encode(&name, &table, &holes)).await);
        }
        Ok(Loaded { table: Arc::new(shareable(table)), holes })
    }

    /// Bad records leave holes. Each is reported when a batch asks for it and it fails again.
    async fn make(
        &self,
        maker: &Arc<BatchExecutor>,
        first: u64,
        block: Block,
        spawner: &Spawner,
    ) -> Result<(Table, Vec<u32>)> {
        let rows = self.read(maker, first, block, spawner).await?;
        let (len, step) = (rows.table.rows as u32, maker.plan().profile.part_rows as u32);
        let (mut tables, mut holes) = (Vec::new(), Vec::new());
        let stages = maker.stages(0, maker.plan().program.error_limit(), spawner);
        for start in (0..len).step_by(step as usize) {
            let range = start..(start + step).min(len);
            let id = |row: u32| RecordId::new(first + u64::from(row));
            let ids = range.clone().map(id).collect();
            match stages.run(Phase::BeforeCache, slice(&rows, range.clone())?, ids).await {
                Ok(part) => {
                    let mut sound = part.records.iter().peekable();
                    holes.extend(range.filter(|&row| sound.next_if_eq(&&id(row)).is_none()));
                    tables.push(part.table);
                }
                Err(error) if error.kind() == ErrorKind::Data => {
                    return Ok((Table::default(), (0..len).collect()));
                }
                Err(error) => return Err(error),
            }
            yield_now().await;
        }
        harmonize(&mut tables);
        Ok((Table::concat(tables)?, holes))
    }

    async fn read(
        &self,
        maker: &Arc<BatchExecutor>,
        first: u64,
        Block { shard, records }: Block,
        spawner: &Spawner,
    ) -> Result<Rows> {
        let imposed = &maker.plan().job.manifest.shards[shard].summary.blocks;
        if imposed.is_empty() {
            return maker.records.read(Block { shard, records }, first).await;
        }
        let (mut parts, mut end) = (Vec::new(), 0);
        for &len in imposed {
            let start = end;
            end += len;
            let (from, to) = (records.start.max(start), records.end.min(end));
            if from >= to {
                continue;
            }
            let number = first - records.start + start;
            let read = |_| maker.records.read(Block { shard, records: start..end }, number);
            let whole = self.sources.get(number, spawner, read).wait().await;
            let whole = whole.inspect_err(|_| self.sources.remove(number))?;
            self.sources.served(number, (to - from, len), || whole.table.held_bytes());
            parts.push(slice(&whole, (from - start) as u32..(to - start) as u32)?);
        }
        crate::records::join(parts)
    }

    /// Trouble with the place only ever costs time.
    fn tolerate<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.inspect_err(|error| self.warn(error)).ok()
    }

    fn warn(&self, error: &Error) {
        if !self.warned.swap(true, Relaxed) {
            tracing::warn!("cache: {error}; what cannot be had from the cache is made anew");
        }
    }
}

fn slice(rows: &Rows, range: std::ops::Range<u32>) -> Result<Rows> {
    let faults = rows.faults.iter().filter(|fault| range.contains(&(fault.row as u32)));
    let faults =
        faults.map(|fault| RowError::new(fault.row - range.start as usize, &fault.message));
    let picks: Vec<_> = range.clone().map(|row| (0, row)).collect();
    Ok(Rows { faults: faults.collect(), table: Table::gather(&[&rows.table], &picks)? })
}
