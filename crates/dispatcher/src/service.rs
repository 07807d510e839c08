//! The dispatcher's gRPC methods.

use std::sync::Arc;

use forebay_plan::{Error, JobId, Result};
use forebay_proto::{
    chunks, to_status,
    v1::{self, dispatcher_service_server::DispatcherService},
};
use forebay_telemetry::traces::Parent;
use futures::{StreamExt, stream};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    Dispatcher,
    call::{Caller, Replies},
    read_call::ReadCall,
    work_call,
};

pub(crate) struct Service(pub Arc<Dispatcher>);

#[tonic::async_trait]
impl DispatcherService for Service {
    type ReadStream = Replies<v1::ReadResponse>;
    type WorkStream = Replies<v1::WorkResponse>;
    type GetJobStream = Replies<v1::GetJobResponse>;
    type GetIndexStream = Replies<v1::GetIndexResponse>;

    async fn read(
        &self,
        request: Request<Streaming<v1::ReadRequest>>,
    ) -> Result<Response<Self::ReadStream>, Status> {
        let dispatcher = Arc::clone(&self.0);
        let trace_parent = request.extensions().get::<Parent>().cloned();
        Ok(Caller::spawn(|reader| {
            ReadCall { dispatcher, reader, trace_parent }.serve(request.into_inner())
        }))
    }

    async fn work(
        &self,
        request: Request<Streaming<v1::WorkRequest>>,
    ) -> Result<Response<Self::WorkStream>, Status> {
        let dispatcher = Arc::clone(&self.0);
        Ok(Caller::spawn(|worker| work_call::serve(dispatcher, worker, request.into_inner())))
    }

    async fn get_job(
        &self,
        request: Request<v1::GetJobRequest>,
    ) -> Result<Response<Self::GetJobStream>, Status> {
        let job_id = JobId::from(request.get_ref().job_id.as_str());
        let definition = self.0.core.lock().job(&job_id).map(|job| job.definition().clone());
        let Some(definition) = definition.or_else(|| self.0.tasks.measuring.definition(&job_id))
        else {
            return Err(to_status(Error::unavailable("the dispatcher has no such job")));
        };
        let replies = chunks(definition).map(|chunk| v1::GetJobResponse { chunk });
        Ok(Response::new(stream::iter(replies.map(Ok)).boxed()))
    }

    async fn get_index(
        &self,
        request: Request<v1::GetIndexRequest>,
    ) -> Result<Response<Self::GetIndexStream>, Status> {
        let index = self.0.indexes.get(&request.get_ref().key).await.unwrap_or_default();
        let replies = chunks(index).map(|chunk| v1::GetIndexResponse { chunk });
        Ok(Response::new(stream::iter(replies.map(Ok)).boxed()))
    }

    async fn find_owner(
        &self,
        request: Request<v1::FindOwnerRequest>,
    ) -> Result<Response<v1::FindOwnerResponse>, Status> {
        let owner = self.0.core.lock().handle_find_owner(request.get_ref());
        owner.map(Response::new).map_err(to_status)
    }

    async fn get_status(
        &self,
        _: Request<v1::GetStatusRequest>,
    ) -> Result<Response<v1::GetStatusResponse>, Status> {
        Ok(Response::new(self.0.core.lock().status()))
    }
}
