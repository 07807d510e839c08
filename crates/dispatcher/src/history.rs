//! The recent past: a few minutes of rates, and the latest errors.

use std::{collections::VecDeque, time::Instant};

use forebay_proto::v1;

use crate::rates::{Appetite, Usage};

const SAMPLE_SECONDS: f64 = 300.0;
const ERROR_SECONDS: f64 = 3600.0;
const MAX_ERRORS: usize = 20;
const MAX_MESSAGE_BYTES: usize = 1000;

/// The whole service at one look.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub age_seconds: f64,
    /// Summed over the jobs, but with the wait of the one that waits most.
    pub appetite: Appetite,
    pub usage: Usage,
}

/// Each list has its newest first.
#[derive(Default)]
pub(crate) struct History {
    ticked: Option<Instant>,
    samples: VecDeque<Sample>,
    errors: VecDeque<v1::RecentError>,
}

impl History {
    /// Ages everything, and forgets what is too old.
    pub fn handle_tick(&mut self, now: Instant) {
        let passed = (now - self.ticked.replace(now).unwrap_or(now)).as_secs_f64();
        self.samples.retain_mut(|sample| {
            sample.age_seconds += passed;
            sample.age_seconds <= SAMPLE_SECONDS
        });
        self.errors.retain_mut(|error| {
            error.age_seconds += passed;
            error.age_seconds <= ERROR_SECONDS
        });
    }

    pub fn sample(&mut self, jobs: impl Iterator<Item = Appetite>, usage: Usage) {
        let appetite = jobs.fold(Appetite::default(), |all, job| Appetite {
            rate: all.rate + job.rate,
            demand: all.demand + job.demand,
            wait_share: all.wait_share.max(job.wait_share),
        });
        self.samples.push_front(Sample { age_seconds: 0.0, appetite, usage });
    }

    /// Notes an error. Repeats are counted, so that one fault on many ranks crowds out no other.
    pub fn note(&mut self, event: &str, mut message: String) {
        if message.len() > MAX_MESSAGE_BYTES {
            message = format!("{}...", &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]);
        }
        let same = self.errors.iter().position(|old| old.event == event && old.message == message);
        let count = 1 + same.and_then(|at| self.errors.remove(at)).map_or(0, |old| old.count);
        self.errors.truncate(MAX_ERRORS - 1);
        self.errors.push_front(v1::RecentError {
            age_seconds: 0.0,
            event: event.into(),
            message,
            count,
        });
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.samples.iter().copied().collect()
    }

    pub fn errors(&self) -> Vec<v1::RecentError> {
        self.errors.iter().cloned().collect()
    }
}
