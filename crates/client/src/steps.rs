//! One rank's coming steps: which are wanted, which have arrived, and which the loop has received.
//!
//! The queue runs on into the next epoch, so that the boundary causes no wait.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use forebay_plan::{Cursor, Result, Schedule, Span};

use crate::prefetch::{MAX_DEPTH, Prefetch};

/// How far past the oldest missing step a batch may be taken out of order.
const MAX_DISTANCE: usize = 64;
/// One batch travels while the trainer has a second and a third waits.
const INITIAL_DEPTH: usize = 3;

enum Arrival<B> {
    Pending,
    Arrived(Result<B>),
    Received,
}

struct Step<B> {
    span: Span,
    after: Cursor,
    arrival: Arrival<B>,
}

/// A rank's queue of steps. Each has an id, and ids are never reused. `B` is a batch.
pub struct Steps<B> {
    schedule: Schedule,
    ordered: bool,
    prefetch: Prefetch,
    /// Every step before this has been received.
    cursor: Cursor,
    queue: VecDeque<Step<B>>,
    first_id: u64,
    buffered: usize,
    /// Nothing is fetched until the first batch is asked for.
    started: bool,
    waiting_since: Option<Instant>,
    waited: Duration,
    records: u64,
}

impl<B> Steps<B> {
    /// A queue at the start of epoch 0. Unless `ordered`, any batch that has arrived can be taken.
    pub fn new(schedule: Schedule, ordered: bool, prefetch: Option<usize>) -> Self {
        Self {
            schedule,
            ordered,
            prefetch: Prefetch::new(prefetch, if ordered { INITIAL_DEPTH } else { MAX_DEPTH }),
            cursor: Cursor::default(),
            queue: VecDeque::new(),
            first_id: 0,
            buffered: 0,
            started: false,
            waiting_since: None,
            waited: Duration::ZERO,
            records: 0,
        }
    }

    /// The schedule that it follows.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Every step before this has been received.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// The steps received out of order, counted from the cursor.
    pub fn received(&self) -> Vec<u64> {
        let near = (0..).zip(&self.queue).take(MAX_DISTANCE);
        near.filter(|(_, step)| matches!(step.arrival, Arrival::Received))
            .map(|(place, _)| place)
            .collect()
    }

    /// Whether every step of the cursor's epoch has been received.
    pub fn is_epoch_done(&self) -> bool {
        self.schedule.next(self.cursor).is_none()
    }

    /// How many batches may wait.
    pub fn depth(&self) -> usize {
        self.prefetch.depth()
    }

    /// How many batches wait.
    pub fn buffered(&self) -> usize {
        self.buffered
    }

    /// The positions received, and the time spent waiting for them.
    pub fn totals(&self, now: Instant) -> (u64, Duration) {
        (self.records, self.waited + self.waiting_since.map_or(Duration::ZERO, |since| now - since))
    }

    /// Moves to `cursor`, leaving out the steps `received` from there.
    pub fn seek(&mut self, cursor: Cursor, received: &[u64]) {
        let follows =
            self.is_epoch_done() && cursor == Cursor::start_of(self.cursor.epoch.wrapping_add(1));
        let failed = self.queue.iter().any(|step| matches!(step.arrival, Arrival::Arrived(Err(_))));
        let unchanged =
            (follows || cursor == self.cursor) && received == self.received() && !failed;
        self.cursor = cursor;
        self.waiting_since = None;
        if unchanged {
            return;
        }
        self.first_id += self.queue.len() as u64;
        self.queue.clear();
        self.buffered = 0;
        for &place in received.iter().filter(|&&place| place < MAX_DISTANCE as u64) {
            self.extend(place as usize + 1);
            if let Some(step) =
                self.queue.get_mut(place as usize).filter(|step| step.span.epoch == cursor.epoch)
            {
                step.arrival = Arrival::Received;
            }
        }
        self.pass_received();
    }

