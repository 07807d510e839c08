//! Measures where a job's threads spend their time.

use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use forebay_transforms::{Cost, Program};
use parking_lot::Mutex;

use crate::pool::Lane;

/// Work is counted only when its task pauses, so it can offset idleness from this long before.
const MAX_LAG: Duration = Duration::from_millis(250);

/// The work of all jobs in this process: threads that serve another job are not idle.
static ALL_BUSY_NANOS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Meter {
    threads: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How many wait, by [`Wait`], and since when there have been both kinds.
    waiting: [usize; 2],
    since: Option<Instant>,
    /// How long that has been so since the last batch.
    waited: Duration,
    /// Work that no such wait has been set against yet.
    surplus: Duration,
    /// The totals as of the last batch.
    stages: Vec<Duration>,
    busy: Duration,
    all_busy_nanos: u64,
}

impl State {
    fn settle(&mut self) {
        let now = Instant::now();
        self.waited += self.since.map_or(Duration::ZERO, |since| now - since);
        self.since = (!self.waiting.contains(&0)).then_some(now);
    }
}

/// Storage holds a job up only while both wait: a part may also wait for decompression, and a read
/// may be early.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    Part,
    Read,
}

/// One wait, which also ends if its task is cancelled.
struct Waiting<'a>(&'a Meter, Wait);

impl<'a> Waiting<'a> {
    fn new(meter: &'a Meter, wait: Wait) -> Self {
        let mut state = meter.state.lock();
        state.waiting[wait as usize] += 1;
        state.settle();
        Self(meter, wait)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.waiting[self.1 as usize] -= 1;
        state.settle();
    }
}

impl Meter {
    pub fn new(threads: usize) -> Self {
        let state = State { all_busy_nanos: ALL_BUSY_NANOS.load(Relaxed), ..State::default() };
        Self { threads, state: Mutex::new(state) }
    }

    /// Awaits records. One that has them at once reads no clock.
    pub async fn watch<T>(&self, wait: Wait, records: impl Future<Output = T>) -> T {
        let (mut records, mut waiting) = (pin!(records), None);
        poll_fn(|context| {
            drop(waiting.take());
            let poll = records.as_mut().poll(context);
            waiting = poll.is_pending().then(|| Waiting::new(self, wait));
            poll
        })
        .await
    }

    /// What the job has spent since the last call.
    pub fn take(&self, program: &Program, lane: &Lane) -> Cost {
        let state = &mut *self.state.lock();
        state.settle();
        state.stages.resize(program.times().len(), Duration::ZERO);
        let since = |(total, last): (Duration, &mut Duration)| {
            total.saturating_sub(std::mem::replace(last, total))
        };
        let stages = program.times().zip(&mut state.stages).map(since).collect();
        let busy = since((lane.busy(), &mut state.busy));

        let nanos = busy.as_nanos() as u64;
        let all = ALL_BUSY_NANOS.fetch_add(nanos, Relaxed).wrapping_add(nanos);
        let all = all.wrapping_sub(std::mem::replace(&mut state.all_busy_nanos, all));
        let worked = Duration::from_nanos(all) + state.surplus;
        let offered = std::mem::take(&mut state.waited) * self.threads as u32;
        state.surplus = worked.saturating_sub(offered).min(MAX_LAG * self.threads as u32);
        Cost { stages, busy, stalled: offered.saturating_sub(worked), threads: self.threads }
    }
}
