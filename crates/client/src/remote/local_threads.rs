//! The engine on which a trainer makes batches beside a service. It gets the job and its indexes
//! from the dispatcher, as a worker does, so its batches are the same.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use forebay_compile::JobPlan;
use forebay_cores::reader::LocalLimits;
use forebay_engine::{BatchExecutor, Engine, JobData, Resources};
use forebay_formats::IndexSource;
use forebay_plan::{Error, Job, Layout, Result};
use forebay_proto::{
    access::Credentials,
    download, transport,
    v1::{self, dispatcher_service_client::DispatcherServiceClient},
};
use forebay_storage::{Allow, Storage};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::{LoaderOptions, Pipeline, local_ranks::Share, python};

/// Enough for the trainer to make nearly all batches, if it is that much faster than the workers.
const MAX_CLAIMED: usize = 256;

type Client = DispatcherServiceClient<transport::Channel>;

/// What it takes to run a service's job in this process.
pub(super) struct LocalThreads {
    pipeline: Pipeline,
    options: LoaderOptions,
    engine: Weak<Engine>,
    resources: Resources,
    storage: Storage,
    dispatcher: Arc<Dispatcher>,
}

impl LocalThreads {
    /// The threads last as long as the engine that this returns.
    pub fn start(
        address: &str,
        pipeline: &Pipeline,
        options: &LoaderOptions,
        layout: Layout,
        io: &Handle,
    ) -> Result<(Self, Arc<Engine>)> {
        let options = options.for_local_threads();
        let Share { threads, memory, undivided_memory } = options.resources();
        let resources = Resources { threads, memory, stage_timeout: options.timeout };
        let spill = options.spill_options(layout)?;
        let engine = Arc::new(Engine::new(resources, undivided_memory, spill, io));
        let dispatcher = Arc::new(Dispatcher {
            address: address.into(),
            credentials: options.credentials()?,
            job_id: Mutex::default(),
            client: Mutex::default(),
            io: io.clone(),
        });
        let (pipeline, storage) = (pipeline.clone(), Storage::new(io.clone()));
        let weak = Arc::downgrade(&engine);
        Ok((Self { pipeline, options, engine: weak, resources, storage, dispatcher }, engine))
    }

    /// Gets ready for the job that the reader has opened.
    pub async fn load(&self, job_id: String) -> Result<Arc<BatchExecutor>> {
        let Self { pipeline, options, storage, .. } = self;
        let mut client = self.dispatcher.client().await?;
        self.dispatcher.job_id.lock().clone_from(&job_id);
        let call = client.get_job(v1::GetJobRequest { job_id });
        let definition = download(call, |reply| reply.chunk).await?;
        let finishes_on_device = options.finishes_on_device;
        let plan = storage.unblock(move || match Job::decode(&definition)? {
            job if finishes_on_device => JobPlan::for_device(job, 1),
            job => JobPlan::new(job, 1),
        });
        let plan = Arc::new(plan.await??);
        python::start(pipeline, &plan.job.plan, options, self.engine.clone(), storage).await?;
        let data = JobData {
            storage: storage.clone(),
            allow: Allow::prefixes(plan.job.terms.allow.as_deref().unwrap_or_default())?,
            team: String::new(),
            indexes: self.dispatcher.clone(),
            peers: None,
            tables: Default::default(),
        };
        let engine =
            self.engine.upgrade().ok_or_else(|| Error::unavailable("the loader is closed"))?;
        BatchExecutor::new(&engine, plan, data)
    }

    /// How much the threads and their memory can take on, with batches of this size if it is known.
    pub fn limits(&self, executor: &BatchExecutor, batch_bytes: Option<u64>) -> LocalLimits {
        let Some(bytes) = batch_bytes else { return LocalLimits { making: 1, claimed: 1 } };
        let fitting = (self.resources.batch_memory() / bytes.max(1)) as usize;
        // A batch in the making exists twice: as its parts, and joined.
        let making = executor.plan().profile.concurrency(self.resources.threads).min(fitting / 3);
        LocalLimits { making: making.max(1), claimed: (fitting - making).clamp(1, MAX_CLAIMED) }
    }
}

struct Dispatcher {
    address: String,
    credentials: Credentials,
    job_id: Mutex<String>,
    /// Dropped after a failure, so that the next call connects anew.
    client: Mutex<Option<Client>>,
    io: Handle,
}

impl Dispatcher {
    async fn client(&self) -> Result<Client> {
        if let Some(client) = self.client.lock().clone() {
            return Ok(client);
        }
        let (address, credentials) = (self.address.clone(), self.credentials.clone());
        let connecting =
            self.io.spawn(async move { transport::connect(&address, &credentials).await });
        let channel =
            connecting.await.map_err(|_| Error::unavailable("the loader is closed"))??;
        Ok(self.client.lock().insert(Client::new(channel)).clone())
    }
}

/// Without an answer, as in an outage, the engine scans the shard itself.
#[async_trait]
impl IndexSource for Dispatcher {
    async fn get(&self, key: &str) -> Option<Bytes> {
        let mut client = self.client().await.ok()?;
        let request = v1::GetIndexRequest { key: key.into(), job_id: self.job_id.lock().clone() };
        let downloading =
            async move { download(client.get_index(request), |reply| reply.chunk).await };
        let index = self.io.spawn(downloading).await.ok()?;
        index.inspect_err(|_| *self.client.lock() = None).ok().filter(|index| !index.is_empty())
    }
}
