//! Reads the records to pack, in chunks that any thread can finish.

use std::{ops::Range, sync::Arc};

use forebay_client::{Loader, LoaderOptions};
use forebay_compile::JobPlan;
use forebay_formats::ledger::ResumePoint;
use forebay_formats::{Dataset, Rows};
use forebay_image::Renderer;
use forebay_pack::{Encoder, common_schema};
use forebay_plan::{Error, RecordId, Result, Shape, Span, stages};
use futures::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use tokio::runtime::Handle;

use crate::source::stage;

const CHUNK_BYTES: u64 = 4 << 20;
const MAX_CHUNK_RECORDS: u64 = 4096;

/// Encodes a chunk. It blocks.
pub(super) type Work = Box<dyn FnOnce(&Encoder) -> Result<Encoded> + Send>;

#[derive(Default)]
pub(super) struct Encoded {
    /// Framed, each with the point after it.
    pub records: Vec<(Vec<u8>, ResumePoint)>,
    /// What is wrong with each record that `skip_errors` may leave out.
    pub bad_records: Vec<Error>,
}

pub(super) enum Step<T> {
    /// Some records, before or after encoding.
    Chunk(T),
    /// Drop any chunks that are held, and hold those that follow: their row group may yet prove
    /// damaged, which makes all its records bad.
    Hold,
    /// The chunks that are held are final.
    Release,
}

pub(super) type Steps = LocalBoxStream<'static, Result<Step<Work>>>;

pub(super) fn chunk_records(record_bytes: u64) -> u64 {
    (CHUNK_BYTES / record_bytes.max(1)).clamp(1, MAX_CHUNK_RECORDS)
}

/// Encodes the source's own records. Unlike a batch, these may differ in shape and lack values.
pub(super) struct ChunkBuilder<'a> {
    plan: &'a JobPlan,
    encoder: &'a Encoder,
    renderer: Renderer,
    pub encoded: Encoded,
}

impl<'a> ChunkBuilder<'a> {
    pub fn new(plan: &'a JobPlan, encoder: &'a Encoder) -> Self {
        Self { plan, encoder, renderer: Renderer::default(), encoded: Encoded::default() }
    }

    /// Adds a row, which is that record of that shard. `next` is the point after it.
    pub fn add(
        &mut self,
        rows: &Rows,
        row: usize,
        (shard, record): (usize, u64),
        next: ResumePoint,
    ) -> Result<()> {
        let url = &self.plan.job.manifest().shards[shard].file.url;
        let locate = |error: Error| error.in_file(url).at_record(record);
        if let Some(fault) = rows.fault(row) {
            if self.plan.program.error_limit().is_none() {
                let remedy = "to leave it out, pack a pipeline file with skip_errors";
                return Err(locate(Error::data(format!("{}; {remedy}", fault.message))));
            }
            self.encoded.bad_records.push(locate(Error::data(&fault.message)));
        } else {
            let framed = self.encoder.record(&rows.table, row, &mut self.renderer, &locate)?;
            self.encoded.records.push((framed, next));
        }
        Ok(())
    }
}

/// The records of a source that can be read at any record.
pub(super) fn from_source(
    plan: &Arc<JobPlan>,
    dataset: &Arc<Dataset>,
    mut positions: Range<u64>,
) -> Steps {
    let (plan, dataset) = (plan.clone(), dataset.clone());
    let size = chunk_records(plan.profile.input_row_bytes);
    let mut current = None;
    let next = move || {
        let order = &plan.inputs[0].order;
        let start = positions.clone().next()?;
        let end = order.window_around(0, start).end.min(start + size).min(positions.end);
        positions.start = end;
        let piece = order.pieces(Span { epoch: 0, start, end }).remove(0);
        current.take_if(|(id, _)| *id != piece.window);
        let (_, window) = current.get_or_insert_with(|| (piece.window, order.window(piece.window)));
        let ids: Vec<_> = window.slots(piece.slots).iter().map(|&s| window.record(s)).collect();
        let (plan, dataset) = (plan.clone(), dataset.clone());
        let work = move |encoder: &Encoder| encode_records(&plan, &dataset, &ids, start, encoder);
        Some(Ok(Step::Chunk(Box::new(work) as Work)))
    };
    stream::iter(std::iter::from_fn(next)).boxed_local()
}

/// Reads and encodes the chunk that begins at `position`.
fn encode_records(
    plan: &JobPlan,
    dataset: &Dataset,
    ids: &[RecordId],
    position: u64,
    encoder: &Encoder,
) -> Result<Encoded> {
    let blocks = plan.inputs[0].order.blocks_of(ids);
    let mut chunk = ChunkBuilder::new(plan, encoder);
    for (block, rows) in blocks.iter().zip(Handle::current().block_on(dataset.read(&blocks))?) {
        for (row, record) in block.records.clone().enumerate() {
            let next = ResumePoint { position, taken: chunk.encoded.records.len() + 1 };
            chunk.add(&rows, row, (block.shard, record), next)?;
        }
    }
    Ok(chunk.encoded)
}

/// The records after the pipeline's stages.
pub(super) async fn from_loader(
    plan: &JobPlan,
    options: LoaderOptions,
    positions: Range<u64>,
) -> Result<Steps> {
    let schema = common_schema(plan)?;
    let mut shapes = schema.fields.iter().map(|field| &field.shape);
    let agree = shapes.all(|shape| matches!(shape, Shape::Ragged(_)) || shape.dims().is_some());
    let output = plan.profile.output_row_bytes.unwrap_or(0);
    let size = if agree { chunk_records(output.max(plan.profile.input_row_bytes)) } else { 1 };
    let mut pipeline = plan.job.plan.pipeline().clone();
    pipeline.stages.push(stage(stages::Skip::KIND, [("n", (positions.start as i64).into())]));
    pipeline.stages.push(stage(stages::Batch::KIND, [("size", (size as i64).into())]));
    let pipeline = forebay_client::Pipeline::from_parts(pipeline, None);
    let mut loader = Loader::open(&pipeline, options).await?;
    if loader.len() != Some((positions.end - positions.start).div_ceil(size)) {
        return Err(Error::data(
            "the number of records has changed since pack began; keep the files as they are, and \
             have any predicate always give the same result",
        ));
    }
    loader.begin();
    let batches = stream::poll_fn(move |context| loader.poll_next(context));
    let starts = stream::iter(positions.step_by(size as usize));
    let chunks = starts.zip(batches).map(move |(position, batch)| {
        let batch = batch?;
        let work = move |encoder: &Encoder| {
            let (mut renderer, mut encoded) = (Renderer::default(), Encoded::default());
            for row in 0..batch.rows {
                let framed = encoder.record(&batch, row, &mut renderer, &|error| error)?;
                encoded.records.push((framed, ResumePoint { position, taken: row + 1 }));
            }
            Ok(encoded)
        };
        Ok(Step::Chunk(Box::new(work) as Work))
    });
    Ok(chunks.boxed_local())
}
