//! A worker's scheduler, on the simulated network, with batches that take virtual time.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use forebay_cores::dispatcher::PlannedJob;
use forebay_cores::worker::{Action, ReaderId, Scheduler, Ticket, Want};
use forebay_plan::{Error, Span};
use forebay_proto::{
    PROTOCOL_VERSION,
    v1::{self, fetch_request, fetch_response::Kind},
};

use super::{
    network::{Batch, Host, Message, Network},
    peers::Peers,
    world::{Bug, EPOCHS, Setup},
};

const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(4);

#[derive(Default)]
struct Call {
    credited: BTreeSet<u64>,
    sending: bool,
}

pub struct Worker {
    host: Host,
    registration: v1::Register,
    scheduler: Scheduler<Batch>,
    pub peers: Peers,
    /// Its end of the call to the dispatcher, and when it last heard on it.
    dispatcher: Option<(u64, Instant)>,
    next_beat: Instant,
    calls: BTreeMap<u64, Call>,
    /// The batches in the making, with the work left on each.
    making: VecDeque<(Ticket, Span, Duration)>,
    load: v1::JobLoad,
    has_job: bool,
    /// Whether it replaces one that was lost.
    is_replacement: bool,
    /// The records that it has made of the epochs that are read.
    pub made: u64,
    pub slowdown: u32,
    /// Whether it fails at every batch, as with a wrong key.
    pub is_faulty: bool,
    /// As in a snapshot: the batches that it has written, though they may never be sent.
    pub written: Vec<(Span, Batch)>,
    pub draining: bool,
    pub poisoned: bool,
}

impl Worker {
    pub fn new(now: Instant, index: usize, id: u64, setup: &Setup, is_replacement: bool) -> Self {
        let registration = v1::Register {
            protocol_version: PROTOCOL_VERSION,
            worker_id: id,
            address: index.to_string(),
            threads: 1,
            memory_bytes: setup.budget * 2,
            kernel_version: forebay_compile::KERNEL_VERSION,
            serves_peers: true,
            ..Default::default()
        };
        Self {
            host: Host::Worker(index),
            registration,
            scheduler: Scheduler::new(1, setup.budget),
            peers: Peers::new(Host::Worker(index), id),
            dispatcher: None,
            next_beat: now,
            calls: BTreeMap::new(),
            making: VecDeque::new(),
            load: v1::JobLoad { job_id: setup.job.id.to_string(), ..Default::default() },
            has_job: false,
            is_replacement,
            made: 0,
            slowdown: 1,
            is_faulty: false,
            written: Vec::new(),
            draining: false,
            poisoned: false,
        }
    }

    pub fn drain(&mut self, network: &mut Network) {
        (self.draining, self.next_beat) = (true, network.now);
        self.calls.keys().for_each(|&end| {
            network.send(end, Message::FetchReply(Kind::Draining(v1::Draining {})))
        });
    }

    pub fn has_drained(&self) -> bool {
        self.draining && self.calls.is_empty()
    }

    /// `offered` is the job as the dispatcher would hand it out right now, if it would.
    pub fn step(
        &mut self,
        network: &mut Network,
        setup: &Setup,
        offered: bool,
        elapsed: Duration,
        tick: bool,
    ) -> Result<(), String> {
        while let Some((end, message)) = network.receive(self.host) {
            self.has_job |= offered && matches!(message, Message::ReadRecords(..));
            let Some(message) = self.peers.handle(network, end, message, self.has_job) else {
                continue;
            };
            self.handle(network, end, message, &setup.job, offered, setup.bug);
            self.act(network, setup)?;
        }
        self.keep_registered(network);
        for (&end, call) in
            self.calls.iter_mut().filter(|(end, call)| call.sending && network.is_flushed(**end))
        {
            call.sending = false;
            self.scheduler.handle_sent(ReaderId(end));
        }
        self.act(network, setup)?;
        self.peers.step(network, setup, elapsed / self.slowdown, tick);
        self.work(network, setup, elapsed);
        self.act(network, setup)?;
        // Each reader may pin the batch on its way, and one more is always admitted.
        let allowed = setup.budget + (self.calls.len() as u64 + 2) * setup.batch_bytes;
        if self.scheduler.used() > allowed {
            return Err(format!(
                "{:?} holds {} bytes, over {allowed}",
                self.host,
                self.scheduler.used()
            ));
        }
        Ok(())
    }

