//! How the trainer's time divides between its own steps and waiting for batches.

use std::time::{Duration, Instant};

/// A trainer is starved if it has waited for this share of this long, over this many steps.
const STARVED_SHARE: f64 = 0.2;
const STARVED_FOR: Duration = Duration::from_secs(30);
const STARVED_STEPS: u64 = 10;
/// A loop that does less between batches is only draining the loader, and is bound to wait.
pub(crate) const REAL_WORK: Duration = Duration::from_millis(5);
/// The first steps compile the model and fill the buffer, so they count only until there are more.
const WARM_UP_STEPS: u64 = 3;

/// Some steps, each the wait for a batch and the work on it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub steps: u64,
    pub working: Duration,
    pub waiting: Duration,
}

impl Tally {
    pub fn total(&self) -> Duration {
        self.working + self.waiting
    }

    pub fn wait_share(&self) -> f64 {
        self.waiting.div_duration_f64(self.total().max(Duration::from_nanos(1)))
    }

    fn add(&mut self, working: Duration, waiting: Duration) {
        self.steps += 1;
        self.working += working;
        self.waiting += waiting;
    }
}

/// The steps since starvation was last checked for.
#[derive(Default)]
struct Period {
    tally: Tally,
    steps_with_real_work: u64,
    longest_wait: Duration,
}

impl Period {
    fn add(&mut self, working: Duration, waiting: Duration) {
        self.tally.add(working, waiting);
        if working >= REAL_WORK {
            self.steps_with_real_work += 1;
        }
        self.longest_wait = self.longest_wait.max(waiting);
    }

    fn is_complete(&self) -> bool {
        self.tally.total() >= STARVED_FOR && self.tally.steps >= STARVED_STEPS
    }

    fn is_starved(&self) -> bool {
        let is_training = 2 * self.steps_with_real_work > self.tally.steps;
        // One long wait is an outage, which has messages of its own.
        let usual_waiting = self.tally.waiting - self.longest_wait;
        is_training && usual_waiting >= self.tally.total().mul_f64(STARVED_SHARE)
    }
}

/// Times the trainer's steps. It leaves out the wait for the first batch, and whatever the trainer
/// does between epochs.
#[derive(Default)]
pub(crate) struct Pace {
    all: Tally,
    after_warm_up: Tally,
    period: Period,
    /// When the trainer got the batch that it is working on.
    working_since: Option<Instant>,
    /// When it asked for the batch that it is waiting for.
    waiting_since: Option<Instant>,
    /// The work on the latest batch, once there has been one.
    last_work: Option<Duration>,
    has_reported_starvation: bool,
}

impl Pace {
    pub fn tally(&self) -> Tally {
        if self.after_warm_up.steps >= 3 * WARM_UP_STEPS { self.after_warm_up } else { self.all }
    }

    /// The trainer asks for a batch, or still does.
    pub fn handle_ask(&mut self, now: Instant) {
        self.waiting_since.get_or_insert(now);
        if let Some(since) = self.working_since.take() {
            self.last_work = Some(now - since);
        }
    }

    /// The trainer has left its loop.
    pub fn handle_pause(&mut self) {
        self.working_since = None;
        self.waiting_since = None;
    }

    /// The trainer gets a batch. The first time that it turns out to be starved, this returns the
    /// steps that show it.
    pub fn handle_batch(&mut self, now: Instant) -> Option<Tally> {
        self.working_since = Some(now);
        let waiting = now - self.waiting_since.take()?;
        let working = self.last_work?;
        self.all.add(working, waiting);
        if self.all.steps > WARM_UP_STEPS {
            self.after_warm_up.add(working, waiting);
        }
        self.period.add(working, waiting);
        if !self.period.is_complete() {
            return None;
        }
        let period = std::mem::take(&mut self.period);
        if self.has_reported_starvation || !period.is_starved() {
            return None;
        }
        self.has_reported_starvation = true;
        Some(period.tally)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs steps of so many milliseconds of waiting and of work, and counts the warnings.
    fn run(steps: impl IntoIterator<Item = (u64, u64)>) -> (Tally, usize) {
        let (mut pace, mut now, mut warnings) = (Pace::default(), Instant::now(), 0);
        for (wait, work) in steps {
            pace.handle_ask(now);
            now += Duration::from_millis(wait);
            warnings += usize::from(pace.handle_batch(now).is_some());
            now += Duration::from_millis(work);
        }
        (pace.tally(), warnings)
    }

    #[test]
    fn only_a_working_trainer_that_starves_for_long_is_warned_and_only_once() {
        assert_eq!(run([(60, 40); 1000]).1, 1);
        assert_eq!(run([(60, 40); 200]).1, 0);
        assert_eq!(run([(100, 1); 1000]).1, 0);
        assert_eq!(run([(5, 95); 1000]).1, 0);
        assert_eq!(run((0..1000).map(|step| (if step == 50 { 60_000 } else { 0 }, 100))).1, 0);
    }

    #[test]
    fn a_step_that_compiles_the_model_hides_no_starvation() {
        let (tally, _) = run([(0, 60_000)].into_iter().chain([(30, 10); 20]));
        assert_eq!(tally.wait_share(), 0.75);
    }

    #[test]
    fn the_first_wait_is_left_out() {
        let (tally, _) = run([(9000, 30), (10, 30), (10, 30)]);
        assert_eq!((tally.steps, tally.wait_share()), (2, 0.25));
    }
}
