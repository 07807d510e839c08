//! Makes packed rows of the documents below them, after taking those through the stages before
//! `pack_sequences`.

use std::sync::Arc;

use forebay_columns::{Dense, RowError, Table, unify_fields};
use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::{
    Block, Error, Result,
    view::{Layer, Segment},
};
use forebay_transforms::{Cut, Phase, list_len};
use futures::{FutureExt, future::BoxFuture};

use super::{Measurements, Scattered, layers::Layers};
use crate::{
    blocks::BlockReader,
    picks::Picks,
    resources::JobResources,
    source::{Cached, RecordSource},
    stages::{Part, STORED_NUMBER, StageRunner},
    task::{TaskContext, yield_now},
};

/// Reads the rows of a view that packs.
pub(super) struct PackedReader {
    /// From the input's rows to all packed rows.
    above: Layers,
    packed: Arc<Layer>,
    row_bytes: u64,
    documents: Arc<InputPlan>,
    source: Arc<dyn RecordSource>,
    stages: StageRunner,
}

impl PackedReader {
    /// `lower` reads the documents, and `packed` is the layer that packs them.
    pub fn new(
        resources: &JobResources,
        input: &InputPlan,
        packed: &Arc<Layer>,
        measurements: &Arc<Measurements>,
        lower: Arc<dyn BlockReader>,
    ) -> Result<Self> {
        let documents = Arc::new(input.below_upper_layers());
        let stages = resources.stages(&documents.branch, 0);
        let mut source: Arc<dyn RecordSource> =
            Arc::new(Scattered::new(&documents, measurements, Arc::clone(&lower)));
        if input.branch.plan.caches_documents() {
            source = Cached::open(resources, &documents, source, lower, &stages)?;
        }
        let above = &input.view.layers[input.view.lower_layers() + 1..];
        Ok(Self {
            above: Layers::new(&packed.own, above, measurements),
            packed: Arc::clone(packed),
            row_bytes: input.read.row_bytes,
            documents,
            source,
            stages,
        })
    }

    async fn read_rows(&self, blocks: &[Block], task: &TaskContext) -> Result<Rows> {
        let rows = self.above.numbers_below(blocks).await?;
        let segments = self.above.measurements.segments(&self.packed, &rows).await?;
        let mut numbers: Vec<_> = segments.iter().flatten().map(|(number, _)| *number).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let documents = self.read_documents(&numbers, task).await?;

        let (mut cuts, mut faults) = (Vec::with_capacity(rows.len()), Vec::new());
        for (row, segments) in segments.iter().enumerate() {
            let own = segments.iter().map(|(number, own)| self.cut(&documents, *number, own));
            cuts.push(own.collect::<Result<_, _>>().unwrap_or_else(|problem| {
                faults.push(RowError::new(row, problem));
                Vec::new()
            }));
        }
        let mut table = self.stages.branch.program.pack(&documents.table, &cuts)?;
        table.set(STORED_NUMBER, Dense::copy_of(&rows));
        Ok(Rows { table, faults })
    }

    /// The valid ones of the documents with these sorted `numbers`, ready to be packed.
    async fn read_documents(&self, numbers: &[u64], task: &TaskContext) -> Result<Part> {
        let (mut tables, mut all) = (Vec::new(), Part::default());
        for numbers in numbers.chunks(self.documents.part_rows() as usize) {
            if !tables.is_empty() {
                yield_now().await;
            }
            let picks = Picks::of_numbers(self.documents.number, numbers.iter().copied());
            let fetched = self.source.fetch(picks, task).await?;
            let part = self.stages.run(Phase::BeforeJoining, fetched, 0, task).await?;
            tables.push(part.table);
            all.records.extend(part.records);
            all.skipped.extend(part.skipped);
        }
        unify_fields(&mut tables);
        Ok(Part { table: Table::concat(tables)?, ..all })
    }

    /// Where a segment of the document with this `number` is, or why its row cannot be made.
    fn cut(&self, documents: &Part, number: u64, segment: &Segment) -> Result<Cut, String> {
        let Ok(row) = documents.records.binary_search_by_key(&number, |record| record.number)
        else {
            let cause = documents.skipped.first().map(Error::to_string).unwrap_or_default();
            return Err(format!("one of its documents has become a bad record: {cause}"));
        };
        let field = self.stages.branch.plan.packing().map_or("", |(_, stage)| &stage.field);
        let (len, measured) = (list_len(&documents.table, field, row), segment.document_len);
        if len != Some(measured as usize) {
            return Err(format!(
                "the document in record {} had {measured} tokens when it was measured, but has {}; \
                 a map before pack_sequences must always give the same, and `version` must change \
                 when its code does",
                self.documents.branch.origin(documents.records[row]).1,
                len.unwrap_or(0),
            ));
        }
        Ok(Cut { row, tokens: segment.tokens.start as usize..segment.tokens.end as usize })
    }
}

impl BlockReader for PackedReader {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        futures::future::ok(blocks.iter().map(|block| block.len() * self.row_bytes).collect())
            .boxed()
    }

    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>> {
        self.read_rows(blocks, task).boxed()
    }
}
