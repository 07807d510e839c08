//! Fetches the records at given positions, as a table.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use forebay_columns::{RowError, Table};
use forebay_formats::{Dataset, Rows};
use forebay_plan::{Block, Piece, RecordId, Result, Span, WindowId};
use futures::FutureExt;
use parking_lot::Mutex;

use crate::{
    JobPlan, Reading,
    maker::{Meter, Spawner, Wait},
    windows::{Held, Run, Windows},
};

/// Local blocks are read this many bytes to a task. From an object store each is its own task,
/// so that a part at the edge of a split fetches no more than it needs.
const LOCAL_RUN_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub(crate) enum Store {
    Files(Arc<Dataset>),
    Memory(Arc<Table>),
}

/// One job's access to its records.
pub(crate) struct Records {
    /// Tells this job's windows from those of others.
    job: u64,
    plan: Arc<JobPlan>,
    store: Store,
    windows: Arc<Windows>,
    pub meter: Arc<Meter>,
    held: Mutex<HashMap<WindowId, Weak<Held>>>,
}

impl Records {
    pub fn new(
        job: u64,
        plan: Arc<JobPlan>,
        store: Store,
        windows: Arc<Windows>,
        meter: Meter,
    ) -> Self {
        Self { job, plan, store, windows, meter: meter.into(), held: Mutex::default() }
    }

    /// The rows of a span that is not empty, and which record each is.
    pub async fn fetch(&self, span: Span, spawner: &Spawner) -> Result<(Rows, Vec<RecordId>)> {
        self.fetch_some(span, |_| true, spawner).await
    }

    /// Which records a span holds, with nothing read.
    pub async fn ids(&self, span: Span) -> Vec<RecordId> {
        let mut ids = Vec::with_capacity(span.len() as usize);
        for Piece { window, slots } in self.plan.inputs[0].order.pieces(span) {
            let held = self.hold(window);
            self.windows.admit(&held).await;
            ids.extend(held.window.slots[slots].iter().map(|&slot| held.window.record(slot)));
            self.windows.release(self.job, held, 0);
        }
        ids
    }

    /// One block, whose first record has this number, past any window.
    pub fn read(&self, block: Block, number: u64) -> impl Future<Output = Result<Rows>> + use<> {
        let store = self.store.clone();
        async move {
            match store {
                Store::Files(dataset) => join(dataset.read(&[block]).await?),
                Store::Memory(table) => {
                    let rows = number..number + (block.records.end - block.records.start);
                    let picks: Vec<_> = rows.map(|row| (0, row as u32)).collect();
                    Ok(Rows { table: Table::gather(&[&table], &picks)?, faults: Vec::new() })
                }
            }
        }
    }

    /// As [`Self::fetch`], for at least one `wanted` place in the span.
    pub async fn fetch_some(
        &self,
        span: Span,
        wanted: impl Fn(usize) -> bool,
        spawner: &Spawner,
    ) -> Result<(Rows, Vec<RecordId>)> {
        let (mut parts, mut ids) = (Vec::new(), Vec::with_capacity(span.len() as usize));
        let mut passed = 0;
        for Piece { window, slots } in self.plan.inputs[0].order.pieces(span) {
            let held = self.hold(window);
            self.windows.admit(&held).await;
            let (count, all) = (slots.len(), held.window.slots[slots].iter().zip(passed..));
            let slots: Vec<_> = all.filter(|slot| wanted(slot.1)).map(|slot| *slot.0).collect();
            passed += count;
            ids.extend(slots.iter().map(|&slot| held.window.record(slot)));
            match (&self.store, self.plan.profile.reading) {
                (Store::Files(dataset), Reading::Windows) if !slots.is_empty() => {
                    // A failed read stays in its window, so a later attempt needs a new one.
                    let rows = from_window(dataset, &self.meter, &held, &slots, spawner).await;
                    parts.push(rows.inspect_err(|_| drop(self.held.lock().remove(&window)))?);
                }
                _ => {}
            }
            self.windows.release(self.job, held, count);
        }
        let rows = match &self.store {
            Store::Memory(table) => {
                let picks: Vec<_> = ids.iter().map(|id| (0, id.number as u32)).collect();
                Rows { table: Table::gather(&[table], &picks)?, faults: Vec::new() }
            }
            Store::Files(dataset) if parts.is_empty() => {
                join(self.meter.watch(Wait::Read, dataset.read(&self.blocks(&ids))).await?)?
            }
            Store::Files(_) => join(parts)?,
        };
        Ok((rows, ids))
    }

