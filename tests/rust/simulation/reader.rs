//! A reader's core, on the simulated network, under a training loop that checks what it gets.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use forebay_cores::reader::{Action, CallId, LocalLimits, ReaderCore, Steps};
use forebay_plan::{Cursor, Error, Layout, Schedule, Span};
use forebay_proto::{PROTOCOL_VERSION, v1};

use super::{
    network::{Batch, Host, Message, Network},
    world::{Bug, EPOCHS, Setup},
};

const LOCAL_LIMITS: LocalLimits = LocalLimits { making: 2, claimed: 32 };

/// A batch whose closing stages are running.
struct Finishing {
    id: u64,
    batch: Batch,
    done_at: Instant,
}

pub struct Reader {
    pub host: Host,
    layout: Layout,
    ordered: bool,
    prefetch: Option<usize>,
    greatest_depth: usize,
    pub step_time: Duration,
    core: ReaderCore<Batch>,
    ends: BTreeMap<CallId, u64>,
    finishing: VecDeque<Finishing>,
    /// How long its own thread takes over a batch, if it has one.
    pub local_time: Option<Duration>,
    /// The batches for that thread, and since when it has been at the first.
    making: VecDeque<(u64, Span)>,
    making_since: Instant,
    /// The checkpoint to load once the job is open.
    resume: Option<(Cursor, Vec<u64>)>,
    /// The batches that the loop has yet to receive, in all epochs.
    expected: BTreeSet<(Cursor, Span)>,
    pub received: Vec<(u64, Batch)>,
    pub busy_until: Instant,
    pub reassigned: u64,
}

