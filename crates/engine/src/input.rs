//! Puts together the way in which one input of a job is read.

use std::sync::Arc;

use forebay_compile::{InputPlan, Reading};
use forebay_formats::Rows;
use forebay_memory::MemoryPool;
use forebay_plan::{Result, Unit};

use crate::{
    blocks::BlockReader,
    peers::{Owners, not_in_job},
    picks::Picker,
    resources::JobResources,
    source::{
        Cached, Chunked, Direct, InMemory, Preparer, ReadAhead, RecordSource, WindowReader,
        Windowed,
    },
    stages::StageRunner,
    task::TaskContext,
    view::{BlocksBelow, BranchReader, Imposed},
};

pub(crate) struct Input {
    pub picker: Picker,
    pub source: Arc<dyn RecordSource>,
    windowed: Option<Arc<Windowed>>,
    /// Its own imposed blocks, or those below its upper layers.
    imposed: Option<Imposed>,
}

impl Input {
    /// Reads as the input's plan has chosen, behind its cache if it has one.
    pub fn new(
        resources: &JobResources,
        input: &Arc<InputPlan>,
        branch: &BranchReader,
        stages: &StageRunner,
    ) -> Result<Self> {
        let (data, memory) = (&resources.data, &resources.context.memory);
        let owners = Owners(data.peers.clone());
        let (reader, imposed) = branch.blocks_of(resources, input, &owners)?;
        let mut own = Self::of_blocks(input, Arc::clone(&reader), imposed, owners, memory);
        if let Some(table) = data.table_of(&input.branch).filter(|_| !input.is_numbered) {
            own.source = Arc::new(InMemory::new(table));
        }
        let plan = &input.branch.plan;
        // Looking ahead for one class of many, or past a cache, would unpack blocks in vain.
        if let Some((blocks, parts)) = &own.imposed
            && input.view.has_upper_layers()
            && input.read.reads_ahead
            && input.view.class().is_none()
            && !plan.caches_documents()
        {
            let preparer = Preparer::Below(BlocksBelow::new(input, &branch.measurements, parts));
            let own_blocks = data.peers.is_none().then(|| Arc::clone(blocks));
            own.source =
                Arc::new(ReadAhead::new(Arc::clone(input), own.source, preparer, own_blocks));
        }
        if !plan.caches_documents() {
            own.source = Cached::open(resources, input, own.source, reader, stages)?;
        }
        Ok(own)
    }

    pub fn of_blocks(
        input: &Arc<InputPlan>,
        reader: Arc<dyn BlockReader>,
        imposed: Option<Imposed>,
        owners: Owners,
        memory: &Arc<MemoryPool>,
    ) -> Self {
        let (is_embedded, batch_size) =
            (owners.0.is_none(), input.branch.plan.sequence().batch_size());
        let own_blocks = imposed.as_ref().filter(|_| input.read.has_imposed_blocks);
        let mut windowed = None;
        let mut source: Arc<dyn RecordSource> =
            Arc::new(Direct::new(Arc::clone(input), reader.clone()));
        if input.read.reading == Reading::Windows {
            let window_reader = match own_blocks {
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

        if let Some((blocks, parts)) = own_blocks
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
        Self { picker: Picker::new(Arc::clone(input), memory), source, windowed, imposed }
    }

    /// As the owner of `unit`: its records of these numbers. With no numbers, it reads ahead.
    pub async fn serve(&self, unit: Unit, records: &[u64], task: &TaskContext) -> Result<Rows> {
        match (unit, &self.windowed, &self.imposed) {
            (Unit::Window(_, span), Some(windowed), _) => windowed.serve(span, records, task).await,
            (Unit::Block(_, first), _, Some((_, parts))) => parts.serve(first, records, task).await,
            _ => Err(not_in_job()),
        }
    }

    /// A number that changes while any of its blocks is being unpacked in this process.
    pub fn unpacking_progress(&self) -> u64 {
        self.imposed.as_ref().map_or(0, |(blocks, _)| blocks.progress())
    }
}
