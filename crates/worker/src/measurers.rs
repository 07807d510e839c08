//! What a worker has got ready for measuring, kept from one task to the next.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_compile::MeasuringJob;
use forebay_engine::{Engine, JobData, Measurer};
use forebay_plan::{JobId, Result};
use forebay_proto::v1;
use forebay_storage::Storage;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::{registration::Dispatcher, tasks::run_blocking};

/// How long a measurer outlives its last task. It may hold unpacked blocks until then.
const LINGER: Duration = Duration::from_secs(2);

type Entry = (Arc<OnceCell<Arc<Measurer>>>, Instant);

pub(crate) struct Measurers {
    engine: Arc<Engine>,
    storage: Storage,
    dispatcher: Arc<Dispatcher>,
    /// Each with when it was last in use.
    entries: Mutex<HashMap<JobId, Entry>>,
}

impl Measurers {
    pub fn new(engine: Arc<Engine>, storage: Storage, dispatcher: Arc<Dispatcher>) -> Self {
        Self { engine, storage, dispatcher, entries: Mutex::default() }
    }

    pub async fn measure(&self, task: v1::Measure, progress: Arc<AtomicU64>) -> Result<Bytes> {
        let id = JobId::from(task.job_id.as_str());
        let new_entry = || (Arc::default(), Instant::now());
        let cell = Arc::clone(&self.entries.lock().entry(id.clone()).or_insert_with(new_entry).0);
        let prepare = async || {
            let definition = self.dispatcher.job(&id).await?;
            let (storage, indexes) = (self.storage.clone(), self.dispatcher.clone());
            let (engine, data) = (
                Arc::clone(&self.engine),
                JobData { storage, indexes, peers: None, tables: Default::default() },
            );
            run_blocking(move || {
                Measurer::new(&engine, MeasuringJob::decode(&definition)?.into(), data)
            })
            .await
        };
        cell.get_or_try_init(prepare).await?.measure(task.chunk as usize, progress).await
    }

    /// Drops those that have not been used for a while.
    pub fn drop_idle(&self) {
        self.entries.lock().retain(|_, (cell, used)| {
            if Arc::strong_count(cell) > 1 {
                *used = Instant::now();
            }
            used.elapsed() < LINGER
        });
    }
}
