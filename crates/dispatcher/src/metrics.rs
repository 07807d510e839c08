//! The dispatcher's metrics, which include those of its readers. docs/reference/monitoring.md lists them.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use forebay_cores::dispatcher::ReaderTotals;
use forebay_proto::v1::{self, Bottleneck};
use forebay_telemetry::metrics::{Label, Observer, Series, by, one};

use crate::{Dispatcher, report};

/// Past these counts only the readers and runs that wait most, and the least busy workers, have series.
const MAX_READER_SERIES: usize = 256;
const MAX_RUN_SERIES: usize = 256;
const MAX_WORKER_SERIES: usize = 1024;

struct Snapshot {
    status: v1::GetStatusResponse,
    totals: ReaderTotals,
    lost_workers: u64,
    old_tokens: BTreeMap<String, u32>,
    /// The readers that have series, with their labels.
    readers: Vec<(v1::ReaderStatus, Vec<Label>)>,
    /// Likewise the runs.
    runs: Vec<(v1::RunStatus, Vec<Label>)>,
}

impl Snapshot {
    fn take(dispatcher: &Dispatcher) -> Self {
        let core = dispatcher.core.lock();
        let mut status = core.status();
        let totals = core.reader_totals();
        let lost_workers = core.lost_workers();
        drop(core);
        status.workers.sort_by(|a, b| a.busy_share.total_cmp(&b.busy_share));
        let mut readers = Vec::new();
        for job in &status.jobs {
            // Two loaders can read one job as the same rank. The series is of the one that waits more.
            let mut own: Vec<_> = job.readers.iter().collect();
            own.sort_by(|a, b| a.rank.cmp(&b.rank).then(b.wait_share.total_cmp(&a.wait_share)));
            own.dedup_by_key(|reader| reader.rank);
            readers.extend(own.into_iter().map(|reader| (reader, &job.job_id)));
        }
        readers.sort_by(|(a, _), (b, _)| b.wait_share.total_cmp(&a.wait_share));
        let label = |(reader, job): (&v1::ReaderStatus, &String)| {
            (
                reader.clone(),
                vec![
                    Label::new("job_id", job.clone()),
                    Label::new("rank", reader.rank.to_string()),
                ],
            )
        };
        let readers = readers.into_iter().take(MAX_READER_SERIES).map(label).collect();
        let runs = run_series(&status);
        let old_tokens = dispatcher.clients.with_old_tokens(&dispatcher.access);
        Self { status, totals, lost_workers, old_tokens, readers, runs }
    }

    fn runs(&self, value: fn(&v1::RunStatus) -> f64) -> Series {
        self.runs.iter().map(|(run, labels)| (value(run), labels.clone())).collect()
    }

    fn jobs(&self, value: fn(&v1::JobStatus) -> f64) -> Series {
        by("job_id", self.status.jobs.iter().map(|job| (job.job_id.as_str(), value(job))))
    }

    fn readers(&self, value: fn(&v1::ReaderStatus) -> f64) -> Series {
        self.readers.iter().map(|(reader, labels)| (value(reader), labels.clone())).collect()
    }

    fn workers(&self, value: fn(&v1::WorkerStatus) -> f64) -> Series {
        let workers = self.status.workers.iter().take(MAX_WORKER_SERIES);
        by("worker", workers.map(|worker| (worker.address.as_str(), value(worker))))
    }
}

/// A job's runs that have the same name and host add up to one series, with the longest wait.
fn run_series(status: &v1::GetStatusResponse) -> Vec<(v1::RunStatus, Vec<Label>)> {
    let mut by_labels = BTreeMap::<_, v1::RunStatus>::new();
    for job in &status.jobs {
        for run in job.runs.iter().filter(|run| run.readers > 0) {
            match by_labels.entry([&job.job_id, &run.name, &job.team, &run.host]) {
                Entry::Vacant(entry) => drop(entry.insert(run.clone())),
                Entry::Occupied(entry) => {
                    let sum = entry.into_mut();
                    sum.wait_share = sum.wait_share.max(run.wait_share);
                    sum.records_per_second += run.records_per_second;
                    sum.cpu_seconds += run.cpu_seconds;
                    sum.bytes_read = sum.bytes_read.saturating_add(run.bytes_read);
                    sum.needed_workers += run.needed_workers;
                }
            }
        }
    }
    let mut runs = Vec::from_iter(by_labels);
    runs.sort_by(|(_, a), (_, b)| b.wait_share.total_cmp(&a.wait_share));
    let label = |(values, run): ([&String; 4], _)| {
        let pairs = ["job_id", "run", "team", "host"].into_iter().zip(values);
        (run, pairs.map(|(name, value)| Label::new(name, value.clone())).collect())
    };
    runs.into_iter().take(MAX_RUN_SERIES).map(label).collect()
}

