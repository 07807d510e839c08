//! What a reader does about workers that are late, leaving or lost.
//!
//! A lost worker's batches are made again elsewhere. One of them may be what killed it, so each is
//! then made alone, and one that is with a third lost worker fails the job.

use std::time::{Duration, Instant};

use forebay_plan::{Error, ErrorKind};
use forebay_proto::v1::{self, read_request};

use super::{CallId, Core, core::Missing, peers::Peer};

const MAX_STRIKES: u32 = 3;
/// A job that no worker has served yet is given up after this many have refused it.
const MAX_REFUSALS: u32 = 8;
/// Lets a wave of restarts show itself, before the last try and again before the verdict.
const LAST_TRY_DELAY: Duration = Duration::from_secs(1);
/// A strike counts only against a worker that was heard from this shortly before it got the batch,
/// so that a network outage blames no record.
const PROOF_OF_LIFE: Duration = Duration::from_millis(500);
const STORAGE_RETRY: Duration = Duration::from_secs(1);
/// A batch is late when it has held the reader up this many times as long as others take.
const LATE_FACTOR: u32 = 4;
const MIN_LATE: Duration = Duration::from_millis(500);
/// The same before any other worker has delivered.
const FIRST_LATE: Duration = Duration::from_secs(1);
/// A draining worker keeps its work ahead this long, as the trainer may yet take it.
const DRAIN_GRACE: Duration = Duration::from_secs(1);
/// A longer gap between ticks means that this process was suspended.
const SUSPENDED: Duration = Duration::from_secs(2);

impl Peer {
    pub(super) fn is_known_alive(&self, now: Instant) -> bool {
        self.call
            .as_ref()
            .and_then(|call| call.heard)
            .is_some_and(|heard| now - heard <= PROOF_OF_LIFE)
    }
}

impl<B> Core<B> {
    /// A call of either kind has ended with `error`.
    pub fn handle_lost(&mut self, now: Instant, call: CallId, mut error: Error) {
        let mut passing = error.kind() == ErrorKind::Unavailable;
        if self.session.call == Some(call) {
            self.session.handle_lost(now, error.clone(), &mut self.outbox);
        } else if let Some((worker, peer)) = self.peers.on(call) {
            let Some(call) = peer.hang_up(&mut self.outbox) else { return };
            let unexpected = peer.draining_since.is_none() && !call.wants.is_empty();
            if unexpected && peer.problem.is_none() {
                tracing::warn!(
                    "lost worker {} ({error}); its batches will be made again",
                    peer.address
                );
            }
            peer.fail(now, error.clone());
            if !passing {
                error = error.context(format_args!("worker {}", peer.address));
                passing = !self.all_refuse(now);
            }
            self.session.forget_worker(worker);
            if unexpected && call.ready && error.kind() == ErrorKind::Unavailable {
                self.losses += 1;
                call.wants.keys().for_each(|&id| self.strike(now, id));
            }
            call.wants.into_keys().for_each(|id| self.unassign(id, worker));
        } else {
            return;
        }
        if !passing {
            self.fail(error);
        }
        self.advance(now);
    }

