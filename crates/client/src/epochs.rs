//! Decides which epoch comes next, and owns the position that a checkpoint saves.
//!
//! # How to drive it
//!
//! 1. [`EpochTracker::begin`] starts an iteration: one loop over the loader. Fetch batches from
//!    [`EpochTracker::position`] on, as after every other call that picks a position.
//! 2. Get a [`Ticket`] for each batch, error or end of the epoch that is taken from the feed. That
//!    is a *peek*. It does not move the position, so a caller may read as far ahead as it likes.
//! 3. [`EpochTracker::commit`] each ticket, in order, when the training loop receives its item.
//!    A ticket that is dropped leaves no trace, so read-ahead never has to be undone.
//!
//! # Rules
//!
//! A position is *pinned* if the next iteration has to start exactly there. A new loader, `begin`,
//! `set_epoch`, a loaded state, the end of an epoch and an `Unavailable` error pin it. Committing a
//! batch or any other error unpins it.
//!
//! | the position is | the next iteration reads |
//! | --- | --- |
//! | pinned | from that position |
//! | after an epoch's last batch | the next epoch |
//! | anywhere else | the same epoch from its start, with a warning the second time |
//!
//! `set_epoch` moves to the start of an epoch, unless the position is pinned within that epoch.
//!
//! One iteration is current at a time. `begin`, `set_epoch` and `load` end it, and the tickets of
//! an ended iteration are ignored.

use forebay_plan::{Cursor, ErrorKind, Schedule};

/// A rank's position in its data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// Every step before this has been received.
    pub cursor: Cursor,
    /// The later steps that were received out of order, counted from the cursor.
    pub received: Vec<u64>,
}

impl Position {
    pub fn start_of(epoch: u64) -> Self {
        Self { cursor: Cursor::start_of(epoch), received: Vec::new() }
    }

    pub fn is_epoch_start(&self) -> bool {
        self.cursor.position == 0 && self.received.is_empty()
    }
}

/// What a peek found.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Batch { after: Position },
    Error(ErrorKind),
    EndOfEpoch,
}

/// Stands for an item that was peeked at, until the training loop receives it.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Ticket {
    iteration: u64,
    outcome: Outcome,
}

pub(crate) struct EpochTracker {
    schedule: Schedule,
    /// The position after the committed batches.
    position: Position,
    is_pinned: bool,
    /// How often an epoch was started over since one was last finished.
    restarts: u32,
    iteration: Iteration,
}

#[derive(Default)]
struct Iteration {
    number: u64,
    /// Whether it has asked for a batch.
    has_asked: bool,
    committed_batches: u64,
    /// Where it began, if it may turn out to be a probe.
    probe_start: Option<Position>,
}

impl EpochTracker {
    pub fn new(schedule: Schedule) -> Self {
        Self {
            schedule,
            position: Position::default(),
            is_pinned: true,
            restarts: 0,
            iteration: Iteration::default(),
        }
    }

    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    pub fn epoch(&self) -> u64 {
        self.position.cursor.epoch
    }

    /// The batches left in this epoch, or `None` if it has no end.
    pub fn remaining(&self) -> Option<u64> {
        let from_cursor = self.schedule.remaining(self.position.cursor.position)?;
        Some(from_cursor - self.position.received.len() as u64)
    }

    pub fn is_current(&self, iteration: u64) -> bool {
        self.iteration.number == iteration
    }

    /// Starts an iteration, and returns its number.
    pub fn begin(&mut self) -> u64 {
        if !self.is_pinned {
            if self.is_epoch_done() {
                self.finish_epoch();
            } else {
                self.restart_epoch();
            }
        }
        self.end_iteration();
        self.iteration.number
    }

    /// [`Self::begin`] for Keras, which has two rules of its own.
    ///
    /// It builds a model from one batch and then starts over. The adapter only peeks for a probe
    /// that it recognises, but one that comes through `tf.data` looks like a step of training. So
    /// an iteration that follows a one-batch iteration starts where that one did.
    ///
    /// Keras also counts an epoch as done at its last batch, so it never gets an empty remainder.
    pub fn begin_for_keras(&mut self) -> u64 {
        let was_probe = self.iteration.committed_batches == 1 && self.schedule.len() != Some(1);
        if was_probe && let Some(start) = self.iteration.probe_start.take() {
            self.pin(start);
        }
        let number = self.begin();
        if self.is_epoch_done() {
            self.pin(Position::start_of(self.epoch().wrapping_add(1)));
        }
        self.iteration.probe_start = Some(self.position.clone());
        number
    }

