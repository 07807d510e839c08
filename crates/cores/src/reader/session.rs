//! A reader's call to the dispatcher, which is made again whenever it is lost.

use std::time::{Duration, Instant};

use forebay_plan::{Cursor, Error, ErrorKind, Span};
use forebay_proto::v1::{self, read_request};

use super::{Action, CallId, Outbox, leases::LeaseCache, no_answer};

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// After this long without a message the call counts as lost.
const MAX_SILENCE: Duration = Duration::from_secs(4);
/// A dispatcher that starts or restarts is usually back at once, so the first retries are quick.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
/// The pause before the next `Locate`, after one that found no worker.
const NO_WORKER_DELAY: Duration = Duration::from_millis(50);
/// How long workers may take to register with a dispatcher that has restarted.
const REGISTER_TIME: Duration = Duration::from_secs(10);

/// The call to the dispatcher, and what the reader has learned on it.
pub(super) struct DispatcherSession {
    /// The first request of each call. It gets the job's id once that is known.
    open: v1::Open,
    pub call: Option<CallId>,
    /// Whether the job is open on the current call.
    pub is_open: bool,
    pub opening_progress: v1::Progress,
    /// The most shards indexed, bytes scanned and records measured that any call has told of.
    furthest: [u64; 3],
    pub fleet: v1::Fleet,
    /// When the job was last opened, and how many workers it had before that.
    reopening: (Instant, u32),
    pub notice: v1::Notice,
    pub leases: LeaseCache,
    /// Why the last call ended, until a new one shows that the fault has passed.
    pub last_error: Option<Error>,
    last_heard: Instant,
    next_call_at: Instant,
    next_report_at: Instant,
    next_locate_at: Instant,
    retry_delay: Duration,
    unanswered_locate: Option<UnansweredLocate>,
}

#[derive(Default)]
struct UnansweredLocate {
    /// The workers that it asked to avoid.
    avoided_ids: Vec<u64>,
}

impl DispatcherSession {
    pub fn new(now: Instant, open: v1::Open) -> Self {
        Self {
            open,
            call: None,
            is_open: false,
            opening_progress: v1::Progress::default(),
            furthest: [0; 3],
            fleet: v1::Fleet::default(),
            reopening: (now, 0),
            notice: v1::Notice::default(),
            leases: LeaseCache::default(),
            last_error: None,
            last_heard: now,
            next_call_at: now,
            next_report_at: now,
            next_locate_at: now,
            retry_delay: MIN_RETRY_DELAY,
            unanswered_locate: None,
        }
    }

    pub fn job_id(&self) -> &str {
        &self.open.job_id
    }

    /// The request for a batch of this job.
    pub fn want(&self, id: u64, span: Span, credit: bool) -> v1::Want {
        v1::Want { id, span: Some(span.into()), credit, copies: self.fleet.copies }
    }

    /// Whether the dispatcher is there, and has a worker for the job.
    pub fn can_give_leases(&self) -> bool {
        self.is_open && self.fleet.workers > 0
    }

    /// The job's workers, counting those that may be about to register again.
    pub fn expected_workers(&self, now: Instant) -> usize {
        let (opened_at, earlier) = self.reopening;
        let returning = if now - opened_at < REGISTER_TIME { earlier } else { 0 };
        self.fleet.workers.max(returning) as usize
    }

    /// Whether the opening has got further in any way than ever before.
    pub fn has_got_further(&mut self, progress: &v1::Progress) -> bool {
        let (before, now) = (
            self.furthest,
            [progress.shards_indexed, progress.bytes_scanned, progress.records_measured],
        );
        self.furthest = std::array::from_fn(|index| before[index].max(now[index]));
        self.furthest != before
    }

    pub fn restart_silence_timer(&mut self, now: Instant) {
        self.last_heard = now;
    }

    pub fn handle_opened(&mut self, now: Instant, opened: &v1::Opened) {
        // A restarted dispatcher has to find the same job, though files may have been added.
        self.open.job_id.clone_from(&opened.job_id);
        self.open.listing.clone_from(&opened.listing);
        self.is_open = true;
        self.reopening = (now, self.expected_workers(now) as u32);
        self.last_error = None;
        self.retry_delay = MIN_RETRY_DELAY;
        self.next_report_at = now;
        // A restarted dispatcher counts generations anew, so its first must look like a change.
        self.fleet.generation = u64::MAX;
    }

