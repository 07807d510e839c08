//! The workers that a reader knows, and its calls to them.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use forebay_plan::{Error, ErrorKind};
use forebay_proto::{
    PROTOCOL_VERSION,
    v1::{self, fetch_request},
};

use super::{Action, CallId, Outbox};

/// A worker that owes an answer is pinged after this much silence, and is lost after the maximum.
const PING_AFTER: Duration = Duration::from_secs(1);
const MAX_SILENCE: Duration = Duration::from_secs(4);
/// No batch counts as late before the reader has waited this long for it.
pub(super) const MIN_LATE_AFTER: Duration = Duration::from_millis(500);
/// A worker that was heard from this recently is taken to be alive.
const JUST_HEARD: Duration = Duration::from_millis(500);
/// A worker that failed is not called at all for this long.
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// Other workers are preferred to one that failed for this long, doubled for each earlier time.
const FIRST_AVOIDANCE: Duration = Duration::from_secs(10);
const MAX_DOUBLINGS: u32 = 4;
/// An unused call is closed after the first of these, and its worker forgotten after the second.
const CLOSE_IDLE_AFTER: Duration = Duration::from_secs(30);
const FORGET_IDLE_AFTER: Duration = Duration::from_secs(300);
const MAX_CALLS: usize = 256;

/// A want that a worker has yet to answer.
#[derive(Clone, Copy)]
pub(super) struct SentWant {
    pub id: u64,
    pub has_credit: bool,
}

/// One `Fetch` call.
pub(super) struct FetchCall {
    id: CallId,
    /// Whether the worker has said that it has the job.
    pub has_loaded_job: bool,
    /// By the id of their batch.
    pub wants: BTreeMap<u64, SentWant>,
    last_heard: Option<Instant>,
    /// Since when the worker has owed an answer and sent nothing.
    silent_since: Option<Instant>,
    /// Whether a ping, or the hello, has had no answer yet.
    is_pinged: bool,
    /// The number in its last pong.
    progress: u64,
    /// Whether that differed from the one before, so that a batch may be waiting for a large block.
    pub is_unpacking: bool,
    /// What its last pong said that its reads are waiting for, if anything.
    pub waiting_for: String,
}

impl FetchCall {
    /// Starts or stops the silence timer, and returns its reading. A worker owes an answer only
    /// while it has credit or a ping, so nothing is sent while the trainer pauses.
    fn update_silence(&mut self, now: Instant) -> Option<Duration> {
        if self.wants.values().any(|want| want.has_credit) {
            self.silent_since.get_or_insert(now);
        } else if !self.is_pinged {
            self.silent_since = None;
        }
        self.silent_since.map(|since| now - since)
    }
}

/// How far a worker can be relied on, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Health {
    FailedAndAvoided,
    Failed,
    Avoided,
    Good,
}

/// A worker that a lease has named.
pub(super) struct KnownWorker {
    pub id: u64,
    pub address: String,
    pub call: Option<FetchCall>,
    pub draining_since: Option<Instant>,
    /// Why it last failed, until it delivers a batch again.
    pub last_error: Option<Error>,
    /// The longest that its recent batches took to make, or kept the reader waiting.
    pub batch_time: Option<Duration>,
    last_used: Instant,
    callable_at: Instant,
    avoided_until: Instant,
    times_avoided: u32,
    /// Whether it has been abandoned as late, and has made no batch promptly since.
    pub was_abandoned: bool,
}

impl KnownWorker {
    fn new(now: Instant, id: u64) -> Self {
        Self {
            id,
            address: String::new(),
            call: None,
            draining_since: None,
            last_error: None,
            batch_time: None,
            last_used: now,
            callable_at: now,
            avoided_until: now,
            times_avoided: 0,
            was_abandoned: false,
        }
    }

    pub fn is_draining(&self) -> bool {
        self.draining_since.is_some()
    }

    /// Whether any other worker is preferred to it.
    pub fn is_avoided(&self, now: Instant) -> bool {
        now < self.avoided_until || self.is_draining()
    }

    pub fn is_callable(&self, now: Instant) -> bool {
        now >= self.callable_at
    }

    /// Whether it has accepted its call, and has not failed since its last batch.
    pub fn is_serving(&self) -> bool {
        self.last_error.is_none() && self.call.as_ref().is_some_and(|call| call.has_loaded_job)
    }

    pub fn has_delivered(&self) -> bool {
        self.batch_time.is_some()
    }