    fn hold(&self, id: WindowId) -> Arc<Held> {
        let mut all = self.held.lock();
        all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let profile = &self.plan.profile;
            let run_rows =
                if profile.is_local { LOCAL_RUN_BYTES / profile.input_row_bytes } else { 1 };
            let run_rows = (profile.reading == Reading::Windows).then_some(run_rows.max(1));
            let held = Arc::new(Held::new(
                self.plan.inputs[0].order.window(id),
                run_rows,
                profile.input_row_bytes,
            ));
            all.retain(|_, held| held.strong_count() > 0);
            all.insert(id, Arc::downgrade(&held));
            held
        })
    }

    /// Exactly these records, with neighbours in one block.
    fn blocks(&self, ids: &[RecordId]) -> Vec<Block> {
        let mut blocks: Vec<Block> = Vec::new();
        for (shard, record) in ids.iter().map(|&id| self.plan.inputs[0].order.origin(id)) {
            match blocks.last_mut() {
                Some(last) if last.shard == shard && last.records.end == record => {
                    last.records.end += 1
                }
                _ => blocks.push(Block { shard, records: record..record + 1 }),
            }
        }
        blocks
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        self.windows.drop_job(self.job);
    }
}

async fn from_window(
    dataset: &Arc<Dataset>,
    meter: &Arc<Meter>,
    held: &Held,
    slots: &[forebay_plan::Slot],
    spawner: &Spawner,
) -> Result<Rows> {
    const UNUSED: u32 = u32::MAX;
    let (mut runs, mut sources) = (Vec::new(), vec![UNUSED; held.runs.len()]);
    let pick = |&forebay_plan::Slot { block, row }: &forebay_plan::Slot| {
        let (run, first_row) = held.places[block as usize];
        if sources[run as usize] == UNUSED {
            sources[run as usize] = runs.len() as u32;
            runs.push(
                held.runs[run as usize]
                    .get_or_init(|| read_run(dataset, meter, held, run, spawner)),
            );
        }
        (sources[run as usize], first_row + row)
    };
    let picks: Vec<_> = slots.iter().map(pick).collect();
    let mut loaded = Vec::with_capacity(runs.len());
    for run in runs {
        loaded.push(match run.peek() {
            Some(rows) => rows.clone()?,
            None => run.clone().await?,
        });
    }
    let mut faults = Vec::new();
    if loaded.iter().any(|rows| !rows.faults.is_empty()) {
        for (place, &(source, row)) in picks.iter().enumerate() {
            let fault =
                loaded[source as usize].faults.iter().find(|fault| fault.row == row as usize);
            faults.extend(fault.map(|fault| RowError::new(place, &fault.message)));
        }
    }
    let tables: Vec<_> = loaded.iter().map(|rows| &rows.table).collect();
    Ok(Rows { table: Table::gather(&tables, &picks)?, faults })
}

fn read_run(
    dataset: &Arc<Dataset>,
    meter: &Arc<Meter>,
    held: &Held,
    run: u32,
    spawner: &Spawner,
) -> Run {
    let bound = |run| held.places.partition_point(|place| place.0 < run);
    let (dataset, blocks) =
        (Arc::clone(dataset), held.window.blocks[bound(run)..bound(run + 1)].to_vec());
    let meter = Arc::clone(meter);
    let read = async move { join(meter.watch(Wait::Read, dataset.read(&blocks)).await?) };
    spawner.spawn(read.map(|rows| rows.map(Arc::new))).shared()
}

pub(crate) fn join(parts: Vec<Rows>) -> Result<Rows> {
    let (mut tables, mut faults, mut rows) = (Vec::with_capacity(parts.len()), Vec::new(), 0);
    for part in parts {
        faults.extend(
            part.faults.into_iter().map(|fault| RowError { row: rows + fault.row, ..fault }),
        );
        rows += part.table.rows;
        tables.push(part.table);
    }
    Ok(Rows { table: Table::concat(tables)?, faults })
}