    pub fn set_epoch(&mut self, epoch: u64) {
        self.move_to_epoch(epoch);
        self.end_iteration();
    }

    /// [`Self::set_epoch`] for Lightning, which names the epoch after it has begun to iterate: an
    /// iteration that has not asked for a batch goes on, in the new epoch.
    ///
    /// Returns false if nothing changes, so that what has been read ahead is still wanted.
    pub fn announce_epoch(&mut self, epoch: u64) -> bool {
        // Lightning has already peeked at a batch of a loader that has no length.
        if self.schedule.len().is_none() && self.epoch() == epoch {
            return false;
        }
        self.move_to_epoch(epoch);
        if self.iteration.has_asked {
            self.end_iteration();
        }
        true
    }

    /// Moves to a saved position.
    pub fn load(&mut self, position: Position) {
        self.pin(position);
        self.end_iteration();
    }

    /// The iteration asks for a batch, which may not be ready.
    pub fn handle_ask(&mut self) {
        self.iteration.has_asked = true;
    }

    pub fn ticket(&self, outcome: Outcome) -> Ticket {
        Ticket { iteration: self.iteration.number, outcome }
    }

    /// The training loop has received the ticket's item.
    pub fn commit(&mut self, ticket: Ticket) {
        if !self.is_current(ticket.iteration) {
            return;
        }
        match ticket.outcome {
            Outcome::Batch { after } => {
                debug_assert!(after.cursor >= self.position.cursor, "tickets commit in order");
                self.position = after;
                self.is_pinned = false;
                self.iteration.committed_batches += 1;
            }
            Outcome::Error(kind) => self.is_pinned = kind == ErrorKind::Unavailable,
            Outcome::EndOfEpoch => {
                self.finish_epoch();
                self.iteration.probe_start = None;
            }
        }
    }

    fn is_epoch_done(&self) -> bool {
        self.schedule.next(self.position.cursor).is_none()
    }

    fn finish_epoch(&mut self) {
        self.restarts = 0;
        self.pin(Position::start_of(self.epoch().wrapping_add(1)));
    }

    fn restart_epoch(&mut self) {
        self.restarts = self.restarts.saturating_add(1);
        if self.restarts == 2 {
            tracing::warn!(
                "epoch {} is being read from its start again, because the loop over it was left \
                 early, so the same batches repeat; call set_epoch, or keep one iterator",
                self.epoch()
            );
        }
        self.pin(Position::start_of(self.epoch()));
    }

    fn move_to_epoch(&mut self, epoch: u64) {
        if !(self.is_pinned && self.epoch() == epoch) {
            self.pin(Position::start_of(epoch));
        }
    }

    fn pin(&mut self, position: Position) {
        self.position = position;
        self.is_pinned = true;
    }

    fn end_iteration(&mut self) {
        self.iteration = Iteration { number: self.iteration.number + 1, ..Iteration::default() };
    }
}

#[cfg(test)]
mod tests {
    use forebay_plan::Layout;

    use super::*;
    use crate::{Pipeline, sources::read_files};

    fn tracker_of(pipeline: Pipeline, records: u64) -> EpochTracker {
        let layout = Layout::new(0, 1).unwrap();
        EpochTracker::new(Schedule::new(pipeline.plan().unwrap().sequence(), records, layout))
    }

    /// Its epochs have `steps` batches of one record.
    fn tracker(steps: u64) -> EpochTracker {
        tracker_of(read_files(["a"]), steps)
    }

    fn at(epoch: u64, position: u64) -> Position {
        Position { cursor: Cursor { epoch, position }, received: Vec::new() }
    }

