//! Puts together the way in which one input of a job is read.

use std::sync::Arc;

use forebay_columns::Table;
use forebay_compile::{InputPlan, Reading};
use forebay_formats::{Dataset, IndexSource, Rows};
use forebay_plan::{Result, Unit};
use forebay_storage::Storage;

use crate::{
    blocks::{BlockReader, SliceReader},
    cache::{self, FolderCache},
    engine::Engine,
    peers::{Owners, Peers, not_in_job},
    picks::Picker,
    source::{
        CacheStore, Cached, Chunked, Direct, InMemory, Preparer, ReadAhead, RecordSource,
        WindowReader, Windowed,
    },
    stages::StageRunner,
    task::TaskContext,
    unpack::{ImposedBlocks, PartReader},
};

/// Where a job's records are.
pub enum JobData {
    /// In its shards.
    Files {
        /// What reads them.
        storage: Storage,
        /// Where their indexes come from.
        indexes: Arc<dyn IndexSource>,
        /// The other workers, if this process is one.
        peers: Option<Arc<dyn Peers>>,
    },
    /// In this table.
    Memory(Arc<Table>),
}

pub(crate) struct Input {
    pub picker: Picker,
    pub source: Arc<dyn RecordSource>,
    /// What reads any block, as a cache folder needs to.
    reader: Arc<dyn BlockReader>,
    windowed: Option<Arc<Windowed>>,
    imposed: Option<(Arc<ImposedBlocks>, Arc<PartReader>)>,
}

impl Input {
    /// Reads as the input's plan has chosen, behind the job's cache if it has one.
    pub fn new(
        engine: &Engine,
        input: &Arc<InputPlan>,
        stages: &StageRunner,
        data: &JobData,
    ) -> Result<Self> {
        let (mut own, storage) = match data {
            JobData::Memory(table) => {
                let table = Arc::new(InMemory::new(Arc::clone(table)));
                let picker = Picker::new(Arc::clone(input), engine.memory());
                let own = Self {
                    picker,
                    source: table.clone(),
                    reader: table,
                    windowed: None,
                    imposed: None,
                };
                (own, Storage::new(engine.io.clone()))
            }
            JobData::Files { storage, indexes, peers } => {
                let InputPlan { source, manifest, fields, .. } = &**input;
                let (manifest, indexes) = (Arc::clone(manifest), Arc::clone(indexes));
                let dataset = Dataset::new(
                    source,
                    manifest,
                    fields,
                    storage.clone(),
                    indexes,
                    engine.memory(),
                )?;
                let (owners, batch_size) = (Owners(peers.clone()), stages.plan.profile.batch_size);
                let own =
                    Self::of_files(engine, input, Arc::new(dataset), storage, owners, batch_size)?;
                (own, storage.clone())
            }
        };
        let plan = &stages.plan;
        if let Some((_, cache)) = plan.job.plan.cache()
            && let Some(key) = plan.cache_key(input, cache::VERSION)
        {
            let store = match &cache.path {
                None => CacheStore::Memory(engine.caches.open(&key)),
                Some(path) => {
                    let (input, reader) = (Arc::clone(input), Arc::clone(&own.reader));
                    let (stages, memory) = (stages.clone(), engine.memory());
                    CacheStore::Folder(FolderCache::new(
                        path, &key, input, reader, stages, &storage, memory,
                    )?)
                }
            };
            own.source = Arc::new(Cached::new(own.source, store, stages.clone()));
        }
        Ok(own)
    }

    pub fn of_files(
        engine: &Engine,
        input: &Arc<InputPlan>,
        files: Arc<dyn SliceReader>,
        storage: &Storage,
        owners: Owners,
        batch_size: u64,
    ) -> Result<Self> {
        let (memory, is_embedded) = (engine.memory(), owners.0.is_none());
        let mut reader: Arc<dyn BlockReader> = files.clone();
        let mut imposed = None;
        if input.read.has_imposed_blocks {
            let blocks = engine.unpacker.open(input, files, storage.clone())?;
            let parts =
                Arc::new(PartReader::new(Arc::clone(input), Arc::clone(&blocks), owners.clone()));
            reader = parts.clone();
            imposed = Some((blocks, parts));
        }

        let mut windowed = None;
        let mut source: Arc<dyn RecordSource> =
            Arc::new(Direct::new(Arc::clone(input), reader.clone()));
        if input.read.reading == Reading::Windows {
            let window_reader = match &imposed {
                Some((blocks, _)) if !input.order.is_interleaved() => {
                    WindowReader::Unpacked(Arc::clone(blocks))
                }
                _ => WindowReader::Chunked(Chunked::new(
                    Arc::clone(input),
                    reader.clone(),
                    is_embedded,
                    memory,
                )),
            };
            let own = Arc::new(Windowed::new(
                Arc::clone(input),
                window_reader,
                owners,
                batch_size,
                memory,
            ));
            source = own.clone();
            windowed = Some(own);
        }

        if let Some((blocks, parts)) = &imposed
            && input.read.reads_ahead
        {
            let preparer = match &windowed {
                Some(windowed) if !input.order.is_interleaved() => {
                    Preparer::Windows(Arc::clone(windowed))
                }
                _ => Preparer::Parts(Arc::clone(parts)),
            };
            let own_blocks = is_embedded.then(|| Arc::clone(blocks));
            source = Arc::new(ReadAhead::new(Arc::clone(input), source, preparer, own_blocks));
        }
        Ok(Self {
            picker: Picker::new(Arc::clone(input), memory),
            source,
            reader,
            windowed,
            imposed,
        })
    }

    /// As the owner of `unit`: its records of these numbers. With no numbers, it reads ahead.
    pub async fn serve(&self, unit: Unit, records: &[u64], task: &TaskContext) -> Result<Rows> {
        match (unit, &self.windowed, &self.imposed) {
            (Unit::Window(span), Some(windowed), _) => windowed.serve(span, records, task).await,
            (Unit::Block(first), _, Some((_, parts))) => parts.serve(first, records, task).await,
            _ => Err(not_in_job()),
        }
    }

    /// A number that changes while any of its blocks is being unpacked in this process.
    pub fn unpacking_progress(&self) -> u64 {
        self.imposed.as_ref().map_or(0, |(blocks, _)| blocks.progress())
    }
}
