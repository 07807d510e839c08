//! Carries out the scheduler's actions on the engine and on the readers' calls.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_cores::worker::{Action, ReaderId, Scheduler, Ticket, Want};
use forebay_engine::{BatchOutput, BatchRequest, BatchTask, Resources};
use forebay_memory::Reservation;
use forebay_plan::{Error, Result, Span, human_bytes};
use forebay_proto::{batch::Outgoing, v1};
use forebay_telemetry::{metrics::Durations, traces::Parent};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{
    jobs::LoadedJob,
    parcel::{self, Parcel},
    traces::BatchTrace,
};

/// What a reader's call has to send.
#[allow(clippy::large_enum_variant, reason = "it is unpacked at once, and a box costs each batch")]
pub(crate) enum Delivery {
    /// A batch or its failure, with the reader's id for it. A reader has at most one outstanding.
    Batch(u64, Result<Outgoing>),
    /// The reader's parcel, after waiting this long for more batches.
    Parcel(Duration),
}

/// A batch or its failure, waiting to be sent to any number of readers.
struct ReadyBatch {
    outgoing: Result<Outgoing>,
    /// Its positions, which are more than its rows if records were skipped.
    records: u64,
    _reservation: Option<Reservation>,
}

/// A batch in the making.
struct Making {
    job: Arc<LoadedJob>,
    trace: Option<BatchTrace>,
    _task: BatchTask,
}

struct Reader {
    job: Arc<LoadedJob>,
    finish: bool,
    /// What goes with its first batch.
    advice: Vec<String>,
    deliveries: mpsc::UnboundedSender<Delivery>,
    /// What the metrics and traces need to know of each want that is not yet sent.
    wants: BTreeMap<u64, WantInfo>,
    /// The batch that is on its way, whose memory stays reserved.
    sending: Option<Arc<ReadyBatch>>,
    /// To the scheduler, these batches have been sent, except for one that has filled it.
    parcel: Parcel,
}

#[derive(Default)]
struct WantInfo {
    credit: bool,
    parent: Option<Parent>,
}

/// Totals since the worker started.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub records: u64,
    pub shared_records: u64,
    pub sent_bytes: u64,
    pub failures: u64,
    pub credit_stalls: u64,
    /// How long any batch has been in the making.
    pub making: Duration,
}

struct Driver {
    scheduler: Scheduler<Arc<ReadyBatch>>,
    readers: BTreeMap<ReaderId, Reader>,
    tasks: BTreeMap<Ticket, Making>,
    last_reader: u64,
    counts: Counts,
    /// The records sent of each input of a `mix` or a `concat`, by its name.
    input_records: BTreeMap<String, u64>,
    /// Set while any batch is in the making.
    making_since: Option<Instant>,
    make_times: Durations,
}

/// The scheduler's driver. Each event runs it on the thread where the event happens, which is
/// quicker than passing a message to a thread of its own.
pub(crate) struct Batches(Mutex<Driver>);

/// One reader's hold on the scheduler. Dropping it revokes all that the reader wants.
pub(crate) struct Subscription {
    batches: Arc<Batches>,
    reader: ReaderId,
    pub deliveries: mpsc::UnboundedReceiver<Delivery>,
}

impl Batches {
    pub fn new(resources: Resources) -> Arc<Self> {
        let scheduler = Scheduler::new(resources.threads, resources.batch_memory());
        let make_times = Durations::new(
            "forebay.worker.batch_duration",
            "Time from starting a batch to finishing it",
        );
        Arc::new(Self(Mutex::new(Driver {
            scheduler,
            readers: BTreeMap::new(),
            tasks: BTreeMap::new(),
            last_reader: 0,
            counts: Counts::default(),
            input_records: BTreeMap::new(),
            making_since: None,
            make_times,
        })))
    }

    /// The records sent of each input of a `mix` or a `concat`, by its name.
    pub fn input_records(&self) -> BTreeMap<String, u64> {
        self.0.lock().input_records.clone()
    }

    /// The totals, and the bytes that batches hold now.
    pub fn counts(&self) -> (Counts, u64) {
        let driver = self.0.lock();
        let making = driver.counts.making
            + driver.making_since.map_or(Duration::ZERO, |since| since.elapsed());
        (Counts { making, ..driver.counts }, driver.scheduler.used())
    }

