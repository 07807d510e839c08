//! `cache`: keeps records as some of the stages left them, so that later epochs start from there.
//!
//! Records are found by their number, so the order is as fresh as without it. Whatever a cache does
//! not have is made as usual.

mod entry;
mod folder;
mod memory;
mod recent;

use std::{collections::HashMap, sync::Arc};

use forebay_columns::Table;
use forebay_formats::Rows;
use forebay_plan::{RecordId, Result, Span};
use forebay_storage::Storage;
use forebay_transforms::{Phase, harmonize};

pub(crate) use self::memory::Budget;
use self::{folder::Folder, memory::Memory};
use crate::{
    BatchExecutor, JobPlan,
    maker::{Spawner, Wait},
    part::{Part, Stages},
};

/// The windows that a job holds at a time, about.
const WINDOWS_HELD: u64 = 3;

/// A table, and a record's row there.
type Hit = (Arc<Table>, u32);

/// One job's cache.
pub(crate) enum Cache {
    /// The records, and how full the budget may get.
    Memory(Arc<Memory>, u64),
    Folder(Box<Folder>),
}

impl Cache {
    /// The cache of a plan that has one. It gets what the job's windows leave of the budget.
    pub fn new(plan: &JobPlan, budget: &Arc<Budget>, storage: &Storage) -> Result<Option<Self>> {
        let Some((_, stage)) = plan.job.plan.cache() else { return Ok(None) };
        let key = plan.cache_key(&plan.inputs[0], entry::VERSION).unwrap_or_default();
        let windows = WINDOWS_HELD * plan.profile.window_bytes;
        Ok(Some(match &stage.path {
            Some(path) => {
                Self::Folder(Folder::new(plan, path, &key, storage, budget.bytes())?.into())
            }
            None => Self::Memory(budget.open(key), budget.bytes().saturating_sub(windows)),
        }))
    }

    /// The records of a span, through all their stages.
    pub async fn part(
        &self,
        maker: &Arc<BatchExecutor>,
        span: Span,
        stages: Stages<'_>,
        spawner: &Spawner,
    ) -> Result<Part> {
        let ids = maker.records.ids(span).await;
        let hits = match self {
            Self::Memory(memory, _) => memory.get(&ids),
            Self::Folder(folder) => {
                maker.records.meter.watch(Wait::Read, folder.get(maker, &ids, spawner)).await?
            }
        };
        let mut made = Part::default();
        if hits.iter().any(Option::is_none) {
            let wanted = |place: usize| hits[place].is_none();
            let (rows, missed) = maker.records.fetch_some(span, wanted, spawner).await?;
            made = stages.run(Phase::BeforeCache, rows, missed).await?;
        }
        let fresh = Arc::new(shareable(made.table));
        if let Self::Memory(memory, limit) = self {
            memory.keep(&fresh, &made.records, *limit);
        }
        let mut fresh_rows = made.records.iter().zip(0..).peekable();
        let found = ids.iter().zip(hits).filter_map(|(id, hit)| {
            let made = || Some((Arc::clone(&fresh), fresh_rows.next_if(|(own, _)| *own == id)?.1));
            Some((*id, hit.or_else(made)?))
        });
        let (ids, hits): (Vec<RecordId>, Vec<Hit>) = found.unzip();
        let rows = Rows { table: gather(&hits)?, faults: Vec::new() };
        let mut part = stages.run(Phase::AfterCache, rows, ids).await?;
        part.skipped.splice(..0, made.skipped);
        Ok(part)
    }
}

/// The table with nothing but its own values, of which the long ones can be lent without a copy.
fn shareable(mut table: Table) -> Table {
    for (_, column) in &mut table.columns {
        column.compact();
        forebay_transforms::share_rows(column);
    }
    table
}

fn gather(hits: &[Hit]) -> Result<Table> {
    let (mut tables, mut places) = (Vec::<&Table>::new(), HashMap::new());
    let mut picks = Vec::with_capacity(hits.len());
    for run in hits.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
        let place = *places.entry(Arc::as_ptr(&run[0].0)).or_insert_with(|| {
            tables.push(&run[0].0);
            tables.len() as u32 - 1
        });
        picks.extend(run.iter().map(|hit| (place, hit.1)));
    }
    if tables.is_empty() {
        return Ok(Table::default());
    }
    Table::gather(&tables, &picks).or_else(|_| {
        let mut tables: Vec<Table> = tables.into_iter().cloned().collect();
        harmonize(&mut tables);
        Table::gather(&tables.iter().collect::<Vec<_>>(), &picks)
    })
}
