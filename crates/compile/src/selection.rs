//! Which positions of which inputs a batch is made of.

use std::ops::Range;

use forebay_plan::{InputPosition, Span, pool_around};

use crate::JobPlan;

/// A pool has at most this many positions, which bounds the time and memory for sorting it.
const MAX_POOL_LEN: u64 = 1 << 20;

/// Some positions in one epoch of one input's order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// The input's index in [`JobPlan::inputs`].
    pub input: usize,
    /// The input's own epoch.
    pub epoch: u64,
    /// The positions.
    pub positions: Vec<Range<u64>>,
    /// Each position's row in the batch. Empty if the selections simply follow each other there.
    pub rows: Vec<u32>,
}

impl JobPlan {
    /// A span's positions from before any `bucket`, in selections of at most `max_len`.
    pub fn select(&self, span: Span, max_len: u64) -> Vec<Selection> {
        if !self.sampler.has_one_order() {
            return self.select_mixed(span, max_len);
        }
        let selection = |part: Range<u64>| {
            let positions =
                std::iter::once(span.start + part.start..span.start + part.end).collect();
            Selection { input: 0, epoch: span.epoch, positions, rows: Vec::new() }
        };
        equal_parts(span.len(), max_len).map(selection).collect()
    }

    fn select_mixed(&self, span: Span, max_len: u64) -> Vec<Selection> {
        let mut runs = self.sampler.locate_span(span);
        runs.sort_by_key(|(first, _)| first.input);
        let is_in_order = runs.iter().flat_map(|(_, rows)| rows).is_sorted();
        let mut selections = Vec::with_capacity(runs.len());
        for (InputPosition { input, epoch, position }, rows) in runs {
            for Range { start, end } in equal_parts(rows.len() as u64, max_len) {
                let rows = if is_in_order { &[] } else { &rows[start as usize..end as usize] };
                selections.push(Selection {
                    input: input as usize,
                    epoch,
                    positions: std::iter::once(position + start..position + end).collect(),
                    rows: rows.to_vec(),
                });
            }
        }
        selections
    }

    /// As [`Self::select`], for any epochs and positions.
    pub fn select_at(
        &self,
        positions: impl Iterator<Item = (u64, u64)>,
        max_len: u64,
    ) -> Vec<Selection> {
        let located = positions.map(|(epoch, position)| self.sampler.locate(epoch, position));
        let mut located: Vec<(InputPosition, u32)> = located.zip(0..).collect();
        located.sort_unstable();
        let is_in_order = located.is_sorted_by_key(|(_, row)| *row);
        let mut selections = Vec::new();
        for same in located.chunk_by(|(a, _), (b, _)| (a.input, a.epoch) == (b.input, b.epoch)) {
            for part in equal_parts(same.len() as u64, max_len) {
                let part = &same[part.start as usize..part.end as usize];
                let runs = part.chunk_by(|(a, _), (b, _)| a.position + 1 == b.position);
                selections.push(Selection {
                    input: part[0].0.input as usize,
                    epoch: part[0].0.epoch,
                    positions: runs
                        .map(|run| run[0].0.position..run[0].0.position + run.len() as u64)
                        .collect(),
                    rows: if is_in_order {
                        Vec::new()
                    } else {
                        part.iter().map(|(_, row)| *row).collect()
                    },
                });
            }
        }
        selections
    }

    /// The positions that `bucket` sorts together with this one, which is from before `bucket`.
    pub fn pool_around(&self, epoch: u64, position: u64) -> Span {
        let within = match self.sampler.has_one_order() {
            true => self.inputs[0].order.window_around(epoch, position),
            false => self.sampler.pass_around(epoch, position),
        };
        let Range { start, end } = pool_around(position, within, self.pool_len);
        Span { epoch, start, end }
    }
}

/// The most positions in a pool of runs of `size`, whose records come from windows of `window_len`.
pub(crate) fn pool_len(size: u64, window_len: Option<u64>) -> u64 {
    (window_len.unwrap_or(MAX_POOL_LEN).min(MAX_POOL_LEN) / size).max(1) * size
}

/// Cuts `0..len` into the fewest parts of at most `max_len`, all nearly equal.
fn equal_parts(len: u64, max_len: u64) -> impl Iterator<Item = Range<u64>> {
    let count = len.div_ceil(max_len);
    (0..count).map(move |part| part * len / count..(part + 1) * len / count)
}