    pub fn is_unpacking(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.is_unpacking)
    }

    /// Whether it has lately said that it will not run the job.
    pub fn has_refused(&self, now: Instant) -> bool {
        let is_refusal = |error: &Error| error.kind() != ErrorKind::Unavailable;
        self.is_avoided(now)
            && self.call.is_none()
            && self.last_error.as_ref().is_some_and(is_refusal)
    }

    pub fn health(&self, now: Instant) -> Health {
        match (&self.last_error, self.is_avoided(now)) {
            (Some(_), true) => Health::FailedAndAvoided,
            (Some(_), false) => Health::Failed,
            (None, true) => Health::Avoided,
            (None, false) => Health::Good,
        }
    }

    /// When it last sent anything on its present call.
    pub fn last_heard(&self) -> Option<Instant> {
        self.call.as_ref()?.last_heard
    }

    pub fn was_just_heard(&self, now: Instant) -> bool {
        self.last_heard().is_some_and(|heard| now - heard <= JUST_HEARD)
    }

    /// Whether it has owed an answer, and sent nothing, for longer than this.
    pub fn is_silent_for(&self, now: Instant, time: Duration) -> bool {
        let call = self.call.as_ref().filter(|call| call.has_loaded_job);
        call.and_then(|call| call.silent_since).is_some_and(|since| now - since > time)
    }

    /// Starts to avoid it, unless that has begun already.
    pub fn avoid(&mut self, now: Instant) {
        if now >= self.avoided_until {
            let doublings = self.times_avoided.min(MAX_DOUBLINGS);
            self.avoided_until = now + FIRST_AVOIDANCE * (1 << doublings);
            self.times_avoided += 1;
        }
    }

    pub fn handle_error(&mut self, now: Instant, error: Error) {
        self.avoid(now);
        self.callable_at = now + RETRY_DELAY;
        self.last_error = Some(error);
    }

    pub fn handle_sign_of_life(&mut self, now: Instant) {
        if let Some(call) = &mut self.call {
            call.last_heard = Some(now);
            call.silent_since = None;
            call.is_pinged = false;
        }
    }

    /// Returns whether the worker has got on with unpacking a block.
    pub fn handle_pong(&mut self, pong: v1::Pong) -> bool {
        let Some(call) = &mut self.call else { return false };
        call.is_unpacking = call.progress != pong.progress;
        call.progress = pong.progress;
        call.waiting_for = pong.waiting_for;
        call.is_unpacking
    }

    pub fn handle_ready(&mut self) {
        if let Some(call) = &mut self.call {
            call.has_loaded_job = true;
        }
    }

    pub fn handle_want_answered(&mut self, id: u64) {
        if let Some(call) = &mut self.call {
            call.wants.remove(&id);
        }
    }

    /// Keeps the longest time, which fades by an eighth with each batch.
    pub fn record_batch_time(&mut self, time: Duration) {
        let faded = self.batch_time.unwrap_or_default() * 7 / 8;
        self.batch_time = Some(time.max(faded));
        self.was_abandoned &= time > MIN_LATE_AFTER;
    }

    /// Asks for a sign of life, unless one has been asked for.
    pub fn ping(&mut self, now: Instant, outbox: &mut Outbox) {
        if let Some(call) = &mut self.call
            && !call.is_pinged
        {
            call.is_pinged = true;
            call.silent_since.get_or_insert(now);
            outbox.push(Action::SendToWorker(call.id, fetch_request::Kind::Ping(v1::Ping {})));
        }
    }

    /// Sends a want, if it is new or adds credit.
    pub fn want(&mut self, now: Instant, want: v1::Want, outbox: &mut Outbox) {
        let v1::Want { id, credit, .. } = want;
        let Some(call) = &mut self.call else { return };
        if call.wants.get(&id).is_some_and(|sent| sent.has_credit || !credit) {
            return;
        }
        call.wants.insert(id, SentWant { id, has_credit: credit });
        self.last_used = now;
        let wants = v1::Wants { wants: vec![want] };
        outbox.push(Action::SendToWorker(call.id, fetch_request::Kind::Wants(wants)));
    }

    /// Revokes the wants that meet `condition`, and returns their ids.
    pub fn revoke(
        &mut self,
        condition: impl Fn(SentWant) -> bool,
        outbox: &mut Outbox,
    ) -> Vec<u64> {
        let Some(call) = &mut self.call else { return Vec::new() };
        let revoked = call.wants.extract_if(.., |_, want| condition(*want));
        let ids: Vec<u64> = revoked.map(|(id, _)| id).collect();
        if !ids.is_empty() {
            let revoke = v1::Revoke { ids: ids.clone() };
            outbox.push(Action::SendToWorker(call.id, fetch_request::Kind::Revoke(revoke)));
        }
        ids
    }

    /// Ends its call, and returns it with the wants that were never answered.
    pub fn hang_up(&mut self, outbox: &mut Outbox) -> Option<FetchCall> {
        let call = self.call.take()?;
        outbox.push(Action::HangUp(call.id));
        Some(call)
    }

    fn start_call(&mut self, now: Instant, job_id: &str, outbox: &mut Outbox) -> CallId {
        let id = outbox.new_call_id();
        self.call = Some(FetchCall {
            id,
            has_loaded_job: false,
            wants: BTreeMap::new(),
            last_heard: None,
            silent_since: Some(now),
            is_pinged: true,
            progress: 0,
            is_unpacking: false,
            waiting_for: String::new(),
        });
        self.last_used = now;
        let hello = v1::Hello {
            protocol_version: PROTOCOL_VERSION,
            job_id: job_id.into(),
            reader_finishes: true,
        };
        outbox.push(Action::CallWorker(id, self.address.clone()));
        outbox.push(Action::SendToWorker(id, fetch_request::Kind::Hello(hello)));
        id
    }

    fn is_on_call(&self, id: CallId) -> bool {
        self.call.as_ref().is_some_and(|call| call.id == id)
    }

    fn has_idle_call(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.wants.is_empty())
    }
}