    pub fn subscribe(self: &Arc<Self>, job: Arc<LoadedJob>, finish: bool) -> Subscription {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let advice = job.executor.advice().to_vec();
        let reader = self.update(|driver| {
            driver.last_reader += 1;
            let reader = ReaderId(driver.last_reader);
            driver.scheduler.handle_hello(
                reader,
                job.id.clone(),
                job.executor.plan().profile,
                finish,
            );
            driver.scheduler.set_team(&job.id, job.team());
            let wants = BTreeMap::new();
            driver.readers.insert(
                reader,
                Reader {
                    job,
                    finish,
                    advice,
                    deliveries: sender,
                    wants,
                    sending: None,
                    parcel: Parcel::default(),
                },
            );
            reader
        });
        Subscription { batches: Arc::clone(self), reader, deliveries }
    }

    pub fn set_share(&self, team: &str, share: f64) {
        self.0.lock().scheduler.set_share(team, share);
    }

    /// Drops the batches that no other reader has come for. Call it about once a second.
    pub fn handle_tick(self: &Arc<Self>) {
        self.update(|driver| driver.scheduler.handle_tick());
    }

    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut Driver) -> T) -> T {
        let driver = &mut *self.0.lock();
        let result = event(driver);
        while let Some(action) = driver.scheduler.poll_action() {
            match action {
                Action::Make { ticket, span, urgent } => {
                    let Reader { job, finish, wants, .. } = &driver.readers[&ticket.reader];
                    let parent = wants.get(&ticket.id).and_then(|want| want.parent.clone());
                    let trace = parent.map(|parent| BatchTrace::begin(parent, job));
                    let (batches, start) = (Arc::downgrade(self), Instant::now());
                    let done =
                        move |output| Self::handle_output(&batches, ticket, span, start, output);
                    let task = job.start(BatchRequest { span, urgent, finish: *finish }, done);
                    driver
                        .tasks
                        .insert(ticket, Making { job: Arc::clone(job), trace, _task: task });
                }
                Action::Cancel(ticket) => drop(driver.tasks.remove(&ticket)),
                Action::Send { reader, id, batch, is_shared } => {
                    driver.send(reader, id, batch, is_shared)
                }
            }
        }
        if !driver.tasks.is_empty() {
            driver.making_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = driver.making_since.take() {
            driver.counts.making += since.elapsed();
        }
        result
    }

    fn handle_output(
        batches: &Weak<Self>,
        ticket: Ticket,
        span: Span,
        start: Instant,
        mut output: Result<BatchOutput>,
    ) {
        let Some(batches) = batches.upgrade() else { return };
        let duration = start.elapsed();
        let reservation = output.as_mut().ok().and_then(|output| output.reservation.take());
        let bytes = reservation.as_ref().map_or(0, Reservation::bytes);
        let outgoing = output.map(|output| to_outgoing(output, duration));
        batches.update(|driver| {
            driver.count_made(ticket, span, duration, &outgoing);
            driver.tasks.remove(&ticket);
            let batch = ReadyBatch { outgoing, records: span.len(), _reservation: reservation };
            driver.scheduler.handle_made(ticket, Arc::new(batch), bytes);
        });
    }
}

/// Users name their inputs, so the labels are bounded in length and in number.
fn count_input(totals: &mut BTreeMap<String, u64>, name: &str, records: u64) {
    const MAX_LABEL_BYTES: usize = 64;
    const MAX_LABELS: usize = 100;
    let name = &name[..name.floor_char_boundary(MAX_LABEL_BYTES)];
    let label =
        if totals.len() < MAX_LABELS || totals.contains_key(name) { name } else { "(other)" };
    *totals.entry(label.to_owned()).or_default() += records;
}

fn to_outgoing(output: BatchOutput, duration: Duration) -> Outgoing {
    let BatchOutput { table, skipped, warnings, input_records, cost, .. } = output;
    let mut batch = Outgoing::new(table);
    batch.header.skipped = skipped.iter().map(Into::into).collect();
    batch.header.warnings = warnings;
    batch.header.input_records = input_records.into_iter().collect();
    batch.header.make_seconds = duration.as_secs_f64();
    batch.header.cost = Some(v1::Cost {
        stage_nanos: cost.stages.iter().map(|time| time.as_nanos() as u64).collect(),
        busy_nanos: cost.busy.as_nanos() as u64,
        stalled_nanos: cost.stalled.as_nanos() as u64,
        threads: cost.threads as u32,
    });
    batch
}

