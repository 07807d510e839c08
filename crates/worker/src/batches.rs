//! Carries out the scheduler's actions on the engine and on the readers' calls.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Instant,
};

use forebay_engine::{Made, Making, Request, Resources};
use forebay_plan::{Result, Span};
use forebay_proto::batch::Outgoing;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{Action, ReaderId, Scheduler, Ticket, jobs::Running};

/// A batch or its failure, with the reader's id for it. A reader has at most one outstanding.
pub(crate) type Delivery = (u64, Result<Outgoing>);

struct Reader {
    job: Arc<Running>,
    finish: bool,
    deliveries: mpsc::UnboundedSender<Delivery>,
}

struct State {
    scheduler: Scheduler<Result<Outgoing>>,
    readers: BTreeMap<ReaderId, Reader>,
    making: BTreeMap<Ticket, Making>,
    last_reader: u64,
}

/// Every event runs the scheduler on the thread where it happens, which spares a hop.
pub(crate) struct Batches(Mutex<State>);

/// One reader's hold on the scheduler. Dropping it revokes all that the reader wants.
pub(crate) struct Subscription {
    batches: Arc<Batches>,
    reader: ReaderId,
    pub deliveries: mpsc::UnboundedReceiver<Delivery>,
}

impl Batches {
    pub fn new(resources: Resources) -> Arc<Self> {
        let scheduler = Scheduler::new(resources.threads, resources.batch_memory());
        let (readers, making) = Default::default();
        Arc::new(Self(Mutex::new(State { scheduler, readers, making, last_reader: 0 })))
    }

    pub fn subscribe(self: &Arc<Self>, job: Arc<Running>, finish: bool) -> Subscription {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let reader = self.update(|state| {
            state.last_reader += 1;
            let reader = ReaderId(state.last_reader);
            state.scheduler.handle_hello(reader, job.id.clone(), job.maker.plan().profile);
            state.readers.insert(reader, Reader { job, finish, deliveries: sender });
            reader
        });
        Subscription { batches: Arc::clone(self), reader, deliveries }
    }

    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.0.lock();
        let result = event(state);
        while let Some(action) = state.scheduler.poll_action() {
            match action {
                Action::Make { ticket, span, urgent } => {
                    let Reader { job, finish, .. } = &state.readers[&ticket.reader];
                    let (batches, start) = (Arc::downgrade(self), Instant::now());
                    let done = move |made| Self::made(&batches, ticket, span, start, made);
                    state.making.insert(
                        ticket,
                        job.maker.make(Request { span, urgent, finish: *finish }, done),
                    );
                }
                Action::Cancel(ticket) => drop(state.making.remove(&ticket)),
                Action::Send { reader, id, batch } => {
                    let _ = state.readers[&reader].deliveries.send((id, batch));
                }
            }
        }
        result
    }

    fn made(batches: &Weak<Self>, ticket: Ticket, span: Span, start: Instant, made: Result<Made>) {
        let Some(batches) = batches.upgrade() else { return };
        let bytes = made.as_ref().map_or(0, |made| made.table.held_bytes() as u64);
        let batch = made.and_then(|Made { table, skipped }| {
            let mut batch = Outgoing::new(table)?;
            batch.header.id = ticket.id;
            batch.header.skipped = skipped.iter().map(Into::into).collect();
            batch.header.make_seconds = start.elapsed().as_secs_f64();
            Ok(batch)
        });
        batches.update(|state| {
            if let Some(reader) = state.readers.get(&ticket.reader) {
                reader.job.records.fetch_add(span.len(), Relaxed);
            }
            state.making.remove(&ticket);
            state.scheduler.handle_made(ticket, batch, bytes);
        });
    }
}

impl Subscription {
    /// Passes an event of this reader to the scheduler.
    pub fn update<T>(
        &self,
        event: impl FnOnce(&mut Scheduler<Result<Outgoing>>, ReaderId) -> T,
    ) -> T {
        self.batches.update(|state| event(&mut state.scheduler, self.reader))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.batches.update(|state| {
            state.scheduler.handle_gone(self.reader);
            state.readers.remove(&self.reader);
        });
    }
}
