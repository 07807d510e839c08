//! Carries out the scheduler's actions on the engine and on the readers' calls.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use forebay_cores::worker::{Action, ReaderId, Scheduler, Ticket};
use forebay_engine::{BatchOutput, BatchRequest, BatchTask, Resources};
use forebay_plan::{Error, Result, Span, human_bytes};
use forebay_proto::{batch::Outgoing, v1};
use forebay_telemetry::{
    metrics::Durations,
    traces::{self, Parent, positions},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::jobs::Running;

/// A batch or its failure, with the reader's id for it. A reader has at most one outstanding.
pub(crate) type Delivery = (u64, Result<Outgoing>);

struct Reader {
    job: Arc<Running>,
    finish: bool,
    /// What goes with its first batch.
    advice: Vec<String>,
    deliveries: mpsc::UnboundedSender<Delivery>,
    /// What the metrics and traces need to know of each want that is not yet sent.
    wants: BTreeMap<u64, Noted>,
}

#[derive(Default)]
struct Noted {
    credit: bool,
    parent: Option<Parent>,
}

/// Totals since the worker started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub records: u64,
    pub sent_bytes: u64,
    pub failures: u64,
    pub credit_stalls: u64,
    /// How long any batch has been in the making.
    pub making: Duration,
}

struct State {
    scheduler: Scheduler<Result<Outgoing>>,
    readers: BTreeMap<ReaderId, Reader>,
    making: BTreeMap<Ticket, BatchTask>,
    last_reader: u64,
    counts: Counts,
    /// Set while any batch is in the making.
    making_since: Option<Instant>,
    make_times: Durations,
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
        let (readers, making, counts, making_since) = Default::default();
        let make_times = Durations::new(
            "forebay.worker.batch_duration",
            "Time from starting a batch to finishing it",
        );
        Arc::new(Self(Mutex::new(State {
            scheduler,
            readers,
            making,
            last_reader: 0,
            counts,
            making_since,
            make_times,
        })))
    }

    /// The totals, and the bytes that batches hold now.
    pub fn counts(&self) -> (Counts, u64) {
        let state = self.0.lock();
        let making = state.counts.making
            + state.making_since.map_or(Duration::ZERO, |since| since.elapsed());
        (Counts { making, ..state.counts }, state.scheduler.used())
    }

    pub fn subscribe(self: &Arc<Self>, job: Arc<Running>, finish: bool) -> Subscription {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let advice = job.executor.advice().to_vec();
        let reader = self.update(|state| {
            state.last_reader += 1;
            let reader = ReaderId(state.last_reader);
            state.scheduler.handle_hello(reader, job.id.clone(), job.executor.plan().profile);
            let wants = BTreeMap::new();
            state.readers.insert(reader, Reader { job, finish, advice, deliveries: sender, wants });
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
                        job.executor.make(BatchRequest { span, urgent, finish: *finish }, done),
                    );
                }
                Action::Cancel(ticket) => drop(state.making.remove(&ticket)),
                Action::Send { reader, id, mut batch } => {
                    let segments = batch.iter().flat_map(|batch| &batch.segments);
                    state.counts.sent_bytes +=
                        segments.map(|bytes| bytes.len() as u64).sum::<u64>();
                    if let Some(reader) = state.readers.get_mut(&reader) {
                        reader.wants.remove(&id);
                        if let Ok(batch) = &mut batch {
                            batch.header.advice = std::mem::take(&mut reader.advice);
                        }
                        let _ = reader.deliveries.send((id, batch));
                    }
                }
            }
        }
        if !state.making.is_empty() {
            state.making_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = state.making_since.take() {
            state.counts.making += since.elapsed();
        }
        result
    }

    fn made(
        batches: &Weak<Self>,
        ticket: Ticket,
        span: Span,
        start: Instant,
        made: Result<BatchOutput>,
    ) {
        let Some(batches) = batches.upgrade() else { return };
        let duration = start.elapsed();
        let bytes = made.as_ref().map_or(0, |made| made.table.held_bytes() as u64);
        let batch = made.and_then(|BatchOutput { table, skipped, cost, .. }| {
            let mut batch = Outgoing::new(table)?;
            batch.header.id = ticket.id;
            batch.header.skipped = skipped.iter().map(Into::into).collect();
            batch.header.make_seconds = duration.as_secs_f64();
            batch.header.cost = Some(v1::Cost {
                stage_nanos: cost.stages.iter().map(|time| time.as_nanos() as u64).collect(),
                busy_nanos: cost.busy.as_nanos() as u64,
                stalled_nanos: cost.stalled.as_nanos() as u64,
                threads: cost.threads as u32,
            });
            Ok(batch)
        });
        batches.update(|state| {
            if let Some(reader) = state.readers.get(&ticket.reader) {
                reader.job.records.fetch_add(span.len(), Relaxed);
                let noted = reader.wants.get(&ticket.id);
                state.counts.credit_stalls += u64::from(noted.is_some_and(|noted| !noted.credit));
                if let parent @ Some(_) = noted.and_then(|noted| noted.parent.as_ref()) {
                    let attributes = positions(span.epoch, span.start, span.end);
                    let error = batch.as_ref().err().map(Error::to_string);
                    traces::Span {
                        name: "make batch",
                        duration,
                        parent,
                        link: None,
                        attributes,
                        error,
                    }
                    .record();
                }
            }
            state.counts.records += batch.as_ref().map_or(0, |batch| batch.header.rows);
            state.counts.failures += u64::from(batch.is_err());
            state.make_times.record(duration);
            state.making.remove(&ticket);
            state.scheduler.handle_made(ticket, batch, bytes);
        });
    }
}

impl Subscription {
    /// Takes the reader's wants, unless one would be over `max_bytes`.
    pub fn want(
        &self,
        wants: Vec<v1::Want>,
        traceparents: &HashMap<u64, String>,
        max_bytes: u64,
    ) -> Result<()> {
        self.batches.update(|state| {
            let Some(reader) = state.readers.get_mut(&self.reader) else { return Ok(()) };
            let profile = reader.job.executor.plan().profile;
            let row_bytes = profile.output_row_bytes.unwrap_or(profile.input_row_bytes);
            for v1::Want { id, span, credit } in wants {
                let span = Span::try_from(span.unwrap_or_default())?;
                let bytes = span.len().min(profile.batch_size).saturating_mul(row_bytes);
                if bytes > max_bytes {
                    return Err(Error::pipeline(format!(
                        "a batch takes {}, over the worker's limit of {}; lower the batch size, or \
                         raise its --memory",
                        human_bytes(bytes),
                        human_bytes(max_bytes)
                    )));
                }
                state.scheduler.handle_want(self.reader, id, span, credit)?;
                let noted = reader.wants.entry(id).or_default();
                noted.credit |= credit;
                noted.parent = traceparents.get(&id).and_then(|parent| Parent::parse(parent));
            }
            Ok(())
        })
    }

    pub fn revoke(&self, ids: Vec<u64>) {
        self.batches.update(|state| {
            for id in ids {
                state.scheduler.handle_revoke(self.reader, id);
                state.readers.get_mut(&self.reader).map(|reader| reader.wants.remove(&id));
            }
        });
    }

    /// The batch that was being sent has left.
    pub fn sent(&self) {
        self.batches.update(|state| state.scheduler.handle_sent(self.reader));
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
