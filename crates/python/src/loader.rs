//! An open loader.

use std::{future::poll_fn, path::PathBuf, pin::pin, task::Poll, time::Duration};

use forebay_client::{Limit, LoaderOptions};
use forebay_plan::{Error, State};
use parking_lot::Mutex;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict},
};

use crate::{
    batch::to_dict,
    errors::{exception, raise},
    logging,
    pipeline::Pipeline,
    wait::{block_on, wait},
};

/// The settings, as `forebay._loader` has checked them.
#[derive(FromPyObject)]
struct Settings {
    service: Option<String>,
    seed: u64,
    deterministic: bool,
    prefetch: Option<usize>,
    threads: Option<usize>,
    memory: Option<String>,
    timeout: f64,
    index: Option<String>,
    token: Option<String>,
    tls_ca: Option<PathBuf>,
}

impl Settings {
    fn options(self, rank: Option<(u64, u64)>) -> Result<LoaderOptions, Error> {
        let memory = self.memory.as_deref().map(forebay_plan::parse_bytes).transpose();
        let timeout = Duration::from_secs_f64(self.timeout.min(1e9));
        let mut options =
            LoaderOptions::new().seed(self.seed).deterministic(self.deterministic).timeout(timeout);
        options = self.service.into_iter().fold(options, LoaderOptions::service);
        options = self.prefetch.into_iter().fold(options, LoaderOptions::prefetch);
        options = self.threads.into_iter().fold(options, LoaderOptions::threads);
        options = self.index.into_iter().fold(options, LoaderOptions::index);
        options = self.token.into_iter().fold(options, LoaderOptions::token);
        options = self.tls_ca.into_iter().fold(options, LoaderOptions::tls_ca);
        options = memory.map_err(Error::pipeline)?.into_iter().fold(options, LoaderOptions::memory);
        Ok(rank
            .into_iter()
            .fold(options, |options, (rank, world_size)| options.rank(rank, world_size)))
    }
}

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Loader {
    /// Locked only for moments and never across a call into Python, so any thread can close it.
    loader: Mutex<Option<forebay_client::Loader>>,
    process: u32,
}

#[pymethods]
impl Loader {
    /// `check` raises to end the wait, as when another thread has closed the loader.
    #[new]
    fn new(
        py: Python<'_>,
        pipeline: &Pipeline,
        settings: Settings,
        rank: Option<(u64, u64)>,
        check: Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let options = settings.options(rank).map_err(raise)?;
        let mut opening = pin!(forebay_client::Loader::open(&pipeline.0, options));
        let checked = poll_fn(|context| match check.call0() {
            Ok(_) => opening.as_mut().poll(context).map_ok(Ok),
            Err(error) => Poll::Ready(Ok(Err(error))),
        });
        let loader = block_on(py, checked)??;
        Ok(Self { loader: Mutex::new(Some(loader)), process: std::process::id() })
    }

    fn begin(&self) -> PyResult<()> {
        self.with(forebay_client::Loader::begin)
    }

    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let next = wait(py, |context| match self.with(|loader| loader.poll_next(context)) {
            Ok(poll) => poll.map(|next| next.transpose().map_err(raise)),
            Err(error) => Poll::Ready(Err(error)),
        })?;
        let batch = next?.map(|batch| to_dict(py, batch)).transpose();
        logging::flush(py).and(batch)
    }

    fn length(&self) -> PyResult<Option<u64>> {
        self.with(|loader| loader.len())
    }

    fn remaining(&self) -> PyResult<Option<u64>> {
        self.with(|loader| loader.remaining())
    }

    fn epoch(&self) -> PyResult<u64> {
        self.with(|loader| loader.current_epoch())
    }

    fn set_epoch(&self, epoch: u64) -> PyResult<()> {
        self.with(|loader| loader.set_epoch(epoch))
    }

    fn state(&self) -> PyResult<String> {
        self.with(|loader| loader.state().to_json())
    }

    fn load_state(&self, state: &str) -> PyResult<()> {
        self.with(|loader| loader.load_state(&State::from_json(state)?))?.map_err(raise)
    }

    fn rank(&self) -> PyResult<(u64, u64)> {
        self.with(|loader| loader.rank())
    }

    fn fingerprint(&self) -> PyResult<String> {
        self.with(|loader| loader.fingerprint().into())
    }

    fn classes(&self) -> PyResult<Vec<String>> {
        self.with(|loader| loader.classes().into())
    }

    fn errors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.with(|loader| loader.errors().to_vec())?
            .iter()
            .map(|error| exception(py, error))
            .collect()
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (stats, dict) = (self.with(|loader| loader.stats())?, PyDict::new(py));
        dict.set_item("batches", stats.batches)?;
        dict.set_item("records", stats.records)?;
        dict.set_item("wait_seconds", stats.waited.as_secs_f64())?;
        dict.set_item("elapsed_seconds", stats.elapsed.as_secs_f64())?;
        dict.set_item("buffered", stats.buffered)?;
        dict.set_item("prefetch", stats.prefetch)?;
        dict.set_item("step_seconds", stats.step.as_secs_f64())?;
        dict.set_item("wait_share", stats.wait_share)?;
        let stages = stats.stages.iter().map(|(name, time)| (name, time.as_secs_f64()));
        dict.set_item("stage_seconds", stages.into_py_dict(py)?)?;
        dict.set_item("storage_seconds", stats.storage.as_secs_f64())?;
        dict.set_item("network_seconds", stats.network.as_secs_f64())?;
        dict.set_item("threads", stats.threads)?;
        dict.set_item("workers", stats.workers)?;
        dict.set_item("limit", stats.limit.map(Limit::name))?;
        dict.set_item("bottleneck", stats.bottleneck)?;
        dict.set_item("needed", stats.needed)?;
        dict.set_item("remedy", stats.remedy)?;
        dict.set_item("advice", stats.advice)?;
        Ok(dict)
    }

    fn report(&self) -> PyResult<String> {
        self.with(|loader| loader.report())
    }

    /// Whether this process was forked from the one that opened it.
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    fn close(&self, py: Python<'_>) {
        if !self.is_inherited() {
            let loader = self.loader.lock().take();
            py.detach(|| {
                drop(loader);
                forebay_columns::trim_pool(true);
            });
        }
    }
}

impl Loader {
    fn with<T>(&self, action: impl FnOnce(&mut forebay_client::Loader) -> T) -> PyResult<T> {
        if self.is_inherited() {
            return Err(raise(Error::pipeline(
                "this loader was opened before a fork, and its threads stayed in the parent; make a \
                 new Loader in this process",
            )));
        }
        let result = self.loader.lock().as_mut().map(action);
        result.ok_or_else(|| raise(Error::pipeline("this loader is closed")))
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        // Its threads do not exist here, and its sockets are still the parent's.
        if self.is_inherited() {
            std::mem::forget(self.loader.get_mut().take());
        }
    }
}