    /// Completes "waiting for ...".
    pub fn waiting_for(&self, dispatcher: &str) -> String {
        let asked = self
            .missing
            .values()
            .next()
            .and_then(|missing| self.peers.by_id.get(missing.workers.first()?));
        if let Some(peer) = asked.filter(|peer| {
            peer.problem.is_none() && peer.call.as_ref().is_some_and(|call| call.ready)
        }) {
            return format!(
                "worker {} to make the next batch; add workers if it is busy",
                peer.address
            );
        }
        let v1::Progress { shards_indexed, shards, workers } = self.session.progress;
        let no_worker = format!(
            "a worker: the dispatcher at {dispatcher} has none; start `forebay worker --dispatcher {dispatcher}`"
        );
        let troubled = self
            .peers
            .by_id
            .values()
            .filter(|peer| peer.problem.is_some())
            .max_by_key(|peer| peer.retry_at);
        match (&self.session.problem, self.session.is_open, asked.or(troubled)) {
            (Some(problem), ..) if problem.path().is_some() => format!("storage: {problem}"),
            (Some(problem), ..) => {
                format!("the dispatcher at {dispatcher}: {problem}; check that it runs there")
            }
            (None, false, _) if shards == 0 => {
                format!("the dispatcher at {dispatcher} to answer and list the files")
            }
            (None, false, _) if workers == 0 => no_worker,
            (None, false, _) => format!(
                "the first scan of the data: {shards_indexed} of {shards} shards are indexed"
            ),
            (None, true, Some(peer)) if self.session.fleet.workers > 0 => match &peer.problem {
                Some(problem) if problem.path().is_some() => {
                    format!("storage, which worker {} cannot read: {problem}", peer.address)
                }
                problem => format!(
                    "worker {}: {}; check that this machine can reach it, or set its --advertise",
                    peer.address,
                    problem.as_ref().map_or("it does not answer", Error::message)
                ),
            },
            (None, true, _) if self.session.fleet.unable_workers > 0 => format!(
                "a worker that may run this pipeline's Python: none of the {} does; name its module in their --allow-python",
                self.session.fleet.unable_workers
            ),
            (None, true, _) => no_worker,
        }
    }

    /// A worker could not make a batch. A store that is down for one worker may be up for another.
    pub(super) fn handle_failure(&mut self, now: Instant, worker: u64, id: u64, error: Error) {
        if error.kind() != ErrorKind::Unavailable {
            return self.arrive(worker, id, Err(error), 0);
        }
        if let Some(peer) = self.peers.by_id.get_mut(&worker) {
            peer.revoke(|own, _| own == id, &mut self.outbox);
            peer.fail(now, error);
        }
        self.session.forget_worker(worker);
        self.unassign(id, worker);
        self.missing.entry(id).and_modify(|missing| missing.not_before = Some(now + STORAGE_RETRY));
    }

    /// A second worker has made a batch before `late` did, so the rest of its work moves too.
    pub(super) fn handle_overtaken(&mut self, now: Instant, late: u64) {
        if let Some(peer) = self.peers.by_id.get_mut(&late) {
            tracing::info!(
                "worker {} is late, so its batches are being made elsewhere",
                peer.address
            );
            peer.avoid(now);
        }
        self.session.forget_worker(late);
        self.withdraw(late, |_, _| true);
    }

    /// Whether the job is at fault rather than some workers, such as one with too little memory.
    fn all_refuse(&self, now: Instant) -> bool {
        let refuses = |peer: &&Peer| {
            peer.is_avoided(now)
                && peer
                    .problem
                    .as_ref()
                    .is_some_and(|problem| problem.kind() != ErrorKind::Unavailable)
        };
        let refusals = self.peers.by_id.values().filter(refuses).count() as u32;
        refusals >= self.session.fleet.workers
            || (refusals >= MAX_REFUSALS && self.totals.bytes == 0)
    }

    /// The dispatcher went down too, so the workers were not lost to a record.
    pub(super) fn pardon(&mut self) {
        self.missing.values_mut().for_each(|missing| missing.strikes = missing.strikes.min(1));
    }

    pub(super) fn check_timers(&mut self, now: Instant) {
        if now - std::mem::replace(&mut self.ticked, now) > SUSPENDED {
            self.session.heard(now);
            self.peers.forgive(now);
            self.blocking = None;
        }
        let can_forget = self.session.is_open && self.session.fleet.workers > 0;
        for call in self.peers.handle_tick(now, can_forget, &mut self.outbox) {
            self.handle_lost(now, call, Error::unavailable("it does not answer"));
        }
        let overdue =
            |peer: &Peer| peer.draining_since.is_some_and(|since| now - since > DRAIN_GRACE);
        let draining: Vec<_> =
            self.peers.by_id.iter().filter(|(_, peer)| overdue(peer)).map(|(id, _)| *id).collect();
        draining.into_iter().for_each(|worker| self.withdraw(worker, |_, credit| !credit));
        self.ask_second_worker(now);
        let is_guilty =
            |missing: &Missing| missing.strikes >= MAX_STRIKES && missing.not_before <= Some(now);
        let guilty = self.missing.iter().find(|(_, missing)| is_guilty(missing));
        if let Some(span) =
            guilty.and_then(|(id, _)| self.steps.pending(*id)).filter(|_| self.session.is_open)
        {
            self.session.tell(read_request::Kind::Blame(span.into()), &mut self.outbox);
        }
    }

