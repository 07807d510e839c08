//! A reader's decisions while all goes well: whom to ask for which batch, and when to grant credit.
//! What it does about late and lost workers is in `failures.rs`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use forebay_plan::{Error, Result, Schedule, Sequence, Span};
use forebay_proto::v1::{self, fetch_response, read_response};

use super::{
    Action, CallId, Outbox,
    peers::{Peer, Peers},
    session::Session,
};
use crate::Steps;

/// Leases are asked for this many steps early, so that one question covers many batches.
const LOCATE_AHEAD: usize = 32;
const MAX_LOCATE: usize = 512;

/// A batch that is still to come.
#[derive(Default)]
pub(super) struct Missing {
    /// Who has been asked: one worker, and then a second if the first is late.
    pub workers: Vec<u64>,
    /// How many workers were lost while they had it.
    pub strikes: u32,
    pub not_before: Option<Instant>,
}

/// One reader's whole state. `B` is a batch.
pub struct Core<B> {
    pub(super) steps: Steps<B>,
    sequence: Sequence,
    pub(super) session: Session,
    pub(super) peers: Peers,
    pub(super) missing: BTreeMap<u64, Missing>,
    /// The missing batches that no worker has been asked for.
    pub(super) unasked: BTreeSet<u64>,
    /// The missing batches that were asked for before a worker joined, which may take some over.
    movable: BTreeSet<u64>,
    /// Ids from here on are new.
    seen: u64,
    /// The oldest missing batch, and since when its present worker has held the reader up.
    pub(super) blocking: Option<(u64, Instant)>,
    /// Workers lost since no batch was under suspicion.
    pub(super) losses: u32,
    pub(super) ticked: Instant,
    opened: Option<v1::Opened>,
    pub(super) failure: Option<Error>,
    progress: u64,
    most_indexed: u64,
    started: Instant,
    /// The counts that go into each report.
    pub(super) totals: v1::Report,
    pub(super) outbox: Outbox,
}

impl<B> Core<B> {
    /// A reader that starts by calling the dispatcher. `steps` gets its schedule from the answer.
    pub fn new(now: Instant, open: v1::Open, sequence: Sequence, steps: Steps<B>) -> Self {
        let mut core = Self {
            steps,
            sequence,
            session: Session::new(now, open),
            peers: Peers::default(),
            missing: BTreeMap::new(),
            unasked: BTreeSet::new(),
            movable: BTreeSet::new(),
            seen: 0,
            blocking: None,
            losses: 0,
            ticked: now,
            opened: None,
            failure: None,
            progress: 0,
            most_indexed: 0,
            started: now,
            totals: v1::Report::default(),
            outbox: Outbox::default(),
        };
        core.handle_tick(now);
        core
    }

    /// The job, once it is open.
    pub fn opened(&self) -> Option<&v1::Opened> {
        self.opened.as_ref()
    }

    /// Why no more batches will come, if none will.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// A number that changes whenever there is progress.
    pub fn progress(&self) -> u64 {
        self.progress
    }

