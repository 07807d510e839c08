//! The threads that do CPU work, apart from those that serve sockets.
//!
//! Tasks are futures, so a part waits for storage without holding a thread. Each job has a lane.
//! A free thread serves the team that has had the least time for its share, and of that team's
//! lanes, the one that has had the least time.

use std::{
    collections::BTreeMap,
    future::Future,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use async_task::{Runnable, Task};
use parking_lot::{Condvar, Mutex};
use rustix::time::{ClockId, clock_gettime};

/// How long stopping waits for threads to finish the task in hand.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
/// A team that wakes up may be this far behind the others, so that one which works in bursts gets
/// its share too.
const TEAM_CREDIT: Duration = Duration::from_millis(100);

/// Whoever has to hear that a task has held its thread for too long.
pub(crate) trait StuckHandler: Send + Sync {
    fn handle_stuck(&self);
}

/// One job's share of the pool.
#[derive(Default)]
pub(crate) struct Lane {
    team: String,
    /// The time that its tasks have run.
    busy_nanos: AtomicU64,
    /// The time that fairness goes by. A lane that wakes up is raised to the others' level, so that
    /// it cannot claim all threads for as long as it was idle.
    charged_nanos: AtomicU64,
    is_eager: AtomicBool,
}

impl Lane {
    pub fn of_team(team: &str) -> Arc<Self> {
        Arc::new(Self { team: team.into(), ..Self::default() })
    }

    /// From now on, new tasks go before all others. That is for tasks that begin by sending
    /// requests, whose latency then overlaps the others' work instead of following it.
    pub fn make_eager(&self) {
        self.is_eager.store(true, Relaxed);
    }

    pub fn is_eager(&self) -> bool {
        self.is_eager.load(Relaxed)
    }

    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.busy_nanos.load(Relaxed))
    }
}

struct Queued {
    runnable: Runnable,
    handler: Arc<dyn StuckHandler>,
}

struct Queue {
    lane: Arc<Lane>,
    /// The lane's runnable tasks, by priority and then by arrival.
    tasks: BTreeMap<(u64, u64), Queued>,
}

struct Thread {
    handle: JoinHandle<()>,
    running: Option<Running>,
}

struct Running {
    handler: Arc<dyn StuckHandler>,
    /// How often the task has been found still running.
    ticks: u64,
}

struct TeamAccount {
    share: f64,
    /// Its time over its share. It is raised on waking up, as a lane's is.
    charged_nanos: u64,
    /// The charge of its lane that was served last.
    floor: u64,
}

impl Default for TeamAccount {
    fn default() -> Self {
        Self { share: 1.0, charged_nanos: 0, floor: 0 }
    }
}

#[derive(Default)]
struct Schedule {
    /// Only lanes that have runnable tasks.
    queues: Vec<Queue>,
    /// Jobs of no team count as one more, with no name.
    teams: BTreeMap<String, TeamAccount>,
    /// The charge of the team served last.
    floor: u64,
    arrivals: u64,
    /// A thread that finds itself missing here has been given up on.
    threads: BTreeMap<u64, Thread>,
    threads_started: u64,
    /// The tasks whose futures still exist.
    tasks: usize,
    stopping: bool,
}

/// Counts a task for as long as its future exists.
struct Counted(Arc<ThreadPool>);

impl Drop for Counted {
    fn drop(&mut self) {
        let mut schedule = self.0.schedule.lock();
        schedule.tasks -= 1;
        if schedule.stopping && schedule.tasks == 0 {
            self.0.runnable.notify_all();
        }
    }
}

#[derive(Default)]
pub(crate) struct ThreadPool {
    schedule: Mutex<Schedule>,
    runnable: Condvar,
    may_block: bool,
}

impl ThreadPool {
    pub fn start(threads: usize) -> Arc<Self> {
        Self::start_with(threads, Self::default())
    }

    /// A pool whose tasks may wait on their threads. Only their CPU time counts as busy.
    pub fn start_blocking(threads: usize) -> Arc<Self> {
        Self::start_with(threads, Self { may_block: true, ..Self::default() })
    }

    fn start_with(threads: usize, pool: Self) -> Arc<Self> {
        let pool = Arc::new(pool);
        for _ in 0..threads {
            pool.add_thread(&mut pool.schedule.lock());
        }
        pool
    }

