//! Feeds a loader from a service.
//!
//! [`Core`] makes every decision, and has no sockets or clock. The driver carries out its actions.

mod core;
mod driver;
mod failures;
mod peers;
mod session;

use forebay_proto::v1::{fetch_request, read_request};

pub use self::core::Core;
pub(crate) use driver::Remote;

/// Tells one call from all others, so that news of an abandoned one is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

/// What the core wants done.
#[derive(Debug)]
pub enum Action {
    /// Start a `Read` call to the dispatcher.
    CallDispatcher(CallId),
    /// Start a `Fetch` call to the worker at this address.
    CallWorker(CallId, String),
    /// Send a request on a `Read` call.
    TellDispatcher(CallId, read_request::Kind),
    /// Send a request on a `Fetch` call.
    TellWorker(CallId, fetch_request::Kind),
    /// End a call of either kind.
    HangUp(CallId),
}

/// The actions not yet taken.
#[derive(Default)]
struct Outbox {
    actions: std::collections::VecDeque<Action>,
    calls: u64,
}

impl Outbox {
    fn new_call(&mut self) -> CallId {
        self.calls += 1;
        CallId(self.calls)
    }

    /// Wants that follow one another to a worker share a message.
    fn push(&mut self, action: Action) {
        use fetch_request::Kind::Wants;
        match (self.actions.back_mut(), action) {
            (Some(Action::TellWorker(last, Wants(all))), Action::TellWorker(call, Wants(more)))
                if *last == call =>
            {
                all.wants.extend(more.wants);
            }
            (_, action) => self.actions.push_back(action),
        }
    }
}
