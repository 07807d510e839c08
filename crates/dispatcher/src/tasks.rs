//! Shares tasks among the workers: whatever has to read data, which the dispatcher never does.
//!
//! [`TaskQueue::run`] queues a task and waits for its result. Each worker's call takes the tasks
//! that the worker can run into its [`AssignedTasks`], and hands them back if the worker goes.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_cores::dispatcher::{RequiredCode, task_kinds};
use forebay_formats::{Scanner, is_long_scan};
use forebay_memory::{FleetRoom, Room};
use forebay_plan::{Error, ErrorKind, ErrorOrigin, File, Job, Result, Source, stages::Features};
use forebay_proto::v1::{self, TaskKind, work_response};
use futures::{FutureExt, future::select_all};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep_until},
};

use crate::measure_task::{MeasureTask, MeasuringJobs};

/// A task that kills workers must not kill them all. Fewer may all have been preempted.
const MAX_LOST_WORKERS: u32 = 4;
const PYTHON_TRIES: usize = 3;
const MAX_RESULT_BYTES: usize = 1 << 30;
/// A worker that has taken a long task leaves the next to the others for this long, so that a few
/// spread over the fleet even if one worker has threads for all.
const LONG_TASK_PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct ScanTask {
    message: v1::Scan,
    is_long: bool,
    may_refuse: bool,
    /// The stored bytes that it has got past.
    progress: Arc<AtomicU64>,
}

/// What a worker is asked to do.
pub(crate) enum Task {
    Scan(ScanTask),
    InferFeatures(v1::InferFeatures),
    Measure(MeasureTask),
    CountDataset(v1::CountDataset, Arc<RequiredCode>),
}

impl Task {
    fn kind(&self) -> TaskKind {
        match self {
            Self::Scan(_) => TaskKind::Scan,
            Self::InferFeatures(_) => TaskKind::InferFeatures,
            Self::Measure(_) => TaskKind::Measure,
            Self::CountDataset(..) => TaskKind::CountDataset,
        }
    }

    /// The Python that it needs, if any.
    fn code(&self) -> Option<&RequiredCode> {
        match self {
            Self::Scan(_) | Self::InferFeatures(_) => None,
            Self::Measure(task) => task.code.as_deref(),
            Self::CountDataset(_, code) => Some(code),
        }
    }

    /// Whether it is likely to keep a thread busy for long.
    fn is_long(&self) -> bool {
        match self {
            Self::Scan(scan) => scan.is_long,
            Self::InferFeatures(_) => false,
            Self::Measure(measure) => measure.is_long(),
            Self::CountDataset(..) => true,
        }
    }

    fn to_message(&self, id: u64, room: Option<FleetRoom>) -> work_response::Kind {
        let kind = match self {
            Self::Scan(scan) => {
                let mut message = v1::Scan { id, ..scan.message.clone() };
                if scan.may_refuse
                    && let Some(FleetRoom { memory, spill }) = room
                {
                    message.room = Some(v1::FleetRoom { memory_bytes: memory, spill_bytes: spill });
                }
                return work_response::Kind::Scan(message);
            }
            Self::InferFeatures(task) => v1::task::Kind::InferFeatures(task.clone()),
            Self::Measure(task) => v1::task::Kind::Measure(task.message.clone()),
            Self::CountDataset(task, _) => v1::task::Kind::CountDataset(task.clone()),
        };
        work_response::Kind::Task(v1::Task { id, kind: Some(kind) })
    }

    fn lost_workers_error(&self) -> Error {
        let lost = format!("{MAX_LOST_WORKERS} workers were lost");
        match self {
            Self::Scan(scan) => Error::data(format!("{lost} while indexing it; see their logs"))
                .in_file(&scan.message.url),
            Self::InferFeatures(_) => Error::data(format!(
                "parse_example: {lost} while inferring features; see their logs, or name the features"
            )),
            Self::Measure(task) => task.error(format!("{lost} while measuring it; see their logs")),
            Self::CountDataset(..) => Error::data(format!(
                "from_dataset: {lost} while making the data set; see their logs"
            )),
        }
    }

    fn oversized_result_error(&self) -> Error {
        match self {
            Self::Scan(scan) => {
                Error::data("its index is over 1 GiB; split the file").in_file(&scan.message.url)
            }
            Self::InferFeatures(_) => {
                Error::data("parse_example: the inferred features are over 1 GiB; name them")
            }
            Self::Measure(task) => {
                task.error("its measurement is over 1 GiB; split the file".into())
            }
            Self::CountDataset(..) => malformed_length(),
        }
    }
}