impl Reader {
    pub fn new(
        now: Instant,
        index: usize,
        layout: Layout,
        setup: &Setup,
        prefetch: Option<usize>,
        ordered: bool,
        step_time: Duration,
    ) -> Self {
        let schedule = Schedule::new(
            setup.job.plan.job.plan.sequence(),
            setup.job.plan.job.manifest().records(),
            layout,
        );
        let epoch = |epoch| {
            std::iter::successors(schedule.next(Cursor::start_of(epoch)), |(_, after)| {
                schedule.next(*after)
            })
        };
        Self {
            host: Host::Reader(index),
            layout,
            ordered,
            prefetch,
            greatest_depth: 0,
            step_time,
            core: core(now, setup, layout, ordered, prefetch),
            ends: BTreeMap::new(),
            finishing: VecDeque::new(),
            local_time: None,
            making: VecDeque::new(),
            making_since: now,
            resume: None,
            expected: (0..EPOCHS).flat_map(epoch).map(|(span, after)| (after, span)).collect(),
            received: Vec::new(),
            busy_until: now,
            reassigned: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.expected.is_empty()
    }

    /// How long its loop has waited in all.
    pub fn waited(&mut self, now: Instant) -> Duration {
        self.core.update(now, |steps| steps.totals(now).1)
    }

    pub fn waiting_for(&self) -> String {
        self.core.waiting_for("dispatcher")
    }

    /// Kills the trainer, and starts it again from a checkpoint of its last step.
    pub fn restart(&mut self, network: &mut Network, setup: &Setup) {
        let checkpoint = self.core.update(network.now, |steps| (steps.cursor(), steps.received()));
        self.resume.get_or_insert(checkpoint);
        network.reset(self.host, false);
        self.ends.clear();
        self.finishing.clear();
        self.making.clear();
        self.core = core(network.now, setup, self.layout, self.ordered, self.prefetch);
    }

    pub fn step(&mut self, network: &mut Network, setup: &Setup, tick: bool) -> Result<(), String> {
        let now = network.now;
        while let Some((end, message)) = network.receive(self.host) {
            let Some((&call, _)) = self.ends.iter().find(|(_, own)| **own == end) else { continue };
            match message {
                Message::ReadReply(reply) => self.core.handle_dispatcher_message(now, call, reply),
                Message::FetchReply(reply) => self.core.handle_worker_message(now, call, reply),
                Message::Batch(header, batch) => match setup.finish_time {
                    None => self.core.handle_batch(
                        now,
                        call,
                        &header,
                        Ok(batch),
                        setup.bytes_at_reader(header.id),
                    ),
                    Some(time) => {
                        if self.core.handle_batch_received(now, call, &header) {
                            let finishing = Finishing { id: header.id, batch, done_at: now + time };
                            self.finishing.push_back(finishing);
                        }
                    }
                },
                Message::Closed(error) => self.core.handle_call_ended(now, call, error),
                other => panic!("a reader got {other:?}"),
            }
            self.act(network);
        }
        while let Some(done) = self.finishing.pop_front_if(|first| first.done_at <= now) {
            self.core.handle_batch_finished(
                now,
                done.id,
                Ok(done.batch),
                setup.bytes_at_reader(done.id),
            );
        }
        self.make_locally(network, setup);
        // Without its timers, a reader never learns of a call that was lost in silence.
        if tick && (setup.bug != Some(Bug::HideLostCalls) || self.received.is_empty()) {
            self.core.handle_tick(now);
        }
        if let Some(error) = self.core.failure() {
            return Err(error.to_string());
        }
        if self.core.opened().is_some() && now >= self.busy_until && !self.is_done() {
            self.train(now, setup)?;
        }
        self.act(network);
        Ok(())
    }

    fn make_locally(&mut self, network: &mut Network, setup: &Setup) {
        let Some(time) = self.local_time.filter(|_| self.core.opened().is_some()) else { return };
        let now = network.now;
        if self.making.is_empty() {
            self.making_since = now;
            self.core.set_local_limits(now, LOCAL_LIMITS);
        } else if now - self.making_since >= time
            && let Some((id, span)) = self.making.pop_front()
        {
            self.making_since = now;
            self.core.handle_local_batch(
                now,
                id,
                Ok(setup.records(span)),
                setup.bytes_at_reader(id),
            );
        }
        self.act(network);
    }

    fn train(&mut self, now: Instant, setup: &Setup) -> Result<(), String> {
        let resume = self.resume.take();
        let (taken, buffered, depth) = self.core.update(now, |steps| {
            if let Some((cursor, received)) = &resume {
                steps.seek(*cursor, received);
            }
            if steps.is_epoch_done() {
                steps.seek(Cursor::start_of(steps.cursor().epoch + 1), &[]);
            }
            let (buffered, depth) = (steps.buffered() + self.finishing.len(), steps.depth());
            (steps.take(now), buffered, depth)
        });
        // Credit is not taken back when a large batch lowers the depth.
        self.greatest_depth = self.greatest_depth.max(depth);
        let depth = if setup.has_mixed_sizes() { self.greatest_depth } else { depth };
        // Local batches take no credit, and their number is bounded by the steps that are queued.
        if buffered > depth && self.local_time.is_none() {
            return Err(format!(
                "{:?} holds {buffered} batches with a prefetch of {depth}",
                self.host
            ));
        }
        let Some((span, batch)) = taken.transpose().map_err(|error| error.to_string())? else {
            return Ok(());
        };
        let mut due = self.expected.iter().take(if self.ordered { 1 } else { 64 });
        let due = due.find(|(_, own)| *own == span).copied();
        self.expected.remove(
            &due.ok_or_else(|| format!("{:?} got {span:?} twice or out of turn", self.host))?,
        );
        if batch != setup.records(span) {
            return Err(format!("{:?} got the wrong records for {span:?}", self.host));
        }
        self.received.push((span.epoch, batch));
        self.busy_until = now + self.step_time;
        Ok(())
    }

    fn act(&mut self, network: &mut Network) {
        while let Some(action) = self.core.poll_action() {
            match action {
                Action::CallDispatcher(call) => {
                    self.ends.insert(call, network.connect(self.host, Host::Dispatcher));
                }
                Action::CallWorker(call, address) => {
                    self.ends.insert(
                        call,
                        network.connect(self.host, Host::Worker(address.parse().unwrap())),
                    );
                }
                Action::SendToDispatcher(call, request) => {
                    if let v1::read_request::Kind::Report(report) = &request {
                        self.reassigned = self.reassigned.max(report.reassigned);
                    }
                    network.send(self.ends[&call], Message::Read(request));
                }
                Action::SendToWorker(call, request) => {
                    if let v1::fetch_request::Kind::Wants(v1::Wants { wants }) = &request {
                        for received in &self.finishing {
                            let is_wanted = wants.iter().any(|want| want.id == received.id);
                            assert!(!is_wanted, "a batch is asked for while it is being finished");
                        }
                    }
                    network.send(self.ends[&call], Message::Fetch(request))
                }
                Action::MakeLocally(id, span) => self.making.push_back((id, span)),
                Action::CancelLocally(id) => self.making.retain(|(own, _)| *own != id),
                Action::HangUp(call) => {
                    network.close(self.ends.remove(&call).unwrap(), Error::unavailable("hung up"))
                }
            }
        }
    }
}

fn core(
    now: Instant,
    setup: &Setup,
    layout: Layout,
    ordered: bool,
    prefetch: Option<usize>,
) -> ReaderCore<Batch> {
    let Layout { rank, world_size } = layout;
    let open =
        v1::Open { protocol_version: PROTOCOL_VERSION, rank, world_size, ..Default::default() };
    let sequence = setup.job.plan.job.plan.sequence().clone();
    let steps = Steps::new(Schedule::new(&sequence, 0, layout), ordered, prefetch);
    ReaderCore::new(now, open, sequence, steps)
}
