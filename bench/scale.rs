//! The dispatcher's core and the order at a scale that one machine cannot run for real:
//! `cargo bench --bench scale [-- CASE...]`. Everything runs on one thread, so its time is CPU time.

use std::{
    collections::BTreeSet,
    hint::black_box,
    ops::Range,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use forebay_compile::{JobPlan, KERNEL_VERSION, MeasuringPlan, ViewPlan};
use forebay_cores::dispatcher::{
    ConnectionId, DispatcherCore, PipelineKey, PlannedJob, PreparedRequest,
};
use forebay_plan::{
    view::{Choice, Chosen, Measured, Step},
    *,
};
use forebay_proto::{PROTOCOL_VERSION, v1, v1::read_request::Kind};

const CASES: [&str; 5] = ["plain", "filter", "mix", "dispatch", "runs"];

const SHARDS: u64 = 1_000_000;
const RECORDS_PER_SHARD: u64 = 10_000;
const INPUTS: u64 = 1000;
const SCHEDULE_ENTRIES: u64 = 100;
const WORKERS: u64 = 1000;
const RANKS: u64 = 1000;
/// A sweep: this many runs, of which equally many read each of these jobs.
const RUNS: u64 = 100;
const JOBS: u64 = 25;
const STEPS_PER_SECOND: u64 = 100;
const SECONDS: u64 = 10;
/// As a reader does, a rank asks about this many batches at a time.
const STEPS_PER_LOCATE: u64 = 32;

const PIPELINE: &str = "
    source = { kind = 'read_tfrecord', paths = 's3://bucket/train/' }
    stage = [{ kind = 'shuffle' }, { kind = 'batch', size = 256 }]";

const FILTERED_PIPELINE: &str = "
    source = { kind = 'read_jsonl', paths = 's3://bucket/train/' }
    stage = [
        { kind = 'filter', condition = 'score >= 3' },
        { kind = 'shuffle' },
        { kind = 'batch', size = 256 },
    ]";

/// Shards of these numbers, each with about `mean_records` records of one field.
fn manifest(numbers: Range<u64>, mean_records: u64, field: Field) -> Arc<Manifest> {
    let shard = |number| {
        let (records, url) =
            (mean_records - 50 + number % 101, format!("s3://bucket/train/{number:07}.tfrecord"));
        let bytes = records * 110_000;
        let file = File { url, size: bytes, version: format!("{number:032x}") };
        Shard { file: file.into(), summary: Summary { records, bytes, ..Summary::default() } }
    };
    let schema = Schema::new(vec![field]);
    Arc::new(Manifest { shards: numbers.map(shard).collect(), schema, ..Manifest::default() })
}

fn tfrecords(numbers: Range<u64>) -> Arc<Manifest> {
    manifest(numbers, RECORDS_PER_SHARD, Field::scalar("record", DType::Bytes))
}

fn job() -> Result<Job> {
    Ok(Job::new(Plan::from_toml(PIPELINE)?, tfrecords(0..SHARDS), 0, KERNEL_VERSION))
}

fn peak_megabytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    Some(
        status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse::<u64>().ok()? * 1024
            / 1_000_000,
    )
}

/// Plans a job as an embedded loader does, and finds a batch far into training. `start` is when
/// the work on the job began.
fn plan_and_seek(name: &str, job: Job, start: Instant) -> Result<()> {
    let shards: usize = job.data.iter().map(|data| data.manifest.shards.len()).sum();
    let plan = JobPlan::new(job, 1)?;
    black_box((plan.identity(), plan.warnings()));
    let (records, planned) = (plan.sampler.records(), start.elapsed());

    let cursor = Cursor { epoch: 7, position: records / 10 * 9 };
    let (span, _) = plan.schedule(Layout::new(0, 1)?).next(cursor).expect("the epoch goes on");
    let stored: BTreeSet<_> =
        plan.records(span).into_iter().map(|record| stored_record(&plan, record)).collect();
    assert_eq!(stored.len(), 256, "a batch has no record twice");
    println!(
        "{name}: {records} records in {shards} shards: planned in {planned:.2?}, a batch found at \
         90% of epoch 7 after {:.2?}, peak memory {} MB",
        start.elapsed(),
        peak_megabytes().unwrap_or(0)
    );

    // A dispatcher also names the job, and encodes it for the workers.
    let job = plan.job.clone();
    drop(plan);
    let start = Instant::now();
    let planned = PlannedJob::new(PipelineKey::new(&job.plan, job.seed), job)?;
    println!(
        "  on a dispatcher: planned in {:.2?}, a definition of {} MB, peak memory {} MB",
        start.elapsed(),
        planned.definition().len() / 1_000_000,
        peak_megabytes().unwrap_or(0)
    );
    Ok(())
}

