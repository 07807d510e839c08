//! The native half of `forebay.Loader`: an open loader that any Python thread may call.

use std::{
    future::poll_fn,
    path::PathBuf,
    pin::pin,
    task::{Context, Poll},
    time::Duration,
};

use forebay_client::{Batch, Limit, LoaderOptions, Peeked};
use forebay_plan::{Error, State};
use parking_lot::Mutex;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict, PyTuple},
};

use crate::{
    batch::{to_array, to_dict},
    errors::{exception, raise},
    logging,
    pipeline::Pipeline,
    wait::{block_on, wait},
};

/// Stands for no timeout. A `Duration` cannot be infinite.
const MAX_TIMEOUT_SECONDS: f64 = 1e9;

/// The settings, as `forebay._settings` has checked them.
#[derive(FromPyObject)]
struct Settings {
    service: Option<String>,
    run: Option<String>,
    listing: Option<String>,
    resumed: Option<String>,
    refreshed_epoch: Option<u64>,
    local_threads: usize,
    seed: u64,
    deterministic: bool,
    finishes_on_device: bool,
    prefetch: Option<usize>,
    threads: Option<usize>,
    processes: Option<usize>,
    memory: Option<String>,
    spill: Option<PathBuf>,
    spill_size: Option<String>,
    timeout: f64,
    index: Option<String>,
    token: Option<String>,
    tls_ca: Option<PathBuf>,
}

impl Settings {
    fn options(self) -> Result<LoaderOptions, Error> {
        let timeout = Duration::from_secs_f64(self.timeout.min(MAX_TIMEOUT_SECONDS));
        let mut options =
            LoaderOptions::new().seed(self.seed).deterministic(self.deterministic).timeout(timeout);
        options = options.finish_on_device(self.finishes_on_device);
        if let Some(address) = self.service {
            options = options.service(address);
        }
        options = options.local_threads(self.local_threads);
        if let Some(text) = self.listing {
            options = options.marked_files(forebay_plan::ListingMark::from_text(&text));
        }
        options = options.resumed(self.resumed.and_then(|text| toml::from_str(&text).ok()));
        if let Some(epoch) = self.refreshed_epoch {
            options = options.refreshing(epoch);
        }
        if let Some(name) = self.run {
            options = options.run(name);
        }
        if let Some(batches) = self.prefetch {
            options = options.prefetch(batches);
        }
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        if let Some(processes) = self.processes {
            options = options.processes(processes);
        }
        if let Some(folder) = self.spill {
            options = options.spill(folder);
        }
        if let Some(text) = self.spill_size {
            options =
                options.spill_size(forebay_plan::parse_bytes(&text).map_err(Error::pipeline)?);
        }
        if let Some(text) = self.memory {
            options = options.memory(forebay_plan::parse_bytes(&text).map_err(Error::pipeline)?);
        }
        if let Some(url) = self.index {
            options = options.index(url);
        }
        if let Some(token) = self.token {
            options = options.token(token);
        }
        if let Some(path) = self.tls_ca {
            options = options.tls_ca(path);
        }
        Ok(options)
    }
}

/// Stands for an item from `peek`, until it is passed to `commit`.
#[pyclass(frozen, module = "forebay._native")]
struct Ticket(forebay_client::Ticket);

