//! A reader's decisions: which worker to ask for which batch, when to grant credit, and what to do
//! when a worker is late or lost. [`ReaderCore`] explains how to drive it.

mod assignment;
mod events;
mod faults;
mod invariants;
mod leases;
mod local;
mod outbox;
mod prefetch;
mod recovery;
mod session;
mod steps;
mod waiting;
mod workers;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use forebay_plan::{Error, ErrorOrigin, Sequence};
use forebay_proto::v1;

use self::local::LocalWork;
pub use self::{
    local::LocalLimits,
    outbox::{Action, CallId},
    steps::Steps,
};
use self::{outbox::Outbox, session::DispatcherSession, workers::KnownWorkers};

/// Fills one rank's [`Steps`] with batches from workers. `B` is a batch.
///
/// It has no sockets, threads or clock. A driver tells it what happened and what time it is, and
/// carries out the actions that it returns.
///
/// # Driving it
///
/// | when | call |
/// | --- | --- |
/// | the training loop takes a batch, or seeks | [`update`](Self::update) |
/// | the dispatcher sends a message | [`handle_dispatcher_message`](Self::handle_dispatcher_message) |
/// | a worker sends part of a batch | [`handle_batch_progress`](Self::handle_batch_progress) |
/// | a batch is complete, and ready for the loop | [`handle_batch`](Self::handle_batch) |
/// | a batch is complete, but has closing stages to run | [`handle_batch_received`](Self::handle_batch_received), later [`handle_batch_finished`](Self::handle_batch_finished) |
/// | a worker sends any other message | [`handle_worker_message`](Self::handle_worker_message) |
/// | the trainer's own threads are ready, or have made a batch | [`set_local_limits`](Self::set_local_limits), [`handle_local_batch`](Self::handle_local_batch) |
/// | a call fails, or the server ends it | [`handle_call_ended`](Self::handle_call_ended) |
/// | about ten times a second | [`handle_tick`](Self::handle_tick) |
///
/// After [`new`](Self::new) and after each of these, call [`poll_action`](Self::poll_action) until
/// it returns `None`, and carry out the [`Action`]s in order. The time must never go back. Events
/// on a call that the core has hung up are ignored. Once there is a [`failure`](Self::failure), all
/// calls have been hung up for good.
///
/// # How a batch is fetched
///
/// A batch is named by its span of positions, and any worker makes the same bytes from the same
/// span. So only the reader has to remember what it still needs.
///
/// 1. Each coming step becomes a *pending* batch, at first *unassigned*.
/// 2. The reader sends the dispatcher a `Locate`. The answer is a *lease*, which names the best
///    worker for a range of positions.
/// 3. The reader *assigns* the batch by sending that worker a `Want`. A want with *credit* lets the
///    worker send the batch, and one without only lets it work ahead. Just the next few steps, as
///    many as the prefetch depth, have credit. That bounds the reader's memory. Small batches
///    get theirs a quarter of the depth at a time.
/// 4. When the batch arrives it stops being pending, and waits in the steps for the training loop.
///
/// # How a lost batch is made again
///
/// The dispatcher does not know which batches were lost, and makes nobody redo them. The reader
/// does it all, in `recovery.rs`:
///
/// 1. It notices the loss. Either the call to the worker ends, or the worker owes a batch and has
///    been silent for 4 s despite a ping.
/// 2. It hangs up, forgets the leases on that worker, and *avoids* the worker for 10 s or more.
/// 3. Each batch that it wanted there is unassigned again, with the same id and the same span.
/// 4. Steps 2 to 4 above run as for a new batch. The `Locate` lists the avoided workers, so the
///    lease names another if there is one. If the dispatcher is down too, the reader picks among
///    the workers that it knows.
///
/// A record in one of those batches may be what killed the worker, and would kill the next one too.
/// So each batch counts the workers that were lost while they had it, and one with a count above
/// zero is a *suspect*. Suspects are retried one at a time, oldest first, with credit, on a worker
/// that has just shown that it is alive. After a second loss no newer batch is assigned until the
/// suspects have arrived. A batch whose count reaches four is reported to the dispatcher, which
/// fails the run. A worker that was draining, or had not yet accepted the call, does not count.
///
/// A worker may also be slow without being lost. When the oldest pending batch is late, it is
/// *hedged*: a second worker is asked as well, the first copy to arrive is used, and the other want
/// is revoked. If the second worker clearly wins, the first loses its other batches too.
///
/// `faults.rs` deals with a worker that answers with an error, or that is slow all the time.
///
/// # Timers
///
/// All are checked by [`handle_tick`](Self::handle_tick). Their constants are beside the code.
///
/// | file | timers |
/// | --- | --- |
/// | `session.rs` | report to the dispatcher; give up on a silent call; call again |
/// | `workers.rs` | ping a worker; give up on a silent one; stop avoiding one; close idle calls |
/// | `recovery.rs` | hedge a late batch; take work from a draining worker; delay a retry |
///
/// # Invariants
///
/// Debug builds check these on every tick, until there is a failure.
///
/// - A step whose batch has not reached the steps is either pending or being finished, never both.
///   If it is being made locally, it may be neither.
/// - A pending batch is in `unassigned` exactly when it has no worker. It has at most two.
/// - A batch lists a worker exactly when the call to that worker has a want for it.
/// - While there is a suspect, `recent_losses` is above zero.
pub struct ReaderCore<B> {
    steps: Steps<B>,
    /// The pipeline's ordering stages, which give the schedule once the job's length is known.
    sequence: Sequence,
    session: DispatcherSession,
    workers: KnownWorkers,
    outbox: Outbox,
    local: LocalWork,