    pub fn handle_notice(&mut self, notice: v1::Notice) {
        for mismatch in &notice.mismatches {
            if !self.notice.mismatches.contains(mismatch) {
                tracing::warn!("{mismatch}");
            }
        }
        // A restarted dispatcher has to hold the job to the same code.
        if self.open.worker_code.is_empty() {
            self.open.worker_code.clone_from(&notice.worker_code);
        }
        self.notice = notice;
    }

    pub fn handle_fleet(&mut self, mut fleet: v1::Fleet) {
        if fleet.generation != self.fleet.generation {
            self.leases.clear();
        }
        // The known workers may still serve although none is registered, so keep them as busy.
        if fleet.workers == 0 {
            fleet.lookahead = self.fleet.lookahead;
        }
        self.fleet = fleet;
    }

    /// Takes the answer to a `Locate`. `avoided_ids` are the workers that are avoided by now.
    pub fn handle_leases(&mut self, now: Instant, leases: &[v1::Lease], avoided_ids: &[u64]) {
        let locate = self.unanswered_locate.take().unwrap_or_default();
        if leases.is_empty() {
            self.next_locate_at = now + NO_WORKER_DELAY;
        }
        for lease in leases {
            // If the dispatcher was told to avoid a worker and names it anyway, it has no other.
            // If the worker failed only after the question, it is worth asking again.
            let has_failed_since = avoided_ids.contains(&lease.worker_id)
                && !locate.avoided_ids.contains(&lease.worker_id);
            if !has_failed_since {
                self.leases.insert(lease);
            }
        }
    }

    /// Hangs up because of `error`, and sets the time to call again.
    pub fn end_call(&mut self, now: Instant, error: Error, outbox: &mut Outbox) {
        if self.is_open && error.kind() == ErrorKind::Unavailable {
            tracing::info!("lost the dispatcher, and calling it again: {error}");
        }
        if let Some(call) = self.call.take() {
            outbox.push(Action::HangUp(call));
        }
        self.is_open = false;
        self.unanswered_locate = None;
        self.last_error = Some(error);
        self.next_call_at = now + self.retry_delay;
        self.retry_delay = (self.retry_delay * 3 / 2).min(MAX_RETRY_DELAY);
    }

    /// Calls, gives up on a silent call, or sends `report`, if any of these is due. Returns whether
    /// it has sent the report.
    pub fn handle_tick(&mut self, now: Instant, report: v1::Report, outbox: &mut Outbox) -> bool {
        if self.call.is_none() {
            if now >= self.next_call_at {
                self.start_call(now, outbox);
            }
        } else if now - self.last_heard > MAX_SILENCE {
            self.end_call(now, no_answer(), outbox);
        } else if self.is_open && now >= self.next_report_at {
            self.next_report_at = now + REPORT_INTERVAL;
            self.send(read_request::Kind::Report(report), outbox);
            self.leases.forget_before(Cursor { epoch: report.epoch, position: report.position });
            return true;
        }
        false
    }

    /// Only one `Locate` is unanswered at a time, so under load each covers more batches.
    pub fn can_locate(&self, now: Instant) -> bool {
        self.is_open && self.unanswered_locate.is_none() && now >= self.next_locate_at
    }

    /// Asks for the leases of these batches.
    pub fn locate(&mut self, batches: &[Span], avoided_ids: Vec<u64>, outbox: &mut Outbox) {
        debug_assert!(self.is_open && self.unanswered_locate.is_none());
        let batches = batches.iter().map(|&span| span.into()).collect();
        let locate = v1::Locate { batches, avoid: avoided_ids.clone() };
        self.unanswered_locate = Some(UnansweredLocate { avoided_ids });
        self.send(read_request::Kind::Locate(locate), outbox);
    }

    pub fn send(&self, request: read_request::Kind, outbox: &mut Outbox) {
        if let Some(call) = self.call {
            outbox.push(Action::SendToDispatcher(call, request));
        }
    }

    fn start_call(&mut self, now: Instant, outbox: &mut Outbox) {
        let call = outbox.new_call_id();
        self.call = Some(call);
        self.last_heard = now;
        outbox.push(Action::CallDispatcher(call));
        self.send(read_request::Kind::Open(self.open.clone()), outbox);
    }
}
