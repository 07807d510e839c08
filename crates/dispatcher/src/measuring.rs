//! Has the workers measure records, a task for each chunk.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::AtomicU64},
};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_compile::{MeasuringJob, MeasuringPlan};
use forebay_cores::dispatcher::RequiredCode;
use forebay_open::{ChunkMeasurer, Measurer};
use forebay_plan::{Error, Job, JobId, Result};
use forebay_proto::v1;
use parking_lot::Mutex;

use crate::tasks::{Task, TaskQueue};

/// A chunk of this size keeps a thread busy for long.
const LONG_CHUNK_BYTES: u64 = 8 << 20;

/// What is being measured, for the workers to fetch. An entry goes with its last task.
#[derive(Default)]
pub(crate) struct MeasuringJobs(Mutex<HashMap<JobId, Weak<Bytes>>>);

impl MeasuringJobs {
    pub fn definition(&self, id: &JobId) -> Option<Bytes> {
        self.0.lock().get(id)?.upgrade().map(|definition| Bytes::clone(&definition))
    }

    /// Openings that measure the same share one entry.
    fn add(&self, id: &JobId, definition: Vec<u8>) -> Arc<Bytes> {
        let mut jobs = self.0.lock();
        jobs.retain(|_, definition| definition.strong_count() > 0);
        let definition =
            jobs.get(id).and_then(Weak::upgrade).unwrap_or(Arc::new(definition.into()));
        jobs.insert(id.clone(), Arc::downgrade(&definition));
        definition
    }
}

/// Measures one opening's records on the fleet.
pub(crate) struct FleetMeasurer<'a> {
    pub queue: &'a Arc<TaskQueue>,
    pub code: &'a Arc<RequiredCode>,
}

#[async_trait]
impl Measurer for FleetMeasurer<'_> {
    async fn prepare(
        &self,
        job: &Job,
        plan: &Arc<MeasuringPlan>,
    ) -> Result<Box<dyn ChunkMeasurer>> {
        let (id, definition) = MeasuringJob::encode(job, plan);
        let _definition = self.queue.measuring.add(&id, definition);
        Ok(Box::new(StageMeasurer {
            queue: Arc::clone(self.queue),
            code: plan.calls_python().then(|| Arc::clone(self.code)),
            plan: Arc::clone(plan),
            id,
            _definition,
        }))
    }

    fn concurrency(&self) -> usize {
        forebay_formats::max_scans()
    }
}

struct StageMeasurer {
    queue: Arc<TaskQueue>,
    code: Option<Arc<RequiredCode>>,
    plan: Arc<MeasuringPlan>,
    id: JobId,
    _definition: Arc<Bytes>,
}

#[async_trait]
impl ChunkMeasurer for StageMeasurer {
    async fn measure(&self, chunk: usize, progress: Arc<AtomicU64>) -> Result<Bytes> {
        let message = v1::Measure { job_id: self.id.to_string(), chunk: chunk as u64 };
        let (plan, code) = (Arc::clone(&self.plan), self.code.clone());
        self.queue.run(Task::Measure(MeasureTask { message, plan, code, progress })).await
    }
}

pub(crate) struct MeasureTask {
    pub message: v1::Measure,
    plan: Arc<MeasuringPlan>,
    /// The Python that it needs, if any.
    pub code: Option<Arc<RequiredCode>>,
    /// The records that it has got past.
    pub progress: Arc<AtomicU64>,
}

impl MeasureTask {
    pub fn records(&self) -> u64 {
        let numbers = self.plan.chunks.numbers(self.message.chunk as usize);
        numbers.end - numbers.start
    }

    pub fn is_long(&self) -> bool {
        self.code.is_some() || self.records() * self.plan.input.read.row_bytes >= LONG_CHUNK_BYTES
    }

    /// An error that names its stage and its file.
    pub fn error(&self, problem: String) -> Error {
        self.plan.chunk_error(self.message.chunk as usize, Error::data(problem))
    }
}