    /// The batches that have yet to be received, by the id of their step.
    pending: BTreeMap<u64, PendingBatch>,
    /// The pending batches that have no worker.
    unassigned: BTreeSet<u64>,
    /// The pending batches that were assigned before a worker joined, which may take them over.
    movable: BTreeSet<u64>,
    /// The batches that have been received, and are having their closing stages run.
    finishing: BTreeSet<u64>,
    /// Steps with this id or a higher one have never been made pending.
    next_new_id: u64,
    /// A batch with a lower id has credit at its worker, if it has one.
    credit_end: u64,
    head_of_line: Option<HeadOfLine>,
    /// The workers lost with batches since the last time that no batch was a suspect. This count is
    /// the reader's, and pauses newer batches. Each batch has its own too, which limits its tries.
    recent_losses: u32,

    opened: Option<v1::Opened>,
    failure: Option<Error>,
    progress: u64,
    /// The counts that go into each report.
    totals: v1::Report,
    /// What goes with the next one.
    complaints: v1::Complaints,
    started: Instant,
    last_tick: Instant,
}

/// A batch that has yet to be received.
#[derive(Default)]
struct PendingBatch {
    /// The worker that it is assigned to, then the second one if it is hedged.
    workers: Vec<u64>,
    /// How many workers were lost while they had it.
    lost_workers: u32,
    /// It is not tried again before this.
    retry_at: Option<Instant>,
    /// Why each worker that has tried could not make it, and how often that has happened in all.
    faults: BTreeMap<u64, Error>,
    failures: usize,
}

impl PendingBatch {
    /// Whether it may be what killed a worker.
    fn is_suspect(&self) -> bool {
        self.lost_workers > 0
    }

    fn is_delayed(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|retry_at| now < retry_at)
    }

    /// Its worker, if it has exactly one and may be given to another. A suspect may not, as it
    /// could kill both.
    fn replaceable_worker(&self) -> Option<u64> {
        match self.workers[..] {
            [worker_id] if !self.is_suspect() => Some(worker_id),
            _ => None,
        }
    }
}

/// The oldest pending batch, while it has both a worker and credit.
#[derive(Clone, Copy)]
struct HeadOfLine {
    id: u64,
    /// Since when the reader has waited for its present worker to send it.
    since: Instant,
}

impl<B> ReaderCore<B> {
    /// A reader that starts by calling the dispatcher. `steps` gets its schedule from the answer.
    pub fn new(now: Instant, open: v1::Open, sequence: Sequence, steps: Steps<B>) -> Self {
        let mut core = Self {
            steps,
            sequence,
            session: DispatcherSession::new(now, open),
            workers: KnownWorkers::default(),
            outbox: Outbox::default(),
            local: LocalWork::default(),
            pending: BTreeMap::new(),
            unassigned: BTreeSet::new(),
            movable: BTreeSet::new(),
            finishing: BTreeSet::new(),
            next_new_id: 0,
            credit_end: 0,
            head_of_line: None,
            recent_losses: 0,
            opened: None,
            failure: None,
            progress: 0,
            totals: v1::Report::default(),
            complaints: v1::Complaints::default(),
            started: now,
            last_tick: now,
        };
        core.handle_tick(now);
        core
    }

    /// The next thing to do. After any event, call this until it returns `None`.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.outbox.pop()
    }

    /// The job, once it is open.
    pub fn opened(&self) -> Option<&v1::Opened> {
        self.opened.as_ref()
    }

    /// Why no more batches will come, if none will.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// A number that changes whenever there is progress.
    pub fn progress(&self) -> u64 {
        self.progress
    }

    /// How many workers can take the job, as the dispatcher last said.
    pub fn fleet_size(&self) -> usize {
        self.session.fleet.workers as usize
    }

    /// The steps with a lower id have been taken, or dropped by a seek.
    pub fn first_wanted_id(&self) -> u64 {
        self.steps.first_id()
    }
}

fn is_storage_error(error: &Error) -> bool {
    error.origin() == Some(ErrorOrigin::Storage)
}

/// The error for a call that has been silent for too long.
fn no_answer() -> Error {
    Error::unavailable("it does not answer").with_origin(ErrorOrigin::Network)
}
