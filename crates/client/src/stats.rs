//! A loader's counts and timings, and what they say limits it.

use std::time::Duration;

use forebay_plan::{Plan, Stage, sources::DatasetOptions};
use forebay_transforms::{Cost, timed_stages};

use crate::{
    feed::Supply,
    pace::{REAL_WORK, Tally},
};

/// A trainer that waits for less of each step is fed.
const FED_SHARE: f64 = 0.05;
/// The share of the time that batches must be arriving for the network to be the limit.
const BUSY_NETWORK: f64 = 0.5;
/// Storage is the limit once threads wait for it this long for each second of work.
const STALLED_FOR_BUSY: f64 = 0.25;
/// A job that keeps workers busy for less of the time would not gain from more of them.
const BUSY_WORKERS: f64 = 1.0 / 3.0;

/// What keeps a trainer from taking more steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// Its own work: it hardly waits.
    Trainer,
    /// The threads are often idle, waiting for records.
    Storage,
    /// The threads' work, of which [`Stats::bottleneck`] is the largest part.
    Stage,
    /// The way from the workers to the trainer.
    Network,
}

impl Limit {
    /// Its name in lowercase.
    pub fn name(self) -> &'static str {
        match self {
            Self::Trainer => "trainer",
            Self::Storage => "storage",
            Self::Stage => "stage",
            Self::Network => "network",
        }
    }
}

/// What a loader has done since it opened. It displays as [`Loader::report`](crate::Loader::report).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The batches received.
    pub batches: u64,
    /// The records in them, counting any that were skipped.
    pub records: u64,
    /// If the pipeline is a `mix` or a `concat`: each input's share of the records received, by name.
    pub shares: Vec<(String, f64)>,
    /// The time spent waiting for them.
    pub waited: Duration,
    /// The time since the first was asked for.
    pub elapsed: Duration,
    /// The batches that wait at the trainer now.
    pub buffered: usize,
    /// How many may.
    pub prefetch: usize,
    /// The mean time from one batch to the next, within an epoch.
    pub step: Duration,
    /// The share of that spent waiting, from 0 to 1.
    pub wait_share: f64,
    /// The threads' time in the source and in each stage, by method name, the largest first.
    pub stages: Vec<(String, Duration)>,
    /// The time that threads were idle for want of records.
    pub storage: Duration,
    /// The time during which a batch was arriving from a worker.
    pub network: Duration,
    /// The threads of an embedded loader, or of one worker.
    pub threads: usize,
    /// The workers that can take the job, unless the loader is embedded.
    pub workers: Option<usize>,
    /// What limits the rate. It is known from the second batch on.
    pub limit: Option<Limit>,
    /// The method name of the limiting stage or source, or else `trainer` or `network`.
    pub bottleneck: Option<String>,
    /// The workers, or an embedded loader's threads, that would end the wait, if more would.
    pub needed: Option<usize>,
    /// What to do about the limit.
    pub remedy: Option<String>,
    /// Changes to the pipeline or its data that may help.
    pub advice: Vec<String>,
}

struct Remedy {
    text: String,
    /// The workers or threads that would end the wait, if more would.
    needed: Option<usize>,
}

/// All that a verdict rests on.
pub(crate) struct Evidence<'a> {
    pub plan: &'a Plan,
    pub tally: Tally,
    pub cost: &'a Cost,
    pub supply: Supply,
    pub ranks: u64,
}

