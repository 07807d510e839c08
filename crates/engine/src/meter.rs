//! Measures where a job's threads spend their time, and how long storage leaves them idle.

use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use forebay_transforms::Cost;
use parking_lot::Mutex;

/// A task's time is counted only when it pauses, which can be this long after it began.
const MAX_LAG: Duration = Duration::from_millis(250);

/// The busy time of all jobs in this process. Threads that serve another job are not idle.
static PROCESS_BUSY_NANOS: AtomicU64 = AtomicU64::new(0);

/// What a task can wait for. Storage holds a job up only while there are waits of both kinds: a
/// part may be waiting for decompression, and a read may be ahead of need.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    /// A part waits for its records.
    Records,
    /// A read waits for storage.
    Storage,
}

/// One job's times.
pub(crate) struct Meter {
    threads: usize,
    readings: Mutex<Readings>,
}

#[derive(Default)]
struct Readings {
    /// How many tasks wait, by kind of [`Wait`].
    waiting: [usize; 2],
    /// Set while storage holds the job up.
    held_up_since: Option<Instant>,
    /// How long it has done so since the last batch.
    held_up: Duration,
    /// Busy time that was counted late, and so may belong to the next stretch of waiting.
    carried_busy: Duration,
    /// The totals as of the last batch.
    stage_totals: Vec<Duration>,
    busy_total: Duration,
    process_busy_nanos: u64,
}

impl Readings {
    /// Brings `held_up` up to now. Call it after every change of `waiting`.
    fn update(&mut self) {
        let now = Instant::now();
        if let Some(since) = self.held_up_since {
            self.held_up += now - since;
        }
        self.held_up_since = (!self.waiting.contains(&0)).then_some(now);
    }
}

/// One wait, which also ends if its task is cancelled.
struct Waiting<'a> {
    meter: &'a Meter,
    wait: Wait,
}

impl<'a> Waiting<'a> {
    fn new(meter: &'a Meter, wait: Wait) -> Self {
        let mut readings = meter.readings.lock();
        readings.waiting[wait as usize] += 1;
        readings.update();
        Self { meter, wait }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut readings = self.meter.readings.lock();
        readings.waiting[self.wait as usize] -= 1;
        readings.update();
    }
}

impl Meter {
    pub fn new(threads: usize) -> Self {
        let process_busy_nanos = PROCESS_BUSY_NANOS.load(Relaxed);
        let readings = Readings { process_busy_nanos, ..Readings::default() };
        Self { threads, readings: Mutex::new(readings) }
    }

    /// Awaits `future`, counting the time in which it is pending. One that is ready reads no clock.
    pub async fn measure<T>(&self, wait: Wait, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        let mut waiting = None;
        poll_fn(|context| {
            drop(waiting.take());
            let poll = future.as_mut().poll(context);
            if poll.is_pending() {
                waiting = Some(Waiting::new(self, wait));
            }
            poll
        })
        .await
    }

    /// Runs `work`, which blocks, and counts all its time.
    pub fn measure_blocking<T>(&self, wait: Wait, work: impl FnOnce() -> T) -> T {
        let _waiting = Waiting::new(self, wait);
        work()
    }

    /// What the job has spent since the last call, given its totals: in each stage, and in all.
    pub fn take_cost(&self, stage_totals: impl Iterator<Item = Duration>, busy: Duration) -> Cost {
        let readings = &mut *self.readings.lock();
        readings.update();
        let mut stages = Vec::with_capacity(readings.stage_totals.len());
        for (index, total) in stage_totals.enumerate() {
            if index == readings.stage_totals.len() {
                readings.stage_totals.push(Duration::ZERO);
            }
            stages.push(advance(&mut readings.stage_totals[index], total));
        }
        let busy = advance(&mut readings.busy_total, busy);

        let own_nanos = busy.as_nanos() as u64;
        let process_total =
            PROCESS_BUSY_NANOS.fetch_add(own_nanos, Relaxed).wrapping_add(own_nanos);
        let process_nanos = process_total.wrapping_sub(readings.process_busy_nanos);
        readings.process_busy_nanos = process_total;

        // The threads were idle for as much of the wait as they did not spend on any job.
        let threads = self.threads as u32;
        let worked = Duration::from_nanos(process_nanos) + readings.carried_busy;
        let available = std::mem::take(&mut readings.held_up) * threads;
        readings.carried_busy = worked.saturating_sub(available).min(MAX_LAG * threads);
        Cost { stages, busy, stalled: available.saturating_sub(worked), threads: self.threads }
    }
}

/// Moves `last` on to `total`, and returns the difference. Two batches that finish together may
/// bring their totals in either order.
fn advance(last: &mut Duration, total: Duration) -> Duration {
    let difference = total.saturating_sub(*last);
    *last += difference;
    difference
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_batch_gets_what_was_spent_since_the_one_before() {
        let meter = Meter::new(2);
        let take = |stage, busy| {
            let totals = [Duration::from_nanos(stage)].into_iter();
            let cost = meter.take_cost(totals, Duration::from_nanos(busy));
            (cost.stages[0].as_nanos(), cost.busy.as_nanos(), cost.stalled.as_nanos())
        };
        let costs = [take(3, 5), take(7, 20), take(6, 19), take(8, 21)];
        assert_eq!(costs, [(3, 5, 0), (4, 15, 0), (0, 0, 0), (1, 1, 0)]);
    }

    #[test]
    fn storage_holds_a_job_up_only_while_a_part_and_a_read_both_wait() {
        let meter = Meter::new(1);
        let is_held_up = || meter.readings.lock().held_up_since.is_some();
        let part = Waiting::new(&meter, Wait::Records);
        assert!(!is_held_up());
        let _read = Waiting::new(&meter, Wait::Storage);
        assert!(is_held_up());
        drop(part);
        assert!(!is_held_up());
    }
}
