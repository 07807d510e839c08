//! Hands other workers the records of the windows and blocks that this one owns.

use std::{
    pin::pin,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use forebay_cores::peers::TICK;
use forebay_plan::{Error, Result, Unit};
use forebay_proto::{
    chunks, to_status,
    v1::{self, peer_service_server::PeerService, read_records_response::Kind},
};
use futures::{StreamExt, stream, stream::BoxStream};
use tonic::{Request, Response, Status};

use crate::{Shared, jobs::LoadedJob};

pub(crate) struct Owner(pub Arc<Shared>);

#[tonic::async_trait]
impl PeerService for Owner {
    type ReadRecordsStream = BoxStream<'static, Result<v1::ReadRecordsResponse, Status>>;

    async fn read_records(
        &self,
        request: Request<v1::ReadRecordsRequest>,
    ) -> Result<Response<Self::ReadRecordsStream>, Status> {
        let job = Arc::new(OnceLock::new());
        let reading = Box::pin(read(Arc::clone(&self.0), request.into_inner(), Arc::clone(&job)));
        // Each step gives a sign of life, until the last gives the answer.
        let steps = stream::unfold((Some(reading), job), async |(reading, job)| {
            let mut reading = reading?;
            let Ok(answer) = tokio::time::timeout(TICK, pin!(&mut reading)).await else {
                let progress = job.get().map_or(0, |job| job.executor.unpacking_progress());
                return Some((vec![Ok(Kind::Progress(progress).into())], (Some(reading), job)));
            };
            let responses = match answer {
                Ok(message) => chunks(message).map(|chunk| Ok(Kind::Chunk(chunk).into())).collect(),
                Err(error) => vec![Err(to_status(error))],
            };
            Some((responses, (None, job)))
        });
        Ok(Response::new(steps.flat_map(stream::iter).boxed()))
    }
}

/// Sets `loaded` once it has the job.
async fn read(
    shared: Arc<Shared>,
    request: v1::ReadRecordsRequest,
    loaded: Arc<OnceLock<Arc<LoadedJob>>>,
) -> Result<Bytes> {
    let unit = Unit::try_from(request.unit.unwrap_or_default())?;
    let job = shared.jobs.get(&request.job_id).await?;
    let job = loaded.get_or_init(|| job);
    let row_bytes = job.executor.plan().profile.input_row_bytes;
    if (request.records.len() as u64).saturating_mul(row_bytes) > shared.max_batch_bytes {
        return Err(Error::pipeline("more records were asked for than a batch may hold"));
    }
    let message = job.executor.serve(unit, request.records).await?;
    shared.peers.sent_bytes.fetch_add(message.len() as u64, Relaxed);
    Ok(message)
}