struct QueuedTask {
    task: Task,
    lost_workers: u32,
    /// Why each worker that has tried could not run it, where another might.
    faults: BTreeMap<u64, Error>,
    /// Takes the result's chunks. It is closed once nobody waits for them.
    result: oneshot::Sender<Result<Vec<Bytes>>>,
}

impl QueuedTask {
    fn is_for(&self, worker: &v1::Register) -> bool {
        !self.result.is_closed()
            && !self.faults.contains_key(&worker.worker_id)
            && self.task.code().is_none_or(|code| code.is_met_by(worker))
    }
}

/// The tasks that wait for a worker.
#[derive(Default)]
pub(crate) struct TaskQueue {
    /// A worker takes only one long task for each thread, so those wait apart from the others.
    lanes: Mutex<BTreeMap<(TaskKind, bool), Arc<Lane>>>,
    room: Mutex<Option<FleetRoom>>,
    /// The workers that take tasks.
    workers: Mutex<Vec<Arc<v1::Register>>>,
    pub measuring: MeasuringJobs,
}

/// The tasks of one kind, long or short. So a new task wakes only workers that run its kind.
#[derive(Default)]
struct Lane {
    tasks: Mutex<VecDeque<QueuedTask>>,
    added: Notify,
}

impl Lane {
    /// Waits for a task that is still wanted, and that `worker` may run. Safe to cancel.
    async fn pop(&self, worker: &v1::Register) -> QueuedTask {
        loop {
            let added = self.added.notified();
            let next = {
                let mut tasks = self.tasks.lock();
                tasks
                    .iter()
                    .position(|queued| queued.is_for(worker))
                    .and_then(|index| tasks.remove(index))
            };
            let Some(queued) = next else {
                added.await;
                continue;
            };
            // More tasks may wait than workers were woken, so wake the next one.
            self.added.notify_one();
            return queued;
        }
    }
}

impl TaskQueue {
    /// Notes the room that the fleet has now.
    pub fn set_room(&self, room: Option<FleetRoom>) {
        *self.room.lock() = room;
    }

    /// Has a worker infer the features that a small job leaves open.
    pub async fn infer_features(&self, sample: Job) -> Result<Features> {
        let job = sample.encode().into();
        let encoded = self.run(Task::InferFeatures(v1::InferFeatures { job })).await?;
        forebay_open::decode_features(&encoded)
    }

    /// Has a worker make the data set of `source`, for its length.
    pub async fn count_dataset(&self, source: &Source, code: &Arc<RequiredCode>) -> Result<u64> {
        let message = v1::CountDataset { pipeline: source.to_pipeline().to_toml() };
        let text = self.run(Task::CountDataset(message, Arc::clone(code))).await?;
        String::from_utf8_lossy(&text).parse().map_err(|_| malformed_length())
    }

    /// Waits, for as long as it takes, until a worker has run the task.
    pub async fn run(&self, task: Task) -> Result<Bytes> {
        let (result, receiver) = oneshot::channel();
        self.push(QueuedTask { task, lost_workers: 0, faults: BTreeMap::new(), result });
        let chunks =
            receiver.await.map_err(|_| Error::unavailable("the dispatcher is stopping"))?;
        // A large index is joined here, so that the worker's call is free for its heartbeats.
        Ok(chunks?.concat().into())
    }

    /// Fails a task that every worker has tried, and queues any other.
    fn push(&self, mut queued: QueuedTask) {
        let may_run = |worker: &Arc<v1::Register>| {
            queued.is_for(worker) && task_kinds(worker).contains(&queued.task.kind())
        };
        if !queued.faults.is_empty()
            && !self.workers.lock().iter().any(may_run)
            && let Some((_, error)) = queued.faults.pop_first()
        {
            return drop(queued.result.send(Err(error)));
        }
        let lane = self.lane(queued.task.kind(), queued.task.is_long());
        let is_for_some = queued.task.code().is_some() || !queued.faults.is_empty();
        let mut tasks = lane.tasks.lock();
        tasks.retain(|earlier| !earlier.result.is_closed());
        tasks.push_back(queued);
        // The one worker that would be woken may not be one that can run it.
        if is_for_some { lane.added.notify_waiters() } else { lane.added.notify_one() }
    }

