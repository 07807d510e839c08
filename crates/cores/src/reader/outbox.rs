//! The actions that a reader's core asks of its driver.

use std::collections::VecDeque;

use forebay_plan::Span;
use forebay_proto::v1::{fetch_request, read_request};

/// Tells one call from all others, so that events on an abandoned one can be ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// What the core wants done.
#[derive(Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "actions are drained at once, and a box costs each report"
)]
pub enum Action {
    /// Start a `Read` call to the dispatcher.
    CallDispatcher(CallId),
    /// Start a `Fetch` call to the worker at this address.
    CallWorker(CallId, String),
    /// Send a request on a `Read` call.
    SendToDispatcher(CallId, read_request::Kind),
    /// Send a request on a `Fetch` call.
    SendToWorker(CallId, fetch_request::Kind),
    /// End a call of either kind.
    HangUp(CallId),
    /// Make the batch of the step with this id on the trainer's own threads.
    MakeLocally(u64, Span),
    /// Stop making it.
    CancelLocally(u64),
}

/// The actions that the driver has yet to take.
#[derive(Default)]
pub(super) struct Outbox {
    actions: VecDeque<Action>,
    last_call_id: u64,
}

impl Outbox {
    pub fn new_call_id(&mut self) -> CallId {
        self.last_call_id += 1;
        CallId(self.last_call_id)
    }

    /// Queues an action. Consecutive wants for one worker are merged into one message.
    pub fn push(&mut self, action: Action) {
        use fetch_request::Kind::Wants;
        match (self.actions.back_mut(), action) {
            (
                Some(Action::SendToWorker(last_call, Wants(queued))),
                Action::SendToWorker(call, Wants(added)),
            ) if *last_call == call => queued.wants.extend(added.wants),
            (_, action) => self.actions.push_back(action),
        }
    }

    pub fn pop(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
