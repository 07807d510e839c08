//! What the unit tests share: a job whose records hold their own number, and a reader of it.

use std::{
    ops::Range,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use forebay_columns::{Dense, RowError, Table};
use forebay_compile::{InputPlan, JobPlan, KERNEL_VERSION};
use forebay_formats::{IndexStore, Rows, Slice};
use forebay_memory::MemoryPool;
use forebay_plan::{
    Block, DType, Error, Field, File, Job, Manifest, Plan, Result, Schema, Shard, Span, Summary,
};
use forebay_storage::{Allow, Storage};
use futures::{FutureExt, executor::block_on, future, future::BoxFuture};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    Engine, JobData, Peers, Resources, SpillOptions,
    blocks::{BlockReader, SliceReader, SliceStream},
    files::FileLoader,
    input::Input,
    meter::Meter,
    peers::Owners,
    picks::Picker,
    resources::JobResources,
    source::RecordSource,
    stages::{Fetched, StageRunner},
    task::{JobContext, TaskContext},
    view::{BranchReader, Measurements},
};

const RECORD_BYTES: u64 = 8;
const SLICE_ROWS: u32 = 128;

pub(crate) static IO: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// A job over shards in a bucket, with these record counts. If `imposed`, each is one block.
pub(crate) fn plan(stages: &str, counts: &[u64], imposed: bool) -> Arc<JobPlan> {
    let mut manifest = Manifest {
        schema: Schema::new(vec![Field::scalar("number", DType::U64)]),
        ..Manifest::default()
    };
    for (index, &records) in counts.iter().enumerate() {
        let bytes = records * RECORD_BYTES;
        let file = File { url: format!("s3://bucket/{index}"), size: bytes, version: "1".into() };
        let blocks = if imposed && records > 0 { vec![records] } else { Vec::new() };
        let summary = Summary { records, bytes, blocks, lost_bytes: 0 };
        manifest.shards.push(Shard { file: file.into(), summary });
    }
    let text = format!("source.kind = 'read_parquet'\nstage = [{stages}]");
    let plan = Plan::from_toml(&text).unwrap();
    let job = Job::new(plan, Arc::new(manifest), 1, KERNEL_VERSION);
    Arc::new(JobPlan::new(job, 1).unwrap())
}

pub(crate) fn no_files() -> JobData {
    let storage = Storage::new(IO.handle().clone());
    let indexes = Arc::new(IndexStore::new(storage.clone(), Some("/nonexistent")).unwrap());
    JobData {
        storage,
        allow: Allow::all(),
        team: String::new(),
        indexes,
        peers: None,
        tables: Default::default(),
    }
}

pub(crate) fn span(positions: Range<u64>) -> Span {
    Span { epoch: 0, start: positions.start, end: positions.end }
}

pub(crate) fn table_of(numbers: Range<u64>) -> Table {
    let numbers: Vec<_> = numbers.collect();
    let mut table = Table::new(numbers.len());
    table.set("number", Dense::copy_of(&numbers));
    table
}

pub(crate) fn numbers(table: &Table) -> impl Iterator<Item = u64> {
    table.values::<u64>("number").unwrap().iter().copied()
}

/// Makes up the blocks that it is asked for, and lists them.
pub(crate) struct FakeReader {
    pub input: Arc<InputPlan>,
    pub reads: Mutex<Vec<Block>>,
    pub is_down: AtomicBool,
    /// The number of a record that is bad.
    pub bad_record: AtomicU64,
    /// The index of a shard whose records take a megabyte each to read.
    pub large_shard: AtomicUsize,
}

impl FakeReader {
    pub fn new(input: &Arc<InputPlan>) -> Arc<Self> {
        Arc::new(Self {
            input: Arc::clone(input),
            reads: Mutex::default(),
            is_down: AtomicBool::new(false),
            bad_record: AtomicU64::new(u64::MAX),
            large_shard: AtomicUsize::new(usize::MAX),
        })
    }

    fn read_block(&self, block: &Block) -> Result<Rows> {
        if self.is_down.load(Relaxed) {
            return Err(Error::unavailable("the store is down"));
        }
        self.reads.lock().push(block.clone());
        let earlier_shards = self.input.manifest.shards[..block.shard].iter();
        let first = earlier_shards.map(|shard| shard.summary.records).sum::<u64>();
        let numbers = first + block.records.start..first + block.records.end;
        let bad_row = numbers.clone().position(|number| number == self.bad_record.load(Relaxed));
        let faults = Vec::from_iter(bad_row.map(|row| RowError::new(row, "damaged")));
        Ok(Rows { table: table_of(numbers), faults })
    }
}

