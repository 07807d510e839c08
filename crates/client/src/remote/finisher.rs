//! Runs the closing stages of large batches away from the threads that receive batches.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use forebay_plan::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::Handle;

type Work = Box<dyn FnOnce() + Send>;

/// A queue of batches to finish, oldest step first.
///
/// It needs no limit of its own, because a batch uses its credit until the training loop takes it.
/// Its threads are the blocking threads of the loader's runtime, so they end with the loader.
pub(super) struct Finisher {
    queue: Arc<Mutex<FinishQueue>>,
    runtime: Handle,
    max_threads: usize,
}

#[derive(Default)]
struct FinishQueue {
    work_by_id: BTreeMap<u64, Work>,
    busy_threads: usize,
}

impl Finisher {
    pub fn new(runtime: Handle, max_threads: usize) -> Self {
        Self { queue: Arc::default(), runtime, max_threads }
    }

    /// Queues the work for the batch with this id. It must not panic: see [`catch_panic`].
    pub fn submit(&self, id: u64, work: impl FnOnce() + Send + 'static) {
        let mut queue = self.queue.lock();
        queue.work_by_id.insert(id, Box::new(work));
        if queue.busy_threads < self.max_threads {
            queue.busy_threads += 1;
            let queue = Arc::clone(&self.queue);
            self.runtime.spawn_blocking(move || {
                while let Some(work) = next_work(&queue) {
                    work();
                }
            });
        }
    }

    /// Drops the queued batches with an id below `first_id`.
    pub fn discard_before(&self, first_id: u64) {
        self.queue.lock().work_by_id.retain(|&id, _| id >= first_id);
    }
}

/// With `None`, the calling thread no longer counts as busy.
fn next_work(queue: &Mutex<FinishQueue>) -> Option<Work> {
    let mut queue = queue.lock();
    let Some((_, work)) = queue.work_by_id.pop_first() else {
        queue.busy_threads -= 1;
        return None;
    };
    Some(work)
}

/// Runs closing stages. If they panic, the batch fails instead of never arriving.
pub(super) fn catch_panic<T>(finish: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(finish)).unwrap_or_else(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let text = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::internal(format!(
            "a closing stage crashed ({text}); this is a bug in Forebay, so please report it"
        )))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use forebay_plan::ErrorKind;

    use super::*;

    #[test]
    fn io_goes_on_while_batches_are_finished_oldest_first_and_none_after_a_seek() {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
        let finisher = Finisher::new(runtime.handle().clone(), 1);
        let (release, released) = mpsc::channel();
        let (started, has_started) = mpsc::channel();
        finisher.submit(0, move || {
            started.send(()).unwrap();
            released.recv().unwrap()
        });
        has_started.recv().unwrap();
        let (finished, finished_ids) = mpsc::channel();
        for id in [4, 1, 3, 2] {
            let finished = finished.clone();
            finisher.submit(id, move || finished.send(id).unwrap());
        }
        finisher.discard_before(2);
        // Only the IO thread can let the first batch finish.
        runtime.spawn(async move { release.send(()).unwrap() });
        drop(finished);
        assert_eq!(finished_ids.iter().collect::<Vec<_>>(), [2, 3, 4]);

        drop(runtime);
        assert_eq!(Arc::strong_count(&finisher.queue), 1, "a thread outlives the runtime");
    }

    #[test]
    fn a_panic_becomes_an_error() {
        let error = catch_panic::<()>(|| panic!("row {}", 3)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert!(error.message().starts_with("a closing stage crashed (row 3)"));
    }
}
