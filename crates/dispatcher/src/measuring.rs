//! Has the workers measure records, a task for each chunk.

use std::sync::{Arc, atomic::AtomicU64};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_compile::{MeasuringJob, MeasuringPlan};
use forebay_cores::dispatcher::RequiredCode;
use forebay_open::{ChunkMeasurer, Measurer};
use forebay_plan::{Job, JobId, Result};
use forebay_proto::v1;

use crate::{
    measure_task::MeasureTask,
    tasks::{Task, TaskQueue},
};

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
