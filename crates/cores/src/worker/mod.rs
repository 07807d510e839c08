//! The worker's decisions: which batch to make, evict or send next.
//!
//! # Driving it
//!
//! Pass each event to its `handle_*` method. Then call [`Scheduler::poll_action`] until it returns
//! `None`, and carry out what it gives.
//!
//! | when | call |
//! | --- | --- |
//! | a reader's call begins, or ends | `handle_hello`, `handle_gone` |
//! | it wants a batch, or grants credit for one | `handle_want` |
//! | it no longer wants one | `handle_revoke` |
//! | an [`Action::Make`] has finished or failed | `handle_made` |
//! | the last frame of an [`Action::Send`] has gone to the connection | `handle_sent` |
//! | about once a second | `handle_tick` |
//!
//! # What it decides
//!
//! A wanted batch is *waiting*, then *in progress*, then *ready*, and is sent once it has credit.
//! The batch that a reader needs next is started first, then others with credit, then work ahead of
//! credit. A ready batch can be evicted, and is then waiting again. So a reader that stalls holds up
//! no other.
//!
//! # Sharing
//!
//! Readers that want the same span of the same job share one batch. Each want says how many
//! *copies* of it the job's readers will take. Until so many have been sent, a ready batch that
//! nobody wants just now is *kept*, for [`KEPT_TICKS`] at most. Kept batches are evicted before any
//! other, so a reader that lags further has its batch made again, and holds up nobody.
//!
//! # Invariants
//!
//! - A batch is sent only with credit, and a reader has at most one on its way.
//! - [`Scheduler::used`] is the sum of all batches in progress, ready, kept and on their way.
//! - No batch is started that would take that sum over the budget, except a reader's next batch
//!   when nothing else is in progress and nothing can be evicted.

mod eviction;
mod starting;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use forebay_compile::Profile;
use forebay_plan::{Error, JobId, Result, Span};

/// The most batches that one reader may want at a time.
const MAX_WANTS: usize = 8192;
/// How long a batch is kept for readers that have yet to want it.
pub const KEPT_TICKS: u64 = 60;

/// One `Fetch` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReaderId(pub u64);

/// Names one attempt to make a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// The reader that it was started for. Others may share it, and that one may go.
    pub reader: ReaderId,
    /// The reader's id for it.
    pub id: u64,
    attempt: u64,
}

/// What the scheduler wants done. `B` is a batch that has been made.
#[derive(Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Action<B> {
    /// Make a batch, then call [`Scheduler::handle_made`].
    Make { ticket: Ticket, span: Span, urgent: bool },
    /// Stop making a batch.
    Cancel(Ticket),
    /// Send a batch, then call [`Scheduler::handle_sent`]. It `is_shared` if it was sent before.
    Send { reader: ReaderId, id: u64, batch: B, is_shared: bool },
}

/// A reader's request for a batch.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    /// The reader's id for it.
    pub id: u64,
    /// Its positions.
    pub span: Span,
    /// Whether it may be sent.
    pub credit: bool,
    /// How many readers are expected to take it, this one included.
    pub copies: u32,
}

/// How much a reader needs a batch, the most first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// It has credit, and the reader can get no other batch before it.
    Next,
    Credited,
    AheadOfCredit,
}

enum Status<B> {
    Waiting,
    InProgress(Ticket),
    Ready(B),
}

/// Wants with the same key get the same bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct BatchKey {
    span: Span,
    /// Whether the closing stages are run here.
    finish: bool,
    job: JobId,
}

struct Batch<B> {
    status: Status<B>,
    /// What it counts against the budget: an estimate while in progress, and then its real size.
    bytes: u64,
    /// Each reader that wants it, with its id for it.
    wants: Vec<(ReaderId, u64)>,
    copies: u32,
    times_sent: u32,
    /// Its place in the scheduler's `kept`, while nobody wants it.
    kept_at: Option<KeptAt>,
}

/// When a batch was last wanted.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct KeptAt {
    tick: u64,
    number: u64,
}

struct WantedBatch {
    span: Span,
    has_credit: bool,
    /// As in its [`Batch`].
    bytes: u64,
}

/// Orders a reader's batches: those with credit first, and then by id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    lacks_credit: bool,
    id: u64,
}

