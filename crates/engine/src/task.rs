//! What a running task can do: start others, reserve memory, and report its progress.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use async_task::Task;
use forebay_memory::{MemoryPool, ReadPermit};
use forebay_plan::{Error, RecordId, Result};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use crate::{
    meter::Meter,
    threads::{Lane, StuckHandler, ThreadPool},
};

/// What all tasks of one job share.
pub(crate) struct JobContext {
    pub threads: Arc<ThreadPool>,
    pub lane: Arc<Lane>,
    /// For unpacking and for serving other workers, which have threads of their own.
    pub side_lane: Arc<Lane>,
    pub memory: Arc<MemoryPool>,
    pub meter: Meter,
}

impl JobContext {
    /// What the memory pool evicts lands in the buffer pool, where nobody is charged for it. Call
    /// this between reserving and allocating, to free as much of that as no longer fits.
    pub fn free_excess_buffers(&self) {
        let unreserved = self.memory.limit().saturating_sub(self.memory.used());
        forebay_columns::limit_idle_buffers(unreserved as usize);
    }
}

/// Called when a task never gives its thread back, with the record that it was at if that is known.
pub(crate) type OnStuck = Arc<dyn Fn(Option<RecordId>) + Send + Sync>;

/// One task's access to the engine, on behalf of one batch.
pub(crate) struct TaskContext {
    pub job: Arc<JobContext>,
    threads: Arc<ThreadPool>,
    lane: Arc<Lane>,
    /// Among the job's tasks, the lowest runs first.
    priority: u64,
    /// The row that the stages are at, as an index into `records`.
    pub row: Arc<AtomicUsize>,
    records: Mutex<Vec<RecordId>>,
    permit: Mutex<Option<ReadPermit>>,
    on_stuck: OnStuck,
}

impl TaskContext {
    /// The context of a batch's first task.
    pub fn new(job: Arc<JobContext>, priority: u64, on_stuck: OnStuck) -> Arc<Self> {
        Self::with_threads(Arc::clone(&job.threads), Arc::clone(&job.lane), job, priority, on_stuck)
    }

    /// The context of work for no one batch. It runs on `threads`, which have no timeout.
    pub fn beside_batches(
        job: &Arc<JobContext>,
        threads: &Arc<ThreadPool>,
        priority: u64,
    ) -> Arc<Self> {
        let (threads, lane) = (Arc::clone(threads), Arc::clone(&job.side_lane));
        Self::with_threads(threads, lane, Arc::clone(job), priority, Arc::new(|_| ()))
    }

    fn with_threads(
        threads: Arc<ThreadPool>,
        lane: Arc<Lane>,
        job: Arc<JobContext>,
        priority: u64,
        on_stuck: OnStuck,
    ) -> Arc<Self> {
        Arc::new(Self {
            job,
            threads,
            lane,
            priority,
            row: Arc::new(AtomicUsize::new(usize::MAX)),
            records: Mutex::default(),
            permit: Mutex::default(),
            on_stuck,
        })
    }

    /// Runs `work` as this context's task. Dropping the result cancels it.
    pub fn start<F>(self: Arc<Self>, work: impl FnOnce(Arc<Self>) -> F) -> Task<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (future, guard) = (work(Arc::clone(&self)), EndsRead(Arc::clone(&self)));
        let future = async move {
            let _guard = guard;
            future.await
        };
        self.threads.spawn(&self.lane, self.priority, Arc::clone(&self) as _, future)
    }

    /// Runs `work` as another task of the same batch. Dropping the result cancels it.
    pub fn spawn<F>(&self, work: impl FnOnce(Arc<Self>) -> F) -> Task<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (threads, lane) = (Arc::clone(&self.threads), Arc::clone(&self.lane));
        let (job, on_stuck) = (Arc::clone(&self.job), Arc::clone(&self.on_stuck));
        Self::with_threads(threads, lane, job, self.priority, on_stuck).start(work)
    }

    /// Runs `work` as a task whose result any number of other tasks can wait for.
    pub fn spawn_shared<T, F>(&self, work: impl FnOnce(Arc<Self>) -> F) -> SharedLoad<T>
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let result = Arc::new(SetOnce::new());
        let to_set = Arc::clone(&result);
        let task = self.spawn(|task| {
            // Boxed, or its state would be kept for as long as the result is.
            let work = catch_panic(work(task)).boxed();
            async move { drop(to_set.set(work.await)) }
        });
        SharedLoad { result, _task: task }
    }

    /// Ends the task's last read, and waits for room for one of `bytes` bytes. That room is held
    /// until [`Self::end_read`] or the end of the task.
    pub async fn begin_read(&self, bytes: u64) {
        self.end_read();
        let permit = self.job.memory.reserve_read(bytes).await;
        *self.permit.lock() = Some(permit);
        if bytes > 0 {
            self.job.free_excess_buffers();
        }
    }

    /// Gives back the present read's room. A task has to call this before it waits for another
    /// task that may be waiting for room.
    pub fn end_read(&self) {
        self.permit.lock().take();
    }

    /// Notes the records that the stages are about to get, so that a stuck one can be named.
    pub fn set_records(&self, records: &[RecordId]) {
        records.clone_into(&mut self.records.lock());
    }
}

impl StuckHandler for TaskContext {
    fn handle_stuck(&self) {
        // Other reads must not wait for a task that never ends.
        self.end_read();
        let record = match &self.records.lock()[..] {
            [only] => Some(*only),
            records => records.get(self.row.load(Relaxed)).copied(),
        };
        (self.on_stuck)(record);
    }
}

/// Ends a task's read with its future. The context itself lives as long as any handle of the task.
struct EndsRead(Arc<TaskContext>);

impl Drop for EndsRead {
    fn drop(&mut self) {
        self.0.end_read();
    }
}

/// Something that one task loads for many. Dropping this cancels the work.
pub(crate) struct SharedLoad<T> {
    result: Arc<SetOnce<Result<T>>>,
    _task: Task<()>,
}

impl<T> SharedLoad<T> {
    pub async fn wait(&self) -> Result<&T> {
        let result = match self.result.get() {
            Some(result) => result,
            None => self.result.wait().await,
        };
        result.as_ref().map_err(Error::clone)
    }
}

/// Turns a panic in `work` into an error.
pub(crate) async fn catch_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    match AssertUnwindSafe(work).catch_unwind().await {
        Ok(result) => result,
        Err(panic) => Err(Error::internal(describe_panic(&*panic))),
    }
}

pub(crate) fn describe_panic(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    format!("a stage crashed ({text}); this is a bug in Forebay, so please report it")
}

/// Hands the thread back to the pool for a moment.
pub(crate) async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if has_yielded {
            return std::task::Poll::Ready(());
        }
        has_yielded = true;
        context.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use crate::testing::Harness;

    #[test]
    fn a_panic_in_a_shared_load_reaches_every_waiter_as_an_error() {
        let harness = Harness::new(1000);
        let load = harness.task.spawn_shared::<(), _>(|_| async { panic!("planted") });
        for _ in 0..2 {
            assert!(block_on(load.wait()).unwrap_err().message().contains("(planted)"));
        }
    }

    #[test]
    fn a_read_ends_with_its_task_though_the_context_lives_on() {
        let harness = Harness::new(1000);
        let (_context, used) = block_on(harness.task.spawn(|task| async move {
            task.begin_read(400).await;
            task.begin_read(700).await;
            let used = task.job.memory.used();
            (task, used)
        }));
        assert_eq!((used, harness.memory.used()), (700, 0));
    }
}