#[derive(Default)]
pub(super) struct KnownWorkers {
    by_id: BTreeMap<u64, KnownWorker>,
    /// The worker of each call. A call that was hung up stays here until the next tick.
    ids_by_call: BTreeMap<CallId, u64>,
}

impl KnownWorkers {
    /// Adds a worker that a lease names, or updates it.
    pub fn add(&mut self, now: Instant, id: u64, address: &str) {
        let worker = self.by_id.entry(id).or_insert_with(|| KnownWorker::new(now, id));
        address.clone_into(&mut worker.address);
        worker.last_used = now;
    }

    pub fn get(&self, id: u64) -> Option<&KnownWorker> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut KnownWorker> {
        self.by_id.get_mut(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &KnownWorker> {
        self.by_id.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut KnownWorker> {
        self.by_id.values_mut()
    }

    /// The worker on a call, unless the call has been hung up.
    pub fn on_call(&mut self, call: CallId) -> Option<&mut KnownWorker> {
        let id = *self.ids_by_call.get(&call)?;
        self.get_mut(id).filter(|worker| worker.is_on_call(call))
    }

    pub fn avoided_ids(&self, now: Instant) -> Vec<u64> {
        self.iter().filter(|worker| worker.is_avoided(now)).map(|worker| worker.id).collect()
    }

    pub fn latest_to_fail(&self) -> Option<&KnownWorker> {
        let failed = self.iter().filter(|worker| worker.last_error.is_some());
        failed.max_by_key(|worker| worker.callable_at)
    }

    /// Returns a worker with a call, which is started if there is none. Returns `None` if the
    /// worker has only just failed, or there is no room for another call.
    pub fn connect(
        &mut self,
        now: Instant,
        id: u64,
        job_id: &str,
        outbox: &mut Outbox,
    ) -> Option<&mut KnownWorker> {
        let worker = self.get(id)?;
        if !worker.is_callable(now) {
            return None;
        }
        if worker.call.is_none() {
            if !self.make_room_for_call(outbox) {
                return None;
            }
            let call = self.get_mut(id)?.start_call(now, job_id, outbox);
            self.ids_by_call.insert(call, id);
        }
        self.get_mut(id)
    }

    /// At the limit of calls, closes the one that has been idle longest. Returns `false` if none is.
    fn make_room_for_call(&mut self, outbox: &mut Outbox) -> bool {
        if self.iter().filter(|worker| worker.call.is_some()).count() < MAX_CALLS {
            return true;
        }
        let idle = self.iter_mut().filter(|worker| worker.has_idle_call());
        let Some(longest_idle) = idle.min_by_key(|worker| worker.last_used) else { return false };
        longest_idle.hang_up(outbox);
        true
    }

    /// Closes idle calls and pings quiet workers. Returns the calls that have been silent too long.
    pub fn handle_tick(
        &mut self,
        now: Instant,
        may_forget_workers: bool,
        outbox: &mut Outbox,
    ) -> Vec<CallId> {
        let mut silent_calls = Vec::new();
        for worker in self.iter_mut() {
            let is_unneeded = worker.is_draining() || now - worker.last_used > CLOSE_IDLE_AFTER;
            if worker.has_idle_call() && is_unneeded {
                worker.hang_up(outbox);
            }
            let Some(call) = &mut worker.call else { continue };
            match call.update_silence(now) {
                Some(silence) if silence > MAX_SILENCE => silent_calls.push(call.id),
                Some(silence) if silence >= PING_AFTER => worker.ping(now, outbox),
                _ => {}
            }
        }
        if may_forget_workers {
            self.by_id.retain(|_, worker| {
                worker.call.is_some() || now - worker.last_used < FORGET_IDLE_AFTER
            });
        }
        self.ids_by_call
            .retain(|&call, id| self.by_id.get(id).is_some_and(|worker| worker.is_on_call(call)));
        silent_calls
    }

    pub fn restart_silence_timers(&mut self, now: Instant) {
        for worker in self.iter_mut() {
            if let Some(call) = &mut worker.call
                && call.silent_since.is_some()
            {
                call.silent_since = Some(now);
            }
        }
    }
}
