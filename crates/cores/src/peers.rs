//! A worker's decisions about other workers: whom to ask for the records of a unit, and what to do
//! when that worker fails. [`PeerCore`] explains how to drive it.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use forebay_plan::Unit;
use forebay_proto::v1;

/// How often the driver calls [`PeerCore::handle_tick`], and an owner shows that it is alive.
pub const TICK: Duration = Duration::from_millis(100);
/// An owner, or the dispatcher, that owes an answer is given up after this many silent ticks. They
/// are ticks and not time, so that nobody looks silent after this process was suspended.
const MAX_SILENT_TICKS: u32 = 7;
/// An owner that has never been heard has a connection to accept first.
const MAX_SILENT_TICKS_AT_FIRST: u32 = 20;
/// How long an owner that failed is avoided, and how long a unit is read here for want of an owner.
const AVOID_FOR: Duration = Duration::from_secs(10);
/// How long a dispatcher that was silent is not asked.
const SKIP_DISPATCHER_FOR: Duration = Duration::from_secs(2);
/// A read that this many owners have failed is done here.
const MAX_FAILED_OWNERS: usize = 2;
/// If this many owners in a row are never heard, the network probably keeps workers apart, and none
/// is tried for a while.
const UNREACHED_BEFORE_ISOLATION: u32 = 3;
const ISOLATED_FOR: Duration = Duration::from_secs(60);
/// An owner is forgotten when its unit has not been read for this long.
const FORGET_AFTER: Duration = Duration::from_secs(600);
const MAX_UNITS: usize = 4096;

/// Names one read of some records of a unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReadId(pub u64);

/// What the core wants done. Each action for a read replaces the one before.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Action {
    /// Ask the dispatcher, then call [`PeerCore::handle_owner`].
    FindOwner { unit: Unit, avoid: Vec<u64> },
    /// Send the read to this worker.
    Ask { read: ReadId, worker_id: u64, address: String },
    /// Do the read in this process. The core has then forgotten it.
    ReadHere(ReadId),
    /// An owner is lost. Close the connection to it.
    HangUp { worker_id: u64, address: String },
}

/// Finds, for one job on one worker, the worker that each read should go to.
///
/// A window or an imposed block is read once in the whole fleet, by its *owner*, whom the dispatcher
/// names. Any worker gets the same records from any other, or by reading them itself. So whatever
/// fails here, the read ends up somewhere, and only time is lost.
///
/// # Driving it
///
/// | when | call |
/// | --- | --- |
/// | a batch needs records of a unit | [`handle_read`](Self::handle_read) |
/// | the dispatcher answers, or its call fails | [`handle_owner`](Self::handle_owner) |
/// | an owner sends anything | [`handle_sign_of_life`](Self::handle_sign_of_life) |
/// | the call to an owner fails | [`handle_failure`](Self::handle_failure) |
/// | an owner answers that it cannot read the unit | [`handle_refusal`](Self::handle_refusal) |
/// | a read has its answer, or is cancelled | [`handle_read_ended`](Self::handle_read_ended) |
/// | every [`TICK`] | [`handle_tick`](Self::handle_tick) |
///
/// After each, call [`poll_action`](Self::poll_action) until it returns `None`.
///
/// # When an owner is lost
///
/// Its call fails, or it is silent for 0.7 s. The core then avoids it, forgets all units that it
/// owned, and asks the dispatcher again for each read that was waiting there. The dispatcher names
/// one stand-in to all workers that ask, so the unit is read just once more.
///
/// # Invariant
///
/// Every read is either with an owner, or its unit has a question open at the dispatcher. Both have
/// a timer, so no read waits for ever on anything but an owner that is alive.
pub struct PeerCore {
    own_id: u64,
    reads: BTreeMap<ReadId, Read>,
    owners: BTreeMap<Unit, KnownOwner>,
    /// The units that the dispatcher has been asked about, each with the ticks since.
    questions: BTreeMap<Unit, u32>,
    peers: BTreeMap<u64, Peer>,
    unreached_in_a_row: u32,
    /// Until then, a unit with no known owner is read here.
    alone_until: Option<Instant>,
    actions: VecDeque<Action>,
}

struct Read {
    unit: Unit,
    /// The worker that it has been sent to.
    asked: Option<u64>,
    failed_owners: Vec<u64>,
}

struct KnownOwner {
    worker_id: u64,
    /// Whether the dispatcher chose it. If not, it is this worker, for want of anything better.
    is_chosen: bool,
    expires: Instant,
}

#[derive(Default)]
struct Peer {
    address: String,
    was_heard: bool,
    silent_ticks: u32,
    avoided_until: Option<Instant>,
}

impl Peer {
    fn is_avoided(&self, now: Instant) -> bool {
        self.avoided_until.is_some_and(|until| now < until)
    }
}