/// A record's input and its number among that input's stored records. Where a loader would load the
/// filter's measurement of the record's chunk, this makes one that keeps every other record.
fn stored_record(plan: &JobPlan, record: RecordId) -> (u32, u64) {
    let Some(layer) = plan.inputs[record.input as usize].view.layers.first() else {
        return (record.input, record.number);
    };
    let chunks = layer.measurements().expect("the only view here is a filter").chunks;
    let chunk = layer.chunk_of(record.number).expect("a filter has chunks");
    let kept = Chosen::Kept(chunks.numbers(chunk).map(|number| number % 2 == 1).collect());
    let mut stored = Vec::new();
    layer.append_parents(record.number..record.number + 1, Some(&kept), &mut stored);
    (record.input, stored[0])
}

fn plain() -> Result<()> {
    let job = job()?;
    plan_and_seek("plain", job, Instant::now())
}

/// A filter that keeps half of twice as many records.
fn filter() -> Result<()> {
    let stored = manifest(0..SHARDS, 2 * RECORDS_PER_SHARD, Field::scalar("score", DType::I64));
    let start = Instant::now();
    let mut job = Job::new(Plan::from_toml(FILTERED_PIPELINE)?, stored, 0, KERNEL_VERSION);
    job.data[0].view = Arc::new(View { steps: filter_steps(&job)?, ..View::default() });
    plan_and_seek("filter", job, start)
}

/// Takes the steps of `forebay_open::measure`, but makes up the counts and checksums that it gets
/// from the stored measurements. Like the indexes, those take one read for each shard.
fn filter_steps(job: &Job) -> Result<Vec<Arc<Step>>> {
    let mut view = ViewPlan::new(job.plan.source(), Arc::clone(job.manifest()), &[]);
    let measuring = MeasuringPlan::new(0, &job.plan, 0, view.clone())?;
    let chunks = &measuring.chunks;
    let odd_numbers = |numbers: Range<u64>| numbers.end / 2 - numbers.start / 2;
    let counts =
        (0..chunks.cell_count()).map(|cell| odd_numbers(chunks.cell_numbers(cell))).collect();
    let mut draws = Draws::new(0);
    let checksums = (0..chunks.count()).map(|_| draws.below(u64::MAX)).collect();
    let measured = Arc::new(Measured { checksums, ..measuring.measured() });
    let choice = Choice::Measured { measured, hashes: None, counts };
    view.push(Arc::new(Step { choice, width: None }));
    Ok(view.steps)
}

/// The same shards as `plain`, as inputs whose weights change throughout the first eight epochs.
fn mix() -> Result<()> {
    let (records, shards) = (SHARDS * RECORDS_PER_SHARD, SHARDS / INPUTS);
    let mut text = format!("[source]\nkind = 'mix'\nlength = {records}\nweights = [\n");
    for entry in 0..SCHEDULE_ENTRIES {
        let weight = |input| format!("input{input} = {}", 1 + (input + entry) % 13);
        let weights: Vec<_> = (0..INPUTS).map(weight).collect();
        let position = 8 * records / SCHEDULE_ENTRIES * entry;
        text += &format!("[{position}, {{ {} }}],\n", weights.join(", "));
    }
    text += "]\n[[stage]]\nkind = 'shuffle'\n[[stage]]\nkind = 'batch'\nsize = 256\n";
    let mut data = Vec::new();
    for input in 0..INPUTS {
        text += &format!(
            "[[input]]\nname = 'input{input}'\n\
             source = {{ kind = 'read_tfrecord', paths = 's3://bucket/{input}/' }}\n"
        );
        data.push(tfrecords(input * shards..(input + 1) * shards).into());
    }
    let start = Instant::now();
    let job = Job {
        plan: Plan::from_toml(&text)?,
        data,
        seed: 0,
        kernel_version: KERNEL_VERSION,
        terms: Default::default(),
    };
    plan_and_seek(&format!("mix of {INPUTS}, {SCHEDULE_ENTRIES} changes of weights"), job, start)
}

struct Rank {
    job: Arc<PlannedJob>,
    schedule: Schedule,
    cursor: Cursor,
}

/// The windows that workers have read, each with its job and its owner.
#[derive(Default)]
struct Reads(BTreeSet<(JobId, Span, u64)>);

impl Reads {
    /// Asks who owns the window of each split, as the split's worker would.
    fn add(
        &mut self,
        core: &mut DispatcherCore,
        job: &PlannedJob,
        leases: Vec<v1::Lease>,
    ) -> Result<()> {
        for lease in leases {
            let v1::Span { epoch, start, .. } = lease.split.unwrap_or_default();
            let Some(Range { start, end }) =
                job.plan.window_around(Cursor { epoch, position: start })
            else {
                continue;
            };
            let window = Span { epoch, start, end };
            let unit = Some(Unit::Window(0, window).into());
            let request =
                v1::FindOwnerRequest { job_id: job.id.to_string(), unit, avoid: Vec::new() };
            self.0.insert((job.id.clone(), window, core.handle_find_owner(&request)?.worker_id));
        }
        Ok(())
    }
}

