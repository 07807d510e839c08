//! A loader's settings.

use std::{path::PathBuf, time::Duration};

use forebay_engine::{Machine, SpillOptions};
use forebay_plan::{
    Error, Layout, ListingMark, Plan, Result, Resumed, State, human_bytes, parse_bytes,
};
use forebay_proto::{
    RESUMING_ROUND,
    access::{Credentials, Sources},
};

use crate::{
    local_ranks::{LocalRanks, Share},
    run_name,
};

const MAX_PREFETCH: usize = 4096;
const MAX_THREADS: usize = 4096;

/// How a [`Loader`](crate::Loader) reads its pipeline.
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    pub(crate) service: Option<String>,
    pub(crate) run: String,
    pub(crate) listing: Option<ListingMark>,
    pub(crate) listing_round: u64,
    pub(crate) resumed: Option<Resumed>,
    pub(crate) local_threads: usize,
    pub(crate) seed: u64,
    rank: Option<Layout>,
    local_world_size: Option<usize>,
    pub(crate) deterministic: bool,
    pub(crate) finishes_on_device: bool,
    pub(crate) prefetch: Option<usize>,
    pub(crate) threads: Option<usize>,
    pub(crate) processes: Option<usize>,
    pub(crate) memory: Option<u64>,
    spill: Option<PathBuf>,
    spill_size: Option<u64>,
    pub(crate) timeout: Duration,
    pub(crate) index: Option<String>,
    access: Sources,
}

