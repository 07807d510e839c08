//! The recent past: a few minutes of rates, and the latest errors.

use std::{collections::VecDeque, time::Instant};

use forebay_proto::v1;

use super::{
    PlannedJob,
    rates::{ReadRates, ThreadUsage},
};

const MAX_SAMPLE_AGE_SECONDS: f64 = 300.0;
const MAX_ERROR_AGE_SECONDS: f64 = 3600.0;
const MAX_ERRORS: usize = 20;
const MAX_MESSAGE_BYTES: usize = 1000;

/// The whole service at one evaluation.
#[derive(Clone, Copy)]
pub struct HistorySample {
    /// How long ago that was.
    pub age_seconds: f64,
    /// Summed over the jobs, but with the wait of the one that waits most.
    pub rates: ReadRates,
    /// Summed over the workers.
    pub usage: ThreadUsage,
}

/// Each list has its newest first.
#[derive(Default)]
pub(super) struct History {
    last_tick: Option<Instant>,
    samples: VecDeque<HistorySample>,
    errors: VecDeque<v1::RecentError>,
}

impl History {
    /// Ages everything, and forgets what is too old.
    pub fn handle_tick(&mut self, now: Instant) {
        let elapsed_seconds = (now - self.last_tick.unwrap_or(now)).as_secs_f64();
        self.last_tick = Some(now);
        for sample in &mut self.samples {
            sample.age_seconds += elapsed_seconds;
        }
        for error in &mut self.errors {
            error.age_seconds += elapsed_seconds;
        }
        self.samples.retain(|sample| sample.age_seconds <= MAX_SAMPLE_AGE_SECONDS);
        self.errors.retain(|error| error.age_seconds <= MAX_ERROR_AGE_SECONDS);
    }

    pub fn record_sample(&mut self, jobs: impl Iterator<Item = ReadRates>, usage: ThreadUsage) {
        let mut rates = ReadRates::default();
        for job in jobs {
            rates.rate += job.rate;
            rates.demand += job.demand;
            rates.wait_share = rates.wait_share.max(job.wait_share);
        }
        self.samples.push_front(HistorySample { age_seconds: 0.0, rates, usage });
    }

    /// Repeats are counted and not listed, so that one fault on many ranks crowds out no other.
    pub fn record_error(&mut self, event: &str, message: &str) {
        self.record_team_error("", event, message);
    }

    /// An error that this team may see too.
    pub fn record_team_error(&mut self, team: &str, event: &str, message: &str) {
        let message = if message.len() > MAX_MESSAGE_BYTES {
            format!("{}...", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)])
        } else {
            message.to_owned()
        };
        let mut count = 1;
        let is_same = |earlier: &v1::RecentError| {
            earlier.event == event && earlier.message == message && earlier.team == team
        };
        if let Some(index) = self.errors.iter().position(is_same) {
            count += self.errors[index].count;
            self.errors.remove(index);
        }
        self.errors.truncate(MAX_ERRORS - 1);
        let error = v1::RecentError {
            age_seconds: 0.0,
            event: event.into(),
            message,
            count,
            team: team.into(),
        };
        self.errors.push_front(error);
    }

    pub fn record_set_aside(&mut self, job: &PlannedJob, worker: &v1::SetAsideWorker) {
        let (address, reason) = (&worker.address, &worker.reason);
        tracing::warn!(worker = address, job_id = %job.id, reason, "worker set aside");
        self.record_team_error(job.team(), "worker set aside", &format!("{address}: {reason}"));
    }

    pub fn samples(&self) -> Vec<HistorySample> {
        self.samples.iter().copied().collect()
    }

    pub fn errors(&self) -> Vec<v1::RecentError> {
        self.errors.iter().cloned().collect()
    }
}
