//! Shares the scanning of shards among the workers.

use std::collections::{BTreeMap, VecDeque};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_formats::Scanner;
use forebay_plan::{Error, File, Result, Source};
use forebay_proto::v1;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

/// A shard whose scan kills workers must not kill them all.
const MAX_ATTEMPTS: u32 = 3;
const MAX_INDEX_BYTES: usize = 1 << 30;

struct Task {
    scan: v1::Scan,
    attempts: u32,
    result: oneshot::Sender<Result<Bytes>>,
}

/// The scans that wait for a worker.
#[derive(Default)]
pub(crate) struct Scans {
    waiting: Mutex<VecDeque<Task>>,
    added: Notify,
}

impl Scans {
    fn add(&self, task: Task) {
        let mut waiting = self.waiting.lock();
        waiting.retain(|task| !task.result.is_closed());
        waiting.push_back(task);
        self.added.notify_one();
    }
}

#[async_trait]
impl Scanner for Scans {
    async fn scan(&self, source: &Source, file: &File) -> Result<Bytes> {
        let File { url, size, version } = file.clone();
        let scan = v1::Scan { id: 0, pipeline: source.to_pipeline().to_toml(), url, size, version };
        let (result, receiver) = oneshot::channel();
        self.add(Task { scan, attempts: 0, result });
        receiver.await.map_err(|_| Error::unavailable("the dispatcher is stopping"))?
    }
}

/// One worker's scans. Dropping it hands the unfinished ones to other workers.
pub(crate) struct Assigned<'a> {
    scans: &'a Scans,
    tasks: BTreeMap<u64, (Task, Vec<u8>)>,
    last_id: u64,
}

impl<'a> Assigned<'a> {
    pub fn new(scans: &'a Scans) -> Self {
        Self { scans, tasks: BTreeMap::new(), last_id: 0 }
    }

    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    /// Waits for a scan, and assigns it. Safe to cancel.
    pub async fn next(&mut self) -> v1::Scan {
        loop {
            let task = self.scans.waiting.lock().pop_front();
            match task {
                Some(task) if task.result.is_closed() => {}
                Some(task) => {
                    self.last_id += 1;
                    let scan = v1::Scan { id: self.last_id, ..task.scan.clone() };
                    self.tasks.insert(scan.id, (task, Vec::new()));
                    // Passes the news on, in case more scans wait than workers were woken.
                    self.scans.added.notify_one();
                    return scan;
                }
                None => self.scans.added.notified().await,
            }
        }
    }

    /// Gives the unfinished scans to other workers, through no fault of their shards.
    pub fn hand_back(&mut self) {
        std::mem::take(&mut self.tasks).into_values().for_each(|(task, _)| self.scans.add(task));
    }

    pub fn handle_result(&mut self, result: v1::ScanResult) {
        let Some((task, mut index)) = self.tasks.remove(&result.id) else { return };
        index.extend_from_slice(&result.chunk);
        let outcome = match result.failure {
            Some(failure) => Err(failure.into()),
            None if index.len() > MAX_INDEX_BYTES => {
                Err(Error::data("its index is over 1 GiB; split the file").in_file(task.scan.url))
            }
            None if result.last => Ok(index.into()),
            None => return drop(self.tasks.insert(result.id, (task, index))),
        };
        let _ = task.result.send(outcome);
    }
}

impl Drop for Assigned<'_> {
    fn drop(&mut self) {
        for (mut task, _) in std::mem::take(&mut self.tasks).into_values() {
            task.attempts += 1;
            if task.attempts < MAX_ATTEMPTS {
                self.scans.add(task);
            } else {
                let problem =
                    format!("{MAX_ATTEMPTS} workers were lost while indexing it; see their logs");
                let _ = task.result.send(Err(Error::data(problem).in_file(task.scan.url)));
            }
        }
    }
}
