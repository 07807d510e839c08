//! Sorts each pool of positions by its records' lengths, once for all the batches that draw on it.

use std::{ops::Range, sync::Arc};

use forebay_compile::{JobPlan, Selection};
use forebay_memory::{Consumer, LruMap, MemoryPool, Reservation, Tier};
use forebay_plan::{Buckets, Result, Span, view::Chunks};
use tokio::sync::OnceCell;

use crate::{picks::MAX_IDLE_TIME, view::Measurements};

/// Ranks that have drifted apart may be in this many pools.
const MAX_POOLS: usize = 16;

pub(crate) struct Pools {
    plan: Arc<JobPlan>,
    /// For each branch that has records: its measurements, and how its lengths are cut.
    branches: Vec<Option<(Arc<Measurements>, Arc<Chunks>)>>,
    memory: Arc<MemoryPool>,
    pools: Arc<LruMap<Span, OnceCell<Pool>>>,
}

struct Pool {
    /// Its positions, counted from its start, in their new order.
    order: Vec<u32>,
    _reservation: Reservation,
}

impl Pools {
    pub fn new(
        plan: &Arc<JobPlan>,
        measurements: Vec<Option<Arc<Measurements>>>,
        memory: &Arc<MemoryPool>,
    ) -> Self {
        let branches = measurements.into_iter().zip(&plan.branches);
        Self {
            plan: Arc::clone(plan),
            branches: branches
                .map(|(own, branch)| Some((own?, branch.view.chunks(false))))
                .collect(),
            memory: Arc::clone(memory),
            pools: LruMap::new(memory, Tier::Order, Some(MAX_IDLE_TIME)),
        }
    }

    /// For each position of `span`, the epoch and the position that its record had before `bucket`.
    pub async fn positions_before(&self, buckets: &Buckets, span: Span) -> Result<Vec<(u64, u64)>> {
        let located: Vec<_> =
            (span.start..span.end).map(|position| buckets.locate(span.epoch, position)).collect();
        let mut before = Vec::with_capacity(located.len());
        while let Some(&(epoch, position)) = located.get(before.len()) {
            let span = self.plan.pool_around(epoch, position);
            let cell = self.pools.get_or_insert_with(span, OnceCell::new);
            let pool = cell.get_or_try_init(|| self.sort(buckets, span)).await?;
            let is_in_pool = |(epoch, position): &&(u64, u64)| {
                *epoch == span.epoch && (span.start..span.end).contains(position)
            };
            let done = before.len();
            for (_, position) in located[done..].iter().take_while(is_in_pool) {
                before.push((
                    epoch,
                    span.start + u64::from(pool.order[(position - span.start) as usize]),
                ));
            }
            self.pools.mark_served(span, (before.len() - done) as u64, span.len());
        }
        Ok(before)
    }

    async fn sort(&self, buckets: &Buckets, pool: Span) -> Result<Pool> {
        self.pools.shrink_to(MAX_POOLS);
        let (mut lengths, mut next_row) = (vec![0.0; pool.len() as usize], 0);
        for Selection { input, epoch, positions, rows } in self.plan.select(pool, u64::MAX) {
            let input = &self.plan.inputs[input];
            let records = |Range { start, end }| input.order.records(Span { epoch, start, end });
            let numbers = positions.into_iter().flat_map(records).map(|record| record.number);
            let row_of = |index: usize| rows.get(index).map_or(next_row + index as u32, |&row| row);
            let mut by_number: Vec<_> =
                numbers.enumerate().map(|(index, number)| (number, row_of(index))).collect();
            by_number.sort_unstable();
            next_row += by_number.len() as u32;

            let branch = &input.branch;
            let (Some((measurements, chunks)), Some(measured)) =
                (&self.branches[branch.number], &branch.definition.lengths)
            else {
                unreachable!("every branch with records has been measured");
            };
            let class_layer = &input.view.layers[input.view.steps.len()..];
            let numbers = measurements
                .parents(class_layer, by_number.iter().map(|&(number, _)| number).collect())
                .await?;
            for ((_, row), length) in
                by_number.into_iter().zip(measurements.lengths(measured, chunks, &numbers).await?)
            {
                lengths[row as usize] = length;
            }
        }
        let order = buckets.arrange(pool, &lengths);
        Ok(Pool {
            _reservation: self.memory.charge(Consumer::Windows, size_of_val(&order[..]) as u64),
            order,
        })
    }
}