impl Default for LoaderOptions {
    fn default() -> Self {
        Self {
            service: variable("FOREBAY_SERVICE"),
            run: variable("FOREBAY_RUN").unwrap_or_else(|| run_name::from_launcher(variable)),
            listing: None,
            listing_round: 0,
            resumed: None,
            local_threads: 0,
            seed: 0,
            rank: None,
            local_world_size: None,
            deterministic: true,
            finishes_on_device: false,
            prefetch: None,
            threads: None,
            processes: None,
            memory: None,
            spill: variable("FOREBAY_SPILL").map(PathBuf::from),
            spill_size: None,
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

    /// Names the training run on a service. All its ranks need the same. The default is
    /// `FOREBAY_RUN`, or else the id that torchrun, Slurm or an indexed Kubernetes Job gives.
    pub fn run(self, name: impl Into<String>) -> Self {
        Self { run: name.into(), ..self }
    }

    /// Opens the files that the loader of `state` had, and none that have been added since, so that
    /// the state still loads.
    pub fn files_of(self, state: &State) -> Self {
        self.marked_files(state.listing().cloned())
    }

    /// As [`Self::files_of`].
    #[doc(hidden)]
    pub fn marked_files(self, listing: Option<ListingMark>) -> Self {
        Self { listing, listing_round: RESUMING_ROUND, ..self }
    }

    /// For a loader that replaces another before this epoch, to take in new files. On a service,
    /// all ranks of the run then get the files that the first of them found.
    pub fn refreshing(self, epoch: u64) -> Self {
        Self { listing: None, listing_round: epoch.saturating_add(1), ..self }
    }

    /// With a service, this many threads of this process make batches too. The default is none.
    pub fn local_threads(self, local_threads: usize) -> Self {
        Self { local_threads, ..self }
    }

    /// The root of the order and of every random draw. All ranks need the same.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// This reader's rank. The default is `RANK` and `WORLD_SIZE`, or else the only rank.
    pub fn rank(self, rank: u64, world_size: u64) -> Self {
        Self { rank: Some(Layout { rank, world_size }), ..self }
    }

    /// The ranks that a launcher started on this host, if it does not set `LOCAL_WORLD_SIZE`.
    #[doc(hidden)]
    pub fn local_world_size(self, ranks: usize) -> Self {
        Self { local_world_size: Some(ranks), ..self }
    }

    /// Starts a mixture's inputs where [another loader's](crate::Loader::resumed) stand.
    #[doc(hidden)]
    pub fn resumed(self, resumed: Option<Resumed>) -> Self {
        Self { resumed, ..self }
    }

    /// With `false`, whichever batch is ready comes first, still exactly once.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Leaves the [closing stages of uint8 fields](crate::Loader::lookups) to the caller.
    #[doc(hidden)]
    pub fn finish_on_device(self, finishes_on_device: bool) -> Self {
        Self { finishes_on_device, ..self }
    }

    /// How many batches wait at the trainer. By default this tunes itself.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: Some(batches), ..self }
    }

    /// The threads of an embedded loader. The default is this rank's share of the host's CPUs.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How many Python processes an embedded loader runs functions and data sets in. The default is
    /// its threads, and more than those raise them too.
    pub fn processes(self, processes: usize) -> Self {
        Self { processes: Some(processes), ..self }
    }

    /// The memory budget of an embedded loader, in bytes. The default is a worker's, as far as
    /// this rank's share of the host's memory allows.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Where an embedded loader unpacks compressed shards and row groups that do not fit its memory.
    /// The default is `FOREBAY_SPILL`, or else `spill` in the user's cache folder.
    pub fn spill(self, folder: impl Into<PathBuf>) -> Self {
        Self { spill: Some(folder.into()), ..self }
    }

    /// The most bytes that it keeps there. The default is `FOREBAY_SPILL_SIZE`, or else half of the
    /// free space.
    pub fn spill_size(self, bytes: u64) -> Self {
        Self { spill_size: Some(bytes), ..self }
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
        self.access.token = Some(token.into().into());
        self.access.token_file = None;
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
        self.access.tls_cert = Some(cert.into());
        self.access.tls_key = Some(key.into());
        self
    }

    /// Drops the token and the TLS settings, those from the environment too.
    pub fn no_credentials(self) -> Self {
        Self { access: Sources::default(), ..self }
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        self.access.load()
    }

    /// This rank's share of the host's CPUs.
    pub(crate) fn cpus(&self) -> usize {
        self.local_ranks().cpus(&Machine::detect())
    }

    /// An embedded loader's threads and memory: as given, or else this rank's share of the host.
    pub(crate) fn resources(&self) -> Share {
        let local_ranks = self.local_ranks();
        let mut share = local_ranks.share(&Machine::detect(), self.threads, self.memory);
        // A thread waits for each call of Python.
        share.threads = share.threads.max(self.processes.unwrap_or(0));
        if local_ranks.count() > 1 {
            tracing::info!(
                "as one of {} ranks on this host, the loader has threads={} and memory={}",
                local_ranks.count(),
                share.threads,
                human_bytes(share.memory)
            );
        }
        share
    }

    /// The settings of the engine behind [`Self::local_threads`]. Its Python runs in processes, as
    /// a worker's does, since only there can PyTorch's generator be seeded.
    pub(crate) fn for_local_threads(&self) -> Self {
        let processes = self.processes.filter(|&count| count > 0).or(Some(self.local_threads));
        Self { threads: Some(self.local_threads), processes, ..self.clone() }
    }

    /// Whether a trainer that is written in Python runs that of `plan` in other processes.
    pub(crate) fn wants_processes(&self, plan: &Plan) -> bool {
        plan.functions().next().is_some()
            && self.processes.map_or(!plan.datasets().is_empty(), |count| count > 0)
    }

    pub(crate) fn spill_options(&self, layout: Layout) -> Result<SpillOptions> {
        let mut size = self.spill_size;
        if size.is_none()
            && let Some(text) = variable("FOREBAY_SPILL_SIZE")
        {
            let parsed = parse_bytes(&text).map_err(Error::pipeline);
            size = Some(parsed.map_err(|error| error.context("FOREBAY_SPILL_SIZE"))?);
        }
        let is_shared = layout.world_size > 1 && !self.local_ranks().is_known_to_be_alone;
        Ok(SpillOptions { folder: self.spill.clone(), size, is_shared })
    }

    fn local_ranks(&self) -> LocalRanks {
        LocalRanks::detect(&variable, self.local_world_size)
    }

    /// Checks the settings, and resolves the rank.
    pub(crate) fn layout(&self) -> Result<Layout> {
        check_count("prefetch", self.prefetch, MAX_PREFETCH)?;
        check_count("threads", self.threads, MAX_THREADS)?;
        check_count("local_threads", Some(self.local_threads).filter(|&n| n > 0), MAX_THREADS)?;
        check_count("processes", self.processes.filter(|&count| count > 0), MAX_THREADS)?;
        if let Some(Layout { rank, world_size }) = self.rank {
            return Layout::new(rank, world_size);
        }
        match (number_variable("RANK")?, number_variable("WORLD_SIZE")?) {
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

fn check_count(name: &str, count: Option<usize>, most: usize) -> Result<()> {
    if count.is_some_and(|count| !(1..=most).contains(&count)) {
        return Err(Error::pipeline(format!("{name} must be from 1 to {most}")));
    }
    Ok(())
}

fn number_variable(name: &str) -> Result<Option<u64>> {
    let Some(text) = variable(name) else { return Ok(None) };
    match text.trim().parse() {
        Ok(number) => Ok(Some(number)),
        Err(error) => {
            Err(Error::pipeline(format!("{name} is {text:?}, not a whole number")).caused_by(error))
        }
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