impl PeerCore {
    /// The core of the worker with this id.
    pub fn new(own_id: u64) -> Self {
        Self {
            own_id,
            reads: BTreeMap::new(),
            owners: BTreeMap::new(),
            questions: BTreeMap::new(),
            peers: BTreeMap::new(),
            unreached_in_a_row: 0,
            alone_until: None,
            actions: VecDeque::new(),
        }
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether a read of `unit` would be done here at once, so that the core need not hear of it.
    pub fn is_read_here(&mut self, now: Instant, unit: Unit) -> bool {
        self.known_owner(now, unit) == Some(self.own_id)
    }

    /// A batch needs records of `unit`. The id must be new.
    pub fn handle_read(&mut self, now: Instant, id: ReadId, unit: Unit) {
        self.reads.insert(id, Read { unit, asked: None, failed_owners: Vec::new() });
        self.route(now, id);
    }

    /// A read needs nothing more.
    pub fn handle_read_ended(&mut self, id: ReadId) {
        self.reads.remove(&id);
    }

    /// The dispatcher has named a unit's owner, or with `None`, could not be asked.
    pub fn handle_owner(&mut self, now: Instant, unit: Unit, owner: Option<v1::FindOwnerResponse>) {
        if self.questions.remove(&unit).is_none() {
            return;
        }
        match owner.filter(|owner| !owner.address.is_empty()) {
            Some(v1::FindOwnerResponse { worker_id, address }) => {
                let peer = self.peers.entry(worker_id).or_default();
                peer.address = address;
                // It may have been lost since the question was sent, which is then asked again.
                if !peer.is_avoided(now) {
                    self.remember(
                        unit,
                        KnownOwner { worker_id, is_chosen: true, expires: now + FORGET_AFTER },
                    );
                }
            }
            None => self.read_here_for_now(now, unit),
        }
        for id in self.reads_where(|read| read.unit == unit && read.asked.is_none()) {
            self.route(now, id);
        }
    }

    /// A worker has sent something, for any read.
    pub fn handle_sign_of_life(&mut self, worker_id: u64) {
        if let Some(peer) = self.peers.get_mut(&worker_id) {
            peer.was_heard = true;
            peer.silent_ticks = 0;
            self.unreached_in_a_row = 0;
        }
    }

    /// A worker cannot read a unit that another might, as for want of room. It keeps its other units.
    pub fn handle_refusal(&mut self, now: Instant, id: ReadId, worker_id: u64) {
        let Some(read) = self.reads.get(&id).filter(|read| read.asked == Some(worker_id)) else {
            return;
        };
        if self.owners.get(&read.unit).is_some_and(|owner| owner.worker_id == worker_id) {
            self.owners.remove(&read.unit);
        }
        self.route_again(now, id);
    }

    /// The connection to a worker has failed.
    pub fn handle_failure(&mut self, now: Instant, id: ReadId, worker_id: u64) {
        if self.reads.get(&id).is_some_and(|read| read.asked == Some(worker_id)) {
            self.lose_owner(now, worker_id);
        }
    }

    /// Gives up on those that have been silent for too long.
    pub fn handle_tick(&mut self, now: Instant) {
        let mut silent_ids = Vec::new();
        let mut asked_ids: Vec<_> = self.reads.values().filter_map(|read| read.asked).collect();
        asked_ids.sort_unstable();
        for (&id, peer) in &mut self.peers {
            let owes_answer = asked_ids.binary_search(&id).is_ok();
            peer.silent_ticks = if owes_answer { peer.silent_ticks + 1 } else { 0 };
            let limit = if peer.was_heard { MAX_SILENT_TICKS } else { MAX_SILENT_TICKS_AT_FIRST };
            if peer.silent_ticks > limit {
                silent_ids.push(id);
            }
        }
        for id in silent_ids {
            self.lose_owner(now, id);
        }

        let mut unanswered = Vec::new();
        for (&unit, ticks) in &mut self.questions {
            *ticks += 1;
            if *ticks > MAX_SILENT_TICKS {
                unanswered.push(unit);
            }
        }
        for unit in unanswered {
            self.alone_until = self.alone_until.max(Some(now + SKIP_DISPATCHER_FOR));
            self.handle_owner(now, unit, None);
        }
        debug_assert!(
            self.reads
                .values()
                .all(|read| read.asked.is_some() || self.questions.contains_key(&read.unit)),
            "a read waits for nobody"
        );
    }

    /// Sends a read to its unit's owner, or first asks who that is.
    fn route(&mut self, now: Instant, id: ReadId) {
        let Read { unit, ref failed_owners, .. } = self.reads[&id];
        let mut avoid = failed_owners.clone();
        let mut owner = self.known_owner(now, unit);
        let is_alone = self.alone_until.is_some_and(|until| now < until);
        if avoid.len() >= MAX_FAILED_OWNERS || (owner.is_none() && is_alone) {
            self.read_here_for_now(now, unit);
            owner = Some(self.own_id);
        }
        match owner {
            Some(worker_id) if worker_id == self.own_id => {
                self.reads.remove(&id);
                self.actions.push_back(Action::ReadHere(id));
            }
            Some(worker_id) => {
                self.reads.entry(id).and_modify(|read| read.asked = Some(worker_id));
                let address = self.peers[&worker_id].address.clone();
                self.actions.push_back(Action::Ask { read: id, worker_id, address });
            }
            None if self.questions.contains_key(&unit) => {}
            None => {
                self.questions.insert(unit, 0);
                let avoided = self.peers.iter().filter(|(_, peer)| peer.is_avoided(now));
                avoid.extend(avoided.map(|(&id, _)| id));
                self.actions.push_back(Action::FindOwner { unit, avoid });
            }
        }
    }

    fn known_owner(&mut self, now: Instant, unit: Unit) -> Option<u64> {
        let owner = self.owners.get_mut(&unit).filter(|owner| now < owner.expires)?;
        if owner.is_chosen {
            owner.expires = now + FORGET_AFTER;
        }
        Some(owner.worker_id)
    }

    fn read_here_for_now(&mut self, now: Instant, unit: Unit) {
        self.remember(
            unit,
            KnownOwner { worker_id: self.own_id, is_chosen: false, expires: now + AVOID_FOR },
        );
    }

    fn remember(&mut self, unit: Unit, owner: KnownOwner) {
        // The dispatcher gives the same answers again.
        if self.owners.len() >= MAX_UNITS {
            self.owners.clear();
        }
        self.owners.insert(unit, owner);
    }

    fn lose_owner(&mut self, now: Instant, worker_id: u64) {
        let peer = self.peers.entry(worker_id).or_default();
        peer.silent_ticks = 0;
        peer.avoided_until = Some(now + AVOID_FOR);
        self.actions.push_back(Action::HangUp { worker_id, address: peer.address.clone() });
        if !peer.was_heard {
            self.unreached_in_a_row += 1;
        }
        if self.unreached_in_a_row >= UNREACHED_BEFORE_ISOLATION {
            self.alone_until = Some(now + ISOLATED_FOR);
        }
        self.owners.retain(|_, owner| owner.worker_id != worker_id);
        for id in self.reads_where(|read| read.asked == Some(worker_id)) {
            self.route_again(now, id);
        }
    }

    fn route_again(&mut self, now: Instant, id: ReadId) {
        if let Some(read) = self.reads.get_mut(&id) {
            read.failed_owners.extend(read.asked.take());
        }
        self.route(now, id);
    }

    fn reads_where(&self, condition: impl Fn(&Read) -> bool) -> Vec<ReadId> {
        self.reads.iter().filter(|(_, read)| condition(read)).map(|(&id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN_ID: u64 = 1;

    struct Fixture {
        core: PeerCore,
        now: Instant,
    }

    impl Fixture {
        fn new() -> Self {
            Self { core: PeerCore::new(OWN_ID), now: Instant::now() }
        }

        /// Starts the read of this number, of the block of that number, which `worker_id` owns.
        fn read_from(&mut self, number: u64, worker_id: u64) {
            self.core.handle_read(self.now, ReadId(number), Unit::Block(0, number));
            self.name_owner(number, worker_id);
        }

        fn name_owner(&mut self, number: u64, worker_id: u64) {
            let owner = v1::FindOwnerResponse { worker_id, address: "there".into() };
            self.core.handle_owner(self.now, Unit::Block(0, number), Some(owner));
        }

        fn actions(&mut self) -> Vec<Action> {
            std::iter::from_fn(|| self.core.poll_action()).collect()
        }
    }

    #[test]
    fn an_owner_that_refuses_one_unit_keeps_the_others_and_after_two_it_is_read_here() {
        let mut fixture = Fixture::new();
        fixture.read_from(7, 2);
        fixture.read_from(8, 2);
        fixture.actions();
        fixture.core.handle_refusal(fixture.now, ReadId(7), 2);
        assert_eq!(
            fixture.actions(),
            [Action::FindOwner { unit: Unit::Block(0, 7), avoid: vec![2] }]
        );

        fixture.name_owner(7, 3);
        fixture.core.handle_refusal(fixture.now, ReadId(7), 3);
        assert_eq!(fixture.actions().last(), Some(&Action::ReadHere(ReadId(7))));
    }

    #[test]
    fn a_worker_that_reaches_no_other_stops_trying_for_a_while() {
        let mut fixture = Fixture::new();
        for number in 2..5 {
            fixture.read_from(number, number);
            fixture.core.handle_failure(fixture.now, ReadId(number), number);
        }
        fixture.actions();
        fixture.core.handle_read(fixture.now, ReadId(5), Unit::Block(0, 5));
        assert_eq!(fixture.actions(), [Action::ReadHere(ReadId(5))]);

        fixture.core.handle_read(fixture.now + ISOLATED_FOR, ReadId(6), Unit::Block(0, 5));
        assert_eq!(
            fixture.actions(),
            [Action::FindOwner { unit: Unit::Block(0, 5), avoid: vec![] }]
        );
    }
}
