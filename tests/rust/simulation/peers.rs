//! A worker's peer core on the simulated network, with windows that take virtual time to unpack.

use std::{collections::BTreeMap, time::Duration};

use forebay_cores::{
    peers::{Action, PeerCore, ReadId},
    worker::Ticket,
};
use forebay_plan::{Error, Span, Unit};
use forebay_proto::v1;

use super::{
    network::{Batch, Host, Message, Network},
    world::{Bug, Setup},
};

/// The records of one batch that lie in one window.
struct Read {
    ticket: Ticket,
    unit: Unit,
    span: Span,
    status: Status,
}

enum Status {
    Unrouted,
    Asked { end: u64, worker_id: u64 },
    Here,
    Done(Batch),
}

pub struct Peers {
    host: Host,
    core: PeerCore,
    reads: BTreeMap<ReadId, Read>,
    last_read: u64,
    /// By this worker's end of their calls: its questions to the dispatcher, and others' reads.
    questions: BTreeMap<u64, Unit>,
    serving: BTreeMap<u64, (Unit, Span)>,
    /// The windows that it has begun on, with the work left on each.
    pub unpacked: BTreeMap<Unit, Duration>,
}

impl Peers {
    pub fn new(host: Host, id: u64) -> Self {
        let (reads, questions, serving, unpacked) = Default::default();
        Self { host, core: PeerCore::new(id), reads, last_read: 0, questions, serving, unpacked }
    }

    /// Starts to fetch a batch's records.
    pub fn fetch(&mut self, network: &Network, setup: &Setup, ticket: Ticket, batch: Span) {
        for piece in setup.job.plan.inputs[0].order.pieces(batch) {
            let window = Span { start: piece.positions.start, end: piece.positions.end, ..batch };
            let (start, end) = (batch.start.max(window.start), batch.end.min(window.end));
            let (unit, span) = (Unit::Window(0, window), Span { start, end, ..batch });
            self.last_read += 1;
            let id = ReadId(self.last_read);
            self.reads.insert(id, Read { ticket, unit, span, status: Status::Unrouted });
            self.core.handle_read(network.now, id, unit);
        }
    }

    pub fn has_records(&self, ticket: Ticket) -> bool {
        let mut reads = self.reads.values().filter(|read| read.ticket == ticket);
        reads.all(|read| matches!(read.status, Status::Done(_)))
    }

    /// Ends a batch's reads, and returns the records that have arrived.
    pub fn take(&mut self, network: &mut Network, ticket: Ticket) -> Batch {
        let mut batch = Batch::new();
        for (id, read) in self.reads.extract_if(.., |_, read| read.ticket == ticket) {
            self.core.handle_read_ended(id);
            match read.status {
                Status::Done(records) => batch.extend(records),
                Status::Asked { end, .. } => network.close(end, hung_up()),
                Status::Unrouted | Status::Here => {}
            }
        }
        batch
    }

    /// Takes the messages that are for it, and gives back the others.
    pub fn handle(
        &mut self,
        network: &mut Network,
        end: u64,
        message: Message,
        has_job: bool,
    ) -> Option<Message> {
        let asked = self.reads.iter_mut().find_map(|(&id, read)| match read.status {
            Status::Asked { end: own, worker_id } if own == end => Some((id, worker_id, read)),
            _ => None,
        });
        match (message, asked) {
            (Message::ReadRecords(unit, span), _) if has_job => {
                self.serving.insert(end, (unit, span));
            }
            (Message::ReadRecords(..), _) => network.close(end, Error::unavailable("no such job")),
            (Message::Unpacking, Some((_, worker_id, _))) => {
                self.core.handle_sign_of_life(worker_id)
            }
            (Message::Records(records), Some((id, worker_id, read))) => {
                read.status = Status::Done(records);
                self.core.handle_sign_of_life(worker_id);
                self.core.handle_read_ended(id);
                network.close(end, hung_up());
            }
            (Message::Closed(_), Some((id, worker_id, _))) => {
                self.core.handle_failure(network.now, id, worker_id);
            }
            (Message::Owner(owner), _) => {
                self.core.handle_owner(network.now, self.questions.remove(&end)?, Some(owner));
                network.close(end, hung_up());
            }
            (Message::Closed(_), None) if self.questions.contains_key(&end) => {
                self.core.handle_owner(network.now, self.questions.remove(&end)?, None);
            }
            (message, _) => {
                self.serving.remove(&end);
                return Some(message);
            }
        }
        None
    }

    /// Carries out the core's actions, spends `work` on unpacking, and serves what is unpacked.
    pub fn step(&mut self, network: &mut Network, setup: &Setup, work: Duration, tick: bool) {
        if tick && setup.bug != Some(Bug::WaitForOwners) {
            self.core.handle_tick(network.now);
        }
        while let Some(action) = self.core.poll_action() {
            self.act(network, setup, action);
        }
        for left in self.unpacked.values_mut() {
            *left = left.saturating_sub(work);
        }
        let mut is_ready = |unit| self.unpacked.entry(unit).or_insert(setup.unpack_time).is_zero();
        for read in self.reads.values_mut() {
            if matches!(read.status, Status::Here) && is_ready(read.unit) {
                read.status = Status::Done(setup.records(read.span));
            }
        }
        self.serving.retain(|&end, &mut (unit, span)| {
            let is_ready = is_ready(unit);
            if is_ready {
                network.send(end, Message::Records(setup.records(span)));
            } else if tick {
                network.send(end, Message::Unpacking);
            }
            !is_ready
        });
    }

    fn act(&mut self, network: &mut Network, setup: &Setup, action: Action) {
        let (id, owner) = match action {
            Action::FindOwner { unit, avoid } => {
                let (end, job_id) =
                    (network.connect(self.host, Host::Dispatcher), setup.job.id.to_string());
                self.questions.insert(end, unit);
                let request = v1::FindOwnerRequest { job_id, unit: Some(unit.into()), avoid };
                return network.send(end, Message::FindOwner(request));
            }
            Action::Ask { read, worker_id, address } => (read, Some((worker_id, address))),
            Action::ReadHere(read) => (read, None),
            // Each read has a connection of its own here.
            Action::HangUp { .. } => return,
        };
        let Some(read) = self.reads.get_mut(&id) else { return };
        if let Status::Asked { end, .. } = std::mem::replace(&mut read.status, Status::Here) {
            network.close(end, hung_up());
        }
        if let Some((worker_id, address)) = owner {
            let end = network.connect(self.host, Host::Worker(address.parse().unwrap()));
            network.send(end, Message::ReadRecords(read.unit, read.span));
            read.status = Status::Asked { end, worker_id };
        }
    }
}

fn hung_up() -> Error {
    Error::unavailable("hung up")
}
