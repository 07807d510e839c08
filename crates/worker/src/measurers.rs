//! What a worker has got ready for measuring, kept from one task to the next.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, Instant},
};

use bytes::Bytes;
use forebay_compile::MeasuringJob;
use forebay_engine::{Engine, JobData, Measurer};
use forebay_plan::{Error, JobId, Plan, Result, ServiceTerms};
use forebay_proto::v1;
use forebay_storage::{Allow, Storage};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::{blocking::run_blocking, dispatcher::Dispatcher};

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
            let engine = Arc::clone(&self.engine);
            run_blocking(move || {
                let (plan, terms) = MeasuringJob::decode(&definition)?;
                let (allow, tables) = (allow_of(&terms)?, Default::default());
                let data =
                    JobData { storage, allow, team: terms.team, indexes, peers: None, tables };
                Measurer::new(&engine, plan.into(), data)
            })
            .await
        };
        cell.get_or_try_init(prepare).await?.measure(task.chunk as usize, progress).await
    }

    /// The length of a data set, as decimal text.
    pub async fn count_dataset(&self, task: v1::CountDataset) -> Result<Bytes> {
        let plan = run_blocking(move || Plan::from_toml(&task.pipeline)).await?;
        let options =
            plan.source().dataset().ok_or_else(|| Error::internal("it is no data set"))?;
        let (len, dataset) =
            self.engine.python_for(options.function())?.dataset_len(0, options).await?;
        // The job that follows should not have to make it again.
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            drop(dataset);
        });
        Ok(len.to_string().into())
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

/// Where a job's records may lead. Without the dispatcher's word, that is nowhere.
pub(crate) fn allow_of(terms: &ServiceTerms) -> Result<Allow> {
    Allow::prefixes(terms.allow.as_deref().unwrap_or_default())
}
