//! Turns readers' pipelines into jobs, doing the work once for ranks that ask together.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use forebay_formats::IndexStore;
use forebay_plan::{Error, Plan, Result};
use forebay_storage::{Allow, Storage};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{job::Accepted, scans::Scans};

/// A pipeline's text and a seed.
type Request = (String, u64);

/// The most different pipelines that are listed and indexed at once. Others ask again.
const MAX_UNDERWAY: usize = 64;

/// How far an opening has got.
#[derive(Clone)]
pub(crate) enum Opening {
    /// Shards indexed, and all shards. Both are 0 while listing.
    Underway(u64, u64),
    Done(Result<Arc<Accepted>>),
}

pub(crate) struct Opener {
    storage: Storage,
    allow: Allow,
    indexes: IndexStore,
    scans: Arc<Scans>,
    underway: Mutex<HashMap<Request, watch::Sender<Opening>>>,
    latest: Mutex<HashMap<Request, Weak<Accepted>>>,
}

impl Opener {
    pub fn new(storage: Storage, allow: Allow, indexes: IndexStore, scans: Arc<Scans>) -> Self {
        Self {
            storage,
            allow,
            indexes,
            scans,
            underway: Mutex::default(),
            latest: Mutex::default(),
        }
    }

    /// How many openings are under way.
    pub fn underway(&self) -> usize {
        self.underway.lock().len()
    }

    /// Starts or joins an opening. It is abandoned when nobody watches any more.
    pub fn open(self: &Arc<Self>, request: Request) -> watch::Receiver<Opening> {
        let mut underway = self.underway.lock();
        if let Some(sender) = underway.get(&request) {
            return sender.subscribe();
        }
        if underway.len() >= MAX_UNDERWAY {
            let busy = format!("it is already opening {MAX_UNDERWAY} jobs, its limit");
            return watch::channel(Opening::Done(Err(Error::unavailable(busy)))).1;
        }
        let (sender, receiver) = watch::channel(Opening::Underway(0, 0));
        underway.insert(request.clone(), sender.clone());
        let opener = Arc::clone(self);
        tokio::spawn(async move {
            let progress = |done, total| drop(sender.send_replace(Opening::Underway(done, total)));
            let result = tokio::select! {
                result = opener.accept(&request, &progress) => result,
                // A reader that joins at this very moment is told to ask again.
                () = sender.closed() => Err(Error::unavailable("the opening was abandoned")),
            };
            opener.underway.lock().remove(&request);
            sender.send_replace(Opening::Done(result));
        });
        receiver
    }

    async fn accept(
        &self,
        request: &Request,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Arc<Accepted>> {
        let (text, seed) = request.clone();
        let plan = Plan::from_toml(&text)?;
        forebay_open::check(&plan)?;
        let files = forebay_open::list(&plan, &self.storage, &self.allow).await?;
        let latest = self.latest.lock().get(request).and_then(Weak::upgrade);
        if let Some(job) = latest.filter(|job| files.gave(&job.plan.job.manifest)) {
            return Ok(job);
        }
        let (storage, indexes) = (&self.storage, &self.indexes);
        let job =
            forebay_open::open(plan, files, seed, storage, indexes, &*self.scans, progress).await?;
        // With a million shards this takes about a second, which heartbeats cannot wait for.
        let accepted = tokio::task::spawn_blocking(|| Accepted::new(text, job)).await;
        let job = Arc::new(accepted.map_err(|error| Error::internal(error.to_string()))??);
        let mut latest = self.latest.lock();
        latest.retain(|_, job| job.strong_count() > 0);
        latest.insert(request.clone(), Arc::downgrade(&job));
        Ok(job)
    }
}