fn sweep_jobs() -> Vec<Job> {
    let (plan, manifest) =
        (Plan::from_toml(PIPELINE).expect("it is valid"), tfrecords(0..SHARDS / 100));
    (0..JOBS)
        .map(|seed| Job::new(plan.clone(), Arc::clone(&manifest), seed, KERNEL_VERSION))
        .collect()
}

/// All ranks are split evenly among `runs`, which take `jobs` in turn.
fn dispatch(jobs: Vec<Job>, runs: u64) -> Result<()> {
    let (mut core, mut now) = (DispatcherCore::default(), Instant::now());
    let plan = |job: Job| PlannedJob::new(PipelineKey::new(&job.plan, job.seed), job).map(Arc::new);
    let jobs = jobs.into_iter().map(plan).collect::<Result<Vec<_>>>()?;
    for id in 0..WORKERS {
        let worker = v1::Register {
            protocol_version: PROTOCOL_VERSION,
            worker_id: id,
            address: format!("worker-{id}:5051"),
            threads: 16,
            memory_bytes: 8 << 30,
            kernel_version: KERNEL_VERSION,
            serves_peers: true,
            ..Default::default()
        };
        core.handle_register(now, ConnectionId(RANKS + id), worker)?;
    }
    let mut ranks = Vec::new();
    for connection in 0..RANKS {
        let (run, layout) = (connection % runs, Layout::new(connection / runs, RANKS / runs)?);
        let job = Arc::clone(&jobs[run as usize % jobs.len()]);
        let Layout { rank, world_size } = layout;
        let open = v1::Open { rank, world_size, run: format!("run-{run}"), ..Default::default() };
        core.handle_open(now, ConnectionId(connection), &open, &job)
            .map_err(|refusal| refusal.into_error(&job))?;
        ranks.push(Rank { schedule: job.plan.schedule(layout), job, cursor: Cursor::default() });
    }
    let load = |job: &Arc<PlannedJob>| v1::JobLoad {
        job_id: job.id.to_string(),
        records: 25_600 / jobs.len() as u64,
        busy_seconds: 12.0 / jobs.len() as f64,
        ..Default::default()
    };
    let heartbeat = v1::Heartbeat { jobs: jobs.iter().map(load).collect(), ..Default::default() };
    let (mut reads, start) = (Reads::default(), Instant::now());
    for step in 0..SECONDS * STEPS_PER_SECOND {
        now += Duration::from_secs(1) / STEPS_PER_SECOND as u32;
        for (rank, Rank { job, schedule, cursor }) in (0..).zip(&mut ranks) {
            if (step + rank) % STEPS_PER_LOCATE == 0 {
                let steps = std::iter::successors(schedule.next(*cursor), |(_, after)| {
                    schedule.next(*after)
                });
                let batches =
                    steps.take(STEPS_PER_LOCATE as usize).map(|(span, _)| span.into()).collect();
                let request = PreparedRequest::new(
                    job,
                    Kind::Locate(v1::Locate { batches, avoid: Vec::new() }),
                )?;
                let reply = core.handle_request(now, ConnectionId(rank), &job.id, &request)?;
                if let v1::read_response::Kind::Leases(answer) = reply {
                    reads.add(&mut core, job, answer.leases)?;
                }
            }
            if (step + rank) % (STEPS_PER_SECOND / 2) == 0 {
                let seconds = step as f64 / STEPS_PER_SECOND as f64;
                let report = v1::Report {
                    position: cursor.position,
                    records: step * 256,
                    seconds,
                    ..Default::default()
                };
                let request = PreparedRequest::new(job, Kind::Report(report))?;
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
        "{WORKERS} workers, and {RANKS} ranks in {runs} runs of {} jobs, at {} batches a second: \
         {:.3} cores; {:.3} bytes read for each byte delivered",
        jobs.len(),
        RANKS * STEPS_PER_SECOND,
        start.elapsed().as_secs_f64() / SECONDS as f64,
        reads.0.iter().map(|(_, window, _)| window.len()).sum::<u64>() as f64
            / (RANKS * STEPS_PER_SECOND * SECONDS * 256) as f64
    );
    Ok(())
}

fn main() -> Result<()> {
    // Cargo adds `--bench`.
    let mut cases: Vec<_> = std::env::args().skip(1).filter(|own| !own.starts_with('-')).collect();
    if let [case] = &cases[..] {
        return match case.as_str() {
            "plain" => plain(),
            "filter" => filter(),
            "mix" => mix(),
            "dispatch" => dispatch(vec![job()?], 1),
            "runs" => dispatch(sweep_jobs(), RUNS),
            _ => Err(Error::pipeline(format!("there is no case {case:?}; choose from {CASES:?}"))),
        };
    }
    if cases.is_empty() {
        cases = CASES.map(String::from).into();
    }
    // Each case runs in a new process, so that its peak memory is its own.
    let program = std::env::current_exe().expect("this program has a path");
    for case in cases {
        let status = Command::new(&program).arg(&case).status().expect("this program can be run");
        assert!(status.success(), "{case} failed");
    }
    Ok(())
}
