//! Connections that behave like TCP: in order and without loss, but late, cut or reset.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use forebay_plan::{Draws, Error, Span, Unit};
use forebay_proto::v1::{self, fetch_request, fetch_response, read_request, read_response};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Dispatcher,
    Worker(usize),
    Reader(usize),
}

/// A batch is the numbers of its records.
pub type Batch = Vec<u64>;

#[derive(Debug)]
pub enum Message {
    Read(read_request::Kind),
    ReadReply(read_response::Kind),
    Register(v1::Register),
    Heartbeat(u64, v1::Heartbeat),
    Ack,
    Fetch(fetch_request::Kind),
    FetchReply(fetch_response::Kind),
    Batch(v1::BatchHeader, Batch),
    FindOwner(v1::FindOwnerRequest),
    Owner(v1::FindOwnerResponse),
    /// Asks an owner for the records at these positions.
    ReadRecords(Unit, Span),
    Unpacking,
    Records(Batch),
    /// The other end has closed.
    Closed(Error),
}

/// One end of a connection, with what is on its way there.
struct End {
    host: Host,
    peer: Host,
    inbox: VecDeque<(Instant, Message)>,
}

pub struct Network {
    pub now: Instant,
    /// From and to: nothing passes this way until it heals.
    pub cuts: BTreeSet<(Host, Host)>,
    pub most_delay: Duration,
    /// The two ends of a connection have the ids `2n` and `2n + 1`.
    ends: BTreeMap<u64, End>,
    connections: u64,
    draws: Draws,
}

impl Network {
    pub fn new(now: Instant, draws: Draws) -> Self {
        let (cuts, ends, most_delay) = Default::default();
        Self { now, cuts, most_delay, ends, connections: 0, draws }
    }

    /// The caller's end of a new connection.
    pub fn connect(&mut self, from: Host, to: Host) -> u64 {
        self.connections += 1;
        let end = self.connections * 2;
        self.ends.insert(end, End { host: from, peer: to, inbox: VecDeque::new() });
        self.ends.insert(end + 1, End { host: to, peer: from, inbox: VecDeque::new() });
        end
    }

    pub fn send(&mut self, from: u64, message: Message) {
        let due = self.now + self.most_delay.mul_f64(self.draws.uniform(0.0, 1.0).powi(3));
        if self.ends.contains_key(&from) {
            self.ends.entry(from ^ 1).and_modify(|end| end.inbox.push_back((due, message)));
        }
    }

    pub fn close(&mut self, end: u64, error: Error) {
        self.send(end, Message::Closed(error));
        self.ends.remove(&end);
    }

    /// Ends all of a host's connections. If its machine `vanishes`, its peers hear nothing.
    pub fn reset(&mut self, host: Host, vanishes: bool) {
        let own: Vec<_> =
            self.ends.iter().filter(|(_, end)| end.host == host).map(|(id, _)| *id).collect();
        for end in own {
            if !vanishes {
                self.send(end, Message::Closed(Error::unavailable("connection reset")));
            }
            self.ends.remove(&end);
        }
    }

    pub fn joins(&self, a: Host, b: Host) -> bool {
        !self.cuts.contains(&(a, b)) && !self.cuts.contains(&(b, a))
    }

    /// Whether all that was sent from an end has been received.
    pub fn is_flushed(&self, from: u64) -> bool {
        self.ends.get(&(from ^ 1)).is_some_and(|end| end.inbox.is_empty())
    }

    /// The next message for a host, with the end that it came to.
    pub fn receive(&mut self, host: Host) -> Option<(u64, Message)> {
        let (&id, end) = self.ends.iter_mut().find(|(_, end)| {
            end.inbox.front().is_some_and(|(due, _)| *due <= self.now)
                && end.host == host
                && !self.cuts.contains(&(end.peer, host))
        })?;
        let (_, message) = end.inbox.pop_front()?;
        if matches!(message, Message::Closed(_)) {
            self.ends.remove(&id);
        }
        Some((id, message))
    }
}