impl Reader {
    fn add_to_parcel(&mut self, batch: &Outgoing) {
        let was_empty = self.parcel.is_empty();
        self.parcel.push(batch);
        let has_credit = self.wants.first_key_value().is_some_and(|(_, want)| want.credit);
        let is_quick = batch.header.make_seconds < parcel::MAX_WAIT.as_secs_f64();
        if self.parcel.is_full() || !has_credit || !is_quick {
            self.deliver(Delivery::Parcel(Duration::ZERO));
        } else if was_empty {
            self.deliver(Delivery::Parcel(parcel::MAX_WAIT));
        }
    }

    fn deliver(&self, delivery: Delivery) {
        // If the call has just ended, its subscription is about to be dropped.
        let _ = self.deliveries.send(delivery);
    }
}

impl Driver {
    /// Hands a batch to its reader's call.
    fn send(&mut self, reader_id: ReaderId, id: u64, ready: Arc<ReadyBatch>, is_shared: bool) {
        let Some(reader) = self.readers.get_mut(&reader_id) else { return };
        let mut outgoing = ready.outgoing.clone();
        if let Ok(batch) = &mut outgoing {
            batch.header.id = id;
            if is_shared {
                self.counts.shared_records += batch.header.rows;
                reader.job.shared_records.fetch_add(ready.records, Relaxed);
            }
            self.counts.sent_bytes += batch.buffer_bytes() as u64;
            batch.header.advice = std::mem::take(&mut reader.advice);
            let inputs = reader.job.executor.plan().job.plan.inputs();
            for (&place, &records) in &batch.header.input_records {
                count_input(&mut self.input_records, &inputs[place as usize].name, records);
            }
        }
        reader.wants.remove(&id);
        match outgoing {
            Ok(batch) if Parcel::suits(&batch) => {
                reader.add_to_parcel(&batch);
                if !reader.parcel.is_full() {
                    self.scheduler.handle_sent(reader_id);
                }
            }
            outgoing => {
                reader.sending = Some(ready);
                reader.deliver(Delivery::Batch(id, outgoing));
            }
        }
    }

    /// Adds a batch to the metrics, the traces and the next heartbeat.
    fn count_made(
        &mut self,
        ticket: Ticket,
        span: Span,
        duration: Duration,
        made: &Result<Outgoing>,
    ) {
        self.make_times.record(duration);
        match made {
            Ok(batch) => self.counts.records += batch.header.rows,
            Err(_) => self.counts.failures += 1,
        }
        let Some(Making { job, trace, .. }) = self.tasks.get(&ticket) else { return };
        match made {
            Ok(_) => drop(job.records.fetch_add(span.len(), Relaxed)),
            Err(error) => job.note_failure(span, error),
        }
        if let Some(trace) = trace {
            trace.record(job, span, duration, made.as_ref().err());
        }
        let want = self.readers.get(&ticket.reader).and_then(|own| own.wants.get(&ticket.id));
        self.counts.credit_stalls += u64::from(want.is_some_and(|want| !want.credit));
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
        self.batches.update(|driver| {
            let Some(reader) = driver.readers.get_mut(&self.reader) else { return Ok(()) };
            let profile = reader.job.executor.plan().profile;
            let row_bytes = profile.output_row_bytes.unwrap_or(profile.input_row_bytes);
            for v1::Want { id, span, credit, copies } in wants {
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
                driver.scheduler.handle_want(self.reader, Want { id, span, credit, copies })?;
                let info = reader.wants.entry(id).or_default();
                info.credit |= credit;
                info.parent = traceparents.get(&id).and_then(|parent| Parent::parse(parent));
            }
            Ok(())
        })
    }

    pub fn revoke(&self, ids: Vec<u64>) {
        self.batches.update(|driver| {
            for id in ids {
                driver.scheduler.handle_revoke(self.reader, id);
                if let Some(reader) = driver.readers.get_mut(&self.reader) {
                    reader.wants.remove(&id);
                }
            }
        });
    }

    /// The messages of the small batches that have been made since the last call, if any.
    pub fn take_parcel(&self) -> Option<Bytes> {
        self.batches.update(|driver| {
            let parcel = &mut driver.readers.get_mut(&self.reader)?.parcel;
            if parcel.is_full() {
                driver.scheduler.handle_sent(self.reader);
            }
            (!parcel.is_empty()).then(|| parcel.take())
        })
    }

    /// The batch that was being sent has left.
    pub fn sent(&self) {
        self.batches.update(|driver| {
            if let Some(reader) = driver.readers.get_mut(&self.reader) {
                reader.sending = None;
            }
            driver.scheduler.handle_sent(self.reader);
        });
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.batches.update(|driver| {
            driver.scheduler.handle_gone(self.reader);
            driver.readers.remove(&self.reader);
        });
    }
}
