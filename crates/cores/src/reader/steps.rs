//! One rank's coming steps: which are wanted, which have arrived, and which the loop has taken.
//!
//! The queue runs on into the next epoch, so that the boundary causes no wait.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use forebay_plan::{Cursor, Result, Schedule, Span};

use super::prefetch::{MAX_DEPTH, Prefetch};

/// How far past the oldest step that has not been taken a batch may be taken out of order.
const MAX_DISTANCE: usize = 64;
/// One batch travels while the trainer has a second and a third waits.
const INITIAL_DEPTH: usize = 3;
/// Until the loop begins the next epoch, the queue reaches this share of the way into it, or this
/// many steps.
const NEXT_EPOCH_SHARE: u64 = 5;
const MIN_NEXT_EPOCH_STEPS: u64 = 16;

enum StepBatch<B> {
    /// It has yet to arrive.
    Pending,
    /// It waits for the training loop.
    Buffered(Result<B>),
    /// The training loop has had it. Such a step stays queued only behind one that is not taken.
    Taken,
}

struct Step<B> {
    span: Span,
    /// The cursor once this step and all before it are taken.
    cursor_after: Cursor,
    batch: StepBatch<B>,
}

impl<B> Step<B> {
    fn is_taken(&self) -> bool {
        matches!(self.batch, StepBatch::Taken)
    }

    fn is_buffered(&self) -> bool {
        matches!(self.batch, StepBatch::Buffered(_))
    }

    fn has_failed(&self) -> bool {
        matches!(self.batch, StepBatch::Buffered(Err(_)))
    }
}

/// A rank's queue of steps. `B` is a batch.
///
/// The training loop calls [`take`](Self::take) and [`seek`](Self::seek). Whatever makes the
/// batches calls [`credited`](Self::credited) and [`pending`](Self::pending) to learn which are
/// needed, and [`arrive`](Self::arrive) to hand them over.
///
/// Steps have consecutive ids, which are never reused. So a batch that was asked for before a seek
/// cannot be mistaken for a later one.
pub struct Steps<B> {
    schedule: Schedule,
    is_ordered: bool,
    prefetch: Prefetch,
    /// Every step before this has been taken.
    cursor: Cursor,
    /// The steps from the cursor on.
    queue: VecDeque<Step<B>>,
    /// The id of the first step in the queue.
    first_id: u64,
    /// How many steps in the queue are buffered.
    buffered: usize,
    /// Nothing is fetched until the first batch is asked for.
    is_started: bool,
    /// Whether the cursor has moved on to an epoch of which the loop has yet to ask for a batch.
    is_between_epochs: bool,
    waiting_since: Option<Instant>,
    /// The time in waits that have ended.
    waited: Duration,
    records_taken: u64,
}

impl<B> Steps<B> {
    /// A queue at the start of epoch 0. Unless `is_ordered`, any batch that has arrived can be taken.
    pub fn new(schedule: Schedule, is_ordered: bool, prefetch: Option<usize>) -> Self {
        let initial_depth = if is_ordered { INITIAL_DEPTH } else { MAX_DEPTH };
        Self {
            schedule,
            is_ordered,
            prefetch: Prefetch::new(prefetch, initial_depth),
            cursor: Cursor::default(),
            queue: VecDeque::new(),
            first_id: 0,
            buffered: 0,
            is_started: false,
            is_between_epochs: false,
            waiting_since: None,
            waited: Duration::ZERO,
            records_taken: 0,
        }
    }

    /// The schedule that it follows.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// Replaces the schedule, once the job is open and its length is known.
    pub fn set_schedule(&mut self, schedule: Schedule) {
        self.schedule = schedule;
    }

    /// Every step before this has been taken.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// The steps that the loop has taken out of order, counted from the cursor.
    pub fn received(&self) -> Vec<u64> {
        let mut offsets = Vec::new();
        for (offset, step) in self.queue.iter().take(MAX_DISTANCE).enumerate() {
            if step.is_taken() {
                offsets.push(offset as u64);
            }
        }
        offsets
    }

    /// Whether every step of the cursor's epoch has been taken.
    pub fn is_epoch_done(&self) -> bool {
        self.schedule.next(self.cursor).is_none()
    }

    /// How many batches may wait.
    pub fn depth(&self) -> usize {
        self.prefetch.depth()
    }

    /// Whether the user chose the depth. Otherwise it tunes itself.
    pub fn is_depth_fixed(&self) -> bool {
        self.prefetch.is_fixed()
    }

    /// How many batches wait.
    pub fn buffered(&self) -> usize {
        self.buffered
    }

    /// The positions taken, and the time spent waiting for them.
    pub fn totals(&self, now: Instant) -> (u64, Duration) {
        let present_wait = self.waiting_since.map_or(Duration::ZERO, |since| now - since);
        (self.records_taken, self.waited + present_wait)
    }