    fn handle(
        &mut self,
        network: &mut Network,
        end: u64,
        message: Message,
        job: &PlannedJob,
        offered: bool,
        bug: Option<Bug>,
    ) {
        let reader = ReaderId(end);
        match message {
            Message::Ack => self.dispatcher = Some((end, network.now)),
            Message::Closed(_) => {
                self.dispatcher.take_if(|(own, _)| *own == end);
                self.calls.remove(&end);
                self.scheduler.handle_gone(reader);
            }
            Message::Fetch(fetch_request::Kind::Hello(_)) if self.has_job || offered => {
                self.has_job = true;
                self.calls.insert(end, Call::default());
                self.scheduler.handle_hello(reader, job.id.clone(), job.plan.profile, false);
                network.send(end, Message::FetchReply(Kind::Ready(v1::Ready {})));
                if self.draining {
                    network.send(end, Message::FetchReply(Kind::Draining(v1::Draining {})));
                }
            }
            Message::Fetch(fetch_request::Kind::Hello(_)) => {
                network.close(end, Error::unavailable("no such job"))
            }
            Message::Fetch(fetch_request::Kind::Ping(_)) => {
                network.send(end, Message::FetchReply(Kind::Pong(v1::Pong::default())))
            }
            Message::Fetch(fetch_request::Kind::Revoke(revoke)) => {
                revoke.ids.into_iter().for_each(|id| self.scheduler.handle_revoke(reader, id));
            }
            Message::Fetch(fetch_request::Kind::Wants(wants)) => {
                for v1::Want { id, span, credit, copies } in wants.wants {
                    self.calls
                        .entry(end)
                        .and_modify(|call| call.credited.extend(credit.then_some(id)));
                    let credit = credit || bug == Some(Bug::IgnoreCredit);
                    let span = span.unwrap().try_into().unwrap();
                    self.scheduler.handle_want(reader, Want { id, span, credit, copies }).unwrap();
                }
            }
            other => panic!("a worker got {other:?}"),
        }
    }

    fn keep_registered(&mut self, network: &mut Network) {
        if network.now < self.next_beat {
            return;
        }
        if let Some((end, _)) = self.dispatcher.take_if(|(_, heard)| network.now - *heard > SILENCE)
        {
            network.close(end, Error::unavailable("no answer"));
        }
        let (end, _) = *self.dispatcher.get_or_insert_with(|| {
            let end = network.connect(self.host, Host::Dispatcher);
            network.send(end, Message::Register(self.registration.clone()));
            (end, network.now)
        });
        let heartbeat = v1::Heartbeat {
            draining: self.draining,
            jobs: vec![self.load.clone()],
            ..Default::default()
        };
        network.send(end, Message::Heartbeat(self.registration.worker_id, heartbeat));
        self.load = v1::JobLoad { job_id: self.load.job_id.clone(), ..Default::default() };
        self.next_beat = network.now + HEARTBEAT;
        self.scheduler.handle_tick();
    }

    /// Spends `elapsed` on the first batch that has its records.
    fn work(&mut self, network: &mut Network, setup: &Setup, elapsed: Duration) {
        let has_records = |(ticket, ..): &(Ticket, Span, Duration)| self.peers.has_records(*ticket);
        let Some(index) = self.making.iter().position(has_records) else { return };
        let (ticket, span, left) = self.making[index];
        self.load.busy_seconds += elapsed.as_secs_f64();
        self.making[index].2 = left.saturating_sub(elapsed / self.slowdown);
        if self.making[index].2.is_zero() {
            self.making.remove(index);
            let mut batch = self.peers.take(network, ticket);
            if self.is_replacement && setup.bug == Some(Bug::RemakeFromEpochZero) {
                batch = setup.records(Span { epoch: 0, ..span });
            }
            self.poisoned |=
                span.epoch == 0 && setup.poison.is_some_and(|poison| batch.contains(&poison));
            self.load.records += if self.is_faulty { 0 } else { span.len() };
            self.written.push((span, batch.clone()));
            self.made += if span.epoch < EPOCHS { span.len() } else { 0 };
            if !self.poisoned {
                self.scheduler.handle_made(ticket, batch, span.len() * 8);
            }
        }
    }

    fn act(&mut self, network: &mut Network, setup: &Setup) -> Result<(), String> {
        while let Some(action) = self.scheduler.poll_action() {
            match action {
                Action::Make { ticket, span, .. } => {
                    self.peers.fetch(network, setup, ticket, span);
                    self.making.push_back((ticket, span, setup.make_time));
                }
                Action::Cancel(ticket) => {
                    self.peers.take(network, ticket);
                    self.making.retain(|(own, ..)| *own != ticket);
                }
                Action::Send { reader, id, batch, is_shared } => {
                    self.load.shared_records += u64::from(is_shared) * batch.len() as u64;
                    let call =
                        self.calls.get_mut(&reader.0).ok_or("a batch went to a closed call")?;
                    if !call.credited.contains(&id) {
                        return Err(format!("{:?} sent batch {id} without credit", self.host));
                    }
                    call.sending = true;
                    if self.is_faulty {
                        let failure = Some((&Error::access("wrong key")).into());
                        network.send(
                            reader.0,
                            Message::FetchReply(Kind::Failure(v1::BatchFailure { id, failure })),
                        );
                        continue;
                    }
                    let make_seconds = (setup.make_time * self.slowdown).as_secs_f64();
                    network.send(
                        reader.0,
                        Message::Batch(
                            v1::BatchHeader { id, make_seconds, ..Default::default() },
                            batch,
                        ),
                    );
                }
            }
        }
        Ok(())
    }
}
