//! The workers that a reader knows, and its calls to them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use forebay_plan::{Error, Span};
use forebay_proto::{
    PROTOCOL_VERSION,
    v1::{self, fetch_request::Kind},
};

use super::{Action, CallId, Outbox};

const PING_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without an answer a call counts as lost.
const SILENCE: Duration = Duration::from_secs(4);
/// How soon a worker is tried again if there is no other.
const RETRY: Duration = Duration::from_millis(250);
/// How long others are preferred to a worker that failed. It doubles each time, four times over.
const AVOID: Duration = Duration::from_secs(10);
const IDLE_CALL: Duration = Duration::from_secs(30);
const IDLE_PEER: Duration = Duration::from_secs(300);
const MAX_CALLS: usize = 256;

pub(super) struct Call {
    pub id: CallId,
    /// Whether the worker has answered at all.
    pub ready: bool,
    /// What it has been asked for, and whether with credit.
    pub wants: BTreeMap<u64, bool>,
    pub heard: Option<Instant>,
    /// Since when an answer has been due without one coming.
    silent_since: Option<Instant>,
    pinged: Option<Instant>,
}

pub(super) struct Peer {
    pub address: String,
    pub call: Option<Call>,
    pub draining_since: Option<Instant>,
    /// Why it last failed, until it delivers again.
    pub problem: Option<Error>,
    /// The longest that its batches have lately taken to make, or have held the reader up.
    pub slowest: Option<Duration>,
    used: Instant,
    pub retry_at: Instant,
    avoid_until: Instant,
    faults: u32,
}

impl Peer {
    pub fn is_avoided(&self, now: Instant) -> bool {
        now < self.avoid_until || self.draining_since.is_some()
    }

    pub fn is_callable(&self, now: Instant) -> bool {
        now >= self.retry_at
    }

    pub fn avoid(&mut self, now: Instant) {
        if now >= self.avoid_until {
            self.avoid_until = now + AVOID * (1 << self.faults.min(4));
            self.faults += 1;
        }
    }

    /// Notes that it failed, and leaves it alone for a moment.
    pub fn fail(&mut self, now: Instant, error: Error) {
        self.avoid(now);
        (self.retry_at, self.problem) = (now + RETRY, Some(error));
    }

    pub fn heard(&mut self, now: Instant) {
        if let Some(call) = &mut self.call {
            (call.heard, call.silent_since, call.pinged) = (Some(now), None, None);
        }
    }

    /// Asks for a sign of life, unless one has been asked for.
    pub fn ping(&mut self, now: Instant, outbox: &mut Outbox) {
        if let Some(call) = self.call.as_mut().filter(|call| call.pinged.is_none()) {
            call.pinged = Some(now);
            call.silent_since.get_or_insert(now);
            outbox.push(Action::TellWorker(call.id, Kind::Ping(v1::Ping {})));
        }
    }

    pub fn want(&mut self, now: Instant, id: u64, span: Span, credit: bool, outbox: &mut Outbox) {
        let Some(call) = &mut self.call else { return };
        if call.wants.get(&id).is_none_or(|had| credit && !had) {
            call.wants.insert(id, credit);
            self.used = now;
            let wants = vec![v1::Want { id, span: Some(span.into()), credit }];
            outbox.push(Action::TellWorker(call.id, Kind::Wants(v1::Wants { wants })));
        }
    }

    /// Withdraws the wants that meet `condition`, and returns their ids.
    pub fn revoke(
        &mut self,
        condition: impl Fn(u64, bool) -> bool,
        outbox: &mut Outbox,
    ) -> Vec<u64> {
        let Some(call) = &mut self.call else { return Vec::new() };
        let ids: Vec<_> = call
            .wants
            .extract_if(.., |id, credit| condition(*id, *credit))
            .map(|(id, _)| id)
            .collect();
        if !ids.is_empty() {
            outbox.push(Action::TellWorker(call.id, Kind::Revoke(v1::Revoke { ids: ids.clone() })));
        }
        ids
    }

    pub fn hang_up(&mut self, outbox: &mut Outbox) -> Option<Call> {
        self.call.take().inspect(|call| outbox.push(Action::HangUp(call.id)))
    }

    pub fn is_idle(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.wants.is_empty())
    }
}

