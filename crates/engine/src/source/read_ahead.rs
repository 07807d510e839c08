//! Has the next imposed blocks unpacked while batches are still being made of the present ones.
//!
//! It goes a bundle at a time. Without `interleave`, each window counts as a bundle.

use std::{collections::VecDeque, sync::Arc};

use async_task::Task;
use forebay_compile::InputPlan;
use forebay_plan::{Block, Result, Span};
use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::{RecordSource, Windowed};
use crate::{
    picks::Picks,
    stages::Fetched,
    task::TaskContext,
    unpack::{ImposedBlocks, PartReader},
    view::BlocksBelow,
};

/// The next bundle is started once batches are this far into the present one. By then the one before
/// is spent, and leaves it its room.
const START_AFTER_SHARE: u64 = 16;
/// Ranks may be in this many different bundles before any is prepared twice.
const MAX_BUNDLES: usize = 64;

/// What unpacks a bundle.
#[derive(Clone)]
pub(crate) enum Preparer {
    Windows(Arc<Windowed>),
    Parts(Arc<PartReader>),
    /// The imposed blocks lie below the input's upper layers.
    Below(Arc<BlocksBelow>),
}

pub(crate) struct ReadAhead {
    input: Arc<InputPlan>,
    inner: Arc<dyn RecordSource>,
    preparer: Preparer,
    /// Set if this process reads for one rank, which is never in two bundles for long.
    own_blocks: Option<Arc<ImposedBlocks>>,
    bundles: Mutex<VecDeque<SeenBundle>>,
}

/// A bundle that batches have begun on.
struct SeenBundle {
    span: Span,
    blocks: Vec<Block>,
    _preparing_itself: Option<Task<()>>,
    preparing_next: Option<Task<()>>,
}

impl ReadAhead {
    pub fn new(
        input: Arc<InputPlan>,
        inner: Arc<dyn RecordSource>,
        preparer: Preparer,
        own_blocks: Option<Arc<ImposedBlocks>>,
    ) -> Self {
        Self { input, inner, preparer, own_blocks, bundles: Mutex::default() }
    }

    fn handle_position(&self, epoch: u64, position: u64, task: &TaskContext) {
        let mut bundles = self.bundles.lock();
        let holds_position = |bundle: &SeenBundle| {
            bundle.span.epoch == epoch && (bundle.span.start..bundle.span.end).contains(&position)
        };
        let index = bundles.iter().position(holds_position).unwrap_or_else(|| {
            let (span, blocks) = self.bundle_around(epoch, position);
            // A window reads its parts a few at a time, and so would start its blocks one by one.
            let is_interleaved = self.input.order.is_interleaved();
            let _preparing_itself =
                is_interleaved.then(|| self.prepare(span, blocks.clone(), None, task));
            bundles.truncate(MAX_BUNDLES - 1);
            bundles.push_front(SeenBundle {
                span,
                blocks,
                _preparing_itself,
                preparing_next: None,
            });
            0
        });
        let present = &mut bundles[index];
        if present.preparing_next.is_some() || position < self.start_of_read_ahead(present.span) {
            return;
        }
        let (span, blocks) = match self.input.order.epoch_len() {
            Some(len) if present.span.end >= len => self.bundle_around(epoch.saturating_add(1), 0),
            _ => self.bundle_around(epoch, present.span.end),
        };
        present.preparing_next = Some(self.prepare(span, blocks, Some(&present.blocks), task));
    }

    /// The position in a bundle from which the next one is read ahead.
    fn start_of_read_ahead(&self, bundle: Span) -> u64 {
        // Readers prefetch the start of an epoch even if it never comes, so there it waits longer.
        let is_early = |epoch_len: u64| bundle.start < (epoch_len / 3).min(3 * bundle.len());
        if bundle.epoch > 0 && self.input.order.epoch_len().is_some_and(is_early) {
            return bundle.end - bundle.len().div_ceil(4);
        }
        bundle.start + bundle.len() / START_AFTER_SHARE
    }

    /// A bundle's positions, and its blocks as they are unpacked.
    fn bundle_around(&self, epoch: u64, position: u64) -> (Span, Vec<Block>) {
        let bundle = self.input.order.bundle_around(epoch, position);
        let span = Span { epoch, start: bundle.positions.start, end: bundle.positions.end };
        match &self.preparer {
            Preparer::Parts(parts) => (span, parts.whole_blocks(&bundle.blocks)),
            Preparer::Below(_) => (span, bundle.blocks),
            Preparer::Windows(_) => {
                let window = self.input.order.piece_at(epoch, span.start).window;
                (span, self.input.order.window_blocks(window))
            }
        }
    }

    /// Starts on a bundle's `blocks`. If it comes after one with the blocks `present`, all others
    /// are no longer needed.
    fn prepare(
        &self,
        span: Span,
        mut blocks: Vec<Block>,
        present: Option<&[Block]>,
        task: &TaskContext,
    ) -> Task<()> {
        let preparer = self.preparer.clone();
        let spending = self.own_blocks.clone().zip(present.map(<[Block]>::to_vec));
        task.spawn(|task| async move {
            blocks = preparer.as_unpacked(blocks).await;
            if let Some((own_blocks, present)) = spending {
                let present = preparer.as_unpacked(present).await;
                own_blocks.spend_all_but(&present.iter().chain(&blocks).collect());
            }
            match preparer {
                Preparer::Windows(windowed) => windowed.prepare(span, &task).await,
                Preparer::Parts(parts) => parts.prepare(&blocks, &task).await,
                Preparer::Below(below) => below.parts.prepare(&blocks, &task).await,
            }
        })
    }
}

impl Preparer {
    async fn as_unpacked(&self, blocks: Vec<Block>) -> Vec<Block> {
        match self {
            // The batches that need these blocks will report any error.
            Self::Below(below) => below.of(&blocks).await.unwrap_or_default(),
            _ => blocks,
        }
    }
}

impl RecordSource for ReadAhead {
    fn fetch<'a>(&'a self, picks: Picks, task: &'a TaskContext) -> BoxFuture<'a, Result<Fetched>> {
        for window in &picks.windows {
            self.handle_position(picks.epoch, window.last_position, task);
        }
        self.inner.fetch(picks, task)
    }
}