    /// The next thing to do. After any event, call this until it returns `None`.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.outbox.actions.pop_front()
    }

    /// Lets `change` take a batch or seek, then asks for what the steps now want.
    pub fn update<T>(&mut self, now: Instant, change: impl FnOnce(&mut Steps<B>) -> T) -> T {
        let result = change(&mut self.steps);
        self.advance(now);
        result
    }

    /// The dispatcher has answered.
    pub fn handle_dispatcher(&mut self, now: Instant, call: CallId, response: read_response::Kind) {
        if self.session.call != Some(call) {
            return;
        }
        self.session.heard(now);
        match response {
            read_response::Kind::Progress(progress) => {
                let advanced = progress.shards_indexed > self.most_indexed;
                self.most_indexed = self.most_indexed.max(progress.shards_indexed);
                // An answer settles a fault of the connection, but not one of the store.
                self.session.problem.take_if(|problem| advanced || problem.path().is_none());
                // Scanning one large shard shows no count for a long time, but it is no stall.
                let scanning =
                    progress.shards > 0 && progress.workers > 0 && self.session.problem.is_none();
                self.progress += u64::from((advanced || scanning) && self.opened.is_none());
                self.session.progress = progress;
            }
            read_response::Kind::Opened(opened) => {
                self.session.handle_opened(now, &opened.job_id);
                let layout = self.steps.schedule().layout();
                self.steps.set_schedule(Schedule::new(&self.sequence, opened.records, layout));
                self.opened = Some(opened);
                self.pardon();
            }
            read_response::Kind::Fleet(fleet) => self.handle_fleet(fleet),
            read_response::Kind::Leases(v1::Leases { leases, fleet }) => {
                self.handle_fleet(fleet.unwrap_or_default());
                leases
                    .iter()
                    .for_each(|lease| self.peers.learn(now, lease.worker_id, &lease.address));
                self.session.handle_leases(now, &leases, &self.peers.avoided(now));
            }
        }
        self.advance(now);
    }

    /// A worker has sent a message that is no part of a batch.
    pub fn handle_worker(&mut self, now: Instant, call: CallId, response: fetch_response::Kind) {
        let Some((worker, peer)) = self.peers.on(call) else { return };
        peer.heard(now);
        match response {
            fetch_response::Kind::Ready(_) => {
                peer.call.iter_mut().for_each(|call| call.ready = true)
            }
            fetch_response::Kind::Draining(_) => {
                peer.draining_since = Some(now);
                self.session.forget_worker(worker);
            }
            fetch_response::Kind::Failure(v1::BatchFailure { id, failure }) => {
                self.handle_failure(now, worker, id, failure.unwrap_or_default().into());
            }
            _ => {}
        }
        self.advance(now);
    }

    /// Part of a batch has arrived.
    pub fn handle_bytes(&mut self, now: Instant, call: CallId) {
        if let Some((_, peer)) = self.peers.on(call) {
            peer.heard(now);
            self.progress += 1;
        }
    }

    /// A batch of `bytes` bytes has arrived.
    pub fn handle_batch(
        &mut self,
        now: Instant,
        call: CallId,
        header: &v1::BatchHeader,
        batch: Result<B>,
        bytes: usize,
    ) {
        self.handle_bytes(now, call);
        let Some((worker, peer)) = self.peers.on(call) else { return };
        peer.problem = None;
        self.totals.bytes += bytes as u64;
        self.totals.skipped += header.skipped.len() as u64;
        let waited = self
            .blocking
            .filter(|(id, _)| *id == header.id)
            .map_or(Duration::ZERO, |(_, since)| now - since);
        let took = Duration::try_from_secs_f64(header.make_seconds.min(1e6)).unwrap_or_default();
        let asked = self.missing.get(&header.id).map_or(&[][..], |missing| &missing.workers);
        let overtaken = match *asked {
            [first, second] if second == worker => Some(first),
            _ => None,
        };
        let own_wait = if overtaken.is_some() { Duration::ZERO } else { waited };
        peer.slowest = Some(own_wait.max(took).max(peer.slowest.unwrap_or_default() * 7 / 8));
        // A near thing says nothing about the first worker.
        if let Some(late) = overtaken.filter(|_| waited > 2 * took) {
            self.handle_overtaken(now, late);
        }
        self.arrive(worker, header.id, batch, bytes);
        self.advance(now);
    }

    /// Checks the timers. Call it about ten times a second.
    pub fn handle_tick(&mut self, now: Instant) {
        if self.failure.is_some() {
            return;
        }
        self.check_timers(now);
        let ((records, waited), cursor) = (self.steps.totals(now), self.steps.cursor());
        let report = v1::Report {
            epoch: cursor.epoch,
            position: cursor.position,
            records,
            wait_seconds: waited.as_secs_f64(),
            buffered: self.steps.buffered() as u32,
            prefetch: self.steps.depth() as u32,
            seconds: (now - self.started).as_secs_f64(),
            ..self.totals
        };
        self.session.handle_tick(now, report, &mut self.outbox);
        self.advance(now);
    }

    /// A starved reader's queue can be many seconds long, which a new worker should not wait out.
    fn handle_fleet(&mut self, fleet: v1::Fleet) {
        if fleet.workers > self.session.fleet.workers && self.steps.is_starved() {
            // The oldest is surely being made.
            let asked = self.missing.iter().skip(1).filter(|(_, own)| !own.workers.is_empty());
            self.movable = asked.map(|(id, _)| *id).collect();
        }
        self.session.handle_fleet(fleet);
    }

    /// Takes a batch from `worker`, unless another came first, and withdraws it from the others.
    pub(super) fn arrive(&mut self, worker: u64, id: u64, batch: Result<B>, bytes: usize) {
        if let Some(call) = self.peers.by_id.get_mut(&worker).and_then(|peer| peer.call.as_mut()) {
            call.wants.remove(&id);
        }
        self.steps.arrive(id, batch, bytes);
        self.unasked.remove(&id);
        let Some(Missing { workers, .. }) = self.missing.remove(&id) else { return };
        for other in workers.iter().filter(|other| **other != worker) {
            self.peers
                .by_id
                .get_mut(other)
                .map(|peer| peer.revoke(|own, _| own == id, &mut self.outbox));
        }
    }

    /// Brings the wants and credits in line with the steps.
    pub(super) fn advance(&mut self, now: Instant) {
        if self.failure.is_some() {
            return;
        }
        let credited = self.steps.credited(self.steps.depth());
        let wanted = self.steps.wanted(credited.end, self.session.fleet.lookahead as usize);
        if self.missing.first_key_value().is_some_and(|(id, _)| *id < wanted.start) {
            self.missing = self.missing.split_off(&wanted.start);
            self.unasked = self.unasked.split_off(&wanted.start);
            for peer in self.peers.by_id.values_mut() {
                peer.revoke(|id, _| id < wanted.start, &mut self.outbox);
            }
        }
        for id in
            (self.seen.max(wanted.start)..wanted.end).filter(|&id| self.steps.pending(id).is_some())
        {
            self.missing.insert(id, Missing::default());
            self.unasked.insert(id);
        }
        self.seen = wanted.end;
        for (&id, missing) in self.missing.range(credited.clone()) {
            let Some((span, worker)) = self.steps.pending(id).zip(missing.workers.first()) else {
                continue;
            };
            if let Some(peer) = self.peers.by_id.get_mut(worker) {
                peer.want(now, id, span, true, &mut self.outbox);
            }
        }
        if !self.unasked.is_empty() || !self.movable.is_empty() {
            self.ask(now, credited.end);
        }
        let oldest = self
            .missing
            .first_key_value()
            .filter(|(id, missing)| credited.contains(id) && !missing.workers.is_empty());
        let oldest = oldest.map(|(id, _)| *id);
        self.blocking =
            self.blocking.filter(|(id, _)| Some(*id) == oldest).or(oldest.map(|id| (id, now)));
    }

    /// Asks workers for the batches that nobody has, and the dispatcher for the leases that takes.
    fn ask(&mut self, now: Instant, credit_end: u64) {
        let (mut unleased, unplaced) = (Vec::new(), self.move_to_newcomers(now));
        for id in self.askable(now, credit_end) {
            let Some(span) = self.steps.pending(id) else { continue };
            let leased = self
                .session
                .worker_for(span)
                .filter(|worker| self.peers.by_id.contains_key(worker));
            if leased.is_none() {
                unleased.push(span);
            }
            let worker = leased.or_else(|| self.stand_in(now, span));
            if worker.is_some_and(|worker| self.assign(now, id, worker, id < credit_end)) {
                self.unasked.remove(&id);
            } else if unleased.len() >= MAX_LOCATE {
                break;
            }
        }
        unleased.extend(unplaced);
        if !unleased.is_empty() && self.session.can_locate(now) {
            unleased.truncate(MAX_LOCATE);
            unleased.extend(self.steps.beyond().take(LOCATE_AHEAD).map(|(span, _)| span));
            let batches = unleased.into_iter().map(Into::into).collect();
            self.session.locate(batches, self.peers.avoided(now), &mut self.outbox);
        }
    }

    /// Withdraws the movable batches that are now leased to a worker that has yet to deliver, and
    /// returns those whose lease is not known.
    fn move_to_newcomers(&mut self, now: Instant) -> Vec<Span> {
        let mut unleased = Vec::new();
        for id in std::mem::take(&mut self.movable) {
            let missing = self.missing.get(&id).filter(|missing| missing.strikes == 0);
            let asked = missing.map(|missing| &missing.workers[..]);
            let (Some(span), Some(&[asked])) = (self.steps.pending(id), asked) else { continue };
            let Some(leased) = self.session.worker_for(span) else {
                self.movable.insert(id);
                unleased.push(span);
                continue;
            };
            let is_new = |peer: &Peer| peer.slowest.is_none() && !peer.is_avoided(now);
            if leased != asked && self.peers.by_id.get(&leased).is_some_and(is_new) {
                self.withdraw(asked, |own, _| own == id);
            }
        }
        unleased
    }

    /// Asks one worker for one batch, if it can be asked now.
    pub(super) fn assign(&mut self, now: Instant, id: u64, worker: u64, credit: bool) -> bool {
        let (Some(span), Some(missing)) = (self.steps.pending(id), self.missing.get_mut(&id))
        else {
            return false;
        };
        let Some(peer) = self.peers.called(now, worker, self.session.job_id(), &mut self.outbox)
        else {
            return false;
        };
        if missing.strikes > 0 && !peer.is_known_alive(now) {
            peer.ping(now, &mut self.outbox);
            return false;
        }
        peer.want(now, id, span, credit, &mut self.outbox);
        missing.workers.push(worker);
        true
    }

    /// A lease is only a hint, so while the dispatcher has none to give, known workers take turns.
    fn stand_in(&self, now: Instant, span: Span) -> Option<u64> {
        if self.session.is_open && self.session.fleet.workers > 0 {
            return None;
        }
        let known = self
            .peers
            .by_id
            .iter()
            .filter(|(_, peer)| peer.is_callable(now) && peer.draining_since.is_none());
        let best =
            known.clone().map(|(_, peer)| (peer.problem.is_some(), peer.is_avoided(now))).min()?;
        let best: Vec<_> = known
            .filter(|(_, peer)| (peer.problem.is_some(), peer.is_avoided(now)) == best)
            .collect();
        Some(*best[(span.start / self.session.split_len) as usize % best.len()].0)
    }
}