impl Evidence<'_> {
    /// Fills in the timings and the verdict of `counts`.
    pub fn judge(self, counts: Stats) -> Stats {
        let Self { tally, cost, supply, .. } = &self;
        let mut stats = Stats {
            step: tally.total().div_f64(tally.steps.max(1) as f64),
            wait_share: tally.wait_share(),
            stages: self.stages(),
            storage: cost.stalled,
            network: supply.receiving,
            threads: cost.threads,
            workers: supply.workers,
            advice: supply.advice.clone(),
            ..counts
        };
        if tally.steps > 0 {
            let limit = self.limit(&stats);
            let bottleneck = match limit {
                Limit::Trainer | Limit::Network => limit.name(),
                Limit::Storage => self.source_name(),
                Limit::Stage => &stats.stages[0].0,
            };
            let remedy = self.remedy(limit, &stats);
            stats.bottleneck = Some(bottleneck.to_owned());
            stats.limit = Some(limit);
            stats.needed = remedy.needed;
            stats.remedy = Some(remedy.text);
        }
        stats
    }

    /// What reading counts as: the source, the one that all inputs have, or else "sources".
    fn source_name(&self) -> &'static str {
        fn of(plan: &Plan) -> &'static str {
            let mut inputs = plan.inputs().iter().map(|input| of(&input.plan));
            match inputs.next() {
                None => plan.source().format.kind(),
                Some(first) if inputs.all(|other| other == first) => first,
                Some(_) => "sources",
            }
        }
        of(self.plan)
    }

    /// The threads' time by method name, the largest first.
    fn stages(&self) -> Vec<(String, Duration)> {
        let mut totals = vec![(self.source_name().to_owned(), Duration::ZERO)];
        let mut add =
            |kind: &str, time: Duration| match totals.iter_mut().find(|(name, _)| name == kind) {
                Some((_, total)) => *total += time,
                None => totals.push((kind.to_owned(), time)),
            };
        let mut reading = self.cost.busy;
        for (kind, &time) in timed_stages(self.plan).into_iter().zip(&self.cost.stages) {
            reading = reading.saturating_sub(time);
            if let Some(kind) = kind {
                add(kind, time);
            }
        }
        for (kind, time) in &self.supply.closing {
            add(kind, *time);
        }
        add(self.source_name(), reading);
        totals.sort_by_key(|(_, time)| std::cmp::Reverse(*time));
        totals
    }

    /// The share of the time for which a batch is arriving.
    fn network_use(stats: &Stats) -> f64 {
        stats.network.as_secs_f64() / Self::loop_seconds(stats)
    }

    /// The share of the time for which the threads are taken up.
    fn thread_use(&self, stats: &Stats) -> f64 {
        let threads = (stats.threads * stats.workers.unwrap_or(1)).max(1) as f64;
        // Workers do as much again for each other rank.
        let work = (self.cost.busy + self.cost.stalled).as_secs_f64() * self.ranks as f64;
        work / threads / Self::loop_seconds(stats)
    }

    /// The time of all steps. The tally's own total will not do, as it may cover fewer of them.
    fn loop_seconds(stats: &Stats) -> f64 {
        (stats.step.as_secs_f64() * stats.batches as f64).max(1e-9)
    }

    fn limit(&self, stats: &Stats) -> Limit {
        if stats.wait_share < FED_SHARE {
            Limit::Trainer
        } else if Self::network_use(stats) > BUSY_NETWORK.max(self.thread_use(stats)) {
            Limit::Network
        } else if self.cost.stalled > self.cost.busy.mul_f64(STALLED_FOR_BUSY) {
            Limit::Storage
        } else {
            Limit::Stage
        }
    }

    fn remedy(&self, limit: Limit, stats: &Stats) -> Remedy {
        let (stage, time) = &stats.stages[0];
        let runs_on_trainer =
            self.supply.closing.iter().any(|(kind, local)| kind == stage && *local > *time / 2);
        let text = match (limit, stats.workers) {
            (Limit::Trainer, _) => "none is needed, as input keeps up with the trainer",
            (Limit::Network, _) => {
                "send fewer bytes (keep images as uint8 until the last stages, and select only the \
                 fields in use), or put the workers on a faster link"
            }
            (Limit::Storage, _) => {
                "move the data nearer, cache it on a local disk, or make the reads larger with \
                 `forebay pack` and shuffle's block_size; if the store has bandwidth to spare, a \
                 higher prefetch or more workers put more reads in flight"
            }
            (Limit::Stage, Some(_)) if runs_on_trainer => {
                "this stage runs on the trainer's CPUs, so more workers would not help; do it on \
                 the accelerator instead"
            }
            (Limit::Stage, Some(_)) if self.thread_use(stats) < BUSY_WORKERS => {
                "this job leaves the workers mostly idle, so add some only if `forebay status` \
                 shows that other jobs fill them; otherwise keep more batches in flight (leave \
                 prefetch unset, or raise it), shorten the link's delay, or follow the advice"
            }
            (Limit::Stage, None) if self.supply.shares_python && self.runs_python(stage) => {
                "Python runs one call at a time in a process, so more threads seldom help; make \
                 the function cheaper, pass processes= to the loader, or use a service"
            }
            (Limit::Stage, _) => return self.more_threads(stats),
        };
        Remedy { text: text.into(), needed: None }
    }

    fn runs_python(&self, kind: &str) -> bool {
        let calls_it = |stage: &&Stage| stage.kind() == kind && stage.function().is_some();
        kind == DatasetOptions::KIND || self.plan.all_stages().iter().any(calls_it)
    }

    fn more_threads(&self, stats: &Stats) -> Remedy {
        let present = stats.workers.unwrap_or(stats.threads);
        let (noun, hint) = match stats.workers {
            Some(_) => ("workers", ""),
            None => ("threads", "; if this machine lacks the cores, use a service"),
        };
        let Tally { steps, working, .. } = self.tally;
        // A loop that does no work takes batches at any rate, so no number would be enough.
        if working < (REAL_WORK / 10).mul_f64(steps as f64) {
            let text = format!("more {noun} would raise the rate ({present} now){hint}");
            return Remedy { text, needed: None };
        }
        // Batches have to come as fast as the trainer alone would take them.
        let mut needed = present as f64 * self.tally.total().div_duration_f64(working);
        if stats.workers.is_none() {
            let seconds_per_batch = self.cost.busy.as_secs_f64() / stats.batches.max(1) as f64;
            needed = needed.min(seconds_per_batch * steps as f64 / working.as_secs_f64());
            if needed < present as f64 / 2.0 {
                let text = "the threads have time to spare, so keep more batches in the making: \
                            leave prefetch unset, or raise it or memory";
                return Remedy { text: text.into(), needed: None };
            }
        }
        let needed = (needed.ceil() as usize).max(present + 1);
        let text = format!("about {needed} {noun} would end the wait ({present} now){hint}");
        Remedy { text, needed: Some(needed) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdict on 100 steps in 10 s, with times in seconds and two threads to a process.
    fn judge(waiting: u64, busy: u64, stalled: u64, supply: Supply) -> Stats {
        let seconds = Duration::from_secs;
        let pipeline = crate::sources::read_files(["a"]).decode_image("data");
        let tally = Tally { steps: 100, working: seconds(10 - waiting), waiting: seconds(waiting) };
        let (busy, stalled) = (seconds(busy), seconds(stalled));
        let cost = &Cost { stages: vec![busy * 3 / 4], busy, stalled, threads: 2 };
        let evidence = Evidence { plan: &pipeline.plan().unwrap(), tally, cost, supply, ranks: 1 };
        evidence.judge(Stats { batches: 100, ..Stats::default() })
    }

    #[test]
    fn each_limit_is_named_with_the_threads_or_workers_that_would_lift_it() {
        let service = |receiving| Supply {
            workers: Some(3),
            receiving: Duration::from_secs(receiving),
            ..Supply::default()
        };
        for (stats, limit, bottleneck, needed) in [
            (judge(0, 19, 0, Supply::default()), Limit::Trainer, "trainer", None),
            (judge(5, 20, 0, Supply::default()), Limit::Stage, "decode_image", Some(4)),
            (judge(5, 2, 0, Supply::default()), Limit::Stage, "decode_image", None),
            (judge(5, 2, 18, Supply::default()), Limit::Storage, "read_files", None),
            (judge(5, 12, 8, Supply::default()), Limit::Storage, "read_files", None),
            (judge(5, 6, 0, service(1)), Limit::Stage, "decode_image", None),
            (judge(5, 60, 0, service(6)), Limit::Stage, "decode_image", Some(6)),
            (judge(5, 10, 0, service(9)), Limit::Network, "network", None),
        ] {
            let verdict = (stats.limit, stats.bottleneck.as_deref(), stats.needed);
            assert_eq!(verdict, (Some(limit), Some(bottleneck), needed), "{stats}");
        }
    }
}