    /// A task that others have failed at must not go on waiting for this worker.
    fn remove_worker(&self, worker: &Arc<v1::Register>) {
        self.workers.lock().retain(|other| !Arc::ptr_eq(other, worker));
        let lanes = Vec::from_iter(self.lanes.lock().values().cloned());
        for lane in lanes {
            let mut tasks = lane.tasks.lock();
            let (untried, tried): (VecDeque<_>, _) =
                tasks.drain(..).partition(|own| own.faults.is_empty());
            *tasks = untried;
            drop(tasks);
            tried.into_iter().for_each(|queued| self.push(queued));
        }
    }

    fn lane(&self, kind: TaskKind, is_long: bool) -> Arc<Lane> {
        Arc::clone(self.lanes.lock().entry((kind, is_long)).or_default())
    }
}

fn malformed_length() -> Error {
    Error::internal("a worker gave no number for a data set's length")
}

/// Has the workers run one opening's scans.
pub(crate) struct FleetScanner<'a> {
    pub queue: &'a TaskQueue,
    /// Whether a job that fits none of the present workers is refused.
    pub may_refuse: bool,
}

#[async_trait]
impl Scanner for FleetScanner<'_> {
    async fn scan(&self, source: &Source, file: &File, progress: Arc<AtomicU64>) -> Result<Bytes> {
        let File { url, size, version } = file.clone();
        let pipeline = source.to_pipeline().to_toml();
        let message = v1::Scan { pipeline, url, size, version, ..Default::default() };
        let is_long = is_long_scan(source, file);
        let scan = ScanTask { message, is_long, may_refuse: self.may_refuse, progress };
        self.queue.run(Task::Scan(scan)).await
    }

    fn room(&self) -> Option<Arc<dyn Room>> {
        let room = self.queue.room.lock().filter(|_| self.may_refuse)?;
        Some(Arc::new(room))
    }
}

struct AssignedTask {
    queued: QueuedTask,
    /// The result so far.
    chunks: Vec<Bytes>,
    result_bytes: usize,
}

/// One worker's tasks. Dropping it counts the worker as lost, and queues them for other workers.
pub(crate) struct AssignedTasks<'a> {
    queue: &'a TaskQueue,
    /// The lanes of the kinds that the worker runs, in order of preference.
    lanes: Vec<Arc<Lane>>,
    long_lanes: Vec<Arc<Lane>>,
    worker: Arc<v1::Register>,
    by_id: BTreeMap<u64, AssignedTask>,
    last_id: u64,
    threads: usize,
    /// When it last took a long task.
    last_long_task: Option<Instant>,
}

