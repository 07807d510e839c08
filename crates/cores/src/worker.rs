//! The worker's decisions: which batch to make, evict or send next.
//!
//! # Driving it
//!
//! Pass each event to its `handle_*` method. Then call [`Scheduler::poll_action`] until it returns
//! `None`, and carry out what it gives. There are no timers.
//!
//! | when | call |
//! | --- | --- |
//! | a reader's call begins, or ends | `handle_hello`, `handle_gone` |
//! | it wants a batch, or grants credit for one | `handle_want` |
//! | it no longer wants one | `handle_revoke` |
//! | an [`Action::Make`] has finished or failed | `handle_made` |
//! | the last frame of an [`Action::Send`] has gone to the connection | `handle_sent` |
//!
//! # What it decides
//!
//! A wanted batch is *waiting*, then *in progress*, then *ready*, and is sent once it has credit.
//! The batch that a reader needs next is started first, then others with credit, then work ahead of
//! credit. A ready batch can be evicted, and is then waiting again. So a reader that stalls holds up
//! no other.
//!
//! # Invariants
//!
//! - A batch is sent only with credit, and a reader has at most one on its way.
//! - [`Scheduler::used`] is the sum of all batches in progress, ready and on their way.
//! - No batch is started that would take that sum over the budget, except a reader's next batch
//!   when nothing else is in progress and nothing can be evicted.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use forebay_compile::Profile;
use forebay_plan::{Error, JobId, Result, Span};

/// The most batches that one reader may want at a time.
const MAX_WANTS: usize = 8192;

/// One `Fetch` call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReaderId(pub u64);

/// Names one attempt to make a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    /// Who wants it.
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
    /// Send a batch, then call [`Scheduler::handle_sent`].
    Send { reader: ReaderId, id: u64, batch: B },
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

struct WantedBatch<B> {
    span: Span,
    has_credit: bool,
    status: Status<B>,
    /// What it counts against the budget: an estimate while in progress, and then its real size.
    bytes: u64,
}

/// Orders a reader's batches: those with credit first, and then by id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueueKey {
    lacks_credit: bool,
    id: u64,
}

struct Reader<B> {
    job: JobId,
    wanted: BTreeMap<u64, WantedBatch<B>>,
    waiting: BTreeSet<QueueKey>,
    ready: BTreeSet<QueueKey>,
    /// The size of the batch on its way. There is one at a time, so that the rest stay evictable.
    sending: Option<u64>,
    /// The sum of its wanted batches' bytes.
    bytes: u64,
    /// The attempt that was last started for it.
    last_attempt: u64,
}

impl<B> Reader<B> {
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
}

/// A reader's first waiting batch. The least is started first, so the order of the fields matters.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    urgency: Urgency,
    /// Jobs with fewer batches in progress go first.
    job_in_progress: usize,
    /// Readers that wait for their next batch take turns. Of others, the one with the fewest bytes
    /// goes first.
    turn: u64,
    /// Earlier positions go first, so that the ranks of a job move through a window together.
    span: Span,
    reader: ReaderId,
    id: u64,
}

/// A reader's last ready batch. The greatest is evicted first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Victim {
    lacks_credit: bool,
    reader_bytes: u64,
    reader: ReaderId,
    id: u64,
}

/// A worker's readers and the batches that they want. The [module](self) says how to drive it.
pub struct Scheduler<B> {
    threads: usize,
    budget: u64,
    used: u64,
    attempts: u64,
    readers: BTreeMap<ReaderId, Reader<B>>,
    jobs: BTreeMap<JobId, JobLoad>,
    actions: VecDeque<Action<B>>,
}

impl<B> Scheduler<B> {
    /// A scheduler that keeps `threads` threads busy, with `budget` bytes for batches.
    pub fn new(threads: usize, budget: u64) -> Self {
        Self {
            threads,
            budget,
            used: 0,
            attempts: 0,
            readers: BTreeMap::new(),
            jobs: BTreeMap::new(),
            actions: VecDeque::new(),
        }
    }