    /// Moves to `cursor`, leaving out the steps [`received`](Self::received) from there. What has
    /// been fetched is kept if the queue starts there already, and holds no error.
    pub fn seek(&mut self, cursor: Cursor, received: &[u64]) {
        let next_epoch = Cursor::start_of(self.cursor.epoch.wrapping_add(1));
        let moves_on = cursor == next_epoch && self.is_epoch_done();
        let queue_starts_there = cursor == self.cursor || moves_on;
        let stays_between = cursor == self.cursor && self.is_between_epochs;
        self.is_between_epochs = (moves_on || stays_between) && received.is_empty();
        let can_keep_queue = queue_starts_there
            && received == self.received()
            && !self.queue.iter().any(Step::has_failed);
        self.cursor = cursor;
        self.waiting_since = None;
        if can_keep_queue {
            return;
        }
        self.first_id += self.queue.len() as u64;
        self.queue.clear();
        self.buffered = 0;
        for &offset in received {
            if offset >= MAX_DISTANCE as u64 {
                continue;
            }
            self.extend_to(offset as usize + 1);
            if let Some(step) = self.queue.get_mut(offset as usize)
                && step.span.epoch == cursor.epoch
            {
                step.batch = StepBatch::Taken;
            }
        }
        self.move_cursor_past_taken_steps();
    }

    /// The next batch of the cursor's epoch, if it has arrived. An error stays until a seek.
    pub fn take(&mut self, now: Instant) -> Option<Result<(Span, B)>> {
        self.is_started = true;
        self.is_between_epochs = false;
        let Some(offset) = self.first_takeable_offset() else {
            if self.waiting_since.is_none() {
                self.waiting_since = Some(now);
                self.prefetch.handle_wait();
            }
            return None;
        };
        if let Some(since) = self.waiting_since.take() {
            self.waited += now - since;
        }
        let step = &mut self.queue[offset];
        if let StepBatch::Buffered(Err(error)) = &step.batch {
            return Some(Err(error.clone()));
        }
        let StepBatch::Buffered(Ok(batch)) = std::mem::replace(&mut step.batch, StepBatch::Taken)
        else {
            unreachable!("a takeable step is buffered");
        };
        let span = step.span;
        self.buffered -= 1;
        self.records_taken += span.len();
        self.move_cursor_past_taken_steps();
        Some(Ok((span, batch)))
    }

    /// Stores a batch of `bytes` bytes, unless it is a duplicate or no longer wanted.
    pub fn arrive(&mut self, id: u64, batch: Result<B>, bytes: usize) {
        if self.pending(id).is_some() {
            self.queue[(id - self.first_id) as usize].batch = StepBatch::Buffered(batch);
            self.buffered += 1;
            self.prefetch.handle_arrival(bytes, self.buffered);
        }
    }

    /// A step's positions, if its batch is still to come.
    pub fn pending(&self, id: u64) -> Option<Span> {
        let offset = id.checked_sub(self.first_id)?;
        let step = self.queue.get(offset as usize)?;
        matches!(step.batch, StepBatch::Pending).then_some(step.span)
    }

    /// The ids that may arrive now: the range that holds the next `depth` steps not yet taken.
    pub fn credited(&mut self, depth: usize) -> Range<u64> {
        let mut credits_left = if self.is_started { depth } else { 0 };
        let mut len = 0;
        while credits_left > 0 && len < MAX_DISTANCE.max(depth) {
            self.extend_to(len + 1);
            let Some(step) = self.queue.get(len) else { break };
            if !step.is_taken() {
                credits_left -= 1;
            }
            len += 1;
        }
        self.first_id..self.first_id + len as u64
    }

    /// As [`Self::credited`], but for small batches its end moves many steps at a time.
    pub(super) fn credited_in_lots(&mut self, depth: usize) -> Range<u64> {
        let Range { start, end } = self.credited(depth);
        // Otherwise the schedule has ended, and the last lot would never fill.
        let has_all_steps = end - start >= depth as u64;
        let lot = if has_all_steps { self.prefetch.credit_lot() as u64 } else { 1 };
        start..end / lot * lot
    }

    /// Queues `lookahead` steps past the id `credit_end`, and returns the ids of all queued steps.
    pub(super) fn wanted(&mut self, credit_end: u64, lookahead: usize) -> Range<u64> {
        if self.is_started {
            self.extend_to((credit_end - self.first_id) as usize + lookahead);
        }
        self.first_id..self.first_id + self.queue.len() as u64
    }

    /// The steps after the queued ones, each with the cursor after it.
    pub(super) fn beyond(&self) -> impl Iterator<Item = (Span, Cursor)> {
        let queue_end = self.queue.back().map_or(self.cursor, |step| step.cursor_after);
        std::iter::successors(self.step_after(queue_end), |&(_, cursor)| self.step_after(cursor))
    }

