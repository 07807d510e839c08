//! The threads that do CPU work, apart from those that serve sockets.
//!
//! Tasks are futures, so a part waits for storage without holding a thread. Each job has a lane,
//! and a free thread serves the lane that has had the least time.

use std::{
    collections::BTreeMap,
    future::Future,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use async_task::{Runnable, Task};
use parking_lot::{Condvar, Mutex};

/// How long stopping waits for threads to finish the task in hand.
const STOP_PATIENCE: Duration = Duration::from_millis(500);

/// Whoever has to hear that a task has held its thread for too long.
pub(crate) trait Watcher: Send + Sync {
    fn stuck(&self);
}

/// One job's place in the pool.
#[derive(Default)]
pub(crate) struct Lane {
    /// The time that its tasks have run.
    busy_nanos: AtomicU64,
    /// What fairness goes by: that time, raised so that idling saves up no claim.
    charged_nanos: AtomicU64,
    eager: bool,
}

impl Lane {
    /// In an `eager` lane, new tasks go before all others. That is for tasks that begin by sending
    /// requests, whose latency then overlaps the others' work instead of following it.
    pub fn new(eager: bool) -> Arc<Self> {
        Arc::new(Self { eager, ..Self::default() })
    }

    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy_nanos.load(Relaxed))
    }
}

struct Queued {
    runnable: Runnable,
    watcher: Arc<dyn Watcher>,
}

/// A lane's runnable tasks, by priority and then by arrival.
type Queue = (Arc<Lane>, BTreeMap<(u64, u64), Queued>);

struct Running {
    watcher: Arc<dyn Watcher>,
    ticks: u64,
}

#[derive(Default)]
struct State {
    /// Only lanes that have runnable tasks.
    queues: Vec<Queue>,
    /// The charge of the lane served last.
    floor: u64,
    arrivals: u64,
    /// A thread that finds itself missing here has been given up on.
    threads: BTreeMap<u64, (JoinHandle<()>, Option<Running>)>,
    threads_started: u64,
    /// The tasks whose futures still exist.
    tasks: usize,
    stopping: bool,
}

/// Counts a task for as long as its future exists.
struct Counted(Arc<Pool>);

impl Drop for Counted {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.tasks -= 1;
        if state.stopping && state.tasks == 0 {
            self.0.runnable.notify_all();
        }
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    state: Mutex<State>,
    runnable: Condvar,
}

impl Pool {
    pub fn start(threads: usize) -> Arc<Self> {
        let pool = Arc::new(Self::default());
        (0..threads).for_each(|_| pool.add_thread(&mut pool.state.lock()));
        pool
    }