struct Reader {
    job: JobId,
    finish: bool,
    wanted: BTreeMap<u64, WantedBatch>,
    waiting: BTreeSet<QueueKey>,
    ready: BTreeSet<QueueKey>,
    /// The size of the batch on its way. There is one at a time, so that the rest stay evictable.
    sending: Option<u64>,
    /// The sum of its wanted batches' bytes.
    bytes: u64,
    /// The attempt that was last started for it.
    last_attempt: u64,
}

impl Reader {
    fn batch_key(&self, span: Span) -> BatchKey {
        BatchKey { span, finish: self.finish, job: self.job.clone() }
    }

    fn queue_key(&self, id: u64) -> QueueKey {
        QueueKey { lacks_credit: !self.wanted[&id].has_credit, id }
    }

    /// Puts a want into the queue for its batch's status, if there is one.
    fn follow<B>(&mut self, id: u64, status: &Status<B>, bytes: u64) {
        let key = self.queue_key(id);
        self.waiting.remove(&key);
        self.ready.remove(&key);
        match status {
            Status::Waiting => drop(self.waiting.insert(key)),
            Status::InProgress(_) => {}
            Status::Ready(_) => drop(self.ready.insert(key)),
        }
        let wanted = self.wanted.get_mut(&id).expect("it has a key");
        self.bytes = self.bytes - std::mem::replace(&mut wanted.bytes, bytes) + bytes;
    }

    fn urgency(&self, key: QueueKey) -> Urgency {
        if key.lacks_credit {
            Urgency::AheadOfCredit
        } else if self.sending.is_none() && self.wanted.keys().next() == Some(&key.id) {
            Urgency::Next
        } else {
            Urgency::Credited
        }
    }
}

struct JobLoad {
    profile: Profile,
    readers: usize,
    in_progress: usize,
    /// The size of a record as sent. Until that is known, one batch is made at a time.
    row_bytes: Option<u64>,
    team: String,
}

struct TeamLoad {
    share: f64,
    in_progress: usize,
}

/// A worker's readers and the batches that they want. The [module](self) says how to drive it.
pub struct Scheduler<B> {
    threads: usize,
    budget: u64,
    used: u64,
    attempts: u64,
    readers: BTreeMap<ReaderId, Reader>,
    batches: BTreeMap<BatchKey, Batch<B>>,
    in_progress: BTreeMap<Ticket, BatchKey>,
    /// The ready batches that nobody wants just now, the oldest first.
    kept: BTreeMap<KeptAt, BatchKey>,
    now: KeptAt,
    jobs: BTreeMap<JobId, JobLoad>,
    teams: BTreeMap<String, TeamLoad>,
    actions: VecDeque<Action<B>>,
}

impl<B: Clone> Scheduler<B> {
    /// A scheduler that keeps `threads` threads busy, with `budget` bytes for batches.
    pub fn new(threads: usize, budget: u64) -> Self {
        Self {
            threads,
            budget,
            used: 0,
            attempts: 0,
            readers: BTreeMap::new(),
            batches: BTreeMap::new(),
            in_progress: BTreeMap::new(),
            kept: BTreeMap::new(),
            now: KeptAt::default(),
            jobs: BTreeMap::new(),
            teams: BTreeMap::new(),
            actions: VecDeque::new(),
        }
    }

    /// The bytes of the batches in progress, ready, kept and on their way.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// A reader has called about a job. With `finish`, its closing stages are run here.
    pub fn handle_hello(
        &mut self,
        reader_id: ReaderId,
        job: JobId,
        profile: Profile,
        finish: bool,
    ) {
        let new_job = JobLoad {
            profile,
            readers: 0,
            in_progress: 0,
            row_bytes: profile.output_row_bytes,
            team: String::new(),
        };
        self.jobs.entry(job.clone()).or_insert(new_job).readers += 1;
        let reader = Reader {
            job,
            finish,
            wanted: BTreeMap::new(),
            waiting: BTreeSet::new(),
            ready: BTreeSet::new(),
            sending: None,
            bytes: 0,
            last_attempt: 0,
        };
        let replaced = self.readers.insert(reader_id, reader);
        debug_assert!(replaced.is_none(), "a reader's id is used for one call only");
    }

    /// Sets a team's weight for when memory is short.
    pub fn set_share(&mut self, team: &str, share: f64) {
        self.teams.entry(team.into()).or_insert(TeamLoad { share, in_progress: 0 }).share = share;
    }