#[derive(Default)]
pub(super) struct Peers {
    pub by_id: BTreeMap<u64, Peer>,
    by_call: BTreeMap<CallId, u64>,
}

impl Peers {
    pub fn learn(&mut self, now: Instant, worker: u64, address: &str) {
        let peer = self.by_id.entry(worker).or_insert_with(|| Peer {
            address: address.into(),
            call: None,
            draining_since: None,
            problem: None,
            slowest: None,
            used: now,
            retry_at: now,
            avoid_until: now,
            faults: 0,
        });
        address.clone_into(&mut peer.address);
        peer.used = now;
    }

    /// The worker on a call that is still current.
    pub fn on(&mut self, call: CallId) -> Option<(u64, &mut Peer)> {
        let worker = *self.by_call.get(&call)?;
        let peer = self.by_id.get_mut(&worker)?;
        peer.call.as_ref().is_some_and(|own| own.id == call).then_some((worker, peer))
    }

    pub fn avoided(&self, now: Instant) -> Vec<u64> {
        self.by_id
            .iter()
            .filter(|(_, peer)| peer.is_avoided(now))
            .map(|(worker, _)| *worker)
            .collect()
    }

    /// A worker with a call, which is started if there is none and it is not too soon for one.
    pub fn called(
        &mut self,
        now: Instant,
        worker: u64,
        job_id: &str,
        outbox: &mut Outbox,
    ) -> Option<&mut Peer> {
        let peer = self.by_id.get(&worker).filter(|peer| peer.is_callable(now))?;
        if peer.call.is_none() {
            if self.by_id.values().filter(|peer| peer.call.is_some()).count() >= MAX_CALLS {
                let idle = self.by_id.values_mut().filter(|peer| peer.is_idle());
                idle.min_by_key(|peer| peer.used)?.hang_up(outbox);
            }
            let (id, peer) = (outbox.new_call(), self.by_id.get_mut(&worker)?);
            peer.call = Some(Call {
                id,
                ready: false,
                wants: BTreeMap::new(),
                heard: None,
                silent_since: Some(now),
                pinged: Some(now),
            });
            peer.used = now;
            self.by_call.insert(id, worker);
            let hello = v1::Hello {
                protocol_version: PROTOCOL_VERSION,
                job_id: job_id.into(),
                reader_finishes: true,
            };
            outbox.push(Action::CallWorker(id, peer.address.clone()));
            outbox.push(Action::TellWorker(id, Kind::Hello(hello)));
        }
        self.by_id.get_mut(&worker)
    }

    /// Pings the workers that owe a batch, ends idle calls, and returns those that went silent.
    /// While the trainer pauses nothing is owed, and nothing is sent.
    pub fn handle_tick(
        &mut self,
        now: Instant,
        can_forget: bool,
        outbox: &mut Outbox,
    ) -> Vec<CallId> {
        let mut silent = Vec::new();
        for peer in self.by_id.values_mut() {
            if peer.is_idle() && (now - peer.used > IDLE_CALL || peer.draining_since.is_some()) {
                peer.hang_up(outbox);
            }
            let Some(call) = &mut peer.call else { continue };
            if call.wants.values().any(|credit| *credit) {
                call.silent_since.get_or_insert(now);
            } else if call.pinged.is_none() {
                call.silent_since = None;
            }
            match call.silent_since.map(|since| now - since) {
                Some(silence) if silence > SILENCE => silent.push(call.id),
                Some(silence) if silence >= PING_INTERVAL => peer.ping(now, outbox),
                _ => {}
            }
        }
        self.by_id
            .retain(|_, peer| !can_forget || peer.call.is_some() || now - peer.used < IDLE_PEER);
        let current = |call: &CallId, worker: &mut u64| {
            self.by_id
                .get(worker)
                .and_then(|peer| peer.call.as_ref())
                .is_some_and(|own| own.id == *call)
        };
        self.by_call.retain(current);
        silent
    }

    /// Starts every silence anew, after a time in which this process could not listen.
    pub fn forgive(&mut self, now: Instant) {
        for call in self.by_id.values_mut().filter_map(|peer| peer.call.as_mut()) {
            call.silent_since = call.silent_since.map(|_| now);
        }
    }
}