    /// Runs `future`, before the lane's tasks of higher `priority`. Dropping the task cancels it.
    pub fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        lane: &Arc<Lane>,
        priority: u64,
        watcher: Arc<dyn Watcher>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (pool, lane) = (Arc::clone(self), Arc::clone(lane));
        let jumps = AtomicBool::new(lane.eager);
        let schedule = move |runnable| {
            let priority = if jumps.swap(false, Relaxed) { 0 } else { priority };
            pool.push(&lane, priority, Queued { runnable, watcher: Arc::clone(&watcher) });
        };
        self.state.lock().tasks += 1;
        let counted = Counted(Arc::clone(self));
        let future = async move {
            let _counted = counted;
            future.await
        };
        // A panic goes to whoever awaits the task, and the thread lives on.
        let (runnable, task) =
            async_task::Builder::new().propagate_panic(true).spawn(|()| future, schedule);
        runnable.schedule();
        task
    }

    /// Gives up on threads that have been in one task for `patience` calls, and starts others.
    pub fn replace_stuck_threads(self: &Arc<Self>, patience: u64) {
        let mut state = self.state.lock();
        let stuck = state.threads.extract_if(.., |_, (_, running)| {
            running.as_mut().is_some_and(|running| {
                running.ticks += 1;
                running.ticks > patience
            })
        });
        let stuck: Vec<_> = stuck.filter_map(|(_, (_, running))| running).collect();
        stuck.iter().for_each(|_| self.add_thread(&mut state));
        drop(state);
        stuck.iter().for_each(|running| running.watcher.stuck());
    }

    /// Ends the threads once no task is left, so cancel the tasks first.
    ///
    /// Tasks are only ever dropped by being run. Dropping one where it is woken would do so under
    /// the waker's locks, and would fail the tasks that await it.
    pub fn stop(&self) {
        self.state.lock().stopping = true;
        self.runnable.notify_all();
        let (deadline, own) = (Instant::now() + STOP_PATIENCE, std::thread::current().id());
        loop {
            let mut state = self.state.lock();
            state.threads.retain(|_, (thread, _)| !thread.is_finished());
            let is_own = |(thread, _): &(JoinHandle<()>, _)| thread.thread().id() == own;
            if state.threads.is_empty()
                || state.threads.values().any(is_own)
                || Instant::now() > deadline
            {
                return;
            }
            drop(state);
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn push(&self, lane: &Arc<Lane>, priority: u64, task: Queued) {
        let mut state = self.state.lock();
        state.arrivals += 1;
        let key = (priority, state.arrivals);
        if let Some((_, queue)) = state.queues.iter_mut().find(|(own, _)| Arc::ptr_eq(own, lane)) {
            queue.insert(key, task);
        } else {
            lane.charged_nanos.fetch_max(state.floor, Relaxed);
            state.queues.push((Arc::clone(lane), BTreeMap::from([(key, task)])));
        }
        drop(state);
        self.runnable.notify_one();
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) {
        let (pool, id) = (Arc::clone(self), state.threads_started);
        state.threads_started += 1;
        match std::thread::Builder::new().name("forebay-cpu".into()).spawn(move || pool.work(id)) {
            Ok(thread) => drop(state.threads.insert(id, (thread, None))),
            Err(error) => tracing::error!("cannot start a thread: {error}"),
        }
    }

    fn work(&self, id: u64) {
        while let Some((lane, task)) = self.next(id) {
            let start = Instant::now();
            task.runnable.run();
            let nanos = start.elapsed().as_nanos() as u64;
            lane.busy_nanos.fetch_add(nanos, Relaxed);
            lane.charged_nanos.fetch_add(nanos, Relaxed);
            // A watcher may own tasks, so the last reference must go outside the lock.
            self.state.lock().threads.get_mut(&id).map(|(_, running)| running.take());
            drop(task.watcher);
        }
    }

    /// Waits for this thread's next task.
    fn next(&self, id: u64) -> Option<(Arc<Lane>, Queued)> {
        let mut state = self.state.lock();
        while state.queues.is_empty() && state.threads.contains_key(&id) {
            if state.stopping && state.tasks == 0 {
                return None;
            }
            self.runnable.wait(&mut state);
        }
        let State { queues, threads, floor, .. } = &mut *state;
        let (_, running) = threads.get_mut(&id)?;
        let charges = queues.iter().map(|(lane, _)| lane.charged_nanos.load(Relaxed));
        let (charge, place) = charges.zip(0..).min()?;
        *floor = charge;
        let (lane, queue) = &mut queues[place];
        let (lane, (_, task)) = (Arc::clone(lane), queue.pop_first()?);
        if queue.is_empty() {
            queues.swap_remove(place);
        }
        *running = Some(Running { watcher: Arc::clone(&task.watcher), ticks: 0 });
        Some((lane, task))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::executor::block_on;

    use super::*;

    impl Watcher for mpsc::SyncSender<()> {
        fn stuck(&self) {
            self.send(()).unwrap();
        }
    }

    /// Occupies a thread until the returned sender is dropped.
    fn occupy(pool: &Arc<Pool>, watcher: Arc<dyn Watcher>) -> mpsc::Sender<()> {
        let ((release, released), (start, started)) = (mpsc::channel(), mpsc::channel());
        let hold = async move { start.send(()).map(|()| released.recv()) };
        pool.spawn(&Arc::default(), 0, watcher, hold).detach();
        started.recv().unwrap();
        release
    }

    #[test]
    fn a_stuck_thread_is_reported_and_replaced() {
        let (pool, (watcher, reports)) = (Pool::start(1), mpsc::sync_channel(1));
        let release = occupy(&pool, Arc::new(watcher.clone()));
        pool.replace_stuck_threads(1);
        assert!(reports.try_recv().is_err());
        pool.replace_stuck_threads(1);
        assert!(reports.try_recv().is_ok());
        assert_eq!(block_on(pool.spawn(&Arc::default(), 0, Arc::new(watcher), async { 7 })), 7);
        drop(release);
        pool.stop();
    }

    #[test]
    fn a_new_task_of_an_eager_lane_starts_before_a_woken_one() {
        let (pool, watcher) = (Pool::start(1), Arc::new(mpsc::sync_channel(1).0));
        let (lane, log) = (Lane::new(true), Arc::new(Mutex::new(vec![])));
        let ((wake, woken), (first, second)) =
            (futures::channel::oneshot::channel(), (log.clone(), log.clone()));
        let old = pool.spawn(&lane, 1, watcher.clone(), async move {
            woken.await.map(|()| first.lock().push("old"))
        });
        block_on(pool.spawn(&lane, 1, watcher.clone(), async {}));
        let release = occupy(&pool, watcher.clone());
        wake.send(()).unwrap();
        let new = pool.spawn(&lane, 2, watcher, async move { second.lock().push("new") });
        drop(release);
        block_on(futures::future::join(old, new)).0.unwrap();
        assert_eq!(*log.lock(), ["new", "old"]);
        pool.stop();
    }

    #[test]
    fn the_lane_with_least_time_goes_first_and_then_the_lowest_priority() {
        let (pool, watcher) = (Pool::start(1), Arc::new(mpsc::sync_channel(1).0));
        let release = occupy(&pool, watcher.clone());
        let (rich, poor, log) =
            (Arc::<Lane>::default(), Arc::default(), Arc::new(Mutex::new(vec![])));
        rich.charged_nanos.store(u64::MAX / 2, Relaxed);
        let tasks = [(&rich, 0), (&poor, 2), (&poor, 1)].map(|(lane, priority)| {
            let log = Arc::clone(&log);
            pool.spawn(lane, priority, watcher.clone(), async move { log.lock().push(priority) })
        });
        drop(release);
        block_on(futures::future::join_all(tasks));
        assert_eq!(*log.lock(), [1, 2, 0]);
        pool.stop();
    }
}