impl<'a> AssignedTasks<'a> {
    pub fn new(queue: &'a TaskQueue, worker: &v1::Register) -> Self {
        let (kinds, registered) = (task_kinds(worker), Arc::new(worker.clone()));
        queue.workers.lock().push(Arc::clone(&registered));
        let lanes = |is_long| kinds.iter().map(|&kind| queue.lane(kind, is_long)).collect();
        Self {
            queue,
            lanes: lanes(false),
            long_lanes: lanes(true),
            worker: registered,
            by_id: BTreeMap::new(),
            last_id: 0,
            threads: worker.threads.max(1) as usize,
            last_long_task: None,
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Waits for a task, assigns it, and returns the message for the worker. Safe to cancel.
    pub async fn next(&mut self) -> work_response::Kind {
        let mut pops = Vec::new();
        let long_tasks = self.by_id.values().filter(|own| own.queued.task.is_long()).count();
        // Long tasks come first, so that the short ones fill the time around them.
        if long_tasks < self.threads {
            pops.extend(self.long_lanes.iter().map(|lane| self.pop_long_task(lane).boxed()));
        }
        for lane in &self.lanes {
            pops.push(lane.pop(&self.worker).boxed());
        }
        let queued = select_all(pops).await.0;
        if queued.task.is_long() {
            self.last_long_task = Some(Instant::now());
        }
        self.last_id += 1;
        let message = queued.task.to_message(self.last_id, *self.queue.room.lock());
        self.by_id
            .insert(self.last_id, AssignedTask { queued, chunks: Vec::new(), result_bytes: 0 });
        message
    }

    async fn pop_long_task(&self, lane: &Lane) -> QueuedTask {
        if let Some(last) = self.last_long_task {
            sleep_until(last + LONG_TASK_PAUSE).await;
        }
        lane.pop(&self.worker).await
    }

    /// Takes in how far the worker has got with each task.
    pub fn handle_progress(&self, by_id: &HashMap<u64, u64>) {
        for (id, &done) in by_id {
            match self.by_id.get(id).map(|assigned| &assigned.queued.task) {
                Some(Task::Scan(scan)) => scan.progress.store(done.min(scan.message.size), Relaxed),
                Some(Task::Measure(task)) => task.progress.store(done.min(task.records()), Relaxed),
                _ => {}
            }
        }
    }

    /// Queues the unfinished tasks for other workers, without counting this one as lost.
    pub fn hand_back(&mut self) {
        self.queue.remove_worker(&self.worker);
        for assigned in std::mem::take(&mut self.by_id).into_values() {
            self.queue.push(assigned.queued);
        }
    }

    pub fn handle_result(&mut self, part: v1::ScanResult) {
        let Some(mut assigned) = self.by_id.remove(&part.id) else { return };
        assigned.result_bytes += part.chunk.len();
        if !part.chunk.is_empty() {
            assigned.chunks.push(part.chunk);
        }
        let result = if let Some(failure) = part.failure {
            let (error, mut queued) = (Error::from(failure), assigned.queued);
            // A key or a mount may be missing on this worker alone, and Python reads what it likes.
            let may_be_own = error.kind() == ErrorKind::Access
                || error.origin() == Some(ErrorOrigin::Storage)
                || (queued.task.code().is_some() && queued.faults.len() + 1 < PYTHON_TRIES);
            if !may_be_own {
                return drop(queued.result.send(Err(error)));
            }
            queued.faults.insert(self.worker.worker_id, error);
            return self.queue.push(queued);
        } else if assigned.result_bytes > MAX_RESULT_BYTES {
            Err(assigned.queued.task.oversized_result_error())
        } else if part.last {
            Ok(assigned.chunks)
        } else {
            self.by_id.insert(part.id, assigned);
            return;
        };
        let _ = assigned.queued.result.send(result);
    }
}

impl Drop for AssignedTasks<'_> {
    fn drop(&mut self) {
        self.queue.remove_worker(&self.worker);
        for AssignedTask { mut queued, .. } in std::mem::take(&mut self.by_id).into_values() {
            queued.lost_workers += 1;
            if queued.lost_workers < MAX_LOST_WORKERS {
                self.queue.push(queued);
            } else {
                let _ = queued.result.send(Err(queued.task.lost_workers_error()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inferring_worker(queue: &TaskQueue) -> AssignedTasks<'_> {
        let task_kinds = vec![TaskKind::InferFeatures.into(), 999];
        AssignedTasks::new(queue, &v1::Register { task_kinds, ..Default::default() })
    }

    #[test]
    fn a_task_goes_only_to_a_worker_that_runs_its_kind() {
        let queue = TaskQueue::default();
        let mut result = Box::pin(queue.run(Task::InferFeatures(v1::InferFeatures::default())));
        assert_eq!((&mut result).now_or_never(), None);
        let mut only_scans = AssignedTasks::new(&queue, &v1::Register::default());
        assert_eq!(only_scans.next().now_or_never(), None);

        let mut worker = inferring_worker(&queue);
        let Some(work_response::Kind::Task(v1::Task { id, .. })) = worker.next().now_or_never()
        else {
            panic!("the worker got no task");
        };
        for (chunk, last) in [("ab", false), ("c", true)] {
            worker.handle_result(v1::ScanResult { id, chunk: chunk.into(), last, failure: None });
        }
        assert_eq!(result.now_or_never(), Some(Ok("abc".into())));
    }

    #[test]
    fn a_task_outlives_draining_workers_but_not_four_lost_ones() {
        let queue = TaskQueue::default();
        let mut result = Box::pin(queue.run(Task::InferFeatures(v1::InferFeatures::default())));
        for drains in [true, false, true, true, false, false, false] {
            assert_eq!((&mut result).now_or_never(), None);
            let mut worker = inferring_worker(&queue);
            assert!(worker.next().now_or_never().is_some());
            if drains {
                worker.hand_back();
            }
        }
        let error = result.now_or_never().unwrap().unwrap_err();
        assert!(error.message().contains("4 workers were lost while inferring features"));
    }
}
