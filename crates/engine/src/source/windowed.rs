//! Reads each window once in the whole fleet: on its owner, which hands other workers their records.

use std::sync::Arc;

use forebay_compile::InputPlan;
use forebay_formats::Rows;
use forebay_memory::{LruMap, MemoryPool, Tier};
use forebay_plan::{Block, Order, Result, Slot, Span, Unit, WindowId};
use futures::{FutureExt, future::BoxFuture};

use super::{Chunked, RecordSource};
use crate::{
    blocks::value_bytes,
    peers::{Owners, not_in_job},
    picks::{MAX_IDLE_TIME, Picks, WindowPicks},
    stages::Fetched,
    task::TaskContext,
    unpack::ImposedBlocks,
};

/// More windows than this are seldom in use at once, and each is quickly numbered again.
const MAX_NUMBERED: usize = 64;

/// How an owner reads its windows.
pub(crate) enum WindowReader {
    Chunked(Chunked),
    /// The windows consist of imposed blocks.
    Unpacked(Arc<ImposedBlocks>),
}

pub(crate) struct Windowed {
    input: Arc<InputPlan>,
    reader: WindowReader,
    owners: Owners,
    /// The positions of the first window, if that is all the data. It then stands in for every other
    /// epoch's, so that the data is read once in all.
    only_window: Option<Span>,
    /// The windows whose records are asked for by number.
    numbered: Arc<LruMap<Span, NumberedWindow>>,
}

struct NumberedWindow {
    id: WindowId,
    blocks: Vec<Block>,
    /// The number of each block's first record, and the block's index, sorted.
    firsts: Vec<(u64, u32)>,
}

impl NumberedWindow {
    fn new(order: &Order, span: Span) -> Self {
        let id = order.piece_at(span.epoch, span.start).window;
        let blocks = order.window_blocks(id);
        let mut firsts: Vec<_> =
            blocks.iter().map(|block| order.first_number(block)).zip(0..).collect();
        firsts.sort_unstable();
        Self { id, blocks, firsts }
    }

    fn slot(&self, record: u64) -> Option<Slot> {
        let index = self.firsts.partition_point(|&(first, _)| first <= record).checked_sub(1)?;
        let (first, block) = self.firsts[index];
        let row = record - first;
        (row < self.blocks[block as usize].len()).then_some(Slot { block, row: row as u32 })
    }
}

impl Windowed {
    pub fn new(
        input: Arc<InputPlan>,
        reader: WindowReader,
        owners: Owners,
        batch_size: u64,
        memory: &MemoryPool,
    ) -> Self {
        let order = &input.order;
        // Keeping packed rows would be a cache of the stages before, which nobody has asked for.
        let is_kept = !order.is_empty() && order.is_one_window() && input.view.packed().is_none();
        let only_window = is_kept.then(|| {
            let positions = order.window_around(0, 0);
            Span { epoch: 0, start: positions.start, end: positions.end }
        });
        let numbered = LruMap::new(memory, Tier::Order, Some(MAX_IDLE_TIME));
        // Most windows that are so much shorter than a batch are needed by only one.
        let owners =
            if input.read.window_rows <= batch_size / 2 { Owners::default() } else { owners };
        Self { input, reader, owners, only_window, numbered }
    }

    /// Has the owner of the window at `span` start to unpack its blocks.
    pub async fn prepare(&self, span: Span, task: &TaskContext) {
        let span = self.only_window.unwrap_or(span);
        if !self.owners.prepare(Unit::Window(self.input.number, span)).await {
            let _ = self.serve(span, &[], task).await;
        }
    }

    /// As the owner of the window at `span`: its records of these numbers. With no numbers, it starts
    /// to unpack the window's blocks.
    pub async fn serve(&self, span: Span, records: &[u64], task: &TaskContext) -> Result<Rows> {
        if span.is_empty() || self.input.order.is_empty() {
            return Err(not_in_job());
        }
        let window =
            self.numbered.get_or_insert_with(span, || NumberedWindow::new(&self.input.order, span));
        self.numbered.shrink_to(MAX_NUMBERED);
        if records.is_empty() {
            if let WindowReader::Unpacked(blocks) = &self.reader {
                blocks.prepare(&window.blocks, &task.job);
            }
            return Ok(Rows::default());
        }
        let slots: Option<Vec<_>> = records.iter().map(|&record| window.slot(record)).collect();
        let positions = if self.only_window.is_some() { 0 } else { records.len() as u64 };
        self.read_here(window.id, &window.blocks, &slots.ok_or_else(not_in_job)?, positions, task)
            .await
    }

    async fn fetch_from_window(&self, picks: &WindowPicks, task: &TaskContext) -> Result<Rows> {
        let span = self.only_window.unwrap_or(picks.window_span);
        let numbers = picks.slots.iter().map(|&slot| picks.window.record(slot).number);
        task.end_read();
        if let Some(rows) =
            self.owners.fetch(Unit::Window(self.input.number, span), numbers.clone(), task).await?
        {
            task.begin_read(value_bytes(&rows.table)).await;
            return Ok(rows);
        }
        if self.only_window.is_some() {
            return self.serve(span, &numbers.collect::<Vec<_>>(), task).await;
        }
        self.read_here(picks.id, &picks.window.blocks, &picks.slots, picks.positions, task).await
    }

    /// The rows at `slots` of a window's `blocks`. They count as `positions` of the window's.
    async fn read_here(
        &self,
        id: WindowId,
        blocks: &[Block],
        slots: &[Slot],
        positions: u64,
        task: &TaskContext,
    ) -> Result<Rows> {
        match &self.reader {
            WindowReader::Chunked(chunked) => {
                chunked.read(id, blocks, slots, positions, task).await
            }
            WindowReader::Unpacked(imposed) => imposed.read(blocks, slots, true, task).await,
        }
    }
}

impl RecordSource for Windowed {
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        async move {
            let mut rows = Vec::with_capacity(picks.windows.len());
            for window_picks in &picks.windows {
                rows.push(self.fetch_from_window(window_picks, task).await?);
            }
            Ok(Fetched::new(Rows::concat(rows)?, picks.records))
        }
        .boxed()
    }
}
