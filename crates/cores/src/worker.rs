//! The worker's decisions: which batch to make, evict or send next. It has no sockets or clock.
//!
//! A reader's next batch goes first, then other batches with credit, then work ahead of credit.
//! Anything unsent can be evicted and made again, so no reader can hold up another by stalling.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Next,
    Credited,
    Ahead,
}

enum Stage<B> {
    Waiting,
    Making(Ticket),
    Ready(B),
}

struct Want<B> {
    span: Span,
    credit: bool,
    stage: Stage<B>,
    /// What it counts against the budget.
    bytes: u64,
}

struct Reader<B> {
    job: JobId,
    wants: BTreeMap<u64, Want<B>>,
    /// The ids of the wants that are waiting and that are ready, those with credit first.
    waiting: BTreeSet<(Reverse<bool>, u64)>,
    ready: BTreeSet<(Reverse<bool>, u64)>,
    /// The size of the batch on its way. There is one at a time, so that the rest stay evictable.
    sending: Option<u64>,
    /// What its wants count against the budget.
    bytes: u64,
    /// The attempt that was last started for it.
    served: u64,
}

struct JobState {
    profile: Profile,
    readers: usize,
    making: usize,
    /// The size of a record as sent. Until that is known, one batch is made at a time.
    row_bytes: Option<u64>,
}

/// A worker's readers and the batches that they want.
pub struct Scheduler<B> {
    threads: usize,
    budget: u64,
    used: u64,
    attempts: u64,
    readers: BTreeMap<ReaderId, Reader<B>>,
    jobs: BTreeMap<JobId, JobState>,
    actions: VecDeque<Action<B>>,
}

impl<B> Scheduler<B> {
    /// A scheduler that keeps `threads` threads busy, with `budget` bytes for batches.
    pub fn new(threads: usize, budget: u64) -> Self {
        let (readers, jobs, actions) = Default::default();
        Self { threads, budget, used: 0, attempts: 0, readers, jobs, actions }
    }

    /// The bytes of the batches being made, waiting and being sent.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// A reader has called about a job.
    pub fn handle_hello(&mut self, reader: ReaderId, job: JobId, profile: Profile) {
        let state =
            JobState { profile, readers: 0, making: 0, row_bytes: profile.output_row_bytes };
        self.jobs.entry(job.clone()).or_insert(state).readers += 1;
        let (wants, waiting, ready) = Default::default();
        self.readers.insert(
            reader,
            Reader { job, wants, waiting, ready, sending: None, bytes: 0, served: 0 },
        );
    }

    /// A reader wants a batch, or grants credit for one that it already wants.
    pub fn handle_want(
        &mut self,
        reader: ReaderId,
        id: u64,
        span: Span,
        credit: bool,
    ) -> Result<()> {
        let Some(state) = self.readers.get_mut(&reader) else { return Ok(()) };
        if span.len() > self.jobs[&state.job].profile.batch_size {
            return Err(Error::pipeline("a want is longer than the pipeline's batch size"));
        }
        if let Some(want) = state.wants.get_mut(&id) {
            want.credit |= credit;
            for ids in [&mut state.waiting, &mut state.ready] {
                if credit && ids.remove(&(Reverse(false), id)) {
                    ids.insert((Reverse(true), id));
                }
            }
        } else if state.wants.len() < MAX_WANTS {
            state.wants.insert(id, Want { span, credit, stage: Stage::Waiting, bytes: 0 });
            state.waiting.insert((Reverse(credit), id));
        } else {
            return Err(Error::pipeline(format!(
                "a reader may want {MAX_WANTS} batches at a time"
            )));
        }
        self.send_next(reader);
        Ok(())
    }

    /// A reader no longer wants a batch.
    pub fn handle_revoke(&mut self, reader: ReaderId, id: u64) {
        if let Stage::Making(ticket) = self.remove(reader, id) {
            self.actions.push_back(Action::Cancel(ticket));
        }
    }

    /// A batch of `bytes` bytes has been made. A failure is a batch of none.
    pub fn handle_made(&mut self, ticket: Ticket, batch: B, bytes: u64) {
        let Some(state) = self.readers.get(&ticket.reader) else { return };
        let Some(want) = state.wants.get(&ticket.id) else { return };
        if !matches!(want.stage, Stage::Making(current) if current == ticket) {
            return;
        }
        if let Some(job) =
            self.jobs.get_mut(&state.job).filter(|_| bytes > 0 && !want.span.is_empty())
        {
            // Rises at once and falls slowly, so that records of uneven size rarely overshoot.
            let seen = bytes / want.span.len();
            job.row_bytes = Some(seen.max((job.row_bytes.unwrap_or(0) * 7 + seen) / 8));
        }
        self.set_stage(ticket.reader, ticket.id, Stage::Ready(batch), bytes);
        self.send_next(ticket.reader);
    }

    /// The batch that was being sent to a reader has left.
    pub fn handle_sent(&mut self, reader: ReaderId) {
        self.used -=
            self.readers.get_mut(&reader).and_then(|state| state.sending.take()).unwrap_or(0);
        self.send_next(reader);
    }

    /// A reader's call has ended.
    pub fn handle_gone(&mut self, reader: ReaderId) {
        while let Some(&id) = self.readers.get(&reader).and_then(|state| state.wants.keys().next())
        {
            self.handle_revoke(reader, id);
        }
        self.handle_sent(reader);
        let Some(Reader { job, .. }) = self.readers.remove(&reader) else { return };
        self.jobs.entry(job).and_modify(|job| job.readers -= 1);
        self.jobs.retain(|_, job| job.readers > 0);
    }

