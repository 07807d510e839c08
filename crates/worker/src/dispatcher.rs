//! What a worker asks of the dispatcher. `registration` keeps up the connection for that.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use forebay_formats::IndexSource;
use forebay_plan::{Error, ErrorOrigin, JobId, Result};
use forebay_proto::{
    access::Credentials,
    download, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient},
    wait_for_answer,
};
use parking_lot::Mutex;
use tokio::runtime::Handle;

pub(crate) type Client = DispatcherServiceClient<transport::Channel>;

/// The dispatcher, as a worker sees it.
pub(crate) struct Dispatcher {
    pub address: String,
    pub credentials: Credentials,
    /// Set while registered.
    pub client: Mutex<Option<Client>>,
    /// Indexes are asked for from CPU threads, which have no sockets or timers.
    io: Handle,
}

impl Dispatcher {
    pub fn new(address: String, credentials: Credentials) -> Result<Arc<Self>> {
        transport::endpoint(&address)?;
        if credentials.has_certificate() != credentials.has_authorities() {
            return Err(Error::access(
                "a worker both calls and serves, so for TLS it needs all of --tls-cert, --tls-key and --tls-ca",
            ));
        }
        Ok(Arc::new(Self { address, credentials, client: Mutex::default(), io: Handle::current() }))
    }

    /// A job's definition. Workers take these from the dispatcher only.
    pub async fn job(&self, id: &JobId) -> Result<Bytes> {
        let mut client = self.client()?;
        let request = v1::GetJobRequest { job_id: id.to_string() };
        download(client.get_job(request), |reply| reply.chunk).await
    }

    /// The worker that owns a unit.
    pub async fn find_owner(&self, request: v1::FindOwnerRequest) -> Result<v1::FindOwnerResponse> {
        Ok(wait_for_answer(self.client()?.find_owner(request)).await?.into_inner())
    }

    /// A new connection to another worker, guarded as the one to the dispatcher is.
    pub async fn connect_peer(&self, address: &str) -> Result<transport::Channel> {
        transport::connect_worker(address, &self.address, &self.credentials).await
    }

    fn client(&self) -> Result<Client> {
        let client = self.client.lock().clone();
        client.ok_or_else(|| network_error("it has no connection to the dispatcher"))
    }
}

/// Indexes come through the dispatcher, so that a shard is scanned once for the whole fleet.
#[async_trait]
impl IndexSource for Dispatcher {
    async fn get(&self, key: &str) -> Option<Bytes> {
        let mut client = self.client().ok()?;
        let request = v1::GetIndexRequest { key: key.into(), ..Default::default() };
        let downloading =
            async move { download(client.get_index(request), |reply| reply.chunk).await };
        match self.io.spawn(downloading).await {
            Ok(Ok(index)) if !index.is_empty() => Some(index),
            _ => None,
        }
    }
}

pub(crate) fn network_error(message: &str) -> Error {
    Error::unavailable(message).with_origin(ErrorOrigin::Network)
}