impl BlockReader for FakeReader {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        let size = |block: &Block| {
            let is_large = block.shard == self.large_shard.load(Relaxed);
            block.len() * if is_large { 1 << 20 } else { 2 * RECORD_BYTES }
        };
        future::ok(blocks.iter().map(size).collect()).boxed()
    }

    fn read<'a>(&'a self, blocks: &'a [Block], _: &'a TaskContext) -> BoxFuture<'a, Result<Rows>> {
        let rows: Result<_> = blocks.iter().map(|block| self.read_block(block)).collect();
        future::ready(rows.and_then(Rows::concat)).boxed()
    }
}

impl SliceReader for FakeReader {
    fn decoded_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        future::ok(blocks.iter().map(|block| block.len() * RECORD_BYTES).collect()).boxed()
    }

    fn decoder_bytes(&self, _: usize) -> BoxFuture<'_, Result<u64>> {
        future::ok(0).boxed()
    }

    fn slices(self: Arc<Self>, block: Block) -> BoxFuture<'static, Result<SliceStream>> {
        let stream = self.read_block(&block).map(|rows| {
            let len = rows.table.rows as u32;
            let slice =
                move |start| rows.slice(start..len.min(start + SLICE_ROWS)).map(Slice::Rows);
            let slices = Box::new((0..len).step_by(SLICE_ROWS as usize).map(slice));
            SliceStream { slices, may_start_over: false }
        });
        future::ready(stream).boxed()
    }
}

/// An engine with one thread, and a task to fetch records in.
pub(crate) struct Harness {
    pub engine: Engine,
    pub memory: Arc<MemoryPool>,
    pub storage: Storage,
    pub task: Arc<TaskContext>,
    _spill: Option<TempDir>,
}

impl Harness {
    pub fn new(memory: u64) -> Self {
        let spill = tempfile::tempdir().unwrap();
        let options = SpillOptions { folder: Some(spill.path().into()), ..SpillOptions::default() };
        Self { _spill: Some(spill), ..Self::with_spill(memory, options) }
    }

    pub fn with_spill(memory: u64, spill: SpillOptions) -> Self {
        let resources = Resources { threads: 1, memory, stage_timeout: Duration::from_secs(60) };
        let engine = Engine::new(resources, memory, spill, IO.handle());
        let memory = Arc::clone(engine.memory());
        let job = JobContext {
            threads: Arc::clone(&engine.threads),
            lane: Arc::default(),
            side_lane: Arc::default(),
            memory: Arc::clone(&memory),
            meter: Meter::new(1),
        };
        let task = TaskContext::new(Arc::new(job), 1, Arc::new(|_| ()));
        Self { engine, memory, storage: Storage::new(IO.handle().clone()), task, _spill: None }
    }

    pub fn try_input(
        &self,
        reader: &Arc<FakeReader>,
        peers: Option<Arc<dyn Peers>>,
    ) -> Result<Input> {
        let (input, owners) = (&reader.input, Owners(peers));
        let resources = JobResources::new(&self.engine, no_files(), std::iter::empty())?;
        let measurements = Measurements::new(&resources, &input.branch);
        let branch = BranchReader { measurements, lower: reader.clone(), imposed: None };
        let (blocks, imposed) = branch.blocks_of(&resources, input, &owners)?;
        Ok(Input::of_blocks(input, blocks, imposed, owners, &self.memory))
    }

    pub fn input(&self, reader: &Arc<FakeReader>, peers: Option<Arc<dyn Peers>>) -> Input {
        self.try_input(reader, peers).unwrap()
    }

    pub fn stages(&self, plan: &Arc<JobPlan>) -> StageRunner {
        StageRunner {
            branch: Arc::clone(&plan.branches[0]),
            seed: plan.job.seed,
            python: None,
            files: FileLoader::new(self.storage.clone(), Allow::all()).into(),
            timeout: Duration::from_secs(60),
        }
    }

    /// Fetches some positions as a part would. Their order is charged to another pool.
    pub fn fetch(
        &self,
        source: &dyn RecordSource,
        input: &Arc<InputPlan>,
        positions: Range<u64>,
    ) -> Result<Fetched> {
        let picker = Picker::new(Arc::clone(input), &MemoryPool::new(u64::MAX));
        let fetched = block_on(source.fetch(picker.pick(0, &[positions]), &self.task));
        self.task.end_read();
        // There is one thread, so after this it has let go of all that it loaded.
        block_on(self.task.spawn(|_| async {}));
        fetched
    }
}