    /// The bytes of the batches in progress, ready and on their way.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// A reader has called about a job.
    pub fn handle_hello(&mut self, reader_id: ReaderId, job: JobId, profile: Profile) {
        let new_job =
            JobLoad { profile, readers: 0, in_progress: 0, row_bytes: profile.output_row_bytes };
        self.jobs.entry(job.clone()).or_insert(new_job).readers += 1;
        let reader = Reader {
            job,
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

    /// A reader wants a batch, or grants credit for one that it already wants.
    pub fn handle_want(
        &mut self,
        reader_id: ReaderId,
        id: u64,
        span: Span,
        credit: bool,
    ) -> Result<()> {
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
            let batch = WantedBatch { span, has_credit: credit, status: Status::Waiting, bytes: 0 };
            reader.wanted.insert(id, batch);
            reader.waiting.insert(QueueKey { lacks_credit: !credit, id });
        } else {
            return Err(Error::pipeline(format!(
                "a reader may want {MAX_WANTS} batches at a time"
            )));
        }
        self.send_next(reader_id);
        Ok(())
    }

    /// A reader no longer wants a batch.
    pub fn handle_revoke(&mut self, reader_id: ReaderId, id: u64) {
        if let Status::InProgress(ticket) = self.remove(reader_id, id) {
            self.actions.push_back(Action::Cancel(ticket));
        }
    }

    /// A batch of `bytes` bytes has been made. A failure is a batch of no bytes.
    pub fn handle_made(&mut self, ticket: Ticket, batch: B, bytes: u64) {
        let Some(reader) = self.readers.get(&ticket.reader) else { return };
        let Some(wanted) = reader.wanted.get(&ticket.id) else { return };
        if !matches!(wanted.status, Status::InProgress(current) if current == ticket) {
            return;
        }
        if bytes > 0
            && let Some(row_bytes) = bytes.checked_div(wanted.span.len())
            && let Some(job) = self.jobs.get_mut(&reader.job)
        {
            // The estimate rises at once and falls slowly, so that uneven records rarely pass it.
            let average = (job.row_bytes.unwrap_or(0) * 7 + row_bytes) / 8;
            job.row_bytes = Some(row_bytes.max(average));
        }
        let was_underestimated = bytes > wanted.bytes;
        self.set_status(ticket.reader, ticket.id, Status::Ready(batch), bytes);
        self.send_next(ticket.reader);
        if was_underestimated {
            self.evict_down_to_budget();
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
        let counted = self.readers.values().map(|r| r.bytes + r.sending.unwrap_or(0));
        debug_assert_eq!(self.used, counted.sum::<u64>());
        self.actions.pop_front().or_else(|| self.start_next())
    }

    /// Sends a reader its first ready batch with credit, unless one is on its way.
    fn send_next(&mut self, reader_id: ReaderId) {
        let Some(reader) = self.readers.get(&reader_id) else { return };
        let Some(&QueueKey { lacks_credit: false, id }) = reader.ready.first() else { return };
        if reader.sending.is_some() {
            return;
        }
        let bytes = reader.wanted[&id].bytes;
        let Status::Ready(batch) = self.remove(reader_id, id) else {
            unreachable!("`ready` lists only ready batches");
        };
        self.used += bytes;
        self.readers.entry(reader_id).and_modify(|reader| reader.sending = Some(bytes));
        self.actions.push_back(Action::Send { reader: reader_id, id, batch });
    }

    /// Starts the most urgent batch, if there is or can be room for it.
    fn start_next(&mut self) -> Option<Action<B>> {
        let candidates = self.readers.iter().filter_map(|(&id, reader)| self.candidate(id, reader));
        let Candidate { urgency, span, reader, id, .. } = candidates.min()?;
        let JobLoad { profile, row_bytes, .. } = &self.jobs[&self.readers[&reader].job];
        let bytes = span.len() * profile.making_bytes(row_bytes.unwrap_or(profile.input_row_bytes));
        if !self.make_room(bytes, urgency, reader) {
            return None;
        }
        self.attempts += 1;
        self.readers.entry(reader).and_modify(|reader| reader.last_attempt = self.attempts);
        let ticket = Ticket { reader, id, attempt: self.attempts };
        self.set_status(reader, id, Status::InProgress(ticket), bytes);
        Some(Action::Make { ticket, span, urgent: urgency == Urgency::Next })
    }

    /// A reader's first waiting batch, unless its job has enough batches in progress.
    fn candidate(&self, reader_id: ReaderId, reader: &Reader<B>) -> Option<Candidate> {
        let key = *reader.waiting.first()?;
        let (job, urgency) = (&self.jobs[&reader.job], reader.urgency(key));
        let mut limit = match job.row_bytes {
            Some(_) => job.profile.concurrency(self.threads),
            None => 1,
        };
        // Work ahead must not delay a batch that has to be made again.
        if urgency == Urgency::Next {
            limit *= 2;
        }
        // Ready batches with credit wait only for the link. While that is the limit, more batches
        // would drop out of the CPU's cache before they are sent, so these count as in progress.
        let ready = reader.ready.iter().take(limit);
        let waiting_for_link = ready.take_while(|key| !key.lacks_credit).count();
        if job.in_progress + waiting_for_link >= limit {
            return None;
        }
        Some(Candidate {
            urgency,
            job_in_progress: job.in_progress,
            turn: if urgency == Urgency::Next { reader.last_attempt } else { reader.bytes },
            span: reader.wanted[&key.id].span,
            reader: reader_id,
            id: key.id,
        })
    }

    /// Evicts ready batches for one of `bytes` bytes. Returns whether that one may start.
    fn make_room(&mut self, bytes: u64, urgency: Urgency, claimant: ReaderId) -> bool {
        if bytes > self.budget && urgency != Urgency::Next {
            return false;
        }
        while self.used + bytes > self.budget {
            // Work ahead evicts only to even out the readers' shares, so that two readers never
            // undo each other's work.
            let fair_share = self.readers[&claimant].bytes + 2 * bytes;
            let has_evicted = self.evict(|reader, key| match urgency {
                Urgency::Next => true,
                Urgency::Credited => key.lacks_credit,
                Urgency::AheadOfCredit => {
                    key.lacks_credit && reader.bytes - reader.wanted[&key.id].bytes > fair_share
                }
            });
            if !has_evicted {
                let is_idle = self.jobs.values().all(|job| job.in_progress == 0);
                return urgency == Urgency::Next && is_idle;
            }
        }
        true
    }

    /// Batches that were started together may all turn out larger than their estimate, as when
    /// large records lie side by side. Those that can wait are made again later.
    fn evict_down_to_budget(&mut self) {
        while self.used > self.budget
            && self.evict(|reader, key| reader.wanted.keys().next() != Some(&key.id))
        {}
    }

    /// Evicts the last ready batch of the reader that has most, of those that `is_allowed` accepts.
    /// Returns whether there was any.
    fn evict(&mut self, is_allowed: impl Fn(&Reader<B>, QueueKey) -> bool) -> bool {
        let victims = self.readers.iter().filter_map(|(&reader_id, reader)| {
            let key @ QueueKey { lacks_credit, id } = *reader.ready.last()?;
            let victim = Victim { lacks_credit, reader_bytes: reader.bytes, reader: reader_id, id };
            is_allowed(reader, key).then_some(victim)
        });
        let Some(Victim { reader, id, .. }) = victims.max() else { return false };
        self.set_status(reader, id, Status::Waiting, 0);
        true
    }

    /// Forgets a wanted batch, and returns its last status.
    fn remove(&mut self, reader_id: ReaderId, id: u64) -> Status<B> {
        let status = self.set_status(reader_id, id, Status::Waiting, 0);
        if let Some(reader) = self.readers.get_mut(&reader_id)
            && let Some(batch) = reader.wanted.remove(&id)
        {
            reader.waiting.remove(&QueueKey { lacks_credit: !batch.has_credit, id });
        }
        status
    }

    /// Gives a wanted batch a new status, and returns its last. This keeps all counts and queues.
    fn set_status(
        &mut self,
        reader_id: ReaderId,
        id: u64,
        new: Status<B>,
        bytes: u64,
    ) -> Status<B> {
        let Some(reader) = self.readers.get_mut(&reader_id) else { return Status::Waiting };
        let Some(batch) = reader.wanted.get_mut(&id) else { return Status::Waiting };
        let job = self.jobs.get_mut(&reader.job).expect("a job lasts as long as its readers");
        let key = QueueKey { lacks_credit: !batch.has_credit, id };
        match batch.status {
            Status::Waiting => drop(reader.waiting.remove(&key)),
            Status::InProgress(_) => job.in_progress -= 1,
            Status::Ready(_) => drop(reader.ready.remove(&key)),
        }
        match new {
            Status::Waiting => drop(reader.waiting.insert(key)),
            Status::InProgress(_) => job.in_progress += 1,
            Status::Ready(_) => drop(reader.ready.insert(key)),
        }
        self.used = self.used - batch.bytes + bytes;
        reader.bytes = reader.bytes - batch.bytes + bytes;
        batch.bytes = bytes;
        std::mem::replace(&mut batch.status, new)
    }
}

#[cfg(test)]
mod tests {
    use forebay_compile::Reading;

    use super::*;

    const FIRST: ReaderId = ReaderId(1);
    const SECOND: ReaderId = ReaderId(2);

    /// Two readers of a job whose batches are one record of 10 bytes, and 20 while in progress.
    fn scheduler(budget: u64) -> Scheduler<()> {
        let profile = Profile {
            reading: Reading::Direct,
            batch_size: 1,
            input_row_bytes: 10,
            output_row_bytes: Some(10),
            window_rows: 1,
            window_bytes: 0,
            is_local: true,
            part_rows: 1,
        };
        let mut scheduler = Scheduler::new(3, budget);
        for reader in [FIRST, SECOND] {
            scheduler.handle_hello(reader, "job".into(), profile);
        }
        scheduler
    }

    fn want(scheduler: &mut Scheduler<()>, reader: ReaderId, id: u64, credit: bool) {
        scheduler
            .handle_want(reader, id, Span { epoch: 0, start: id, end: id + 1 }, credit)
            .unwrap();
    }

    /// The batches that it starts now, and the ids of those that it sends.
    fn poll(scheduler: &mut Scheduler<()>) -> (Vec<Ticket>, Vec<u64>) {
        let (mut started, mut sent) = (Vec::new(), Vec::new());
        while let Some(action) = scheduler.poll_action() {
            match action {
                Action::Make { ticket, .. } => started.push(ticket),
                Action::Send { id, .. } => sent.push(id),
                Action::Cancel(_) => {}
            }
        }
        (started, sent)
    }

    #[test]
    fn a_batch_is_made_ahead_but_sent_only_with_credit_and_one_at_a_time() {
        let mut scheduler = scheduler(1000);
        want(&mut scheduler, FIRST, 0, false);
        want(&mut scheduler, FIRST, 1, false);
        for ticket in poll(&mut scheduler).0 {
            scheduler.handle_made(ticket, (), 10);
        }
        assert!(poll(&mut scheduler).1.is_empty());
        want(&mut scheduler, FIRST, 0, true);
        want(&mut scheduler, FIRST, 1, true);
        assert_eq!(poll(&mut scheduler).1, [0]);
        scheduler.handle_sent(FIRST);
        assert_eq!(poll(&mut scheduler).1, [1]);
        scheduler.handle_gone(FIRST);
        assert_eq!(scheduler.used(), 0);
    }

    #[test]
    fn a_stalled_reader_gives_way_to_one_that_needs_its_next_batch() {
        let mut scheduler = scheduler(25);
        want(&mut scheduler, FIRST, 0, false);
        let ticket = poll(&mut scheduler).0[0];
        scheduler.handle_made(ticket, (), 10);
        want(&mut scheduler, SECOND, 7, true);
        let started = poll(&mut scheduler).0;
        assert_eq!((started.len(), started[0].reader, scheduler.used()), (1, SECOND, 20));
    }

    #[test]
    fn batches_far_over_their_estimate_are_evicted_except_the_first() {
        let mut scheduler = scheduler(1000);
        for id in 0..4 {
            want(&mut scheduler, FIRST, id, false);
        }
        let started = poll(&mut scheduler).0;
        assert_eq!(started.len(), 4);
        for ticket in started {
            scheduler.handle_made(ticket, (), 600);
        }
        assert_eq!((poll(&mut scheduler).0, scheduler.used()), (vec![], 600));
        want(&mut scheduler, FIRST, 0, true);
        assert_eq!(poll(&mut scheduler).1, [0]);
    }
}