    /// The next thing to do. After any event, call this until it returns `None`.
    pub fn poll_action(&mut self) -> Option<Action<B>> {
        self.actions.pop_front().or_else(|| self.admit())
    }

    fn send_next(&mut self, reader: ReaderId) {
        let Some(state) = self.readers.get(&reader).filter(|state| state.sending.is_none()) else {
            return;
        };
        let Some(&(Reverse(true), id)) = state.ready.first() else { return };
        let bytes = state.wants[&id].bytes;
        if let Stage::Ready(batch) = self.remove(reader, id) {
            self.used += bytes;
            self.readers.entry(reader).and_modify(|state| state.sending = Some(bytes));
            self.actions.push_back(Action::Send { reader, id, batch });
        }
    }

    /// Starts the most deserving batch, if there is or can be room for it.
    fn admit(&mut self) -> Option<Action<B>> {
        let candidates = self.readers.iter().filter_map(|(&reader, state)| {
            let (&(Reverse(credit), id), job) = (state.waiting.first()?, &self.jobs[&state.job]);
            let is_next = state.sending.is_none() && state.wants.keys().next() == Some(&id);
            let (urgency, factor) = match (credit, is_next) {
                // It may go past the usual limit, so that work ahead cannot delay a remake.
                (true, true) => (Urgency::Next, 2),
                (true, false) => (Urgency::Credited, 1),
                (false, _) => (Urgency::Ahead, 1),
            };
            let limit = job.row_bytes.map_or(1, |_| job.profile.concurrency(self.threads)) * factor;
            // Starved readers take turns. Otherwise the one that holds least goes first.
            let turn = if urgency == Urgency::Next { state.served } else { state.bytes };
            // While the link is what holds batches up, more would only go cold in memory.
            let queued = state.ready.iter().take(limit).take_while(|(credit, _)| credit.0).count();
            (job.making + queued < limit).then_some((
                urgency,
                job.making,
                turn,
                state.wants[&id].span,
                reader,
                id,
            ))
        });
        let (urgency, _, _, span, reader, id) = candidates.min()?;
        let JobState { profile, row_bytes, .. } = &self.jobs[&self.readers[&reader].job];
        let bytes = span.len() * profile.making_bytes(row_bytes.unwrap_or(profile.input_row_bytes));
        while self.used + bytes > self.budget {
            let idle = self.jobs.values().all(|job| job.making == 0);
            match self.victim(urgency, reader, bytes) {
                // Evicting is pointless if the batch still would not fit.
                Some((owner, id)) if urgency == Urgency::Next || bytes <= self.budget => {
                    self.set_stage(owner, id, Stage::Waiting, 0);
                }
                _ if urgency == Urgency::Next && idle => break,
                _ => return None,
            }
        }
        self.attempts += 1;
        self.readers.entry(reader).and_modify(|state| state.served = self.attempts);
        let ticket = Ticket { reader, id, attempt: self.attempts };
        self.set_stage(reader, id, Stage::Making(ticket), bytes);
        Some(Action::Make { ticket, span, urgent: urgency == Urgency::Next })
    }

    /// The ready batch to drop for one of `bytes` bytes: the last of the reader that holds most.
    fn victim(&self, urgency: Urgency, claimant: ReaderId, bytes: u64) -> Option<(ReaderId, u64)> {
        // Work ahead evicts only to even out shares, so two readers never undo each other's work.
        let fair = self.readers[&claimant].bytes + 2 * bytes;
        let victims = self.readers.iter().filter_map(|(&reader, state)| {
            let &(Reverse(credit), id) = state.ready.last()?;
            let allowed = match urgency {
                Urgency::Next => true,
                Urgency::Credited => !credit,
                Urgency::Ahead => !credit && state.bytes - state.wants[&id].bytes > fair,
            };
            allowed.then_some((!credit, state.bytes, reader, id))
        });
        victims.max().map(|(_, _, reader, id)| (reader, id))
    }

    fn remove(&mut self, reader: ReaderId, id: u64) -> Stage<B> {
        let stage = self.set_stage(reader, id, Stage::Waiting, 0);
        if let Some(state) = self.readers.get_mut(&reader)
            && let Some(want) = state.wants.remove(&id)
        {
            state.waiting.remove(&(Reverse(want.credit), id));
        }
        stage
    }

    /// Moves a want to a stage and returns its last. All the counting is done here.
    fn set_stage(&mut self, reader: ReaderId, id: u64, stage: Stage<B>, bytes: u64) -> Stage<B> {
        let Some(state) = self.readers.get_mut(&reader) else { return Stage::Waiting };
        let (Some(want), Some(job)) = (state.wants.get_mut(&id), self.jobs.get_mut(&state.job))
        else {
            return Stage::Waiting;
        };
        let key = (Reverse(want.credit), id);
        match want.stage {
            Stage::Waiting => drop(state.waiting.remove(&key)),
            Stage::Making(_) => job.making -= 1,
            Stage::Ready(_) => drop(state.ready.remove(&key)),
        }
        match stage {
            Stage::Waiting => drop(state.waiting.insert(key)),
            Stage::Making(_) => job.making += 1,
            Stage::Ready(_) => drop(state.ready.insert(key)),
        }
        self.used = self.used - want.bytes + bytes;
        state.bytes = state.bytes - want.bytes + bytes;
        want.bytes = bytes;
        std::mem::replace(&mut want.stage, stage)
    }
}
