//! A loader's settings.

use std::{path::PathBuf, time::Duration};

use forebay_plan::{Error, Layout, Result};
use forebay_proto::access::{Credentials, Sources};

const MAX_PREFETCH: usize = 4096;
const MAX_THREADS: usize = 4096;

/// How a [`Loader`](crate::Loader) reads its pipeline.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    pub(crate) service: Option<String>,
    pub(crate) seed: u64,
    rank: Option<(u64, u64)>,
    pub(crate) deterministic: bool,
    pub(crate) prefetch: Option<usize>,
    pub(crate) threads: Option<usize>,
    pub(crate) memory: Option<u64>,
    pub(crate) timeout: Duration,
    pub(crate) index: Option<String>,
    access: Sources,
}

impl Default for LoaderOptions {
    fn default() -> Self {
        Self {
            service: variable("FOREBAY_SERVICE"),
            seed: 0,
            rank: None,
            deterministic: true,
            prefetch: None,
            threads: None,
            memory: None,
            timeout: Duration::from_secs(300),
            index: None,
            access: Sources::from_environment(),
        }
    }
}

impl LoaderOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The dispatcher, as `host:port`. The default is `FOREBAY_SERVICE`. With neither, or with an
    /// empty address, the pipeline runs in this process.
    pub fn service(self, address: impl Into<String>) -> Self {
        Self { service: Some(address.into()).filter(|address| !address.is_empty()), ..self }
    }

    /// The root of the order and of every random draw. All ranks need the same.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// This reader's rank. The default is `RANK` and `WORLD_SIZE`, or else the only rank.
    pub fn rank(self, rank: u64, world_size: u64) -> Self {
        Self { rank: Some((rank, world_size)), ..self }
    }

    /// With `false`, whichever batch is ready comes first, still exactly once.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// How many batches wait at the trainer. By default this tunes itself.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: Some(batches), ..self }
    }

    /// The threads of an embedded loader. The default is the CPU quota.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The memory budget of an embedded loader, in bytes. The default is a worker's.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// How long a wait may go without progress. The default is 300 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Where an embedded loader keeps indexes, if not in the user's cache folder.
    pub fn index(self, url: impl Into<String>) -> Self {
        Self { index: Some(url.into()), ..self }
    }

    /// The service's bearer token. The default is `FOREBAY_TOKEN`, or the file that
    /// `FOREBAY_TOKEN_FILE` names. An empty token sends none.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        (self.access.token, self.access.token_file) = (Some(token.into().into()), None);
        self
    }

    /// A PEM file of the authorities that sign the service's certificates. It turns on TLS. The
    /// default is `FOREBAY_TLS_CA`.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.access.tls_ca = Some(path.into());
        self
    }

    /// PEM files of a client certificate and its key, for a service that asks for one. The
    /// defaults are `FOREBAY_TLS_CERT` and `FOREBAY_TLS_KEY`.
    pub fn tls_identity(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        (self.access.tls_cert, self.access.tls_key) = (Some(cert.into()), Some(key.into()));
        self
    }

    /// Drops the token and the TLS settings, those from the environment too.
    pub fn no_credentials(self) -> Self {
        Self { access: Sources::default(), ..self }
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        self.access.load()
    }

    /// Checks the settings, and resolves the rank.
    pub(crate) fn layout(&self) -> Result<Layout> {
        for (name, value, most) in
            [("prefetch", self.prefetch, MAX_PREFETCH), ("threads", self.threads, MAX_THREADS)]
        {
            if value.is_some_and(|value| !(1..=most).contains(&value)) {
                return Err(Error::pipeline(format!("{name} must be from 1 to {most}")));
            }
        }
        let number = |name: &str| {
            let parse = |text: String| {
                text.trim()
                    .parse()
                    .map_err(|_| Error::pipeline(format!("{name} is {text:?}, not a whole number")))
            };
            variable(name).map(parse).transpose()
        };
        if let Some((rank, world_size)) = self.rank {
            return Layout::new(rank, world_size);
        }
        match (number("RANK")?, number("WORLD_SIZE")?) {
            (None, None) => Layout::new(0, 1),
            (Some(rank), Some(world_size)) => {
                tracing::info!("reading as rank {rank} of {world_size}, from RANK and WORLD_SIZE");
                Layout::new(rank, world_size)
            }
            _ => Err(Error::pipeline(
                "only one of RANK and WORLD_SIZE is set; set both, or pass rank and world_size",
            )),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