    /// The next batch of the cursor's epoch, if it has arrived. An error stays until a seek.
    pub fn take(&mut self, now: Instant) -> Option<Result<(Span, B)>> {
        self.started = true;
        let reach = self.queue.iter().take(if self.ordered { 1 } else { MAX_DISTANCE });
        let mut reach = reach.take_while(|step| step.span.epoch == self.cursor.epoch);
        let Some(place) = reach.position(|step| matches!(step.arrival, Arrival::Arrived(_))) else {
            if self.waiting_since.is_none() {
                self.waiting_since = Some(now);
                self.prefetch.handle_wait();
            }
            return None;
        };
        self.waited = self.totals(now).1;
        self.waiting_since = None;
        let step = &mut self.queue[place];
        if let Arrival::Arrived(Err(error)) = &step.arrival {
            return Some(Err(error.clone()));
        }
        let Arrival::Arrived(batch) = std::mem::replace(&mut step.arrival, Arrival::Received)
        else {
            return None;
        };
        let span = step.span;
        self.buffered -= 1;
        self.records += span.len();
        self.pass_received();
        Some(batch.map(|batch| (span, batch)))
    }

    /// Stores a batch of `bytes` bytes, unless it is a duplicate or no longer wanted.
    pub(crate) fn arrive(&mut self, id: u64, batch: Result<B>, bytes: usize) {
        if self.pending(id).is_some() {
            self.queue[(id - self.first_id) as usize].arrival = Arrival::Arrived(batch);
            self.buffered += 1;
            self.prefetch.handle_arrival(bytes, self.buffered);
        }
    }

    /// A step's positions, if its batch is still to come.
    pub(crate) fn pending(&self, id: u64) -> Option<Span> {
        let step = self.queue.get(id.checked_sub(self.first_id)? as usize)?;
        matches!(step.arrival, Arrival::Pending).then_some(step.span)
    }

    /// The ids that may arrive now: those of the next `depth` steps not yet received.
    pub(crate) fn credited(&mut self, depth: usize) -> Range<u64> {
        let (mut end, mut left) = (0, if self.started { depth } else { 0 });
        while left > 0 && end < MAX_DISTANCE.max(depth) {
            self.extend(end + 1);
            let Some(step) = self.queue.get(end) else { break };
            left -= usize::from(!matches!(step.arrival, Arrival::Received));
            end += 1;
        }
        self.first_id..self.first_id + end as u64
    }

    /// The ids of all queued steps, once there are `lookahead` of them past the id `credit_end`.
    pub(crate) fn wanted(&mut self, credit_end: u64, lookahead: usize) -> Range<u64> {
        if self.started {
            self.extend((credit_end - self.first_id) as usize + lookahead);
        }
        self.first_id..self.first_id + self.queue.len() as u64
    }

    /// The steps after the queued ones.
    pub(crate) fn beyond(&self) -> impl Iterator<Item = (Span, Cursor)> {
        let next = |cursor: Cursor| {
            let next_epoch = || self.schedule.next(Cursor::start_of(cursor.epoch.checked_add(1)?));
            self.schedule.next(cursor).or_else(next_epoch)
        };
        let last = self.queue.back().map_or(self.cursor, |step| step.after);
        std::iter::successors(next(last), move |&(_, after)| next(after))
    }

    /// Whether most of the batches that may wait have yet to arrive.
    pub(crate) fn is_starved(&self) -> bool {
        self.buffered * 2 < self.depth()
    }

    pub(crate) fn set_schedule(&mut self, schedule: Schedule) {
        self.schedule = schedule;
    }

    pub(crate) fn is_depth_fixed(&self) -> bool {
        self.prefetch.is_fixed()
    }

    fn extend(&mut self, len: usize) {
        while self.queue.len() < len {
            let Some((span, after)) = self.beyond().next() else { return };
            self.queue.push_back(Step { span, after, arrival: Arrival::Pending });
        }
    }

    fn pass_received(&mut self) {
        while let Some(step) =
            self.queue.pop_front_if(|step| matches!(step.arrival, Arrival::Received))
        {
            self.cursor = step.after;
            self.first_id += 1;
        }
    }
}