    /// Runs `future`, before the lane's tasks with a greater `priority`. Dropping the task cancels it.
    pub fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        lane: &Arc<Lane>,
        priority: u64,
        handler: Arc<dyn StuckHandler>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (pool, lane) = (Arc::clone(self), Arc::clone(lane));
        let goes_first = AtomicBool::new(lane.is_eager());
        let enqueue = move |runnable| {
            let priority = if goes_first.swap(false, Relaxed) { 0 } else { priority };
            pool.push(&lane, priority, Queued { runnable, handler: Arc::clone(&handler) });
        };
        self.schedule.lock().tasks += 1;
        let counted = Counted(Arc::clone(self));
        let future = async move {
            let _counted = counted;
            future.await
        };
        // A panic goes to whoever awaits the task, and the thread lives on.
        let (runnable, task) =
            async_task::Builder::new().propagate_panic(true).spawn(|()| future, enqueue);
        runnable.schedule();
        task
    }

    pub fn set_share(&self, team: &str, share: f64) {
        self.schedule.lock().teams.entry(team.into()).or_default().share = share;
    }

    /// Gives up on threads that have been in one task for `max_ticks` calls, and starts others.
    pub fn replace_stuck_threads(self: &Arc<Self>, max_ticks: u64) {
        let mut schedule = self.schedule.lock();
        let mut stuck = Vec::new();
        schedule.threads.retain(|_, thread| {
            let Some(running) = &mut thread.running else { return true };
            running.ticks += 1;
            if running.ticks > max_ticks {
                stuck.push(Arc::clone(&running.handler));
            }
            running.ticks <= max_ticks
        });
        for _ in &stuck {
            self.add_thread(&mut schedule);
        }
        drop(schedule);
        for handler in stuck {
            handler.handle_stuck();
        }
    }

    /// Ends the threads once no task is left, so cancel the tasks first.
    ///
    /// Tasks are only ever dropped by being run. Dropping one where it is woken would do so under
    /// the waker's locks, and would fail the tasks that await it.
    pub fn stop(&self) {
        self.schedule.lock().stopping = true;
        self.runnable.notify_all();
        let (deadline, own) = (Instant::now() + STOP_TIMEOUT, std::thread::current().id());
        loop {
            let mut schedule = self.schedule.lock();
            schedule.threads.retain(|_, thread| !thread.handle.is_finished());
            let is_own = |thread: &Thread| thread.handle.thread().id() == own;
            if schedule.threads.is_empty()
                || schedule.threads.values().any(is_own)
                || Instant::now() > deadline
            {
                return;
            }
            drop(schedule);
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn push(&self, lane: &Arc<Lane>, priority: u64, task: Queued) {
        let mut schedule = self.schedule.lock();
        schedule.arrivals += 1;
        let key = (priority, schedule.arrivals);
        if let Some(queue) = schedule.queues.iter_mut().find(|own| Arc::ptr_eq(&own.lane, lane)) {
            queue.tasks.insert(key, task);
        } else {
            let is_waking = !schedule.queues.iter().any(|own| own.lane.team == lane.team);
            let floor = schedule.floor.saturating_sub(TEAM_CREDIT.as_nanos() as u64);
            let team = schedule.teams.entry(lane.team.clone()).or_default();
            if is_waking {
                team.charged_nanos = team.charged_nanos.max(floor);
            }
            lane.charged_nanos.fetch_max(team.floor, Relaxed);
            schedule
                .queues
                .push(Queue { lane: Arc::clone(lane), tasks: BTreeMap::from([(key, task)]) });
        }
        drop(schedule);
        self.runnable.notify_one();
    }

    fn add_thread(self: &Arc<Self>, schedule: &mut Schedule) {
        let (pool, id) = (Arc::clone(self), schedule.threads_started);
        schedule.threads_started += 1;
        match std::thread::Builder::new().name("forebay-cpu".into()).spawn(move || pool.work(id)) {
            Ok(handle) => drop(schedule.threads.insert(id, Thread { handle, running: None })),
            Err(error) => tracing::error!("cannot start a thread: {error}"),
        }
    }

    fn work(&self, id: u64) {
        let started = Instant::now();
        let clock = || if self.may_block { thread_cpu_time() } else { started.elapsed() };
        while let Some((lane, task)) = self.next(id) {
            let start = clock();
            task.runnable.run();
            let nanos = (clock() - start).as_nanos() as u64;
            lane.busy_nanos.fetch_add(nanos, Relaxed);
            lane.charged_nanos.fetch_add(nanos, Relaxed);
            let mut schedule = self.schedule.lock();
            if let Some(team) = schedule.teams.get_mut(&lane.team) {
                team.charged_nanos += (nanos as f64 / team.share) as u64;
            }
            if let Some(thread) = schedule.threads.get_mut(&id) {
                thread.running = None;
            }
            // A handler may own tasks, so the last reference must go outside the lock.
            drop(schedule);
            drop(task.handler);
        }
    }

    /// Waits for this thread's next task.
    fn next(&self, id: u64) -> Option<(Arc<Lane>, Queued)> {
        let mut schedule = self.schedule.lock();
        while schedule.queues.is_empty() && schedule.threads.contains_key(&id) {
            if schedule.stopping && schedule.tasks == 0 {
                return None;
            }
            self.runnable.wait(&mut schedule);
        }
        let Schedule { queues, threads, teams, floor, .. } = &mut *schedule;
        let thread = threads.get_mut(&id)?;
        let charges = queues.iter().map(|Queue { lane, .. }| {
            (teams[&lane.team].charged_nanos, lane.charged_nanos.load(Relaxed))
        });
        let (index, (team_charge, charge)) = charges.enumerate().min_by_key(|&(_, own)| own)?;
        let lane = Arc::clone(&queues[index].lane);
        (*floor, teams.get_mut(&lane.team)?.floor) = (team_charge.max(*floor), charge);
        let (_, task) = queues[index].tasks.pop_first().expect("only lanes with tasks are queued");
        if queues[index].tasks.is_empty() {
            queues.swap_remove(index);
        }
        thread.running = Some(Running { handler: Arc::clone(&task.handler), ticks: 0 });
        Some((lane, task))
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// A [blocking](ThreadPool::start_blocking) pool that is started when it is first needed.
pub(crate) struct LazyPool {
    threads: usize,
    pool: OnceLock<Arc<ThreadPool>>,
}

impl LazyPool {
    pub fn new(threads: usize) -> Self {
        Self { threads, pool: OnceLock::new() }
    }

    pub fn get(&self) -> &Arc<ThreadPool> {
        self.pool.get_or_init(|| ThreadPool::start_blocking(self.threads))
    }

    pub fn stop(&self) {
        if let Some(pool) = self.pool.get() {
            pool.stop();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::executor::block_on;

    use super::*;

    impl StuckHandler for mpsc::SyncSender<()> {
        fn handle_stuck(&self) {
            self.send(()).unwrap();
        }
    }

    /// Occupies a thread until the returned sender is dropped.
    fn occupy(pool: &Arc<ThreadPool>, handler: Arc<dyn StuckHandler>) -> mpsc::Sender<()> {
        let ((release, released), (start, started)) = (mpsc::channel(), mpsc::channel());
        let hold = async move { start.send(()).map(|()| released.recv()) };
        pool.spawn(&Arc::default(), 0, handler, hold).detach();
        started.recv().unwrap();
        release
    }

    #[test]
    fn a_stuck_thread_is_reported_and_replaced() {
        let (pool, (handler, reports)) = (ThreadPool::start(1), mpsc::sync_channel(1));
        let release = occupy(&pool, Arc::new(handler.clone()));
        pool.replace_stuck_threads(1);
        assert!(reports.try_recv().is_err());
        pool.replace_stuck_threads(1);
        assert!(reports.try_recv().is_ok());
        assert_eq!(block_on(pool.spawn(&Arc::default(), 0, Arc::new(handler), async { 7 })), 7);
        drop(release);
        pool.stop();
    }

    #[test]
    fn a_new_task_of_an_eager_lane_starts_before_a_woken_one() {
        let (pool, handler) = (ThreadPool::start(1), Arc::new(mpsc::sync_channel(1).0));
        let (lane, log) = (Arc::<Lane>::default(), Arc::new(Mutex::new(vec![])));
        lane.make_eager();
        let ((wake, woken), (first, second)) =
            (futures::channel::oneshot::channel(), (log.clone(), log.clone()));
        let old = pool.spawn(&lane, 1, handler.clone(), async move {
            woken.await.map(|()| first.lock().push("old"))
        });
        block_on(pool.spawn(&lane, 1, handler.clone(), async {}));
        let release = occupy(&pool, handler.clone());
        wake.send(()).unwrap();
        let new = pool.spawn(&lane, 2, handler, async move { second.lock().push("new") });
        drop(release);
        block_on(futures::future::join(old, new)).0.unwrap();
        assert_eq!(*log.lock(), ["new", "old"]);
        pool.stop();
    }

    #[test]
    fn a_team_that_is_behind_goes_before_all_the_lanes_of_another() {
        let (pool, handler) = (ThreadPool::start(1), Arc::new(mpsc::sync_channel(1).0));
        let (release, log) = (occupy(&pool, handler.clone()), Arc::new(Mutex::new(vec![])));
        pool.set_share("modest", 1e12);
        let tasks =
            ["greedy", "greedy", "greedy", "modest", "modest"].map(|team| {
                let log = Arc::clone(&log);
                pool.spawn(&Lane::of_team(team), 0, handler.clone(), async move {
                    log.lock().push(team)
                })
            });
        drop(release);
        block_on(futures::future::join_all(tasks));
        assert_eq!(log.lock()[3..], ["greedy", "greedy"]);
        pool.stop();
    }

    #[test]
    fn the_lane_with_least_time_goes_first_and_then_the_lowest_priority() {
        let (pool, handler) = (ThreadPool::start(1), Arc::new(mpsc::sync_channel(1).0));
        let release = occupy(&pool, handler.clone());
        let (rich, poor, log) =
            (Arc::<Lane>::default(), Arc::default(), Arc::new(Mutex::new(vec![])));
        rich.charged_nanos.store(u64::MAX / 2, Relaxed);
        let tasks = [(&rich, 0), (&poor, 2), (&poor, 1)].map(|(lane, priority)| {
            let log = Arc::clone(&log);
            pool.spawn(lane, priority, handler.clone(), async move { log.lock().push(priority) })
        });
        drop(release);
        block_on(futures::future::join_all(tasks));
        assert_eq!(*log.lock(), [1, 2, 0]);
        pool.stop();
    }
}
