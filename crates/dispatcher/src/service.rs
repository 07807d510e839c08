//! The dispatcher's gRPC methods.

use std::{sync::Arc, time::Instant};

use forebay_cores::dispatcher::PlannedJob;
use forebay_plan::{Error, JobId, Result};
use forebay_proto::{
    chunks,
    server::Principal,
    to_status,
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
        let (principal, address) = (principal(&request), request.remote_addr());
        Ok(Caller::spawn(|reader| {
            ReadCall { dispatcher, reader, trace_parent, principal, address }
                .serve(request.into_inner())
        }))
    }

    async fn work(
        &self,
        request: Request<Streaming<v1::WorkRequest>>,
    ) -> Result<Response<Self::WorkStream>, Status> {
        let dispatcher = Arc::clone(&self.0);
        let principal = principal(&request);
        Ok(Caller::spawn(|worker| {
            work_call::serve(dispatcher, worker, principal, request.into_inner())
        }))
    }

    async fn get_job(
        &self,
        request: Request<v1::GetJobRequest>,
    ) -> Result<Response<Self::GetJobStream>, Status> {
        let (id, caller) = (&request.get_ref().job_id, principal(&request));
        let definition = match self.job_for(&caller, id) {
            Some(job) => Some(job.definition().clone()),
            None if caller.team.is_some() => None,
            None => self.0.tasks.measuring.definition(&JobId::from(id.as_str())),
        };
        let definition = definition.ok_or_else(no_such_job)?;
        let replies = chunks(definition).map(|chunk| v1::GetJobResponse { chunk });
        Ok(Response::new(stream::iter(replies.map(Ok)).boxed()))
    }

    async fn get_index(
        &self,
        request: Request<v1::GetIndexRequest>,
    ) -> Result<Response<Self::GetIndexStream>, Status> {
        let (v1::GetIndexRequest { key, job_id }, caller) =
            (request.get_ref(), principal(&request));
        if caller.team.is_some() {
            let job = self.job_for(&caller, job_id).ok_or_else(no_such_job)?;
            if !self.0.index_keys.of(job).await.map_err(to_status)?.contains(key) {
                return Err(to_status(Error::access("that is no index of this job")));
            }
        }
        let index = self.0.indexes.get(key).await.unwrap_or_default();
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
        request: Request<v1::GetStatusRequest>,
    ) -> Result<Response<v1::GetStatusResponse>, Status> {
        Ok(Response::new(self.0.core.lock().status_for(principal(&request).team.as_deref())))
    }

    async fn cancel(
        &self,
        request: Request<v1::CancelRequest>,
    ) -> Result<Response<v1::CancelResponse>, Status> {
        let (own_team, mut request) = (principal(&request).team, request.into_inner());
        if own_team.is_some() && request.team.is_some() && own_team != request.team {
            return Err(to_status(Error::access("a team's token ends only that team's runs")));
        }
        request.team = own_team.or(request.team);
        let readers =
            self.0.core.lock().handle_cancel(Instant::now(), &request).map_err(to_status)?;
        Ok(Response::new(v1::CancelResponse { readers }))
    }
}

impl Service {
    /// For a team, the jobs of others do not exist.
    fn job_for(&self, caller: &Principal, id: &str) -> Option<Arc<PlannedJob>> {
        let job = self.0.core.lock().job(&JobId::from(id))?;
        caller.team.as_ref().is_none_or(|team| team == job.team()).then_some(job)
    }
}

fn principal<T>(request: &Request<T>) -> Principal {
    request.extensions().get().cloned().expect("the gate has identified the caller")
}

fn no_such_job() -> Status {
    to_status(Error::unavailable("the dispatcher has no such job"))
}