    /// Says whose job it is, just after a reader's hello.
    pub fn set_team(&mut self, job: &JobId, team: &str) {
        if let Some(job) = self.jobs.get_mut(job) {
            team.clone_into(&mut job.team);
            self.teams.entry(team.into()).or_insert(TeamLoad { share: 1.0, in_progress: 0 });
        }
    }

    /// A reader wants a batch, or grants credit for one that it already wants.
    pub fn handle_want(&mut self, reader_id: ReaderId, want: Want) -> Result<()> {
        let Want { id, span, credit, copies } = want;
        let Some(reader) = self.readers.get_mut(&reader_id) else { return Ok(()) };
        if span.len() > self.jobs[&reader.job].profile.batch_size {
            return Err(Error::pipeline("a want is longer than the pipeline's batch size"));
        }
        if let Some(batch) = reader.wanted.get_mut(&id) {
            batch.has_credit |= credit;
            for queue in [&mut reader.waiting, &mut reader.ready] {
                if credit && queue.remove(&QueueKey { lacks_credit: true, id }) {
                    queue.insert(QueueKey { lacks_credit: false, id });
                }
            }
        } else if reader.wanted.len() < MAX_WANTS {
            self.add_want(reader_id, want);
        } else {
            return Err(Error::pipeline(format!(
                "a reader may want {MAX_WANTS} batches at a time"
            )));
        }
        let reader = &self.readers[&reader_id];
        let key = reader.batch_key(reader.wanted[&id].span);
        self.batches.entry(key).and_modify(|batch| batch.copies = batch.copies.max(copies));
        self.send_next(reader_id);
        Ok(())
    }

    /// A reader no longer wants a batch.
    pub fn handle_revoke(&mut self, reader_id: ReaderId, id: u64) {
        self.remove_want(reader_id, id);
    }

    /// A batch of `bytes` bytes has been made. A failure is a batch of no bytes.
    pub fn handle_made(&mut self, ticket: Ticket, batch: B, bytes: u64) {
        let Some(key) = self.in_progress.get(&ticket).cloned() else { return };
        if bytes > 0
            && let Some(row_bytes) = bytes.checked_div(key.span.len())
            && let Some(job) = self.jobs.get_mut(&key.job)
        {
            // The estimate rises at once and falls slowly, so that uneven records rarely pass it.
            let average = (job.row_bytes.unwrap_or(0) * 7 + row_bytes) / 8;
            job.row_bytes = Some(row_bytes.max(average));
        }
        let was_underestimated = bytes > self.batches[&key].bytes;
        self.set_status(&key, Status::Ready(batch), bytes);
        for (reader_id, _) in self.batches[&key].wants.clone() {
            self.send_next(reader_id);
        }
        if was_underestimated {
            self.evict_down_to_budget();
        }
    }

    /// Drops the batches that have been kept for too long.
    pub fn handle_tick(&mut self) {
        self.now.tick += 1;
        while self
            .kept
            .first_key_value()
            .is_some_and(|(at, _)| self.now.tick - at.tick > KEPT_TICKS)
        {
            self.drop_oldest_kept();
        }
    }

    /// The batch that was being sent to a reader has left.
    pub fn handle_sent(&mut self, reader_id: ReaderId) {
        if let Some(reader) = self.readers.get_mut(&reader_id) {
            self.used -= reader.sending.take().unwrap_or(0);
        }
        self.send_next(reader_id);
    }

    /// A reader's call has ended.
    pub fn handle_gone(&mut self, reader_id: ReaderId) {
        let Some(reader) = self.readers.get(&reader_id) else { return };
        let (job_id, ids) = (reader.job.clone(), Vec::from_iter(reader.wanted.keys().copied()));
        for id in ids {
            self.handle_revoke(reader_id, id);
        }
        self.handle_sent(reader_id);
        self.readers.remove(&reader_id);
        self.jobs.entry(job_id).and_modify(|job| job.readers -= 1);
        self.jobs.retain(|_, job| job.readers > 0);
    }

    /// The next thing to do. After any event, call this until it returns `None`.
    pub fn poll_action(&mut self) -> Option<Action<B>> {
        debug_assert_eq!(
            self.used,
            self.batches.values().map(|batch| batch.bytes).sum::<u64>()
                + self.readers.values().filter_map(|reader| reader.sending).sum::<u64>()
        );
        self.actions.pop_front().or_else(|| self.start_next())
    }

