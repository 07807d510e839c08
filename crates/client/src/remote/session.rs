//! A reader's call to the dispatcher, made again whenever it is lost, and the leases that it brings.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use forebay_plan::{Cursor, Error, ErrorKind, Span};
use forebay_proto::v1::{self, read_request::Kind};

use super::{Action, CallId, Outbox};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// After this long without an answer the call counts as lost.
const SILENCE: Duration = Duration::from_secs(4);
/// A dispatcher that starts or restarts is usually back at once, so the first retries are quick.
const RETRY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));
/// How soon to ask again when there was no worker.
const NO_WORKER_RETRY: Duration = Duration::from_millis(50);

pub(super) struct Session {
    open: v1::Open,
    pub call: Option<CallId>,
    /// Whether the job is open on the current call.
    pub is_open: bool,
    pub progress: v1::Progress,
    pub fleet: v1::Fleet,
    /// Why the last call ended, until another is answered.
    pub problem: Option<Error>,
    heard: Instant,
    /// When to call again, or else to report again.
    due: Instant,
    retry: Duration,
    /// The workers that the unanswered `Locate` asked to avoid.
    locating: Option<Vec<u64>>,
    locate_after: Instant,
    /// Each split's end and worker, by its start.
    leases: BTreeMap<Cursor, (u64, u64)>,
    /// The length of the latest split.
    pub split_len: u64,
}

impl Session {
    pub fn new(now: Instant, open: v1::Open) -> Self {
        Self {
            open,
            call: None,
            is_open: false,
            progress: v1::Progress::default(),
            fleet: v1::Fleet::default(),
            problem: None,
            heard: now,
            due: now,
            retry: RETRY.0,
            locating: None,
            locate_after: now,
            leases: BTreeMap::new(),
            split_len: 1,
        }
    }

    pub fn job_id(&self) -> &str {
        &self.open.job_id
    }

    pub fn heard(&mut self, now: Instant) {
        self.heard = now;
    }

    pub fn handle_opened(&mut self, now: Instant, job_id: &str) {
        job_id.clone_into(&mut self.open.job_id);
        (self.is_open, self.problem, self.retry, self.due) = (true, None, RETRY.0, now);
        // This may be another dispatcher, whose generations mean something else.
        self.fleet.generation = u64::MAX;
    }

    pub fn handle_fleet(&mut self, fleet: v1::Fleet) {
        if fleet.generation != self.fleet.generation {
            self.leases.clear();
        }
        // With no workers on its books, the known ones may still serve, as far ahead as before.
        self.fleet = v1::Fleet {
            lookahead: if fleet.workers == 0 { self.fleet.lookahead } else { fleet.lookahead },
            ..fleet
        };
    }

    /// Keeps the leases, except those on workers that came to be avoided after the question.
    pub fn handle_leases(&mut self, now: Instant, leases: &[v1::Lease], avoid: &[u64]) {
        let asked = self.locating.take().unwrap_or_default();
        if leases.is_empty() {
            self.locate_after = now + NO_WORKER_RETRY;
        }
        for lease in leases
            .iter()
            .filter(|lease| asked.contains(&lease.worker_id) || !avoid.contains(&lease.worker_id))
        {
            let v1::Span { epoch, start, end } = lease.split.unwrap_or_default();
            let split =
                Cursor { epoch, position: start }..Cursor { epoch, position: end.max(start) };
            self.leases.extract_if(split.clone(), |_, _| true).for_each(drop);
            self.leases.insert(split.start, (end, lease.worker_id));
            self.split_len = end.saturating_sub(start).max(1);
        }
    }

    pub fn handle_lost(&mut self, now: Instant, error: Error, outbox: &mut Outbox) {
        if self.is_open && error.kind() == ErrorKind::Unavailable {
            tracing::info!("lost the dispatcher, and calling it again: {error}");
        }
        self.call.take().into_iter().for_each(|call| outbox.push(Action::HangUp(call)));
        (self.is_open, self.locating, self.problem, self.due) =
            (false, None, Some(error), now + self.retry);
        self.retry = (self.retry * 3 / 2).min(RETRY.1);
    }

    pub fn handle_tick(&mut self, now: Instant, report: v1::Report, outbox: &mut Outbox) {
        match self.call {
            Some(_) if now - self.heard > SILENCE => {
                self.handle_lost(now, Error::unavailable("it does not answer"), outbox)
            }
            Some(_) if self.is_open && now >= self.due => {
                self.due = now + REPORT_INTERVAL;
                self.tell(Kind::Report(report), outbox);
                let passed = Cursor { epoch: report.epoch, position: report.position };
                self.leases.retain(|start, (end, _)| Cursor { position: *end, ..*start } >= passed);
            }
            None if now >= self.due => {
                let call = outbox.new_call();
                (self.call, self.heard) = (Some(call), now);
                outbox.push(Action::CallDispatcher(call));
                self.tell(Kind::Open(self.open.clone()), outbox);
            }
            _ => {}
        }
    }

    /// The worker that has a batch's split, if that is known.
    pub fn worker_for(&self, span: Span) -> Option<u64> {
        let (start, &(end, worker)) =
            self.leases.range(..=Cursor { epoch: span.epoch, position: span.start }).next_back()?;
        (start.epoch == span.epoch && span.start < end).then_some(worker)
    }

    pub fn forget_worker(&mut self, worker: u64) {
        self.leases.retain(|_, lease| lease.1 != worker);
    }

    /// One question is open at a time, which batches them under load.
    pub fn can_locate(&self, now: Instant) -> bool {
        self.is_open && self.locating.is_none() && now >= self.locate_after
    }

    pub fn locate(&mut self, batches: Vec<v1::Span>, avoid: Vec<u64>, outbox: &mut Outbox) {
        self.locating = Some(avoid.clone());
        self.tell(Kind::Locate(v1::Locate { batches, avoid }), outbox);
    }

    pub fn tell(&self, request: Kind, outbox: &mut Outbox) {
        self.call
            .into_iter()
            .for_each(|call| outbox.push(Action::TellDispatcher(call, request.clone())));
    }
}
