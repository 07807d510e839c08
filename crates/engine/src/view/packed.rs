//! Makes packed rows of the documents below them.

use std::sync::Arc;

use forebay_columns::{Dense, RowError};
use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_plan::{
    Block, Error, Result,
    view::{Layer, Segment},
};
use forebay_transforms::{Cut, list_len};
use futures::{
    FutureExt,
    future::{self, BoxFuture},
};

use super::{Measurements, documents::DocumentReader, layers::Layers};
use crate::{
    blocks::BlockReader,
    resources::JobResources,
    stages::{Part, STORED_NUMBER},
    task::TaskContext,
};

/// Reads the rows of a view that packs.
pub(super) struct PackedReader {
    /// From the input's rows to all packed rows.
    above: Layers,
    packed: Arc<Layer>,
    row_bytes: u64,
    documents: DocumentReader,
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
        let above = &input.view.layers[input.view.lower_layers() + 1..];
        Ok(Self {
            above: Layers::new(&packed.own, above, measurements),
            packed: Arc::clone(packed),
            row_bytes: input.read.row_bytes,
            documents: DocumentReader::new(resources, input, measurements, lower)?,
        })
    }

    async fn read_rows(&self, blocks: &[Block], task: &TaskContext) -> Result<Rows> {
        let rows = self.above.numbers_below(blocks).await?;
        let segments = self.above.measurements.segments(&self.packed, &rows).await?;
        let documents = self.documents.read(&segments, task).await?;

        let (mut cuts, mut faults) = (Vec::with_capacity(rows.len()), Vec::new());
        for (row, segments) in segments.iter().enumerate() {
            let own = segments.iter().map(|(number, own)| self.cut(&documents, *number, own));
            cuts.push(own.collect::<Result<_, _>>().unwrap_or_else(|problem| {
                faults.push(RowError::new(row, problem));
                Vec::new()
            }));
        }
        let with_most = documents.iter().max_by_key(|part| part.table.rows);
        let fields = with_most.map(|part| &part.table).expect("every row has a segment");
        let mut table = self.documents.stages.branch.program.pack(fields, &cuts)?;
        table.set(STORED_NUMBER, Dense::copy_of(&rows));
        Ok(Rows { table, faults })
    }

    /// Where a segment of the document with this `number` is, or why its row cannot be made.
    fn cut<'a>(
        &self,
        documents: &'a [Arc<Part>],
        number: u64,
        segment: &Segment,
    ) -> Result<Cut<'a>, String> {
        let find = |part: &'a Arc<Part>| {
            Some((part, part.records.binary_search_by_key(&number, |record| record.number).ok()?))
        };
        let Some((part, row)) = documents.iter().find_map(find) else {
            let cause = documents.iter().flat_map(|part| &part.skipped).next();
            let cause = cause.map(Error::to_string).unwrap_or_default();
            return Err(format!("one of its documents has become a bad record: {cause}"));
        };
        let branch = &self.documents.input.branch;
        let field = branch.plan.packing().map_or("", |(_, stage)| &stage.field);
        let (len, measured) = (list_len(&part.table, field, row), segment.document_len);
        if len != Some(measured as usize) {
            return Err(format!(
                "the document in record {} had {measured} tokens when it was measured, but has {}; \
                 a map before pack_sequences must always give the same, and `version` must change \
                 when its code does",
                branch.origin(part.records[row]).1,
                len.unwrap_or(0),
            ));
        }
        let tokens = segment.tokens.start as usize..segment.tokens.end as usize;
        Ok(Cut { documents: &part.table, row, tokens })
    }
}

impl BlockReader for PackedReader {
    fn read_sizes<'a>(&'a self, blocks: &'a [Block]) -> BoxFuture<'a, Result<Vec<u64>>> {
        future::ok(blocks.iter().map(|block| block.len() * self.row_bytes).collect()).boxed()
    }

    fn read<'a>(
        &'a self,
        blocks: &'a [Block],
        task: &'a TaskContext,
    ) -> BoxFuture<'a, Result<Rows>> {
        self.read_rows(blocks, task).boxed()
    }
}