    /// Sends a reader its first ready batch with credit, unless one is on its way.
    fn send_next(&mut self, reader_id: ReaderId) {
        let Some(reader) = self.readers.get(&reader_id) else { return };
        let Some(&QueueKey { lacks_credit: false, id }) = reader.ready.first() else { return };
        if reader.sending.is_some() {
            return;
        }
        let key = reader.batch_key(reader.wanted[&id].span);
        let Some(Batch { status: Status::Ready(batch), bytes, times_sent, .. }) =
            self.batches.get_mut(&key)
        else {
            unreachable!("`ready` lists only ready batches");
        };
        let (batch, bytes, is_shared) = (batch.clone(), *bytes, *times_sent > 0);
        *times_sent += 1;
        self.remove_want(reader_id, id);
        self.used += bytes;
        self.readers.entry(reader_id).and_modify(|reader| reader.sending = Some(bytes));
        self.actions.push_back(Action::Send { reader: reader_id, id, batch, is_shared });
    }

    fn add_want(&mut self, reader_id: ReaderId, Want { id, span, credit, copies }: Want) {
        let Some(reader) = self.readers.get_mut(&reader_id) else { return };
        let key = reader.batch_key(span);
        let batch = self.batches.entry(key.clone()).or_insert_with(|| Batch {
            status: Status::Waiting,
            bytes: 0,
            wants: Vec::new(),
            copies,
            times_sent: 0,
            kept_at: None,
        });
        if let Some(at) = batch.kept_at.take() {
            self.kept.remove(&at);
        }
        batch.wants.push((reader_id, id));
        reader.wanted.insert(id, WantedBatch { span, has_credit: credit, bytes: 0 });
        reader.follow(id, &batch.status, batch.bytes);
        // An earlier failure, which a stalled reader has yet to take, may have passed by now.
        if matches!(batch.status, Status::Ready(_)) && batch.bytes == 0 {
            self.set_status(&key, Status::Waiting, 0);
        }
    }

    /// Forgets a want. If it was its batch's last, that is kept, cancelled or dropped.
    fn remove_want(&mut self, reader_id: ReaderId, id: u64) {
        let Some(reader) = self.readers.get_mut(&reader_id) else { return };
        let Some(WantedBatch { span, has_credit, bytes }) = reader.wanted.remove(&id) else {
            return;
        };
        let queue_key = QueueKey { lacks_credit: !has_credit, id };
        reader.waiting.remove(&queue_key);
        reader.ready.remove(&queue_key);
        reader.bytes -= bytes;

        let key = reader.batch_key(span);
        let batch = self.batches.get_mut(&key).expect("a batch lasts as long as its wants");
        batch.wants.retain(|want| *want != (reader_id, id));
        if !batch.wants.is_empty() {
            return;
        }
        let has_other_takers = batch.copies > 1 && batch.times_sent < batch.copies;
        if has_other_takers && matches!(batch.status, Status::Ready(_)) && batch.bytes > 0 {
            self.now.number += 1;
            batch.kept_at = Some(self.now);
            self.kept.insert(self.now, key);
            return;
        }
        if let Status::InProgress(ticket) = batch.status {
            self.actions.push_back(Action::Cancel(ticket));
        }
        self.set_status(&key, Status::Waiting, 0);
        self.batches.remove(&key);
    }

    /// Gives a batch that is not kept a new status. This keeps all counts and queues.
    fn set_status(&mut self, key: &BatchKey, new: Status<B>, bytes: u64) {
        let batch = self.batches.get_mut(key).expect("only known batches get a status");
        let job = self.jobs.get_mut(&key.job).expect("a job lasts as long as its readers");
        let was_in_progress = job.in_progress;
        if let Status::InProgress(ticket) = batch.status {
            job.in_progress -= 1;
            self.in_progress.remove(&ticket);
        }
        if let Status::InProgress(ticket) = new {
            job.in_progress += 1;
            self.in_progress.insert(ticket, key.clone());
        }
        if let Some(team) = self.teams.get_mut(&job.team) {
            team.in_progress = team.in_progress + job.in_progress - was_in_progress;
        }
        for (reader_id, id) in &batch.wants {
            let reader = self.readers.get_mut(reader_id).expect("a reader's wants go with it");
            reader.follow(*id, &new, bytes);
        }
        self.used = self.used - batch.bytes + bytes;
        (batch.status, batch.bytes) = (new, bytes);
    }
}