    /// The unasked batches that may be asked for now.
    pub(super) fn askable(&mut self, now: Instant, credit_end: u64) -> Vec<u64> {
        let suspect =
            (self.losses > 0).then(|| self.missing.iter().find(|(_, missing)| missing.strikes > 0));
        let suspect = suspect.flatten().map(|(id, _)| *id);
        if suspect.is_none() {
            self.losses = 0;
        }
        let is_askable = |id: &u64| {
            let missing = &self.missing[id];
            let in_turn = match missing.strikes {
                // After a second loss nothing past the suspect is started, which bounds the damage.
                0 => self.losses < 2 || Some(*id) < suspect,
                MAX_STRIKES.. => false,
                strikes => {
                    Some(*id) == suspect
                        && *id < credit_end
                        && (strikes == 1 || self.session.is_open)
                }
            };
            in_turn && missing.not_before.is_none_or(|time| now >= time)
        };
        self.unasked.iter().copied().filter(is_askable).collect()
    }

    /// Has a late batch made by a second worker as well. Whichever comes first counts.
    fn ask_second_worker(&mut self, now: Instant) {
        let Some((id, since)) = self.blocking else { return };
        let Some(&[first]) = self
            .missing
            .get(&id)
            .filter(|missing| missing.strikes == 0)
            .map(|missing| &missing.workers[..])
        else {
            return;
        };
        let others = self
            .peers
            .by_id
            .iter()
            .filter(|(worker, peer)| **worker != first && !peer.is_avoided(now));
        let usual = median(others.clone().filter_map(|(_, peer)| peer.slowest));
        let late = usual.map_or(FIRST_LATE, |usual| (usual * LATE_FACTOR).max(MIN_LATE));
        let second = others.max_by_key(|(_, peer)| peer.call.as_ref().and_then(|call| call.heard));
        if let Some(second) = second.map(|(worker, _)| *worker).filter(|_| now - since > late) {
            self.totals.reassigned += u64::from(self.assign(now, id, second, true));
        }
    }

    fn strike(&mut self, now: Instant, id: u64) {
        if let Some(missing) = self.missing.get_mut(&id) {
            missing.strikes += 1;
            missing.not_before =
                (missing.strikes >= MAX_STRIKES - 1).then_some(now + LAST_TRY_DELAY);
        }
    }

    /// Takes back the wants whose id and credit meet `condition`, to be asked of another worker.
    pub(super) fn withdraw(&mut self, worker: u64, condition: impl Fn(u64, bool) -> bool) {
        let Some(peer) = self.peers.by_id.get_mut(&worker) else { return };
        for id in peer.revoke(condition, &mut self.outbox) {
            self.unassign(id, worker);
        }
    }

    fn unassign(&mut self, id: u64, worker: u64) {
        let Some(missing) = self.missing.get_mut(&id) else { return };
        missing.workers.retain(|own| *own != worker);
        if missing.workers.is_empty() {
            self.unasked.insert(id);
            self.totals.reassigned += 1;
        }
        self.blocking = self.blocking.filter(|(blocking, _)| *blocking != id);
    }

    /// Ends every call. Batches that have arrived can still be taken.
    fn fail(&mut self, error: Error) {
        self.session.handle_lost(self.ticked, error.clone(), &mut self.outbox);
        self.peers.by_id.values_mut().for_each(|peer| drop(peer.hang_up(&mut self.outbox)));
        self.failure.get_or_insert(error);
    }
}

fn median(times: impl Iterator<Item = Duration>) -> Option<Duration> {
    let mut times: Vec<_> = times.collect();
    times.sort_unstable();
    times.get(times.len() / 2).copied()
}
