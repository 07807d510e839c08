//! The dispatcher's core and the order at a scale that one machine cannot run for real:
//! `cargo bench --bench scale`. Everything runs on one thread, so its time is CPU time.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_cores::dispatcher::{
    ConnectionId, DispatcherCore, PipelineKey, PlannedJob, PreparedRequest,
};
use forebay_plan::*;
use forebay_proto::{PROTOCOL_VERSION, v1, v1::read_request::Kind};

const SHARDS: u64 = 1_000_000;
const RECORDS_PER_SHARD: u64 = 10_000;
const WORKERS: u64 = 1000;
const RANKS: u64 = 1000;
const STEPS_PER_SECOND: u64 = 100;
const SECONDS: u64 = 10;
/// As a reader does, a rank asks about this many batches at a time.
const STEPS_PER_LOCATE: u64 = 32;

const PIPELINE: &str = "
    source = { kind = 'read_tfrecord', paths = 's3://bucket/train/' }
    stage = [{ kind = 'shuffle' }, { kind = 'batch', size = 256 }]";

fn job() -> Result<Job> {
    let shard = |number| {
        let (records, url) = (
            RECORDS_PER_SHARD - 50 + number % 101,
            format!("s3://bucket/train/{number:07}.tfrecord"),
        );
        let bytes = records * 110_000;
        let file = File { url, size: bytes, version: format!("{number:032x}") };
        Shard { file: file.into(), summary: Summary { records, bytes, ..Summary::default() } }
    };
    let schema = Schema::new(vec![Field::scalar("record", DType::Bytes)]);
    let manifest =
        Manifest { shards: (0..SHARDS).map(shard).collect(), schema, ..Manifest::default() };
    Ok(Job::new(Plan::from_toml(PIPELINE)?, manifest.into(), 0, forebay_compile::KERNEL_VERSION))
}

fn peak_megabytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(
        status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse::<u64>().ok()? * 1024
            / 1_000_000,
    )
}

fn plan_and_seek() -> Result<()> {
    let (job, start) = (job()?, Instant::now());
    let (records, plan) = (job.manifest().records(), forebay_compile::JobPlan::new(job, 1)?);
    let planned = start.elapsed();
    let batch =
        plan.records(Span { epoch: 7, start: records / 10 * 9, end: records / 10 * 9 + 256 });
    println!(
        "{records} records in {SHARDS} shards: planned in {planned:.2?}, {} records found at 90% of \
         epoch 7 after {:.2?}, peak memory {} MB",
        batch.len(),
        start.elapsed(),
        peak_megabytes().unwrap_or(0)
    );
    Ok(())
}

fn dispatch() -> Result<()> {
    let (mut core, mut now) = (DispatcherCore::default(), Instant::now());
    let job = job()?;
    let job = Arc::new(PlannedJob::new(PipelineKey::new(&job.plan, job.seed), job)?);
    for id in 0..WORKERS {
        let worker = v1::Register {
            protocol_version: PROTOCOL_VERSION,
            worker_id: id,
            address: format!("worker-{id}:5051"),
            threads: 16,
            memory_bytes: 8 << 30,
            kernel_version: forebay_compile::KERNEL_VERSION,
            ..Default::default()
        };
        core.handle_register(now, ConnectionId(RANKS + id), worker)?;
    }
    let mut ranks = Vec::new();
    for rank in 0..RANKS {
        core.handle_open(
            now,
            ConnectionId(rank),
            &v1::Open { rank, world_size: RANKS, ..Default::default() },
            &job,
        )
        .map_err(|refusal| refusal.into_error(&job))?;
        let schedule = Schedule::new(
            job.plan.job.plan.sequence(),
            job.plan.job.manifest().records(),
            Layout::new(rank, RANKS)?,
        );
        ranks.push((schedule, Cursor::default()));
    }
    let load = v1::JobLoad { job_id: job.id.to_string(), records: 25_600, busy_seconds: 12.0 };
    let (heartbeat, start) =
        (v1::Heartbeat { jobs: vec![load], ..Default::default() }, Instant::now());
    for step in 0..SECONDS * STEPS_PER_SECOND {
        now += Duration::from_secs(1) / STEPS_PER_SECOND as u32;
        for (rank, (schedule, cursor)) in (0..).zip(&mut ranks) {
            if (step + rank) % STEPS_PER_LOCATE == 0 {
                let steps = std::iter::successors(schedule.next(*cursor), |(_, after)| {
                    schedule.next(*after)
                });
                let batches =
                    steps.take(STEPS_PER_LOCATE as usize).map(|(span, _)| span.into()).collect();
                let request = PreparedRequest::new(
                    &job,
                    Kind::Locate(v1::Locate { batches, avoid: Vec::new() }),
                )?;
                core.handle_request(now, ConnectionId(rank), &job.id, &request)?;
            }
            if (step + rank) % (STEPS_PER_SECOND / 2) == 0 {
                let seconds = step as f64 / STEPS_PER_SECOND as f64;
                let report = v1::Report {
                    position: cursor.position,
                    records: step * 256,
                    seconds,
                    ..Default::default()
                };
                let request = PreparedRequest::new(&job, Kind::Report(report))?;
                core.handle_request(now, ConnectionId(rank), &job.id, &request)?;
            }
            *cursor = schedule.next(*cursor).map_or(*cursor, |(_, after)| after);
        }
        for id in (step % STEPS_PER_SECOND..WORKERS).step_by(STEPS_PER_SECOND as usize) {
            core.handle_heartbeat(now, ConnectionId(RANKS + id), id, &heartbeat)?;
        }
        if step % (STEPS_PER_SECOND / 4) == 0 {
            core.handle_tick(now);
        }
    }
    println!(
        "{WORKERS} workers and {RANKS} ranks at {} batches a second: {:.3} cores",
        RANKS * STEPS_PER_SECOND,
        start.elapsed().as_secs_f64() / SECONDS as f64
    );
    Ok(())
}

fn main() -> Result<()> {
    plan_and_seek()?;
    dispatch()
}