pub(crate) fn observe(dispatcher: &Arc<Dispatcher>) {
    let dispatcher = Arc::downgrade(dispatcher);
    let all =
        Observer::new(move || dispatcher.upgrade().map(|dispatcher| Snapshot::take(&dispatcher)));

    all.gauge(
        "forebay.desired_workers",
        "{worker}",
        "Workers that would keep all trainers fed",
        |now| one(now.status.desired_workers.into()),
    );
    all.gauge("forebay.bottleneck", "", "1 for what holds back the job that waits most", |now| {
        let kinds = [Bottleneck::None, Bottleneck::Cpu, Bottleneck::Storage, Bottleneck::Network];
        by("resource", kinds.map(|kind| (kind.name(), (kind == now.status.bottleneck()).into())))
    });
    all.gauge("forebay.workers", "{worker}", "Registered workers", |now| {
        let count = |draining| {
            now.status.workers.iter().filter(|worker| worker.draining == draining).count() as f64
        };
        by("state", [("serving", count(false)), ("draining", count(true))])
    });
    all.counter("forebay.workers_lost", "{worker}", "Workers that left without draining", |now| {
        one(now.lost_workers as f64)
    });
    all.gauge("forebay.jobs", "{job}", "Open jobs", |now| {
        let count = |failed| {
            now.status.jobs.iter().filter(|job| job.failure.is_some() == failed).count() as f64
        };
        by("state", [("running", count(false)), ("failed", count(true))])
    });
    all.gauge("forebay.opening_runs", "{run}", "Runs that wait for their job to open", |now| {
        one(now.status.openings.len() as f64)
    });
    all.gauge(
        "forebay.old_token_clients",
        "{client}",
        "Trainers and workers whose token is not the first in its file",
        |now| by("team", now.old_tokens.iter().map(|(team, &count)| (team.as_str(), count.into()))),
    );
    all.gauge("forebay.trainers", "{rank}", "Ranks that have a job open", |now| {
        one(now.status.jobs.iter().map(|job| job.readers.len() as f64).sum::<f64>() + 0.0)
    });

    all.counter(
        "forebay.trainer.records",
        "{record}",
        "Records that training loops have taken",
        |now| one(now.totals.records),
    );
    all.counter(
        "forebay.trainer.received",
        "By",
        "Bytes of the batches that trainers have received",
        |now| one(now.totals.bytes),
    );
    all.counter(
        "forebay.trainer.wait",
        "s",
        "Time that training loops have waited for batches",
        |now| one(now.totals.wait_seconds),
    );
    all.counter("forebay.trainer.open", "s", "Time that trainers have had jobs open", |now| {
        one(now.totals.seconds)
    });
    all.counter(
        "forebay.trainer.reassigned_batches",
        "{batch}",
        "Batches asked of another worker",
        |now| one(now.totals.reassigned),
    );
    all.counter(
        "forebay.trainer.skipped_records",
        "{record}",
        "Records that skip_errors left out",
        |now| one(now.totals.skipped),
    );

    all.gauge("forebay.job.wait", "1", "Share of time that a job's ranks wait", |now| {
        now.jobs(|job| job.wait_share)
    });
    all.gauge("forebay.job.records_per_second", "", "Records that a job's ranks take", |now| {
        now.jobs(|job| job.records_per_second)
    });
    all.gauge(
        "forebay.job.demand_records_per_second",
        "",
        "Records that they would take if they never waited",
        |now| now.jobs(|job| job.demand_records_per_second),
    );
    all.gauge(
        "forebay.job.needed_workers",
        "{worker}",
        "A job's part of the desired workers",
        |now| now.jobs(|job| job.needed_workers),
    );
    all.gauge("forebay.job.bottleneck", "", "1 for what holds back a job", |now| {
        let labels = |job: &v1::JobStatus| {
            vec![
                Label::new("job_id", job.job_id.clone()),
                Label::new("resource", job.bottleneck().name()),
            ]
        };
        now.status.jobs.iter().map(|job| (1.0, labels(job))).collect()
    });

    all.gauge("forebay.run.wait", "1", "Share of time that a run's ranks wait", |now| {
        now.runs(|run| run.wait_share)
    });
    all.gauge("forebay.run.records_per_second", "", "Records that a run's ranks take", |now| {
        now.runs(|run| run.records_per_second)
    });
    all.gauge("forebay.run.cpu", "s", "Thread time that workers have spent on a run", |now| {
        now.runs(|run| run.cpu_seconds)
    });
    all.gauge("forebay.run.read", "By", "Bytes that workers have read for a run", |now| {
        now.runs(|run| run.bytes_read as f64)
    });
    all.gauge(
        "forebay.run.needed_workers",
        "{worker}",
        "A run's part of the desired workers",
        |now| now.runs(|run| run.needed_workers),
    );

    all.gauge("forebay.rank.wait", "1", "Share of time that a rank waits", |now| {
        now.readers(|reader| reader.wait_share)
    });
    all.gauge("forebay.rank.records_per_second", "", "Records that a rank takes", |now| {
        now.readers(|reader| reader.records_per_second)
    });
    all.gauge(
        "forebay.rank.prefetch_fill",
        "1",
        "Share of a rank's prefetch that has arrived",
        |now| {
            now.readers(|reader| {
                let v1::Report { buffered, prefetch, .. } = reader.report.unwrap_or_default();
                (f64::from(buffered) / f64::from(prefetch.max(1))).min(1.0)
            })
        },
    );

    all.gauge("forebay.fleet.records_per_second", "", "Records that a worker makes", |now| {
        now.workers(|worker| worker.records_per_second)
    });
    all.gauge("forebay.fleet.set_aside", "", "1 for a worker that some job does without", |now| {
        let series = |worker: &v1::SetAsideWorker| {
            (
                1.0,
                vec![
                    Label::new("worker", worker.address.clone()),
                    Label::new("cause", report::cause(worker)),
                ],
            )
        };
        report::set_aside(&now.status).into_values().take(MAX_WORKER_SERIES).map(series).collect()
    });
    all.gauge("forebay.fleet.busy", "1", "Share of a worker's threads that work", |now| {
        now.workers(|worker| worker.busy_share)
    });
    all.gauge(
        "forebay.fleet.storage_wait",
        "1",
        "Share of a worker's threads that wait for storage",
        |now| now.workers(|worker| worker.storage_share),
    );
}
