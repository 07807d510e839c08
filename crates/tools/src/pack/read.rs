//! Reads the records to pack, in chunks that any thread can finish.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use forebay_client::{Loader, LoaderOptions};
use forebay_compile::JobPlan;
use forebay_formats::{Dataset, Rows};
use forebay_image::Renderer;
use forebay_plan::{Block, Error, Result, Shape, Slot, Span, Window, stages};
use futures::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use tokio::runtime::Handle;

use super::encode::Encoder;
use crate::source::stage;

const CHUNK_BYTES: u64 = 4 << 20;
const MAX_CHUNK_RECORDS: u64 = 4096;

type Work = Box<dyn FnOnce(&Encoder) -> Result<Vec<Vec<u8>>> + Send>;

/// Consecutive positions.
pub(super) struct Chunk {
    pub positions: Range<u64>,
    /// Makes their framed records. It blocks.
    pub work: Work,
}

pub(super) type Chunks = LocalBoxStream<'static, Result<Chunk>>;

/// A window, with the rows of those blocks that can only be read whole.
struct Shared {
    window: Window,
    whole: Vec<OnceLock<Result<Rows>>>,
}

fn chunk_records(record_bytes: u64) -> u64 {
    (CHUNK_BYTES / record_bytes.max(1)).clamp(1, MAX_CHUNK_RECORDS)
}

/// The source's own records. Unlike a batch, these may differ in shape and lack values.
pub(super) fn from_source(
    plan: Arc<JobPlan>,
    dataset: Dataset,
    mut positions: Range<u64>,
) -> Chunks {
    let (dataset, io) = (Arc::new(dataset), Handle::current());
    let size = chunk_records(plan.profile.input_row_bytes);
    let input = Arc::clone(&plan.inputs[0]);
    let imposed = input.read.has_imposed_blocks;
    let mut current = None;
    let next = move || {
        let start = positions.clone().next()?;
        let end = input.order.window_around(0, start).end.min(start + size).min(positions.end);
        positions.start = end;
        let piece = input.order.pieces(Span { epoch: 0, start, end }).remove(0);
        current.take_if(|(id, _)| *id != piece.window);
        let (_, shared) = current.get_or_insert_with(|| {
            let window = input.order.window(piece.window);
            let count = if imposed { window.blocks.len() } else { 0 };
            (piece.window, Arc::new(Shared { window, whole: vec![OnceLock::new(); count] }))
        });
        let (plan, dataset, shared, io) =
            (plan.clone(), dataset.clone(), shared.clone(), io.clone());
        let work = move |encoder: &Encoder| {
            let read = |blocks: &[Block]| io.block_on(dataset.read(blocks));
            encode_slots(&plan, &shared, &shared.window.slots(piece.slots), read, encoder)
        };
        Some(Ok(Chunk { positions: start..end, work: Box::new(work) }))
    };
    stream::iter(std::iter::from_fn(next)).boxed_local()
}

fn encode_slots(
    plan: &JobPlan,
    Shared { window, whole }: &Shared,
    slots: &[Slot],
    read: impl Fn(&[Block]) -> Result<Vec<Rows>>,
    encoder: &Encoder,
) -> Result<Vec<Vec<u8>>> {
    let order = &plan.inputs[0].order;
    let origin = |slot| order.origin(window.record(slot));
    let (mut renderer, mut records) = (Renderer::default(), Vec::with_capacity(slots.len()));
    let mut encode = |rows: &Rows, row: usize, (shard, record): (usize, u64)| {
        let url = &plan.job.manifest.shards[shard].file.url;
        let locate = |error: Error| error.in_file(url).at_record(record);
        if let Some(fault) = rows.fault(row) {
            let Some(limit) = plan.program.error_limit() else {
                let remedy = "to leave it out, pack a pipeline file with skip_errors";
                return Err(locate(Error::data(format!("{}; {remedy}", fault.message))));
            };
            let error = locate(Error::data(&fault.message));
            if encoder.skipped.fetch_add(1, Relaxed) >= limit {
                return Err(forebay_compile::too_many_skipped(&error, limit));
            }
            tracing::warn!("skipped {error}");
            return Ok(());
        }
        records.push(encoder.record(&rows.table, row, &mut renderer, &locate)?);
        Ok(())
    };
    if whole.is_empty() {
        let ids: Vec<_> = slots.iter().map(|&slot| window.record(slot)).collect();
        let blocks = order.blocks_of(&ids);
        for (block, rows) in blocks.iter().zip(read(&blocks)?) {
            for (row, record) in block.records.clone().enumerate() {
                encode(&rows, row, (block.shard, record))?;
            }
        }
    } else {
        for &slot @ Slot { block, row } in slots {
            let load = || Ok(read(&window.blocks[block as usize..][..1])?.remove(0));
            let rows = whole[block as usize].get_or_init(load).as_ref().map_err(Error::clone)?;
            encode(rows, row as usize, origin(slot))?;
        }
    }
    Ok(records)
}

/// The records after the pipeline's stages.
pub(super) async fn from_loader(
    plan: &JobPlan,
    options: LoaderOptions,
    positions: Range<u64>,
) -> Result<Chunks> {
    let mut shapes = plan.program.schema().fields.iter().map(|field| &field.shape);
    let agree = shapes.all(|shape| matches!(shape, Shape::Ragged(_)) || shape.dims().is_some());
    let output = plan.profile.output_row_bytes.unwrap_or(0);
    let size = if agree { chunk_records(output.max(plan.profile.input_row_bytes)) } else { 1 };
    let mut pipeline = plan.job.plan.pipeline().clone();
    pipeline.stages.push(stage(stages::Skip::KIND, [("n", (positions.start as i64).into())]));
    pipeline.stages.push(stage(stages::Batch::KIND, [("size", (size as i64).into())]));
    let pipeline = forebay_client::Pipeline::from_parts(pipeline, None);
    let mut loader = Loader::open(&pipeline, options.seed(plan.job.seed)).await?;
    loader.begin();
    let batches = stream::poll_fn(move |context| loader.poll_next(context));
    let end = positions.end;
    let chunks =
        stream::iter(positions.step_by(size as usize)).zip(batches).map(move |(start, batch)| {
            let batch = batch?;
            let work = move |encoder: &Encoder| {
                let mut renderer = Renderer::default();
                let record = |row| encoder.record(&batch, row, &mut renderer, &|error| error);
                (0..batch.rows).map(record).collect()
            };
            Ok(Chunk { positions: start..end.min(start + size), work: Box::new(work) })
        });
    Ok(chunks.boxed_local())
}