#[pyclass(frozen, module = "forebay._native")]
pub(crate) struct Loader {
    /// Locked only for moments and never across a call into Python, so any thread can close it.
    loader: Mutex<Option<forebay_client::Loader>>,
    /// The id of the process that opened it.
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
        local_world_size: Option<usize>,
        check: Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let mut options = settings.options().map_err(raise)?;
        if let Some((rank, world_size)) = rank {
            options = options.rank(rank, world_size);
        }
        if let Some(ranks) = local_world_size {
            options = options.local_world_size(ranks);
        }
        let mut opening = pin!(forebay_client::Loader::open(&pipeline.pipeline, options));
        let checked = poll_fn(|context| match check.call0() {
            Ok(_) => opening.as_mut().poll(context).map_ok(Ok),
            Err(error) => Poll::Ready(Ok(Err(error))),
        });
        let loader = block_on(py, checked)??;
        Ok(Self { loader: Mutex::new(Some(loader)), process: std::process::id() })
    }

    fn resumed(&self) -> PyResult<Option<String>> {
        self.with(|loader| toml::to_string(loader.resumed()?).ok())
    }

    fn begin(&self) -> PyResult<u64> {
        self.with(forebay_client::Loader::begin)
    }

    fn begin_for_keras(&self) -> PyResult<u64> {
        self.with(forebay_client::Loader::begin_for_keras)
    }

    fn is_current(&self, iteration: u64) -> PyResult<bool> {
        self.with(|loader| loader.is_current(iteration))
    }

    /// The next batch, committed. `None` if the epoch or the iteration has ended.
    fn next<'py>(&self, py: Python<'py>, iteration: u64) -> PyResult<Option<Bound<'py, PyDict>>> {
        let item = self.wait_in(py, iteration, forebay_client::Loader::poll_next)?;
        let batch = to_python(py, item.flatten());
        logging::flush(py)?;
        batch
    }

    /// What `next` would return or raise, and its ticket. An ended iteration gets no ticket.
    fn peek(&self, py: Python<'_>, iteration: u64) -> PyResult<(Py<PyAny>, Option<Ticket>)> {
        let peeked = self.wait_in(py, iteration, forebay_client::Loader::poll_peek)?;
        let Some(Peeked { item, ticket }) = peeked else { return Ok((py.None(), None)) };
        let item = match to_python(py, item) {
            Ok(Some(batch)) => batch.into_any().unbind(),
            Ok(None) => py.None(),
            Err(error) => error.into_value(py).into_any(),
        };
        logging::flush(py)?;
        Ok((item, Some(Ticket(ticket))))
    }

    fn commit(&self, ticket: &Ticket) -> PyResult<()> {
        self.with(|loader| loader.commit(ticket.0.clone()))
    }

    /// The epoch and the first position of the latest batch that was peeked at.
    fn last_span(&self) -> PyResult<(u64, u64)> {
        self.with(|loader| loader.last_span()).map(|span| (span.epoch, span.start))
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

    fn announce_epoch(&self, epoch: u64) -> PyResult<()> {
        self.with(|loader| loader.announce_epoch(epoch))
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

    /// For each field whose closing stages are left to the device: its name, its table, whether its
    /// channels come first, and whether they have to be moved there.
    fn lookups<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyTuple>>> {
        let mut all = Vec::new();
        for own in self.with(|loader| loader.lookups().to_vec())? {
            let table = to_array(py, own.table)?;
            all.push((own.field, table, own.is_planar, own.moves_channels).into_pyobject(py)?);
        }
        Ok(all)
    }

    fn errors<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        self.with(|loader| loader.errors().to_vec())?
            .iter()
            .map(|error| exception(py, error))
            .collect()
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.with(|loader| loader.stats())?;
        let dict = PyDict::new(py);
        dict.set_item("batches", stats.batches)?;
        dict.set_item("records", stats.records)?;
        dict.set_item("shares", stats.shares.into_py_dict(py)?)?;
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
    /// Waits until `poll` is ready. Returns `None` if `iteration` has ended.
    fn wait_in<T>(
        &self,
        py: Python<'_>,
        iteration: u64,
        poll: impl Fn(&mut forebay_client::Loader, &mut Context<'_>) -> Poll<T>,
    ) -> PyResult<Option<T>> {
        wait(py, |context| {
            let polled = self.with(|loader| {
                if !loader.is_current(iteration) {
                    return Poll::Ready(None);
                }
                poll(loader, context).map(Some)
            });
            match polled {
                Ok(polled) => polled.map(Ok),
                Err(error) => Poll::Ready(Err(error)),
            }
        })?
    }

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

fn to_python(
    py: Python<'_>,
    item: Option<Result<Batch, Error>>,
) -> PyResult<Option<Bound<'_, PyDict>>> {
    match item {
        Some(Ok(batch)) => Ok(Some(to_dict(py, batch)?)),
        Some(Err(error)) => Err(raise(error)),
        None => Ok(None),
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
