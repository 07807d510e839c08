//! The task of measuring one chunk, and the definitions that workers fetch for such tasks.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::AtomicU64},
};

use bytes::Bytes;
use forebay_compile::MeasuringPlan;
use forebay_cores::dispatcher::RequiredCode;
use forebay_plan::{Error, JobId};
use forebay_proto::v1;
use parking_lot::Mutex;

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
    pub fn add(&self, id: &JobId, definition: Vec<u8>) -> Arc<Bytes> {
        let mut jobs = self.0.lock();
        jobs.retain(|_, definition| definition.strong_count() > 0);
        let definition =
            jobs.get(id).and_then(Weak::upgrade).unwrap_or(Arc::new(definition.into()));
        jobs.insert(id.clone(), Arc::downgrade(&definition));
        definition
    }
}

pub(crate) struct MeasureTask {
    pub message: v1::Measure,
    pub plan: Arc<MeasuringPlan>,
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