    /// How long the loop has waited, if the step with this id is its next.
    pub(super) fn wait_for(&self, now: Instant, id: u64) -> Option<Duration> {
        self.waiting_since.filter(|_| id == self.first_id).map(|since| now - since)
    }

    pub(super) fn first_id(&self) -> u64 {
        self.first_id
    }

    /// Whether most of the batches that may wait have yet to arrive.
    pub(super) fn is_starved(&self) -> bool {
        self.buffered * 2 < self.depth()
    }

    /// The step after `cursor`, which at the end of an epoch is the first of the next.
    fn step_after(&self, cursor: Cursor) -> Option<(Span, Cursor)> {
        if let Some(step) = self.schedule.next(cursor) {
            return Some(step);
        }
        let next_epoch = cursor.epoch.checked_add(1)?;
        self.schedule.next(Cursor::start_of(next_epoch))
    }

    fn first_takeable_offset(&self) -> Option<usize> {
        let reach = if self.is_ordered { 1 } else { MAX_DISTANCE };
        let within_reach = self.queue.iter().take(reach);
        let mut in_epoch = within_reach.take_while(|step| step.span.epoch == self.cursor.epoch);
        in_epoch.position(Step::is_buffered)
    }

    /// Queues steps until there are `len`, or the schedule has no more that may be fetched yet.
    fn extend_to(&mut self, len: usize) {
        while self.queue.len() < len {
            let Some((span, cursor_after)) = self.beyond().next() else { return };
            let is_begun = span.epoch == self.cursor.epoch && !self.is_between_epochs;
            if !is_begun && self.queue.len() as u64 >= self.most_queued() {
                return;
            }
            self.queue.push_back(Step { span, cursor_after, batch: StepBatch::Pending });
        }
    }

    /// The rest of this epoch, and as much of the next as is worth making though it may never come.
    fn most_queued(&self) -> u64 {
        let least = if self.is_depth_fixed() { self.depth() as u64 } else { 0 };
        let of_next = self.schedule.len().map_or(0, |len| len / NEXT_EPOCH_SHARE);
        let mut remaining = 0;
        if !self.is_between_epochs {
            remaining = self.schedule.remaining(self.cursor.position).unwrap_or(u64::MAX);
        }
        remaining.saturating_add(of_next.max(least).max(MIN_NEXT_EPOCH_STEPS))
    }

    fn move_cursor_past_taken_steps(&mut self) {
        while let Some(step) = self.queue.pop_front_if(|step| step.is_taken()) {
            self.cursor = step.cursor_after;
            self.first_id += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use forebay_plan::{Layout, Plan};

    use super::*;

    #[test]
    fn small_batches_get_credit_in_lots_unless_the_depth_is_fixed() {
        let plan = Plan::from_toml("source = { kind = 'read_files', paths = 'a' }").unwrap();
        let credit_ends = |prefetch, bytes| {
            let schedule = Schedule::new(plan.sequence(), 1000, Layout::new(0, 1).unwrap());
            let mut steps = Steps::<()>::new(schedule, true, prefetch);
            assert!(steps.take(Instant::now()).is_none());
            let mut ends = Vec::new();
            for id in 0..40 {
                let credited = steps.credited_in_lots(steps.depth());
                assert!(credited.start == id && credited.end <= id + steps.depth() as u64);
                ends.push(credited.end);
                steps.arrive(id, Ok(()), bytes);
                assert!(steps.take(Instant::now()).is_some());
            }
            ends.dedup();
            ends
        };
        assert_eq!(credit_ends(None, 100), [2, 64, 80, 96]);
        assert_eq!(credit_ends(None, 1 << 20).len(), 40);
        assert_eq!(credit_ends(Some(64), 100).len(), 40);
    }

    #[test]
    fn the_queue_reaches_only_a_fifth_into_an_epoch_that_has_not_begun() {
        let text = "source = { kind = 'read_files', paths = 'a' }";
        let plan = Plan::from_toml(text).unwrap();
        let schedule = Schedule::new(plan.sequence(), 200, Layout::new(0, 1).unwrap());
        let mut steps = Steps::<()>::new(schedule, true, None);
        steps.seek(Cursor { epoch: 0, position: 199 }, &[]);
        assert!(steps.take(Instant::now()).is_none());
        assert_eq!(steps.wanted(0, 1000), 0..41);

        steps.arrive(0, Ok(()), 1);
        assert!(steps.take(Instant::now()).is_some());
        steps.seek(Cursor::start_of(1), &[]);
        assert_eq!(steps.wanted(1, 1000), 1..41);
        assert!(steps.take(Instant::now()).is_none());
        assert_eq!(steps.wanted(1, 1000), 1..241);
    }
}