    fn peek(tracker: &mut EpochTracker, count: u64) -> Vec<Ticket> {
        tracker.handle_ask();
        let Cursor { epoch, position } = tracker.position().cursor;
        let ticket = |step| tracker.ticket(Outcome::Batch { after: at(epoch, position + step) });
        (1..=count).map(ticket).collect()
    }

    fn receive(tracker: &mut EpochTracker, count: u64) {
        for ticket in peek(tracker, count) {
            tracker.commit(ticket);
        }
    }

    #[test]
    fn the_next_iteration_depends_on_how_the_last_one_ended() {
        for (batches, ending, expected) in [
            (0, None, at(0, 1)),
            (1, None, at(0, 0)),
            (3, None, at(1, 0)),
            (3, Some(Outcome::EndOfEpoch), at(1, 0)),
            (1, Some(Outcome::Error(ErrorKind::Unavailable)), at(0, 2)),
            (0, Some(Outcome::Error(ErrorKind::Data)), at(0, 0)),
        ] {
            let mut tracker = tracker(4);
            tracker.load(at(0, 1));
            tracker.begin();
            receive(&mut tracker, batches);
            if let Some(outcome) = ending.clone() {
                tracker.commit(tracker.ticket(outcome));
            }
            tracker.begin();
            assert_eq!(tracker.position(), &expected, "{batches} batches, then {ending:?}");
        }
    }

    #[test]
    fn only_commits_move_the_position() {
        let mut tracker = tracker(4);
        tracker.begin();
        let tickets = peek(&mut tracker, 4);
        assert_eq!(tracker.remaining(), Some(4));
        tracker.commit(tickets[0].clone());
        assert_eq!((tracker.position(), tracker.remaining()), (&at(0, 1), Some(3)));
        // The last batch was peeked at but not received, so the epoch is not finished.
        tracker.begin();
        assert_eq!(tracker.position(), &at(0, 0));
        tracker.commit(tickets[1].clone());
        assert_eq!(tracker.position(), &at(0, 0), "the ticket's iteration has ended");
    }

    #[test]
    fn set_epoch_keeps_only_a_pinned_position_in_that_epoch() {
        let mut tracker = tracker(4);
        tracker.load(at(2, 1));
        tracker.set_epoch(2);
        assert_eq!(tracker.position(), &at(2, 1));
        let iteration = tracker.begin();
        receive(&mut tracker, 1);
        tracker.set_epoch(2);
        assert_eq!(tracker.position(), &at(2, 0));
        assert!(!tracker.is_current(iteration));
        tracker.load(at(2, 1));
        tracker.set_epoch(3);
        assert_eq!(tracker.position(), &at(3, 0));
    }

    #[test]
    fn an_announced_epoch_ends_only_an_iteration_that_has_asked() {
        let mut tracker = tracker(4);
        let iteration = tracker.begin();
        assert!(tracker.announce_epoch(3));
        assert!(tracker.is_current(iteration));
        tracker.handle_ask();
        assert!(tracker.announce_epoch(5));
        assert!(!tracker.is_current(iteration));
        assert_eq!(tracker.position(), &at(5, 0));
    }

    #[test]
    fn an_endless_epoch_goes_on_when_it_is_announced_again() {
        let mut tracker = tracker_of(read_files(["a"]).repeat(None), 4);
        let iteration = tracker.begin();
        receive(&mut tracker, 2);
        assert!(!tracker.announce_epoch(0));
        assert!(tracker.is_current(iteration));
        assert_eq!(tracker.position(), &at(0, 2));
    }

    #[test]
    fn a_keras_probe_loses_no_position() {
        for (steps, loaded, batches, expected) in [
            (4, at(1, 2), 1, at(1, 2)),
            (4, at(1, 3), 1, at(1, 3)),
            (4, at(1, 2), 2, at(2, 0)),
            (4, at(1, 4), 1, at(2, 0)),
            (1, at(1, 0), 1, at(2, 0)),
        ] {
            let mut tracker = tracker(steps);
            tracker.load(loaded.clone());
            tracker.begin_for_keras();
            receive(&mut tracker, batches);
            tracker.begin_for_keras();
            assert_eq!(tracker.position(), &expected, "{batches} of {steps} from {loaded:?}");
            assert_eq!(tracker.restarts, 0);
        }
    }
}
