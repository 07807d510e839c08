//! Object stores, web servers and the Hugging Face Hub.

mod bucket;
mod client;
mod connector;
mod credentials;
mod env;
mod fault;
mod fetch;
pub(crate) mod hub;
mod listing;
mod lookups;
mod pacing;
mod page;
mod rate_limit;
mod redirects;
mod stores;
mod tries;
mod web;

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use forebay_columns::Buffer;
use forebay_plan::{Error, File, Result};
use parking_lot::Mutex;

use self::{
    bucket::Bucket, client::Clients, fault::Fault, hub::Hub, pacing::Pacing, tries::retry, web::Web,
};
pub(crate) use self::{
    env::Env,
    fetch::{fetch, read_each},
    listing::{holds_own, list, subfolders},
};
use crate::{Allow, stats::Counters, url};

/// How long a request is retried while it makes no progress, unless the environment says otherwise.
const PATIENCE: Duration = Duration::from_secs(120);
/// The name of the hub's one endpoint: all repositories share its connections and rate limits.
const HUB: &str = "hf://";
/// A table of URLs may name millions of hosts. Past this many, the idle ones are forgotten.
const MAX_ENDPOINTS: usize = 4096;

/// The kinds of server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Service {
    S3,
    Gcs,
    Azure,
    Web,
    Hub,
}

/// A URL in its parts.
struct Location<'a> {
    service: Service,
    /// The scheme and the bucket or host.
    root: &'a str,
    /// The bucket or host.
    authority: &'a str,
    /// What follows the root and its slash.
    key: &'a str,
}

impl<'a> Location<'a> {
    fn parse(url: &'a str) -> Result<Self> {
        let scheme = url::scheme(url).unwrap_or_default();
        let service = match scheme {
            "s3" | "s3a" => Service::S3,
            "gs" | "gcs" => Service::Gcs,
            "az" | "azure" | "abfs" | "abfss" => Service::Azure,
            "http" | "https" => Service::Web,
            "hf" => Service::Hub,
            _ => {
                let message =
                    "unknown kind of URL; use s3://, gs://, az://, hf://, https:// or a path";
                return Err(Error::pipeline(message).in_file(url));
            }
        };
        let rest = &url[scheme.len() + 3..];
        let (authority, key) = rest.split_once('/').unwrap_or((rest, ""));
        // A bucket's name becomes part of a URL, and so must not be able to change that URL.
        let plain = |c: u8| c.is_ascii_alphanumeric() || b"-._@$".contains(&c);
        if authority.is_empty() || !(service == Service::Web || authority.bytes().all(plain)) {
            return Err(Error::pipeline("the bucket or host is not a plain name").in_file(url));
        }
        Ok(Self { service, root: &url[..scheme.len() + 3 + authority.len()], authority, key })
    }
}

/// Every bucket and host in use.
pub(crate) struct Remote {
    env: Env,
    counters: Arc<Counters>,
    clients: Arc<Clients>,
    endpoints: Mutex<HashMap<String, Arc<Endpoint>>>,
}

/// One bucket or host, and what has been learnt about its speed.
struct Endpoint {
    backend: Backend,
    pacing: Pacing,
    patience: Duration,
    counters: Arc<Counters>,
}

enum Backend {
    Bucket(Bucket),
    Web(Web),
    Hub(Box<Hub>),
}

impl Remote {
    pub fn new(env: Env, counters: Arc<Counters>) -> Self {
        Self { env, counters, clients: Arc::default(), endpoints: Mutex::default() }
    }

    fn endpoint(&self, url: &str) -> Result<Arc<Endpoint>> {
        let location = Location::parse(url)?;
        let name = if location.service == Service::Hub { HUB } else { location.root };
        if let Some(endpoint) = self.endpoints.lock().get(name) {
            return Ok(endpoint.clone());
        }
        let mut patience = PATIENCE;
        if let Some(text) = self.env.get("FOREBAY_STORAGE_TIMEOUT") {
            let time = text.parse().ok().and_then(|time| Duration::try_from_secs_f64(time).ok());
            patience =
                time.ok_or_else(|| Error::pipeline("FOREBAY_STORAGE_TIMEOUT must be in seconds"))?;
        }
        let backend = match location.service {
            Service::Web => Backend::Web(Web::new(location.root, &self.env, self.clients.clone())),
            Service::Hub => {
                let hub = Hub::new(self.env.clone(), self.clients.clone(), self.counters.clone())?;
                Backend::Hub(Box::new(hub))
            }
            _ => Backend::Bucket(Bucket::new(&location, self.env.clone(), self.clients.clone())),
        };
        let counters = self.counters.clone();
        let endpoint = Arc::new(Endpoint { backend, pacing: Pacing::new(), patience, counters });
        let mut endpoints = self.endpoints.lock();
        if endpoints.len() >= MAX_ENDPOINTS {
            endpoints.retain(|_, endpoint| Arc::strong_count(endpoint) > 1);
        }
        Ok(endpoints.entry(name.to_owned()).or_insert(endpoint).clone())
    }

    pub fn waiting_for(&self) -> Option<String> {
        self.endpoints.lock().values().find_map(|endpoint| match &endpoint.backend {
            Backend::Hub(hub) => hub.waiting_for(),
            Backend::Web(web) => web.waiting_for(),
            Backend::Bucket(_) => None,
        })
    }

    /// A whole object of at most `limit` bytes. A web server may redirect only within `allow`.
    pub async fn get(&self, url: &str, allow: &Allow, limit: u64) -> Result<Option<Bytes>> {
        let (endpoint, key) = (self.endpoint(url)?, Location::parse(url)?.key);
        match &endpoint.backend {
            Backend::Bucket(bucket) => retry(&endpoint, url, || bucket.get(key, limit)).await,
            Backend::Web(web) => retry(&endpoint, url, || web.get(url, allow, limit)).await,
            Backend::Hub(hub) => retry(&endpoint, url, || hub.get(url, limit)).await,
        }
    }

    pub async fn put(&self, url: &str, bytes: Bytes) -> Result<()> {
        crate::check_writable(url)?;
        let (endpoint, key) = (self.endpoint(url)?, Location::parse(url)?.key);
        let Backend::Bucket(bucket) = &endpoint.backend else {
            return Err(Error::access("a web server can only be read").in_file(url));
        };
        retry(&endpoint, url, || bucket.put(key, bytes.clone())).await
    }
}

impl Endpoint {
    /// Makes one request for `range`, and appends its bytes to `out` as they come.
    async fn read(&self, file: &File, range: Range<u64>, out: &mut Buffer) -> Result<(), Fault> {
        let end = out.len() + (range.end - range.start) as usize;
        let mut append = |bytes: &[u8]| {
            self.counters.read(0, bytes.len() as u64);
            out.extend_from_slice(&bytes[..bytes.len().min(end - out.len())]);
            out.len() == end
        };
        let outcome = match &self.backend {
            Backend::Bucket(bucket) => bucket.read(file, range, &mut append).await,
            Backend::Web(web) => web.read(file, range, &mut append).await,
            Backend::Hub(hub) => hub.read(file, range, &mut append).await,
        };
        match outcome {
            _ if out.len() == end => Ok(()),
            Ok(()) => {
                Err(Fault::Unreachable { reason: "the answer ended early".into(), cause: None })
            }
            Err(fault) => Err(fault),
        }
    }
}

/// Takes the next bytes of an answer, and tells whether it now has all that it asked for.
type Append<'a> = &'a mut (dyn FnMut(&[u8]) -> bool + Send);

#[cfg(test)]
mod tests;
